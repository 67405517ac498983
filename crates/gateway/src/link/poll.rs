//! Polls the revocation list. The poll alone delivers every kill; a push only makes it early.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use arrestor_net::trouble::Trouble;
use arrestor_rules::abilities::Abilities;
use arrestor_rules::revocations::{Entry, Page, Position};
use arrestor_wire::{self as wire, Empty, HandBackRequest, PollRequest, PollResponse};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use super::{Client, RETRY_PAUSE, TIMEOUT};
use super::{FleetMember, issuers};
use crate::snapshot::Snapshot;

const AUTO_KILLS_PER_POLL: usize = 200;
const ENTRIES_PER_HAND_BACK: usize = 200;
const GAPS_PER_POLL: usize = 100;
const LISTINGS_PER_POLL: usize = 8;
/// A machine whose clock is further off than this gets a warning.
const TOLERATED_SKEW_MS: i64 = 2000;

/// Polls for as long as the gateway runs, and saves the list after each poll.
pub async fn run(member: Arc<FleetMember>) {
    let mut trouble = Trouble::default();
    let mut disk_trouble = Trouble::default();
    let mut confirmed = member.containment.position();
    loop {
        let started = Instant::now();
        let polled = poll(&member, confirmed).await;
        if polled.is_err() {
            member.link.has_caught_up.set(()).ok();
        }

        // Save after a failed poll too, since auto-kills go on while Flightdeck is down.
        let being_saved = member.containment.position();
        let (saved, has_polled_meanwhile) = save_and_poll_meanwhile(&member, confirmed).await;
        disk_trouble.note("save the revocation list, which is in force", saved);
        confirmed = being_saved;

        let polled = if member.is_ready() {
            polled
        } else {
            polled.context("this gateway is not ready and serves nothing")
        };
        let interval = member.settings().poll_interval;
        let next_poll = match trouble.note("poll for kills", polled) {
            // The next poll confirms the new version, and fetches the next page.
            Some(true) => continue,
            _ if has_polled_meanwhile => continue,
            Some(false) => started + interval,
            None => Instant::now() + RETRY_PAUSE.min(interval),
        };
        tokio::select! {
            () = sleep_until(next_poll) => {}
            () = member.link.poll_now.notified() => {}
        }
    }
}

/// Saves the list. Polls that fall due meanwhile go ahead, so that a slow disk delays no kill.
///
/// They confirm nothing beyond `confirmed`. The second value says whether there were any.
async fn save_and_poll_meanwhile(
    member: &Arc<FleetMember>,
    confirmed: Option<Position>,
) -> (io::Result<()>, bool) {
    let containment = member.containment.clone();
    let mut saving = spawn_blocking(move || containment.save());
    let mut has_polled = false;
    loop {
        tokio::select! {
            biased;
            saved = &mut saving => return (saved.map_err(io::Error::from).flatten(), has_polled),
            () = member.link.poll_now.notified() => {}
            () = sleep(member.settings().poll_interval) => {}
        }
        // The poll that follows the save meets any failure again, and reports it.
        poll(member, confirmed).await.ok();
        has_polled = true;
    }
}

