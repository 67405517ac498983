//! An event in the form in which webhooks send it.

use arrestor_rules::Time;
use arrestor_rules::approval::Links;
use arrestor_rules::audit::kind;
use arrestor_rules::quorum::Progress;
use arrestor_rules::text::{excerpt, visible};
use arrestor_rules::webhook::Format;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use super::arguments;
use crate::Shared;
use crate::error::{Error, Result};
use crate::links::Link;
use crate::store::approvals::Status;
use crate::store::deliveries::{Cargo, Due};
use crate::store::predecessors::began_at;

/// The body of a `json` webhook.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Notice {
    /// The id is the same in every attempt, so that a receiver can drop duplicates.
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
    /// Whether the event's approval has since been decided, its session revived or its caller resumed.
    #[serde(skip)]
    pub is_outdated: bool,
    /// The name and the text of each argument that the webhook shows.
    #[serde(skip)]
    arguments: Vec<(String, String)>,
}

/// The members of `data` that people are shown, as pairs of a label and the member's name.
const FACTS: [(&str, &str); 10] = [
    ("Target", "serverId"),
    ("Call", "toolName"),
    ("Rule", "rule"),
    ("Reason", "reason"),
    ("Code", "code"),
    ("Count", "count"),
    ("By", "actor"),
    ("Agreed", "voters"),
    ("Votes missing", "missing"),
    ("Expires", "expiresAt"),
];

