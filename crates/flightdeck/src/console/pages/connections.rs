//! A workspace's upstreams and webhooks.

use arrestor_rules::call::Plane;
use arrestor_rules::settings::as_list;
use arrestor_rules::upstream::{Api, Offer};
use arrestor_rules::upstream_auth::AuthType;
use arrestor_rules::usage::Usd;
use arrestor_rules::webhook::Format;
use axum::response::Redirect;

use super::prelude::*;
use crate::console::error_page::ErrorPage;
use crate::console::page_request::url;
use crate::console::states::Badge;
use crate::error::Error;
use crate::oauth::Callback;
use crate::service::problems::Problem;
use crate::store::deliveries::{Delivery, Filter};
use crate::store::tag::Tag;
use crate::store::upstream_auth::{Connection, State};
use crate::store::workspaces::{Upstream, Webhook};

/// The words for the upstreams of one plane.
struct UpstreamKind {
    plane: Plane,
    /// The last segment of their route in the admin API.
    collection: &'static str,
    heading: &'static str,
    noun: &'static str,
    example_url: &'static str,
}

const KINDS: &[UpstreamKind] = &[
    UpstreamKind {
        plane: Plane::Llm,
        collection: "providers",
        heading: "Model providers",
        noun: "provider",
        example_url: "https://api.openai.com/v1 or https://api.anthropic.com",
    },
    UpstreamKind {
        plane: Plane::Mcp,
        collection: "mcp-servers",
        heading: "MCP servers",
        noun: "server",
        example_url: "https://crm.example.com/mcp",
    },
    UpstreamKind {
        plane: Plane::A2a,
        collection: "agents",
        heading: "A2A agents",
        noun: "agent",
        example_url: "https://research.example.com",
    },
];

#[derive(Template)]
#[template(path = "connections.html")]
struct Connections<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    upstreams: Vec<(&'static UpstreamKind, Vec<Upstream>)>,
    webhooks: Vec<Webhook>,
    failing: Vec<Problem>,
    connections: Vec<Connection>,
}

impl Connection {
    fn badge(&self) -> Badge {
        match self.state {
            State::NotConnected => Badge("warn", "not connected"),
            State::Connecting => Badge("info", "connecting"),
            State::Connected => Badge("good", "connected"),
            State::Retrying => Badge("warn", "retrying"),
            State::NeedsAttention => Badge("bad", "needs attention"),
        }
    }
}

impl Upstream {
    fn auth_type(&self) -> AuthType {
        self.auth.as_ref().map_or(AuthType::None, |auth| auth.kind)
    }
}

impl Connections<'_> {
    fn connection_of(&self, kind: &UpstreamKind, upstream: &Upstream) -> Option<&Connection> {
        let mut all = self.connections.iter();
        all.find(|it| it.upstream.plane == kind.plane && it.upstream.id == upstream.id)
    }

    fn failure_of(&self, webhook: &Webhook) -> Option<&Problem> {
        self.failing.iter().find(|it| it.subject == webhook.id)
    }
}

pub async fn list(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    let service = &request.service;
    let mut upstreams = Vec::new();
    for kind in KINDS {
        let of_kind = service.upstreams(&id, kind.plane, &Paging::ALL).await?;
        upstreams.push((kind, of_kind.items));
    }
    Ok(render(&Connections {
        request: &request,
        workspace_id: &id,
        upstreams,
        webhooks: service.webhooks(&id, &Paging::ALL).await?.items,
        failing: service.failing_webhooks(&id).await?,
        connections: service.connections(&id).await?,
    }))
}

/// Ends an admin's visit to an MCP server's authorization server.
pub async fn callback(request: PageRequest) -> Result<Redirect, ErrorPage> {
    let callback: Callback = request.filter()?;
    let workspace_id = request.service.finish_connecting(&callback).await?;
    let connections = url("/connections", [("workspace_id", workspace_id.as_str())]);
    Ok(Redirect::to(&connections))
}

