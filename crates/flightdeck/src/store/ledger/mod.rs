//! The ledger: each workspace's audit chains, to which records are only appended.
//!
//! What a gateway ships is stored in compressed blocks, and what Flightdeck itself records in rows.
//! Both are links of the same chains. Only this module takes a chain's lock.

pub mod block;
pub mod chains;
mod checkpoints;
pub mod cuts;
mod event_search;
pub mod events;
pub mod export;
mod first_release;
pub mod ingest;
mod outbox;
pub mod records;
mod replay;
