//! Wakes the threads and tasks that sleep on a worker.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use ucs::slab::{Key, Slab};
use ucs::{Error, Result};

use crate::raw::{self, Engine};

/// The part of a worker that any thread may touch.
pub(super) struct Alarm {
    /// A copy of the engine's descriptor, which stays open under a sleeper if the engine goes.
    fd: OwnedFd,
    engine: raw::Waker,
    sleepers: Mutex<Sleepers>,
    /// Whether a [`Watcher`] saw the descriptor ready since the engine was armed.
    pub fired: AtomicBool,
    /// Whether a signal waits to be noticed. The engine's own would be lost to any arming.
    signaled: AtomicBool,
}

#[derive(Default)]
struct Sleepers {
    wakers: Slab<Waker>,
    /// Room for the wakers being woken, kept to save allocating it.
    spare: Vec<Waker>,
}

impl Alarm {
    pub fn new(engine: &Engine) -> Result<Self> {
        let fd = engine.fd().try_clone_to_owned();
        Ok(Self {
            fd: fd.map_err(|cause| Error::os("create a worker", cause))?,
            engine: engine.waker(),
            sleepers: Mutex::default(),
            fired: AtomicBool::new(false),
            signaled: AtomicBool::new(false),
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Wakes `waker` at every ring until it is [withdrawn](Self::withdraw).
    pub fn enlist(&self, waker: Waker) -> Key {
        self.sleepers.lock().wakers.insert(waker)
    }

    pub fn withdraw(&self, ticket: Key) {
        // Dropping a waker may drop a task, which may come back here.
        let waker = self.sleepers.lock().wakers.remove(ticket);
        drop(waker);
    }

    pub fn ring(&self) {
        let mut sleepers = self.sleepers.lock();
        if sleepers.wakers.is_empty() {
            return;
        }
        let mut batch = std::mem::take(&mut sleepers.spare);
        batch.extend(sleepers.wakers.iter().map(|(_, waker)| waker.clone()));
        drop(sleepers);
        batch.drain(..).for_each(Waker::wake);
        self.sleepers.lock().spare = batch;
    }

    pub fn signal(&self) {
        self.signaled.store(true, SeqCst);
        self.engine.wake();
        self.ring();
    }

    pub fn take_signal(&self) -> bool {
        self.signaled.load(SeqCst) && self.signaled.swap(false, SeqCst)
    }

    /// Sleeps until the descriptor is ready, `bell` rings or `limit` passes. True for the first.
    pub fn sleep(&self, bell: Option<&Bell>, limit: Option<Duration>) -> bool {
        let bell = bell.map_or(self.fd(), |bell| bell.0.as_fd());
        let mut fds = [self.fd(), bell].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        // An interrupted sleep is a short one: every caller looks again.
        poll(&mut fds, limit.as_ref()).is_ok() && !fds[0].revents().is_empty()
    }
}

/// What a [`Watcher`] does when the descriptor is ready.
impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.fired.store(true, SeqCst);
        self.ring();
    }
}

/// Ends one thread's [`Alarm::sleep`].
pub(super) struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> Option<Arc<Self>> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        Some(Arc::new(Self(fd)))
    }

    pub fn silence(&self) {
        // The only failure is that it had not rung.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // The only failure is a full counter, which wakes the thread too.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

/// Waits on a worker's descriptor for tasks, which cannot. It never touches the worker.
pub(super) enum Watcher {
    /// For any executor.
    Thread {
        thread: JoinHandle<()>,
        stop: Arc<AtomicBool>,
        bell: Arc<Bell>,
    },
    #[cfg(feature = "tokio")]
    Tokio(tokio::io::unix::AsyncFd<OwnedFd>),
}

impl Watcher {
    pub fn thread(alarm: &Arc<Alarm>) -> Option<Self> {
        let (stop, bell) = (Arc::new(AtomicBool::new(false)), Bell::new()?);
        let (alarm, stopped, own_bell) = (alarm.clone(), stop.clone(), bell.clone());
        let watch = move || {
            while !stopped.load(SeqCst) {
                if alarm.sleep(Some(&own_bell), None) {
                    alarm.wake_by_ref();
                    // The descriptor stays ready until a task has run.
                    thread::park();
                }
            }
        };
        let builder = thread::Builder::new().name("ferrux-watch".into());
        let thread = builder.spawn(watch).ok()?;
        Some(Self::Thread { thread, stop, bell })
    }

    #[cfg(feature = "tokio")]
    #[allow(unsafe_code)]
    pub fn tokio(alarm: &Alarm) -> Result<Self> {
        use tokio::io::{Interest, unix::AsyncFd};
        // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped.
        let register = |fd| unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
        (alarm.fd.try_clone())
            .and_then(|fd| Ok(register(fd)?))
            .map(Self::Tokio)
            .map_err(|cause| Error::os("register a worker with Tokio", cause))
    }

    /// Wakes `alarm` when its descriptor is next ready. False if this watcher no longer can.
    #[cfg_attr(not(feature = "tokio"), expect(unused_variables))]
    pub fn watch(&self, alarm: &Arc<Alarm>) -> bool {
        match self {
            Self::Thread { thread, .. } => thread.thread().unpark(),
            #[cfg(feature = "tokio")]
            Self::Tokio(fd) => {
                let waker = Waker::from(alarm.clone());
                let mut task = std::task::Context::from_waker(&waker);
                while let std::task::Poll::Ready(ready) = fd.poll_read_ready(&mut task) {
                    let Ok(mut ready) = ready else { return false };
                    // Tokio hears only of edges, so it may forget one only if the level is low.
                    if alarm.sleep(None, Some(Duration::ZERO)) {
                        alarm.wake_by_ref();
                        break;
                    }
                    ready.clear_ready();
                }
            }
        }
        true
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        match self {
            Self::Thread { thread, stop, bell } => {
                stop.store(true, SeqCst);
                bell.wake_by_ref();
                thread.thread().unpark();
            }
            #[cfg(feature = "tokio")]
            Self::Tokio(_) => {}
        }
    }
}
