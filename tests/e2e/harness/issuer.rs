//! An issuer of tokens that publishes as little as it may, and whose keys a test can change.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::serve;

#[derive(Clone, Default)]
pub struct Issuer(Arc<Mutex<Published>>);

#[derive(Default)]
struct Published {
    url: String,
    /// Each has its id. The last one signs.
    keys: Vec<(String, EncodingKey)>,
    is_down: bool,
    key_fetches: usize,
}

impl Issuer {
    pub const AUDIENCE: &str = "arrestor";

    pub async fn start() -> Self {
        let issuer = Self::default();
        let routes = axum::Router::new().fallback(answer);
        let url = serve(routes.with_state(issuer.clone())).await;
        issuer.0.lock().url = url;
        issuer.add_key();
        issuer
    }

    pub fn url(&self) -> String {
        self.0.lock().url.clone()
    }

    /// It as the issuer `corp` of a fleet file. `changes` add fields, or replace them.
    pub fn spec(&self, changes: Value) -> Value {
        merged(
            json!({ "id": "corp", "issuer": self.url(), "audience": Self::AUDIENCE }),
            changes,
        )
    }

    /// Publishes a new key, and signs with that from now on.
    pub fn add_key(&self) {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let key = EncodingKey::from_ec_der(&pair.serialize_der());
        self.0
            .lock()
            .keys
            .push((uuid::Uuid::new_v4().to_string(), key));
    }

    pub fn withdraw_oldest_key(&self) {
        self.0.lock().keys.remove(0);
    }

    pub fn set_down(&self, is_down: bool) {
        self.0.lock().is_down = is_down;
    }

    pub fn key_fetches(&self) -> usize {
        self.0.lock().key_fetches
    }

    /// The claims of a token for `alice` that lasts an hour. `changes` add claims, or replace them.
    pub fn claims(&self, changes: Value) -> Value {
        let claims = json!({
            "iss": self.url(), "aud": Self::AUDIENCE, "sub": "alice",
            "exp": chrono::Utc::now().timestamp() + 3600, "jti": uuid::Uuid::new_v4(),
        });
        merged(claims, changes)
    }

    pub fn token(&self, changes: Value) -> String {
        let claims = self.claims(changes);
        let (id, key) = self.0.lock().keys.last().cloned().unwrap();
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some(id);
        jsonwebtoken::encode(&header, &claims, &key).unwrap()
    }
}

/// A null among the changes removes its member.
fn merged(mut object: Value, changes: Value) -> Value {
    let members = object.as_object_mut().unwrap();
    members.extend(changes.as_object().unwrap().clone());
    members.retain(|_, value| !value.is_null());
    object
}

async fn answer(State(issuer): State<Issuer>, uri: Uri) -> Result<Json<Value>, StatusCode> {
    let mut published = issuer.0.lock();
    if published.is_down {
        return Err(StatusCode::SERVICE_UNAVAILABLE);
    }
    let url = published.url.clone();
    match uri.path() {
        "/.well-known/openid-configuration" => {
            Ok(Json(json!({ "issuer": url, "jwks_uri": url + "/keys" })))
        }
        "/keys" => {
            published.key_fetches += 1;
            // Real lists hold keys of kinds that no library knows yet.
            let mut keys = vec![json!({ "kty": "AKP", "alg": "ML-DSA-44", "pub": "AA" })];
            for (id, key) in &published.keys {
                let mut jwk = Jwk::from_encoding_key(key, Algorithm::ES256).unwrap();
                jwk.common.key_id = Some(id.clone());
                keys.push(json!(jwk));
            }
            Ok(Json(json!({ "keys": keys })))
        }
        _ => Err(StatusCode::NOT_FOUND),
    }
}
