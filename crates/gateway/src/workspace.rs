//! One workspace's configuration, compiled and arranged for look-ups.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Error, bail};
use arrestor_net::seal::KeyRing;
use arrestor_rules::call::Plane;
use arrestor_rules::configuration::{self, AccessToken, TokenCaller};
use arrestor_rules::content::Scanner;
use arrestor_rules::digest::Digest;
use arrestor_rules::policy::Policy;
use arrestor_rules::prices::PriceList;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::settings::{InstallSettings, WorkspaceSettings};
use arrestor_rules::text::excerpt;
use arrestor_rules::upstream::Api;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::issuers::Issuer;
use crate::upstream::{Agent, Provider, RenewedToken, Server, Upstream};

pub struct Workspace {
    pub id: Arc<str>,
    /// The id under which its budgets and notes are kept. It differs from that of any deleted
    /// workspace that had the same `id`.
    pub state_id: Arc<str>,
    /// Does the same for its loop histories, whose own ids must be those that kills have.
    pub loop_salt: u64,
    pub settings: WorkspaceSettings,
    pub servers: BTreeMap<String, Arc<Server>>,
    pub providers: Vec<Provider>,
    agents: BTreeMap<String, Arc<Agent>>,
    pub policy: Policy,
    /// In the order of their ids.
    pub issuers: Vec<Arc<Issuer>>,
    /// What is set for particular callers with tokens, by name.
    pub token_callers: HashMap<String, TokenCaller>,
    /// The content rules. `None` if there are none.
    pub scanner: Option<Arc<Scanner>>,
    pub sealing: KeyRing,
    /// The renewed tokens by their upstream's plane, id and URL, each with the value that this
    /// configuration has for it.
    tokens: HashMap<(Plane, String, String), (RenewedToken, AccessToken)>,
    /// A digest of the policies, the issuers, and the settings that say which calls may go unreviewed.
    guards: Digest,
}

impl Workspace {
    /// A server keeps the upstream sessions that it has in `previous`, unless its address changed.
    pub fn build(
        json: &Value,
        install: &InstallSettings,
        sealing: &KeyRing,
        price_list: &Arc<PriceList>,
        previous: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let spec = configuration::Workspace::deserialize(json)?;
        let settings = WorkspaceSettings::resolve(install, &spec.settings)?;

        let mut servers = BTreeMap::new();
        let mut providers = Vec::new();
        let mut agents = BTreeMap::new();
        let mut tokens = HashMap::new();
        let workspace_id = &spec.id;
        for spec in &spec.upstreams {
            let id = spec.id.clone();
            let mut upstream = Upstream::new(spec, install.reach(spec.confined), &settings)
                .map_err(Error::msg)
                .with_context(|| id.clone())?;
            if let Some(sent) = &spec.access_token {
                let key = (spec.plane, id.clone(), spec.url.clone());
                let token = match previous.and_then(|workspace| workspace.tokens.get(&key)) {
                    Some((token, _)) => token.clone(),
                    None => RenewedToken::new(workspace_id, sent.clone()),
                };
                upstream.token = Some(token.clone());
                tokens.insert(key, (token, sent.clone()));
            }
            match spec.plane {
                Plane::Mcp => {
                    let previous = previous.and_then(|workspace| workspace.servers.get(&id));
                    servers.insert(id, Server::succeeding(previous, upstream));
                }
                Plane::Llm => {
                    if let Some(offer) = &spec.offer {
                        let earlier = previous.map_or(&[][..], |it| &it.providers);
                        providers.push(Provider::new(upstream, offer, price_list, earlier));
                    }
                }
                Plane::A2a => {
                    agents.insert(id, Arc::new(Agent::new(upstream)));
                }
                Plane::Local => bail!("{id}: the local plane has no upstreams"),
            }
        }

        let policy = Policy::compile(&spec.policies).map_err(Error::msg)?;
        let scanner = Scanner::new(&settings.content).map_err(Error::msg)?;
        let issuers = spec
            .issuers
            .into_iter()
            .map(|issuer| Arc::new(Issuer::new(issuer, install)));
        let token_callers = spec
            .token_callers
            .into_iter()
            .map(|caller| (caller.name.clone(), caller));
        let start = spec.started_at.map(|time| time.timestamp_micros());
        Ok(Self {
            id: spec.id.as_str().into(),
            state_id: match start {
                Some(start) => format!("{}@{start}", spec.id).into(),
                None => spec.id.as_str().into(),
            },
            loop_salt: start.unwrap_or(0) as u64,
            settings,
            servers,
            providers,
            agents,
            policy,
            issuers: issuers.collect(),
            token_callers: token_callers.collect(),
            scanner: scanner.map(Arc::new),
            sealing: sealing.clone(),
            tokens,
            guards: guards_of(json),
        })
    }

