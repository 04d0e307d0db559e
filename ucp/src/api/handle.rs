//! Shared ownership of one worker's state.

// Counts references by hand, under the worker's own lock: an `Arc` would cost every request two
// atomic read-modify-writes, even on a worker that no other thread can reach.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::alarm::Alarm;
use super::state::State;
use super::{Context, Worker};

pub trait Sealed: 'static {
    const SHARED: bool;
}

/// Which threads may use a [`Worker`] and the things that it made: [`Single`] or [`Multi`].
pub trait Mode: Sealed {}

/// Only the thread that made the worker. No operation takes a lock.
#[derive(Debug)]
pub enum Single {}

/// Any thread. Each operation takes the worker's lock, except during a [`Turn`].
#[derive(Debug)]
pub enum Multi {}

impl Mode for Single {}
impl Sealed for Single {
    const SHARED: bool = false;
}

impl Mode for Multi {}
impl Sealed for Multi {
    const SHARED: bool = true;
}

/// One thread's sole use of a worker, from [`Worker::turn`]. Dropping it ends the turn.
#[must_use = "the turn ends when this is dropped"]
pub struct Turn<'a> {
    _lock: ReentrantMutexGuard<'a, ()>,
}

impl fmt::Debug for Turn<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn").finish_non_exhaustive()
    }
}

/// The lock lies between the two counts, or they would be updated as one vector, which is slower.
#[repr(C)]
struct Core<M: Mode> {
    handles: Cell<usize>,
    /// In [`Multi`] mode, guards the two cells.
    lock: ReentrantMutex<()>,
    state: RefCell<State<M>>,
    alarm: Arc<Alarm>,
    context: Context,
}

impl<M: Mode> Core<M> {
    #[inline(always)]
    fn lock(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        M::SHARED.then(|| self.lock.lock())
    }
}

/// A counted reference to a worker's state.
pub(super) struct Handle<M: Mode>(NonNull<Core<M>>);

// SAFETY: in this mode the cells are touched only under the lock. All that the state holds may
// move between threads: the engine is `Send`, and so must be handlers and buffers.
unsafe impl Send for Handle<Multi> {}
// SAFETY: as above.
unsafe impl Sync for Handle<Multi> {}

impl<M: Mode> Handle<M> {
    pub fn new(state: State<M>, alarm: Alarm, context: Context) -> Self {
        Self(NonNull::from(Box::leak(Box::new(Core {
            lock: ReentrantMutex::new(()),
            handles: Cell::new(1),
            state: RefCell::new(state),
            alarm: Arc::new(alarm),
            context,
        }))))
    }

    #[inline(always)]
    fn core(&self) -> &Core<M> {
        // SAFETY: the core lives while any handle is counted.
        unsafe { self.0.as_ref() }
    }

    /// Lends the state. `act` should run none of the user's code, not even a destructor: if that
    /// came back to this worker, it would panic.
    #[inline(always)]
    pub fn with<T>(&self, act: impl FnOnce(&mut State<M>) -> T) -> T {
        let core = self.core();
        let _lock = core.lock();
        act(&mut core.state.borrow_mut())
    }

    /// [`with`](Self::with), then drops the handle without taking the lock again.
    #[inline(always)]
    pub fn finish_with<T>(self, act: impl FnOnce(&mut State<M>) -> T) -> T {
        let handle = ManuallyDrop::new(self);
        // SAFETY: the handle is neither used nor dropped afterwards.
        unsafe { Self::release(handle.0, |core| act(&mut core.state.borrow_mut())) }
    }

    /// # Safety
    /// The caller gives up one counted reference to `core`.
    #[inline(always)]
    unsafe fn release<T>(core: NonNull<Core<M>>, act: impl FnOnce(&Core<M>) -> T) -> T {
        let (value, left) = {
            // SAFETY: another thread can free the core only after it has taken the lock, and
            // unlocking is the last thing that this thread does to it.
            let core = unsafe { core.as_ref() };
            let _lock = core.lock();
            let value = act(core);
            core.handles.set(core.handles.get() - 1);
            (value, core.handles.get())
        };
        if left == 0 {
            // SAFETY: it came from a box, and that was its last reference.
            drop(unsafe { Box::from_raw(core.as_ptr()) });
        }
        value
    }

    pub fn alarm(&self) -> &Arc<Alarm> {
        &self.core().alarm
    }

    pub fn context(&self) -> &Context {
        &self.core().context
    }

    pub fn same_worker(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    /// The worker as handlers see it. A shared reference cannot drop it.
    pub fn as_worker(&self) -> &Worker<M> {
        // SAFETY: `Worker` is a transparent wrapper of a handle.
        unsafe { &*std::ptr::from_ref(self).cast() }
    }
}

impl Handle<Multi> {
    pub fn turn(&self) -> Turn<'_> {
        let _lock = self.core().lock.lock();
        Turn { _lock }
    }
}

impl<M: Mode> Clone for Handle<M> {
    #[inline(always)]
    fn clone(&self) -> Self {
        let core = self.core();
        let _lock = core.lock();
        core.handles.set(core.handles.get().strict_add(1));
        Self(self.0)
    }
}

impl<M: Mode> Drop for Handle<M> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this handle ends here.
        unsafe { Self::release(self.0, |_| ()) }
    }
}
