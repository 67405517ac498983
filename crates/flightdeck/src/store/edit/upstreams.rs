//! Creates, updates and deletes a workspace's upstreams: MCP servers, model providers and agents.

use std::collections::BTreeMap;

use arrestor_rules::audit::kind;
use arrestor_rules::call::Plane;
use arrestor_rules::upstream::{HIDDEN_QUERY, Offer, UpstreamSpec, is_same_origin, shown_url};
use arrestor_rules::upstream_auth::AuthSpec;
use serde_json::json;
use sqlx::types::Json;

use super::{Edit, invalid};
use crate::error::{Error, Result};
use crate::store::credentials::{Credentials, Kind, Owner};

/// The words for the upstreams of one plane: their name in a fleet file, and the types of their
/// audit events.
struct Vocabulary {
    name: &'static str,
    created: &'static str,
    updated: &'static str,
    deleted: &'static str,
}

fn vocabulary(plane: Plane) -> Vocabulary {
    match plane {
        Plane::Mcp => Vocabulary {
            name: "mcp-server",
            created: kind::MCP_SERVER_CREATED,
            updated: kind::MCP_SERVER_UPDATED,
            deleted: kind::MCP_SERVER_DELETED,
        },
        Plane::Llm => Vocabulary {
            name: "provider",
            created: kind::PROVIDER_CREATED,
            updated: kind::PROVIDER_UPDATED,
            deleted: kind::PROVIDER_DELETED,
        },
        Plane::A2a => Vocabulary {
            name: "agent",
            created: kind::AGENT_CREATED,
            updated: kind::AGENT_UPDATED,
            deleted: kind::AGENT_DELETED,
        },
        Plane::Local => unreachable!("local calls have no upstreams"),
    }
}

/// Fills in the secrets that `spec` leaves out, so that an export can be applied again.
fn complete_credentials(
    spec: &UpstreamSpec,
    stored: Option<&Credentials>,
) -> std::result::Result<Credentials, &'static str> {
    let url = spec.url.trim();
    let url = match url.split_once('?') {
        Some((_, HIDDEN_QUERY)) => match stored {
            Some(stored) if shown_url(&stored.url) == url => stored.url.as_str(),
            _ => return Err("has a new url, so give its query in place of `***`"),
        },
        _ => url,
    };

    let at_other_origin = stored.filter(|stored| !is_same_origin(&stored.url, url));
    if let Some(stored) = at_other_origin {
        if spec.headers.is_none() && !stored.headers.is_empty() {
            return Err(
                "moves to another scheme, host or port, so give its `headers` again, or `{}`",
            );
        }
        if spec.api_key.is_none() && stored.api_key.is_some() {
            return Err(
                "moves to another scheme, host or port, so give its `api-key` again, or `\"\"`",
            );
        }
    }

    let headers = spec
        .headers
        .as_ref()
        .or(stored.map(|stored| &stored.headers));
    let api_key = spec
        .api_key
        .as_deref()
        .or(stored.and_then(|stored| stored.api_key.as_deref()))
        .map(str::trim);
    let stored_auth = stored.and_then(|stored| stored.auth.as_ref());
    let credentials = Credentials {
        auth: AuthSpec::complete(spec.auth.as_ref(), stored_auth, at_other_origin.is_some())?,
        url: url.into(),
        headers: headers.cloned().unwrap_or_default(),
        api_key: api_key.filter(|key| !key.is_empty()).map(Into::into),
    };

    if credentials.auth.is_some() {
        let mut names = credentials.headers.keys();
        if names.any(|name| name.eq_ignore_ascii_case("authorization")) {
            return Err("has both `auth` and an `authorization` header; \
                give its `headers` without that, or `{}`");
        }
        if credentials.api_key.is_some() {
            return Err("has both `auth` and an `api-key`; remove the key with `api-key: \"\"`");
        }
    }
    Ok(credentials)
}

/// Whether one of the headers still holds a `${…}` placeholder.
fn has_unexpanded_header(spec: &UpstreamSpec) -> bool {
    let Some(headers) = &spec.headers else {
        return false;
    };
    headers.values().any(|value| value.contains("${"))
}

