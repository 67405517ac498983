//! Reads the configuration as a whole, as gateways and exports get it.

use std::collections::BTreeMap;

use arrestor_net::seal::Unsealable;
use arrestor_rules::Time;
use arrestor_rules::abilities::{self, Abilities, Gap, Stop};
use arrestor_rules::call::Plane;
use arrestor_rules::configuration::{Configuration, RawConfiguration};
use arrestor_rules::digest::Digest;
use arrestor_rules::upstream_auth::AuthSpec;
use serde::Serialize;
use serde_json::{Map, Value, json};
use sqlx::{Connection, PgConnection};
use uuid::Uuid;

use super::credentials::{Credentials, Kind, Owner};
use super::database::ConnectionPool;
use super::upstream_auth::{State, UpstreamId};
use super::{Store, pauses};
use crate::error::{Error, Result};

/// A workspace as it is stored. Its JSON is not interpreted, because a replica of a later release
/// may have written it.
#[derive(Serialize, sqlx::FromRow)]
#[serde(rename_all = "camelCase")]
struct StoredWorkspace {
    id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    started_at: Option<Time>,
    settings: Value,
    policies: Value,
    issuers: Value,
    token_callers: Value,
    #[sqlx(skip)]
    keys: Vec<Value>,
    #[sqlx(skip)]
    upstreams: Vec<Value>,
}

#[derive(sqlx::FromRow)]
struct StoredKey {
    workspace_id: String,
    name: String,
    digest: [u8; 32],
    expires_at: Option<Time>,
    agent: Option<String>,
    budget: Value,
}

#[derive(sqlx::FromRow)]
struct StoredUpstream {
    workspace_id: String,
    plane: String,
    id: String,
    sealed_credentials: Vec<u8>,
    offer: Option<Value>,
    confined: bool,
    connection_state: Option<State>,
    sealed_tokens: Option<Vec<u8>>,
}

/// The configuration as it is stored, before it is fitted to any gateway.
pub struct StoredConfiguration {
    fields: Map<String, Value>,
    /// The stops in force that are of a later kind than the first release's.
    newer_stops: Vec<Stop>,
    /// The upstreams that are left out, because they cannot be read.
    damage: Vec<Gap>,
    /// Each upstream's `auth`. They are apart from `fields`, since no gateway needs their secrets.
    auths: Vec<(UpstreamId, AuthSpec)>,
}

/// An upstream as gateways get it, and its `auth` if it has one.
type OpenedUpstream = (Value, Option<(UpstreamId, AuthSpec)>);

impl StoredConfiguration {
    /// Returns what a gateway with these abilities is sent.
    pub fn fitted_to(&self, abilities: &Abilities) -> RawConfiguration {
        let listed_kinds = abilities.kinds_of_stop();
        let mut unlisted = self.newer_stops.clone();
        unlisted.retain(|stop| !listed_kinds.contains(&stop.kind.as_str()));

        let mut fields = self.fields.clone();
        let mut gaps = self.damage.clone();
        gaps.extend(abilities::fit(&mut fields, abilities, &unlisted));
        RawConfiguration { gaps, fields }
    }
}

impl Store {
    pub async fn configuration_for(&self, abilities: Abilities) -> Result<RawConfiguration> {
        // After a change, every gateway asks at once.
        let permits = self.routine_permits().await?;
        let stored = self
            .configuration_snapshot(&self.database.urgent, None)
            .await?;
        drop(permits);
        // Fitting compiles every rule's condition, so it runs on a blocking thread.
        let fitting = tokio::task::spawn_blocking(move || stored.fitted_to(&abilities));
        fitting
            .await
            .map_err(|why| Error::Internal(why.to_string()))
    }

