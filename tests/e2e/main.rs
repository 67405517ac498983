//! Arrestor as its users meet it: real processes, a real Postgres and real SDKs. Run with `tests/run`.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

mod a2a;
mod admin;
mod approvals;
mod audit;
mod backends;
mod bridge;
mod budgets;
mod cluster;
mod commands;
mod content;
mod dev;
mod docs;
mod faults;
mod harness;
mod interop;
mod kills;
mod limits;
mod links;
mod loops;
mod mcp;
mod merged;
mod models;
mod native;
mod planes;
mod policy;
mod races;
mod replay;
mod restore;
mod revocation_list;
mod secrets;
mod tls;
mod traces;
mod webhooks;
