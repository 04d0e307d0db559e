//! How long a program computes after it has posted long sends.
//!
//! An eager payload needs the sender's core, so its copy adds to that time. A peer can read an
//! offered one meanwhile. Programs repeat themselves, so the last absence stands for the next.

use std::time::Instant;

#[derive(Default)]
pub(super) struct Absence {
    /// When the latest long send was left pending, and the bytes of all since the last return.
    left: Option<(Instant, usize)>,
    seconds_per_byte: f64,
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
            self.seconds_per_byte = since.elapsed().as_secs_f64() / bytes as f64;
        }
    }

    /// The share of the last absence that falls on a payload of this size.
    pub fn seconds(&self, len: usize) -> f64 {
        self.seconds_per_byte * len as f64
    }
}
