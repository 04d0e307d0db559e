//! Stops trying a short cut that has not paid lately.

#![forbid(unsafe_code)]

/// After this many misses in a row, one chance in 256 is still taken.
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
        self.passes = ((1u16 << self.misses) - 1) as u8;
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
}
