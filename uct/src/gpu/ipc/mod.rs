//! The transport that reads and writes the device memory of other processes on this host.

// Implements the interface's unsafe methods.
#![allow(unsafe_code)]

mod cache;
mod key;
mod lender;
mod mapping;

use std::hash::{BuildHasher, RandomState};
use std::process;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use ucs::slab::Slab;
use ucs::{Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::cache::{Cache, Limits};
use self::key::{Exports, Key};
pub use self::mapping::Mapping;
use super::Vendor;
use super::config::GpuConfig;
use super::copier::{Copier, Direction, Job, Remote, filled};
use super::device::Gpu;
use super::extent::Extent;
use super::region::Region;
use super::self_test::Feature;
use crate::host::Host;
use crate::{
    Activity, Attr, Caps, Cost, Iface, IfaceEnv, Link, MemoryDomain, MemoryType, MemoryTypes, Rest,
    Scope, Sent, Sink, Transfer,
};

const COST: Cost = Cost {
    overhead: 2.5e-6,
    latency: 5e-6,
    bandwidth: 1e12,
};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Address {
    host: Host,
    /// Random, since process ids repeat across containers.
    process: u64,
}

impl Address {
    fn own() -> Result<Self> {
        static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Ok(Self {
            host: Host::this()?,
            // A forked child has the same seed.
            process: SEED.hash_one(process::id()),
        })
    }
}

pub fn open(vendor: &'static Vendor, config: &GpuConfig) -> Result<Arc<dyn MemoryDomain>> {
    let (gpu, address) = (Gpu::load(vendor, config)?, Address::own()?);
    let limits = Limits {
        regions: config.max_regions.get(),
        bytes: config.max_size.bytes(),
    };
    Ok(Arc::new(Domain {
        gpu,
        address,
        exports: Exports::new(gpu, address.process),
        mappings: Mutex::new(Cache::new(limits)),
    }))
}

struct Domain {
    gpu: &'static Gpu,
    address: Address,
    exports: Exports,
    mappings: Mutex<Cache>,
}

impl MemoryDomain for Domain {
    fn devices(&self) -> Vec<String> {
        vec![self.gpu.vendor.name.into()]
    }

    fn open_iface(self: Arc<Self>, _env: IfaceEnv) -> Result<Box<dyn Iface>> {
        Ok(Box::new(IpcIface {
            domain: self,
            processes: Slab::new(),
            copier: Copier::default(),
        }))
    }

    fn export(&self, address: usize, len: usize, key: &mut Vec<u8>) -> Result<(), Status> {
        key.extend_from_slice(self.exports.key(address, len)?.as_bytes());
        Ok(())
    }
}

struct IpcIface {
    domain: Arc<Domain>,
    /// The process at the far end of each link.
    processes: Slab<u64>,
    copier: Copier,
}

impl IpcIface {
    fn peer(&self, address: &[u8]) -> Result<u64> {
        let peer = Address::read_from_bytes(address).map_err(|_| Status::InvalidAddress)?;
        self.domain.address.host.check_same(peer.host)?;
        Ok(peer.process)
    }

    fn key(&self, link: Link, bytes: &[u8]) -> Result<Key, Status> {
        let process = *self.processes.get(link).ok_or(Status::Closed)?;
        let key = Key::read_from_bytes(bytes).ok();
        key.filter(|key| key.process == process)
            .ok_or(Status::InvalidKey)
    }

    /// # Safety
    /// As for [`Iface::get`] or [`Iface::put`].
    unsafe fn transfer(
        &mut self,
        link: Link,
        direction: Direction,
        transfer: Transfer<'_>,
    ) -> Result<Sent, Status> {
        self.processes.get(link).ok_or(Status::Closed)?;
        let Some(first) = filled(&transfer).next() else {
            return Ok(Sent::Done);
        };
        let (gpu, key) = (self.domain.gpu, self.key(link, transfer.key)?);
        let local = Region::of(gpu, first.local);
        let device = match local.kind.is_host() {
            true => gpu.usual_device(Some(&key.gpu))?,
            false => gpu.device(local.ordinal)?,
        };
        (device.offers(Feature::Ipc)).or(Err(Status::Unsupported))?;
        let mut blocks = filled(&transfer);
        let (inside, remote) = if key.process == self.domain.address.process {
            // The driver does not map a process's own memory.
            let extent = Extent::of(gpu, key.whole.start as usize, key.whole.len as usize);
            let extent = extent.ok().filter(|it| it.whole.id == key.whole.id);
            let Extent { region, whole, .. } = extent.ok_or(Status::InvalidKey)?;
            let inside = blocks.all(|block| whole.holds(block.remote, block.len));
            (inside, Remote::Here(region))
        } else {
            let mapping = self.domain.mappings.lock().get(device, &key)?;
            let inside = blocks.all(|block| mapping.holds(block.remote, block.len));
            (inside, Remote::Mapped(mapping))
        };
        if !inside {
            return Err(Status::OutOfRange);
        }
        let job = Job {
            direction,
            transfer,
            device,
            local,
            remote,
        };
        // SAFETY: the caller's promise for the local blocks; the remote ones were checked above.
        unsafe { self.copier.start(job) }
    }
}

impl Iface for IpcIface {
    /// Only within this process do addresses reach memory with no handle from its owner.
    fn process(&self, link: Link) -> Option<u32> {
        (*self.processes.get(link)? == self.domain.address.process).then(process::id)
    }

    fn attr(&self) -> Attr {
        let vendor = self.domain.gpu.vendor;
        Attr {
            caps: Caps::ONE_SIDED,
            scope: Scope::Host,
            max_whole: 0,
            remote_memory: MemoryTypes::NONE.with(vendor.device_memory),
            local_memory: vendor.memory_types().with(MemoryType::Host),
            cost: COST,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.domain.address.as_bytes().into()
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        self.peer(address).map(|_| COST)
    }

    fn connect(&mut self, address: &[u8], _token: u64) -> Result<Link> {
        let process = self.peer(address)?;
        Ok(self.processes.insert(process))
    }

    fn close(&mut self, link: Link) {
        if let Some(process) = self.processes.remove(link) {
            self.domain.mappings.lock().forget(process);
        }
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

    /// A GPU runs one process at a time, and switching takes as long as fifteen small copies. So
    /// of two processes on one GPU, the one with the lower identity issues them all.
    fn defers_to_peer(&self, link: Link, key: &[u8], local: usize) -> bool {
        let Domain { gpu, address, .. } = &*self.domain;
        self.key(link, key).is_ok_and(|key| {
            key.process < address.process && {
                let local = Extent::of(gpu, local, 1).ok().filter(|it| it.shareable);
                let device = local.map(|it| gpu.device(it.region.ordinal));
                matches!(device, Some(Ok(device)) if device.uuid == key.gpu)
            }
        })
    }
}

impl Drop for IpcIface {
    fn drop(&mut self) {
        let mut mappings = self.domain.mappings.lock();
        for (_, &process) in self.processes.iter() {
            mappings.forget(process);
        }
    }
}
