//! Buffers that links hold only while they have bytes to keep, so that idle links own none.

use super::wire::{Frame, MAX_WHOLE};

/// A link writes its gathered messages once they are this long.
pub const GATHER: usize = 48 << 10;
const CAPACITY: usize = GATHER + MAX_WHOLE + 2 * Frame::LEN;
const MAX_KEPT: usize = 256;

pub struct Spares(Vec<Vec<u8>>);

impl Spares {
    /// Starts with enough for one busy link. Pages that are never touched cost nothing.
    pub fn new() -> Self {
        let mut buffers = Vec::with_capacity(MAX_KEPT);
        buffers.resize_with(2, || Vec::with_capacity(CAPACITY));
        Self(buffers)
    }

    /// Gives `buffer` some memory if it has none.
    #[inline]
    pub fn provide(&mut self, buffer: &mut Vec<u8>) {
        if buffer.capacity() == 0 {
            *buffer = self.0.pop().unwrap_or_else(|| Vec::with_capacity(CAPACITY));
        }
    }

    /// Empties `buffer`, and takes its memory back.
    #[inline]
    pub fn reclaim(&mut self, buffer: &mut Vec<u8>) {
        let mut buffer = std::mem::take(buffer);
        if buffer.capacity() == CAPACITY && self.0.len() < MAX_KEPT {
            buffer.clear();
            self.0.push(buffer);
        }
    }
}
