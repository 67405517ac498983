//! The gateway's side of the channel to Flightdeck.

pub mod configuration;
pub mod issuers;
pub mod poll;
pub mod ship;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use arrestor_cluster::Cluster;
use arrestor_net::channel::{self, FleetChannel};
use arrestor_net::single_flight::SingleFlight;
use arrestor_rules::settings::InstallSettings;
use arrestor_rules::signing::VerifyKeys;
use arrestor_wire::flightdeck_client::FlightdeckClient;
use arrestor_wire::{Empty, MAX_MESSAGE_BYTES};
use futures_util::future::join_all;
use tokio::sync::{Notify, SetOnce};
use tokio::task::spawn_blocking;
use tonic::{Code, Response, Status};

use crate::audit::spool::Spool;
use crate::clock::Clock;
use crate::containment::Containment;
use crate::data_dir::DataDir;
use crate::issuers::IssuerKeys;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::snapshot::{CurrentSnapshot, install_settings};

pub const TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than Flightdeck takes to give up on Postgres.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(4);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// How long a gateway that is stopping takes to ship its spool, and then to mark what is left.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);
const MARK_TIMEOUT: Duration = Duration::from_secs(1);

pub type Client = FlightdeckClient<FleetChannel>;

/// The connections to Flightdeck's replicas, and the signals that the link's tasks share.
pub struct Link {
    /// Each replica's URL and client.
    replicas: Vec<(String, Client)>,
    /// The index of the replica that answered last.
    preferred: AtomicUsize,
    verify_keys: VerifyKeys,
    /// Makes the next poll start at once.
    pub poll_now: Notify,
    /// Makes the configuration task fetch the configuration.
    configure_now: Notify,
    /// This is set once a poll has found the list and the configuration current, or has failed.
    has_caught_up: SetOnce<()>,
    /// Whether this run has fetched a configuration. The saved one may have been fitted to another release.
    has_configured: AtomicBool,
    /// How many requests Flightdeck has answered.
    answered_requests: AtomicU64,
    outage_check: SingleFlight<bool>,
    is_known_outage: AtomicBool,
    /// Whether the replica that answered the last poll is too old to store events of the local plane.
    pub lacks_local_plane: AtomicBool,
    /// The configuration came from a Flightdeck of the first release, which leaves out what it does not know.
    pub has_partial_configuration: AtomicBool,
}

/// This gateway as Flightdeck knows it: all that the tasks of this module keep up to date or report.
pub struct FleetMember {
    pub name: String,
    pub link: Arc<Link>,
    pub snapshot: Arc<CurrentSnapshot>,
    pub containment: Arc<Containment>,
    pub issuer_keys: Arc<IssuerKeys>,
    pub clock: Arc<Clock>,
    pub cluster: Arc<Cluster>,
    pub spool: Arc<Spool>,
    pub data_dir: DataDir,
    pub metrics: Arc<Metrics>,
}

impl FleetMember {
    fn settings(&self) -> InstallSettings {
        install_settings(&self.snapshot)
    }

    fn is_ready(&self) -> bool {
        self.snapshot.load().is_some() && self.containment.is_complete()
    }
}

impl Link {
    pub fn new(options: &Options) -> anyhow::Result<Self> {
        let mut replicas = Vec::new();
        for url in &options.flightdeck {
            let url = url.trim();
            let channel = channel::connect(&options.tls.endpoint(url)?, &options.fleet_token);
            let client = Client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
            replicas.push((url.to_owned(), client));
        }
        Ok(Self {
            replicas,
            preferred: AtomicUsize::new(0),
            verify_keys: options.verify_key.clone(),
            poll_now: Notify::new(),
            configure_now: Notify::new(),
            has_caught_up: SetOnce::new(),
            has_configured: false.into(),
            answered_requests: 0.into(),
            outage_check: SingleFlight::default(),
            is_known_outage: false.into(),
            lacks_local_plane: false.into(),
            has_partial_configuration: false.into(),
        })
    }

