//! How long an end leaves a near peer's answer alone.
//!
//! A look that comes just before the answer takes its line from the writer, and costs a whole crossing.
//! One that comes late costs the difference. The best moment depends on the peer's program, so it is learnt.

#![forbid(unsafe_code)]

/// Steps take about 4 ns each.
const FIRST_STEPS: u16 = 8;
const MOST_STEPS: u16 = 30;
/// The wait shrinks by one step for so many answers that the first look has found.
const HITS_PER_STEP: u16 = 16;

pub(super) struct Lull {
    /// In those hits.
    length: u16,
    was_early: bool,
}

impl Default for Lull {
    fn default() -> Self {
        Self {
            length: FIRST_STEPS * HITS_PER_STEP,
            was_early: false,
        }
    }
}

impl Lull {
    /// An answer that takes more looks than this is too slow for the wait to matter.
    pub const LOOKS: usize = 16;

    #[inline(always)]
    pub fn steps(&self) -> u16 {
        self.length / HITS_PER_STEP
    }

    /// Notes that the answer was found after this many looks in vain.
    ///
    /// The end with the shorter wait is early now and then, as it drifts ahead of the other. If that
    /// lengthened its wait, the two would drive each other up. So only the second time in a row does.
    #[inline(always)]
    pub fn found_after(&mut self, looks: usize) {
        let is_early = looks > 0;
        if !is_early {
            self.length = self.length.saturating_sub(1);
        } else if self.was_early {
            self.length = (self.length + HITS_PER_STEP).min(MOST_STEPS * HITS_PER_STEP);
        }
        self.was_early = is_early;
    }

    /// Notes that all the [looks](Self::LOOKS) were in vain. That undoes a step of growth.
    pub fn gave_up(&mut self) {
        if self.steps() > FIRST_STEPS {
            self.length -= HITS_PER_STEP;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The waits for a peer that answers after this many steps, once they have settled.
    fn waits(lull: &mut Lull, answer: u16) -> Vec<u16> {
        let wait = |_| {
            let steps = lull.steps();
            match answer.saturating_sub(steps).into() {
                looks @ ..Lull::LOOKS => lull.found_after(looks),
                _ => lull.gave_up(),
            }
            steps
        };
        (0..2000).map(wait).skip(1000).collect()
    }

    #[test]
    fn the_wait_follows_the_peer_and_is_seldom_early() {
        let mut lull = Lull::default();
        for answer in [20, 3, 0, 12] {
            let waits = waits(&mut lull, answer);
            assert!(waits.iter().all(|wait| wait.abs_diff(answer) <= 1));
            assert!(waits.iter().filter(|&&wait| wait < answer).count() < 125);
        }
    }

    #[test]
    fn the_wait_is_bounded_and_falls_back_for_a_slow_peer() {
        let mut lull = Lull::default();
        waits(&mut lull, 23);
        assert!(waits(&mut lull, 35).iter().all(|&it| it == MOST_STEPS));
        assert!(waits(&mut lull, 1000).iter().all(|&it| it == FIRST_STEPS));
    }

    #[test]
    fn lone_early_looks_do_not_lengthen_it() {
        let mut lull = Lull::default();
        (0..10).for_each(|turn| lull.found_after(turn % 2));
        assert!(lull.steps() < FIRST_STEPS);
    }
}
