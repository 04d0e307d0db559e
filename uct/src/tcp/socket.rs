//! A non-blocking TCP socket that never raises `SIGPIPE`.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, sockopt};
use ucs::{Error, Result, Status};

use super::config::TcpConfig;
use crate::Private;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

#[derive(Debug)]
pub struct Socket(Private);

impl From<Private> for Socket {
    fn from(descriptor: Private) -> Self {
        Self(descriptor)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Socket {
    /// A socket of the family of `address`. The ones that it accepts inherit its options.
    pub fn new(address: SocketAddr, config: &TcpConfig) -> Result<Self> {
        let family = match address {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        Private::open(|| net::socket_with(family, net::SocketType::STREAM, FLAGS, None))
            .map(Self)
            .and_then(|socket| socket.configure(address, config).map(|()| socket))
            .map_err(|cause| Error::os("open a TCP socket", cause))
    }

    fn configure(&self, address: SocketAddr, config: &TcpConfig) -> Result<(), Errno> {
        let bytes = |size: ucs::config::Size| size.bytes().min(i32::MAX as usize);
        sockopt::set_tcp_nodelay(self, config.nodelay)?;
        if address.ip().is_loopback() {
            // Loopback is never congested, and pacing, as BBR does it, costs a fifth of its
            // bandwidth. Reno is built into every kernel; a refusal only costs that speed.
            let _ = sockopt::set_tcp_congestion(self, "reno");
        }
        if let Some(size) = config.sndbuf.value() {
            sockopt::set_socket_send_buffer_size(self, bytes(size))?;
        }
        if let Some(size) = config.rcvbuf.value() {
            sockopt::set_socket_recv_buffer_size(self, bytes(size))?;
        }
        if let Some(probes) = config.keep_alive() {
            sockopt::set_tcp_keepidle(self, probes.idle)?;
            sockopt::set_tcp_keepintvl(self, probes.interval)?;
            sockopt::set_tcp_keepcnt(self, probes.count)?;
            sockopt::set_socket_keepalive(self, true)?;
        }
        Ok(())
    }

    /// A listening socket, and the address that it got.
    pub fn listen(address: SocketAddr, config: &TcpConfig) -> Result<(Self, SocketAddr)> {
        let socket = Self::new(address, config)?;
        // A restarted server must not wait for its old connections to be forgotten.
        let bound = sockopt::set_socket_reuseaddr(&socket, true)
            .and_then(|()| net::bind(&socket, &address))
            .and_then(|()| net::listen(&socket, i32::MAX))
            .and_then(|()| net::getsockname(&socket)?.try_into())
            .map_err(|cause| Error::os(format_args!("listen at {address}"), cause))?;
        Ok((socket, bound))
    }

    pub fn accept(&self) -> Result<Self, Errno> {
        Private::open(|| net::accept_with(self, FLAGS)).map(Self)
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        net::bind(self, &address)
            .map_err(|cause| Error::os(format_args!("connect from {address}"), cause))
    }

    /// Starts to connect. Writes take nothing until that has succeeded.
    pub fn connect(&self, to: SocketAddr) -> Result<(), Status> {
        match net::connect(self, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(()),
            Err(cause) => Err(status(cause)),
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        net::getsockname(self).ok()?.try_into().ok()
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        net::getpeername(self).ok()??.try_into().ok()
    }

    /// Returns how many bytes the kernel took: 0 if it has no room.
    #[inline]
    pub fn write(&self, bytes: &[u8]) -> Result<usize, Status> {
        moved(net::send(self, bytes, SendFlags::NOSIGNAL))
    }

    pub fn write_vectored(&self, parts: &[IoSlice<'_>]) -> Result<usize, Status> {
        let control = &mut net::SendAncillaryBuffer::default();
        moved(net::sendmsg(self, parts, control, SendFlags::NOSIGNAL))
    }

    /// Returns how many bytes had arrived: 0 if none. The end of the stream is an error.
    #[inline]
    pub fn read(&self, room: &mut [u8]) -> Result<usize, Status> {
        received(net::recv(self, room, RecvFlags::empty()).map(|(len, _)| len))
    }

    pub fn read_vectored(&self, rooms: &mut [IoSliceMut<'_>]) -> Result<usize, Status> {
        received(rustix::io::readv(self, rooms))
    }

    /// Ends our half of the stream, even if a forked child holds the socket too.
    pub fn finish(&self) {
        // The only failure is that the connection has ended already.
        let _ = net::shutdown(self, Shutdown::Write);
    }

    /// Makes the socket readable, with the end of the stream behind what has arrived.
    pub fn abandon(&self) {
        let _ = net::shutdown(self, Shutdown::Both);
    }
}

#[inline]
fn moved(outcome: Result<usize, Errno>) -> Result<usize, Status> {
    match outcome {
        Ok(len) => Ok(len),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(cause) => Err(status(cause)),
    }
}

#[inline]
fn received(outcome: Result<usize, Errno>) -> Result<usize, Status> {
    match outcome {
        Ok(0) => Err(Status::ConnectionReset),
        other => moved(other),
    }
}

#[cold]
fn status(cause: Errno) -> Status {
    Status::from(&io::Error::from(cause))
}
