//! What a message costs.

use super::address::Route;
use super::config::TcpConfig;
use crate::Cost;

/// Measured between two pinned processes. The sender's core runs both ends' network stacks.
const LOOPBACK: Cost = Cost {
    overhead: 3e-6,
    latency: 1.5e-6,
    bandwidth: 5e9,
};
/// A typical trip through two devices and a switch.
const NETWORK_LATENCY: f64 = 15e-6;
/// The payload bytes a second in one unit of [`Route::speed`], after packet headers.
const BYTES_PER_SPEED: f64 = 100e6 / 8.0 * 0.94;

/// The cost over a route to another host or, without one, within this host.
pub fn over(route: Option<&Route>, config: &TcpConfig) -> Cost {
    let mut cost = LOOPBACK;
    if let Some(route) = route {
        cost.latency = NETWORK_LATENCY;
        cost.bandwidth = cost.bandwidth.min(f64::from(route.speed) * BYTES_PER_SPEED);
    }
    if let Some(limit) = config.max_bw.value() {
        cost.bandwidth = cost.bandwidth.min(limit.bytes_per_second().max(1.0));
    }
    cost
}
