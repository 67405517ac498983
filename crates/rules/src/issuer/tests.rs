//! Tests of what an issuer may be, and of which claims it accepts.

use super::*;
use crate::Time;

/// An issuer with these further lines of YAML, or why it is refused.
fn issuer(lines: &str) -> Result<IssuerSpec, String> {
    let mut fields = json!({ "id": "corp", "issuer": "https://login.example", "audience": "gw" });
    let changes: Map<String, Value> = crate::yaml::parse(lines.as_bytes()).unwrap();
    fields.as_object_mut().unwrap().extend(changes);
    let spec: IssuerSpec = serde_json::from_value(fields).map_err(|why| why.to_string())?;
    spec.check().map(|()| spec)
}

fn claims(json: Value) -> Claims {
    serde_json::from_value(json).unwrap()
}

#[test]
fn an_issuer_that_is_unsafe_or_mistyped_is_refused_with_the_cause() {
    for (lines, cause) in [
        ("issuer: http://login.example", "https://"),
        ("issuer: http://localhost.example", "https://"),
        ("issuer: login.example", "invalid"),
        (
            "issuer: https://a.example/.well-known/openid-configuration",
            "`iss`",
        ),
        ("jwks-url: http://10.0.0.1/keys", "`jwks-url`"),
        ("audience: ''", "`audience` is empty"),
        ("audience: ${AUDIENCE}", "no variable"),
        ("id: 'a:b'", "an id is"),
        ("require:", "`require` is blank"),
        ("require: {groups: }", "needs a value"),
        ("require: {groups: []}", "needs a value"),
        ("require: {groups: {}}", "needs a value"),
        ("require: {sub: 'repo:acme/*'}", "exact values"),
        ("require: {team: “billing”}", "plain quotes"),
    ] {
        let error = issuer(lines).unwrap_err();
        assert!(error.contains(cause), "{lines}: {error}");
    }
    for lines in [
        "issuer: http://127.0.0.1:1",
        "issuer: 'http://[::1]/a'",
        "audience: 12345",
    ] {
        issuer(lines).unwrap();
    }
}

#[test]
fn required_claims_hold_one_of_their_values() {
    let spec = issuer(
        "require: {groups: [a, b], project_id: 7, scope: mcp, kubernetes.io: {namespace: billing}}",
    )
    .unwrap();
    let good = claims(json!({
        "sub": "alice", "groups": ["c", "b"], "project_id": "7", "scope": "openid mcp",
        "kubernetes.io": { "namespace": "billing", "pod": {} },
    }));
    assert_eq!(spec.caller_of(&good).unwrap(), "corp:alice");

    for (claim, wrong) in [
        ("groups", json!(["c"])),
        ("groups", json!("a b")),
        ("groups", json!(null)),
        ("project_id", json!(" 7")),
        ("scope", json!("mcp.read")),
        ("kubernetes.io", json!({ "namespace": "other" })),
        ("kubernetes.io", json!("billing")),
    ] {
        let mut bad = good.clone();
        bad.insert(claim.into(), wrong);
        let error = spec.caller_of(&bad).unwrap_err();
        assert!(
            error.contains(claim) && !error.contains("billing"),
            "{error}"
        );
    }
}

#[test]
fn a_caller_needs_a_name_that_is_its_own() {
    let spec = issuer("name-claim: email").unwrap();
    let caller = |json| spec.caller_of(&claims(json));
    assert_eq!(
        caller(json!({ "email": "a@b.example" })).unwrap(),
        "corp:a@b.example"
    );
    for bad in [
        json!({ "sub": "a" }),
        json!({ "email": "" }),
        json!({ "email": "a\nb" }),
        json!({ "email": "a " }),
        json!({ "email": "a".repeat(MAX_CALLER_BYTES) }),
        json!({ "email": "a@b.example", "email_verified": false }),
    ] {
        assert!(caller(bad.clone()).is_err(), "{bad}");
    }
}

#[test]
fn an_audience_is_exact_but_for_the_slash_that_ends_a_url() {
    let spec = issuer("audience: [gw, 'https://gw.example']").unwrap();
    let accepts = |audience| spec.is_audience_of(&claims(json!({ "aud": audience })));
    assert!(accepts(json!(["other", "gw"])));
    assert!(accepts(json!("https://gw.example/")));
    for other in [
        json!("gw/"),
        json!("https://gw.example/x"),
        json!([]),
        json!(null),
    ] {
        assert!(!accepts(other));
    }
}

#[test]
fn a_token_is_valid_from_a_minute_before_its_start_until_its_expiry() {
    let now = Time::from_timestamp(1000, 0).unwrap();
    let check = |json| check_times(&claims(json), now);
    assert!(check(json!({ "exp": 1000.5, "nbf": 1060 })).is_ok());
    for (bad, cause) in [
        (json!({}), "no expiry"),
        (json!({ "exp": 1000 }), "expired at 1970-01-01T00:16:40Z"),
        (json!({ "exp": "2000" }), "no time"),
        (json!({ "exp": 2000, "nbf": 1061 }), "not valid yet"),
    ] {
        assert!(check(bad).unwrap_err().contains(cause), "{cause}");
    }
}

#[test]
fn variables_in_a_list_are_left_for_apply_to_expand() {
    let written =
        json!({ "id": "corp", "issuer": "x", "audience": "${URL}", "scopes": ["a", "${B}"] });
    let spec: IssuerSpec = serde_json::from_value(written.clone()).unwrap();
    assert_eq!(json!(spec), written);
}
