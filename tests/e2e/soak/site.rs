//! The processes, and the cables between them.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;

use super::crew::{Crew, Fate};
use super::history::History;
use super::voters::{self, APPROVERS, QUORUM};
use super::witness;
use super::world::World;
use crate::harness::*;

pub const GATEWAYS: usize = 3;
pub const FLIGHTDECKS: usize = 2;
pub const MAX_OPEN_PER_KEY: usize = 4;
pub const APPROVAL_SECONDS: u64 = 4;
/// Of the workspace `initech`, whose approvals outlast the run.
pub const PATIENT_KEY: &str = "initech-key-0123456789abcdefghij";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Node {
    Gateway(usize),
    Flightdeck(usize),
    Postgres,
    Redis,
}

/// What the gateways share their state through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    Raft,
    Redis,
}

#[derive(Default)]
struct Network(Vec<([Node; 2], Cable)>);

impl Network {
    /// Returns the address at which `from` reaches `to`.
    async fn lay(&mut self, from: Node, to: Node, address: &str) -> String {
        let cable = Cable::to(address.trim_start_matches("http://")).await;
        let near_end = cable.address.clone();
        self.0.push(([from, to], cable));
        near_end
    }
}

pub struct Site {
    pub deployment: Deployment,
    replica: Server,
    standby: Postgres,
    pub redis: Option<RedisServer>,
    /// One for each gateway.
    pub clocks: Vec<MachineClock>,
    /// The session whose locks keep Flightdeck busy.
    pub blocker: Option<sqlx::PgConnection>,
    network: Network,
    recorded: Arc<Mutex<History>>,
}

pub fn gateway_name(number: usize) -> String {
    format!("g{number}")
}

fn fleet(upstream: &str, crews: usize) -> Value {
    let key = |name: &str, secret: &str| json!({ "name": name, "secret": secret });
    let workspace = |id: &str, keys: Vec<Value>, own_settings: Value| {
        let mut settings = json!({
            "agentic.loop-detection.match": "progress",
            "agentic.loop-detection.max-calls-per-minute": 100_000,
            "approval.required-tools": "refund",
            "approval.required-agents": "bank",
            "approval.timeout-seconds": APPROVAL_SECONDS,
            "approval.max-open-per-key": MAX_OPEN_PER_KEY,
        });
        settings
            .as_object_mut()
            .unwrap()
            .extend(own_settings.as_object().unwrap().clone());
        let prices = json!({ "*": { "input": 1, "output": 1 } });
        json!({
            "id": id, "keys": keys, "settings": settings,
            "mcp-servers": [{ "id": "crm", "url": format!("{upstream}/mcp") }],
            "agents": (["pricing", "bank"].map(|id| json!({ "id": id, "url": format!("{upstream}/a2a") }))),
            "providers": [{ "id": "openai", "api": "openai", "url": upstream, "api-key": PROVIDER_KEY, "models": ["*"], "prices": prices }],
            "policies": [
                { "id": "costly", "when": "model == 'costly'", "action": "require-approval" },
                {
                    "id": "two-people", "when": "agent == 'bank'", "action": "require-approval",
                    "approvers": APPROVERS, "quorum": QUORUM,
                },
            ],
            "webhooks": [{ "id": "ops", "url": format!("{upstream}/hook"), "secret": Receiver::SECRET, "events": "*APPROVAL*" }],
        })
    };
    let meeting = |fate| {
        (0..crews)
            .map(Crew::target)
            .filter(move |crew| crew.fate() == Some(fate))
    };
    let own_key = |crew: Crew| key(&crew.key_name(), &crew.key());
    let lenient = json!({ "approval.default-action": "approve", "budget.daily-usd": 1000, "budget.key-calls-per-minute": 1_000_000, "pii.action": "redact" });
    let mut workspaces = vec![
        workspace(
            "acme",
            [Fate::KeyRevoked, Fate::Paused, Fate::PausedAndResumed]
                .into_iter()
                .flat_map(meeting)
                .map(own_key)
                .collect(),
            json!({ "agentic.loop-detection.auto-kill": true }),
        ),
        workspace("globex", Vec::new(), lenient),
        workspace(
            "initech",
            vec![key("agent", PATIENT_KEY)],
            json!({ "approval.timeout-seconds": 86_400 }),
        ),
    ];
    let teams = meeting(Fate::WorkspaceDisabled);
    workspaces
        .extend(teams.map(|crew| workspace(&crew.workspace(), vec![own_key(crew)], json!({}))));
    for crew in meeting(Fate::RunsAwayAndPaused) {
        let strict = json!({
            "agentic.loop-detection.pause-key-after": 1,
            // Faults make calls fail, which must not pause a crew before its time.
            "agentic.loop-detection.pause-key-after-failures": 1000,
            "agentic.loop-detection.stall-threshold": 0,
        });
        workspaces.push(workspace(&crew.workspace(), vec![own_key(crew)], strict));
    }
    json!({ "workspaces": workspaces })
}

