use arrestor_rules::audit::kind;
use arrestor_rules::fleet::{ServerSpec, upstream_uri};
use serde_json::json;

use super::{Edit, invalid};
use crate::error::{Error, Result};
use crate::store::credentials::{Credentials, HIDDEN_QUERY, Owner, SERVER, shown_url};

/// Fills in the secrets that `spec` leaves out, so that an export can be applied again.
fn complete(
    spec: &ServerSpec,
    stored: Option<&Credentials>,
) -> std::result::Result<Credentials, &'static str> {
    let url = spec.url.trim();
    let url = match url.split_once('?') {
        Some((_, HIDDEN_QUERY)) => {
            let same = stored.filter(|stored| shown_url(&stored.url) == url);
            &same.ok_or("has a new url, so give its query in place of `***`")?.url
        }
        _ => url,
    };
    let host = |url| upstream_uri(url).ok().and_then(|uri| uri.host().map(str::to_owned));
    let headers = match (&spec.headers, stored) {
        // Otherwise whoever may edit a server could have its credentials sent to themselves.
        (None, Some(stored)) if !stored.headers.is_empty() && host(&stored.url) != host(url) => {
            return Err("moves to another host, so give its `headers` again, or `{}`");
        }
        (given, stored) => given.as_ref().or(stored.map(|stored| &stored.headers)),
    };
    Ok(Credentials { url: url.into(), headers: headers.cloned().unwrap_or_default() })
}

impl Edit<'_> {
    pub async fn server_ids(&mut self, workspace_id: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT id FROM mcp_servers WHERE workspace_id = $1 ORDER BY id");
        Ok(query.bind(workspace_id).fetch_all(&mut *self.change.sql).await?)
    }

    pub(super) async fn put_server(&mut self, workspace_id: &str, spec: &ServerSpec) -> Result<()> {
        let (store, id) = (self.change.store, &spec.id);
        let sealed: Option<Vec<u8>> = sqlx::query_scalar(
            "SELECT sealed_credentials FROM mcp_servers WHERE workspace_id = $1 AND id = $2",
        )
        .bind(workspace_id)
        .bind(id)
        .fetch_optional(&mut *self.change.sql)
        .await?;
        let owner = Owner(SERVER, workspace_id, id);
        let stored: Option<Credentials> =
            sealed.map(|sealed| store.open_credentials(owner, &sealed)).transpose()?;
        let wanted = complete(spec, stored.as_ref())
            .map_err(|problem| invalid(workspace_id, format_args!("MCP server `{id}` {problem}")))?;
        let (kind, sign) = match stored {
            None => (kind::MCP_SERVER_CREATED, '+'),
            Some(stored) if stored == wanted => return Ok(()),
            Some(_) => (kind::MCP_SERVER_UPDATED, '~'),
        };

        let (url, header_names) = (shown_url(&wanted.url), Vec::from_iter(wanted.headers.keys().cloned()));
        sqlx::query(
            "INSERT INTO mcp_servers (workspace_id, id, url, header_names, sealed_credentials)
             VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (workspace_id, id) DO UPDATE SET url = $3, header_names = $4, sealed_credentials = $5",
        )
        .bind(workspace_id)
        .bind(id)
        .bind(&url)
        .bind(&header_names)
        .bind(store.seal_credentials(owner, &wanted))
        .execute(&mut *self.change.sql)
        .await?;
        let with = if header_names.is_empty() {
            String::new()
        } else {
            format!(" with {}", header_names.join(", "))
        };
        let data = json!({ "id": id, "url": url, "headerNames": header_names });
        self.differ(kind, workspace_id, data, format!("{sign} mcp-server {id}: {url}{with}"));
        Ok(())
    }

    pub async fn delete_server(&mut self, workspace_id: &str, id: &str) -> Result<()> {
        let delete = sqlx::query("DELETE FROM mcp_servers WHERE workspace_id = $1 AND id = $2");
        if delete.bind(workspace_id).bind(id).execute(&mut *self.change.sql).await?.rows_affected() == 0 {
            return Err(Error::not_in(workspace_id, "MCP server", id));
        }
        self.differ(
            kind::MCP_SERVER_DELETED,
            workspace_id,
            json!({ "id": id }),
            format!("- mcp-server {id}"),
        );
        Ok(())
    }
}
