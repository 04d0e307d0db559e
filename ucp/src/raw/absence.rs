//! How long a program computes after it has posted long sends.
//!
//! An eager payload needs the sender's core, so its copy adds to that time. A peer can read an
//! offered one meanwhile. Programs repeat themselves, so the last absence stands for the next.

use std::time::Instant;

/// How many absences must follow a long one before it is forgotten.
const MEMORY: u8 = 32;

#[derive(Default)]
pub(super) struct Absence {
    /// When the latest long send was left pending, and the bytes of all since the last return.
    left: Option<(Instant, usize)>,
    seconds_per_byte: f64,
    /// The greatest of those figures lately, and how many have followed it.
    longest: Option<(f64, u8)>,
}

impl Absence {
    pub fn begin(&mut self, len: usize) {
        let earlier = self.left.map_or(0, |(_, bytes)| bytes);
        self.left = Some((Instant::now(), earlier.saturating_add(len)));
    }

    #[inline(always)]
    pub fn is_running(&self) -> bool {
        self.left.is_some()
    }

    /// The program makes progress again.
    #[cold]
    pub fn end(&mut self) {
        if let Some((since, bytes)) = self.left.take() {
            self.record(since.elapsed().as_secs_f64() / bytes as f64);
        }
    }

    fn record(&mut self, seconds_per_byte: f64) {
        self.seconds_per_byte = seconds_per_byte;
        self.longest = match self.longest {
            Some((most, age)) if most > seconds_per_byte && age < MEMORY => Some((most, age + 1)),
            _ => Some((seconds_per_byte, 0)),
        };
    }

    /// The share of the last absence that falls on a payload of this size.
    pub fn seconds(&self, len: usize) -> f64 {
        self.seconds_per_byte * len as f64
    }

    /// The same of the longest recent absence, for choices where a wrong guess costs more. It is
    /// endless until the program has come back once.
    pub fn worst_seconds(&self, len: usize) -> f64 {
        (self.longest).map_or(f64::INFINITY, |(most, _)| most * len as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_absence_is_feared_at_first_and_remembered_for_a_while() {
        let mut absence = Absence::default();
        assert_eq!(absence.worst_seconds(10), f64::INFINITY);
        absence.record(3.0);
        for _ in 0..MEMORY {
            absence.record(1.0);
            assert_eq!(
                (absence.seconds(10), absence.worst_seconds(10)),
                (10.0, 30.0)
            );
        }
        absence.record(1.0);
        assert_eq!(absence.worst_seconds(10), 10.0);
    }
}
