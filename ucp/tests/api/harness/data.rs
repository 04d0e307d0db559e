//! Bytes that are cheap to make and to compare, even without optimization.

use std::ops::Shr;
use std::sync::LazyLock;

use fastrand::Rng;
use ucp::{External, MemoryType};

/// A prime, so that a piece which is misplaced by whole pages or chunks shows.
const PERIOD: usize = 262_139;

/// By this power of two, a slow machine cuts the tests' long counts and lengths down.
fn shrink() -> u32 {
    static SHIFT: LazyLock<u32> = LazyLock::new(|| {
        let text = std::env::var("FERRUX_TEST_SHRINK");
        text.map_or(0, |text| text.parse().expect("a shift is a small number"))
    });
    *SHIFT
}

/// A long count or length, cut down for a slow machine.
pub fn scaled<T: Shr<u32, Output = T> + From<u8> + Ord>(amount: T) -> T {
    (amount >> shrink()).max(1.into())
}

/// `len` bytes that depend on `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; PERIOD];
        Rng::with_seed(1).fill(&mut noise);
        noise
    });
    let mut start = (seed.wrapping_mul(7919) % PERIOD as u64) as usize;
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let take = (PERIOD - start).min(len - bytes.len());
        bytes.extend_from_slice(&NOISE[start..start + take]);
        start = 0;
    }
    bytes
}

/// Like `assert_eq!`, without printing megabytes.
#[track_caller]
pub fn assert_same(got: &[u8], expected: &[u8]) {
    assert_eq!(got.len(), expected.len(), "the lengths differ");
    if got != expected {
        let at = got.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{} bytes differ from {at:?} on", got.len());
    }
}

/// Sizes from 0 to 2 MiB, on both sides of each power of two and of the transports' largest
/// whole messages.
pub fn sizes() -> impl Iterator<Item = usize> + Clone {
    let powers = (0..=21 - shrink()).flat_map(|shift| (1 << shift) - 1..=(1 << shift) + 1);
    let whole = [8448, 16896].into_iter();
    powers.chain(whole.flat_map(|limit| [48, 17, 16, 1, 0].map(|less| limit + 1 - less)))
}

/// A size up to `2^max_shift`, with every magnitude equally likely.
pub fn random_size(rng: &mut Rng, max_shift: u32) -> usize {
    let limit = 1 << rng.u32(0..=max_shift.min(if shrink() > 0 { 20 - shrink() } else { 64 }));
    rng.usize(0..=limit)
}

/// A buffer at a chosen misalignment, between margins that must not change.
pub struct Unaligned {
    storage: Vec<u8>,
    start: usize,
}

impl Unaligned {
    const MARGIN: [u8; 128] = [0xa5; 128];

    /// `shift` is below 64.
    #[allow(unsafe_code)]
    pub fn buffer(bytes: &[u8], shift: usize) -> External<Self> {
        let start = 64 + shift;
        let mut storage = [&Self::MARGIN[..start], bytes, &Self::MARGIN].concat();
        let first = storage.as_mut_ptr().wrapping_add(start);
        // SAFETY: the range lies within the vector, which is read only after the operation.
        unsafe {
            External::new(
                Self { storage, start },
                first,
                bytes.len(),
                MemoryType::Host,
            )
        }
    }

    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        let (before, rest) = self.storage.split_at(self.start);
        let (bytes, after) = rest.split_at(rest.len() - Self::MARGIN.len());
        assert!(before == &Self::MARGIN[..self.start], "an underrun");
        assert!(after == Self::MARGIN, "an overrun");
        bytes
    }
}
