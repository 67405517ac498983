//! The content rules at work on one request or one response.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use regex_automata::hybrid::dfa::Cache;
use regex_automata::{Anchored, Input};
use serde::de::IgnoredAny;

use super::json_lane::PendingJson;
use super::{Action, Concern, Scanner};
use crate::digest::Digest;
use crate::json;
use crate::refusal::{Cause, Refusal};

/// The suffix that names a lane whose text is JSON.
///
/// A lane is one of the texts that a stream brings in pieces, such as a tool call's arguments.
pub const JSON_LANE: &str = ".json";
/// The most of a stream that is held back, which is enough for a private key.
pub const MAX_HELD_BYTES: usize = 4096;
/// How much text a detector may want to see before a finding.
const CONTEXT_BYTES: usize = 8;
/// How many levels deep JSON is looked for inside a JSON string.
const MAX_NESTING: usize = 2;

/// What has been found in one request or response, and what is held back of its stream.
pub struct Inspection {
    scanner: Arc<Scanner>,
    /// The digests of the values found, by concern and type. Only distinct values are counted,
    /// because protocols repeat text.
    found: BTreeMap<Concern, BTreeMap<&'static str, HashSet<u64>>>,
    pending_text: HashMap<String, PendingText>,
    pub(super) pending_json: HashMap<String, PendingJson>,
    cache: Option<Cache>,
}

/// The end of a lane's text, which is kept until its next piece comes.
#[derive(Default)]
struct PendingText {
    text: String,
    /// How much of it has been passed on already, and is only context.
    passed: usize,
}

/// How many distinct values of each type were found for one concern.
pub struct Report {
    pub concern: Concern,
    pub action: Action,
    pub counts: BTreeMap<Cow<'static, str>, usize>,
}

/// One match of a detector.
struct Finding {
    range: Range<usize>,
    concern: Concern,
    name: &'static str,
}

impl Inspection {
    pub fn new(scanner: Arc<Scanner>) -> Self {
        Self {
            scanner,
            found: BTreeMap::new(),
            pending_text: HashMap::new(),
            pending_json: HashMap::new(),
            cache: None,
        }
    }

    /// Returns the JSON with its findings masked, or `None` if nothing is masked. A member with an
    /// `opaque` name is a token that must stay whole.
    pub fn json(&mut self, json: &str, opaque: &[&str]) -> Option<String> {
        self.nested_json(json, opaque, MAX_NESTING)
    }

    fn nested_json(&mut self, json: &str, opaque: &[&str], nesting: usize) -> Option<String> {
        let mut masked = String::new();
        let mut copied = 0;
        let mut opaque_value_at = None;
        for range in json::literals(json) {
            let text = json::unquoted(&json[range.clone()]);
            // Only a key is followed by a colon.
            let after_colon = json[range.end..].trim_start().strip_prefix(':');

            let is_opaque_value = opaque_value_at.take() == Some(range.start);
            let is_token = is_opaque_value && !text.contains([' ', '@']);
            if let Some(value) = after_colon
                && opaque.contains(&&*text)
            {
                opaque_value_at = Some(json.len() - value.trim_start().len());
            }
            if is_token || json::is_blob(&text) {
                continue;
            }

            let is_json = || {
                text.starts_with(['{', '[']) && serde_json::from_str::<IgnoredAny>(&text).is_ok()
            };
            let changed = if nesting > 0 && is_json() {
                self.nested_json(&text, &[], nesting - 1)
            } else {
                self.text(&text)
            };
            let Some(mut changed) = changed else { continue };

            if after_colon.is_some() {
                // A masked key gets its offset added, so that two keys do not become one.
                changed += &format!("#{}", range.start);
            }
            masked += &json[copied..range.start];
            masked += &json::quoted(&changed);
            copied = range.end;
        }

        if copied == 0 {
            return None;
        }
        Some(masked + &json[copied..])
    }

    /// Returns the text with its findings masked, or `None` if nothing is masked.
    pub fn text(&mut self, text: &str) -> Option<String> {
        let findings = self.scan(text, 0);
        self.mask(text, 0..text.len(), &findings)
    }

    /// Takes the next piece of a lane's text, and returns what can be passed on now.
    pub fn piece(&mut self, lane_name: &str, piece: &str, is_last: bool) -> String {
        let safe = if lane_name.ends_with(JSON_LANE) {
            self.json_piece(lane_name, piece, is_last)
        } else {
            self.text_piece(lane_name, piece, is_last)
        };
        if self.scanner.intervenes() {
            safe
        } else {
            piece.into()
        }
    }

