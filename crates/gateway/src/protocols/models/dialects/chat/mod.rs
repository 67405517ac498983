//! OpenAI's Chat Completions, which most other providers speak too.

mod tool_stream;
mod tools;

use arrestor_rules::json::Object;
use arrestor_rules::refusal::Refusal;
use arrestor_rules::sse::Event;
use arrestor_rules::upstream::Api;
use serde_json::{Value, json};

use super::common::{
    is_true, json_delta, openai_usage, output_limit, read_openai_answer, stage_in_any_api,
};
use super::{
    AnswerFacts, Billing, Dialect, EventFacts, RequestFacts, Stage, StreamDialect, StreamFailure,
    ToolDialect,
};
use crate::dispatch::{Delta, Member, StreamedTexts};

/// Where a choice's delta has plain text.
const TEXT_PATHS: [&str; 5] = [
    "content",
    "refusal",
    "reasoning",
    "reasoning_content",
    "audio/transcript",
];

pub struct Chat;

impl Dialect for Chat {
    fn api(&self) -> Api {
        Api::OpenAi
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
        let output_limit = output_limit(
            request,
            &["max_completion_tokens", "max_tokens"],
            default_output_tokens,
        )?;
        let asks_for_stream = is_true(request, "stream")?;
        let lacks_usage =
            asks_for_stream && !is_true(&request.object("stream_options")?, "include_usage")?;
        let usage_request = lacks_usage.then(|| Member {
            path: vec!["stream_options", "include_usage"],
            json: "true".into(),
        });
        Ok(RequestFacts {
            output_limit: Some(output_limit),
            asks_for_stream,
            usage_request,
        })
    }

    fn read_answer(&self, answer: &Object) -> AnswerFacts {
        read_openai_answer(answer)
    }

    fn stream(&self) -> Option<&'static dyn StreamDialect> {
        Some(&Chat)
    }

    fn tools(&self) -> Option<&'static dyn ToolDialect> {
        Some(&Chat)
    }
}

impl StreamDialect for Chat {
    fn read_event(&self, event: &Event, parsed: &Value) -> EventFacts {
        let stage = match stage_in_any_api(event, parsed) {
            Stage::Running if choices(parsed).iter().any(is_finished) => Stage::Complete,
            stage => stage,
        };
        let usage = openai_usage(&parsed["usage"]);
        EventFacts {
            stage,
            usage,
            is_only_usage: stage == Stage::Running && usage.is_some() && choices(parsed).is_empty(),
            tool_use_ids: Vec::new(),
            response_id: None,
            sequence_number: None,
        }
    }

    fn keep_alive(&self) -> Event {
        Event::comment("keep-alive")
    }

    fn failure_events(&self, failure: StreamFailure) -> Vec<Event> {
        vec![Event::message(
            json!({ "error": failure.error }).to_string(),
        )]
    }
}

impl StreamedTexts for Chat {
    fn deltas(&self, event: &Value) -> Vec<Delta> {
        let mut deltas = Vec::new();
        for (position, choice) in choices(event).iter().enumerate() {
            let delta = &choice["delta"];
            let is_last = is_finished(choice);
            let text_id = |name: &str| format!("{}/{name}", choice["index"]);
            let pointer = |path: &str| format!("/choices/{position}/delta/{path}");

            for path in TEXT_PATHS {
                let value = path.split('/').fold(delta, |object, key| &object[key]);
                if value.is_string() {
                    deltas.push(Delta {
                        text_id: text_id(path),
                        pointer: pointer(path),
                        is_last,
                    });
                }
            }
            if delta["function_call"]["arguments"].is_string() {
                let path = "function_call/arguments";
                deltas.push(json_delta(text_id(path), pointer(path), is_last));
            }
            let tool_calls = delta["tool_calls"].as_array().into_iter().flatten();
            for (call_position, call) in tool_calls.enumerate() {
                if call["function"]["arguments"].is_string() {
                    let path = format!("tool_calls/{call_position}/function/arguments");
                    deltas.push(json_delta(
                        text_id(&call["index"].to_string()),
                        pointer(&path),
                        is_last,
                    ));
                }
            }
        }
        deltas
    }

    fn ended_texts(&self, event: &Value) -> Option<String> {
        let finished = choices(event).iter().find(|choice| is_finished(choice))?;
        Some(format!("{}/", finished["index"]))
    }

    fn sequel(&self, earlier: &Value, pointer: &str, text: String) -> Event {
        let (choice_pointer, path) = pointer.split_once("/delta/").expect("a piece was there");
        let index_at = |pointer: &str| earlier.pointer(&format!("{pointer}/index"));
        let delta = match pointer.strip_suffix("/function/arguments") {
            Some(call_pointer) => {
                let call =
                    json!({ "index": index_at(call_pointer), "function": { "arguments": text } });
                json!({ "tool_calls": [call] })
            }
            None => path
                .rsplit('/')
                .fold(Value::from(text), |inner, key| json!({ key: inner })),
        };

        let mut sequel = earlier.clone();
        let choice =
            json!({ "index": index_at(choice_pointer), "delta": delta, "finish_reason": null });
        sequel["choices"] = json!([choice]);
        Event::message(sequel.to_string())
    }
}

fn choices(event: &Value) -> &[Value] {
    event["choices"].as_array().map_or(&[], Vec::as_slice)
}

fn is_finished(choice: &Value) -> bool {
    choice["finish_reason"]
        .as_str()
        .is_some_and(|reason| !reason.is_empty())
}
