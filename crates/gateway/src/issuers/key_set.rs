//! Reads a JWT, and checks its signature against an issuer's keys.

use std::sync::Arc;

use arrestor_rules::issuer::Claims;
use arrestor_rules::text::excerpt;
use base64::prelude::*;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;

use super::fetch::Published;

/// How many keys a token that names none is tried against.
const MAX_TRIES: usize = 8;

/// A JWT as it was presented. Nothing in it can be trusted until a key set has verified it.
pub struct Token<'a> {
    encoded: &'a [u8],
    algorithm: Algorithm,
    key_id: Option<String>,
    pub claims: Claims,
}

/// The library's own header cannot tell an unknown algorithm from a text that is no token.
#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
}

impl<'a> Token<'a> {
    /// Returns `Ok(None)` for a text that is no JWT. An error completes "The token …".
    pub fn read(encoded: &'a [u8]) -> Result<Option<Self>, String> {
        let first_part = encoded
            .split(|byte| *byte == b'.')
            .next()
            .unwrap_or_default();
        let header_json = BASE64_URL_SAFE_NO_PAD
            .decode(first_part)
            .unwrap_or_default();
        let Ok(header) = serde_json::from_slice::<Header>(&header_json) else {
            return Ok(None);
        };

        // Anyone can read an issuer's keys, so anyone could sign with one as a shared secret.
        let algorithm = match header.alg.parse::<Algorithm>() {
            Ok(algorithm) if algorithm.family() != AlgorithmFamily::Hmac => algorithm,
            _ => {
                return Err(format!(
                    "has the algorithm {:?}, and not one of RS*, PS*, ES256, ES384 and EdDSA",
                    excerpt(&header.alg)
                ));
            }
        };
        let claims = jsonwebtoken::dangerous::insecure_decode_claims(encoded)
            .map_err(|_| "is malformed, encrypted or cut short")?;
        Ok(Some(Self {
            encoded,
            algorithm,
            key_id: header.kid,
            claims,
        }))
    }
}

/// Why a key set does not verify a token.
pub enum Mismatch {
    UnknownKey(String),
    /// The token names a key that is for another algorithm.
    Algorithm,
    Signature,
}

struct Key {
    id: Option<String>,
    /// The one algorithm that it is for, if its issuer has said so.
    algorithm: Option<Algorithm>,
    decoding: DecodingKey,
}

pub struct KeySet {
    pub published: Arc<Published>,
    keys: Vec<Key>,
}

impl KeySet {
    /// Keys for encryption, and keys of an unknown kind, are left out.
    pub(super) fn read(published: Arc<Published>) -> Self {
        Self {
            keys: published.keys.iter().filter_map(Key::read).collect(),
            published,
        }
    }

    pub fn verify(&self, token: &Token) -> Result<(), Mismatch> {
        let has_named_id =
            |key: &&Key| token.key_id.is_none() || key.id.is_none() || key.id == token.key_id;
        let named = self.keys.iter().filter(has_named_id);
        if let Some(id) = &token.key_id
            && named.clone().next().is_none()
        {
            return Err(Mismatch::UnknownKey(excerpt(id)));
        }

        // The claims are judged elsewhere, by the fleet's clock and not this machine's.
        let mut validation = Validation::new(token.algorithm);
        validation.required_spec_claims.clear();
        validation.validate_exp = false;
        validation.validate_aud = false;

        let mut mismatch = Mismatch::Algorithm;
        for key in named
            .filter(|key| key.is_for(token.algorithm))
            .take(MAX_TRIES)
        {
            if jsonwebtoken::decode::<Value>(token.encoded, &key.decoding, &validation).is_ok() {
                return Ok(());
            }
            mismatch = Mismatch::Signature;
        }
        Err(mismatch)
    }
}

impl Key {
    fn read(json: &Value) -> Option<Self> {
        let jwk = Jwk::deserialize(json).ok()?;
        if !matches!(
            jwk.common.public_key_use,
            None | Some(PublicKeyUse::Signature)
        ) {
            return None;
        }
        let algorithm = match json["alg"].as_str() {
            Some(name) => Some(name.parse().ok()?),
            None => None,
        };
        Some(Self {
            decoding: DecodingKey::from_jwk(&jwk).ok()?,
            id: jwk.common.key_id,
            algorithm,
        })
    }

    fn is_for(&self, algorithm: Algorithm) -> bool {
        self.decoding.family() == algorithm.family()
            && self.algorithm.is_none_or(|own| own == algorithm)
    }
}