impl Site {
    pub async fn start(crews: usize, pushes: bool, backend: Backend) -> (Self, Arc<World>) {
        let config = match pushes {
            true => "gateway.revocations: { poll-interval: 1s }",
            false => "gateway.revocations: { poll-interval: 300ms, push: false }",
        };
        let deployment = Deployment::with(Setup {
            config,
            gateways: 0,
            ..Setup::default()
        })
        .await;
        let recorded = Arc::<Mutex<History>>::default();
        deployment
            .admin
            .post(
                "config/import",
                fleet(&witness::start(recorded.clone()).await, crews),
            )
            .await
            .ok();
        let voter_tokens = voters::enrol(&deployment.admin).await;
        let (replica, replica_url) = spawn_flightdeck(
            &deployment.postgres,
            &deployment.secrets,
            Some(&deployment.path("config.yaml")),
        );
        let internal_urls = [deployment.internal_url.clone(), replica_url];
        let mut site = Self {
            standby: deployment.postgres.standby().await,
            redis: (backend == Backend::Redis)
                .then(|| RedisServer::start(&deployment, free_port())),
            clocks: (0..GATEWAYS).map(|_| MachineClock::ahead_by(0)).collect(),
            blocker: None,
            network: Network::default(),
            recorded: recorded.clone(),
            deployment,
            replica,
        };
        site.lay_cables_to_postgres().await;
        site.start_gateways(&internal_urls).await;

        let Self {
            deployment:
                Deployment {
                    gateways,
                    flightdeck,
                    secrets,
                    ..
                },
            replica,
            ..
        } = &site;
        let world = World {
            gateway_urls: gateways.iter().map(|gateway| gateway.url.clone()).collect(),
            admins: [flightdeck, replica]
                .map(|it| Admin::new(&it.url, &secrets["ARRESTOR_OWNER_TOKEN"]))
                .into(),
            flightdeck_urls: vec![flightdeck.url.clone(), replica.url.clone()],
            voter_tokens,
            verify_key: secrets["ARRESTOR_VERIFY_KEY"].clone(),
            recorded,
            current_crew: 0.into(),
            errands: 0.into(),
            closing: Default::default(),
        };
        (site, Arc::new(world))
    }

    async fn lay_cables_to_postgres(&mut self) {
        let address = self.postgres().address.clone();
        for node in (0..FLIGHTDECKS).map(Node::Flightdeck) {
            let cable = self.network.lay(node, Node::Postgres, &address).await;
            self.server(node)
                .process
                .command
                .env("ARRESTOR_DATABASE_URL", Postgres::url_at(&cable));
            self.server(node).restart().await;
        }
    }

    async fn start_gateways(&mut self, internal_urls: &[String]) {
        let listen = pods::addresses(GATEWAYS);
        for number in 0..GATEWAYS {
            let node = Node::Gateway(number);
            let sharing = self.lay_cables_for_sharing(node, &listen).await;
            let mut flightdecks = Vec::new();
            for (replica, url) in internal_urls.iter().enumerate() {
                flightdecks.push(format!(
                    "http://{}",
                    self.network.lay(node, Node::Flightdeck(replica), url).await
                ));
            }
            flightdecks.rotate_left(number % FLIGHTDECKS);
            let flightdecks = flightdecks.join(",");
            let mut variables = self.clocks[number].variables();
            variables.extend([
                ("ARRESTOR_CLUSTER_LISTEN", listen[number].as_str()),
                (sharing.0, &sharing.1),
                ("ARRESTOR_FLIGHTDECK", &flightdecks),
                ("ARRESTOR_SPOOL_SIZE", "256KiB"),
            ]);
            let gateway = self
                .deployment
                .spawn_gateway(&gateway_name(number), &variables);
            self.deployment.gateways.push(gateway);
        }
        if self.redis.is_none() {
            pods::await_leader(&self.deployment).await;
        }
        for gateway in &self.deployment.gateways {
            gateway.await_status("/readyz", 200).await;
            until("shared state", async || {
                metric(&gateway.url, "arrestor_cluster_healthy").await == 1
            })
            .await;
        }
    }

    /// Returns the variable that tells this gateway how to share its state.
    async fn lay_cables_for_sharing(
        &mut self,
        node: Node,
        peers: &[String],
    ) -> (&'static str, String) {
        if let Some(redis) = &self.redis {
            let cable = self
                .network
                .lay(node, Node::Redis, &format!("127.0.0.1:{}", redis.port))
                .await;
            return ("ARRESTOR_REDIS_URL", format!("redis://:hunter2@{cable}"));
        }
        let mut cables = Vec::new();
        for (peer, address) in peers.iter().enumerate() {
            cables.push(self.network.lay(node, Node::Gateway(peer), address).await);
        }
        ("ARRESTOR_CLUSTER_PEERS", cables.join(","))
    }

