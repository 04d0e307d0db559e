//! The guess at which link will bring the one message that a worker waits for.
//!
//! The steps of a collective each wait for one peer, which sends the same word as last time. Watching
//! only that link notices its message sooner, and leaves the other links' cache lines with the peers
//! that are about to write them.

#![forbid(unsafe_code)]

use std::hint::cold_path;

use crate::Link;

/// The most guesses between two looks at all the links.
const MOST_IN_A_ROW: u8 = 64;
const REMEMBERED: usize = 128;

/// Which links have lately brought the awaited words.
pub(super) struct Partners {
    /// By a word's hash. Words that share a place only make for a wrong guess.
    senders: [Link; REMEMBERED],
    /// The link that ended the last wait.
    latest: Link,
    in_a_row: u8,
}

impl Partners {
    pub fn new() -> Self {
        Self {
            senders: [Link::NONE; _],
            latest: Link::NONE,
            in_a_row: 0,
        }
    }

    #[inline(always)]
    fn place(word: u64) -> usize {
        ucs::spread(word, REMEMBERED)
    }

    /// The link that last brought a word. It is never the latest, or a server would favour one client.
    #[inline(always)]
    pub fn of(&self, word: u64) -> Option<Link> {
        Some(self.senders[Self::place(word)]).filter(|it| it.index() != self.latest.index())
    }

    /// Notes the link that has ended the wait for a word.
    #[inline(always)]
    pub fn brought(&mut self, word: u64, link: Link) {
        (self.senders[Self::place(word)], self.latest) = (link, link);
    }

    /// Notes that the guessed link has brought something.
    #[inline(always)]
    pub fn answered(&mut self, link: Link) {
        self.latest = link;
    }

    /// The link to watch in this poll.
    #[inline(always)]
    pub fn guess(&mut self, word: u64) -> Option<Link> {
        let link = self.of(word);
        if link.is_none() || self.in_a_row == MOST_IN_A_ROW {
            cold_path();
            self.in_a_row = 0;
            return None;
        }
        self.in_a_row += 1;
        link
    }
}

#[cfg(test)]
mod tests {
    use ucs::slab::Slab;

    use super::*;

    #[test]
    fn each_step_of_a_collective_is_guessed_from_its_second_round() {
        let (mut partners, mut links) = (Partners::new(), Slab::new());
        let steps = [1, 2, 4, 8].map(|rank: u64| (rank << 20, links.insert(())));
        let mut hits = 0;
        for (word, link) in steps.into_iter().cycle().take(4 + 650) {
            hits += usize::from(partners.guess(word) == Some(link));
            partners.brought(word, link);
        }
        // The others were looks at all the links.
        assert_eq!(hits, 640);
    }

    #[test]
    fn clients_that_share_a_word_are_never_favoured() {
        let (mut partners, mut links) = (Partners::new(), Slab::new());
        let [a, b] = [(); 2].map(|()| links.insert(()));
        for link in [a, a, b, a, b, b] {
            assert_eq!(partners.guess(7), None);
            partners.brought(7, link);
        }
    }
}
