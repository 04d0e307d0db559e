//! The protocol engine, under both the safe API and the C library.
//!
//! An [`Engine`] takes no lock and runs no callback: it queues [`Event`]s, which its caller takes
//! after the borrow has ended. This module changes with Ferrux and is not for applications.

#[rustfmt::skip]
mod outline;
mod types;

pub use outline::*;
pub use types::*;
pub use uct::{Block, MemoryType, Waker};
