//! Hints to the processor. Those for the caches take any address.

// They are single instructions.
#![allow(unsafe_code)]

use std::arch::asm;

/// What one hint covers, on most processors.
pub const LINE: usize = 64;

macro_rules! hints {
    ($($(#[$doc:meta])* $name:ident: $x86:literal, $arm:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(line: *const u8) {
            // SAFETY: a hint changes no value and cannot fault, and a processor without it ignores it.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86, in(reg) line, options(nostack, readonly, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($arm, in(reg) line, options(nostack, readonly, preserves_flags));
            }
        }
    )*};
}

hints! {
    /// Starts to fetch a line into the second cache, which can wait for more lines than the first.
    prefetch: "prefetcht1 [{}]", "prfm pldl2keep, [{}]";
    /// Starts to fetch a line that is about to be read.
    prefetch_for_reading: "prefetcht0 [{}]", "prfm pldl1keep, [{}]";
    /// Starts to take a line from every other core.
    prefetch_for_writing: "prefetchw [{}]", "prfm pstl1keep, [{}]";
    /// Moves a line to the cache that the cores share.
    demote: "cldemote [{}]", "/* {} */";
}

/// Holds later instructions back until the earlier ones are done. It takes far less than a pause.
#[inline(always)]
pub(crate) fn end_speculation() {
    // SAFETY: it changes no value, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_lfence();
    }
}
