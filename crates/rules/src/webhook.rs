//! A webhook as a fleet file gives it.

use base64::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use wildmatch::WildMatch;

use crate::audit::kind;
use crate::fleet::check_id;
use crate::settings::value::{choice, list, names};
use crate::text::{check_expanded, excerpt};
use crate::upstream::{is_same_origin, upstream_header, upstream_uri};

/// The type of event that carries a checkpoint. It is sent by webhook, but is in no chain.
pub const CHECKPOINT: &str = "AUDIT_CHECKPOINT";
pub const TEST: &str = "WEBHOOK_TEST";

const PAGERDUTY_URL: &str = "https://events.pagerduty.com/v2/enqueue";
const OPSGENIE_URL: &str = "https://api.opsgenie.com/v2/alerts";
const MAX_SHOWN_ARGUMENTS: usize = 10;
const MAX_ARGUMENT_NAME_BYTES: usize = 100;
const MIN_KEY_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Json,
    Slack,
    PagerDuty,
    Splunk,
    Teams,
    OpsGenie,
}

impl Format {
    pub const ALL: [Self; 6] = [
        Self::Json,
        Self::Slack,
        Self::PagerDuty,
        Self::Splunk,
        Self::Teams,
        Self::OpsGenie,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Slack => "slack",
            Self::PagerDuty => "pagerduty",
            Self::Splunk => "splunk",
            Self::Teams => "teams",
            Self::OpsGenie => "opsgenie",
        }
    }

    /// Whether a Flightdeck of the first release can read a webhook of this format.
    pub fn is_in_first_release(self) -> bool {
        !matches!(self, Self::Teams | Self::OpsGenie)
    }

    /// Whether this format is sent checkpoints. They are for machines, and would only wake a
    /// person.
    fn takes_checkpoints(self) -> bool {
        matches!(self, Self::Json | Self::Splunk)
    }
}

impl TryFrom<String> for Format {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        choice(
            &mut name.into(),
            &Self::ALL.map(|format| (format.name(), format)),
        )
        .map_err(|why| format!("`format` {why}"))
    }
}

impl<'de> Deserialize<'de> for Format {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input)?
            .try_into()
            .map_err(serde::de::Error::custom)
    }
}

/// Where a webhook goes, and what proves it. All of it is secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destination {
    pub url: String,
    /// A `json` webhook's secret, or the vendor's token. Slack and Teams have none but their URL.
    pub credential: String,
}

/// Left out, `url`, `secret` and `token` stay as they are, so that an export can be applied again.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookSpec {
    pub id: String,
    #[serde(default)]
    pub format: Format,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    #[serde(deserialize_with = "event_globs")]
    pub events: Vec<String>,
    /// The arguments that a request for approval shows, by name or by a path such as `invoice.id`.
    #[serde(
        default,
        rename = "show-arguments",
        alias = "showArguments",
        deserialize_with = "list",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub show_arguments: Vec<String>,
}

fn event_globs<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let globs = names(&mut Value::deserialize(input)?)
        .map_err(|why| serde::de::Error::custom(format!("`events` {why}")))?;
    Ok(globs.iter().map(|glob| glob.to_uppercase()).collect())
}

/// The event types that these globs choose.
pub fn chosen_types(globs: &[String], format: Format) -> Vec<&'static str> {
    let globs: Vec<_> = globs.iter().map(|glob| WildMatch::new(glob)).collect();
    let mut types = kind::ALL.to_vec();
    if format.takes_checkpoints() {
        types.push(CHECKPOINT);
    }
    types.retain(|kind| globs.iter().any(|glob| glob.matches(kind)));
    types
}

