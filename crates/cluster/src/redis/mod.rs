//! The shared state in Redis or Valkey, for fleets in which Raft would cost every pod too much.

mod log;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use arc_swap::ArcSwapOption;
use arrestor_net::trouble::Trouble;
use arrestor_rules::call::SessionId;
use arrestor_rules::loops::CallerHistory;
use arrestor_rules::revocations::{AutoKill, DEFAULT_KILL_TTL};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, RedisError, RedisResult, TlsCertificates};
use tokio::sync::mpsc;
use tokio::time::{Instant, interval, sleep, timeout};

use crate::accounts::{IDLE_MS, Reservation, Settlement, Shortfall};
use crate::machine::{Command, Reply};
use crate::service::encode;
use crate::{FORMAT, News, Wait};

const PROBE_INTERVAL: Duration = Duration::from_millis(200);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a failed call counts against Redis's health, if no call succeeds after it.
const FAILURE_MEMORY: Duration = Duration::from_secs(10);

/// The connection to Redis, and what is known of its health.
pub struct Redis {
    client: Client,
    connection: ArcSwapOption<MultiplexedConnection>,
    /// Set by a call that got no answer, and cleared by the next probe that does.
    is_down: AtomicBool,
    has_connected: AtomicBool,
    /// The error with which Redis last answered a call. The next probe takes it, and looks for the cause.
    refusal: Mutex<Option<RedisError>>,
    /// When the last call failed. Probes can pass while every call fails, since they wait far longer.
    call_failed_at: Mutex<Option<Instant>>,
    /// Logs once that calls time out, and once that they no longer do.
    slowness: Mutex<Trouble>,
    /// The channel on which gateways publish kills. Channels span databases, so its name includes
    /// the number of this one.
    kills_channel: String,
}

/// The format of notes, budget accounts and published kills. It has stayed as the first release had
/// it, so gateways of both releases share those. A session's log is in the cluster's `FORMAT`.
const FIRST_FORMAT: u32 = 1;

/// Builds the key of a log. The braces keep all that belongs to one session in one slot.
fn key(workspace_id: &str, subject: impl std::fmt::Display, kind: &str) -> String {
    format!("arrestor:{FIRST_FORMAT}:{{{workspace_id}:{subject}}}:{kind}")
}

fn probe_key() -> String {
    format!("arrestor:{FIRST_FORMAT}:probe")
}

fn session_key(workspace_id: &str, session: &SessionId) -> String {
    format!("arrestor:{FORMAT}:{{{workspace_id}:{session}}}:session")
}

/// How the announcement of a pause begins. A gateway of the first release reads this as invalid
/// text, and so does not take the pause for a kill that it should report.
const PAUSE_MARK: &[u8] = b"\x01\xff";

/// The message by which the other gateways hear of a kill or a pause.
fn announcement_of(kill: &AutoKill) -> Vec<u8> {
    let mark = if kill.is_pause() { PAUSE_MARK } else { &[] };
    [mark, &encode(kill)].concat()
}

fn kill_in(announcement: &[u8]) -> Option<AutoKill> {
    let encoded = announcement
        .strip_prefix(PAUSE_MARK)
        .unwrap_or(announcement);
    postcard::from_bytes(encoded).ok()
}

impl Redis {
    /// Prepares a client, without connecting. No error repeats the URL, which may hold a password.
    pub fn new(url: &str, authorities: Option<&Path>) -> anyhow::Result<Self> {
        let invalid = |_| {
            anyhow!(
                "--redis-url must look like redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS"
            )
        };
        let mut client = Client::open(url.trim()).map_err(invalid)?;
        if let Some(path) = authorities {
            let pem = std::fs::read(path)
                .with_context(|| format!("cannot read {} (--redis-ca)", path.display()))?;
            let certificates = TlsCertificates {
                client_tls: None,
                root_cert: Some(pem),
            };
            client = Client::build_with_tls(client.get_connection_info().clone(), certificates)
                .context("--redis-ca")?;
        }

        let database = client.get_connection_info().redis_settings().db();
        let kills_channel = format!("arrestor:{FIRST_FORMAT}:{database}:kills");
        Ok(Self {
            client,
            connection: ArcSwapOption::empty(),
            is_down: true.into(),
            has_connected: false.into(),
            refusal: Mutex::default(),
            call_failed_at: Mutex::default(),
            slowness: Mutex::default(),
            kills_channel,
        })
    }

    pub fn has_connected(&self) -> bool {
        self.has_connected.load(Ordering::Relaxed)
    }