/// Asks for the changes since `known_position`, which confirms that position to Flightdeck.
///
/// Returns whether there is news for Flightdeck: a later version of the list, or another skew.
async fn poll(member: &Arc<FleetMember>, known_position: Option<Position>) -> anyhow::Result<bool> {
    let request = build_request(member, known_position, false);
    let asked_at = Instant::now();
    let response = send(member, &request).await?;

    let signed = response.revocations.unwrap_or_default().into();
    let accepted = Page::accept(
        &signed,
        &member.link.verify_keys,
        known_position,
        &request.nonce,
    );
    if let Err(why) = &accepted {
        let labels = [("reason", why.reason())];
        member.metrics.lists_refused.get_or_create(&labels).inc();
    }
    let mut page = accepted.context("the revocation list was refused")?;

    let lacks_local_plane = &member.link.lacks_local_plane;
    lacks_local_plane.store(!response.knows_local_plane, Ordering::Relaxed);
    let takes_content = &member.spool.takes_content;
    takes_content.store(response.stores_content, Ordering::Relaxed);
    member.clock.set(page.issued_at, asked_at);
    let reported_skew_ms = request.gateway.and_then(|gateway| gateway.clock_skew_ms);
    let has_new_skew = check_skew(member, reported_skew_ms);

    // What is in force may be ahead of what is saved. Then only a page that reaches as far is used.
    let in_force = member.containment.position();
    if in_force != known_position && !carries_on(&page, known_position, in_force) {
        return Ok(true);
    }

    if known_position.is_some_and(|known| known.epoch != page.position.epoch) {
        hand_back(member)
            .await
            .context("cannot hand the list back after a database restore")?;
        // Versions of two epochs cannot be compared, so the new list is read from its start, on top
        // of the old one.
        page = Page {
            position: Position {
                version: 0,
                stamp: None,
                ..page.position
            },
            more: true,
            entries: Vec::new(),
            ..page
        };
    }

    let offered = (page.position.epoch, response.configuration_version);
    let configured = member
        .snapshot
        .load()
        .as_ref()
        .map(|snapshot| (snapshot.position.epoch, snapshot.position.version));
    let has_configured = member.link.has_configured.load(Ordering::Relaxed);
    // A replica that knows more has more to say under the same version.
    let can_get_more = response.knows_local_plane
        && member
            .link
            .has_partial_configuration
            .load(Ordering::Relaxed);
    if configured != Some(offered) || !has_configured || can_get_more {
        member.link.configure_now.notify_one();
    }

    let is_current = configured == Some(offered) && !page.more;
    let has_moved = known_position != Some(page.position);
    let applier = member.clone();
    spawn_blocking(move || applier.containment.apply(page)).await?;
    if is_current {
        member.link.has_caught_up.set(()).ok();
    }
    Ok(has_moved || has_new_skew)
}

/// Whether a page that was asked for from `asked` carries on the list that is `in_force`.
fn carries_on(page: &Page, asked: Option<Position>, in_force: Option<Position>) -> bool {
    let end = page.position;
    let leads_to_end = |start: Position| {
        let is_same_list = start.deployment == end.deployment && start.epoch == end.epoch;
        is_same_list && (start.version < end.version || start == end)
    };
    asked.is_none_or(leads_to_end) && in_force.is_some_and(leads_to_end)
}

/// Returns whether the skew is notably different from the one that was last reported, and warns
/// if such a new skew is large.
fn check_skew(member: &FleetMember, reported_ms: Option<i64>) -> bool {
    let skew_ms = member.clock.skew_ms().unwrap_or_default();
    let has_changed =
        reported_ms.is_none_or(|reported_ms| (skew_ms - reported_ms).abs() > TOLERATED_SKEW_MS);
    if has_changed && skew_ms.abs() > TOLERATED_SKEW_MS {
        let seconds = skew_ms as f64 / 1000.0;
        tracing::warn!(
            "this machine's clock is off by {seconds:+} s; the gateway goes by the database's"
        );
    }
    has_changed
}

/// Sends this gateway's list to Flightdeck, whose restored database may lack some of the entries.
async fn hand_back(member: &FleetMember) -> anyhow::Result<()> {
    let mut entries = member.containment.entries();
    let now = member.clock.earliest();
    entries.retain(|entry| match entry {
        Entry::Session { state, .. } => !state.has_lapsed(now),
        _ => true,
    });

    for part in entries.chunks(ENTRIES_PER_HAND_BACK) {
        let request = &HandBackRequest {
            gateway: member.name.clone(),
            entries: serde_json::to_vec(part)?,
        };
        member
            .link
            .ask(TIMEOUT * 10, |mut client| async move {
                client.hand_back(request.clone()).await
            })
            .await?;
    }
    Ok(())
}

