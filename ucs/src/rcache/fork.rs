//! Tells a forked child from its parent, with no system call and no handler.

// Maps a page that the kernel zeroes in children.
#![allow(unsafe_code)]

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

static WIPED: LazyLock<Option<&'static AtomicU64>> = LazyLock::new(|| {
    let (len, rights) = (size_of::<AtomicU64>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel picks the address of a zeroed page, which is never unmapped.
    unsafe {
        let page = mm::mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE).ok()?;
        mm::madvise(page, len, Advice::LinuxWipeOnFork).ok()?;
        Some(AtomicU64::from_ptr(page.cast()))
    }
});

/// A number that differs from what any ancestor of this process got.
pub(super) fn generation() -> u64 {
    static LATEST: AtomicU64 = AtomicU64::new(0);
    let Some(word) = *WIPED else {
        return std::process::id().into();
    };
    if word.load(Relaxed) == 0 {
        // Whichever thread comes first decides.
        let _ = word.compare_exchange(0, LATEST.fetch_add(1, Relaxed) + 1, Relaxed, Relaxed);
    }
    word.load(Relaxed)
}
