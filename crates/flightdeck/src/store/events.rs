//! Lists audit events for people to read. Evidence comes from the export instead.

use arrestor_rules::digest::Digest;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use super::Store;
use super::listing::{Direction, List, Listing, Paging};
use crate::error::Result;

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
pub struct StoredEvent {
    #[serde(flatten)]
    #[sqlx(try_from = "Vec<u8>")]
    event: Fields,
    chain: String,
    position: i64,
    #[sqlx(try_from = "[u8; 32]")]
    hash: Digest,
}

#[derive(Serialize, JsonSchema)]
struct Fields(Map<String, Value>);

impl TryFrom<Vec<u8>> for Fields {
    type Error = serde_json::Error;

    fn try_from(bytes: Vec<u8>) -> serde_json::Result<Self> {
        serde_json::from_slice(&bytes).map(Self)
    }
}

pub struct Filter {
    pub workspace_id: Option<String>,
    pub session_id: Option<String>,
    pub kind: Option<&'static str>,
}

impl Store {
    pub async fn events(&self, filter: Filter, paging: &Paging) -> Result<List<StoredEvent>> {
        Listing::new(
            "audit_records",
            &[("sequence", "bigint")],
            Direction::Descending,
        )
        .filter("workspace_id = ?", filter.workspace_id)
        .filter("session_id = ?", filter.session_id)
        .filter("type = ?", filter.kind)
        .page(&self.database.searches, paging)
        .await
    }
}
