//! The stopwatch. Like ucx_perftest's, it reads the cycle counter in every iteration, and takes
//! the percentile from the last 2048.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use quanta::Clock;
use serde::Serialize;

use crate::case::Case;
use crate::control::Alarm;

const RECENT: usize = 2048;
const MIB: f64 = (1 << 20) as f64;
const GLANCE: Duration = Duration::from_millis(100);
const REPORT: Duration = Duration::from_secs(1);

static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::new);

/// Speed over some stretch of a test.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Speed {
    pub latency_us: f64,
    pub mib_per_second: f64,
    pub messages_per_second: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figures {
    pub iterations: u64,
    pub percentile_latency_us: f64,
    /// Since the last report.
    pub recent: Speed,
    pub overall: Speed,
}

impl Figures {
    /// Threads start together and do equal work, so the slowest sets the pace of all.
    pub fn combine(threads: &[Self]) -> Option<Self> {
        let time = |figures: &Self| figures.overall.latency_us;
        let mut all = *threads.iter().max_by(|a, b| time(a).total_cmp(&time(b)))?;
        for speed in [&mut all.recent, &mut all.overall] {
            speed.mib_per_second *= threads.len() as f64;
            speed.messages_per_second *= threads.len() as f64;
        }
        Some(all)
    }
}

/// Watches a test while it runs.
pub trait Observer: Sync {
    /// Called ten times a second, and with figures once a second.
    fn advance(&self, done: u64, total: u64, figures: Option<Figures>) -> Result<()>;
}

pub struct Meter<'a> {
    case: &'a Case,
    alarm: &'a Alarm,
    observer: Option<(&'a dyn Observer, u64)>,
    clock: Clock,
    /// The iterations so far, and the cycles that the latest took.
    count: u64,
    recent: Box<[u64; RECENT]>,
    /// The cycle counter after the last iteration, and when it was last added to `elapsed`.
    last: u64,
    settled: u64,
    elapsed: Duration,
    next_glance: u64,
    glance_cycles: u64,
    /// `count` and `elapsed` at the last report.
    reported: (u64, Duration),
}

impl<'a> Meter<'a> {
    /// The observer comes with the number of iterations to expect.
    pub fn new(
        case: &'a Case,
        alarm: &'a Alarm,
        observer: Option<(&'a dyn Observer, u64)>,
    ) -> Self {
        const CYCLES: u64 = 1 << 30;
        let clock = CLOCK.clone();
        let start = clock.raw();
        let glances = clock.delta(start, start + CYCLES).div_duration_f64(GLANCE);
        let glance_cycles = (CYCLES as f64 / glances) as u64;
        Self {
            case,
            alarm,
            observer,
            clock,
            count: 0,
            recent: Box::new([0; RECENT]),
            last: start,
            settled: start,
            elapsed: Duration::ZERO,
            next_glance: start + glance_cycles,
            glance_cycles,
            reported: (0, Duration::ZERO),
        }
    }

    pub fn start(&mut self) {
        self.last = self.clock.raw();
        self.settled = self.last;
    }

    /// Ends an iteration.
    #[inline(always)]
    pub fn tick(&mut self) -> Result<()> {
        let now = self.clock.raw();
        self.recent[self.count as usize % RECENT] = now.saturating_sub(self.last);
        self.last = now;
        self.count += 1;
        if now >= self.next_glance {
            return self.glance();
        }
        Ok(())
    }

    /// Adds the time up to now. Time from here to the next `start` does not count.
    pub fn settle(&mut self) {
        let now = self.clock.raw();
        self.elapsed += self.clock.delta(self.settled, now);
        self.settled = now;
    }

    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    #[cold]
    fn glance(&mut self) -> Result<()> {
        self.next_glance = self.last + self.glance_cycles;
        // Puts into shared memory never wait, and still work when their target has died.
        self.alarm.check()?;
        let Some((observer, total)) = self.observer else {
            return Ok(());
        };
        self.settle();
        let due = self.elapsed - self.reported.1 >= REPORT && self.count < total;
        let figures = due.then(|| self.figures());
        if due {
            self.reported = (self.count, self.elapsed);
        }
        observer.advance(self.count, total, figures)
    }

    pub fn figures(&self) -> Figures {
        let messages = if self.case.test.is_ping_pong() {
            2.0
        } else {
            1.0
        };
        let speed = |iterations: u64, time: Duration| {
            let rate = iterations as f64 * messages / time.as_secs_f64().max(1e-9);
            Speed {
                latency_us: 1e6 / rate,
                mib_per_second: rate * self.case.size() as f64 / MIB,
                messages_per_second: rate,
            }
        };
        let mut recent = *self.recent;
        let filled = self.count.clamp(1, RECENT as u64) as usize;
        let rank = ((filled - 1) as f64 * self.case.percentile / 100.0).round() as usize;
        let cycles = *recent[..filled].select_nth_unstable(rank).1;
        let percentile = self.clock.delta(self.last, self.last + cycles);
        Figures {
            iterations: self.count,
            percentile_latency_us: percentile.as_secs_f64() * 1e6 / messages,
            recent: speed(self.count - self.reported.0, self.elapsed - self.reported.1),
            overall: speed(self.count, self.elapsed),
        }
    }
}

/// The middle value, and the extremes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Summary {
    /// There must be a sample.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted = Vec::from_iter(samples);
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        Self {
            median: sorted[last / 2].midpoint(sorted[last.div_ceil(2)]),
            min: sorted[0],
            max: sorted[last],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_two_samples() {
        let Summary { median, min, max } = Summary::of([9.0, 1.0, 2.0, 4.0]);
        assert_eq!((median, min, max), (3.0, 1.0, 9.0));
        assert_eq!(Summary::of([9.0, 1.0, 2.0]).median, 2.0);
    }
}
