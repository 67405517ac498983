//! One immutable version of the configuration, arranged for look-ups.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Error};
use arrestor_net::seal::KeyRing;
use arrestor_rules::Time;
use arrestor_rules::call::Plane;
use arrestor_rules::configuration::{self, Configuration};
use arrestor_rules::content::Scanner;
use arrestor_rules::digest::Digest;
use arrestor_rules::policy::Policy;
use arrestor_rules::revocations::Position;
use arrestor_rules::settings::{InstallSettings, WorkspaceSettings};

use crate::planes::Upstream;
use crate::planes::a2a::Agent;
use crate::planes::llm::Provider;
use crate::planes::mcp::Server;

pub struct Snapshot {
    pub position: Position,
    pub settings: InstallSettings,
    pub callers: HashMap<Digest, Arc<Caller>>,
    workspaces: HashMap<String, Arc<Workspace>>,
}

/// The holder of one workspace key.
pub struct Caller {
    pub key: Digest,
    pub key_name: Arc<str>,
    pub expires_at: Option<Time>,
    /// The A2A agent that the key is bound to.
    pub agent: Option<Arc<str>>,
    pub workspace: Arc<Workspace>,
}

pub struct Workspace {
    pub id: Arc<str>,
    pub settings: WorkspaceSettings,
    pub servers: BTreeMap<String, Arc<Server>>,
    pub providers: Vec<Arc<Provider>>,
    pub agents: BTreeMap<String, Arc<Agent>>,
    pub policy: Policy,
    pub scanner: Option<Arc<Scanner>>,
    pub sealing: KeyRing,
}

impl Snapshot {
    /// Servers that have not changed since `current` keep their upstream sessions.
    pub fn build(configuration: Configuration, current: Option<&Self>) -> anyhow::Result<Self> {
        let Configuration { deployment, epoch, version, .. } = configuration;
        let mut snapshot = Self {
            position: Position { deployment, epoch, version, stamp: None },
            settings: InstallSettings::resolve(&configuration.settings)?,
            callers: HashMap::new(),
            workspaces: HashMap::new(),
        };
        let sealing = configuration.sealing_keys.parse().context("its sealing keys are invalid")?;
        for spec in configuration.workspaces {
            let current = current.and_then(|snapshot| snapshot.workspaces.get(&spec.id));
            let workspace = Workspace::build(&spec, &snapshot.settings, &sealing, current.map(Arc::as_ref));
            let workspace = Arc::new(workspace.with_context(|| format!("workspace `{}`", spec.id))?);
            for configuration::Key { name, digest, expires_at, agent } in spec.keys {
                let caller = Caller {
                    key: digest,
                    key_name: name.into(),
                    expires_at,
                    agent: agent.map(Into::into),
                    workspace: workspace.clone(),
                };
                snapshot.callers.insert(digest, Arc::new(caller));
            }
            snapshot.workspaces.insert(spec.id, workspace);
        }
        Ok(snapshot)
    }
}

impl Workspace {
    fn build(
        spec: &configuration::Workspace,
        install: &InstallSettings,
        sealing: &KeyRing,
        current: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let settings = WorkspaceSettings::resolve(install, &spec.settings)?;
        let (mut servers, mut providers, mut agents) = (BTreeMap::new(), Vec::new(), BTreeMap::new());
        for spec in &spec.upstreams {
            let upstream = Upstream::new(spec, install.reach(spec.confined), settings.upstream_timeout);
            let (id, upstream) =
                (spec.id.clone(), upstream.map_err(Error::msg).with_context(|| spec.id.clone())?);
            match spec.plane {
                Plane::Mcp => {
                    let unchanged =
                        current.and_then(|old| old.servers.get(&id)).filter(|old| ****old == upstream);
                    servers.insert(id, unchanged.cloned().unwrap_or_else(|| Server::new(upstream).into()));
                }
                Plane::Llm => {
                    providers.extend(spec.offer.as_ref().map(|offer| Provider::new(upstream, offer).into()))
                }
                Plane::A2a => _ = agents.insert(id, Agent::new(upstream).into()),
            }
        }
        Ok(Self {
            id: spec.id.as_str().into(),
            policy: Policy::compile(&spec.policies).map_err(Error::msg)?,
            scanner: Scanner::new(&settings.content).map_err(Error::msg)?.map(Arc::new),
            sealing: sealing.clone(),
            settings,
            servers,
            providers,
            agents,
        })
    }
}
