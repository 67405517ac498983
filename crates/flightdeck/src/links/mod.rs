//! Approve and deny links. The token in a link is its credential.

mod page;

use arrestor_rules::Time;
use base64::prelude::*;
pub use page::{decide, show};
use uuid::Uuid;

use crate::Shared;

const TAG_BYTES: usize = 32;

/// One decision on one approval, until that expires.
pub struct Link {
    pub approval_id: Uuid,
    pub approve: bool,
    pub expires_at: Time,
    /// The webhook that carried it, which is all that is known of who used it.
    pub webhook_id: String,
}

impl Link {
    pub fn url(&self, shared: &Shared) -> String {
        let (action, expiry) = (
            [u8::from(self.approve)],
            self.expires_at.timestamp_micros().to_be_bytes(),
        );
        let claims = [
            self.approval_id.as_bytes(),
            &action[..],
            &expiry,
            self.webhook_id.as_bytes(),
        ]
        .concat();
        let token = BASE64_URL_SAFE_NO_PAD
            .encode([shared.link_keys.tag(&claims).as_slice(), &claims].concat());
        format!("{}/links/{token}", shared.public_url)
    }

    fn open(shared: &Shared, token: &str) -> Option<Self> {
        let token = BASE64_URL_SAFE_NO_PAD.decode(token).ok()?;
        let (_, claims) = token
            .split_at_checked(TAG_BYTES)
            .filter(|(tag, claims)| shared.link_keys.has_tagged(claims, tag))?;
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
