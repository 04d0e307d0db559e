//! What a worker keeps beside its engine, and how the engine's events reach their owners.
//!
//! Events are sorted while the state is borrowed. Whatever runs the user's code (handlers, wakers
//! and buffers' destructors) is queued, and runs after the borrow has ended.

use std::collections::VecDeque;
use std::mem;
use std::task::Waker;

use ucs::Status;
use ucs::slab::{Key, Slab};

use super::active::Handlers;
use super::handle::{Handle, Mode};
use super::orphan::Orphan;
use super::task::Tasks;
use super::watch::Topic;
use crate::raw::{Block, ConnectionRequest, Engine, Event, Iov, Outcome};

/// The cookie of a request whose end nobody needs to hear of.
pub(super) const NO_COOKIE: u64 = 0;

/// Who has a request's buffer.
pub(super) enum Owner {
    /// A caller that will look by itself.
    Caller,
    /// A task to wake.
    Task(Waker),
    /// The request was dropped or detached.
    Nobody(Orphan),
}

/// Descriptions that the engine reads for as long as a request lasts.
#[derive(Default)]
pub(super) struct Lists {
    pub pieces: Vec<Iov>,
    pub blocks: Vec<Block>,
}

/// A request that outlived the call that posted it.
pub(super) struct Slot {
    pub outcome: Option<Outcome>,
    pub owner: Owner,
    pub lists: Option<Key>,
}

pub(super) struct State<M: Mode> {
    /// `None` once the worker has shut down.
    pub engine: Option<Engine>,
    pub slots: Slab<Slot>,
    /// For the request being posted. If that stays pending, they move to `lent_lists`.
    pub lists: Lists,
    lent_lists: Slab<Lists>,
    spare_lists: Vec<Lists>,
    pub handlers: Handlers<M>,
    pub backlogs: Slab<VecDeque<ConnectionRequest>>,
    pub tasks: Tasks,
    /// Owners of finished requests: tasks to wake and buffers to drop.
    pub finished: VecDeque<Owner>,
    /// Whether [`Handle::notify`] or [`Handle::dispatch`] may have something to do.
    pub due: bool,
    /// Whether the engine is armed and has not run since. Every sleeper relies on that one arming.
    pub armed: bool,
    /// Whether a thread may be asleep on the descriptor in the user's own loop.
    pub armed_by_user: bool,
    ring_due: bool,
    /// Grows whenever something happens.
    pub news: u64,
    /// `news` when [`Worker::wait`](super::Worker::wait) last returned.
    pub reported: u64,
    /// What is left of the engine after that: the bytes of messages in the user's hands.
    remains: Option<Box<dyn Send>>,
}

pub(super) fn failure(status: Status) -> Outcome {
    let (result, len, word) = (Err(status), 0, 0);
    Outcome { result, len, word }
}

impl<M: Mode> State<M> {
    pub fn new(engine: Engine) -> Self {
        Self {
            engine: Some(engine),
            slots: Slab::new(),
            lists: Lists::default(),
            lent_lists: Slab::new(),
            spare_lists: Vec::new(),
            handlers: Handlers::new(),
            backlogs: Slab::new(),
            tasks: Tasks::default(),
            finished: VecDeque::new(),
            due: false,
            armed: false,
            armed_by_user: false,
            ring_due: false,
            news: 0,
            reported: 0,
            remains: None,
        }
    }

    #[inline]
    pub fn engine(&mut self) -> Result<&mut Engine, Status> {
        self.engine.as_mut().ok_or(Status::Closed)
    }

    /// Whether [`due`](Self::due) has to stay set.
    #[inline]
    pub fn has_chores(&self) -> bool {
        self.ring_due || !self.finished.is_empty() || self.handlers.can_run()
    }

    /// Sets the current lists aside for a pending request.
    pub fn lend_lists(&mut self) -> Key {
        let spare = self.spare_lists.pop().unwrap_or_default();
        self.lent_lists.insert(mem::replace(&mut self.lists, spare))
    }

