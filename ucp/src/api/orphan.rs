//! Holders of buffers that the engine points into.

// Erases the buffer's type without a box, so that a detached send allocates nothing.
#![allow(unsafe_code)]

use std::mem::{ManuallyDrop, MaybeUninit};

/// A buffer that can move without claiming its bytes for itself, as moving a `Box` would.
pub(super) struct Aliased<B>(MaybeUninit<B>);

impl<B> Aliased<B> {
    #[inline(always)]
    pub fn new(buffer: B) -> Self {
        Self(MaybeUninit::new(buffer))
    }

    #[inline(always)]
    pub fn get_mut(&mut self) -> &mut B {
        // SAFETY: it holds a value from `new` on.
        unsafe { self.0.assume_init_mut() }
    }

    #[inline(always)]
    pub fn into_inner(self) -> B {
        // SAFETY: the same, and it is not dropped.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Aliased<B> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it holds a value from `new` on.
        unsafe { self.0.assume_init_drop() }
    }
}

type Room = MaybeUninit<[usize; 4]>;

/// Keeps the buffer of a request that nobody waits for, only in order to drop it later.
pub(super) struct Orphan {
    room: Room,
    drop: unsafe fn(&mut Room),
}

impl Orphan {
    pub fn new<T: Send + 'static>(value: T) -> Self {
        if size_of::<T>() <= size_of::<Room>() && align_of::<T>() <= align_of::<Room>() {
            // SAFETY: it fits.
            unsafe { Self::in_place(value) }
        } else {
            // SAFETY: a thin pointer fits.
            unsafe { Self::in_place(Box::new(value)) }
        }
    }

    /// # Safety
    /// `T` must be no larger and no more aligned than [`Room`].
    unsafe fn in_place<T>(value: T) -> Self {
        let mut room = Room::uninit();
        // SAFETY: the caller vouches for the size and the alignment.
        unsafe { room.as_mut_ptr().cast::<T>().write(value) };
        // SAFETY: this is called once, on the room that was just filled.
        let drop = |room: &mut Room| unsafe { room.as_mut_ptr().cast::<T>().drop_in_place() };
        Self { room, drop }
    }
}

impl Drop for Orphan {
    fn drop(&mut self) {
        // SAFETY: the function was made for the value in this room.
        unsafe { (self.drop)(&mut self.room) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn small_and_large_values_are_dropped_once() {
        let count = Arc::new(());
        let orphans = [
            Orphan::new(count.clone()),
            Orphan::new((count.clone(), 0_u128)),
            Orphan::new([(); 9].map(|()| count.clone())),
        ];
        assert_eq!(Arc::strong_count(&count), 12);
        drop(orphans);
        assert_eq!(Arc::strong_count(&count), 1);
    }
}
