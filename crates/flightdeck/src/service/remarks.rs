//! Checks the words that a person gives with an action.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::{Error, Result};

const MAX_REMARK_CHARS: usize = 1000;

#[derive(Deserialize, JsonSchema)]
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
