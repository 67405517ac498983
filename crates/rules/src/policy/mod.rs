//! A workspace's one ordered list of rules, for all planes.

mod condition;
mod cost;
mod spec;
#[cfg(test)]
mod tests;
pub mod trial;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use condition::{Condition, ParsedArguments};
use serde_json::{Map, Value};
pub use spec::{Action, Mode, PolicySpec};
use wildmatch::WildMatch;

use crate::call::{Call, Plane};
use crate::fleet::check_id;
use crate::json::Object;
use crate::local;
use crate::quorum::{Requirement, Requirements};
use crate::refusal::{Cause, Refusal};
use crate::text::excerpt;

const MAX_MESSAGE_CHARS: usize = 1000;

type Variables = Result<Vec<&'static str>, String>;

/// The variables that a rule's `when` reads, or why it does not compile.
///
/// The results are cached, because each configuration for each gateway asks about every rule.
pub(crate) fn variables_in(condition: &str) -> Variables {
    const MAX_CACHED: usize = 10_000;
    static CACHE: Mutex<BTreeMap<String, Variables>> = Mutex::new(BTreeMap::new());

    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if cache.len() > MAX_CACHED {
        cache.clear();
    }
    let compile = || Condition::compile(condition).map(|compiled| compiled.variables());
    cache
        .entry(condition.to_owned())
        .or_insert_with(compile)
        .clone()
}

/// One compiled rule.
struct Rule {
    spec: PolicySpec,
    planes: Vec<Plane>,
    operations: Vec<WildMatch>,
    when: Option<Condition>,
    requirement: Option<Requirement>,
}

/// A workspace's compiled rules, in the order in which they are tried.
#[derive(Default)]
pub struct Policy(Vec<Rule>);

/// A call as a rule sees it.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub call: &'a Call,
    pub key_name: &'a str,
    /// The claims of the caller's token. A caller with a key has none.
    pub claims: Option<&'a Map<String, Value>>,
    /// The agent that makes the call, if that is known.
    pub caller: &'a str,
    pub arguments: &'a str,
    pub now: crate::Time,
}

/// What a policy decides about one call.
#[derive(Default)]
pub struct Ruling {
    pub denial: Option<Refusal>,
    /// The rule that holds the call, in the words that a reviewer sees.
    pub hold: Option<String>,
    /// Who must agree to the held call.
    pub requirements: Requirements,
    /// What rules that only observe would have done.
    pub observed: Vec<String>,
}

