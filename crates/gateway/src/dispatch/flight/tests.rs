//! Tests that each admitted call gets one intent and one result, however it ends.

use arrestor_rules::audit::Outcome;
use http::StatusCode;
use serde_json::{Value, json};

use super::*;
use crate::admission::{Content, Proposal};
use crate::dispatch::Conclusion;
use crate::limits::BufferLease;
use crate::test_rig::Rig;

async fn clearance(rig: &Rig) -> Box<Clearance> {
    let proposal = Proposal {
        call: rig.call(),
        memory: BufferLease::default(),
        content: Content::new("{}", 2),
    };
    rig.controls
        .admit(rig.principal("first"), proposal)
        .await
        .unwrap()
}

async fn flight(rig: &Rig) -> Flight {
    Flight::begin(&rig.dispatcher, clearance(rig).await, Trace::default()).unwrap()
}

/// Each new event's type, with its outcome if it has one.
fn record(rig: &Rig) -> Value {
    let events = rig.take_events().into_iter();
    events
        .map(|event| json!([event["type"], event["data"]["outcome"]]))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_finished_flight_is_on_the_disk_before_finish_returns_and_is_recorded_once() {
    let rig = Rig::new(json!({}));
    let mut flight = flight(&rig).await;
    flight.await_intent().await.unwrap();
    flight.state.advance(FlightEvent::Sending);
    let conclusion = Conclusion::new(Outcome::Success, StatusCode::OK);
    flight.state.advance(FlightEvent::Concluded(conclusion));
    flight.finish(None).await;

    let files = rig.member.data_dir.spool().read_dir().unwrap();
    let on_disk: String = files
        .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap())
        .collect();
    assert_eq!(on_disk.lines().count(), 2);
    drop(flight);
    assert_eq!(
        record(&rig),
        json!([["MCP_TOOL_INTENT", null], ["MCP_TOOL_RESULT", "success"]])
    );
}

#[tokio::test(start_paused = true)]
async fn a_dropped_flight_records_how_far_it_came_and_lets_a_shutdown_go_on() {
    let rig = Rig::new(json!({}));
    drop(flight(&rig).await);
    assert_eq!(record(&rig)[1], json!(["MCP_TOOL_RESULT", "not_sent"]));

    let mut sent = flight(&rig).await;
    sent.state.advance(FlightEvent::Sending);
    assert_eq!(rig.dispatcher.busy.len(), 1);
    drop(sent);
    assert_eq!(record(&rig)[1], json!(["MCP_TOOL_RESULT", "unknown"]));
    assert!(rig.dispatcher.busy.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_kill_between_the_clearance_and_the_permit_leaves_no_intent() {
    let rig = Rig::new(json!({}));
    let clearance = clearance(&rig).await;
    rig.kill(false);
    let refusal = Flight::begin(&rig.dispatcher, clearance, Trace::default()).err();
    assert_eq!(refusal.unwrap().cause, Cause::SessionKilled);
    assert_eq!(record(&rig), json!([["SESSION_KILL_ENFORCED", null]]));
}

#[tokio::test(start_paused = true)]
async fn only_the_caller_of_an_interrupted_call_is_answered_while_the_disk_hangs() {
    let mut rig = Rig::new(json!({}));
    let mut interrupted = flight(&rig).await;
    let mut ordinary = flight(&rig).await;
    rig.hang_spool();

    let second = Duration::from_secs(1);
    let kill = Cause::SessionKilled.saying("killed");
    assert!(
        timeout(second, interrupted.finish(Some(&kill)))
            .await
            .is_ok()
    );
    assert!(timeout(second, ordinary.finish(None)).await.is_err());
}
