//! Reliable queue pairs on one shared receive queue.

// Posts requests through libibverbs.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::receiver::{Completion, Receiver, Target};
use crate::ib::objects::{Cq, Qp, Srq};
use crate::ib::port::Port;
use crate::ib::queue::{Event, Head, Maker, Peer, Queues, Received, Remote, Shape, Work};
use crate::ib::sys;

pub struct Pair {
    qp: Qp,
    tag: u32,
}

pub struct PairMaker {
    port: Arc<Port>,
    cq: Arc<Cq>,
    srq: Arc<Srq>,
    cap: sys::QpCap,
}

impl Maker for PairMaker {
    type Pair = Pair;

    fn create(&self, tag: u32) -> Result<Pair> {
        let qp = Qp::new(&self.port, sys::QPT_RC, self.cap, &self.cq, Some(&self.srq))?;
        Ok(Pair { qp, tag })
    }

    fn number(pair: &Pair) -> u32 {
        pair.qp.number()
    }

    fn connect(&self, pair: &mut Pair, peer: &Peer) -> Result<()> {
        pair.qp.connect(peer)
    }
}

pub struct VerbsQueues {
    maker: Arc<PairMaker>,
    receiver: Receiver,
    post: sys::PostSend,
    shape: Shape,
}

impl VerbsQueues {
    /// # Safety
    /// The pieces must be fit for the request for as long as it needs them.
    #[inline]
    unsafe fn submit(
        &self,
        pair: &Pair,
        mut request: sys::SendWr,
        pieces: &mut [sys::Sge],
        signal: bool,
    ) -> Result<(), Status> {
        request.wr_id = pair.tag.into();
        (request.sg_list, request.num_sge) = (pieces.as_mut_ptr(), pieces.len() as _);
        request.send_flags |= if signal { sys::SEND_SIGNALED } else { 0 };
        // SAFETY: the pair exists, and the caller vouches for the memory.
        match unsafe { (self.post)(pair.qp.as_ptr(), &mut request, &mut ptr::null_mut()) } {
            0 => Ok(()),
            _ => Err(Status::Io),
        }
    }
}

impl Queues for VerbsQueues {
    type Pair = Pair;
    type Maker = PairMaker;
    type Options = ();

    fn open(port: &Arc<Port>, shape: Shape, (): &()) -> Result<Self> {
        let device = &port.device;
        let mut shape = shape.within(&device.limits);
        let cq = Cq::new(device, shape.receives + shape.completions)?;
        let srq = Srq::new(device, shape.receives)?;
        let mut maker = PairMaker {
            port: Arc::clone(port),
            cq: Arc::clone(&cq),
            srq: Arc::clone(&srq),
            cap: sys::QpCap {
                max_send_wr: shape.sends as u32,
                max_send_sge: 2,
                max_inline_data: shape.inline as u32,
                ..Default::default()
            },
        };
        // Only a pair tells how much the device takes inline.
        let granted = maker.create(0)?.qp.cap.max_inline_data;
        maker.cap.max_inline_data = maker.cap.max_inline_data.min(granted);
        shape.inline = granted as usize;
        if shape.inline < size_of::<Head>() {
            let message = format!("{} has no inline sends", device.name);
            return Err(Error::new(Status::Unsupported, message));
        }
        let target = Target::Shared(srq);
        Ok(Self {
            maker: Arc::new(maker),
            receiver: Receiver::new(device, cq, target, shape.message, shape.receive_batch)?,
            post: device.calls().post_send.ok_or(Status::Unsupported)?,
            shape,
        })
    }

    fn shape(&self) -> Shape {
        self.shape
    }

    fn reserve(&mut self, count: usize) -> Result<()> {
        self.receiver.reserve(count.min(self.shape.receives))
    }

