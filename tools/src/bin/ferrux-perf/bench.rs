//! The course of one worker's test: warm-up, the timed passes, and the checks around them.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::case::{Case, Length, Operation, Role};
use crate::control::Alarm;
use crate::meter::{Figures, Meter, Observer};
use crate::port::Buffers;

const WARM_UP_TIME: Duration = Duration::from_millis(100);
/// `Bench::agree` carries 63 bits.
const MAX_ITERATIONS: u64 = u64::MAX >> 1;

/// One side of a test, on either layer of the library.
pub trait Bench {
    fn buffers(&self) -> &Buffers;

    /// Waits for the peer, and returns the larger of the two sides' words.
    fn agree(&mut self, word: u64) -> Result<u64>;

    /// Runs iterations that both sides start together. Returns when both have finished.
    fn pass(&mut self, iterations: u64, meter: &mut Meter<'_>) -> Result<()>;
}

/// The slot and the mark of each iteration. No mark is 0, which stands for none.
#[inline(always)]
pub fn turns(iterations: u64, case: &Case) -> impl Iterator<Item = (u64, usize, u8)> + use<> {
    let slots = if case.verify { usize::MAX } else { 0 };
    (0..iterations).map(move |turn| (turn, turn as usize & slots, turn as u8 | 0x80))
}

/// Where the threads of a client meet, to start their timed passes together.
#[derive(Default)]
pub struct Gate {
    arrived: AtomicUsize,
    iterations: AtomicU64,
}

pub struct Course<'a> {
    pub case: &'a Case,
    pub role: Role,
    pub alarm: &'a Alarm,
    pub gate: &'a Gate,
    pub observer: Option<&'a dyn Observer>,
    pub thread: usize,
}

impl Course<'_> {
    pub fn run(&self, bench: &mut dyn Bench) -> Result<Figures> {
        let wanted = self.warm_up(bench)?;
        let total = match self.role {
            Role::Server => bench.agree(0)?,
            _ => bench.agree(self.meet(wanted)?)?,
        };
        let mut meter = Meter::new(self.case, self.alarm, self.observer.map(|it| (it, total)));
        let mut done = 0;
        while done < total {
            let iterations = self.round(total - done);
            self.fill(bench.buffers(), done, iterations)?;
            self.pass(bench, iterations, &mut meter)?;
            self.check(bench.buffers(), done, iterations)?;
            done += iterations;
        }
        Ok(meter.figures())
    }

    /// Doubles the iterations from 1, as ucx_perftest does. Returns how many the test should have.
    fn warm_up(&self, bench: &mut dyn Bench) -> Result<u64> {
        let (start, mut next, mut done) = (Instant::now(), 1, 0);
        let mut seconds_each = 0.0;
        loop {
            let warm = done >= self.case.warm_up || start.elapsed() >= WARM_UP_TIME;
            let enough = match self.case.length {
                Length::Iterations(_) => warm,
                Length::About(time) => warm && done > 1 && start.elapsed() >= time / 8,
            };
            if bench.agree((enough && self.role != Role::Server).into())? != 0 {
                break;
            }
            let (iterations, before) = (self.round(next), Instant::now());
            let mut meter = Meter::new(self.case, self.alarm, None);
            if self.case.verify {
                self.fill(bench.buffers(), 0, iterations)?;
            }
            self.pass(bench, iterations, &mut meter)?;
            // Checks are not timed, but they do make the test last longer.
            let time = if self.case.verify {
                before.elapsed() * 2
            } else {
                meter.elapsed()
            };
            seconds_each = time.as_secs_f64() / iterations as f64;
            (next, done) = (iterations * 2, done + iterations);
        }
        Ok(match self.case.length {
            Length::Iterations(count) => count,
            Length::About(time) => (time.as_secs_f64() / seconds_each) as u64,
        }
        .clamp(1, MAX_ITERATIONS))
    }

    /// Returns the most iterations that any thread wants.
    fn meet(&self, iterations: u64) -> Result<u64> {
        self.gate.iterations.fetch_max(iterations, Ordering::SeqCst);
        self.gate.arrived.fetch_add(1, Ordering::SeqCst);
        while self.gate.arrived.load(Ordering::SeqCst) < self.case.threads {
            self.alarm.check()?;
            std::thread::yield_now();
        }
        Ok(self.gate.iterations.load(Ordering::SeqCst))
    }

    /// How many of the iterations that are `left` fit in one pass.
    fn round(&self, left: u64) -> u64 {
        match self.case.verify {
            true => left.min(self.case.slots() as u64),
            false => left,
        }
    }

    fn pass(&self, bench: &mut dyn Bench, iterations: u64, meter: &mut Meter<'_>) -> Result<()> {
        if self.case.is_marked() {
            (0..self.case.slots()).try_for_each(|slot| bench.buffers().recv.set_mark(slot, 0))?;
        }
        bench.pass(iterations, meter)
    }

    /// Whether this side has messages for the peer, and whether the peer has some for it.
    fn directions(&self) -> (bool, bool) {
        let operation = self.case.test.operation();
        let both = self.case.test.is_ping_pong() || self.role == Role::Alone;
        let source = (self.role == Role::Client) != operation.is_get();
        let any = !operation.is_atomic();
        (any && (both || source), any && (both || !source))
    }

    /// The slots of a pass, each with the seed of the message that `role` provides.
    fn seeds(&self, role: Role, first: u64, iterations: u64) -> impl Iterator<Item = (usize, u64)> {
        let source = (self.thread * 3 + role as usize + 1) as u64;
        let slots = iterations.min(self.case.slots() as u64);
        (0..slots).map(move |slot| (slot as usize, (first + slot) << 10 | source))
    }

    fn fill(&self, buffers: &Buffers, first: u64, iterations: u64) -> Result<()> {
        if !self.directions().0 {
            return Ok(());
        }
        let get = self.case.test.operation().is_get();
        let source = if get { &buffers.recv } else { &buffers.send };
        self.seeds(self.role, first, iterations)
            .try_for_each(|(slot, seed)| source.fill(slot, seed))
    }

    fn check(&self, buffers: &Buffers, first: u64, iterations: u64) -> Result<()> {
        let operation = self.case.test.operation();
        // These tests only glance at what arrives.
        let uncopied = match operation {
            Operation::Active => true,
            Operation::Stream => self.case.take_stream,
            _ => false,
        };
        if !self.directions().1 || (uncopied && !self.case.verify) {
            return Ok(());
        }
        let peer = match self.role {
            Role::Client => Role::Server,
            Role::Server => Role::Client,
            Role::Alone => Role::Alone,
        };
        let target = if operation.is_get() {
            &buffers.send
        } else {
            &buffers.recv
        };
        let len = self.case.size() - usize::from(self.case.is_marked());
        self.seeds(peer, first, iterations)
            .try_for_each(|(slot, seed)| {
                let number = if self.case.verify {
                    first + slot as u64 + 1
                } else {
                    iterations
                };
                target
                    .check(slot, seed, len)
                    .with_context(|| format!("message {number}"))
            })
    }
}
