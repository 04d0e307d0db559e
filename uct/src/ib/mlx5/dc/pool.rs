//! Who may use which initiator. It knows nothing of the card.
//!
//! An endpoint keeps an initiator until all that it posted there is over, and so stays in order.
//! Endpoints that find none idle draw tickets, and are served in that order. While any of them
//! waits, a holder may post only a quota of requests.

use crate::Transfer;

/// The most initiators in a pool, and the most unfinished requests on one.
pub const MAX_INITIATORS: usize = u64::BITS as usize;
pub const DEPTH: usize = 128;

/// For this many polls, an initiator is kept for the ticket that it was granted to. The endpoint
/// may have closed meanwhile, or have nothing more to send.
const PATIENCE: u8 = 16;

/// An endpoint's claim on the pool.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket {
    /// Zero before its first.
    number: u64,
    seat: usize,
}

impl Ticket {
    /// The initiator that it last held.
    #[inline]
    pub fn seat(self) -> usize {
        self.seat
    }
}

/// What a request's end is to be looked at for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    Nothing,
    /// Its endpoint wants to hear of it.
    End,
    /// The same, and it should have read this value.
    Beacon(u32),
}

impl From<bool> for Watch {
    #[inline]
    fn from(signal: bool) -> Self {
        if signal { Self::End } else { Self::Nothing }
    }
}

#[derive(Clone, Debug)]
struct Seat {
    holder: u64,
    /// What the holder's completions carry.
    tag: u32,
    /// The requests of this turn that were posted, and that are over.
    posted: usize,
    finished: usize,
    patience: u8,
    watches: [Watch; DEPTH],
}

#[derive(Debug)]
pub struct Pool {
    seats: Box<[Seat]>,
    quota: usize,
    /// A bit for each seat that anybody may take. There is none while a ticket waits.
    idle: u64,
    /// A bit for each seat that is kept for a ticket.
    granted: u64,
    /// The last tickets that were drawn and served.
    drawn: u64,
    served: u64,
}

const NOBODY: u64 = u64::MAX;

impl Pool {
    pub fn new(initiators: usize, quota: usize) -> Self {
        assert!((1..=MAX_INITIATORS).contains(&initiators) && quota > 0);
        let vacant = Seat {
            holder: NOBODY,
            tag: 0,
            posted: 0,
            finished: 0,
            patience: 0,
            watches: [Watch::Nothing; DEPTH],
        };
        Self {
            seats: vec![vacant; initiators].into(),
            quota,
            idle: u64::MAX >> (MAX_INITIATORS - initiators),
            granted: 0,
            drawn: 0,
            served: 0,
        }
    }

    /// Whether the ticket's [seat](Ticket::seat) takes one more message or transfer. If the endpoint
    /// has no initiator, it gets one or a place in line.
    #[inline(always)]
    pub fn claim(&mut self, ticket: &mut Ticket) -> bool {
        if self.seats[ticket.seat].holder != ticket.number {
            return self.acquire(ticket);
        }
        self.has_turn(*ticket)
    }

    /// The same for an endpoint that holds an initiator, and false for others.
    #[inline(always)]
    pub fn has_turn(&self, ticket: Ticket) -> bool {
        self.seats.get(ticket.seat).is_some_and(|seat| {
            seat.holder == ticket.number
                && seat.posted - seat.finished <= DEPTH - Transfer::MAX_BLOCKS
                && (self.drawn == self.served || seat.posted < self.quota)
        })
    }

    #[cold]
    fn acquire(&mut self, ticket: &mut Ticket) -> bool {
        if ticket.number > self.served {
            return false;
        }
        let granted = self
            .seats
            .iter()
            .position(|seat| seat.holder == ticket.number);
        let index = granted.or_else(|| {
            self.drawn += 1;
            ticket.number = self.drawn;
            let index = (self.idle != 0).then(|| self.idle.trailing_zeros() as usize)?;
            self.serve(index);
            Some(index)
        });
        ticket.seat = index.unwrap_or(ticket.seat);
        index.is_some()
    }

    fn serve(&mut self, index: usize) {
        self.served += 1;
        (self.seats[index].holder, self.seats[index].patience) = (self.served, PATIENCE);
        self.idle &= !(1 << index);
        self.granted |= 1 << index;
    }

    /// Counts a request on an initiator that was just claimed.
    #[inline(always)]
    pub fn posted(&mut self, index: usize, tag: u32, watch: Watch) {
        let seat = &mut self.seats[index];
        if seat.posted == 0 {
            seat.tag = tag;
            self.idle &= !(1 << index);
            self.granted &= !(1 << index);
        }
        seat.watches[seat.posted % DEPTH] = watch;
        seat.posted += 1;
    }

