//! The end of an engine, after which nothing may touch a caller's buffer.

use std::time::{Duration, Instant};

use ucs::{Status, slab::Key};
use uct::{Caps, MemoryType};

use super::engine::Engine;

/// How long to wait for copies before asking whether their peers are stopped, and between asking.
const PAUSE: Duration = Duration::from_millis(10);
/// How long to wait without a word.
const QUIET: Duration = Duration::from_secs(5);

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Engine {
    /// Drops the engine, but for the bytes of the held messages, which last as long as the result.
    pub fn into_held(mut self) -> Box<dyn Send> {
        self.stop();
        Box::new(std::mem::take(&mut self.core.held))
    }

    fn stop(&mut self) {
        if self.net.is_inherited() {
            return;
        }
        // A device or a peer may still be copying to or from a caller's buffer.
        let keys: Vec<Key> = self.core.endpoints.keys().collect();
        keys.iter()
            .for_each(|&key| self.core.endpoints[key].forcing = true);
        let start = Instant::now();
        while self.core.is_copying(None) {
            self.core.events.clear();
            if self.progress() > 0 || start.elapsed() < PAUSE {
                std::thread::yield_now();
                continue;
            }
            keys.iter().for_each(|&key| self.shut_out(key, start));
            std::thread::sleep(PAUSE);
        }
        // This withdraws our offers, so that no peer goes on reading.
        keys.iter()
            .for_each(|&key| self.core.fail(key, Status::Canceled));
    }

    /// Ends an endpoint whose peer has a copy in hand, if that copy can no longer happen.
    fn shut_out(&mut self, key: Key, since: Instant) {
        let core = &self.core;
        let Some(endpoint) = core.endpoints.get(key).filter(|it| it.requests > 0) else {
            return;
        };
        if !core.is_copying(Some(key)) {
            return;
        }
        // Peers write host memory only with their own cores. A device's copy cannot be called off.
        let needs_device = core.requests.iter().any(|(_, it)| {
            it.endpoint == Some(key)
                && (it.is_copying()
                    || it.cursor.memory() != MemoryType::Host && core.is_exposed(it))
        });
        let lane = endpoint.lanes.iter().find_map(|lane| {
            let caps = core.ifaces[lane.iface.index()].attr.caps;
            Some((lane.iface, lane.link?)).filter(|_| caps.contains(Caps::CPU_COPIES))
        });
        if !needs_device && lane.is_some_and(|(iface, link)| self.net[iface].shut_out(link)) {
            self.core.end(key, Status::Canceled);
        } else if since.elapsed() > QUIET {
            let peer = endpoint.peer_name();
            ucs::warn_once!("destroying a worker waits for a copy to or from {peer}");
        }
    }
}
