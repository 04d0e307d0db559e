//! Copies to and from one other process, and only while it is the one that was meant.

// Calls `process_vm_readv` and `process_vm_writev`.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;
use std::{fs, io};

use libc::iovec;
use rustix::time::{ClockId, Timespec, clock_gettime};
use ucs::Status;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::gate::{Approach, Handle};
use crate::Block;

/// Blocks in one system call. The kernel takes 1024, but by now the call itself costs little.
const BATCH: usize = 256;
// They fit the room of an approach, with the smallest pages.
const _: () = assert!(BATCH * size_of::<iovec>() <= 4096);

/// What an interface keeps in its memory for peers to read.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Nameplate {
    /// Shows that a process id still means this interface.
    pub cookie: [u8; 16],
    pub gate: Handle,
}

impl Drop for Nameplate {
    fn drop(&mut self) {
        // SAFETY: it is a field of ours. Only peers read it, hence the volatile write.
        unsafe { ptr::from_mut(&mut self.cookie).write_volatile([0; _]) };
    }
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Read,
    Write,
}

/// A process that is known by a random cookie in its memory.
pub(super) struct Process {
    pid: i32,
    nameplate: u64,
    cookie: [u8; 16],
    /// A check of identity holds for one tick of the kernel's clock. That is far less than the kernel
    /// needs to cycle through its process ids, and checking costs a busy link a thousandth of its time.
    checked: Option<Timespec>,
    /// Made for the first write.
    approach: Option<Approach>,
}

impl Process {
    pub fn attach(pid: i32, nameplate: u64, cookie: [u8; 16]) -> Result<Self, Status> {
        let mut process = Self {
            pid,
            nameplate,
            cookie,
            checked: None,
            approach: None,
        };
        process.identify()?;
        Ok(process)
    }

    pub fn id(&self) -> u32 {
        self.pid as u32
    }

    fn identify(&mut self) -> Result<(), Status> {
        let tick = Some(clock_gettime(ClockId::MonotonicCoarse));
        if tick != self.checked {
            self.read_nameplate()?;
            self.checked = tick;
        }
        Ok(())
    }

    #[cold]
    fn read_nameplate(&mut self) -> Result<Nameplate, Status> {
        let mut found = Nameplate::new_zeroed();
        let block = Block {
            local: ptr::from_mut(&mut found).expose_provenance(),
            remote: self.nameplate,
            len: size_of::<Nameplate>(),
        };
        // SAFETY: the local block is `found`.
        match unsafe { self.call(Direction::Read, &[block], 0) } {
            Ok(_) if found.cookie == self.cookie => Ok(found),
            Ok(_) | Err(Status::OutOfRange) => Err(Status::ConnectionReset),
            Err(status) => Err(status),
        }
    }

    #[cold]
    fn approach(&mut self) -> Result<Approach, Status> {
        let gate = self.read_nameplate()?.gate;
        Approach::open(self.id(), &gate).or_else(|error| {
            // It may have ended in the meantime.
            self.read_nameplate()?;
            ucs::log!(
                ucs::log::Level::Diag,
                "cannot map the gate of process {}: {error}",
                self.pid
            );
            match error.status() {
                // A shortage may pass.
                Status::ExceedsLimit | Status::NoMemory => Err(Status::Busy),
                _ => Err(Status::Unsupported),
            }
        })
    }

    /// Whether each of its threads was seen asleep or stopped, and so outside any copy.
    pub fn is_at_rest(&self) -> bool {
        let rests = |thread: io::Result<fs::DirEntry>| {
            let stat = fs::read_to_string(thread.ok()?.path().join("stat")).ok()?;
            Some(stat.rsplit_once(") ")?.1.starts_with(['S', 'T', 't', 'Z']))
        };
        fs::read_dir(format!("/proc/{}/task", self.pid))
            .is_ok_and(|mut threads| threads.all(|thread| rests(thread) == Some(true)))
    }

