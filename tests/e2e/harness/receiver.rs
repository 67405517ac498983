//! An endpoint for webhooks that records what it is sent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use axum::http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Admin, eventually, serve};

#[derive(Clone, Default)]
pub struct Receiver {
    pub url: String,
    /// Each has `headers`, and its `body` as text.
    requests: Arc<Mutex<Vec<Value>>>,
    status: Arc<AtomicU16>,
}

impl Receiver {
    pub const SECRET: &str = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3";
    /// As a status: the request is taken, and never answered.
    pub const HANG: u16 = 0;

    /// Starts one, as a `json` webhook of `acme`.
    pub async fn subscribe(admin: &Admin, id: &str, events: &str) -> Self {
        let mut receiver = Self::default();
        receiver.answer_with(200);
        let Self {
            requests, status, ..
        } = receiver.clone();
        let receive = async move |headers: HeaderMap, body: String| {
            let headers: BTreeMap<_, _> = headers
                .iter()
                .map(|(name, value)| (name.as_str(), value.to_str().unwrap()))
                .collect();
            let status = StatusCode::from_u16(status.load(Ordering::Relaxed));
            requests
                .lock()
                .push(json!({ "headers": headers, "body": body }));
            let Ok(status) = status else {
                return std::future::pending().await;
            };
            status
        };
        receiver.url = serve(axum::Router::new().fallback(receive)).await + "/secret-path";
        let webhook =
            json!({ "id": id, "url": receiver.url, "secret": Self::SECRET, "events": events });
        admin.post("workspaces/acme/webhooks", webhook).await.ok();
        receiver
    }

    pub fn answer_with(&self, status: u16) {
        self.status.store(status, Ordering::Relaxed);
    }

    pub fn requests(&self) -> Vec<Value> {
        self.requests.lock().clone()
    }

    /// Waits for at least this many, and returns the bodies of all.
    pub async fn notices(&self, count: usize) -> Vec<Value> {
        let enough = async || Some(self.requests()).filter(|requests| requests.len() >= count);
        let requests = eventually(&format!("{count} webhooks"), enough).await;
        requests
            .iter()
            .map(|request| serde_json::from_str(request["body"].as_str().unwrap()).unwrap())
            .collect()
    }

    /// The approve and deny links of the notice with this number, counted from 1.
    pub async fn links(&self, number: usize) -> [String; 2] {
        let notice = self.notices(number).await.remove(number - 1);
        ["approveUrl", "denyUrl"].map(|link| notice["data"][link].as_str().unwrap().into())
    }
}
