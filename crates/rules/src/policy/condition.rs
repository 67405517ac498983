//! A rule's `when`. The cel crate only parses ahead of time, so names are checked and regexes built
//! here.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock};

use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, SourceInfo, operators};
use cel::objects::{Key, Map};
use cel::{Context, Env, ExecutionError, IdedExpr, ResolveResult, Value};
use regex::Regex;
use serde_json::value::RawValue;

use super::{Facts, cost};
use crate::call::{Plane, SessionId};
use crate::json::{self, Object};

const MAX_BYTES: usize = 2048;
const MAX_DEPTH: usize = 32;
const VARIABLES: [&str; 13] = [
    "plane", "key", "session", "server", "tool", "args", "model", "agent", "caller", "skill",
    "now", "command", "claims",
];

type Arithmetic = fn(Value, Value) -> ResolveResult;
const ARITHMETIC: [(&str, Arithmetic); 5] = [
    (operators::ADD, |a, b| a + b),
    (operators::SUBSTRACT, |a, b| a - b),
    (operators::MULTIPLY, |a, b| a * b),
    (operators::DIVIDE, |a, b| a / b),
    (operators::MODULO, |a, b| a % b),
];

static LIBRARY: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

/// A compiled `when` expression.
pub struct Condition {
    expression: IdedExpr,
    functions: Context<'static, 'static>,
    variables: BTreeSet<&'static str>,
    /// The names by which it may look into `args`.
    fields: BTreeSet<String>,
    /// Whether it uses `args` as a whole. Otherwise it needs only the members in `fields`, however
    /// large the rest is.
    reads_all_args: bool,
    pub has_loops: bool,
}

/// A call's arguments, once the first rule has read them as an object. `None` if they are not one.
pub type ParsedArguments<'a> = OnceCell<Option<Cow<'a, Object<'a>>>>;

/// The id of the expression that has a mistake, and what the mistake is.
type CompileError = (u64, String);