    /// Reads one workspace or all, for an export. It fails if anything would be missing.
    pub async fn whole_configuration(&self, only: Option<String>) -> Result<Configuration> {
        let only = only.as_ref().map(std::slice::from_ref);
        let stored = self
            .configuration_snapshot(&self.database.searches, only)
            .await?;
        if let Some(damage) = stored.damage.first() {
            return Err(Error::Internal(damage.to_string()));
        }
        let mut configuration: Configuration = serde_json::from_value(stored.fields.into())
            .map_err(|why| {
                Error::Internal(format!("this release cannot read the configuration: {why}"))
            })?;
        for (owner, auth) in stored.auths {
            let workspaces = configuration.workspaces.iter_mut();
            let own = workspaces.filter(|it| it.id == owner.workspace_id);
            let mut upstreams = own.flat_map(|it| &mut it.upstreams);
            if let Some(upstream) =
                upstreams.find(|it| it.plane == owner.plane && it.id == owner.id)
            {
                upstream.auth = Some(auth);
            }
        }
        Ok(configuration)
    }

    /// Reads the configuration from one snapshot, so that it never holds half of a change.
    pub(super) async fn configuration_snapshot(
        &self,
        pool: &ConnectionPool,
        only: Option<&[String]>,
    ) -> Result<StoredConfiguration> {
        let mut connection = pool.connection().await?;
        let begin =
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL statement_timeout = '15s'";
        let mut snapshot = connection.begin_with(begin).await?;
        let stored = self.read_configuration(&mut snapshot, only).await?;
        snapshot.commit().await?;
        Ok(stored)
    }

    /// Reads the configuration on this connection. With `only`, it leaves out all other workspaces.
    pub(super) async fn read_configuration(
        &self,
        sql: &mut PgConnection,
        only: Option<&[String]>,
    ) -> Result<StoredConfiguration> {
        let query =
            sqlx::query_as("SELECT id, epoch, configuration_version, settings FROM deployment");
        let (deployment, epoch, version, settings): (Uuid, i64, i64, Value) =
            query.fetch_one(&mut *sql).await?;

        let query = sqlx::query_as(
            "SELECT id, settings, policies,
                 (SELECT started_at FROM workspace_starts WHERE workspace_id = workspaces.id),
                 (SELECT coalesce(jsonb_agg(jsonb_build_object('spec', spec, 'confined', confined) \
                  ORDER BY id), '[]') FROM issuers WHERE workspace_id = workspaces.id) AS issuers,
                 (SELECT coalesce(jsonb_agg(jsonb_build_object('name', name, 'agent', agent, \
                  'budget', budget) ORDER BY name), '[]')
                  FROM token_callers WHERE workspace_id = workspaces.id) AS token_callers
             FROM workspaces WHERE $1::text[] IS NULL OR id = ANY ($1)",
        );
        let rows: Vec<StoredWorkspace> = query.bind(only).fetch_all(&mut *sql).await?;
        let mut workspaces: BTreeMap<String, StoredWorkspace> = BTreeMap::new();
        for workspace in rows {
            workspaces.insert(workspace.id.clone(), workspace);
        }

        let query = sqlx::query_as(
            "SELECT workspace_id, name, digest, expires_at, agent, coalesce(budget, '{}') AS budget
             FROM api_keys LEFT JOIN key_budgets USING (workspace_id, name)
             WHERE revoked_at IS NULL AND ($1::text[] IS NULL OR workspace_id = ANY ($1)) \
                 ORDER BY name",
        );
        let keys: Vec<StoredKey> = query.bind(only).fetch_all(&mut *sql).await?;
        for key in keys {
            if let Some(workspace) = workspaces.get_mut(&key.workspace_id) {
                workspace.keys.push(json!({
                    "name": key.name,
                    "digest": Digest(key.digest),
                    "expiresAt": key.expires_at,
                    "agent": key.agent,
                    "budget": key.budget,
                }));
            }
        }

        let query = sqlx::query_as(
            "SELECT workspace_id, plane, id, upstreams.sealed_credentials, offer, upstreams.confined,
                 state AS connection_state, upstream_connections.sealed_credentials AS sealed_tokens
             FROM upstreams LEFT JOIN upstream_connections USING (workspace_id, plane, id)
             WHERE $1::text[] IS NULL OR workspace_id = ANY ($1) ORDER BY position",
        );
        let upstreams: Vec<StoredUpstream> = query.bind(only).fetch_all(&mut *sql).await?;
        let mut damage = Vec::new();
        let mut auths = Vec::new();
        for upstream in upstreams {
            let Some(workspace) = workspaces.get_mut(&upstream.workspace_id) else {
                continue;
            };
            match self.open_upstream(&upstream)? {
                Ok((opened, auth)) => {
                    workspace.upstreams.push(opened);
                    auths.extend(auth);
                }
                Err(why) => damage.push(Gap {
                    text: format!("upstream `{}` is not served: {why}", upstream.id),
                    workspace_id: Some(upstream.workspace_id),
                }),
            }
        }

        let fields = [
            ("deployment", json!(deployment)),
            ("epoch", json!(epoch)),
            ("version", json!(version)),
            ("settings", settings),
            ("sealingKeys", json!(self.gateway_sealing.reveal())),
            ("workspaces", json!(Vec::from_iter(workspaces.values()))),
        ];
        let mut fields: Map<String, Value> = fields
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .collect();
        // The prices belong to no workspace, and are many.
        if only.is_none() {
            let query = sqlx::query_scalar("SELECT jsonb_object_agg(name, price) FROM prices");
            let prices: Option<Value> = query.fetch_one(&mut *sql).await?;
            fields.extend(prices.map(|prices| ("prices".to_owned(), prices)));
        }
        Ok(StoredConfiguration {
            fields,
            newer_stops: newer_stops(sql).await?,
            damage,
            auths,
        })
    }

