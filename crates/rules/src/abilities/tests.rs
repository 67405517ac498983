//! Tests that this build states its abilities truly, and that fitting never weakens a rule.

use serde_json::{Map, json};

use super::*;
use crate::Time;
use crate::call::{Call, Plane};
use crate::configuration::{Configuration, Workspace};
use crate::digest::Digest;
use crate::policy::{Action, Facts, Mode, Policy, PolicySpec, variables_in};
use crate::revocations::Entry;
use crate::settings::{InstallSettings, WorkspaceSettings};
use crate::upstream::Api;
use crate::usage::Price;

const NONSENSE: &str = "nonsense";

/// The choices that an error about a wrong one lists.
fn choices_in(error: impl ToString) -> Vec<String> {
    let error = error.to_string();
    let listed = ["one of ", "choose from "]
        .iter()
        .find_map(|words| Some(error.split_once(words)?.1));
    let Some(listed) = listed else {
        return Vec::new();
    };
    let listed = listed.split(", not ").next().unwrap_or_default();
    listed
        .split(", ")
        .map(|choice| choice.trim_matches('`').to_owned())
        .collect()
}

fn choices_of<T: serde::de::DeserializeOwned>(wrong: Value) -> Vec<String> {
    choices_in(serde_json::from_value::<T>(wrong).err().unwrap())
}

/// Every field that the configuration's types write.
fn fields_of_the_configuration() -> Vec<String> {
    let upstream = json!({
        "plane": "llm", "id": "", "url": "", "headers": {}, "confined": false,
        "offer": { "api": "openai", "models": [], "prices": {} },
    });
    let key = json!({ "name": "", "digest": Digest::default() });
    let workspace =
        json!({ "id": "", "settings": {}, "keys": [key], "upstreams": [upstream], "policies": [] });
    let read: Configuration = serde_json::from_value(json!({
        "deployment": uuid::Uuid::nil(), "epoch": 1, "version": 1,
        "settings": {}, "sealingKeys": "",
        "workspaces": [workspace],
    }))
    .unwrap();
    let written = json!(read);
    let objects = [
        ("configuration", &written),
        ("workspace", &written["workspaces"][0]),
        ("key", &written["workspaces"][0]["keys"][0]),
        ("upstream", &written["workspaces"][0]["upstreams"][0]),
        ("offer", &written["workspaces"][0]["upstreams"][0]["offer"]),
        (
            "policy",
            &json!(schemars::schema_for!(PolicySpec))["properties"],
        ),
        ("price", &json!(schemars::schema_for!(Price))["properties"]),
    ];
    let mut fields = Vec::new();
    for (kind, object) in objects {
        for field in object.as_object().unwrap().keys() {
            fields.push(format!("{kind}.{field}"));
        }
    }
    fields
}

#[test]
fn this_build_states_exactly_what_it_can_read() {
    let names = |planes: &[Plane]| Vec::from_iter(planes.iter().map(|plane| plane.name().into()));
    let mut choices = vec![
        (
            "policy.action".to_owned(),
            choices_of::<Action>(json!(NONSENSE)),
        ),
        (
            "policy.mode".to_owned(),
            choices_of::<Mode>(json!(NONSENSE)),
        ),
        ("policy.planes".to_owned(), names(&Plane::ALL)),
        ("upstream.plane".to_owned(), names(&Plane::WITH_UPSTREAMS)),
        ("offer.api".to_owned(), choices_of::<Api>(json!(NONSENSE))),
        (
            "stop".to_owned(),
            choices_of::<Entry>(json!({ "kind": NONSENSE })),
        ),
        (
            "variable".to_owned(),
            choices_in(variables_in(NONSENSE).unwrap_err()),
        ),
    ];
    for key in InstallSettings::keys() {
        let refusal = InstallSettings::read(&Map::from_iter([(key.into(), NONSENSE.into())])).err();
        choices.push((
            format!("setting.{key}"),
            refusal.map(choices_in).unwrap_or_default(),
        ));
    }
    for key in WorkspaceSettings::keys() {
        let refusal =
            WorkspaceSettings::read(&Map::from_iter([(key.into(), NONSENSE.into())])).err();
        choices.push((
            format!("setting.{key}"),
            refusal.map(choices_in).unwrap_or_default(),
        ));
    }

    let mut readable = BTreeSet::from_iter(fields_of_the_configuration());
    for (field, values) in choices {
        readable.extend(values.iter().map(|value| format!("{field}={value}")));
        readable.insert(field);
    }
    // A pause is an entry of the kind `session`.
    readable.insert(PAUSES.into());
    let differences = Vec::from_iter(readable.symmetric_difference(&Abilities::own().0));
    assert!(
        differences.is_empty(),
        "`ADDED` must list these, or this build must read them: {differences:?}"
    );
}

