//! Ed25519-signed JSON documents. Flightdeck signs; gateways and auditors hold only public keys.

use std::str::FromStr;
use std::sync::Arc;

use base64::prelude::*;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Something signed. Its purpose is signed with it, so one kind can never pass for another.
pub trait Document: Serialize + DeserializeOwned {
    const PURPOSE: &'static str;
}

#[derive(Clone, Debug)]
pub struct Signed {
    pub payload: String,
    pub signature: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
#[error("a key is 32 bytes in base64, as `arrestor keygen` prints it")]
pub struct InvalidKey;

/// Reads a comma-separated list of keys, which is never empty.
pub fn decode_keys(list: &str) -> Result<Vec<[u8; 32]>, InvalidKey> {
    let decode = |key: &str| BASE64_STANDARD.decode(key.trim()).ok()?.try_into().ok();
    list.split(',').map(|key| decode(key).ok_or(InvalidKey)).collect()
}

/// The first key signs, and documents signed by any of them are trusted.
#[derive(Clone)]
pub struct SigningKeys(Arc<[Ed25519KeyPair]>);

impl FromStr for SigningKeys {
    type Err = InvalidKey;

    fn from_str(list: &str) -> Result<Self, InvalidKey> {
        let pair = |seed: &[u8; 32]| Ed25519KeyPair::from_seed_unchecked(seed).map_err(|_| InvalidKey);
        decode_keys(list)?.iter().map(pair).collect::<Result<_, _>>().map(Self)
    }
}

impl SigningKeys {
    pub fn sign<D: Document>(&self, document: &D) -> Signed {
        #[derive(Serialize)]
        struct WithPurpose<'a, D> {
            purpose: &'static str,
            #[serde(flatten)]
            document: &'a D,
        }
        let payload = serde_json::to_string(&WithPurpose { purpose: D::PURPOSE, document })
            .expect("documents are structs with text keys");
        let signature = self.0[0].sign(payload.as_bytes()).as_ref().to_vec();
        Signed { payload, signature }
    }

    pub fn verify_keys(&self) -> VerifyKeys {
        VerifyKeys(self.0.iter().map(|pair| pair.public_key().as_ref().to_vec()).collect())
    }
}

#[derive(Clone)]
pub struct VerifyKeys(Vec<Vec<u8>>);

#[derive(Debug, thiserror::Error)]
pub enum Untrusted {
    #[error("its signature matches no verify key")]
    Signature,
    #[error("it was signed for another purpose, `{0}`")]
    Purpose(String),
    #[error("this release cannot read it: {0}")]
    Unreadable(#[from] serde_json::Error),
}

impl FromStr for VerifyKeys {
    type Err = InvalidKey;

    fn from_str(list: &str) -> Result<Self, InvalidKey> {
        Ok(Self(decode_keys(list)?.into_iter().map(Vec::from).collect()))
    }
}

impl std::fmt::Display for VerifyKeys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.iter().map(|key| BASE64_STANDARD.encode(key)).collect::<Vec<_>>().join(","))
    }
}

impl VerifyKeys {
    pub fn open<D: Document>(&self, signed: &Signed) -> Result<D, Untrusted> {
        #[derive(Deserialize)]
        struct Purpose {
            purpose: String,
        }
        let payload = signed.payload.as_bytes();
        let signed_by =
            |key| UnparsedPublicKey::new(&ED25519, key).verify(payload, &signed.signature).is_ok();
        if !self.0.iter().any(signed_by) {
            return Err(Untrusted::Signature);
        }
        match serde_json::from_slice(payload)? {
            Purpose { purpose } if purpose == D::PURPOSE => Ok(serde_json::from_slice(payload)?),
            Purpose { purpose } => Err(Untrusted::Purpose(purpose)),
        }
    }
}

#[cfg(test)]
pub(crate) fn test_keys(seed: u8) -> SigningKeys {
    BASE64_STANDARD.encode([seed; 32]).parse().unwrap()
}
