//! The list of calls, one call, and the rows of a timeline.

use std::collections::BTreeSet;

use arrestor_rules::audit::capture::CapturedText;
use arrestor_rules::call::Plane;
use arrestor_rules::json::Outline;
use serde::de::IgnoredAny;

use super::prelude::*;
use crate::console::folding::{Step, find_loops};
use crate::parameters::Parameter as _;
use crate::service::calls::CallDetail;
use crate::store::calls::{Call, Filter, Outcome};

/// A call in a list.
pub struct Row<'a> {
    pub call: &'a Call,
    /// How many of its session's earlier calls on this page had the same tool and arguments.
    pub twins: usize,
}

/// The calls of one loop.
pub struct Block<'a> {
    /// It stays the same while the loop goes on.
    pub id: String,
    /// Oldest first.
    pub rows: Vec<Row<'a>>,
    /// What it calls, in the order of a round.
    pub titles: Vec<String>,
    pub calls: u64,
    pub refused: u64,
    /// Whether a loop rule has fired. Otherwise the calls only look alike.
    pub is_flagged: bool,
    /// Whether it may have begun on the next page.
    pub is_cut: bool,
}

pub enum Entry<'a> {
    Single(Row<'a>),
    Folded(Block<'a>),
}

fn target(call: &Call) -> (Plane, &str, &str) {
    (call.plane, &call.server_id, &call.tool_name)
}

/// Makes rows of calls that are listed newest first.
fn rows(calls: &[Call]) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    for (index, call) in calls.iter().enumerate() {
        let is_twin = |other: &&Call| {
            other.arguments_digest == call.arguments_digest
                && target(other) == target(call)
                && other.session_id == call.session_id
                && other.workspace_id == call.workspace_id
        };
        let twins = calls[index + 1..].iter().filter(is_twin).count();
        rows.push(Row { call, twins });
    }
    rows
}

/// Makes a timeline, newest first, of one session's calls.
pub fn timeline(calls: &List<Call>) -> Vec<Entry<'_>> {
    let mut rows = rows(&calls.items);
    rows.reverse();
    let steps = Vec::from_iter(rows.iter().map(|row| step(row.call)));

    // The entries are taken off the end of `rows`, so the newest comes first.
    let mut entries = Vec::new();
    let loops = find_loops(&steps);
    for (number, found) in loops.iter().enumerate().rev() {
        entries.extend(rows.drain(found.end..).rev().map(Entry::Single));
        let mut block = Block::new(rows.split_off(found.start), number);
        block.is_cut = rows.is_empty() && calls.next_cursor.is_some();
        entries.push(Entry::Folded(block));
    }
    entries.extend(rows.into_iter().rev().map(Entry::Single));
    entries
}

/// Whether a loop rule has fired on a call.
fn is_flagged(call: &Call) -> bool {
    // Counted refusals, and those that the first release has stored, have a code but no type.
    let code = call.code.as_deref().unwrap_or_default().to_lowercase();
    call.explanation.loop_type.is_some() || code.ends_with("loop_detected")
}

fn step(call: &Call) -> Step<(Plane, &str, &str), [u8; 32]> {
    let is_flagged = is_flagged(call);
    if call.explanation.count.is_some() {
        return Step::Counted { is_flagged };
    }
    if call.outcome == Some(Outcome::Held) {
        return Step::Apart;
    }
    Step::Call {
        target: target(call),
        arguments: (call.plane != Plane::Llm).then_some(call.arguments_digest.0),
        is_flagged,
    }
}

impl<'a> Block<'a> {
    fn new(rows: Vec<Row<'a>>, number: usize) -> Self {
        let mut titles = Vec::new();
        let mut calls = 0;
        let mut refused = 0;
        for Row { call, .. } in &rows {
            let count = call.explanation.count.unwrap_or(1);
            calls += count;
            if call.code.is_some() {
                refused += count;
            }
            if call.explanation.count.is_none() && !titles.contains(&call.title()) {
                titles.push(call.title());
            }
        }
        Self {
            id: format!("loop {number} of {:?}", BTreeSet::from_iter(&titles)),
            is_flagged: rows.iter().any(|row| is_flagged(row.call)),
            rows,
            titles,
            calls,
            refused,
            is_cut: false,
        }
    }

    /// The reason of its first refusal, or of what was only observed.
    pub fn remark(&self) -> Option<String> {
        self.rows.iter().find_map(|row| row.call.remark())
    }

    /// Says whether its arguments repeated. Model calls and counted refusals cannot tell.
    pub fn repetition(&self) -> String {
        let calls = self.rows.iter().map(|row| row.call);
        let telling =
            calls.filter(|call| call.plane != Plane::Llm && call.explanation.count.is_none());
        let all = Vec::from_iter(telling.map(|call| (target(call), call.arguments_digest.0)));
        match BTreeSet::from_iter(&all).len() {
            _ if all.len() < 2 => String::new(),
            1 => "The arguments were the same each time.".into(),
            few if few * 2 <= all.len() => format!("The same {few} calls kept coming round."),
            _ => "The arguments were not the same each time.".into(),
        }
    }

    pub fn newest(&self) -> &Call {
        self.rows.last().expect("a loop has calls").call
    }
}

#[derive(Template)]
#[template(path = "calls.html")]
struct Calls<'a> {
    request: &'a PageRequest,
    rows: Vec<Row<'a>>,
    next_cursor: &'a Option<String>,
}

pub async fn list(request: PageRequest) -> Page {
    let filter = Filter {
        plane: Plane::parse(request.parameter("plane")),
        ..request.filter()?
    };
    let calls = request
        .service
        .calls(filter, &request.paging(PAGE_SIZE))
        .await?;
    Ok(render(&Calls {
        request: &request,
        rows: rows(&calls.items),
        next_cursor: &calls.next_cursor,
    }))
}

#[derive(Template)]
#[template(path = "call.html")]
struct OneCall<'a> {
    request: &'a PageRequest,
    detail: CallDetail,
    /// Whether the page follows the call. One with content does not, since each reading is recorded.
    is_live: bool,
    captured: Vec<CapturedPart>,
}

/// A call's arguments or its result, laid out for a person.
struct CapturedPart {
    title: &'static str,
    text: String,
    /// Its values one by one, if it is JSON that has any.
    outline: Option<Outline>,
    /// The size of the whole, if this is only its beginning.
    cut_from_bytes: Option<u64>,
}

impl CapturedPart {
    fn new(title: &'static str, captured: &CapturedText) -> Self {
        let is_json = serde_json::from_str::<IgnoredAny>(&captured.text).is_ok();
        let outline = is_json.then(|| Outline::whole(&captured.text));
        Self {
            title,
            text: captured.text.clone(),
            outline: outline.filter(|outline| !outline.fields.is_empty()),
            cut_from_bytes: captured.truncated.then_some(captured.bytes),
        }
    }
}

pub async fn one(mut request: PageRequest) -> Page {
    let id = request.required("id")?;
    let detail = request.service.call(request.chosen_id(), id, true).await?;
    request.set_default("workspace_id", &detail.captured.call.workspace_id);

    let mut captured = Vec::new();
    if let Some(content) = &detail.captured.content {
        for (title, text) in [
            ("Arguments", &content.arguments),
            ("Result", &content.result),
        ] {
            captured.extend(text.as_ref().map(|text| CapturedPart::new(title, text)));
        }
    }
    Ok(render(&OneCall {
        request: &request,
        is_live: detail.captured.content.is_none(),
        detail,
        captured,
    }))
}
