//! Messages over unreliable datagrams: one queue pair serves every peer.

pub mod queue;
