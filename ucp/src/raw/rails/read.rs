//! The receiver's side of a rendezvous over cards: it reads the payload, then the loan's word.
//!
//! The word is asked for only after the payload has arrived, because a card may fetch the bytes of
//! two reads in either order.

use ucs::slab::Key;
use uct::MemoryType;

use super::lent::Loan;
use super::{Flight, Rail};
use crate::raw::direct::PAGE;
use crate::raw::engine::{Core, Engine};
use crate::raw::request::{Op, Step};

impl Engine {
    /// Starts to read a matched offer whose key is a loan. Returns false if no card can.
    pub(in crate::raw) fn read_loan(&mut self, from: Key, held: Key, key: Key) -> bool {
        let cursor = &self.core.requests[key].cursor;
        let choose = || {
            let (offer, bytes) = self.core.held[held].offer()?;
            let (loan, theirs) = (Loan::parse(bytes)?, MemoryType::from_wire(offer.memory)?);
            let reaches = |_, rail: &Rail| {
                let way = loan.way(rail.code)?;
                (rail.attr.remote_memory.contains(theirs)).then_some(way.nearness)
            };
            let buffer = (cursor.address()?, offer.len as usize, cursor.memory());
            let shares = self.core.choose_cards(from, buffer, reaches);
            (!shares.all().is_empty()).then_some((shares, buffer.1))
        };
        let Some((shares, len)) = choose() else {
            return false;
        };
        self.deal_to_cards(from, key, shares, (len, PAGE));
        true
    }
}

impl Core {
    /// A receive has nothing more on cards.
    pub(super) fn read_landed(&mut self, key: Key) {
        let request = &mut self.requests[key];
        let (flight, ended) = (std::mem::take(&mut request.flight), request.outcome.result);
        let word = request.owned.take().map(|copy| {
            let word = copy.first_chunk().copied().map(u64::from_ne_bytes);
            self.pool.put(copy);
            word
        });
        let (Op::Receive(receive), Some(from)) = (&request.op, request.endpoint) else {
            return;
        };
        let Some(held) = receive.offer else {
            return;
        };
        let sender = self.held.get(held).map_or(0, |message| message.ack);
        if ended.is_err() {
            self.answer(from, sender, Err(ucs::Status::Canceled));
            self.discard(held);
            self.finish(key, ended);
        } else if self.offered(held).is_some_and(|it| it.1.retracted) {
            self.discard(held);
            self.unmatch(key);
        } else if flight.failure.is_some() {
            self.pull(held);
        } else if !flight.verifying {
            self.verify(from, held, key, flight.rail);
        } else if word == Some(Some(sender)) {
            self.answer(from, sender, Ok(0));
            self.discard(held);
            self.finish(key, Ok(()));
        }
        // Otherwise the offer was withdrawn, and its RETRACT is on the way.
    }

    fn verify(&mut self, from: Key, held: Key, key: Key, rail: u8) {
        let Ok(copy) = self.pool.get(size_of::<u64>()) else {
            return self.pull(held);
        };
        let (request, part) = (&mut self.requests[key], 0..copy.len());
        (request.owned, request.step) = (Some(copy), Step::Copying);
        request.flight = Flight {
            verifying: true,
            ..Flight::default()
        };
        self.deal(from, key, [(rail.into(), part)].into_iter());
    }
}
