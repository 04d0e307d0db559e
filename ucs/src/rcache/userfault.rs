//! The kernel's userfaultfd, used only for its reports of unmapped, moved and discarded memory.

// Makes the system calls.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};

const API: u64 = 0xaa;
/// Needs no privilege.
const USER_MODE_ONLY: libc::c_int = 1;
const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6;
/// No page is ever protected, so no access ever faults to us.
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

const HANDSHAKE: u32 = 0x3f;
const REGISTER: u32 = 0;
const WRITE_PROTECT: u32 = 6;

pub(super) struct Userfault(OwnedFd);

impl Userfault {
    pub fn open() -> io::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes only flags.
        let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, flags) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new.
        let this = Self(unsafe { OwnedFd::from_raw_fd(fd as _) });
        this.control(HANDSHAKE, [API, FEATURES, 0])?;
        Ok(this)
    }

    fn control<const N: usize>(&self, number: u32, mut words: [u64; N]) -> io::Result<()> {
        let request = libc::_IOWR::<[u64; N]>(API as u32, number);
        // SAFETY: the request states the argument's size, and none of these changes any memory.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut words) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Has changes to these pages reported from now on.
    pub fn register(&self, pages: &Range<usize>) -> io::Result<()> {
        let (start, len) = (pages.start as u64, pages.len() as u64);
        self.control(REGISTER, [start, len, MODE_WRITE_PROTECT, 0])
    }

    /// Whether some thread has changed watched memory, and that report is not yet taken. The kernel
    /// tests this before it looks at the empty range.
    pub fn is_changing(&self) -> bool {
        let refusal = self.control(WRITE_PROTECT, [0; 3]).err();
        refusal.and_then(|error| error.raw_os_error()) != Some(libc::EINVAL)
    }

    /// Sleeps until there may be a report. Returns false if the program has closed the descriptor.
    pub fn wait(&self) -> bool {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        // A failure is a wake-up like any other.
        let _ = rustix::event::poll(&mut fds, None);
        !fds[0].revents().contains(PollFlags::NVAL)
    }

    /// Takes a report, which lets the thread that made the change go on.
    pub fn take(&self) -> Option<Range<usize>> {
        let mut message = [0; 32];
        rustix::io::read(&self.0, &mut message).ok()?;
        let word = |index: usize| usize::from_ne_bytes(message.as_chunks().0[index]);
        match message[0] {
            EVENT_REMAP => Some(word(1)..word(1) + word(3)),
            EVENT_REMOVE | EVENT_UNMAP => Some(word(1)..word(2)),
            _ => None,
        }
    }
}

/// Keeps the program's signal handlers off the calling thread: one that unmapped memory there
/// would wait for itself.
pub(super) fn block_signals() {
    let mut all = std::mem::MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}

/// Maps a page, watches it and unmaps it, which waits until the report is taken.
pub(super) fn cause_report(userfault: &Userfault) -> io::Result<()> {
    use rustix::mm::{self, MapFlags, ProtFlags};
    let (len, rights) = (
        rustix::param::page_size(),
        ProtFlags::READ | ProtFlags::WRITE,
    );
    // SAFETY: the kernel picks the address, and nothing else knows the page.
    unsafe {
        let page = mm::mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE)?;
        let watched = userfault.register(&(page as usize..page as usize + len));
        mm::munmap(page, len)?;
        watched
    }
}
