//! Reads what a provider says of a person, and finds their roles.

use anyhow::bail;
use arrestor_rules::roles::Grant;
use arrestor_rules::settings::as_list;
use arrestor_rules::text::{excerpt, visible};
use serde_json::{Map, Value};

use crate::Shared;
use crate::actor::Actor;

pub type Claims = Map<String, Value>;

/// The claims that make a name for people to read, the best first.
const READABLE_CLAIMS: [&str; 4] = ["email", "preferred_username", "upn", "name"];

pub struct Identity<'a> {
    /// The claims of a verified ID token.
    pub id_token: Claims,
    /// What userinfo has said of the same subject. It is empty if that was not asked.
    pub userinfo: Claims,
    /// The claims that list groups.
    pub groups_claims: &'a [String],
}

/// Providers write a flag as a boolean, a number or a text.
fn is_true(flag: Option<&Value>) -> bool {
    flag.is_some_and(|flag| *flag == true || *flag == 1 || *flag == "true" || *flag == "1")
}

/// Finds a claim by its whole name, which may be a URL, or else by a path with dots.
fn find_claim<'a>(claims: &'a Claims, name: &str) -> Option<&'a Value> {
    if let Some(value) = claims.get(name) {
        return Some(value);
    }
    let (first, rest) = name.split_once('.')?;
    find_claim(claims.get(first)?.as_object()?, rest)
}

impl Identity<'_> {
    fn documents(&self) -> [&Claims; 2] {
        [&self.id_token, &self.userinfo]
    }

    fn is_from_entra(&self) -> bool {
        self.id_token.contains_key("tid") && self.id_token.contains_key("oid")
    }

    /// The person's address, if the document that gives it also vouches for it.
    ///
    /// Entra ID lets people and their admins set any address. It says with `xms_edov` whether the
    /// domain's owner has verified one, and has no `email_verified`.
    pub fn trusted_address(&self) -> Option<&str> {
        self.documents().into_iter().find_map(|claims| {
            let address = claims.get("email")?.as_str()?;
            let is_verified =
                is_true(claims.get("email_verified")) || is_true(claims.get("xms_edov"));
            is_verified.then_some(address)
        })
    }

    fn group_lists(&self) -> impl Iterator<Item = &Value> {
        let names = self.groups_claims.iter().map(|name| name.trim());
        names.filter_map(|name| {
            let mut documents = self.documents().into_iter();
            documents.find_map(|claims| find_claim(claims, name))
        })
    }

    fn groups(&self) -> Vec<String> {
        let items = self.group_lists().flat_map(as_list);
        items.filter_map(Value::as_str).map(String::from).collect()
    }

    /// Whether userinfo may know more than the ID token. Entra ID's never does.
    pub fn is_incomplete(&self) -> bool {
        let lacks_groups = self.group_lists().count() < self.groups_claims.len();
        !self.is_from_entra() && (self.trusted_address().is_none() || lacks_groups)
    }

    /// The name for the audit. Only a trusted address gets the prefix of a user, because a person
    /// may choose another name that looks like someone's address.
    fn actor_name(&self) -> String {
        if let Some(address) = self.trusted_address() {
            return format!("user:{address}");
        }
        let subject = self.id_token["sub"].as_str().unwrap_or_default();
        match self.readable_name() {
            Some(name) => format!("person:{} ({subject})", excerpt(&visible(name))),
            None => format!("subject:{subject}"),
        }
    }

    fn readable_name(&self) -> Option<&str> {
        READABLE_CLAIMS.into_iter().find_map(|claim| {
            let mut documents = self.documents().into_iter();
            documents.find_map(|claims| claims.get(claim)?.as_str())
        })
    }

    /// Returns the user with the person's address, or else an actor with their groups' roles.
    pub async fn actor(&self, app: &Shared) -> anyhow::Result<Actor> {
        let groups = self.groups();
        let mut user = None;
        if let Some(address) = self.trusted_address() {
            user = app.store.user(address).await?;
        }
        let mut actor = match user {
            Some(user) => user,
            None => self.actor_by_groups(app, &groups).await?,
        };
        if self.has_too_many_groups() {
            tracing::warn!(
                name = actor.name,
                "the provider has left out this person's groups, since they are too many (overage)"
            );
        }

        actor.groups = groups;
        for claims in self.documents() {
            actor.aliases.add_claims(claims);
        }
        Ok(actor)
    }

    async fn actor_by_groups(&self, app: &Shared, groups: &[String]) -> anyhow::Result<Actor> {
        let roles = app.store.install_settings().await?.oidc_roles;
        let own = roles.iter().filter(|(group, _)| groups.contains(group));
        let mut grants: Vec<Grant> = own.map(|(_, grant)| grant.clone()).collect();
        let Some(any_grant) = grants.first().cloned() else {
            bail!("{}", self.explain_refusal());
        };

        let workspace_ids = app.store.workspace_ids(None).await?;
        let exists = |id: &String| workspace_ids.contains(id);
        grants.retain(|grant| grant.workspace_id.as_ref().is_none_or(exists));
        let Some(grant) = grants.pop() else {
            let id = any_grant.workspace_id.unwrap_or_default();
            bail!("there is no workspace `{id}`");
        };
        Ok(Actor::new(self.actor_name(), grant, grants))
    }

    /// Entra ID leaves the groups out of a token if there are more than 200, and says so.
    fn has_too_many_groups(&self) -> bool {
        let points_elsewhere = find_claim(&self.id_token, "_claim_names.groups").is_some();
        points_elsewhere || is_true(self.id_token.get("hasgroups"))
    }

    /// Says why the person has no role, and what an operator can do about it.
    fn explain_refusal(&self) -> String {
        let subject = self.id_token["sub"].as_str().unwrap_or_default();
        let name = self.trusted_address().or(self.readable_name());
        let name = excerpt(&visible(name.unwrap_or(subject)));
        let mut sentences = vec![format!(
            "{name} is no user here, and in no group of `oidc.roles`"
        )];
        let mut add = |sentence: &str| sentences.push(sentence.into());

        if self.trusted_address().is_none() && self.is_from_entra() {
            add(
                "Entra ID has not vouched for an address, which it does only with the optional \
                 claims `email` and `xms_edov` in the ID token",
            );
        } else if self.trusted_address().is_none() {
            add("The provider has not said that their address is verified");
        }
        if self.has_too_many_groups() {
            add(
                "They are in too many groups for one token (group overage), so have the provider \
                 send only the groups that are assigned to the application, or use app roles",
            );
        }
        let reads_app_roles = self.groups_claims.iter().any(|it| it.trim() == "roles");
        if self.id_token.contains_key("roles") && !reads_app_roles {
            add(
                "Their token has app roles, which count as groups under `--oidc-groups-claim roles`",
            );
        } else if self.group_lists().next().is_none() && !self.has_too_many_groups() {
            add("The provider has sent no claim that `--oidc-groups-claim` names");
        }
        sentences.join(". ")
    }
}
