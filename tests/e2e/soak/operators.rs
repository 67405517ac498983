//! The people who stop crews, and an auditor who reads the list and keeps checkpoints.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrestor_rules::call::SessionId;
use arrestor_rules::digest::Digest;
use base64::prelude::*;
use chrono::{TimeDelta, Utc};
use fastrand::Rng;
use reqwest::{Method, RequestBuilder};
use ring::signature::{ED25519, UnparsedPublicKey};

use super::agents::{attempt, safe_errand};
use super::crew::{Crew, Fate};
use super::history::{Answer, Ending, Listing, Phase, Route, Stop};
use super::site::{GATEWAYS, gateway_name};
use super::world::World;
use crate::harness::*;

pub const BRIEF_KILL: TimeDelta = TimeDelta::seconds(2);

/// The answer, if there was a good one.
pub async fn accepted(request: RequestBuilder) -> Option<Value> {
    Reply::try_to(request)
        .await
        .ok()
        .filter(|reply| reply.status == 200)
        .map(|reply| reply.body)
}

fn about_session(admin: &Admin, crew: Crew, action: &str) -> RequestBuilder {
    admin.request(
        Method::POST,
        &format!("sessions/{}/{action}?workspace_id=acme", crew.session()),
    )
}

fn about_key(admin: &Admin, crew: Crew, action: &str) -> RequestBuilder {
    let route = format!("workspaces/acme/keys/{}/{action}", crew.key_name());
    admin.request(Method::POST, &route)
}

/// Returns the gateways that confirmed it.
async fn order_stop(admin: &Admin, crew: Crew, waits: bool) -> Option<Vec<usize>> {
    let request = match crew.fate()? {
        Fate::KeyRevoked => admin.request(
            Method::DELETE,
            &format!("workspaces/acme/keys/{}", crew.key_name()),
        ),
        Fate::WorkspaceDisabled => admin.request(
            Method::POST,
            &format!("workspaces/{}/disable", crew.workspace()),
        ),
        Fate::KilledBriefly => about_session(admin, crew, "kill")
            .json(&json!({ "ttlSeconds": BRIEF_KILL.num_seconds() })),
        Fate::Paused | Fate::PausedAndResumed => about_key(admin, crew, "pause"),
        _ => about_session(admin, crew, "kill"),
    };
    Some(confirmed(
        &accepted(request.query(&[("wait", waits)])).await?,
    ))
}

fn confirmed(answer: &Value) -> Vec<usize> {
    let names = answer["confirmed"]
        .as_array()
        .map_or(&[][..], Vec::as_slice);
    (0..GATEWAYS)
        .filter(|number| names.contains(&gateway_name(*number).into()))
        .collect()
}

/// Repeats one call until the gateway finds the loop, and so kills the session or pauses the key.
async fn run_away(world: &World, crew: Crew, gateway: usize) -> Option<Vec<usize>> {
    let errand = safe_errand(world, crew, Route::Native);
    for _ in 0..40 {
        match attempt(world, errand, gateway, Phase::Storm, PATIENCE).await {
            Answer::Served => {}
            answer => {
                return (answer == Answer::Refused("agent_loop_detected".into()))
                    .then(|| vec![gateway]);
            }
        }
    }
    None
}

async fn stop(world: &World, crew: Crew, random: &mut Rng) -> Option<Stop> {
    let (fate, began) = (crew.fate()?, Utc::now());
    let confirmed_by = match fate.is_automatic() {
        true => run_away(world, crew, random.usize(..GATEWAYS)).await?,
        false => {
            order_stop(
                world.any_admin(random),
                crew,
                crew.number < Fate::ALL.len() || random.bool(),
            )
            .await?
        }
    };
    let acknowledged = Utc::now();
    let ending = match fate {
        Fate::KilledBriefly => Ending::Surely(began + BRIEF_KILL),
        Fate::KilledAndRevived | Fate::RunsAwayAndRevived | Fate::PausedAndResumed => {
            world.pause(random, 500).await;
            let asked = Utc::now();
            let admin = world.any_admin(random);
            let lifting = if fate.is_pause() {
                about_key(admin, crew, "resume").query(&[("wait", false)])
            } else {
                about_session(admin, crew, "revive")
            };
            accepted(lifting)
                .await
                .map_or(Ending::Perhaps(asked), |_| Ending::Surely(asked))
        }
        _ => Ending::Never,
    };
    Some(Stop {
        crew,
        began,
        acknowledged,
        confirmed_by,
        ending,
    })
}

pub async fn stop_crews(world: Arc<World>, crews: usize, mut random: Rng) {
    for crew in (0..crews).map(Crew::target) {
        world.current_crew.store(crew.number, Ordering::Relaxed);
        if !world.pause(&mut random, 2000).await {
            break;
        }
        let stop = stop(&world, crew, &mut random).await;
        world.history().stops.extend(stop);
    }
}

/// The first kill makes each gateway report its auto-kills, and the second makes it fetch those of the others.
pub async fn await_agreement(world: &World) {
    for admin in &world.admins {
        until("every gateway to confirm", async || {
            confirmed(&admin.kill("barrier").await).len() == GATEWAYS
        })
        .await;
    }
}

pub async fn read_list(world: &World, admin: &Admin) -> Option<()> {
    let (began, list) = (
        Utc::now(),
        accepted(admin.request(Method::GET, "revocations")).await?,
    );
    let decode = |text: &str| BASE64_STANDARD.decode(text).unwrap();
    let [payload, signature] =
        ["payload", "signature"].map(|field| decode(list[field].as_str().unwrap()));
    let is_signed = UnparsedPublicKey::new(&ED25519, decode(&world.verify_key))
        .verify(&payload, &signature)
        .is_ok();

    let page: Value = serde_json::from_slice(&payload).unwrap();
    let crews = (0..=world.current_crew.load(Ordering::Relaxed)).map(Crew::target);
    let named: HashMap<String, usize> = HashMap::from_iter(crews.map(|crew| match crew.fate() {
        Some(Fate::KeyRevoked) => (Digest::of(crew.key()).to_string(), crew.number),
        Some(Fate::WorkspaceDisabled) => (crew.workspace(), crew.number),
        Some(fate) if fate.is_pause() => (
            SessionId::for_pause(&crew.key_name()).to_string(),
            crew.number,
        ),
        _ => (crew.session(), crew.number),
    }));
    let stopped =
        page["entries"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|entry| match entry["kind"].as_str()? {
                "session" => entry["kill"].as_object().and(entry["sessionId"].as_str()),
                "key" => entry["digest"].as_str(),
                _ => entry["workspaceId"]
                    .as_str()
                    .filter(|_| entry["disabled"] == true),
            });
    let stopped = stopped
        .filter_map(|name| named.get(name).copied())
        .collect();
    let position = (
        page["epoch"].as_u64().unwrap(),
        page["version"].as_u64().unwrap(),
    );
    world.history().listings.push(Listing {
        began,
        ended: Utc::now(),
        is_signed,
        position,
        stopped,
    });
    Some(())
}

pub async fn keep_watch(world: Arc<World>, mut random: Rng) {
    while world.pause(&mut random, 2000).await {
        read_list(&world, world.any_admin(&mut random)).await;
        let request = world
            .any_admin(&mut random)
            .request(Method::GET, "audit/checkpoint?workspace_id=acme");
        if let Some(mut answer) = accepted(request).await {
            let checkpoints: Vec<_> = serde_json::from_value(answer["items"].take()).unwrap();
            world.history().held_checkpoints.extend(checkpoints);
        }
    }
}
