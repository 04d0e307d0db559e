//! Puts, gets and atomics over cards, at their initiator.

use ucs::{Status, slab::Key};
use uct::{Caps, Scope};

use super::{Rail, atomic, live};
use crate::raw::direct::PAGE;
use crate::raw::engine::{Core, Engine};
use crate::raw::request::{Op, Request, Step, Verb};

impl Engine {
    /// Starts a put or get on cards. Returns false if none can take it.
    pub(in crate::raw) fn transfer_by_card(&mut self, to: Key, key: Key) -> bool {
        let request = &self.core.requests[key];
        let (Op::Access(access), cursor) = (&request.op, &request.cursor) else {
            return false;
        };
        let (address, extent) = match (cursor.address(), cursor.blocks()) {
            _ if cursor.len() == 0 || request.flight.failure.is_some() => return false,
            (Some(address), _) => (address, (cursor.len(), PAGE)),
            (_, Some(list)) => (list[0].local, (list.len(), 1)),
            _ => return false,
        };
        let reaches = |_, rail: &Rail| {
            access.key.cards().key(rail.code)?;
            (rail.attr.remote_memory.contains(access.key.memory())).then_some(1.0)
        };
        let buffer = (address, cursor.len(), cursor.memory());
        let shares = self.core.choose_cards(to, buffer, reaches);
        if shares.all().is_empty() {
            return false;
        }
        self.deal_to_cards(to, key, shares, extent);
        true
    }
}

impl Core {
    /// Starts an atomic operation on a card, if that is where it belongs. Returns false if the
    /// target's CPU should do it.
    pub fn atomic_by_card(&mut self, to: Key, key: Key) -> bool {
        let (endpoint, request) = (&self.endpoints[to], &mut self.requests[key]);
        let Op::Access(access) = &request.op else {
            return false;
        };
        let (Verb::Atomic(wanted), cards) = (access.verb, access.key.cards()) else {
            return false;
        };
        let must = cards.owns_atomics() && atomic::fits(access.key.range(), access.remote);
        let may = atomic::is_native(wanted)
            && endpoint.plan.inputs.messages.scope == Scope::Network
            && request.flight.failure.is_none();
        let serves = |(_, rail): &(usize, &Rail)| {
            rail.attr.caps.contains(Caps::ATOMICS) && cards.takes_atomics(rail.code)
        };
        let card = live(&endpoint.rails).find(serves).map(|it| it.0);
        match card {
            Some(index) if must || may => {
                request.step = Step::Copying;
                self.deal(to, key, [(index, 0..1)].into_iter());
            }
            _ if must => {
                ucs::warn_once!(
                    "{} takes atomics only through one network card, which is out of reach; set \
                     UCX_ATOMIC_MODE=device in every process or in none, and check UCX_TLS",
                    endpoint.peer_name()
                );
                self.finish(key, Err(Status::Unsupported));
            }
            _ => return false,
        }
        true
    }

    /// A card's atomic operation has ended, having found this value.
    pub fn atomic_ended(&mut self, key: Key, found: Result<u64, Status>) {
        let Some(request) = self.requests.get_mut(key) else {
            return;
        };
        if let (Op::Access(access), Ok(found), Ok(())) =
            (&request.op, found, request.outcome.result)
            && let (Verb::Atomic(wanted), Some(to)) = (access.verb, request.endpoint)
        {
            let old = atomic::verdict(wanted, access.remote, request.outcome.word, found);
            request.outcome.word = old.unwrap_or(found);
            if old.is_none() {
                let again = (request.flight.rail.into(), 0..1);
                self.deal(to, key, [again].into_iter());
            }
        }
        self.stripe_ended(key, found.map(drop));
    }

    /// An access has nothing more on cards.
    pub(super) fn access_landed(&mut self, key: Key) {
        let Request {
            op: Op::Access(access),
            endpoint: Some(to),
            flight,
            outcome,
            step,
            ..
        } = &mut self.requests[key]
        else {
            return;
        };
        let (to, cause) = match (outcome.result, flight.failure) {
            (Ok(()), Some(cause)) => (*to, cause),
            (Ok(()), None) => return self.access_copied(key, Ok(())),
            (ended, _) => return self.finish(key, ended),
        };
        // Only an atomic that the peer's card refused is known to have had no effect.
        if matches!(access.verb, Verb::Atomic(_))
            && (cause != Status::InvalidKey || access.key.cards().owns_atomics())
        {
            return self.finish(key, Err(cause));
        }
        if let Some(status) = flight.abandoned {
            return self.finish(key, Err(status));
        }
        // The target's worker does it, or says what is wrong with it. A flush or fence may already
        // be waiting, so it must be answered, and cannot queue behind one.
        access.verb.insist_on_answer();
        *step = Step::Queued;
        self.endpoints[to].queue.push_front(key);
        self.stir(to);
    }
}
