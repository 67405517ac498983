//! Shows, makes and ends the connections to upstreams that take tokens.

use arrestor_rules::call::Plane;
use arrestor_rules::roles::Need;
use schemars::JsonSchema;
use serde::Serialize;

use super::change::{Awaited, Changed};
use super::{Service, remarks};
use crate::error::{Error, Result};
use crate::oauth::{Callback, OAuthHttp, begin_authorization};
use crate::store::upstream_auth::{Connection, UpstreamId};

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Authorization {
    /// Open it within 10 minutes, in a browser that is signed in to the console as the same actor.
    authorization_url: String,
}

fn mcp_server(workspace_id: &str, name: &str) -> UpstreamId {
    UpstreamId {
        workspace_id: workspace_id.into(),
        plane: Plane::Mcp,
        id: name.into(),
    }
}

fn cannot_connect(name: &str, why: &anyhow::Error) -> Error {
    Error::Conflict(format!("`{name}` cannot be connected: {why:#}"))
}

impl Service {
    pub async fn connections(&self, workspace_id: &str) -> Result<Vec<Connection>> {
        self.actor.enter(workspace_id)?;
        self.store().connections(workspace_id).await
    }

    pub async fn connection(&self, id: &str, plane: Plane, name: &str) -> Result<Connection> {
        self.upstream(id, plane, name).await?;
        let mut all = self.connections(id).await?.into_iter();
        let found = all.find(|it| it.upstream.plane == plane && it.upstream.id == name);
        found
            .ok_or_else(|| Error::NotFound(format!("`{name}` has no `auth`, and so no connection")))
    }

    /// Begins to connect an MCP server, and returns where the actor's browser must go.
    pub async fn begin_connecting(&self, id: &str, name: &str) -> Result<Authorization> {
        self.authorize(Need::Configure, id)?;
        let upstream = mcp_server(id, name);
        let stored = self.store().connectable(&upstream).await?;
        let http = OAuthHttp {
            shared: self.app.clone(),
            reach: stored.reach.clone(),
        };
        let begun = begin_authorization(&http, upstream, stored, &self.actor.name).await;
        let begun = begun.map_err(|why| cannot_connect(name, &why))?;
        self.store()
            .keep_attempt(&begun.state, &begun.attempt)
            .await?;
        Ok(Authorization {
            authorization_url: begun.authorization_url,
        })
    }

    /// Stores the tokens that a callback leads to, and returns the server's workspace.
    pub async fn finish_connecting(&self, callback: &Callback) -> Result<String> {
        let has_ended = || {
            Error::Invalid(
                "this attempt to connect has been used or has expired, so connect again".into(),
            )
        };
        let store = self.store();
        let attempt = store
            .attempt(&callback.state)
            .await?
            .ok_or_else(has_ended)?;
        let upstream = &attempt.upstream;
        // Otherwise one admin could have another's account connected, by sending them a link.
        if attempt.actor != self.actor.name {
            return Err(Error::Forbidden(
                "someone else has begun to connect this server, and only they can finish".into(),
            ));
        }
        let own = self.in_workspace(&upstream.workspace_id)?;
        own.actor.require(Need::Configure)?;
        if !store.use_up_attempt(&callback.state).await? {
            return Err(has_ended());
        }

        let http = OAuthHttp {
            shared: self.app.clone(),
            reach: store.connectable(upstream).await?.reach,
        };
        let tokens = attempt.finish(&http, callback).await;
        let tokens = tokens.map_err(|why| cannot_connect(&upstream.id, &why))?;
        let versions = store.connect(&callback.state, &attempt, &tokens).await?;
        self.confirm((), versions, Awaited::Everything, true)
            .await?;
        Ok(attempt.upstream.workspace_id)
    }

    pub async fn disconnect(
        &self,
        id: &str,
        name: &str,
        reason: Option<&str>,
        waits: bool,
    ) -> Result<Changed<Connection>> {
        self.authorize(Need::Configure, id)?;
        self.upstream(id, Plane::Mcp, name).await?;
        let reason = remarks::reason(reason)?;
        let upstream = mcp_server(id, name);
        let versions = self
            .store()
            .disconnect(&upstream, &self.actor.name, reason)
            .await?;
        let connection = self.connection(id, Plane::Mcp, name).await?;
        self.confirm(connection, versions, Awaited::Everything, waits)
            .await
    }
}
