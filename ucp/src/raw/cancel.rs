//! Ending a request early.

use ucs::{Status, slab::Key};

use super::engine::{Core, Engine};
use super::flush::Wait;
use super::held::Place;
use super::request::{Op, Receive, Request, Step};
use super::timers::Timer;
use super::{RequestId, wire};

/// Bounds the polling for a worker's own messages, on a transport that others may keep busy.
const MAX_OWN_POLLS: usize = 1024;

impl Engine {
    /// Ends a request with [`Status::Canceled`], without waiting for the peer. If it is too late,
    /// the request ends normally: a receive that has matched a message goes on, so that no message
    /// is lost.
    ///
    /// The peer never receives part of a canceled message. A canceled put or atomic may have taken
    /// effect, and so may a send that was on rails, or a synchronous one whose payload had left.
    pub fn cancel(&mut self, request: RequestId) {
        self.abandon(request.0, Status::Canceled, false);
        self.settle();
    }

    /// Like [`cancel`](Self::cancel), but a send that ends as canceled is never received, as MPI
    /// requires. So the peer decides about a send that it may have whole without our knowing.
    pub fn recall(&mut self, request: RequestId) {
        self.core.ensure_request(request.0);
        let Some(&Request {
            op: Op::Send(ref send),
            endpoint: Some(to),
            ..
        }) = self.core.requests.get(request.0)
        else {
            return self.cancel(request);
        };
        let endpoint = &self.core.endpoints[to];
        let outgoing = endpoint.outgoing.as_ref();
        let begun = outgoing.is_some_and(|it| it.request == request.0 && it.started);
        let eager = send.chunks == 0;
        let is_own = (endpoint.peer.as_ref()).is_some_and(|peer| peer.worker == self.id());
        let own_route = endpoint.route.filter(|_| is_own);
        let is_on_rails = send.announced && (send.lent || send.ticket != 0);
        if !(is_on_rails || send.sync && eager && (begun || send.announced)) {
            self.cancel(request);
        } else if !(is_own && self.core.lent) {
            (self.core).tell(to, wire::id::RECALL, request.0.to_bits(), &[]);
            self.settle();
        }
        // A program that sends to itself expects the verdict at once, at both ends.
        if let Some(route) = own_route {
            for _ in 0..MAX_OWN_POLLS {
                if self.core.lent || self.net[route.iface].progress(&mut self.core).events == 0 {
                    break;
                }
                self.settle();
            }
        }
    }

    /// Whether the peer may act on a request although it is canceled now.
    pub fn may_take_effect(&self, request: RequestId) -> bool {
        self.core.unconfirmed.contains(request.0)
            || (self.core.requests.get(request.0)).is_some_and(|request| match &request.op {
                Op::Send(send) => {
                    send.announced && (send.sync || send.active.is_some() || send.lent)
                }
                Op::Access(access) => access.next > 0 || request.flight.is_under_way(),
                _ => false,
            })
    }

