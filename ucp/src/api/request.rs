//! Operations under way, and what they end with.

use std::mem::{self, ManuallyDrop};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;
use std::{fmt, thread};

use ucs::{Error, Status};

use super::handle::{Handle, Mode, Single};
use super::orphan::{Aliased, Orphan};
use super::slots::Owner;
use super::state::State;
use super::task::Ticket;
use crate::raw::{Engine, Outcome, RequestId};

/// How an operation ended. Its buffer comes back either way.
pub type Completion<B = ()> = Result<Done<B>, Failed<B>>;

/// An operation that succeeded.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Done<B = ()> {
    /// The buffer that the operation was given.
    pub buffer: B,
    /// After a receive: how many bytes it wrote at the start of the buffer.
    pub len: usize,
    /// After a tagged receive: the sender's tag.
    pub tag: u64,
    /// After an atomic operation: what the word held before.
    pub value: u64,
}

impl<B: AsRef<[u8]>> Done<B> {
    /// The bytes that were received.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer.as_ref()[..self.len]
    }
}

/// An operation that failed. `?` turns it into an [`Error`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failed<B = ()> {
    /// The buffer that the operation was given. A receive may have changed its contents.
    pub buffer: B,
    /// Why it failed.
    pub status: Status,
    /// After [`Status::Truncated`]: the length of the whole message. After a stream receive: how
    /// many bytes it wrote.
    pub len: usize,
    /// After [`Status::Truncated`]: the sender's tag.
    pub tag: u64,
}

#[inline]
pub(super) fn completion<B>(outcome: Outcome, buffer: B) -> Completion<B> {
    let Outcome { result, len, word } = outcome;
    let (tag, value) = (word, word);
    match result {
        Ok(()) => Ok(Done {
            buffer,
            len,
            tag,
            value,
        }),
        Err(status) => Err(Failed {
            buffer,
            status,
            len,
            tag,
        }),
    }
}

// These leave the buffer out, since it may be huge.
impl<B> fmt::Debug for Done<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Done");
        f.field("len", &self.len).finish_non_exhaustive()
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.status)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status {
            Status::Truncated => write!(f, "{} for {} bytes", self.status, self.len),
            status => status.fmt(f),
        }
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.status.into()
    }
}

/// A request that the engine has taken.
pub(super) struct Pending<M: Mode> {
    pub handle: Handle<M>,
    pub slot: usize,
    pub id: RequestId,
    pub ticket: Ticket,
}

pub(super) enum Stage<M: Mode> {
    Over(Outcome),
    Pending(Pending<M>),
}

impl<M: Mode> State<M> {
    #[inline(always)]
    fn ended(&self, slot: usize) -> Option<()> {
        (!self.slots[slot].pending).then_some(())
    }
}

impl<M: Mode> Handle<M> {
    /// Panics if a handler does.
    #[inline(never)]
    fn await_end(&self, slot: usize) {
        self.block_on(None, |state| state.ended(slot));
    }

    /// Runs none of the user's code before the end, since that could panic again.
    #[cold]
    fn force_end(&self, slot: usize, id: RequestId) {
        // Unlike a cancel, this also ends a receive whose sender has stalled.
        let expire = |engine: &mut Engine| engine.set_deadline(id, Instant::now());
        self.with(|state| state.engine.as_mut().map(expire));
        let pump = |state: &mut State<M>| {
            state.pump();
            state.ended(slot)
        };
        while self.with(pump).is_none() {
            thread::yield_now();
        }
        self.with(|state| state.slots.vacate(slot));
        self.notify();
    }

    #[cold]
    fn cancel(&self, id: RequestId) {
        let _ = self.control(|state| state.engine().map(|engine| engine.cancel(id)));
    }

    /// Leaves the buffer with the worker until the request is over.
    fn adopt(&self, slot: usize, buffer: Orphan) {
        // Until the worker has it, a panic must leak the buffer and not free it.
        let buffer = ManuallyDrop::new(buffer);
        let unneeded = self.with(|state| {
            let owner = Owner::Nobody(ManuallyDrop::into_inner(buffer));
            if state.slots[slot].pending {
                return mem::replace(&mut state.slots[slot].owner, owner);
            }
            state.slots.vacate(slot);
            owner
        });
        drop(unneeded);
    }
}

impl<M: Mode> Pending<M> {
    #[inline(always)]
    fn is_over(&self) -> bool {
        self.handle.with(|state| state.ended(self.slot)).is_some()
    }

    /// Frees the slot of a request that is over.
    #[inline(always)]
    fn retire(self) -> Outcome {
        let Self {
            handle,
            slot,
            mut ticket,
            ..
        } = self;
        ticket.withdraw(&handle);
        handle.finish_with(|state| state.slots.vacate(slot))
    }

