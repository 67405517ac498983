//! What an MCP server's response says about the request that it answers.

use arrestor_rules::audit::Outcome;
use serde::Deserialize;

use crate::upstream::jsonrpc::RpcResponse;

const INPUT_REQUIRED: &str = "input_required";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseKind {
    Success,
    /// A result with `isError`.
    ToolError,
    /// A result that asks for another round.
    NeedsInput,
    /// A JSON-RPC error.
    RpcError,
}

#[derive(Clone, Copy)]
pub struct ToolResponse<'a> {
    pub kind: ResponseKind,
    /// The result or the error.
    pub json: &'a str,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ResultFlags {
    is_error: Option<bool>,
    result_type: Option<String>,
}

impl<'a> ToolResponse<'a> {
    /// `None` for a result of `null`, which MCP does not have.
    pub fn of(response: RpcResponse<'a>) -> Option<Self> {
        let json = match response {
            RpcResponse::Error(error) => {
                return Some(Self {
                    kind: ResponseKind::RpcError,
                    json: error.json,
                });
            }
            RpcResponse::Result("null") => return None,
            RpcResponse::Result(json) => json,
        };
        let kind = match serde_json::from_str::<ResultFlags>(json) {
            Ok(flags) if flags.result_type.as_deref() == Some(INPUT_REQUIRED) => {
                ResponseKind::NeedsInput
            }
            Ok(flags) if flags.is_error != Some(true) => ResponseKind::Success,
            _ => ResponseKind::ToolError,
        };
        Some(Self { kind, json })
    }

    /// A quick look, which spares most messages a parse. An escape could spell the word too.
    pub fn may_need_input(message: &[u8]) -> bool {
        let contains = |text: &str| memchr::memmem::find(message, text.as_bytes()).is_some();
        contains(INPUT_REQUIRED) || contains("\\u00")
    }

    pub fn outcome(&self) -> Outcome {
        match self.kind {
            ResponseKind::Success | ResponseKind::NeedsInput => Outcome::Success,
            ResponseKind::ToolError | ResponseKind::RpcError => Outcome::Error,
        }
    }
}
