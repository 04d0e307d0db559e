//! Regions as cards see them: their registrations at the owner, and those keys at a peer.

// Lets peers' cards reach regions.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::Status;
use uct::{Atomicity, Exposure, MemoryType, Purpose, Registration};

use super::card::shortage;
use crate::raw::config::AtomicMode;
use crate::raw::packed::Entries;
use crate::raw::{Access, Context, Iov, wire};

/// A packed key has one of these for each interface: its code, a flag, and the card's key.
const ENTRY: &str = ".card";
/// The flag says that the card takes no atomics, that it may, or that all must go through it.
const NO_ATOMICS: u8 = 0;
const SOME_ATOMICS: u8 = 1;
const ALL_ATOMICS: u8 = 2;

type Attempt = Result<Arc<dyn Registration>, Status>;

/// A region's registrations. Dropping them revokes their keys.
#[derive(Default)]
pub struct Exposed {
    /// By [`uct::Card::identity`], since the transports on one card share them.
    registrations: Vec<(usize, Attempt)>,
    entries: Vec<Vec<u8>>,
}

impl Exposed {
    /// Registers a region with every card that takes it. Peers reach it through the owner's worker
    /// where none does.
    ///
    /// # Safety
    /// The range must allow `access` until the result is dropped.
    pub unsafe fn new(context: &Context, range: Iov, memory: MemoryType, access: Access) -> Self {
        let (read, write) = (
            access.contains(Access::READ),
            access.contains(Access::WRITE),
        );
        let exposure = Exposure {
            range: range.address..range.address + range.len,
            memory,
            purpose: Purpose::Region { read, write },
        };
        let (mut this, mut atomic_card) = (Self::default(), None);
        for transport in context.transports().iter().filter(|_| range.len > 0) {
            for (device, domain) in transport.domains().enumerate() {
                let Some(card) = domain.card() else { break };
                let known = this.registrations.iter().find(|it| it.0 == card.identity);
                let made = known.map(|it| it.1.clone()).unwrap_or_else(|| {
                    // SAFETY: the caller's promise.
                    let made = unsafe { domain.expose(exposure.clone()) };
                    this.registrations.push((card.identity, made.clone()));
                    made
                });
                let registration = match made {
                    Ok(registration) => registration,
                    Err(Status::NoMemory) => {
                        let why = shortage(range.len);
                        ucs::warn_once!("{why}, so peers' accesses to it wait for this worker");
                        continue;
                    }
                    Err(_) => continue,
                };
                // A card is atomic only against itself, so the first one gets them all.
                let mut is_chosen = || *atomic_card.get_or_insert(card.identity) == card.identity;
                let flag = match (context.config.atomic_mode, card.atomicity) {
                    (_, Atomicity::None) | (AtomicMode::Cpu, _) => NO_ATOMICS,
                    (AtomicMode::Device, _) if is_chosen() => ALL_ATOMICS,
                    (AtomicMode::Guess, Atomicity::Global) => SOME_ATOMICS,
                    _ => NO_ATOMICS,
                };
                let code = wire::device_code(transport.component.name, device).to_le_bytes();
                (this.entries).push([&code[..], &[flag], registration.key()].concat());
            }
        }
        this
    }

    /// Its part of a packed key.
    pub fn entries(&self) -> impl Iterator<Item = (&'static str, Vec<u8>)> {
        self.entries.iter().map(|entry| (ENTRY, entry.clone()))
    }
}

/// The cards' keys to a peer's region.
pub struct CardKeys {
    keys: Vec<(u32, u8, Vec<u8>)>,
    owns_atomics: bool,
}

impl CardKeys {
    pub fn unpack(entries: &Entries) -> Self {
        let parse = |bytes: &[u8]| {
            let (&[code @ .., flag], key) = bytes.split_first_chunk::<5>()?;
            Some((u32::from_le_bytes(code), flag, key.to_vec()))
        };
        let own = entries.iter().filter(|entry| entry.0 == ENTRY);
        let keys: Vec<_> = own.filter_map(|entry| parse(entry.1)).collect();
        Self {
            owns_atomics: keys.iter().any(|key| key.1 == ALL_ATOMICS),
            keys,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Whether a CPU's atomics on the region would race with a card's.
    #[inline(always)]
    pub fn owns_atomics(&self) -> bool {
        self.owns_atomics
    }

    /// The key for the owner's interface with this code.
    pub(super) fn key(&self, code: u32) -> Option<&[u8]> {
        let found = self.keys.iter().find(|key| key.0 == code)?;
        Some(&found.2)
    }

    pub(super) fn takes_atomics(&self, code: u32) -> bool {
        (self.keys.iter()).any(|key| key.0 == code && key.1 != NO_ATOMICS)
    }
}
