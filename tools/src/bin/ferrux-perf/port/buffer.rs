//! Message buffers in any memory, and the patterns that prove their delivery.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context as _, Result, bail, ensure};
use ucp::raw::{Access, Context, Data, Iov, Region};
use uct::MemoryType;

use crate::case::{Case, Layout, Side};

/// Patterns are made and checked in chunks of this size.
const CHUNK: usize = 1 << 20;
const PAGE: usize = 4096;

/// One worker's buffers.
pub struct Buffers {
    pub send: Buffer,
    pub recv: Buffer,
}

impl Buffers {
    pub fn new(context: &Arc<Context>, case: &Case) -> Result<Self> {
        Ok(Self {
            send: Buffer::new(context, case, case.send)?,
            recv: Buffer::new(context, case, case.recv)?,
        })
    }
}

/// Room for some messages, each in a slot of its own.
pub struct Buffer {
    context: Arc<Context>,
    pub(super) region: Region,
    /// What `region` maps, unless the library allocated it.
    _heap: Vec<u8>,
    pub(super) memory: MemoryType,
    /// What the library is told of `memory`.
    pub(super) hint: Option<MemoryType>,
    slots: Vec<Box<[Iov]>>,
    scattered: bool,
    size: usize,
}

impl Buffer {
    fn new(context: &Arc<Context>, case: &Case, side: Side) -> Result<Self> {
        let (memory, scattered) = (side.memory.0, side.layout == Layout::Iov);
        if memory != MemoryType::Host {
            crate::gpu::domain(context, memory)?;
        }
        let span = if scattered { case.span() } else { case.size() };
        let len = (span * case.slots()).max(1);
        let mut heap = Vec::new();
        let region = if case.heap && memory == MemoryType::Host {
            heap = vec![0; len + PAGE];
            let address = heap.as_mut_ptr().expose_provenance().next_multiple_of(PAGE);
            // SAFETY: the range lies in `heap`, which is never touched again and is dropped after
            // the region.
            unsafe { context.map(Iov { address, len }, Some(memory), Access::all()) }
        } else {
            context.allocate(len, memory, Access::all())
        };
        let region =
            region.with_context(|| format!("cannot get {len} bytes of {memory} memory"))?;
        if let Some(gpu) = &case.gpu {
            gpu.check_buffer(context, memory, region.range())?;
        }

        let whole = [case.size()];
        let lengths = if scattered { &case.pieces[..] } else { &whole };
        let slot = |index: usize| {
            let mut next = region.range().address + index * span;
            Box::from_iter(lengths.iter().map(|&len| {
                let address = next;
                next += len.max(case.stride);
                Iov { address, len }
            }))
        };
        Ok(Self {
            context: context.clone(),
            slots: (0..case.slots()).map(slot).collect(),
            region,
            _heap: heap,
            memory,
            hint: case.known_memory.then_some(memory),
            scattered,
            size: case.size(),
        })
    }

    pub(super) fn pieces(&self, slot: usize) -> &[Iov] {
        &self.slots[slot]
    }

    /// A slot's distance from the first.
    pub(super) fn offset(&self, slot: usize) -> u64 {
        (self.slots[slot][0].address - self.region.range().address) as u64
    }

    /// Describes a slot. It stays true for as long as the buffer lives, wherever that moves.
    #[inline(always)]
    pub(super) fn data(&self, slot: usize) -> Data {
        let pieces = self.pieces(slot);
        match self.scattered {
            true => Data::Scattered(NonNull::from(pieces), self.hint),
            false => Data::Contiguous(pieces[0], self.hint),
        }
    }

    /// Calls `visit` with the parts of `len` bytes from `start` on in a slot's message: the address
    /// of each, and its place among those bytes.
    fn parts(
        &self,
        slot: usize,
        start: usize,
        len: usize,
        mut visit: impl FnMut(usize, std::ops::Range<usize>) -> Result<()>,
    ) -> Result<()> {
        ensure!(
            start + len <= self.size,
            "a message is longer than was agreed"
        );
        let mut position = 0;
        for piece in self.pieces(slot) {
            let (from, to) = (start.max(position), (start + len).min(position + piece.len));
            if from < to {
                visit(piece.address + from - position, from - start..to - start)?;
            }
            position += piece.len;
        }
        Ok(())
    }

