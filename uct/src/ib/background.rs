//! Threads that sleep on a descriptor until their owner is dropped.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use ucs::{Error, Result};

/// A descriptor that any thread can make readable.
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .map_err(|cause| Error::os("create an event descriptor", cause))
    }

    pub fn ring(&self) {
        // The only failure is a full counter, which is readable too.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // The only failure is that it was silent.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// How a background thread waits.
pub struct Sleeper(Arc<Bell>);

impl Sleeper {
    /// Waits for one of `fds` to be readable. Returns false if the thread should end: because it was told
    /// to, or because a descriptor has failed, as it does when a device is removed.
    pub fn sleep<'a>(
        &'a self,
        fds: impl IntoIterator<Item = BorrowedFd<'a>>,
        limit: Option<Duration>,
    ) -> bool {
        let fds = std::iter::once(self.0.as_fd()).chain(fds);
        let mut fds = Vec::from_iter(fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let limit = limit.and_then(|limit| limit.try_into().ok());
        // A failure is a wake-up like any other.
        let _ = poll(&mut fds, limit.as_ref());
        fds[0].revents().is_empty() && fds.iter().all(|fd| PollFlags::IN.contains(fd.revents()))
    }

    /// Waits for that long. Returns false if the thread was told to end.
    pub fn nap(&self, time: Duration) -> bool {
        self.sleep([], Some(time))
    }
}

pub struct Background {
    stop: Arc<Bell>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Background {
    pub fn spawn(name: &str, body: impl FnOnce(Sleeper) + Send + 'static) -> Result<Self> {
        let stop = Arc::new(Bell::new()?);
        let sleeper = Sleeper(Arc::clone(&stop));
        Ok(Self {
            stop,
            thread: Some(super::thread::spawn(name, move || body(sleeper))?),
            process: process::id(),
        })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // A forked child has no such thread, and shares the bell with its parent.
        if process::id() != self.process {
            return std::mem::forget(self.thread.take());
        }
        self.stop.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
