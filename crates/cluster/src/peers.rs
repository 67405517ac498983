//! Tracks the other gateways: the addresses that DNS and peers name, and what each last reported.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::bail;
use arrestor_net::channel::{self, TlsOptions};
use arrestor_net::secret::Tokens;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::Member;
use crate::membership::{Report, Sighting};
use crate::service::{Client, encode, exchange};

const PROBE_INTERVAL: Duration = Duration::from_millis(200);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a peer may fail to answer before it counts as gone. It is counted from the first failed
/// probe, so that a gateway which was frozen itself blames nobody.
const SILENCE_LIMIT: Duration = Duration::from_secs(2);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(1);

/// Where a process was seen. It lets a gateway find those that its own list leaves out.
#[derive(Serialize, Deserialize)]
pub struct Hint {
    pub process: u64,
    pub address: SocketAddr,
}

/// What is known of the gateway at one address.
struct Peer {
    client: Client,
    /// Whether `--cluster-peers` leads to this address at present.
    is_listed: bool,
    report: Option<Report>,
    failing_since: Option<Instant>,
    is_being_probed: bool,
    is_warned_of: bool,
}

impl Peer {
    fn is_silent(&self) -> bool {
        self.failing_since
            .is_some_and(|since| since.elapsed() >= SILENCE_LIMIT)
    }

    fn process(&self) -> Option<u64> {
        self.report.as_ref().map(|report| report.process)
    }
}

/// The table of known peers, by address.
pub struct Peers {
    /// The hosts and ports in `--cluster-peers`, of which there is at least one.
    names: Vec<(String, u16)>,
    tls: TlsOptions,
    tokens: Tokens,
    known: Mutex<HashMap<SocketAddr, Peer>>,
    peer_added: Notify,
}

fn host_and_port(text: &str) -> anyhow::Result<(String, u16)> {
    if let Some((host, port)) = text.rsplit_once(':')
        && !host.is_empty()
        && !host.contains(['/', ' '])
        && let Ok(port) = port.parse::<u16>()
    {
        return Ok((host.trim_matches(['[', ']']).into(), port));
    }
    bail!("`{text}` is not HOST:PORT")
}

impl Peers {
    /// Checks the list of peers. Returns `None` if it is empty.
    pub fn new(list: &[String], tls: &TlsOptions, tokens: &Tokens) -> anyhow::Result<Option<Self>> {
        let names = list
            .iter()
            .map(|name| name.trim())
            .filter(|name| !name.is_empty())
            .map(host_and_port)
            .collect::<anyhow::Result<Vec<_>>>()?;
        if names.is_empty() {
            return Ok(None);
        }

        for (host, port) in &names {
            // This connects to nothing, but shows now whether TLS is set up for this host.
            let ip = host.parse().unwrap_or(IpAddr::from([127, 0, 0, 1]));
            tls.peer_endpoint(SocketAddr::new(ip, *port), host)?;
        }
        Ok(Some(Self {
            names,
            tls: tls.clone(),
            tokens: tokens.clone(),
            known: Mutex::default(),
            peer_added: Notify::new(),
        }))
    }

