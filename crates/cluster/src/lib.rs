//! State that gateways share, behind one small handle.

mod accounts;
mod callers;
mod histories;
mod machine;
mod membership;
mod notes;
mod peers;
mod raft;
mod redis;
mod service;
mod supervisor;
#[cfg(test)]
mod tests;
mod wait;
mod writer;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use self::redis::Redis;
use accounts::Accounts;
pub use accounts::{Claim, Mark, Reservation, Settlement, Shortfall};
use anyhow::{Context, ensure};
use arc_swap::ArcSwapOption;
use arrestor_net::channel::TlsOptions;
use arrestor_net::secret::{Tokens, random};
use arrestor_rules::revocations::AutoKill;
pub use callers::{CallerEvent, CallerReport, CallerVerdict};
use histories::Histories;
pub use histories::{Admission, Amendment, Fact, Finish};
pub use machine::Verdict;
use machine::{Command, Reply};
use notes::Notes;
pub use notes::{NoteKind, Swap};
use parking_lot::Mutex;
use peers::Peers;
use raft::Node;
use tokio::runtime::Runtime;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tonic::transport::server::TcpIncoming;
pub use wait::Wait;
use writer::Writer;

/// The version of the replicated state. Raise it whenever what is replicated, or how it is judged,
/// changes.
const FORMAT: u32 = 3;
/// A gateway that finds no working group for this long serves on its own history.
const SETTLE_TIME: Duration = Duration::from_secs(8);
/// How long a gateway that stops waits for its group to let it go.
const LEAVE_TIME: Duration = Duration::from_secs(4);

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Address on which other gateways call. It is used only with --cluster-peers
    #[arg(long, env = "ARRESTOR_CLUSTER_LISTEN", default_value = "127.0.0.1:7946", value_parser = arrestor_net::listen_address)]
    pub cluster_listen: SocketAddr,
    /// The gateways to share loop history with, separated by commas. A DNS name may stand for many, this one included
    #[arg(
        long,
        env = "ARRESTOR_CLUSTER_PEERS",
        value_name = "HOST:PORT",
        value_delimiter = ','
    )]
    pub cluster_peers: Vec<String>,
    /// Share through this Redis or Valkey instead, as redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS
    #[arg(
        long,
        env = "ARRESTOR_REDIS_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub redis_url: Option<String>,
    /// Authorities (PEM) to trust for Redis, in place of the system's roots
    #[arg(long, env = "ARRESTOR_REDIS_CA", value_name = "FILE")]
    pub redis_ca: Option<PathBuf>,
}

/// The part that this gateway plays in sharing state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Standalone,
    /// The gateway has no leader or Redis in sight, or has not been let in yet.
    Joining,
    Learner,
    Voter,
    Leader,
    Redis,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Standalone => "standalone",
            Self::Joining => "joining",
            Self::Learner => "learner",
            Self::Voter => "voter",
            Self::Leader => "leader",
            Self::Redis => "redis",
        }
    }
}

/// An event in the cluster that the gateway must act on.
pub enum News {
    /// Some gateway decided on this kill. The same one may come more than once.
    Kill(AutoKill),
    /// This gateway is in another group now, which may not know its kills.
    Regrouped,
    RoleChanged,
}

/// The verdict on a call, and which history it came from.
pub struct Judgement {
    pub verdict: Verdict,
    /// The shared history did not answer, so the verdict is from this gateway's own.
    pub is_fallback: bool,
}

/// This gateway as a member of a cluster.
struct Member {
    /// A random id that tells this process from all others. It stays the same across the Raft nodes
    /// that the process runs one after another.
    process: u64,
    address: SocketAddr,
    node: ArcSwapOption<Node>,
    peers: Arc<Peers>,
    /// The term and id of the leader that probes last showed.
    probed_leader: Mutex<Option<(u64, u64)>>,
    writer: Writer,
    role: Mutex<Role>,
    has_joined: AtomicBool,
    is_leaving: AtomicBool,
    has_left: Notify,
    news: mpsc::UnboundedSender<News>,
}

/// The handle to the shared state, in Raft or in Redis. It also keeps this gateway's own copy,
/// which decides when nothing is shared or the shared state does not answer.
#[derive(Default)]
pub struct Cluster {
    own_histories: Mutex<Histories>,
    own_notes: Mutex<Notes>,
    own_accounts: Mutex<Accounts>,
    member: Option<Arc<Member>>,
    redis: Option<Arc<Redis>>,
    started_at: Option<Instant>,
    _runtime: Option<ClusterRuntime>,
}

