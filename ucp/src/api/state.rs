//! What a worker keeps beside its engine, and how the engine's events reach their owners.
//!
//! Events are sorted while the state is borrowed. Whatever runs the user's code (handlers, wakers
//! and buffers' destructors) is queued, and runs after the borrow has ended.

use std::collections::VecDeque;
use std::mem;

use ucs::Status;
use ucs::slab::{Key, Slab};

use super::active::Handlers;
use super::handle::{Handle, Mode};
use super::slots::{NO_COOKIE, Owner, Slots};
use super::task::Tasks;
use super::watch::Topic;
use crate::raw::{Block, ConnectionRequest, Engine, Event, Iov, Outcome};

/// Descriptions that the engine reads for as long as a request lasts.
#[derive(Default)]
pub(super) struct Lists {
    pub pieces: Vec<Iov>,
    pub blocks: Vec<Block>,
}

/// Which of the user's code waits to be run.
#[derive(Clone, Copy, Default)]
pub(super) struct Due {
    /// For [`Handle::notify`].
    pub wakers: bool,
    /// For [`Handle::dispatch`].
    pub handlers: bool,
}

impl Due {
    #[inline]
    pub fn any(self) -> bool {
        self.wakers | self.handlers
    }
}

pub(super) struct State<M: Mode> {
    /// `None` once the worker has shut down.
    pub engine: Option<Engine>,
    pub slots: Slots,
    /// For the request being posted. If that stays pending, they move to `lent_lists`.
    pub lists: Lists,
    lent_lists: Slab<Lists>,
    spare_lists: Vec<Lists>,
    pub handlers: Handlers<M>,
    pub backlogs: Slab<VecDeque<ConnectionRequest>>,
    pub tasks: Tasks,
    /// Owners of finished requests: tasks to wake and buffers to drop.
    pub finished: VecDeque<Owner>,
    pub due: Due,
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
            slots: Slots::default(),
            lists: Lists::default(),
            lent_lists: Slab::new(),
            spare_lists: Vec::new(),
            handlers: Handlers::new(),
            backlogs: Slab::new(),
            tasks: Tasks::default(),
            finished: VecDeque::new(),
            due: Due::default(),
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

    /// Sets the current lists aside for a pending request.
    pub fn lend_lists(&mut self) -> Key {
        let spare = self.spare_lists.pop().unwrap_or_default();
        self.lent_lists.insert(mem::replace(&mut self.lists, spare))
    }

    /// Runs the engine once.
    #[inline(always)]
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
        while let Some(engine) = &mut self.engine
            && let Some(event) = engine.next_event()
        {
            match event {
                Event::Completed(NO_COOKIE, _) => {}
                Event::Completed(slot, Outcome { result, len, word }) => {
                    self.complete(slot as usize, result, len, word)
                }
                Event::Active(message) => self.queue_message(message),
                Event::Failed { .. } => self.wake_watchers(Topic::Connections),
                Event::Connection(cookie, request) => self.queue_client(cookie, *request),
            }
        }
    }

    #[cold]
    fn queue_client(&mut self, cookie: u64, request: ConnectionRequest) {
        if let Some(backlog) = Key::from_bits(cookie).and_then(|key| self.backlogs.get_mut(key)) {
            backlog.push_back(request);
        }
        self.wake_watchers(Topic::Connections);
    }

    #[inline(always)]
    fn complete(&mut self, index: usize, result: Result<(), Status>, len: usize, word: u64) {
        let slot = &mut self.slots[index];
        slot.end(result, len, word);
        if slot.lists.is_some() || !matches!(slot.owner, Owner::Caller) {
            self.clear_slot(index);
        }
    }

    #[inline(never)]
    fn clear_slot(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        if let Some(lists) = slot.lists.take() {
            self.spare_lists.extend(self.lent_lists.remove(lists));
        }
        match slot.owner {
            Owner::Caller => return,
            Owner::Task(_) => {}
            Owner::Nobody(_) => _ = self.slots.vacate(index),
        }
        self.finished
            .push_back(mem::replace(&mut self.slots[index].owner, Owner::Caller));
        self.due.wakers = true;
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
        (self.armed, self.ring_due, self.due.wakers) = (false, true, true);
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
        for index in 0..self.slots.len() {
            if self.slots[index].pending {
                self.complete(index, Err(Status::Canceled), 0, 0);
            }
        }
        self.backlogs
            .iter_mut()
            .for_each(|(_, backlog)| backlog.clear());
        self.wake_all_tasks();
        (self.ring_due, self.due.wakers) = (true, true);
    }
}

impl<M: Mode> Handle<M> {
    #[inline]
    pub fn progress(&self) -> usize {
        let (count, due) = self.with(|state| (state.pump(), state.due));
        count + self.attend(due)
    }

    /// Runs the user's code that is due, and returns the number of handlers among it.
    #[inline(always)]
    pub fn attend(&self, due: Due) -> usize {
        if due.wakers {
            self.notify();
        }
        if due.handlers { self.dispatch() } else { 0 }
    }

    /// Wakes sleepers and tasks, and drops orphaned buffers. Runs no handler.
    pub fn notify(&self) {
        loop {
            let (ring, owner, more) = self.with(|state| {
                let owner = state.finished.pop_front();
                state.due.wakers = !state.finished.is_empty();
                (mem::take(&mut state.ring_due), owner, state.due.wakers)
            });
            if ring {
                self.alarm().ring();
            }
            match owner {
                Some(Owner::Task(waker)) => waker.wake(),
                Some(Owner::Nobody(buffer)) => drop(buffer),
                Some(Owner::Caller) | None => {}
            }
            if !more {
                return;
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
