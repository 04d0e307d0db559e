//! Transfers over one-sided lanes.

// Hands callers' buffers to the transports.
#![allow(unsafe_code)]

use std::ops::Range;

use ucs::{Status, slab::Key};
use uct::{Block, Link, MemoryType, Sent, Transfer};

use super::engine::{Chore, Core, Engine};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Get,
    Put,
}

/// Copies are shared out by pages, so that no cache line is written by two cores or cards.
pub(super) const PAGE: usize = 4096;
/// The most that an offer or an invitation says of how to reach its memory.
pub(super) const LONGEST_KEY: usize = u8::MAX as usize;

impl Core {
    /// The endpoint's lane on the transport with this code, if it takes local memory of this type.
    pub fn lane_for(&self, endpoint: Key, transport: u32, memory: MemoryType) -> Option<usize> {
        self.endpoints[endpoint].lanes.iter().position(|lane| {
            lane.code == transport
                && self.ifaces[lane.iface.index()]
                    .attr
                    .local_memory
                    .contains(memory)
        })
    }

    /// A GPU copies pinned host memory five times faster. This follows the first copy, which
    /// settles the GPU that the process uses.
    fn pin_for_next_time(&self, endpoint: Key, lane: usize, request: Key) {
        let cursor = &self.requests[request].cursor;
        let iface = &self.ifaces[self.endpoints[endpoint].lanes[lane].iface.index()];
        let first_block = || Some(cursor.blocks()?.first()?.local);
        if cursor.memory() == MemoryType::Host
            && let Some(device) = iface.attr.remote_memory.iter().next()
            && device != MemoryType::Host
            && let Some(address) = cursor.address().or_else(first_block)
        {
            self.context.pin(address, device);
        }
    }

    /// Lets the peer reach local memory over a lane. Leaves the key in `memory_key`, and returns the
    /// code of its transport.
    pub fn export(
        &mut self,
        endpoint: Key,
        lane: usize,
        address: usize,
        len: usize,
    ) -> Option<u32> {
        let iface = &self.ifaces[self.endpoints[endpoint].lanes.get(lane)?.iface.index()];
        self.memory_key.clear();
        iface
            .domain
            .export(address, len, &mut self.memory_key)
            .ok()?;
        (self.memory_key.len() <= LONGEST_KEY).then_some(iface.code)
    }
}

impl Engine {
    fn lane_link(&mut self, endpoint: Key, lane: usize) -> Result<Link, Status> {
        let lane = self.core.endpoints[endpoint]
            .lanes
            .get_mut(lane)
            .ok_or(Status::Unreachable)?;
        match lane.link {
            Some(link) => Ok(link),
            None => Ok(*lane.link.insert(
                self.net[lane.iface]
                    .connect(&lane.address, 0)
                    .map_err(|error| error.status())?,
            )),
        }
    }

    /// Whether the sender of a held offer should do the copying.
    pub(super) fn defers_to_peer(
        &mut self,
        endpoint: Key,
        lane: usize,
        held: Key,
        local: usize,
    ) -> bool {
        let iface = self.core.endpoints[endpoint].lanes[lane].iface;
        let link = self.lane_link(endpoint, lane);
        link.is_ok_and(|link| {
            self.net[iface].defers_to_peer(link, self.core.held[held].bytes(), local)
        })
    }

    /// Copies a range of a request's contiguous buffer, to or from the same offsets at `remote`.
    #[expect(clippy::too_many_arguments)]
    pub(super) fn copy_range(
        &mut self,
        endpoint: Key,
        lane: usize,
        request: Key,
        direction: Direction,
        remote: u64,
        range: Range<usize>,
        key: &[u8],
    ) -> Result<Sent, Status> {
        let cursor = &self.core.requests[request].cursor;
        let base = cursor
            .address()
            .filter(|_| range.end <= cursor.len())
            .ok_or(Status::InvalidParam)?;
        if range.is_empty() {
            return Ok(Sent::Done);
        }
        let block = Block {
            local: base + range.start,
            remote: remote.wrapping_add(range.start as u64),
            len: range.len(),
        };
        self.copy_blocks(endpoint, lane, request, direction, Some(block), key)
    }

    /// Copies one block of a request's buffer, or else its list. If this is queued, the caller
    /// must mark the request as copying.
    pub(super) fn copy_blocks(
        &mut self,
        endpoint: Key,
        lane: usize,
        request: Key,
        direction: Direction,
        block: Option<Block>,
        key: &[u8],
    ) -> Result<Sent, Status> {
        let sent = self.lane_link(endpoint, lane).and_then(|link| {
            let iface = self.core.endpoints[endpoint].lanes[lane].iface;
            self.check_lane(endpoint, lane, link)?;
            let cursor = &self.core.requests[request].cursor;
            let blocks = cursor.blocks().unwrap_or(block.as_slice());
            let transfer = Transfer {
                blocks,
                memory: cursor.memory(),
                key,
                cookie: request.to_bits(),
            };
            self.core.counters.one_sided_bytes +=
                block.map_or(cursor.len(), |block| block.len) as u64;
            let iface = &mut self.net[iface];
            // SAFETY: the local blocks lie in the request's buffer, which is ours until the
            // request ends, and a copying request does not end. The remote ones lie in what the
            // peer offered, in a `HELP` or in a region that its ledger shows as mapped.
            unsafe {
                if direction == Direction::Get {
                    iface.get(link, transfer)
                } else {
                    iface.put(link, transfer)
                }
            }
        });
        match sent {
            // Messages can carry it instead.
            Ok(Sent::Busy) => Err(Status::Busy),
            Ok(Sent::Queued) => {
                self.core.pin_for_next_time(endpoint, lane, request);
                sent
            }
            Err(cause @ (Status::AccessDenied | Status::Unsupported | Status::Unreachable)) => {
                self.drop_lane(endpoint, lane, cause);
                Err(cause)
            }
            sent => sent,
        }
    }

    #[cold]
    fn drop_lane(&mut self, key: Key, index: usize, cause: Status) {
        let endpoint = &mut self.core.endpoints[key];
        if index >= endpoint.lanes.len() {
            return;
        }
        let lane = endpoint.lanes.remove(index);
        let name = self.core.ifaces[lane.iface.index()].name;
        self.core
            .chores
            .extend(lane.link.map(|link| Chore::CloseLink(lane.iface, link)));
        let mut inputs = endpoint.plan.inputs.clone();
        inputs.lanes.remove(index);
        self.core.endpoints[key].plan = self.core.plan(inputs);
        // A peer that has gone needs no path at all.
        if cause != Status::Unreachable {
            let reason = format!(
                "{name} cannot reach its memory ({cause}), so large transfers are copied through messages"
            );
            self.core.fall_back(key, name, reason);
        }
    }
}
