//! Owners of librdmacm's event channels and identifiers, in the port space of SIDR.

// Calls librdmacm.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrArg;
use ucs::{Error, Result, Status};

use crate::ib::device::text;
use crate::ib::sys::TRANSPORT_IB;
use crate::ib::sys::rdmacm::{self as sys, RdmaCm, SIDR_REQUEST_DATA};

/// The private data of a request or a reply, padded with zeros.
pub type Data = [u8; SIDR_REQUEST_DATA];

pub struct Channel {
    raw: NonNull<sys::Channel>,
    calls: Arc<RdmaCm>,
}

// SAFETY: librdmacm lets any thread use any object. Calls that share an identifier's state,
// taking events among them, are made under the lock of the one exchange that owns the channel.
unsafe impl Send for Channel {}
// SAFETY: the same.
unsafe impl Sync for Channel {}

/// What happened to an identifier.
pub enum Event {
    /// A listener got a request, which the new identifier answers.
    Request(Id, Data),
    AddressResolved,
    RouteResolved,
    /// A request was accepted.
    Reply(Data),
    /// The peer's host has no listener for a request.
    Refused,
    /// Anything else, after which a request goes no further.
    Failed,
}

fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn milliseconds(time: Duration) -> c_int {
    time.as_millis().clamp(1, c_int::MAX as u128) as c_int
}

impl Channel {
    pub fn new(calls: &Arc<RdmaCm>) -> Result<Arc<Self>> {
        // SAFETY: the call has no precondition.
        let Some(raw) = NonNull::new(unsafe { (calls.create_event_channel)() }) else {
            let cause = io::Error::last_os_error();
            let remedy = "check that the module rdma_ucm is loaded";
            let message = format!("cannot open /dev/infiniband/rdma_cm: {cause}; {remedy}");
            return Err(Error::new(Status::NoDevice, message));
        };
        let calls = Arc::clone(calls);
        let channel = Self { raw, calls };
        rustix::io::ioctl_fionbio(&channel, true)
            .map_err(|cause| Error::os("set up rdma_cm", cause))?;
        Ok(Arc::new(channel))
    }

    /// An identifier whose events carry `tag`.
    pub fn id(self: &Arc<Self>, tag: u64) -> io::Result<Id> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel exists, and the library never follows the tag.
        check(unsafe {
            (self.calls.create_id)(self.raw.as_ptr(), &mut raw, tag as usize, sys::PS_UDP)
        })?;
        let channel = Arc::clone(self);
        Ok(Id { raw, channel })
    }

    /// The next event, and the tag of its identifier or, for a request, of the listener.
    pub fn next(self: &Arc<Self>) -> Option<(u64, Event)> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel exists and does not block. The event, its identifiers and its data
        // last until it is acknowledged, and the identifier of a request is ours to destroy.
        unsafe {
            check((self.calls.get_cm_event)(self.raw.as_ptr(), &mut raw)).ok()?;
            let event = raw.read();
            let data = || {
                let mut data = [0; SIDR_REQUEST_DATA];
                if !event.private_data.is_null() {
                    let len = data.len().min(event.private_data_len.into());
                    data[..len]
                        .copy_from_slice(std::slice::from_raw_parts(event.private_data, len));
                }
                data
            };
            let mut owner = event.id;
            let kind = match event.event {
                sys::CM_EVENT_CONNECT_REQUEST => {
                    owner = event.listen_id;
                    let (raw, channel) = (event.id, Arc::clone(self));
                    Event::Request(Id { raw, channel }, data())
                }
                sys::CM_EVENT_ADDR_RESOLVED => Event::AddressResolved,
                sys::CM_EVENT_ROUTE_RESOLVED => Event::RouteResolved,
                sys::CM_EVENT_ESTABLISHED => Event::Reply(data()),
                sys::CM_EVENT_UNREACHABLE if event.status == sys::SIDR_UNSUPPORTED => {
                    Event::Refused
                }
                _ => Event::Failed,
            };
            let tag = (*owner).context as u64;
            (self.calls.ack_cm_event)(raw);
            Some((tag, kind))
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: every identifier holds the channel, so none is left.
        unsafe { (self.calls.destroy_event_channel)(self.raw.as_ptr()) };
    }
}

/// A listener, or one request at either end.
pub struct Id {
    raw: *mut sys::Id,
    channel: Arc<Channel>,
}

// SAFETY: as for the channel.
unsafe impl Send for Id {}

impl Id {
    pub fn bind(&mut self, address: SocketAddr) -> io::Result<()> {
        // SAFETY: the identifier exists, and the address is as long as its family calls for.
        check(unsafe { (self.channel.calls.bind_addr)(self.raw, address.as_any().as_ptr().cast()) })
    }

    pub fn listen(&mut self, backlog: c_int) -> io::Result<()> {
        // SAFETY: the identifier exists.
        check(unsafe { (self.channel.calls.listen)(self.raw, backlog) })
    }

    pub fn resolve_address(
        &mut self,
        from: IpAddr,
        to: SocketAddr,
        limit: Duration,
    ) -> io::Result<()> {
        let (from, to) = (SocketAddr::new(from, 0).as_any(), to.as_any());
        let resolve = self.channel.calls.resolve_addr;
        // SAFETY: as for `bind`.
        check(unsafe {
            resolve(
                self.raw,
                from.as_ptr().cast(),
                to.as_ptr().cast(),
                milliseconds(limit),
            )
        })
    }

    pub fn resolve_route(&mut self, limit: Duration) -> io::Result<()> {
        // SAFETY: the identifier exists.
        check(unsafe { (self.channel.calls.resolve_route)(self.raw, milliseconds(limit)) })
    }

    /// Sends the request.
    pub fn request(&mut self, data: &Data) -> io::Result<()> {
        // SAFETY: the identifier exists, and the call copies the data.
        check(unsafe { (self.channel.calls.connect)(self.raw, &mut parameters(data)) })
    }

    /// Accepts the request, with at most 136 bytes.
    pub fn reply(self, data: &[u8]) -> io::Result<()> {
        // SAFETY: as above.
        check(unsafe { (self.channel.calls.accept)(self.raw, &mut parameters(data)) })
    }

    /// Its local and remote socket addresses, as far as it has them.
    pub fn addresses(&self) -> [Option<SocketAddr>; 2] {
        // SAFETY: the identifier exists, and each address is a whole `sockaddr_storage`.
        unsafe {
            [&(*self.raw).local, &(*self.raw).remote].map(|storage| {
                let any =
                    SocketAddrAny::read(ptr::from_ref(storage).cast(), size_of_val(storage) as _);
                any.try_into().ok()
            })
        }
    }

    /// The device and port that it is bound to, unless that is none or cannot do SIDR.
    pub fn port(&self) -> Option<(String, u8)> {
        // SAFETY: the identifier exists, and keeps its device open.
        let (id, device) = unsafe { (&*self.raw, (*self.raw).verbs.as_ref()?.device.as_ref()?) };
        (device.transport_type == TRANSPORT_IB).then(|| (text(&device.name), id.port_num))
    }
}

fn parameters(data: &[u8]) -> sys::ConnParam {
    sys::ConnParam {
        private_data: data.as_ptr(),
        private_data_len: data.len() as u8,
        ..Default::default()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: it is not used again, and its events have been acknowledged.
        unsafe { (self.channel.calls.destroy_id)(self.raw) };
    }
}
