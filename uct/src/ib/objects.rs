//! Owners of completion queues, receive queues, queue pairs and address handles. Each keeps alive
//! what it was made from.

// Calls libibverbs.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ucs::{Result, Status};

use super::device::Device;
use super::path::Path;
use super::port::Port;
use super::queue::Peer;
use super::sys;

/// The key that all datagram queue pairs of Ferrux share.
pub const QKEY: u32 = 0x0fe2_2c01;

/// An object of libibverbs, and the call that destroys it.
struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    /// A forked child must leave its parent's objects alone.
    process: u32,
}

// SAFETY: libibverbs lets any thread use any object.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: the same.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a creating call has just returned.
    fn new(
        device: &Device,
        what: &str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self> {
        let raw =
            NonNull::new(raw).ok_or_else(|| device.last_error(format_args!("create {what}")))?;
        Ok(Self {
            raw,
            destroy,
            process: std::process::id(),
        })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return;
        }
        // SAFETY: its owner declares it before all that it depends on, so those still exist.
        unsafe { (self.destroy)(self.raw.as_ptr()) };
    }
}

/// A completion queue with a channel of its own.
pub struct Cq {
    raw: Owned<sys::Cq>,
    channel: Owned<sys::Channel>,
    notify: sys::NotifyCq,
    events: AtomicU32,
    device: Arc<Device>,
}

impl Cq {
    pub fn new(device: &Arc<Device>, entries: usize) -> Result<Arc<Self>> {
        let (create, entries) = (device.verbs.create_cq, entries as c_int);
        // SAFETY: the device and the channel are open.
        unsafe {
            Self::made_by(device, |channel| {
                create(device.context(), entries, ptr::null_mut(), channel, 0)
            })
        }
    }

    /// # Safety
    /// `create` returns null, or a new queue on the device that uses the channel.
    pub unsafe fn made_by(
        device: &Arc<Device>,
        create: impl FnOnce(*mut sys::Channel) -> *mut sys::Cq,
    ) -> Result<Arc<Self>> {
        let verbs = &device.verbs;
        // SAFETY: the device is open.
        let channel = unsafe { (verbs.create_comp_channel)(device.context()) };
        let channel = Owned::new(
            device,
            "a completion channel",
            channel,
            verbs.destroy_comp_channel,
        )?;
        let raw = create(channel.raw.as_ptr());
        let cq = Self {
            raw: Owned::new(device, "a completion queue", raw, verbs.destroy_cq)?,
            channel,
            events: AtomicU32::new(0),
            notify: device.calls().req_notify_cq.ok_or(Status::Unsupported)?,
            device: Arc::clone(device),
        };
        rustix::io::ioctl_fionbio(cq.fd(), true)
            .map_err(|cause| device.error("set up a channel", cause.into()))?;
        Ok(Arc::new(cq))
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::Cq {
        self.raw.raw.as_ptr()
    }

    /// Readable after an event, until [`take_events`](Self::take_events).
    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.channel.raw.as_ref().fd) }
    }

    /// Makes the next completion raise an event. Earlier ones may raise none, so poll afterwards.
    pub fn notify(&self) -> bool {
        // SAFETY: the queue exists.
        unsafe { (self.notify)(self.as_ptr(), 0) == 0 }
    }

    /// How many events were taken so far.
    pub fn events(&self) -> u32 {
        self.events.load(Relaxed)
    }

    pub fn take_events(&self) {
        let verbs = &self.device.verbs;
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel exists and does not block, and each event is acknowledged once.
        unsafe {
            while (verbs.get_cq_event)(self.channel.raw.as_ptr(), &mut cq, &mut context) == 0 {
                (verbs.ack_cq_events)(cq, 1);
                self.events.fetch_add(1, Relaxed);
            }
        }
    }
}

/// A shared receive queue, with one buffer to a receive.
pub struct Srq {
    raw: Owned<sys::Srq>,
    _device: Arc<Device>,
}

impl Srq {
    pub fn new(device: &Arc<Device>, receives: usize) -> Result<Arc<Self>> {
        let mut attr = sys::SrqInitAttr {
            max_wr: receives as u32,
            max_sge: 1,
            ..Default::default()
        };
        // SAFETY: the domain exists.
        let raw = unsafe { (device.verbs.create_srq)(device.pd(), &mut attr) };
        Ok(Arc::new(Self {
            raw: Owned::new(
                device,
                "a shared receive queue",
                raw,
                device.verbs.destroy_srq,
            )?,
            _device: Arc::clone(device),
        }))
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::Srq {
        self.raw.raw.as_ptr()
    }
}

/// A queue pair whose sends and receives complete on one queue.
pub struct Qp {
    raw: Owned<sys::Qp>,
    /// The sizes that the device granted.
    pub cap: sys::QpCap,
    port: Arc<Port>,
    _queues: (Arc<Cq>, Option<Arc<Srq>>),
}

impl Qp {
    /// A pair of this `sys::QPT_` type. Devices do not state how much fits inline, so that shrinks
    /// until one agrees.
    pub fn new(
        port: &Arc<Port>,
        kind: u32,
        mut cap: sys::QpCap,
        cq: &Arc<Cq>,
        srq: Option<&Arc<Srq>>,
    ) -> Result<Self> {
        let device = &port.device;
        loop {
            let mut attr = sys::QpInitAttr {
                send_cq: cq.as_ptr(),
                recv_cq: cq.as_ptr(),
                srq: srq.map_or(ptr::null_mut(), |srq| srq.as_ptr()),
                cap,
                qp_type: kind,
                ..Default::default()
            };
            // SAFETY: the domain and the queues exist.
            let raw = unsafe { (device.verbs.create_qp)(device.pd(), &mut attr) };
            let invalid = io::Error::last_os_error().kind() == io::ErrorKind::InvalidInput;
            if !raw.is_null() || !invalid || cap.max_inline_data == 0 {
                // SAFETY: it was just made from these.
                return unsafe { Self::adopt(port, raw, attr.cap, cq, srq) };
            }
            cap.max_inline_data /= 2;
        }
    }

