//! One link: its stage of life, and what its unfinished requests hold.

use std::collections::VecDeque;
use std::time::Instant;

use ucs::Status;

use super::desk::Line;
use super::flow::Flow;
use crate::ib::buffers::Slot;
use crate::ib::memory::Cached;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The peer asked for it, and may not be ready to receive yet.
    Unconfirmed,
    Open,
    /// Our goodbye is posted.
    Leaving,
    /// The peer's goodbye came. The pair stays until then, in case our acknowledgement was lost.
    Waiting(Instant),
    /// The pair must be halted, for this cause.
    Doomed(Status),
    /// It was halted at that time. Its last completions may still be on their way.
    Halted(Instant, Status),
}

/// Something to do when the requests that were posted before it are over.
pub enum Step {
    Free(Slot),
    Release(#[expect(dead_code, reason = "it is held until the step is dropped")] Cached),
    /// Copy what was read to this address, and free the buffer.
    Deliver(Slot, usize, u32),
    Complete(u64),
    /// Report the word in the buffer with this cookie, and free it.
    Fetch(Slot, u64),
    Part,
    /// The steps of one completion end here. It stands for this many requests.
    Mark(u32),
}

/// A link that has its pair.
pub struct Connection<P> {
    pub line: Line<P>,
    pub flow: Flow,
    /// What the link's owner calls it, until either has ended it.
    pub token: Option<u64>,
    pub source: u32,
    pub stage: Stage,
    /// Whether the peer's card has shown itself since the last round of keep-alive.
    pub heard: bool,
    /// The rounds of keep-alive in a row that it has not, while a completion was due.
    pub silent_rounds: u32,
    pub must_probe: bool,
    /// Whether it is on the list of chores.
    pub listed: bool,
    /// The unfinished transfers and atomics.
    pub transfers: u32,
    pub steps: VecDeque<Step>,
}

impl<P> Connection<P> {
    pub fn new(line: Line<P>, source: u32, stage: Stage, token: Option<u64>) -> Self {
        Self {
            line,
            flow: Flow::new(),
            token,
            source,
            stage,
            heard: true,
            silent_rounds: 0,
            must_probe: false,
            listed: false,
            transfers: 0,
            steps: VecDeque::new(),
        }
    }

    /// Whether its owner may post now. An error is final.
    pub fn is_ready(&self) -> Result<bool, Status> {
        match self.stage {
            _ if self.token.is_none() => Err(Status::Closed),
            Stage::Doomed(cause) | Stage::Halted(_, cause) => Err(cause),
            stage => Ok(stage == Stage::Open),
        }
    }

    pub fn has_stopped(&self) -> bool {
        matches!(self.stage, Stage::Doomed(_) | Stage::Halted(..))
    }
}

pub enum Entry<P> {
    /// The switchboard has its pair. The token is gone if the link was closed meanwhile.
    Dialing(Option<u64>),
    Connected(Connection<P>),
}