    /// Returns the peer at `address`, and adds it first if it is new.
    fn add<'a>(
        &self,
        known: &'a mut HashMap<SocketAddr, Peer>,
        address: SocketAddr,
        host: &str,
    ) -> Option<&'a mut Peer> {
        let vacant = match known.entry(address) {
            Entry::Occupied(peer) => return Some(peer.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let endpoint = match self.tls.peer_endpoint(address, host) {
            Ok(endpoint) => endpoint,
            Err(why) => {
                tracing::warn!("cannot use the peer {address}: {why:#}");
                return None;
            }
        };

        let client = Client::new(channel::connect(&endpoint, &self.tokens));
        self.peer_added.notify_one();
        Some(vacant.insert(Peer {
            client,
            is_listed: false,
            report: None,
            failing_since: None,
            is_being_probed: false,
            is_warned_of: false,
        }))
    }

    /// Adds the addresses of processes that are not known yet.
    pub fn learn(&self, hints: impl IntoIterator<Item = Hint>) {
        let mut known = self.known.lock();
        for Hint { process, address } in hints {
            if !known.values().any(|peer| peer.process() == Some(process)) {
                let (first_host, _) = &self.names[0];
                self.add(&mut known, address, first_host);
            }
        }
    }

    /// Returns where the processes are that answer at present.
    pub fn hints(&self) -> Vec<Hint> {
        let known = self.known.lock();
        let mut hints = Vec::new();
        for (&address, peer) in known.iter() {
            if peer.failing_since.is_none()
                && let Some(process) = peer.process()
            {
                hints.push(Hint { process, address });
            }
        }
        hints
    }

    /// Returns the other processes that have not fallen silent.
    pub fn sightings(&self, own_process: u64) -> Vec<Sighting> {
        let known = self.known.lock();
        let mut sightings = Vec::new();
        for peer in known.values() {
            if let Some(report) = &peer.report
                && report.process != own_process
                && !peer.is_silent()
            {
                sightings.push(Sighting {
                    report: report.clone(),
                    is_answering: peer.failing_since.is_none(),
                });
            }
        }
        sightings
    }

    /// Returns a client for the peer that runs a Raft node, at an address that answers if possible.
    pub fn client(&self, node_id: u64) -> Option<Client> {
        let known = self.known.lock();
        let runs_node = |peer: &&Peer| {
            peer.report
                .as_ref()
                .and_then(|report| report.seat)
                .is_some_and(|seat| seat.id == node_id)
        };
        known
            .values()
            .filter(runs_node)
            .min_by_key(|peer| peer.failing_since.is_some())
            .map(|peer| peer.client.clone())
    }

    /// Forgets unlisted addresses that are silent or redundant, and returns those to probe now.
    fn start_probes(&self) -> Vec<(SocketAddr, Client)> {
        let mut known = self.known.lock();
        let listed: HashSet<_> = known
            .values()
            .filter(|peer| peer.is_listed)
            .filter_map(Peer::process)
            .collect();
        let is_redundant = |peer: &Peer| {
            peer.process()
                .is_some_and(|process| listed.contains(&process))
        };
        known.retain(|_, peer| peer.is_listed || !(peer.is_silent() || is_redundant(peer)));

        let mut to_probe = Vec::new();
        for (address, peer) in known.iter_mut() {
            if !peer.is_being_probed {
                peer.is_being_probed = true;
                to_probe.push((*address, peer.client.clone()));
            }
        }
        to_probe
    }

    /// Records the outcome of a probe, and warns once of a peer that has fallen silent.
    fn finish_probe(&self, address: SocketAddr, outcome: Result<Report, String>, is_leaving: bool) {
        let mut known = self.known.lock();
        let Some(peer) = known.get_mut(&address) else {
            return;
        };
        peer.is_being_probed = false;
        match outcome {
            Ok(report) => {
                peer.report = Some(report);
                peer.failing_since = None;
                peer.is_warned_of = false;
            }
            Err(why) => {
                peer.failing_since.get_or_insert_with(Instant::now);
                // Gateways that stop together are bound to miss each other.
                if !is_leaving && peer.is_silent() && !peer.is_warned_of {
                    peer.is_warned_of = true;
                    tracing::warn!("the peer at {address} does not answer: {why}");
                }
            }
        }
    }
}

/// Looks up the listed names again and again. An address that leaves DNS is kept while it answers,
/// because a terminating pod still has a vote to hand over.
pub async fn resolve(peers: Arc<Peers>) {
    let mut unresolved = HashSet::new();
    loop {
        let lookups = peers
            .names
            .iter()
            .map(|(host, port)| tokio::net::lookup_host((host.as_str(), *port)));
        let answers = join_all(lookups).await;
        {
            let mut known = peers.known.lock();
            for peer in known.values_mut() {
                peer.is_listed = false;
            }
            for ((host, _), answer) in peers.names.iter().zip(answers) {
                let addresses = match answer {
                    Ok(addresses) => addresses,
                    Err(why) => {
                        if unresolved.insert(host) {
                            tracing::warn!("cannot resolve the peer {host}: {why}");
                        }
                        continue;
                    }
                };
                unresolved.remove(host);
                for address in addresses {
                    if let Some(peer) = peers.add(&mut known, address, host) {
                        peer.is_listed = true;
                    }
                }
            }
        }
        sleep(RESOLVE_INTERVAL).await;
    }
}

/// Asks every peer for its report, again and again. Each probe is a task of its own, so that a
/// frozen peer delays no other.
pub async fn probe(member: Arc<Member>) {
    let hello = encode(&Hint {
        process: member.process,
        address: member.address,
    });
    let mut probes = JoinSet::new();
    loop {
        // Finished probes stay in the set until they are taken out.
        while probes.try_join_next().is_some() {}

        for (address, mut client) in member.peers.start_probes() {
            let member = member.clone();
            let hello = hello.clone();
            probes.spawn(async move {
                let asked =
                    exchange::<(Report, Vec<Hint>), _>(0, hello, |envelope| client.probe(envelope));
                let (outcome, hints) = match timeout(PROBE_TIMEOUT, asked).await {
                    Ok(Ok((report, hints))) => (Ok(report), hints),
                    Ok(Err(status)) => (Err(channel::describe(&status)), Vec::new()),
                    Err(_) => (
                        Err(format!("no answer within {PROBE_TIMEOUT:?}")),
                        Vec::new(),
                    ),
                };
                let is_leaving = member.is_leaving.load(Ordering::Relaxed);
                member.peers.finish_probe(address, outcome, is_leaving);
                member.peers.learn(hints);
            });
        }
        timeout(PROBE_INTERVAL, member.peers.peer_added.notified())
            .await
            .ok();
    }
}
