//! The mappings of peers' memory that were used most recently. Making one takes far longer than a
//! copy.

use std::collections::BTreeMap;
use std::sync::Arc;

use ucs::{Result, Status};

use super::key::Key;
use super::lender;
use super::mapping::{Mapping, Pool};
use crate::gpu::device::Device;
use crate::gpu::driver::Code;
use crate::gpu::extent::Part;

/// How much stays mapped while no transfer uses it.
#[derive(Clone, Copy)]
pub struct Limits {
    pub regions: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    process: u64,
    ordinal: usize,
    /// Where it starts, or which pool it is.
    start: u64,
    /// Runs of virtual memory may start alike.
    len: u64,
}

struct Entry {
    mapping: Arc<Mapping>,
    last_use: u64,
}

pub struct Cache {
    limits: Limits,
    entries: BTreeMap<Place, Entry>,
    pools: BTreeMap<Place, Arc<Pool>>,
    uses: u64,
}

impl Cache {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            entries: BTreeMap::new(),
            pools: BTreeMap::new(),
            uses: 0,
        }
    }

    pub fn get(&mut self, device: &'static Device, key: &Key) -> Result<Arc<Mapping>, Status> {
        let place = Place {
            process: key.process,
            ordinal: device.ordinal,
            start: key.whole.start,
            len: key.whole.len * u64::from(key.source == Key::VIRTUAL),
        };
        self.uses += 1;
        match self.entries.get_mut(&place) {
            Some(entry) if entry.mapping.whole.id == key.whole.id => {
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
        // Failing on memory that comes as descriptors says nothing about the peer's other memory.
        let staged = |why| {
            ucs::warn_once!("a peer's GPU memory crosses through the host: {why}");
            Status::Io
        };
        let mapping = Arc::new(match key.source {
            Key::PLAIN => self.map_plain(device, key)?,
            Key::POOL => self.map_pooled(place, device, key).map_err(staged)?,
            Key::VIRTUAL => Mapping::of_virtual(device, key).map_err(staged)?,
            _ => return Err(Status::InvalidKey),
        });
        self.drop_replaced(key.process, &mapping.parts);
        // One that can never stay must not push the others out.
        if mapping.whole.len <= self.limits.bytes as u64 {
            let (mapping, last_use) = (Arc::clone(&mapping), self.uses);
            self.entries.insert(place, Entry { mapping, last_use });
            self.trim();
        }
        Ok(mapping)
    }

    fn map_plain(&mut self, device: &'static Device, key: &Key) -> Result<Mapping, Status> {
        self.drop_replaced(key.process, &[key.whole]);
        let opened = Mapping::of_plain(device, key).or_else(|code| {
            match code {
                // Small allocations share a page, so a freed neighbour can be in the way.
                Code::ALREADY_MAPPED => self.forget(key.process),
                Code::OUT_OF_MEMORY => self.entries.clear(),
                _ => return Err(code),
            }
            Mapping::of_plain(device, key)
        });
        opened.map_err(|code| {
            ucs::debug!("{}", device.driver().error("map a peer's GPU memory", code));
            match code {
                Code::OUT_OF_MEMORY => Status::NoMemory,
                _ => Status::AccessDenied,
            }
        })
    }

    fn map_pooled(&mut self, place: Place, device: &'static Device, key: &Key) -> Result<Mapping> {
        self.drop_replaced(key.process, &[key.whole]);
        let (loan, file) = lender::borrow(key)?()?;
        let failed = |code| device.driver().error("map it from its pool", code);
        let place = Place {
            start: loan.pool,
            ..place
        };
        // After a failure the pool is imported anew, as its name may have gone to another.
        let pool = match self.pools.remove(&place) {
            Some(pool) => pool,
            None => Arc::new(Pool::import(device, &file).map_err(failed)?),
        };
        let mapping = Mapping::of_pool(&pool, loan, key).map_err(failed)?;
        self.pools.insert(place, pool);
        Ok(mapping)
    }

    /// Drops what the peer must have freed, to make these parts.
    fn drop_replaced(&mut self, process: u64, fresh: &[Part]) {
        // Parts are in order, and an old one is either the first that it overlaps, or stale.
        let is_stale = |old: &Part| {
            let first = fresh.partition_point(|it| it.start.saturating_add(it.len) <= old.start);
            fresh.get(first).is_some_and(|new| old.is_replaced_by(new))
        };
        (self.entries)
            .retain(|at, entry| at.process != process || !entry.mapping.parts.iter().any(is_stale));
    }

    fn trim(&mut self) {
        let mut bytes: u64 = self.entries.values().map(|it| it.mapping.whole.len).sum();
        while (self.entries.len() > self.limits.regions || bytes > self.limits.bytes as u64)
            && let Some((&place, oldest)) = self.entries.iter().min_by_key(|(_, at)| at.last_use)
        {
            bytes -= oldest.mapping.whole.len;
            self.entries.remove(&place);
        }
    }

    /// Drops a peer's mappings: each at once, or as its transfers end.
    pub fn forget(&mut self, process: u64) {
        self.entries.retain(|place, _| place.process != process);
        self.pools.retain(|place, _| place.process != process);
    }
}
