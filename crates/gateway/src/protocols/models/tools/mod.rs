//! Governs the tool calls inside model traffic.
//!
//! A request brings the results of earlier calls, which `conversation.rs` reads. An answer asks for
//! new ones: `sieve/` finds them, and `judge.rs` has them admitted. What differs between APIs is
//! behind [`ToolDialect`].

mod conversation;
mod dialect;
mod judge;
mod links;
mod sieve;
mod stored;
mod turn;
mod wording;

use conversation::Conversation;
pub use dialect::{
    AnswerStream, AskedCall, Entry, Fate, Found, ProviderRun, RawResult, Role, Stored, ToolDialect,
    Verdict, texts_of,
};
use judge::Judge;
use links::Links;
pub use sieve::ToolSieve;
use stored::MissingOutputs;
pub use turn::Turn;
