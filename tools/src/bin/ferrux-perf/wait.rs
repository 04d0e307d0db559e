//! Spinning that notices a dead peer or a stall, and lets a peer on the same core run.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::control::Alarm;

/// More empty polls than a small message's round trip takes.
const POLLS_BETWEEN_CHECKS: u32 = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// For something that must come soon.
    Brief,
    /// For as long as the peer lives: the target of puts and gets sees nothing of them.
    Endless,
}

/// The state of one wait.
pub struct Wait {
    polls: u32,
    quiet_since: Option<Instant>,
    patience: Patience,
}

impl Wait {
    #[inline(always)]
    pub fn new(patience: Patience) -> Self {
        Self {
            polls: 0,
            quiet_since: None,
            patience,
        }
    }

    /// Takes note of a poll that found this many events.
    #[inline(always)]
    pub fn polled(&mut self, events: usize, alarm: &Alarm) -> Result<()> {
        if events > 0 {
            self.quiet_since = None;
            return Ok(());
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_BETWEEN_CHECKS) {
            std::thread::yield_now();
            return self.check(alarm);
        }
        Ok(())
    }

    #[cold]
    pub fn check(&mut self, alarm: &Alarm) -> Result<()> {
        alarm.check()?;
        let quiet = self.quiet_since.get_or_insert_with(Instant::now).elapsed();
        ensure!(
            self.patience == Patience::Endless || quiet < alarm.timeout,
            "nothing happened for {:?}; UCX_LOG_LEVEL=info may show why, and --timeout waits longer",
            alarm.timeout
        );
        Ok(())
    }
}
