//! Each promise as a search of the history, with a forgery that the search must find.

mod approvals;
mod audit;
mod kills;
mod votes;

use std::fmt::Debug;

use super::history::History;

struct Check {
    promise: &'static str,
    violations: fn(&History) -> Vec<String>,
    /// Alters a real history to what a broken guard would have left.
    forge: fn(&mut History),
}

fn all() -> impl Iterator<Item = &'static Check> {
    kills::CHECKS
        .iter()
        .chain(approvals::CHECKS)
        .chain(votes::CHECKS)
        .chain(audit::CHECKS)
}

fn report(violations: impl IntoIterator<Item = impl Debug>) -> Vec<String> {
    violations
        .into_iter()
        .map(|violation| format!("{violation:?}"))
        .collect()
}

#[track_caller]
fn first<T>(items: &mut [T], fits: impl Fn(&T) -> bool) -> &mut T {
    items
        .iter_mut()
        .find(|item| fits(item))
        .expect("the history has a case for this check to judge")
}

pub fn assert_all_hold(history: &History) {
    let broken = Vec::from_iter(all().filter_map(|check| {
        let violations = (check.violations)(history);
        let examples = violations[..violations.len().min(3)].join("\n  ");
        (!violations.is_empty()).then(|| {
            format!(
                "{} ({} times):\n  {examples}",
                check.promise,
                violations.len()
            )
        })
    }));
    if !broken.is_empty() {
        let export = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("soak.jsonl");
        std::fs::write(&export, &*history.stored.export).unwrap();
        panic!(
            "Broken, with the audit export in {}:\n{}",
            export.display(),
            broken.join("\n")
        );
    }
}

pub fn assert_each_can_fail(history: &History) {
    for check in all() {
        let mut forged = history.clone();
        (check.forge)(&mut forged);
        assert!(
            !(check.violations)(&forged).is_empty(),
            "a forgery passed: {}",
            check.promise
        );
    }
}
