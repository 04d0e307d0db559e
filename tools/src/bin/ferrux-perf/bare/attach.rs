//! One copy by cross-memory attach: the receiver reads one half while the sender writes the other.

// The kernel copies to and from the other thread's buffer, as it would another process's.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use anyhow::{Context, Result};

use super::{End, until};

/// Below this size the system calls alone take longer than two copies.
pub const LEAST: usize = 4096;

#[derive(Default)]
#[repr(align(128))]
struct Notice {
    /// Odd while the buffer is on offer and its owner copies; even when the owner has finished.
    step: AtomicU64,
    address: AtomicUsize,
    len: AtomicUsize,
}

pub(super) struct Halves {
    notices: Arc<[Notice; 2]>,
    side: usize,
    step: u64,
    process: libc::pid_t,
    failure: Option<io::Error>,
}

pub(super) fn pair() -> [Halves; 2] {
    let notices = Arc::default();
    [0, 1].map(|side| Halves {
        notices: Arc::clone(&notices),
        side,
        step: 0,
        process: std::process::id() as libc::pid_t,
        failure: None,
    })
}

impl Halves {
    /// Waits for the peer to come as far.
    fn meet(&mut self) {
        self.step += 1;
        self.notices[self.side].step.store(self.step, Release);
        until(|| self.notices[1 - self.side].step.load(Acquire) >= self.step);
    }

    /// # Safety
    /// The buffer must be valid, and writable unless `sends`. The peer must give the opposite.
    unsafe fn share(&mut self, start: *mut u8, len: usize, sends: bool) {
        let ours = &self.notices[self.side];
        ours.address.store(start.expose_provenance(), Relaxed);
        ours.len.store(len, Relaxed);
        self.meet();
        let theirs = &self.notices[1 - self.side];
        let len = len.min(theirs.len.load(Relaxed));
        let half = if sends { len / 2..len } else { 0..len / 2 };
        let [local, remote] = [start.addr(), theirs.address.load(Relaxed)].map(|at| libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(at + half.start),
            iov_len: half.len(),
        });
        let copy = match sends {
            true => libc::process_vm_writev,
            false => libc::process_vm_readv,
        };
        // SAFETY: both buffers are borrowed until the next meeting, and only one half of the
        // receiver's is written.
        if unsafe { copy(self.process, &local, 1, &remote, 1, 0) } < 0 {
            self.failure = Some(io::Error::last_os_error());
        }
        self.meet();
    }
}

impl End for Halves {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        // SAFETY: the message is only read, as the peer receives.
        unsafe { self.share(message.as_ptr().cast_mut(), message.len(), true) };
        Ok(())
    }

    fn recv(&mut self, message: &mut [u8]) -> Result<()> {
        // SAFETY: the message is borrowed mutably, and the peer sends.
        unsafe { self.share(message.as_mut_ptr(), message.len(), false) };
        Ok(())
    }

    fn finish(self) -> Result<()> {
        self.failure
            .map_or(Ok(()), Err)
            .context("cross-memory attach failed")
    }
}
