//! The settings.

use std::time::Duration;

use ucs::config::{Count, Time};

use crate::ib::reliable::{Rules, Timing, finite};

/// The unacknowledged requests that one link holds.
const WINDOW: usize = 64;
const MAX_LINGER: Duration = Duration::from_secs(10);

ucs::config_enum! {
    /// Who handles the kernel's events.
    pub enum AsyncMode {
        /// A thread. It stands in for signals too, as Ferrux installs no handler.
        Thread = "thread" | "thread_spinlock" | "thread_mutex" | "signal",
        /// The worker's progress.
        Poll = "poll",
    }
}

ucs::config_table! {
    /// Messages through the RDMA connection manager
    pub struct CmConfig {
        prefix: "CM_",
        /// The name or path of librdmacm.
        RDMACM_LIBRARY => library: String = "librdmacm.so.1",
        /// How long resolving an address may take, and how long a link waits for an answer before
        /// it asks again.
        TIMEOUT => timeout: Time = "300ms",
        /// How often a link asks a silent peer again before it fails.
        RETRY_COUNT => retry_count: Count = "20",
        /// The most requests that a worker has under way.
        MAX_OP => max_op: Count = "1024",
        /// Who answers requests and moves them on: a thread, or the worker's progress. With poll,
        /// peers take a worker for dead if it makes none for UCX_CM_RETRY_COUNT time-outs.
        ASYNC_MODE => async_mode: AsyncMode = "thread",
    }
}

impl CmConfig {
    pub(super) fn rules(&self) -> Rules {
        let retries = self.retry_count.get().try_into().unwrap_or(u32::MAX);
        let timing = Timing::steady(finite(self.timeout), retries);
        Rules {
            timing,
            window: WINDOW,
            early_completion: false,
            linger: timing.timeout.min(MAX_LINGER),
        }
    }
}
