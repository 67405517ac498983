//! Captured content, as a gateway's spool carries it to Flightdeck. It never enters a chain.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Time;

/// What the key that seals captured content is derived for, from the gateways' sealing keys.
pub const KEY_PURPOSE: &str = "captured-content";
/// How a line of captured content begins. No event does.
const LINE_START: &[u8] = br#"{"capturedPart":"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    Arguments,
    Result,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Arguments => "arguments",
            Self::Result => "result",
        }
    }

    /// What binds a sealed text to its place, so that it cannot be shown as another call's.
    pub fn sealing_context(self, workspace_id: &str, call_id: Uuid) -> Vec<u8> {
        format!("{workspace_id}\n{call_id}\n{}", self.name()).into_bytes()
    }
}

/// One line of the spool.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CapturedLine {
    pub captured_part: Part,
    pub workspace_id: String,
    pub session_id: Option<String>,
    pub call_id: Uuid,
    pub captured_at: Time,
    /// A sealed [`CapturedText`], in URL-safe base64.
    pub sealed: String,
}

impl CapturedLine {
    /// Whether a line is meant as one of these, even if it has been damaged further on.
    pub fn begins(line: &[u8]) -> bool {
        line.starts_with(LINE_START)
    }
}

/// The arguments or the result of a call, up to the workspace's limit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct CapturedText {
    pub text: String,
    /// The size of the whole.
    pub bytes: u64,
    /// Whether `text` is only its beginning.
    pub truncated: bool,
}

impl CapturedText {
    pub fn cut_from(whole: &str, max_bytes: usize) -> Self {
        let mut captured = Self::default();
        captured.append(whole, max_bytes);
        captured
    }

    /// Adds as much of a further piece as fits.
    pub fn append(&mut self, piece: &str, max_bytes: usize) {
        if !self.truncated {
            let room = max_bytes.saturating_sub(self.text.len());
            self.text += &piece[..piece.floor_char_boundary(room)];
        }
        self.bytes += piece.len() as u64;
        self.truncated = self.bytes > self.text.len() as u64;
    }

    /// The bytes that are sealed: the size of the whole, and then the text.
    pub fn encode(&self) -> Vec<u8> {
        [&self.bytes.to_be_bytes(), self.text.as_bytes()].concat()
    }

    pub fn decode(plain: &[u8]) -> Option<Self> {
        let (size, text) = plain.split_first_chunk()?;
        let bytes = u64::from_be_bytes(*size);
        Some(Self {
            text: str::from_utf8(text).ok()?.into(),
            bytes,
            truncated: bytes > text.len() as u64,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_cut_between_characters_and_nothing_follows_the_cut() {
        let mut captured = CapturedText::cut_from("aé€", 5);
        captured.append("b", 5);
        assert_eq!(captured.text, "aé");
        assert_eq!(captured.bytes, 7);
        assert!(captured.truncated);
        assert_eq!(CapturedText::decode(&captured.encode()), Some(captured));
        assert!(!CapturedText::cut_from("aé€", 6).truncated);
    }

    #[test]
    fn a_line_is_known_by_its_beginning() {
        let line = CapturedLine {
            captured_part: Part::Result,
            workspace_id: "acme".into(),
            session_id: None,
            call_id: Uuid::nil(),
            captured_at: Time::UNIX_EPOCH,
            sealed: String::new(),
        };
        assert!(CapturedLine::begins(&serde_json::to_vec(&line).unwrap()));
    }
}
