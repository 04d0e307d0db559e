//! A set of interfaces that one thread polls together.

use std::hint::cold_path;
use std::ops::{Index, IndexMut};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};
use ucs::{Error, Result};

use crate::hints::end_speculation;
use crate::processor::IS_AMD;
use crate::reactor::Reactor;
use crate::roster::Roster;
use crate::shm::{BRIEF, PAIRED, Shm};
use crate::{Attr, Iface, IfaceEnv, IfaceId, Link, MemoryDomain, Message, Rest, Sink, Waker};

/// The longest time between two looks at the descriptors while an interface expects data there.
const WATCHFUL: Duration = Duration::from_micros(8);
/// The same while they can bring only new connections and deaths.
const RELAXED: Duration = Duration::from_micros(500);
const TICK: Duration = Duration::from_millis(1);
/// Reading the clock costs several empty polls, so a spinning caller reads it this rarely.
const MAX_STRIDE: u32 = 64;
/// A caller that needs longer than this for one stride is not spinning.
const SPINNING: Duration = Duration::from_micros(20);

/// Polls interfaces on every call, and their descriptors by the clock.
pub struct Worker {
    id: u64,
    ifaces: Roster,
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
    /// Whether an empty poll keeps a spinning caller's loads from running far ahead, only to be undone
    /// when their line changes. Between AMD's near cores that costs more than it saves.
    reins_in: bool,
    process: u32,
}

