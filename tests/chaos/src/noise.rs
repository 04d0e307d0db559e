//! Bytes that both ends can work out, so that every one is checked.

use std::sync::LazyLock;

use fastrand::Rng;

pub const MAX_LEN: usize = 2 << 20;
/// A prime, so that a piece which is misplaced by whole pages or chunks shows.
const PERIOD: u64 = 65_521;

/// The `len` bytes at `position` of one endless sequence.
pub fn at(position: u64, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut period = vec![0; PERIOD as usize];
        Rng::with_seed(1).fill(&mut period);
        period.repeat(MAX_LEN / period.len() + 2)
    });
    &NOISE[(position % PERIOD) as usize..][..len]
}

/// A size up to `max`, with every magnitude equally likely.
pub fn size(rng: &mut Rng, max: usize) -> usize {
    let limit = 1 << rng.u32(0..=max.ilog2());
    rng.usize(0..=limit)
}

/// The payload of the message with this tag, for this receiver.
pub fn message(tag: u64, receiver: u32) -> &'static [u8] {
    let mut rng = Rng::with_seed(tag ^ Rng::with_seed(receiver.into()).u64(..));
    at(rng.u64(..), size(&mut rng, MAX_LEN))
}

#[track_caller]
pub fn check(got: &[u8], expected: &[u8], what: impl std::fmt::Debug) {
    if got != expected {
        let at = got.iter().zip(expected).position(|(a, b)| a != b);
        let (got, expected) = (got.len(), expected.len());
        panic!("{what:?}: {got} bytes for {expected}, wrong from {at:?} on");
    }
}
