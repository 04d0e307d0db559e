//! Stops trying a short cut that has not paid lately.

#![forbid(unsafe_code)]

/// However many miss, one chance in this many is still taken. It is a prime, or every try could fall
/// on the one place in a program's window where the short cut never pays.
const LONGEST_PERIOD: u16 = 251;
const MOST_MISSES: u8 = 8;

/// Each miss in a row doubles the chances that are let pass.
#[derive(Default)]
pub(super) struct Backoff {
    misses: u8,
    passes: u8,
}

impl Backoff {
    /// Whether to try this time.
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        let is_due = self.passes == 0;
        if !is_due {
            std::hint::cold_path();
            self.passes -= 1;
        }
        is_due
    }

    #[inline(always)]
    pub fn hit(&mut self) {
        self.misses = 0;
    }

    pub fn miss(&mut self) {
        self.passes = (LONGEST_PERIOD.min(1 << self.misses) - 1) as u8;
        self.misses = MOST_MISSES.min(self.misses + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_keeps_missing_is_seldom_tried_until_it_hits() {
        let mut backoff = Backoff::default();
        let mut tries = 0;
        for _ in 0..10_000 {
            if backoff.is_due() {
                backoff.miss();
                tries += 1;
            }
        }
        assert_eq!(tries, 47);
        assert!((0..256).any(|_| backoff.is_due()));
        backoff.hit();
        backoff.miss();
        assert!(backoff.is_due());
    }

    #[test]
    fn a_try_that_misses_at_one_place_in_a_window_next_falls_on_another() {
        let mut backoff = Backoff::default();
        (0..100).for_each(|_| backoff.miss());
        let period = (1..).find(|_| backoff.is_due()).unwrap();
        assert!((2..period).all(|window| period % window != 0));
    }
}
