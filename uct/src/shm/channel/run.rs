//! The longer wait of a reader that keeps catching up with one long stream.
//!
//! Each time that it does, its processor reads ahead into the writer's next lines, and the writer
//! stalls for several crossings. So the wait grows with the stream, of which it stays a small share.
//! It ends at a set time, and so adds nothing for a program that is busy between its polls.

#![forbid(unsafe_code)]

use std::time::Instant;

use super::waits::STREAM_DELAY;

/// The wait grows by the usual one with every so many records, up to the most steps.
const RECORDS: usize = 128;
const MOST_STEPS: usize = 8;

/// The records that have come with no empty poll and no send between them.
#[derive(Default)]
pub(super) struct Run {
    records: usize,
    wait_until: Option<Instant>,
}

impl Run {
    /// Forgets all but this many of them.
    #[inline(always)]
    pub fn keep(&mut self, most: usize) {
        self.records = self.records.min(most);
    }

    #[inline(always)]
    pub fn extend(&mut self, records: usize) {
        self.records += records;
    }

    /// Follows a poll that has emptied the ring. The first step is the usual wait itself.
    #[inline(always)]
    pub fn caught_up(&mut self, now: impl FnOnce() -> Instant) {
        let steps = MOST_STEPS.min(self.records / RECORDS) as u32;
        self.wait_until = (steps > 1).then(|| now() + steps * STREAM_DELAY);
    }

    /// The time before which the next poll does not look, if there is one.
    #[inline(always)]
    pub fn end_of_wait(&mut self) -> Option<Instant> {
        self.wait_until.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nanoseconds_waited(run: &mut Run) -> Option<u128> {
        let now = Instant::now();
        run.caught_up(|| now);
        run.end_of_wait().map(|end| (end - now).as_nanos())
    }

    #[test]
    fn the_wait_grows_with_the_stream_up_to_a_bound() {
        let mut run = Run::default();
        for (more, wait) in [(255, None), (1, Some(500)), (1 << 40, Some(2000))] {
            run.extend(more);
            assert_eq!(nanoseconds_waited(&mut run), wait);
            assert_eq!(run.end_of_wait(), None);
        }
    }

    #[test]
    fn a_break_in_the_stream_ends_it() {
        let mut run = Run::default();
        run.extend(10_000);
        run.keep(64);
        assert_eq!(nanoseconds_waited(&mut run), None);
    }
}
