//! The protocol engine, under both the safe API and the C library.
//!
//! An [`Engine`] takes no lock and runs no callback: it queues [`Event`]s, which its caller takes
//! after the borrow has ended. This module changes with Ferrux and is not for applications.

mod absence;
mod active;
mod admission;
mod cancel;
mod challenge;
mod config;
mod context;
mod cursor;
mod dial;
mod direct;
mod endpoint;
mod engine;
mod entry;
mod events;
mod fallback;
mod flush;
mod held;
mod inbound;
mod inbox;
mod joining;
mod key;
mod listener;
mod matcher;
mod merge;
mod neighbour;
mod origin;
mod outbound;
mod packed;
mod rails;
mod region;
mod rendezvous;
mod report;
mod request;
mod rma;
mod select;
mod send;
mod shelf;
mod sockets;
mod stage;
mod stop;
mod stream;
mod stream_offer;
mod survey;
mod synchronous;
mod tag;
mod timers;
mod types;
mod wire;
mod wireup;

pub use active::MAX_ACTIVE_HEADER;
pub use config::{expect_peers, tables};
pub use context::{Context, Transport};
pub use engine::Engine;
pub use key::RemoteKey;
pub use listener::ConnectionRequest;
pub use packed::{LENGTH_PREFIX, packed_len};
pub use region::Region;
pub use report::{Choice, EndpointInfo, Operation};
pub use send::Way;
pub use types::*;
pub use uct::{Block, MemoryType, Sent, Waker};
