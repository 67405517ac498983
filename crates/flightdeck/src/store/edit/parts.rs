//! Reads one part of a workspace under the edit's lock, to see whether and how it exists.

use std::fmt;

use arrestor_rules::call::Plane;
use serde::Serialize;
use sqlx::FromRow;
use sqlx::postgres::PgRow;

use super::Edit;
use crate::error::Result;
use crate::store::issuers::{Issuer, one_issuer};
use crate::store::keys::{Key, one_key};
use crate::store::listing::{List, Listing};
use crate::store::tag::Tag;
use crate::store::workspaces::{
    Upstream, Webhook, Workspace, one_upstream, one_webhook, one_workspace,
};

/// Something in a workspace that is read and saved as a whole.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    Workspace,
    Settings,
    Policies,
    Policy(&'a str),
    Key(&'a str),
    Issuer(&'a str),
    Upstream(Plane, &'a str),
    Webhook(&'a str),
}

impl fmt::Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workspace => write!(f, "the workspace"),
            Self::Settings => write!(f, "the settings"),
            Self::Policies => write!(f, "the policies"),
            Self::Policy(id) => write!(f, "the policy `{id}`"),
            Self::Key(name) => write!(f, "the key `{name}`"),
            Self::Issuer(id) => write!(f, "the issuer `{id}`"),
            Self::Upstream(plane, id) => write!(f, "the {} `{id}`", plane.noun()),
            Self::Webhook(id) => write!(f, "the webhook `{id}`"),
        }
    }
}

impl Edit<'_> {
    /// The tags of a part as it is now, and of whatever the API shows it within. There are none if
    /// it does not exist.
    pub async fn tags(&mut self, workspace_id: &str, part: Part<'_>) -> Result<Vec<Tag>> {
        match part {
            Part::Key(name) => self.tag_of::<Key>(one_key(workspace_id, name)).await,
            Part::Issuer(id) => self.tag_of::<Issuer>(one_issuer(workspace_id, id)).await,
            Part::Webhook(id) => self.tag_of::<Webhook>(one_webhook(workspace_id, id)).await,
            Part::Upstream(plane, id) => {
                let upstream = one_upstream(workspace_id, plane, id);
                self.tag_of::<Upstream>(upstream).await
            }
            Part::Workspace | Part::Settings | Part::Policies | Part::Policy(_) => {
                let workspace = one_workspace(workspace_id).first(&mut *self.change.sql);
                match workspace.await? {
                    Some(workspace) => tags_in_workspace(&workspace, part),
                    None => Ok(Vec::new()),
                }
            }
        }
    }

    async fn tag_of<T>(&mut self, listing: Listing) -> Result<Vec<Tag>>
    where
        T: Serialize + for<'r> FromRow<'r, PgRow>,
    {
        let found: Option<T> = listing.first(&mut *self.change.sql).await?;
        Ok(found.iter().map(Tag::of).collect())
    }
}

fn tags_in_workspace(workspace: &Workspace, part: Part) -> Result<Vec<Tag>> {
    let mut tags = vec![Tag::of(workspace)];
    match part {
        Part::Settings => tags.push(Tag::of(&workspace.settings)),
        Part::Policies => tags.push(Tag::of(&List::from(workspace.rules()?))),
        Part::Policy(id) => {
            let rules = workspace.rules()?;
            tags.extend(rules.iter().find(|rule| rule.id == id).map(Tag::of));
            tags.push(Tag::of(&List::from(rules)));
        }
        _ => {}
    }
    Ok(tags)
}
