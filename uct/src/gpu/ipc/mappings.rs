//! Peers' allocations, mapped into this process. Mapping one takes far longer than a copy.

// Calls the driver.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use ucs::Status;

use super::key::Key;
use crate::gpu::device::Device;
use crate::gpu::driver::{Code, IpcHandle};

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// One allocation of a peer, as one of our devices sees it.
pub struct Mapping {
    device: &'static Device,
    id: u64,
    /// Its address in the peer.
    start: u64,
    /// Its address here.
    address: usize,
    len: u64,
}

impl Mapping {
    fn open(device: &'static Device, key: &Key) -> Result<Self, Code> {
        let (driver, _entered) = (device.driver(), device.enter()?);
        let (mut address, mut base, mut len) = (0, 0, 0);
        // SAFETY: the driver checks the handle, and writes only the result.
        unsafe { (driver.ipc_open)(&mut address, IpcHandle(key.handle), LAZY_ENABLE_PEER_ACCESS) }
            .check()?;
        let mut mapping = Self {
            device,
            id: key.id,
            start: key.start,
            address,
            len: 0,
        };
        // SAFETY: the call only writes its results.
        unsafe { (driver.address_range)(&mut base, &mut len, address) }.check()?;
        // The length in the key is only the peer's word.
        mapping.len = key.len.min((base + len - address) as u64);
        Ok(mapping)
    }

    /// Whether it covers these addresses of the peer.
    pub fn holds(&self, remote: u64, len: usize) -> bool {
        let offset = remote.wrapping_sub(self.start);
        offset < self.len && len as u64 <= self.len - offset
    }

    /// What turns the peer's addresses into ours, when added with wrapping.
    pub fn shift(&self) -> usize {
        self.address.wrapping_sub(self.start as usize)
    }

    /// Whether the peer must have freed it, to make the allocation of `key`.
    fn is_replaced_by(&self, key: &Key) -> bool {
        let overlaps = self.holds(key.start, 1) || self.start.wrapping_sub(key.start) < key.len;
        overlaps && self.id != key.id
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Both steps fail only if the context is lost, and the mapping with it.
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: every batch that uses the mapping holds it until its copies have ended.
            let _ = unsafe { (self.device.driver().ipc_close)(self.address) };
        }
    }
}

/// How much stays mapped while no transfer uses it.
#[derive(Clone, Copy)]
pub struct Limits {
    pub regions: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    process: u64,
    start: u64,
    ordinal: usize,
}

struct Entry {
    mapping: Arc<Mapping>,
    last_use: u64,
}

/// The mappings that were used most recently.
pub struct Mappings {
    limits: Limits,
    entries: BTreeMap<Place, Entry>,
    uses: u64,
}

impl Mappings {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            entries: BTreeMap::new(),
            uses: 0,
        }
    }

    pub fn get(&mut self, device: &'static Device, key: &Key) -> Result<Arc<Mapping>, Status> {
        let place = Place {
            process: key.process,
            start: key.start,
            ordinal: device.ordinal,
        };
        self.uses += 1;
        match self.entries.get_mut(&place) {
            Some(entry) if entry.mapping.id == key.id => {
                entry.last_use = self.uses;
                Ok(Arc::clone(&entry.mapping))
            }
            _ => self.map(place, device, key),
        }
    }

    #[cold]
    fn map(
        &mut self,
        place: Place,
        device: &'static Device,
        key: &Key,
    ) -> Result<Arc<Mapping>, Status> {
        self.entries
            .retain(|at, entry| at.process != key.process || !entry.mapping.is_replaced_by(key));
        let opened = Mapping::open(device, key).or_else(|code| {
            match code {
                // Small allocations share a page, so a freed neighbour can be in the way.
                Code::ALREADY_MAPPED => self.forget(key.process),
                Code::OUT_OF_MEMORY => self.entries.clear(),
                _ => return Err(code),
            }
            Mapping::open(device, key)
        });
        let mapping = Arc::new(opened.map_err(|code| {
            ucs::debug!("{}", device.driver().error("map a peer's GPU memory", code));
            match code {
                Code::OUT_OF_MEMORY => Status::NoMemory,
                _ => Status::AccessDenied,
            }
        })?);
        // One that can never stay must not push the others out.
        if mapping.len <= self.limits.bytes as u64 {
            let (mapping, last_use) = (Arc::clone(&mapping), self.uses);
            self.entries.insert(place, Entry { mapping, last_use });
            self.trim();
        }
        Ok(mapping)
    }

    fn trim(&mut self) {
        let mut bytes: u64 = self.entries.values().map(|entry| entry.mapping.len).sum();
        while (self.entries.len() > self.limits.regions || bytes > self.limits.bytes as u64)
            && let Some((&place, oldest)) = self.entries.iter().min_by_key(|(_, at)| at.last_use)
        {
            bytes -= oldest.mapping.len;
            self.entries.remove(&place);
        }
    }

    /// Drops a peer's mappings: each at once, or as its transfers end.
    pub fn forget(&mut self, process: u64) {
        self.entries.retain(|place, _| place.process != process);
    }
}
