//! Query parameters and bodies. Whatever a route does not know is refused: an ignored `dryrun` would do harm.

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
const MAX_REASON_CHARS: usize = 1000;

pub struct Params {
    given: BTreeMap<String, String>,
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
            if given
                .insert(name.clone(), value.clone())
                .is_some_and(|earlier| earlier != value)
            {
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
        given
            .get("workspace_id")
            .map_or(Ok(()), |id| actor.enter(id))?;
        Ok(Self {
            given,
            known: Vec::new(),
            own_workspace: actor.workspace_id.clone(),
        })
    }
}

impl Params {
    pub fn text(&mut self, name: &'static str) -> Option<String> {
        self.known.push(name);
        self.given.remove(name)
    }

    fn read<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        read: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |text: &str| {
            Error::Invalid(format!(
                "`{name}` must be {expected}, not `{}`",
                excerpt(text)
            ))
        };
        self.text(name)
            .map(|text| read(text.trim()).ok_or_else(|| wrong(&text)))
            .transpose()
    }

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

    /// Several, separated by commas.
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
                .map(|it| it.1)
        };
        self.read(name, &format!("any of {}", names.join(", ")), |text| {
            text.split(',').map(find).collect()
        })
    }

    pub fn switch(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.choice(
            name,
            &[("true", true), ("false", false), ("1", true), ("0", false)],
        )
    }

    /// A bare date stands for `time_of_day` on it, in UTC.
    pub fn time(&mut self, name: &'static str, time_of_day: NaiveTime) -> Result<Option<Time>> {
        self.read(
            name,
            "a date (2026-03-01) or a time with its zone (2026-03-01T09:00:00Z)",
            |text| {
                let day = text
                    .parse()
                    .ok()
                    .map(|day: NaiveDate| day.and_time(time_of_day).and_utc());
                day.or_else(|| text.parse().ok())
            },
        )
    }

    pub fn paging(&mut self) -> Result<Paging> {
        let within = |text: &str| {
            text.parse()
                .ok()
                .filter(|limit| (1..=MAX_LIMIT).contains(limit))
        };
        let limit = self.read("limit", &format!("a number from 1 to {MAX_LIMIT}"), within)?;
        let cursor = self.text("cursor").filter(|cursor| !cursor.is_empty());
        Ok(Paging {
            limit: limit.unwrap_or(DEFAULT_LIMIT),
            cursor,
        })
    }

    pub fn workspace_id(&mut self) -> Option<String> {
        self.text("workspace_id").or(self.own_workspace.clone())
    }

    pub async fn workspace(&mut self, store: &Store) -> Result<Option<String>> {
        let Some(id) = self.workspace_id() else {
            return Ok(None);
        };
        store.check_known(&id).await.map(|()| Some(id))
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

    pub fn only_paging(mut self) -> Result<Paging> {
        let paging = self.paging()?;
        self.finish().map(|()| paging)
    }
}

/// An empty body reads as an empty object.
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

pub fn reason(given: Option<&str>) -> Result<Option<&str>> {
    let reason = given.map(str::trim).filter(|reason| !reason.is_empty());
    if reason.is_some_and(|reason| reason.chars().count() > MAX_REASON_CHARS) {
        return Err(Error::Invalid(format!(
            "`reason` is longer than {MAX_REASON_CHARS} characters"
        )));
    }
    Ok(reason)
}
