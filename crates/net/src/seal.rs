//! Authenticated encryption under a key ring. A sealed value names its key, so keys can rotate.

use std::str::FromStr;
use std::sync::Arc;

use arrestor_rules::digest::Digest;
use arrestor_rules::signing::{InvalidKey, decode_keys};
use base64::prelude::*;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;

use crate::secret::random;

const KEY_ID_BYTES: usize = 4;
const SALT_BYTES: usize = 16;

/// A list of keys. The first one seals, and any of them opens.
#[derive(Clone)]
pub struct KeyRing(Arc<[[u8; 32]]>);

/// Why a sealed value did not open.
#[derive(Debug, thiserror::Error)]
pub enum Unsealable {
    #[error("it was sealed under a key that is not in the key ring")]
    UnknownKey,
    #[error("it is damaged, or was sealed for something else")]
    Damaged,
}

impl FromStr for KeyRing {
    type Err = InvalidKey;

    fn from_str(list: &str) -> Result<Self, InvalidKey> {
        Ok(Self(decode_keys(list)?.into()))
    }
}

/// Computes the HMAC-SHA256 of `label` under `secret`.
fn derive(secret: &[u8], label: &[u8]) -> [u8; 32] {
    let mut key = [0; 32];
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), label);
    key.copy_from_slice(tag.as_ref());
    key
}

/// Returns the cipher and nonce for one value. Every value gets a key of its own, derived from its
/// salt, so no number of values can repeat a nonce under one key.
fn cipher(key: &[u8; 32], salt: &[u8]) -> (LessSafeKey, Nonce) {
    let key =
        UnboundKey::new(&CHACHA20_POLY1305, &derive(key, salt)).expect("the key has 32 bytes");
    (
        LessSafeKey::new(key),
        Nonce::assume_unique_for_key([0; NONCE_LEN]),
    )
}

impl KeyRing {
    /// Derives one key for `purpose` from each of the secrets, of which there must be at least one.
    pub fn derived_from(
        secrets: impl IntoIterator<Item = impl AsRef<[u8]>>,
        purpose: &str,
    ) -> Self {
        let keys = secrets
            .into_iter()
            .map(|secret| derive(secret.as_ref(), purpose.as_bytes()));
        Self(keys.collect())
    }

    pub fn for_purpose(&self, purpose: &str) -> Self {
        Self::derived_from(self.keys(), purpose)
    }

    pub fn keys(&self) -> &[[u8; 32]] {
        &self.0
    }

    /// Returns the keys in the form that `from_str` reads.
    pub fn reveal(&self) -> String {
        self.0
            .iter()
            .map(|key| BASE64_STANDARD.encode(key))
            .collect::<Vec<_>>()
            .join(",")
    }

    /// Encrypts a value. It opens only with the same `context`, which binds it to its owner.
    pub fn seal(&self, context: &[u8], plain: &[u8]) -> Vec<u8> {
        let key = &self.0[0];
        let salt = random::<SALT_BYTES>();
        let (cipher, nonce) = cipher(key, &salt);
        let mut body = plain.to_vec();
        cipher
            .seal_in_place_append_tag(nonce, Aad::from(context), &mut body)
            .expect("the value is under 256 GiB");
        [&Digest::of(key).0[..KEY_ID_BYTES], &salt, &body].concat()
    }

    /// Decrypts what `seal` made: a key's id, a salt and the encrypted body.
    pub fn open(&self, context: &[u8], sealed: &[u8]) -> Result<Vec<u8>, Unsealable> {
        let (head, body) = sealed
            .split_at_checked(KEY_ID_BYTES + SALT_BYTES)
            .ok_or(Unsealable::Damaged)?;
        let (id, salt) = head.split_at(KEY_ID_BYTES);
        let key = self
            .0
            .iter()
            .find(|key| Digest::of(key).0.starts_with(id))
            .ok_or(Unsealable::UnknownKey)?;

        let (cipher, nonce) = cipher(key, salt);
        let mut body = body.to_vec();
        let length = cipher
            .open_in_place(nonce, Aad::from(context), &mut body)
            .map_err(|_| Unsealable::Damaged)?
            .len();
        body.truncate(length);
        Ok(body)
    }

    /// Authenticates a value that need not be hidden, with HMAC-SHA256.
    pub fn tag(&self, message: &[u8]) -> [u8; 32] {
        derive(&self.0[0], message)
    }

    /// Whether any key of the ring made `tag` for `message`.
    pub fn has_tagged(&self, message: &[u8], tag: &[u8]) -> bool {
        self.0.iter().any(|key| {
            let key = hmac::Key::new(hmac::HMAC_SHA256, key);
            hmac::verify(&key, message, tag).is_ok()
        })
    }

    /// Seals a value, in characters that suit a header or a line of a file.
    pub fn seal_text(&self, context: &[u8], plain: &[u8]) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(self.seal(context, plain))
    }

    pub fn open_text(&self, context: &[u8], sealed: &[u8]) -> Result<Vec<u8>, Unsealable> {
        let sealed = BASE64_URL_SAFE_NO_PAD
            .decode(sealed)
            .map_err(|_| Unsealable::Damaged)?;
        self.open(context, &sealed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_after_rotation_and_only_in_its_own_context() {
        let sealed = KeyRing::derived_from(["old"], "test").seal(b"acme", b"credential");
        let rotated = KeyRing::derived_from(["new", "old"], "test");
        assert_eq!(rotated.open(b"acme", &sealed).unwrap(), b"credential");
        assert!(matches!(
            rotated.open(b"globex", &sealed),
            Err(Unsealable::Damaged)
        ));
        assert!(matches!(
            KeyRing::derived_from(["new"], "test").open(b"acme", &sealed),
            Err(Unsealable::UnknownKey)
        ));
        for length in 0..sealed.len() {
            assert!(rotated.open(b"acme", &sealed[..length]).is_err());
        }
    }
}