    pub fn is_up(&self) -> bool {
        !self.is_down.load(Ordering::Relaxed)
    }

    /// Whether the last call failed, and did so recently.
    pub fn fails_calls(&self) -> bool {
        self.call_failed_at
            .lock()
            .is_some_and(|at| at.elapsed() < FAILURE_MEMORY)
    }

    /// Runs a command. Returns `None` if Redis did not answer in time, or is known to be down.
    /// Nothing is ever sent twice.
    pub async fn submit(&self, command: Command, wait: Wait) -> Option<Reply> {
        let is_urgent = matches!(command, Command::Kill(_));
        let max_wait = match wait {
            Wait::Brief(_) if !self.is_up() && !is_urgent => return None,
            // A Redis that has been slow is asked too, until a probe gives the connection up.
            Wait::Brief(max_wait) | Wait::Patient(max_wait) => max_wait,
        };
        let connection = self.connection.load_full()?;
        let answer = timeout(max_wait, self.send((*connection).clone(), command)).await;
        let answer =
            answer.map_err(|_| format!("no answer within {max_wait:?} (`cluster-timeout`)"));
        match self
            .slowness
            .lock()
            .note("share state through Redis", answer)
        {
            Some(Ok(reply)) => {
                *self.call_failed_at.lock() = None;
                return reply;
            }
            Some(Err(refusal)) => *self.refusal.lock() = Some(refusal),
            None => {}
        }

        *self.call_failed_at.lock() = Some(Instant::now());
        self.is_down.store(true, Ordering::Relaxed);
        None
    }

    /// Routes a command to the log or logs that it concerns.
    async fn send(
        &self,
        mut redis: MultiplexedConnection,
        command: Command,
    ) -> RedisResult<Option<Reply>> {
        let (key, ttl_ms) = match &command {
            Command::Admit(call) => (session_key(&call.workspace_id, &call.session), call.ttl_ms),
            // The lifetime is short: an answer extends no history, and one that has expired need
            // not be kept for it.
            Command::Finish(call) => (session_key(&call.workspace_id, &call.session), 1000),
            Command::Amend(news) => (session_key(&news.workspace_id, &news.session), 1000),
            Command::Caller(report) => (
                session_key(&report.workspace_id, &report.caller),
                CallerHistory::IDLE_MS,
            ),
            Command::Swap(swap) => {
                let key = key(&swap.workspace_id, swap.subject, "note");
                if swap.expected.is_none() && swap.new.is_none() {
                    return log::read(redis, key, command).await;
                }
                (key, swap.ttl_ms)
            }
            Command::Kill(kill) => {
                redis::cmd("PUBLISH")
                    .arg(&self.kills_channel)
                    .arg(announcement_of(kill))
                    .exec_async(&mut redis)
                    .await?;
                // The kill carries its own end. The key need only last that long, whatever this clock says.
                (
                    session_key(&kill.workspace_id, &kill.session_id),
                    DEFAULT_KILL_TTL.num_milliseconds(),
                )
            }
            Command::Reserve(call) => return reserve(redis, call).await,
            Command::Settle(call) => return settle(redis, call).await,
            Command::Expire { .. } | Command::Ping => return Ok(Some(Reply::Done)),
        };
        log::append(redis, key, command, ttl_ms).await
    }

