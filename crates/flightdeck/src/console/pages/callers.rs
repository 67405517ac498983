//! A workspace's callers and issuers, and the steps that connect a client.

use arrestor_rules::call::Plane;
use arrestor_rules::issuer::IssuerSpec;
use serde_json::Value;

use super::prelude::*;
use crate::error::Result;
use crate::store::budgets::BudgetUse;
use crate::store::calls::{self, Call};
use crate::store::keys::Key;
use crate::store::tag::Tag;
use crate::store::workspaces::Upstream;

/// What the fields of a key's form hold.
#[derive(Default)]
struct KeyFields {
    agent: String,
    expires_at: String,
    daily_usd: String,
    monthly_usd: String,
    daily_calls: String,
    calls_per_minute: String,
}

impl KeyFields {
    fn of(key: &Key) -> Self {
        fn text(value: Option<impl ToString>) -> String {
            value.map(|it| it.to_string()).unwrap_or_default()
        }
        let caps = key.caps();
        Self {
            agent: text(key.agent.as_ref()),
            expires_at: text(key.expires_at.map(|end| end.format("%FT%T"))),
            daily_usd: text(caps.daily_usd.map(|cap| cap.dollars())),
            monthly_usd: text(caps.monthly_usd.map(|cap| cap.dollars())),
            daily_calls: text(caps.daily_calls),
            calls_per_minute: text(caps.calls_per_minute),
        }
    }
}

#[derive(Template)]
#[template(path = "callers.html")]
struct Callers<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    keys: List<Key>,
    budgets: Vec<BudgetUse>,
    issuers: Vec<(IssuerSpec, Tag)>,
}

pub async fn list(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    let service = &request.service;
    let mut issuers = Vec::new();
    for issuer in service.issuers(&id, &Paging::ALL).await?.items {
        issuers.push((issuer.read()?, Tag::of(&issuer)));
    }
    Ok(render(&Callers {
        request: &request,
        workspace_id: &id,
        keys: service.keys(&id, &request.paging(PAGE_SIZE)).await?,
        budgets: service.caller_budgets(&id).await?,
        issuers,
    }))
}

#[derive(Template)]
#[template(path = "caller.html")]
struct OneCaller<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    key: Key,
    /// `None` for a caller with tokens of which nothing is stored.
    tag: Option<Tag>,
    fields: KeyFields,
    budgets: Vec<BudgetUse>,
}

pub async fn one(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    let service = &request.service;
    let key = service.key(&id, request.required("key_name")?).await?;
    Ok(render(&OneCaller {
        request: &request,
        workspace_id: &id,
        tag: key.created_at.map(|_| Tag::of(&key)),
        fields: KeyFields::of(&key),
        budgets: service.caller_budgets(&id).await?,
        key,
    }))
}

#[derive(Template)]
#[template(path = "issuer.html")]
struct IssuerForm<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    /// `None` if the issuer is new.
    tag: Option<Tag>,
    issuer: IssuerSpec,
}

/// One value that a claim may have.
struct Requirement<'a> {
    claim: &'a str,
    value: String,
    /// Whether the value is no text, and so is edited as JSON.
    is_json: bool,
}

impl IssuerForm<'_> {
    /// Lists each claim once for each of its values, and then an empty entry to fill in.
    fn requirements(&self) -> Vec<Requirement<'_>> {
        let mut requirements = Vec::new();
        for (claim, allowed) in &self.issuer.require {
            let values = allowed
                .as_array()
                .map_or(std::slice::from_ref(allowed), Vec::as_slice);
            for value in values {
                requirements.push(Requirement {
                    claim,
                    value: value.as_str().map_or_else(|| value.to_string(), Into::into),
                    is_json: !matches!(value, Value::String(_)),
                });
            }
        }
        requirements.push(Requirement {
            claim: "",
            value: String::new(),
            is_json: false,
        });
        requirements
    }
}

pub async fn issuer(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    let mut form = IssuerForm {
        request: &request,
        workspace_id: &id,
        tag: None,
        issuer: IssuerSpec::default(),
    };
    if let Some(name) = request.optional("id") {
        let stored = request.service.issuer(&id, name).await?;
        form.tag = Some(Tag::of(&stored));
        form.issuer = stored.read()?;
    }
    Ok(render(&form))
}

#[derive(Template)]
#[template(path = "connect.html")]
struct Connect<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    providers: Vec<Upstream>,
    servers: Vec<Upstream>,
    fields: KeyFields,
    /// Empty if Flightdeck was not told.
    gateway_url: String,
    latest_call: Option<Call>,
}

pub async fn connect(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    let service = &request.service;
    Ok(render(&Connect {
        request: &request,
        workspace_id: &id,
        providers: service
            .upstreams(&id, Plane::Llm, &Paging::ALL)
            .await?
            .items,
        servers: service
            .upstreams(&id, Plane::Mcp, &Paging::ALL)
            .await?
            .items,
        fields: KeyFields::default(),
        gateway_url: service.gateway_url().unwrap_or_default(),
        latest_call: latest_call(&request, &id).await?,
    }))
}

async fn latest_call(request: &PageRequest, workspace_id: &str) -> Result<Option<Call>> {
    let filter = calls::Filter {
        workspace_id: Some(workspace_id.into()),
        ..calls::Filter::default()
    };
    let mut calls = request.service.calls(filter, &Paging::first(1)).await?;
    Ok(calls.items.pop())
}
