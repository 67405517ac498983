//! Two Flightdecks and three gateways, with everything that can happen to an approval happening at once.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::harness::*;

const RACES: u64 = 96;

async fn approvals_of(admin: &Admin, session: &str) -> Vec<Value> {
    let listed = admin
        .get(&format!("approvals?session_id={session}"))
        .await
        .ok();
    listed["items"].as_array().unwrap().clone()
}

async fn claimed_by(admin: &Admin, session: &str) -> Vec<Value> {
    approvals_of(admin, session)
        .await
        .into_iter()
        .filter(|approval| !approval["claimedAt"].is_null())
        .collect()
}

/// One session's refund. Its number says who takes part, and seeds when each of them acts.
async fn race(number: u64, arrestor: &Deployment, admins: &[Admin; 2]) {
    let (session, mut random) = (format!("race-{number}"), fastrand::Rng::with_seed(number));
    // The approval times out after 2 s. Most act well before that, and some right around it.
    let mut moment = || {
        Duration::from_millis(if number.is_multiple_of(3) {
            random.u64(1800..2200)
        } else {
            random.u64(0..200)
        })
    };
    let call = |pod: usize| {
        arrestor.gateways[pod]
            .acme(&session)
            .begin("payment_refund", json!({ "race": number }))
    };
    let mut first = call(number as usize % 3);
    let opened = eventually("the approval", async || {
        let opened = approvals_of(&admins[0], &session).await.pop();
        // A gateway refuses the call if a busy Flightdeck is slow to answer, and an agent then asks again.
        if opened.is_none() && first.is_finished() {
            first = call(number as usize % 3);
        }
        opened
    })
    .await;
    let id = opened["id"].as_str().unwrap();

    let routes = [
        format!("approvals/{id}/resolve?action=approve"),
        format!("approvals/{id}/resolve?action=deny"),
        format!("sessions/{session}/kill?workspace_id=acme"),
    ];
    let taking_part = routes
        .iter()
        .enumerate()
        .filter(|(bit, _)| number >> bit & 1 == 1);
    let acts = taking_part.flat_map(|(_, route)| admins.each_ref().map(|admin| (admin, route)));
    let acts = Vec::from_iter(acts.map(|act| (act, moment())))
        .into_iter()
        .map(async |((admin, route), delay)| {
            sleep(delay).await;
            let reply = admin.act(route).await;
            assert!(matches!(reply.status, 200 | 409), "{}", reply.text);
            match route.starts_with("approvals") {
                true => (reply.status == 200, None),
                false => (false, Some(claimed_by(admin, &session).await.len())),
            }
        });
    let retries = [0, 1, 2]
        .map(|pod| (pod, moment()))
        .map(async |(pod, delay)| {
            sleep(delay).await;
            call(pod).await.unwrap();
        });
    let (acted, ..) = tokio::join!(join_all(acts), join_all(retries), first);
    assert!(acted.iter().filter(|(has_decided, _)| *has_decided).count() <= 1);

    let claimed = claimed_by(&admins[0], &session).await;
    let runs = arrestor
        .upstream
        .calls()
        .iter()
        .filter(|call| call.headers["x-session-id"] == session)
        .count();
    assert!(
        runs <= claimed.len(),
        "{session} ran {runs} times on {claimed:#?}"
    );
    for claimed_at_kill in acted.into_iter().filter_map(|(_, claimed)| claimed) {
        assert_eq!(
            claimed.len(),
            claimed_at_kill,
            "{session} claimed after its kill"
        );
    }
    for approval in claimed {
        let is_released =
            approval["status"] == "timed_out" && approval["defaultAction"] == "approve";
        assert!(
            approval["status"] == "approved" || is_released,
            "{approval:#}"
        );
    }
}

#[tokio::test]
async fn an_approval_runs_at_most_once_never_when_denied_and_never_after_a_kill() {
    let settings =
        json!({ "approval.required-tools": "payment_refund", "approval.timeout-seconds": 2 });
    let mut arrestor = Deployment::with(Setup {
        gateways: 2,
        ..Setup::settings(settings)
    })
    .await;
    let (replica, internal_url) = spawn_flightdeck(&arrestor.postgres, &arrestor.secrets, None);
    let attached = arrestor.spawn_gateway("g3", &[("ARRESTOR_FLIGHTDECK", &internal_url)]);
    attached.await_status("/readyz", 200).await;
    arrestor.gateways.push(attached);
    let admins = [
        arrestor.admin.clone(),
        Admin::new(&replica.url, &arrestor.secrets["ARRESTOR_OWNER_TOKEN"]),
    ];

    for wave in Vec::from_iter(0..RACES).chunks(24) {
        join_all(wave.iter().map(|number| race(*number, &arrestor, &admins))).await;
        // Now a timeout releases its call too, and so takes part in the race to claim.
        let action = if wave[0] % 48 == 0 { "approve" } else { "deny" };
        arrestor
            .configure(json!({ "approval.default-action": action }))
            .await;
    }

    let listed = arrestor.admin.get("approvals?limit=1000").await.ok();
    let approvals = listed["items"].as_array().unwrap();
    for status in ["approved", "denied", "timed_out", "voided"] {
        assert!(
            approvals
                .iter()
                .any(|approval| approval["status"] == status),
            "no race ended as {status}"
        );
    }
    assert!(arrestor.upstream.count() > 0);
    arrestor.verified_events().await;
}