impl Edit<'_> {
    pub async fn upstream_ids(&mut self, workspace_id: &str, plane: Plane) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT id FROM upstreams WHERE workspace_id = $1 AND plane = $2 ORDER BY position",
        );
        Ok(query
            .bind(workspace_id)
            .bind(plane.name())
            .fetch_all(&mut *self.change.sql)
            .await?)
    }

    pub(super) async fn put_upstreams(
        &mut self,
        workspace_id: &str,
        plane: Plane,
        specs: &[UpstreamSpec],
    ) -> Result<()> {
        for spec in specs {
            self.put_upstream(workspace_id, plane, spec).await?;
            if has_unexpanded_header(spec) {
                let id = &spec.id;
                let note = format!(
                    "a header of `{id}` holds `${{…}}`, which only `arrestor apply` expands"
                );
                self.add_note(workspace_id, &note);
            }
            for (model, price) in &spec.prices {
                if price.looks_like_one_tokens() {
                    let input = price.input;
                    let note = format!(
                        "the input of `{model}` costs {input}, but prices are for a million tokens"
                    );
                    self.add_note(workspace_id, &note);
                }
            }
        }
        if plane == Plane::Llm && specs.len() > 1 {
            let ids: Vec<&str> = specs.iter().map(|spec| spec.id.as_str()).collect();
            self.order_providers(workspace_id, &ids).await?;
        }
        Ok(())
    }

    /// Puts these providers in this order, using the positions that they already have among the
    /// others.
    async fn order_providers(&mut self, workspace_id: &str, ids: &[&str]) -> Result<()> {
        let update = sqlx::query(
            "UPDATE upstreams SET position = wanted.position FROM unnest($2::text[], ARRAY(
                 SELECT position FROM upstreams WHERE workspace_id = $1 AND plane = 'llm' \
                 AND id = ANY ($2) ORDER BY 1
             )) AS wanted (id, position)
             WHERE workspace_id = $1 AND plane = 'llm' AND upstreams.id = wanted.id \
                 AND upstreams.position <> wanted.position",
        );
        let updated = update
            .bind(workspace_id)
            .bind(ids)
            .execute(&mut *self.change.sql)
            .await?;
        if updated.rows_affected() > 0 {
            self.record_difference(
                kind::PROVIDER_UPDATED,
                workspace_id,
                json!({ "order": ids }),
                format!("~ order of providers: {}", ids.join(", ")),
            );
        }
        Ok(())
    }

    async fn put_upstream(
        &mut self,
        workspace_id: &str,
        plane: Plane,
        spec: &UpstreamSpec,
    ) -> Result<()> {
        let store = self.change.store;
        let id = &spec.id;
        let offer = spec.offer().map(Json);
        let query = sqlx::query_as(
            "SELECT sealed_credentials, offer FROM upstreams \
             WHERE workspace_id = $1 AND plane = $2 AND id = $3",
        );
        let stored: Option<(Vec<u8>, Option<Json<Offer>>)> = query
            .bind(workspace_id)
            .bind(plane.name())
            .bind(id)
            .fetch_optional(&mut *self.change.sql)
            .await?;

        let owner = Owner(Kind::Upstream(plane), workspace_id, id);
        let (sealed, stored_offer) = stored.unzip();
        let stored: Option<Credentials> = sealed
            .map(|sealed| store.open_credentials(owner, &sealed))
            .transpose()?;
        let wanted = complete_credentials(spec, stored.as_ref()).map_err(|problem| {
            invalid(
                workspace_id,
                format_args!("{} `{id}` {problem}", plane.noun()),
            )
        })?;

        let Vocabulary {
            name,
            created,
            updated,
            ..
        } = vocabulary(plane);
        let has_moved = stored
            .as_ref()
            .is_none_or(|stored| stored.url != wanted.url);
        let confined = if has_moved {
            Some(self.check_confinement(workspace_id, &wanted.url).await?)
        } else {
            None
        };
        let (kind, sign) = match &stored {
            None => (created, '+'),
            Some(stored) if *stored == wanted && stored_offer.flatten() == offer => return Ok(()),
            Some(_) => (updated, '~'),
        };

        let url = shown_url(&wanted.url);
        let header_names: Vec<String> = wanted.headers.keys().cloned().collect();
        sqlx::query(
            "INSERT INTO upstreams (workspace_id, plane, id, url, header_names, \
                 sealed_credentials, offer, confined)
             VALUES ($1, $2, $3, $4, $5, $6, $7, coalesce($8, true))
             ON CONFLICT (workspace_id, plane, id) DO UPDATE SET url = $4, header_names = $5, \
                 sealed_credentials = $6, offer = $7,
                 confined = coalesce($8, upstreams.confined)",
        )
        .bind(workspace_id)
        .bind(plane.name())
        .bind(id)
        .bind(&url)
        .bind(&header_names)
        .bind(store.seal_credentials(owner, &wanted))
        .bind(&offer)
        .bind(confined)
        .execute(&mut *self.change.sql)
        .await?;

        self.put_connection(workspace_id, plane, id, stored.as_ref(), &wanted)
            .await?;

        let listed = |word, names: &[String]| {
            if names.is_empty() {
                String::new()
            } else {
                format!(" {word} {}", names.join(", "))
            }
        };
        let mut summary = format!(
            "{sign} {name} {id}: {url}{}{}",
            listed("for", &spec.models),
            listed("with", &header_names)
        );
        let mut data = json!(offer);
        data["id"] = json!(id);
        data["url"] = json!(url);
        data["headerNames"] = json!(header_names);
        if let Some(auth) = &wanted.auth {
            data["auth"] = json!(auth.without_secret());
            summary += &format!(" by {}", auth.kind.name());
        }
        self.record_difference(kind, workspace_id, data, summary);
        Ok(())
    }

    /// Replaces the prefix `from` by `to` in each upstream's URL. The credentials are kept.
    pub async fn move_upstreams(&mut self, workspace_id: &str, from: &str, to: &str) -> Result<()> {
        for plane in Plane::WITH_UPSTREAMS {
            let query = sqlx::query_as(
                "SELECT id, sealed_credentials, offer FROM upstreams
                 WHERE workspace_id = $1 AND plane = $2 AND starts_with(url, $3)",
            );
            let query = query.bind(workspace_id).bind(plane.name()).bind(from);
            let rows: Vec<(String, Vec<u8>, Option<Json<Offer>>)> =
                query.fetch_all(&mut *self.change.sql).await?;
            for (id, sealed, offer) in rows {
                let owner = Owner(Kind::Upstream(plane), workspace_id, &id);
                let stored: Credentials = self.change.store.open_credentials(owner, &sealed)?;
                let (api, models, prices) = match offer {
                    Some(Json(offer)) => (Some(offer.api), offer.models, offer.prices),
                    None => (None, Vec::new(), BTreeMap::new()),
                };
                let url = stored.url.replacen(from, to, 1);
                let spec = UpstreamSpec {
                    id,
                    url,
                    headers: Some(stored.headers),
                    api_key: stored.api_key,
                    auth: stored.auth,
                    api,
                    models,
                    prices,
                };
                self.put_upstream(workspace_id, plane, &spec).await?;
            }
        }
        Ok(())
    }

    pub async fn delete_upstream(
        &mut self,
        workspace_id: &str,
        plane: Plane,
        id: &str,
    ) -> Result<()> {
        self.record_disconnection(workspace_id, plane, id, "it was deleted")
            .await?;
        let delete =
            sqlx::query("DELETE FROM upstreams WHERE workspace_id = $1 AND plane = $2 AND id = $3");
        let result = delete
            .bind(workspace_id)
            .bind(plane.name())
            .bind(id)
            .execute(&mut *self.change.sql)
            .await?;
        if result.rows_affected() == 0 {
            return Err(Error::not_in(workspace_id, plane.noun(), id));
        }
        let Vocabulary { name, deleted, .. } = vocabulary(plane);
        self.record_difference(
            deleted,
            workspace_id,
            json!({ "id": id }),
            format!("- {name} {id}"),
        );
        Ok(())
    }
}
