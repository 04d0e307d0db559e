//! Where requests that outlived their call find their outcomes.
//!
//! Slots are changed in place, a field at a time. Moving whole ones, as a slab does, made the
//! processor wait for its own recent stores, at several times the cost of the rest of this layer.

use std::ops::{Index, IndexMut};
use std::task::Waker;

use ucs::Status;
use ucs::slab::Key;

use super::orphan::Orphan;
use crate::raw::Outcome;

/// The cookie of a request whose end nobody needs to hear of. Any other is a slot's index.
pub(super) const NO_COOKIE: u64 = u64::MAX;

/// Who has a request's buffer.
pub(super) enum Owner {
    /// A caller that will look by itself.
    Caller,
    /// A task to wake.
    Task(Waker),
    /// The request was dropped or detached.
    Nobody(Orphan),
}

pub(super) struct Slot {
    /// Whether the engine has the request.
    pub pending: bool,
    result: Result<(), Status>,
    len: usize,
    word: u64,
    /// Once the request is over, this is the caller and there are no lists.
    pub owner: Owner,
    pub lists: Option<Key>,
    next_free: usize,
}

impl Slot {
    #[inline(always)]
    pub fn end(&mut self, result: Result<(), Status>, len: usize, word: u64) {
        (self.pending, self.result, self.len, self.word) = (false, result, len, word);
    }
}

#[derive(Default)]
pub(super) struct Slots {
    all: Vec<Slot>,
    /// The length of `all` if none is free.
    first_free: usize,
}

impl Slots {
    /// The slot that [`occupy`](Self::occupy) takes.
    #[inline(always)]
    pub fn next(&self) -> usize {
        self.first_free
    }

    #[inline(always)]
    pub fn occupy(&mut self) {
        if self.first_free == self.all.len() {
            self.grow();
        }
        let slot = &mut self.all[self.first_free];
        (slot.pending, self.first_free) = (true, slot.next_free);
    }

    #[cold]
    fn grow(&mut self) {
        self.all.push(Slot {
            pending: false,
            result: Ok(()),
            len: 0,
            word: 0,
            owner: Owner::Caller,
            lists: None,
            next_free: self.all.len() + 1,
        });
    }

    /// Frees the slot of a request that is over.
    #[inline(always)]
    pub fn vacate(&mut self, index: usize) -> Outcome {
        let slot = &mut self.all[index];
        (slot.next_free, self.first_free) = (self.first_free, index);
        let Slot {
            result, len, word, ..
        } = *slot;
        Outcome { result, len, word }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }
}

impl Index<usize> for Slots {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, index: usize) -> &Slot {
        &self.all[index]
    }
}

impl IndexMut<usize> for Slots {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Slot {
        &mut self.all[index]
    }
}