    /// Runs the engine once.
    #[inline]
    pub fn pump(&mut self) -> usize {
        self.disturb();
        let count = self.engine.as_mut().map_or(0, Engine::progress);
        if count > 0 {
            self.collect();
        }
        count
    }

    /// Takes the engine's events.
    pub fn collect(&mut self) {
        self.news += 1;
        self.wake_watchers(Topic::Data);
        while let Some(event) = self.engine.as_mut().and_then(Engine::next_event) {
            match event {
                Event::Completed(cookie, outcome) => {
                    if let Some(key) = Key::from_bits(cookie) {
                        self.complete(key, outcome);
                    }
                }
                Event::Active(message) => self.queue_message(message),
                Event::Failed { .. } => self.wake_watchers(Topic::Connections),
                Event::Connection(cookie, request) => {
                    let backlog = Key::from_bits(cookie).and_then(|key| self.backlogs.get_mut(key));
                    if let Some(backlog) = backlog {
                        backlog.push_back(*request);
                    }
                    self.wake_watchers(Topic::Connections);
                }
            }
        }
    }

    #[inline]
    fn complete(&mut self, key: Key, outcome: Outcome) {
        let slot = &mut self.slots[key];
        slot.outcome = Some(outcome);
        if let Some(lists) = slot.lists.take() {
            self.spare_lists.extend(self.lent_lists.remove(lists));
        }
        if !matches!(slot.owner, Owner::Caller) {
            let owner = mem::replace(&mut slot.owner, Owner::Caller);
            if matches!(owner, Owner::Nobody(_)) {
                self.slots.remove(key);
            }
            self.finished.push_back(owner);
            self.due = true;
        }
    }

    /// Makes every sleeper look again, since the arming that they rely on no longer holds.
    #[inline]
    pub fn disturb(&mut self) {
        if self.armed {
            self.disarm();
        }
    }

    #[cold]
    fn disarm(&mut self) {
        (self.armed, self.ring_due, self.due) = (false, true, true);
        if mem::take(&mut self.armed_by_user)
            && let Some(engine) = &self.engine
        {
            engine.waker().wake();
        }
    }

    /// Ends every request, after the engine's use of their buffers.
    pub fn shut_down(&mut self) {
        self.disturb();
        self.remains = self.engine.take().map(Engine::into_held);
        let pending = self.slots.iter().filter(|(_, slot)| slot.outcome.is_none());
        for key in pending.map(|(key, _)| key).collect::<Vec<_>>() {
            self.complete(key, failure(Status::Canceled));
        }
        self.backlogs
            .iter_mut()
            .for_each(|(_, backlog)| backlog.clear());
        self.wake_all_tasks();
        (self.ring_due, self.due) = (true, true);
    }
}

impl<M: Mode> Handle<M> {
    #[inline]
    pub fn progress(&self) -> usize {
        let (count, due) = self.with(|state| (state.pump(), state.due));
        if due { count + self.attend() } else { count }
    }

    /// Runs the user's code that is due, and returns the number of handlers among it.
    pub fn attend(&self) -> usize {
        self.notify();
        self.dispatch()
    }

    /// Wakes sleepers and tasks, and drops orphaned buffers. Runs no handler.
    pub fn notify(&self) {
        loop {
            let (ring, owner) =
                self.with(|state| (mem::take(&mut state.ring_due), state.finished.pop_front()));
            if ring {
                self.alarm().ring();
            }
            match owner {
                Some(Owner::Task(waker)) => waker.wake(),
                Some(Owner::Nobody(buffer)) => drop(buffer),
                Some(Owner::Caller) | None => return,
            }
        }
    }

    /// Makes a rare call that may end requests or change what sleepers wait for.
    pub fn control<T>(&self, act: impl FnOnce(&mut State<M>) -> T) -> T {
        let value = self.with(|state| {
            let value = act(state);
            state.disturb();
            state.collect();
            value
        });
        self.notify();
        value
    }
}
