//! A hash for tags, where a general one would cost too much.

/// One of `places`, by the top bits of a Fibonacci hash. That spreads ranks and counters wherever a
/// tag has them.
#[inline(always)]
pub fn spread(tag: u64, places: usize) -> usize {
    let hash = u128::from(tag.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    ((hash * places as u128) >> 64) as usize
}
