//! The callers: on every route, to any gateway, and as impatient as real clients.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use chrono::Utc;
use fastrand::Rng;
use reqwest::{Method, RequestBuilder};

use super::crew::{Crew, Fate};
use super::history::{Answer, Attempt, Errand, Phase, Route};
use super::site::{GATEWAYS, PATIENT_KEY};
use super::witness;
use super::world::World;
use crate::harness::*;

const ROUTES: [Route; 5] = [
    Route::Rest,
    Route::Native,
    Route::Model,
    Route::ModelStream,
    Route::Hop,
];
/// One more identical call could be a loop.
const MAX_ATTEMPTS: usize = 4;
const HAMMER_BLOWS: usize = 60;

fn request(
    url: &str,
    Errand {
        number,
        crew,
        route,
        needs_approval,
    }: Errand,
) -> RequestBuilder {
    let (agent, text) = (
        Agent::new(url, &crew.key(), &crew.session()),
        format!("{}{number}", Errand::MARK),
    );
    let [tool, model, peer] = if needs_approval {
        ["refund", "costly", "bank"]
    } else {
        ["lookup", "cheap", "pricing"]
    };
    match route {
        Route::Rest => agent.tool_request(tool, json!({ "text": text })),
        Route::Native => {
            let params = json!({ "name": tool, "arguments": { "text": text } });
            let message =
                json!({ "jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params });
            agent.request(Method::POST, "/mcp/crm").json(&message)
        }
        Route::Model | Route::ModelStream => {
            let (messages, stream) = (
                json!([{ "role": "user", "content": text }]),
                route == Route::ModelStream,
            );
            agent.model_request(
                "chat/completions",
                json!({ "model": model, "messages": messages, "stream": stream }),
            )
        }
        // Hops to one skill would be a loop.
        Route::Hop => agent
            .message(peer, &text)
            .header("x-a2a-skill", format!("skill-{number}")),
    }
}

fn read(world: &World, reply: &Reply) -> Answer {
    if reply.text.contains("approval") || reply.text.contains("/links/") {
        world.history().told.insert(reply.text.clone());
    }
    let places = [
        "/error/code",
        "/error/data/code",
        "/error/data/0/reason",
        "/result/_meta/arrestor~1refusal/code",
    ];
    let Some(code) = places
        .iter()
        .find_map(|place| reply.body.pointer(place)?.as_str())
    else {
        return match reply.status {
            200 if reply.body.is_object() || reply.text.contains("[DONE]") => Answer::Served,
            200 => Answer::Unknown,
            status => Answer::Refused(status.to_string()),
        };
    };
    match code
        .to_lowercase()
        .trim_start_matches("mcp_")
        .trim_start_matches("a2a_")
    {
        "upstream_error" | "upstream_outcome_unknown" => Answer::Unknown,
        code => Answer::Refused(code.into()),
    }
}

pub async fn attempt(
    world: &World,
    errand: Errand,
    gateway: usize,
    phase: Phase,
    patience: Duration,
) -> Answer {
    let id = {
        let (attempts, now) = (&mut world.history().attempts, Utc::now());
        let id = attempts.len();
        attempts.push(Attempt {
            id,
            errand,
            gateway,
            phase,
            began: now,
            ended: now,
            answer: Answer::Unknown,
        });
        id
    };
    let traceparent = format!("00-{}-0000000000000001-00", Attempt::trace_id(id));
    let request = request(&world.gateway_urls[gateway], errand).header("traceparent", traceparent);
    let answer = match Reply::try_to(request.timeout(patience)).await {
        Ok(reply) => read(world, &reply),
        Err(error) if error.is_timeout() => Answer::Abandoned,
        Err(_) => Answer::Unknown,
    };
    let attempt = &mut world.history().attempts[id];
    (attempt.ended, attempt.answer) = (Utc::now(), answer.clone());
    answer
}

/// One that needs no approval, and that the upstream answers properly.
pub fn safe_errand(world: &World, crew: Crew, route: Route) -> Errand {
    let mut numbers = std::iter::repeat_with(|| world.errands.fetch_add(1, Relaxed));
    Errand {
        number: numbers
            .find(|number| !witness::mishandles(*number))
            .unwrap(),
        crew,
        route,
        needs_approval: false,
    }
}

pub async fn call_once(
    world: &World,
    crew: Crew,
    route: Route,
    gateway: usize,
    phase: Phase,
) -> Answer {
    attempt(
        world,
        safe_errand(world, crew, route),
        gateway,
        phase,
        PATIENCE,
    )
    .await
}

/// One call on each plane.
pub async fn probe(world: &World, crew: Crew, gateway: usize, phase: Phase) {
    for route in [Route::Native, Route::Model, Route::Hop] {
        call_once(world, crew, route, gateway, phase).await;
    }
}

/// A killed agent that does not give up.
pub async fn hammer(world: &World) {
    let crew = world
        .history()
        .stops
        .iter()
        .map(|it| it.crew)
        .find(|it| it.fate() == Some(Fate::Killed));
    for _ in 0..HAMMER_BLOWS {
        call_once(world, crew.unwrap(), Route::Native, 0, Phase::Hammer).await;
    }
}

/// Gives the restore something to void.
pub async fn leave_an_approval_open(world: &World) {
    let held =
        Agent::new(&world.gateway_urls[0], PATIENT_KEY, "patient").begin("refund", json!({}));
    until("its links", async || !world.history().links.is_empty()).await;
    held.abort();
}

pub async fn work(world: Arc<World>, needs_approval: bool, mut random: Rng) {
    while world
        .pause(&mut random, if needs_approval { 500 } else { 60 })
        .await
    {
        let number = world
            .current_crew
            .load(Relaxed)
            .saturating_sub(random.usize(..4));
        let crew = Crew {
            number,
            is_bystander: random.u8(..3) == 0,
        };
        let (number, route) = (
            world.errands.fetch_add(1, Relaxed),
            random.choice(ROUTES).unwrap(),
        );
        let errand = Errand {
            number,
            crew,
            route,
            needs_approval,
        };
        if !needs_approval {
            attempt(
                &world,
                errand,
                random.usize(..GATEWAYS),
                Phase::Storm,
                Duration::from_secs(1),
            )
            .await;
        } else if random.u8(..4) == 0 {
            // Two workers of one agent want the same thing at once.
            tokio::join!(
                insist(&world, errand, 2, random.fork()),
                insist(&world, errand, 2, random.fork())
            );
        } else {
            insist(&world, errand, MAX_ATTEMPTS, random.fork()).await;
        }
    }
}

/// Calls again, on any gateway, while there is no verdict.
async fn insist(world: &World, errand: Errand, attempts: usize, mut random: Rng) {
    for _ in 0..attempts {
        let patience = Duration::from_millis(random.choice([300, 800, 2000, 10_000]).unwrap());
        match attempt(
            world,
            errand,
            random.usize(..GATEWAYS),
            Phase::Storm,
            patience,
        )
        .await
        {
            Answer::Served => break,
            Answer::Refused(code)
                if !matches!(code.as_str(), "approval_pending" | "approval_unavailable") =>
            {
                break;
            }
            _ => world.pause(&mut random, 1500).await,
        };
    }
}
