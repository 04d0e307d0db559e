//! An opened device with its protection domain, and the memory registered there.

// Calls libibverbs.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::{fmt, io, process};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use ucs::{Error, Result, Status};

use super::place::Place;
use super::sys::{self, Verbs};
use crate::private::PrivateDevice;

/// The process, since a forked child cannot use its parent's devices, and the library's own device.
type Identity = (u32, usize);

/// What is open in this process, so that transports and contexts share it.
static OPEN: Mutex<Vec<(Identity, Weak<Device>)>> = Mutex::new(Vec::new());

pub struct Device {
    pub verbs: Arc<Verbs>,
    pub name: String,
    pub limits: sys::DeviceAttr,
    pub place: Place,
    /// Its directory in sysfs.
    pub directory: PathBuf,
    process: u32,
    context: NonNull<sys::Context>,
    pd: NonNull<sys::Pd>,
    private: Option<PrivateDevice>,
}

// SAFETY: libibverbs lets any thread use any object.
unsafe impl Send for Device {}
// SAFETY: the same.
unsafe impl Sync for Device {}

/// A C string in an array.
pub fn text(chars: &[c_char]) -> String {
    let bytes: Vec<u8> = chars.iter().map(|&char| char as u8).collect();
    let text = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
    text.to_string_lossy().into()
}

impl Device {
    /// Opens the devices whose names are `wanted`, except iWARP ones, which connect differently.
    pub fn open_all(verbs: &Arc<Verbs>, wanted: impl Fn(&str) -> bool) -> Vec<Result<Arc<Self>>> {
        let mut count = 0;
        // SAFETY: the call has no precondition.
        let Some(list) = NonNull::new(unsafe { (verbs.get_device_list)(&mut count) }) else {
            return Vec::new();
        };
        // SAFETY: the list holds `count` devices until it is freed.
        let listed = unsafe { std::slice::from_raw_parts(list.as_ptr(), count as usize) };
        let mut open = OPEN.lock();
        open.retain(|(_, device)| device.strong_count() > 0);
        let mut devices = Vec::new();
        for &raw in listed {
            // SAFETY: as above.
            let about = unsafe { &*raw };
            if about.transport_type != sys::TRANSPORT_IB || !wanted(&text(&about.name)) {
                continue;
            }
            let key = (process::id(), raw.addr());
            let known = open.iter().find(|(other, _)| *other == key);
            devices.push(match known.and_then(|(_, device)| device.upgrade()) {
                Some(device) => Ok(device),
                // SAFETY: the device is on the list.
                None => unsafe { Self::open(verbs, raw) }
                    .inspect(|device| open.push((key, Arc::downgrade(device)))),
            });
        }
        // SAFETY: opened devices outlive the list.
        unsafe { (verbs.free_device_list)(list.as_ptr()) };
        devices
    }