    #[inline]
    fn poll(&mut self, mut handle: impl FnMut(Event<'_>)) -> usize {
        self.receiver.poll(|completion| {
            handle(match completion {
                Completion::Received(wc, bytes) => Event::Received(Received {
                    immediate: u32::from_be(wc.imm_data),
                    source: wc.qp_num,
                    bytes,
                }),
                Completion::Sent(tag, Ok(())) => Event::Sent { tag: tag as u32 },
                Completion::Sent(tag, Err(fault)) => Event::Failed {
                    tag: tag as u32,
                    fault,
                },
            });
        })
    }

    fn cq(&self) -> &Cq {
        self.receiver.cq()
    }

    fn arm(&mut self) -> bool {
        self.receiver.arm()
    }

    fn maker(&self) -> Arc<PairMaker> {
        Arc::clone(&self.maker)
    }

    fn source(pair: &Pair) -> u32 {
        pair.qp.number()
    }

    #[inline]
    fn send_inline(
        &mut self,
        pair: &mut Pair,
        immediate: u32,
        head: Head,
        payload: &[u8],
        signal: bool,
    ) -> Result<(), Status> {
        let mut pieces = [&head, payload].map(inline);
        let request = sys::SendWr {
            opcode: sys::WR_SEND_WITH_IMM,
            send_flags: sys::SEND_INLINE,
            imm_data: immediate.to_be(),
            ..Default::default()
        };
        let count = if payload.is_empty() { 1 } else { 2 };
        // SAFETY: the call copies the bytes.
        unsafe { self.submit(pair, request, &mut pieces[..count], signal) }
    }

    fn write_inline(
        &mut self,
        pair: &mut Pair,
        bytes: &[u8],
        remote: Remote,
        signal: bool,
    ) -> Result<(), Status> {
        let request = sys::SendWr {
            opcode: sys::WR_RDMA_WRITE,
            send_flags: sys::SEND_INLINE,
            wr: rdma(remote),
            ..Default::default()
        };
        // SAFETY: the call copies the bytes.
        unsafe { self.submit(pair, request, &mut [inline(bytes)], signal) }
    }

    #[inline]
    unsafe fn post(&mut self, pair: &mut Pair, work: Work, signal: bool) -> Result<(), Status> {
        let mut request = sys::SendWr::default();
        let atomic = |Remote { address, rkey }, compare_add, swap| sys::Target {
            atomic: sys::AtomicTarget {
                remote_addr: address,
                compare_add,
                swap,
                rkey,
            },
        };
        let span;
        (request.opcode, span, request.wr) = match work {
            Work::Send(immediate, span) => {
                request.imm_data = immediate.to_be();
                (sys::WR_SEND_WITH_IMM, span, request.wr)
            }
            Work::Write(span, remote) => (sys::WR_RDMA_WRITE, span, rdma(remote)),
            Work::Read(span, remote) => (sys::WR_RDMA_READ, span, rdma(remote)),
            Work::FetchAdd(span, word, add) => {
                (sys::WR_ATOMIC_FETCH_AND_ADD, span, atomic(word, add, 0))
            }
            Work::CompareSwap {
                result,
                word,
                compare,
                swap,
            } => (
                sys::WR_ATOMIC_CMP_AND_SWP,
                result,
                atomic(word, compare, swap),
            ),
        };
        // Some devices read a piece of length 0 as one of 2 GiB.
        let pieces = &mut [span.into()][..usize::from(span.len > 0)];
        // SAFETY: the caller's promise.
        unsafe { self.submit(pair, request, pieces, signal) }
    }

    fn halt(&mut self, pair: &mut Pair) {
        pair.qp.halt();
    }
}

#[inline]
fn inline(bytes: &[u8]) -> sys::Sge {
    sys::Sge {
        addr: bytes.as_ptr().expose_provenance() as u64,
        length: bytes.len() as u32,
        lkey: 0,
    }
}

#[inline]
fn rdma(Remote { address, rkey }: Remote) -> sys::Target {
    let rdma = sys::RdmaTarget {
        remote_addr: address,
        rkey,
    };
    sys::Target { rdma }
}
