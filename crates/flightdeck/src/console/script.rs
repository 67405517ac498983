//! The console's script, served as one file.
//!
//! While replicas of two releases serve, each request may reach either. A module that only one of
//! them has would keep the whole script from running.

use std::sync::LazyLock;

/// The script's modules. They share one scope here, so no two may declare the same name. The one
/// that starts the rest comes last.
const MODULES: [&str; 8] = [
    include_str!("../../assets/forms.js"),
    include_str!("../../assets/lists.js"),
    include_str!("../../assets/notice.js"),
    include_str!("../../assets/presses.js"),
    include_str!("../../assets/refresh.js"),
    include_str!("../../assets/rows.js"),
    include_str!("../../assets/times.js"),
    include_str!("../../assets/console.js"),
];

/// The modules joined together, without their `import` lines.
pub static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let lines = MODULES
        .iter()
        .flat_map(|module| module.split_inclusive('\n'));
    lines.filter(|line| !line.starts_with("import ")).collect()
});
