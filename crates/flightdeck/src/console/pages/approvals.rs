//! The queue of approvals, their history, and one approval.

use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::json::Outline;
use arrestor_rules::quorum::Progress;
use arrestor_rules::text::excerpt;
use chrono::TimeDelta;

use super::prelude::*;
use crate::console::text::as_sentence;
use crate::error::{Error, Result};
use crate::service::Service;
use crate::service::approvals::{Choices, Outlines};
use crate::store::approval_lists::{Filter, Sort};
use crate::store::approvals::{Approval, Status};
use crate::store::calls::{self, Call};
use crate::store::votes::has_agreed;

const QUEUE_PAGE_SIZE: usize = 20;
const PRECEDING_CALLS: usize = 4;
const PRECEDING_CALLS_WAIT: Duration = Duration::from_secs(1);

struct Card {
    approval: Approval,
    outlines: Arc<Outlines>,
    choices: Choices,
    /// The session's calls before this one, newest first. `None` if they could not be read in time.
    preceding: Option<Vec<Call>>,
}

/// The first arguments, as in `invoice: INV-1, amount: 40`.
fn in_one_line(outline: &Outline) -> String {
    let fields = outline.fields.iter();
    let arguments = Vec::from_iter(fields.map(|it| format!("{}: {}", it.path, it.text)));
    excerpt(&arguments.join(", ")).replace(['\r', '\n'], " ")
}

impl Approval {
    /// It is empty if the arguments are so long that a list leaves them out.
    fn arguments_in_one_line(&self) -> String {
        in_one_line(&Outline::brief(self.arguments.0.get())).shown()
    }
}

impl Card {
    /// How many votes it may take to meet every requirement.
    fn most_votes(&self) -> usize {
        let requirements = self.approval.requirements.iter();
        requirements.map(|it| it.requirement.quorum as usize).sum()
    }

    /// The longest that is said of a requirement, which is mostly before anyone has voted.
    fn longest_wait(progress: &Progress) -> String {
        let requirement = progress.requirement.clone();
        let untouched = Progress {
            missing: requirement.quorum,
            waiting_for: requirement.approvers.clone(),
            requirement,
        };
        let texts = [untouched.in_words(), progress.in_words()];
        texts
            .into_iter()
            .max_by_key(String::len)
            .unwrap_or_default()
    }

    /// Why the reader cannot approve, or why they will not be able to once they have.
    fn longest_refusal(&self, request: &PageRequest) -> String {
        let after_voting = || has_agreed(&request.service.actor.name).to_string();
        as_sentence(&self.choices.refusal.clone().unwrap_or_else(after_voting))
    }

    /// Names the call for the notice about its decision.
    fn subject(&self) -> String {
        let call = &self.approval.subject;
        let session = match &call.session_id {
            Some(id) => format!("session {id}"),
            None => "no session".into(),
        };
        let arguments = in_one_line(&self.outlines.arguments);
        let tool = match arguments.as_str() {
            "" => call.tool.clone(),
            _ => format!("{} ({arguments})", call.tool),
        };
        format!("{tool} on {}, {session}", call.server_id).shown()
    }
}

async fn cards(service: &Service, approvals: Vec<Approval>) -> Result<Vec<Card>> {
    let mut cards = Vec::new();
    for approval in approvals {
        let service = service.in_workspace(&approval.subject.workspace_id)?;
        cards.push(Card {
            choices: service.choices(&approval).await?,
            outlines: service.brief_outlines(&approval).await?,
            approval,
            preceding: None,
        });
    }

    // Reviewers can decide without the preceding calls, so the page waits only briefly for them.
    let add_preceding_calls = async {
        for card in &mut cards {
            card.preceding = preceding_calls(service, &card.approval).await.ok();
        }
    };
    tokio::time::timeout(PRECEDING_CALLS_WAIT, add_preceding_calls)
        .await
        .ok();
    Ok(cards)
}

async fn preceding_calls(service: &Service, approval: &Approval) -> Result<Vec<Call>> {
    let subject = &approval.subject;
    if subject.session_id.is_none() {
        return Ok(Vec::new());
    }
    let filter = calls::Filter {
        workspace_id: Some(subject.workspace_id.clone()),
        session_id: subject.session_id.clone(),
        to: Some(approval.requested_at - TimeDelta::microseconds(1)),
        ..calls::Filter::default()
    };
    // The held call itself reached its gateway a moment before it was held.
    let mut calls = service
        .in_workspace(&subject.workspace_id)?
        .calls(filter, &Paging::first(PRECEDING_CALLS + 1))
        .await?
        .items;
    calls.retain(|call| call.approval_id != Some(subject.id));
    calls.truncate(PRECEDING_CALLS);
    Ok(calls)
}

#[derive(Template)]
#[template(path = "approvals.html")]
struct Queue<'a> {
    request: &'a PageRequest,
    cards: Vec<Card>,
    next_cursor: Option<String>,
}

pub async fn queue(request: PageRequest) -> Page {
    let filter = Filter {
        status: Some(Status::Pending),
        sort: Some(Sort::ExpiresAt),
        ..request.filter()?
    };
    let service = &request.service;
    let page = service
        .approvals(filter, &request.paging(QUEUE_PAGE_SIZE))
        .await?;
    Ok(render(&Queue {
        request: &request,
        cards: cards(service, page.items).await?,
        next_cursor: page.next_cursor,
    }))
}

async fn named_card(request: &PageRequest) -> Result<Card> {
    let service = &request.service;
    let approval = service.approval_in_brief(request.required("id")?).await?;
    if let Some(chosen) = request.chosen_id()
        && chosen != approval.subject.workspace_id
    {
        return Err(Error::not_in(&chosen, "approval", request.parameter("id")));
    }
    Ok(cards(service, vec![approval]).await?.remove(0))
}

/// Renders the queue with only one approval, decided or not. The script reads it when a card has
/// left the queue's page.
pub async fn card(request: PageRequest) -> Page {
    Ok(render(&Queue {
        request: &request,
        cards: vec![named_card(&request).await?],
        next_cursor: None,
    }))
}

#[derive(Template)]
#[template(path = "approval.html")]
struct OneApproval<'a> {
    request: &'a PageRequest,
    card: Card,
}

pub async fn one(mut request: PageRequest) -> Page {
    let card = named_card(&request).await?;
    request.set_default("workspace_id", &card.approval.subject.workspace_id);
    Ok(render(&OneApproval {
        request: &request,
        card,
    }))
}

#[derive(Template)]
#[template(path = "whole_arguments.html")]
struct WholeArguments {
    request: PageRequest,
    approval: Approval,
    outlines: Outlines,
}

pub async fn whole_arguments(request: PageRequest) -> Page {
    let id = request.required("id")?;
    let approval = request.service.approval(request.chosen_id(), id).await?;
    let page = WholeArguments {
        request,
        outlines: Outlines::of(&approval, Outline::whole).await,
        approval,
    };
    // Megabytes of arguments must not hold up the threads that answer gateways.
    let rendered = tokio::task::spawn_blocking(move || render(&page)).await;
    Ok(rendered.expect("rendering does not panic"))
}

#[derive(Template)]
#[template(path = "history.html")]
struct History<'a> {
    request: &'a PageRequest,
    approvals: List<Approval>,
}

pub async fn history(request: PageRequest) -> Page {
    let paging = request.paging(PAGE_SIZE);
    Ok(render(&History {
        request: &request,
        approvals: request
            .service
            .approvals(request.filter()?, &paging)
            .await?,
    }))
}
