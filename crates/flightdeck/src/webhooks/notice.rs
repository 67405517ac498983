//! An event as a webhook tells it.

use arrestor_rules::Time;
use arrestor_rules::approval::Links;
use arrestor_rules::audit::kind;
use arrestor_rules::text::{excerpt, visible};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::Shared;
use crate::error::{Error, Result};
use crate::links::Link;
use crate::store::approvals::Status;
use crate::store::deliveries::{Cargo, Due};

/// The body of a `json` webhook.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Notice {
    /// The same in every attempt, so that a receiver can drop duplicates.
    #[serde(default)]
    pub id: Uuid,
    #[serde(rename = "type")]
    pub kind: String,
    pub timestamp: Time,
    pub workspace_id: String,
    pub session_id: Option<String>,
    pub key_name: Option<String>,
    #[serde(default)]
    console_url: String,
    pub data: Map<String, Value>,
    /// The event's other members, which move into `data`.
    #[serde(flatten, skip_serializing)]
    others: Map<String, Value>,
    /// Its approval has been decided since, or its session revived.
    #[serde(skip)]
    pub is_moot: bool,
}

const FACTS: [(&str, &str); 8] = [
    ("Target", "serverId"),
    ("Call", "toolName"),
    ("Rule", "rule"),
    ("Reason", "reason"),
    ("Code", "code"),
    ("Count", "count"),
    ("By", "actor"),
    ("Expires", "expiresAt"),
];

impl Notice {
    pub fn read(shared: &Shared, due: &Due, cargo: &Cargo) -> Result<Self> {
        let unreadable = |why| Error::Internal(format!("the stored event is unreadable: {why}"));
        let mut notice: Self = serde_json::from_slice(&cargo.event).map_err(unreadable)?;
        let hash = cargo.hash.as_ref().and_then(|hash| hash.first_chunk());
        notice.id = hash.map_or(due.id, |hash| Uuid::from_bytes(*hash));
        notice.console_url = shared.public_url.to_string();
        notice.data.append(&mut notice.others);
        if let Some(position) = cargo.position {
            notice.data.extend([
                ("chain".into(), due.chain.clone().into()),
                ("position".into(), position.into()),
            ]);
        }
        if let Some(approval_id) = notice.data.get("approvalId").cloned() {
            notice.data.insert("eventId".into(), approval_id);
        }
        Ok(notice)
    }

    pub fn text(&self, member: &str) -> Option<&str> {
        self.data.get(member)?.as_str()
    }

    /// Gives an approval request its links. They are made for each attempt, and never stored.
    pub async fn add_links(&mut self, shared: &Shared, webhook_id: &str) -> Result<()> {
        let Some(id) = self
            .text("approvalId")
            .filter(|_| kind::APPROVAL_REQUESTED.is(&self.kind))
        else {
            return Ok(());
        };
        let approval = shared.store.approval(None, id).await?;
        self.is_moot = approval.status != Status::Pending;
        if shared
            .store
            .workspace_settings(&self.workspace_id)
            .await?
            .approval
            .links
            != Links::Off
        {
            for (member, approve) in [("approveUrl", true), ("denyUrl", false)] {
                let (approval_id, expires_at) = (approval.subject.id, approval.subject.expires_at);
                let link = Link {
                    approval_id,
                    approve,
                    expires_at,
                    webhook_id: webhook_id.into(),
                };
                self.data.insert(member.into(), link.url(shared).into());
            }
        }
        Ok(())
    }

    /// It holds nothing that an agent wrote.
    pub fn headline(&self) -> String {
        let what = match &*self.kind {
            it if kind::APPROVAL_REQUESTED.is(it) && self.is_moot => {
                "A call waited for approval".into()
            }
            it if kind::APPROVAL_REQUESTED.is(it) => "A call waits for approval".into(),
            it if kind::APPROVAL_GRANTED.is(it) => "A call was approved".into(),
            it if kind::APPROVAL_DENIED.is(it) => "A call was denied".into(),
            it if kind::APPROVAL_TIMEOUT.is(it) => "Nobody decided on a call in time".into(),
            it if kind::LOOP.is(it) => "An agent is looping".into(),
            kind::BUDGET_WARNING => "A budget is 80% used".into(),
            kind::MCP_SESSION_KILLED | kind::AGENT_SESSION_KILLED => "A session was killed".into(),
            other => other.to_owned(),
        };
        format!("{what} in workspace {}", self.workspace_id)
    }

    /// What a person wants to know, each on one short line. An agent may have written any of it.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let shown = |value: &Value| {
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned)
        };
        let member = |name| {
            self.data
                .get(name)
                .filter(|value| !value.is_null())
                .map(shown)
        };
        let own = [
            ("Session", self.session_id.clone()),
            ("Key", self.key_name.clone()),
        ];
        let all = own
            .into_iter()
            .chain(FACTS.map(|(label, name)| (label, member(name))));
        all.filter_map(|(label, text)| Some((label, excerpt(&visible(&text?)))))
            .collect()
    }
}
