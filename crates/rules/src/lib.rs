//! Governance logic with no I/O and no clock: the same input always gives the same verdict.

pub mod address;
pub mod approval;
pub mod audit;
pub mod call;
pub mod configuration;
pub mod digest;
pub mod fleet;
pub mod json;
pub mod loops;
pub mod refusal;
pub mod revocations;
pub mod settings;
pub mod signing;
pub mod webhook;
pub mod yaml;

pub type Time = chrono::DateTime<chrono::Utc>;