    #[inline]
    fn abandon<B: Send + 'static>(mut self, buffer: B, cancel: bool) {
        self.handle.adopt(self.slot, Orphan::new(buffer));
        self.ticket.withdraw(&self.handle);
        if cancel {
            self.handle.cancel(self.id);
        }
    }

    /// Blocks until the engine has let go of a borrowed buffer, even if a handler panics.
    #[inline(always)]
    pub fn drain(self) -> Outcome {
        struct OnPanic<'a, M: Mode>(&'a Handle<M>, usize, RequestId);

        impl<M: Mode> Drop for OnPanic<'_, M> {
            fn drop(&mut self) {
                self.0.force_end(self.1, self.2);
            }
        }

        let Self {
            handle, slot, id, ..
        } = self;
        let guard = OnPanic(&handle, slot, id);
        handle.await_end(slot);
        mem::forget(guard);
        handle.finish_with(|state| state.slots.vacate(slot))
    }
}

/// An operation under way, which owns its buffer. [Wait](Self::wait) for it, or `.await` it.
///
/// Dropping it cancels the operation, and the worker frees the buffer once that is safe.
/// Forgetting it leaks the buffer.
#[must_use = "dropping a request cancels it: `wait` for it, `.await` it or `detach` it"]
pub struct Request<B: Send + 'static = (), M: Mode = Single>(Option<(Stage<M>, Aliased<B>)>);

const FINISHED: &str = "this request has already given its result";

impl<B: Send + 'static, M: Mode> Request<B, M> {
    #[inline]
    pub(super) fn new(stage: Stage<M>, buffer: Aliased<B>) -> Self {
        Self(Some((stage, buffer)))
    }

    #[inline]
    fn pending(&self) -> Option<&Pending<M>> {
        match &self.0 {
            Some((Stage::Pending(pending), _)) => Some(pending),
            _ => None,
        }
    }

    /// Takes the result of a request that is over.
    #[inline(always)]
    fn finish(&mut self) -> Completion<B> {
        match self.0.take().expect(FINISHED) {
            (Stage::Over(outcome), buffer) => completion(outcome, buffer.into_inner()),
            (Stage::Pending(pending), buffer) => completion(pending.retire(), buffer.into_inner()),
        }
    }

    /// Whether [`wait`](Self::wait) would return at once. Makes no progress.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.pending().is_none_or(Pending::is_over)
    }

    /// Makes progress until the operation ends.
    ///
    /// # Panics
    /// If the request was already polled to its end as a future.
    #[inline(always)]
    pub fn wait(mut self) -> Completion<B> {
        if let Some(pending) = self.pending().filter(|pending| !pending.is_over()) {
            pending.handle.await_end(pending.slot);
        }
        self.finish()
    }

    /// Ends the operation with [`Status::Canceled`], without waiting for the peer, who gets a
    /// message whole or not at all. If it is too late, as for a receive that has matched a message,
    /// the operation ends as usual.
    pub fn cancel(&self) {
        if let Some(pending) = self.pending() {
            pending.handle.cancel(pending.id);
        }
    }

    /// Lets the operation carry on as the worker makes progress. Its result is lost.
    #[inline]
    pub fn detach(mut self) {
        if let Some((Stage::Pending(pending), buffer)) = self.0.take() {
            pending.abandon(buffer, false);
        }
    }
}

impl<B: Send + 'static, M: Mode> Drop for Request<B, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.pending().is_some()
            && let Some((Stage::Pending(pending), buffer)) = self.0.take()
        {
            pending.abandon(buffer, true);
        }
    }
}

// The engine points at the buffer's bytes, which stay put when the buffer moves.
impl<B: Send + 'static, M: Mode> Unpin for Request<B, M> {}

impl<B: Send + 'static, M: Mode> Future for Request<B, M> {
    type Output = Completion<B>;

    #[inline]
    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Completion<B>> {
        let this = self.get_mut();
        let ended = match &mut this.0.as_mut().expect(FINISHED).0 {
            Stage::Over(_) => Poll::Ready(()),
            Stage::Pending(Pending {
                handle,
                slot,
                ticket,
                ..
            }) => handle.poll(
                task.waker(),
                ticket,
                |state| state.ended(*slot),
                |state, waker| match mem::replace(&mut state.slots[*slot].owner, Owner::Task(waker))
                {
                    Owner::Task(replaced) => Some(replaced),
                    _ => None,
                },
            ),
        };
        ended.map(|()| this.finish())
    }
}

impl<B: Send + 'static, M: Mode> fmt::Debug for Request<B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Request");
        f.field("done", &self.is_done()).finish_non_exhaustive()
    }
}
