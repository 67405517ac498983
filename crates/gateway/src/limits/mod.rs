//! The caps on what callers can make a gateway hold, shared fairly between principals.

mod buffers;
mod pool;
#[cfg(test)]
mod tests;

pub use buffers::{BufferLease, Buffers};
pub use pool::{Lease, Pool, Share};
