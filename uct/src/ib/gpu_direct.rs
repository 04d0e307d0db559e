//! GPUDirect RDMA: device memory registered with a card, as a DMA-BUF or as peer memory.

// Registers memory that callers vouch for.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use ucs::config::{Settings, Ternary};
use ucs::{Error, Result, Status, rcache};

use super::device::Region;
use super::place::{Distance, Place};
use super::port::Port;
use crate::{MemoryDomain, MemoryType, MemoryTypes, Placement, gpu};

/// Nothing tells of a freed allocation, so the list of refused ones starts over at this length.
const MAX_REFUSED: usize = 4096;

pub struct GpuDirect {
    port: Arc<Port>,
    /// The vendors whose drivers are here.
    vendors: Vec<(MemoryType, Arc<dyn MemoryDomain>)>,
    /// The identities and addresses of allocations that are not worth asking about again.
    refused: Mutex<HashSet<(u64, usize)>>,
    /// By the GPU's bus id.
    distances: Mutex<HashMap<&'static str, Distance>>,
}

impl GpuDirect {
    pub fn new(port: &Arc<Port>, settings: &Settings) -> Self {
        let open = |(memory, component): &(MemoryType, &crate::Component)| {
            Some((*memory, (component.open)(settings).ok()?))
        };
        let wanted = gpu::MAPPABLE
            .iter()
            .filter(|_| port.config.gpu_direct != Ternary::No);
        Self {
            port: Arc::clone(port),
            vendors: wanted.filter_map(open).collect(),
            refused: Mutex::default(),
            distances: Mutex::default(),
        }
    }

    /// The types that the card may be able to register.
    pub fn local_memory(&self) -> MemoryTypes {
        (self.vendors.iter()).fold(MemoryTypes::HOST, |types, it| types.with(it.0))
    }

    /// The types that a peer may have registered. Reaching them takes no driver here.
    pub fn remote_memory() -> MemoryTypes {
        (gpu::MAPPABLE.iter()).fold(MemoryTypes::HOST, |types, it| types.with(it.0))
    }

    fn locate(
        &self,
        range: Range<usize>,
        memory: MemoryType,
    ) -> Result<(&dyn MemoryDomain, Placement), Status> {
        let found = self.vendors.iter().find(|it| it.0 == memory);
        let found = found.and_then(|(_, domain)| Some((&**domain, domain.locate(range)?)));
        found.ok_or(Status::Unsupported)
    }

    fn is_refused(&self, Placement { id, bounds, .. }: &Placement) -> bool {
        id.is_some_and(|id| self.refused.lock().contains(&(id, bounds.start)))
    }

    /// What the registration cache has to know of a range.
    pub fn identify(
        &self,
        range: Range<usize>,
        memory: MemoryType,
    ) -> Result<rcache::Memory, Status> {
        match self.locate(range, memory)?.1 {
            place if self.is_refused(&place) => Err(Status::Unsupported),
            Placement {
                id: Some(id),
                bounds,
                ..
            } => Ok(rcache::Memory::Device { id, bounds }),
            _ => Ok(rcache::Memory::Uncached),
        }
    }

    /// The share of the card's bandwidth that is left between it and this memory. Traffic between
    /// two devices loses more in a processor's PCI root than traffic with the host's memory does.
    pub fn nearness(&self, address: usize, memory: MemoryType) -> f64 {
        let located = self.locate(address..address + 1, memory).ok();
        let Some(bus_id) = located
            .and_then(|it| it.1.bus_id)
            .filter(|_| self.port.config.prefer_nearest)
        else {
            return 1.0;
        };
        let measure = || {
            let gpu = Place::of_device(&Path::new("/sys/bus/pci/devices").join(bus_id));
            self.port.device.place.distance(&gpu)
        };
        match *self.distances.lock().entry(bus_id).or_insert_with(measure) {
            Distance::Switch => 1.0,
            Distance::Node => 0.7,
            Distance::Remote => 0.2,
        }
    }

    /// # Safety
    /// As for [`Device::register`](super::device::Device::register).
    pub unsafe fn register(
        &self,
        range: Range<usize>,
        memory: MemoryType,
        access: u32,
    ) -> Result<Region, Status> {
        let (vendor, place) = self.locate(range.clone(), memory)?;
        if self.is_refused(&place) {
            return Err(Status::Unsupported);
        }
        let (device, start, len) = (&self.port.device, range.start, range.len());
        let as_dma_buf = vendor.export_dmabuf(range).and_then(|buffer| {
            // SAFETY: the caller's promise.
            unsafe {
                device.register_dma_buf((buffer.file.as_fd(), buffer.offset), start, len, access)
            }
        });
        let first = match as_dma_buf {
            Ok(region) => return Ok(region),
            Err(why) => why,
        };
        let second = match vendor.requires_dmabuf() {
            true => Error::new(Status::Unsupported, "the settings require DMA-BUF"),
            // SAFETY: the caller's promise.
            false => match unsafe { device.register(start, len, access) } {
                Ok(region) => return Ok(region),
                Err(why) => why,
            },
        };
        // The GPU's PCI window or the card's tables are full, which ending others may cure.
        if [&first, &second]
            .iter()
            .any(|it| it.status() == Status::NoMemory)
        {
            ucs::debug!("{first}; {second}");
            return Err(Status::NoMemory);
        }
        let why = format!(
            "{} cannot reach {memory} memory, which is staged through the host instead. As a \
             DMA-BUF: {first}. As peer memory: {second}. Install a GPU kernel module with DMA-BUF, \
             or load the vendor's peer-memory module, such as nvidia_peermem",
            self.port.name
        );
        match self.port.config.gpu_direct {
            Ternary::Yes => ucs::error!("{why}"),
            _ => ucs::warn_once!("{why} (UCX_IB_GPU_DIRECT_RDMA=n hides this)"),
        }
        let mut refused = self.refused.lock();
        if refused.len() == MAX_REFUSED {
            refused.clear();
        }
        refused.extend(place.id.map(|id| (id, place.bounds.start)));
        Err(Status::Unsupported)
    }
}