    pub fn write(&self, slot: usize, start: usize, bytes: &[u8]) -> Result<()> {
        self.parts(slot, start, bytes.len(), |address, range| {
            let part = &bytes[range];
            let source = part.as_ptr().expose_provenance();
            // SAFETY: `address` has room for the part inside the region.
            Ok(unsafe { self.context.copy(address, source, part.len()) }?)
        })
    }

    pub fn read(&self, slot: usize, start: usize, bytes: &mut [u8]) -> Result<()> {
        self.parts(slot, start, bytes.len(), |address, range| {
            let part = &mut bytes[range];
            let target = part.as_mut_ptr().expose_provenance();
            // SAFETY: the part's bytes at `address` lie inside the region.
            Ok(unsafe { self.context.copy(target, address, part.len()) }?)
        })
    }

    /// Sets the last byte of a message, which a put's target polls.
    #[inline]
    pub fn set_mark(&self, slot: usize, mark: u8) -> Result<()> {
        match self.host_mark(slot) {
            Some(byte) => byte.store(mark, Ordering::Relaxed),
            None => self.write(slot, self.size - 1, &[mark])?,
        }
        Ok(())
    }

    #[inline]
    pub fn mark(&self, slot: usize) -> Result<u8> {
        if let Some(byte) = self.host_mark(slot) {
            return Ok(byte.load(Ordering::Acquire));
        }
        let mut mark = [0];
        self.read(slot, self.size - 1, &mut mark)?;
        Ok(mark[0])
    }

    #[inline]
    fn host_mark(&self, slot: usize) -> Option<&AtomicU8> {
        let last = self.pieces(slot).last()?;
        (self.memory == MemoryType::Host && last.len > 0).then(|| {
            let byte = std::ptr::with_exposed_provenance_mut(last.address + last.len - 1);
            // SAFETY: the byte is host memory inside the region, which lives as long as `self`.
            unsafe { AtomicU8::from_ptr(byte) }
        })
    }

    /// Writes the message that `seed` stands for.
    pub fn fill(&self, slot: usize, seed: u64) -> Result<()> {
        (0..self.size).step_by(CHUNK).try_for_each(|start| {
            self.write(
                slot,
                start,
                &pattern(seed, start, CHUNK.min(self.size - start)),
            )
        })
    }

    /// Fails unless the first `len` bytes are those that `fill` makes of `seed`.
    pub fn check(&self, slot: usize, seed: u64, len: usize) -> Result<()> {
        for start in (0..len).step_by(CHUNK) {
            let expected = pattern(seed, start, CHUNK.min(len - start));
            let mut found = vec![0; expected.len()];
            self.read(slot, start, &mut found)?;
            if found != expected {
                let same = found.iter().zip(&expected).take_while(|(a, b)| a == b);
                let index = same.count();
                bail!(
                    "wrong data: byte {} of {} is {:#04x}, not {:#04x}",
                    start + index,
                    self.size,
                    found[index],
                    expected[index]
                );
            }
        }
        Ok(())
    }
}

/// Bytes that depend on both the seed and their place. `start` is a multiple of 8.
fn pattern(seed: u64, start: usize, len: usize) -> Vec<u8> {
    let word = |index: usize| {
        let mixed = (seed.rotate_left(36) ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 32)
            .wrapping_mul(0xd6e8_feb8_6659_fd93)
            .to_be_bytes()
    };
    let mut bytes =
        Vec::from_iter((start / 8..(start + len).div_ceil(8)).map(word)).into_flattened();
    bytes.truncate(len);
    bytes
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use ucs::config::Settings;

    use super::*;
    use crate::args::TestArgs;

    #[test]
    fn a_check_finds_one_wrong_byte_and_a_stale_message() -> Result<()> {
        let mut settings = Settings::defaults();
        settings.set("TLS", "self");
        let flags = TestArgs::parse_from(["", "-s", "5,0,2M", "-i", "3M", "-D", "iov"]);
        let case = flags.cases(true)?.remove(0);
        let buffer = Buffers::new(&Context::new(settings)?, &case)?.send;

        buffer.fill(0, 7)?;
        buffer.check(0, 7, case.size())?;
        assert!(buffer.check(0, 8, case.size()).is_err());

        buffer.set_mark(0, !buffer.mark(0)?)?;
        let error = buffer.check(0, 7, case.size()).unwrap_err().to_string();
        assert!(
            error.starts_with("wrong data: byte 2097156 of 2097157"),
            "{error}"
        );
        Ok(())
    }
}
