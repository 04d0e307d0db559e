//! Copies to and from one other process, and only while it is the one that was meant.

// Calls `process_vm_readv` and `process_vm_writev`.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;
use std::time::{Duration, Instant};
use std::{fs, io};

use libc::iovec;
use ucs::Status;

use super::gate::TOLL;
use crate::Block;

/// Blocks in one system call. The kernel takes 1024, but by now the call itself costs little.
const BATCH: usize = 256;
/// How long a check of identity holds: far less than the kernel needs to cycle through its
/// process ids, and long enough that checking costs a busy link a thousandth of its time.
const TRUST: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Read,
    Write,
}

/// A process that is known by a random cookie in its memory.
pub(super) struct Process {
    pid: i32,
    cookie_address: u64,
    cookie: [u8; 16],
    trusted_until: Instant,
}

impl Process {
    pub fn attach(pid: i32, cookie_address: u64, cookie: [u8; 16]) -> Result<Self, Status> {
        let mut process = Self {
            pid,
            cookie_address,
            cookie,
            trusted_until: Instant::now(),
        };
        process.identify()?;
        Ok(process)
    }

    pub fn id(&self) -> u32 {
        self.pid as u32
    }

    fn identify(&mut self) -> Result<(), Status> {
        let now = Instant::now();
        if now < self.trusted_until {
            return Ok(());
        }
        let mut found = [0u8; 16];
        let block = Block {
            local: found.as_mut_ptr().expose_provenance(),
            remote: self.cookie_address,
            len: found.len(),
        };
        // SAFETY: the local block is `found`.
        match unsafe { self.call(Direction::Read, &[block], 0) } {
            Ok(_) if found == self.cookie => {
                self.trusted_until = now + TRUST;
                Ok(())
            }
            Ok(_) | Err(Status::OutOfRange) => Err(Status::ConnectionReset),
            Err(status) => Err(status),
        }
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
            // SAFETY: by the contract above.
            done += unsafe { self.call(way, blocks, done) }?;
        }
    }

    /// Copies a start of `blocks`, less `skip` bytes of the first, and returns how many bytes.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn call(&self, way: Direction, blocks: &[Block], skip: usize) -> Result<usize, Status> {
        let (mut local, mut remote) = (Ranges::new(), Ranges::new());
        let toll = usize::from(matches!(way, Direction::Write));
        if toll > 0 {
            local.push(self.cookie.as_ptr().expose_provenance(), toll);
            remote.push(self.cookie_address.wrapping_add(TOLL) as usize, toll);
        }
        let mut skip = skip;
        for block in blocks
            .iter()
            .take(BATCH - toll)
            .filter(|block| block.len > 0)
        {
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
        // SAFETY: both lists are filled up to their counts, and the caller vouches for the blocks.
        let copied =
            unsafe { function(self.pid, near, local.count as _, far, remote.count as _, 0) };
        match copied {
            _ if copied > toll as isize => Ok(copied as usize - toll),
            0.. => Err(Status::OutOfRange),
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
struct Ranges {
    list: [MaybeUninit<iovec>; BATCH],
    count: usize,
    start: usize,
    len: usize,
}

impl Ranges {
    #[inline]
    fn new() -> Self {
        Self {
            list: [const { MaybeUninit::uninit() }; BATCH],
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