/// The runtime of the cluster's tasks. Unlike a bare runtime, it may be dropped inside another.
struct ClusterRuntime(Option<Runtime>);

impl Drop for ClusterRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

fn random_id() -> u64 {
    u64::from_be_bytes(random())
}

impl Cluster {
    /// Takes the cluster port, and puts its background work in `tasks`. Without peers there is neither.
    pub fn start(
        options: &Options,
        tls: &TlsOptions,
        tokens: &Tokens,
        news: mpsc::UnboundedSender<News>,
        tasks: &mut JoinSet<()>,
    ) -> anyhow::Result<Self> {
        let peers = Peers::new(&options.cluster_peers, tls, tokens).context("--cluster-peers")?;
        let started_at = Some(Instant::now());

        if let Some(url) = options.redis_url.as_deref()
            && !url.trim().is_empty()
        {
            ensure!(
                peers.is_none(),
                "give either --redis-url or --cluster-peers"
            );
            let redis = Arc::new(Redis::new(url, options.redis_ca.as_deref())?);
            tasks.spawn(redis.clone().stay_connected(news));
            return Ok(Self {
                redis: Some(redis),
                started_at,
                ..Self::default()
            });
        }
        let Some(peers) = peers else {
            return Ok(Self::default());
        };

        let mut server = tls.server(options.cluster_listen)?;
        // One call crosses many of these tasks. On one thread, none of them has to wake another thread.
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("cluster")
            .enable_all()
            .build()?;
        let runtime = ClusterRuntime(Some(runtime));
        // While this guard lives, the listener and the tasks go to the cluster's runtime.
        let runtime_guard = runtime.0.as_ref().map(Runtime::enter);

        let listener = arrestor_net::listen(options.cluster_listen, "--cluster-listen")?;
        let (writer, requests) = Writer::new();
        let member = Arc::new(Member {
            process: random_id(),
            address: listener.local_addr()?,
            node: ArcSwapOption::empty(),
            peers: Arc::new(peers),
            probed_leader: Mutex::default(),
            role: Mutex::new(Role::Joining),
            has_joined: AtomicBool::new(false),
            is_leaving: AtomicBool::new(false),
            has_left: Notify::new(),
            writer,
            news,
        });

        let router = server.add_service(service::new(&member, tokens));
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        let serve = router.serve_with_incoming(incoming);
        tasks.spawn(async { serve.await.expect("a listener that is bound keeps serving") });
        tasks.spawn(peers::resolve(member.peers.clone()));
        tasks.spawn(peers::probe(member.clone()));
        tasks.spawn(supervisor::find_group(member.clone()));
        tasks.spawn(supervisor::manage_members(member.clone()));
        tasks.spawn(writer::run(member.clone(), requests));
        drop(runtime_guard);

        Ok(Self {
            member: Some(member),
            started_at,
            _runtime: Some(runtime),
            ..Self::default()
        })
    }

    /// Runs a command on the shared state. Returns `None` if nothing is shared, or the shared state
    /// did not answer in time.
    async fn submit(&self, command: Command, wait: impl Into<Wait>) -> Option<Reply> {
        let wait = wait.into();
        match (&self.member, &self.redis) {
            (Some(member), _) => Box::pin(member.writer.submit(command, wait)).await,
            (_, Some(redis)) => Box::pin(redis.submit(command, wait)).await,
            _ => None,
        }
    }

    /// Counts one call against its session's loop history. It never fails, and waits at most `max_wait`.
    pub async fn admit(&self, admission: Admission, max_wait: Duration) -> Judgement {
        let own = Verdict::from(self.own_histories.lock().admit(&admission));
        let shared = self
            .submit(Command::Admit(admission), max_wait)
            .await
            .and_then(Reply::verdict);
        let is_fallback = shared.is_none() && (self.member.is_some() || self.redis.is_some());
        Judgement {
            is_fallback,
            verdict: shared.unwrap_or(own),
        }
    }

    /// Records a call's answer. Once this returns, every gateway of a working cluster judges the
    /// session's next call by it.
    pub async fn finish(&self, call: Finish, max_wait: Duration) {
        self.own_histories.lock().finish(&call);
        self.submit(Command::Finish(call), max_wait).await;
    }

    /// Tells a session's history of local calls something that is no call.
    pub async fn amend(&self, amendment: Amendment, max_wait: Duration) {
        self.own_histories.lock().amend(&amendment);
        self.submit(Command::Amend(amendment), max_wait).await;
    }