/// A workspace after it was fitted for a gateway, and the gaps in it.
struct Fitted {
    workspace: Workspace,
    gaps: String,
}

impl Fitted {
    fn new(lacking: &[&str], parts: Value, stops: &[Stop]) -> Self {
        let mut abilities = Abilities::own().clone();
        abilities.0.retain(|name| !lacking.contains(&name.as_str()));
        let mut workspace =
            json!({ "id": "acme", "settings": {}, "keys": [], "upstreams": [], "policies": [] });
        workspace
            .as_object_mut()
            .unwrap()
            .extend(parts.as_object().unwrap().clone());
        let mut configuration = Map::from_iter([("workspaces".into(), json!([workspace]))]);
        let gaps = fit(&mut configuration, &abilities, stops);
        Self {
            workspace: serde_json::from_value(configuration["workspaces"][0].take()).unwrap(),
            gaps: Vec::from_iter(gaps.iter().map(Gap::to_string)).join("\n"),
        }
    }

    fn denies(&self, plane: Plane, operation: &str, key_name: &str, second: i64) -> bool {
        let call = Call::new(plane, "crm".into(), operation.into(), Digest::default());
        let now = Time::from_timestamp(second, 0).unwrap();
        let facts = Facts {
            call: &call,
            key_name,
            claims: None,
            caller: "",
            arguments: "{}",
            now,
        };
        Policy::compile(&self.workspace.policies)
            .unwrap()
            .judge(facts)
            .denial
            .is_some()
    }

    fn denies_tool(&self, tool: &str) -> bool {
        self.denies(Plane::Mcp, tool, "agent", 0)
    }
}

#[test]
fn what_a_gateway_understands_is_left_alone() {
    let rule = json!({
        "id": "r", "planes": ["MCP"], "when": "tool == 'x'", "action": "require-approval",
    });
    let parts =
        json!({ "settings": { "pii.types": ["Email"] }, "policies": [rule], "issuers": [] });
    let fitted = Fitted::new(&[], parts, &[]);
    assert_eq!(fitted.gaps, "");
    assert_eq!(fitted.workspace.settings.len(), 1);
    assert_eq!(fitted.workspace.policies[0].action, Action::RequireApproval);
}

#[test]
fn an_unknown_control_is_named_and_its_value_is_not() {
    let offer = |api| {
        json!({
            "api": api,
            "models": ["*"],
            "prices": { "*": { "input": 1, "cache-write-1h": 2 } },
        })
    };
    let provider = |api| {
        json!({
            "plane": "llm", "id": api, "url": "", "headers": {}, "confined": false,
            "offer": offer(api), "auth": "hunter2",
        })
    };
    let parts = json!({
        "settings": { "pii.action": "mask", "capture.prompts": "all", "budget.daily-usd": 5 },
        "keys": [{ "name": "agent", "digest": Digest::default(), "quota": { "daily-usd": 1 } }],
        "upstreams": [provider("gemini"), provider("openai")],
    });
    let lacking = [
        "setting.pii.action=mask",
        "offer.api=gemini",
        "price.cache-write-1h",
    ];
    let fitted = Fitted::new(&lacking, parts, &[]);
    assert_eq!(
        json!(fitted.workspace.settings),
        json!({ "budget.daily-usd": 5, "pii.action": "redact" })
    );
    assert_eq!(
        Vec::from_iter(
            fitted
                .workspace
                .upstreams
                .iter()
                .map(|upstream| &upstream.id)
        ),
        ["openai"]
    );
    assert!(!fitted.denies_tool("lookup"));
    for named in [
        "mask",
        "capture.prompts",
        "`quota` of key",
        "`gemini` is not served",
        "cache-write-1h",
    ] {
        assert!(fitted.gaps.contains(named), "{named} in {}", fitted.gaps);
    }
    assert!(!fitted.gaps.contains("hunter2"));
}

