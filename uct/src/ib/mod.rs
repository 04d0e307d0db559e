//! Transports on InfiniBand and RoCE, through libibverbs, which is loaded at run time.
//!
//! A [`device`] has [`port`]s, and each transport has a memory domain for each port. The protocols
//! are generic over a [`queue`] layer, of which [`verbs`] suits every device, and [`mlx5`] ConnectX
//! cards.

mod background;
mod brief;
mod buffers;
pub mod cm;
mod config;
mod custody;
mod device;
mod gpu_direct;
mod memory;
pub mod mlx5;
mod objects;
mod path;
mod place;
pub(crate) mod port;
mod queue;
pub mod rc;
mod reliable;
mod sys;
mod thread;
pub mod ud;
mod verbs;
