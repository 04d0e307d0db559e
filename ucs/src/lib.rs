//! Ferrux services: settings, status, logging, counters, memory pools and the registration cache.

mod arenas;
pub mod config;
mod counters;
mod known_host;
pub mod log;
pub mod mpool;
pub mod rcache;
pub mod slab;
mod spread;
mod status;

pub use counters::Counters;
pub use known_host::{Heap, KnownHost};
pub use spread::spread;
pub use status::{Error, Result, Status};
