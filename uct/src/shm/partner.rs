//! The guess that a worker waits for the one peer that it has just turned to.
//!
//! That is how the steps of a collective go. Watching only that link notices its message sooner, and
//! leaves the other links' cache lines with the peers that are about to write them.

#![forbid(unsafe_code)]

use crate::Link;

/// The most guesses between two looks at all the links.
const MOST_IN_A_ROW: u8 = 64;

/// What a worker has sent and received lately.
pub(super) struct Turns {
    /// The sends since the last poll, and the link of the latest.
    sends: u32,
    addressee: Link,
    /// The link that last brought something.
    pub heard: Link,
    in_a_row: u8,
}

impl Turns {
    pub const NONE: Self = Self {
        sends: 0,
        addressee: Link::NONE,
        heard: Link::NONE,
        in_a_row: 0,
    };

    #[inline(always)]
    pub fn sent(&mut self, link: Link) {
        (self.sends, self.addressee) = (self.sends.wrapping_add(1), link);
    }

    /// The link to watch in this poll. A reply makes none, or a server would favour one client.
    #[inline(always)]
    pub fn partner(&mut self) -> Option<Link> {
        let is_exchange = std::mem::take(&mut self.sends) == 1
            && self.addressee != self.heard
            && self.in_a_row < MOST_IN_A_ROW;
        self.in_a_row = if is_exchange { self.in_a_row + 1 } else { 0 };
        is_exchange.then_some(self.addressee)
    }
}

#[cfg(test)]
mod tests {
    use ucs::slab::Slab;

    use super::*;

    #[test]
    fn only_a_lone_send_to_a_new_peer_makes_a_partner() {
        let (mut turns, mut links) = (Turns::NONE, Slab::new());
        let [a, b] = [(); 2].map(|()| links.insert(()));
        let mut after = |heard, sends: &[Link]| {
            turns.heard = heard;
            sends.iter().for_each(|&link| turns.sent(link));
            turns.partner()
        };
        assert_eq!(after(a, &[b]), Some(b));
        for sends in [&[][..], &[a], &[a, b], &[b, b]] {
            assert_eq!(after(a, sends), None);
        }
        let guesses = (0..1000).map_while(|_| after(a, &[b]));
        assert_eq!(guesses.count(), usize::from(MOST_IN_A_ROW));
    }
}
