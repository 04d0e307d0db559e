//! Delivers the last bytes of a process that exits without destroying its workers.
//!
//! The kernel would discard them if the peer had sent anything that is unread, or did so later.

// Places a function among the library's destructors.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::net::{ipproto, sockopt};

use super::linger::Linger;
use super::socket::Socket;
use super::spares::Spares;
use super::tcp_info;
use crate::Private;

static PATIENCE_MILLIS: AtomicU64 = AtomicU64::new(0);

/// Runs after the program's own exit handlers and destructors, which may still use a worker.
#[used]
// SAFETY: the section holds pointers to functions that need no argument.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = deliver;

/// Lets the exit wait at least this long for a peer to take a byte.
pub fn allow(patience: Duration) {
    PATIENCE_MILLIS.fetch_max(patience.as_millis() as u64, Relaxed);
}

extern "C" fn deliver() {
    let patience = Duration::from_millis(PATIENCE_MILLIS.load(Relaxed));
    let has_bytes = |socket: BorrowedFd<'_>| {
        sockopt::socket_protocol(socket) == Ok(Some(ipproto::TCP))
            && rustix::net::getpeername(socket).is_ok()
            && tcp_info::unacknowledged(socket) > 0
    };
    let sockets = Private::confiscate(has_bytes);
    if sockets.is_empty() {
        return;
    }
    let (mut linger, mut spares) = (Linger::new(patience), Spares::new());
    for socket in sockets {
        tcp_info::limit_backoff(socket.as_fd(), Duration::MAX);
        linger.keep(Socket::from(socket), Default::default(), &mut spares);
    }
    linger.wait(patience, &mut spares);
}