    /// # Safety
    /// `raw` must be on a list of devices that has not been freed.
    unsafe fn open(verbs: &Arc<Verbs>, raw: *mut sys::Device) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise. Each later call takes what an earlier one returned.
        unsafe {
            let (name, directory) = (text(&(*raw).name), text(&(*raw).ibdev_path));
            let failure = || {
                let cause = io::Error::last_os_error();
                let remedy = "check that /dev/infiniband is present and accessible";
                Error::new(
                    Status::NoDevice,
                    format!("cannot open {name}: {cause}; {remedy}"),
                )
            };
            let context = NonNull::new((verbs.open_device)(raw)).ok_or_else(failure)?;
            let mut limits = sys::DeviceAttr::default();
            let queried = (verbs.query_device)(context.as_ptr(), &mut limits) == 0;
            let pd = queried.then(|| NonNull::new((verbs.alloc_pd)(context.as_ptr())));
            let Some(pd) = pd.flatten() else {
                let failure = failure();
                (verbs.close_device)(context.as_ptr());
                return Err(failure);
            };
            let fd = context.as_ref().cmd_fd;
            let device = Self {
                private: (fd >= 0).then(|| PrivateDevice::new(fd)),
                verbs: Arc::clone(verbs),
                place: Place::of_device(format!("{directory}/device").as_ref()),
                directory: directory.into(),
                name,
                limits,
                process: process::id(),
                context,
                pd,
            };
            if let Some(events) = device.events() {
                let _ = rustix::io::ioctl_fionbio(events, true);
            }
            Ok(Arc::new(device))
        }
    }

    /// Whether this is a forked child, which must leave its parent's objects alone.
    pub fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    pub fn context(&self) -> *mut sys::Context {
        self.context.as_ptr()
    }

    pub fn pd(&self) -> *mut sys::Pd {
        self.pd.as_ptr()
    }

    /// A copy of the start of the context, for its table of calls.
    pub fn calls(&self) -> sys::Context {
        // SAFETY: these fields do not change while the device is open.
        unsafe { self.context.read() }
    }

    /// A failed call that left its reason in `errno`.
    pub fn last_error(&self, action: impl fmt::Display) -> Error {
        self.error(action, io::Error::last_os_error())
    }

    /// Displayed as "cannot `action` on the device: reason", and the remedy if there is one.
    pub fn error(&self, action: impl fmt::Display, cause: io::Error) -> Error {
        let short = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
        match getrlimit(Resource::Memlock).current.filter(|_| short) {
            Some(limit) => Error::new(
                Status::NoMemory,
                format!(
                    "cannot {action} on {}: {cause}; locked memory is limited to {} KiB, so raise \
                     that with `ulimit -l unlimited` (Docker: --ulimit memlock=-1)",
                    self.name,
                    limit >> 10
                ),
            ),
            None => match Error::os(format_args!("{action} on {}", self.name), cause) {
                // That status would blame the caller's settings.
                error if error.status() == Status::InvalidParam => {
                    Error::new(Status::Io, error.to_string())
                }
                error => error,
            },
        }
    }

    /// Readable while [`log_events`](Self::log_events) has something to report.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        let fd = self.calls().async_fd;
        // SAFETY: the context owns the descriptor.
        (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Logs what the device has announced. Links find out for themselves, as their requests fail.
    pub fn log_events(&self) {
        let mut event = sys::AsyncEvent::default();
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { (self.verbs.get_async_event)(self.context(), &mut event) } == 0 {
            let (name, port) = (&self.name, event.element as u8);
            match event.event_type {
                sys::EVENT_PORT_ERR => ucs::warn!("{name}:{port} is down"),
                sys::EVENT_PORT_ACTIVE => ucs::info!("{name}:{port} is up"),
                sys::EVENT_LID_CHANGE | sys::EVENT_PKEY_CHANGE | sys::EVENT_GID_CHANGE => {
                    ucs::info!("the addresses of {name}:{port} have changed");
                }
                kind @ (sys::EVENT_CQ_ERR | sys::EVENT_SRQ_ERR | sys::EVENT_DEVICE_FATAL) => {
                    ucs::error!("{name} has failed with event {kind}; see the kernel's log");
                }
                kind => ucs::debug!("{name} reports event {kind}"),
            }
            // SAFETY: the event was just taken.
            unsafe { (self.verbs.ack_async_event)(&mut event) };
        }
    }

    /// Registers host memory, or a GPU's if the kernel has a peer-memory driver for it. `access`
    /// holds `sys::ACCESS_` flags.
    ///
    /// # Safety
    /// Whoever learns a key can access the range's present pages, until the result is dropped.
    pub unsafe fn register(
        self: &Arc<Self>,
        address: usize,
        len: usize,
        access: u32,
    ) -> Result<Region> {
        let (verbs, plain) = (&self.verbs, access & !sys::ACCESS_RELAXED_ORDERING);
        // SAFETY: the caller's promise; the kernel checks that the range is mapped.
        let raw = unsafe {
            match verbs.reg_mr_iova2.filter(|_| plain != access) {
                Some(register) => register(self.pd(), address, len, address as u64, access),
                None => (verbs.reg_mr)(self.pd(), address, len, plain),
            }
        };
        self.region(raw, len)
    }

    /// Registers `len` bytes from `offset` in a DMA-BUF, to be named from `address` on. The two
    /// must agree within a page. The descriptor may be closed afterwards.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_dma_buf(
        self: &Arc<Self>,
        (buffer, offset): (BorrowedFd<'_>, u64),
        address: usize,
        len: usize,
        access: u32,
    ) -> Result<Region> {
        let old = || Error::new(Status::Unsupported, "DMA-BUF needs rdma-core 34 or later");
        let register = self.verbs.reg_dmabuf_mr.ok_or_else(old)?;
        let fd = buffer.as_raw_fd();
        // SAFETY: the caller's promise.
        let raw = unsafe { register(self.pd(), offset, len, address as u64, fd, access) };
        self.region(raw, len)
    }

    fn region(self: &Arc<Self>, raw: *mut sys::Mr, len: usize) -> Result<Region> {
        let failure = || self.last_error(format_args!("register {} KiB", len.div_ceil(1024)));
        let raw = NonNull::new(raw).ok_or_else(failure)?;
        // SAFETY: it was just made.
        let sys::Mr { lkey, rkey, .. } = unsafe { raw.read() };
        let device = Arc::clone(self);
        Ok(Region {
            lkey,
            rkey,
            raw,
            device,
        })
    }
}

/// Makes something that locks about `bytes` of memory, at the price of idle registrations.
pub fn insist<T>(bytes: usize, mut make: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match make() {
            Err(why) if why.status() == Status::NoMemory && ucs::rcache::make_room(bytes) => {}
            result => return result,
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        self.private = None;
        // SAFETY: every object in the domain holds the device, so none is left.
        unsafe {
            (self.verbs.dealloc_pd)(self.pd());
            (self.verbs.close_device)(self.context());
        }
    }
}

/// Registered memory.
pub struct Region {
    pub lkey: u32,
    pub rkey: u32,
    raw: NonNull<sys::Mr>,
    device: Arc<Device>,
}

// SAFETY: libibverbs lets any thread use any object.
unsafe impl Send for Region {}
// SAFETY: the same.
unsafe impl Sync for Region {}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            // SAFETY: it is registered, and not used again.
            unsafe { (self.device.verbs.dereg_mr)(self.raw.as_ptr()) };
        }
    }
}
