//! Which rails a transfer uses, and how much of it each one takes.

use std::ops::Range;

/// The most rails of one transfer.
pub const MAX_RAILS: usize = 8;
/// A rail that is this many times slower than the best adds little, and its stalls hold up all.
const MAX_RATIO: f64 = 4.0;

/// Rails and their weights, the heaviest first. Between equals, the earlier comes first.
#[derive(Clone, Copy, Default)]
pub struct Shares {
    rails: [(usize, f64); MAX_RAILS],
    count: usize,
}

impl Shares {
    /// The heaviest candidates: up to `most`, but one even if that is 0.
    pub fn new(candidates: impl Iterator<Item = (usize, f64)>, most: usize) -> Self {
        let (mut shares, most) = (Self::default(), most.clamp(1, MAX_RAILS));
        for candidate in candidates.filter(|it| it.1 > 0.0) {
            let place = shares.all().partition_point(|it| it.1 >= candidate.1);
            if place < most {
                shares.count = most.min(shares.count + 1);
                shares.rails[place..shares.count].rotate_right(1);
                shares.rails[place] = candidate;
            }
        }
        let best = shares.rails[0].1;
        shares.count = shares.all().partition_point(|it| it.1 * MAX_RATIO >= best);
        shares
    }

    pub fn all(&self) -> &[(usize, f64)] {
        &self.rails[..self.count]
    }

    pub fn rails(&self) -> impl Iterator<Item = usize> {
        self.all().iter().map(|it| it.0)
    }

    pub fn total(&self) -> f64 {
        self.all().iter().map(|it| it.1).sum()
    }

    /// Those of the rails that `keeps` picks. It is asked about each.
    pub fn filter(&self, mut keeps: impl FnMut(usize) -> bool) -> Self {
        let kept = self.all().iter().filter(|it| keeps(it.0));
        Self::new(kept.copied(), MAX_RAILS)
    }

    /// Cuts `0..len` by weight, at multiples of `unit`. No part is empty.
    pub fn split(self, len: usize, unit: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (total, mut sum, mut start) = (self.total(), 0.0, 0);
        (0..self.count).filter_map(move |place| {
            let (rail, weight) = self.rails[place];
            sum += weight;
            let end = match place + 1 == self.count {
                true => len,
                false => ((len as f64 * sum / total) as usize / unit * unit).clamp(start, len),
            };
            let part = std::mem::replace(&mut start, end)..end;
            (!part.is_empty()).then_some((rail, part))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(weights: &[f64], most: usize) -> Shares {
        Shares::new(weights.iter().copied().enumerate(), most)
    }

    #[test]
    fn the_fastest_rails_are_chosen_and_far_slower_ones_are_not() {
        let chosen = |weights, most| shares(weights, most).rails().collect::<Vec<_>>();
        assert_eq!(chosen(&[100.0, 200.0, 100.0, 400.0], 3), [3, 1, 0]);
        assert_eq!(chosen(&[100.0, 1.0, 25.0, 0.0], 8), [0, 2]);
        assert_eq!(chosen(&[1.0, 1.0], 0), [0]);
        assert_eq!(chosen(&[1.0; 20], 99).len(), MAX_RAILS);
        assert_eq!(chosen(&[], 2), []);
    }

    #[test]
    fn parts_follow_the_weights_and_cover_every_byte_once() {
        let parts: Vec<_> = shares(&[1.0, 3.0], 2).split(1 << 20, 4096).collect();
        assert_eq!(parts, [(1, 0..3 << 18), (0, 3 << 18..1 << 20)]);
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let weights: Vec<_> = (0..rng.usize(1..12)).map(|_| rng.f64() + 0.01).collect();
            let (len, unit) = (rng.usize(..) >> rng.u32(..64), 1 << rng.u32(..13));
            let mut next = 0;
            for (_, part) in shares(&weights, rng.usize(..10)).split(len, unit) {
                assert!(part.start == next && next % unit == 0 && !part.is_empty());
                next = part.end;
            }
            assert_eq!(next, len);
        }
    }
}
