//! Ferrux services: settings, status, logging, counters and memory pools.

pub mod config;
mod counters;
pub mod log;
pub mod mpool;
pub mod slab;
mod status;

pub use counters::Counters;
pub use status::{Error, Result, Status};