    /// Owns the pair that a call has just created, or reports that it failed.
    ///
    /// # Safety
    /// `raw` is null, or a pair on the port's device that uses only these queues.
    pub unsafe fn adopt(
        port: &Arc<Port>,
        raw: *mut sys::Qp,
        cap: sys::QpCap,
        cq: &Arc<Cq>,
        srq: Option<&Arc<Srq>>,
    ) -> Result<Self> {
        Ok(Self {
            raw: Owned::new(
                &port.device,
                "a queue pair",
                raw,
                port.device.verbs.destroy_qp,
            )?,
            cap,
            port: Arc::clone(port),
            _queues: (Arc::clone(cq), srq.cloned()),
        })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::Qp {
        self.raw.raw.as_ptr()
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair exists.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// Moves to a `sys::QPS_` state, with the attributes that `mask` names. The port and its
    /// partition are filled in.
    pub fn modify(&self, state: u32, mut attr: sys::QpAttr, mask: c_int) -> Result<()> {
        let (port, device) = (&self.port, &self.port.device);
        (attr.qp_state, attr.port_num, attr.pkey_index) = (state, port.number, port.pkey_index);
        // SAFETY: the pair exists.
        match unsafe { (device.verbs.modify_qp)(self.as_ptr(), &mut attr, mask | sys::QP_STATE) } {
            0 => Ok(()),
            code => {
                let action = format_args!("move a queue pair to state {state}");
                Err(device.error(action, io::Error::from_raw_os_error(code)))
            }
        }
    }

    /// Makes a datagram pair ready to send and receive, with [`QKEY`].
    pub fn start_datagrams(&self) -> Result<()> {
        let attr = sys::QpAttr {
            qkey: QKEY,
            ..Default::default()
        };
        self.modify(
            sys::QPS_INIT,
            attr,
            sys::QP_PKEY_INDEX | sys::QP_PORT | sys::QP_QKEY,
        )?;
        self.modify(sys::QPS_RTR, attr, 0)?;
        self.modify(sys::QPS_RTS, attr, sys::QP_SQ_PSN)
    }

    /// Every attribute of a reliable connection to `peer`.
    pub fn attributes(&self, peer: &Peer) -> sys::QpAttr {
        let atomics = match self.port.device.limits.atomic_cap {
            sys::ATOMIC_NONE => 0,
            _ => sys::ACCESS_REMOTE_ATOMIC,
        };
        sys::QpAttr {
            qp_access_flags: sys::ACCESS_REMOTE_READ | sys::ACCESS_REMOTE_WRITE | atomics,
            ah_attr: self.port.vector(&peer.path),
            path_mtu: peer.path.mtu.into(),
            dest_qp_num: peer.number,
            rq_psn: peer.receive_psn,
            sq_psn: peer.send_psn,
            max_dest_rd_atomic: peer.reads,
            max_rd_atomic: peer.reads,
            min_rnr_timer: peer.timers.rnr_timer,
            timeout: peer.timers.timeout,
            retry_cnt: peer.timers.retries,
            rnr_retry: peer.timers.rnr_retries,
            ..Default::default()
        }
    }

    /// Makes a reliable pair ready to send and receive. It may block while a neighbour's address is
    /// resolved.
    pub fn connect(&self, peer: &Peer) -> Result<()> {
        let attr = self.attributes(peer);
        let init = sys::QP_PKEY_INDEX | sys::QP_PORT | sys::QP_ACCESS_FLAGS;
        self.modify(sys::QPS_INIT, attr, init)?;
        let path = sys::QP_AV | sys::QP_PATH_MTU | sys::QP_DEST_QPN;
        let receiving = sys::QP_RQ_PSN | sys::QP_MAX_DEST_RD_ATOMIC | sys::QP_MIN_RNR_TIMER;
        self.modify(sys::QPS_RTR, attr, path | receiving)?;
        self.start_sending(attr)
    }

    /// Makes a reliable pair that is ready to receive ready to send.
    pub fn start_sending(&self, attr: sys::QpAttr) -> Result<()> {
        let retrying = sys::QP_TIMEOUT | sys::QP_RETRY_CNT | sys::QP_RNR_RETRY;
        self.modify(
            sys::QPS_RTS,
            attr,
            retrying | sys::QP_SQ_PSN | sys::QP_MAX_QP_RD_ATOMIC,
        )
    }

    /// Stops the pair, and flushes its requests.
    pub fn halt(&self) {
        // If even this fails, so has the device, and nothing runs any longer.
        let _ = self.modify(sys::QPS_ERR, sys::QpAttr::default(), 0);
    }
}

/// An address handle.
pub struct Ah {
    raw: Owned<sys::Ah>,
    _device: Arc<Device>,
}

impl Ah {
    /// May block while a neighbour's address is resolved.
    pub fn new(port: &Port, path: &Path) -> Result<Self> {
        let device = &port.device;
        // SAFETY: the domain exists.
        let raw = unsafe { (device.verbs.create_ah)(device.pd(), &mut port.vector(path)) };
        Ok(Self {
            raw: Owned::new(device, "an address handle", raw, device.verbs.destroy_ah)?,
            _device: Arc::clone(device),
        })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::Ah {
        self.raw.raw.as_ptr()
    }
}
