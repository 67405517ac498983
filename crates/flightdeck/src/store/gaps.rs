//! Finds the gaps, which are the parts of the configuration that a gateway cannot enforce. `apply`
//! and the list of gateways name them.

use std::collections::BTreeMap;

use arrestor_rules::abilities::{Abilities, Gap};
use tokio::sync::Mutex;

use super::Store;
use super::change::Change;
use crate::error::Result;

/// A cache of the gaps of one version of the configuration, so that a list which is read every few
/// seconds stays cheap.
#[derive(Default)]
pub struct KnownGaps(Mutex<GapsOfVersion>);

#[derive(Default)]
struct GapsOfVersion {
    version: i64,
    by_abilities: BTreeMap<Abilities, Vec<Gap>>,
}

impl Store {
    /// Returns the gaps of a gateway with these abilities, from the cache if it holds this version.
    pub(super) async fn gaps_for(&self, abilities: Abilities, version: i64) -> Result<Vec<Gap>> {
        let mut known = self.known_gaps.0.lock().await;
        if known.version != version {
            *known = GapsOfVersion {
                version,
                by_abilities: BTreeMap::new(),
            };
        }
        if let Some(gaps) = known.by_abilities.get(&abilities) {
            return Ok(gaps.clone());
        }

        let stored = self
            .configuration_snapshot(&self.database.lookups, None)
            .await?;
        let gaps = stored.fitted_to(&abilities).gaps;
        known.by_abilities.insert(abilities, gaps.clone());
        Ok(gaps)
    }
}

impl Change<'_> {
    /// Returns one sentence for each gap that these workspaces, as this change leaves them, have on
    /// running gateways.
    pub(super) async fn gaps_in(&mut self, workspace_ids: &[String]) -> Result<Vec<String>> {
        let query = sqlx::query_as(
            "SELECT coalesce(abilities, '{}'), array_agg(name ORDER BY name)
             FROM gateways LEFT JOIN gateway_reports USING (name, boot)
             WHERE NOT has_left AND live_until > now() - interval '1 hour' GROUP BY 1 ORDER BY 2",
        );
        let groups: Vec<(Vec<String>, Vec<String>)> = query.fetch_all(&mut *self.sql).await?;
        if groups.is_empty() {
            return Ok(Vec::new());
        }

        let stored = self
            .store
            .read_configuration(&mut self.sql, Some(workspace_ids))
            .await?;
        let mut notes = Vec::new();
        for (abilities, gateways) in groups {
            let gaps = stored.fitted_to(&Abilities::stated(&abilities)).gaps;
            for gap in gaps {
                notes.push(format!("on {}: {gap}", gateways.join(", ")));
            }
        }
        Ok(notes)
    }
}