    /// Keeps a connection, and passes on the other gateways' kills.
    pub async fn stay_connected(self: Arc<Self>, news: mpsc::UnboundedSender<News>) {
        let mut last_failure = String::new();
        loop {
            let Err(failure) = self.listen(&news, &mut last_failure).await;
            self.is_down.store(true, Ordering::Relaxed);
            if self.connection.swap(None).is_some() {
                news.send(News::RoleChanged).ok();
            }
            if last_failure != failure.to_string() {
                last_failure = failure.to_string();
                tracing::warn!(
                    "Redis does not answer as it must, \
                     so this gateway judges on its own history: {failure}"
                );
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// Connects, and then passes on kills and probes Redis until something fails.
    async fn listen(
        &self,
        news: &mpsc::UnboundedSender<News>,
        last_failure: &mut String,
    ) -> anyhow::Result<std::convert::Infallible> {
        let connect = async {
            let mut kills = self.client.get_async_pubsub().await?;
            kills.subscribe(&self.kills_channel).await?;
            let config = AsyncConnectionConfig::new().set_response_timeout(None);
            let subscription = kills.split();
            let connection = self
                .client
                .get_multiplexed_async_connection_with_config(&config)
                .await?;
            RedisResult::Ok((subscription, connection))
        };
        let ((mut subscription, mut kills), mut connection) =
            timeout(PROBE_TIMEOUT, connect).await??;
        timeout(PROBE_TIMEOUT, self.try_everything(&mut connection)).await??;

        self.connection.store(Some(connection.clone().into()));
        self.is_down.store(false, Ordering::Relaxed);
        self.has_connected.store(true, Ordering::Relaxed);
        *self.call_failed_at.lock() = None;
        if !last_failure.is_empty() {
            last_failure.clear();
            tracing::info!("Redis answers again");
        }
        // It may have restarted, and lost the kills that Flightdeck has not stored yet.
        news.send(News::Regrouped).ok();
        news.send(News::RoleChanged).ok();

        let mut probes = interval(PROBE_INTERVAL);
        let mut trouble = Trouble::default();
        loop {
            tokio::select! {
                message = kills.next() => {
                    let message = message.context("it closed the connection")?;
                    if let Some(kill) = kill_in(message.get_payload_bytes()) {
                        news.send(News::Kill(kill)).ok();
                    }
                }
                _ = probes.tick() => {
                    timeout(PROBE_TIMEOUT, self.probe(&mut connection, &mut trouble)).await??;
                    timeout(PROBE_TIMEOUT, subscription.ping::<redis::Value>()).await??;
                    self.is_down.store(false, Ordering::Relaxed);
                }
            }
        }
    }

    /// Checks that Redis takes writes. After it has refused a call, this checks all that calls
    /// need.
    async fn probe(
        &self,
        redis: &mut MultiplexedConnection,
        trouble: &mut Trouble,
    ) -> RedisResult<()> {
        let Some(refusal) = self.refusal.lock().take() else {
            return log::try_appending(redis, &probe_key()).await;
        };
        self.try_everything(redis).await?;
        // Redis works, so the cause lies with that call's key.
        trouble.note("share a call's state through Redis", Err::<(), _>(refusal));
        Ok(())
    }

    /// Fails if Redis would refuse anything that calls need.
    async fn try_everything(&self, redis: &mut MultiplexedConnection) -> RedisResult<()> {
        log::try_everything(redis, &probe_key()).await?;
        // Gateways ignore a message that is no kill.
        redis::cmd("PUBLISH")
            .arg(&self.kills_channel)
            .arg("")
            .exec_async(redis)
            .await
    }
}

/// Reserves each claim separately, since each account has a key of its own.
///
/// It stops at the first that does not fit, so that a caller who is over its own cap takes no room
/// under the workspace's. The settlement gives back the claims before that one.
async fn reserve(redis: MultiplexedConnection, call: &Reservation) -> RedisResult<Option<Reply>> {
    for (index, claim) in call.claims.iter().enumerate() {
        // Redis never evicts one account for another, so it needs no such claim.
        if claim.only_keeps_account() {
            continue;
        }
        let alone = Command::Reserve(Reservation {
            claims: vec![claim.clone()],
            ..call.clone()
        });
        let key = key(&call.workspace_id, claim.account, "account");
        match log::append(redis.clone(), key, alone, IDLE_MS).await? {
            Some(Reply::Reserved(Ok(()))) => {}
            Some(Reply::Reserved(Err(shortfall))) => {
                let shortfall = Shortfall {
                    claim: index,
                    ..shortfall
                };
                return Ok(Some(Reply::Reserved(Err(shortfall))));
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(Reply::Reserved(Ok(()))))
}

/// Settles each account separately, under its own key.
async fn settle(redis: MultiplexedConnection, call: &Settlement) -> RedisResult<Option<Reply>> {
    let appends = call.amounts.iter().map(|&(account, amount)| {
        let alone = Command::Settle(Settlement {
            amounts: vec![(account, amount)],
            ..call.clone()
        });
        log::append(
            redis.clone(),
            key(&call.workspace_id, account, "account"),
            alone,
            IDLE_MS,
        )
    });
    try_join_all(appends).await?;
    Ok(Some(Reply::Done))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_release_hears_of_kills_and_not_of_pauses() {
        let pause = AutoKill::pausing("acme".into(), "billing", 0, String::new(), String::new());
        for kill in [crate::machine::tests::kill("s"), pause] {
            let announcement = announcement_of(&kill);
            let as_first_release = postcard::from_bytes::<AutoKill>(&announcement);
            assert_eq!(as_first_release.is_err(), kill.is_pause());
            assert_eq!(kill_in(&announcement), Some(kill));
        }
    }
}
