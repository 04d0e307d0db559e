//! How a task waits, on any executor.
//!
//! A pending future drives the worker itself unless a [`Worker::run`] future does. When there is
//! nothing to do it arms the engine, and a [`Watcher`] waits on the descriptor in its place.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ucs::slab::{Key, Slab};

use super::Worker;
use super::alarm::Watcher;
use super::handle::{Handle, Mode};
use super::slots::Owner;
use super::state::State;
use super::watch::Topic;

/// After an event, tasks keep polling this long, which covers a reply from a nearby peer.
const EAGER: Duration = Duration::from_micros(50);

#[derive(Default)]
pub(super) struct Tasks {
    pub watcher: Option<Arc<Watcher>>,
    /// The tasks that wait for each [`Topic`].
    pub watching: [Slab<Option<Waker>>; 2],
    /// How many [`Worker::run`] futures are under way.
    drivers: usize,
    /// The latest news that a task saw, and when.
    last_news: Option<(u64, Instant)>,
}

impl<M: Mode> State<M> {
    #[inline(always)]
    pub fn wake_watchers(&mut self, topic: Topic) {
        if !self.tasks.watching[topic as usize].is_empty() {
            self.queue_watchers(topic);
        }
    }

    #[cold]
    fn queue_watchers(&mut self, topic: Topic) {
        let watching = self.tasks.watching[topic as usize].iter_mut();
        let wakers = watching.filter_map(|(_, waker)| waker.take());
        self.finished.extend(wakers.map(Owner::Task));
        self.due.wakers = true;
    }

    pub fn wake_all_tasks(&mut self) {
        self.wake_watchers(Topic::Data);
        self.wake_watchers(Topic::Connections);
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            if matches!(slot.owner, Owner::Task(_)) {
                let task = mem::replace(&mut slot.owner, Owner::Caller);
                self.finished.push_back(task);
            }
        }
        self.due.wakers = true;
    }

    fn had_news_lately(&mut self) -> bool {
        let now = Instant::now();
        match self.tasks.last_news {
            Some((news, time)) if news == self.news => now - time < EAGER,
            _ => {
                self.tasks.last_news = Some((self.news, now));
                true
            }
        }
    }
}

/// A future's place among the worker's sleepers.
#[derive(Default)]
pub(super) struct Ticket(Option<Key>);

impl Ticket {
    #[inline]
    pub fn withdraw<M: Mode>(&mut self, handle: &Handle<M>) {
        if let Some(ticket) = self.0.take() {
            handle.alarm().withdraw(ticket);
        }
    }
}

impl<M: Mode> Handle<M> {
    /// Polls for `check`'s value. `subscribe` stores the task's waker where the awaited event
    /// will find it, and returns the one that it replaces.
    pub fn poll<T>(
        &self,
        task: &Waker,
        ticket: &mut Ticket,
        mut check: impl FnMut(&mut State<M>) -> Option<T>,
        subscribe: impl FnOnce(&mut State<M>, Waker) -> Option<Waker>,
    ) -> Poll<T> {
        ticket.withdraw(self);
        let (value, driven) = self.with(|state| (check(state), state.tasks.drivers > 0));
        if let Some(value) = value {
            return Poll::Ready(value);
        }
        if !driven {
            self.progress_unless_armed();
        }
        let waker = task.clone();
        let (value, replaced, driven) = self.with(|state| match check(state) {
            Some(value) => (Some(value), Some(waker), true),
            None => (None, subscribe(state, waker), state.tasks.drivers > 0),
        });
        drop(replaced);
        if !driven {
            self.wake_for_work(task, ticket);
        }
        value.map_or(Poll::Pending, Poll::Ready)
    }

    /// While the arming holds there is no work, and progress would wake every other sleeper.
    fn progress_unless_armed(&self) {
        let quiet = self.with(|state| state.armed && !state.due.any());
        if !quiet || self.alarm().fired.load(SeqCst) {
            self.progress();
        }
    }

    /// Arranges to wake `task` when the worker may have work.
    fn wake_for_work(&self, task: &Waker, ticket: &mut Ticket) {
        let alarm = self.alarm();
        if self.with(|state| !state.armed && state.had_news_lately()) {
            return task.wake_by_ref();
        }
        ticket.0 = Some(alarm.enlist(task.clone()));
        let watcher = self.with(|state| {
            state.arm(alarm).then_some(())?;
            if state.tasks.watcher.is_none() {
                state.tasks.watcher = Watcher::thread(alarm).map(Arc::new);
            }
            state.tasks.watcher.clone()
        });
        let watched = watcher.is_some_and(|watcher| {
            let watched = watcher.watch(alarm);
            if !watched {
                self.with(|state| state.tasks.watcher = None);
            }
            watched
        });
        if !watched {
            alarm.fired.store(true, SeqCst);
        }
        if alarm.fired.load(SeqCst) {
            task.wake_by_ref();
        }
    }
}

/// Async.
impl<M: Mode> Worker<M> {
    /// A future that drives the worker until that is dropped. Spawn it.
    ///
    /// It is optional: without it, every pending future of the worker wakes to drive it. With it,
    /// handlers run while nothing is awaited, and an event wakes only the task that it concerns.
    /// Once it has been polled, the other futures rely on it until it is dropped.
    pub fn run(&self) -> impl Future<Output = ()> + use<M> {
        Driver {
            handle: self.0.clone(),
            ticket: Ticket::default(),
            counted: false,
        }
    }

    /// Has the current Tokio runtime wake this worker's futures, in place of the thread that
    /// otherwise starts when one of them first sleeps.
    ///
    /// # Panics
    /// Outside a runtime, or in one without I/O.
    #[cfg(feature = "tokio")]
    pub fn use_tokio(&self) -> ucs::Result<()> {
        let watcher = Arc::new(Watcher::tokio(self.0.alarm())?);
        let previous = self.0.control(|state| state.tasks.watcher.replace(watcher));
        drop(previous);
        Ok(())
    }
}

struct Driver<M: Mode> {
    handle: Handle<M>,
    ticket: Ticket,
    counted: bool,
}

impl<M: Mode> Future for Driver<M> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        this.ticket.withdraw(&this.handle);
        let new = !mem::replace(&mut this.counted, true);
        let running = this.handle.with(|state| {
            state.tasks.drivers += usize::from(new);
            state.engine.is_some()
        });
        if !running {
            return Poll::Ready(());
        }
        this.handle.progress_unless_armed();
        this.handle.wake_for_work(task.waker(), &mut this.ticket);
        Poll::Pending
    }
}

impl<M: Mode> Drop for Driver<M> {
    fn drop(&mut self) {
        self.ticket.withdraw(&self.handle);
        if self.counted {
            self.handle.control(|state| {
                state.tasks.drivers -= 1;
                state.wake_all_tasks();
            });
        }
    }
}
