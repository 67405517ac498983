//! Tries a rule on calls that have happened, and finds the mistakes that it seems to have.

use schemars::JsonSchema;
use serde::Serialize;
use wildmatch::WildMatch;

use super::condition::ParsedArguments;
use super::{Action, Facts, Mode, Policy, PolicySpec, Rule};
use crate::Time;
use crate::call::{Call, Plane};
use crate::digest::Digest;
use crate::local;
use crate::text::excerpt;

const MAX_EXAMPLES: usize = 5;

/// The variables that no record has a value for.
const NEVER_RECORDED: [&str; 3] = ["claims", "caller", "session"];
/// The variables that are known only for a call whose arguments are.
const FROM_ARGUMENTS: [&str; 2] = ["args", "command"];

/// One call, or several that differ only in what is not on record.
#[derive(Clone)]
pub struct Sample {
    pub plane: Plane,
    pub target: String,
    pub operation: String,
    pub key_name: String,
    pub arguments: Option<String>,
    pub count: u64,
}

/// What a rule is tried on.
pub struct Evidence {
    /// Recent calls, without their arguments.
    pub calls: Vec<Sample>,
    /// Calls with their arguments, which are those that were held.
    pub with_arguments: Vec<Sample>,
    /// The arguments of a call that a person has made up.
    pub example: Option<String>,
    /// The tools that the workspace's servers list.
    pub listed_tools: Vec<String>,
    pub now: Time,
}

/// What a rule would have done.
#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Trial {
    /// How many recent calls there are.
    pub calls: u64,
    /// How many of those its `planes` and `tools` cover.
    pub covered: u64,
    /// How many calls it was tried on. A rule that reads arguments is tried only on calls whose
    /// arguments are known.
    pub tried: u64,
    /// How many of those it matches.
    pub matched: u64,
    /// How many of those it cannot judge, and so denies.
    pub unjudged: u64,
    /// A few of the calls that it matches.
    pub examples: Vec<String>,
    /// What looks like a mistake.
    pub warnings: Vec<String>,
}

impl Sample {
    fn call(&self) -> Call {
        if self.plane == Plane::Local {
            let arguments = self.arguments.as_deref().unwrap_or("{}");
            let server = std::iter::once(&*self.target).filter(|id| *id != local::CLIENT);
            return local::describe(&self.operation, arguments, server);
        }
        let target = self.target.as_str().into();
        Call::new(
            self.plane,
            target,
            self.operation.clone(),
            Digest::default(),
        )
    }

    fn describe(&self) -> String {
        let arguments = self.arguments.as_deref().unwrap_or_default();
        let words = format!("{} on {} {arguments}", self.operation, self.target);
        excerpt(words.trim())
    }
}

impl Rule {
    fn reads_any(&self, variables: &[&str]) -> bool {
        let Some(when) = &self.when else {
            return false;
        };
        variables.iter().any(|variable| when.reads(variable))
    }

    /// As `matches`. It returns `None` if the rule needs something that the sample lacks.
    fn try_on(&self, sample: &Sample, now: Time) -> Option<Result<bool, String>> {
        let lacks_arguments = sample.arguments.is_none() && self.reads_any(&FROM_ARGUMENTS);
        if lacks_arguments || self.reads_any(&NEVER_RECORDED) {
            return None;
        }
        let call = sample.call();
        if !self.covers_call(&call, &call.operation) {
            return None;
        }
        let facts = Facts {
            call: &call,
            key_name: &sample.key_name,
            claims: None,
            caller: "",
            arguments: sample.arguments.as_deref().unwrap_or("{}"),
            now,
        };
        Some(self.matches(facts, &ParsedArguments::new(), &call.operation))
    }
}

impl Trial {
    /// Tries `spec` as the rule that follows those in `earlier`.
    pub fn run(
        spec: &PolicySpec,
        earlier: &[PolicySpec],
        evidence: &Evidence,
    ) -> Result<Self, String> {
        let rule = Rule::compile(spec)?;
        let earlier = Policy::compile(earlier)?;

        let mut trial = Self {
            warnings: find_mistakes(&rule, evidence),
            ..Self::default()
        };
        for sample in &evidence.calls {
            trial.calls += sample.count;
            if rule.covers_call(&sample.call(), &sample.operation) {
                trial.covered += sample.count;
            }
        }

        let example = example_for(&rule, evidence);
        let samples: Vec<_> = if rule.reads_any(&FROM_ARGUMENTS) {
            example.iter().chain(&evidence.with_arguments).collect()
        } else {
            evidence.calls.iter().collect()
        };
        let matched = trial.judge(&rule, &samples, evidence.now);
        trial.warn_if_never_reached(spec, &earlier, &matched, evidence.now);
        Ok(trial)
    }

