//! Approve and deny links. The token in a link is its credential.

mod handlers;
mod page;

use arrestor_rules::Time;
use base64::prelude::*;
pub use handlers::{decide, show};
use uuid::Uuid;

use crate::Shared;

const TAG_BYTES: usize = 32;

/// A link that makes one decision on one approval. It is valid until the approval expires.
pub struct Link {
    pub approval_id: Uuid,
    pub approve: bool,
    pub expires_at: Time,
    /// The webhook that carried the link, which is all that is known about who used it.
    pub webhook_id: String,
}

impl Link {
    /// Returns the link's URL. Its token is an authentication tag followed by the link's fields.
    pub fn url(&self, shared: &Shared) -> String {
        let action = [u8::from(self.approve)];
        let expiry = self.expires_at.timestamp_micros().to_be_bytes();
        let claims = [
            self.approval_id.as_bytes(),
            &action[..],
            &expiry,
            self.webhook_id.as_bytes(),
        ]
        .concat();
        let tag = shared.link_keys.tag(&claims);
        let token = BASE64_URL_SAFE_NO_PAD.encode([tag.as_slice(), &claims].concat());
        format!("{}/links/{token}", shared.public_url)
    }

    /// Reads a link from its token. Returns `None` if the token is malformed or its tag is wrong.
    fn open(shared: &Shared, token: &str) -> Option<Self> {
        let token = BASE64_URL_SAFE_NO_PAD.decode(token).ok()?;
        let (tag, claims) = token.split_at_checked(TAG_BYTES)?;
        if !shared.link_keys.has_tagged(claims, tag) {
            return None;
        }

        let (approval_id, rest) = claims.split_first_chunk()?;
        let (action, rest) = rest.split_first()?;
        let (expiry, webhook_id) = rest.split_first_chunk()?;
        Some(Self {
            approval_id: Uuid::from_bytes(*approval_id),
            approve: *action == 1,
            expires_at: Time::from_timestamp_micros(i64::from_be_bytes(*expiry))?,
            webhook_id: str::from_utf8(webhook_id).ok()?.into(),
        })
    }
}
