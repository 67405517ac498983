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

/// What is done when a content rule finds something.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Off,
    Log,
    Block,
    Redact,
}

/// Every action, with its name in the settings. A guardrail takes only the first three.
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

/// Which of the two kinds of content rule a finding belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concern {
    Pii,
    Guardrail,
}

#[derive(Clone, Debug, Default)]
pub struct ContentRules {
    pub pii: Action,
    /// The built-in types to look for. If it is unset, all are.
    pub pii_types: Option<Vec<String>>,
    pub pii_patterns: Vec<String>,
    pub guardrail: Action,
    pub guardrail_patterns: Vec<String>,
}

/// Puts the names in lower case, and refuses any that is not a built-in type.
pub fn pii_types(names: Vec<String>) -> Result<Vec<String>, String> {
    let names: Vec<_> = names.iter().map(|name| name.to_lowercase()).collect();
    let known = detectors::PII.each_ref().map(|detector| detector.name);
    match names.iter().find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(format!(
            "has the entry {name:?}: choose from {}",
            known.join(", ")
        )),
        None => Ok(names),
    }
}

/// Checks a workspace's own regular expressions.
pub fn check_patterns(patterns: &[String]) -> Result<(), String> {
    let is_too_long = |pattern: &String| pattern.len() > MAX_PATTERN_BYTES;
    if patterns.len() > MAX_PATTERNS || patterns.iter().any(is_too_long) {
        return Err(format!(
            "takes up to {MAX_PATTERNS} patterns of up to {MAX_PATTERN_BYTES} bytes"
        ));
    }

    for pattern in patterns {
        let compiled = Detector::custom(pattern);
        if pattern.contains(|c: char| c.is_control() && c != '\t') {
            return Err(format!(
                "has {pattern:?}, with a control character; \
                 single quotes keep a backslash as it is"
            ));
        }
        let detector = compiled.map_err(|why| format!("has an invalid pattern: {why}"))?;
        if detector.regex.is_match("") {
            return Err(format!(
                "has {pattern:?}, which matches where there is no text"
            ));
        }
    }
    Ok(())
}

/// A workspace's content rules, ready to run.
pub struct Scanner {
    detectors: Vec<(Concern, Detector)>,
    /// The action for each concern, in the order of `Concern`.
    actions: [Action; 2],
    /// All the patterns at once, to tell whether the end of a stream could be the start of a
    /// finding.
    all_patterns: DFA,
}

impl Scanner {
    /// Compiles the rules. Returns `None` if every rule is off.
    pub fn new(rules: &ContentRules) -> Result<Option<Self>, String> {
        let mut detectors = Vec::new();
        if rules.pii != Action::Off {
            for detector in detectors::PII.iter() {
                let is_chosen = match &rules.pii_types {
                    Some(types) => types.iter().any(|name| name == detector.name),
                    None => true,
                };
                if is_chosen {
                    detectors.push((Concern::Pii, detector.clone()));
                }
            }
        }
        if rules.guardrail != Action::Off {
            detectors.push((Concern::Guardrail, detectors::GUARDRAIL.clone()));
        }

        let actions = [rules.pii, rules.guardrail];
        for (concern, patterns) in [
            (Concern::Pii, &rules.pii_patterns),
            (Concern::Guardrail, &rules.guardrail_patterns),
        ] {
            if actions[concern as usize] == Action::Off {
                continue;
            }
            for pattern in patterns {
                let detector = Detector::custom(pattern).map_err(|why| why.to_string())?;
                detectors.push((concern, detector));
            }
        }
        if detectors.is_empty() {
            return Ok(None);
        }

        let patterns: Vec<_> = detectors
            .iter()
            .map(|(_, detector)| detector.regex.as_str())
            .collect();
        let config = DFA::config()
            .match_kind(MatchKind::All)
            .unicode_word_boundary(true)
            .skip_cache_capacity_check(true);
        let all_patterns = DFA::builder()
            .configure(config)
            .build_many(&patterns)
            .map_err(|why| why.to_string())?;
        Ok(Some(Self {
            detectors,
            actions,
            all_patterns,
        }))
    }

    fn action(&self, concern: Concern) -> Action {
        self.actions[concern as usize]
    }

    /// Whether any rule blocks or redacts. Otherwise the scanner only logs.
    pub fn intervenes(&self) -> bool {
        self.actions
            .iter()
            .any(|action| matches!(action, Action::Block | Action::Redact))
    }
}
