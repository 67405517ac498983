//! The gateway's side of the channel to Flightdeck.

pub mod configuration;
pub mod poll;
pub mod ship;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use arrestor_net::channel::{self, FleetChannel};
use arrestor_rules::signing::VerifyKeys;
use arrestor_wire::MAX_MESSAGE_BYTES;
use arrestor_wire::flightdeck_client::FlightdeckClient;
use tokio::sync::Notify;
use tonic::{Response, Status};

use crate::{Options, Shared};

pub const TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub type Client = FlightdeckClient<FleetChannel>;

pub struct Link {
    replicas: Vec<(String, Client)>,
    preferred: AtomicUsize,
    verify_keys: VerifyKeys,
    pub poll_now: Notify,
    configure_now: Notify,
}

impl Link {
    pub fn new(options: &Options) -> anyhow::Result<Self> {
        let replica = |url: &str| {
            let channel = channel::connect(&options.tls.endpoint(url)?, &options.fleet_token);
            anyhow::Ok((url.to_owned(), Client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)))
        };
        Ok(Self {
            replicas: options.flightdeck.iter().map(|url| replica(url.trim())).collect::<Result<_, _>>()?,
            preferred: AtomicUsize::new(0),
            verify_keys: options.verify_key.clone(),
            poll_now: Notify::new(),
            configure_now: Notify::new(),
        })
    }

    /// Tries each replica, starting with the last that answered. Every RPC is safe to repeat.
    pub async fn ask<T, F>(&self, timeout: Duration, rpc: impl Fn(Client) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (first, mut failures) = (self.preferred.load(Ordering::Relaxed), Vec::new());
        for index in (first..self.replicas.len()).chain(0..first) {
            let (url, client) = &self.replicas[index];
            let why = match tokio::time::timeout(timeout, rpc(client.clone())).await {
                Ok(Ok(response)) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(response.into_inner());
                }
                Ok(Err(status)) => channel::describe(&status),
                Err(_) => format!("no answer within {timeout:?}"),
            };
            failures.push(format!("{url}: {why}"));
        }
        anyhow::bail!("Flightdeck at {}", failures.join("; "))
    }
}

/// The last words of a gateway that has stopped serving. What is not shipped waits for its next run.
pub async fn leave(shared: &Arc<Shared>) {
    let drain = async {
        poll::say_goodbye(shared).await?;
        while ship::next(shared, true).await? {}
        anyhow::Ok(())
    };
    tokio::time::timeout(Duration::from_secs(5), drain).await.ok();
    let bytes = shared.recorder.spool.unshipped_bytes();
    if bytes > 0 {
        tracing::warn!(
            bytes,
            "stopping before Flightdeck has confirmed the spool; the next start ships the rest"
        );
    }
}
