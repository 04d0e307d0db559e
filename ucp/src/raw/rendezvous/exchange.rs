//! Whether an offer that has arrived is half of an exchange.
//!
//! A sender that has as much to read is no help with its own payload. Sharing would only add system
//! calls, and leave half of the payload in the wrong core's cache.

use ucs::slab::Key;

#[derive(Default)]
pub(in crate::raw) struct Exchange {
    /// The send that was last offered. Once it has ended, the earlier ones are taken to have too.
    latest: Option<Key>,
    /// What was offered up to then, less what has been read in return.
    bytes: usize,
}

impl Exchange {
    pub fn offer(&mut self, send: Key, len: usize, is_pending: impl FnOnce(Key) -> bool) {
        let earlier = self.outstanding(is_pending);
        (self.latest, self.bytes) = (Some(send), earlier.saturating_add(len));
    }

    /// Whether our own offers are worth more than half of this one. They count only once, so one that
    /// is left waiting does not end all sharing.
    pub fn balances(&mut self, len: usize, is_pending: impl FnOnce(Key) -> bool) -> bool {
        let ours = self.outstanding(is_pending);
        self.bytes = ours.saturating_sub(len);
        ours > len / 2
    }

    fn outstanding(&self, is_pending: impl FnOnce(Key) -> bool) -> usize {
        match self.latest.is_some_and(is_pending) {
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
}
