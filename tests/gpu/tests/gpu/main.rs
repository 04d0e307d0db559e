//! GPU memory, from the transports up. See the package's library for the choice of driver.

// The transports take raw addresses. Each test keeps its memory until its transfers have ended.
#![allow(unsafe_code)]

#[macro_use]
mod side;

mod access;
mod cards;
mod copy;
mod dmabuf;
mod gdr;
mod ipc;
mod messages;
mod process;
mod rig;
mod sharing;
mod vendors;
