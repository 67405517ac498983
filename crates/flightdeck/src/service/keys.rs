//! A workspace's keys, and the pauses of its callers.

use std::slice;

use arrestor_net::secret::new_token;
use arrestor_rules::Time;
use arrestor_rules::fleet::{KeySpec, WorkspaceSpec};
use arrestor_rules::roles::Need;
use arrestor_rules::text::{excerpt, visible};
use chrono::{SubsecRound, Utc};
use schemars::JsonSchema;
use serde::Serialize;

use super::change::{Awaited, Changed, Options, Save, already_has};
use super::sessions::KillRequest;
use super::{Service, remarks};
use crate::error::{Error, Result};
use crate::store::edit::Part;
use crate::store::keys::Key;
use crate::store::listing::{List, Paging};

#[derive(Serialize, JsonSchema)]
pub struct NewKey {
    #[serde(flatten)]
    key: Key,
    /// Shown this once, if Flightdeck chose it.
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
}

impl Service {
    pub async fn keys(&self, workspace_id: &str, paging: &Paging) -> Result<List<Key>> {
        self.workspace(workspace_id).await?;
        self.store().keys(workspace_id, paging).await
    }

    pub async fn key(&self, workspace_id: &str, name: &str) -> Result<Key> {
        self.actor.enter(workspace_id)?;
        self.store().key(workspace_id, name).await
    }

    pub async fn create_key(
        &self,
        id: &str,
        mut key: KeySpec,
        options: &Options,
    ) -> Result<Changed<NewKey>> {
        if self.is_in_console() {
            check_typed_name(&key.name)?;
        }
        let mut generated_secret = None;
        if key.secret.is_none() {
            generated_secret = Some(new_token("ark"));
            key.secret.clone_from(&generated_secret);
        }
        let spec = spec_with_key(id, key);
        let key = &spec.keys[0];
        let name = &key.name;

        self.check_typed_expiry(key, None)?;
        let mut save = self.begin_key(&spec, options).await?;
        if save.edit.is_token_caller(id, name).await? {
            return Err(Error::Invalid(format!(
                "`{name}` names a caller with tokens, who needs no key; to give it a budget, update it"
            )));
        }
        // A revoked key's name is free again.
        if save.edit.key_names(id).await?.contains(name) {
            return Err(already_has(id, Part::Key(name)));
        }
        save.edit.put_key(id, key).await?;

        let read_back = async {
            Ok(NewKey {
                key: self.key(id, name).await?,
                secret: generated_secret,
            })
        };
        save.commit(read_back).await
    }

    pub async fn update_key(
        &self,
        id: &str,
        key: KeySpec,
        options: &Options,
    ) -> Result<Changed<Key>> {
        let spec = spec_with_key(id, key);
        let key = &spec.keys[0];
        let stored = self.key(id, &key.name).await?;
        self.check_typed_expiry(key, stored.expires_at)?;

        let mut save = self.begin_key(&spec, options).await?;
        save.edit.put_key(id, key).await?;
        save.commit(self.key(id, &key.name)).await
    }

    /// Refuses an expiry in the past that a person has just typed. A form shows whole seconds.
    fn check_typed_expiry(&self, key: &KeySpec, stored: Option<Time>) -> Result<()> {
        let is_new = key.expires_at != stored.map(|end| end.trunc_subsecs(0));
        if self.is_in_console() && is_new && has_expired(key) {
            return Err(Error::Invalid(
                "`expires-at` has passed; choose a later time, or none".into(),
            ));
        }
        Ok(())
    }

    /// Checks the one key in `spec`, and begins to save it.
    async fn begin_key(&self, spec: &WorkspaceSpec, options: &Options) -> Result<Save<'_>> {
        let key = &spec.keys[0];
        self.check_specs(slice::from_ref(spec))?;
        let mut save = self.begin(&spec.id, Part::Key(&key.name), options).await?;
        if has_expired(key) {
            let note = format!("key `{}` has expired, so its calls are refused", key.name);
            save.edit.add_notes(vec![note]);
        }
        Ok(save)
    }

    pub async fn revoke_key(
        &self,
        id: &str,
        name: &str,
        options: &Options,
    ) -> Result<Changed<Key>> {
        let mut save = self.begin(id, Part::Key(name), options).await?;
        if save.edit.is_token_caller(id, name).await? {
            return Err(Error::Conflict(format!(
                "`{}` calls with tokens, so it has no secret to revoke; pause it instead",
                excerpt(name)
            )));
        }
        save.edit.revoke_key(id, name).await?;
        save.commit(self.key(id, name)).await
    }

    pub async fn pause(
        &self,
        id: &str,
        name: &str,
        request: &KillRequest,
        waits: bool,
    ) -> Result<Changed<Key>> {
        self.authorize(Need::Kill, id)?;
        // Unlike a session, a caller is still there tomorrow, so its pause does not end by itself.
        let order = request.order(&self.actor.name, None)?;
        self.workspace(id).await?;
        self.key(id, name).await?;

        let versions = self.store().pause(id, name, order).await?;
        let key = self.key(id, name).await?;
        // Any name that an issuer could give can be paused, and so can a misspelt one.
        let is_unknown = key.issuer.is_some() && !self.store().has_called(id, name).await?;
        let mut changed = self.confirm(key, versions, Awaited::Pause, waits).await?;
        if is_unknown {
            let note = format!("no call of `{name}` is on record, so check its spelling");
            changed.notes.push(note);
        }
        Ok(changed)
    }

    pub async fn resume(
        &self,
        id: &str,
        name: &str,
        reason: Option<&str>,
        waits: bool,
    ) -> Result<Changed<Key>> {
        self.authorize(Need::Kill, id)?;
        let reason = remarks::reason(reason)?;
        self.key(id, name).await?;

        let resumption = self.store().resume(id, name, &self.actor.name, reason);
        let versions = resumption.await?;
        let key = match self.key(id, name).await {
            // Its issuer was removed during the pause, so nothing is left of it now.
            Err(Error::NotFound(_)) => Key::of_token_caller(id, name),
            found => found?,
        };
        self.confirm(key, versions, Awaited::Pause, waits).await
    }
}

fn has_expired(key: &KeySpec) -> bool {
    key.expires_at.is_some_and(|end| end <= Utc::now())
}

fn spec_with_key(workspace_id: &str, key: KeySpec) -> WorkspaceSpec {
    WorkspaceSpec {
        keys: vec![key],
        ..WorkspaceSpec::named(workspace_id.into())
    }
}

/// Refuses a name that people could not read, or could not put into a URL's path.
pub(super) fn check_typed_name(name: &str) -> Result<()> {
    let is_readable = name.contains(char::is_alphanumeric) && visible(name) == name;
    if !is_readable || name.trim() != name {
        return Err(Error::Invalid(
            "`name` needs a letter or a digit, and no invisible character or space at its ends"
                .into(),
        ));
    }
    Ok(())
}
