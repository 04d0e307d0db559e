//! How long a progress call stays with long payloads that pour in, if its caller seldom makes one.
//!
//! A reader soon empties the socket, as it is faster than the writer. If it then left for long, the
//! writer would fill the socket and stand still. So it waits for more, for a share of its last absence.

use std::time::{Duration, Instant};

/// A caller that was away for less comes back before a socket fills.
const LEAST_ABSENCE: Duration = Duration::from_micros(400);
/// A longer absence counts as this.
const MOST_ABSENCE: Duration = Duration::from_millis(1);
/// The call may take this many times the absence, and wait for this share of it at a time.
const LENGTH: u32 = 6;
const PATIENCE: u32 = 10;

#[derive(Default)]
pub struct Stay {
    /// When the last call ended, if payloads were pouring in.
    left_at: Option<Instant>,
    /// When this call must end, and how long it waits at a time.
    terms: Option<(Instant, Duration)>,
    pub has_poured: bool,
}

impl Stay {
    /// Starts a call. It reads the clock only if payloads were pouring in.
    #[inline]
    pub fn begin(&mut self, now: impl FnOnce() -> Instant) {
        if let Some(left_at) = self.left_at.take() {
            let now = now();
            let absence = MOST_ABSENCE.min(now - left_at);
            let terms = (now + absence * LENGTH, absence / PATIENCE);
            self.terms = (absence >= LEAST_ABSENCE).then_some(terms);
        }
    }

    #[inline]
    pub fn end(&mut self, now: impl FnOnce() -> Instant) {
        self.terms = None;
        self.left_at = std::mem::take(&mut self.has_poured).then(now);
    }

    /// Notes a long send. Its time is no absence, and a stay would hold the next one up.
    #[inline]
    pub fn forgo(&mut self) {
        self.left_at = None;
    }

    /// Whether to read again, with a socket that has been empty since `dry`. None is set to now.
    pub fn goes_on(&self, dry: &mut Option<Instant>, now: impl FnOnce() -> Instant) -> bool {
        self.terms.is_some_and(|(deadline, patience)| {
            let now = now();
            now < deadline && now - *dry.get_or_insert(now) < patience
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a call goes on at each of these microseconds, with a socket that stays empty.
    fn goes_on<const N: usize>(has_poured: bool, absence: u64, times: [u64; N]) -> [bool; N] {
        let start = Instant::now();
        let at = |micros| move || start + Duration::from_micros(micros);
        let (mut stay, mut dry) = (Stay::default(), None);
        stay.has_poured = has_poured;
        stay.end(at(0));
        stay.begin(at(absence));
        times.map(|time| stay.goes_on(&mut dry, at(absence + time)))
    }

    #[test]
    fn only_a_caller_that_left_a_stream_for_long_waits() {
        assert_eq!(goes_on(false, 1000, [0]), [false]);
        assert_eq!(goes_on(true, 399, [0]), [false]);
        assert_eq!(goes_on(true, 500, [0, 49, 50]), [true, true, false]);
    }

    #[test]
    fn no_absence_makes_a_call_long() {
        assert_eq!(goes_on(true, 9_000_000, [0, 100]), [true, false]);
        assert_eq!(goes_on(true, 9_000_000, [5999, 6000]), [true, false]);
    }
}
