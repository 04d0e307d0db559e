//! When an end leaves the peer's cache lines alone. A look takes a line away from its writer.

use std::hint::spin_loop;
use std::mem;
use std::time::{Duration, Instant};

use super::lull::Lull;
use super::run::Run;
use super::{Arrival, Channel, STREAK};
use crate::hints::end_speculation;
use crate::processor::{Family, pauses_in};
use crate::shm::backoff::Backoff;
use crate::shm::segment::LATER_LINES;

/// The time between two claims, and their number.
const CLAIM_GAP: Duration = Duration::from_nanos(80);
const CLAIMS: usize = 4;
/// The wait after catching up with a stream. A reader on the writer's heels takes every line away
/// while it is being written; this lets the writer get a few lines ahead.
pub(super) const STREAM_DELAY: Duration = Duration::from_nanos(250);
/// A far writer and a near one get a head start for messages shorter than this. The writer of longer
/// ones gains less from it than the reader loses.
const HEAD_START_BELOW: [usize; 2] = [600, 2100];
/// How often one poll looks for a [partner](crate::shm::partner)'s message: a few microseconds'
/// worth, which outlasts the usual lag between ranks. Pauses between the looks would make a short
/// all-reduce up to a tenth slower.
const PARTNER_LOOKS: usize = 2048;

/// The waits as numbers of pauses, and how the longer ones have fared.
pub(super) struct Waits {
    /// Between a send by a shuttle and the first look for its answer.
    pub answer: u8,
    /// Takes the place of that for a near peer, on the processors where it is known to pay.
    lull: Option<Lull>,
    pub stream: u8,
    pub run: Run,
    /// A [head start](Channel::give_head_start) for a far writer and a near one. It lasts for a few
    /// sends, and any longer leaves a window of them idle.
    head_start: [u8; 2],
    /// The wait before a [claim](Channel::claim_answer), by the number of later lines. One that comes
    /// too early doubles the time of an answer of several lines.
    claim: [u8; LATER_LINES + 1],
    claim_gap: u8,
    /// Whether claims are known to pay on this processor.
    may_claim: bool,
    /// Whether the peer was last found to send at the same time as this end, and not in answer.
    crosses: bool,
    /// Whether the next wait is a [head start](Channel::give_head_start).
    pub is_yielding: bool,
    claims: Backoff,
    partners: Backoff,
}

impl Waits {
    pub fn new() -> Self {
        let family = Family::here();
        let pauses = |nanoseconds: usize| pauses_in(Duration::from_nanos(nanoseconds as u64));
        Self {
            answer: pauses(match family {
                Family::Xeon => 75,
                Family::Zen3 => 55,
                Family::Zen5 => 45,
            }),
            lull: (family == Family::Zen5).then(Lull::default),
            stream: pauses_in(STREAM_DELAY),
            run: Run::default(),
            head_start: match family {
                Family::Zen5 => [90, 0].map(pauses),
                _ => [pauses_in(STREAM_DELAY); 2],
            },
            claim: std::array::from_fn(|lines| match family {
                Family::Xeon => 0,
                Family::Zen3 => pauses((72 + 49 * lines).min(320)),
                Family::Zen5 => pauses((115 + 60 * lines).min(370)),
            }),
            claim_gap: pauses_in(CLAIM_GAP),
            may_claim: family != Family::Xeon,
            crosses: false,
            is_yielding: false,
            claims: Backoff::default(),
            partners: Backoff::default(),
        }
    }
}

impl Channel {
    /// Has the next poll wait as it does in a stream, although this end answers, and returns whether
    /// it will.
    #[cold]
    pub(super) fn give_head_start(&mut self, len: usize) -> bool {
        let nearness = usize::from(self.producer.distance.is_near());
        let pays = len < HEAD_START_BELOW[nearness];
        if pays {
            self.pauses = self.waits.head_start[nearness];
            self.waits.is_yielding = true;
        }
        pays
    }

    /// Gives the peer time to write. With other links to poll, that takes long enough.
    #[inline(never)]
    pub fn hold_off(&mut self) {
        let pauses = mem::take(&mut self.pauses);
        if mem::take(&mut self.waits.is_yielding) || self.streak >= STREAK {
            (0..pauses).for_each(|_| spin_loop());
            if let Some(end) = self.waits.run.end_of_wait() {
                while Instant::now() < end {
                    spin_loop();
                }
            }
            return;
        }
        // A stream that this end has answered is over.
        if pauses > self.waits.answer {
            return;
        }
        // Between near cores a claim gains nothing, but it shows whether they still are.
        if self.waits.may_claim
            && self.replied
            && !self.answered
            && self.producer.distance.may_be_far()
            && self.waits.claims.is_due()
        {
            return self.claim_answer();
        }
        match &self.waits.lull {
            Some(lull) if self.producer.distance.is_near() => self.await_answer(lull.steps()),
            _ => _ = self.spare_answer(pauses.into(), spin_loop),
        }
    }

    /// Leaves the line of the answer alone for so many steps. Returns false if a message comes another way.
    #[inline(always)]
    fn spare_answer(&self, steps: u16, step: impl Fn()) -> bool {
        let is_calm =
            || self.consumer.is_empty() && !self.shuttles.has_crossed(self.consumer.place());
        (0..steps).all(|_| is_calm().then(&step).is_some())
    }

    /// Waits in finer steps than pauses, and tells the [`Lull`] how that went.
    #[inline(always)]
    fn await_answer(&mut self, steps: u16) {
        if !self.spare_answer(steps, end_speculation) {
            return;
        }
        for looks in 0..Lull::LOOKS {
            self.shuttles.expect_answer(true);
            if let (false, Some(lull)) = (self.is_quiet(), &mut self.waits.lull) {
                return lull.found_after(looks);
            }
            end_speculation();
        }
        self.waits.lull.iter_mut().for_each(Lull::gave_up);
    }

    /// Looks for the peer's next shuttle a few times, in a way that takes its line for writing. After
    /// a plain look, this end's next message would first have to take it from the peer once more.
    #[inline(never)]
    fn claim_answer(&mut self) {
        let crosses = self.waits.crosses;
        let mut pauses = match crosses {
            true => 0,
            false => self.waits.claim[self.shuttles.later_lines()],
        };
        for _ in 0..CLAIMS {
            if !(0..pauses).all(|_| self.consumer.is_empty().then(spin_loop).is_some()) {
                break;
            }
            let claim = || self.shuttles.claim(crosses);
            if self.producer.distance.observe(claim, |&found| found) {
                return self.waits.claims.hit();
            }
            if self.shuttles.place().is_some() {
                self.waits.crosses = !self.shuttles.claim(false);
                break;
            }
            pauses = self.waits.claim_gap;
        }
        self.waits.claims.miss();
    }

    /// Waits a moment for a record, unless that has been in vain lately.
    #[inline(always)]
    pub fn await_partner(&mut self) -> Option<Arrival> {
        if !self.polled || !self.waits.partners.is_due() {
            return None;
        }
        for _ in 0..PARTNER_LOOKS {
            if let Some(arrival) = self.arrival() {
                self.waits.partners.hit();
                return Some(arrival);
            }
        }
        self.waits.partners.miss();
        None
    }
}
