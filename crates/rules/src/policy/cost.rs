//! Limits the work that one rule may do on one call, since the caller chooses the arguments' size.
//!
//! The cel crate counts nothing. So each value that a loop reads passes through a function here,
//! which charges for its size and hands it on without a copy.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use cel::common::ast::{CallExpr, EntryExpr, Expr, operators};
use cel::common::types::{CelBytes, CelList, CelMap, CelString};
use cel::common::value::{CowVal, Val};
use cel::{Context, ExecutionError, FunctionContext, IdedExpr};
use regex::Regex;

/// The steps that one evaluation may take. Reading a value is one step.
const MAX_STEPS: usize = 2_000_000;
/// Making a value out of JSON takes memory too, so it counts for more.
const STEPS_PER_CONVERSION: usize = 4;
const STEPS_PER_PATTERN: usize = 10_000;
const TEXT_BYTES_PER_STEP: usize = 64;
/// The name that macros such as `filter` give to their result so far.
const ACCUMULATOR: &str = "@result";

/// A function that gets its arguments as the cel crate holds them, without a copy.
type Function = Box<
    dyn for<'a, 'b> Fn(&mut FunctionContext<'a, 'b>) -> Result<CowVal<'a, 'b>, ExecutionError>
        + Send
        + Sync,
>;

thread_local! {
    /// The steps of the evaluation that runs on this thread. The cel crate's functions have no state.
    static STEPS_TAKEN: Cell<usize> = const { Cell::new(0) };
    /// The regexes that this evaluation has built.
    static PATTERNS: RefCell<HashMap<Arc<String>, Regex>> = RefCell::default();
}

/// How an operation uses a value, which decides how much of it is read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Whole,
    /// A list or a map knows its size.
    Size,
    /// A map finds a key at once.
    Search,
}

impl Use {
    /// The name of the function that charges for it. No rule can spell such a name.
    fn function(self) -> &'static str {
        match self {
            Self::Whole => "@cost.whole",
            Self::Size => "@cost.size",
            Self::Search => "@cost.search",
        }
    }
}

/// Starts the count for a new evaluation.
pub fn reset() {
    STEPS_TAKEN.set(0);
}

/// Ends an evaluation, and fails as `check` does.
pub fn finish() -> Result<(), String> {
    PATTERNS.with_borrow_mut(HashMap::clear);
    check()
}

/// `matches`, for a pattern that is known only during the evaluation. Each is built once.
pub fn matches(text: Arc<String>, pattern: Arc<String>) -> Result<bool, ExecutionError> {
    PATTERNS.with_borrow_mut(|patterns| {
        if let Some(regex) = patterns.get(&pattern) {
            return Ok(regex.is_match(&text));
        }
        charge(STEPS_PER_PATTERN + pattern.len());
        check().map_err(ExecutionError::InternalError)?;
        let regex =
            Regex::new(&pattern).map_err(|why| ExecutionError::function_error("matches", why))?;
        let is_match = regex.is_match(&text);
        patterns.insert(pattern, regex);
        Ok(is_match)
    })
}

/// Fails if the evaluation has passed the limit. An `||` can hide that error from its result.
fn check() -> Result<(), String> {
    if is_over_limit() {
        return Err(format!(
            "its `when` takes over {MAX_STEPS} steps on these arguments"
        ));
    }
    Ok(())
}

/// Charges for JSON of this many values, before it is converted.
pub fn charge_conversion(values: usize) -> Result<(), String> {
    charge(values.saturating_mul(STEPS_PER_CONVERSION));
    check()
}

/// Whether this is the step by which a macro adds to its result. The cel crate does that in place
/// only if it finds its own operator there.
pub fn adds_to_accumulator(call: &CallExpr) -> bool {
    call.args.first().is_some_and(is_accumulator)
}

