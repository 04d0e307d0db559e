//! The socket queries and options that `rustix` lacks.

// Calls `getsockopt`, `setsockopt` and `ioctl`.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// From `linux/tcp.h`, since Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// How many written bytes the peer's host has not acknowledged. The end of the stream counts as one.
pub fn unacknowledged(socket: BorrowedFd<'_>) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`, or nothing if it fails.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count as usize
}

/// For how long the peer's host has left our retransmissions or window probes unanswered.
///
/// `TCP_USER_TIMEOUT` cannot stand in for this: it also ends a link whose peer answers every
/// probe but does not read.
pub fn silence(socket: BorrowedFd<'_>) -> Duration {
    // SAFETY: the struct holds only integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    let (fd, value) = (socket.as_raw_fd(), (&raw mut info).cast());
    // SAFETY: the kernel writes at most `len` bytes.
    unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut len) };

    let since_heard = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    // The answer to a single one may be on its way.
    let resent = info.tcpi_retransmits > 1 && info.tcpi_last_data_sent < since_heard;
    if resent || info.tcpi_probes > 1 {
        Duration::from_millis(since_heard.into())
    } else {
        Duration::ZERO
    }
}

/// Bounds the pause between two probes of a full window. Older kernels keep their two minutes.
///
/// Once its process has gone, the kernel drops a socket's bytes when the pause reaches this bound.
/// So it is lowered only while a link is stalled and somebody is there to hear of a dead host.
pub fn limit_backoff(socket: BorrowedFd<'_>, limit: Duration) {
    let millis = limit.as_millis().clamp(1000, 120_000) as libc::c_int;
    let (fd, value) = (socket.as_raw_fd(), (&raw const millis).cast());
    let len = size_of_val(&millis) as libc::socklen_t;
    // SAFETY: the kernel reads at most `len` bytes.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, len) };
}
