//! One module for each kind of input that Ferrux parses. Its `Case` is made from arbitrary bytes,
//! and running it panics on any fault. `tests/fuzz/run` drives them with libFuzzer.
//!
//! No case connects to an address, or opens a process, that its input has chosen.

pub mod addresses;
mod damage;
pub mod frames;
pub mod keys;
pub mod messages;
mod mock;
pub mod rings;
pub mod settings;
mod subject;
