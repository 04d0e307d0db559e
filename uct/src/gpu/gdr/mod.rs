//! `gdr_copy`: the CPU copies small pieces of CUDA memory itself, through gdrcopy's mapping of the
//! GPU's PCI window. That starts several times sooner than the driver's copy, and reads slowly.

// Implements the traits' unsafe methods.
#![allow(unsafe_code)]

mod library;

use std::sync::Arc;

use ucs::config::{Settings, Table, Ternary};
use ucs::rcache::{self, Cache};
use ucs::{Result, Status};

use self::library::{Gdr, PAGE, Window};
use super::copier::{Direction, filled};
use super::copy::ACROSS_THE_BUS;
use super::cuda;
use super::device::Gpu;
use super::extent::Extent;
use super::own_links::OwnLinks;
use super::region::Kind;
use crate::{
    Attr, Caps, Component, Cost, Evidence, Iface, IfaceEnv, Link, MemoryDomain, MemoryType,
    MemoryTypes, Scope, Sent, Shortcut, Transfer,
};

/// Typical of PCIe: a write is posted, and each read waits for its answer.
const WRITE: Cost = Cost {
    overhead: 0.4e-6,
    latency: 0.0,
    bandwidth: 7e9,
};
const READ: Cost = Cost {
    overhead: 1.4e-6,
    latency: 0.0,
    bandwidth: 250e6,
};

ucs::config_table! {
    /// gdrcopy
    struct Config {
        prefix: "GDR_COPY_",
        // Some GPUs have only 256 MiB of PCI window, for every process and network card.
        parent: cache: rcache::Config { RCACHE_ADDR_ALIGN = "64k", RCACHE_MAX_SIZE = "32m" },
        /// The name or path of libgdrapi.
        LIBRARY => library: String = "libgdrapi.so.2",
    }
}

/// The transport's line in the registry.
pub static COMPONENT: Component = Component {
    name: "gdr_copy",
    aliases: &["cuda"],
    sockets: false,
    evidence: Evidence::StandIn("a library in gdrcopy's place; no gdrdrv module"),
    tables: &[Config::INFO],
    open,
};

fn open(settings: &Settings) -> Result<Arc<dyn MemoryDomain>> {
    let Config { cache, library } = settings.read()?;
    let windows = Cache::unwatched(&cache)?;
    // Without the cache, each copy pays for its own window.
    let each = match cache.mode {
        Ternary::No => cache.overhead.seconds() + cache.growth.seconds() * PAGE as f64,
        _ => 0.0,
    };
    let [read, write] = [READ, WRITE].map(|cost| Cost {
        overhead: cost.overhead + each,
        ..cost
    });
    Ok(Arc::new(Domain {
        gpu: Gpu::load(&cuda::VENDOR, &settings.read::<cuda::Config>()?.gpu)?,
        gdr: Gdr::open(&library)?,
        windows,
        read,
        write,
    }))
}

/// The size from which the driver's copy is the faster.
fn break_even(cost: Cost) -> usize {
    let lead = ACROSS_THE_BUS.overhead + ACROSS_THE_BUS.latency - cost.overhead;
    (lead / (cost.bandwidth.recip() - ACROSS_THE_BUS.bandwidth.recip())) as usize
}

struct Domain {
    gpu: &'static Gpu,
    gdr: Arc<Gdr>,
    /// Refusals are kept too, so that each is asked for once.
    windows: Cache<Option<Window>>,
    read: Cost,
    write: Cost,
}

impl Domain {
    /// # Safety
    /// Both ranges must be usable in this direction, and `host` be host memory.
    unsafe fn copy_between(
        &self,
        direction: Direction,
        device: usize,
        host: usize,
        len: usize,
    ) -> Result<(), Status> {
        let Extent { region, whole, .. } = Extent::of(self.gpu, device, len).or(Err(Status::Io))?;
        let bounds = whole.addresses();
        let memory = rcache::Memory::Device {
            id: whole.id,
            bounds,
        };
        let entry = self.windows.get(device..device + len, memory, |range| {
            // Opening the device makes the program's blocking copies end before they return.
            let _entered = self
                .gpu
                .device(region.ordinal)
                .and_then(|_| region.enter(self.gpu))?;
            let note = |why: &_| ucs::debug!("gdr_copy leaves memory to the driver: {why}");
            Ok(Window::open(&self.gdr, range).inspect_err(note).ok())
        })?;
        // SAFETY: the caller's promise.
        let copied = Option::as_ref(&entry).is_some_and(|window| unsafe {
            match direction {
                Direction::Get => window.read(device, host, len),
                Direction::Put => window.write(device, host, len),
            }
        });
        copied.then_some(()).ok_or(Status::Io)
    }
}

impl MemoryDomain for Domain {
    fn devices(&self) -> Vec<String> {
        vec![self.gpu.vendor.name.into()]
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        Ok(Box::new(GdrIface {
            links: OwnLinks::new(env.worker),
            domain: self,
        }))
    }

    fn shortcut(&self) -> Option<Shortcut> {
        let (read, write) = (self.read, self.write);
        let shortcut = Shortcut {
            memory: MemoryType::Cuda,
            longest: break_even(write),
            out_and_in: Cost {
                overhead: read.overhead + write.overhead,
                latency: 0.0,
                bandwidth: (read.bandwidth.recip() + write.bandwidth.recip()).recip(),
            },
        };
        (shortcut.longest > 0).then_some(shortcut)
    }

    unsafe fn copy(&self, target: usize, source: usize, len: usize) -> Result<(), Status> {
        let (direction, device, host, cost) = match [target, source]
            .map(|at| Kind::of(self.gpu, at))
        {
            [Kind::Device, from] if from.is_host() => (Direction::Put, target, source, self.write),
            [to, Kind::Device] if to.is_host() => (Direction::Get, source, target, self.read),
            _ => return Err(Status::Unsupported),
        };
        if len > break_even(cost) {
            return Err(Status::Unsupported);
        }
        // SAFETY: the caller's promise.
        unsafe { self.copy_between(direction, device, host, len) }
    }
}

struct GdrIface {
    domain: Arc<Domain>,
    links: OwnLinks,
}

impl GdrIface {
    /// # Safety
    /// As for [`Iface::get`] or [`Iface::put`].
    unsafe fn transfer(
        &mut self,
        link: Link,
        direction: Direction,
        transfer: Transfer<'_>,
    ) -> Result<Sent, Status> {
        self.links.check(link)?;
        for block in filled(&transfer) {
            let device = block.remote as usize;
            // SAFETY: the caller's promise, which covers the remote blocks in its own process.
            unsafe { (self.domain).copy_between(direction, device, block.local, block.len) }?;
        }
        Ok(Sent::Done)
    }
}

impl Iface for GdrIface {
    fn process(&self, _link: Link) -> Option<u32> {
        Some(self.links.process)
    }

    fn attr(&self) -> Attr {
        Attr {
            caps: Caps::ONE_SIDED | Caps::CPU_COPIES,
            scope: Scope::Worker,
            max_whole: 0,
            remote_memory: MemoryTypes::NONE.with(MemoryType::Cuda),
            local_memory: MemoryTypes::HOST,
            cost: self.domain.read,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.links.address()
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        self.links.reach(address).map(|()| self.domain.read)
    }

    fn connect(&mut self, address: &[u8], _token: u64) -> Result<Link> {
        self.links.connect(address)
    }

    fn close(&mut self, link: Link) {
        self.links.close(link);
    }

    fn is_dormant(&self) -> bool {
        true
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
