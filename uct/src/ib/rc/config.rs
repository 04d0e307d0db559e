//! The settings of reliable connections.

use std::time::Duration;

use ucs::config::{Count, Settings, Time};

use super::flow::FIRST_CREDITS;
use crate::Attr;
use crate::ib::config::{IbConfig, UpTo};
use crate::ib::queue::{Head, Shape, Timers};
use crate::ib::sys;
use crate::registry::ChoiceConfig;

/// Typical seconds for a card to fetch a queue pair's state from host memory.
const CONTEXT_MISS: f64 = 0.5e-6;
/// Stands for `inf`, and can still be added to an `Instant`.
const FOREVER: Duration = Duration::from_secs(1 << 32);

ucs::config_table! {
    /// Reliable connections
    pub struct RcConfig {
        prefix: "RC_",
        parent: ib: IbConfig,
        /// How long a card waits for an acknowledgement before it sends again.
        TIMEOUT => timeout: Time = "1s",
        /// How often it sends again before the link fails.
        RETRY_COUNT => retry_count: UpTo<7> = "7",
        /// Soft-RoCE takes a count of 7 as endless. Its link fails once nothing has completed for
        /// this long.
        STALL_TIMEOUT => stall_timeout: Time = "10s",
        /// How long a peer's card waits after it found no receive buffer here.
        RNR_TIMEOUT => rnr_timeout: Time = "1ms",
        /// How often a card tries again after that. With 7 it never gives up.
        RNR_RETRY_COUNT => rnr_retry_count: UpTo<7> = "7",
        /// The most reads and atomics that a link has under way, if both cards allow as many.
        MAX_RD_ATOMIC => max_rd_atomic: ucs::config::Auto<UpTo<255>> = "auto",
        /// How many messages a peer may send ahead of this worker's progress, from 16 to 4096.
        FC_WND_SIZE => window: Count = "128",
        /// The time between two checks that a silent peer still exists; `inf` turns them off.
        KEEPALIVE_INTERVAL => keepalive_interval: Time = "2s",
        /// Above this value of UCX_NUM_EPS, messages go over ud or dc if they can. A queue pair for
        /// each peer would take too much memory, and drop out of the card's cache.
        MAX_NUM_EPS => max_peers: Count = "256",
        /// How long a peer's process may leave a new link unanswered.
        CONNECT_TIMEOUT => connect_timeout: Time = "30s",
    }
}

ucs::config_table! {
    /// Reliable connections through libibverbs
    pub struct RcVerbsConfig {
        prefix: "RC_VERBS_",
        parent: rc: RcConfig,
    }
}

impl RcConfig {
    pub fn shape(&self) -> Shape {
        let ib = &self.ib;
        Shape {
            message: size_of::<Head>() + Attr::MIN_WHOLE,
            receives: ib.rx_queue_len.get().clamp(FIRST_CREDITS.into(), 1 << 15),
            receive_batch: ib.rx_max_batch.get(),
            sends: ib.tx_queue_len.get().clamp(64, 1 << 12),
            // With the default receives, the completion queue just fits in 8192 entries.
            completions: 6000,
            inline: ib.tx_min_inline.bytes().clamp(size_of::<Head>(), 1024),
        }
    }

    /// The seconds that a job of the expected size adds to a request on a pair of its own.
    pub fn crowding(&self, settings: &Settings) -> ucs::Result<f64> {
        let peers = settings.read::<ChoiceConfig>()?.peers.value();
        Ok(if peers > Some(self.max_peers) {
            CONTEXT_MISS
        } else {
            0.0
        })
    }

    pub fn window(&self) -> u16 {
        self.window.get().clamp(FIRST_CREDITS.into(), 4096) as u16
    }

    /// The reads and atomics that a link on this device may have under way.
    pub fn reads(&self, limits: &sys::DeviceAttr) -> u8 {
        let most = limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom);
        let wanted = self.max_rd_atomic.value().map_or(16, |it| it.byte());
        wanted.min(most.min(255) as u8).max(1)
    }

    pub fn keepalive(&self) -> Duration {
        bounded(self.keepalive_interval).max(Duration::from_millis(1))
    }

    /// How long a link may complete nothing, if the device itself would never give up. A lower
    /// count is no remedy there, since Soft-RoCE also counts retries that make headway.
    pub fn stall_limit(&self, limits: &sys::DeviceAttr) -> Option<Duration> {
        const SOFT_ROCE: u32 = 0xff_ffff;
        let is_endless = limits.vendor_id == SOFT_ROCE && self.retry_count.byte() == 7;
        is_endless.then(|| bounded(self.stall_timeout))
    }

    pub fn patience(&self) -> Duration {
        bounded(self.connect_timeout)
    }

    /// How long a link that the peer closed stays, to acknowledge that again if need be.
    pub fn time_wait(&self) -> Duration {
        (bounded(self.timeout) * 3).min(Duration::from_secs(10))
    }

    /// The nearest that the hardware offers. In either encoding, 0 stands for the longest time.
    pub fn timers(&self) -> Timers {
        let timeout = (self.timeout.seconds() / 4.096e-6).log2().round().max(1.0);
        // From code 2 on, the times run 0.02, 0.03, 0.04, 0.06, 0.08 ms, and so on.
        let rnr_seconds = |code: u8| match code {
            1 => 10e-6,
            _ => [10e-6, 15e-6][usize::from(code % 2)] * f64::from(1u32 << (code / 2)),
        };
        let enough = |&code: &u8| rnr_seconds(code) >= self.rnr_timeout.seconds() * 0.999;
        Timers {
            timeout: if timeout > 31.0 { 0 } else { timeout as u8 },
            retries: self.retry_count.byte(),
            rnr_timer: (1..32).find(enough).unwrap_or(0),
            rnr_retries: self.rnr_retry_count.byte(),
        }
    }
}

fn bounded(time: Time) -> Duration {
    time.duration().unwrap_or(FOREVER).min(FOREVER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_take_the_encodings_of_the_specification() {
        let codes = |timeout, rnr_timeout| {
            let mut settings = Settings::defaults();
            settings.set("RC_TIMEOUT", timeout);
            settings.set("IB_RNR_TIMEOUT", rnr_timeout);
            let timers = settings.read::<RcVerbsConfig>().unwrap().rc.timers();
            (timers.timeout, timers.rnr_timer)
        };
        assert_eq!(codes("1s", "1ms"), (18, 14));
        assert_eq!(codes("67ms", "640us"), (14, 12));
        assert_eq!(codes("0s", "0s"), (1, 1));
        assert_eq!(codes("1us", "491.52ms"), (1, 31));
        assert_eq!(codes("inf", "inf"), (0, 0));
    }
}
