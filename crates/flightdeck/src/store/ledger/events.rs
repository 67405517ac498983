//! Lists audit events for people to read. Evidence comes from the export instead.

use std::borrow::Cow;

use arrestor_rules::Time;
use arrestor_rules::audit::kind;
use arrestor_rules::digest::Digest;
use arrestor_rules::json::quoted;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::Result;
use crate::parameters::{Choice, check_period, end_time, optional, start_time};
use crate::store::Store;
use crate::store::listing::{
    Direction, List, Listing, Paging, decode_cursor, encode_cursor, invalid_cursor,
};
use crate::store::predecessors::began_at;

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
pub struct StoredEvent {
    #[serde(flatten)]
    #[sqlx(try_from = "Vec<u8>")]
    pub event: Fields,
    pub chain: String,
    pub position: i64,
    /// Orders events among those of other chains. The events of one block share it.
    #[serde(skip)]
    pub sequence: i64,
    #[sqlx(try_from = "[u8; 32]")]
    pub hash: Digest,
}

/// The members of an event. Those of its `data` depend on its type.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fields {
    #[serde(rename = "type")]
    pub kind: String,
    pub timestamp: Time,
    pub workspace_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_name: Option<String>,
    /// Who made a change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    pub data: Value,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Fields {
    /// When its call began, if a gateway has shipped it.
    pub fn shipped_call_time(&self) -> Option<Time> {
        self.others.get("gateway")?;
        let call_id = self.data["callId"].as_str().and_then(|id| id.parse().ok());
        Some(began_at(self.timestamp, call_id))
    }
}

impl TryFrom<Vec<u8>> for Fields {
    type Error = serde_json::Error;

    fn try_from(bytes: Vec<u8>) -> serde_json::Result<Self> {
        serde_json::from_slice(&bytes)
    }
}

/// One of the types of event.
#[derive(Clone, Copy)]
pub struct EventType(&'static str);

impl Choice for EventType {
    fn choices() -> Vec<(&'static str, Self)> {
        kind::ALL.iter().map(|name| (*name, Self(name))).collect()
    }
}

impl JsonSchema for EventType {
    fn schema_name() -> Cow<'static, str> {
        "EventType".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "enum": kind::ALL })
    }
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Filter {
    pub workspace_id: Option<String>,
    pub session_id: Option<String>,
    #[serde(rename = "type", deserialize_with = "optional")]
    pub types: Option<Vec<EventType>>,
    /// Groups of types.
    #[serde(deserialize_with = "optional")]
    pub kind: Option<Vec<kind::Group>>,
    /// Who acted. The prefix `user:` or `token:` may be left out.
    pub actor: Option<String>,
    /// The first date or time to include.
    #[serde(deserialize_with = "start_time")]
    #[schemars(with = "Option<String>")]
    pub from: Option<Time>,
    /// The last date or time to include.
    #[serde(deserialize_with = "end_time")]
    #[schemars(with = "Option<String>")]
    pub to: Option<Time>,
}

impl Filter {
    /// The types that can match, or `None` if all can.
    pub(super) fn possible_types(&self) -> Option<Vec<&'static str>> {
        let mut types = kind::ALL.to_vec();
        if let Some(named) = &self.types {
            types.retain(|kind| named.iter().any(|named| named.0 == *kind));
        }
        if let Some(groups) = &self.kind {
            types.retain(|kind| groups.iter().any(|group| group.holds(kind)));
        }
        // Nearly all events are about calls and have no actor, so the index of types skips those.
        if self.actor.is_some() {
            types.retain(|kind| !kind::Group::Calls.holds(kind));
        }
        (types.len() < kind::ALL.len()).then_some(types)
    }
}

/// The bytes by which an event may name this actor. No column holds the actor, but in every event
/// it comes just before `data`.
fn actor_spellings(actor: &str) -> [Vec<u8>; 3] {
    ["", "user:", "token:"].map(|prefix| {
        let name = quoted(&format!("{prefix}{}", actor.trim()));
        format!(r#""actor":{name},"data":"#).into_bytes()
    })
}

/// Where an event stands in lists, which have the highest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub sequence: i64,
    pub position: i64,
}

impl Place {
    const ABOVE_ALL: Self = Self {
        sequence: i64::MAX,
        position: 0,
    };

    fn of(event: &StoredEvent) -> Self {
        Self {
            sequence: event.sequence,
            position: event.position,
        }
    }

    fn from_cursor(cursor: &str) -> Option<Self> {
        let key = decode_cursor(cursor)?;
        let (sequence, position) = match &key[..] {
            [sequence] => (sequence, "0"),
            [sequence, position] => (sequence, position.as_str()),
            _ => return None,
        };
        Some(Self {
            sequence: sequence.parse().ok()?,
            position: position.parse().ok()?,
        })
    }

    /// The cursor between this place and the next. It names a position only within a block, so
    /// that a replica of the first release can read all others.
    fn cursor_before(self, next: Self) -> String {
        let mut key = vec![self.sequence.to_string()];
        if next.sequence == self.sequence {
            key.push(self.position.to_string());
        }
        encode_cursor(&key)
    }
}

impl Store {
    pub async fn events(&self, filter: Filter, paging: &Paging) -> Result<List<StoredEvent>> {
        check_period(filter.from, filter.to)?;
        let below = match paging.cursor() {
            Some(cursor) => Place::from_cursor(cursor).ok_or_else(invalid_cursor)?,
            None => Place::ABOVE_ALL,
        };

        // One event more than the limit shows whether another page follows.
        let wanted = paging.limit + 1;
        let mut items = Vec::new();
        // Blocks hold what gateways have shipped, and none of that has an actor.
        if filter.actor.is_none() {
            items = self.events_in_blocks(&filter, below, wanted).await?;
        }
        // Rows have no index of times, and the first release may have left very many.
        let lowest = items.get(wanted - 1).map(|last| last.sequence);
        items.extend(self.events_in_rows(&filter, lowest, below, wanted).await?);
        items.sort_by_key(|event| std::cmp::Reverse(Place::of(event)));

        let mut next_cursor = None;
        if let Some([last, next]) = items.get(paging.limit - 1..wanted) {
            next_cursor = Some(Place::of(last).cursor_before(Place::of(next)));
        }
        items.truncate(paging.limit);
        Ok(List { items, next_cursor })
    }

    async fn events_in_rows(
        &self,
        filter: &Filter,
        lowest: Option<i64>,
        below: Place,
        wanted: usize,
    ) -> Result<Vec<StoredEvent>> {
        let key = &[("sequence", "bigint"), ("position", "bigint")];
        let paging = Paging {
            limit: wanted,
            cursor: Some(encode_cursor(&[
                below.sequence.to_string(),
                below.position.to_string(),
            ])),
        };
        let page = Listing::new("audit_records", key, Direction::Descending)
            .filter("sequence >= ?", lowest)
            .filter("type = ANY (?)", filter.possible_types())
            .filter("workspace_id = ?", filter.workspace_id.as_ref())
            .filter("session_id = ?", filter.session_id.as_ref())
            .filter("occurred_at >= ?", filter.from)
            .filter("occurred_at <= ?", filter.to)
            .filter(
                "EXISTS (SELECT FROM unnest(?::bytea[]) spelling WHERE position(spelling IN event) > 0)",
                filter.actor.as_deref().map(actor_spellings),
            )
            .page(&self.database.searches, &paging);
        Ok(page.await?.items)
    }
}
