//! Recognizes the arenas from which glibc's `malloc` serves threads other than the first.
//!
//! Their blocks reach the first thread too, once it has freed one. Open MPI's short collectives then
//! work in such a block on some ranks, and all ranks wait for those.

// Reads an arena's first words, by way of the kernel.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// An arena's first mapping starts at a multiple of this, is no longer, and is never unmapped.
const SPAN: usize = 64 << 20;
/// Bounds the system calls in a program whose buffers are spread over many spans.
const MOST_LOOKS: usize = 256;

#[derive(Default)]
pub(crate) struct Arenas {
    /// By a span's number, where its arena ends. That is its start if it was found to have none.
    ends: [AtomicUsize; 32],
    looks: AtomicUsize,
}

impl Arenas {
    #[inline(always)]
    fn end_near(&self, address: usize) -> &AtomicUsize {
        &self.ends[address / SPAN % self.ends.len()]
    }

    #[inline(always)]
    pub fn holds(&self, address: usize) -> bool {
        let end = self.end_near(address).load(Relaxed);
        address < end && (end - 1) / SPAN == address / SPAN
    }

    /// Finds out whether an address is in an arena, unless its span is known to have none.
    #[inline]
    pub fn look_at(&self, address: usize) {
        let (start, end) = (address / SPAN * SPAN, self.end_near(address));
        if end.load(Relaxed) != start && self.looks.load(Relaxed) < MOST_LOOKS {
            self.looks.fetch_add(1, Relaxed);
            let len = arena_len(start).filter(|&len| address - start < len);
            end.store(start + len.unwrap_or(0), Relaxed);
        }
    }
}

/// How much has been in use of the arena whose first mapping starts here, if one does.
#[cold]
fn arena_len(start: usize) -> Option<usize> {
    let mut words = [0_usize; 4];
    let range = |start: *mut usize| libc::iovec {
        iov_base: start.cast(),
        iov_len: size_of::<[usize; 4]>(),
    };
    let (local, remote) = (range(words.as_mut_ptr()), range(start as *mut usize));
    // SAFETY: the local range is `words`. The kernel checks the other, and a failure leaves zeros.
    unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
    // The arena's state follows its first mapping's header, whose length depends on the version.
    let [state, earlier_mapping, len, greatest_len] = words;
    let is_first = matches!(state.wrapping_sub(start), 32 | 48) && earlier_mapping == 0;
    let is_sized = 0 < len && len <= greatest_len && greatest_len <= SPAN;
    let is_paged = (len | greatest_len).is_multiple_of(rustix::param::page_size());
    (cfg!(target_env = "gnu") && is_first && is_sized && is_paged).then_some(greatest_len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threads_blocks_are_known_after_a_look() {
        // Sanitizers bring their own allocator.
        // SAFETY: the call only reads the allocator's counters.
        let is_glibc = unsafe { libc::mallinfo() }.arena != 0;
        let block = std::thread::spawn(|| Box::new([0_u8; 4000]))
            .join()
            .unwrap();
        let (arenas, address) = (Arenas::default(), block.as_ptr().addr());
        assert!(!arenas.holds(address));
        arenas.look_at(address);
        assert_eq!(arenas.holds(address), is_glibc);
        let start = address / SPAN * SPAN;
        for other in [
            start - 1,
            start + SPAN,
            address + 32 * SPAN,
            address - 32 * SPAN,
        ] {
            assert!(!arenas.holds(other), "{other:#x}");
        }
    }

    #[test]
    fn other_memory_is_never_known_and_costs_few_looks() {
        let (arenas, mapped) = (Arenas::default(), vec![0_u8; 2 * SPAN + 1]);
        let inside = mapped.as_ptr().addr().next_multiple_of(SPAN) + 100;
        for _ in 0..1000 {
            arenas.look_at(inside);
        }
        assert!(!arenas.holds(inside));
        assert_eq!(arenas.looks.load(Relaxed), 1);
        for unmapped in (0..1000).map(|span| usize::MAX - span * SPAN) {
            arenas.look_at(unmapped);
            assert!(!arenas.holds(unmapped));
        }
        assert_eq!(arenas.looks.load(Relaxed), MOST_LOOKS);
    }
}
