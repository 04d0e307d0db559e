//! Where a worker runs. Its address says so, for errors to name it and for telling a neighbour.

use std::sync::LazyLock;

use zerocopy::IntoBytes;

use super::packed::{self, Kind};
use super::wire;

/// The address's entry: the host's number, the process id, then the host's name.
pub(super) const ENTRY: &str = ".origin";

/// Zero if it is unknown.
static HOST: LazyLock<u64> = LazyLock::new(|| uct::Worker::host().unwrap_or(0));
static HOST_NAME: LazyLock<String> = LazyLock::new(ucs::log::host_name);

/// This process's entry.
pub(super) fn here() -> Vec<u8> {
    let process = std::process::id();
    [HOST.as_bytes(), process.as_bytes(), HOST_NAME.as_bytes()].concat()
}

fn read(address: &[u8]) -> Option<(u64, u32, &[u8])> {
    let (_, entries) = packed::unpack::<[u64; 2]>(Kind::Address, address).ok()?;
    let (_, entry) = entries.into_iter().find(|entry| entry.0 == ENTRY)?;
    let (host, rest) = wire::split(entry).ok()?;
    let (process, name) = wire::split(rest).ok()?;
    Some((host, process, name))
}

/// Whether the worker with this address runs on this host, in whichever container.
pub(super) fn is_neighbour(address: &[u8]) -> bool {
    read(address).is_some_and(|(host, ..)| host != 0 && host == *HOST)
}

/// Such as `worker 00c0ffee00c0ffee (node7:4242)`.
pub(super) fn name(worker: u64, address: &[u8]) -> String {
    match read(address) {
        Some((_, process, host)) => {
            format!("worker {worker:016x} ({}:{process})", host.escape_ascii())
        }
        None => format!("worker {worker:016x}"),
    }
}
