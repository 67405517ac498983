//! The hash chain, its checkpoints, and the lines of an export.

use std::borrow::Cow;
use std::fmt;

use base64::prelude::*;
use ring::hmac;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Time;
use crate::digest::Digest;
use crate::signing::{Document, Signed};

/// Names one of a workspace's audit chains.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ChainId {
    pub workspace_id: String,
    pub chain: String,
}

impl ChainId {
    pub fn main(workspace_id: &str) -> Self {
        Self {
            workspace_id: workspace_id.into(),
            chain: "main".into(),
        }
    }
}

impl fmt::Display for ChainId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.workspace_id, self.chain)
    }
}

/// The newest record of a chain. An empty chain is at position 0, with a hash of zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub position: i64,
    pub hash: Digest,
}

/// What ties one event to its place in a chain.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub position: i64,
    pub prev_hash: Digest,
    pub hmac: Digest,
    pub hash: Digest,
}

impl Link {
    /// The link of the event that was put right after `head` with this HMAC.
    pub fn after(id: &ChainId, head: Head, hmac: Digest, event: &[u8]) -> Self {
        let position = head.position + 1;
        let header = header(&id.workspace_id, &id.chain, position, &head.hash);
        Self {
            position,
            prev_hash: head.hash,
            hmac,
            hash: hash(&header, &hmac, event),
        }
    }

    /// The head of a chain that ends with this link.
    pub fn as_head(&self) -> Head {
        Head {
            position: self.position,
            hash: self.hash,
        }
    }

    /// The head of the chain before this link.
    pub fn head_before(&self) -> Head {
        Head {
            position: self.position - 1,
            hash: self.prev_hash,
        }
    }
}

/// The text that says where a record stands. The hash and the HMAC both start with it.
fn header(workspace_id: &str, chain: &str, position: i64, prev_hash: &Digest) -> String {
    format!("{workspace_id}\n{chain}\n{position}\n{prev_hash}\n")
}

/// Hashes a record. The hash covers the HMAC too, so that an auditor without the secret still sees
/// if that was altered.
fn hash(header: &str, hmac: &Digest, event: &[u8]) -> Digest {
    Digest::of_joined([
        header.as_bytes(),
        hmac.hex().as_str().as_bytes(),
        b"\n",
        event,
    ])
}

/// The HMAC keys. Without one, whoever can write to the database cannot forge a record.
pub struct ChainKeys(Vec<hmac::Key>);

impl ChainKeys {
    /// Takes the keys in order. The first key writes, and all are tried when a record is checked.
    pub fn new(keys: &[[u8; 32]]) -> Self {
        Self(
            keys.iter()
                .map(|key| hmac::Key::new(hmac::HMAC_SHA256, key))
                .collect(),
        )
    }

    /// Computes the link that puts this event right after `head`.
    fn link(key: &hmac::Key, id: &ChainId, head: Head, event: &[u8]) -> Link {
        let position = head.position + 1;
        let header = header(&id.workspace_id, &id.chain, position, &head.hash);

        let mut context = hmac::Context::with_key(key);
        context.update(header.as_bytes());
        context.update(event);
        let mut hmac = Digest::default();
        hmac.0.copy_from_slice(context.sign().as_ref());
        Link {
            position,
            prev_hash: head.hash,
            hmac,
            hash: hash(&header, &hmac, event),
        }
    }

    /// Links an event to the end of the chain, and moves `head` on to it.
    pub fn append(&self, id: &ChainId, head: &mut Head, event: &[u8]) -> Link {
        let link = Self::link(&self.0[0], id, *head, event);
        *head = link.as_head();
        link
    }

    /// Whether a holder of one of these keys put this event right after `head`.
    pub fn follows(&self, id: &ChainId, head: Head, stored: &Link, event: &[u8]) -> bool {
        self.0
            .iter()
            .map(|key| Self::link(key, id, head, event))
            .any(|link| {
                (link.position, link.prev_hash, link.hmac, link.hash)
                    == (stored.position, stored.prev_hash, stored.hmac, stored.hash)
            })
    }
}

/// Flightdeck's signed statement that a chain held these records.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    pub deployment: Uuid,
    #[serde(flatten)]
    pub id: ChainId,
    /// The first position covered, so that a cut head shows as a cut tail does.
    pub first: i64,
    pub position: i64,
    pub hash: Digest,
    pub issued_at: Time,
    /// The workspace asked for, if only one was.
    pub scope: Option<String>,
    /// How many checkpoints were issued together, so that a whole missing chain shows.
    pub chains: usize,
    /// The last record that retention has removed, if it has removed any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut: Option<Head>,
}

impl Document for Checkpoint {
    const PURPOSE: &'static str = "arrestor.audit-checkpoint.v1";
}

/// One event with its link, as an export holds it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Record<'a> {
    #[serde(borrow)]
    pub workspace_id: Cow<'a, str>,
    #[serde(borrow)]
    pub chain: Cow<'a, str>,
    pub position: i64,
    pub prev_hash: Digest,
    pub hmac: Digest,
    pub hash: Digest,
    /// The stored bytes as a JSON string, so that any JSON reader gets them back exactly.
    pub event: Cow<'a, str>,
}

impl<'a> Record<'a> {
    pub fn new(id: &'a ChainId, link: &Link, event: &'a str) -> Self {
        Self {
            workspace_id: id.workspace_id.as_str().into(),
            chain: id.chain.as_str().into(),
            position: link.position,
            prev_hash: link.prev_hash,
            hmac: link.hmac,
            hash: link.hash,
            event: event.into(),
        }
    }

    pub fn matches_its_hash(&self) -> bool {
        let header = header(
            &self.workspace_id,
            &self.chain,
            self.position,
            &self.prev_hash,
        );
        hash(&header, &self.hmac, self.event.as_bytes()) == self.hash
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignedCheckpoint {
    /// The signed bytes, as a JSON string.
    pub checkpoint: String,
    pub signature: String,
}

impl From<Signed> for SignedCheckpoint {
    fn from(signed: Signed) -> Self {
        Self {
            checkpoint: signed.payload,
            signature: BASE64_STANDARD.encode(signed.signature),
        }
    }
}

impl From<SignedCheckpoint> for Signed {
    fn from(line: SignedCheckpoint) -> Self {
        // A signature that is not base64 verifies no better than an empty one.
        Self {
            payload: line.checkpoint,
            signature: BASE64_STANDARD.decode(line.signature).unwrap_or_default(),
        }
    }
}

/// One line of an export.
pub enum Line<'a> {
    Record(Record<'a>),
    Checkpoint(SignedCheckpoint),
}

impl<'a> Line<'a> {
    /// Reads a line. If it is neither kind, the error says why it is not a record.
    pub fn parse(line: &'a [u8]) -> Result<Self, serde_json::Error> {
        let record_error = match serde_json::from_slice(line) {
            Ok(record) => return Ok(Self::Record(record)),
            Err(error) => error,
        };
        match serde_json::from_slice(line) {
            Ok(checkpoint) => Ok(Self::Checkpoint(checkpoint)),
            Err(_) => Err(record_error),
        }
    }
}