    /// Counts what the rule does to each sample, and returns those that it matches.
    fn judge<'a>(&mut self, rule: &Rule, samples: &[&'a Sample], now: Time) -> Vec<&'a Sample> {
        let mut matched = Vec::new();
        let mut first_failure = None;
        for &sample in samples {
            let Some(verdict) = rule.try_on(sample, now) else {
                continue;
            };
            self.tried += sample.count;
            match verdict {
                Ok(false) => {}
                Ok(true) => {
                    self.matched += sample.count;
                    matched.push(sample);
                }
                Err(why) => {
                    self.unjudged += sample.count;
                    first_failure.get_or_insert((sample, why));
                }
            }
        }

        let examples = matched.iter().take(MAX_EXAMPLES);
        self.examples = examples.map(|sample| sample.describe()).collect();
        if let Some((sample, why)) = first_failure {
            self.warnings.push(format!(
                "It cannot judge {} of {} calls, and would deny them: {why}. One is {}",
                self.unjudged,
                self.tried,
                sample.describe()
            ));
        }
        matched
    }

    fn warn_if_never_reached(
        &mut self,
        spec: &PolicySpec,
        earlier: &Policy,
        matched: &[&Sample],
        now: Time,
    ) {
        if matched.is_empty() {
            return;
        }
        let decides_all = |rule: &&Rule| {
            let decides = |sample: &&Sample| rule.try_on(sample, now) == Some(Ok(true));
            rule.spec.mode == Mode::Enforce && matched.iter().all(decides)
        };
        // A rule with approvers also applies to the calls that an earlier one holds.
        let hides_it =
            |rule: &&Rule| !spec.needs_votes() || rule.spec.action != Action::RequireApproval;
        if let Some(rule) = earlier.0.iter().find(decides_all).filter(hides_it) {
            self.warnings.push(format!(
                "The rule `{}` comes first, and decides every call that this one matches.",
                rule.spec.id
            ));
        }
    }
}

/// Makes a call of the example's arguments. It takes the tool, server and caller of a recent call
/// if the rule then matches it, since a condition may ask for those too.
fn example_for(rule: &Rule, evidence: &Evidence) -> Option<Sample> {
    let arguments = evidence.example.as_ref()?;
    let is_about_shells = rule.reads_any(&["command"]) && rule.planes.contains(&Plane::Local);
    let (plane, any_tool) = if is_about_shells {
        (Plane::Local, "Bash")
    } else {
        (*rule.planes.first()?, "a tool")
    };
    let made_up = Sample {
        plane,
        target: "your example".into(),
        operation: rule
            .spec
            .tools
            .first()
            .map_or(any_tool, String::as_str)
            .into(),
        key_name: String::new(),
        arguments: Some(arguments.clone()),
        count: 1,
    };

    let mut like_recent_calls = evidence.calls.iter().map(|recent| Sample {
        arguments: Some(arguments.clone()),
        count: 1,
        ..recent.clone()
    });
    let matching = like_recent_calls.find(|it| rule.try_on(it, evidence.now) == Some(Ok(true)));
    Some(matching.unwrap_or(made_up))
}

/// The mistakes that show without judging a call.
fn find_mistakes(rule: &Rule, evidence: &Evidence) -> Vec<String> {
    let spec = &rule.spec;
    let mut mistakes = Vec::new();
    if let Some(mistake) = local::mistake_in(spec) {
        mistakes.push(format!("It {mistake}."));
    }
    if spec.tools.is_empty() && spec.when.is_none() {
        mistakes.push("It has no tools and no condition, so it matches every call.".into());
    }
    if spec.tools.is_empty()
        && let Some(why) = failure_without_arguments(rule, evidence.now)
    {
        mistakes.push(format!(
            "It names no tool, so it also denies every other call in which {why}. \
             Name its tools, or test for the argument with `has(…)`."
        ));
    }

    mistakes.extend(evidence.unknown_names(&rule.operations, &rule.planes));
    mistakes
}

/// Why the rule cannot judge a call that has no arguments, if it reads some and cannot.
fn failure_without_arguments(rule: &Rule, now: Time) -> Option<String> {
    if !rule.reads_any(&["args"]) {
        return None;
    }
    let sample = Sample {
        plane: *rule.planes.first()?,
        target: String::new(),
        operation: String::new(),
        key_name: String::new(),
        arguments: Some("{}".into()),
        count: 1,
    };
    rule.try_on(&sample, now)?.err()
}

impl Evidence {
    /// One sentence for each of these globs that matches no known tool.
    pub fn unknown_tools(&self, globs: &[String]) -> Vec<String> {
        let globs = Vec::from_iter(globs.iter().map(|glob| WildMatch::new(glob)));
        self.unknown_names(&globs, &[Plane::Mcp, Plane::Local])
    }

