//! PII and guardrails: what is looked for in text, and what is done about it.

mod detectors;
mod inspection;
mod json_lane;
#[cfg(test)]
mod tests;

use detectors::Detector;
pub use inspection::{Inspection, JSON_LANE, Report};
use regex_automata::MatchKind;
use regex_automata::hybrid::dfa::DFA;

const MAX_PATTERNS: usize = 50;
const MAX_PATTERN_BYTES: usize = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Off,
    Log,
    Block,
    Redact,
}

/// A guardrail takes the first three.
pub const ACTIONS: [(&str, Action); 4] = [
    ("off", Action::Off),
    ("log", Action::Log),
    ("block", Action::Block),
    ("redact", Action::Redact),
];

impl Action {
    pub fn name(self) -> &'static str {
        ACTIONS[self as usize].0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concern {
    Pii,
    Guardrail,
}

#[derive(Clone, Debug, Default)]
pub struct ContentRules {
    pub pii: Action,
    /// Unset, every built-in type is looked for.
    pub pii_types: Option<Vec<String>>,
    pub pii_patterns: Vec<String>,
    pub guardrail: Action,
    pub guardrail_patterns: Vec<String>,
}

pub fn pii_types(names: Vec<String>) -> Result<Vec<String>, String> {
    let (names, known) = (
        Vec::from_iter(names.iter().map(|name| name.to_lowercase())),
        detectors::PII.each_ref().map(|it| it.name),
    );
    match names.iter().find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(format!(
            "has the entry {name:?}: choose from {}",
            known.join(", ")
        )),
        None => Ok(names),
    }
}

pub fn check_patterns(patterns: &[String]) -> Result<(), String> {
    if patterns.len() > MAX_PATTERNS
        || patterns
            .iter()
            .any(|pattern| pattern.len() > MAX_PATTERN_BYTES)
    {
        return Err(format!(
            "takes up to {MAX_PATTERNS} patterns of up to {MAX_PATTERN_BYTES} bytes"
        ));
    }
    patterns
        .iter()
        .try_for_each(|pattern| match Detector::custom(pattern) {
            _ if pattern.contains(|c: char| c.is_control() && c != '\t') => Err(format!(
                "has {pattern:?}, with a control character; single quotes keep a backslash as it is"
            )),
            Err(why) => Err(format!("has an invalid pattern: {why}")),
            Ok(it) if it.regex.is_match("") => Err(format!(
                "has {pattern:?}, which matches where there is no text"
            )),
            Ok(_) => Ok(()),
        })
}

/// A workspace's content rules, ready to run.
pub struct Scanner {
    detectors: Vec<(Concern, Detector)>,
    /// By concern.
    actions: [Action; 2],
    /// All the patterns at once, to tell whether the end of a stream could be the start of a find.
    beginnings: DFA,
}

impl Scanner {
    /// `None` if every rule is off.
    pub fn new(rules: &ContentRules) -> Result<Option<Self>, String> {
        let mut detectors = Vec::new();
        if rules.pii != Action::Off {
            let is_chosen = |it: &&Detector| {
                rules
                    .pii_types
                    .as_ref()
                    .is_none_or(|types| types.iter().any(|name| name == it.name))
            };
            detectors.extend(
                detectors::PII
                    .iter()
                    .filter(is_chosen)
                    .map(|it| (Concern::Pii, it.clone())),
            );
        }
        if rules.guardrail != Action::Off {
            detectors.push((Concern::Guardrail, detectors::GUARDRAIL.clone()));
        }
        let actions = [rules.pii, rules.guardrail];
        for (concern, patterns) in [
            (Concern::Pii, &rules.pii_patterns),
            (Concern::Guardrail, &rules.guardrail_patterns),
        ] {
            for pattern in patterns
                .iter()
                .filter(|_| actions[concern as usize] != Action::Off)
            {
                detectors.push((
                    concern,
                    Detector::custom(pattern).map_err(|why| why.to_string())?,
                ));
            }
        }
        if detectors.is_empty() {
            return Ok(None);
        }
        let patterns: Vec<_> = detectors.iter().map(|(_, it)| it.regex.as_str()).collect();
        let config = DFA::config()
            .match_kind(MatchKind::All)
            .unicode_word_boundary(true)
            .skip_cache_capacity_check(true);
        let beginnings = DFA::builder()
            .configure(config)
            .build_many(&patterns)
            .map_err(|why| why.to_string())?;
        Ok(Some(Self {
            detectors,
            actions,
            beginnings,
        }))
    }

    fn action(&self, concern: Concern) -> Action {
        self.actions[concern as usize]
    }

    /// Otherwise it only logs.
    pub fn intervenes(&self) -> bool {
        self.actions
            .iter()
            .any(|action| matches!(action, Action::Block | Action::Redact))
    }
}
