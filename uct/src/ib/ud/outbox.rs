//! The unfinished sends of a datagram queue, and their buffers. Sends are numbered from 1.

// Fills buffers that a device reads.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use ucs::Result;

use crate::ib::buffers::{Buffers, Slot};
use crate::ib::device::Device;
use crate::ib::queue::Span;

/// The most sends that one completion stands for.
const MAX_UNSIGNALLED: usize = 32;

pub struct Outbox {
    buffers: Buffers,
    capacity: usize,
    free: Vec<Slot>,
    /// The buffers in use, each with its send's number.
    lent: VecDeque<(u64, Slot)>,
    /// The numbers of the last send, of the last that is signalled, and of the last that is over.
    posted: u64,
    signalled: u64,
    completed: u64,
}

impl Outbox {
    /// For a queue that holds `capacity` datagrams of up to `size` bytes.
    pub fn new(device: &Arc<Device>, size: usize, capacity: usize) -> Self {
        Self {
            buffers: Buffers::new(device, size),
            free: Vec::with_capacity(capacity),
            lent: VecDeque::with_capacity(capacity),
            capacity,
            posted: 0,
            signalled: 0,
            completed: 0,
        }
    }

    /// Adds buffers until there are `count`, or one for each send.
    pub fn reserve(&mut self, count: usize) -> Result<()> {
        let before = self.buffers.count() as Slot;
        let grown = self.buffers.grow_to(count.min(self.capacity));
        self.free.extend(before..self.buffers.count() as Slot);
        grown
    }

    /// The number of the next send.
    #[inline]
    pub fn next(&self) -> u64 {
        self.posted + 1
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.posted - self.completed < self.capacity as u64
    }

    pub fn is_empty(&self) -> bool {
        self.completed == self.posted
    }

    /// Copies the next send into a buffer, which is lent until that is over.
    #[inline]
    pub fn stage(&mut self, parts: [&[u8]; 3]) -> Option<Span> {
        let slot = self.free.pop()?;
        // SAFETY: the buffer is free, so the last send that named it is over.
        let mut room = unsafe { self.buffers.bytes(slot) };
        for part in parts {
            let target = room.split_off_mut(..part.len());
            target.expect("a datagram fits").copy_from_slice(part);
        }
        self.lent.push_back((self.next(), slot));
        Some(
            self.buffers
                .span(slot, parts.iter().map(|part| part.len()).sum()),
        )
    }

    /// Half of the queue and of the buffers can be reused while the other half is sent.
    #[inline]
    pub fn must_signal(&self) -> bool {
        self.next() - self.signalled >= MAX_UNSIGNALLED.min(self.buffers.count() / 2) as u64
    }

    /// Whether no completion will tell that the last send is over.
    pub fn ends_unsignalled(&self) -> bool {
        self.signalled < self.posted
    }

    /// Counts the next send as posted.
    #[inline]
    pub fn enter(&mut self, signalled: bool) {
        self.posted += 1;
        if signalled {
            self.signalled = self.posted;
        }
    }

    /// The send with this number is over, and so is every earlier one.
    #[inline]
    pub fn complete(&mut self, number: u64) {
        self.completed = number;
        while let Some((_, slot)) = self.lent.pop_front_if(|it| it.0 <= number) {
            self.free.push(slot);
        }
    }

    /// Ends every send, and one that was staged but refused. The queue must have been reset.
    pub fn abandon(&mut self) {
        self.enter(true);
        self.complete(self.posted);
    }
}
