//! Tests how approvers are read, how rules combine, and how votes are counted.

use serde_json::{Value, json};

use super::*;
use crate::call::{Call, Plane};
use crate::policy::{Facts, Policy, PolicySpec};

fn requirement(approvers: &[&str], quorum: u32) -> Requirement {
    let approvers = Vec::from_iter(approvers.iter().map(ToString::to_string));
    Requirement::of(&approvers, Some(quorum)).unwrap().unwrap()
}

fn voter(address: &str, group: &str) -> Voter {
    Voter {
        counts_as: vec![format!("user:{address}"), format!("group:{group}")],
        is_person: true,
        aliases: Aliases::of(address),
    }
}

fn read_rule(fields: Value) -> Result<PolicySpec, String> {
    let mut rule = json!({ "id": "refunds", "action": "require-approval" });
    for (name, value) in fields.as_object().unwrap() {
        rule[name] = value.clone();
    }
    let spec = serde_json::from_value(rule).map_err(|why| why.to_string())?;
    Policy::check(&spec)?;
    Ok(spec)
}

#[test]
fn approvers_are_read_as_people_type_them() {
    let expected = ["user:a@example.com", "group:CN=Finance Team,OU=EU"];
    for typed in [
        json!(expected),
        json!("user:a@example.com group:CN=Finance Team,OU=EU"),
        json!("User: A@Example.com, group:CN=Finance Team,OU=EU,"),
        json!("user:a@example.com\r\ngroup:CN=Finance Team,OU=EU\nuser:A@example.com"),
    ] {
        let rule = read_rule(json!({ "approvers": typed, "quorum": "2" })).unwrap();
        assert_eq!(rule.approvers, expected);
    }
}

#[test]
fn a_rule_that_could_mean_less_than_it_says_is_refused() {
    for (fields, words) in [
        (json!({ "approvers": [] }), "is empty"),
        (json!({ "approvers": null }), "is empty"),
        (json!({ "approvers": "a@example.com" }), "not user:EMAIL"),
        (
            json!({ "approvers": "user:*@example.com" }),
            "not user:EMAIL",
        ),
        (json!({ "approvers": "group:a, b" }), "not user:EMAIL"),
        (json!({ "approvers": [{ "group": "a" }] }), "no space"),
        (json!({ "quorum": null }), "`quorum`"),
        (json!({ "quorum": 0 }), "1 to 10"),
        (json!({ "quorum": 11 }), "1 to 10"),
        (json!({ "approvers": "token:a", "quorum": 2 }), "only 1"),
        (
            json!({ "action": "allow", "quorum": 2 }),
            "require-approval",
        ),
    ] {
        let error = read_rule(fields).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_later_stricter_rule_applies_even_if_it_cannot_be_evaluated() {
    let rules = [
        json!({ "id": "any" }),
        json!({ "id": "big", "when": "args.amount > 500", "quorum": 2 }),
    ];
    let policy = Policy::compile(&rules.map(|rule| read_rule(rule).unwrap())).unwrap();
    let call = Call::new(Plane::Mcp, "crm".into(), "refund".into(), Digest::default());
    for (arguments, needs_two) in [
        (r#"{"amount": 5}"#, false),
        (r#"{"amount": 900}"#, true),
        ("{}", true),
    ] {
        let ruling = policy.judge(Facts {
            call: &call,
            key_name: "agent",
            claims: None,
            caller: "",
            arguments,
            now: call.received_at,
        });
        assert!(ruling.denial.is_none());
        assert_eq!(ruling.hold.unwrap().contains("'big'"), needs_two);
        assert_eq!(!ruling.requirements.is_empty(), needs_two);
    }
}

#[test]
fn only_the_strictest_requirements_are_kept_in_any_order() {
    let strict = requirement(&["user:a@x.test", "user:b@x.test"], 2);
    let unrelated = requirement(&["group:security"], 1);
    let mut all = [
        requirement(&[], 2),
        requirement(&["user:a@x.test", "user:b@x.test", "token:c"], 1),
        strict.clone(),
        unrelated.clone(),
    ];
    for _ in 0..all.len() {
        all.rotate_left(1);
        let kept = Requirements::from_iter(all.clone());
        assert_eq!(kept.0, [unrelated.clone(), strict.clone()]);
        assert!(kept.cover(&Requirements::from_iter([strict.clone()])));
        assert!(!Requirements::from_iter([strict.clone()]).cover(&kept));
    }
}

#[test]
fn a_vote_counts_toward_each_requirement_that_names_its_voter() {
    let requirements = Requirements::from_iter([
        requirement(&["group:security"], 1),
        requirement(&["user:a@x.test", "user:b@x.test", "user:c@x.test"], 2),
    ]);
    let caller = Aliases::of("C@x.test");
    assert!(!requirements.admit(&voter("d@x.test", "sales")));

    let mut votes = vec![voter("a@x.test", "sales")];
    let progress = requirements.progress(&votes, &caller);
    let words = Vec::from_iter(progress.iter().map(Progress::in_words));
    assert_eq!(
        words,
        ["1 more of group:security", "1 more of user:b@x.test"]
    );

    votes.push(voter("b@x.test", "security"));
    let progress = requirements.progress(&votes, &caller);
    assert_eq!(Progress::missing_in(&progress), 0);
}
