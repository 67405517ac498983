//! The record of every call: the recorder words it, and the spool keeps it for Flightdeck.

pub mod capture;
mod recorder;
mod refusals;
pub mod spool;

pub use recorder::{CallResult, Intent, Recorder};
