//! Keeps the keys of the configured issuers fresh, and tells Flightdeck which cannot be fetched.

use std::sync::Arc;
use std::time::Duration;

use arrestor_net::trouble::Trouble;
use arrestor_rules::abilities::Gap;
use tokio::time::sleep;

use super::FleetMember;
use crate::issuers::IssuerKeys;
use crate::snapshot::Snapshot;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(member: Arc<FleetMember>) {
    let mut trouble = Trouble::default();
    loop {
        if let Some(snapshot) = member.snapshot.load_full() {
            let issuers = snapshot.principals.issuers().iter();
            let issuers = Vec::from_iter(issuers.map(|(_, issuer)| issuer.clone()));
            trouble.note(
                "save the keys of issuers",
                member.issuer_keys.follow(&issuers).await,
            );
        }
        tokio::select! {
            () = sleep(LOOK_INTERVAL) => {}
            () = member.issuer_keys.has_news() => {}
        }
    }
}

/// One gap for each issuer whose last fetch has failed.
pub(super) fn gaps(snapshot: &Snapshot, keys: &IssuerKeys) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for (workspace, issuer) in snapshot.principals.issuers() {
        let source = keys.source_of(issuer);
        let Some(why) = source.failure() else {
            continue;
        };
        let consequence = match source.keys() {
            Some(_) => "the last ones stay",
            None => "its tokens are refused",
        };
        let id = &issuer.spec.id;
        gaps.push(Gap {
            workspace_id: Some(workspace.id.to_string()),
            text: format!("the keys of issuer `{id}` cannot be fetched, so {consequence}: {why}"),
        });
    }
    gaps
}
