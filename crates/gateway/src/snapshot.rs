//! One immutable version of the configuration, arranged for look-ups.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Error};
use arrestor_net::seal::KeyRing;
use arrestor_rules::Time;
use arrestor_rules::abilities::{self, Abilities, Gap};
use arrestor_rules::call::Plane;
use arrestor_rules::configuration::{self, Configuration, RawConfiguration};
use arrestor_rules::content::Scanner;
use arrestor_rules::digest::Digest;
use arrestor_rules::policy::Policy;
use arrestor_rules::revocations::Position;
use arrestor_rules::settings::{InstallSettings, WorkspaceSettings};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::planes::Upstream;
use crate::planes::a2a::Agent;
use crate::planes::llm::Provider;
use crate::planes::mcp::Server;

/// One version of the configuration.
pub struct Snapshot {
    pub position: Position,
    pub settings: InstallSettings,
    /// The callers, by the digest of their key.
    pub callers: HashMap<Digest, Arc<Caller>>,
    /// The keys of workspaces whose configuration is unusable, and which are therefore not served.
    pub unserved_keys: HashSet<Digest>,
    /// What this gateway was sent, and could not take on.
    pub gaps: Vec<Gap>,
    /// Whether some workspace is served as an earlier configuration had it.
    pub needs_last_good: bool,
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

/// One workspace's settings, upstreams and compiled rules.
pub struct Workspace {
    pub id: Arc<str>,
    pub settings: WorkspaceSettings,
    pub servers: BTreeMap<String, Arc<Server>>,
    pub providers: Vec<Arc<Provider>>,
    pub agents: BTreeMap<String, Arc<Agent>>,
    pub policy: Policy,
    pub scanner: Option<Arc<Scanner>>,
    pub sealing: KeyRing,
    /// A digest of its policies, and of the settings that say which calls may go unreviewed.
    guards: Digest,
}

impl Snapshot {
    /// Builds a snapshot from what Flightdeck sent. Servers that have not changed since `current`
    /// keep their upstream sessions.
    ///
    /// It fails only for a fault in what all workspaces share.
    pub fn build(sent: RawConfiguration, current: Option<&Self>) -> anyhow::Result<Self> {
        let mut fields = sent.fields;
        fields.remove("purpose");
        // An older Flightdeck passes on whatever a newer replica has stored.
        let gaps = abilities::fit(&mut fields, Abilities::own(), &[]);

        // The workspaces are taken out and parsed one by one, so that a bad one spoils no other.
        let specs = fields
            .insert("workspaces".into(), json!([]))
            .unwrap_or_default();
        let common: Configuration = serde_json::from_value(fields.into())?;
        let Configuration {
            deployment,
            epoch,
            version,
            ..
        } = common;

        let mut snapshot = Self {
            position: Position {
                deployment,
                epoch,
                version,
                stamp: None,
            },
            settings: InstallSettings::resolve(&common.settings)?,
            callers: HashMap::new(),
            unserved_keys: HashSet::new(),
            gaps,
            needs_last_good: false,
            workspaces: HashMap::new(),
        };

        let sealing = common
            .sealing_keys
            .parse()
            .context("its sealing keys are invalid")?;
        for spec in specs.as_array().context("it has no workspaces")? {
            snapshot.add_workspace(spec, &sealing, current)?;
        }
        Ok(snapshot)
    }

    /// Adds a workspace and its callers. If its configuration is unusable, its last good one stays
    /// in force, unless the guards have changed since.
    fn add_workspace(
        &mut self,
        spec: &Value,
        sealing: &KeyRing,
        current: Option<&Self>,
    ) -> anyhow::Result<()> {
        let id = String::deserialize(&spec["id"])?;
        let keys = Vec::<configuration::Key>::deserialize(&spec["keys"])?;
        let last_good = current.and_then(|snapshot| snapshot.workspaces.get(&id));

        let built = Workspace::build(spec, &self.settings, sealing, last_good.map(Arc::as_ref));
        let workspace = match built {
            Ok(workspace) => Arc::new(workspace),
            Err(why) => {
                // With other guards, the last good one would let calls through that must now be
                // denied or held.
                let usable = last_good.filter(|last_good| last_good.guards == guards_of(spec));
                let outcome = if usable.is_some() {
                    "the last good one stays"
                } else {
                    "its calls are refused"
                };
                let text = format!("its configuration is unusable, so {outcome}: {why:#}");
                self.gaps.push(Gap {
                    workspace_id: Some(id.clone()),
                    text,
                });
                let Some(usable) = usable else {
                    self.unserved_keys.extend(keys.iter().map(|key| key.digest));
                    return Ok(());
                };
                self.needs_last_good = true;
                usable.clone()
            }
        };

        for key in keys {
            let caller = Caller {
                key: key.digest,
                key_name: key.name.into(),
                expires_at: key.expires_at,
                agent: key.agent.map(Into::into),
                workspace: workspace.clone(),
            };
            self.callers.insert(key.digest, Arc::new(caller));
        }
        self.workspaces.insert(id, workspace);
        Ok(())
    }
}

/// A digest of a workspace's policies, and of the settings that say which calls may go unreviewed.
fn guards_of(spec: &Value) -> Digest {
    let is_guard = |key: &str| {
        key.starts_with("approval.required-")
            || matches!(
                key,
                "approval.default-action" | "session.when-missing" | "revocations.when-stale"
            )
    };
    let settings = spec["settings"].as_object().into_iter().flatten();
    let guards: Vec<_> = settings.filter(|(key, _)| is_guard(key)).collect();
    Digest::of(json!([spec["policies"], guards]).to_string())
}

/// Whether a running server was built from this very upstream, and so can be kept.
fn is_same_upstream(server: &Server, upstream: &Upstream) -> bool {
    **server == *upstream
}

impl Workspace {
    fn build(
        json: &Value,
        install: &InstallSettings,
        sealing: &KeyRing,
        current: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let spec = configuration::Workspace::deserialize(json)?;
        let settings = WorkspaceSettings::resolve(install, &spec.settings)?;

        let mut servers = BTreeMap::new();
        let mut providers = Vec::new();
        let mut agents = BTreeMap::new();
        for upstream_spec in &spec.upstreams {
            let id = upstream_spec.id.clone();
            let reach = install.reach(upstream_spec.confined);
            let upstream = Upstream::new(upstream_spec, reach, settings.upstream_timeout)
                .map_err(Error::msg)
                .with_context(|| id.clone())?;
            match upstream_spec.plane {
                Plane::Mcp => {
                    let previous = current.and_then(|workspace| workspace.servers.get(&id));
                    let server = match previous {
                        Some(previous) if is_same_upstream(previous, &upstream) => previous.clone(),
                        _ => Arc::new(Server::new(upstream)),
                    };
                    servers.insert(id, server);
                }
                Plane::Llm => {
                    if let Some(offer) = &upstream_spec.offer {
                        providers.push(Arc::new(Provider::new(upstream, offer)));
                    }
                }
                Plane::A2a => {
                    agents.insert(id, Arc::new(Agent::new(upstream)));
                }
            }
        }

        Ok(Self {
            id: spec.id.as_str().into(),
            policy: Policy::compile(&spec.policies).map_err(Error::msg)?,
            scanner: Scanner::new(&settings.content)
                .map_err(Error::msg)?
                .map(Arc::new),
            sealing: sealing.clone(),
            guards: guards_of(json),
            settings,
            servers,
            providers,
            agents,
        })
    }
}
