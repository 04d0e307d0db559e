//! Whether the two ends of a ring share a cache.
//!
//! AMD's cores do so only within a chiplet. Between chiplets, it pays to move lines before they are
//! needed; within one, that only adds work. A virtual machine hides which is the case, and threads
//! move, so the time of a real crossing decides.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use crate::processor::IS_AMD;

/// A crossing takes about half of this within a chiplet, and about twice this between two.
const NEAR: Duration = Duration::from_nanos(65);
/// The crossings in a row that overturn a verdict. An interrupt can lengthen any one.
const DISSENT: u8 = 3;

pub(super) struct Distance {
    is_near: bool,
    /// The crossings until one is timed. Nothing is timed without it.
    untimed: Option<u8>,
    /// Where that count last started. It doubles, as far as 255, whenever the verdict is confirmed.
    gap: u8,
    dissent: u8,
}

impl Distance {
    /// One that never changes.
    pub const fn fixed(is_near: bool) -> Self {
        Self {
            is_near,
            untimed: None,
            gap: 0,
            dissent: 0,
        }
    }

    /// Far, until the first crossing shows otherwise.
    pub fn unknown() -> Self {
        Self {
            untimed: IS_AMD.then_some(0),
            dissent: DISSENT - 1,
            ..Self::fixed(false)
        }
    }

    #[inline(always)]
    pub fn is_near(&self) -> bool {
        self.is_near
    }

    /// Whether to [`observe`](Self::observe) a crossing that is about to happen. If not, it counts
    /// as an untimed one.
    #[inline(always)]
    pub fn may_be_far(&mut self) -> bool {
        let may = !self.is_near || self.untimed == Some(0);
        if !may {
            self.crossed(None);
        }
        may
    }

    /// Has the next crossing timed.
    pub fn doubt(&mut self) {
        self.untimed = self.untimed.map(|_| 0);
    }

    /// Makes a `load`. If the value `is_new`, the peer has written its line, and so that crossed.
    #[inline(always)]
    pub fn observe<T>(&mut self, load: impl FnOnce() -> T, is_new: impl Fn(&T) -> bool) -> T {
        let start = (self.untimed == Some(0)).then(Instant::now);
        let value = load();
        if is_new(&value) {
            self.crossed(start.map(time_since));
        }
        value
    }

    #[inline(always)]
    fn crossed(&mut self, time: Option<Duration>) {
        match time {
            None => self.untimed = self.untimed.map(|left| left - 1),
            Some(time) if (time < NEAR) == self.is_near => {
                self.gap = self.gap << 1 | 1;
                (self.untimed, self.dissent) = (Some(self.gap), 0);
            }
            Some(_) if self.dissent + 1 < DISSENT => self.dissent += 1,
            Some(_) => (self.is_near, self.gap, self.dissent) = (!self.is_near, 0, 0),
        }
    }
}

/// Less what it takes to read the clock.
#[cold]
fn time_since(start: Instant) -> Duration {
    let end = Instant::now();
    let after = Instant::now();
    (end - start).saturating_sub(after - end)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict after each of these crossings, and how many were timed.
    fn verdicts(nanoseconds: &[u64]) -> (Vec<bool>, usize) {
        let (mut distance, mut timed) = (Distance::unknown(), 0);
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
        assert!(verdicts[..1000].iter().all(|&is_near| is_near));
        assert!(verdicts[1260..].iter().all(|&is_near| !is_near));
        assert!(timed < times.len() / 50, "{timed}");
    }

    #[test]
    fn only_the_first_crossing_decides_alone() {
        let expected = [false, false, false, false, true];
        assert_eq!(verdicts(&[130, 25, 25, 25, 25]).0, expected);
    }

    #[test]
    fn a_near_end_looks_again_now_and_then() {
        let mut distance = Distance::fixed(true);
        distance.untimed = Some(u8::MAX);
        assert_eq!((0..1000).position(|_| distance.may_be_far()), Some(255));
        assert!(distance.may_be_far());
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
