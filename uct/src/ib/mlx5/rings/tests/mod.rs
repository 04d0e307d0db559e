//! The rings on plain memory, with the test in the card's place.

mod completions;
mod receives;
mod sends;

use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::ib::mlx5::sys::SEND_WQE_BB as BLOCK;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Block(#[expect(dead_code, reason = "it is read through pointers")] [u8; BLOCK]);

/// Zeroed, aligned memory that is never freed, so that it outlives every ring.
#[derive(Clone, Copy)]
struct Shared {
    start: *mut u8,
    len: usize,
}

impl Shared {
    fn new(len: usize) -> Self {
        let blocks = vec![Block([0; BLOCK]); len.div_ceil(BLOCK)];
        let start = blocks.leak().as_mut_ptr().cast();
        Self { start, len }
    }

    /// Reads around the end, as a card does.
    fn read(self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: each byte lies in the memory.
        let byte = |at| unsafe { self.start.add(at % self.len).read() };
        (offset..offset + len).map(byte).collect()
    }

    fn write(self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: the bytes lie in the memory.
        unsafe {
            self.start
                .add(offset)
                .copy_from(bytes.as_ptr(), bytes.len())
        };
    }

    /// The big-endian number of `len` bytes at `offset`.
    fn number(self, offset: usize, len: usize) -> u64 {
        let bytes = self.read(offset, len).into_iter();
        bytes.fold(0, |number, byte| number << 8 | u64::from(byte))
    }
}

fn seeded() -> TestRng {
    TestRng::deterministic_rng(RngAlgorithm::XorShift)
}