#[derive(Template)]
#[template(path = "upstream.html")]
struct UpstreamForm<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    kind: &'static UpstreamKind,
    /// `None` if the upstream is new.
    stored: Option<Upstream>,
}

/// What the fields of one price hold.
#[derive(Default)]
struct PriceFields {
    model: String,
    /// For input, output, cache reads, and the two kinds of cache writes.
    amounts: [String; 5],
    /// As JSON, or nothing.
    tiers: String,
}

impl UpstreamForm<'_> {
    fn offer(&self) -> Option<&Offer> {
        self.stored.as_ref()?.offer.as_ref()
    }

    fn has_auth_type(&self, kind: AuthType) -> bool {
        kind == self
            .stored
            .as_ref()
            .map_or(AuthType::None, Upstream::auth_type)
    }

    /// The stored `auth`, as a fleet file has it.
    fn auth_field(&self, name: &str) -> String {
        let auth = serde_json::json!(self.stored.as_ref().map(|stored| &stored.auth));
        let texts = as_list(&auth[name]).iter().filter_map(|it| it.as_str());
        Vec::from_iter(texts).join(", ")
    }

    fn speaks(&self, api: &Api) -> bool {
        self.offer().is_some_and(|offer| offer.api == *api)
    }

    fn header_names(&self) -> &[String] {
        self.stored
            .as_ref()
            .map_or(&[], |stored| &stored.header_names)
    }

    /// Lists the stored prices, and then an empty entry to fill in.
    fn prices(&self) -> Vec<PriceFields> {
        let text = |amount: Option<Usd>| {
            amount
                .map(|it| it.dollars().to_string())
                .unwrap_or_default()
        };
        let mut prices = Vec::new();
        for (model, price) in self.offer().into_iter().flat_map(|offer| &offer.prices) {
            let amounts = [
                Some(price.input),
                price.output,
                price.cache_read,
                price.cache_write,
                price.cache_write_1h,
            ];
            let mut tiers = String::new();
            if !price.tiers.is_empty() {
                tiers = serde_json::json!(price.tiers).to_string();
            }
            prices.push(PriceFields {
                model: model.clone(),
                amounts: amounts.map(text),
                tiers,
            });
        }
        let unpriced_model = self.request.parameter("model");
        prices.push(PriceFields {
            model: unpriced_model.into(),
            ..PriceFields::default()
        });
        prices
    }
}

pub async fn upstream(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    let plane = request.required("plane")?;
    let Some(kind) = KINDS.iter().find(|kind| kind.plane.name() == plane) else {
        return Err(Error::Invalid("`plane` must be one of llm, mcp, a2a".into()).into());
    };
    let mut stored = None;
    if let Some(name) = request.optional("id") {
        stored = Some(request.service.upstream(&id, kind.plane, name).await?);
    }
    Ok(render(&UpstreamForm {
        request: &request,
        workspace_id: &id,
        kind,
        stored,
    }))
}

#[derive(Template)]
#[template(path = "webhook.html")]
struct WebhookForm<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    /// `None` if the webhook is new.
    stored: Option<Webhook>,
}

impl WebhookForm<'_> {
    fn has_format(&self, format: &Format) -> bool {
        self.stored.as_ref().is_some_and(|it| it.format == *format)
    }
}

pub async fn webhook(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    let mut stored = None;
    if let Some(name) = request.optional("id") {
        stored = Some(request.service.webhook(&id, name).await?);
    }
    Ok(render(&WebhookForm {
        request: &request,
        workspace_id: &id,
        stored,
    }))
}

#[derive(Template)]
#[template(path = "deliveries.html")]
struct Deliveries<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    webhook: Webhook,
    deliveries: List<Delivery>,
}

pub async fn deliveries(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    let service = &request.service;
    let name = request.required("id")?;
    let Filter { status } = request.filter()?;
    let paging = request.paging(PAGE_SIZE);
    Ok(render(&Deliveries {
        request: &request,
        workspace_id: &id,
        webhook: service.webhook(&id, name).await?,
        deliveries: service.deliveries(&id, name, status, &paging).await?,
    }))
}
