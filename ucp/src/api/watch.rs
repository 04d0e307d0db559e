//! Waiting for something that needs no buffer and no request.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ucs::slab::Key;

use super::handle::{Handle, Mode, Single};
use super::state::State;
use super::task::Ticket;

/// Which events may change a watch's answer.
#[derive(Clone, Copy)]
pub(super) enum Topic {
    /// Any.
    Data,
    /// A client arrived, or an endpoint ended.
    Connections,
}

type Check<T, M> = fn(&Handle<M>, &mut State<M>, [u64; 2]) -> Option<T>;

/// Something that may not have happened yet. Look [`now`](Self::now), [block](Self::blocking)
/// for it, or `.await` it. Giving up takes nothing away.
#[must_use = "this does nothing until it is asked: call `now` or `blocking`, or `.await` it"]
pub struct Watch<'a, T, M: Mode = Single> {
    handle: &'a Handle<M>,
    topic: Topic,
    subject: [u64; 2],
    check: Check<T, M>,
}

impl<'a, T, M: Mode> Watch<'a, T, M> {
    #[inline]
    pub(super) fn new(
        handle: &'a Handle<M>,
        topic: Topic,
        subject: [u64; 2],
        check: Check<T, M>,
    ) -> Self {
        Self {
            handle,
            topic,
            subject,
            check,
        }
    }

    #[inline]
    fn check(&self, state: &mut State<M>) -> Option<T> {
        (self.check)(self.handle, state, self.subject)
    }

    /// The answer, if there is one already. Makes no progress.
    #[inline]
    pub fn now(self) -> Option<T> {
        self.handle.with(|state| self.check(state))
    }

    /// Makes progress until there is an answer.
    pub fn blocking(self) -> T {
        let answer = self.handle.block_on(None, |state| self.check(state));
        answer.expect("only a deadline ends the wait early")
    }

    /// Makes progress until there is an answer, for at most `timeout`.
    pub fn blocking_for(self, timeout: Duration) -> Option<T> {
        let deadline = Instant::now().checked_add(timeout);
        self.handle.block_on(deadline, |state| self.check(state))
    }
}

impl<'a, T, M: Mode> IntoFuture for Watch<'a, T, M> {
    type Output = T;
    type IntoFuture = WatchFuture<'a, T, M>;

    fn into_future(self) -> Self::IntoFuture {
        WatchFuture {
            watch: self,
            ticket: Ticket::default(),
            place: None,
        }
    }
}

/// A [`Watch`] that is being awaited.
#[must_use = "futures do nothing unless they are awaited"]
pub struct WatchFuture<'a, T, M: Mode = Single> {
    watch: Watch<'a, T, M>,
    ticket: Ticket,
    /// Among the tasks that watch the topic.
    place: Option<Key>,
}

impl<T, M: Mode> Future for WatchFuture<'_, T, M> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<T> {
        let Self {
            watch,
            ticket,
            place,
        } = self.get_mut();
        let check = |state: &mut _| watch.check(state);
        (watch.handle).poll(task.waker(), ticket, check, |state, waker| {
            let watching = &mut state.tasks.watching[watch.topic as usize];
            let place = *place.get_or_insert_with(|| watching.insert(None));
            watching[place].replace(waker)
        })
    }
}

impl<T, M: Mode> Drop for WatchFuture<'_, T, M> {
    fn drop(&mut self) {
        let Watch { handle, topic, .. } = self.watch;
        self.ticket.withdraw(handle);
        if let Some(place) = self.place {
            let waker = handle.with(|state| state.tasks.watching[topic as usize].remove(place));
            drop(waker);
        }
    }
}

impl<T, M: Mode> fmt::Debug for Watch<'_, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

impl<T, M: Mode> fmt::Debug for WatchFuture<'_, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WatchFuture").finish_non_exhaustive()
    }
}
