//! Compares a deployment with a fleet file.
//!
//! Any role may ask for this, so it only reads: a trial import would hold the lock that kills wait
//! for. Both sides are reduced to the same list of items, which are then compared in memory.

use std::collections::BTreeMap;

use arrestor_rules::call::Plane;
use arrestor_rules::configuration::Workspace;
use arrestor_rules::digest::Digest;
use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::issuer;
use arrestor_rules::roles::Need;
use arrestor_rules::settings::WorkspaceSettings;
use arrestor_rules::upstream::{UpstreamSpec, shown_url};
use arrestor_rules::upstream_auth::AuthType;
use arrestor_rules::webhook::Destination;
use chrono::SubsecRound;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::Service;
use super::fleet_files::without_secrets;
use crate::error::Result;
use crate::store::listing::Paging;

/// How a deployment differs from a fleet file.
#[derive(Default, Serialize, JsonSchema)]
pub struct Drift {
    /// What the file names, and the deployment lacks or has otherwise.
    changes: Vec<Deviation>,
    /// What the file's workspaces have beyond the file, which pruning would remove.
    unlisted: Vec<Deviation>,
    /// The settings that the file leaves out, but the deployment overrides.
    overrides: Vec<Deviation>,
    notes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Deviation {
    workspace_id: String,
    summary: String,
}

/// One thing in a workspace. What a file may leave out is missing here, and is not compared.
#[derive(Default)]
struct Item {
    members: Value,
    secrets: BTreeMap<&'static str, Value>,
}

/// The items of a workspace, by a label such as ``key `billing` ``.
type Items = BTreeMap<String, Item>;

const POLICIES: &str = "the list of policies";

fn label(noun: &str, name: &str) -> String {
    format!("{noun} `{name}`")
}

fn items_in(spec: &WorkspaceSpec) -> Items {
    let mut items = Items::new();
    let mut add = |label, members, secrets: Vec<(&'static str, Option<Value>)>| {
        let given = secrets
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)));
        let secrets = given.collect();
        items.insert(label, Item { members, secrets });
    };

    for key in &spec.keys {
        let expires_at = key.expires_at.map(|time| time.trunc_subsecs(6));
        let members = json!({ "expires-at": expires_at, "agent": key.agent, "budget": key.budget });
        let digest = key.secret.as_ref().map(|secret| json!(Digest::of(secret)));
        add(label("key", &key.name), members, vec![("secret", digest)]);
    }
    for it in &spec.issuers {
        let members = json!({
            "issuer": it.issuer, "audience": it.audience, "jwks-url": it.jwks_url,
            "name-claim": it.name_claim, "require": it.require, "scopes": it.scopes,
        });
        add(label("issuer", &it.id), members, Vec::new());
    }
    for plane in Plane::WITH_UPSTREAMS {
        for it in spec.upstreams(plane) {
            let url = shown_url(it.url.trim());
            let mut members =
                json!({ "url": url, "api": it.api, "models": it.models, "prices": it.prices });
            if let Some(auth) = &it.auth {
                let is_removed = auth.kind == AuthType::None;
                members["auth"] = json!((!is_removed).then(|| auth.without_secret()));
            }
            add(label(plane.noun(), &it.id), members, secrets_of(it));
        }
    }
    for it in &spec.webhooks {
        let trimmed = |text: &String| json!(text.trim());
        let credential = it.secret.as_ref().or(it.token.as_ref());
        let secrets = vec![
            ("url", it.url.as_ref().map(trimmed)),
            ("credential", credential.map(trimmed)),
        ];
        let members = json!({ "format": it.format, "events": it.events, "show-arguments": it.show_arguments });
        add(label("webhook", &it.id), members, secrets);
    }
    if let Some(policies) = &spec.policies {
        let order = Vec::from_iter(policies.iter().map(|rule| &rule.id));
        add(POLICIES.into(), json!({ "order": order }), Vec::new());
        for it in policies {
            let members = json!({
                "planes": it.planes, "tools": it.tools, "when": it.when,
                "action": it.action, "message": it.message, "mode": it.mode,
                "approvers": it.approvers, "quorum": it.quorum,
            });
            add(label("policy", &it.id), members, Vec::new());
        }
    }
    items
}

fn secrets_of(upstream: &UpstreamSpec) -> Vec<(&'static str, Option<Value>)> {
    let url = upstream.url.trim();
    // A URL that is the same when it is shown has no query, or has `***` in its place.
    let query = (shown_url(url) != url).then(|| json!(url));
    let client_secret = upstream
        .auth
        .as_ref()
        .and_then(|it| it.trimmed().client_secret);
    vec![
        ("URL's query", query),
        ("client-secret", client_secret.map(Value::String)),
        ("headers", upstream.headers.as_ref().map(|it| json!(it))),
        (
            "api-key",
            upstream.api_key.as_ref().map(|it| json!(it.trim())),
        ),
    ]
}