    /// Cancels a request; if `firm`, even at the price of a message that it has matched.
    pub(super) fn abandon(&mut self, key: Key, status: Status, firm: bool) {
        self.core.ensure_request(key);
        let Some(request) = self.core.requests.get_mut(key) else {
            return;
        };
        let (step, endpoint) = (request.step, request.endpoint);
        let outgoing = endpoint.and_then(|key| self.core.endpoints.get(key)?.outgoing.as_ref());
        let outgoing = outgoing
            .filter(|outgoing| outgoing.request == key)
            .map(|outgoing| outgoing.started);
        // Should the sender take its message back, this receive must end and not wait for another.
        if let Op::Receive(receive) = &mut request.op
            && step != Step::Posted
        {
            receive.posted = None;
            if let Some(from) = endpoint.and_then(|from| self.core.endpoints.get_mut(from)) {
                from.stream.release_taker(key);
            }
        }
        let is_access = matches!(request.op, Op::Access(_));
        match (&request.op, endpoint) {
            _ if step == Step::Copying => {
                if firm {
                    self.core.soon(Timer::Deadline(key));
                }
                if firm || is_access {
                    self.core.withhold_stripes(key, status);
                }
            }
            // The transport has a copy, and will send it. Flushes still wait for that.
            _ if step == Step::Draining => {
                if firm {
                    self.core.complete_early(key);
                }
            }
            (
                &Op::Receive(Receive {
                    posted: Some((pattern, _)),
                    ..
                }),
                _,
            ) if step == Step::Posted => {
                self.core.receives.remove(pattern, key);
                self.core.finish(key, Err(status));
            }
            (Op::Receive(_), Some(from)) if firm => self.core.drop_match(from, key, status),
            (Op::Receive(_) | Op::Wait(Wait::Force), _) => {}
            (Op::StreamReceive { .. }, Some(from)) => {
                // A deadline may fall in the call that brought its bytes.
                self.core.stream_filled(from);
                self.core.endpoints[from]
                    .stream
                    .receives
                    .retain(|&other| other != key);
                self.core.finish(key, Err(status));
            }
            (&Op::StreamSend { started }, _) if started || outgoing == Some(true) => {
                self.core.detach(key)
            }
            (Op::Wait(Wait::Close), Some(owner)) => {
                self.core.finish(key, Err(status));
                self.core.force(owner);
            }
            (_, Some(to)) if outgoing.is_some() => match self.abort_outgoing(to) {
                true => self.core.cut_short(key, status),
                false => self.abandon(key, status, firm),
            },
            _ => self.core.cut_short(key, status),
        }
    }
}

impl Core {
    /// Ends a request that is in no transport's hands.
    pub fn cut_short(&mut self, key: Key, cause: Status) {
        let Some(request) = self.requests.get(key) else {
            return;
        };
        let result = match (&request.op, request.endpoint) {
            (Op::Wait(Wait::Force), _) => Ok(()),
            (Op::Send(send), Some(to)) => {
                let announced = send.announced;
                let withdrawn = self.withdraw(key);
                if withdrawn && announced {
                    self.tell(to, wire::id::RETRACT, key.to_bits(), &[]);
                }
                if withdrawn { Err(cause) } else { Ok(()) }
            }
            _ => Err(cause),
        };
        self.finish(key, result);
    }

    /// The peer wants a message back, and gets it unless a receive or a probe has taken it.
    pub fn recalled(&mut self, from: Key, request: u64) {
        let held = self.endpoints[from].offers.get(&request).copied();
        if let Some(held) = held.filter(|&held| self.held[held].place == Place::Unexpected) {
            self.lose(held, Status::Canceled);
            self.answer(from, request, Err(Status::Canceled));
        }
    }

    /// Ends a receive in the middle of its message, and tells a sender that is waiting.
    fn drop_match(&mut self, from: Key, key: Key, status: Status) {
        let request = &self.requests[key];
        let Op::Receive(Receive { ack, offer, .. }) = request.op else {
            return;
        };
        if self.is_exposed(request) {
            return self.soon(Timer::Deadline(key));
        }
        let sender = offer
            .and_then(|offer| self.held.get(offer))
            .map_or(ack, |offer| offer.ack);
        self.answer(from, sender, Err(Status::Canceled));
        offer.into_iter().for_each(|offer| self.discard(offer));
        self.finish(key, Err(status));
    }

    /// Completes a stream send that has begun, and goes on from a copy: a stream can have no hole.
    fn detach(&mut self, key: Key) {
        let request = &mut self.requests[key];
        if request.cookie.is_some() && request.copy_rest(&self.context, &mut self.pool).is_ok() {
            self.complete_early(key);
        }
    }

    /// Gives the caller its completion, and keeps the request as the engine's own.
    fn complete_early(&mut self, key: Key) {
        let request = &mut self.requests[key];
        let (cookie, outcome) = (request.cookie.take(), request.outcome);
        self.report(key, cookie, outcome);
    }
}
