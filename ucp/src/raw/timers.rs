//! Deadlines, and the time that a failing endpoint is given.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use ucs::{Status, slab::Key};

use super::RequestId;
use super::endpoint::Phase;
use super::engine::{Core, Engine};

/// Waits for links are counted in rounds of progress, so that a worker which was not polled for a
/// while still reads what came meanwhile.
const ROUND: Duration = Duration::from_millis(20);
/// For an endpoint's links to end by themselves after one has failed.
const GRACE_ROUNDS: u16 = 25;
/// For a server that has left the socket to arrive on a faster lane.
const JOIN_ROUNDS: u16 = 500;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Deadline(Key),
    Grace(Key, u16),
    Join(Key, u16),
    /// Looks for listeners' silent callers.
    Sweep,
}

impl Core {
    pub fn soon(&mut self, timer: Timer) {
        self.timers.push(Reverse((Instant::now() + ROUND, timer)));
    }

    /// Fails an endpoint a little later, unless its links have all ended by then.
    pub fn doom(&mut self, key: Key, cause: Status) {
        let doom = &mut self.endpoints[key].doom;
        if doom.is_none() {
            *doom = Some(cause);
            self.soon(Timer::Grace(key, GRACE_ROUNDS));
        }
    }

    pub fn expect_join(&mut self, key: Key) {
        self.soon(Timer::Join(key, JOIN_ROUNDS));
    }

    pub fn until_next_timer(&self) -> Option<Duration> {
        let Reverse((when, _)) = self.timers.peek()?;
        Some(when.saturating_duration_since(Instant::now()))
    }
}

impl Engine {
    /// Ends a request at that time with [`Status::TimedOut`]. Unlike a cancel, this also ends a
    /// receive in mid-message, as when its sender has stalled; that message is lost.
    pub fn set_deadline(&mut self, request: RequestId, deadline: Instant) {
        self.core.ensure_request(request.0);
        let Core {
            timers,
            requests,
            endpoints,
            ..
        } = &mut self.core;
        // Most requests end in time, and leave their timers behind.
        if timers.len() > 2 * (requests.len() + endpoints.len()) + 16 {
            timers.retain(
                |entry| !matches!(entry.0.1, Timer::Deadline(key) if !requests.contains(key)),
            );
        }
        timers.push(Reverse((deadline, Timer::Deadline(request.0))));
        self.rouse();
    }

    pub(super) fn fire_timers(&mut self) {
        let mut now = None;
        while let Some(&Reverse((when, timer))) = self.core.timers.peek() {
            let stale = matches!(timer, Timer::Deadline(key) if !self.core.requests.contains(key));
            if !stale && when > *now.get_or_insert_with(Instant::now) {
                break;
            }
            self.core.timers.pop();
            let core = &mut self.core;
            match timer {
                Timer::Sweep => core.sweep_callers(),
                Timer::Deadline(key) => self.abandon(key, Status::TimedOut, true),
                Timer::Grace(key, rounds) => match core
                    .endpoints
                    .get(key)
                    .filter(|it| it.status.is_ok())
                    .and_then(|it| it.doom)
                {
                    Some(cause) if rounds == 0 => core.fail(key, cause),
                    Some(_) => core.soon(Timer::Grace(key, rounds - 1)),
                    None => {}
                },
                Timer::Join(key, rounds) => match core.endpoints.get(key).map(|it| it.phase) {
                    Some(Phase::Dialing(_)) if rounds == 0 => core.fail(key, Status::Unreachable),
                    Some(Phase::Dialing(_)) => core.soon(Timer::Join(key, rounds - 1)),
                    _ => {}
                },
            }
        }
    }
}
