//! How the model APIs differ.

use arrestor_rules::content::JSON_LANE;
use arrestor_rules::json::Object;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::sse::Event;
use arrestor_rules::upstream::Api;
use serde_json::{Value, json};

use crate::planes::filter::{Delta, Streaming};

/// Where a chat delta has text, apart from its tool calls.
const CHAT_TEXTS: [&str; 6] = [
    "content",
    "refusal",
    "reasoning",
    "reasoning_content",
    "audio/transcript",
    "function_call/arguments",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Chat,
    Responses,
    Embeddings,
    Messages,
    CountTokens,
}

/// Where a stream stands after an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Running,
    /// All is said, though usage may follow. Not every provider says `[DONE]` after that.
    Complete,
    Ended,
    Failed,
}

impl Dialect {
    pub fn at(route: &str) -> Option<Self> {
        Some(match route {
            "chat/completions" => Self::Chat,
            "responses" => Self::Responses,
            "embeddings" => Self::Embeddings,
            "messages" => Self::Messages,
            "messages/count_tokens" => Self::CountTokens,
            _ => return None,
        })
    }

    pub fn api(self) -> Api {
        if matches!(self, Self::Messages | Self::CountTokens) {
            Api::Anthropic
        } else {
            Api::OpenAi
        }
    }

    /// The most tokens that the request lets the model write.
    pub fn output_limit(self, request: &Object, default: u32) -> Result<u64, Refusal> {
        let number = |name| match request
            .get(name)?
            .map(|json| json.get().trim_matches('"').parse::<f64>())
        {
            Some(Err(_)) => {
                Err(Cause::InvalidRequest.saying(format_args!("`{name}` must be a number")))
            }
            number => Ok(number
                .and_then(Result::ok)
                .filter(|number| *number > 0.0)
                .map(|number| number as u64)),
        };
        let limit = match self {
            Self::Embeddings | Self::CountTokens => return Ok(0),
            Self::Responses => number("max_output_tokens")?,
            Self::Chat | Self::Messages => {
                number("max_tokens")?.max(number("max_completion_tokens")?)
            }
        };
        Ok(limit
            .unwrap_or(default.into())
            .saturating_mul(number("n")?.unwrap_or(1)))
    }

    /// No route here could fetch the result of such a call, and what it uses would never be seen.
    pub fn refuse_background(self, request: &Object) -> Result<(), Refusal> {
        match request
            .get("background")?
            .filter(|it| self == Self::Responses && it.get() != "false")
        {
            Some(_) => Err(Cause::InvalidRequest
                .saying("`background` is not supported; stream the response instead")),
            None => Ok(()),
        }
    }

    /// Whether it asks for a stream that would not say what it has used.
    pub fn lacks_usage(self, request: &Object) -> Result<bool, Refusal> {
        let is_set = |object: &Object, name| {
            object
                .get(name)
                .map(|json| json.is_some_and(|json| json.get() == "true"))
        };
        Ok(self == Self::Chat
            && is_set(request, "stream")?
            && !is_set(&request.object("stream_options")?, "include_usage")?)
    }

    pub fn stage(self, event: &Event, parsed: &Value) -> Stage {
        match parsed["type"].as_str() {
            Some("message_stop" | "response.completed" | "response.incomplete") => Stage::Ended,
            Some("error" | "response.failed") => Stage::Failed,
            _ if event.data() == b"[DONE]" => Stage::Ended,
            _ if parsed["error"].is_object() => Stage::Failed,
            _ if choices(parsed).any(|(_, choice)| is_finished(choice)) => Stage::Complete,
            _ => Stage::Running,
        }
    }

    /// No SDK notices a stream that merely closes.
    pub fn error_event(self, mut error: Value) -> Event {
        match self {
            Self::Chat => Event::message(json!({ "error": error }).to_string()),
            Self::Responses => {
                error["type"] = "error".into();
                Event::named("error", error.to_string())
            }
            _ => Event::named(
                "error",
                json!({ "type": "error", "error": error }).to_string(),
            ),
        }
    }
}

