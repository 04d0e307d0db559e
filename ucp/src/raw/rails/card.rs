//! Hands stripes to cards, and counts them back in.

// Hands callers' buffers to the transports.
#![allow(unsafe_code)]

use rustix::process::{Resource, getrlimit};
use ucs::{Status, slab::Key};
use uct::{Block, MemoryType, RemoteAtomic, Sent, Transfer};

use super::lent::Loan;
use super::share::Shares;
use super::{MIN_CARD_STRIPE, Rail, Stripe, atomic, live};
use crate::raw::engine::{Core, Engine};
use crate::raw::request::{Op, Request, Step, Verb};

impl Core {
    /// The best cards for `len` bytes of local memory at `address`. `reaches` gives the share of its
    /// bandwidth at which a card reaches the other end, if it does at all.
    pub(super) fn choose_cards(
        &self,
        to: Key,
        (address, len, memory): (usize, usize, MemoryType),
        reaches: impl Fn(usize, &Rail) -> Option<f64>,
    ) -> Shares {
        let rails = &self.endpoints[to].rails;
        let weights = live(rails).filter_map(|(index, rail)| {
            (rail.is_card() && rail.attr.local_memory.contains(memory)).then_some(())?;
            let mut share = reaches(index, rail)?;
            if len >= MIN_CARD_STRIPE && rails.len() > 1 {
                let domain = &self.ifaces[rail.iface.index()].domain;
                share = share.min(domain.nearness(address, memory));
            }
            Some((index, rail.attr.cost.bandwidth * share))
        });
        let most = self.context.config.rails().min(len / MIN_CARD_STRIPE);
        Shares::new(weights, most)
    }

    /// Tells people why a buffer is copied after all, if they can change that.
    #[cold]
    pub(super) fn not_registered(&mut self, to: Key, len: usize, cause: Status) {
        if cause == Status::NoMemory {
            let reason = format!("{}, so it is copied through messages", shortage(len));
            self.fall_back(to, "locked memory", reason);
        }
    }

    /// One of a request's stripes or transfers is over.
    pub fn stripe_ended(&mut self, key: Key, result: Result<(), Status>) {
        let request = &mut self.requests[key];
        let flight = &mut request.flight;
        flight.pending -= 1;
        flight.failure = flight.failure.or(result.err());
        if flight.pending == 0 {
            request.step = Step::Awaiting;
            match request.op {
                Op::Access(_) => self.access_landed(key),
                _ => self.read_landed(key),
            }
        }
    }

    /// Fails a request for this cause if any of it still waits for a card. It ends with what is
    /// under way.
    pub fn withhold_stripes(&mut self, key: Key, cause: Status) {
        let endpoint = self.requests[key].endpoint;
        let Some(endpoint) = endpoint.and_then(|to| self.endpoints.get_mut(to)) else {
            return;
        };
        self.requests[key].flight.abandoned = Some(cause);
        let mut withheld = 0;
        for rail in endpoint.rails.iter_mut().filter(|rail| rail.is_card()) {
            withheld += rail.backlog.len();
            rail.backlog.retain(|stripe| stripe.request != key);
            withheld -= rail.backlog.len();
        }
        for _ in 0..withheld {
            self.requests[key].note(Err(cause));
            self.stripe_ended(key, Err(cause));
        }
    }
}

/// Says that `len` bytes could not be locked, and what to do about it.
pub(super) fn shortage(len: usize) -> String {
    let limit = getrlimit(Resource::Memlock).current;
    format!(
        "a buffer of {} KiB cannot be registered with a network card (locked memory is {}; raise \
         that with `ulimit -l unlimited`, or Docker's --ulimit memlock=-1)",
        len.div_ceil(1024),
        limit.map_or("unlimited".into(), |it| format!(
            "limited to {} KiB",
            it >> 10
        )),
    )
}

impl Engine {
    /// Deals out a request's bytes or blocks. Only the best card is waited for: the others join in
    /// once they have connected.
    pub(super) fn deal_to_cards(
        &mut self,
        to: Key,
        request: Key,
        shares: Shares,
        (len, unit): (usize, usize),
    ) {
        let mut is_best = true;
        let shares = shares
            .filter(|index| std::mem::take(&mut is_best) || self.card_is_up(to, index, request));
        self.core.requests[request].step = Step::Copying;
        self.core.deal(to, request, shares.split(len, unit));
    }

    /// Asks with a transfer of nothing.
    fn card_is_up(&mut self, to: Key, index: usize, request: Key) -> bool {
        if !self.core.endpoints[to].rails[index].proven {
            let sent = self.post(
                to,
                index,
                &Stripe {
                    request,
                    part: 0..0,
                },
            );
            self.core.endpoints[to].rails[index].proven = matches!(sent, Ok((Sent::Done, _)));
        }
        self.core.endpoints[to].rails[index].proven
    }

