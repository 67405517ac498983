//! The gateways, and the revocation list that they are given.

use arrestor_rules::abilities::Abilities;
use arrestor_rules::roles::Need;
use base64::prelude::*;
use schemars::JsonSchema;
use serde::Serialize;

use super::Service;
use super::change::{Awaited, Changed};
use crate::error::Result;
use crate::store::gateways::Gateway;
use crate::store::listing::{List, Paging};
use crate::store::restore::NewEpoch;

/// The whole revocation list, and the Ed25519 signature of its bytes. Both are in base64.
#[derive(Serialize, JsonSchema)]
pub struct SignedList {
    payload: String,
    signature: String,
}

impl Service {
    /// Lists all gateways, since every gateway serves every workspace.
    pub async fn gateways(
        &self,
        workspace_id: Option<String>,
        paging: &Paging,
    ) -> Result<List<Gateway>> {
        let own = self
            .actor
            .workspace_ids()
            .and_then(|ids| ids.into_iter().next());
        let workspace_id = match workspace_id {
            None if self.actor.spans_workspaces() => own,
            named => self.scope(named).await?,
        };
        self.store().gateways(workspace_id.as_deref(), paging).await
    }

    /// The address under which agents reach the gateways, if Flightdeck was told.
    pub fn gateway_url(&self) -> Option<String> {
        self.app.gateway_url.as_ref().map(ToString::to_string)
    }

    pub async fn revocations(&self, nonce: String) -> Result<SignedList> {
        self.actor.require(Need::Platform)?;
        let read = self
            .store()
            .revocations(0, None, i64::MAX, nonce, Abilities::own());
        let (whole_list, _) = read.await?;
        let signed = self.app.signing_keys.sign(&whole_list);
        Ok(SignedList {
            payload: BASE64_STANDARD.encode(signed.payload),
            signature: BASE64_STANDARD.encode(signed.signature),
        })
    }

    /// Begins a new epoch after the database has been restored.
    pub async fn restored(&self, waits: bool) -> Result<Changed<NewEpoch>> {
        self.actor.require(Need::Platform)?;
        let (epoch, versions) = self.store().start_epoch(&self.actor.name).await?;
        self.confirm(epoch, versions, Awaited::Everything, waits)
            .await
    }
}
