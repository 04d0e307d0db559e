//! Remote keys, and loads and stores on the regions that they map.

// Reads and writes mapped regions of other processes.
#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ucs::{Error, Result, Status};
use uct::{Caps, MemoryType, SharedMemory};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cursor::Cursor;
use super::direct::Direction;
use super::packed::{self, Kind};
use super::rails::CardKeys;
use super::{Access, Atomic, Context, EndpointId, Engine, region, wire};

/// Entries of a packed key besides the transports': handles of shared memory.
pub(super) const LEDGER_ENTRY: &str = ".ledger";
pub(super) const MEMORY_ENTRY: &str = ".memory";

/// What identifies a region and bounds its use.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct KeyFields {
    pub context: u64,
    pub secret: u64,
    pub address: u64,
    pub len: u64,
    pub slot: u32,
    pub memory: u16,
    pub access: u16,
}

/// A region's entry in its context's ledger: the secret, or 0 once it is unmapped, and its bounds.
pub(super) type Record = [AtomicU64; 4];

#[inline]
pub(super) fn record(ledger: &SharedMemory, slot: u32) -> Option<&Record> {
    ledger.words().as_chunks().0.get(slot as usize)
}

impl KeyFields {
    /// What follows the secret in the region's [`Record`].
    pub fn bounds(&self) -> [u64; 3] {
        [
            self.address,
            self.len,
            u64::from(self.memory) << 16 | u64::from(self.access),
        ]
    }

    /// Whether the owner vouches for these very fields. Direct access has no other check, so a
    /// damaged key would otherwise reach any of the owner's memory.
    fn is_recorded(&self, ledger: &SharedMemory) -> bool {
        record(ledger, self.slot).is_some_and(|[secret, bounds @ ..]| {
            self.secret != 0
                && secret.load(Ordering::Acquire) == self.secret
                && bounds.each_ref().map(|word| word.load(Ordering::Relaxed)) == self.bounds()
        })
    }
    /// The offset of a range, if the region holds it and allows the access.
    #[inline]
    pub fn permit(&self, address: u64, len: u64, need: Access) -> Result<usize, Status> {
        let offset = address.wrapping_sub(self.address);
        if offset > self.len || len > self.len - offset {
            Err(Status::OutOfRange)
        } else if !Access::from_bits_truncate(self.access as u8).contains(need) {
            Err(Status::AccessDenied)
        } else {
            Ok(offset as usize)
        }
    }

    #[inline(always)]
    pub fn permit_atomic(&self, address: u64, atomic: Atomic) -> Result<usize, Status> {
        let width = u64::from(atomic.width);
        if width != 4 && width != 8 {
            Err(Status::InvalidParam)
        } else if self.memory != MemoryType::Host as u16 {
            Err(Status::Unsupported)
        } else if address & (width - 1) != 0 {
            Err(Status::OutOfRange)
        } else {
            self.permit(address, width, Access::all())
        }
    }
}

struct Unpacked {
    fields: KeyFields,
    memory: MemoryType,
    /// Present if the region can be accessed without its owner.
    ledger: Option<Arc<SharedMemory>>,
    /// The region itself. It is at least `fields.len` long, and page-aligned like `fields.address`.
    mapped: Option<SharedMemory>,
    /// The region, if it is in this process. That keeps memory that we allocated from being freed
    /// under a copy.
    own: Option<Arc<region::Mapping>>,
    transports: Vec<(u32, Vec<u8>)>,
    cards: CardKeys,
}

/// Access to a peer's region, over any endpoint to a worker of the region's context.
#[derive(Clone)]
pub struct RemoteKey(Arc<Unpacked>);

impl Engine {
    /// Reads a key that the endpoint's peer packed.
    pub fn unpack_key(&mut self, endpoint: EndpointId, packed: &[u8]) -> Result<RemoteKey> {
        let (fields, entries) = packed::unpack::<KeyFields>(Kind::Key, packed)?;
        let handle = |name| Some(entries.iter().find(|entry| entry.0 == name)?.1);
        let is_peers = (handle(MEMORY_ENTRY).and_then(SharedMemory::process))
            .is_some_and(|process| self.check_neighbour(endpoint.0, process).is_ok());
        let endpoint = self
            .core
            .endpoints
            .get_mut(endpoint.0)
            .ok_or(Status::Closed)?;
        if endpoint
            .peer
            .as_ref()
            .is_some_and(|peer| peer.context != fields.context)
        {
            let text =
                "this key is not from the endpoint's peer; unpack it on an endpoint to its owner";
            return Err(Error::new(Status::InvalidKey, text));
        }
        let memory = u8::try_from(fields.memory)
            .ok()
            .and_then(MemoryType::from_wire)
            .ok_or(Status::Unsupported)?;
        let open = |name| SharedMemory::open(handle(name)?).ok();
        let shares = endpoint
            .plan
            .inputs
            .messages
            .caps
            .contains(Caps::SHARED_MEMORY);
        if endpoint.ledger.is_none() && (shares || !endpoint.lanes.is_empty()) {
            endpoint.ledger = open(LEDGER_ENTRY).map(Arc::new);
        }
        let ledger = endpoint
            .ledger
            .clone()
            .filter(|ledger| fields.is_recorded(ledger));
        let mapped =
            (is_peers && ledger.is_some() && fields.address % 8 == 0).then(|| open(MEMORY_ENTRY));
        let mapped = mapped
            .flatten()
            .filter(|mapped| mapped.len() as u64 >= fields.len);
        let transports = entries
            .iter()
            .map(|(name, key)| (wire::transport_code(name), key.to_vec()))
            .collect();
        Ok(RemoteKey(Arc::new(Unpacked {
            fields,
            memory,
            ledger,
            mapped,
            own: Context::find_region(&fields),
            transports,
            cards: CardKeys::unpack(&entries),
        })))
    }
}