    pub(super) fn text_piece(&mut self, lane_name: &str, piece: &str, is_last: bool) -> String {
        let PendingText { mut text, passed } =
            self.pending_text.remove(lane_name).unwrap_or_default();
        text += piece;

        // The text up to `end` is passed on now, and the rest is held back.
        let mut end = if is_last {
            text.len()
        } else {
            self.first_unfinished_match(&text, passed)
        };
        let mut findings = self.scan(&text, passed);
        // A finding waits for another that may begin inside it.
        for Finding { range, .. } in findings.iter().rev() {
            if range.contains(&end) && text.len() - range.start <= MAX_HELD_BYTES {
                end = range.start;
            }
        }
        findings.retain(|finding| {
            let is_settled = finding.range.start < end;
            if is_settled {
                end = end.max(finding.range.end);
            }
            is_settled
        });

        let safe = self
            .mask(&text, passed..end, &findings)
            .unwrap_or_else(|| text[passed..end].into());
        if !is_last {
            let kept_from = text.floor_char_boundary(end.saturating_sub(CONTEXT_BYTES));
            let pending = PendingText {
                text: text.split_off(kept_from),
                passed: end - kept_from,
            };
            self.pending_text.insert(lane_name.into(), pending);
        }
        safe
    }

    /// The first offset at which a match could start and not be over yet, or else the text's end.
    fn first_unfinished_match(&mut self, text: &str, from: usize) -> usize {
        let dfa = &self.scanner.all_patterns;
        let cache = self.cache.get_or_insert_with(|| dfa.create_cache());
        let may_still_match = |start: &usize| {
            let input = Input::new(text).range(*start..).anchored(Anchored::Yes);
            let Ok(mut state) = dfa.start_state_forward(cache, &input) else {
                return true;
            };
            for byte in text[*start..].bytes() {
                match dfa.next_state(cache, state, byte) {
                    Ok(next) if next.is_dead() => return false,
                    Ok(next) if !next.is_quit() => state = next,
                    // The automaton cannot tell, so the text is held back.
                    _ => break,
                }
            }
            true
        };

        let starts = from.max(text.len().saturating_sub(MAX_HELD_BYTES))..text.len();
        starts
            .filter(|start| text.is_char_boundary(*start))
            .find(may_still_match)
            .unwrap_or(text.len())
    }

    /// Returns all findings from the offset `from` on, in the order in which they start.
    fn scan(&self, text: &str, from: usize) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (concern, detector) in &self.scanner.detectors {
            let mut offset = from;
            while let Some(range) = detector.find(text, offset) {
                offset = range.end;
                findings.push(Finding {
                    range,
                    concern: *concern,
                    name: detector.name,
                });
            }
        }
        findings.sort_by_key(|finding| finding.range.start);
        findings
    }

    /// Counts the findings, and returns this part of the text if any is masked in it.
    fn mask(&mut self, text: &str, part: Range<usize>, findings: &[Finding]) -> Option<String> {
        let mut masked = String::new();
        let mut copied = part.start;
        // This is where each concern's findings so far end, so that overlapping ones count once.
        let mut covered = [0; 2];
        for Finding {
            range,
            concern,
            name,
        } in findings
        {
            let is_new = range.start >= covered[*concern as usize];
            covered[*concern as usize] = range.end.max(covered[*concern as usize]);
            if is_new {
                let values = self
                    .found
                    .entry(*concern)
                    .or_default()
                    .entry(name)
                    .or_default();
                values.insert(Digest::of(&text[range.clone()]).short());
            }

            if self.scanner.action(*concern) == Action::Redact {
                if is_new {
                    masked.extend([&text[copied..range.start], "[REDACTED:", name, "]"]);
                }
                copied = copied.max(range.end);
            }
        }

        if masked.is_empty() {
            return None;
        }
        Some(masked + &text[copied..part.end])
    }

    pub fn reports(&self) -> impl Iterator<Item = Report> {
        self.found.iter().map(|(&concern, types)| Report {
            concern,
            action: self.scanner.action(concern),
            counts: types
                .iter()
                .map(|(name, values)| ((*name).into(), values.len()))
                .collect(),
        })
    }

    /// Refuses if something was found that blocks. `what` is "request" or "response".
    pub fn verdict(&self, what: &str) -> Result<(), Refusal> {
        let Some(report) = self.reports().find(|report| report.action == Action::Block) else {
            return Ok(());
        };
        let types = Vec::from_iter(report.counts.into_keys()).join(", ");
        Err(match report.concern {
            Concern::Pii => Cause::PiiBlocked.saying(format_args!(
                "The {what} holds personal or secret data: {types}"
            )),
            Concern::Guardrail => Cause::GuardrailBlocked
                .saying(format_args!("The {what} matches a guardrail: {types}")),
        })
    }
}
