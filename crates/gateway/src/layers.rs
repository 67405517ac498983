//! The order of the gateway's modules, and the test that imports keep to it.

use std::path::Path;

/// Each module may name only those that come after it, so no circle can form.
const LAYERS: [&str; 24] = [
    "server",
    "protocols",
    "dispatch",
    "admission",
    "link",
    "audit",
    "containment",
    "snapshot",
    "limits",
    "trace",
    "auth",
    "notes",
    "workspace",
    "issuers",
    "upstream",
    "response",
    "options",
    "metrics",
    "heavy",
    "worker",
    "data_dir",
    "clock",
    "background",
    "boxed",
];

/// These put the layers together, so they may name any.
const OUTSIDE: [&str; 3] = ["lib", "layers", "test_rig"];

/// The text of a file, or of all files in a folder, without their test files.
fn source_of(path: &Path) -> String {
    if path.is_dir() {
        let entries = path.read_dir().unwrap();
        return entries
            .map(|entry| source_of(&entry.unwrap().path()))
            .collect();
    }
    if path.ends_with("tests.rs") {
        return String::new();
    }
    std::fs::read_to_string(path).unwrap()
}

#[test]
fn imports_run_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut imports = 0;
    for entry in root.read_dir().unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if OUTSIDE.contains(&module) {
            continue;
        }
        let position = LAYERS.iter().position(|layer| *layer == module);
        let allowed = &LAYERS[position.unwrap_or_else(|| panic!("add `{module}` to LAYERS"))..];

        for after_prefix in source_of(&path).split("crate::").skip(1) {
            let is_outside_name = |letter: char| !letter.is_alphanumeric() && letter != '_';
            let named = after_prefix.split(is_outside_name).next().unwrap();
            assert!(
                allowed.contains(&named),
                "`{module}` must not name `crate::{named}`"
            );
            imports += 1;
        }
    }
    assert!(imports > 100, "the sources were not found");
}
