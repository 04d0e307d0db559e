//! Host memory that bytes pass through when the CPU cannot reach them in place.
//!
//! A device's stage has two pinned halves. While the transport works on the front one, the device
//! fills or empties the back one. Such a copy never outlasts the engine call that starts it, so
//! nothing that ends a request has to know of it.

// Lends the stage's memory to a device.
#![allow(unsafe_code)]

use std::slice;

use ucs::Status;
use uct::{Allocation, MemoryType, RunningCopy};

use super::Context;
use super::cursor::Cursor;
use super::direct::Direction;

pub(super) struct Stage {
    /// A copy of the back half, and its length. First, so that it ends before the store is freed.
    running: Option<(RunningCopy, usize)>,
    store: Store,
    /// Which half is in front.
    front: usize,
    /// The part of that half that holds bytes.
    start: usize,
    end: usize,
    /// How many bytes the back half holds.
    back: usize,
}

enum Store {
    Heap(Box<[u8]>),
    Pinned(Box<dyn Allocation>),
}

impl Stage {
    /// Small enough to stay in the cache.
    const HEAP: usize = 64 << 10;
    /// Large enough to hide the cost of starting a device copy.
    const HALF: usize = 1 << 20;
    /// Every stage holds at least this much.
    pub const MIN: usize = Self::HEAP;

    /// An empty stage that suits a memory type.
    pub fn take(spare: &mut Vec<Self>, context: &Context, memory: MemoryType) -> Self {
        let suits = |it: &Self| matches!(it.store, Store::Heap(_)) == (memory == MemoryType::Host);
        let store = match spare.iter().position(suits) {
            Some(index) => spare.swap_remove(index).store,
            None => (context.device(memory).ok())
                .and_then(|device| device.allocate(MemoryType::Host, 2 * Self::HALF).ok())
                .map_or_else(|| Store::Heap(vec![0; Self::HEAP].into()), Store::Pinned),
        };
        Self {
            running: None,
            store,
            front: 0,
            start: 0,
            end: 0,
            back: 0,
        }
    }

    /// Makes it a spare, with nothing under way.
    pub fn idle(mut self) -> Self {
        self.running = None;
        self
    }

    /// The front half, or with 1 the back one while no copy is running.
    fn half(&mut self, behind: usize) -> &mut [u8] {
        debug_assert!(behind == 0 || self.running.is_none());
        match &mut self.store {
            Store::Heap(bytes) => bytes,
            Store::Pinned(pinned) => {
                let address = pinned.address() + (self.front ^ behind) * Self::HALF;
                // SAFETY: the allocation is zeroed host memory of two halves, and only ours.
                unsafe { slice::from_raw_parts_mut(address as *mut u8, Self::HALF) }
            }
        }
    }

    fn flip(&mut self) {
        self.front ^= 1;
        (self.start, self.end, self.back) = (0, self.back, self.end - self.start);
    }

    /// Has the device copy `len` bytes between the back half and the cursor, if it can.
    fn start_copy(&mut self, cursor: &mut Cursor, context: &Context, way: Direction, len: usize) {
        if matches!(self.store, Store::Pinned(_)) && self.running.is_none() && len > 0 {
            let host = self.half(1)[..len].as_mut_ptr() as usize;
            // SAFETY: the back half is left alone while the copy runs, which ends before the
            // engine's caller gets its buffer back.
            let copy = unsafe { cursor.start_copy(context, way, host, len) };
            self.running = copy.map(|copy| (copy, len));
        }
    }

    /// Waits for the running copy, and returns how many bytes it moved. After a failure that is
    /// none, so the next blocking copy takes them and reports it.
    fn finish_copy(&mut self, cursor: &mut Cursor) -> usize {
        let moved = (self.running.take()).map_or(0, |(copy, len)| copy.wait().map_or(0, |()| len));
        cursor.advance(moved);
        moved
    }

    pub fn is_copying(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub fn bytes(&mut self) -> &[u8] {
        let filled = self.start..self.end;
        &self.half(0)[filled]
    }
}

/// Sending.
impl Stage {
    /// Fills an empty stage with up to `limit` bytes.
    pub fn load(
        &mut self,
        cursor: &mut Cursor,
        context: &Context,
        limit: usize,
    ) -> Result<(), Status> {
        let room = self.half(0);
        let len = room.len().min(limit);
        (self.start, self.end) = (0, cursor.read(context, &mut room[..len])?);
        Ok(())
    }

    /// Starts to fetch what follows the staged bytes, of `limit` in all.
    pub fn load_ahead(&mut self, cursor: &mut Cursor, context: &Context, limit: usize) {
        if self.back == 0 && !self.is_empty() {
            let len = Self::HALF.min(limit - (self.end - self.start));
            self.start_copy(cursor, context, Direction::Get, len);
        }
    }

    pub fn finish_load(&mut self, cursor: &mut Cursor) {
        self.back += self.finish_copy(cursor);
    }

    /// Drops the first `count` of its bytes, which have been sent.
    pub fn consume(&mut self, cursor: &mut Cursor, count: usize) {
        self.start += count;
        if self.is_empty() {
            self.finish_load(cursor);
            if self.back > 0 {
                self.flip();
            }
        }
    }
}

/// Receiving.
impl Stage {
    pub fn room(&mut self) -> &mut [u8] {
        let end = self.end;
        &mut self.half(0)[end..]
    }

    /// The first `count` bytes of its room were written.
    pub fn extend(&mut self, count: usize) {
        self.end += count;
    }

    /// Starts to write out what was put behind.
    pub fn store_behind(&mut self, cursor: &mut Cursor, context: &Context) {
        self.start_copy(cursor, context, Direction::Put, self.back);
    }

    pub fn finish_store(&mut self, cursor: &mut Cursor) {
        self.back -= self.finish_copy(cursor);
    }

    /// Empties the front half. Unless these are the `last` bytes, they may only be put behind.
    pub fn store(
        &mut self,
        cursor: &mut Cursor,
        context: &Context,
        last: bool,
    ) -> Result<(), Status> {
        self.finish_store(cursor);
        let back = std::mem::take(&mut self.back);
        let mut result = cursor.write(context, &self.half(1)[..back]);
        if last || matches!(self.store, Store::Heap(_)) {
            result = result.and_then(|()| cursor.write(context, self.bytes()));
            self.end = 0;
        } else {
            self.flip();
        }
        result
    }

    /// Drops what it holds.
    pub fn clear(&mut self) {
        (self.running, self.end, self.back) = (None, 0, 0);
    }
}
