//! The transport that owns a vendor's memory types, and copies them inside the process.

// Implements the traits' unsafe methods.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::slab::Slab;
use ucs::{Error, Result, Status};

use super::copier::{Copier, Direction, Job, Remote, filled};
use super::device::Gpu;
use super::memory::{self, Memory, Pin};
use super::region::{Kind, Region};
use crate::{
    Activity, Allocation, Attr, Caps, Cost, Iface, IfaceEnv, Link, MemoryDomain, MemoryType,
    MemoryTypes, Rest, Scope, Sent, Sink, Transfer,
};

/// Between pinned memory and a device.
const ACROSS_THE_BUS: Cost = Cost {
    overhead: 3e-6,
    latency: 5e-6,
    bandwidth: 25e9,
};
/// Below `ipc`'s, which needs a key.
const ON_THE_DEVICE: Cost = Cost {
    overhead: 2e-6,
    latency: 5e-6,
    bandwidth: 1e12,
};

pub struct Domain {
    gpu: &'static Gpu,
}

impl Domain {
    pub fn new(gpu: &'static Gpu) -> Self {
        Self { gpu }
    }
}

impl MemoryDomain for Domain {
    fn devices(&self) -> Vec<String> {
        // Listing the cards would initialize the driver.
        vec![self.gpu.vendor.name.into()]
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        Ok(Box::new(CopyIface {
            gpu: self.gpu,
            worker: env.worker,
            links: Slab::new(),
            copier: Copier::default(),
        }))
    }

    fn device_memory(&self) -> MemoryTypes {
        self.gpu.vendor.memory_types()
    }

    fn classify(&self, address: usize) -> Option<MemoryType> {
        match Kind::of(self.gpu, address) {
            Kind::Device => Some(self.gpu.vendor.device_memory),
            Kind::Managed => Some(self.gpu.vendor.managed_memory),
            Kind::Pageable | Kind::Pinned => None,
        }
    }

    fn allocate(&self, memory: MemoryType, len: usize) -> Result<Box<dyn Allocation>> {
        let Gpu { vendor, driver, .. } = self.gpu;
        let kind = match memory {
            MemoryType::Host => Kind::Pinned,
            _ if memory == vendor.device_memory => Kind::Device,
            _ if memory == vendor.managed_memory => Kind::Managed,
            _ => return Err(Status::Unsupported.into()),
        };
        let device = self.gpu.usual_device(None);
        match device.and_then(|device| Memory::new(device, kind, len)) {
            Ok(memory) => Ok(Box::new(memory)),
            Err(code) => {
                let action = format_args!("allocate {len} bytes of {memory} memory");
                Err(driver.error(action, code))
            }
        }
    }

    unsafe fn pin(&self, address: usize, len: usize) -> Result<Box<dyn Send>> {
        let device = self.gpu.usual_device(None);
        // SAFETY: the caller's promise.
        match device.and_then(|device| unsafe { Pin::new(device, address, len) }) {
            Ok(pin) => Ok(Box::new(pin)),
            Err(code) => Err(self.gpu.driver.error(format_args!("pin {len} bytes"), code)),
        }
    }

    fn copy_cost(&self) -> Option<Cost> {
        Some(ACROSS_THE_BUS)
    }

    unsafe fn copy(&self, target: usize, source: usize, len: usize) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { memory::copy(self.gpu, target, source, len) }.map_err(|code| {
            ucs::warn!("{}", self.gpu.driver.error("copy GPU memory", code));
            code.into()
        })
    }
}

struct CopyIface {
    gpu: &'static Gpu,
    worker: u64,
    links: Slab<()>,
    copier: Copier,
}

impl CopyIface {
    /// # Safety
    /// As for [`Iface::get`] or [`Iface::put`].
    unsafe fn transfer(
        &mut self,
        link: Link,
        direction: Direction,
        transfer: Transfer<'_>,
    ) -> Result<Sent, Status> {
        self.links.get(link).ok_or(Status::Closed)?;
        let Some(first) = filled(&transfer).next() else {
            return Ok(Sent::Done);
        };
        let remote = Region::of(self.gpu, first.remote as usize);
        if remote.kind.is_host() {
            return Err(Status::OutOfRange);
        }
        let job = Job {
            direction,
            transfer,
            device: self.gpu.device(remote.ordinal)?,
            local: Region::of(self.gpu, first.local),
            remote: Remote::Here(remote),
        };
        // SAFETY: the caller's promise, which covers the remote blocks in its own process.
        unsafe { self.copier.start(job) }
    }
}

impl Iface for CopyIface {
    fn attr(&self) -> Attr {
        let remote_memory = self.gpu.vendor.memory_types();
        Attr {
            caps: Caps::ONE_SIDED,
            scope: Scope::Worker,
            max_whole: 0,
            remote_memory,
            local_memory: remote_memory.with(MemoryType::Host),
            cost: ON_THE_DEVICE,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.worker.to_le_bytes().into()
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        match address.try_into().map(u64::from_le_bytes) {
            Ok(worker) if worker == self.worker => Ok(ON_THE_DEVICE),
            Ok(_) => Err(Error::new(
                Status::Unreachable,
                "the peer is another worker",
            )),
            Err(_) => Err(Status::InvalidAddress.into()),
        }
    }

    fn connect(&mut self, address: &[u8], _token: u64) -> Result<Link> {
        self.reach(address)?;
        Ok(self.links.insert(()))
    }

    fn close(&mut self, link: Link) {
        self.links.remove(link);
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> Activity {
        self.copier.progress(sink)
    }

    fn arm(&mut self) -> Rest {
        self.copier.rest()
    }

    unsafe fn get(&mut self, link: Link, transfer: Transfer<'_>) -> Result<Sent, Status> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(link, Direction::Get, transfer) }
    }

    unsafe fn put(&mut self, link: Link, transfer: Transfer<'_>) -> Result<Sent, Status> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(link, Direction::Put, transfer) }
    }
}
