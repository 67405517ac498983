//! The manual names everything that users can meet.

use arrestor_rules::audit::kind;
use arrestor_rules::refusal::Cause;
use arrestor_rules::settings::{InstallSettings, WorkspaceSettings};

use crate::harness::repository;

fn assert_documented(page: &str, phrases: impl Iterator<Item = String>) {
    let text = std::fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let missing: Vec<_> = phrases.filter(|phrase| !text.contains(phrase)).collect();
    assert!(missing.is_empty(), "docs/{page} lacks {missing:#?}");
}

#[test]
fn every_refusal_is_in_the_error_catalogue() {
    let row = |cause: &Cause| {
        format!(
            "| `{}` | {} | {} |",
            cause.code(),
            cause.status(),
            cause.rpc_code()
        )
    };
    assert_documented("errors.md", Cause::ALL.iter().map(row));
}

#[test]
fn every_setting_is_described() {
    let keys = InstallSettings::keys().chain(WorkspaceSettings::keys());
    assert_documented("configuration.md", keys.map(|key| format!("`{key}`")));
}

#[test]
fn every_event_is_described() {
    assert_documented("audit.md", kind::ALL.iter().map(|kind| format!("`{kind}`")));
}
