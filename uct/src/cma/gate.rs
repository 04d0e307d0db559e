//! The page by which peers know an interface, and through which they pass to write.
//!
//! Peers read its cookie to learn that a process id still means this interface. And each system
//! call that writes here first stores a byte in it. The kernel gives up at the first address that
//! fails, so once the page is shut, even a peer that was stopped on the brink writes nothing.

// Maps and protects the page.
#![allow(unsafe_code)]

use std::ptr;

use parking_lot::Mutex;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use ucs::{Error, Result};

pub(super) type Cookie = [u8; 16];
/// Where writers store their byte.
pub(super) const TOLL: u64 = size_of::<Cookie>() as u64;

/// Pages of interfaces that have gone. A late peer may still store its byte, so they can never
/// serve anything else.
static UNUSED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

pub(super) struct Gate {
    address: usize,
    shut: bool,
}

impl Gate {
    pub fn new(cookie: Cookie) -> Result<Self> {
        let unused = UNUSED.lock().pop();
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let address = match unused {
            Some(address) => address,
            // SAFETY: the kernel picks an unused address.
            None => unsafe { mm::mmap_anonymous(ptr::null_mut(), 1, rights, MapFlags::PRIVATE) }
                .map_err(|cause| Error::os("map a page", cause))?
                .expose_provenance(),
        };
        let shut = false;
        let mut gate = Self { address, shut };
        gate.show(cookie);
        Ok(gate)
    }

    pub fn address(&self) -> usize {
        self.address
    }

    fn show(&mut self, cookie: Cookie) {
        assert!(!self.shut);
        // SAFETY: the page is ours, and writable. Only peers read it, hence the volatile write.
        unsafe { ptr::with_exposed_provenance_mut::<Cookie>(self.address).write_volatile(cookie) };
    }

    /// Fails every write that has yet to enter the kernel, for good. Returns whether that worked.
    pub fn shut(&mut self) -> bool {
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the page is ours, and is not touched once it is shut.
        self.shut = self.shut || unsafe { mm::mprotect(start, 1, MprotectFlags::empty()) }.is_ok();
        self.shut
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if !self.shut {
            self.show([0; _]);
            UNUSED.lock().push(self.address);
        }
    }
}
