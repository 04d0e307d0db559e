//! Ferrux protocols.

#[doc(hidden)]
pub mod raw;