/// Makes the loops in `expression` charge for what they read. Returns whether it has any.
pub fn meter_loops(expression: &mut IdedExpr, functions: &mut Context) -> Result<bool, String> {
    let mut has_loops = false;
    meter(expression, None, false, &mut has_loops);
    for usage in [Use::Whole, Use::Size, Use::Search] {
        let function: Function = Box::new(move |call| {
            let value = call.args.pop().expect("it was given one argument");
            charge_for(value.as_ref(), usage);
            check().map_err(ExecutionError::InternalError)?;
            Ok(value)
        });
        functions
            .add_function(usage.function(), function)
            .map_err(|why| why.to_string())?;
    }
    Ok(has_loops)
}

/// `usage` is `None` for a value that is only looked into, such as the `a` of `a.b` and `a[0]`.
fn meter(node: &mut IdedExpr, usage: Option<Use>, is_in_loop: bool, has_loops: &mut bool) {
    let mut visit = |child: &mut IdedExpr, usage| meter(child, usage, is_in_loop, has_loops);
    let mut is_reference = false;
    match &mut node.expr {
        Expr::Ident(name) => is_reference = name != ACCUMULATOR,
        Expr::Select(select) => {
            is_reference = true;
            visit(&mut select.operand, None);
        }
        Expr::Call(call) => {
            is_reference = call.func_name == operators::INDEX;
            let operands = call.target.as_deref_mut().into_iter().chain(&mut call.args);
            for (position, operand) in operands.enumerate() {
                visit(operand, use_of_operand(&call.func_name, position));
            }
        }
        Expr::List(list) => {
            for element in &mut list.elements {
                visit(element, Some(Use::Whole));
            }
        }
        Expr::Map(map) => {
            for entry in &mut map.entries {
                if let EntryExpr::MapEntry(pair) = &mut entry.expr {
                    visit(&mut pair.key, Some(Use::Whole));
                    visit(&mut pair.value, Some(Use::Whole));
                }
            }
        }
        Expr::Comprehension(comprehension) => {
            // The loop copies each item of its range.
            visit(&mut comprehension.iter_range, None);
            wrap(&mut comprehension.iter_range, Use::Whole);
            meter(
                &mut comprehension.loop_step,
                Some(Use::Whole),
                true,
                has_loops,
            );
            *has_loops = true;
        }
        Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => {}
    }
    // All other values are made from references, whose size has been charged for.
    if is_in_loop
        && is_reference
        && let Some(usage) = usage
    {
        wrap(node, usage);
    }
}

fn use_of_operand(function: &str, position: usize) -> Option<Use> {
    match (function, position) {
        (operators::INDEX, 0) => None,
        (operators::IN, 1) => Some(Use::Search),
        ("size", _) => Some(Use::Size),
        _ => Some(Use::Whole),
    }
}

fn wrap(node: &mut IdedExpr, usage: Use) {
    let inner = std::mem::take(node);
    node.id = inner.id;
    node.expr = Expr::Call(CallExpr {
        func_name: usage.function().to_owned(),
        target: None,
        args: vec![inner],
    });
}

fn is_accumulator(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Ident(name) if name == ACCUMULATOR)
}

fn charge_for(value: &dyn Val, usage: Use) {
    charge(1);
    if is_over_limit() {
        return;
    }
    if let Some(text) = value.downcast_ref::<CelString>() {
        charge(text.inner().len() / TEXT_BYTES_PER_STEP);
    } else if let Some(bytes) = value.downcast_ref::<CelBytes>() {
        charge(bytes.inner().len() / TEXT_BYTES_PER_STEP);
    } else if let Some(list) = value.downcast_ref::<CelList>()
        && usage != Use::Size
    {
        for item in list.inner() {
            charge_for(item.as_ref(), Use::Whole);
        }
    } else if let Some(map) = value.downcast_ref::<CelMap>()
        && usage == Use::Whole
    {
        for (key, item) in map.inner() {
            charge_for(key.inner(), Use::Whole);
            charge_for(item.as_ref(), Use::Whole);
        }
    }
}

fn charge(steps: usize) {
    STEPS_TAKEN.set(STEPS_TAKEN.get().saturating_add(steps));
}

fn is_over_limit() -> bool {
    STEPS_TAKEN.get() > MAX_STEPS
}
