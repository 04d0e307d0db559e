//! Memory that several processes map. It lives in sealed anonymous files, so it needs no
//! `/dev/shm`, leaves nothing behind after a crash, and cannot be cut short under a reader.

// Maps and unmaps memory.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::{fmt, slice};

use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::Worker;
use crate::private::PrivateRange;

/// A whole shared file in this process's address space.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    private: Option<PrivateRange>,
}

// SAFETY: the mapping belongs to no thread, and its safe view is atomic.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Makes a file of zeros, whose pages cost nothing until they are touched.
    pub fn create(name: &str, len: usize) -> Result<(Self, OwnedFd)> {
        let create = || {
            let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, i64::try_from(len).or(Err(Errno::NOMEM))? as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok(file)
        };
        let file = create().map_err(|cause: Errno| {
            Error::os(format_args!("create {len} bytes of shared memory"), cause)
        })?;
        Ok((Self::open(&file, len)?, file))
    }

    /// Maps a file that may come from a peer, unless touching it could raise `SIGBUS`.
    pub fn open(file: impl AsFd, len: usize) -> Result<Self> {
        // Huge-page files take seals too, but fault when their pool is empty.
        let safe = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            && fs::fstatfs(&file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC)
            && fs::fstat(&file).is_ok_and(|stat| usize::try_from(stat.st_size) == Ok(len));
        if !safe {
            let message = format!("the peer's memory is not a sealed file of {len} bytes");
            return Err(Error::new(Status::InvalidKey, message));
        }
        let (rights, shared) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap(ptr::null_mut(), len.max(1), rights, shared, file, 0) }
            .map_err(|cause| Error::os(format_args!("map {len} bytes of shared memory"), cause))?;
        let start = NonNull::new(start.cast()).ok_or(Status::NoMemory)?;
        let private = None;
        Ok(Self {
            start,
            len,
            private,
        })
    }

    /// Gives forked children zeros of their own in its place.
    pub fn private(mut self) -> Self {
        let address = self.start.as_ptr().expose_provenance();
        // SAFETY: `drop` ends this before it unmaps, and other processes can change any byte anyway.
        self.private
            .get_or_insert_with(|| unsafe { PrivateRange::new(address, self.len.max(1)) });
        self
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the pages are aligned, initialized, and mapped for as long as `self` lives.
        unsafe { slice::from_raw_parts(self.start.as_ptr().cast(), self.len / 8) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.private = None;
        // SAFETY: this is the range that `open` mapped, and every borrow of it has ended.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len.max(1)) };
    }
}

/// Where the creator keeps the file, and how to recognize it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Handle {
    pid: u32,
    descriptor: i32,
    len: u64,
    nonce: [u8; 16],
}

fn file_name(nonce: [u8; 16]) -> String {
    format!("ferrux-{:032x}", u128::from_le_bytes(nonce))
}

/// Zeroed memory that other processes on this host can map, given its [handle](Self::handle).
pub struct SharedMemory {
    mapping: Mapping,
    handle: Handle,
    /// Keeps the creator's handle valid.
    _file: Option<OwnedFd>,
}

impl SharedMemory {
    /// The length of a handle.
    pub const HANDLE_LEN: usize = size_of::<Handle>();

    /// Allocates `len` bytes, aligned to a page. It holds one descriptor.
    pub fn create(len: usize) -> Result<Self> {
        let nonce = Worker::random()?;
        let (mapping, file) = Mapping::create(&file_name(nonce), len)?;
        let handle = Handle {
            pid: std::process::id(),
            descriptor: file.as_raw_fd(),
            len: len as u64,
            nonce,
        };
        Ok(Self {
            mapping,
            handle,
            _file: Some(file),
        })
    }

    /// The process that a handle leads into.
    pub fn process(handle: &[u8]) -> Option<u32> {
        Some(Handle::read_from_bytes(handle).ok()?.pid)
    }

    /// Maps the memory behind `handle`, which then outlives its creator.
    ///
    /// Fails with [`Status::InvalidKey`] if the creator has freed it or is not visible from here,
    /// and with [`Status::AccessDenied`] if this process may not inspect the creator.
    pub fn open(handle: &[u8]) -> Result<Self> {
        let handle = Handle::read_from_bytes(handle).or(Err(Status::InvalidAddress))?;
        let stale = || {
            let message = "the shared memory was freed, or its owner is not visible from here";
            Error::new(Status::InvalidKey, message)
        };
        let open = |path: &str, flags| {
            fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()).map_err(|cause| match cause {
                Errno::NOENT | Errno::SRCH => stale(),
                _ => Error::os("open a peer's shared memory", cause),
            })
        };
        // The number may name a device by now, and opening one has effects. So pin the file
        // without opening it, and check its name first.
        let theirs = format!("/proc/{}/fd/{}", handle.pid, handle.descriptor);
        let pinned = open(&theirs, OFlags::PATH)?;
        let ours = format!("/proc/thread-self/fd/{}", pinned.as_raw_fd());
        let expected = format!("/memfd:{} (deleted)", file_name(handle.nonce));
        if !std::fs::read_link(&ours).is_ok_and(|name| name.as_os_str() == expected.as_str()) {
            return Err(stale());
        }
        Ok(Self {
            mapping: Mapping::open(open(&ours, OFlags::RDWR)?, handle.len as usize)?,
            handle,
            _file: None,
        })
    }

    /// Gives forked children zeros of their own in its place.
    pub fn private(self) -> Self {
        let mapping = self.mapping.private();
        Self { mapping, ..self }
    }

    /// What [`open`](Self::open) needs. It works until the creator drops the memory.
    pub fn handle(&self) -> [u8; Self::HANDLE_LEN] {
        transmute!(self.handle)
    }

    /// The address of the first byte in this process.
    #[inline]
    pub fn address(&self) -> usize {
        self.mapping.start().as_ptr().expose_provenance()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.mapping.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every whole word of the memory.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        self.mapping.words()
    }
}

impl fmt::Debug for SharedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedMemory({:#x}, {})", self.address(), self.len())
    }
}
