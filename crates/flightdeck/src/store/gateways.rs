//! What each gateway last reported.

use arrestor_rules::Time;
use arrestor_wire as wire;
use schemars::JsonSchema;
use serde::Serialize;

use super::listing::{Direction, List, Listing, Paging};
use super::{Store, Versions, indexable, parse_id};
use crate::error::Result;

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gateway {
    name: String,
    #[serde(rename = "version")]
    release: String,
    live: bool,
    #[serde(rename = "lastSeen")]
    seen_at: Time,
    list_version: i64,
    configuration_version: i64,
    list_lag: i64,
    configuration_lag: i64,
    spool_bytes: i64,
    cluster_role: String,
    #[serde(rename = "aheadOfDatabase")]
    is_ahead: bool,
}

/// Which gateways have a change.
#[derive(Default, Serialize, sqlx::FromRow, JsonSchema)]
pub struct Confirmation {
    confirmed: Vec<String>,
    pub unconfirmed: Vec<String>,
    /// Gateways that missed three polls without saying goodbye. They crashed, or are cut off.
    pub silent: Vec<String>,
}

impl Store {
    pub async fn note_gateway(&self, gateway: &wire::Gateway, is_ahead: bool) -> Result<()> {
        sqlx::query(
            "INSERT INTO gateways AS known (name, boot, release, list_version, configuration_version, spool_bytes,
                 seen_at, live_until, has_left, cluster_role, epoch, is_ahead)
             VALUES ($1, $2, $3, $4, $5, $6, now(), now() + greatest(3 * $7, 3000) * interval '1 ms', $8, $9, $10, $11)
             ON CONFLICT (name) DO UPDATE
             SET boot = $2, release = $3, list_version = $4, configuration_version = $5, spool_bytes = $6,
                 seen_at = now(), live_until = excluded.live_until, has_left = $8, cluster_role = $9, epoch = $10,
                 is_ahead = $11
             WHERE NOT $8 OR known.boot = $2",
        )
        .bind(indexable(&gateway.name))
        .bind(parse_id(&gateway.boot)?)
        .bind(&gateway.release)
        .bind(gateway.list_version)
        .bind(gateway.configuration_version)
        .bind(gateway.spool_bytes as i64)
        .bind(gateway.poll_interval_ms as i64)
        .bind(gateway.leaving)
        .bind(&gateway.cluster_role)
        .bind(gateway.epoch)
        .bind(is_ahead)
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    pub async fn confirmation(&self, change: Versions) -> Result<Confirmation> {
        let query = sqlx::query_as(
            "SELECT coalesce(array_agg(name ORDER BY name) FILTER (WHERE has_it AND live), '{}') AS confirmed,
                 coalesce(array_agg(name ORDER BY name) FILTER (WHERE NOT has_it AND live), '{}') AS unconfirmed,
                 coalesce(array_agg(name ORDER BY name) FILTER (WHERE NOT has_it AND NOT live), '{}') AS silent
             FROM (SELECT name, live_until > now() AS live,
                       list_version >= $1 AND configuration_version >= $2 AND epoch = (SELECT epoch FROM deployment) AS has_it
                   FROM gateways WHERE NOT has_left AND live_until > now() - interval '1 hour') recent",
        );
        Ok(query.bind(change.list).bind(change.configuration).fetch_one(&self.pool).await?)
    }

    /// The gateways that were heard from in the last day.
    pub async fn gateways(&self, paging: &Paging) -> Result<List<Gateway>> {
        let source = "(
            SELECT g.*, NOT has_left AND live_until > now() AS live, d.list_version - g.list_version AS list_lag,
                d.configuration_version - g.configuration_version AS configuration_lag
            FROM gateways g, deployment d WHERE seen_at > now() - interval '1 day')";
        Listing::new(source, &[("name", "text")], Direction::Ascending).page(&self.pool, paging).await
    }
}