    /// Unseals an upstream's credentials, and returns the upstream as JSON. The inner error
    /// concerns this upstream alone. The outer one is a missing master key, which concerns them
    /// all.
    fn open_upstream(
        &self,
        upstream: &StoredUpstream,
    ) -> Result<std::result::Result<OpenedUpstream, String>> {
        let StoredUpstream {
            workspace_id,
            id,
            sealed_credentials,
            offer,
            confined,
            ..
        } = upstream;
        let plane = match Plane::try_from(upstream.plane.clone()) {
            Ok(plane) => plane,
            Err(why) => return Ok(Err(why)),
        };

        let owner = Owner(Kind::Upstream(plane), workspace_id, id);
        let credentials: Credentials = match self.open_credentials(owner, sealed_credentials) {
            Ok(credentials) => credentials,
            Err(error) => {
                let lacks_master_key = matches!(
                    self.vault.open(&[], sealed_credentials),
                    Err(Unsealable::UnknownKey)
                );
                if lacks_master_key {
                    return Err(error);
                }
                return Ok(Err(error.to_string()));
            }
        };
        let mut opened = json!({
            "plane": plane,
            "id": id,
            "url": credentials.url,
            "headers": credentials.headers,
            "apiKey": credentials.api_key,
            "offer": offer,
            "confined": confined,
        });
        let Some(auth) = credentials.auth else {
            return Ok(Ok((opened, None)));
        };

        let upstream_id = UpstreamId {
            workspace_id: workspace_id.clone(),
            plane,
            id: id.clone(),
        };
        opened["accessToken"] = json!(self.access_token(
            &upstream_id,
            &credentials.url,
            upstream.connection_state,
            upstream.sealed_tokens.as_deref()
        ));
        Ok(Ok((opened, Some((upstream_id, auth)))))
    }
}

/// Reads the stops in force whose kinds the first release does not know.
async fn newer_stops(sql: &mut PgConnection) -> Result<Vec<Stop>> {
    let query = sqlx::query_as(
        "SELECT entry ->> 'kind', workspace_id, entry ->> 'keyName', lapses_at FROM revocations
         WHERE entry ->> 'kind' NOT IN ('session', 'key', 'workspace')
             AND NOT entry @> '{\"lifted\": true}' AND (lapses_at IS NULL OR lapses_at > now())
         ORDER BY version",
    );
    let stop = |(kind, workspace_id, key_name, ends_at)| Stop {
        kind,
        workspace_id,
        key_name,
        ends_at,
    };
    let rows = query.fetch_all(&mut *sql).await?;
    let mut stops = pauses::as_stops(sql).await?;
    stops.extend(rows.into_iter().map(stop));
    Ok(stops)
}
