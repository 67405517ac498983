//! An authenticated caller of the API or the console, and what it may do.

use arrestor_rules::person::Aliases;
use arrestor_rules::quorum::Voter;
use arrestor_rules::roles::{Grant, Need, Role};
use uuid::Uuid;

use crate::error::{Error, Result};

/// Every change is recorded under an actor's name.
///
/// An actor may have roles in several workspaces. Each request acts with those of one workspace,
/// so that a permission never reaches from there into another.
#[derive(Clone)]
pub struct Actor {
    pub name: String,
    /// All its roles, the strongest first. There is at least one, and a platform role is alone.
    grants: Vec<Grant>,
    /// The workspace that the request is about, once that is known.
    acts_in: Option<String>,
    pub principal_id: Option<Uuid>,
    /// The digest of the owner token, if the caller authenticated with that token.
    pub owner_token: Option<[u8; 32]>,
    /// The token that a browser must repeat with every change. Other callers have none.
    pub csrf_token: Option<String>,
    /// The groups that the provider of a single sign-on has named.
    pub groups: Vec<String>,
    /// The names by which that provider knows the person.
    pub aliases: Aliases,
}

impl Actor {
    pub fn new(name: String, grant: Grant, other_grants: Vec<Grant>) -> Self {
        let mut grants = other_grants;
        grants.push(grant);
        grants.sort();
        grants.dedup();
        if grants[0].workspace_id.is_none() {
            grants.truncate(1);
        }
        Self {
            name,
            grants,
            acts_in: None,
            principal_id: None,
            owner_token: None,
            csrf_token: None,
            groups: Vec::new(),
            aliases: Aliases::default(),
        }
    }

    pub fn owner() -> Self {
        let grant = Grant {
            role: Role::Owner,
            workspace_id: None,
        };
        Self::new("owner".into(), grant, Vec::new())
    }

    pub fn grants(&self) -> &[Grant] {
        &self.grants
    }

    /// The workspaces in which it has a role, or `None` for a platform role.
    pub fn workspace_ids(&self) -> Option<Vec<String>> {
        let ids = self.grants.iter().map(|grant| grant.workspace_id.clone());
        let mut ids: Vec<String> = ids.collect::<Option<_>>()?;
        ids.sort();
        ids.dedup();
        Some(ids)
    }

    /// Whether it has roles in several workspaces, and the request has named none of them.
    pub fn spans_workspaces(&self) -> bool {
        self.acts_in.is_none() && self.workspace_ids().is_some_and(|ids| ids.len() > 1)
    }

    /// The workspace whose roles apply. Until one is named, that is the one of the strongest role.
    fn current_workspace(&self) -> Option<&str> {
        let first = self.grants[0].workspace_id.as_deref()?;
        Some(self.acts_in.as_deref().unwrap_or(first))
    }

    /// The workspace to which the request is limited, or `None` for a platform role.
    pub fn own_workspace(&self) -> Result<Option<&str>> {
        if self.spans_workspaces() {
            let ids = self.workspace_ids().unwrap_or_default().join(", ");
            return Err(Error::Invalid(format!(
                "say which workspace with `workspace_id`: {ids}"
            )));
        }
        Ok(self.current_workspace())
    }

    /// Takes on the roles that it has in this workspace, and fails if it has none.
    pub fn act_in(&mut self, workspace_id: &str) -> Result<()> {
        if self.roles_in(Some(workspace_id)).next().is_none() {
            return Err(self.outside_own_workspaces());
        }
        self.acts_in = Some(workspace_id.into());
        Ok(())
    }

    pub fn act_in_first_workspace(&mut self) {
        self.acts_in = self.current_workspace().map(Into::into);
    }

    fn roles_in(&self, workspace_id: Option<&str>) -> impl Iterator<Item = Role> {
        let holds = move |grant: &&Grant| {
            grant.workspace_id.is_none() || grant.workspace_id.as_deref() == workspace_id
        };
        self.grants.iter().filter(holds).map(|grant| grant.role)
    }

    /// The names of the roles that apply, such as `developer and reviewer`.
    pub fn role_names(&self) -> String {
        let roles = self.roles_in(self.current_workspace());
        Vec::from_iter(roles.map(Role::name)).join(" and ")
    }

    pub fn may(&self, need: Need) -> bool {
        let mut roles = self.roles_in(self.current_workspace());
        roles.any(|role| role.may(need))
    }

    /// Refuses an actor whose roles do not cover `need`.
    pub fn require(&self, need: Need) -> Result<()> {
        if self.may(need) {
            return Ok(());
        }

        let allowed_roles: Vec<_> = Role::ALL
            .into_iter()
            .filter(|role| role.may(need))
            .map(Role::name)
            .collect();
        Err(Error::Forbidden(format!(
            "this needs one of the roles {}, and yours is {}",
            allowed_roles.join(", "),
            self.role_names()
        )))
    }

    /// Refuses a workspace in which the actor may do less than `may` says. So a check by `require`
    /// holds in every workspace that is entered, whichever one's roles it went by.
    ///
    /// The refusal is the same whether or not `workspace_id` exists.
    pub fn enter(&self, workspace_id: &str) -> Result<()> {
        let roles = Vec::from_iter(self.roles_in(Some(workspace_id)));
        if roles.is_empty() {
            return Err(self.outside_own_workspaces());
        }
        let is_lacking = |need: Need| self.may(need) && !roles.iter().any(|role| role.may(need));
        if Need::ALL.into_iter().any(is_lacking) {
            return Err(Error::Forbidden(format!(
                "this request acts as {}, which is not your role in workspace `{workspace_id}`",
                self.role_names()
            )));
        }
        Ok(())
    }

    fn outside_own_workspaces(&self) -> Error {
        Error::Forbidden(match self.workspace_ids().unwrap_or_default().as_slice() {
            [only] => format!("your role holds only in workspace `{only}`"),
            several => format!(
                "your roles hold only in the workspaces {}",
                several.join(", ")
            ),
        })
    }

    pub fn as_voter(&self) -> Voter {
        let (kind, name) = self.name.split_once(':').unwrap_or_default();
        let mut counts_as = Vec::from_iter(self.groups.iter().map(|it| format!("group:{it}")));
        match kind {
            "user" => counts_as.push(self.name.to_ascii_lowercase()),
            "token" => counts_as.push(self.name.clone()),
            _ => {}
        }
        let mut aliases = self.aliases.clone();
        aliases.add(name);
        Voter {
            counts_as,
            is_person: matches!(kind, "user" | "person" | "subject"),
            aliases,
        }
    }
}
