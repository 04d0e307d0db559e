//! A shared receive queue. Its slots form a list, because queue pairs that share it finish their
//! receives in any order.

use super::barrier;
use super::segments::{self, Segment};
use crate::ib::mlx5::sys::{self, SrqLink, SrqView};
use crate::ib::queue::Span;

#[repr(C)]
struct Slot {
    link: SrqLink,
    data: Segment,
}

/// The list runs from the slots that the card holds through `head`, the first free one, to `tail`.
/// The card reads a slot's link along with the slot, so the tail is never posted.
#[derive(Debug)]
pub struct ReceiveList {
    start: *mut u8,
    stride: usize,
    /// The highest slot.
    mask: u16,
    record: *mut u32,
    head: u16,
    tail: u16,
    posted: u16,
}

// SAFETY: the memory belongs to the queue.
unsafe impl Send for ReceiveList {}

impl ReceiveList {
    /// Returns `None` for a queue of a shape that this code does not know.
    ///
    /// # Safety
    /// The view must describe an unused queue that outlives the result, and that nothing else posts
    /// to.
    pub unsafe fn new(view: &SrqView) -> Option<Self> {
        let (stride, tail) = (view.stride as usize, u16::try_from(view.tail).ok()?);
        if view.head != 0 || !(view.tail + 1).is_power_of_two() || stride < size_of::<Slot>() {
            return None;
        }
        let list = Self {
            start: view.buf,
            stride,
            mask: tail,
            record: view.dbrec,
            head: 0,
            tail,
            posted: 0,
        };
        if stride > size_of::<Slot>() {
            let end = segments::data(Span {
                address: 0,
                len: 0,
                lkey: sys::INVALID_LKEY,
            });
            // SAFETY: the stride, a power of two, has room for a second segment.
            (0..=tail)
                .for_each(|slot| unsafe { list.slot(slot).add(1).cast::<Segment>().write(end) });
        }
        Some(list)
    }

    /// How many receives it holds.
    pub fn capacity(&self) -> usize {
        self.mask.into()
    }

    #[inline]
    fn slot(&self, index: u16) -> *mut Slot {
        let offset = usize::from(index & self.mask) * self.stride;
        self.start.wrapping_add(offset).cast()
    }

    /// Posts a buffer, which the card sees after [`publish`](Self::publish).
    ///
    /// # Safety
    /// The card may write the buffer for as long as the queue exists.
    ///
    /// # Panics
    /// If the list is at its capacity.
    pub unsafe fn post(&mut self, buffer: Span) {
        assert_ne!(self.head, self.tail);
        self.post_segment(segments::data(buffer));
    }

    #[inline]
    fn post_segment(&mut self, data: Segment) {
        // SAFETY: the card does not hold the head.
        let slot = unsafe { &mut *self.slot(self.head) };
        slot.data = data;
        self.head = u16::from_be(slot.link.next_wqe_index);
        self.posted = self.posted.wrapping_add(1);
    }

    /// Frees a slot that a completion named and posts its buffer again. Returns the buffer's
    /// address: its bytes stay until [`publish`](Self::publish).
    #[inline]
    pub fn recycle(&mut self, index: u16) -> usize {
        // SAFETY: both slots lie in the queue, and the card never writes one.
        let data = unsafe {
            (*self.slot(self.tail)).link.next_wqe_index = index.to_be();
            (*self.slot(index)).data
        };
        self.tail = index;
        self.post_segment(data);
        u64::from_be(data[1]) as usize
    }

    #[inline]
    pub fn publish(&mut self) {
        barrier::hand_back();
        // SAFETY: the record is the queue's.
        unsafe { self.record.write_volatile(u32::from(self.posted).to_be()) };
    }
}