impl Condition {
    pub fn compile(source: &str) -> Result<Self, String> {
        if source.len() > MAX_BYTES || source.contains('\0') {
            return Err(format!("it is up to {MAX_BYTES} bytes of text"));
        }

        // The parser recurses deeply, and an async task's stack is small, so it gets its own
        // thread.
        let compile = || Self::compile_on_this_thread(source);
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(64 << 20)
                .spawn_scoped(scope, compile)
                .map_err(|why| why.to_string())?;
            thread.join().map_err(|_| "it cannot be parsed")?
        })
    }

    fn compile_on_this_thread(source: &str) -> Result<Self, String> {
        let explain = |error: &cel::ParseError| {
            format!(
                "line {}, column {}: {}",
                error.pos.0, error.pos.1, error.msg
            )
        };
        let (mut expression, source_info) = LIBRARY
            .parser()
            .parse_with_source_info(source)
            .map_err(|failure| failure.errors.first().map(explain).unwrap_or_default())?;

        let mut condition = Self {
            expression: IdedExpr::default(),
            functions: Context::with_env(LIBRARY.clone()),
            variables: BTreeSet::new(),
            fields: BTreeSet::new(),
            reads_all_args: false,
            has_loops: false,
        };
        condition
            .prepare(&mut expression, &[], 0)
            .map_err(|(id, why)| format!("{}: {why}", line_and_column(source, &source_info, id)))?;
        condition.has_loops = cost::meter_loops(&mut expression, &mut condition.functions)?;
        Ok(Self {
            expression,
            ..condition
        })
    }

    /// Checks an expression and everything in it, and records which variables and fields it reads.
    ///
    /// `bound` holds the names that enclosing macros such as `exists` have introduced.
    fn prepare(
        &mut self,
        node: &mut IdedExpr,
        bound: &[&str],
        depth: usize,
    ) -> Result<(), CompileError> {
        let id = node.id;
        if depth > MAX_DEPTH {
            return Err((
                id,
                format!("it is nested more than {MAX_DEPTH} levels deep"),
            ));
        }

        let mut bound = bound.to_vec();
        let children: Vec<&mut IdedExpr> = match &mut node.expr {
            Expr::Ident(name) if bound.contains(&name.as_str()) => vec![],
            Expr::Ident(name) => {
                self.reads_all_args |= name == "args";
                return self.declare(name).map_err(|why| (id, why));
            }
            Expr::Select(select) => {
                self.fields.insert(select.field.clone());
                match &select.operand.expr {
                    Expr::Ident(name) if name == "args" => {
                        return self.declare(name).map_err(|why| (id, why));
                    }
                    _ => vec![&mut select.operand],
                }
            }
            Expr::Call(call) => {
                self.bind(id, call).map_err(|why| (id, why))?;
                call.target
                    .as_deref_mut()
                    .into_iter()
                    .chain(&mut call.args)
                    .collect()
            }
            Expr::Comprehension(comprehension) => {
                self.prepare(&mut comprehension.iter_range, &bound, depth + 1)?;
                bound.push(comprehension.iter_var.as_str());
                bound.push(comprehension.accu_var.as_str());
                if let Some(second_variable) = &comprehension.iter_var2 {
                    bound.push(second_variable.as_str());
                }
                vec![
                    &mut comprehension.accu_init,
                    &mut comprehension.loop_cond,
                    &mut comprehension.loop_step,
                    &mut comprehension.result,
                ]
            }
            Expr::List(list) => list.elements.iter_mut().collect(),
            Expr::Map(map) => {
                let pairs = map
                    .entries
                    .iter_mut()
                    .filter_map(|entry| match &mut entry.expr {
                        EntryExpr::MapEntry(pair) => Some([&mut pair.key, &mut pair.value]),
                        EntryExpr::StructField(_) => None,
                    });
                pairs.flatten().collect()
            }
            Expr::Literal(_) => vec![],
            Expr::Struct(_) | Expr::Unspecified => {
                return Err((id, "there are no message types".into()));
            }
        };

        for child in children {
            self.prepare(child, &bound, depth + 1)?;
        }
        Ok(())
    }

    /// Records that the condition reads this variable. Any other name must be that of a type.
    fn declare(&mut self, name: &str) -> Result<(), String> {
        if let Some(known) = VARIABLES.into_iter().find(|known| *known == name) {
            self.variables.insert(known);
            return Ok(());
        }
        let identifier = IdedExpr {
            id: 0,
            expr: Expr::Ident(name.into()),
        };
        let is_type = self.functions.resolve(&identifier).is_ok();
        if !is_type {
            return Err(format!("`{name}` is not one of {}", VARIABLES.join(", ")));
        }
        Ok(())
    }

    /// Checks a function's name, and points the call at a function of our own where the library's
    /// falls short.
    fn bind(&mut self, id: u64, call: &mut CallExpr) -> Result<(), String> {
        if cost::adds_to_accumulator(call) {
            return Ok(());
        }
        let name = call.func_name.as_str();
        let own_name = format!("@{id}");
        let literal = match call.args.last().map(|last| &last.expr) {
            Some(Expr::Literal(LiteralValue::String(text))) => Some(text.to_string()),
            _ => None,
        };
        let arithmetic = ARITHMETIC
            .into_iter()
            .find(|(operator, _)| *operator == name);

        let added = if let Some((_, operate)) = arithmetic {
            // A rule cannot know whether an agent's number will have a fraction.
            self.functions
                .add_function(&own_name, move |a: Value, b: Value| match (a, b) {
                    (Value::Int(a), b @ Value::Float(_)) => operate(Value::Float(a as f64), b),
                    (a @ Value::Float(_), Value::Int(b)) => operate(a, Value::Float(b as f64)),
                    (a, b) => operate(a, b),
                })
        } else if name == "matches"
            && let Some(pattern) = &literal
        {
            let regex = Regex::new(pattern).map_err(|why| why.to_string())?;
            call.args.pop();
            if let Some(text) = call.target.take() {
                call.args.push(*text);
            }
            self.functions
                .add_function(&own_name, move |text: Arc<String>| regex.is_match(&text))
        } else if name == "matches" {
            if let Some(text) = call.target.take() {
                call.args.insert(0, *text);
            }
            self.functions.add_function(&own_name, cost::matches)
        } else {
            if name == operators::INDEX
                && let Some(field) = literal
            {
                self.fields.insert(field);
            }
            // The library tells what it has only by refusing a second function of that name.
            let exists = Context::with_env(LIBRARY.clone())
                .add_function(name, || true)
                .is_err();
            let is_operator = !name.starts_with(char::is_alphabetic);
            return if exists || is_operator {
                Ok(())
            } else {
                Err(format!("there is no function `{name}`"))
            };
        };
        call.func_name = own_name;
        added.map_err(|why| why.to_string())
    }

    pub fn variables(&self) -> Vec<&'static str> {
        self.variables.iter().copied().collect()
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    /// Evaluates the condition for one operation of a call.
    pub fn holds<'a>(
        &self,
        facts: Facts<'a>,
        parsed: &ParsedArguments<'a>,
        operation: &str,
    ) -> Result<bool, String> {
        cost::reset();
        let call = facts.call;
        let parse_arguments = || Object::parse(facts.arguments).ok().map(Cow::Owned);
        let mut scope = self.functions.new_inner_scope();
        for &name in &self.variables {
            let value = match (name, call.plane) {
                ("args", _) => match parsed.get_or_init(parse_arguments) {
                    Some(object) => self.convert_arguments(object)?,
                    None => self.convert(facts.arguments)?,
                },
                ("now", _) => Value::Timestamp(facts.now.fixed_offset()),
                ("claims", _) => convert_claims(facts.claims.into_iter().flatten()),
                ("plane", plane) => plane.name().into(),
                ("key", _) => facts.key_name.into(),
                ("session", _) => call.session.as_ref().map_or("", SessionId::as_str).into(),
                ("server", _) => call.server().unwrap_or_default().into(),
                ("agent", Plane::A2a) => (*call.target).into(),
                ("command", _) => call.local.as_ref().map_or("", |tool| &tool.command).into(),
                ("tool", Plane::Mcp | Plane::Local)
                | ("model", Plane::Llm)
                | ("skill", Plane::A2a) => operation.into(),
                ("caller", _) => facts.caller.into(),
                _ => "".into(),
            };
            scope.add_variable_from_value(name, value);
        }

        // The library's own messages are not passed on: they quote values, and a refusal goes into
        // the audit chain.
        let result = scope.resolve(&self.expression);
        cost::finish()?;
        match result {
            Ok(Value::Bool(holds)) => Ok(holds),
            Ok(_) => Err("its `when` is neither true nor false".into()),
            Err(ExecutionError::NoSuchKey(name)) if self.fields.contains(&*name) => {
                Err(format!("there is no `{name}`"))
            }
            Err(_) => {
                Err("a value is missing, or not of the type or range that its `when` needs".into())
            }
        }
    }

    /// Converts as much of the arguments as the condition reads, if that is within its limit.
    fn convert_arguments(&self, arguments: &Object) -> Result<Value, String> {
        for (key, value) in arguments.members() {
            if self.reads_all_args || self.fields.contains(key) {
                cost::charge_conversion(json::count_values(value.get()))?;
            }
        }
        self.convert_object(arguments, self.reads_all_args)
    }

    /// Converts an object to a CEL map, with all its members or only those that the condition
    /// names.
    fn convert_object(&self, object: &Object, all_members: bool) -> Result<Value, String> {
        let mut members = HashMap::new();
        for (key, value) in object.members() {
            let is_named = self.fields.contains(key);
            // An upstream that ignores letter case would read another value than the rule did.
            if !is_named
                && let Some(field) = self.fields.iter().find(|field| json::folds_to(key, field))
            {
                return Err(format!("a key differs from `{field}` only in letter case"));
            }
            if all_members || is_named {
                members.insert(Key::from(key), self.convert(value.get())?);
            }
        }
        Ok(Value::Map(Map {
            map: members.into(),
        }))
    }

    /// Converts JSON to a CEL value.
    fn convert(&self, json: &str) -> Result<Value, String> {
        match json.as_bytes().first() {
            Some(b'{') => {
                let object = Object::parse(json).map_err(|why| why.to_string())?;
                self.convert_object(&object, true)
            }
            Some(b'[') => {
                let items: Vec<&RawValue> =
                    serde_json::from_str(json).map_err(|why| why.to_string())?;
                let values = items
                    .iter()
                    .map(|item| self.convert(item.get()))
                    .collect::<Result<Vec<_>, _>>()?;
                Ok(Value::List(Arc::new(values)))
            }
            Some(b'"') => Ok(json::unquoted(json).into_owned().into()),
            _ => Ok(scalar(json)),
        }
    }
}

