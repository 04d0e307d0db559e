//! Whether the two ends of a ring share a cache.
//!
//! AMD's cores do so only within a chiplet. Between chiplets, it pays to move lines before they are
//! needed; within one, that only adds work. A virtual machine hides which is the case, and threads
//! move, so the time of a real crossing decides.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use crate::processor::IS_AMD;

/// A load takes about half of this within a chiplet, and more than twice this between two.
const NEAR: Duration = Duration::from_nanos(50);
/// The crossings that go untimed after one that agrees with the verdict.
const UNTIMED: u8 = 16;
/// The crossings in a row that overturn it. An interrupt can lengthen any one.
const DISSENT: u8 = 3;

pub(super) struct Distance {
    is_near: bool,
    /// The crossings until one is timed. Nothing is timed without it.
    untimed: Option<u8>,
    dissent: u8,
}

impl Distance {
    /// One that never changes.
    pub const fn fixed(is_near: bool) -> Self {
        Self {
            is_near,
            untimed: None,
            dissent: 0,
        }
    }

    /// Far, until crossings show otherwise.
    pub fn unknown() -> Self {
        Self {
            untimed: IS_AMD.then_some(0),
            ..Self::fixed(false)
        }
    }

    #[inline(always)]
    pub fn is_near(&self) -> bool {
        self.is_near
    }

    /// Makes a `load` from a line that only the peer writes. If the value `is_new`, the line crossed.
    #[inline]
    pub fn observe(&mut self, load: impl FnOnce() -> u64, is_new: impl Fn(u64) -> bool) -> u64 {
        let start = (self.untimed == Some(0)).then(Instant::now);
        let value = load();
        if is_new(value) {
            self.crossed(start.map(|start| {
                let end = Instant::now();
                // Less what it takes to read the clock.
                (end - start).saturating_sub(end.elapsed())
            }));
        }
        value
    }

    fn crossed(&mut self, time: Option<Duration>) {
        match time {
            None => self.untimed = self.untimed.map(|left| left - 1),
            Some(time) if (time < NEAR) == self.is_near => {
                (self.untimed, self.dissent) = (Some(UNTIMED), 0);
            }
            Some(_) => {
                self.dissent = (self.dissent + 1) % DISSENT;
                self.is_near ^= self.dissent == 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict after each of these crossings, and how many were timed.
    fn verdicts(nanoseconds: &[u64]) -> (Vec<bool>, usize) {
        let (mut distance, mut timed) = (Distance::fixed(false), 0);
        distance.untimed = Some(0);
        let verdicts = nanoseconds.iter().map(|&time| {
            let time = (distance.untimed == Some(0)).then_some(Duration::from_nanos(time));
            timed += time.iter().len();
            distance.crossed(time);
            distance.is_near()
        });
        (verdicts.collect(), timed)
    }

    #[test]
    fn the_verdict_follows_a_move_and_ignores_an_interrupt() {
        let mut times = [[25; 1000], [130; 1000]].concat();
        times[100..900]
            .iter_mut()
            .step_by(3)
            .for_each(|it| *it = 9000);
        let (verdicts, timed) = verdicts(&times);
        assert_eq!(verdicts[..3], [false, false, true]);
        assert!(verdicts[3..1000].iter().all(|&is_near| is_near));
        assert!(verdicts[1020..].iter().all(|&is_near| !is_near));
        assert!(timed < times.len() / 10, "{timed}");
    }

    #[test]
    fn only_new_values_count_and_a_fixed_distance_stays() {
        let mut fixed = Distance::fixed(false);
        let mut unknown = Distance::unknown();
        for value in 0..100 {
            assert_eq!(fixed.observe(|| value, |_| true), value);
            assert_eq!(unknown.observe(|| value, |_| false), value);
        }
        assert!(!fixed.is_near() && !unknown.is_near());
    }
}
