//! Memory that one peer writes and reads back.

// Maps a vector.
#![allow(unsafe_code)]

use ucp::{Access, Context, MemoryType, Region};

/// The bytes for puts and gets. A counter follows them.
pub const LEN: usize = 512 << 10;

pub struct Window {
    pub region: Region,
    _backing: Vec<u64>,
}

impl Window {
    /// Peers reach memory that Ferrux has allocated by other paths than the caller's own.
    pub fn new(context: &Context, allocated: bool) -> Self {
        let (len, access) = (LEN + 8, Access::ReadWrite);
        let mut backing = vec![0; if allocated { 0 } else { len / 8 }];
        let region = match allocated {
            true => context.allocate(len, MemoryType::Host, access),
            // SAFETY: the region is dropped first, once its peer has gone or is calm.
            false => unsafe { context.map(backing.as_mut_ptr().cast(), len, access) },
        };
        Self {
            region: region.unwrap(),
            _backing: backing,
        }
    }
}
