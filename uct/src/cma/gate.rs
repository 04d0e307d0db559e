//! Lets an interface stop its peers' writes, even those of a peer that was stopped on the brink.
//!
//! A system call that writes here gets its list of targets from the writer's memory. That list starts
//! at the end of a page which we share, with an empty range at address 0, and goes on in a page of
//! the writer's own. The kernel skips an empty range, and gives up at the first one that fails. So
//! an open gate costs nothing, and one store shuts it.

// Replaces a page of a mapping.
#![allow(unsafe_code)]

use std::mem::{MaybeUninit, offset_of};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{ptr, slice};

use libc::iovec;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;
use ucs::{Error, Result, Status};

use crate::SharedMemory;

pub(super) type Handle = [u8; SharedMemory::HANDLE_LEN];

/// The length of the list's first range.
fn latch(pages: &SharedMemory) -> &AtomicU64 {
    &pages.words()[(page_size() - size_of::<iovec>() + offset_of!(iovec, iov_len)) / 8]
}

pub(super) struct Gate(SharedMemory);

impl Gate {
    pub fn new() -> Result<Self> {
        Ok(Self(SharedMemory::create(2 * page_size())?.private()))
    }

    pub fn handle(&self) -> Handle {
        self.0.handle()
    }

    /// Fails every write that has yet to enter the kernel, for good.
    pub fn shut(&self) {
        latch(&self.0).store(1, SeqCst);
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.shut();
    }
}

/// A writer's list of targets, behind a peer's gate.
pub(super) struct Approach(SharedMemory);

impl Approach {
    pub fn open(process: u32, handle: &Handle) -> Result<Self> {
        let is_theirs = SharedMemory::process(handle) == Some(process);
        let pages = SharedMemory::open(is_theirs.then_some(handle).ok_or(Status::InvalidKey)?)?;
        if pages.len() != 2 * page_size() {
            return Err(Status::InvalidKey.into());
        }
        let second = ptr::with_exposed_provenance_mut(pages.address() + page_size());
        let (rights, own) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED,
        );
        // SAFETY: the page lies in our mapping, which nothing else uses and which will unmap it.
        unsafe { mm::mmap_anonymous(second, page_size(), rights, own) }
            .map_err(|cause| Error::os("map a page", cause))?;
        Ok(Self(pages))
    }

    pub fn is_shut(&self) -> bool {
        latch(&self.0).load(SeqCst) != 0
    }

    /// Where the list starts, and the room for all but its first range.
    pub fn list(&mut self) -> (*const iovec, &mut [MaybeUninit<iovec>]) {
        let room: *mut iovec = ptr::with_exposed_provenance_mut(self.0.address() + page_size());
        // SAFETY: the second page is ours alone, and `latch` lies in the first.
        let ranges =
            unsafe { slice::from_raw_parts_mut(room.cast(), page_size() / size_of::<iovec>()) };
        (room.wrapping_sub(1), ranges)
    }
}
