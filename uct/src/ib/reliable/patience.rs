//! When to ask a silent peer again, and when to give it up.
//!
//! Silence adds up from the waits that ran out, never from the clock. So time that this worker
//! spends away from its links is not held against a peer.

use std::time::{Duration, Instant};

use ucs::config::Time;

/// Idle links are looked over this many times in one time-out.
const ROUNDS: u32 = 8;
const MAX_PAUSE: Duration = Duration::from_millis(250);
/// The sentinel is first asked with this probe. An idle link starts just before it.
const SENTINEL_FROM: u16 = 8;
/// Workers look at the clock about this often.
const MIN_PAUSE: Duration = Duration::from_millis(1);
const MIN_TIMEOUT: Duration = Duration::from_secs(1);
/// Stands for `inf`, and can still be added to an `Instant`.
const FOREVER: Duration = Duration::from_secs(1 << 32);

/// A setting's duration, fit for arithmetic.
pub fn finite(time: Time) -> Duration {
    time.duration()
        .map_or(FOREVER, |it| it.clamp(MIN_PAUSE, FOREVER))
}

/// A station's time-outs.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The wait before the first probe.
    pub first_pause: Duration,
    /// The longest wait between two probes. They double up to it.
    pub last_pause: Duration,
    /// The silence that ends a link.
    pub timeout: Duration,
}

impl Timing {
    /// Leaves room for so many probes that loss alone cannot end a link.
    pub fn backing_off(first_pause: Duration, timeout: Duration) -> Self {
        let timeout = timeout.max(MIN_TIMEOUT);
        let last_pause = MAX_PAUSE.max(first_pause).min(timeout / 32);
        Self {
            first_pause: first_pause.min(last_pause),
            last_pause,
            timeout,
        }
    }

    /// Gives up after a number of probes at one pace.
    pub fn steady(pause: Duration, probes: u32) -> Self {
        Self {
            first_pause: pause,
            last_pause: pause,
            timeout: pause.saturating_mul(probes.saturating_add(1)).min(FOREVER),
        }
    }

    /// The time between two looks at the idle links.
    pub fn round(&self) -> Duration {
        self.timeout / ROUNDS
    }

    fn pause(&self, probes: u16) -> Duration {
        let doubled = self.first_pause.saturating_mul(1 << probes.min(20));
        doubled.min(self.last_pause)
    }
}

/// What a link that waits for its peer should do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    Probe,
    /// Probe, and also ask the peer's process whether the worker exists.
    Inquire,
    GiveUp,
}

#[derive(Default)]
pub struct Patience {
    /// Set by the first tick of a wait, so that sending need not read the clock.
    due: Option<Instant>,
    silence: Duration,
    /// Probes since the worker itself was heard.
    probes: u16,
    /// Whether the link is idle, and has been silent for long enough to be probed.
    pub suspects: bool,
}

impl Patience {
    /// A packet came from the peer's worker.
    #[inline]
    pub fn heard(&mut self) {
        self.vouched();
        if self.probes > 0 {
            (self.probes, self.due) = (0, None);
        }
    }

    /// Something else said that the worker exists.
    #[inline]
    pub fn vouched(&mut self) {
        (self.silence, self.suspects) = (Duration::ZERO, false);
    }

    /// Starts the next wait afresh.
    #[inline]
    pub fn restart(&mut self) {
        (self.probes, self.due) = (0, None);
    }

    /// A round has passed with nothing to wait for.
    pub fn idle(&mut self, timing: &Timing) {
        self.silence += timing.round();
        if self.silence >= timing.round() * 3 {
            (self.suspects, self.probes) = (true, SENTINEL_FROM - 2);
        }
    }

    /// When the current wait ends.
    pub fn due(&mut self, timing: &Timing, now: Instant) -> Instant {
        *self
            .due
            .get_or_insert_with(|| now + timing.pause(self.probes))
    }

    pub fn judge(&mut self, timing: &Timing, now: Instant) -> Verdict {
        if now < self.due(timing, now) {
            return Verdict::Wait;
        }
        self.silence += timing.pause(self.probes);
        self.probes = self.probes.saturating_add(1);
        self.due = Some(now + timing.pause(self.probes));
        // Each inquiry wakes a thread beside the peer's computation, so they are few at first.
        let early = self.probes >= SENTINEL_FROM && self.probes.is_power_of_two();
        match self.silence {
            silence if silence >= timing.timeout => Verdict::GiveUp,
            silence if early || silence >= timing.timeout / 2 => Verdict::Inquire,
            _ => Verdict::Probe,
        }
    }
}
