//! A load balancer that sends each request to the next gateway, and signs it with `acme`'s key.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, Bytes};
use axum::http::request::Parts;
use axum::response::Response;
use reqwest::header::{CONNECTION, TRANSFER_ENCODING};

use super::{ACME_KEY, Server, client, serve};

pub struct Balancer {
    pub url: String,
    turns: Arc<AtomicUsize>,
}

impl Balancer {
    pub async fn over(gateways: &[Server]) -> Self {
        let urls: Vec<_> = gateways.iter().map(|gateway| gateway.url.clone()).collect();
        let turns = Arc::new(AtomicUsize::new(0));
        let next = turns.clone();
        let proxy = move |head: Parts, body: Bytes| {
            let gateway = &urls[next.fetch_add(1, Ordering::Relaxed) % urls.len()];
            pass(format!("{gateway}{}", head.uri), head, body)
        };
        Self {
            url: serve(axum::Router::new().fallback(proxy)).await,
            turns,
        }
    }

    pub fn requests(&self) -> usize {
        self.turns.load(Ordering::Relaxed)
    }
}

async fn pass(url: String, mut head: Parts, body: Bytes) -> Response {
    head.headers.insert(
        "authorization",
        format!("Bearer {ACME_KEY}").parse().unwrap(),
    );
    let request = client()
        .request(head.method, url)
        .headers(head.headers)
        .body(body);
    let mut response = Response::from(request.send().await.unwrap()).map(Body::new);
    for name in [CONNECTION, TRANSFER_ENCODING] {
        response.headers_mut().remove(name);
    }
    response
}
