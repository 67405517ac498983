//! Lists of a history that is too long to be read in order give what reading it all would give.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use chrono::TimeDelta;

use crate::harness::*;

/// More than the lists read in order, of calls and of sessions.
const CALLS: usize = 12_500;
const SESSIONS: usize = 2500;

/// Oldest first. The first few have what no later call has.
fn history() -> Vec<PastCall> {
    let start = ago(TimeDelta::days(2));
    let mut random = fastrand::Rng::with_seed(21);
    let mut calls = Vec::new();
    for number in 0..CALLS {
        // Several calls share each moment.
        let at = start + TimeDelta::seconds(number as i64 / 3);
        let session = random.usize(..SESSIONS);
        let mut call = PastCall::new(&format!("Ticket-{session}"), at);
        call.tool = format!("tool_{}", random.usize(..9));
        if session.is_multiple_of(50) {
            call.workspace_id = "globex";
        }
        match number {
            0..20 => call.tool = "wire_money".into(),
            20..30 => call.key_name = "intern",
            30..40 => call.session_id = "Überfall-7".into(),
            40 => call.outcome = None,
            _ if number % 400 == 0 => call.outcome = Some("error"),
            _ if number % 300 == 0 => call.dollars = Some(0.01 * random.u8(1..) as f64),
            _ => {}
        }
        calls.push(call);
    }
    calls
}

type Test<'a, T> = &'a dyn Fn(&T) -> bool;

async fn check_calls(arrestor: &Deployment, calls: &[PastCall]) {
    let old = &calls[100];
    let until = calls[25].at.format("%FT%T%.3fZ");
    let cases: [(String, Test<PastCall>); 13] = [
        ("tool_name=wire_money".into(), &|it| it.tool == "wire_money"),
        ("key_name=intern".into(), &|it| it.key_name == "intern"),
        ("outcome=error,running".into(), &|it| {
            it.outcome != Some("success")
        }),
        ("plane=llm".into(), &|it| it.dollars.is_some()),
        ("workspace_id=globex&tool_name=tool_3".into(), &|it| {
            it.workspace_id == "globex" && it.tool == "tool_3"
        }),
        (format!("server_id=crm&to={until}"), &|it| {
            it.at <= calls[25].at
        }),
        ("search=RE_MON".into(), &|it| it.tool == "wire_money"),
        ("search=üBERF".into(), &|it| it.session_id == "Überfall-7"),
        ("search=ket-123".into(), &|it| {
            it.session_id.contains("ket-123")
        }),
        ("search=intern&outcome=error".into(), &|_| false),
        ("search=nowhere".into(), &|_| false),
        (format!("search={}", old.id), &|it| it.id == old.id),
        (
            format!("search={}", &old.trace_id.simple().to_string()[..12]),
            &|it| it.id == old.id,
        ),
    ];
    for (filter, matches) in cases {
        let mut expected = Vec::from_iter(calls.iter().filter(|call| matches(call)));
        expected.sort_by_key(|call| Reverse((call.at, call.id)));
        let expected = Vec::from_iter(expected.iter().map(|call| json!(call.id)));
        let listed = arrestor
            .all_pages(&format!("calls?limit=16&{filter}"))
            .await;
        let listed = Vec::from_iter(listed.iter().map(|call| call["id"].clone()));
        assert_eq!(listed, expected, "{filter}");
    }
}

/// The calls of one session.
type Session<'a> = Vec<&'a PastCall>;

async fn check_sessions(arrestor: &Deployment, calls: &[PastCall]) {
    let mut sessions: BTreeMap<_, Session> = BTreeMap::new();
    for call in calls {
        let name = (call.session_id.as_str(), call.workspace_id);
        sessions.entry(name).or_default().push(call);
    }
    let amount = |sort: &str, calls: &Session| -> i64 {
        let each = calls.iter().map(|call| match sort {
            "lastSeen" => call.at.timestamp_millis(),
            "errors" => i64::from(call.outcome == Some("error")),
            "cost" => (call.dollars.unwrap_or(0.0) * 100.0).round() as i64,
            _ => 1,
        });
        if sort == "lastSeen" {
            each.max().unwrap()
        } else {
            each.sum()
        }
    };
    let cases: [(&str, Test<Session>); 7] = [
        ("", &|_| true),
        ("search=TICKET", &|it| {
            it[0].session_id.starts_with("Ticket")
        }),
        ("search=et-12", &|it| it[0].session_id.contains("et-12")),
        ("search=77", &|it| it[0].session_id.contains("77")),
        ("key_name=intern", &|it| {
            it.iter().any(|call| call.key_name == "intern")
        }),
        ("plane=llm", &|it| {
            it.iter().any(|call| call.dollars.is_some())
        }),
        ("workspace_id=globex", &|it| it[0].workspace_id == "globex"),
    ];
    for sort in ["lastSeen", "calls", "errors", "cost"] {
        for (filter, matches) in cases {
            let mut expected = Vec::from_iter(sessions.iter().filter(|(_, calls)| matches(calls)));
            expected.sort_by_key(|(name, calls)| Reverse((amount(sort, calls), **name)));
            let expected = Vec::from_iter(expected.iter().take(30).map(|(name, _)| json!(name)));

            let mut listed = Vec::new();
            let mut cursor = Some(String::new());
            while let Some(after) = cursor.filter(|_| listed.len() < 30) {
                let route = format!("sessions?limit=15&sort={sort}&cursor={after}&{filter}");
                let page = arrestor.admin.get(&route).await.ok();
                for session in page["items"].as_array().unwrap() {
                    listed.push(json!([session["sessionId"], session["workspaceId"]]));
                }
                cursor = page["nextCursor"].as_str().map(Into::into);
            }
            assert_eq!(listed, expected, "{sort} {filter}");
        }
    }
}

#[tokio::test]
async fn every_filter_finds_what_is_far_back() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let mut calls = history();
    arrestor.ship(&calls).await;
    let left_to_do = "SELECT (SELECT count(*) FROM unprojected_blocks)
        + (SELECT count(*) FROM session_index WHERE last_seen IS NULL)";
    arrestor.await_count(left_to_do, 0).await;

    // An idle session that calls again must not be listed by what was indexed of it.
    let now = ago(TimeDelta::zero());
    let resumed = Vec::from_iter((0..20).map(|_| PastCall::new("Ticket-1", now)));
    arrestor.ship(&resumed).await;
    calls.extend(resumed);
    check_calls(&arrestor, &calls).await;
    check_sessions(&arrestor, &calls).await;

    arrestor.admin.kill("Ticket-2").await;
    let running = ["Ticket-1", &calls[40].session_id];
    for (state, expected) in [("killed", &["Ticket-2"][..]), ("running", &running)] {
        let listed = arrestor.all_pages(&format!("sessions?state={state}")).await;
        let listed = Vec::from_iter(listed.iter().map(|it| it["sessionId"].as_str().unwrap()));
        assert_eq!(listed, expected);
    }
}
