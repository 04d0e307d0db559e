//! The settings.

use std::net::IpAddr;
use std::time::Duration;

use ucs::config::{Auto, Bandwidth, Count, PortRange, Size, Time};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// The kernel counts its probes in seconds, so it cannot keep to a shorter time-out.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);
/// Stands for `inf`, and can still be added to an `Instant`.
const FOREVER: Duration = Duration::from_secs(1 << 32);

ucs::config_enum! {
    /// An address family.
    pub enum Family {
        /// IPv4.
        V4 = "inet" | "ipv4",
        /// IPv6.
        V6 = "inet6" | "ipv6",
    }
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

ucs::config_table! {
    /// TCP transport
    pub struct TcpConfig {
        prefix: "TCP_",
        /// The address families to use, the preferred one first.
        AF_PRIO => af_prio: Vec<Family> = "inet,inet6",
        /// The ports that a worker may listen on. With 0 the system chooses.
        PORT_RANGE => port_range: PortRange = "0",
        /// Whether to send without waiting for earlier bytes to be acknowledged.
        NODELAY => nodelay: bool = "y",
        /// The size of a socket's send buffer. With `auto` it follows the traffic.
        SNDBUF => sndbuf: Auto<Size> = "auto",
        /// The size of a socket's receive buffer. With `auto` it follows the traffic.
        RCVBUF => rcvbuf: Auto<Size> = "auto",
        /// How long a peer's host may stay silent before its links fail; `auto` is 10s.
        /// A peer that is only busy or stopped never times out, because its host answers.
        USER_TIMEOUT => user_timeout: Auto<Time> = "auto",
        /// How long a link is idle before it is probed; `inf` turns the probes off.
        /// With `auto`, the probes end within UCX_TCP_USER_TIMEOUT.
        KEEPIDLE => keepidle: Auto<Time> = "auto",
        /// The time between two probes of an idle link; `inf` turns the probes off.
        KEEPINTVL => keepintvl: Auto<Time> = "auto",
        /// How many unanswered probes end an idle link; `inf` turns the probes off.
        KEEPCNT => keepcnt: Auto<Count> = "auto",
        /// How often to connect again when the peer drops an unfinished handshake.
        MAX_CONN_RETRIES => max_conn_retries: Count = "25",
        /// The most handshakes that a worker keeps waiting for. Further peers queue in the kernel.
        MAX_PENDING => max_pending: Count = "256",
        /// The most links that are read on every progress call, at one system call each.
        MAX_HOT_LINKS => max_hot_links: Count = "4",
        /// How many sockets on each network device large messages are striped over, within
        /// UCX_MAX_RNDV_RAILS. More than one helps where the network limits each connection.
        SOCKETS_PER_DEVICE => sockets_per_device: Count = "1",
        /// An upper bound on the bandwidth that protocol selection assumes.
        MAX_BW => max_bw: Auto<Bandwidth> = "auto",
    }
}

/// How the kernel probes an idle link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeepAlive {
    pub idle: Duration,
    pub interval: Duration,
    pub count: u32,
}

impl TcpConfig {
    /// How long a host may stay silent.
    pub fn timeout(&self) -> Duration {
        let chosen = self.user_timeout.value();
        chosen
            .map_or(DEFAULT_TIMEOUT, |time| time.duration().unwrap_or(FOREVER))
            .clamp(MIN_TIMEOUT, FOREVER)
    }

    /// How long a connection may take over its handshake. Strangers never get `inf`.
    pub fn handshake_timeout(&self) -> Duration {
        self.timeout().min(DEFAULT_TIMEOUT)
    }

    /// The probes, within the kernel's limits, unless they are turned off.
    pub fn keep_alive(&self) -> Option<KeepAlive> {
        let seconds = |time: Duration| Duration::from_secs(time.as_secs().clamp(1, 32767));
        let chosen_or = |chosen: Auto<Time>, automatic| match chosen.value() {
            Some(time) => time.duration().map(seconds),
            None => (self.timeout() < FOREVER).then(|| seconds(automatic)),
        };
        // The kernel's timers run late by up to an eighth.
        let budget = self.timeout() / 10 * 9;
        let interval = chosen_or(self.keepintvl, self.timeout() / 5)?;
        let fitting = (budget.as_secs() / interval.as_secs()).clamp(2, 4) - 1;
        let count = match self.keepcnt.or(Count(fitting as usize)).get() {
            usize::MAX => return None,
            count => count.clamp(1, 127) as u32,
        };
        Some(KeepAlive {
            idle: chosen_or(self.keepidle, budget.saturating_sub(interval * count))?,
            interval,
            count,
        })
    }
}
