//! Ferrux transports.
//!
//! A [`Component`] opens [`MemoryDomain`]s, which a process shares. Each domain opens one
//! [`Iface`] per [`Worker`]. An interface connects [`Link`]s, sends over them, and reports what
//! happened to a [`Sink`].
//!
//! This crate is the inside of Ferrux and changes with it. Programs depend on `ucp`.

mod attr;
mod cma;
mod copy;
mod domain;
pub mod gpu;
pub mod hints;
mod host;
mod ib;
mod iface;
mod loopback;
mod memory;
mod net_devices;
mod private;
mod processor;
mod reactor;
mod registered;
pub mod registry;
mod roster;
mod shared_memory;
mod shm;
mod sink;
mod tcp;
mod worker;

pub use attr::{Attr, Caps, Cost, Scope};
pub use copy::{Pace, copy};
pub use domain::{
    Allocation, Component, DmaBuf, Evidence, IfaceEnv, MemoryDomain, Placement, Shortcut,
};
pub use gpu::RunningCopy;
pub use iface::{Activity, Block, Board, BoardWords, Iface, Link, Rest, Sent, Transfer};
pub use memory::{MemoryType, MemoryTypes};
pub use private::Private;
pub use reactor::{Interest, Readiness, Registrar, Waker};
pub use registered::{Atomicity, Card, Exposure, Purpose, Registration, RemoteAtomic};
pub use roster::IfaceId;
pub use shared_memory::SharedMemory;
pub use shm::Burst;
pub use sink::{Flow, Message, Sink};
pub use worker::Worker;
