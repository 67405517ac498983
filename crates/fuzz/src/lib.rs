//! Each target gives arbitrary bytes to a parser, and panics unless a second, independent reading agrees.
#![expect(clippy::unwrap_used, reason = "a target reports by panicking")]

mod globs;
mod json_rpc;
mod redaction;
mod sealed;
mod sse;

/// One parser to fuzz.
pub struct Target {
    /// The target's name, which is also the directory of its samples under `seeds/`.
    pub name: &'static str,
    /// Checks one input. Returns `None` if it was refused before there was anything to compare.
    pub check: fn(&[u8]) -> Option<()>,
}

pub const TARGETS: [Target; 5] = [
    Target {
        name: "sse",
        check: sse::check,
    },
    Target {
        name: "json-rpc",
        check: json_rpc::check,
    },
    Target {
        name: "redaction",
        check: redaction::check,
    },
    Target {
        name: "globs",
        check: globs::check,
    },
    Target {
        name: "sealed",
        check: sealed::check,
    },
];

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    #[test]
    fn every_target_holds_for_its_samples_and_for_splices_of_them() {
        let mut random = fastrand::Rng::with_seed(1);
        for Target { name, check } in TARGETS {
            let files = Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("seeds")
                .join(name)
                .read_dir()
                .unwrap();
            let mut samples =
                Vec::from_iter(files.map(|file| fs::read(file.unwrap().path()).unwrap()));
            samples.sort();
            for sample in &samples {
                assert!(
                    check(sample).is_some(),
                    "{name} refuses {}",
                    sample.escape_ascii()
                );
            }

            for _ in 0..300 {
                let first = random.choice(&samples).unwrap();
                let second = random.choice(&samples).unwrap();
                let head = &first[..random.usize(..=first.len())];
                let tail = &second[random.usize(..=second.len())..];
                check(&[head, tail].concat());
            }
        }
    }
}
