//! Memory that peers may access, at its owner.

// Lets peers' requests reach the memory that the caller mapped.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use ucs::mpool::Pages;
use ucs::rcache::Promise;
use ucs::slab::{Key, Slab};
use ucs::{Error, Result, Status};
use uct::{Allocation, MemoryType, MemoryTypes, SharedMemory};

use super::cursor::Cursor;
use super::key::{KeyFields, LEDGER_ENTRY, MEMORY_ENTRY, Record, record};
use super::packed::{self, Entries, Kind};
use super::rails::Exposed;
use super::{Access, Atomic, AtomicKind, Context, Data, Iov};

/// How many regions at once peers can access directly. Further ones go through messages.
const LEDGER_SLOTS: usize = 1 << 20;

/// A context's regions.
#[derive(Default)]
pub(super) struct Regions(Mutex<Table>);

#[derive(Default)]
struct Table {
    slots: Slab<()>,
    mappings: Vec<Option<Arc<Mapping>>>,
    /// Holds each region's [`Record`] at its slot, for local peers to check before they touch it.
    ledger: Option<SharedMemory>,
    /// The lengths of the host regions that no GPU has copied yet, by address and slot.
    unpinned: BTreeMap<(usize, u32), usize>,
    pins: BTreeMap<u32, Box<dyn Send>>,
}

impl Table {
    fn publish(&self, fields: &KeyFields, secret: u64) {
        if let Some([word, bounds @ ..]) = self
            .ledger
            .as_ref()
            .and_then(|ledger| record(ledger, fields.slot))
        {
            for (bound, value) in bounds.iter().zip(fields.bounds()) {
                bound.store(value, Ordering::Relaxed);
            }
            // Pairs with the acquire loads in `is_recorded` and `RemoteKey::check`.
            word.store(secret, Ordering::SeqCst);
        }
    }
}

impl Regions {
    pub fn find(&self, slot: u32) -> Option<Arc<Mapping>> {
        self.0.lock().mappings.get(slot as usize)?.clone()
    }
}

