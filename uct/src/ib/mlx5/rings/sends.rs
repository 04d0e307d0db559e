//! A send queue: a ring of 64-byte blocks, its doorbell record, and its register.

use std::ptr;

use super::barrier::{self, Wide};
use super::segments::{self, Control, Segment, Sender, UNIT, Vector};
use crate::ib::brief::Brief;
use crate::ib::mlx5::sys::{self, QpView, SEND_WQE_BB as BLOCK};
use crate::ib::queue::{Remote, Span, Work};

/// The bytes of the longest request. A ring holds a fixed number of requests, as if each were this
/// long, so nothing has to count free blocks.
pub const MAX_REQUEST: usize = 4 * BLOCK;

const PREFIX: usize = 4;

/// The state of the register that all queue pairs of a thread domain share. It has two halves,
/// which take turns so that the core cannot merge one write with the next.
#[derive(Debug, Default)]
pub struct BlueFlame {
    /// All ones or all zeros.
    turn: usize,
}

#[derive(Debug)]
pub struct SendRing {
    start: *mut u8,
    /// The ring's bytes, less one.
    mask: usize,
    record: *mut u32,
    register: *mut u8,
    /// The bytes in each half of the register: 0 if it takes doorbells only.
    half: usize,
    /// The longest request that goes through the register itself.
    flame: usize,
    sender: Sender,
    /// The blocks posted so far.
    produced: u16,
}

// SAFETY: the memory belongs to the queue pair, and every post leaves the core's buffers flushed.
unsafe impl Send for SendRing {}

impl SendRing {
    /// The most bytes that a message or a write carries in its request, with or without an address
    /// vector.
    pub const fn max_inline(vector: bool) -> usize {
        MAX_REQUEST - PREFIX - UNIT - if vector { BLOCK } else { UNIT }
    }

    /// Returns `None` for a ring of a shape that this code does not know.
    ///
    /// # Safety
    /// The view must describe an unused queue pair that outlives the result. Only one thread at a
    /// time may post to the queue pairs that share its register.
    pub unsafe fn new(view: &QpView, number: u32, blue_flame: bool) -> Option<Self> {
        let (bytes, half) = (view.sq_blocks as usize * BLOCK, view.bf_size as usize);
        let known = view.sq_stride as usize == BLOCK
            && bytes.is_power_of_two()
            && bytes >= MAX_REQUEST
            && half.is_multiple_of(BLOCK);
        known.then(|| Self {
            start: view.sq_buf,
            mask: bytes - 1,
            record: view.dbrec.wrapping_add(sys::SND_DBR),
            register: view.bf_reg,
            half,
            flame: if blue_flame { half } else { 0 },
            sender: Sender::new(number),
            produced: 0,
        })
    }

    /// That of its queue pair.
    #[inline]
    pub fn number(&self) -> u32 {
        self.sender.number()
    }

    /// Starts at the first block again, as the card does after a reset.
    pub fn rewind(&mut self) {
        self.produced = 0;
    }

    /// How many requests may be unfinished.
    pub fn capacity(&self) -> usize {
        (self.mask + 1) / MAX_REQUEST
    }

    /// The address of the next request's byte at `offset`.
    #[inline(always)]
    fn at(&self, offset: usize) -> *mut u8 {
        let position = usize::from(self.produced) * BLOCK + offset;
        self.start.wrapping_add(position & self.mask)
    }

    /// Writes the address vector, if any, and returns the offset behind it.
    #[inline(always)]
    fn address(&mut self, vector: Option<&Vector>) -> usize {
        let Some(vector) = vector else { return UNIT };
        // SAFETY: it fills the rest of the first block.
        unsafe { self.at(0).add(UNIT).cast::<Vector>().write(*vector) };
        BLOCK
    }