    /// Puts this configuration's tokens to use, also for the calls that began under an earlier one.
    pub fn hand_out_tokens(&self) {
        for (token, sent) in self.tokens.values() {
            token.set(sent.clone());
        }
    }

    /// Whether this denies and holds the same calls as the configuration in `json`.
    pub fn has_guards_of(&self, json: &Value) -> bool {
        self.guards == guards_of(json)
    }

    pub fn server(&self, id: &str) -> Result<&Arc<Server>, Refusal> {
        self.servers
            .get(id)
            .ok_or_else(|| self.lacks(Cause::UnknownServer, Plane::Mcp, id))
    }

    pub fn agent(&self, id: &str) -> Result<&Arc<Agent>, Refusal> {
        self.agents
            .get(id)
            .ok_or_else(|| self.lacks(Cause::UnknownAgent, Plane::A2a, id))
    }

    /// The first provider that serves this model through this API.
    pub fn provider_for(&self, api: Api, model: &str) -> Result<&Provider, Refusal> {
        let serves = |provider: &&Provider| provider.api == api && provider.serves(model);
        self.providers.iter().find(serves).ok_or_else(|| {
            Cause::UnknownModel.saying(format_args!(
                "Workspace '{}' has no provider with the api {} for the model '{}'",
                self.id,
                json!(api),
                excerpt(model)
            ))
        })
    }

    /// The provider with this id, if it serves all these models through this API.
    pub fn provider(&self, id: &str, api: Api, models: &[String]) -> Result<&Provider, Refusal> {
        let mut providers = self.providers.iter();
        let Some(provider) = providers.find(|provider| &*provider.upstream.id == id) else {
            return Err(self.lacks(Cause::UnknownModel, Plane::Llm, id));
        };
        let unserved = match models.iter().find(|model| !provider.serves(model)) {
            Some(model) => format!("the model '{}'", excerpt(model)),
            None if provider.api != api => format!("the api {}", json!(api)),
            None => return Ok(provider),
        };
        let upstream = &provider.upstream;
        Err(Cause::UnknownModel.saying(format_args!("{upstream} does not serve {unserved}")))
    }

    fn lacks(&self, cause: Cause, plane: Plane, id: &str) -> Refusal {
        let noun = plane.noun();
        cause.saying(format_args!(
            "Workspace '{}' has no {noun} '{}'",
            self.id,
            excerpt(id)
        ))
    }
}

fn guards_of(json: &Value) -> Digest {
    let is_guard = |key: &str| {
        key.starts_with("approval.required-")
            || matches!(
                key,
                "approval.default-action"
                    | "local-tools.mode"
                    | "session.when-missing"
                    | "revocations.when-stale"
            )
    };
    let issuers = Vec::from_iter(json["issuers"].as_array().into_iter().flatten());
    let settings = json["settings"].as_object().into_iter().flatten();
    let guards: Vec<_> = settings.filter(|(key, _)| is_guard(key)).collect();
    Digest::of(json!([json["policies"], issuers, guards]).to_string())
}