/// Tells Flightdeck that this gateway is leaving.
pub(super) async fn say_goodbye(member: &FleetMember) -> anyhow::Result<()> {
    let request = build_request(member, member.containment.position(), true);
    send(member, &request).await?;
    Ok(())
}

async fn send(member: &FleetMember, request: &PollRequest) -> anyhow::Result<PollResponse> {
    member
        .link
        .ask(TIMEOUT, |mut client| async move {
            client.poll(request.clone()).await
        })
        .await
}

/// Builds a poll, which also reports this gateway's state and its auto-kills.
fn build_request(member: &FleetMember, list: Option<Position>, leaving: bool) -> PollRequest {
    let spool = &member.spool;
    let snapshot = member.snapshot.load();
    let gaps = snapshot.iter().flat_map(|snapshot| {
        let issuer_gaps = issuers::gaps(snapshot, &member.issuer_keys);
        snapshot.gaps.iter().cloned().chain(issuer_gaps)
    });
    // A version means something only within its epoch, and the poll names the list's.
    let configuration_version = match (snapshot.as_ref(), list) {
        (Some(snapshot), Some(list)) if snapshot.position.epoch == list.epoch => {
            snapshot.position.version
        }
        _ => 0,
    };

    let gateway = wire::Gateway {
        name: member.name.clone(),
        boot: spool.boot.to_string(),
        release: env!("CARGO_PKG_VERSION").into(),
        epoch: list.map_or(0, |list| list.epoch),
        list_version: list.map_or(0, |list| list.version),
        configuration_version,
        spool_bytes: spool.unshipped_bytes(),
        poll_interval_ms: member.settings().poll_interval.as_millis() as u64,
        cluster_role: member.cluster.role().name().into(),
        leaving,
        abilities: Abilities::own().names(),
        gaps: gaps.take(GAPS_PER_POLL).map(Into::into).collect(),
        clock_skew_ms: member.clock.skew_ms(),
    };
    let mut request = PollRequest {
        gateway: Some(gateway),
        nonce: Uuid::new_v4().to_string(),
        auto_kills: Vec::new(),
        auto_pauses: Vec::new(),
        tool_listings: snapshot.as_deref().map(tool_listings).unwrap_or_default(),
        stamp: list
            .and_then(|list| list.stamp)
            .map(|stamp| stamp.to_string())
            .unwrap_or_default(),
        deployment: list
            .map(|list| list.deployment.to_string())
            .unwrap_or_default(),
    };
    for kill in member.containment.unreported(AUTO_KILLS_PER_POLL) {
        request.report(kill);
    }
    request
}

/// The tools that servers have listed lately. If the poll fails, their next listing tells again.
fn tool_listings(snapshot: &Snapshot) -> Vec<wire::ToolListing> {
    let mut listings = Vec::new();
    for (workspace_id, workspace) in &snapshot.workspaces {
        for (server_id, server) in &workspace.servers {
            if listings.len() == LISTINGS_PER_POLL {
                return listings;
            }
            let names = server.catalogue.take_unreported_names();
            if !names.is_empty() {
                listings.push(wire::ToolListing {
                    workspace_id: workspace_id.clone(),
                    server_id: server_id.clone(),
                    names,
                });
            }
        }
    }
    listings
}

/// Keeps a stream to Flightdeck open, and starts a poll whenever a push arrives on it.
pub async fn listen_for_pushes(member: Arc<FleetMember>) {
    loop {
        let watch = |mut client: Client| async move { client.watch(Empty {}).await };
        // Failures need no warning here, because the poll meets the same ones.
        if let Ok(mut pushes) = member.link.ask(TIMEOUT, watch).await {
            while let Ok(Some(Empty {})) = pushes.message().await {
                if member.settings().push {
                    member.link.poll_now.notify_one();
                }
            }
        }
        sleep(RETRY_PAUSE).await;
    }
}
