//! The tools, run as their users run them.

mod compare;
mod config;
mod gpu;
mod info;
mod peers;
mod perf;
mod support;
