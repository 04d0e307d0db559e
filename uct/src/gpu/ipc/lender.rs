//! Virtual memory and pools cross between processes as descriptors, over a Unix socket.
//!
//! A descriptor keeps its memory alive, so the owner holds none. A thread of its own makes them when
//! a peer first maps the memory, which must work while the owner computes.

// Calls the driver.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};
use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::key::Key;
use crate::gpu::device::Gpu;
use crate::gpu::dmabuf::take_file;
use crate::gpu::driver::Handle;
use crate::gpu::extent::{DESCRIPTOR, Extent, Part, Source, for_each_chunk};
use crate::host;

/// How long either end waits for the other's next word.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Ticket {
    /// Names the socket, and so is no secret.
    socket: u64,
    /// Shows that the owner made a key for just this memory.
    seal: u64,
    unused: [u64; 6],
}

/// What comes with each descriptor.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Loan {
    pub part: Part,
    /// For a pool's descriptor: the owner's name for the pool, and the driver's for the part.
    pub pool: u64,
    pub pointer: [u8; 64],
}

fn socket_address(socket: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("ferrux-gpu-{socket:016x}"))
}

/// Anyone can connect to such a socket, or take the name of one that has gone.
fn of_our_user(stream: UnixStream) -> io::Result<UnixStream> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let socket = OwnedFd::from(stream);
    match host::peer(&socket).map(|peer| peer.uid) == Some(rustix::process::geteuid().as_raw()) {
        true => Ok(socket.into()),
        false => Err(io::Error::other("it belongs to another user")),
    }
}

/// The owner's end.
pub struct Lender {
    desk: Arc<Desk>,
    socket: u64,
    /// The thread, and the process that has it.
    thread: Option<(JoinHandle<()>, u32)>,
}

struct Desk {
    gpu: &'static Gpu,
    listener: UnixListener,
    secret: RandomState,
}

impl Lender {
    pub fn start(gpu: &'static Gpu) -> Result<Self> {
        let socket = u64::from_ne_bytes(crate::Worker::random()?);
        let start = || {
            let desk = Arc::new(Desk {
                gpu,
                listener: UnixListener::bind_addr(&socket_address(socket)?)?,
                secret: RandomState::new(),
            });
            let theirs = Arc::clone(&desk);
            let thread = thread::Builder::new().name("ferrux-gpu".into());
            let thread = Some((thread.spawn(move || theirs.serve())?, std::process::id()));
            Ok(Self {
                desk,
                socket,
                thread,
            })
        };
        start().map_err(|cause: io::Error| Error::os("offer GPU memory to other processes", cause))
    }

    /// What lets a peer [`borrow`] these parts.
    pub fn ticket(&self, whole: Part) -> [u8; 64] {
        transmute!(Ticket {
            socket: self.socket,
            seal: self.desk.secret.hash_one(whole),
            unused: [0; 6],
        })
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        match self.thread.take() {
            Some((thread, process)) if process == std::process::id() => {
                let _ = net::shutdown(&self.desk.listener, Shutdown::Both);
                let _ = thread.join();
            }
            // A forked child shares the socket, but not the thread.
            other => mem::forget(other),
        }
    }
}

impl Desk {
    fn serve(&self) {
        loop {
            match self.listener.accept() {
                Ok((stream, _)) => {
                    let stream = of_our_user(stream).or(Err(Status::AccessDenied));
                    if let Err(why) = stream.and_then(|stream| self.answer(&stream)) {
                        ucs::debug!("cannot lend GPU memory to a peer: {why}");
                    }
                }
                // The listener was shut down.
                Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => return,
                // Descriptors ran out.
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// A refusal is the end of the stream.
    fn answer(&self, mut stream: &UnixStream) -> Result<(), Status> {
        let (gpu, mut key) = (self.gpu, Key::new_zeroed());
        (stream.read_exact(key.as_mut_bytes())).or(Err(Status::Protocol))?;
        let Ticket { seal, .. } = transmute!(key.handle);
        if seal != self.secret.hash_one(key.whole) {
            return Err(Status::InvalidKey);
        }
        let (start, len) = (key.whole.start as usize, key.whole.len as usize);
        let extent = Extent::of(gpu, start, len)?;
        if extent.whole.id != key.whole.id {
            return Err(Status::InvalidKey);
        }
        let (driver, mut loan, mut file) = (&gpu.driver, Loan::new_zeroed(), -1);
        if let Source::Pool(pool) = extent.source {
            let _entered = extent.region.enter(gpu)?;
            (loan.part, loan.pool) = (extent.whole, pool.0 as u64);
            // SAFETY: the pool lives as long as its memory, and the calls only write their results.
            let file = unsafe {
                driver.pool_export(&mut file, pool, DESCRIPTOR, 0)?;
                let file = take_file(file)?;
                // The driver describes a pointer only once its pool has been exported.
                driver.pool_export_pointer(&mut loan.pointer, start)?;
                file
            };
            return send(stream, &loan, &file);
        }
        for_each_chunk(gpu, &extent.region, start, len, |part, _| {
            let mut chunk = Handle::NULL;
            // SAFETY: the chunk is used only while it is retained.
            let file = unsafe {
                driver.chunk_retain(&mut chunk, part.start as usize)?;
                let exported = driver.chunk_export(&mut file, chunk, DESCRIPTOR, 0);
                let _ = driver.chunk_release(chunk);
                exported.and_then(|()| take_file(file))?
            };
            loan.part = part;
            send(stream, &loan, &file)
        })
    }
}

fn send(stream: &UnixStream, loan: &Loan, file: &OwnedFd) -> Result<(), Status> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, files) = (SendAncillaryBuffer::new(&mut room), [file.as_fd()]);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let data = [IoSlice::new(loan.as_bytes())];
    let send = || net::sendmsg(stream, &data, &mut control, SendFlags::NOSIGNAL);
    (rustix::io::retry_on_intr(send).map(drop)).or(Err(Status::ConnectionReset))
}

/// The peer's end: asks for the parts of a key, and returns what receives each in turn.
pub fn borrow(key: &Key) -> Result<impl FnMut() -> Result<(Loan, OwnedFd)> + use<>> {
    let Ticket { socket, .. } = transmute!(key.handle);
    let failed = |cause: io::Error| Error::os("get the memory from its owner's socket", cause);
    let stream = socket_address(socket).and_then(|address| {
        let stream = of_our_user(UnixStream::connect_addr(&address)?)?;
        net::send(&stream, key.as_bytes(), SendFlags::NOSIGNAL)?;
        Ok(stream)
    });
    let stream = stream.map_err(failed)?;
    Ok(move || {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut loan) = (RecvAncillaryBuffer::new(&mut room), Loan::new_zeroed());
        let mut data = [IoSliceMut::new(loan.as_mut_bytes())];
        let receive = || net::recvmsg(&stream, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC);
        let got = rustix::io::retry_on_intr(receive).map_err(|cause| match cause {
            Errno::AGAIN => failed(Errno::TIMEDOUT.into()),
            cause => failed(cause.into()),
        })?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        match file.filter(|_| got.bytes == size_of::<Loan>()) {
            Some(file) => Ok((loan, file)),
            None => Err(Error::new(
                Status::InvalidKey,
                "its owner has freed it, or descriptors ran out",
            )),
        }
    })
}