    /// Starts one transfer for a card's first stripe. Returns false if the card is busy.
    pub(super) fn post_stripe(&mut self, to: Key, index: usize) -> bool {
        let endpoint = &mut self.core.endpoints[to];
        let Some(mut stripe) = endpoint.rails[index].backlog.pop_front() else {
            return false;
        };
        let (key, request) = (stripe.request, &mut self.core.requests[stripe.request]);
        if endpoint.forcing {
            request.note(Err(endpoint.doom.unwrap_or(Status::Canceled)));
        }
        let hopeless = request.outcome.result.err().or(request.flight.failure);
        let (sent, taken) = match hopeless.map_or_else(|| self.post(to, index, &stripe), Err) {
            Ok(posted) => posted,
            Err(cause) => {
                if hopeless.is_none() {
                    let len = self.core.requests[key].cursor.len();
                    self.core.not_registered(to, len, cause);
                }
                self.core.stripe_ended(key, Err(cause));
                return true;
            }
        };
        let rail = &mut self.core.endpoints[to].rails[index];
        if sent == Sent::Busy {
            rail.backlog.push_front(stripe);
            return false;
        }
        rail.proven = true;
        self.core.requests[key].flight.pending += u32::from(sent == Sent::Queued);
        stripe.part.start += taken;
        match stripe.part.is_empty() {
            true => self.core.stripe_ended(key, Ok(())),
            false => rail.backlog.push_front(stripe),
        }
        true
    }

    /// Offers the card as much of a stripe as one transfer holds, and returns how much that is.
    fn post(&mut self, to: Key, index: usize, stripe: &Stripe) -> Result<(Sent, usize), Status> {
        let route = self.rail_route(to, index)?;
        let core = &mut self.core;
        let code = core.endpoints[to].rails[index].code;
        let Request {
            op,
            cursor,
            flight,
            owned,
            outcome,
            ..
        } = &mut core.requests[stripe.request];
        let (part, cookie) = (stripe.part.clone(), stripe.request.to_bits());
        let piece = |remote: u64| Block {
            local: cursor.address().unwrap_or(0) + part.start,
            remote: remote.wrapping_add(part.start as u64),
            len: part.len().min(Transfer::MAX_BLOCK_LEN),
        };
        let (iface, mut memory) = (&mut self.net[route.iface], cursor.memory());
        let (block, key, verb) = match op {
            Op::Access(access) => {
                let key = access.key.cards().key(code).ok_or(Status::InvalidKey)?;
                if let Verb::Atomic(wanted) = access.verb {
                    let (remote, value, compare) =
                        atomic::attempt(wanted, access.remote, outcome.word);
                    let atomic = RemoteAtomic {
                        remote,
                        key,
                        value,
                        compare,
                        cookie,
                    };
                    // SAFETY: the word lies in a region that the peer offered.
                    return Ok((unsafe { iface.atomic(route.link, atomic) }?, part.len()));
                }
                (piece(access.remote), key, access.verb)
            }
            Op::Receive(receive) => {
                let held = receive.offer.and_then(|held| core.held.get(held));
                let (offer, bytes) = held.and_then(|it| it.offer()).ok_or(Status::Canceled)?;
                let loan = Loan::parse(bytes).ok_or(Status::Protocol)?;
                let way = loan.way(code).ok_or(Status::InvalidKey)?;
                match owned.as_mut().filter(|_| flight.verifying) {
                    Some(copy) => {
                        memory = MemoryType::Host;
                        let (local, len) = (copy.as_mut_ptr() as usize, copy.len());
                        let remote = loan.word;
                        (Block { local, remote, len }, way.word_key, Verb::Get)
                    }
                    None => (piece(offer.address), way.payload_key, Verb::Get),
                }
            }
            _ => return Err(Status::InvalidParam),
        };
        let (blocks, taken) = match cursor.blocks() {
            Some(list) => {
                let count = part.len().min(Transfer::MAX_BLOCKS);
                (&list[part.start..][..count], count)
            }
            None => (std::slice::from_ref(&block), block.len),
        };
        let transfer = Transfer {
            blocks,
            memory,
            key,
            cookie,
        };
        // SAFETY: the local blocks lie in the request's buffer or in one that it owns, and a copying
        // request does not end. The peer's card checks the remote ones.
        let sent = unsafe {
            match verb {
                Verb::Get => iface.get(route.link, transfer),
                _ => iface.put(route.link, transfer),
            }
        }?;
        if sent != Sent::Busy && !flight.verifying {
            let len = blocks.iter().map(|block| block.len as u64).sum::<u64>();
            core.counters.one_sided_bytes += len;
            core.endpoints[to].rails[index].carried += len;
        }
        Ok((sent, taken))
    }
}