impl Worker {
    /// A worker with a fresh identity and no interfaces.
    pub fn new() -> Result<Self> {
        let now = Instant::now();
        Ok(Self {
            id: u64::from_ne_bytes(Self::random()?),
            ifaces: Roster::default(),
            reactor: Reactor::new()?,
            countdown: 1,
            stride: 1,
            last_clock: now,
            last_poll: now,
            last_event: now,
            last_tick: now,
            armed: false,
            idle: false,
            reins_in: !*IS_AMD,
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
        let id = self.ifaces.next_id().ok_or(ucs::Status::ExceedsLimit)?;
        let env = IfaceEnv {
            worker: self.id,
            secret: Self::random()?,
            registrar: self.reactor.registrar(id),
        };
        self.ifaces.add(id, Arc::clone(domain).open_iface(env)?);
        Ok(id)
    }

    /// The most bytes that [`send_at_once`](Self::send_at_once) takes.
    pub const LONGEST_AT_ONCE: usize = Attr::MIN_WHOLE;
    /// The most that it copies without a call, and that a row takes.
    pub const LONGEST_BRIEF: usize = BRIEF;
    /// The most that take the fewest steps in a row.
    pub const LONGEST_IN_ROW: usize = PAIRED;

    /// Whether this is the one interface whose links [`send_at_once`](Self::send_at_once) takes.
    pub fn sends_at_once(&mut self, iface: IfaceId) -> bool {
        self.ifaces.shm(iface).is_some()
    }

    /// [`Iface::send_short`] if it takes no decision and is [done](crate::Sent::Done). It cannot panic.
    ///
    /// After a few brief ones on one link it starts a *row*, and returns true. Until the row ends, this call
    /// declines the link.
    #[inline(always)]
    pub fn send_at_once(&mut self, link: Link, message: Message<'_>) -> Option<bool> {
        (message.bytes.len() <= Self::LONGEST_AT_ONCE).then_some(())?;
        self.ifaces.any_shm()?.send_at_once(link, message)
    }

    /// The same in fewer instructions, on the link of the row. Returns whether there is a row
    /// that has taken it.
    #[inline(always)]
    pub fn send_in_row(&mut self, message: Message<'_>) -> bool {
        (self.ifaces.any_shm()).is_some_and(|it| it.send_in_row(message))
    }

    /// Ends the row, if there is one. So do progress, and every mutable borrow of its interface.
    #[inline(always)]
    pub fn end_row(&mut self) {
        self.ifaces.any_shm().into_iter().for_each(Shm::end_row);
    }

    /// Sends any whole message, with a header ahead of its bytes, if that takes no decision. It
    /// declines other interfaces, and is compiled into its caller.
    #[inline(always)]
    pub fn send_quickly(
        &mut self,
        iface: IfaceId,
        link: Link,
        header: &[u8],
        message: Message<'_>,
    ) -> bool {
        let Message { id, word, bytes } = message;
        (self.ifaces.shm(iface)).is_some_and(|it| it.send_quickly(link, id, word, [header, bytes]))
    }

    /// Hints that a message of about this length and with this word will be waited for, alone.
    /// It cannot panic.
    #[inline(always)]
    pub fn expect(&mut self, word: u64, len: usize) {
        if let Some(shm) = self.ifaces.shm_awake() {
            shm.expect(word, len);
        }
    }

    /// Polls the interfaces, and returns the number of events. If that is 0, it polled them all.
    #[inline(always)]
    pub fn progress(&mut self, sink: &mut impl Sink) -> usize {
        if self.countdown == 0 && !self.ifaces.has_others() {
            cold_path();
            if let events @ 1.. = self.keep_time(false, sink) {
                return events;
            }
        }
        let events = match self.ifaces.shm_awake() {
            Some(shm) => shm.poll(sink),
            None => 0,
        };
        if self.ends_a_wait(events) {
            return events;
        }
        if self.ifaces.has_others() {
            cold_path();
            return self.poll_others(events, sink);
        }
        if events == 0 {
            if self.idle && self.reins_in {
                end_speculation();
            }
            return self.count_call(0, false, sink);
        }
        // Somebody waits for these, and in a collective so do all its ranks. The next call is likely
        // to begin a wait, so the clock is left to that.
        self.countdown = self.countdown.saturating_sub(1);
        events
    }

    #[inline(never)]
    fn poll_others(&mut self, mut events: usize, sink: &mut dyn Sink) -> usize {
        let mut watch = false;
        for place in 0.. {
            let Some(iface) = self.ifaces.other(place) else {
                break;
            };
            let activity = iface.progress(sink);
            if self.ends_a_wait(activity.events) {
                return activity.events;
            }
            events += activity.events;
            watch |= activity.watch;
        }
        self.count_call(events, watch, sink)
    }

    /// The first event after a quiet spell is being waited for, so the rest is left to the next call.
    #[inline(always)]
    fn ends_a_wait(&mut self, events: usize) -> bool {
        events > 0 && std::mem::take(&mut self.idle)
    }

    #[inline(always)]
    fn count_call(&mut self, mut events: usize, watch: bool, sink: &mut dyn Sink) -> usize {
        self.countdown = self.countdown.saturating_sub(1);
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
        let taken = now - std::mem::replace(&mut self.last_clock, now);
        let limit = if watch { MAX_STRIDE / 8 } else { MAX_STRIDE };
        self.stride = if taken < SPINNING {
            limit.min(self.stride * 2)
        } else if taken < 4 * SPINNING {
            limit.min(self.stride.div_ceil(2))
        } else {
            1
        };

        // Descriptors that were active a moment ago are likely to be so again.
        let quiet = now - self.last_event;
        let interval = (quiet / 16).min(if watch { WATCHFUL } else { RELAXED });
        let mut events = 0;
        if woke || now - self.last_poll >= interval {
            self.last_poll = now;
            events = self.reactor.poll(|iface, source, readiness| {
                if let Some(id) = self.ifaces.ids().nth(iface) {
                    self.ifaces.wake(id).ready(source, readiness, sink);
                }
            });
        }
        if events > 0 {
            self.last_event = now;
            self.stride = 1;
        }
        if woke || now - self.last_tick >= TICK {
            self.last_tick = now;
            self.ifaces.tick(now, sink);
        }
        self.countdown = self.stride;
        events
    }

    /// Prepares to sleep on [`fd`](Self::fd), for no longer than `limit`. Returns false if there
    /// is work to do, or a wake-up was pending.
    pub fn arm(&mut self, limit: Option<Duration>) -> bool {
        self.armed = true;
        self.countdown = self.countdown.min(1);
        if self.reactor.take_signal() {
            return false;
        }
        let mut rest = limit.map_or(Rest::Idle, Rest::For);
        for id in self.ifaces.ids() {
            rest = rest.min(self[id].arm());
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
        self.ifaces.get(id)
    }
}

impl IndexMut<IfaceId> for Worker {
    #[inline]
    fn index_mut(&mut self, id: IfaceId) -> &mut Self::Output {
        self.ifaces.wake(id)
    }
}
