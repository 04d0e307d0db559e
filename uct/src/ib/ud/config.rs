//! The settings.

use ucs::config::{Count, Time};

use crate::ib::config::IbConfig;
use crate::ib::reliable::{Rules, Timing, finite};

ucs::config_table! {
    /// Unreliable datagrams
    pub struct UdConfig {
        prefix: "UD_",
        parent: ib: IbConfig,
        /// How long a peer's process may stay silent before its links fail; at least 1s. A thread
        /// answers for a peer that is busy, and its card for one that is stopped.
        TIMEOUT => timeout: Time = "10s",
        /// For how many peer processes a port keeps an idle reliable queue pair, through which
        /// their cards answer. The others time out if they are stopped, as by a debugger.
        MAX_WITNESSES => max_witnesses: Count = "4096",
        /// How long a link waits for an acknowledgement before it asks what has arrived. Further
        /// waits double, up to 250ms.
        TIMER_TICK => timer_tick: Time = "5ms",
        /// How long a worker that is destroyed waits for peers that take none of its datagrams.
        LINGER_TIMEOUT => linger_timeout: Time = "10s",
        /// The unacknowledged datagrams that a link holds. At most 128 are on the network.
        MAX_WINDOW => max_window: Count = "128",
        /// Whether a send completes once it is copied. With n it waits for the peer's progress to
        /// acknowledge it, and so is not lost even if this process is killed.
        EARLY_COMPLETION => early_completion: bool = "y",
    }
}

ucs::config_table! {
    /// Unreliable datagrams through libibverbs
    pub struct UdVerbsConfig {
        prefix: "UD_VERBS_",
        parent: ud: UdConfig,
    }
}

impl UdConfig {
    pub(super) fn rules(&self) -> Rules {
        Rules {
            timing: Timing::backing_off(finite(self.timer_tick), finite(self.timeout)),
            window: self.max_window.get(),
            early_completion: self.early_completion,
            linger: finite(self.linger_timeout),
        }
    }
}
