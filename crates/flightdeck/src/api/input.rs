//! Reads query parameters and bodies. Whatever a route does not know is refused, because ignoring a
//! misspelt parameter such as `dryrun` would do harm.

use std::collections::BTreeMap;

use arrestor_rules::Time;
use arrestor_rules::text::excerpt;
use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use chrono::{NaiveDate, NaiveTime};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::access::Actor;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::listing::Paging;

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;
const MAX_REMARK_CHARS: usize = 1000;

/// A request's query parameters. A handler takes those that it knows, and then calls `finish`.
pub struct Params {
    /// The parameters that the handler has not taken yet.
    given: BTreeMap<String, String>,
    /// The names that the handler has asked for.
    known: Vec<&'static str>,
    /// The only workspace that the caller may see, if it is limited to one.
    own_workspace: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Params {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let Query::<Vec<(String, String)>>(pairs) =
            Query::try_from_uri(&parts.uri).map_err(|why| Error::Invalid(why.body_text()))?;
        let mut given = BTreeMap::new();
        for (name, value) in pairs {
            let name = if name == "tenant_id" {
                "workspace_id".into()
            } else {
                name
            };
            let earlier = given.insert(name.clone(), value.clone());
            if earlier.is_some_and(|earlier| earlier != value) {
                return Err(Error::Invalid(format!(
                    "`{}` is given twice, with different values",
                    excerpt(&name)
                )));
            }
        }

        let actor = parts
            .extensions
            .get::<Actor>()
            .expect("every route with parameters authenticates");
        if let Some(id) = given.get("workspace_id") {
            actor.enter(id)?;
        }
        Ok(Self {
            given,
            known: Vec::new(),
            own_workspace: actor.workspace_id.clone(),
        })
    }
}

impl Params {
    /// Takes a parameter as it was given.
    pub fn text(&mut self, name: &'static str) -> Option<String> {
        self.known.push(name);
        self.given.remove(name)
    }

    /// Takes a parameter and parses it. `expected` describes a valid value, for the error message.
    fn read<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(name) else {
            return Ok(None);
        };
        match parse(text.trim()) {
            Some(value) => Ok(Some(value)),
            None => Err(Error::Invalid(format!(
                "`{name}` must be {expected}, not `{}`",
                excerpt(&text)
            ))),
        }
    }

    /// Takes a parameter that names one of `choices`.
    pub fn choice<T: Copy>(
        &mut self,
        name: &'static str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>> {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        self.read(name, &format!("one of {}", names.join(", ")), |text| {
            choices
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(text))
                .map(|(_, choice)| *choice)
        })
    }

    /// Takes a parameter that names several of `choices`, separated by commas.
    pub fn choices<T: Copy>(
        &mut self,
        name: &'static str,
        choices: &[(&str, T)],
    ) -> Result<Option<Vec<T>>> {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        let find = |text: &str| {
            choices
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(text.trim()))
                .map(|(_, choice)| *choice)
        };
        self.read(name, &format!("any of {}", names.join(", ")), |text| {
            text.split(',').map(find).collect()
        })
    }

    /// Takes a parameter that is true or false.
    pub fn switch(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.choice(
            name,
            &[("true", true), ("false", false), ("1", true), ("0", false)],
        )
    }

    /// Takes a parameter that is a time. A bare date stands for `time_of_day` on that date, in UTC.
    pub fn time(&mut self, name: &'static str, time_of_day: NaiveTime) -> Result<Option<Time>> {
        let expected = "a date (2026-03-01) or a time with its zone (2026-03-01T09:00:00Z)";
        self.read(name, expected, |text| match text.parse::<NaiveDate>() {
            Ok(day) => Some(day.and_time(time_of_day).and_utc()),
            Err(_) => text.parse().ok(),
        })
    }

    pub fn paging(&mut self) -> Result<Paging> {
        let parse_limit = |text: &str| {
            text.parse()
                .ok()
                .filter(|limit| (1..=MAX_LIMIT).contains(limit))
        };
        let expected = format!("a number from 1 to {MAX_LIMIT}");
        let limit = self.read("limit", &expected, parse_limit)?;
        let cursor = self.text("cursor").filter(|cursor| !cursor.is_empty());
        Ok(Paging {
            limit: limit.unwrap_or(DEFAULT_LIMIT),
            cursor,
        })
    }

    /// Takes `workspace_id`, which defaults to the workspace to which the caller is limited.
    pub fn workspace_id(&mut self) -> Option<String> {
        self.text("workspace_id").or(self.own_workspace.clone())
    }

    /// Takes `workspace_id` in the same way, and checks that the store knows the workspace.
    pub async fn workspace(&mut self, store: &Store) -> Result<Option<String>> {
        let Some(id) = self.workspace_id() else {
            return Ok(None);
        };
        store.check_known(&id).await?;
        Ok(Some(id))
    }

    /// Refuses any parameter that the route did not ask for.
    pub fn finish(self) -> Result<()> {
        let Some(name) = self.given.keys().next() else {
            return Ok(());
        };
        let known = if self.known.is_empty() {
            "none".into()
        } else {
            self.known.join(", ")
        };
        Err(Error::Invalid(format!(
            "`{}` is not a parameter of this route, which takes: {known}",
            excerpt(name)
        )))
    }

    /// Takes the paging parameters, and refuses any others that are left.
    pub fn only_paging(mut self) -> Result<Paging> {
        let paging = self.paging()?;
        self.finish()?;
        Ok(paging)
    }
}

/// Parses a JSON body. An empty body reads as an empty object.
pub fn json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = body
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(body)
        .trim_ascii();
    let text = if body.is_empty() {
        "{}"
    } else {
        str::from_utf8(body).map_err(invalid_body)?
    };
    let value = serde_json::from_str(text).map_err(invalid_body)?;
    arrestor_rules::json::check(text).map_err(invalid_body)?;
    typed(value)
}

/// Converts JSON to `T`. The error names the path of the member that is wrong.
pub fn typed<T: DeserializeOwned>(value: serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(invalid_body)
}

fn invalid_body(why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the JSON body is invalid: {why}"))
}

#[derive(serde::Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reasoned {
    pub reason: Option<String>,
}

/// Trims a reason and checks its length. A blank reason counts as none.
pub fn reason(given: Option<&str>) -> Result<Option<&str>> {
    remark("reason", given)
}

/// As `reason`, for words that a caller's terminal may show.
pub fn message(given: Option<&str>) -> Result<Option<&str>> {
    let message = remark("message", given)?;
    let is_unprintable = |c: char| c.is_control() && !matches!(c, '\n' | '\r' | '\t');
    if message.is_some_and(|message| message.contains(is_unprintable)) {
        return Err(Error::Invalid("`message` holds a control character".into()));
    }
    Ok(message)
}

fn remark<'a>(field: &str, given: Option<&'a str>) -> Result<Option<&'a str>> {
    let remark = given.map(str::trim).filter(|remark| !remark.is_empty());
    if remark.is_some_and(|remark| remark.chars().count() > MAX_REMARK_CHARS) {
        return Err(Error::Invalid(format!(
            "`{field}` is longer than {MAX_REMARK_CHARS} characters"
        )));
    }
    Ok(remark)
}
