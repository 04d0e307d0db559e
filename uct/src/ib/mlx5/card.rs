//! Makes the card's objects through its provider, and takes over their rings.

// Calls libibverbs and libmlx5.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;

use ucs::config::Settings;
use ucs::{Error, Result, Status};

use super::config::Mlx5Config;
use super::rings::{self, CompletionRing, MAX_REQUEST, ReceiveList, SendRing, Vector};
use super::sys::{self as dv, Direct, Extension};
use crate::ib::device::Device;
use crate::ib::objects::{Ah, Cq, Qp, Srq};
use crate::ib::path::Path;
use crate::ib::port::Port;
use crate::ib::queue::Shape;
use crate::ib::sys;

/// The key that all DC targets of Ferrux share. Links are admitted by their handshake.
pub const DC_KEY: u64 = 0x0fe2_2c01_0fe2_2c01;

/// The provider, and how to use it.
#[derive(Clone)]
pub struct Options {
    library: Arc<Direct>,
    /// Messages of up to this many bytes arrive in their completions.
    rx_inline: usize,
    blue_flame: bool,
}

impl Options {
    pub fn load(settings: &Settings, rx_inline: usize) -> Result<Self> {
        let config: Mlx5Config = settings.read()?;
        if !rings::SUPPORTED {
            return Err(no_card("direct access is only for x86-64 and arm64"));
        }
        let library = Direct::load(&config.library, "UCX_MLX5_LIBRARY").map_err(no_card)?;
        Ok(Self {
            library: Arc::new(library),
            blue_flame: config.blue_flame,
            rx_inline,
        })
    }

    /// Whether the provider drives the port's card.
    pub fn check(&self, port: &Port) -> Result<()> {
        // SAFETY: the device is open.
        match unsafe { (self.library.is_supported)(port.device.calls().device) } {
            true => Ok(()),
            false => Err(no_card(format_args!("{} is of another kind", port.name))),
        }
    }
}

