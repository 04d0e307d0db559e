//! A rendezvous whose stripes travel as messages, each on its own link.
//!
//! The receiver's `PULL` has a ticket, which is all that says whose a stripe is: rails' links bring
//! no greeting. The send waits for an `ACK`, so it can still send everything as `DATA` if a rail
//! fails.

use std::ops::Range;

use ucs::{Status, slab::Key};
use uct::{MemoryType, Message, Scope, Sent};
use zerocopy::IntoBytes;

use super::share::Shares;
use super::{MIN_MESSAGE_STRIPE, live};
use crate::raw::direct::PAGE;
use crate::raw::engine::{Core, Engine};
use crate::raw::held::Source;
use crate::raw::outbound::MESSAGE_WEIGHT;
use crate::raw::rendezvous::Offered;
use crate::raw::request::{Op, Request, Step};
use crate::raw::select::Protocol;
use crate::raw::wire::{self, id};

/// The most that one rail is offered before the next has its turn.
const TURN: usize = 256 << 10;

/// The stripe that is arriving on a link.
#[derive(Clone, Default)]
pub struct Landing {
    request: u64,
    ticket: u64,
    /// What is still to come.
    part: Range<usize>,
}

impl Request {
    fn is_striping(&self) -> bool {
        matches!(&self.op, Op::Send(send) if send.ticket != 0)
    }
}

impl Engine {
    /// Sends a pulled payload over the rails that are up, or else as `DATA`.
    pub(in crate::raw) fn stripe(&mut self, key: Key) {
        let Some(request) = self.core.requests.get(key).filter(|it| it.is_striping()) else {
            return;
        };
        let (Some(to), len) = (request.endpoint, request.cursor.len()) else {
            return;
        };
        let rails = live(&self.core.endpoints[to].rails);
        let weights = rails.map(|(index, rail)| (index, rail.attr.cost.bandwidth));
        let most = self.core.context.config.rails();
        let shares = Shares::new(weights, most.min(len / MIN_MESSAGE_STRIPE));
        let shares = shares.filter(|index| self.rail_is_up(to, index));
        match shares.all().len() {
            0 | 1 => self.core.send_as_data(to, key),
            _ => self.core.deal(to, key, shares.split(len, PAGE)),
        }
    }

    /// Asks with an empty stripe.
    fn rail_is_up(&mut self, to: Key, index: usize) -> bool {
        if !self.core.endpoints[to].rails[index].proven {
            let empty = wire::Stripe::default();
            let sent = self.rail_route(to, index).and_then(|route| {
                self.net[route.iface].send_short(route.link, id::STRIPE, 0, empty.as_bytes())
            });
            self.core.endpoints[to].rails[index].proven = sent.is_ok_and(|it| it != Sent::Busy);
        }
        self.core.endpoints[to].rails[index].proven
    }

    /// Offers a rail more of its first stripe. Returns false if that must wait.
    pub(super) fn send_stripe(&mut self, to: Key, index: usize) -> bool {
        let core = &mut self.core;
        let rail = &mut core.endpoints[to].rails[index];
        let (Some(stripe), Some(route)) = (rail.backlog.front_mut(), rail.route) else {
            core.resend_stripes(to);
            return true;
        };
        let request = core.requests.get_mut(stripe.request);
        let Some(Request {
            op: Op::Send(send),
            cursor,
            ..
        }) = request.filter(|it| it.is_striping())
        else {
            rail.backlog.pop_front();
            // A message cannot be left with a hole, and its buffer is gone.
            if rail.begun {
                core.resend_stripes(to);
            }
            return true;
        };
        if core.budget <= 0 {
            return false;
        }
        let bytes = &cursor.whole().unwrap_or_default()[stripe.part.clone()];
        let header = wire::Stripe {
            ticket: send.ticket,
            offset: stripe.part.start as u64,
            len: bytes.len() as u64,
        };
        let (iface, bytes) = (&mut self.net[route.iface], &bytes[..bytes.len().min(TURN)]);
        let sent = match rail.begun {
            true => iface.send_body(route.link, bytes),
            false => iface.send(
                route.link,
                id::STRIPE,
                send.pulled_by,
                header.as_bytes(),
                bytes,
            ),
        };
        // A link that has failed is about to be reported.
        let Ok((sent @ (Sent::Done | Sent::Queued), taken)) = sent else {
            return false;
        };
        stripe.part.start += taken;
        rail.begun = !stripe.part.is_empty();
        if !rail.begun {
            rail.backlog.pop_front();
        }
        core.unpushed |= sent == Sent::Queued;
        core.budget -= (taken + MESSAGE_WEIGHT) as isize;
        rail.carried += taken as u64;
        true
    }
}

