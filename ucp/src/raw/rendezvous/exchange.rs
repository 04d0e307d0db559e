//! Whether long messages cross, as they do in a collective.
//!
//! A sender that has as much to read is no help with its own payload. Sharing would only add system
//! calls, and leave half of the payload in the wrong core's cache.

use ucs::slab::Key;

/// For how many long messages a program is taken to go on exchanging. Eager ones cannot be seen to
/// cross, so some are offered after that many.
const MEMORY: u8 = 128;
const FEW_PEERS: usize = 8;

#[derive(Default)]
pub(in crate::raw) struct Exchange {
    /// The send that was last offered. Once it has ended, the earlier ones are taken to have too.
    latest: Option<Key>,
    /// What was offered up to then, less what has arrived in return.
    bytes: usize,
    /// What is left of [`MEMORY`] since messages last crossed.
    recency: u8,
}

impl Exchange {
    /// Whether messages have crossed lately.
    #[inline(always)]
    pub fn is_usual(&self) -> bool {
        self.recency > 0
    }

    /// Whether they have, among many peers. Those have much to read, whatever we still offer them.
    #[inline(always)]
    pub fn is_wide(&self, peers: usize) -> bool {
        self.is_usual() && peers > FEW_PEERS
    }

    /// Follows every long send.
    #[inline(always)]
    pub fn age(&mut self) {
        self.recency = self.recency.saturating_sub(1);
    }

    pub fn offer(&mut self, send: Key, len: usize, is_pending: impl FnOnce(Key) -> bool) {
        let earlier = self.outstanding(is_pending);
        (self.latest, self.bytes) = (Some(send), earlier.saturating_add(len));
    }

    /// Whether our own offers are worth more than half of a long message that has arrived. They count
    /// only once, so one that is left waiting does not end all sharing.
    pub fn balances(&mut self, len: usize, is_pending: impl FnOnce(Key) -> bool) -> bool {
        let ours = self.outstanding(is_pending);
        self.bytes = ours.saturating_sub(len);
        let is_balanced = ours > len / 2;
        match is_balanced {
            true => self.recency = MEMORY,
            false => self.age(),
        }
        is_balanced
    }

    fn outstanding(&self, is_pending: impl FnOnce(Key) -> bool) -> usize {
        match self.bytes > 0 && self.latest.is_some_and(is_pending) {
            true => self.bytes,
            false => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use ucs::slab::Slab;

    use super::*;

    #[test]
    fn each_pending_offer_balances_one_of_about_its_length() {
        let (mut exchange, mut sends) = (Exchange::default(), Slab::new());
        assert!(!exchange.balances(1000, |_| true));
        for _ in 0..2 {
            exchange.offer(sends.insert(()), 1000, |_| true);
        }
        let balanced = [1000, 1100, 1000].map(|len| exchange.balances(len, |_| true));
        assert_eq!(balanced, [true, true, false]);

        exchange.offer(sends.insert(()), 1000, |_| true);
        assert!(!exchange.balances(2000, |_| true));
    }

    #[test]
    fn offers_that_have_ended_balance_nothing() {
        let (mut exchange, mut sends) = (Exchange::default(), Slab::new());
        exchange.offer(sends.insert(()), 1000, |_| true);
        exchange.offer(sends.insert(()), 10, |_| false);
        assert!(!exchange.balances(1000, |_| true));

        exchange.offer(sends.insert(()), 1000, |_| true);
        assert!(!exchange.balances(1000, |_| false));
    }

    #[test]
    fn only_a_crossing_among_many_peers_is_wide() {
        let (mut exchange, mut sends) = (Exchange::default(), Slab::new());
        assert!(!exchange.is_wide(100));
        exchange.offer(sends.insert(()), 1000, |_| true);
        exchange.balances(1000, |_| true);
        assert_eq!([8, 9].map(|peers| exchange.is_wide(peers)), [false, true]);
    }

    #[test]
    fn a_crossing_is_forgotten_after_traffic_in_either_direction() {
        let (mut exchange, mut sends) = (Exchange::default(), Slab::new());
        exchange.offer(sends.insert(()), 1000, |_| true);
        assert!(!exchange.is_usual() && exchange.balances(1000, |_| true));
        for _ in 0..MEMORY / 2 {
            assert!(exchange.is_usual());
            exchange.age();
            exchange.balances(1000, |_| true);
        }
        assert!(!exchange.is_usual());
    }
}
