//! The oldest unexpected messages, for as long as they are short and few.
//!
//! In a collective, a peer is often one step ahead, and its message waits only for the next call.
//! Here it needs no buffer and no handle. None enters while the matcher has any, so whatever that
//! holds is younger.

use std::collections::VecDeque;

use ucs::slab::Key;

use super::Outcome;
use super::cursor::Cursor;
use super::engine::Core;
use super::held::{Envelope, Place, Source};
use super::matcher::Pattern;

/// Bounds the search that each receive makes.
const CAPACITY: usize = 32;
/// A letter then takes two cache lines.
const LONGEST: usize = 104;

pub(super) struct Letter {
    pub tag: u64,
    from: Key,
    len: usize,
    room: [u8; LONGEST],
}

impl Letter {
    pub fn bytes(&self) -> &[u8] {
        &self.room[..self.len]
    }
}

pub(super) struct Inbox(VecDeque<Letter>);

impl Inbox {
    pub fn new() -> Self {
        Self(VecDeque::with_capacity(CAPACITY))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The oldest message that the pattern accepts, and its place.
    #[inline(always)]
    pub fn find(&self, pattern: Pattern) -> Option<(usize, &Letter)> {
        (self.0.iter().enumerate()).find(|(_, letter)| pattern.accepts(letter.tag))
    }

    #[inline(always)]
    pub fn remove(&mut self, place: usize) {
        match place {
            0 => _ = self.0.pop_front(),
            _ => _ = self.0.remove(place),
        }
    }
}

impl Core {
    /// Keeps a whole message that no receive accepts, and returns whether it could.
    #[inline(always)]
    pub fn keep_in_inbox(&mut self, from: Key, tag: u64, bytes: &[u8]) -> bool {
        let len = bytes.len();
        if len > LONGEST || self.inbox.0.len() >= CAPACITY || !self.unexpected.is_empty() {
            return false;
        }
        let room = [0; LONGEST];
        let letter = self.inbox.0.push_back_mut(Letter {
            tag,
            from,
            len,
            room,
        });
        letter.room[..len].copy_from_slice(bytes);
        self.note_unexpected();
        true
    }

    /// Completes a receive with the oldest message here that it accepts.
    #[inline(always)]
    pub fn receive_from_inbox(&mut self, pattern: Pattern, cursor: &mut Cursor) -> Option<Outcome> {
        let (place, letter) = self.inbox.find(pattern)?;
        let outcome = Outcome {
            result: cursor.write(&self.context, letter.bytes()),
            len: letter.len,
            word: letter.tag,
        };
        self.inbox.remove(place);
        Some(outcome)
    }

    /// Makes a claimed message of the one at `place`. For want of memory, it stays where it is.
    pub fn claim_from_inbox(&mut self, place: usize) -> Option<Key> {
        let Letter { tag, from, len, .. } = self.inbox.0[place];
        let envelope = Envelope {
            from,
            word: tag,
            len,
            ack: 0,
            place: Place::Claimed,
        };
        let held = self.hold(envelope, Source::Eager(0), len, None).ok()?;
        self.held[held].fill(self.inbox.0[place].bytes());
        self.inbox.remove(place);
        Some(held)
    }
}
