//! The card's queues as plain memory. Nothing here calls a library.

// Reads and writes memory that the card shares, and its registers.
#![allow(unsafe_code)]

mod barrier;
mod completions;
mod receives;
mod segments;
mod sends;
#[cfg(test)]
mod tests;

pub use barrier::SUPPORTED;
pub use completions::{Completion, CompletionRing, Place};
pub use receives::ReceiveList;
pub use segments::{Control, Vector};
pub use sends::{BlueFlame, MAX_REQUEST, SendRing};
