//! Polls a completion queue, and keeps a receive queue supplied.

// Calls libibverbs, and reads what the device wrote.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use ucs::{Result, Status};

use crate::ib::buffers::{Buffers, Slot};
use crate::ib::device::Device;
use crate::ib::objects::{Cq, Qp, Srq};
use crate::ib::queue::Fault;
use crate::ib::sys;

/// Marks the `wr_id` of a receive: a failed completion has no valid opcode.
const RECEIVE: u64 = 1 << 63;
const MAX_POLL: usize = 16;
const MAX_BATCH: usize = 32;

/// Where receives are posted.
pub enum Target {
    Shared(Arc<Srq>),
    Own(Arc<Qp>),
}

/// What a completion reports. A send's `wr_id` must be below 2⁶³.
pub enum Completion<'a> {
    /// The whole of what was written to the buffer, which lasts until the handler returns.
    Received(&'a sys::Wc, &'a [u8]),
    Sent(u64, Result<(), Fault>),
}

pub struct Receiver {
    // Dropped before the buffers that it names.
    target: Target,
    cq: Arc<Cq>,
    calls: sys::Context,
    poll: sys::PollCq,
    buffers: Buffers,
    size: usize,
    batch: usize,
    /// Buffers that are not posted.
    idle: Vec<Slot>,
    completions: [sys::Wc; MAX_POLL],
    /// How many completions `arm` took from the queue.
    early: usize,
}

// SAFETY: of the copied context, only the functions are used.
unsafe impl Send for Receiver {}

impl Receiver {
    /// Buffers will have `size` bytes, and be posted again `batch` at a time.
    pub fn new(
        device: &Arc<Device>,
        cq: Arc<Cq>,
        target: Target,
        size: usize,
        batch: usize,
    ) -> Result<Self> {
        let calls = device.calls();
        Ok(Self {
            target,
            cq,
            poll: calls.poll_cq.ok_or(Status::Unsupported)?,
            calls,
            buffers: Buffers::new(device, size),
            size,
            batch: batch.max(1),
            idle: Vec::new(),
            completions: Default::default(),
            early: 0,
        })
    }

    pub fn cq(&self) -> &Cq {
        &self.cq
    }

    /// Keeps `count` receives posted, which the target must have room for. After an error, those
    /// that there are stay in use.
    pub fn reserve(&mut self, count: usize) -> Result<()> {
        let before = self.buffers.count();
        let result = self.buffers.grow_to(count);
        self.idle.reserve(self.buffers.count() - self.idle.len());
        self.idle
            .extend(before as Slot..self.buffers.count() as Slot);
        self.replenish();
        result
    }

    /// Handles a bounded number of completions, and returns it.
    #[inline]
    pub fn poll(&mut self, mut handle: impl FnMut(Completion<'_>)) -> usize {
        let count = match std::mem::take(&mut self.early) {
            0 => self.take(),
            early => early,
        };
        if count == 0 {
            return 0;
        }
        for wc in &self.completions[..count] {
            if wc.wr_id & RECEIVE == 0 {
                handle(Completion::Sent(wc.wr_id, outcome(wc.status)));
                continue;
            }
            let slot = wc.wr_id as Slot;
            if wc.status == sys::WC_SUCCESS {
                // SAFETY: the receive is over, and the buffer is posted again only below.
                let bytes = unsafe { self.buffers.bytes(slot) };
                handle(Completion::Received(wc, &bytes[..wc.byte_len as usize]));
            } else if let Target::Own(_) = self.target {
                // The pair has failed. A link finds that out by sending, but this may only answer.
                handle(Completion::Sent(0, outcome(wc.status)));
            }
            self.idle.push(slot);
        }
        if self.idle.len() >= self.batch.min(self.buffers.count() / 4) {
            self.replenish();
        }
        count
    }

    /// Makes the next completion raise an event. Returns false if some are there to poll already.
    pub fn arm(&mut self) -> bool {
        if self.early > 0 || !self.cq.notify() {
            return false;
        }
        self.early = self.take();
        self.early == 0
    }

    #[inline]
    fn take(&mut self) -> usize {
        let room = self.completions.as_mut_ptr();
        // SAFETY: the queue exists, and there is room for that many.
        unsafe { (self.poll)(self.cq.as_ptr(), MAX_POLL as c_int, room) }.max(0) as usize
    }

    fn replenish(&mut self) {
        while !self.idle.is_empty() {
            let first = self.idle.len().saturating_sub(MAX_BATCH);
            let slots = &self.idle[first..];
            let mut pieces = [sys::Sge::default(); MAX_BATCH];
            let mut requests = [sys::RecvWr::default(); MAX_BATCH];
            let (pieces, requests) = (pieces.as_mut_ptr(), requests.as_mut_ptr());
            let mut refused = requests;
            // SAFETY: both arrays have a place for each slot. The buffers are idle, and outlive
            // every pair that could receive into them.
            let posted = unsafe {
                for (index, &slot) in slots.iter().enumerate() {
                    pieces
                        .add(index)
                        .write(self.buffers.span(slot, self.size).into());
                    let last = index + 1 == slots.len();
                    requests.add(index).write(sys::RecvWr {
                        wr_id: RECEIVE | u64::from(slot),
                        next: if last {
                            ptr::null_mut()
                        } else {
                            requests.add(index + 1)
                        },
                        sg_list: pieces.add(index),
                        num_sge: 1,
                    });
                }
                let code = match &self.target {
                    Target::Shared(srq) => (self.calls.post_srq_recv)
                        .map(|post| post(srq.as_ptr(), requests, &mut refused)),
                    Target::Own(qp) => {
                        (self.calls.post_recv).map(|post| post(qp.as_ptr(), requests, &mut refused))
                    }
                };
                match code {
                    Some(0) => slots.len(),
                    // Soft-RoCE names no request if the pair takes none.
                    _ if refused.is_null() => 0,
                    _ => refused.offset_from_unsigned(requests),
                }
            };
            let all = posted == slots.len();
            self.idle.drain(first..first + posted);
            if !all {
                return;
            }
        }
    }
}

#[inline]
fn outcome(status: u32) -> Result<(), Fault> {
    let (status, cause) = match status {
        sys::WC_SUCCESS => return Ok(()),
        sys::WC_RETRY_EXC_ERR => (Status::PeerTimeout, "the peer does not answer"),
        sys::WC_RNR_RETRY_EXC_ERR => (Status::PeerTimeout, "the peer posts no receives"),
        sys::WC_WR_FLUSH_ERR => (Status::ConnectionReset, "the queue pair has failed"),
        sys::WC_REM_ACCESS_ERR => (Status::InvalidKey, "the peer refused a key or a range"),
        sys::WC_REM_INV_REQ_ERR => (Status::Protocol, "the peer found a request invalid"),
        sys::WC_REM_OP_ERR => (Status::Io, "the peer could not carry out a request"),
        sys::WC_LOC_PROT_ERR | sys::WC_LOC_LEN_ERR => {
            (Status::Io, "the device refused a local buffer")
        }
        _ => (Status::Io, "the device reported an error"),
    };
    Err(Fault { status, cause })
}
