//! A set of interfaces that one thread polls together.

use std::hint::cold_path;
use std::ops::{Index, IndexMut};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};
use ucs::{Error, Result};

use crate::reactor::Reactor;
use crate::{Iface, IfaceEnv, MemoryDomain, Rest, Sink, Waker};

/// The longest time between two looks at the descriptors while an interface expects data there.
const WATCHFUL: Duration = Duration::from_micros(8);
/// The same while they can bring only new connections and deaths.
const RELAXED: Duration = Duration::from_micros(500);
const TICK: Duration = Duration::from_millis(1);
/// Reading the clock costs several empty polls, so a spinning caller reads it this rarely.
const MAX_STRIDE: u32 = 64;
/// A caller that needs longer than this for one stride is not spinning.
const SPINNING: Duration = Duration::from_micros(20);

/// An interface's place in its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct IfaceId(u8);

impl IfaceId {
    #[cfg(test)]
    pub(crate) const FIRST: Self = Self(0);

    /// How many interfaces were opened before it.
    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

struct Slot {
    iface: Box<dyn Iface>,
    /// Whether progress skips it, as the last tick found it dormant and nothing has used it since.
    dormant: bool,
}

impl Slot {
    #[inline(always)]
    fn wake(&mut self, id: IfaceId, awake: &mut Vec<IfaceId>) -> &mut (dyn Iface + 'static) {
        if self.dormant {
            cold_path();
            self.dormant = false;
            awake.push(id);
        }
        &mut *self.iface
    }
}

/// Polls interfaces on every call, and their descriptors by the clock.
pub struct Worker {
    id: u64,
    ifaces: Vec<Slot>,
    /// The interfaces that are not dormant.
    awake: Vec<IfaceId>,
    reactor: Reactor,
    /// Calls left until the clock is read, out of `stride`.
    countdown: u32,
    stride: u32,
    last_clock: Instant,
    last_poll: Instant,
    last_event: Instant,
    last_tick: Instant,
    armed: bool,
    /// Whether the last progress call found nothing.
    idle: bool,
    process: u32,
}

impl Worker {
    /// A worker with a fresh identity and no interfaces.
    pub fn new() -> Result<Self> {
        let now = Instant::now();
        Ok(Self {
            id: u64::from_ne_bytes(Self::random()?),
            ifaces: Vec::new(),
            awake: Vec::new(),
            reactor: Reactor::new()?,
            countdown: 1,
            stride: 1,
            last_clock: now,
            last_poll: now,
            last_event: now,
            last_tick: now,
            armed: false,
            idle: false,
            process: std::process::id(),
        })
    }

    /// Bytes that no peer can guess.
    pub fn random<const N: usize>() -> Result<[u8; N]> {
        let mut bytes = [0; N];
        getrandom(&mut bytes, GetRandomFlags::empty())
            .map_err(|cause| Error::os("get random bytes", cause))?;
        Ok(bytes)
    }

    /// The identity that its interfaces were given.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The id of the process that made it.
    #[inline]
    pub fn process(&self) -> u32 {
        self.process
    }

    /// Whether this is a forked child's copy, which is only good for dropping.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// The same number in every process that runs under one boot of one kernel.
    pub fn host() -> Result<u64> {
        crate::host::Host::this().map(crate::host::Host::digest)
    }

    /// Adds the domain's interface.
    pub fn open(&mut self, domain: &Arc<dyn MemoryDomain>) -> Result<IfaceId> {
        let id = IfaceId(u8::try_from(self.ifaces.len()).map_err(|_| ucs::Status::ExceedsLimit)?);
        let env = IfaceEnv {
            worker: self.id,
            secret: Self::random()?,
            registrar: self.reactor.registrar(id),
        };
        let (iface, dormant) = (Arc::clone(domain).open_iface(env)?, false);
        self.ifaces.push(Slot { iface, dormant });
        self.awake.push(id);
        Ok(id)
    }

