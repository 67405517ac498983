//! One immutable version of the configuration, and the cell that holds the version in force.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use arrestor_net::seal::KeyRing;
use arrestor_rules::abilities::{self, Abilities, Gap};
use arrestor_rules::configuration::{Configuration, Key, RawConfiguration};
use arrestor_rules::prices::PriceList;
use arrestor_rules::revocations::Position;
use arrestor_rules::settings::InstallSettings;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::auth::Directory;
use crate::workspace::Workspace;

/// The configuration in force. It is empty until the gateway has one.
pub type CurrentSnapshot = ArcSwapOption<Snapshot>;

/// The install-wide settings in force, or their defaults while there is no configuration.
pub fn install_settings(current: &CurrentSnapshot) -> InstallSettings {
    match &*current.load() {
        Some(snapshot) => snapshot.settings.clone(),
        None => InstallSettings::default(),
    }
}

pub struct Snapshot {
    pub position: Position,
    pub settings: InstallSettings,
    price_list: Arc<PriceList>,
    pub principals: Directory,
    /// What this gateway was sent, and could not take on.
    pub gaps: Vec<Gap>,
    /// Whether some workspace is served as an earlier configuration had it.
    pub needs_last_good: bool,
    pub workspaces: HashMap<String, Arc<Workspace>>,
}

impl Snapshot {
    /// Fails only for a fault in what all workspaces share.
    pub fn build(sent: RawConfiguration, previous: Option<&Self>) -> anyhow::Result<Self> {
        let mut fields = sent.fields;
        fields.remove("purpose");
        // An older Flightdeck passes on whatever a newer replica has stored.
        let gaps = abilities::fit(&mut fields, Abilities::own(), &[]);
        // Each workspace is read by itself, so that a fault in one spoils no other.
        let workspaces = fields
            .insert("workspaces".into(), json!([]))
            .unwrap_or_default();
        let common: Configuration = serde_json::from_value(fields.into())?;

        let mut snapshot = Self {
            position: Position {
                deployment: common.deployment,
                epoch: common.epoch,
                version: common.version,
                stamp: None,
            },
            settings: InstallSettings::resolve(&common.settings)?,
            price_list: Arc::new(PriceList::new(common.prices)),
            principals: Directory::default(),
            gaps,
            needs_last_good: false,
            workspaces: HashMap::new(),
        };
        let sealing = common
            .sealing_keys
            .parse()
            .context("its sealing keys are invalid")?;
        for json in workspaces.as_array().context("it has no workspaces")? {
            snapshot.add_workspace(json, &sealing, previous)?;
        }
        Ok(snapshot)
    }

    /// Call this once it is certain that the snapshot is put in force.
    pub fn hand_out_tokens(&self) {
        for workspace in self.workspaces.values() {
            workspace.hand_out_tokens();
        }
    }

    fn add_workspace(
        &mut self,
        json: &Value,
        sealing: &KeyRing,
        previous: Option<&Self>,
    ) -> anyhow::Result<()> {
        let id = String::deserialize(&json["id"])?;
        let keys = Vec::<Key>::deserialize(&json["keys"])?;
        let last_good = previous.and_then(|snapshot| snapshot.workspaces.get(&id));

        let earlier = last_good.map(Arc::as_ref);
        let built = Workspace::build(json, &self.settings, sealing, &self.price_list, earlier);
        let workspace = match built {
            Ok(workspace) => Some(Arc::new(workspace)),
            Err(why) => {
                // With other guards, the last good one would pass calls that must be denied or held.
                let fallback = last_good.filter(|workspace| workspace.has_guards_of(json));
                self.note_unusable(&id, &why, fallback.is_some());
                fallback.cloned()
            }
        };

        let Some(workspace) = workspace else {
            for key in &keys {
                self.principals.add_unserved_key(key);
            }
            return Ok(());
        };
        for key in keys {
            self.principals.add_key(key, &workspace);
        }
        self.principals.add_issuers(&workspace);
        self.workspaces.insert(id, workspace);
        Ok(())
    }

    fn note_unusable(&mut self, workspace_id: &str, why: &anyhow::Error, has_fallback: bool) {
        let consequence = if has_fallback {
            "the last good one stays"
        } else {
            "its calls are refused"
        };
        self.needs_last_good |= has_fallback;
        self.gaps.push(Gap {
            workspace_id: Some(workspace_id.to_owned()),
            text: format!("its configuration is unusable, so {consequence}: {why:#}"),
        });
    }
}
