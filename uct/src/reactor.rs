//! One epoll set for all of a worker's descriptors. Its own descriptor is what users sleep on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use ucs::{Error, Result};

use crate::IfaceId;

const SIGNAL: u64 = u64::MAX;
const TIMER: u64 = u64::MAX - 1;
const NEVER: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 0,
};

/// What to watch a descriptor for. Watching is level-triggered, and always reports hang-ups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Bytes or connections to take.
    Read,
    /// Those, and room to write.
    ReadWrite,
}

/// What a descriptor is ready for. After an error or a hang-up it is both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Readiness {
    /// A read would not block.
    pub readable: bool,
    /// A write would not block.
    pub writable: bool,
}

/// An interface's access to its worker's epoll set.
#[derive(Clone, Debug)]
pub struct Registrar {
    epoll: Arc<OwnedFd>,
    iface: IfaceId,
}

impl Registrar {
    /// The interface that this belongs to.
    pub fn iface(&self) -> IfaceId {
        self.iface
    }

    /// Reports `fd` to [`Iface::ready`](crate::Iface::ready) as `source`.
    pub fn add(&self, fd: impl AsFd, source: u32, interest: Interest) -> Result<()> {
        epoll::add(&self.epoll, fd, self.data(source), flags(interest))
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    /// Changes what a descriptor is watched for.
    pub fn modify(&self, fd: impl AsFd, source: u32, interest: Interest) -> Result<()> {
        epoll::modify(&self.epoll, fd, self.data(source), flags(interest))
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    /// Stops watching. Call it before closing: a forked child's copy would keep `fd` in the set.
    pub fn remove(&self, fd: impl AsFd) {
        // The only failure is that it was not being watched.
        let _ = epoll::delete(&self.epoll, fd);
    }

    fn data(&self, source: u32) -> EventData {
        EventData::new_u64((self.iface.index() as u64) << 32 | u64::from(source))
    }
}

fn flags(interest: Interest) -> EventFlags {
    match interest {
        Interest::Read => EventFlags::IN,
        Interest::ReadWrite => EventFlags::IN | EventFlags::OUT,
    }
}

/// Wakes a sleeping worker from any thread.
#[derive(Clone, Debug)]
pub struct Waker(Arc<OwnedFd>);

impl Waker {
    /// Ends the worker's sleep, or keeps its next one from starting.
    pub fn wake(&self) {
        // The only failure is a full counter, which wakes the worker too.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

pub(crate) struct Reactor {
    epoll: Arc<OwnedFd>,
    signal: Waker,
    timer: OwnedFd,
    timer_set: bool,
}

impl Reactor {
    pub fn new() -> Result<Self> {
        let open = || {
            let epoll = epoll::create(CreateFlags::CLOEXEC)?;
            let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let timer = rustix::time::timerfd_create(
                TimerfdClockId::Monotonic,
                TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
            )?;
            epoll::add(&epoll, &signal, EventData::new_u64(SIGNAL), EventFlags::IN)?;
            epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
            Ok(Self {
                epoll: Arc::new(epoll),
                signal: Waker(Arc::new(signal)),
                timer,
                timer_set: false,
            })
        };
        open().map_err(|cause: rustix::io::Errno| Error::os("create a worker's event set", cause))
    }

    pub fn registrar(&self, iface: IfaceId) -> Registrar {
        let epoll = Arc::clone(&self.epoll);
        Registrar { epoll, iface }
    }

    pub fn waker(&self) -> Waker {
        self.signal.clone()
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Consumes pending wake-ups. Only arming does this, so that polling cannot lose one.
    pub fn take_signal(&self) -> bool {
        rustix::io::read(&self.signal.0, &mut [0; 8]).is_ok()
    }

    /// Makes the set ready after `delay`, in place of any earlier request.
    pub fn wake_after(&mut self, delay: Option<Duration>) {
        if delay.is_none() && !self.timer_set {
            return;
        }
        self.timer_set = delay.is_some();
        let it_value = delay
            .and_then(|delay| delay.max(Duration::from_nanos(1)).try_into().ok())
            .unwrap_or(NEVER);
        let when = Itimerspec {
            it_interval: NEVER,
            it_value,
        };
        // Cannot fail: the descriptor is a timer and the time is normalized.
        let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &when);
    }

    /// Reports the interfaces' ready descriptors without waiting, and returns their number.
    pub fn poll(&self, mut report: impl FnMut(usize, u32, Readiness)) -> usize {
        let mut room = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut room, Some(&NEVER)) else {
            return 0;
        };
        let mut count = 0;
        for event in events {
            let (data, flags) = (event.data.u64(), event.flags);
            if data >= TIMER {
                continue;
            }
            let broken = EventFlags::ERR | EventFlags::HUP;
            let readiness = Readiness {
                readable: flags.intersects(EventFlags::IN | broken),
                writable: flags.intersects(EventFlags::OUT | broken),
            };
            report((data >> 32) as usize, data as u32, readiness);
            count += 1;
        }
        count
    }
}
