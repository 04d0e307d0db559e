//! Recognizes the arenas from which glibc's `malloc` serves threads other than the first.
//!
//! Their blocks reach the first thread too, once it has freed one. Open MPI's short collectives then
//! work in such a block on some ranks, and all ranks wait for those.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::rcache::maps;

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
            let len = arena_len(start, address).filter(|&len| address - start < len);
            end.store(start + len.unwrap_or(0), Relaxed);
        }
    }
}

/// How much has been in use of the arena whose first mapping starts here and holds `address`.
#[cold]
fn arena_len(start: usize, address: usize) -> Option<usize> {
    maps::anonymous(address).filter(|it| cfg!(target_env = "gnu") && it.contains(&start))?;
    // By way of the kernel, as another thread may unmap what is no arena.
    let mut words = [[0; size_of::<usize>()]; 7];
    let memory = File::open("/proc/self/mem").ok()?;
    (memory.read_exact_at(words.as_flattened_mut(), start as u64)).ok()?;
    header_len(start, words.map(usize::from_ne_bytes))
}

/// The same, from a mapping's header and the first word of the arena's state behind it.
fn header_len(start: usize, words: [usize; 7]) -> Option<usize> {
    let [state, earlier_mapping, len, greatest_len, ..] = words;
    let is_paged = |len: usize| len > 0 && len.is_multiple_of(rustix::param::page_size());
    // From version 2.35 on, the header also holds the size of its pages.
    let state = match state.wrapping_sub(start) {
        32 => words[4] as u64,
        48 if is_paged(words[4]) => words[6] as u64,
        _ => return None,
    };
    // The flag 2 marks every arena but the first.
    let (lock, flags) = (state as u32, state >> 32);
    let is_arena = earlier_mapping == 0 && lock <= 2 && matches!(flags, 2 | 3);
    let is_sized = is_paged(len) && is_paged(greatest_len) && len <= greatest_len;
    (is_arena && is_sized && greatest_len <= SPAN).then_some(greatest_len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threads_blocks_are_known_after_a_look() {
        // Sanitizers bring an allocator that leaves the heap empty.
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let is_glibc = maps.contains("[heap]");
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
    fn another_allocators_header_is_no_arenas() {
        let len = 1 << 20;
        let header = |state| header_len(SPAN, [SPAN + 32, 0, len, len, state, 0, 0]);
        assert_eq!(
            [header(2 << 32), header(0), header(2)],
            [Some(len), None, None]
        );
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