impl Rule {
    fn compile(spec: &PolicySpec) -> Result<Self, String> {
        check_id(&spec.id)?;
        if let Some(message) = &spec.message
            && (message.chars().count() > MAX_MESSAGE_CHARS || message.contains('\0'))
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
            (true, false) => vec![Plane::Mcp, Plane::Local],
            _ => spec
                .planes
                .iter()
                .cloned()
                .map(Plane::try_from)
                .collect::<Result<_, _>>()?,
        };
        let operations = spec.tools.iter().map(|glob| WildMatch::new(glob)).collect();
        let when = match &spec.when {
            Some(source) => {
                Some(Condition::compile(source).map_err(|why| format!("`when`: {why}"))?)
            }
            None => None,
        };
        let requirement = Requirement::of(&spec.approvers, spec.quorum)?;
        if requirement.is_some() && spec.action != Action::RequireApproval {
            return Err("only `action: require-approval` takes `approvers` and `quorum`".into());
        }
        Ok(Self {
            planes,
            operations,
            when,
            requirement,
            spec: spec.clone(),
        })
    }

    fn covers(&self, plane: Plane, operation: &str) -> bool {
        let matches_operation = self.operations.is_empty()
            || self.operations.iter().any(|glob| glob.matches(operation));
        self.planes.contains(&plane) && matches_operation
    }

    /// `variable` is the one that holds the operation on this plane.
    fn depends_on_operation(&self, plane: Plane, variable: &str) -> bool {
        let reads_it = self.when.as_ref().is_some_and(|when| when.reads(variable));
        self.planes.contains(&plane) && (reads_it || !self.operations.is_empty())
    }

    /// Whether the rule's own `planes` has the local plane.
    fn names_local_plane(&self) -> bool {
        !self.spec.planes.is_empty() && self.planes.contains(&Plane::Local)
    }

    /// The one name by which the rule's `when` knows a tool. A local call may have several.
    ///
    /// It is the name that the condition quotes. Otherwise a rule without `planes` knows a server's
    /// tool as it does on the MCP plane, and any other name is as the model wrote it.
    fn name_in_condition<'a>(&self, call: &'a Call, operation: &'a str) -> &'a str {
        if call.other_names().is_empty() {
            return operation;
        }
        if let Some(quoted) = call.tool_names().find(|name| self.spec.quotes(name)) {
            return quoted;
        }
        if self.spec.planes.is_empty() && call.server().is_some() {
            return local::without_prefixes(operation);
        }
        operation
    }

    /// Whether `planes` and `tools` cover the call, under any of its names.
    fn covers_call(&self, call: &Call, operation: &str) -> bool {
        let other_names = call.other_names().iter().map(String::as_str);
        let mut names = std::iter::once(operation).chain(other_names);
        names.any(|name| self.covers(call.plane, name))
    }

    /// Whether the rule matches a call, or why its `when` cannot be evaluated.
    fn matches<'a>(
        &self,
        facts: Facts<'a>,
        parsed: &ParsedArguments<'a>,
        operation: &str,
    ) -> Result<bool, String> {
        if !self.covers_call(facts.call, operation) {
            return Ok(false);
        }
        match &self.when {
            Some(when) => when.holds(facts, parsed, self.name_in_condition(facts.call, operation)),
            None => Ok(true),
        }
    }

    /// The action and its reason, if the rule matches. A rule that cannot be evaluated denies.
    fn apply<'a>(
        &self,
        facts: Facts<'a>,
        parsed: &ParsedArguments<'a>,
        operation: &str,
    ) -> Option<(Action, String)> {
        let id = &self.spec.id;
        let holds = self.matches(facts, parsed, operation);
        match holds {
            Ok(true) => {}
            Ok(false) => return None,
            Err(why) => {
                let reason = format!(
                    "Policy '{id}' cannot judge the call to {}: {}",
                    facts.call.label(),
                    excerpt(&why)
                );
                return Some((Action::Deny, reason));
            }
        }

        Some((self.spec.action, self.reason(facts, operation)))
    }

    /// Says what the rule does to a call that it matches.
    fn reason(&self, facts: Facts, operation: &str) -> String {
        let id = &self.spec.id;
        let mut reason = match self.spec.action {
            Action::Allow => format!("Policy '{id}' allows the call"),
            Action::Deny => format!("Policy '{id}' denies the call to {}", facts.call.label()),
            Action::RequireApproval => format!("Policy '{id}' requires approval"),
        };
        if facts.call.plane == Plane::Llm && operation != facts.call.operation {
            reason += &format!(", since it also names the model '{}'", excerpt(operation));
        }
        if let Some(message) = &self.spec.message {
            reason = format!("{reason}: {message}");
        }
        reason
    }

    /// Whether it adds its requirement to a call that an earlier rule holds. If it cannot be
    /// evaluated, it does.
    fn tightens<'a>(
        &self,
        facts: Facts<'a>,
        parsed: &ParsedArguments<'a>,
        operation: &str,
    ) -> bool {
        self.requirement.is_some()
            && self.spec.mode == Mode::Enforce
            && self.matches(facts, parsed, operation).unwrap_or(true)
    }
}

