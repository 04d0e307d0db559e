//! How long a program computes after it has posted long sends.
//!
//! An eager payload needs the sender's core, so its copy adds to that time. A peer can read an
//! offered one meanwhile. Programs repeat themselves, so the last absence stands for the next.

use std::time::Instant;

/// The least number of batches that must follow a long absence before it is forgotten.
const MEMORY: u8 = 32;

/// The long sends since the program last made progress, from the first that was left pending.
#[derive(Clone, Copy)]
struct Batch {
    first: Instant,
    last: Instant,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Absence {
    batch: Option<Batch>,
    seconds_per_byte: f64,
    /// The greatest such figure in this round of batches and in the one before. These count from a
    /// batch's first send, as a program may compute between its sends.
    worst: Option<[f64; 2]>,
    batches: u8,
}

impl Absence {
    pub fn begin(&mut self, len: usize) {
        let last = Instant::now();
        let (first, earlier) = self.batch.map_or((last, 0), |it| (it.first, it.bytes));
        let bytes = earlier.saturating_add(len);
        self.batch = Some(Batch { first, last, bytes });
    }

    #[inline(always)]
    pub fn is_running(&self) -> bool {
        self.batch.is_some()
    }

    /// The program makes progress again.
    #[cold]
    pub fn end(&mut self) {
        if let Some(Batch { first, last, bytes }) = self.batch.take() {
            let now = Instant::now();
            self.seconds_per_byte = (now - last).as_secs_f64() / bytes as f64;
            self.remember((now - first).as_secs_f64() / bytes as f64);
        }
    }

    fn remember(&mut self, seconds_per_byte: f64) {
        let [present, before] = self.worst.unwrap_or_default();
        self.batches = (self.batches + 1) % MEMORY;
        self.worst = Some(match self.batches {
            0 => [seconds_per_byte, present],
            _ => [seconds_per_byte.max(present), before],
        });
    }

    /// The share of the last absence that falls on a payload of this size.
    pub fn seconds(&self, len: usize) -> f64 {
        self.seconds_per_byte * len as f64
    }

    /// The same of the longest recent absence, for choices where a wrong guess costs more. It is
    /// endless until the program has come back once.
    pub fn worst_seconds(&self, len: usize) -> f64 {
        (self.worst).map_or(f64::INFINITY, |[present, before]| {
            present.max(before) * len as f64
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn every_long_absence_is_remembered_for_a_while() {
        for earlier in 0..=2 * MEMORY {
            let mut absence = Absence::default();
            assert_eq!(absence.worst_seconds(10), f64::INFINITY);
            absence.remember(4.0);
            (0..earlier).for_each(|_| absence.remember(1.0));
            absence.remember(3.0);
            for _ in 0..MEMORY {
                absence.remember(1.0);
                assert!(absence.worst_seconds(10) >= 30.0, "{earlier}");
            }
            (0..MEMORY).for_each(|_| absence.remember(1.0));
            assert_eq!(absence.worst_seconds(10), 10.0);
        }
    }

    #[test]
    fn the_worst_includes_the_time_between_sends() {
        let mut absence = Absence::default();
        absence.begin(500);
        std::thread::sleep(Duration::from_millis(2));
        absence.begin(500);
        absence.end();
        assert!(absence.worst_seconds(1000) - absence.seconds(1000) > 1.9e-3);
    }
}
