//! Operations under way, and what they end with.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;
use std::{fmt, mem, thread};

use ucs::slab::Key;
use ucs::{Error, Status};

use super::handle::{Handle, Mode, Single};
use super::orphan::Orphan;
use super::state::{Owner, State};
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
    pub slot: Key,
    pub id: RequestId,
    pub ticket: Ticket,
}

pub(super) enum Stage<M: Mode> {
    Over(Outcome),
    Pending(Pending<M>),
}

impl<M: Mode> Pending<M> {
    #[inline]
    fn outcome(&self, state: &mut State<M>) -> Option<Outcome> {
        state.slots[self.slot].outcome
    }

    /// Panics if a handler does.
    #[inline]
    fn block(&self) -> Outcome {
        let outcome = self.handle.block_on(None, |state| self.outcome(state));
        outcome.expect("only a deadline ends the wait early")
    }

    fn cancel(&self, state: &mut State<M>) {
        if let Some(engine) = &mut state.engine {
            engine.cancel(self.id);
        }
    }

    /// Frees the slot of a request that is over.
    #[inline]
    fn retire(mut self) {
        self.ticket.withdraw(&self.handle);
        let slot = self.slot;
        self.handle.finish_with(|state| state.slots.remove(slot));
    }

    /// Leaves the buffer with the worker until the request is over.
    fn abandon<B: Send + 'static>(mut self, buffer: B) {
        // Until the worker has it, a panic must leak the buffer and not free it.
        let buffer = mem::ManuallyDrop::new(Owner::Nobody(Orphan::new(buffer)));
        let unneeded = self.handle.with(|state| {
            let (slot, buffer) = (
                &mut state.slots[self.slot],
                mem::ManuallyDrop::into_inner(buffer),
            );
            if slot.outcome.is_none() {
                return mem::replace(&mut slot.owner, buffer);
            }
            state.slots.remove(self.slot);
            buffer
        });
        self.ticket.withdraw(&self.handle);
        drop(unneeded);
    }

    /// Blocks until the engine has let go of a borrowed buffer, even if a handler panics.
    #[inline]
    pub fn drain(self) -> Outcome {
        struct Drain<M: Mode>(Option<Pending<M>>);

        impl<M: Mode> Drop for Drain<M> {
            #[inline]
            fn drop(&mut self) {
                if let Some(pending) = self.0.take() {
                    pending.cancel_and_drain();
                }
            }
        }

        let mut guard = Drain(None);
        let outcome = guard.0.insert(self).block();
        guard.0.take().into_iter().for_each(Self::retire);
        outcome
    }

    /// Runs none of the user's code meanwhile, since that could panic again.
    #[cold]
    fn cancel_and_drain(self) {
        // Unlike a cancel, this also ends a receive whose sender has stalled.
        let expire = |engine: &mut Engine| engine.set_deadline(self.id, Instant::now());
        self.handle.with(|state| state.engine.as_mut().map(expire));
        let pump = |state: &mut State<M>| {
            state.pump();
            self.outcome(state)
        };
        while self.handle.with(pump).is_none() {
            thread::yield_now();
        }
        self.handle.notify();
        self.retire();
    }
}

/// An operation under way, which owns its buffer. [Wait](Self::wait) for it, or `.await` it.
///
/// Dropping it cancels the operation, and the worker frees the buffer once that is safe.
/// Forgetting it leaks the buffer.
#[must_use = "dropping a request cancels it: `wait` for it, `.await` it or `detach` it"]
pub struct Request<B: Send + 'static = (), M: Mode = Single>(Option<(Stage<M>, B)>);

const FINISHED: &str = "this request has already given its result";

impl<B: Send + 'static, M: Mode> Request<B, M> {
    #[inline]
    pub(super) fn new(stage: Stage<M>, buffer: B) -> Self {
        Self(Some((stage, buffer)))
    }

    #[inline]
    fn pending(&self) -> Option<&Pending<M>> {
        match &self.0 {
            Some((Stage::Pending(pending), _)) => Some(pending),
            _ => None,
        }
    }

    #[inline]
    fn finish(&mut self, outcome: Outcome) -> Completion<B> {
        let (stage, buffer) = self.0.take().expect(FINISHED);
        if let Stage::Pending(pending) = stage {
            pending.retire();
        }
        completion(outcome, buffer)
    }

    /// Whether [`wait`](Self::wait) would return at once. Makes no progress.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.pending().is_none_or(|pending| {
            pending
                .handle
                .with(|state| pending.outcome(state).is_some())
        })
    }

    /// Makes progress until the operation ends.
    ///
    /// # Panics
    /// If the request was already polled to its end as a future.
    #[inline]
    pub fn wait(mut self) -> Completion<B> {
        let outcome = match &self.0.as_ref().expect(FINISHED).0 {
            Stage::Over(outcome) => *outcome,
            Stage::Pending(pending) => match pending.handle.with(|state| pending.outcome(state)) {
                Some(outcome) => outcome,
                None => pending.block(),
            },
        };
        self.finish(outcome)
    }

    /// Ends the operation with [`Status::Canceled`], without waiting for the peer, who gets a
    /// message whole or not at all. If it is too late, as for a receive that has matched a message,
    /// the operation ends as usual.
    pub fn cancel(&self) {
        if let Some(pending) = self.pending() {
            pending.handle.control(|state| pending.cancel(state));
        }
    }

    /// Lets the operation carry on as the worker makes progress. Its result is lost.
    #[inline]
    pub fn detach(mut self) {
        if let Some((Stage::Pending(pending), buffer)) = self.0.take() {
            pending.abandon(buffer);
        }
    }

    #[cold]
    fn cancel_and_abandon(pending: Pending<M>, buffer: B) {
        let (handle, id) = (pending.handle.clone(), pending.id);
        pending.abandon(buffer);
        let _ = handle.control(|state| state.engine().map(|engine| engine.cancel(id)));
    }
}

impl<B: Send + 'static, M: Mode> Drop for Request<B, M> {
    #[inline]
    fn drop(&mut self) {
        if let Some((Stage::Pending(pending), buffer)) = self.0.take() {
            Self::cancel_and_abandon(pending, buffer);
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
        let outcome = match &mut this.0.as_mut().expect(FINISHED).0 {
            Stage::Over(outcome) => Poll::Ready(*outcome),
            Stage::Pending(Pending {
                handle,
                slot,
                ticket,
                ..
            }) => handle.poll(
                task.waker(),
                ticket,
                |state| state.slots[*slot].outcome,
                |state, waker| match mem::replace(&mut state.slots[*slot].owner, Owner::Task(waker))
                {
                    Owner::Task(replaced) => Some(replaced),
                    _ => None,
                },
            ),
        };
        outcome.map(|outcome| this.finish(outcome))
    }
}

impl<B: Send + 'static, M: Mode> fmt::Debug for Request<B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Request");
        f.field("done", &self.is_done()).finish_non_exhaustive()
    }
}
