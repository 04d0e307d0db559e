//! Zeroed memory from the kernel or the heap.
// Maps, allocates and frees raw memory.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::config::Value;
use crate::{Error, Result, Status};

const HUGE_PAGE: usize = 2 << 20;
const CACHE_LINE: usize = 64;

/// A way to obtain memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllocMethod {
    /// Huge pages that the administrator has reserved.
    Huge,
    /// Transparent huge pages.
    Thp,
    /// An anonymous mapping.
    Mmap,
    /// The program's allocator.
    Heap,
    /// UCX's `md` and `md:<name>`: a transport's own memory. Pools pass over it.
    MemoryDomain,
}

impl Value for AllocMethod {
    fn parse(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        match text.split_once(':') {
            Some((method, _)) => (method.trim() == "md").then_some(Self::MemoryDomain),
            None => match text.trim() {
                "huge" => Some(Self::Huge),
                "thp" => Some(Self::Thp),
                "mmap" => Some(Self::Mmap),
                "heap" => Some(Self::Heap),
                "md" => Some(Self::MemoryDomain),
                _ => None,
            },
        }
    }

    fn grammar() -> String {
        "huge | thp | mmap | heap | md[:<name>]".into()
    }
}

/// Owns zero-initialized memory that starts on a cache line.
pub(super) struct Region {
    start: NonNull<u8>,
    /// What was obtained, which alignment makes larger than what is used.
    base: NonNull<u8>,
    origin: Origin,
}

enum Origin {
    Mapping { len: usize },
    Heap(Layout),
}

// SAFETY: a region is plain memory, which any thread may free.
unsafe impl Send for Region {}
// SAFETY: a shared region gives out its address and never touches the memory.
unsafe impl Sync for Region {}

impl Region {
    /// At least `len` bytes, by the first of `methods` that works.
    pub fn allocate(len: usize, methods: &[AllocMethod]) -> Option<Self> {
        // A huge page is resident as a whole, so for a small region it is the last resort.
        let suits = |method: &&AllocMethod| {
            len >= HUGE_PAGE || !matches!(method, AllocMethod::Huge | AllocMethod::Thp)
        };
        let last_resorts = methods.iter().filter(|method| !suits(method));
        let mut order = methods.iter().filter(suits).chain(last_resorts);
        order.find_map(|method| match method {
            AllocMethod::Huge => Self::map(
                len.checked_next_multiple_of(HUGE_PAGE)?,
                MapFlags::HUGETLB | MapFlags::HUGE_2MB,
            ),
            AllocMethod::Thp => Self::map_transparent_huge(len),
            AllocMethod::Mmap => Self::map(len, MapFlags::empty()),
            AllocMethod::Heap => Self::from_heap(len),
            AllocMethod::MemoryDomain => None,
        })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    fn map(len: usize, flags: MapFlags) -> Option<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE | flags) };
        let base = NonNull::new(base.ok()?.cast())?;
        Some(Self {
            start: base,
            base,
            origin: Origin::Mapping { len },
        })
    }

    fn map_transparent_huge(len: usize) -> Option<Self> {
        let mut region = Self::map(len.checked_add(HUGE_PAGE)?, MapFlags::empty())?;
        region.start = align_up(region.base, HUGE_PAGE)?;
        // SAFETY: the range lies in the new mapping, and this advice leaves its contents alone.
        unsafe { mm::madvise(region.start.as_ptr().cast(), len, Advice::LinuxHugepage) }.ok()?;
        Some(region)
    }

    fn from_heap(len: usize) -> Option<Self> {
        // Aligned by hand: asked for a cache line, the allocator would write every page to zero it.
        let layout = Layout::array::<u8>(len.checked_add(CACHE_LINE)?).ok()?;
        // SAFETY: the layout's size is not zero.
        let base = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        let start = align_up(base, CACHE_LINE)?;
        Some(Self {
            start,
            base,
            origin: Origin::Heap(layout),
        })
    }
}

/// Zeroed, page-aligned memory of this process alone, in huge pages where the kernel has them.
pub struct Pages(Region);

impl Pages {
    /// Maps `len` bytes, which must be 1 or more.
    pub fn allocate(len: usize) -> Result<Self> {
        let region = Region::allocate(len, &[AllocMethod::Thp, AllocMethod::Mmap]);
        region.map(Self).ok_or_else(|| {
            let text = format!("cannot allocate {len} bytes; ask for less, or free some memory");
            Error::new(Status::NoMemory, text)
        })
    }

    /// The address of the first byte.
    pub fn address(&self) -> usize {
        self.0.start.as_ptr().expose_provenance()
    }
}

fn align_up(address: NonNull<u8>, alignment: usize) -> Option<NonNull<u8>> {
    NonNull::new(
        address
            .as_ptr()
            .map_addr(|at| at.next_multiple_of(alignment)),
    )
}

impl Drop for Region {
    fn drop(&mut self) {
        let base = self.base.as_ptr();
        match self.origin {
            Origin::Mapping { len } => {
                // SAFETY: this is the whole mapping that `map` made, and its users are gone.
                let _ = unsafe { mm::munmap(base.cast(), len) };
            }
            // SAFETY: `from_heap` allocated `base` with this layout, and its users are gone.
            Origin::Heap(layout) => unsafe { alloc::dealloc(base, layout) },
        }
    }
}
