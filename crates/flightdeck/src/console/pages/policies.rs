//! A workspace's rules, the form for one, and its trial on recent calls.

use arrestor_rules::policy::trial::Trial;
use arrestor_rules::policy::{Action, Mode, PolicySpec};
use axum::response::Html;

use super::prelude::*;
use crate::api::input::{Body, Query};
use crate::console::states::Badge;
use crate::error::{Error, Result};
use crate::service::policies::{Example, Placement};
use crate::store::tag::Tag;

#[derive(Template)]
#[template(path = "policies.html")]
struct Policies<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    rules: List<PolicySpec>,
    idle_rules: Vec<String>,
}

fn badge(rule: &PolicySpec) -> Badge {
    match rule.action {
        Action::Allow => Badge("good", "allow"),
        Action::Deny => Badge("bad", "deny"),
        Action::RequireApproval => Badge("warn", "require approval"),
    }
}

pub async fn list(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    Ok(render(&Policies {
        request: &request,
        workspace_id: &id,
        rules: request.service.policies(&id).await?,
        idle_rules: request.service.idle_rules(&id).await?,
    }))
}

#[derive(Template)]
#[template(path = "policy.html")]
struct Form<'a> {
    request: &'a PageRequest,
    workspace_id: &'a str,
    /// The tag of the whole list, since what a rule does depends on the rules before it.
    tag: Tag,
    is_new: bool,
    rule: PolicySpec,
    /// Counted from 1.
    position: usize,
    other_rules: Vec<PolicySpec>,
}

impl Form<'_> {
    fn names_plane(&self, plane: &str) -> bool {
        let mut named = self.rule.planes.iter();
        named.any(|name| name.eq_ignore_ascii_case(plane))
    }
}

pub async fn form(WorkspaceRequest(request, id): WorkspaceRequest) -> Page {
    let rules = request.service.policies(&id).await?;
    let mut form = Form {
        request: &request,
        workspace_id: &id,
        tag: Tag::of(&rules),
        is_new: true,
        rule: blank_rule(),
        position: rules.items.len() + 1,
        other_rules: rules.items,
    };
    if let Some(name) = request.optional("id") {
        let index = form.other_rules.iter().position(|rule| rule.id == name);
        let index = index.ok_or_else(|| Error::not_in(&id, "policy", name))?;
        form.is_new = false;
        form.rule = form.other_rules.remove(index);
        form.position = index + 1;
    }
    Ok(render(&form))
}

fn blank_rule() -> PolicySpec {
    PolicySpec {
        approvers: Vec::new(),
        quorum: None,
        id: String::new(),
        planes: Vec::new(),
        tools: Vec::new(),
        when: None,
        action: Action::RequireApproval,
        message: None,
        mode: Mode::Enforce,
    }
}

#[derive(Template)]
#[template(path = "policy_trial.html")]
struct TrialReport {
    trial: Trial,
    rule: PolicySpec,
}

/// Renders what the dialog shows before a rule is saved. An error is JSON, as the save's would be.
pub async fn trial(
    WorkspaceRequest(request, id): WorkspaceRequest,
    Query(placement): Query<Placement>,
    Query(example): Query<Example>,
    body: Body<PolicySpec>,
) -> Result<Html<String>> {
    let rule = body.read()?;
    let trial = request
        .service
        .try_policy(&id, rule.clone(), &placement, example)
        .await?;
    Ok(render(&TrialReport { trial, rule }))
}
