//! Who is out there: the addresses that DNS and other gateways name, and what each last reported.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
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
/// Counted from the first failed probe, so that a gateway which was frozen itself blames nobody.
const SILENCE: Duration = Duration::from_secs(2);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(1);

/// Where a process was seen. It lets a gateway find those that its own list leaves out.
#[derive(Serialize, Deserialize)]
pub struct Hint {
    pub process: u64,
    pub address: SocketAddr,
}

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
            .is_some_and(|since| since.elapsed() >= SILENCE)
    }

    fn process(&self) -> Option<u64> {
        self.report.as_ref().map(|report| report.process)
    }
}

pub struct Peers {
    names: Vec<(String, u16)>,
    tls: TlsOptions,
    tokens: Tokens,
    known: Mutex<HashMap<SocketAddr, Peer>>,
    found: Notify,
}

fn host_and_port(text: &str) -> anyhow::Result<(String, u16)> {
    let parts = text
        .rsplit_once(':')
        .filter(|(host, _)| !host.is_empty() && !host.contains(['/', ' ']));
    let parsed = parts
        .and_then(|(host, port)| Some((host.trim_matches(['[', ']']).into(), port.parse().ok()?)));
    parsed.with_context(|| format!("`{text}` is not HOST:PORT"))
}

impl Peers {
    /// `None` if the list is empty.
    pub fn new(list: &[String], tls: &TlsOptions, tokens: &Tokens) -> anyhow::Result<Option<Self>> {
        let names = list
            .iter()
            .map(|name| name.trim())
            .filter(|name| !name.is_empty());
        let names = names
            .map(host_and_port)
            .collect::<anyhow::Result<Vec<_>>>()?;
        for (host, port) in &names {
            // Connects to nothing, but shows now whether TLS is set up for this host.
            tls.peer_endpoint(
                (host.parse().unwrap_or(IpAddr::from([127, 0, 0, 1])), *port).into(),
                host,
            )?;
        }
        let (tls, tokens) = (tls.clone(), tokens.clone());
        Ok((!names.is_empty()).then(|| Self {
            names,
            tls,
            tokens,
            known: Mutex::default(),
            found: Notify::new(),
        }))
    }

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
        let endpoint = self.tls.peer_endpoint(address, host);
        let endpoint = endpoint
            .inspect_err(|why| tracing::warn!("cannot use the peer {address}: {why:#}"))
            .ok()?;
        let client = Client::new(channel::connect(&endpoint, &self.tokens));
        self.found.notify_one();
        Some(vacant.insert(Peer {
            client,
            is_listed: false,
            report: None,
            failing_since: None,
            is_being_probed: false,
            is_warned_of: false,
        }))
    }

    pub fn learn(&self, hints: impl IntoIterator<Item = Hint>) {
        let mut known = self.known.lock();
        for Hint { process, address } in hints {
            if !known.values().any(|peer| peer.process() == Some(process)) {
                self.add(&mut known, address, &self.names[0].0);
            }
        }
    }

    pub fn hints(&self) -> Vec<Hint> {
        let known = self.known.lock();
        let answering = known
            .iter()
            .filter(|(_, peer)| peer.failing_since.is_none());
        answering
            .filter_map(|(address, peer)| {
                Some(Hint {
                    process: peer.process()?,
                    address: *address,
                })
            })
            .collect()
    }

    /// The other processes that have not fallen silent.
    pub fn sightings(&self, own_process: u64) -> Vec<Sighting> {
        let known = self.known.lock();
        let sighting = |peer: &Peer| {
            let report = peer
                .report
                .clone()
                .filter(|report| report.process != own_process && !peer.is_silent())?;
            Some(Sighting {
                report,
                is_answering: peer.failing_since.is_none(),
            })
        };
        known.values().filter_map(sighting).collect()
    }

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
    fn due(&self) -> Vec<(SocketAddr, Client)> {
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
        let idle = known.iter_mut().filter(|(_, peer)| !peer.is_being_probed);
        idle.map(|(address, peer)| {
            peer.is_being_probed = true;
            (*address, peer.client.clone())
        })
        .collect()
    }

    fn note(&self, address: SocketAddr, outcome: Result<Report, String>, is_leaving: bool) {
        let mut known = self.known.lock();
        let Some(peer) = known.get_mut(&address) else {
            return;
        };
        peer.is_being_probed = false;
        match outcome {
            Ok(report) => {
                (peer.report, peer.failing_since, peer.is_warned_of) = (Some(report), None, false)
            }
            Err(why) => {
                peer.failing_since.get_or_insert_with(Instant::now);
                // Gateways that stop together are bound to miss each other.
                if !is_leaving
                    && peer.is_silent()
                    && !std::mem::replace(&mut peer.is_warned_of, true)
                {
                    tracing::warn!("the peer at {address} does not answer: {why}");
                }
            }
        }
    }
}

/// An address that leaves DNS is kept while it answers: a terminating pod still has a vote to hand over.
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
            known.values_mut().for_each(|peer| peer.is_listed = false);
            for ((host, _), answer) in peers.names.iter().zip(answers) {
                match &answer {
                    Err(why) if unresolved.insert(host) => {
                        tracing::warn!("cannot resolve the peer {host}: {why}")
                    }
                    Err(_) => {}
                    Ok(_) => _ = unresolved.remove(host),
                }
                for address in answer.into_iter().flatten() {
                    if let Some(peer) = peers.add(&mut known, address, host) {
                        peer.is_listed = true;
                    }
                }
            }
        }
        sleep(RESOLVE_INTERVAL).await;
    }
}

/// Each probe is a task of its own, so that a frozen peer delays no other.
pub async fn probe(member: Arc<Member>) {
    let (hello, mut probes) = (
        encode(&Hint {
            process: member.process,
            address: member.address,
        }),
        JoinSet::new(),
    );
    loop {
        while probes.try_join_next().is_some() {}
        for (address, mut client) in member.peers.due() {
            let (member, hello) = (member.clone(), hello.clone());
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
                member
                    .peers
                    .note(address, outcome, member.is_leaving.load(Ordering::Relaxed));
                member.peers.learn(hints);
            });
        }
        timeout(PROBE_INTERVAL, member.peers.found.notified())
            .await
            .ok();
    }
}
