//! The transport that owns a vendor's memory types, and copies them inside the process.

// Implements the traits' unsafe methods.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use ucs::config::Ternary;
use ucs::{Error, Result, Status};

use super::config::GpuConfig;
use super::copier::{Copier, Direction, Job, Remote, filled};
use super::device::{Device, Gpu};
use super::extent::Extent;
use super::memory::{Memory, Pin, RunningCopy, copy_failed};
use super::own_links::OwnLinks;
use super::region::{Kind, Region};
use super::self_test::Feature;
use super::{Vendor, dmabuf};
use crate::{
    Activity, Allocation, Attr, Caps, Cost, DmaBuf, Iface, IfaceEnv, Link, MemoryDomain,
    MemoryType, MemoryTypes, Placement, Rest, Scope, Sent, Sink, Transfer,
};

/// Between pinned memory and a device.
pub const ACROSS_THE_BUS: Cost = Cost {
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

pub fn open(vendor: &'static Vendor, config: GpuConfig) -> Result<Arc<dyn MemoryDomain>> {
    let gpu = Gpu::load(vendor, &config)?;
    Ok(Arc::new(Domain { gpu, config }))
}

struct Domain {
    gpu: &'static Gpu,
    config: GpuConfig,
}

impl Domain {
    /// Where to do `action`, which no pointer ties to a device.
    fn device(&self, action: std::fmt::Arguments<'_>) -> Result<&'static Device> {
        let failed = |code| self.gpu.driver.error(action, code);
        let device = match &self.config.device.0 {
            Some(name) => self.gpu.named_device(name)?,
            None => self.gpu.usual_device(None).map_err(failed)?,
        };
        device.offers(Feature::Memory).map(|()| device)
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
            links: OwnLinks::new(env.worker),
            copier: Copier::default(),
        }))
    }

    fn device_memory(&self) -> MemoryTypes {
        self.gpu.vendor.memory_types()
    }

    fn classify(&self, address: usize) -> Option<MemoryType> {
        let vendor = self.gpu.vendor;
        match self.gpu.classifies().then(|| Kind::of(self.gpu, address))? {
            Kind::Device => Some(vendor.device_memory),
            Kind::Managed => vendor.managed_memory.or(Some(vendor.device_memory)),
            Kind::Pageable | Kind::Pinned => None,
        }
    }

    fn locate(&self, range: Range<usize>) -> Option<Placement> {
        let Extent { region, whole, .. } = Extent::of(self.gpu, range.start, range.len()).ok()?;
        let device = self.gpu.device(region.ordinal).ok()?;
        Some(Placement {
            id: device.offers(Feature::Identity).is_ok().then_some(whole.id),
            bounds: whole.addresses(),
            bus_id: device.bus_id,
        })
    }

    fn requires_dmabuf(&self) -> bool {
        self.config.dmabuf == Ternary::Yes
    }

    fn export_dmabuf(&self, range: Range<usize>) -> Result<DmaBuf> {
        if self.config.dmabuf == Ternary::No {
            let message = format!("{} is off", self.gpu.vendor.setting("COPY_DMABUF"));
            return Err(Error::new(Status::Unsupported, message));
        }
        dmabuf::export(self.gpu, range, self.config.pcie_mapping)
    }

    fn allocate(&self, memory: MemoryType, len: usize) -> Result<Box<dyn Allocation>> {
        let Gpu { vendor, driver, .. } = self.gpu;
        let kind = match memory {
            MemoryType::Host => Kind::Pinned,
            _ if memory == vendor.device_memory => Kind::Device,
            _ if Some(memory) == vendor.managed_memory => Kind::Managed,
            _ => return Err(Status::Unsupported.into()),
        };
        let action = format_args!("allocate {len} bytes of {memory} memory");
        match Memory::new(self.device(action)?, kind, len) {
            Ok(memory) => Ok(Box::new(memory)),
            Err(code) => Err(driver.error(action, code)),
        }
    }

    unsafe fn pin(&self, address: usize, len: usize) -> Result<Box<dyn Send>> {
        let action = format_args!("pin {len} bytes");
        // SAFETY: the caller's promise.
        match unsafe { Pin::new(self.device(action)?, address, len) } {
            Ok(pin) => Ok(Box::new(pin)),
            Err(code) => Err(self.gpu.driver.error(action, code)),
        }
    }

    fn copy_cost(&self) -> Option<Cost> {
        Some(ACROSS_THE_BUS)
    }

    unsafe fn copy(&self, target: usize, source: usize, len: usize) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { self.start_copy(target, source, len) }?.wait()
    }

    unsafe fn start_copy(
        &self,
        target: usize,
        source: usize,
        len: usize,
    ) -> Result<RunningCopy, Status> {
        // SAFETY: the caller's promise.
        unsafe { RunningCopy::start(self.gpu, target, source, len) }
            .map_err(|code| copy_failed(self.gpu, code))
    }
}

struct CopyIface {
    gpu: &'static Gpu,
    links: OwnLinks,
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
        self.links.check(link)?;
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
    fn process(&self, _link: Link) -> Option<u32> {
        Some(self.links.process)
    }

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
        self.links.address()
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        self.links.reach(address).map(|()| ON_THE_DEVICE)
    }

    fn connect(&mut self, address: &[u8], _token: u64) -> Result<Link> {
        self.links.connect(address)
    }

    fn close(&mut self, link: Link) {
        self.links.close(link);
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> Activity {
        self.copier.progress(sink)
    }

    fn is_dormant(&self) -> bool {
        self.copier.rest() == Rest::Idle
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