    /// The oldest request on an initiator is over. Returns its tag and what it was posted with.
    #[inline]
    pub fn finished(&mut self, index: usize) -> Option<(u32, Watch)> {
        let tag = self.user(index)?;
        let seat = &mut self.seats[index];
        let watch = seat.watches[seat.finished % DEPTH];
        seat.finished += 1;
        if seat.finished == seat.posted {
            self.offer(index);
        }
        Some((tag, watch))
    }

    /// The tag of the requests that are unfinished on an initiator.
    #[inline]
    pub fn user(&self, index: usize) -> Option<u32> {
        let seat = &self.seats[index];
        (seat.posted != 0).then_some(seat.tag)
    }

    /// Forgets the requests on an initiator, and takes it from the endpoint that posted them.
    pub fn evict(&mut self, index: usize) {
        if self.user(index).is_some() {
            self.seats[index].holder = NOBODY;
            self.offer(index);
        }
    }

    /// Ends a turn. With nobody in line, the last holder keeps the seat.
    fn offer(&mut self, index: usize) {
        (self.seats[index].posted, self.seats[index].finished) = (0, 0);
        if self.drawn == self.served {
            self.granted &= !(1 << index);
            self.idle |= 1 << index;
        } else {
            self.serve(index);
        }
    }

    /// Whether polling alone, with no completion, will bring somebody a turn.
    pub fn has_grants(&self) -> bool {
        self.granted != 0
    }

    /// Called with each poll: passes on the initiators that their tickets did not come for.
    #[inline]
    pub fn age(&mut self) {
        let mut granted = self.granted;
        while granted != 0 {
            let index = granted.trailing_zeros() as usize;
            granted &= granted - 1;
            self.seats[index].patience -= 1;
            if self.seats[index].patience == 0 {
                self.offer(index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    /// Endpoints that post whenever they may, and initiators that finish requests in order.
    struct Model {
        pool: Pool,
        tickets: Vec<Ticket>,
        queues: Vec<VecDeque<(u32, bool)>>,
        sent: Vec<usize>,
    }

    impl Model {
        fn new(initiators: usize, endpoints: usize, quota: usize) -> Self {
            Self {
                pool: Pool::new(initiators, quota),
                tickets: vec![Ticket::default(); endpoints],
                queues: vec![VecDeque::new(); initiators],
                sent: vec![0; endpoints],
            }
        }

        fn send(&mut self, endpoint: usize, signal: bool) -> bool {
            if !self.pool.claim(&mut self.tickets[endpoint]) {
                return false;
            }
            let (index, tag) = (self.tickets[endpoint].seat(), endpoint as u32);
            for (other, queue) in self.queues.iter().enumerate() {
                let alone = queue
                    .iter()
                    .all(|(user, _)| (*user == tag) == (other == index));
                assert!(alone, "an endpoint and an initiator have only each other");
            }
            assert!(self.queues[index].len() + Transfer::MAX_BLOCKS <= DEPTH);
            self.pool.posted(index, tag, signal.into());
            self.queues[index].push_back((tag, signal));
            self.sent[endpoint] += 1;
            true
        }

        fn finish(&mut self, index: usize) {
            let oldest = self.queues[index].pop_front();
            let expected = oldest.map(|(tag, signal)| (tag, signal.into()));
            assert_eq!(self.pool.finished(index), expected);
        }

        fn poll(&mut self) {
            self.pool.age();
            for index in 0..self.queues.len() {
                (0..self.queues[index].len()).for_each(|_| self.finish(index));
            }
        }
    }

    #[test]
    fn greedy_endpoints_get_equal_shares() {
        let mut model = Model::new(8, 1000, 32);
        for _ in 0..1000 {
            (0..1000).for_each(|endpoint| while model.send(endpoint, true) {});
            model.poll();
        }
        let (least, most) = (model.sent.iter().min(), model.sent.iter().max());
        assert!(*least.unwrap() >= 7 * 32 && *most.unwrap() <= 8 * 32 + DEPTH);
    }

    #[test]
    fn a_lone_endpoint_has_no_quota() {
        let mut model = Model::new(1, 1, 1);
        while model.send(0, false) {}
        assert_eq!(model.sent[0], DEPTH - Transfer::MAX_BLOCKS + 1);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

        #[test]
        fn order_holds_and_nobody_is_locked_out(
            steps in prop::collection::vec((0..10_u8, 0..6_usize, any::<bool>()), 0..400),
        ) {
            let mut model = Model::new(2, 6, 3);
            for (step, who, signal) in steps {
                match step {
                    0..=4 => drop(model.send(who, signal)),
                    5..=7 => model.finish(who % 2),
                    8 => model.pool.age(),
                    _ => {
                        let user = model.queues[who % 2].front().map(|(tag, _)| *tag);
                        prop_assert_eq!(model.pool.user(who % 2), user);
                        model.queues[who % 2].clear();
                        model.pool.evict(who % 2);
                    }
                }
            }
            // All others have given up their places in line.
            let served = (0..6 * PATIENCE).any(|_| {
                model.poll();
                model.send(0, true)
            });
            prop_assert!(served);
        }
    }
}
