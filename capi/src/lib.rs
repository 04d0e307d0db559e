//! `libucp.so.0`: the C interface of UCX 1.22, as a thin edge over [`ucp::raw`].
//!
//! `include/ucp/api/ucp.h` states what each function expects of its caller, and the `SAFETY`
//! comments here call that *the contract*. Parameters carry it in their types where they can:
//! a handle is a reference, or a `Box` in the function that ends its life.

// The whole crate is a foreign interface.
#![allow(unsafe_code)]

mod abi;
mod active;
mod atomic;
mod code;
mod config;
mod context;
mod datatype;
mod device;
mod edge;
mod endpoint;
mod generic;
mod info;
mod listener;
mod log;
mod memory;
mod params;
mod pool;
mod progress;
mod request;
mod rma;
mod sgl;
mod stream;
mod submit;
mod tag;
mod worker;
