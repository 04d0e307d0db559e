//! The safe API: a thin layer that ties the engine's requests to the buffers that they use.

mod active;
mod alarm;
mod buffer;
mod context;
mod datatype;
mod endpoint;
mod handle;
mod hold;
mod listener;
#[cfg(doctest)]
mod misuse;
mod operation;
mod orphan;
mod region;
mod request;
mod rma;
mod sleep;
mod slots;
mod state;
mod tag;
mod task;
mod watch;
mod worker;

pub use active::{ActiveMessage, Delivery};
pub use buffer::{Buffer, BufferMut, Contiguous, External};
pub use context::{Config, Context};
pub use datatype::{Datatype, Packed};
pub use endpoint::Endpoint;
pub use handle::{Mode, Multi, Single, Turn};
pub use listener::{Incoming, Listener};
pub use operation::Operation;
pub use region::{Access, Region, Slice};
pub use request::{Completion, Done, Failed, Request};
pub use rma::{Atomic, Block, RemoteKey, Word};
pub use sleep::Signal;
pub use tag::{Claimed, Envelope, Match};
pub use watch::{Watch, WatchFuture};
pub use worker::{Address, Worker};
