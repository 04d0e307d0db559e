//! Storage for requests. A slot is our header followed by the program's own bytes, and the
//! program's handle is the address where the two meet. Slots never move.

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::mem::offset_of;
use std::ptr::{self, NonNull};

use crate::abi::*;
use crate::code::{Code, Result, invalid};
use crate::datatype::Packing;
use crate::request::{Request, Task};

const CACHE_LINE: usize = 64;
const SLOTS_PER_CHUNK: usize = 64;

/// The bytes below a request's handle that are ours, whoever supplies the storage.
pub const HEADER_SIZE: usize = size_of::<Header>().next_multiple_of(CACHE_LINE);

/// Each field is written only when it is needed, so a header is reached through raw pointers.
#[repr(C)]
pub struct Header {
    /// Valid while the slot is on the free list.
    next_free: *mut Header,
    /// Valid once an operation is pending, or has completed into it.
    pub request: Request,
    /// Valid if the request says so.
    pub task: Task,
    /// Valid while an operation with a generic datatype runs.
    pub packing: Packing,
}

// The commonest receives touch one cache line.
const _: () = assert!(offset_of!(Header, task) == CACHE_LINE);

impl Header {
    #[inline(always)]
    pub fn of(handle: Opaque) -> *mut Self {
        handle.wrapping_byte_sub(HEADER_SIZE).cast()
    }

    #[inline(always)]
    pub fn handle(header: *mut Self) -> Opaque {
        header.wrapping_byte_add(HEADER_SIZE).cast()
    }
}

/// The program's part of each slot.
#[derive(Clone, Copy)]
pub struct UserArea {
    pub size: usize,
    /// Runs once for each slot, not for each operation.
    pub init: Option<RequestHook>,
    pub cleanup: Option<RequestHook>,
}

pub struct Pool {
    /// The cookie for an operation that may end at once. It leaves the pool only if that operation
    /// turns out to need a request.
    spare: Cell<*mut Header>,
    free: Cell<*mut Header>,
    chunks: RefCell<Vec<NonNull<u8>>>,
    chunk_layout: Layout,
    user_area: UserArea,
}

impl Pool {
    pub fn new(user_area: UserArea) -> Result<Self> {
        let chunk_layout = (user_area.size.checked_add(HEADER_SIZE))
            .and_then(|size| {
                size.checked_next_multiple_of(CACHE_LINE)?
                    .checked_mul(SLOTS_PER_CHUNK)
            })
            .and_then(|size| Layout::from_size_align(size, CACHE_LINE).ok())
            .ok_or_else(|| invalid("the context's request_size is too large"))?;
        Ok(Self {
            spare: Cell::default(),
            free: Cell::default(),
            chunks: RefCell::default(),
            chunk_layout,
            user_area,
        })
    }

    /// The same slot every time, until [`take_spare`](Self::take_spare).
    #[inline(always)]
    pub fn spare(&self) -> Result<*mut Header> {
        if self.spare.get().is_null() {
            self.spare.set(self.get()?);
        }
        Ok(self.spare.get())
    }

    /// Takes a slot out.
    #[inline(always)]
    pub fn get(&self) -> Result<*mut Header> {
        loop {
            match self.peek() {
                // SAFETY: `peek` has just given it.
                Some(slot) => return Ok(unsafe { self.take(slot) }),
                None => self.grow()?,
            }
        }
    }

    /// The first slot on the free list.
    #[inline(always)]
    pub fn peek(&self) -> Option<*mut Header> {
        NonNull::new(self.free.get()).map(NonNull::as_ptr)
    }

    /// # Safety
    /// `slot` must be what [`peek`](Self::peek) would give now.
    #[inline(always)]
    pub unsafe fn take(&self, slot: *mut Header) -> *mut Header {
        // SAFETY: the slot is on the free list.
        self.free.set(unsafe { (*slot).next_free });
        slot
    }

    #[inline(always)]
    pub fn take_spare(&self) {
        self.spare.set(ptr::null_mut());
    }

    /// # Safety
    /// `slot` must belong to this pool, and be neither in it nor in use.
    #[inline(always)]
    pub unsafe fn put(&self, slot: *mut Header) {
        // SAFETY: as required above.
        unsafe { (*slot).next_free = self.free.replace(slot) };
    }

    fn slots(&self, chunk: NonNull<u8>) -> impl Iterator<Item = *mut Header> {
        let stride = self.chunk_layout.size() / SLOTS_PER_CHUNK;
        let slot = move |index| chunk.as_ptr().wrapping_add(index * stride).cast();
        (0..SLOTS_PER_CHUNK).rev().map(slot)
    }

    #[cold]
    fn grow(&self) -> Result {
        // SAFETY: the layout is not empty.
        let chunk = NonNull::new(unsafe { alloc::alloc_zeroed(self.chunk_layout) });
        let chunk = chunk.ok_or(Code(UCS_ERR_NO_MEMORY))?;
        self.chunks.borrow_mut().push(chunk);
        for slot in self.slots(chunk) {
            // SAFETY: the slot is new, and has the room that the program's hook expects.
            unsafe {
                if let Some(init) = self.user_area.init {
                    init(Header::handle(slot));
                }
                self.put(slot);
            }
        }
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for chunk in self.chunks.take() {
            if let Some(cleanup) = self.user_area.cleanup {
                for slot in self.slots(chunk) {
                    // SAFETY: the program's hook expects every slot once.
                    unsafe { cleanup(Header::handle(slot)) };
                }
            }
            // SAFETY: `grow` allocated it with this layout, and requests end with their worker.
            unsafe { alloc::dealloc(chunk.as_ptr(), self.chunk_layout) };
        }
    }
}
