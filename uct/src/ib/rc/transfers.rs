//! Posts gets, puts and atomics. Long blocks are registered, and short ones copied.

// Posts requests that name callers' memory.
#![allow(unsafe_code)]

use std::ptr;

use ucs::{Result, Status};

use super::iface::RcIface;
use super::link::Step;
use crate::ib::memory::{Cached, remote_key};
use crate::ib::queue::{Queues, Remote, Span, Work};
use crate::{Block, Link, MemoryType, RemoteAtomic, Sent, Transfer};

/// Copying this much takes about as long as finding its registration.
const MAX_COPIED: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Get,
    Put,
}

impl<Q: Queues> RcIface<Q> {
    /// # Safety
    /// As for [`Iface::get`](crate::Iface::get) or [`Iface::put`](crate::Iface::put).
    pub(super) unsafe fn transfer(
        &mut self,
        link: Link,
        way: Way,
        transfer: Transfer<'_>,
    ) -> Result<Sent, Status> {
        let longest = Transfer::MAX_BLOCK_LEN.min(self.domain.port.attr.max_msg_sz as usize);
        if transfer.blocks.len() > Transfer::MAX_BLOCKS
            || transfer.blocks.iter().any(|it| it.len > longest)
        {
            return Err(Status::ExceedsLimit);
        }
        let blocks = || transfer.blocks.iter().filter(|block| block.len > 0);
        let (count, rkey) = (blocks().count(), remote_key(transfer.key)?);
        let Some(mut ready) = self.links.ready(link, count as u32)? else {
            return Ok(Sent::Busy);
        };
        if count == 0 {
            return Ok(Sent::Done);
        }
        let is_copied =
            |block: &Block| block.len <= MAX_COPIED && transfer.memory == MemoryType::Host;
        let is_inline = |block: &Block| way == Way::Put && block.len <= self.inline;
        let buffers = blocks()
            .filter(|it| is_copied(it) && !is_inline(it))
            .count();
        let connection = &mut *ready.connection;
        if !ready.pool.has(buffers) || !self.queues.can_send(&mut connection.line.pair) {
            return Ok(Sent::Busy);
        }

        // Nothing may start unless everything can.
        let registered: &mut Vec<Cached> = &mut self.registered;
        for block in blocks().filter(|it| !is_copied(it)).rev() {
            let range = block.local..block.local + block.len;
            let covers =
                |it: &&Cached| it.range().start <= range.start && range.end <= it.range().end;
            let entry = match registered.last().filter(covers) {
                Some(entry) => Ok(Cached::clone(entry)),
                // SAFETY: the caller's promise.
                None => unsafe {
                    self.domain
                        .memory
                        .cached(range, transfer.memory, way == Way::Get)
                },
            };
            match entry {
                Ok(entry) => registered.push(entry),
                Err(cause) => {
                    registered.clear();
                    return Err(cause);
                }
            }
        }

        let mut result = Ok(());
        for (index, block) in blocks().enumerate() {
            let (pair, last) = (&mut connection.line.pair, index + 1 == count);
            let (remote, len) = (
                Remote {
                    address: block.remote,
                    rkey,
                },
                block.len as u32,
            );
            // SAFETY: the block is readable, for a put.
            let source = || unsafe {
                &*ptr::slice_from_raw_parts(
                    ptr::with_exposed_provenance::<u8>(block.local),
                    block.len,
                )
            };
            let (span, step) = if !is_copied(block) {
                let entry = registered.pop().expect("each long block was registered");
                let (address, lkey) = (block.local, entry.region.lkey);
                (Span { address, len, lkey }, Step::Release(entry))
            } else if is_inline(block) {
                result =
                    result.and_then(|()| self.queues.write_inline(pair, source(), remote, last));
                continue;
            } else {
                let slot = ready.pool.take();
                let step = match way {
                    Way::Get => Step::Deliver(slot, block.local, len),
                    Way::Put => {
                        // SAFETY: the buffer was free.
                        let buffer = unsafe { ready.pool.buffers.bytes(slot) };
                        buffer[..block.len].copy_from_slice(source());
                        Step::Free(slot)
                    }
                };
                (ready.pool.buffers.span(slot, block.len), step)
            };
            connection.steps.push_back(step);
            let work = match way {
                Way::Get => Work::Read(span, remote),
                Way::Put => Work::Write(span, remote),
            };
            // SAFETY: the step keeps the span registered, and the caller keeps the block.
            result = result.and_then(|()| unsafe { self.queues.post(pair, work, last) });
        }
        connection.transfers += 1;
        connection.steps.push_back(Step::Complete(transfer.cookie));
        ready.enter(count as u32, true);
        Ok(self.queued(link, result))
    }

    /// # Safety
    /// As for [`Iface::atomic`](crate::Iface::atomic).
    pub(super) unsafe fn fetch(
        &mut self,
        link: Link,
        atomic: RemoteAtomic<'_>,
    ) -> Result<Sent, Status> {
        // The peer's card would fail the link.
        if !atomic.remote.is_multiple_of(8) {
            return Err(Status::OutOfRange);
        }
        let word = Remote {
            address: atomic.remote,
            rkey: remote_key(atomic.key)?,
        };
        let Some(mut ready) = self.links.ready(link, 1)? else {
            return Ok(Sent::Busy);
        };
        let connection = &mut *ready.connection;
        if !ready.pool.has(1) || !self.queues.can_send(&mut connection.line.pair) {
            return Ok(Sent::Busy);
        }
        let slot = ready.pool.take();
        let (result, swap) = (ready.pool.buffers.span(slot, 8), atomic.value);
        let work = match atomic.compare {
            Some(compare) => Work::CompareSwap {
                result,
                word,
                compare,
                swap,
            },
            None => Work::FetchAdd(result, word, atomic.value),
        };
        connection.transfers += 1;
        connection.steps.push_back(Step::Fetch(slot, atomic.cookie));
        // SAFETY: the step keeps the buffer.
        let result = unsafe { self.queues.post(&mut connection.line.pair, work, true) };
        ready.enter(1, true);
        Ok(self.queued(link, result))
    }

    /// Part of a transfer that failed to post may be under way, so it ends with its link.
    fn queued(&mut self, link: Link, posted: Result<(), Status>) -> Sent {
        if let Err(cause) = posted {
            self.links.doom(link, cause);
        }
        Sent::Queued
    }
}
