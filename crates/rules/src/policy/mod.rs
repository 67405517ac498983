//! A workspace's one ordered list of rules, for all planes.

mod condition;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use condition::{Condition, Parsed};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use wildmatch::WildMatch;

use crate::call::{Call, Plane};
use crate::fleet::check_id;
use crate::refusal::{Cause, Refusal};
use crate::settings::value::{choice, list};
use crate::text::excerpt;

const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicySpec {
    pub id: String,
    #[serde(
        default,
        deserialize_with = "list",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub planes: Vec<String>,
    #[serde(
        default,
        deserialize_with = "list",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub tools: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when: Option<String>,
    pub action: Action,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(default)]
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Allow,
    Deny,
    RequireApproval,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Observe,
}

impl<'de> Deserialize<'de> for Action {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let actions = [
            ("allow", Self::Allow),
            ("deny", Self::Deny),
            ("require-approval", Self::RequireApproval),
        ];
        choice(&mut Value::deserialize(input)?, &actions)
            .map_err(|why| serde::de::Error::custom(format!("`action` {why}")))
    }
}

impl<'de> Deserialize<'de> for Mode {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        choice(
            &mut Value::deserialize(input)?,
            &[("enforce", Self::Enforce), ("observe", Self::Observe)],
        )
        .map_err(|why| serde::de::Error::custom(format!("`mode` {why}")))
    }
}

type Variables = Result<Vec<&'static str>, String>;

/// The variables that a rule's `when` reads, or why it does not compile.
///
/// The answers are remembered, because every gateway's every configuration asks about every rule.
pub(crate) fn variables_in(condition: &str) -> Variables {
    const MAX_REMEMBERED: usize = 10_000;
    static REMEMBERED: Mutex<BTreeMap<String, Variables>> = Mutex::new(BTreeMap::new());

    let mut remembered = REMEMBERED.lock().unwrap_or_else(PoisonError::into_inner);
    if remembered.len() > MAX_REMEMBERED {
        remembered.clear();
    }
    let compile = || Condition::compile(condition).map(|compiled| compiled.variables());
    remembered
        .entry(condition.to_owned())
        .or_insert_with(compile)
        .clone()
}

struct Rule {
    spec: PolicySpec,
    planes: Vec<Plane>,
    operations: Vec<WildMatch>,
    when: Option<Condition>,
}

#[derive(Default)]
pub struct Policy(Vec<Rule>);

/// A call as a rule sees it.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub call: &'a Call,
    pub key_name: &'a str,
    /// The agent that makes the call, if that is known.
    pub caller: &'a str,
    pub arguments: &'a str,
    pub now: crate::Time,
}

#[derive(Default)]
pub struct Ruling {
    pub denial: Option<Refusal>,
    /// The rule that holds the call, in the words that a reviewer sees.
    pub hold: Option<String>,
    /// What rules that only observe would have done.
    pub observed: Vec<String>,
}

impl Rule {
    fn compile(spec: &PolicySpec) -> Result<Self, String> {
        check_id(&spec.id)?;
        if spec
            .message
            .as_ref()
            .is_some_and(|text| text.chars().count() > MAX_MESSAGE_CHARS || text.contains('\0'))
        {
            return Err(format!(
                "`message` is up to {MAX_MESSAGE_CHARS} characters of text"
            ));
        }
        if let Some(glob) = spec.tools.iter().find(|glob| glob.contains("::")) {
            return Err(format!(
                "`tools` has {glob:?}: give the bare name, and test `server` in `when`"
            ));
        }
        let planes = match (spec.planes.is_empty(), spec.tools.is_empty()) {
            (true, true) => Plane::ALL.into(),
            // Only a rule that names their plane applies its `tools` to models or skills.
            (true, false) => vec![Plane::Mcp],
            _ => spec
                .planes
                .iter()
                .cloned()
                .map(Plane::try_from)
                .collect::<Result<_, _>>()?,
        };
        Ok(Self {
            planes,
            operations: spec.tools.iter().map(|glob| WildMatch::new(glob)).collect(),
            when: spec
                .when
                .as_deref()
                .map(Condition::compile)
                .transpose()
                .map_err(|why| format!("`when`: {why}"))?,
            spec: spec.clone(),
        })
    }

    /// The action and its reason, if the rule matches. A rule that cannot be evaluated denies.
    fn apply<'a>(
        &self,
        facts: Facts<'a>,
        parsed: &Parsed<'a>,
        operation: &str,
    ) -> Option<(Action, String)> {
        let is_chosen = self.operations.is_empty()
            || self.operations.iter().any(|glob| glob.matches(operation));
        if !self.planes.contains(&facts.call.plane) || !is_chosen {
            return None;
        }
        let (
            PolicySpec {
                id,
                action,
                message,
                ..
            },
            label,
        ) = (&self.spec, || facts.call.label());
        let holds = self
            .when
            .as_ref()
            .map_or(Ok(true), |when| when.holds(facts, parsed, operation));
        let reason = match (holds, action) {
            (Ok(false), _) => return None,
            (Err(why), _) => {
                let reason = format!(
                    "Policy '{id}' cannot judge the call to {}: {}",
                    label(),
                    excerpt(&why)
                );
                return Some((Action::Deny, reason));
            }
            (_, Action::Allow) => format!("Policy '{id}' allows the call"),
            (_, Action::Deny) => format!("Policy '{id}' denies the call to {}", label()),
            (_, Action::RequireApproval) => format!("Policy '{id}' requires approval"),
        };
        Some((
            *action,
            message
                .as_ref()
                .map(|message| format!("{reason}: {message}"))
                .unwrap_or(reason),
        ))
    }
}

impl Policy {
    pub fn check(spec: &PolicySpec) -> Result<(), String> {
        Rule::compile(spec).map(drop)
    }

    pub fn compile(specs: &[PolicySpec]) -> Result<Self, String> {
        let compile = |spec: &PolicySpec| {
            Rule::compile(spec).map_err(|why| format!("policy `{}`: {why}", spec.id))
        };
        specs
            .iter()
            .map(compile)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn depends_on_skill(&self) -> bool {
        let asks = |rule: &Rule| {
            !rule.operations.is_empty()
                || rule.when.as_ref().is_some_and(|when| when.reads("skill"))
        };
        self.0
            .iter()
            .any(|rule| rule.planes.contains(&Plane::A2a) && asks(rule))
    }

    /// For each operation that the call may be, the first match decides. The strictest of those stands.
    pub fn judge(&self, facts: Facts) -> Ruling {
        let (mut ruling, parsed) = (Ruling::default(), Parsed::new());
        for operation in facts.call.operations() {
            for rule in &self.0 {
                let Some((action, reason)) = rule.apply(facts, &parsed, operation) else {
                    continue;
                };
                match (rule.spec.mode, action) {
                    (Mode::Observe, _) => {
                        ruling
                            .observed
                            .extend((!ruling.observed.contains(&reason)).then_some(reason));
                        continue;
                    }
                    (_, Action::Deny) => ruling.denial = Some(Cause::PolicyDenied.saying(reason)),
                    (_, Action::RequireApproval) => ruling.hold = Some(reason),
                    (_, Action::Allow) => {}
                }
                break;
            }
        }
        ruling
    }
}