impl RemoteKey {
    /// The region's address in its owner, and its length.
    pub fn range(&self) -> (u64, usize) {
        (self.0.fields.address, self.0.fields.len as usize)
    }

    /// The region's type of memory.
    #[inline]
    pub fn memory(&self) -> MemoryType {
        self.0.memory
    }

    /// Equal for keys of the same region.
    pub fn identity(&self) -> (u64, u64) {
        (self.0.fields.context, self.0.fields.secret)
    }

    /// Where a remote address is mapped here, for as long as the key lives.
    pub fn local_address(&self, remote: u64) -> Result<usize, Status> {
        let mapped = self.0.mapped.as_ref().ok_or(Status::Unreachable)?;
        Ok(mapped.address() + self.0.fields.permit(remote, 0, Access::empty())?)
    }

    #[inline]
    pub(super) fn fields(&self) -> &KeyFields {
        &self.0.fields
    }

    #[inline]
    pub(super) fn is_mapped(&self) -> bool {
        self.0.mapped.is_some()
    }

    pub(super) fn is_of_this_process(&self) -> bool {
        self.0.own.is_some()
    }

    #[inline(always)]
    pub(super) fn cards(&self) -> &CardKeys {
        &self.0.cards
    }

    /// Fails if the region is known to be unmapped.
    #[inline(always)]
    pub(super) fn check(&self) -> Result<(), Status> {
        let entry = self
            .0
            .ledger
            .as_ref()
            .and_then(|ledger| record(ledger, self.0.fields.slot));
        match entry.map(|[secret, ..]| secret.load(Ordering::Acquire)) {
            Some(secret) if secret != self.0.fields.secret => Err(Status::InvalidKey),
            _ => Ok(()),
        }
    }

    /// A transport's own key, if direct access is possible at all.
    pub(super) fn for_transport(&self, code: u32) -> Option<&[u8]> {
        self.0.ledger.as_ref()?;
        self.0
            .transports
            .iter()
            .find(|entry| entry.0 == code)
            .map(|entry| &entry.1[..])
    }

    /// Copies the cursor's next `len` bytes to or from a mapped region.
    #[inline(always)]
    pub(super) fn copy(
        &self,
        context: &Context,
        cursor: &mut Cursor,
        direction: Direction,
        remote: u64,
        len: usize,
    ) -> Result<(), Status> {
        let need = if direction == Direction::Put {
            Access::WRITE
        } else {
            Access::READ
        };
        let offset = self.0.fields.permit(remote, len as u64, need)?;
        let start =
            (self.0.mapped.as_ref().ok_or(Status::Unreachable)?.address() + offset) as *mut u8;
        match direction {
            Direction::Put => cursor
                // SAFETY: the range lies in a mapping that the key keeps alive. The slice lasts for
                // one copy of plain bytes, so another process can only change their values.
                .read(context, unsafe { slice::from_raw_parts_mut(start, len) })
                .map(drop),
            // SAFETY: likewise.
            Direction::Get => cursor.write(context, unsafe { slice::from_raw_parts(start, len) }),
        }
    }

    /// Applies an atomic operation to a mapped region.
    #[inline(always)]
    pub(super) fn apply(&self, remote: u64, atomic: Atomic) -> Result<u64, Status> {
        let offset = self.0.fields.permit_atomic(remote, atomic)?;
        let mapped = self.0.mapped.as_ref().ok_or(Status::Unreachable)?;
        // SAFETY: the word lies in a mapping that the key keeps alive, and is aligned because
        // `remote`, the region's address and the mapping's are.
        Ok(unsafe { region::apply(mapped.address() + offset, atomic) })
    }
}