impl Ruling {
    /// Holds the call under this rule too. A reviewer is shown the rules that ask for the most.
    fn hold_under(&mut self, rule: &Rule, reason: String) {
        let own = Requirements::from_iter(rule.requirement.clone());
        if own.cover(&self.requirements) {
            self.hold = Some(reason);
        } else if !self.requirements.cover(&own) {
            self.hold = self
                .hold
                .take()
                .map(|earlier| format!("{earlier}; {reason}"));
        }
        if let Some(requirement) = &rule.requirement {
            self.requirements.add(requirement.clone());
        }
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

    /// Whether any rule loops over a list or a map, so that judging a call may take long.
    pub fn has_loops(&self) -> bool {
        let mut conditions = self.0.iter().filter_map(|rule| rule.when.as_ref());
        conditions.any(|condition| condition.has_loops)
    }

    /// Whether any rule for A2A hops depends on the skill that a hop asks for.
    pub fn depends_on_skill(&self) -> bool {
        let mut rules = self.0.iter();
        rules.any(|rule| rule.depends_on_operation(Plane::A2a, "skill"))
    }

    /// Whether any enforced rule for model calls depends on the model.
    pub fn depends_on_model(&self) -> bool {
        let mut enforced = self.0.iter().filter(|rule| rule.spec.mode == Mode::Enforce);
        enforced.any(|rule| rule.depends_on_operation(Plane::Llm, "model"))
    }

    /// Whether a rule could deny or hold this call, if only its arguments could be read.
    pub fn could_stop(&self, call: &Call) -> bool {
        self.0.iter().any(|rule| {
            let stops_calls = rule.spec.mode == Mode::Enforce && rule.spec.action != Action::Allow;
            stops_calls && call.tool_names().any(|name| rule.covers(call.plane, name))
        })
    }

    /// Judges a call. For each operation that the call may be, the first enforced match decides,
    /// and the strictest of those decisions stands. A held call must also satisfy every later rule
    /// that matches it and has `approvers` or a `quorum`.
    pub fn judge(&self, facts: Facts) -> Ruling {
        self.judge_parsed(facts, None)
    }

    /// As `judge`, for a caller that may have parsed `facts.arguments` already.
    pub fn judge_parsed<'a>(&self, facts: Facts<'a>, arguments: Option<&'a Object<'a>>) -> Ruling {
        let mut ruling = Ruling::default();
        let parsed = match arguments {
            Some(arguments) => ParsedArguments::from(Some(Cow::Borrowed(arguments))),
            None => ParsedArguments::new(),
        };
        let has_mcp_name =
            facts.call.plane == Plane::Local && local::has_prefix(&facts.call.operation);
        for operation in facts.call.operations() {
            // The model that a call is for is the plainest reason to give.
            if facts.call.plane == Plane::Llm && ruling.denial.is_some() {
                break;
            }
            // A local tool may only have taken the name of an MCP tool that a rule allows. So the
            // rules that name the local plane are still tried.
            let mut is_allowed_as_mcp_tool = false;
            let mut is_held = false;
            for rule in &self.0 {
                if is_allowed_as_mcp_tool && !rule.names_local_plane() {
                    continue;
                }
                if is_held {
                    if rule.tightens(facts, &parsed, operation) {
                        ruling.hold_under(rule, rule.reason(facts, operation));
                    }
                    continue;
                }
                let Some((action, reason)) = rule.apply(facts, &parsed, operation) else {
                    continue;
                };
                if rule.spec.mode == Mode::Observe {
                    if !ruling.observed.contains(&reason) {
                        ruling.observed.push(reason);
                    }
                    continue;
                }
                match action {
                    Action::Deny => ruling.denial = Some(Cause::PolicyDenied.saying(reason)),
                    Action::RequireApproval => {
                        ruling.hold_under(rule, reason);
                        is_held = true;
                        continue;
                    }
                    Action::Allow if has_mcp_name && !rule.names_local_plane() => {
                        is_allowed_as_mcp_tool = true;
                        continue;
                    }
                    Action::Allow => {}
                }
                break;
            }
        }
        ruling
    }
}
