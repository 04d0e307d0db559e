//! Flush, fence and close: requests that wait for an endpoint's earlier ones.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use ucs::{Status, slab::Key};

use super::cursor::Cursor;
use super::endpoint::Phase;
use super::engine::{Chore, Core, Engine};
use super::request::{Op, Request, Step};
use super::{Close, EndpointId, Posted, wire};

bitflags::bitflags! {
    /// The kinds of wait that a request holds up.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Duty: u8 {
        const FLUSH = 1;
        const CLOSE = 1 << 1;
        const FENCE = 1 << 2;
        const MESSAGE = Self::FLUSH.bits() | Self::CLOSE.bits();
    }
}

#[derive(Clone, Copy)]
pub(super) enum Wait {
    Flush {
        parent: Option<Key>,
    },
    /// A flush of every endpoint, with this many to go.
    All(usize),
    /// Holds up its endpoint's queue.
    Fence,
    Close,
    Force,
}

struct Waiter {
    request: Key,
    duty: Duty,
    /// It waits for `left` requests, all ordered before this.
    order: u64,
    left: usize,
}

/// An endpoint's open duties, and who waits for them.
#[derive(Default)]
pub(super) struct Waits {
    open: [usize; 3],
    waiters: VecDeque<Waiter>,
    /// Whether an access was sent that the target will not answer.
    pub unconfirmed: bool,
    /// Why the target refused such an access, until a flush has reported it.
    refusal: Option<Status>,
    /// How many of the worker's fences this endpoint has taken into account.
    fences: u64,
    barrier: Option<Key>,
}

impl Waits {
    #[inline]
    fn open(&self, duty: Duty) -> usize {
        self.open[duty.bits().trailing_zeros() as usize]
    }

    #[inline]
    pub fn charge(&mut self, duties: Duty) {
        (0..3).for_each(|bit| self.open[bit] += usize::from(duties.bits() >> bit & 1));
    }

    #[inline]
    pub fn discharge(&mut self, order: u64, duties: Duty, chores: &mut VecDeque<Chore>) {
        (0..3).for_each(|bit| self.open[bit] -= usize::from(duties.bits() >> bit & 1));
        if self.waiters.is_empty() {
            return;
        }
        self.waiters.retain_mut(|waiter| {
            waiter.left -= usize::from(order < waiter.order && duties.contains(waiter.duty));
            if waiter.left == 0 {
                chores.push_back(Chore::Waited(waiter.request));
            }
            waiter.left > 0
        });
    }

    pub fn refuse(&mut self, result: Result<(), Status>) {
        self.refusal = self.refusal.or(result.err());
    }

    fn take_refusal(&mut self) -> Result<(), Status> {
        self.refusal.take().map_or(Ok(()), Err)
    }

    /// Whether an access may be in the queue only because of a fence.
    pub fn has_fenced(&self) -> bool {
        self.barrier.is_some()
    }
}

impl Core {
    /// Whether a flush would have nothing to wait for.
    #[inline]
    fn is_flushed(&self, key: Key) -> bool {
        let endpoint = &self.endpoints[key];
        let dialing = matches!(endpoint.phase, Phase::Dialing(_));
        endpoint.waits.open(Duty::FLUSH) == 0 && !endpoint.waits.unconfirmed && !dialing
    }

    /// Adds a request that ends once the endpoint's present `duty` is done.
    fn wait(&mut self, to: Key, wait: Wait, duty: Duty, cookie: Option<u64>) -> Key {
        if duty == Duty::CLOSE {
            self.promote_syncs();
        }
        let endpoint = &mut self.endpoints[to];
        let ping = std::mem::take(&mut endpoint.waits.unconfirmed);
        if ping
            || matches!(
                (endpoint.phase, wait),
                (Phase::Dialing(_), Wait::Flush { .. })
            )
        {
            let probe = self.enlist(
                to,
                Request::new(None, Op::Probe { ping }, Step::Queued, Cursor::EMPTY),
                Duty::all(),
            );
            self.enqueue(to, probe);
        }
        let request = self.enlist(
            to,
            Request::new(cookie, Op::Wait(wait), Step::Awaiting, Cursor::EMPTY),
            Duty::empty(),
        );
        let waits = &mut self.endpoints[to].waits;
        match waits.open(duty) {
            0 => self.chores.push_back(Chore::Waited(request)),
            left => waits.waiters.push_back(Waiter {
                request,
                duty,
                order: self.order,
                left,
            }),
        }
        request
    }

    pub fn waited(&mut self, key: Key) {
        let Some(&Request {
            op: Op::Wait(wait),
            endpoint: Some(owner),
            ..
        }) = self.requests.get(key)
        else {
            return;
        };
        let waits = &mut self.endpoints[owner].waits;
        let result = if matches!(wait, Wait::Fence) {
            Ok(())
        } else {
            waits.take_refusal()
        };
        self.finish(key, result);
        match wait {
            Wait::Close => self.leave(owner),
            Wait::Fence => self.stir(owner),
            _ => {}
        }
    }

    /// One endpoint of a flush of all of them is done.
    pub fn part_flushed(&mut self, parent: Key, result: Result<(), Status>) {
        let Some(request) = self.requests.get_mut(parent) else {
            return;
        };
        request.note(result);
        if let Op::Wait(Wait::All(left)) = &mut request.op {
            *left -= 1;
            if *left == 0 {
                self.finish(parent, Ok(()));
            }
        }
    }

