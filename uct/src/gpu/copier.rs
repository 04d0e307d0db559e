//! Turns transfers into copies and gather launches, on whichever devices a worker uses.

// Carries the promises of one-sided transfers to the queues.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::Status;

use super::device::Device;
use super::gather::Piece;
use super::ipc::Mapping;
use super::queue::Queue;
use super::region::{Kind, Region};
use crate::{Activity, Block, Rest, Sent, Sink, Transfer};

/// From here on, a copy takes longer than the call that starts it, so gathering saves nothing.
const MAX_GATHERED: usize = 4 << 20;
/// The same across the bus.
const MAX_GATHERED_HOST: usize = 128 << 10;

#[derive(Clone, Copy)]
pub enum Direction {
    Get,
    Put,
}

/// Where the remote ends of a transfer's blocks are.
pub enum Remote {
    /// In this process; the first one is in this region.
    Here(Region),
    /// All within this mapping.
    Mapped(Arc<Mapping>),
}

/// A transfer that has passed its transport's checks.
pub struct Job<'a> {
    pub direction: Direction,
    pub transfer: Transfer<'a>,
    pub device: &'static Device,
    /// The region of the first local block.
    pub local: Region,
    pub remote: Remote,
}

/// The blocks of a transfer that have any bytes.
pub fn filled<'a>(transfer: &Transfer<'a>) -> impl Iterator<Item = &'a Block> + use<'a> {
    transfer.blocks.iter().filter(|block| block.len > 0)
}

#[derive(Default)]
pub struct Copier {
    queues: Vec<Queue>,
    busy: bool,
}

impl Copier {
    /// A transfer starts at once if it is large, or the device idle. Others wait for progress,
    /// and share a launch.
    ///
    /// # Safety
    /// Both ends of each block must be usable until the transfer ends.
    pub unsafe fn start(&mut self, job: Job<'_>) -> Result<Sent, Status> {
        let (device, blocks) = (job.device, job.transfer.blocks);
        let known = |queue: &Queue| queue.device().ordinal == device.ordinal;
        let queue = match self.queues.iter().position(known) {
            Some(index) => &mut self.queues[index],
            None => self.queues.push_mut(Queue::take(device)?),
        };
        let _entered = device.enter()?;
        let idle = queue.is_idle();
        let alone = idle && blocks.len() == 1;
        let (mut remotes, mapping) = match job.remote {
            Remote::Here(region) => (Some(Survey::new(region)), None),
            Remote::Mapped(mapping) => (None, Some(mapping)),
        };
        let shift = mapping.as_ref().map_or(0, |mapping| mapping.shift());
        let (mut locals, mut started) = (Survey::new(job.local), false);
        for block in filled(&job.transfer) {
            let (remote, len) = ((block.remote as usize).wrapping_add(shift), block.len);
            let (target, source) = match job.direction {
                Direction::Get => (block.local, remote),
                Direction::Put => (remote, block.local),
            };
            let piece = Piece {
                target,
                source,
                len,
            };
            let by_kernel = locals.suits_kernel(device, block.local, len)
                && (remotes.as_mut()).is_none_or(|ends| ends.suits_kernel(device, remote, len));
            if by_kernel {
                // SAFETY: the caller's promise. Kernels see both ends: a mapping is made in the
                // device's context, and the surveys checked the rest.
                unsafe {
                    match alone {
                        true => queue.copy_alone(piece),
                        false => queue.gather(piece),
                    }
                }
            } else {
                let mut done = 0;
                while done < len {
                    let len = locals.longest_copy(device, block.local + done, len - done);
                    // SAFETY: the caller's promise.
                    unsafe {
                        queue.copy(Piece {
                            len,
                            ..piece.skip(done)
                        })
                    };
                    done += len;
                }
                started = true;
            }
        }
        queue.add(job.transfer.cookie, mapping);
        if started || idle {
            queue.seal();
        }
        self.busy = true;
        Ok(Sent::Queued)
    }

    #[inline]
    pub fn progress(&mut self, sink: &mut dyn Sink) -> Activity {
        let events = if self.busy { self.poll(sink) } else { 0 };
        let watch = false;
        Activity { events, watch }
    }

    #[inline(never)]
    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        let events = self.queues.iter_mut().map(|queue| queue.progress(sink));
        let events = events.sum();
        self.busy = !self.queues.iter().all(Queue::is_idle);
        events
    }

    /// Most copies end sooner than the driver could wake a thread.
    pub fn rest(&self) -> Rest {
        if self.busy { Rest::Busy } else { Rest::Idle }
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.queues.drain(..).for_each(Queue::give_back);
    }
}

/// Follows one side of a block list, and asks the driver only on entering another allocation.
///
/// A kernel that strays breaks the program's whole context, so whatever is in doubt goes to the
/// driver's own copy.
struct Survey {
    region: Region,
    /// The longest block of the region to gather, once known.
    limit: Option<usize>,
}

impl Survey {
    fn new(region: Region) -> Self {
        let limit = None;
        Self { region, limit }
    }

    #[inline]
    fn visit(&mut self, device: &Device, address: usize) {
        if !self.region.holds(address, 1) {
            *self = Self::new(Region::of(device.gpu, address));
        }
    }

    /// The driver refuses a copy that runs past the end of a pinned range.
    fn longest_copy(&mut self, device: &Device, address: usize, len: usize) -> usize {
        self.visit(device, address);
        let region = &self.region;
        match region.kind == Kind::Pinned && region.holds(address, 1) {
            true => len.min(region.start + region.len - address),
            false => len,
        }
    }

    #[inline]
    fn suits_kernel(&mut self, device: &Device, address: usize, len: usize) -> bool {
        self.visit(device, address);
        let region = &self.region;
        let limit = self.limit.get_or_insert_with(|| match region.kind {
            _ if !region.is_visible_to(device) => 0,
            Kind::Pinned => MAX_GATHERED_HOST,
            _ => MAX_GATHERED,
        });
        len <= *limit && region.holds(address, len)
    }
}
