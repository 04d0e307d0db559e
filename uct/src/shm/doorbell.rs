//! A page for each worker, on which peers mark the links that it should start polling.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use ucs::Result;

use crate::shared_memory::Mapping;

/// Links whose slots differ by a multiple of this share a mark.
pub(super) const MARKS: usize = 64 * 64;

// Places in the page, in words.
/// One bit for each word of marks that may have some.
const SUMMARY: usize = 0;
const ASLEEP: usize = 1;
const FIRST_MARKS: usize = 16;
const WORDS: usize = FIRST_MARKS + MARKS / 64;

/// A peer only ever sets bits, so one that dies or stops midway holds nobody else up.
pub(super) struct Doorbell(Mapping);

impl Doorbell {
    pub fn create() -> Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::create("ferrux-doorbell", WORDS * 8)?;
        Ok((Self(mapping.private()), file))
    }

    pub fn open(file: OwnedFd) -> Result<Self> {
        Ok(Self(Mapping::open(file, WORDS * 8)?.private()))
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        &self.0.words()[index]
    }

    /// Marks a link, and returns whether its worker must be woken to see that.
    pub fn ring(&self, slot: u32) -> bool {
        let mark = slot as usize % MARKS;
        self.word(FIRST_MARKS + mark / 64)
            .fetch_or(1 << (mark % 64), SeqCst);
        self.word(SUMMARY).fetch_or(1 << (mark / 64), SeqCst);
        self.word(ASLEEP).load(SeqCst) != 0
    }

    #[inline]
    pub fn has_rung(&self) -> bool {
        self.word(SUMMARY).load(Relaxed) != 0
    }

    /// Clears the summary, and returns the groups of marks that must now be taken.
    pub fn take_groups(&self) -> impl Iterator<Item = usize> + use<> {
        bits(self.word(SUMMARY).swap(0, SeqCst))
    }

    /// Clears a group's marks, and returns them.
    pub fn take_marks(&self, group: usize) -> impl Iterator<Item = usize> + use<> {
        bits(self.word(FIRST_MARKS + group).swap(0, SeqCst)).map(move |bit| group * 64 + bit)
    }

    /// Before sleeping, the worker must follow this with a fence and a last look.
    pub fn set_asleep(&self, asleep: bool) {
        self.word(ASLEEP).store(asleep.into(), Relaxed);
    }
}

/// The places of a word's set bits.
pub(super) fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}
