//! Addresses, and what a link's Unix socket carries.
//!
//! The connecting end sends a hello with the segment and its doorbell. The other answers with its
//! own doorbell, or with a refusal. After that, a packet only wakes its receiver.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Private;
use crate::host::{self, Host};

/// Changes with the packets, the segment, the records, the board's words and the doorbell.
pub(super) const VERSION: u8 = 8;
pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// What came with a packet. A file is missing if the sender attached none, or if this process has
/// run out of descriptors.
pub(super) type Files = [Option<OwnedFd>; 2];

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub(super) struct Address {
    pub version: u8,
    pub host: Host,
    pub network_namespace: u64,
    pub user_namespace: u64,
    pub user: u32,
    /// Names the socket, and so is no secret.
    pub name: u64,
    pub secret: [u8; 16],
}

impl Address {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let address = Self::read_from_bytes(bytes).or(Err(Status::InvalidAddress))?;
        if address.version != VERSION {
            return Err(Status::VersionMismatch.into());
        }
        Ok(address)
    }

    fn socket_name(&self) -> String {
        format!("ferrux-{:016x}", { self.name })
    }

    /// Where peers in the same network namespace connect.
    pub fn abstract_socket(&self) -> Result<SocketAddrUnix> {
        SocketAddrUnix::new_abstract_name(self.socket_name().as_bytes())
            .map_err(|cause| Error::os("name a socket", cause))
    }

    /// Where the others connect.
    pub fn socket_file(&self, directory: &Path) -> Result<(SocketAddrUnix, PathBuf)> {
        let path = directory.join(self.socket_name());
        let socket = SocketAddrUnix::new(&path).map_err(|_| {
            let message = format!("UCX_SHM_SOCKET_DIR {directory:?} is longer than 83 bytes");
            Error::new(Status::InvalidParam, message)
        })?;
        Ok((socket, path))
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Packet {
    pub kind: u32,
    /// The link's mark on the sender's doorbell.
    pub slot: u32,
    /// In a hello, the one from the receiver's address.
    pub secret: [u8; 16],
}

impl Packet {
    pub const HELLO: u32 = 1;
    pub const WELCOME: u32 = 2;
    pub const REFUSAL: u32 = 3;
    pub const WAKE: u32 = 4;

    pub fn new(kind: u32, slot: u32) -> Self {
        let secret = [0; 16];
        Self { kind, slot, secret }
    }

    pub fn send(&self, socket: &Private, files: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut room);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let data = [IoSlice::new(self.as_bytes())];
        net::sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// Takes the next packet, if there is one yet.
    pub fn receive(socket: &Private) -> Result<Option<(Self, Files)>, Status> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let mut packet = Self::new_zeroed();
        let mut data = [IoSliceMut::new(packet.as_mut_bytes())];
        let got = match net::recvmsg(socket, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Ok(got) if got.bytes > 0 => got,
            _ => return Err(Status::ConnectionReset),
        };
        if got.bytes != size_of::<Self>() || got.flags.contains(ReturnFlags::TRUNC) {
            return Err(Status::Protocol);
        }
        let files = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => Some([files.next(), files.next()]),
            _ => None,
        });
        Ok(Some((packet, files.unwrap_or_default())))
    }
}

pub(super) fn open() -> Result<Private, Errno> {
    Private::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

/// A hello that has yet to be sent.
pub(super) struct Call {
    pub to: SocketAddrUnix,
    /// Who must be listening, if that can be told. Anyone can take a dead worker's socket name.
    pub user: Option<u32>,
    pub hello: Packet,
    pub segment: OwnedFd,
}

impl Call {
    /// Connects and sends the hello, which then outlives this process. Returns nothing while the
    /// peer's backlog is full, or this user has too many descriptors in flight.
    pub fn place(&self, doorbell: BorrowedFd<'_>) -> Result<Option<Private>> {
        let place = || {
            let socket = open()?;
            net::connect(&socket, &self.to)?;
            if let Some(user) = self.user
                && host::peer(&socket).is_none_or(|peer| peer.uid != user)
            {
                return Err(Errno::CONNREFUSED);
            }
            self.hello
                .send(&socket, &[self.segment.as_fd(), doorbell])?;
            Ok(socket)
        };
        match place() {
            Ok(socket) => Ok(Some(socket)),
            Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => Ok(None),
            Err(Errno::CONNREFUSED | Errno::NOENT | Errno::PIPE | Errno::CONNRESET) => Err(
                Error::new(Status::Unreachable, "the peer's worker no longer exists"),
            ),
            Err(cause) => Err(Error::os("connect to the peer's socket", cause)),
        }
    }
}
