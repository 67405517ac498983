//! Ed25519-signed JSON documents. Flightdeck signs; gateways and auditors hold only public keys.

use std::str::FromStr;
use std::sync::Arc;

use base64::prelude::*;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Something signed. Its purpose is signed with it, so one kind can never pass for another.
pub trait Document: Serialize + DeserializeOwned {
    const PURPOSE: &'static str;
}

/// A document's JSON, and the signature over exactly those bytes.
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
    list.split(',')
        .map(|key| decode(key).ok_or(InvalidKey))
        .collect()
}

/// The private keys. The first key signs, and documents signed by any of them are trusted.
#[derive(Clone)]
pub struct SigningKeys(Arc<[SigningKey]>);

impl FromStr for SigningKeys {
    type Err = InvalidKey;

    fn from_str(list: &str) -> Result<Self, InvalidKey> {
        let seeds = decode_keys(list)?;
        Ok(Self(seeds.iter().map(SigningKey::from_bytes).collect()))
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

        let payload = serde_json::to_string(&WithPurpose {
            purpose: D::PURPOSE,
            document,
        })
        .expect("documents are structs with text keys");
        let signature = self.0[0].sign(payload.as_bytes()).to_bytes().to_vec();
        Signed { payload, signature }
    }

    pub fn verify_keys(&self) -> VerifyKeys {
        VerifyKeys(
            self.0
                .iter()
                .map(|key| key.verifying_key().to_bytes())
                .collect(),
        )
    }
}

/// Public keys as they were given. Bytes that are no point on the curve verify nothing.
#[derive(Clone)]
pub struct VerifyKeys(Vec<[u8; 32]>);

/// Why a signed document was not accepted.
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
        decode_keys(list).map(Self)
    }
}

impl std::fmt::Display for VerifyKeys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let encoded: Vec<_> = self
            .0
            .iter()
            .map(|key| BASE64_STANDARD.encode(key))
            .collect();
        f.write_str(&encoded.join(","))
    }
}

impl VerifyKeys {
    /// Checks a document's signature and purpose, and then reads it.
    pub fn open<D: Document>(&self, signed: &Signed) -> Result<D, Untrusted> {
        #[derive(Deserialize)]
        struct Purpose {
            purpose: String,
        }

        let payload = signed.payload.as_bytes();
        let signature =
            Signature::from_slice(&signed.signature).map_err(|_| Untrusted::Signature)?;
        let mut keys = self
            .0
            .iter()
            .filter_map(|bytes| VerifyingKey::from_bytes(bytes).ok());
        if !keys.any(|key| key.verify_strict(payload, &signature).is_ok()) {
            return Err(Untrusted::Signature);
        }

        let Purpose { purpose } = serde_json::from_slice(payload)?;
        if purpose != D::PURPOSE {
            return Err(Untrusted::Purpose(purpose));
        }
        Ok(serde_json::from_slice(payload)?)
    }
}

#[cfg(test)]
pub(crate) fn test_keys(seed: u8) -> SigningKeys {
    BASE64_STANDARD.encode([seed; 32]).parse().unwrap()
}

#[cfg(test)]
mod tests {
    use ring::signature::{Ed25519KeyPair, KeyPair};

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Greeting {
        text: String,
    }

    impl Document for Greeting {
        const PURPOSE: &'static str = "greeting";
    }

    /// The first release signed with ring, so its keys and signatures are ring's.
    #[test]
    fn keys_and_signatures_are_the_same_bytes_as_in_the_first_release() {
        for seed in 0..20 {
            let released = Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap();
            let keys = test_keys(seed);
            let signed = keys.sign(&Greeting {
                text: "é".repeat(seed.into()),
            });

            assert_eq!(
                keys.verify_keys().to_string(),
                BASE64_STANDARD.encode(released.public_key())
            );
            assert_eq!(
                signed.signature,
                released.sign(signed.payload.as_bytes()).as_ref()
            );
            assert!(keys.verify_keys().open::<Greeting>(&signed).is_ok());
        }
    }

    #[test]
    fn a_weak_key_verifies_nothing() {
        // This key is the curve's neutral point. Under lax rules, one signature fits every message.
        let mut neutral = [0; 32];
        neutral[0] = 1;
        let payload = test_keys(1)
            .sign(&Greeting {
                text: "forged".into(),
            })
            .payload;
        let forged = Signed {
            payload,
            signature: [neutral, [0; 32]].concat(),
        };
        let opened = VerifyKeys(vec![neutral]).open::<Greeting>(&forged);
        assert!(matches!(opened, Err(Untrusted::Signature)));
    }
}