/// The keys of a Standard Webhooks secret. While one is rotated, it is a comma-separated list, and
/// each signs.
pub fn signing_keys(secret: &str) -> Option<Vec<Vec<u8>>> {
    let mut keys = Vec::new();
    for part in secret.split(',') {
        let encoded = part.trim().strip_prefix("whsec_")?;
        let key = BASE64_STANDARD.decode(encoded).ok()?;
        if key.len() < MIN_KEY_BYTES {
            return None;
        }
        keys.push(key);
    }
    Some(keys)
}

impl WebhookSpec {
    /// Checks the spec. No message repeats a secret, and the URL counts as one.
    pub(crate) fn check(&self) -> Result<(), String> {
        check_id(&self.id)?;
        let format = self.format.name();

        if self.events.is_empty() {
            return Err("`events` is empty; `\"*\"` chooses every event".into());
        }
        for glob in &self.events {
            if chosen_types(std::slice::from_ref(glob), self.format).is_empty() {
                return Err(format!(
                    "`{glob}` in `events` matches no event that a {format} webhook can get"
                ));
            }
        }

        self.check_shown_arguments()?;

        for secret in [&self.url, &self.secret, &self.token].into_iter().flatten() {
            check_expanded("it", secret)?;
        }
        if let Some(url) = &self.url {
            upstream_uri(url)?;
        }

        match (self.format, &self.secret, &self.token) {
            (_, None, None) => Ok(()),
            (Format::Json, Some(secret), None) => match signing_keys(secret) {
                Some(_) => Ok(()),
                None => Err(format!(
                    "the secret must be `whsec_` and the base64 of {MIN_KEY_BYTES} \
                     or more random bytes"
                )),
            },
            (Format::Json, ..) => Err("a json webhook takes a `secret`, and no `token`".into()),
            (Format::Slack | Format::Teams, ..) => {
                Err(format!("a {format} webhook takes only its `url`"))
            }
            (_, None, Some(token)) if token.trim().is_empty() => Err("the `token` is empty".into()),
            (_, None, Some(token)) => upstream_header("token", token).map(drop),
            _ => Err(format!(
                "a {format} webhook takes a `token`, and no `secret`"
            )),
        }
    }

    fn check_shown_arguments(&self) -> Result<(), String> {
        if self.show_arguments.len() > MAX_SHOWN_ARGUMENTS {
            return Err(format!(
                "`show-arguments` takes up to {MAX_SHOWN_ARGUMENTS} names"
            ));
        }
        for name in &self.show_arguments {
            let is_path = name.split('.').all(|step| !step.is_empty());
            if !is_path || name.len() > MAX_ARGUMENT_NAME_BYTES || name.contains('*') {
                return Err(format!(
                    "`show-arguments` has {:?}: give a name or a path such as `invoice.id`, \
                     of up to {MAX_ARGUMENT_NAME_BYTES} bytes and without `*`",
                    excerpt(name)
                ));
            }
        }
        Ok(())
    }

    /// Fills in what the spec leaves out from what is `stored` for the same format.
    pub fn destination(&self, stored: Option<&Destination>) -> Result<Destination, &'static str> {
        let url = match (&self.url, stored) {
            (Some(url), _) => url.trim(),
            (None, Some(stored)) => stored.url.trim(),
            (None, None) if self.format == Format::PagerDuty => PAGERDUTY_URL,
            (None, None) if self.format == Format::OpsGenie => OPSGENIE_URL,
            (None, None) => return Err("needs a `url`"),
        };

        let kept = stored
            .filter(|stored| is_same_origin(&stored.url, url))
            .map(|stored| &stored.credential);
        let given = self.secret.as_ref().or(self.token.as_ref());
        let credential = match (given.or(kept), self.format) {
            (Some(credential), _) => credential.trim(),
            (None, Format::Slack | Format::Teams) => "",
            (None, Format::Json) => {
                return Err("needs a `secret`, also when it moves to another scheme, host or port");
            }
            (None, _) => {
                return Err("needs a `token`, also when it moves to another scheme, host or port");
            }
        };
        Ok(Destination {
            url: url.into(),
            credential: credential.into(),
        })
    }
}