    /// Tries each replica, starting with the last that answered. Every RPC is safe to repeat.
    pub async fn ask<T, F>(&self, timeout: Duration, rpc: impl Fn(Client) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let first = self.preferred.load(Ordering::Relaxed);
        let mut failures = Vec::new();
        for index in (first..self.replicas.len()).chain(0..first) {
            let (url, client) = &self.replicas[index];
            let why = match tokio::time::timeout(timeout, rpc(client.clone())).await {
                Ok(Ok(response)) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    self.answered_requests.fetch_add(1, Ordering::Relaxed);
                    self.is_known_outage.store(false, Ordering::Relaxed);
                    return Ok(response.into_inner());
                }
                Ok(Err(status)) => channel::describe(&status),
                Err(_) => format!("no answer within {timeout:?}"),
            };
            failures.push(format!("{url}: {why}"));
        }
        anyhow::bail!("Flightdeck at {}", failures.join("; "))
    }

    /// Whether every replica is out of reach, or cannot reach Postgres. A replica that is only busy
    /// does not count as either.
    pub async fn is_outage(&self) -> bool {
        let check = async {
            let answered_before = self.answered_requests.load(Ordering::Relaxed);
            let checks = self
                .replicas
                .iter()
                .map(|(_, client)| check_database(client.clone()));
            let results = join_all(checks).await;

            // A replica that is short of CPU may miss this question, while it answers others.
            let has_answered = self.answered_requests.load(Ordering::Relaxed) != answered_before;
            let is_outage = results.iter().all(|result| match result {
                DatabaseCheck::Reached => false,
                DatabaseCheck::TimedOut => !has_answered,
                DatabaseCheck::Failed => true,
            });
            self.is_known_outage.store(is_outage, Ordering::Relaxed);
            is_outage
        };
        self.outage_check.ask(check).await
    }

    /// Whether the last check found an outage, and Flightdeck has answered nothing since.
    pub fn is_known_outage(&self) -> bool {
        self.is_known_outage.load(Ordering::Relaxed)
    }
}

/// Whether Postgres can be reached through one replica.
enum DatabaseCheck {
    Reached,
    TimedOut,
    Failed,
}

async fn check_database(mut replica: Client) -> DatabaseCheck {
    match tokio::time::timeout(OUTAGE_TIMEOUT, replica.check_database(Empty {})).await {
        Ok(Ok(database)) if database.get_ref().is_reachable => DatabaseCheck::Reached,
        Ok(Ok(_)) => DatabaseCheck::Failed,
        Ok(Err(status)) => match status.code() {
            // These come from a replica of the first release, from one with another fleet token,
            // and from one that sheds load. None of them shows an outage.
            Code::Unimplemented | Code::Unauthenticated | Code::ResourceExhausted => {
                DatabaseCheck::Reached
            }
            _ => DatabaseCheck::Failed,
        },
        Err(_timeout) => DatabaseCheck::TimedOut,
    }
}

/// Waits briefly for what has changed since the last run saved its files, such as a kill.
pub async fn catch_up(member: &FleetMember) {
    let has_saved_state = member.snapshot.load().is_some();
    if has_saved_state {
        tokio::time::timeout(TIMEOUT, member.link.has_caught_up.wait())
            .await
            .ok();
    }
}

/// Says goodbye to Flightdeck and ships the spool, once the gateway has stopped serving. What is
/// not shipped waits for the next run.
pub async fn leave(member: &Arc<FleetMember>) {
    let drain = async {
        let writer = member.clone();
        spawn_blocking(move || {
            // The spool's own thread has ended. What the disk refuses is reported, and tried again below.
            writer.spool.flush().ok();
            writer.containment.write_changes();
        })
        .await?;
        poll::say_goodbye(member).await?;
        while ship::ship_batch(member, true).await? {}
        // The second goodbye reports the empty spool. It is also needed because a Flightdeck of the
        // first release lets a late poll undo a goodbye.
        poll::say_goodbye(member).await
    };
    tokio::time::timeout(LEAVE_TIMEOUT, drain).await.ok();

    let bytes = member.spool.unshipped_bytes();
    if bytes > 0 {
        let spool = member.spool.clone();
        let marking = spawn_blocking(move || spool.mark_end());
        tokio::time::timeout(MARK_TIMEOUT, marking).await.ok();
        tracing::warn!(
            bytes,
            "stopping before Flightdeck has confirmed the spool; the next start ships the rest"
        );
    }
}
