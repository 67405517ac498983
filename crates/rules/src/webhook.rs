//! A webhook as a fleet file gives it.

use base64::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use wildmatch::WildMatch;

use crate::audit::kind;
use crate::fleet::check_id;
use crate::settings::value::{choice, names};
use crate::text::check_expanded;
use crate::upstream::{upstream_header, upstream_uri};

/// Sent by webhook, but in no chain.
pub const CHECKPOINT: &str = "AUDIT_CHECKPOINT";
pub const TEST: &str = "WEBHOOK_TEST";

const PAGERDUTY_URL: &str = "https://events.pagerduty.com/v2/enqueue";
const MIN_KEY_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Json,
    Slack,
    PagerDuty,
    Splunk,
}

impl Format {
    pub const ALL: [Self; 4] = [Self::Json, Self::Slack, Self::PagerDuty, Self::Splunk];

    pub fn name(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Slack => "slack",
            Self::PagerDuty => "pagerduty",
            Self::Splunk => "splunk",
        }
    }

    /// Checkpoints are for machines. They would only wake a person.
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
    /// A `json` webhook's secret, or the vendor's token. Slack has none but its URL.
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
}

fn event_globs<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let globs = names(&mut Value::deserialize(input)?)
        .map_err(|why| serde::de::Error::custom(format!("`events` {why}")))?;
    Ok(globs.iter().map(|glob| glob.to_uppercase()).collect())
}

/// The event types that these globs choose.
pub fn chosen_types(globs: &[String], format: Format) -> Vec<&'static str> {
    let globs: Vec<_> = globs.iter().map(|glob| WildMatch::new(glob)).collect();
    let all = kind::ALL
        .iter()
        .copied()
        .chain(format.takes_checkpoints().then_some(CHECKPOINT));
    all.filter(|kind| globs.iter().any(|glob| glob.matches(kind)))
        .collect()
}

/// The keys of a Standard Webhooks secret. While one is rotated, it is a comma-separated list, and each signs.
pub fn signing_keys(secret: &str) -> Option<Vec<Vec<u8>>> {
    let key = |secret: &str| {
        BASE64_STANDARD
            .decode(secret.trim().strip_prefix("whsec_")?)
            .ok()
    };
    secret
        .split(',')
        .map(|secret| key(secret).filter(|key| key.len() >= MIN_KEY_BYTES))
        .collect()
}

impl WebhookSpec {
    /// No message repeats a secret, and the URL is one.
    pub(crate) fn check(&self) -> Result<(), String> {
        check_id(&self.id)?;
        let format = self.format.name();
        if self.events.is_empty() {
            return Err("`events` is empty; `\"*\"` chooses every event".into());
        }
        if let Some(glob) = self
            .events
            .iter()
            .find(|glob| chosen_types(&[(*glob).clone()], self.format).is_empty())
        {
            return Err(format!(
                "`{glob}` in `events` matches no event that a {format} webhook can get"
            ));
        }
        [&self.url, &self.secret, &self.token]
            .into_iter()
            .flatten()
            .try_for_each(|it| check_expanded("it", it))?;
        self.url.as_deref().map(upstream_uri).transpose()?;
        match (self.format, &self.secret, &self.token) {
            (_, None, None) => Ok(()),
            (Format::Json, Some(secret), None) => signing_keys(secret).map(drop).ok_or_else(|| {
                format!("the secret must be `whsec_` and the base64 of {MIN_KEY_BYTES} or more random bytes")
            }),
            (Format::Json, ..) => Err("a json webhook takes a `secret`, and no `token`".into()),
            (Format::Slack, ..) => Err("a slack webhook takes only its `url`".into()),
            (_, None, Some(token)) if token.trim().is_empty() => Err("the `token` is empty".into()),
            (_, None, Some(token)) => upstream_header("token", token).map(drop),
            _ => Err(format!("a {format} webhook takes a `token`, and no `secret`")),
        }
    }

    /// Fills in what the spec leaves out from what is `stored` for the same format.
    pub fn destination(&self, stored: Option<&Destination>) -> Result<Destination, &'static str> {
        let usual = (self.format == Format::PagerDuty).then_some(PAGERDUTY_URL);
        let url = self
            .url
            .as_deref()
            .or(stored.map(|stored| &*stored.url))
            .or(usual)
            .ok_or("needs a `url`")?
            .trim();
        let host = |url| {
            upstream_uri(url)
                .ok()
                .and_then(|uri| uri.host().map(str::to_owned))
        };
        // Otherwise whoever may edit a webhook could have its token sent to themselves.
        let kept = stored
            .filter(|stored| host(&stored.url) == host(url))
            .map(|stored| &stored.credential);
        let credential = match (
            self.secret.as_ref().or(self.token.as_ref()).or(kept),
            self.format,
        ) {
            (Some(credential), _) => credential.trim(),
            (None, Format::Slack) => "",
            (None, Format::Json) => {
                return Err("needs a `secret`, also when it moves to another host");
            }
            (None, _) => return Err("needs a `token`, also when it moves to another host"),
        };
        Ok(Destination {
            url: url.into(),
            credential: credential.into(),
        })
    }
}
