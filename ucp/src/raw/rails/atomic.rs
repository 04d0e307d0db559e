//! Every atomic operation in terms of a card's two: fetch-and-add and compare-and-swap on 8 bytes.
//!
//! The others guess the 8 bytes that hold their word, and swap in the result if the guess was
//! right. A wrong guess brings back the next one.

use crate::raw::{Atomic, AtomicKind};

pub fn is_native(atomic: Atomic) -> bool {
    atomic.width == 8 && matches!(atomic.kind, AtomicKind::Add | AtomicKind::CompareSwap)
}

/// Whether a region holds all 8 bytes around a word. If not, no card ever touches that word.
pub fn fits((start, len): (u64, usize), remote: u64) -> bool {
    let offset = (remote & !7).checked_sub(start);
    offset.is_some_and(|offset| offset.saturating_add(8) <= len as u64)
}

/// The word's value within the 8 bytes `around` it, and those bytes after the operation.
fn apply(atomic: Atomic, remote: u64, around: u64) -> (u64, u64) {
    let (shift, mask) = (remote % 8 * 8, u64::MAX >> (64 - 8 * atomic.width));
    let old = around >> shift & mask;
    let new = match atomic.kind {
        AtomicKind::Add => old.wrapping_add(atomic.value),
        AtomicKind::And => old & atomic.value,
        AtomicKind::Or => old | atomic.value,
        AtomicKind::Xor => old ^ atomic.value,
        AtomicKind::CompareSwap if old != atomic.compare & mask => old,
        AtomicKind::Swap | AtomicKind::CompareSwap => atomic.value,
    };
    (old, around & !(mask << shift) | (new & mask) << shift)
}

/// The address, the value and the comparand of the card's next operation.
pub fn attempt(atomic: Atomic, remote: u64, guess: u64) -> (u64, u64, Option<u64>) {
    match atomic.kind {
        _ if !is_native(atomic) => (remote & !7, apply(atomic, remote, guess).1, Some(guess)),
        AtomicKind::Add => (remote, atomic.value, None),
        _ => (remote, atomic.value, Some(atomic.compare)),
    }
}

/// The word's old value, if the attempt that found these bytes has ended the operation.
pub fn verdict(atomic: Atomic, remote: u64, guess: u64, found: u64) -> Option<u64> {
    let (old, after) = apply(atomic, remote, found);
    // An operation that would change nothing took place when the bytes were read.
    (is_native(atomic) || found == guess || after == found).then_some(old)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_add_wraps_without_touching_its_neighbour() {
        let add = Atomic {
            kind: AtomicKind::Add,
            width: 4,
            value: 2,
            compare: 0,
            fetch: true,
        };
        let word = 0x7_ffff_ffff;
        assert_eq!(verdict(add, 16, 0, word), None);
        assert_eq!(attempt(add, 16, word), (16, 0x7_0000_0001, Some(word)));
        assert_eq!(attempt(add, 20, word), (16, 0x9_ffff_ffff, Some(word)));
        assert_eq!(verdict(add, 20, word, word), Some(7));
        let inside = [12, 16, 20, 24].map(|remote| fits((12, 16), remote));
        assert_eq!(inside, [false, true, true, false]);
    }
}
