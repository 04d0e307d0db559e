//! Words that tell peers' cards whether a link still exists.
//!
//! A target answers for all links of its interface, so an acknowledgement says nothing of one link.
//! Each link therefore lights a word of its own, and the other end's probes read that.

// Writes memory that the card reads.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;
use ucs::Result;

use crate::ib::buffers::{Buffers, Slot};
use crate::ib::device::Device;
use crate::ib::queue::{Remote, Span};

const WORD: usize = size_of::<u32>();
/// How many are registered at once.
const BATCH: usize = 64;
const DARK: u32 = 0;

/// What a link's beacon shows. It tells the link from a later one that got the same word.
pub fn light_of(psn: u32) -> u32 {
    (psn | 1 << 31).to_le()
}

/// The beacons of one interface.
pub struct Beacons {
    device: Arc<Device>,
    /// All of them, and the free ones.
    words: Mutex<(Buffers, Vec<Slot>)>,
}

impl Beacons {
    pub fn new(device: &Arc<Device>) -> Arc<Self> {
        let words = Buffers::new(device, WORD).readable();
        Arc::new(Self {
            device: Arc::clone(device),
            words: Mutex::new((words, Vec::new())),
        })
    }

    /// A dark one.
    pub fn take(self: &Arc<Self>) -> Result<Beacon> {
        let (words, free) = &mut *self.words.lock();
        if free.is_empty() {
            let count = words.count();
            words.grow_to(count + BATCH)?;
            free.extend(count as Slot..words.count() as Slot);
        }
        let slot = free.pop().expect("a batch was added");
        Ok(Beacon {
            place: words.remote(slot),
            home: Arc::clone(self),
            slot,
        })
    }
}

/// It goes dark when it is dropped.
pub struct Beacon {
    place: Remote,
    slot: Slot,
    home: Arc<Beacons>,
}

impl Beacon {
    pub fn place(&self) -> Remote {
        self.place
    }

    pub fn show(&mut self, light: u32) {
        let word = ptr::with_exposed_provenance_mut::<u32>(self.place.address as usize);
        // SAFETY: the word is this beacon's, and `home` keeps it mapped.
        unsafe { word.write_volatile(light) };
    }
}

impl Drop for Beacon {
    fn drop(&mut self) {
        // A forked child has neither the words nor, perhaps, the lock.
        if !self.home.device.is_inherited() {
            self.show(DARK);
            self.home.words.lock().1.push(self.slot);
        }
    }
}

/// Where probes put what they read: a word for each initiator.
pub struct Sightings(Buffers);

impl Sightings {
    pub fn new(device: &Arc<Device>, initiators: usize) -> Result<Self> {
        let mut words = Buffers::new(device, WORD);
        words.grow_to(initiators)?;
        Ok(Self(words))
    }

    pub fn span(&self, initiator: usize) -> Span {
        self.0.span(initiator as Slot, WORD)
    }

    /// What the initiator's last finished probe saw.
    pub fn read(&self, initiator: usize) -> u32 {
        let word = ptr::with_exposed_provenance::<u32>(self.span(initiator).address);
        // SAFETY: the word is mapped and aligned.
        unsafe { word.read_volatile() }
    }
}