    /// Notes what a caller has done: in the cluster or, if that does not answer, on this gateway.
    pub async fn note_caller(&self, report: CallerReport, wait: Wait) -> CallerVerdict {
        let own = self.own_histories.lock().note_caller(&report);
        match self.submit(Command::Caller(report), wait).await {
            Some(Reply::Caller(shared)) => shared,
            _ => own,
        }
    }

    /// Returns what the note reads afterwards: in the cluster or, if that does not answer, on this gateway.
    pub async fn swap(&self, swap: Swap, wait: Wait) -> Option<Arc<str>> {
        let own = self.swap_own(&swap);
        match self.submit(Command::Swap(swap), wait).await {
            Some(Reply::Note(shared)) => shared,
            _ => own,
        }
    }

    /// Does what `swap` does, on this gateway's own notes alone.
    pub fn swap_own(&self, swap: &Swap) -> Option<Arc<str>> {
        self.own_notes.lock().swap(swap)
    }

    /// Returns false if the workspace certainly has no note of this kind. It asks no other gateway.
    pub fn may_have_notes(&self, workspace_id: &str, kind: NoteKind) -> bool {
        let is_shared = self.member.is_some() || self.redis.is_some();
        is_shared || self.own_notes.lock().has_any(workspace_id, kind)
    }

    /// Reserves budget in the cluster or, if that does not answer, on this gateway. The caller must
    /// settle the reservation whatever the answer.
    pub async fn reserve(&self, call: Reservation, wait: Wait) -> Result<(), Shortfall> {
        let own = self.own_accounts.lock().reserve(&call);
        match self.submit(Command::Reserve(call), wait).await {
            Some(Reply::Reserved(shared)) => shared,
            _ => own,
        }
    }

    /// Ends a reservation, and charges what the call really took.
    pub async fn settle(&self, call: Settlement, wait: Wait) {
        self.own_accounts.lock().settle(&call);
        self.submit(Command::Settle(call), wait).await;
    }

    /// Kills a session, or pauses a caller. Once this returns, no gateway of a working cluster admits another of its
    /// calls.
    pub async fn kill(&self, kill: AutoKill, max_wait: Duration) {
        self.submit(Command::Kill(kill), max_wait).await;
    }

    /// Sends kills again in the background, for a group or a Redis that may not know them.
    pub fn propose_again(&self, kills: Vec<AutoKill>) {
        if let Some(member) = &self.member {
            for kill in kills {
                member.writer.send(Command::Kill(kill));
            }
        } else if let Some(redis) = self.redis.clone() {
            tokio::spawn(async move {
                for kill in kills {
                    redis
                        .submit(Command::Kill(kill), Wait::Brief(LEAVE_TIME))
                        .await;
                }
            });
        }
    }

    /// Frees the history of sessions that have gone idle.
    pub fn expire(&self, now_ms: i64) {
        self.own_histories.lock().expire(now_ms);
        self.own_notes.lock().expire(now_ms);
        self.own_accounts.lock().expire(now_ms);
        if let Some(member) = &self.member {
            member.writer.send(Command::Expire { now_ms });
        }
    }

    pub fn role(&self) -> Role {
        match (&self.member, &self.redis) {
            (Some(member), _) => *member.role.lock(),
            (_, Some(redis)) if redis.is_up() => Role::Redis,
            (_, Some(_)) => Role::Joining,
            _ => Role::Standalone,
        }
    }

    /// Returns false while calls are judged on this gateway's own state, though it should be
    /// shared.
    pub fn is_healthy(&self) -> bool {
        let writes_fail = self
            .member
            .as_ref()
            .is_some_and(|member| member.writer.is_down());
        let calls_fail = self.redis.as_ref().is_some_and(|redis| redis.fails_calls());
        self.role() != Role::Joining && !writes_fail && !calls_fail
    }

    /// Whether calls should come here yet. A cluster that is down keeps no gateway unready for long.
    pub fn has_settled(&self) -> bool {
        let has_joined = match (&self.member, &self.redis) {
            (Some(member), _) => member.has_joined.load(Ordering::Relaxed),
            (_, redis) => redis.as_ref().is_none_or(|redis| redis.has_connected()),
        };
        has_joined || self.started_at.is_some_and(|at| at.elapsed() > SETTLE_TIME)
    }

    /// Hands over this gateway's vote, and its leadership, so that its end costs the others nothing.
    pub async fn leave(&self) {
        let Some(member) = &self.member else { return };
        member.is_leaving.store(true, Ordering::Relaxed);
        let confirmed = timeout(LEAVE_TIME, member.has_left.notified()).await;
        if confirmed.is_err() {
            tracing::warn!(
                "stopping before the cluster has confirmed it; \
                 the others will notice by themselves"
            );
        }
    }
}
