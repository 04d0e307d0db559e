//! Safe handles on the library's raw calls: all of this tool's `unsafe`.
//!
//! A port owns its buffers and its worker, and drops the worker first. The buffers' bytes are only
//! ever copied in and out, so no reference to them exists while an operation or a peer writes.
#![allow(unsafe_code)]

mod buffer;
mod protocol;
mod transport;

pub use buffer::Buffers;
pub use protocol::ProtocolPort;
pub use transport::TransportPort;
