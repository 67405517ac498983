//! The JSON of an audit event. It is serialised once, and those bytes are what is chained.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Time;
use crate::approval::DefaultAction;
use crate::budget::Overrun;
use crate::call::{Plane, SessionSource};
use crate::digest::Digest;
use crate::local::Prompt;
use crate::revocations::KillSource;
use crate::usage::Usage;

/// One audit event. `data` holds what is particular to its type.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Event<'a, D> {
    #[serde(rename = "type", borrow)]
    pub kind: Cow<'a, str>,
    #[serde(serialize_with = "write_time")]
    pub timestamp: Time,
    #[serde(borrow)]
    pub workspace_id: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_name: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<uuid::fmt::Simple>,
    /// The gateway that saw a call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<Cow<'a, str>>,
    /// Who made a change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<Cow<'a, str>>,
    pub data: D,
}

/// Writes what chrono's own serialiser writes. That one escapes each character by itself, and is slow.
fn write_time<S: serde::Serializer>(time: &Time, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&time.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true))
}

impl<'a, D> Event<'a, D> {
    pub fn new(kind: &'a str, timestamp: Time, workspace_id: &'a str, data: D) -> Self {
        Self {
            kind: kind.into(),
            timestamp,
            workspace_id: workspace_id.into(),
            session_id: None,
            key_name: None,
            trace_id: None,
            gateway: None,
            actor: None,
            data,
        }
    }

    pub fn in_session(self, session_id: Option<&'a str>) -> Self {
        Self {
            session_id: session_id.map(Cow::from),
            ..self
        }
    }

    pub fn about_key(self, key_name: &'a str) -> Self {
        Self {
            key_name: Some(key_name.into()),
            ..self
        }
    }

    pub fn by(self, actor: &'a str) -> Self {
        Self {
            actor: Some(actor.into()),
            ..self
        }
    }
}

/// How an admitted call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Success,
    Error,
    /// The upstream certainly did not get the call.
    NotSent,
    /// The upstream may have run the call.
    Unknown,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Error => "error",
            Self::NotSent => "not_sent",
            Self::Unknown => "unknown",
        }
    }
}

/// What let a call that needs approval go ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Release {
    Granted,
    Timeout,
    Outage,
    /// The call is a further round of one that was released, or carries out a local call that was.
    Continuation,
}

/// The `data` of an event about calls. Each type of event sets the fields that apply to it.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CallData<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_id: Option<Uuid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plane: Option<Plane>,
    #[serde(borrow, skip_serializing_if = "str::is_empty")]
    pub server_id: Cow<'a, str>,
    #[serde(borrow, skip_serializing_if = "str::is_empty")]
    pub tool_name: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arguments_digest: Option<Digest>,
    /// The digest of the arguments that `progress` compared, if it left some out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compared_digest: Option<Digest>,
    /// The local call by which a model asked for this MCP call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_call_id: Option<Uuid>,
    /// The person's new message that a model call ends with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<Prompt>,
    /// A short id of the sub-agent that made a model call or a local call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sub_agent: Option<u32>,
    /// Where the session id came from. It is set only for a session that was inferred.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_source: Option<SessionSource>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// The call whose request for input this one answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub continues: Option<Uuid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<Uuid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released_by: Option<Release>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_action: Option<DefaultAction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result_digest: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_ms: Option<u32>,
    /// The output limit that a model call was sent with, if `budget.limit-output` lowered it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_limit: Option<u64>,
    /// The budget that refused the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overrun: Option<Overrun>,
    /// The refusal's code. An event that has one is a refusal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loop_type: Option<Cow<'a, str>>,
    /// No two calls of the loop had the same arguments.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub arguments_differed: bool,
    /// The rule only observes, so the call went on.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub observed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<KillSource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// The agents that a hop has come through.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub delegated_by: Vec<Arc<str>>,
    /// How many different values of each type a content rule found.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub findings: BTreeMap<Cow<'a, str>, usize>,
    /// Where the findings were: `request` or `response`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub found_in: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<Cow<'a, str>>,
}
