//! Governance logic with no I/O and no clock: the same input always gives the same verdict.

pub mod abilities;
pub mod address;
pub mod approval;
pub mod audit;
pub mod budget;
pub mod call;
pub mod configuration;
pub mod content;
pub mod delegation;
pub mod digest;
pub mod fleet;
pub mod issuer;
pub mod json;
pub mod jsonrpc;
pub mod local;
pub mod loops;
pub mod mcp;
pub mod person;
pub mod policy;
pub mod prices;
pub mod quorum;
pub mod refusal;
pub mod replay;
pub mod revocations;
pub mod roles;
pub mod settings;
pub mod signing;
pub mod sse;
pub mod text;
pub mod upstream;
pub mod upstream_auth;
pub mod usage;
pub mod webhook;
pub mod yaml;

pub type Time = chrono::DateTime<chrono::Utc>;