/// Adds the stored secrets to the items of a deployed workspace.
fn add_secrets(items: &mut Items, workspace: &Workspace, webhooks: Vec<(String, Destination)>) {
    let mut add = |label, name, value| {
        let item: &mut Item = items.entry(label).or_default();
        item.secrets.insert(name, value);
    };
    for key in &workspace.keys {
        add(label("key", &key.name), "secret", json!(key.digest));
    }
    for upstream in &workspace.upstreams {
        let label = label(upstream.plane.noun(), &upstream.id);
        let api_key = upstream.api_key.as_deref().unwrap_or_default();
        add(label.clone(), "URL's query", json!(upstream.url));
        add(label.clone(), "headers", json!(upstream.headers));
        let client_secret = upstream.auth.as_ref().map(|auth| &auth.client_secret);
        add(label.clone(), "client-secret", json!(client_secret));
        add(label, "api-key", json!(api_key));
    }
    for (id, destination) in webhooks {
        add(label("webhook", &id), "url", json!(destination.url));
        add(
            label("webhook", &id),
            "credential",
            json!(destination.credential),
        );
    }
}

/// Says how a deployed item differs from the file's, in a sentence for each member.
fn describe_differences(label: &str, wanted: &Item, deployed: &Item) -> Vec<String> {
    let mut sentences = Vec::new();
    for (name, value) in wanted.members.as_object().into_iter().flatten() {
        let actual = &deployed.members[name];
        if actual != value {
            sentences.push(format!(
                "{label} has {name} {actual}, and the file says {value}"
            ));
        }
    }
    for (name, value) in &wanted.secrets {
        if deployed
            .secrets
            .get(name)
            .is_some_and(|actual| actual != value)
        {
            sentences.push(format!("{label} differs in its {name}"));
        }
    }
    sentences
}

/// The ids of a workspace's providers that `other` has too, in their order.
fn shared_providers<'a>(spec: &'a WorkspaceSpec, other: &WorkspaceSpec) -> Vec<&'a str> {
    let ids = spec.providers.iter().map(|provider| provider.id.as_str());
    let is_shared = |id: &&str| other.providers.iter().any(|provider| provider.id == *id);
    ids.filter(is_shared).collect()
}

impl Drift {
    fn add_workspace(&mut self, file: &WorkspaceSpec, deployed: &WorkspaceSpec, mut items: Items) {
        let mut changes = Vec::new();
        let mut wanted_items = items_in(file);
        // A caller with tokens for whom nothing is set has no entry in the deployment.
        for key in &file.keys {
            let label = label("key", &key.name);
            let sets_nothing = key.secret.is_none() && key.agent.is_none() && key.budget.is_empty();
            if issuer::id_in(&key.name).is_some() && sets_nothing && !items.contains_key(&label) {
                wanted_items.remove(&label);
            }
        }
        for (label, wanted) in wanted_items {
            match items.remove(&label) {
                Some(item) => changes.extend(describe_differences(&label, &wanted, &item)),
                None => changes.push(format!("{label} is missing")),
            }
        }
        let order = shared_providers(deployed, file);
        if order != shared_providers(file, deployed) {
            changes.push(format!(
                "the providers are in the order {}",
                order.join(", ")
            ));
        }

        let mut settings = deployed.settings.clone();
        for (key, value) in WorkspaceSettings::read(&file.settings).unwrap_or_default() {
            match settings.remove(&key).unwrap_or_default() {
                same if same == value => {}
                Value::Null => changes.push(format!("{key} is not set, and the file says {value}")),
                actual => changes.push(format!("{key} is {actual}, and the file says {value}")),
            }
        }

        let deviation = |summary| Deviation {
            workspace_id: file.id.clone(),
            summary,
        };
        items.remove(POLICIES);
        let overrides = settings
            .iter()
            .map(|(key, value)| format!("{key} is {value}"));
        self.changes.extend(changes.into_iter().map(deviation));
        self.unlisted.extend(items.into_keys().map(deviation));
        self.overrides.extend(overrides.map(deviation));
    }
}

impl Service {
    pub async fn drift(&self, file: &[u8]) -> Result<Drift> {
        let specs = self.read_fleet_file(file, Need::Read)?;
        let store = self.store();
        // The file names only workspaces that the actor may enter, and no other is compared.
        let own = self.actor.workspace_ids().filter(|ids| ids.len() == 1);
        let own = own.and_then(|mut ids| ids.pop());
        let webhooks = store.webhooks(own.as_deref(), &Paging::ALL).await?.items;
        let workspaces = store.whole_configuration(own).await?.workspaces;

        let mut drift = Drift::default();
        for spec in &specs {
            let Some(workspace) = workspaces.iter().find(|it| it.id == spec.id) else {
                drift.changes.push(Deviation {
                    workspace_id: spec.id.clone(),
                    summary: "the workspace is missing".into(),
                });
                continue;
            };
            let deployed = without_secrets(workspace.clone(), &webhooks);
            let mut items = items_in(&deployed);
            // Whoever could have secrets compared could also test guesses at them.
            if self.in_workspace(&spec.id)?.actor.may(Need::Configure) {
                let destinations = store.webhook_destinations(&spec.id).await?;
                add_secrets(&mut items, workspace, destinations);
            } else if drift.notes.is_empty() {
                let note = "secrets are compared only for a role that may change them";
                drift.notes.push(note.into());
            }
            drift.add_workspace(spec, &deployed, items);
        }
        Ok(drift)
    }
}