fn is_finished(choice: &Value) -> bool {
    choice["finish_reason"]
        .as_str()
        .is_some_and(|reason| !reason.is_empty())
}

fn choices(event: &Value) -> impl Iterator<Item = (usize, &Value)> {
    event["choices"]
        .as_array()
        .into_iter()
        .flatten()
        .enumerate()
}

impl Streaming for Dialect {
    const OPAQUE: &[&str] = &[
        "model",
        "signature",
        "encrypted_content",
        "item_id",
        "call_id",
        "tool_call_id",
        "tool_use_id",
        "previous_response_id",
    ];

    fn deltas(&self, event: &Value) -> Vec<Delta> {
        let delta = |lane: String, pointer: String, is_last| {
            let is_json = pointer.ends_with("/arguments")
                || lane.ends_with("/partial_json")
                || lane.ends_with("arguments.delta");
            Delta {
                lane: if is_json { lane + JSON_LANE } else { lane },
                pointer,
                is_last,
            }
        };
        let mut deltas = Vec::new();
        if *self == Self::Chat {
            for (place, choice) in choices(event) {
                // An event has one or two of these, and spelling out the others would be most of its cost.
                let is_there = |path: &&str| {
                    path.split('/')
                        .fold(&choice["delta"], |it, key| &it[key])
                        .is_string()
                };
                let texts = CHAT_TEXTS
                    .into_iter()
                    .filter(is_there)
                    .map(|path| (path.into(), path.into()));
                let calls = choice["delta"]["tool_calls"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .enumerate();
                let calls = calls.map(|(place, call)| {
                    (
                        call["index"].to_string(),
                        format!("tool_calls/{place}/function/arguments"),
                    )
                });
                deltas.extend(texts.chain(calls).map(|(lane, path)| {
                    delta(
                        format!("{}/{lane}", choice["index"]),
                        format!("/choices/{place}/delta/{path}"),
                        is_finished(choice),
                    )
                }));
            }
        } else if event["type"] == "content_block_delta" {
            let block = |name| {
                delta(
                    format!("{}/{name}", event["index"]),
                    format!("/delta/{name}"),
                    false,
                )
            };
            deltas.extend(["text", "thinking", "partial_json"].map(block));
        } else if let Some(kind) = event["type"]
            .as_str()
            .filter(|kind| kind.ends_with(".delta") && !kind.ends_with("audio.delta"))
        {
            deltas.push(delta(
                format!("{}/{kind}", event["output_index"]),
                "/delta".into(),
                false,
            ));
        }
        deltas.retain(|delta| event.pointer(&delta.pointer).is_some_and(Value::is_string));
        deltas
    }

    fn closes(&self, event: &Value) -> Option<String> {
        let finished = choices(event).find(|(_, choice)| is_finished(choice));
        let owner = match event["type"].as_str() {
            Some("content_block_stop") => &event["index"],
            Some(kind) if kind.ends_with(".done") => &event["output_index"],
            _ => &finished?.1["index"],
        };
        Some(format!("{owner}/"))
    }

    fn sequel(&self, event: &Value, pointer: &str, text: String) -> Event {
        let mut sequel = event.clone();
        if let ["", "choices", place, "delta", rest @ ..] = &Vec::from_iter(pointer.split('/'))[..]
        {
            let index = |path: String| event.pointer(&format!("/choices/{place}{path}/index"));
            let delta = match rest {
                ["tool_calls", call, ..] => {
                    json!({ "tool_calls": [{ "index": index(format!("/delta/tool_calls/{call}")), "function": { "arguments": text } }] })
                }
                _ => rest
                    .iter()
                    .rfold(text.into(), |inner: Value, name| json!({ *name: inner })),
            };
            sequel["choices"] =
                json!([{ "index": index(String::new()), "delta": delta, "finish_reason": null }]);
            return Event::message(sequel.to_string());
        }
        *sequel.pointer_mut(pointer).expect("a delta was there") = text.into();
        Event::named(
            event["type"].as_str().unwrap_or_default(),
            sequel.to_string(),
        )
    }
}