    /// Copies bytes into the next request, around the ring's end if need be.
    fn copy(&mut self, offset: usize, bytes: &[u8]) {
        let target = self.at(offset);
        let room = self.mask + 1 - (target.addr() - self.start.addr());
        let (first, second) = bytes.split_at(bytes.len().min(room));
        // SAFETY: `first` ends within the ring, and callers keep `second` shorter than a request.
        unsafe {
            ptr::copy_nonoverlapping(first.as_ptr(), target, first.len());
            if !second.is_empty() {
                ptr::copy_nonoverlapping(second.as_ptr(), self.start, second.len());
            }
        }
    }

    /// Writes an inline segment at `offset`, and returns the request's units.
    ///
    /// # Panics
    /// If that makes the request too long.
    #[inline]
    fn carry<const N: usize>(&mut self, mut offset: usize, parts: [&[u8]; N]) -> usize {
        let len = parts.iter().map(|part| part.len()).sum();
        assert!(offset + PREFIX + len <= MAX_REQUEST);
        if len != 0 {
            // SAFETY: a unit never straddles the ring's end.
            unsafe {
                self.at(offset)
                    .cast::<[u8; PREFIX]>()
                    .write(segments::inline_prefix(len))
            };
            offset += PREFIX;
        }
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            self.copy(offset, part);
            offset += part.len();
        }
        offset.div_ceil(UNIT)
    }

    /// Writes a segment at `offset`, and moves that on.
    #[inline]
    fn add(&mut self, offset: &mut usize, segment: Segment) {
        // SAFETY: a unit never straddles the ring's end.
        unsafe { self.at(*offset).cast::<Segment>().write(segment) };
        *offset += UNIT;
    }

    /// Posts a write of bytes that the request carries itself.
    pub fn post_write(
        &mut self,
        flame: &mut BlueFlame,
        vector: Option<&Vector>,
        bytes: &[u8],
        to: Remote,
        signal: bool,
    ) {
        let mut offset = self.address(vector);
        self.add(&mut offset, segments::remote(to));
        let units = self.carry(offset, [bytes]);
        self.ring(flame, Control::plain(sys::OPCODE_RDMA_WRITE, signal), units);
    }

    /// Posts a message of up to [`max_inline`](Self::max_inline) bytes, which the request carries.
    #[inline(never)]
    pub fn post_inline<const N: usize>(
        &mut self,
        flame: &mut BlueFlame,
        control: Control,
        vector: Option<&Vector>,
        parts: [&[u8]; N],
    ) {
        let offset = self.address(vector);
        let units = self.carry(offset, parts);
        self.ring(flame, control, units);
    }

    /// The same for a head of a fixed length and its payload.
    #[inline(always)]
    pub fn post_short<const N: usize>(
        &mut self,
        flame: &mut BlueFlame,
        control: Control,
        vector: Option<&Vector>,
        head: [u8; N],
        payload: &[u8],
    ) {
        let Some(brief) = Brief::new(payload) else {
            return self.post_inline(flame, control, vector, [&{ head }, payload]);
        };
        let (first, offset) = (self.at(0), vector.map_or(UNIT, |_| BLOCK));
        assert!(offset % BLOCK + PREFIX + N + Brief::MAX <= BLOCK);
        let last = self.at(offset / BLOCK * BLOCK);
        // SAFETY: the vector fills the first block, and the inline segment lies within one block,
        // which the card does not read until it is told of it.
        unsafe {
            let segment = last.add(offset % BLOCK);
            segment.add(PREFIX).cast::<[u8; N]>().write(head);
            brief.copy_to(&mut *segment.add(PREFIX + N).cast());
            let prefix = segments::inline_prefix(N + payload.len());
            segment.cast::<[u8; PREFIX]>().write(prefix);
            if let Some(vector) = vector {
                first.add(UNIT).cast::<Vector>().write(*vector);
            }
        }
        let units = (offset + PREFIX + N + UNIT - 1 + payload.len()) / UNIT;
        self.ring_blocks(flame, control, first, units, 1 + offset / BLOCK);
    }

    /// Posts a request that names its memory.
    ///
    /// # Safety
    /// The card may use the span until the request is over.
    #[inline]
    pub unsafe fn post(
        &mut self,
        flame: &mut BlueFlame,
        work: Work,
        vector: Option<&Vector>,
        signal: bool,
    ) {
        let (opcode, immediate, span, remote, operands) = match work {
            Work::Send(immediate, span) => (sys::OPCODE_SEND_IMM, immediate, span, None, None),
            Work::Write(span, to) => (sys::OPCODE_RDMA_WRITE, 0, span, Some(to), None),
            Work::Read(span, from) => (sys::OPCODE_RDMA_READ, 0, span, Some(from), None),
            Work::FetchAdd(span, word, add) => {
                (sys::OPCODE_ATOMIC_FA, 0, span, Some(word), Some((add, 0)))
            }
            Work::CompareSwap {
                result,
                word,
                compare,
                swap,
            } => (
                sys::OPCODE_ATOMIC_CS,
                0,
                result,
                Some(word),
                Some((swap, compare)),
            ),
        };
        let mut offset = self.address(vector);
        if let Some(remote) = remote {
            self.add(&mut offset, segments::remote(remote));
        }
        if let Some((swap_or_add, compare)) = operands {
            self.add(&mut offset, segments::atomic(swap_or_add, compare));
        }
        if span.len != 0 {
            self.add(&mut offset, segments::data(span));
        }
        let control = Control {
            opcode,
            immediate,
            signal,
        };
        self.ring(flame, control, offset / UNIT);
    }

    /// # Safety
    /// As for [`post`](Self::post). The span must not be empty.
    #[inline]
    pub unsafe fn post_datagram(
        &mut self,
        flame: &mut BlueFlame,
        vector: &Vector,
        span: Span,
        signal: bool,
    ) {
        let mut offset = self.address(Some(vector));
        self.add(&mut offset, segments::data(span));
        self.ring(flame, Control::datagram(signal), offset / UNIT);
    }

    #[inline]
    fn ring(&mut self, flame: &mut BlueFlame, control: Control, units: usize) {
        self.ring_blocks(
            flame,
            control,
            self.at(0),
            units,
            units.div_ceil(BLOCK / UNIT),
        );
    }

    /// Completes the next request, which starts at `first`, with its control segment, and tells
    /// the card.
    #[inline(always)]
    fn ring_blocks(
        &mut self,
        flame: &mut BlueFlame,
        control: Control,
        first: *mut u8,
        units: usize,
        blocks: usize,
    ) {
        let segment = control.segment(self.sender, self.produced, units);
        let produced = self.produced.wrapping_add(blocks as u16);
        self.produced = produced;
        // SAFETY: the ring, the record and the register are the queue pair's. No more than
        // one of its halves is written.
        unsafe {
            first.cast::<Segment>().write(segment);
            // The card may read the record at any time, and then fetches what it counts.
            barrier::to_device();
            self.record.write_volatile(u32::from(produced).to_be());
            barrier::flush();
            let register = self.register.add(flame.turn & self.half);
            flame.turn = !flame.turn;
            if blocks * BLOCK <= self.flame {
                // With the whole request in its register, the card need not fetch it.
                let mut block = first;
                for index in 0..blocks {
                    copy_block(block, register.add(index * BLOCK));
                    let next = block.addr() - self.start.addr() + BLOCK;
                    block = self.start.add(next & self.mask);
                }
            } else {
                register
                    .cast::<u64>()
                    .write_volatile(first.cast::<u64>().read());
            }
        }
        // Otherwise the write could linger in this core, and even be overtaken by the next one.
        barrier::flush();
    }
}

/// Stores a block in ascending order, which `memcpy` does not promise.
#[inline(always)]
unsafe fn copy_block(block: *const u8, register: *mut u8) {
    // SAFETY: the caller gives two aligned blocks.
    unsafe {
        let parts = block.cast::<[Wide; BLOCK / size_of::<Wide>()]>().read();
        for (index, part) in parts.into_iter().enumerate() {
            register.cast::<Wide>().add(index).write_volatile(part);
        }
    }
}
