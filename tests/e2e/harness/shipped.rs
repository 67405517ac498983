//! Calls that are shipped as a gateway would, for tests that need many, or old ones.

use arrestor_rules::Time;
use chrono::{SubsecRound, TimeDelta, Utc};
use serde_json::{Value, json};
use uuid::{NoContext, Timestamp, Uuid};

use super::Deployment;

pub fn ago(time: TimeDelta) -> Time {
    (Utc::now() - time).trunc_subsecs(3)
}

/// A tool call of `acme` that has succeeded, unless its fields say otherwise.
#[derive(Clone)]
pub struct PastCall {
    pub id: Uuid,
    pub trace_id: Uuid,
    pub at: Time,
    pub workspace_id: &'static str,
    pub session_id: String,
    pub key_name: &'static str,
    pub tool: String,
    /// `None` for a call that is still running.
    pub outcome: Option<&'static str>,
    /// Makes it a model call.
    pub dollars: Option<f64>,
}

impl PastCall {
    pub fn new(session_id: &str, at: Time) -> Self {
        let made_at = Timestamp::from_unix(NoContext, at.timestamp() as u64, 0);
        Self {
            id: Uuid::new_v7(made_at),
            trace_id: Uuid::new_v4(),
            at,
            workspace_id: "acme",
            session_id: session_id.into(),
            key_name: "agent",
            tool: "lookup".into(),
            outcome: Some("success"),
            dollars: None,
        }
    }

    fn line(&self, step: &str, mut data: Value) -> String {
        let (kind, plane) = match self.dollars {
            Some(_) => ("LLM_CALL", "llm"),
            None => ("MCP_TOOL", "mcp"),
        };
        data["callId"] = json!(self.id);
        data["plane"] = json!(plane);
        data["serverId"] = json!("crm");
        data["toolName"] = json!(self.tool);
        let event = json!({
            "type": format!("{kind}_{step}"),
            "timestamp": self.at,
            "workspaceId": self.workspace_id,
            "sessionId": self.session_id,
            "keyName": self.key_name,
            "traceId": self.trace_id.simple(),
            "gateway": "test",
            "data": data,
        });
        format!("{event}\n")
    }

    pub fn intent(&self) -> String {
        self.line("INTENT", json!({}))
    }

    pub fn result(&self) -> String {
        let Some(outcome) = self.outcome else {
            return String::new();
        };
        let mut data = json!({ "outcome": outcome, "status": 200, "latencyMs": 5 });
        if let Some(dollars) = self.dollars {
            data["usage"] = json!({ "inputTokens": 10, "outputTokens": 2, "costUsd": dollars });
        }
        self.line("RESULT", data)
    }
}

impl Deployment {
    /// Ships the calls as one run of a gateway, and returns its id.
    pub async fn ship(&self, calls: &[PastCall]) -> Uuid {
        let boot = Uuid::new_v4();
        let ship = self.shipper();
        let mut offset = 0;
        for some in calls.chunks(1000) {
            let lines =
                String::from_iter(some.iter().flat_map(|call| [call.intent(), call.result()]));
            ship(boot, offset, &lines).await;
            offset += lines.len();
        }
        boot
    }

    /// Follows a list's cursor to its end.
    pub async fn all_pages(&self, route: &str) -> Vec<Value> {
        let mut items = Vec::new();
        let mut cursor = Some(String::new());
        while let Some(after) = cursor {
            let page = self
                .admin
                .get(&format!("{route}&cursor={after}"))
                .await
                .ok();
            items.extend_from_slice(page["items"].as_array().unwrap());
            cursor = page["nextCursor"].as_str().map(Into::into);
        }
        items
    }

    /// Waits until a query that counts something yields this number.
    pub async fn await_count(&self, query: &str, count: i64) {
        let has_count = async || self.postgres.number(query).await == count;
        super::until(&format!("{count} from {query}"), has_count).await;
    }
}
