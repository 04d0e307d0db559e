//! Fast messaging and remote memory access between processes, hosts and GPUs.
//!
//! ```
//! use ucp::{Context, Worker};
//!
//! let worker = Worker::new(&Context::new()?)?;
//! let endpoint = worker.connect(&worker.address())?; // usually another process's address
//!
//! let receive = worker.recv(7, vec![0; 64]).start();
//! endpoint.send(7, "hello").blocking()?;
//! assert_eq!(receive.wait()?.bytes(), b"hello");
//! # Ok::<(), ucp::Error>(())
//! ```
//!
//! A [`Context`] opens the transports. A [`Worker`] receives and makes progress, and an
//! [`Endpoint`] leads from it to a peer. Their methods describe an [`Operation`] on a [`Buffer`],
//! which you run to its end, start as a [`Request`], or `.await` on any executor. The transport
//! and the protocol follow from the peer, the size and the memory type.
//!
//! | To | Use |
//! |---|---|
//! | Connect | [`Worker::connect`], or [`Worker::listen`] and [`Worker::dial`] |
//! | Match messages by tag | [`Endpoint::send`], [`Worker::recv`], [`Worker::claim`] |
//! | Handle messages as they come | [`Endpoint::send_active`], [`Worker::on_active`] |
//! | Stream bytes | [`Endpoint::stream_send`], [`Endpoint::stream_recv`] |
//! | Reach a peer's memory | [`Context::allocate`], [`Endpoint::put`], [`Endpoint::get_list`], [`Endpoint::atomic`] |
//! | Sleep | [`Worker::wait`], [`Worker::arm`], [`Worker::run`] |
//! | Share a worker between threads | [`Worker::multi`], [`Worker::turn`] |
//!
//! The `tokio` feature adds `Worker::use_tokio`. `docs/guide.md` is the user guide.

mod api;
#[doc(hidden)]
pub mod raw;

pub use api::*;
pub use ucs::{Error, Result, Status};
pub use uct::MemoryType;

/// Compiles the guide's code.
#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../../docs/guide.md")]
struct Guide;