impl Notice {
    /// Builds the notice for one stored event of a delivery.
    pub fn read(shared: &Shared, due: &Due, cargo: &Cargo) -> Result<Self> {
        let unreadable = |why| Error::Internal(format!("the stored event is unreadable: {why}"));
        let mut notice: Self = serde_json::from_slice(&cargo.event).map_err(unreadable)?;

        let hash_prefix = cargo.hash.as_ref().and_then(|hash| hash.first_chunk());
        notice.id = match hash_prefix {
            Some(prefix) => Uuid::from_bytes(*prefix),
            None => due.id,
        };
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

    /// Returns a member of `data`, if it is a string.
    pub fn text(&self, member: &str) -> Option<&str> {
        self.data.get(member)?.as_str()
    }

    /// When its call began, if a gateway has shipped it.
    pub fn shipped_call_time(&self) -> Option<Time> {
        self.text("gateway")?;
        let call_id = self.text("callId").and_then(|id| id.parse().ok());
        Some(began_at(self.timestamp, call_id))
    }

    /// Gives a request for approval its links and arguments. They are added for each attempt, and
    /// never stored.
    pub async fn add_approval(
        &mut self,
        shared: &Shared,
        webhook_id: &str,
        due: &Due,
    ) -> Result<()> {
        let is_vote = kind::APPROVAL_VOTED.is(&self.kind);
        if !kind::APPROVAL_REQUESTED.is(&self.kind) && !is_vote {
            return Ok(());
        }
        let Some(id) = self.text("approvalId") else {
            return Ok(());
        };
        let approval = match shared.store.approval(None, id).await {
            // Retention has deleted it, so it has ended.
            Err(Error::NotFound(_)) => {
                self.is_outdated = true;
                return Ok(());
            }
            found => found?,
        };
        self.is_outdated = approval.status != Status::Pending;
        if is_vote {
            return Ok(());
        }

        let settings = shared.store.workspace_settings(&self.workspace_id).await?;
        if !due.show_arguments.is_empty() {
            let names = due.show_arguments.clone();
            let sent = approval.arguments.0;
            // Megabytes of arguments must not hold up the threads that answer gateways.
            let pick = move || arguments::shown(&sent, &names, &settings.content);
            let shown = tokio::task::spawn_blocking(pick).await;
            self.arguments = shown
                .expect("picking does not panic")
                .map_err(Error::Internal)?;
            let by_name = Value::from_iter(self.arguments.clone());
            self.data.insert("arguments".into(), by_name);
        }
        // Splunk gets no links, because a SIEM keeps what it gets and shows it to many people.
        if settings.approval.links == Links::Off || due.format == Format::Splunk {
            return Ok(());
        }
        for (member, approve) in [("approveUrl", true), ("denyUrl", false)] {
            let link = Link {
                approval_id: approval.subject.id,
                approve,
                expires_at: approval.subject.expires_at,
                webhook_id: webhook_id.into(),
            };
            self.data.insert(member.into(), link.url(shared).into());
        }
        Ok(())
    }

    /// Returns a one-line summary, which holds nothing that an agent wrote.
    pub fn headline(&self) -> String {
        let what = match &*self.kind {
            name if kind::APPROVAL_REQUESTED.is(name) && self.is_outdated => {
                "A call waited for approval".into()
            }
            name if kind::APPROVAL_REQUESTED.is(name) => "A call waits for approval".into(),
            name if kind::APPROVAL_VOTED.is(name) => "Someone has agreed to a call".into(),
            name if kind::APPROVAL_GRANTED.is(name) => "A call was approved".into(),
            name if kind::APPROVAL_DENIED.is(name) && self.text("voidedBy").is_some() => {
                "An approval was voided".into()
            }
            name if kind::APPROVAL_DENIED.is(name) => "A call was denied".into(),
            name if kind::APPROVAL_TIMEOUT.is(name) => "Nobody decided on a call in time".into(),
            name if kind::LOOP.is(name) => "An agent is looping".into(),
            kind::BUDGET_WARNING => "A budget is 80% used".into(),
            kind::BUDGET_EXCEEDED => "A budget is refusing calls".into(),
            kind::UPSTREAM_NEEDS_ATTENTION => "An upstream's connection needs an admin".into(),
            kind::UPSTREAM_CONNECTED => "An upstream was connected".into(),
            kind::API_KEY_PAUSED => "A caller was paused".into(),
            kind::API_KEY_RESUMED => "A caller was resumed".into(),
            kind::MCP_SESSION_KILLED | kind::AGENT_SESSION_KILLED => "A session was killed".into(),
            other => other.to_owned(),
        };
        format!("{what} in workspace {}", self.workspace_id)
    }

    /// Returns the labelled facts that a person wants to know, each on one short line. An agent may
    /// have written any of them.
    pub fn facts(&self) -> Vec<(String, String)> {
        let mut facts = Vec::new();
        let mut add =
            |label: &str, text: &str| facts.push((label.to_owned(), excerpt(&visible(text))));

        if let Some(session_id) = &self.session_id {
            add("Session", session_id);
        }
        if let Some(key_name) = &self.key_name {
            add("Key", key_name);
        }
        for (label, member) in FACTS {
            match self.data.get(member) {
                None | Some(Value::Null) => {}
                Some(Value::String(text)) => add(label, text),
                Some(Value::Array(items)) => {
                    let texts = Vec::from_iter(items.iter().filter_map(Value::as_str));
                    add(label, &texts.join(", "));
                }
                Some(other) => add(label, &other.to_string()),
            }
        }
        if let Some(requirements) = self.data.get("requirements")
            && let Ok(requirements) = Vec::<Progress>::deserialize(requirements)
        {
            let needs = Vec::from_iter(requirements.iter().map(Progress::in_words));
            add("Needs", &needs.join("; "));
        }
        for (name, text) in &self.arguments {
            add(&format!("Argument {name}"), text);
        }
        facts
    }

    /// Returns the text and the URL of each link with which a person decides.
    pub fn links(&self) -> Vec<(&'static str, &str)> {
        let mut links = Vec::new();
        for (member, text) in [
            ("approveUrl", "Review and approve"),
            ("denyUrl", "Review and deny"),
        ] {
            links.extend(self.text(member).map(|url| (text, url)));
        }
        links
    }
}

/// Breaks up the URLs in a text, of which a vendor would make links.
pub fn without_links(text: &str) -> String {
    text.replace("://", "[:]//")
}
