//! Tells when two names stand for one person.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::digest::Digest;

/// The claims in which providers name the holder of a token.
const NAMING_CLAIMS: [&str; 7] = [
    "sub",
    "email",
    "preferred_username",
    "upn",
    "unique_name",
    "oid",
    "uid",
];

/// All the names by which someone is known, whether or not anybody has verified them.
///
/// They serve only to refuse a vote, and never to admit one. They are kept as digests.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aliases(Vec<Digest>);

impl Aliases {
    pub fn of(name: &str) -> Self {
        let mut aliases = Self::default();
        aliases.add(name);
        aliases
    }

    pub fn add(&mut self, name: &str) {
        let name = name.trim().to_lowercase();
        let digest = Digest::of(&name);
        if !name.is_empty() && !self.0.contains(&digest) {
            self.0.push(digest);
        }
    }

    pub fn add_claims(&mut self, claims: &Map<String, Value>) {
        for claim in NAMING_CLAIMS {
            if let Some(Value::String(name)) = claims.get(claim) {
                self.add(name);
            }
        }
    }

    pub fn is_same_person(&self, other: &Self) -> bool {
        self.0.iter().any(|alias| other.0.contains(alias))
    }
}

pub fn is_email_address(text: &str) -> bool {
    let Some((mailbox, domain)) = text.split_once('@') else {
        return false;
    };
    let is_stray = |c: char| c.is_whitespace() || "<>,;".contains(c);
    !mailbox.is_empty() && !domain.is_empty() && !domain.contains('@') && !text.contains(is_stray)
}
