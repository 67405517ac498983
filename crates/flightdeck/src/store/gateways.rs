//! Stores and lists what each gateway last reported.

use arrestor_rules::Time;
use arrestor_rules::abilities::{Abilities, Gap};
use arrestor_wire as wire;
use schemars::JsonSchema;
use serde::Serialize;
use sqlx::types::Json;

use super::listing::{Direction, List, Listing, Paging};
use super::{Store, Versions, indexable, parse_id};
use crate::error::Result;

const FIRST_RELEASE_LACKS: &str = "it is of the first release, so a retry can change what an \
    approved call sends beside its arguments, and kills end by its own clock";

#[derive(Serialize, sqlx::FromRow, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gateway {
    pub name: String,
    #[serde(rename = "version")]
    pub release: String,
    pub live: bool,
    /// Whether it has said goodbye.
    #[serde(skip)]
    pub has_left: bool,
    #[serde(rename = "lastSeen")]
    pub seen_at: Time,
    pub list_version: i64,
    pub configuration_version: i64,
    pub list_lag: i64,
    pub configuration_lag: i64,
    pub spool_bytes: i64,
    pub cluster_role: String,
    #[serde(rename = "aheadOfDatabase")]
    pub is_ahead: bool,
    /// How far its clock is ahead of the database's. Null if the gateway does not say.
    pub clock_skew_ms: Option<i64>,
    /// What it does not enforce as it was written, and what it does instead.
    #[sqlx(skip)]
    pub lacks: Vec<String>,
    #[serde(skip)]
    abilities: Vec<String>,
    /// The gaps that the gateway has found by itself.
    #[serde(skip)]
    #[sqlx(json)]
    reported_gaps: Vec<Gap>,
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
    /// Stores what a gateway says about itself in a poll or a goodbye.
    pub async fn note_gateway(&self, gateway: &wire::Gateway, is_ahead: bool) -> Result<()> {
        // Store the abilities first, so that a new run is never taken for one of the first release,
        // which reports none.
        if !gateway.abilities.is_empty() && !gateway.leaving {
            self.store_abilities_and_gaps(gateway).await?;
        }

        // Reports may be stored out of order. A goodbye ends only its own run, and no poll of that
        // run undoes it.
        sqlx::query(
            "INSERT INTO gateways AS known (name, boot, release, list_version, \
                 configuration_version, spool_bytes,
                 seen_at, live_until, has_left, cluster_role, epoch, is_ahead)
             VALUES ($1, $2, $3, $4, $5, $6, now(), now() + greatest(3 * $7, \
                 3000) * interval '1 ms', $8, $9, $10, $11)
             ON CONFLICT (name) DO UPDATE
             SET boot = $2, release = $3, list_version = $4, configuration_version = $5, \
                 spool_bytes = $6,
                 seen_at = now(), live_until = excluded.live_until, has_left = $8, \
                 cluster_role = $9, epoch = $10,
                 is_ahead = $11
             WHERE CASE WHEN $8 THEN known.boot = $2 ELSE NOT (known.has_left \
                 AND known.boot = $2) END",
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
        .execute(&self.database.urgent)
        .await?;
        Ok(())
    }

    async fn store_abilities_and_gaps(&self, gateway: &wire::Gateway) -> Result<()> {
        let gaps = gateway.gaps.iter().map(|gap| Gap {
            text: indexable(&gap.text).into(),
            ..gap.clone().into()
        });
        sqlx::query(
            "INSERT INTO gateway_reports AS known (name, boot, abilities, gaps, clock_skew_ms) \
                 VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (name) DO UPDATE SET boot = $2, abilities = $3, gaps = $4, \
                 clock_skew_ms = $5
             WHERE (known.boot, known.abilities, known.gaps, known.clock_skew_ms) IS DISTINCT \
                 FROM ($2, $3, $4, $5)",
        )
        .bind(indexable(&gateway.name))
        .bind(parse_id(&gateway.boot)?)
        .bind(&gateway.abilities)
        .bind(Json(Vec::from_iter(gaps)))
        .bind(gateway.clock_skew_ms)
        .execute(&self.database.urgent)
        .await?;
        Ok(())
    }

    /// Returns which of the recent gateways have reached these versions, and which have not.
    ///
    /// A gateway with the ability `ability_needing_only_list` needs only the list's version.
    pub async fn confirmation(
        &self,
        change: Versions,
        ability_needing_only_list: Option<&str>,
    ) -> Result<Confirmation> {
        let query = sqlx::query_as(
            "SELECT coalesce(array_agg(name ORDER BY name) FILTER (WHERE has_it AND live), \
                 '{}') AS confirmed,
                 coalesce(array_agg(name ORDER BY name) FILTER (WHERE NOT has_it AND live), \
                 '{}') AS unconfirmed,
                 coalesce(array_agg(name ORDER BY name) FILTER (WHERE NOT has_it AND NOT live), \
                 '{}') AS silent
             FROM (SELECT name, live_until > now() AS live,
                       list_version >= $1
                       AND (configuration_version >= $2 OR coalesce($3 = ANY (abilities), false)) \
                       AND epoch = (SELECT epoch FROM deployment) AS has_it
                   FROM gateways LEFT JOIN gateway_reports USING (name, boot)
                   WHERE NOT has_left AND live_until > now() - interval '1 hour') \
                   recent",
        );
        Ok(query
            .bind(change.list)
            .bind(change.configuration)
            .bind(ability_needing_only_list)
            .fetch_one(&self.database.urgent)
            .await?)
    }

    /// Lists the gateways that were heard from in the last day. Given a workspace, it leaves out
    /// the gaps of all others.
    pub async fn gateways(
        &self,
        workspace_id: Option<&str>,
        paging: &Paging,
    ) -> Result<List<Gateway>> {
        let source = "(
            SELECT g.*, NOT has_left AND live_until > now() AS live, \
                d.list_version - g.list_version AS list_lag,
                d.configuration_version - g.configuration_version AS configuration_lag, \
                clock_skew_ms,
                coalesce(abilities, '{}') AS abilities, coalesce(gaps, '[]') AS reported_gaps
            FROM gateways g LEFT JOIN gateway_reports USING (name, boot), deployment d
            WHERE seen_at > now() - interval '1 day')";
        let listing = Listing::new(source, &[("name", "text")], Direction::Ascending);
        let mut list: List<Gateway> = listing.page(&self.database.lookups, paging).await?;

        let is_shown = |gap: &&Gap| match (workspace_id, &gap.workspace_id) {
            (Some(asked), Some(concerned)) => asked == concerned,
            _ => true,
        };
        for gateway in &mut list.items {
            let newest_version = gateway.configuration_version + gateway.configuration_lag;
            let abilities = Abilities::stated(&gateway.abilities);
            // The list must work when the configuration cannot be read, since that is when people
            // look at it.
            let withheld = match self.gaps_for(abilities, newest_version).await {
                Ok(gaps) => gaps,
                Err(why) => vec![Gap {
                    workspace_id: None,
                    text: format!("what it lacks is unknown: {why}"),
                }],
            };
            let gaps = withheld.iter().chain(&gateway.reported_gaps);
            gateway.lacks = gaps.filter(is_shown).map(Gap::to_string).collect();
            if gateway.abilities.is_empty() {
                gateway.lacks.push(FIRST_RELEASE_LACKS.into());
            }
        }
        Ok(list)
    }
}
