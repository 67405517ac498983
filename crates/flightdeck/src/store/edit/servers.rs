use std::collections::BTreeMap;

use arrestor_net::seal::Unsealable;
use arrestor_rules::audit::kind;
use arrestor_rules::fleet::{ServerSpec, upstream_uri};
use serde_json::json;

use super::{Edit, invalid};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::chains::wrong_master_key;
use crate::store::change::Change;

type Headers = BTreeMap<String, String>;

fn owner(workspace_id: &str, id: &str) -> String {
    format!("MCP server `{id}` of workspace `{workspace_id}`")
}

impl Store {
    fn seal_headers(&self, workspace_id: &str, id: &str, headers: &Headers) -> Vec<u8> {
        self.vault.seal(owner(workspace_id, id).as_bytes(), json!(headers).to_string().as_bytes())
    }

    pub(in crate::store) fn open_headers(
        &self,
        workspace_id: &str,
        id: &str,
        sealed: &[u8],
    ) -> Result<Headers> {
        let owner = owner(workspace_id, id);
        let damaged =
            || Error::Internal(format!("the stored headers of {owner} are damaged; delete that server"));
        match self.vault.open(owner.as_bytes(), sealed) {
            Ok(plain) => serde_json::from_slice(&plain).map_err(|_| damaged()),
            Err(Unsealable::UnknownKey) => Err(wrong_master_key()),
            Err(Unsealable::Damaged) => Err(damaged()),
        }
    }
}

impl Change<'_> {
    pub async fn reseal_credentials(&mut self) -> Result<()> {
        let servers: Vec<(String, String, Vec<u8>)> =
            sqlx::query_as("SELECT workspace_id, id, sealed_headers FROM mcp_servers")
                .fetch_all(&mut *self.sql)
                .await?;
        for (workspace_id, id, sealed) in servers {
            // One damaged row must not keep Flightdeck, and with it every kill, from starting.
            let Ok(headers) = self.store.open_headers(&workspace_id, &id, &sealed) else { continue };
            sqlx::query("UPDATE mcp_servers SET sealed_headers = $3 WHERE workspace_id = $1 AND id = $2")
                .bind(&workspace_id)
                .bind(&id)
                .bind(self.store.seal_headers(&workspace_id, &id, &headers))
                .execute(&mut *self.sql)
                .await?;
        }
        Ok(())
    }
}

fn same_host(a: &str, b: &str) -> bool {
    let host = |url| upstream_uri(url).ok().and_then(|uri| uri.host().map(str::to_owned));
    host(a) == host(b)
}

impl Edit<'_> {
    pub async fn server_ids(&mut self, workspace_id: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT id FROM mcp_servers WHERE workspace_id = $1 ORDER BY id");
        Ok(query.bind(workspace_id).fetch_all(&mut *self.change.sql).await?)
    }

    pub(super) async fn put_server(&mut self, workspace_id: &str, spec: &ServerSpec) -> Result<()> {
        let (store, id, url) = (self.change.store, &spec.id, spec.url.trim());
        let stored: Option<(String, Vec<u8>)> =
            sqlx::query_as("SELECT url, sealed_headers FROM mcp_servers WHERE workspace_id = $1 AND id = $2")
                .bind(workspace_id)
                .bind(id)
                .fetch_optional(&mut *self.change.sql)
                .await?;
        let (kind, sign, headers) = match stored {
            None => (kind::MCP_SERVER_CREATED, '+', spec.headers.clone().unwrap_or_default()),
            Some((old_url, sealed)) => {
                let old_headers = store.open_headers(workspace_id, id, &sealed)?;
                let headers = spec.headers.as_ref().unwrap_or(&old_headers);
                if old_url == url && *headers == old_headers {
                    return Ok(());
                }
                // Otherwise whoever may edit a server could have its credentials sent to themselves.
                if spec.headers.is_none() && !old_headers.is_empty() && !same_host(&old_url, url) {
                    let problem = format!(
                        "MCP server `{id}` moves to another host, so give its `headers` again, or `{{}}`"
                    );
                    return Err(invalid(workspace_id, problem));
                }
                (kind::MCP_SERVER_UPDATED, '~', headers.clone())
            }
        };
        let header_names: Vec<_> = headers.keys().map(String::as_str).collect();
        sqlx::query(
            "INSERT INTO mcp_servers (workspace_id, id, url, header_names, sealed_headers) VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (workspace_id, id) DO UPDATE SET url = $3, header_names = $4, sealed_headers = $5",
        )
        .bind(workspace_id)
        .bind(id)
        .bind(url)
        .bind(&header_names)
        .bind(store.seal_headers(workspace_id, id, &headers))
        .execute(&mut *self.change.sql)
        .await?;

        // Some servers take a token in the query.
        let url = url.split_once('?').map_or(url, |(before, _)| before);
        let with =
            if headers.is_empty() { String::new() } else { format!(" with {}", header_names.join(", ")) };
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
