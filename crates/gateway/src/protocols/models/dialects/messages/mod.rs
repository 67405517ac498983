//! Anthropic's Messages.

mod tool_stream;
mod tools;

use arrestor_rules::json::Object;
use arrestor_rules::refusal::Refusal;
use arrestor_rules::sse::Event;
use arrestor_rules::upstream::Api;
use serde_json::{Value, json};

use super::common::{is_true, json_delta, member, output_limit, stage_in_any_api, typed_sequel};
use super::{
    AnswerFacts, Billing, Dialect, EventFacts, RequestFacts, Stage, StreamDialect, StreamFailure,
    ToolDialect, UsageReport,
};
use crate::dispatch::{Delta, StreamedTexts};

pub struct Messages;

impl Dialect for Messages {
    fn api(&self) -> Api {
        Api::Anthropic
    }

    fn is_usual_for_its_api(&self) -> bool {
        true
    }

    fn billing(&self) -> Billing {
        Billing::InputAndOutput
    }

    fn read_request(
        &self,
        request: &Object,
        default_output_tokens: u32,
    ) -> Result<RequestFacts, Refusal> {
        // A proxy that translates to another API may honour that API's name for the limit.
        let limit_names = ["max_tokens", "max_completion_tokens"];
        Ok(RequestFacts {
            output_limit: Some(output_limit(request, &limit_names, default_output_tokens)?),
            asks_for_stream: is_true(request, "stream")?,
            usage_request: None,
        })
    }

    fn read_answer(&self, answer: &Object) -> AnswerFacts {
        let content = member(answer, "content");
        let blocks = content.as_array().into_iter().flatten();
        AnswerFacts {
            usage: read_usage(&member(answer, "usage"), true),
            tool_use_ids: blocks.filter_map(tool_use_id).collect(),
        }
    }

    fn stream(&self) -> Option<&'static dyn StreamDialect> {
        Some(&Messages)
    }

    fn tools(&self) -> Option<&'static dyn ToolDialect> {
        Some(&Messages)
    }
}

impl StreamDialect for Messages {
    fn read_event(&self, event: &Event, parsed: &Value) -> EventFacts {
        let is_start = parsed["type"] == "message_start";
        let usage = read_usage(&parsed["usage"], !is_start);
        EventFacts {
            stage: if parsed["type"] == "message_stop" {
                Stage::Ended
            } else {
                stage_in_any_api(event, parsed)
            },
            usage: usage.or_else(|| read_usage(&parsed["message"]["usage"], !is_start)),
            is_only_usage: false,
            tool_use_ids: tool_use_id(&parsed["content_block"]).into_iter().collect(),
            response_id: None,
            sequence_number: None,
        }
    }

    /// Anthropic sends these itself, and its clients count them as activity.
    fn keep_alive(&self) -> Event {
        Event::named("ping", r#"{"type":"ping"}"#)
    }

    fn failure_events(&self, failure: StreamFailure) -> Vec<Event> {
        let data = json!({ "type": "error", "error": failure.error });
        vec![Event::named("error", data.to_string())]
    }
}

impl StreamedTexts for Messages {
    fn deltas(&self, event: &Value) -> Vec<Delta> {
        let mut deltas = Vec::new();
        if event["type"] != "content_block_delta" {
            return deltas;
        }
        for name in ["text", "thinking", "partial_json"] {
            if event["delta"][name].is_string() {
                let text_id = format!("{}/{name}", event["index"]);
                let pointer = format!("/delta/{name}");
                deltas.push(match name {
                    "partial_json" => json_delta(text_id, pointer, false),
                    _ => Delta {
                        text_id,
                        pointer,
                        is_last: false,
                    },
                });
            }
        }
        deltas
    }

    fn ended_texts(&self, event: &Value) -> Option<String> {
        let ends_block = event["type"] == "content_block_stop";
        ends_block.then(|| format!("{}/", event["index"]))
    }

    fn sequel(&self, earlier: &Value, pointer: &str, text: String) -> Event {
        typed_sequel(earlier, pointer, text)
    }
}

fn read_usage(usage: &Value, is_final: bool) -> Option<UsageReport> {
    usage.is_object().then(|| UsageReport {
        input: usage["input_tokens"].as_u64(),
        output: usage["output_tokens"]
            .as_u64()
            .or(usage["completion_tokens"].as_u64()),
        cache_read: usage["cache_read_input_tokens"].as_u64(),
        cache_write: usage["cache_creation_input_tokens"].as_u64(),
        input_excludes_cache: true,
        is_final,
    })
}

fn tool_use_id(block: &Value) -> Option<String> {
    if block["type"] != "tool_use" {
        return None;
    }
    block["id"].as_str().map(Into::into)
}
