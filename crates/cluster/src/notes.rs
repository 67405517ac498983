//! Small, expiring facts that every gateway should know, such as an agent's session with an upstream.

use std::collections::HashMap;
use std::sync::Arc;

use arrestor_rules::digest::Digest;
use hashlink::LinkedHashMap;
use serde::{Deserialize, Serialize};

/// Per workspace, as for loop histories.
const MAX_NOTES: usize = 200_000;

/// Replaces a note if it reads `expected`. With neither value, it only reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Swap {
    pub workspace_id: Arc<str>,
    pub subject: Digest,
    pub expected: Option<Arc<str>>,
    pub new: Option<Arc<str>>,
    pub now_ms: i64,
    pub ttl_ms: i64,
}

#[derive(Serialize, Deserialize)]
struct Note {
    text: Arc<str>,
    expires_at_ms: i64,
}

/// Each workspace's notes, oldest first.
#[derive(Default, Serialize, Deserialize)]
pub struct Notes(HashMap<Arc<str>, LinkedHashMap<Digest, Note>>);

impl Notes {
    /// Returns what the note reads afterwards.
    pub fn swap(&mut self, swap: &Swap) -> Option<Arc<str>> {
        let notes = self.0.entry(swap.workspace_id.clone()).or_default();
        let live = notes.get(&swap.subject).filter(|note| swap.now_ms < note.expires_at_ms);
        let current = live.map(|note| note.text.clone());
        if current != swap.expected {
            return current;
        }
        notes.remove(&swap.subject);
        let text = swap.new.clone()?;
        notes.insert(swap.subject, Note { text: text.clone(), expires_at_ms: swap.now_ms + swap.ttl_ms });
        if notes.len() > MAX_NOTES {
            notes.pop_front();
        }
        Some(text)
    }

    pub fn expire(&mut self, now_ms: i64) {
        self.0.retain(|_, notes| {
            notes.retain(|_, note| now_ms < note.expires_at_ms);
            !notes.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_writer_wins_until_its_note_is_withdrawn_or_expires() {
        let mut notes = Notes::default();
        let mut swap = |expected: Option<&str>, new: Option<&str>, now_ms| {
            let (expected, new) = (expected.map(Into::into), new.map(Into::into));
            let subject = Digest::of("subject");
            let swap = Swap { workspace_id: "acme".into(), subject, expected, new, now_ms, ttl_ms: 10 };
            notes.swap(&swap).as_deref().unwrap_or("nothing").to_owned()
        };
        assert_eq!(swap(None, Some("first"), 0), "first");
        assert_eq!(swap(None, Some("second"), 1), "first");
        assert_eq!(swap(Some("second"), None, 2), "first");
        assert_eq!(swap(Some("first"), None, 3), "nothing");
        assert_eq!(swap(None, Some("third"), 4), "third");
        assert_eq!(swap(None, None, 14), "nothing");
    }
}
