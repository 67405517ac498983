//! A gateway's parts for unit tests: real ones, on a temporary disk, with no Flightdeck in reach.

use std::sync::Arc;
use std::thread::JoinHandle;

use arrestor_net::outbound::{Egress, Trust};
use arrestor_net::secret::{new_key, new_token};
use arrestor_rules::Time;
use arrestor_rules::call::{Call, Plane, SessionId};
use arrestor_rules::digest::Digest;
use arrestor_rules::revocations::{Entry, Kill, KillSource, Page, Position, SessionState};
use arrestor_rules::signing::SigningKeys;
use clap::Parser;
use futures_util::FutureExt;
use http::HeaderMap;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use crate::admission::Controls;
use crate::auth::{Credential, Principal};
use crate::dispatch::{Dispatcher, DispatcherParts};
use crate::limits::{Buffers, Pool, Share};
use crate::link::{FleetMember, Link};
use crate::metrics::Metrics;
use crate::options::Options;
use crate::snapshot::Snapshot;

/// The keys of workspace `acme`, each of which is its own secret.
const KEYS: [&str; 3] = ["first", "second", "third"];

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    options: Options,
}

pub struct Rig {
    pub member: Arc<FleetMember>,
    pub controls: Arc<Controls>,
    pub dispatcher: Arc<Dispatcher>,
    spool_writer: Option<JoinHandle<()>>,
    _data_dir: TempDir,
}

impl Rig {
    /// Workspace `acme` has these settings, and a server `crm`.
    pub fn new(settings: Value) -> Self {
        let data_dir = TempDir::new().unwrap();
        let verify_key = new_key().parse::<SigningKeys>().unwrap().verify_keys();
        let CommandLine { options } = CommandLine::parse_from([
            "gateway".to_owned(),
            format!("--data-dir={}", data_dir.path().display()),
            format!("--verify-key={verify_key}"),
            format!("--fleet-token={}", new_token("arf")),
        ]);
        let link = Link::new(&options).unwrap();
        let metrics = Arc::new(Metrics::register(&mut Registry::default()));
        let member = crate::join_fleet(
            &options,
            options.listen,
            link,
            &Egress::from(&Trust::system()),
            metrics,
            &mut JoinSet::new(),
        )
        .unwrap();
        let controls = Arc::new(crate::controls(&member, 1 << 20, &CancellationToken::new()));
        let dispatcher = Dispatcher::new(DispatcherParts {
            egress: Egress::from(&Trust::system()),
            controls: controls.clone(),
            buffers: Arc::new(Buffers::new(1 << 20)),
            listening_streams: Pool::new(10, Share::HalfOfTheRest),
            notes: crate::notes(&member),
            metrics: member.metrics.clone(),
            busy: TaskTracker::new(),
        });

        // Paused time stands still while one of tokio's blocking tasks runs, so this is a plain thread.
        let spool = member.spool.clone();
        let spool_writer = std::thread::spawn(move || spool.write_until_stopped());
        let rig = Self {
            member,
            controls,
            dispatcher,
            spool_writer: Some(spool_writer),
            _data_dir: data_dir,
        };
        rig.configure(settings, None);
        rig.apply(Vec::new());
        rig
    }

    pub fn configure(&self, settings: Value, keys_expire_at: Option<Time>) {
        let keys = KEYS.map(
            |name| json!({ "name": name, "digest": Digest::of(name), "expiresAt": keys_expire_at }),
        );
        let server = json!({
            "plane": "mcp",
            "id": "crm",
            "url": "http://crm.invalid/mcp",
            "headers": {},
            "confined": false,
        });
        let workspace = json!({ "id": "acme", "settings": settings, "keys": keys, "upstreams": [server], "policies": [] });
        let configuration = json!({
            "deployment": Uuid::nil(),
            "epoch": 1,
            "version": 1,
            "settings": {},
            "sealingKeys": new_key(),
            "workspaces": [workspace],
        });
        let snapshot =
            Snapshot::build(serde_json::from_value(configuration).unwrap(), None).unwrap();
        assert!(snapshot.gaps.is_empty(), "{}", snapshot.gaps[0]);
        self.member.snapshot.store(Some(Arc::new(snapshot)));
    }

    pub fn principal(&self, key: &str) -> Arc<Principal> {
        let mut headers = HeaderMap::new();
        headers.insert("x-api-key", key.parse().unwrap());
        let gate = &self.controls.gate;
        gate.authenticate(Credential::in_headers(&headers), gate.now())
            .now_or_never()
            .unwrap()
            .unwrap()
    }

    /// A tool call in the session `run`.
    pub fn call(&self) -> Call {
        Call {
            id: Uuid::new_v4(),
            received_at: self.controls.gate.now(),
            session: Some(SessionId::parse("run").unwrap()),
            ..Call::new(Plane::Mcp, "crm".into(), "refund".into(), Digest::default())
        }
    }

    /// Kills the session `run`.
    pub fn kill(&self, interrupts: bool) {
        let kill = Kill {
            source: KillSource::Operator,
            expires_at: None,
            interrupts,
            message: None,
        };
        self.apply(vec![Entry::Session {
            workspace_id: "acme".into(),
            session_id: SessionId::parse("run").unwrap(),
            state: SessionState {
                kill: Some(kill),
                ..SessionState::default()
            },
        }]);
    }

    pub fn revoke(&self, key: &str) {
        self.apply(vec![Entry::Key {
            workspace_id: "acme".into(),
            digest: Digest::of(key),
        }]);
    }

    /// From here on no line is written, as if the disk hung.
    pub fn hang_spool(&mut self) {
        self.member.spool.stop_writer();
        self.spool_writer.take().unwrap().join().unwrap();
    }

    /// The audit events since the last look.
    pub fn take_events(&self) -> Vec<Value> {
        let spool = &self.member.spool;
        let Some(batch) = spool.next_batch(false).unwrap() else {
            return Vec::new();
        };
        spool.acknowledge(&batch).unwrap();
        let events = serde_json::Deserializer::from_slice(&batch.lines).into_iter();
        events.map(Result::unwrap).collect()
    }

    fn apply(&self, entries: Vec<Entry>) {
        let containment = &self.member.containment;
        let since = containment
            .position()
            .map_or(0, |position| position.version);
        containment.apply(Page {
            position: Position {
                deployment: Uuid::nil(),
                epoch: 1,
                version: since + 1,
                stamp: None,
            },
            since,
            since_stamp: None,
            more: false,
            issued_at: containment.clock.now(),
            nonce: String::new(),
            entries,
        });
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.member.spool.stop_writer();
    }
}
