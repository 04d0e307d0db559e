//! Tells whether a peer runs on this host, in the same namespaces, and as which user.

// Calls `getsockopt`: rustix's wrapper cannot hold the pid 0 of a peer in another pid namespace.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// One boot of one kernel. Containers share their host's; host names would not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct Host([u8; 16]);

impl Host {
    pub fn this() -> Result<Self> {
        const PATH: &str = "/proc/sys/kernel/random/boot_id";
        let text = std::fs::read_to_string(PATH)
            .map_err(|cause| Error::os(format_args!("read {PATH}"), cause))?;
        let id = u128::from_str_radix(&text.trim().replace('-', ""), 16)
            .map_err(|_| Error::new(Status::Io, format!("{PATH} holds no identifier")))?;
        Ok(Self(id.to_le_bytes()))
    }

    pub fn digest(self) -> u64 {
        let id = u128::from_le_bytes(self.0);
        (id ^ id >> 64) as u64
    }

    pub fn check_same(self, peer: Self) -> Result<()> {
        if self != peer {
            return Err(Error::new(
                Status::Unreachable,
                "the peer is on another host",
            ));
        }
        Ok(())
    }
}

/// Names the calling thread's namespace of this `kind` within the host. A kernel that lacks the
/// kind has just one, named zero.
pub(crate) fn namespace(kind: &str) -> u64 {
    rustix::fs::stat(format!("/proc/thread-self/ns/{kind}")).map_or(0, |stat| stat.st_ino)
}

/// Who is at the other end of a Unix socket.
pub(crate) fn peer(socket: impl AsFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let socket = socket.as_fd();
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (level, option, value) = (libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast());
    // SAFETY: the value has the option's type, and `len` is its size.
    let result = unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, value, &mut len) };
    (result == 0).then_some(peer)
}