    /// Copies all of `blocks`.
    ///
    /// # Safety
    /// The blocks that are written must be free for that, where they are in this process.
    pub unsafe fn copy(&mut self, way: Direction, mut blocks: &[Block]) -> Result<(), Status> {
        // Bytes from the start of `blocks` that are done. A call stops short at 2 GiB, and at a
        // bad address, which the next call then reports.
        let mut done = 0;
        loop {
            while let Some((first, rest)) = blocks.split_first()
                && first.len <= done
            {
                done -= first.len;
                blocks = rest;
            }
            if blocks.is_empty() {
                return Ok(());
            }
            self.identify()?;
            if matches!(way, Direction::Write) && self.approach.is_none() {
                self.approach = Some(self.approach()?);
            }
            // SAFETY: by the contract above.
            done += unsafe { self.call(way, blocks, done) }?;
        }
    }

    /// Copies a start of `blocks`, less `skip` bytes of the first, and returns how many bytes.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn call(
        &mut self,
        way: Direction,
        blocks: &[Block],
        mut skip: usize,
    ) -> Result<usize, Status> {
        let mut lists = [[const { MaybeUninit::uninit() }; BATCH]; 2];
        let [local, spare] = &mut lists;
        let (gate, remote) = match (way, &mut self.approach) {
            (Direction::Read, _) => (None, &mut spare[..]),
            (Direction::Write, Some(approach)) => {
                let (start, room) = approach.list();
                (Some(start), room)
            }
            (Direction::Write, None) => return Err(Status::Unsupported),
        };
        let (mut local, mut remote) = (Ranges::new(local), Ranges::new(remote));
        for block in blocks.iter().take(BATCH).filter(|block| block.len > 0) {
            let len = block.len - skip;
            local.push(block.local.wrapping_add(skip), len);
            remote.push((block.remote as usize).wrapping_add(skip), len);
            skip = 0;
        }
        let function = match way {
            Direction::Read => libc::process_vm_readv,
            Direction::Write => libc::process_vm_writev,
        };
        let (near, far) = (local.list.as_ptr().cast(), remote.list.as_ptr().cast());
        let (far, count) = gate.map_or((far, remote.count), |start| (start, remote.count + 1));
        // SAFETY: both lists are filled up to their counts, and the caller vouches for the blocks.
        let copied = unsafe { function(self.pid, near, local.count as _, far, count as _, 0) };
        match copied {
            1.. => Ok(copied as usize),
            0 => Err(Status::OutOfRange),
            _ if gate
                .and(self.approach.as_ref())
                .is_some_and(Approach::is_shut) =>
            {
                Err(Status::ConnectionReset)
            }
            _ => Err(match io::Error::last_os_error().raw_os_error() {
                // Sandboxes answer with any of these.
                Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => Status::AccessDenied,
                Some(libc::ESRCH) => Status::ConnectionReset,
                Some(libc::EFAULT | libc::EINVAL) => Status::OutOfRange,
                Some(libc::ENOMEM) => Status::NoMemory,
                _ => Status::Io,
            }),
        }
    }
}

/// One side of a call. Adjacent ranges are joined, since the kernel pins each one separately.
struct Ranges<'a> {
    list: &'a mut [MaybeUninit<iovec>],
    count: usize,
    start: usize,
    len: usize,
}

impl<'a> Ranges<'a> {
    #[inline]
    fn new(list: &'a mut [MaybeUninit<iovec>]) -> Self {
        Self {
            list,
            count: 0,
            start: 0,
            len: 0,
        }
    }

    fn push(&mut self, start: usize, len: usize) {
        if self.count == 0 || self.start.checked_add(self.len) != Some(start) {
            (self.start, self.len) = (start, 0);
            self.count += 1;
        }
        self.len = self.len.saturating_add(len);
        self.list[self.count - 1].write(iovec {
            iov_base: ptr::with_exposed_provenance_mut(self.start),
            iov_len: self.len,
        });
    }
}
