//! What a workspace is connected to: upstreams, issuers of tokens, and webhooks.

use arrestor_rules::call::Plane;
use arrestor_rules::fleet::WorkspaceSpec;
use arrestor_rules::issuer::IssuerSpec;
use arrestor_rules::roles::Need;
use arrestor_rules::upstream::UpstreamSpec;
use arrestor_rules::webhook::WebhookSpec;

use super::Service;
use super::change::{Changed, Options, Saving};
use crate::error::{Error, Result};
use crate::store::deliveries::{self, Delivery, WebhookId};
use crate::store::edit::{Part, Report};
use crate::store::issuers::Issuer;
use crate::store::listing::{List, Paging};
use crate::store::workspaces::{Upstream, Webhook};

impl Service {
    pub async fn upstreams(
        &self,
        id: &str,
        plane: Plane,
        paging: &Paging,
    ) -> Result<List<Upstream>> {
        self.workspace(id).await?;
        self.store().upstreams(id, plane, paging).await
    }

    pub async fn upstream(&self, id: &str, plane: Plane, name: &str) -> Result<Upstream> {
        self.actor.enter(id)?;
        self.store().upstream(id, plane, name).await
    }

    pub async fn save_upstream(
        &self,
        id: &str,
        plane: Plane,
        upstream: UpstreamSpec,
        saving: Saving,
        options: &Options,
    ) -> Result<Changed<Upstream>> {
        self.check_typed_secret("api-key", upstream.api_key.as_deref())?;
        for value in upstream.headers.iter().flat_map(|headers| headers.values()) {
            self.check_typed_secret("headers", Some(value))?;
        }
        if let Some(auth) = &upstream.auth {
            self.check_typed_secret("client-secret", auth.client_secret.as_deref())?;
        }
        let name = upstream.id.clone();
        let mut spec = WorkspaceSpec::named(id.into());
        spec.upstreams_mut(plane).push(upstream);

        let read_back = self.upstream(id, plane, &name);
        self.save(
            &spec,
            Part::Upstream(plane, &name),
            saving,
            options,
            read_back,
        )
        .await
    }

    pub async fn delete_upstream(
        &self,
        id: &str,
        plane: Plane,
        name: &str,
        options: &Options,
    ) -> Result<Changed<Report>> {
        let mut save = self.begin(id, Part::Upstream(plane, name), options).await?;
        save.edit.delete_upstream(id, plane, name).await?;
        save.commit_with_report().await
    }

    pub async fn issuers(&self, id: &str, paging: &Paging) -> Result<List<Issuer>> {
        self.workspace(id).await?;
        self.store().issuers(id, paging).await
    }

    pub async fn issuer(&self, id: &str, name: &str) -> Result<Issuer> {
        self.actor.enter(id)?;
        self.store().issuer(id, name).await
    }

    pub async fn save_issuer(
        &self,
        id: &str,
        issuer: IssuerSpec,
        saving: Saving,
        options: &Options,
    ) -> Result<Changed<Issuer>> {
        let name = issuer.id.clone();
        let spec = WorkspaceSpec {
            issuers: vec![issuer],
            ..WorkspaceSpec::named(id.into())
        };
        let read_back = self.issuer(id, &name);
        self.save(&spec, Part::Issuer(&name), saving, options, read_back)
            .await
    }

    pub async fn delete_issuer(
        &self,
        id: &str,
        name: &str,
        options: &Options,
    ) -> Result<Changed<Report>> {
        let mut save = self.begin(id, Part::Issuer(name), options).await?;
        save.edit.delete_issuer(id, name).await?;
        save.commit_with_report().await
    }

    pub async fn webhooks(&self, id: &str, paging: &Paging) -> Result<List<Webhook>> {
        self.workspace(id).await?;
        self.store().webhooks(Some(id), paging).await
    }

    pub async fn webhook(&self, id: &str, name: &str) -> Result<Webhook> {
        self.actor.enter(id)?;
        self.store().webhook(id, name).await
    }

    pub async fn save_webhook(
        &self,
        id: &str,
        webhook: WebhookSpec,
        saving: Saving,
        options: &Options,
    ) -> Result<Changed<Webhook>> {
        self.check_typed_secret("token", webhook.token.as_deref())?;
        let name = webhook.id.clone();
        let spec = WorkspaceSpec {
            webhooks: vec![webhook],
            ..WorkspaceSpec::named(id.into())
        };
        let read_back = self.webhook(id, &name);
        self.save(&spec, Part::Webhook(&name), saving, options, read_back)
            .await
    }

    pub async fn delete_webhook(
        &self,
        id: &str,
        name: &str,
        options: &Options,
    ) -> Result<Changed<Report>> {
        let mut save = self.begin(id, Part::Webhook(name), options).await?;
        save.edit.delete_webhook(id, name).await?;
        save.commit_with_report().await
    }

    pub async fn test_webhook(&self, id: &str, name: &str) -> Result<Delivery> {
        self.actor.require(Need::Configure)?;
        let webhook = self.existing_webhook(id, name).await?;
        crate::webhooks::test(&self.app, &webhook, &self.actor.name).await
    }

    pub async fn deliveries(
        &self,
        id: &str,
        name: &str,
        status: Option<deliveries::Status>,
        paging: &Paging,
    ) -> Result<List<Delivery>> {
        let webhook = self.existing_webhook(id, name).await?;
        self.store().deliveries(&webhook, status, paging).await
    }

    pub async fn redeliver(&self, id: &str, name: &str, delivery_id: &str) -> Result<Delivery> {
        self.actor.require(Need::Configure)?;
        let webhook = self.existing_webhook(id, name).await?;
        self.store().redeliver(&webhook, delivery_id).await
    }

    async fn existing_webhook(&self, id: &str, name: &str) -> Result<WebhookId> {
        let webhook = self.webhook(id, name).await?;
        Ok(WebhookId {
            workspace_id: webhook.workspace_id,
            id: webhook.id,
        })
    }

    /// Refuses a secret that a person has typed with its quotes, since those would be sent too.
    fn check_typed_secret(&self, field: &str, secret: Option<&str>) -> Result<()> {
        let quotes = ['"', '\'', '“', '”', '‘', '’'];
        let secret = secret.unwrap_or_default().trim();
        if self.is_in_console() && secret.starts_with(quotes) && secret.ends_with(quotes) {
            return Err(Error::Invalid(format!(
                "`{field}` is in quotes, which would be sent too, so give it without them"
            )));
        }
        Ok(())
    }
}
