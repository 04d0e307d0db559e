//! How a thread waits: it spins, then yields its core, then sleeps on the worker's descriptor.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{fmt, hint, thread};

use super::Worker;
use super::alarm::{Alarm, Bell};
use super::handle::{Handle, Mode};
use super::state::State;

/// Empty polls before the first yield: a few round trips through shared memory.
const SPINS: u32 = 200;
/// Waking costs tens of microseconds, so a shorter wait than this is not worth sleeping through.
const YIELDING: Duration = Duration::from_micros(200);
/// How long a thread sleeps at a time if nothing can wake it, for lack of a descriptor.
const NAP: Duration = Duration::from_millis(1);

thread_local! {
    static BELL: Option<Arc<Bell>> = Bell::new();
}

impl<M: Mode> State<M> {
    /// Whether it is safe to sleep on the descriptor. Arms the engine unless it still is armed.
    pub fn arm(&mut self, alarm: &Alarm) -> bool {
        if !self.armed {
            alarm.fired.store(false, SeqCst);
            self.armed = self.engine.as_mut().is_some_and(|engine| engine.arm());
        }
        self.armed && !self.due.any()
    }
}

impl<M: Mode> Handle<M> {
    /// Makes progress until `check` gives a value, or `deadline` passes.
    #[inline]
    pub fn block_on<T>(
        &self,
        deadline: Option<Instant>,
        mut check: impl FnMut(&mut State<M>) -> Option<T>,
    ) -> Option<T> {
        let (mut seen, mut idle, mut idle_since) = (0, 0, None);
        loop {
            let (value, due, news) = self.with(|state| {
                state.pump();
                (check(state), state.due, state.news)
            });
            self.attend(due);
            if value.is_some() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return value;
            }
            if news != seen {
                (seen, idle, idle_since) = (news, 0, None);
            } else if idle < SPINS {
                idle += 1;
                hint::spin_loop();
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < YIELDING {
                thread::yield_now();
            } else if let Some(value) = self.sleep(deadline, seen, &mut check) {
                return Some(value);
            }
        }
    }

    /// Sleeps until `check` gives a value, or there may be work to do.
    #[cold]
    fn sleep<T>(
        &self,
        deadline: Option<Instant>,
        seen: u64,
        check: &mut dyn FnMut(&mut State<M>) -> Option<T>,
    ) -> Option<T> {
        let alarm = self.alarm();
        // Another thread may take the very event that this one sleeps for. It then rings the bell.
        let bell = M::SHARED.then(|| BELL.try_with(Clone::clone).ok().flatten());
        let nap = matches!(bell, Some(None)).then_some(NAP);
        let bell = bell.flatten();
        let ticket = bell.clone().map(|bell| alarm.enlist(bell.into()));
        let value = loop {
            let (value, may_sleep) = self.with(|state| {
                let may_sleep = state.news == seen && state.arm(alarm);
                (check(state), may_sleep)
            });
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if value.is_some() || !may_sleep || left == Some(Duration::ZERO) {
                break value;
            }
            if alarm.sleep(bell.as_deref(), left.into_iter().chain(nap).min()) {
                break None;
            }
            // No progress after a mere ring: that would ring the others, and they this thread.
            bell.iter().for_each(|bell| bell.silence());
        };
        ticket.into_iter().for_each(|ticket| alarm.withdraw(ticket));
        value
    }
}

/// Sleeping and waking.
impl<M: Mode> Worker<M> {
    /// Makes progress, sleeping if need be, until something has happened since the last `wait`
    /// or a [`Signal`] is sent. Returns false if `timeout` passes first.
    ///
    /// What happened may not be what the caller wants, so call it in a loop.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (alarm, reported) = (self.0.alarm(), self.0.with(|state| state.reported));
        let happened = self.0.block_on(deadline, |state| {
            (state.news != reported || alarm.take_signal()).then(|| state.reported = state.news)
        });
        happened.is_some()
    }

    /// A handle with which any thread can wake this worker.
    pub fn signal(&self) -> Signal {
        Signal(self.0.alarm().clone())
    }

    /// Prepares for sleeping in the caller's own `poll` or `epoll`, on the worker's
    /// [descriptor](AsFd).
    ///
    /// After `true`, the descriptor becomes readable when there is work. After `false`, call
    /// [`progress`](Self::progress) and try again. Arm last of all, and before every sleep.
    #[must_use = "after false, sleeping would miss work"]
    pub fn arm(&self) -> bool {
        let alarm = self.0.alarm();
        let armed = self.0.with(|state| {
            let armed = state.arm(alarm);
            state.armed_by_user |= armed && M::SHARED;
            armed
        });
        !alarm.take_signal() && armed
    }
}

/// The descriptor to sleep on after [`Worker::arm`]. Never read it.
impl<M: Mode> AsFd for Worker<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.alarm().fd()
    }
}

/// Wakes a worker from any thread.
#[derive(Clone)]
pub struct Signal(Arc<Alarm>);

impl Signal {
    /// Ends one [`Worker::wait`] or sleep after [`Worker::arm`]: the current one, or else the next.
    pub fn send(&self) {
        self.0.signal();
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signal").finish_non_exhaustive()
    }
}
