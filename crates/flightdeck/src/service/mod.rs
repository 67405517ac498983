//! What Flightdeck can do for one actor, as typed calls. The admin API and the console both use
//! it, so one set of checks serves both.

pub mod approvals;
pub mod audit;
pub mod calls;
pub mod change;
pub mod connections;
pub mod content;
pub mod drift;
pub mod fleet_files;
pub mod gateways;
pub mod keys;
pub mod policies;
pub mod prices;
pub mod principals;
pub mod problems;
pub mod remarks;
pub mod sessions;
pub mod spend;
mod summaries;
pub mod upstream_auth;
pub mod workspaces;

use std::sync::Arc;

use arrestor_rules::roles::Need;
use tokio::sync::OnceCell;

use crate::Shared;
use crate::actor::Actor;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::predecessors::Start;

const MAX_CANDIDATES_SHOWN: usize = 20;

#[derive(Clone)]
pub struct Service {
    app: Arc<Shared>,
    pub actor: Actor,
    /// Set once this request has waited for the projections.
    has_caught_up: Arc<OnceCell<()>>,
}

impl Service {
    pub fn new(app: Arc<Shared>, actor: Actor) -> Self {
        Self {
            app,
            actor,
            has_caught_up: Arc::default(),
        }
    }

    /// The same service, with the roles that the actor has in this workspace.
    pub fn in_workspace(&self, workspace_id: &str) -> Result<Self> {
        let mut service = self.clone();
        service.actor.act_in(workspace_id)?;
        Ok(service)
    }

    fn store(&self) -> &Store {
        &self.app.store
    }

    /// Refuses an actor who may not do this in this workspace.
    fn authorize(&self, need: Need, workspace_id: &str) -> Result<()> {
        self.actor.require(need)?;
        self.actor.enter(workspace_id)
    }

    /// Returns the workspace that a request is about: the one that it names, or else the one to
    /// which the actor is limited. `None` stands for all of them.
    async fn scope(&self, named: Option<String>) -> Result<Option<String>> {
        let id = match named {
            Some(id) => id,
            None => match self.actor.own_workspace()? {
                Some(id) => id.to_owned(),
                None => return Ok(None),
            },
        };
        self.actor.enter(&id)?;
        self.store().check_known(&id).await?;
        Ok(Some(id))
    }

    /// As `scope`, for a request that reads calls, sessions or totals.
    async fn scope_of_history(&self, named: Option<String>) -> Result<Option<String>> {
        let scope = self.scope(named).await?;
        self.catch_up(scope.as_deref()).await?;
        Ok(scope)
    }

    /// Where a workspace's history begins for the actor. Only a platform role reaches that of a
    /// deleted workspace whose id a later one has.
    async fn start_of_history(&self, workspace_id: Option<&str>) -> Result<Start> {
        match workspace_id {
            Some(id) if !self.actor.may(Need::Platform) => self.store().workspace_start(id).await,
            _ => Ok(Start::default()),
        }
    }

    /// Waits, once for each request, until the projections hold all that has been shipped.
    async fn catch_up(&self, workspace_id: Option<&str>) -> Result<()> {
        let wait = || self.store().await_projections(workspace_id);
        self.has_caught_up.get_or_try_init(wait).await.copied()
    }

    /// Whether a person acts through the console. It refuses some slips that programs written
    /// for the API may rely on.
    fn is_in_console(&self) -> bool {
        self.actor.csrf_token.is_some()
    }
}

/// Returns the only candidate, if there is one. If there are several, the error asks for a choice.
fn only_workspace(mut candidates: Vec<String>) -> Result<Option<String>> {
    if candidates.len() <= 1 {
        return Ok(candidates.pop());
    }
    let more = if candidates.len() > MAX_CANDIDATES_SHOWN {
        ", …"
    } else {
        ""
    };
    candidates.truncate(MAX_CANDIDATES_SHOWN);
    Err(Error::Invalid(format!(
        "say which workspace with `workspace_id`: {}{more}",
        candidates.join(", ")
    )))
}

fn no_workspace_yet() -> Error {
    Error::NotFound("there is no workspace yet".into())
}
