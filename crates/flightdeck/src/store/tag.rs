//! Entity tags, by which a save can tell that what it changes was changed meanwhile.

use std::fmt;

use arrestor_rules::digest::Digest;
use serde::Serialize;

/// Stands for one state of something that the API shows. It is written with its quotes.
#[derive(PartialEq, Eq)]
pub struct Tag(Digest);

impl Tag {
    pub fn of(shown: &impl Serialize) -> Self {
        let json = serde_json::to_vec(shown).expect("what is shown has text keys");
        Self(Digest::of(json))
    }

    /// Whether an `If-Match` header lists this tag. A proxy that compresses marks tags as weak, so
    /// that mark is ignored.
    pub fn is_in(&self, if_match: &str) -> bool {
        let own = self.0.to_string();
        let names_it = |listed: &str| {
            let listed = listed.trim().trim_start_matches("W/");
            listed == "*" || listed.trim_matches('"') == own
        };
        if_match.split(',').any(names_it)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0)
    }
}
