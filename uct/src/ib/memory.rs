//! Callers' memory, registered with one port's device.

// Registers memory that callers vouch for.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use ucs::config::Settings;
use ucs::rcache::{self, Cache, Entry};
use ucs::{Result, Status};

use super::device::Region;
use super::gpu_direct::GpuDirect;
use super::port::Port;
use super::sys;
use crate::{Atomicity, Card, Exposure, MemoryType, Purpose, Registration};

/// A region, and its key as peers get it.
pub struct Keyed {
    pub region: Region,
    key: [u8; 4],
}

impl Registration for Keyed {
    fn key(&self) -> &[u8] {
        &self.key
    }
}

/// The device's own key in what a peer's [`Registration::key`] gave.
pub fn remote_key(key: &[u8]) -> Result<u32, Status> {
    key.try_into()
        .map(u32::from_le_bytes)
        .or(Err(Status::InvalidKey))
}

pub type Cached = Arc<Entry<Keyed>>;

pub struct Memory {
    port: Arc<Port>,
    cache: Cache<Keyed>,
    pub gpus: GpuDirect,
    ordering: u32,
}

impl Memory {
    pub fn new(port: &Arc<Port>, settings: &Settings) -> Result<Self> {
        Ok(Self {
            port: Arc::clone(port),
            cache: Cache::new(&settings.read()?)?,
            gpus: GpuDirect::new(port, settings),
            ordering: port.ordering(),
        })
    }

    pub fn card(&self) -> Card {
        let atomicity = match self.port.device.limits.atomic_cap {
            sys::ATOMIC_HCA => Atomicity::Device,
            sys::ATOMIC_GLOB => Atomicity::Global,
            _ => Atomicity::None,
        };
        Card {
            identity: Arc::as_ptr(&self.port.device).addr(),
            registration: self.cache.cost(),
            atomicity,
        }
    }

    /// A registration that the device can read, and write if need be. Peers that learn its key can
    /// only read.
    ///
    /// # Safety
    /// The range must be allocated.
    pub unsafe fn cached(
        &self,
        range: Range<usize>,
        memory: MemoryType,
        write: bool,
    ) -> Result<Cached, Status> {
        let get = |kind, access| {
            // SAFETY: the cache widens a range only over the caller's own mappings.
            let register = |range| unsafe { self.register(range, memory, access | self.ordering) };
            self.cache.get(range.clone(), kind, register)
        };
        let usual = sys::ACCESS_REMOTE_READ | sys::ACCESS_LOCAL_WRITE;
        if memory != MemoryType::Host {
            return get(self.gpus.identify(range.clone(), memory)?, usual);
        }
        match get(rcache::Memory::Host, usual) {
            // The pages may be read-only.
            Err(Status::Io) if !write => get(rcache::Memory::Uncached, sys::ACCESS_REMOTE_READ),
            result => result,
        }
    }

    /// # Safety
    /// As for [`MemoryDomain::expose`](crate::MemoryDomain::expose).
    pub unsafe fn expose(&self, exposure: Exposure) -> Result<Arc<dyn Registration>, Status> {
        let Exposure {
            range,
            memory,
            purpose,
        } = exposure;
        let (read, write, ordering) = match purpose {
            // SAFETY: the caller's promise.
            Purpose::Offer => return Ok(unsafe { self.cached(range, memory, false) }?),
            Purpose::Region { read, write } => (read, write, self.ordering),
            Purpose::Words => (true, true, 0),
        };
        let atomics =
            read && write && memory == MemoryType::Host && self.card().atomicity != Atomicity::None;
        let flag = |wanted: bool, flags| if wanted { flags } else { 0 };
        let access = flag(read, sys::ACCESS_REMOTE_READ)
            | flag(write, sys::ACCESS_REMOTE_WRITE | sys::ACCESS_LOCAL_WRITE)
            | flag(atomics, sys::ACCESS_REMOTE_ATOMIC);
        loop {
            // SAFETY: the caller's promise.
            match unsafe { self.register(range.clone(), memory, access | ordering) } {
                Err(Status::NoMemory) if rcache::make_room(range.len()) => {}
                result => return Ok(Arc::new(result?)),
            }
        }
    }

    /// # Safety
    /// As for [`Device::register`](super::device::Device::register).
    unsafe fn register(
        &self,
        range: Range<usize>,
        memory: MemoryType,
        access: u32,
    ) -> Result<Keyed, Status> {
        // SAFETY: the caller's promise.
        let region = unsafe {
            match memory {
                MemoryType::Host => (self.port.device.register(range.start, range.len(), access))
                    .inspect_err(|why| ucs::debug!("{why}"))
                    .map_err(|why| why.status())?,
                _ => self.gpus.register(range, memory, access)?,
            }
        };
        Ok(Keyed {
            key: region.rkey.to_le_bytes(),
            region,
        })
    }
}