    /// Whether every fence so far is known to be behind an endpoint.
    #[inline(always)]
    pub fn is_past_fences(&self, waits: &Waits) -> bool {
        waits.fences == self.fences && waits.barrier.is_none_or(|it| !self.requests.contains(it))
    }

    /// Whether a new access must wait in the queue for those before the last fence.
    #[inline]
    pub fn is_fenced(&mut self, to: Key) -> bool {
        let waits = &mut self.endpoints[to].waits;
        if std::mem::replace(&mut waits.fences, self.fences) != self.fences
            && (waits.unconfirmed || waits.open(Duty::FENCE) > 0)
        {
            self.raise_barrier(to);
        }
        self.endpoints[to]
            .waits
            .barrier
            .is_some_and(|barrier| self.requests.contains(barrier))
    }

    #[cold]
    fn raise_barrier(&mut self, to: Key) {
        let barrier = self.wait(to, Wait::Fence, Duty::FENCE, None);
        self.endpoints[to].waits.barrier = Some(barrier);
        self.enqueue(to, barrier);
    }

    /// The caller is done with an endpoint. The link stays while the peer may still send on it.
    fn leave(&mut self, key: Key) {
        self.discard_stream(key);
        let endpoint = &mut self.endpoints[key];
        if endpoint.peer_done || endpoint.sockets.is_some() {
            endpoint.retiring = true;
            self.stir(key);
        } else {
            self.tell(key, wire::id::BYE, 0, &[]);
        }
    }

    pub fn peer_closed(&mut self, key: Key) {
        let endpoint = &mut self.endpoints[key];
        endpoint.peer_done = true;
        endpoint.retiring |= !endpoint.owned && !endpoint.stream.has_data();
        self.end_stream_receives(key, Status::ConnectionReset);
        self.stir(key);
    }
}

impl Engine {
    /// Completes when earlier messages have left, and puts, gets and atomics have taken effect.
    #[inline]
    pub fn flush(&mut self, endpoint: EndpointId, cookie: u64) -> Posted {
        // Stores to mapped regions take effect here.
        fence(Ordering::SeqCst);
        if let Err(status) = self.core.usable(endpoint.0) {
            return Err(status).into();
        } else if self.core.is_flushed(endpoint.0) {
            return self.core.endpoints[endpoint.0].waits.take_refusal().into();
        }
        let key = self.core.wait(
            endpoint.0,
            Wait::Flush { parent: None },
            Duty::FLUSH,
            Some(cookie),
        );
        self.core.unpushed = true;
        self.launch(key, |_| {})
    }

    /// The same for every endpoint that has not failed.
    pub fn flush_all(&mut self, cookie: u64) -> Posted {
        fence(Ordering::SeqCst);
        let core = &mut self.core;
        let needs = |core: &Core, key: Key| {
            let endpoint = &core.endpoints[key];
            endpoint.usable().is_ok() && (!core.is_flushed(key) || endpoint.waits.refusal.is_some())
        };
        let mut keys = std::mem::take(&mut core.scratch);
        keys.extend(core.endpoints.keys().filter(|&key| needs(core, key)));
        let all = Request::new(
            Some(cookie),
            Op::Wait(Wait::All(keys.len())),
            Step::Awaiting,
            Cursor::EMPTY,
        );
        let parent = (!keys.is_empty()).then(|| core.requests.insert(all));
        for key in keys.drain(..) {
            core.wait(key, Wait::Flush { parent }, Duty::FLUSH, None);
        }
        core.scratch = keys;
        parent.map_or(Ok(()).into(), |parent| self.launch(parent, |_| {}))
    }

    /// On every endpoint, earlier puts, gets and atomics take effect before later ones.
    #[inline]
    pub fn fence(&mut self) {
        fence(Ordering::AcqRel);
        self.core.fences += 1;
    }

    /// Gives an endpoint up, and clears its cookie. Closing a failed one succeeds.
    pub fn close(&mut self, endpoint: EndpointId, how: Close, cookie: u64) -> Posted {
        let (core, key) = (&mut self.core, endpoint.0);
        let Some(endpoint) = core.endpoints.get_mut(key) else {
            return Ok(()).into();
        };
        (endpoint.owned, endpoint.cookie) = (false, 0);
        let request = match (endpoint.status, how) {
            (Err(cause), _) => {
                core.discard_stream(key);
                core.fail(key, cause);
                return Ok(()).into();
            }
            (_, Close::Graceful) => core.wait(key, Wait::Close, Duty::CLOSE, Some(cookie)),
            (_, Close::Flush) => core.wait(key, Wait::Close, Duty::FLUSH, Some(cookie)),
            (_, Close::Force) => {
                core.force(key);
                let request = Request::new(
                    Some(cookie),
                    Op::Wait(Wait::Force),
                    Step::Awaiting,
                    Cursor::EMPTY,
                );
                core.enlist(key, request, Duty::empty())
            }
        };
        core.unpushed = true;
        self.launch(request, |_| {})
    }
}

impl Core {
    /// Ends an endpoint that the caller has given up, as soon as no copy is under way.
    pub fn force(&mut self, key: Key) {
        self.discard_stream(key);
        self.endpoints[key].forcing = true;
        self.stir(key);
    }
}
