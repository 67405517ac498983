//! What a server has said in one JSON-RPC message.

use std::borrow::Cow;

use arrestor_rules::audit::Outcome;
use arrestor_rules::json::Object;
use serde::Deserialize;
use serde_json::value::RawValue;

/// One JSON-RPC message from a server. Anything else reads as a message with no members.
#[derive(Default, Deserialize)]
pub struct Said<'a> {
    #[serde(borrow)]
    pub id: Option<&'a RawValue>,
    pub method: Option<Cow<'a, str>>,
    params: Option<&'a RawValue>,
    result: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Success,
    /// A result with `isError`.
    ToolError,
    NeedsInput,
    /// A JSON-RPC error.
    Error,
}

impl Kind {
    pub fn outcome(self) -> Outcome {
        if matches!(self, Self::Success | Self::NeedsInput) {
            Outcome::Success
        } else {
            Outcome::Error
        }
    }
}

impl<'a> Said<'a> {
    pub fn read(message: &'a [u8]) -> Self {
        serde_json::from_slice(message).unwrap_or_default()
    }

    /// The result or the error, if this is a response.
    pub fn answer(&self) -> Option<(Kind, &'a str)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Facts {
            is_error: Option<bool>,
            result_type: Option<String>,
        }
        if let Some(error) = self.error {
            return Some((Kind::Error, error.get()));
        }
        let result = self.result?.get();
        let kind = match serde_json::from_str(result) {
            Ok(Facts {
                result_type: Some(kind),
                ..
            }) if kind == "input_required" => Kind::NeedsInput,
            Ok(Facts {
                is_error: None | Some(false),
                ..
            }) => Kind::Success,
            _ => Kind::ToolError,
        };
        Some((kind, result))
    }

    /// The parameters, if this is a progress notification.
    pub fn progress(&self) -> Option<Object<'a>> {
        let params = self
            .params
            .filter(|_| self.method.as_deref() == Some("notifications/progress"))?;
        Object::parse(params.get()).ok()
    }
}