#[test]
fn a_rule_that_would_be_misread_denies_what_it_might_match() {
    let refunds = |changes: Value| {
        let mut rule =
            json!({ "id": "refunds", "tools": ["refund"], "action": "require-approval" });
        rule.as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        let lacking = [
            "variable=skill",
            "variable=command",
            "policy.planes=local",
            "policy.approvers",
            "policy.quorum",
        ];
        Fitted::new(&lacking, json!({ "policies": [rule] }), &[])
    };
    for changes in [
        json!({ "quorum": 2 }),
        json!({ "approvers": ["group:finance"] }),
        json!({ "action": "escalate" }),
        json!({ "mode": "sample" }),
        json!({ "when": "command == 'rm'" }),
        json!({ "when": "skill == 'x'" }),
    ] {
        let fitted = refunds(changes.clone());
        assert!(
            fitted.denies_tool("refund") && !fitted.denies_tool("lookup"),
            "{changes}"
        );
        assert!(
            fitted.gaps.contains("policy `refunds` denies"),
            "{}",
            fitted.gaps
        );
    }
    assert!(refunds(json!({ "planes": ["local"] })).denies(Plane::Llm, "gpt", "agent", 0));
    for harmless in [
        json!({ "quorum": 2, "mode": "observe" }),
        json!({ "quorum": 2, "action": "allow" }),
    ] {
        assert_eq!(refunds(harmless).workspace.policies, []);
    }
}

#[test]
fn an_approval_that_cannot_be_required_denies_even_what_a_rule_allows() {
    let parts = json!({
        "settings": { "approval.required-tools": ["refund"] },
        "policies": [{ "id": "all", "action": "allow" }],
    });
    assert!(Fitted::new(&["setting.approval.required-tools"], parts, &[]).denies_tool("refund"));
}

#[test]
fn a_stop_of_an_unknown_kind_denies_its_caller_until_it_ends() {
    let name = r#"it's "odd" \ é"#;
    let stop = |workspace_id: &str, key_name: Option<&str>| Stop {
        kind: "pause".into(),
        workspace_id: workspace_id.into(),
        key_name: key_name.map(Into::into),
        ends_at: Time::from_timestamp(100, 0),
    };
    let fitted = Fitted::new(
        &[],
        json!({}),
        &[stop("acme", Some(name)), stop("globex", None)],
    );
    for plane in Plane::ALL {
        assert!(fitted.denies(plane, "x", name, 99));
        assert!(!fitted.denies(plane, "x", name, 100));
        assert!(!fitted.denies(plane, "x", "other", 99));
    }
    assert!(Fitted::new(&[], json!({}), &[stop("acme", None)]).denies_tool("lookup"));
}

#[test]
fn a_gateway_without_the_local_plane_denies_model_calls_if_a_rule_would_stop_a_local_one() {
    let denies_model_calls = |mode: &str, settings: Value, policies: Value| {
        let mut parts = json!({ "settings": settings, "policies": policies });
        parts["settings"]["local-tools.mode"] = mode.into();
        let fitted = Fitted::new(&["setting.local-tools.mode"], parts, &[]);
        assert!(!fitted.denies_tool("lookup"));
        fitted.denies(Plane::Llm, "gpt", "agent", 0)
    };
    let held = json!({ "approval.required-tools": ["Bash"] });
    let denied = json!([{ "id": "r", "tools": ["Bash"], "action": "deny" }]);
    assert!(denies_model_calls("enforce", held.clone(), json!([])));
    assert!(denies_model_calls("enforce", json!({}), denied.clone()));
    assert!(!denies_model_calls("enforce", json!({}), json!([])));
    assert!(!denies_model_calls("observe", held, denied));
}

#[test]
fn an_earlier_hold_does_not_hide_the_denial_that_stands_for_a_quorum() {
    let policies = json!([
        { "id": "any", "action": "require-approval" },
        { "id": "two", "tools": ["refund"], "action": "require-approval", "quorum": 2 },
    ]);
    let fitted = Fitted::new(&["policy.quorum"], json!({ "policies": policies }), &[]);
    assert!(fitted.denies_tool("refund") && !fitted.denies_tool("lookup"));
}

#[test]
fn a_gateway_that_knows_of_no_renewals_gets_the_token_as_a_header() {
    let upstream = json!({
        "plane": "mcp", "id": "crm", "url": "", "headers": {}, "confined": false,
        "accessToken": { "value": "abc" },
    });
    let lacking = ["upstream.accessToken"];
    let fitted = Fitted::new(&lacking, json!({ "upstreams": [upstream] }), &[]);
    let headers = &fitted.workspace.upstreams[0].headers;
    assert_eq!(headers["authorization"], "Bearer abc");
    assert_eq!(fitted.gaps, "");
}