fn no_card(why: impl std::fmt::Display) -> Error {
    Error::new(
        Status::NoDevice,
        format!("no ConnectX card can be used: {why}"),
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Reliable,
    Datagrams,
    Initiator,
    Target,
}

/// A protection domain whose queue pairs share a doorbell register with nobody else. So posting
/// needs no lock.
struct ThreadDomain {
    pd: *mut sys::Pd,
    td: *mut c_void,
    dealloc_td: dv::DeallocTd,
    device: Arc<Device>,
}

// SAFETY: it only keeps the two objects alive, and any thread may create queue pairs with them.
unsafe impl Send for ThreadDomain {}
// SAFETY: the same.
unsafe impl Sync for ThreadDomain {}

impl ThreadDomain {
    fn new(device: &Arc<Device>) -> Result<Self> {
        let context = device.context();
        let extension = context.cast::<Extension>().wrapping_sub(1);
        // SAFETY: an mlx5 context has an extension, whose last field tells how far it reaches.
        let calls = unsafe {
            let reach = extension
                .byte_add(offset_of!(Extension, sz))
                .cast::<usize>()
                .read();
            let enough = reach >= size_of::<Extension>() + size_of::<sys::Context>();
            enough.then(|| extension.read())
        };
        let calls =
            calls.and_then(|it| Some((it.alloc_td?, it.dealloc_td?, it.alloc_parent_domain?)));
        let (alloc_td, dealloc_td, alloc_parent) =
            calls.ok_or_else(|| unknown(device, "context"))?;
        // SAFETY: the device is open, and each call takes what the one before returned.
        unsafe {
            let td = alloc_td(context, &mut 0);
            if td.is_null() {
                let cause = std::io::Error::last_os_error();
                // Without write-combining there are only plain doorbells, which threads may share.
                if cause.raw_os_error() == Some(libc::EOPNOTSUPP) {
                    return Ok(Self {
                        pd: device.pd(),
                        td,
                        dealloc_td,
                        device: Arc::clone(device),
                    });
                }
                // As with any shortage, the worker does without this transport.
                let why = device.error("get a doorbell register for one more worker", cause);
                return Err(Error::new(Status::NoMemory, why.to_string()));
            }
            let mut attr = dv::ParentAttr {
                pd: device.pd(),
                td,
                ..Default::default()
            };
            let pd = alloc_parent(context, &mut attr);
            let domain = Self {
                pd,
                td,
                dealloc_td,
                device: Arc::clone(device),
            };
            if pd.is_null() {
                return Err(device.last_error("create a thread's protection domain"));
            }
            Ok(domain)
        }
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        if self.td.is_null() {
            return;
        }
        // SAFETY: each queue pair keeps the domain alive.
        unsafe {
            if !self.pd.is_null() {
                (self.device.verbs.dealloc_pd)(self.pd);
            }
            (self.dealloc_td)(self.td);
        }
    }
}

fn unknown(device: &Device, what: &str) -> Error {
    let message = format!(
        "libmlx5 gave {} a {what} of an unknown form; use rc_verbs or ud_verbs",
        device.name
    );
    Error::new(Status::Unsupported, message)
}

/// A queue pair, with the domain that it needs.
pub struct DirectQp {
    pub qp: Qp,
    _domain: Arc<ThreadDomain>,
}

/// What all queue pairs of one interface share. Any thread may make more of them.
pub struct Card {
    pub port: Arc<Port>,
    pub cq: Arc<Cq>,
    srq: Arc<Srq>,
    domain: Arc<ThreadDomain>,
    options: Options,
}

impl Card {
    /// The rings must not outlive the card.
    pub fn open(
        port: &Arc<Port>,
        shape: Shape,
        options: &Options,
    ) -> Result<(Self, CompletionRing, ReceiveList)> {
        let device = &port.device;
        let mut more = dv::DirectCqAttr {
            comp_mask: dv::CQ_INIT_ATTR_MASK_CQE_SIZE,
            cqe_size: if options.rx_inline > 32 { 128 } else { 64 },
            ..Default::default()
        };
        let create = |channel| {
            let cqe = (shape.receives + shape.completions) as u32;
            let mut attr = dv::CqInitAttrEx {
                cqe,
                channel,
                ..Default::default()
            };
            // SAFETY: the device and the channel are open.
            unsafe { (options.library.create_cq)(device.context(), &mut attr, &mut more) }
        };
        let card = Self {
            // SAFETY: the queue is made on that device, with that channel.
            cq: unsafe { Cq::made_by(device, create) }?,
            srq: Srq::new(device, shape.receives)?,
            domain: Arc::new(ThreadDomain::new(device)?),
            port: Arc::clone(port),
            options: options.clone(),
        };
        let completions = card.view(dv::OBJ_CQ, |it| &mut it.cq, card.cq.as_ptr())?;
        let receives = card.view(dv::OBJ_SRQ, |it| &mut it.srq, card.srq.as_ptr())?;
        // SAFETY: both queues are new, and only their rings will use them.
        let rings = unsafe { CompletionRing::new(completions).zip(ReceiveList::new(&receives)) };
        let (completions, receives) = rings.ok_or_else(|| unknown(device, "queue"))?;
        Ok((card, completions, receives))
    }

    /// Asks the provider to describe an object. `V` must be the view of its `kind`.
    fn view<T, V: Default>(
        &self,
        kind: u64,
        entry: fn(&mut dv::Objects) -> &mut dv::Query,
        object: *mut T,
    ) -> Result<V> {
        let (mut objects, mut view) = (dv::Objects::default(), V::default());
        *entry(&mut objects) = [object.cast(), (&raw mut view).cast()];
        // SAFETY: the object exists, and the zeroed view asks for no optional field.
        match unsafe { (self.options.library.init_obj)(&mut objects, kind) } {
            0 => Ok(view),
            _ => Err(unknown(&self.port.device, "queue")),
        }
    }

    /// `sends` is in the provider's terms, which allow less than 256 bytes for some requests.
    pub fn queue_pair(&self, kind: Kind, sends: usize) -> Result<DirectQp> {
        let receives = kind != Kind::Initiator;
        let mut attr = dv::QpInitAttrEx {
            send_cq: self.cq.as_ptr(),
            recv_cq: self.cq.as_ptr(),
            srq: if receives {
                self.srq.as_ptr()
            } else {
                ptr::null_mut()
            },
            cap: sys::QpCap {
                max_send_wr: sends as u32,
                max_send_sge: (sends > 0).into(),
                ..Default::default()
            },
            qp_type: match kind {
                Kind::Reliable => sys::QPT_RC,
                Kind::Datagrams => sys::QPT_UD,
                Kind::Initiator | Kind::Target => sys::QPT_DRIVER,
            },
            comp_mask: dv::QP_INIT_ATTR_PD,
            // A target has no doorbell, and the provider does not count it as the domain's.
            pd: if kind == Kind::Target {
                self.port.device.pd()
            } else {
                self.domain.pd
            },
            ..Default::default()
        };
        let mut more = dv::DirectQpAttr::default();
        (more.comp_mask, more.dc_type, more.access_key) = match kind {
            Kind::Reliable | Kind::Datagrams => (0, 0, 0),
            Kind::Initiator => (dv::QP_INIT_ATTR_MASK_DC, dv::DCTYPE_DCI, 0),
            Kind::Target => (dv::QP_INIT_ATTR_MASK_DC, dv::DCTYPE_DCT, DC_KEY),
        };
        // Only messages ever come inside completions, and they are bound for host memory. The
        // answers to reads and atomics would need a further flag, or `sq_sig_all`. They never do,
        // so the CPU has nothing to copy into a caller's buffer, which may be on a GPU.
        if !receives || self.options.rx_inline == 0 {
            more.comp_mask |= dv::QP_INIT_ATTR_MASK_QP_CREATE_FLAGS;
            more.create_flags = dv::QP_CREATE_DISABLE_SCATTER_TO_CQE;
        }
        // SAFETY: the pair is made from the card's domain and queues, which the result keeps.
        let qp = unsafe {
            let raw =
                (self.options.library.create_qp)(self.port.device.context(), &mut attr, &mut more);
            Qp::adopt(&self.port, raw, attr.cap, &self.cq, Some(&self.srq))?
        };
        Ok(DirectQp {
            qp,
            _domain: Arc::clone(&self.domain),
        })
    }

    /// A queue pair that holds `sends` requests of any length, and its ring, which must not
    /// outlive it. Only one thread at a time may post to the rings of a card.
    pub fn sender(&self, kind: Kind, sends: usize) -> Result<(SendRing, DirectQp)> {
        // The provider allows at least this much for a request.
        let least = if kind == Kind::Datagrams {
            128
        } else {
            MAX_REQUEST
        };
        let mut asked = sends * MAX_REQUEST / least;
        // Should a release allow less, one block is the least possible.
        while asked <= 4 * sends {
            let pair = self.queue_pair(kind, asked)?;
            let view = self.view(dv::OBJ_QP, |it| &mut it.qp, pair.qp.as_ptr())?;
            // SAFETY: the pair is new, and its register is the thread domain's.
            match unsafe { SendRing::new(&view, pair.qp.number(), self.options.blue_flame) } {
                Some(ring) if ring.capacity() >= sends => return Ok((ring, pair)),
                _ => asked *= 2,
            }
        }
        Err(unknown(&self.port.device, "send queue"))
    }

    /// The way to a port. It may block while a neighbour's address is resolved.
    pub fn vector(&self, path: &Path) -> Result<Vector> {
        // To this card, a handle is nothing but these bytes.
        let handle = Ah::new(&self.port, path)?;
        let view: dv::AhView = self.view(dv::OBJ_AH, |it| &mut it.ah, handle.as_ptr())?;
        // SAFETY: the vector lies in the handle.
        Ok(Vector::new(unsafe { view.av.read() }))
    }
}
