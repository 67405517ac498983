//! Anthropic's route that counts a request's tokens.

use arrestor_rules::json::Object;
use arrestor_rules::refusal::Refusal;
use arrestor_rules::upstream::Api;

use super::{AnswerFacts, Billing, Dialect, RequestFacts, StreamDialect, ToolDialect};

pub struct CountTokens;

impl Dialect for CountTokens {
    fn api(&self) -> Api {
        Api::Anthropic
    }

    fn is_usual_for_its_api(&self) -> bool {
        false
    }

    fn billing(&self) -> Billing {
        Billing::Free
    }

    fn read_request(
        &self,
        _request: &Object,
        _default_output_tokens: u32,
    ) -> Result<RequestFacts, Refusal> {
        Ok(RequestFacts::WITHOUT_OUTPUT)
    }

    fn read_answer(&self, _answer: &Object) -> AnswerFacts {
        AnswerFacts {
            usage: None,
            tool_use_ids: Vec::new(),
        }
    }

    fn stream(&self) -> Option<&'static dyn StreamDialect> {
        None
    }

    fn tools(&self) -> Option<&'static dyn ToolDialect> {
        None
    }
}
