//! Long copies within host memory. Above 2 KiB the C library uses a string instruction, which on
//! AMD's processors is often slower than a plain loop of vector moves.

// Follows the pointers that its callers vouch for.
#![allow(unsafe_code)]

use std::ptr;

/// The longest copy that the C library makes with vector moves.
pub(crate) const BELOW_STRINGS: usize = 2048;

/// What a copy is part of. From Zen 4 on, the string instruction is slow to start, and suits only a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// More copies may follow at once.
    Run,
    /// Somebody waits for just this one.
    Awaited,
}

/// [`ptr::copy`] in the way that is quickest here.
///
/// # Safety
/// As for that function.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize, pace: Pace) {
    // A sanitizer cannot see into assembly.
    #[cfg(all(target_arch = "x86_64", not(any(fuzzing, sanitizing))))]
    if len > BELOW_STRINGS {
        // SAFETY: the caller's promise, and the length suits.
        return unsafe { vectors::copy_long(from, to, len, pace) };
    }
    let _ = pace;
    // SAFETY: the caller's promise.
    unsafe { ptr::copy(from, to, len) }
}

/// In assembly, as the compiler would turn a loop back into a call.
#[cfg(all(target_arch = "x86_64", not(any(fuzzing, sanitizing))))]
mod vectors {
    use std::arch::asm;
    use std::ptr;

    use super::Pace;
    use crate::processor::Family;

    /// A longer copy is left to the C library, which may bypass the caches.
    const LONGEST_ON_ZEN3: usize = 512 << 10;
    /// From Zen 4 on, the loop is used up to a ring's longest record.
    const LONGEST_AWAITED: usize = 17 << 10;

    /// # Safety
    /// As for [`ptr::copy`], with at least 512 bytes.
    #[inline(never)]
    pub unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize, pace: Pace) {
        let is_apart = from.addr().abs_diff(to.addr()) >= len;
        // SAFETY: the caller's promise, and each family has those vectors.
        unsafe {
            match Family::here() {
                Family::Zen5 if is_apart && pace == Pace::Awaited && len <= LONGEST_AWAITED => {
                    by_64(from, to, len);
                }
                Family::Zen3 if is_apart && len <= LONGEST_ON_ZEN3 => by_32(from, to, len),
                _ => ptr::copy(from, to, len),
            }
        }
    }

    /// Loads vectors at an offset, and then stores them.
    macro_rules! block {
        ($move:literal, $at:literal, $($register:literal $place:literal),*) => {
            concat!(
                $($move, " ", $register, ", [{from} + ", $at, " + ", $place, "]\n",)*
                $($move, " [{to} + ", $at, " + ", $place, "], ", $register, "\n",)*
            )
        };
    }

    /// Counts its vectors from the end, as a payload in a ring ends where a line does.
    ///
    /// # Safety
    /// As for `ptr::copy_nonoverlapping`, with at least 512 bytes. The processor must have AVX-512.
    #[inline(always)]
    pub unsafe fn by_64(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise, as no block starts behind `last`.
        unsafe {
            asm!(
                block!("vmovdqu64", 0, "zmm16" 0),
                "2:",
                block!("vmovdqu64", "{at}", "zmm16" 0, "zmm17" 64, "zmm18" 128, "zmm19" 192),
                "add {at}, 256",
                "cmp {at}, {last}",
                "jb 2b",
                block!("vmovdqu64", "{last}", "zmm16" 0, "zmm17" 64, "zmm18" 128, "zmm19" 192),
                from = in(reg) from,
                to = in(reg) to,
                last = in(reg) len - 256,
                at = inout(reg) (len - 1) % 64 + 1 => _,
                out("zmm16") _, out("zmm17") _, out("zmm18") _, out("zmm19") _,
                options(nostack),
            );
        }
    }

    /// Aligns the stores, which pays on a Zen 3.
    ///
    /// # Safety
    /// As for `ptr::copy_nonoverlapping`, with at least 512 bytes. The processor must have AVX.
    #[inline(always)]
    pub unsafe fn by_32(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise, as no block starts behind `last`.
        unsafe {
            asm!(
                block!("vmovdqu", 0, "ymm0" 0),
                "2:",
                block!("vmovdqu", "rax", "ymm0" 0, "ymm1" 32, "ymm2" 64, "ymm3" 96),
                "add rax, 128",
                "cmp rax, rcx",
                "jb 2b",
                block!("vmovdqu", "rcx", "ymm0" 0, "ymm1" 32, "ymm2" 64, "ymm3" 96),
                "vzeroupper",
                from = in(reg) from,
                to = in(reg) to,
                in("rcx") len - 128,
                inout("rax") to.addr().wrapping_neg() % 32 => _,
                clobber_abi("C"),
                options(nostack),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Copies every length around the loops' bounds, at many alignments, and checks the bytes beside it too.
    fn check(copy: impl Fn(*const u8, *mut u8, usize)) {
        let source: Vec<u8> = (0..18 << 10).map(|at| (at % 251 + 1) as u8).collect();
        let near = |bound: usize| bound..bound + 260;
        for len in [512, BELOW_STRINGS - 2, (17 << 10) - 130]
            .into_iter()
            .flat_map(near)
        {
            for (from, to) in [(0, 0), (len % 64, 16), (1, len % 61), (63, 33)] {
                let mut target = vec![0; to + len + 300];
                copy(source[from..].as_ptr(), target[to..].as_mut_ptr(), len);
                assert_eq!(target[to..to + len], source[from..from + len]);
                assert!(
                    target[..to]
                        .iter()
                        .chain(&target[to + len..])
                        .all(|&byte| byte == 0)
                );
            }
        }
    }

    #[test]
    fn a_copy_fills_exactly_its_range() {
        for pace in [Pace::Run, Pace::Awaited] {
            // SAFETY: `check` passes valid ranges.
            check(|from, to, len| unsafe { copy(from, to, len, pace) });
        }
        // One processor takes at most one of the loops by itself.
        #[cfg(all(target_arch = "x86_64", not(any(fuzzing, sanitizing))))]
        // SAFETY: the ranges are also apart and long enough, and the processor has the vectors.
        unsafe {
            if is_x86_feature_detected!("avx") {
                check(|from, to, len| vectors::by_32(from, to, len));
            }
            if is_x86_feature_detected!("avx512f") {
                check(|from, to, len| vectors::by_64(from, to, len));
            }
        }
    }

    #[test]
    fn ranges_may_overlap() {
        for (from, to) in [(0, 1), (1, 0), (0, 4095), (4095, 0), (0, 4096), (7, 7)] {
            let mut bytes: Vec<u8> = (0..8192).map(|at| (at % 251) as u8).collect();
            let mut expected = bytes.clone();
            expected.copy_within(from..from + 4096, to);
            let start = bytes.as_mut_ptr();
            // SAFETY: both ranges are within `bytes`.
            unsafe { copy(start.add(from), start.add(to), 4096, Pace::Awaited) };
            assert_eq!(bytes, expected);
        }
    }
}