    /// Polls the interfaces, and returns the number of events. If that is 0, it polled them all.
    #[inline(always)]
    pub fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        let (mut events, mut watch) = (0, false);
        for id in &self.awake {
            let activity = self.ifaces[id.index()].iface.progress(sink);
            // The first event after a quiet spell is being waited for. The next call polls them all.
            if activity.events > 0 && std::mem::take(&mut self.idle) {
                return activity.events;
            }
            events += activity.events;
            watch |= activity.watch;
        }
        self.countdown -= 1;
        if self.countdown == 0 {
            cold_path();
            events += self.keep_time(watch, sink);
        }
        self.idle = events == 0;
        events
    }

    /// The time when [`progress`](Self::progress) last read the clock.
    #[inline]
    pub fn recent_time(&self) -> Instant {
        self.last_clock
    }

    #[inline(never)]
    fn keep_time(&mut self, watch: bool, sink: &mut dyn Sink) -> usize {
        let now = Instant::now();
        let woke = std::mem::take(&mut self.armed);
        let spinning = now - std::mem::replace(&mut self.last_clock, now) < SPINNING;
        let limit = if watch { MAX_STRIDE / 8 } else { MAX_STRIDE };
        self.stride = if spinning {
            limit.min(self.stride * 2)
        } else {
            1
        };

        // Descriptors that were active a moment ago are likely to be so again.
        let quiet = now - self.last_event;
        let interval = (quiet / 16).min(if watch { WATCHFUL } else { RELAXED });
        let mut events = 0;
        if woke || now - self.last_poll >= interval {
            self.last_poll = now;
            let (ifaces, awake) = (&mut self.ifaces, &mut self.awake);
            events = self.reactor.poll(|iface, source, readiness| {
                if let Some(slot) = ifaces.get_mut(iface) {
                    slot.wake(IfaceId(iface as u8), awake)
                        .ready(source, readiness, sink);
                }
            });
        }
        if events > 0 {
            self.last_event = now;
            self.stride = 1;
        }
        if woke || now - self.last_tick >= TICK {
            self.last_tick = now;
            self.awake.clear();
            for (index, slot) in self.ifaces.iter_mut().enumerate() {
                slot.iface.tick(now, sink);
                slot.dormant = slot.iface.is_dormant();
                self.awake
                    .extend((!slot.dormant).then_some(IfaceId(index as u8)));
            }
        }
        self.countdown = self.stride;
        events
    }

    /// Prepares to sleep on [`fd`](Self::fd), for no longer than `limit`. Returns false if there
    /// is work to do, or a wake-up was pending.
    pub fn arm(&mut self, limit: Option<Duration>) -> bool {
        self.armed = true;
        self.countdown = 1;
        if self.reactor.take_signal() {
            return false;
        }
        let mut rest = limit.map_or(Rest::Idle, Rest::For);
        for index in 0..self.ifaces.len() {
            rest = rest.min(self[IfaceId(index as u8)].arm());
            if rest == Rest::Busy {
                return false;
            }
        }
        self.reactor.wake_after(match rest {
            Rest::For(delay) => Some(delay),
            _ => None,
        });
        true
    }

    /// Becomes readable when an armed worker has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.reactor.fd()
    }

    /// A handle that ends this worker's sleep.
    pub fn waker(&self) -> Waker {
        self.reactor.waker()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // The interfaces' files, queues and devices are still the parent's.
        if self.is_inherited() {
            std::mem::forget(std::mem::take(&mut self.ifaces));
        }
    }
}

impl Index<IfaceId> for Worker {
    type Output = dyn Iface;

    #[inline]
    fn index(&self, id: IfaceId) -> &Self::Output {
        &*self.ifaces[id.index()].iface
    }
}

impl IndexMut<IfaceId> for Worker {
    #[inline]
    fn index_mut(&mut self, id: IfaceId) -> &mut Self::Output {
        self.ifaces[id.index()].wake(id, &mut self.awake)
    }
}
