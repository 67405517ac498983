//! The content rules at work on one request or one response.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use regex_automata::hybrid::dfa::Cache;
use regex_automata::{Anchored, Input};
use serde::de::IgnoredAny;

use super::json_lane::JsonLane;
use super::{Action, Concern, Scanner};
use crate::digest::Digest;
use crate::json;
use crate::refusal::{Cause, Refusal};

/// Ends the name of a lane whose text is JSON.
pub const JSON_LANE: &str = ".json";
/// The most of a stream that is held back, which is enough for a private key.
pub const MAX_HELD_BYTES: usize = 4096;
/// What a detector may want to see before a find.
const CONTEXT_BYTES: usize = 8;
/// How often JSON is looked for inside a string of JSON.
const MAX_NESTING: usize = 2;

pub struct Inspection {
    scanner: Arc<Scanner>,
    /// Protocols repeat text, so it is different values that are counted.
    found: BTreeMap<Concern, BTreeMap<&'static str, HashSet<u64>>>,
    lanes: HashMap<String, Lane>,
    pub(super) json_lanes: HashMap<String, JsonLane>,
    cache: Option<Cache>,
}

/// One text that comes in pieces.
#[derive(Default)]
struct Lane {
    text: String,
    /// How much of it has been passed on already, and is only context.
    passed: usize,
}

pub struct Report {
    pub concern: Concern,
    pub action: Action,
    pub counts: BTreeMap<Cow<'static, str>, usize>,
}

struct Find {
    place: Range<usize>,
    concern: Concern,
    name: &'static str,
}

impl Inspection {
    pub fn new(scanner: Arc<Scanner>) -> Self {
        Self {
            scanner,
            found: BTreeMap::new(),
            lanes: HashMap::new(),
            json_lanes: HashMap::new(),
            cache: None,
        }
    }

    /// The JSON with its finds masked, if any are. A member with an `opaque` name is a token that must stay whole.
    pub fn json(&mut self, json: &str, opaque: &[&str]) -> Option<String> {
        self.nested_json(json, opaque, MAX_NESTING)
    }

    fn nested_json(&mut self, json: &str, opaque: &[&str], nesting: usize) -> Option<String> {
        let (mut masked, mut copied, mut opaque_at) = (String::new(), 0, None);
        for place in json::literals(json) {
            let (literal, rest) = (&json[place.clone()], json[place.end..].trim_start());
            let (text, value) = (json::unquoted(literal), rest.strip_prefix(':'));
            let is_token = opaque_at.take() == Some(place.start) && !text.contains([' ', '@']);
            if let Some(value) = value.filter(|_| opaque.contains(&&*text)) {
                opaque_at = Some(json.len() - value.trim_start().len());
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
            if value.is_some() {
                // Two keys must not become one.
                changed += &format!("#{}", place.start);
            }
            masked.extend([&json[copied..place.start], &json::quoted(&changed)]);
            copied = place.end;
        }
        (copied > 0).then(|| masked + &json[copied..])
    }

    pub fn text(&mut self, text: &str) -> Option<String> {
        let finds = self.finds(text, 0);
        self.mask(text, 0..text.len(), &finds)
    }

    /// Takes the next piece of a lane's text, and returns what can be passed on now.
    pub fn piece(&mut self, lane_name: &str, piece: &str, is_last: bool) -> String {
        let safe = match lane_name.ends_with(JSON_LANE) {
            true => self.json_piece(lane_name, piece, is_last),
            false => self.text_piece(lane_name, piece, is_last),
        };
        if self.scanner.intervenes() {
            safe
        } else {
            piece.into()
        }
    }

    pub(super) fn text_piece(&mut self, lane_name: &str, piece: &str, is_last: bool) -> String {
        let Lane { mut text, passed } = self.lanes.remove(lane_name).unwrap_or_default();
        text += piece;
        let mut end = if is_last {
            text.len()
        } else {
            self.first_beginning(&text, passed)
        };
        let mut finds = self.finds(&text, passed);
        // A find waits for another that may begin inside it.
        for Find { place, .. } in finds.iter().rev() {
            if place.contains(&end) && text.len() - place.start <= MAX_HELD_BYTES {
                end = place.start;
            }
        }
        finds.retain(|find| {
            let is_settled = find.place.start < end;
            if is_settled {
                end = end.max(find.place.end);
            }
            is_settled
        });
        let safe = self
            .mask(&text, passed..end, &finds)
            .unwrap_or_else(|| text[passed..end].into());
        if !is_last {
            let kept = text.floor_char_boundary(end.saturating_sub(CONTEXT_BYTES));
            self.lanes.insert(
                lane_name.into(),
                Lane {
                    text: text.split_off(kept),
                    passed: end - kept,
                },
            );
        }
        safe
    }

    /// Where the text could hold the start of a find that is not over yet.
    fn first_beginning(&mut self, text: &str, from: usize) -> usize {
        let dfa = &self.scanner.beginnings;
        let cache = self.cache.get_or_insert_with(|| dfa.create_cache());
        let is_open = |start: &usize| {
            let input = Input::new(text).range(*start..).anchored(Anchored::Yes);
            let Ok(mut state) = dfa.start_state_forward(cache, &input) else {
                return true;
            };
            for byte in text[*start..].bytes() {
                match dfa.next_state(cache, state, byte) {
                    Ok(next) if next.is_dead() => return false,
                    Ok(next) if !next.is_quit() => state = next,
                    // It cannot tell, so the text is held.
                    _ => break,
                }
            }
            true
        };
        let starts = from.max(text.len().saturating_sub(MAX_HELD_BYTES))..text.len();
        starts
            .filter(|start| text.is_char_boundary(*start))
            .find(is_open)
            .unwrap_or(text.len())
    }

    /// In the order in which they start.
    fn finds(&self, text: &str, from: usize) -> Vec<Find> {
        let mut finds = Vec::new();
        for (concern, detector) in &self.scanner.detectors {
            let places = std::iter::successors(detector.find(text, from), |last| {
                detector.find(text, last.end)
            });
            finds.extend(places.map(|place| Find {
                place,
                concern: *concern,
                name: detector.name,
            }));
        }
        finds.sort_by_key(|find| find.place.start);
        finds
    }

    /// Counts the finds, and returns this part of the text if any is masked in it.
    fn mask(&mut self, text: &str, part: Range<usize>, finds: &[Find]) -> Option<String> {
        let (mut masked, mut copied, mut covered) = (String::new(), part.start, [0; 2]);
        for Find {
            place,
            concern,
            name,
        } in finds
        {
            let is_new = place.start >= covered[*concern as usize];
            covered[*concern as usize] = place.end.max(covered[*concern as usize]);
            if is_new {
                let values = self
                    .found
                    .entry(*concern)
                    .or_default()
                    .entry(name)
                    .or_default();
                values.insert(Digest::of(&text[place.clone()]).short());
            }
            if self.scanner.action(*concern) == Action::Redact {
                if is_new {
                    masked.extend([&text[copied..place.start], "[REDACTED:", name, "]"]);
                }
                copied = copied.max(place.end);
            }
        }
        (!masked.is_empty()).then(|| masked + &text[copied..part.end])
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
