//! One immutable version of the configuration, arranged for look-ups.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Context;
use arrestor_net::seal::KeyRing;
use arrestor_rules::Time;
use arrestor_rules::configuration::{self, Configuration};
use arrestor_rules::digest::Digest;
use arrestor_rules::revocations::Position;
use arrestor_rules::settings::{InstallSettings, WorkspaceSettings};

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
    pub workspace: Arc<Workspace>,
}

pub struct Workspace {
    pub id: Arc<str>,
    pub settings: WorkspaceSettings,
    pub servers: BTreeMap<String, Arc<Server>>,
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
            for configuration::Key { name, digest, expires_at } in spec.keys {
                let caller =
                    Caller { key: digest, key_name: name.into(), expires_at, workspace: workspace.clone() };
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
        let (mut servers, settings) = (BTreeMap::new(), WorkspaceSettings::resolve(install, &spec.settings)?);
        for server in &spec.mcp_servers {
            let server = Server::new(server, install.reach(server.confined), settings.upstream_timeout)
                .map_err(anyhow::Error::msg)
                .with_context(|| server.id.clone())?;
            let unchanged =
                current.and_then(|old| old.servers.get(&*server.id)).filter(|old| old.is_same_as(&server));
            servers.insert(server.id.to_string(), unchanged.cloned().unwrap_or_else(|| Arc::new(server)));
        }
        Ok(Self { id: spec.id.as_str().into(), settings, servers, sealing: sealing.clone() })
    }
}