/// Converts a token's claims, or the members of one of them, to a CEL map.
fn convert_claims<'a>(claims: impl Iterator<Item = (&'a String, &'a serde_json::Value)>) -> Value {
    let members: HashMap<Key, Value> = claims
        .map(|(name, claim)| (Key::from(name.as_str()), convert_claim(claim)))
        .collect();
    Value::Map(Map {
        map: members.into(),
    })
}

fn convert_claim(claim: &serde_json::Value) -> Value {
    match claim {
        serde_json::Value::Object(members) => convert_claims(members.iter()),
        serde_json::Value::Array(items) => {
            Value::List(Arc::new(items.iter().map(convert_claim).collect()))
        }
        serde_json::Value::String(text) => text.as_str().into(),
        other => scalar(&other.to_string()),
    }
}

/// Converts a float, to an integer if it is whole. JSON does not tell 10 from 10.0, so neither may
/// a rule.
fn number(float: f64) -> Value {
    if float.fract() == 0.0 && float.abs() < 1e15 {
        Value::Int(float as i64)
    } else {
        Value::Float(float)
    }
}

/// Converts JSON that is a number, a boolean or null.
fn scalar(json: &str) -> Value {
    if let Ok(integer) = json.parse::<i64>() {
        Value::Int(integer)
    } else if let Ok(float) = json.parse::<f64>() {
        number(float)
    } else if let Ok(boolean) = json.parse::<bool>() {
        Value::Bool(boolean)
    } else {
        Value::Null
    }
}

/// Says where the expression with this id starts in the source.
fn line_and_column(source: &str, source_info: &SourceInfo, id: u64) -> String {
    let before = source_info
        .offset_for(id)
        .and_then(|(start, _)| source.get(..start as usize))
        .unwrap_or_default();
    let line = before.matches('\n').count() + 1;
    let start_of_line = before.rsplit('\n').next().unwrap_or_default();
    let column = start_of_line.chars().count() + 1;
    format!("line {line}, column {column}")
}
