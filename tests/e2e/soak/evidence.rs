//! What Arrestor itself has stored, read as an auditor would read it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrestor_rules::Time;
use chrono::Utc;
use serde::Deserialize;

use super::history::{Attempt, Errand, group_by};
use super::operators::BRIEF_KILL;
use super::site::{GATEWAYS, PATIENT_KEY, Site};
use super::world::World;
use crate::harness::*;

/// A workspace, one of its chains, and a position in that.
pub type Place = (String, String, i64);

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    #[serde(skip)]
    pub place: Place,
    #[serde(rename = "type")]
    pub kind: String,
    pub timestamp: Time,
    pub session_id: Option<String>,
    pub key_name: Option<String>,
    trace_id: Option<String>,
    pub gateway: Option<String>,
    pub actor: Option<String>,
    pub data: Data,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Data {
    pub call_id: Option<String>,
    pub server_id: Option<String>,
    pub tool_name: Option<String>,
    pub arguments_digest: Option<String>,
    pub approval_id: Option<String>,
    pub released_by: Option<String>,
    pub voided_by: Option<String>,
    pub outcome: Option<String>,
    pub code: Option<String>,
    pub count: Option<usize>,
    pub reason: Option<String>,
}

impl Event {
    /// On any plane.
    pub fn is(&self, kind: &str) -> bool {
        self.kind.ends_with(kind)
    }

    pub fn attempt(&self) -> Option<usize> {
        Attempt::id_of(self.trace_id.as_deref()?)
    }

    pub fn ends_approval(&self) -> bool {
        ["APPROVAL_GRANTED", "APPROVAL_DENIED", "APPROVAL_TIMEOUT"]
            .iter()
            .any(|kind| self.is(kind))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Approval {
    pub id: String,
    pub workspace_id: String,
    pub key_name: String,
    pub session_id: String,
    pub server_id: String,
    pub tool: String,
    arguments: Value,
    pub arguments_digest: String,
    pub status: String,
    pub default_action: String,
    pub requested_at: Time,
    pub expires_at: Time,
    pub decided_at: Option<Time>,
    pub claimed_at: Option<Time>,
    pub voided_by: Option<String>,
}

impl Approval {
    pub fn errand(&self) -> Option<usize> {
        Errand::named_in(&self.arguments.to_string())
    }
}

#[derive(Clone, Default)]
pub struct Stored {
    pub export: Arc<str>,
    pub verify_key: String,
    pub events: Vec<Event>,
    pub approvals: Vec<Approval>,
    /// The records that have a row in the webhook outbox.
    pub announced: HashSet<Place>,
    pub dump: Arc<str>,
    /// The servers' logs, and the files of the gateways.
    pub left_on_disk: Arc<str>,
    pub secrets: Vec<String>,
}

impl Stored {
    pub fn events_of(&self, kind: &str) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(move |event| event.is(kind))
    }

    /// How each approval ended, in order. A grant may be voided afterwards.
    pub fn endings(&self) -> HashMap<String, Vec<&Event>> {
        group_by(
            self.events.iter().filter(|event| event.ends_approval()),
            |it| it.data.approval_id.clone(),
        )
    }
}

/// Waits until every approval but the patient one has ended, and every brief kill.
pub async fn await_quiet(world: &World) {
    let expired = Utc::now() + BRIEF_KILL;
    until("approvals and brief kills to end", async || {
        let pending = world.admins[0].get("approvals?status=pending").await.ok();
        pending["items"].as_array().unwrap().len() == 1 && Utc::now() > expired
    })
    .await;
}

fn event(line: &str) -> Option<Event> {
    let record: Value = serde_json::from_str(line).unwrap();
    let event = serde_json::from_str(record["event"].as_str()?).unwrap();
    let place = serde_json::from_value(json!([
        record["workspaceId"],
        record["chain"],
        record["position"]
    ]));
    Some(Event {
        place: place.unwrap(),
        ..event
    })
}

async fn approvals(admin: &Admin) -> Vec<Approval> {
    let (mut all, mut route) = (Vec::new(), "approvals?limit=1000".to_owned());
    loop {
        let mut page = admin.get(&route).await.ok();
        all.extend(serde_json::from_value::<Vec<_>>(page["items"].take()).unwrap());
        let Some(cursor) = page["nextCursor"].as_str() else {
            return all;
        };
        route = format!("approvals?limit=1000&cursor={cursor}");
    }
}

pub async fn collect(site: &Site, world: &World) -> Stored {
    let deployment = &site.deployment;
    let export = deployment.export("soak.jsonl", &[]).await;
    let outbox = "SELECT workspace_id, chain, unnest(positions) FROM webhook_deliveries";
    let announced = sqlx::query_as(outbox)
        .fetch_all(&mut deployment.postgres.connect().await)
        .await
        .unwrap();
    let files = (0..GATEWAYS).map(|gateway| site.files_of(gateway));
    let private = deployment
        .secrets
        .values()
        .filter(|secret| **secret != world.verify_key)
        .map(String::as_str);
    let credentials = [
        ACME_KEY,
        GLOBEX_KEY,
        PATIENT_KEY,
        PROVIDER_KEY,
        Receiver::SECRET,
    ];
    Stored {
        events: export.iter().filter_map(|line| event(line)).collect(),
        export: export.join("\n").into(),
        verify_key: world.verify_key.clone(),
        approvals: approvals(&deployment.admin).await,
        announced: HashSet::from_iter(announced),
        dump: deployment.postgres.dump().await.into(),
        left_on_disk: String::from_iter(site.servers().map(|it| it.process.log()).chain(files))
            .into(),
        secrets: private.chain(credentials).map(Into::into).collect(),
    }
}