    fn cables_to_postgres(&self) -> impl Iterator<Item = &Cable> {
        self.network
            .0
            .iter()
            .filter(|([_, to], _)| *to == Node::Postgres)
            .map(|(_, cable)| cable)
    }

    /// The database's address leads to a read-only server, until the site is healed.
    pub fn point_to_standby(&self) {
        for cable in self.cables_to_postgres() {
            cable.point_to(&self.standby.address);
            cable.close_connections();
        }
    }

    /// Waits until the gateway's machine is seen to be ahead. Its answers carry that machine's `Date`.
    pub async fn await_skew(&self, gateway: usize) {
        let url = format!("{}/healthz", self.deployment.gateways[gateway].url);
        until("a wrong clock", async || {
            let date = Reply::to(client().get(&url)).await.headers["date"]
                .to_str()
                .unwrap()
                .to_owned();
            (DateTime::parse_from_rfc2822(&date).unwrap().to_utc() - Utc::now()).num_seconds() > 10
        })
        .await;
    }

    /// Its log stays broken until it is restarted for another reason.
    pub async fn break_log(&mut self, node: Node) {
        self.server(node).process.restart_with_unread_log();
        self.note_restart(node);
        self.server(node).await_status("/healthz", 200).await;
        self.server(node).process.break_log();
    }

    pub fn postgres(&mut self) -> &mut Postgres {
        &mut self.deployment.postgres
    }

    pub fn server(&mut self, node: Node) -> &mut Server {
        match node {
            Node::Gateway(number) => &mut self.deployment.gateways[number],
            Node::Flightdeck(0) => &mut self.deployment.flightdeck,
            Node::Flightdeck(_) => &mut self.replica,
            Node::Postgres | Node::Redis => unreachable!("that is no server of Arrestor's"),
        }
    }

    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        [&self.deployment.flightdeck, &self.replica]
            .into_iter()
            .chain(&self.deployment.gateways)
    }

    /// All that a gateway keeps in its data directory.
    pub fn files_of(&self, gateway: usize) -> String {
        let home = self.deployment.path(&gateway_name(gateway));
        let entries = [home.join("spool"), home]
            .into_iter()
            .flat_map(|folder| folder.read_dir().unwrap());
        let files = entries.filter_map(|entry| std::fs::read(entry.unwrap().path()).ok());
        String::from_utf8_lossy(&Vec::from_iter(files.flatten())).into()
    }

    /// Cuts the cables between this node and those that `is_across` picks.
    pub fn cut(&self, node: Node, is_across: impl Fn(Node) -> bool) {
        for &([from, to], ref cable) in &self.network.0 {
            if from != to && ((from == node && is_across(to)) || (to == node && is_across(from))) {
                cable.set_cut(true);
            }
        }
    }

    pub fn restart(&mut self, node: Node) {
        self.server(node).process.restart();
        self.note_restart(node);
    }

    fn note_restart(&self, node: Node) {
        if let Node::Gateway(number) = node {
            self.recorded.lock().restarts.push((number, Utc::now()));
        }
    }

    /// Undoes every fault, and waits until each server is ready.
    pub async fn heal(&mut self) {
        self.network
            .0
            .iter()
            .for_each(|(_, cable)| cable.set_cut(false));
        self.cables_to_postgres()
            .for_each(|cable| cable.point_to(&self.deployment.postgres.address));
        self.clocks.iter().for_each(|clock| clock.set(0));
        self.blocker = None;
        if let Some(RedisServer { process, .. }) = &mut self.redis {
            process.signal(Signal::CONT);
            if !process.is_running() {
                process.restart();
            }
        }
        if !self.postgres().process.is_running() {
            self.postgres().restart().await;
        }
        let nodes = (0..FLIGHTDECKS)
            .map(Node::Flightdeck)
            .chain((0..GATEWAYS).map(Node::Gateway));
        nodes
            .clone()
            .for_each(|node| self.server(node).process.signal(Signal::CONT));
        for node in nodes {
            // One that was told to stop may do so at any moment.
            until("a server to be ready", async || {
                if !self.server(node).process.is_running() {
                    self.restart(node);
                }
                self.server(node).answers("/readyz", 200).await
            })
            .await;
        }
    }

    /// A clean stop ships the spool, and the counts of refusals.
    pub async fn stop_gateways(&mut self) {
        for gateway in &mut self.deployment.gateways {
            until("an empty spool", async || {
                metric(&gateway.url, "arrestor_spool_bytes").await == 0
            })
            .await;
            gateway.process.signal(Signal::TERM);
            assert!(gateway.process.exit().await.success());
        }
    }

    pub async fn restore(&mut self, dump: &str) {
        (0..FLIGHTDECKS).for_each(|number| self.server(Node::Flightdeck(number)).process.kill());
        self.postgres().restore(dump).await;
        self.heal().await;
        for gateway in &self.deployment.gateways {
            gateway.process.await_log("run `arrestor restored`").await;
        }
    }
}
