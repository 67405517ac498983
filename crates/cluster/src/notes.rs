//! Small, expiring facts that every gateway should know, such as an agent's session with an upstream.

use std::collections::HashMap;
use std::sync::Arc;

use arrestor_rules::digest::Digest;
use hashlink::LinkedHashMap;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

/// The limit for each kind in each workspace, so that a flood of one kind evicts no other.
const MAX_NOTES: usize = 200_000;
const KINDS: usize = 4;

/// What a note is about.
///
/// A note has no field for it, so a note's expiry tells: in milliseconds, it leaves this remainder
/// when it is divided by the number of kinds. That way the first release reads the same notes in Redis.
#[derive(Clone, Copy, Debug)]
pub enum NoteKind {
    /// A call has an approval, so no outage may release it.
    Approval,
    /// A round of a call has been continued, or a stored conversation lacks the output of a call.
    Round,
    /// What a model has asked for or answered, and in which session.
    ToolUse,
    /// An agent's session with an MCP server.
    UpstreamSession,
}

impl NoteKind {
    /// Returns the `ttl_ms` for a note of this kind. It is up to 3 ms longer than `lifetime_ms`.
    pub fn ttl_ms(self, now_ms: i64, lifetime_ms: i64) -> i64 {
        lifetime_ms + (self as i64 - now_ms - lifetime_ms).rem_euclid(KINDS as i64)
    }
}

/// A compare-and-swap, which replaces a note if it reads `expected`. With neither value, it only
/// reads.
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

/// One workspace's notes by kind, oldest first. A snapshot holds them as one map.
#[derive(Default, Deserialize)]
#[serde(from = "LinkedHashMap<Digest, Note>")]
struct WorkspaceNotes([LinkedHashMap<Digest, Note>; KINDS]);

impl WorkspaceNotes {
    fn get(&self, subject: &Digest) -> Option<&Note> {
        self.0.iter().find_map(|notes| notes.get(subject))
    }

    fn remove(&mut self, subject: &Digest) {
        for notes in &mut self.0 {
            notes.remove(subject);
        }
    }

    fn insert(&mut self, subject: Digest, note: Note) {
        // The expiry tells the note's kind, as `NoteKind` explains.
        let kind = note.expires_at_ms.rem_euclid(KINDS as i64) as usize;
        let of_its_kind = &mut self.0[kind];
        of_its_kind.insert(subject, note);
        if of_its_kind.len() > MAX_NOTES {
            of_its_kind.pop_front();
        }
    }

    fn count(&self) -> usize {
        self.0.iter().map(LinkedHashMap::len).sum()
    }
}

impl From<LinkedHashMap<Digest, Note>> for WorkspaceNotes {
    fn from(all: LinkedHashMap<Digest, Note>) -> Self {
        let mut sorted = Self::default();
        for (subject, note) in all {
            sorted.insert(subject, note);
        }
        sorted
    }
}

impl Serialize for WorkspaceNotes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.count()))?;
        for (subject, note) in self.0.iter().flatten() {
            map.serialize_entry(subject, note)?;
        }
        map.end()
    }
}

/// The notes of every workspace.
#[derive(Default, Serialize, Deserialize)]
pub struct Notes(HashMap<Arc<str>, WorkspaceNotes>);

impl Notes {
    /// Returns what the note reads afterwards.
    pub fn swap(&mut self, swap: &Swap) -> Option<Arc<str>> {
        let notes = self.0.entry(swap.workspace_id.clone()).or_default();
        let live = notes
            .get(&swap.subject)
            .filter(|note| swap.now_ms < note.expires_at_ms);
        let current = live.map(|note| note.text.clone());
        if current != swap.expected {
            return current;
        }

        notes.remove(&swap.subject);
        let text = swap.new.clone()?;
        let note = Note {
            text: text.clone(),
            expires_at_ms: swap.now_ms + swap.ttl_ms,
        };
        notes.insert(swap.subject, note);
        Some(text)
    }

    pub fn has_any(&self, workspace_id: &str, kind: NoteKind) -> bool {
        let notes = self.0.get(workspace_id);
        notes.is_some_and(|notes| !notes.0[kind as usize].is_empty())
    }

    pub fn expire(&mut self, now_ms: i64) {
        self.0.retain(|_, workspace| {
            for notes in &mut workspace.0 {
                notes.retain(|_, note| now_ms < note.expires_at_ms);
            }
            workspace.count() > 0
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
            let expected = expected.map(Into::into);
            let new = new.map(Into::into);
            let subject = Digest::of("subject");
            let swap = Swap {
                workspace_id: "acme".into(),
                subject,
                expected,
                new,
                now_ms,
                ttl_ms: 10,
            };
            notes.swap(&swap).as_deref().unwrap_or("nothing").to_owned()
        };
        assert_eq!(swap(None, Some("first"), 0), "first");
        assert_eq!(swap(None, Some("second"), 1), "first");
        assert_eq!(swap(Some("second"), None, 2), "first");
        assert_eq!(swap(Some("first"), None, 3), "nothing");
        assert_eq!(swap(None, Some("third"), 4), "third");
        assert_eq!(swap(None, None, 14), "nothing");
    }

    fn write(
        notes: &mut Notes,
        kind: NoteKind,
        number: usize,
        text: Option<&str>,
    ) -> Option<Arc<str>> {
        let mut subject = Digest::default();
        subject.0[..8].copy_from_slice(&number.to_be_bytes());
        let now_ms = number as i64;
        let ttl_ms = kind.ttl_ms(now_ms, 3_600_000);
        let new = text.map(Into::into);
        notes.swap(&Swap {
            workspace_id: "acme".into(),
            subject,
            expected: None,
            new,
            now_ms,
            ttl_ms,
        })
    }

    #[test]
    fn a_flood_of_one_kind_evicts_no_other_even_after_a_snapshot() {
        let others = [
            NoteKind::Approval,
            NoteKind::Round,
            NoteKind::UpstreamSession,
        ];
        let mut notes = Notes::default();
        for (number, kind) in others.into_iter().enumerate() {
            write(&mut notes, kind, number, Some("kept"));
        }
        let snapshot = postcard::to_stdvec(&notes).unwrap();
        // The first release reads a snapshot as this type.
        let released: HashMap<String, LinkedHashMap<Digest, Note>> =
            postcard::from_bytes(&snapshot).unwrap();
        assert_eq!(released["acme"].len(), others.len());

        let mut notes: Notes = postcard::from_bytes(&snapshot).unwrap();
        for number in 10..=10 + MAX_NOTES {
            write(&mut notes, NoteKind::ToolUse, number, Some("flood"));
        }
        assert_eq!(write(&mut notes, NoteKind::ToolUse, 10, None), None);
        for (number, kind) in others.into_iter().enumerate() {
            assert_eq!(
                write(&mut notes, kind, number, None).as_deref(),
                Some("kept"),
                "{kind:?}"
            );
        }
    }
}
