//! A rule's `when`. The cel crate only parses ahead of time, so names are checked and regexes built here.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock};

use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, SourceInfo, operators};
use cel::objects::{Key, Map};
use cel::{Context, Env, ExecutionError, IdedExpr, ResolveResult, Value};
use regex::Regex;
use serde_json::value::RawValue;

use super::Facts;
use crate::call::{Plane, SessionId};
use crate::json::{self, Object};

const MAX_BYTES: usize = 2048;
const MAX_DEPTH: usize = 32;
const VARIABLES: [&str; 11] = [
    "plane", "key", "session", "server", "tool", "args", "model", "agent", "caller", "skill", "now",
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

pub struct Condition {
    expression: IdedExpr,
    functions: Context<'static, 'static>,
    variables: BTreeSet<&'static str>,
    /// The names by which it may look into `args`.
    fields: BTreeSet<String>,
    /// Otherwise it needs only those members of `args`, however large the rest is.
    reads_all_args: bool,
}

/// A call's arguments, once the first rule has read them as an object. `None` if they are not one.
pub type Parsed<'a> = OnceCell<Option<Object<'a>>>;

/// A mistake, and the id of the expression that has it.
type Mistake = (u64, String);

impl Condition {
    pub fn compile(source: &str) -> Result<Self, String> {
        if source.len() > MAX_BYTES || source.contains('\0') {
            return Err(format!("it is up to {MAX_BYTES} bytes of text"));
        }
        // The parser recurses deeply, and an async task's stack is small.
        let compile = || Self::compile_here(source);
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(64 << 20)
                .spawn_scoped(scope, compile);
            thread
                .map_err(|why| why.to_string())?
                .join()
                .map_err(|_| "it cannot be parsed")?
        })
    }

    fn compile_here(source: &str) -> Result<Self, String> {
        let (mut expression, places) =
            LIBRARY
                .parser()
                .parse_with_source_info(source)
                .map_err(|failure| {
                    let explain = |error: &cel::ParseError| {
                        format!(
                            "line {}, column {}: {}",
                            error.pos.0, error.pos.1, error.msg
                        )
                    };
                    failure.errors.first().map(explain).unwrap_or_default()
                })?;
        let (variables, fields, reads_all_args) = Default::default();
        let functions = Context::with_env(LIBRARY.clone());
        let mut condition = Self {
            expression: IdedExpr::default(),
            functions,
            variables,
            fields,
            reads_all_args,
        };
        condition
            .prepare(&mut expression, &[], 0)
            .map_err(|(id, why)| format!("{}: {why}", place(source, &places, id)))?;
        Ok(Self {
            expression,
            ..condition
        })
    }

    fn prepare(
        &mut self,
        node: &mut IdedExpr,
        bound: &[&str],
        depth: usize,
    ) -> Result<(), Mistake> {
        let (id, mut bound) = (node.id, bound.to_vec());
        let children: Vec<&mut IdedExpr> = match &mut node.expr {
            _ if depth > MAX_DEPTH => {
                return Err((
                    id,
                    format!("it is nested more than {MAX_DEPTH} levels deep"),
                ));
            }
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
            Expr::Comprehension(it) => {
                self.prepare(&mut it.iter_range, &bound, depth + 1)?;
                bound.extend(
                    [&it.iter_var, &it.accu_var]
                        .into_iter()
                        .chain(&it.iter_var2)
                        .map(String::as_str),
                );
                vec![
                    &mut it.accu_init,
                    &mut it.loop_cond,
                    &mut it.loop_step,
                    &mut it.result,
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
        children
            .into_iter()
            .try_for_each(|child| self.prepare(child, &bound, depth + 1))
    }

    fn declare(&mut self, name: &str) -> Result<(), String> {
        let is_type = || {
            self.functions
                .resolve(&IdedExpr {
                    id: 0,
                    expr: Expr::Ident(name.into()),
                })
                .is_ok()
        };
        match VARIABLES.iter().find(|known| **known == name) {
            Some(known) => _ = self.variables.insert(known),
            None if is_type() => {}
            None => return Err(format!("`{name}` is not one of {}", VARIABLES.join(", "))),
        }
        Ok(())
    }

    /// Checks a function's name, and points the call at a function of our own where the library's falls short.
    fn bind(&mut self, id: u64, call: &mut CallExpr) -> Result<(), String> {
        let (name, own_name) = (call.func_name.as_str(), format!("@{id}"));
        let literal = match call.args.last().map(|last| &last.expr) {
            Some(Expr::Literal(LiteralValue::String(text))) => Some(text.to_string()),
            _ => None,
        };
        let added = if let Some((_, operate)) = ARITHMETIC
            .into_iter()
            .find(|(operator, _)| *operator == name)
        {
            // A rule cannot know whether an agent's number will have a fraction.
            self.functions
                .add_function(&own_name, move |a: Value, b: Value| match (a, b) {
                    (Value::Int(a), b @ Value::Float(_)) => operate(Value::Float(a as f64), b),
                    (a @ Value::Float(_), Value::Int(b)) => operate(a, Value::Float(b as f64)),
                    (a, b) => operate(a, b),
                })
        } else if let Some(pattern) = literal.as_ref().filter(|_| name == "matches") {
            let regex = Regex::new(pattern).map_err(|why| why.to_string())?;
            call.args.pop();
            call.args.extend(call.target.take().map(|text| *text));
            self.functions
                .add_function(&own_name, move |text: Arc<String>| regex.is_match(&text))
        } else {
            self.fields
                .extend(literal.filter(|_| name == operators::INDEX));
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

    pub fn holds<'a>(
        &self,
        facts: Facts<'a>,
        parsed: &Parsed<'a>,
        operation: &str,
    ) -> Result<bool, String> {
        let (call, mut scope) = (facts.call, self.functions.new_inner_scope());
        for &name in &self.variables {
            let value = match (name, call.plane) {
                ("args", _) => match parsed.get_or_init(|| Object::parse(facts.arguments).ok()) {
                    Some(object) => self.convert_object(object, self.reads_all_args)?,
                    None => self.convert(facts.arguments)?,
                },
                ("now", _) => Value::Timestamp(facts.now.fixed_offset()),
                ("plane", plane) => plane.name().into(),
                ("key", _) => facts.key_name.into(),
                ("session", _) => call.session.as_ref().map_or("", SessionId::as_str).into(),
                ("server", Plane::Mcp) | ("agent", Plane::A2a) => (*call.target).into(),
                ("tool", Plane::Mcp) | ("model", Plane::Llm) | ("skill", Plane::A2a) => {
                    operation.into()
                }
                ("caller", _) => facts.caller.into(),
                _ => "".into(),
            };
            scope.add_variable_from_value(name, value);
        }
        // The library's own messages quote values, and a refusal goes into the audit chain.
        match scope.resolve(&self.expression) {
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

    fn convert_object(&self, object: &Object, wholly: bool) -> Result<Value, String> {
        let mut members = HashMap::new();
        for (key, value) in object.members() {
            let is_named = self.fields.contains(key);
            // An upstream that ignores letter case would read another value than the rule did.
            if let Some(field) = self
                .fields
                .iter()
                .find(|field| !is_named && json::folds_to(key, field))
            {
                return Err(format!("a key differs from `{field}` only in letter case"));
            }
            if wholly || is_named {
                members.insert(Key::from(key), self.convert(value.get())?);
            }
        }
        Ok(Value::Map(Map {
            map: members.into(),
        }))
    }

    fn convert(&self, json: &str) -> Result<Value, String> {
        Ok(match json.as_bytes().first() {
            Some(b'{') => {
                self.convert_object(&Object::parse(json).map_err(|why| why.to_string())?, true)?
            }
            Some(b'[') => {
                let items: Vec<&RawValue> =
                    serde_json::from_str(json).map_err(|why| why.to_string())?;
                Value::List(Arc::new(
                    items
                        .iter()
                        .map(|item| self.convert(item.get()))
                        .collect::<Result<_, _>>()?,
                ))
            }
            Some(b'"') => json::unquoted(json).into_owned().into(),
            _ => (json.parse().map(Value::Int).ok())
                .or_else(|| json.parse().map(number).ok())
                .or_else(|| json.parse().map(Value::Bool).ok())
                .unwrap_or(Value::Null),
        })
    }
}

/// JSON does not tell 10 from 10.0, so neither may a rule.
fn number(float: f64) -> Value {
    if float.fract() == 0.0 && float.abs() < 1e15 {
        Value::Int(float as i64)
    } else {
        Value::Float(float)
    }
}

fn place(source: &str, places: &SourceInfo, id: u64) -> String {
    let before = places
        .offset_for(id)
        .and_then(|(start, _)| source.get(..start as usize))
        .unwrap_or_default();
    let column = before
        .rsplit('\n')
        .next()
        .unwrap_or_default()
        .chars()
        .count()
        + 1;
    format!("line {}, column {column}", before.matches('\n').count() + 1)
}