impl Core {
    /// The ticket for pulling `len` bytes into a receive, or 0 if they must come in order.
    pub fn issue_ticket(&self, from: Key, key: Key, len: usize) -> u64 {
        let takes_stripes = len >= 2 * MIN_MESSAGE_STRIPE
            && self.requests[key].cursor.spot().is_some()
            && self.endpoints[from].plan.inputs.messages.scope == Scope::Network;
        let random = takes_stripes.then(uct::Worker::random);
        random.and_then(Result::ok).map_or(0, u64::from_ne_bytes)
    }

    /// Whether a send is best striped, given a ticket.
    pub fn suits_stripes(&self, to: Key, key: Key) -> bool {
        let (plan, cursor) = (&self.endpoints[to].plan, &self.requests[key].cursor);
        let best = plan.rendezvous(MemoryType::Host, cursor.len());
        best == Protocol::Striped && cursor.spot().is_some()
    }

    /// Has a pulled send's whole payload go on the message lane.
    pub fn send_as_data(&mut self, to: Key, key: Key) {
        let request = &mut self.requests[key];
        if let Op::Send(send) = &mut request.op {
            (send.ticket, request.step) = (0, Step::Queued);
        }
        self.endpoints[to].replies.push_back(key);
        self.stir(to);
    }

    /// Stripes may have been lost, so their sends start again without rails.
    #[cold]
    pub(super) fn resend_stripes(&mut self, to: Key) {
        let mut broken = Vec::new();
        for rail in self.endpoints[to]
            .rails
            .iter_mut()
            .filter(|it| !it.is_card())
        {
            rail.backlog.clear();
            if std::mem::take(&mut rail.begun) {
                rail.proven = false;
                broken.extend(rail.route.take());
            }
        }
        broken.iter().for_each(|route| self.drop_path(route.path));
        let sends = self.requests.iter();
        let sends = sends.filter(|(_, it)| it.endpoint == Some(to) && it.is_striping());
        for key in sends.map(|it| it.0).collect::<Vec<_>>() {
            self.send_as_data(to, key);
        }
    }

    pub fn stripe_arrived(&mut self, path: Key, message: Message<'_>) -> Result<(), Status> {
        let (header, first) = wire::split::<wire::Stripe>(message.bytes)?;
        let end = header.offset.checked_add(header.len);
        let landing = self.paths[path].landing.get_or_insert_default();
        let Some(end) = end.filter(|_| landing.part.is_empty()) else {
            return Err(Status::Protocol);
        };
        **landing = Landing {
            request: message.word,
            ticket: header.ticket,
            part: header.offset as usize..end as usize,
        };
        self.stripe_bytes(path, first)
    }

    /// The receive that a link's stripe is for, unless that has ended or moved on.
    fn striped_receive(&mut self, path: Key) -> Option<(&mut Request, Key, &mut Offered)> {
        let landing = self.paths.get(path)?.landing.as_ref()?;
        let request = self.requests.get_mut(Key::from_bits(landing.request)?)?;
        let Op::Receive(receive) = &request.op else {
            return None;
        };
        let held = receive.offer?;
        let Source::Offered(offered) = &mut self.held.get_mut(held)?.source else {
            return None;
        };
        let is_expected = landing.ticket != 0 && landing.ticket == offered.ticket;
        (is_expected && landing.part.end <= request.outcome.len).then_some((request, held, offered))
    }

    /// Where the rest of a link's stripe belongs.
    pub fn stripe_room(&mut self, path: Key) -> Option<&mut [u8]> {
        let part = self.paths.get(path)?.landing.as_ref()?.part.clone();
        let room = self.striped_receive(path)?.0.cursor.window(part)?;
        (!room.is_empty()).then_some(room)
    }

    pub fn stripe_bytes(&mut self, path: Key, bytes: &[u8]) -> Result<(), Status> {
        let landing = self.paths[path].landing.as_ref();
        if landing.is_none_or(|it| bytes.len() > it.part.len()) {
            return Err(Status::Protocol);
        }
        if let Some(room) = self.stripe_room(path) {
            room[..bytes.len()].copy_from_slice(bytes);
        }
        self.stripe_landed(path, bytes.len());
        Ok(())
    }

    pub fn stripe_landed(&mut self, path: Key, len: usize) {
        let Some(landing) = &mut self.paths[path].landing else {
            return;
        };
        landing.part.start += len;
        let Some((request, held, offered)) = self.striped_receive(path) else {
            return;
        };
        offered.landed += len;
        if let (Some(from), Some(key)) = (request.endpoint, offered.taker)
            && offered.landed >= request.outcome.len
        {
            self.answer(from, self.held[held].ack, Ok(0));
            self.discard(held);
            self.finish(key, Ok(()));
        }
    }
}
