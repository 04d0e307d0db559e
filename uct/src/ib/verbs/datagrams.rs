//! A datagram queue pair through libibverbs.

// Posts requests that name memory by address.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;

use ucs::{Result, Status};

use super::receiver::{Completion, Receiver, Target};
use crate::ib::objects::{Ah, Cq, QKEY, Qp};
use crate::ib::path::Path;
use crate::ib::port::Port;
use crate::ib::queue::Shape;
use crate::ib::sys;
use crate::ib::ud::outbox::Outbox;
use crate::ib::ud::queue::{Datagrams, Destination, GRH};

pub struct VerbsDatagrams {
    // These two hold the pair, which must end before the memory and the handles that it uses.
    qp: Arc<Qp>,
    receiver: Receiver,
    outbox: Outbox,
    handles: Vec<Ah>,
    destinations: HashMap<Path, Destination>,
    cq: Arc<Cq>,
    port: Arc<Port>,
    post: sys::PostSend,
    shape: Shape,
    reserved: usize,
    last: (Destination, u32),
    is_broken: bool,
}

fn receiver(port: &Port, cq: &Arc<Cq>, qp: &Arc<Qp>, shape: Shape) -> Result<Receiver> {
    let (cq, target) = (Arc::clone(cq), Target::Own(Arc::clone(qp)));
    Receiver::new(
        &port.device,
        cq,
        target,
        GRH + shape.message,
        shape.receive_batch,
    )
}

impl VerbsDatagrams {
    #[inline]
    fn submit(&mut self, to: (Destination, u32), parts: [&[u8]; 3], signal: bool) -> bool {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        if !self.outbox.has_room() {
            return false;
        }
        let (mut pieces, mut count, mut flags) = ([sys::Sge::default(); 3], 0, 0);
        if len <= self.shape.inline {
            flags = sys::SEND_INLINE;
            // Some devices read a piece of length 0 as one of 2 GiB.
            for part in parts.iter().filter(|part| !part.is_empty()) {
                pieces[count].addr = part.as_ptr().expose_provenance() as u64;
                pieces[count].length = part.len() as u32;
                count += 1;
            }
        } else {
            let Some(span) = self.outbox.stage(parts) else {
                return false;
            };
            (pieces[0], count) = (span.into(), 1);
        }
        let signal = signal || self.outbox.must_signal();
        if signal {
            flags |= sys::SEND_SIGNALED;
        }
        let ud = sys::UdTarget {
            ah: self.handles[to.0 as usize].as_ptr(),
            remote_qpn: to.1,
            remote_qkey: QKEY,
        };
        let mut request = sys::SendWr {
            wr_id: self.outbox.next(),
            sg_list: pieces.as_mut_ptr(),
            num_sge: count as _,
            opcode: sys::WR_SEND,
            send_flags: flags,
            wr: sys::Target { ud },
            ..Default::default()
        };
        // SAFETY: inline pieces are copied by the call. A buffer is lent until the send is over,
        // and the handle outlives the pair.
        if unsafe { (self.post)(self.qp.as_ptr(), &mut request, &mut ptr::null_mut()) } != 0 {
            self.is_broken = true;
            return false;
        }
        self.outbox.enter(signal);
        self.last = to;
        true
    }

    /// One failed send stops a pair for all of its peers. This starts it again under the same
    /// number, and loses what it held.
    #[cold]
    fn restart(&mut self) -> Result<()> {
        self.qp.modify(sys::QPS_RESET, sys::QpAttr::default(), 0)?;
        while self.receiver.poll(|_| {}) > 0 {}
        // Polling may have posted receives again.
        self.qp.modify(sys::QPS_RESET, sys::QpAttr::default(), 0)?;
        self.receiver = receiver(&self.port, &self.cq, &self.qp, self.shape)?;
        self.outbox.abandon();
        self.qp.start_datagrams()?;
        self.receiver.reserve(1)?;
        self.is_broken = false;
        // Fewer buffers than before will do.
        let _ = self.reserve(self.reserved);
        Ok(())
    }
}

impl Datagrams for VerbsDatagrams {
    const OVERHEAD: f64 = 105e-9;
    type Options = ();

    fn open(port: &Arc<Port>, mut shape: Shape, (): &()) -> Result<Self> {
        let (device, limits) = (&port.device, &port.device.limits);
        let most = limits.max_qp_wr.min(limits.max_cqe / 2).max(1) as usize;
        shape.receives = shape.receives.clamp(1, most);
        shape.sends = shape.sends.clamp(1, most);
        let cq = Cq::new(device, shape.receives + shape.sends)?;
        let cap = sys::QpCap {
            max_send_wr: shape.sends as u32,
            max_recv_wr: shape.receives as u32,
            max_send_sge: 3,
            max_recv_sge: 1,
            max_inline_data: shape.inline.min(shape.message) as u32,
        };
        let qp = Arc::new(Qp::new(port, sys::QPT_UD, cap, &cq, None)?);
        qp.start_datagrams()?;
        shape.inline = qp.cap.max_inline_data as usize;
        Ok(Self {
            receiver: receiver(port, &cq, &qp, shape)?,
            outbox: Outbox::new(device, shape.message, shape.sends),
            handles: Vec::new(),
            destinations: HashMap::new(),
            post: device.calls().post_send.ok_or(Status::Unsupported)?,
            port: Arc::clone(port),
            qp,
            cq,
            shape,
            reserved: 0,
            last: (0, 0),
            is_broken: false,
        })
    }

    fn reserve(&mut self, count: usize) -> Result<()> {
        self.reserved = self.reserved.max(count);
        let grown = self.outbox.reserve(count);
        grown.and(self.receiver.reserve(count.min(self.shape.receives)))
    }

    fn number(&self) -> u32 {
        self.qp.number()
    }

    fn destination(&mut self, path: &Path) -> Result<Destination> {
        if let Some(&known) = self.destinations.get(path) {
            return Ok(known);
        }
        let destination = self.handles.len() as Destination;
        self.handles.push(Ah::new(&self.port, path)?);
        self.destinations.insert(*path, destination);
        Ok(destination)
    }

    #[inline]
    fn send(&mut self, to: Destination, number: u32, parts: [&[u8]; 3]) -> bool {
        self.submit((to, number), parts, false)
    }

    #[inline]
    fn poll(&mut self, mut handle: impl FnMut(&[u8])) -> Result<usize, Status> {
        if self.is_broken {
            self.restart().map_err(|why| {
                ucs::warn_once!("{why}");
                Status::Io
            })?;
        }
        let count = self.receiver.poll(|completion| match completion {
            Completion::Received(_, bytes) => handle(bytes.get(GRH..).unwrap_or_default()),
            Completion::Sent(number, Ok(())) => self.outbox.complete(number),
            Completion::Sent(_, Err(fault)) => {
                if !std::mem::replace(&mut self.is_broken, true) {
                    ucs::info!("{}: a datagram failed: {}", self.port.name, fault.cause);
                }
            }
        });
        Ok(count)
    }

    fn cq(&self) -> &Cq {
        &self.cq
    }

    fn arm(&mut self) -> bool {
        self.receiver.arm()
    }

    fn flush(&mut self) -> bool {
        if self.outbox.ends_unsignalled() {
            self.submit(self.last, [&[]; 3], true);
        }
        self.outbox.is_empty() || self.is_broken
    }
}