enum Backing {
    Callers,
    Shared(SharedMemory),
    Private(#[expect(dead_code, reason = "kept for its drop")] Pages),
    Device(#[expect(dead_code, reason = "kept for its drop")] Box<dyn Allocation>),
}

/// A region, as accesses under way hold it.
pub(super) struct Mapping {
    pub fields: KeyFields,
    mapped: AtomicBool,
    memory: MemoryType,
    backing: Backing,
}

impl Mapping {
    pub fn is_mapped(&self) -> bool {
        self.mapped.load(Ordering::Acquire)
    }

    /// Whether an access that has begun may go on. Memory that we allocated lives as long as this.
    pub fn is_valid(&self) -> bool {
        !matches!(self.backing, Backing::Callers) || self.is_mapped()
    }

    /// Its addresses, if it is host memory that we allocated.
    fn own_host_range(&self) -> Option<Range<usize>> {
        let start = self.fields.address as usize;
        matches!(self.backing, Backing::Shared(_) | Backing::Private(_))
            .then(|| start..start + self.fields.len as usize)
    }

    /// A cursor over part of the region, for use while the mapping is held and valid.
    pub fn cursor(
        &self,
        context: &Context,
        address: u64,
        len: u64,
        need: Access,
    ) -> Result<Cursor, Status> {
        self.fields.permit(address, len, need)?;
        let range = Iov {
            address: address as usize,
            len: len as usize,
        };
        // SAFETY: the range lies in the region, which its owner offered for this kind of access.
        Ok(unsafe { Cursor::new(context, Data::Contiguous(range, Some(self.memory))) })
    }

    pub fn apply(&self, address: u64, atomic: Atomic) -> Result<u64, Status> {
        self.fields.permit_atomic(address, atomic)?;
        // SAFETY: the word is aligned, and lies in host memory that its owner offered.
        Ok(unsafe { apply(address as usize, atomic) })
    }
}

/// Every path to a word ends in this instruction, which keeps atomics atomic across transports.
///
/// # Safety
/// `address` must be a writable, aligned word of `atomic.width` bytes, which is 4 or 8.
#[inline(always)]
pub(super) unsafe fn apply(address: usize, atomic: Atomic) -> u64 {
    macro_rules! on {
        ($word:ty) => {{
            // SAFETY: the caller's promise.
            let word = unsafe { <$word>::from_ptr(address as *mut _) };
            let (value, order) = (atomic.value as _, Ordering::SeqCst);
            match atomic.kind {
                AtomicKind::Add => word.fetch_add(value, order),
                AtomicKind::And => word.fetch_and(value, order),
                AtomicKind::Or => word.fetch_or(value, order),
                AtomicKind::Xor => word.fetch_xor(value, order),
                AtomicKind::Swap => word.swap(value, order),
                AtomicKind::CompareSwap => word
                    .compare_exchange(atomic.compare as _, value, order, order)
                    .unwrap_or_else(|old| old),
            }
        }};
    }
    if atomic.width == 4 {
        on!(AtomicU32).into()
    } else {
        on!(AtomicU64)
    }
}

/// Memory that peers may access. Dropping it makes its keys stale.
pub struct Region {
    context: Arc<Context>,
    slot: Key,
    /// These two end before the mapping, and so before memory that we allocated. Memory is locked
    /// for peers only once a key is asked for.
    exposed: OnceLock<Exposed>,
    _promise: Option<Promise>,
    mapping: Arc<Mapping>,
    process: u32,
}

impl Context {
    /// Offers the caller's memory to peers.
    ///
    /// # Safety
    /// The range must allow `access` until the region is dropped, and until the end of any access
    /// that another thread or a local peer has begun by then.
    pub unsafe fn map(
        self: &Arc<Self>,
        range: Iov,
        memory: Option<MemoryType>,
        access: Access,
    ) -> Result<Region> {
        if range.address.checked_add(range.len).is_none() || range.address == 0 && range.len > 0 {
            let text = format!(
                "cannot map {} bytes at {:#x}: pass a real range",
                range.len, range.address
            );
            return Err(Error::new(Status::InvalidParam, text));
        }
        let memory = memory.unwrap_or_else(|| self.classify(range.address));
        self.register(range, memory, access, Backing::Callers)
    }

    /// Allocates a region. Host memory is zeroed and page-aligned, and local peers map it if a
    /// transport can.
    pub fn allocate(
        self: &Arc<Self>,
        len: usize,
        memory: MemoryType,
        access: Access,
    ) -> Result<Region> {
        let (address, backing) = if memory == MemoryType::Host {
            self.allocate_host(len.max(1))?
        } else {
            let absent = |_| {
                Error::new(
                    Status::NoDevice,
                    format!("{memory} memory is unavailable; `ferrux-info -d` says why"),
                )
            };
            let allocation = self
                .device(memory)
                .map_err(absent)?
                .allocate(memory, len.max(1))?;
            (allocation.address(), Backing::Device(allocation))
        };
        self.register(Iov { address, len }, memory, access, backing)
    }

    /// Shared memory takes a descriptor and has small pages, so it is used only if a peer could map it.
    fn allocate_host(&self, len: usize) -> Result<(usize, Backing)> {
        let mut domains = self.transports().iter().flat_map(|it| &it.domain);
        if domains.any(|domain| domain.is_local()) {
            let shared = SharedMemory::create(len)?;
            Ok((shared.address(), Backing::Shared(shared)))
        } else {
            let pages = Pages::allocate(len)?;
            Ok((pages.address(), Backing::Private(pages)))
        }
    }

    /// Pins the region at `address`, if there is one, for copies to and from `device` memory. Other
    /// host memory could be unmapped without our knowing.
    pub(super) fn pin(&self, address: usize, device: MemoryType) {
        let mut table = self.regions.0.lock();
        if let Some((&(start, slot), &len)) =
            table.unpinned.range(..=(address, u32::MAX)).next_back()
            && address - start < len
            && let Ok(domain) = self.device(device)
        {
            table.unpinned.remove(&(start, slot));
            // SAFETY: the memory lasts until the region's drop, which removes the pin.
            match unsafe { domain.pin(start, len) } {
                Ok(pin) => drop(table.pins.insert(slot, pin)),
                Err(failure) => ucs::debug!("{failure}"),
            }
        }
    }

    fn register(
        self: &Arc<Self>,
        range: Iov,
        memory: MemoryType,
        access: Access,
        backing: Backing,
    ) -> Result<Region> {
        let secret = u64::from_ne_bytes(uct::Worker::random()?) | 1;
        let mut table = self.regions.0.lock();
        if table.ledger.is_none() {
            table.ledger =
                Some(SharedMemory::create(LEDGER_SLOTS * size_of::<Record>())?.private());
        }
        let slot = table.slots.insert(());
        let fields = KeyFields {
            context: self.id,
            secret,
            address: range.address as u64,
            len: range.len as u64,
            slot: slot.index(),
            memory: memory as u16,
            access: access.bits().into(),
        };
        let mapping = Arc::new(Mapping {
            fields,
            mapped: AtomicBool::new(true),
            memory,
            backing,
        });
        let needed = table.mappings.len().max(slot.index() as usize + 1);
        table.mappings.resize(needed, None);
        if memory == MemoryType::Host && self.memory_types() != MemoryTypes::HOST {
            table
                .unpinned
                .insert((range.address, slot.index()), range.len);
        }
        table.mappings[slot.index() as usize] = Some(Arc::clone(&mapping));
        table.publish(&fields, secret);
        if let Some(range) = mapping.own_host_range() {
            self.known_host.add(range);
        }
        let has_cards = (self.transports().iter()).any(|it| {
            it.domain
                .as_ref()
                .is_ok_and(|domain| domain.card().is_some())
        });
        let is_cached = has_cards && memory == MemoryType::Host && range.len > 0;
        Ok(Region {
            exposed: OnceLock::new(),
            _promise: is_cached.then(|| Promise::new(range.address..range.address + range.len)),
            context: Arc::clone(self),
            slot,
            mapping,
            process: std::process::id(),
        })
    }
}

impl Region {
    /// Where it is.
    pub fn range(&self) -> Iov {
        Iov {
            address: self.mapping.fields.address as usize,
            len: self.mapping.fields.len as usize,
        }
    }

    /// Its type of memory.
    pub fn memory(&self) -> MemoryType {
        self.mapping.memory
    }

    /// The key that gives a peer access.
    pub fn pack_key(&self) -> Vec<u8> {
        let Iov { address, len } = self.range();
        let mut parts: Vec<(&str, Vec<u8>)> = Vec::new();
        parts.extend(
            self.context
                .regions
                .0
                .lock()
                .ledger
                .as_ref()
                .map(|it| (LEDGER_ENTRY, it.handle().into())),
        );
        if let Backing::Shared(shared) = &self.mapping.backing {
            parts.push((MEMORY_ENTRY, shared.handle().into()));
        }
        // We may free what we allocated at any moment, so only a peer's own mapping of it is safe.
        let is_exported = self.mapping.own_host_range().is_none();
        for transport in self.context.transports().iter().filter(|_| is_exported) {
            let mut key = Vec::new();
            if transport
                .domain
                .as_ref()
                .is_ok_and(|it| it.card().is_none() && it.export(address, len, &mut key).is_ok())
            {
                parts.push((transport.component.name, key));
            }
        }
        let access = Access::from_bits_truncate(self.mapping.fields.access as u8);
        // SAFETY: the range allows this access until the region is dropped.
        let expose = || unsafe { Exposed::new(&self.context, self.range(), self.memory(), access) };
        parts.extend(self.exposed.get_or_init(expose).entries());
        let entries: Entries = parts
            .iter()
            .map(|(name, bytes)| (*name, &bytes[..]))
            .collect();
        packed::pack(Kind::Key, &self.mapping.fields, &entries)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(range) = self.mapping.own_host_range() {
            self.context.known_host.remove(range);
        }
        // A forked child leaves the registrations to its parent.
        if self.process != std::process::id() {
            return std::mem::forget(Arc::clone(&self.context));
        }
        self.mapping.mapped.store(false, Ordering::Release);
        let mut table = self.context.regions.0.lock();
        table.publish(&self.mapping.fields, 0);
        table.mappings[self.slot.index() as usize] = None;
        table.slots.remove(self.slot);
        table
            .unpinned
            .remove(&(self.range().address, self.slot.index()));
        table.pins.remove(&self.slot.index());
    }
}