    fn unknown_names(&self, globs: &[WildMatch], planes: &[Plane]) -> Vec<String> {
        let mut names = Vec::new();
        for sample in &self.calls {
            if planes.contains(&sample.plane) {
                names.extend(sample.call().tool_names().map(str::to_owned));
            }
        }
        if planes.contains(&Plane::Mcp) {
            names.extend(self.listed_tools.iter().cloned());
        }
        if planes.contains(&Plane::Local) {
            names.extend(local::known_tools().map(str::to_owned));
        }

        let unknown = globs
            .iter()
            .filter(|glob| !names.iter().any(|name| glob.matches(name)));
        unknown.map(|glob| describe_unknown(glob, &names)).collect()
    }
}

fn describe_unknown(glob: &WildMatch, names: &[String]) -> String {
    let typed = excerpt(&glob.to_string());
    let warning = format!("Nothing named `{typed}` was called or listed lately.");
    let similarity = |name: &String| strsim::normalized_damerau_levenshtein(name, &typed);
    let nearest = names
        .iter()
        .max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    match nearest {
        Some(name) if similarity(name) > 0.6 => format!("{warning} Did you mean `{name}`?"),
        _ => warning,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn refund(arguments: Option<&str>, count: u64) -> Sample {
        Sample {
            plane: Plane::Mcp,
            target: "crm".into(),
            operation: "payment_refund".into(),
            key_name: "billing".into(),
            arguments: arguments.map(Into::into),
            count,
        }
    }

    /// A rule with these fields. It denies, unless they name another action.
    fn spec(mut fields: Value) -> PolicySpec {
        fields["id"] = "rule".into();
        if fields["action"].is_null() {
            fields["action"] = "deny".into();
        }
        serde_json::from_value(fields).expect("it is a rule")
    }

    fn evidence() -> Evidence {
        Evidence {
            example: None,
            calls: vec![refund(None, 40)],
            with_arguments: vec![
                refund(Some(r#"{"amount": 3}"#), 1),
                refund(Some(r#"{"amount": 9000}"#), 1),
            ],
            listed_tools: vec!["lookup".into()],
            now: Time::default(),
        }
    }

    fn run(fields: Value, earlier: &[PolicySpec]) -> Trial {
        Trial::run(&spec(fields), earlier, &evidence()).expect("it compiles")
    }

    #[test]
    fn an_example_is_tried_as_the_call_that_the_rule_is_about() {
        for (when, example) in [
            ("command.contains('git push')", r#"{"command": "git push"}"#),
            ("server == 'crm' && has(args.all)", r#"{"all": true}"#),
            ("key == 'billing' && has(args.all)", r#"{"all": true}"#),
        ] {
            let evidence = Evidence {
                example: Some(example.into()),
                ..evidence()
            };
            let trial = Trial::run(&spec(json!({ "when": when })), &[], &evidence);
            assert_eq!(trial.expect("it compiles").matched, 1, "{when}");
        }
    }

    #[test]
    fn a_sound_rule_gets_its_counts_and_no_warning() {
        let trial = run(
            json!({ "tools": "payment_*", "when": "args.amount > 500" }),
            &[],
        );
        assert_eq!((trial.covered, trial.tried, trial.matched), (40, 2, 1));
        assert_eq!(trial.warnings, [""; 0]);

        let trial = run(
            json!({ "tools": "payment_*", "when": "key == 'billing'" }),
            &[],
        );
        assert_eq!((trial.tried, trial.matched), (40, 40));
    }

    #[test]
    fn each_usual_mistake_gets_a_warning() {
        let tools = "payment_refund";
        let cases = [
            (
                json!({ "tools": tools, "when": "args.amount > '500'" }),
                "number in quotes",
            ),
            (
                json!({ "tools": tools, "when": "args.amuont > 500" }),
                "cannot judge 2 of 2",
            ),
            (
                json!({ "tools": "payment_refnud" }),
                "Did you mean `payment_refund`?",
            ),
            (json!({ "when": "args.amount > 500" }), "names no tool"),
            (json!({}), "matches every call"),
        ];
        for (fields, words) in cases {
            let warnings = run(fields, &[]).warnings.join("\n");
            assert!(warnings.contains(words), "{words}: {warnings}");
        }

        let earlier = [spec(json!({ "tools": "payment_*" }))];
        let warnings = run(json!({ "tools": tools }), &earlier).warnings;
        assert!(warnings[0].contains("comes first"), "{warnings:?}");
    }

    #[test]
    fn a_quorum_is_reached_behind_a_rule_that_only_holds() {
        let tools = "payment_refund";
        let holds = json!({ "tools": tools, "action": "require-approval" });
        let needs_two = json!({ "tools": tools, "action": "require-approval", "quorum": 2 });
        let warnings = run(needs_two, &[spec(holds)]).warnings;
        assert!(warnings.is_empty(), "{warnings:?}");
    }
}
