//! Ferrux services: settings, status, logging, counters and memory pools.

mod status;

pub use status::{Error, Result, Status};
