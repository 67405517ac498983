//! Tests of policy rules and their conditions.

use serde_json::json;

use super::*;
use crate::digest::Digest;

fn judge(rules: Value, plane: Plane, arguments: &str) -> Ruling {
    let specs: Vec<PolicySpec> = serde_json::from_value(rules).unwrap();
    let policy = Policy::compile(&specs).unwrap();
    let call = Call::new(plane, "crm".into(), "refund".into(), Digest::default());
    let now = "2026-03-01T22:00:00Z".parse().unwrap();
    policy.judge(Facts {
        call: &call,
        key_name: "triage",
        claims: None,
        caller: "",
        arguments,
        now,
    })
}

/// The outcome of a condition: true, false, or why it has none.
fn outcome(when: &str, arguments: &str) -> String {
    let ruling = judge(
        json!([{ "id": "r", "when": when, "action": "require-approval" }]),
        Plane::Mcp,
        arguments,
    );
    match ruling.denial {
        Some(denial) => denial.message,
        None => ruling.hold.is_some().to_string(),
    }
}

#[test]
fn a_number_means_the_same_however_it_is_written() {
    for amount in ["300", "300.0", "3e2", "99999999999999999999999", "1e999"] {
        for when in [
            "args.amount * 2 > 500",
            "args.amount + 0.5 > 300",
            "args['amount'] / 2 - 1 >= 149.0",
        ] {
            assert_eq!(
                outcome(when, &format!(r#"{{"amount":{amount}}}"#)),
                "true",
                "{when} on {amount}"
            );
        }
    }
    assert_eq!(
        outcome(
            "args.amount == 300 && args.amount in [300] && args.amount % 7 == 6",
            r#"{"amount":300.0}"#
        ),
        "true"
    );
    assert_eq!(outcome("args.amount > 500", r#"{"amount":-1}"#), "false");
}

#[test]
fn conditions_see_the_call_and_the_standard_library() {
    let arguments = r#"{"to":"a\u0040example.com","items":[{"n":1},{"n":7}],"ok":true,"no":null}"#;
    for when in [
        "plane == 'mcp' && key == 'triage' && server + '/' + tool == 'crm/refund' \
         && model == '' && session == ''",
        "args.to.matches('@example[.]com$') && matches(tool, '^ref') && !tool.matches(server)",
        "args.items.exists(item, item.n > 5) && size(args) == 4 \
         && !has(args.other) && args.ok && args.no == null",
        "now.getHours('Europe/Berlin') == 23 && now - duration('1h') < now \
         && type(args.to) == string",
    ] {
        assert_eq!(outcome(when, arguments), "true", "{when}");
    }
}

#[test]
fn a_condition_that_cannot_be_evaluated_denies_and_quotes_no_value() {
    for (arguments, words) in [
        ("{}", "there is no `amount`"),
        (r#"{"amount":"a secret"}"#, "not of the type"),
        (r#"{"amount":1,"Amount":900}"#, "letter case"),
    ] {
        let denial = outcome("args.amount > 500", arguments);
        assert!(
            denial.contains(words) && !denial.contains("secret"),
            "{denial}"
        );
    }
}

#[test]
fn a_mistake_is_refused_with_its_position() {
    let nested = format!("{}1{}", "[".repeat(900), "]".repeat(900));
    for (when, words) in [
        (
            "true &&\n  arg.amount > 1",
            "line 2, column 3: `arg` is not one of",
        ),
        ("args.amount >", "line 1, column 14"),
        ("tool.startswith('a')", "no function `startswith`"),
        ("tool.matches('(')", "unclosed group"),
        ("[1].all(x, true) && x", "`x` is not one of"),
        (&nested, "line 1"),
        (&("1+".repeat(900) + "1"), "line 1"),
    ] {
        let spec =
            serde_json::from_value(json!({ "id": "r", "when": when, "action": "deny" })).unwrap();
        let mistake = Policy::check(&spec).unwrap_err();
        assert!(mistake.contains(words), "{mistake}");
    }
}

#[test]
fn the_first_enforced_match_wins_and_tools_mean_tools_unless_a_plane_is_named() {
    let rules = json!([
        { "id": "watch", "action": "deny", "mode": "observe" },
        { "id": "tools", "tools": "ref*", "action": "allow" },
        { "id": "skills", "planes": "a2a", "tools": ["ref*"], "action": "require-approval" },
        { "id": "rest", "action": "DENY", "message": "ask first" },
    ]);
    let [tool, model, hop, local] = Plane::ALL.map(|plane| judge(rules.clone(), plane, "{}"));
    assert!(local.denial.is_none() && local.hold.is_none());
    assert!(tool.denial.is_none() && tool.hold.is_none() && tool.observed.len() == 1);
    assert!(hop.denial.is_none() && hop.hold.is_some());
    assert_eq!(
        model.denial.unwrap().message,
        "Policy 'rest' denies the call to 'crm::refund': ask first"
    );
}

#[test]
fn each_rule_sees_the_arguments_that_it_names() {
    let rules = json!([
        { "id": "large", "when": "args.amount > 500", "action": "require-approval" },
        { "id": "abroad", "when": "args.country != 'DE'", "action": "deny" },
    ]);
    let denial = judge(rules, Plane::Mcp, r#"{"amount":5,"country":"FR"}"#)
        .denial
        .unwrap();
    assert!(
        denial.message.contains("'abroad' denies"),
        "{}",
        denial.message
    );
}

fn list_of(count: usize) -> Value {
    (0..count)
        .map(|number| json!(format!("user{number}@example.com")))
        .collect()
}

#[test]
fn work_that_grows_with_the_arguments_stays_within_the_limit() {
    let addresses = list_of(50_000);
    let names = addresses
        .as_array()
        .unwrap()
        .iter()
        .filter_map(Value::as_str);
    let known: BTreeMap<&str, bool> = names.map(|name| (name, true)).collect();
    let arguments = json!({ "to": addresses, "known": known }).to_string();
    for when in [
        "size(args.to.filter(to, to.endsWith('example.com'))) == 50000",
        "args.to.map(to, to + '!')[49999].endsWith('!')",
        "args.to.all(to, ['^x', '^user'].exists(pattern, to.matches(pattern)))",
        "args.to.exists_one(to, to.startsWith('user7@'))",
        "args.to.all(to, to in args.known && args.known[to] && size(args.to) > 1)",
    ] {
        assert_eq!(outcome(when, &arguments), "true", "{when}");
    }
}

#[test]
fn a_rule_that_would_take_too_long_denies_the_call_even_inside_an_or() {
    let arguments = json!({ "to": list_of(3000), "text": "x".repeat(1 << 20) }).to_string();
    for when in [
        "args.to.all(to, to in args.to)",
        "args.to.all(a, args.to.exists(b, a == b))",
        "size(args.to.map(to, args.text)) > 0",
        "args.to.exists(pattern, 'nobody'.matches(pattern))",
        "args.to.all(to, to in args.to) || true",
    ] {
        assert!(
            outcome(when, &arguments).ends_with("over 2000000 steps on these arguments"),
            "{when}"
        );
    }

    let huge = json!({ "small": 1, "numbers": vec![0; 500_000] }).to_string();
    assert!(outcome("size(args.numbers) > 0", &huge).contains("2000000 steps"));
    assert_eq!(outcome("args.small == 1", &huge), "true");
}
