//! Workers that record what happens to them, and the means to wait for it.

pub mod allocations;
mod child;
mod memory;
mod node;
mod recorder;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::config::Settings;
use uct::{MemoryDomain, MemoryType, registry};

pub use child::{Channel, Child, in_own_process};
pub use memory::Memory;
pub use node::{End, Net, Node};
pub use recorder::{Note, Recorder, pattern};

/// Far longer than anything should take, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A transport under test.
#[derive(Clone)]
pub struct Subject {
    pub name: &'static str,
    pub settings: Settings,
    /// The groups of checks that run on it.
    pub groups: &'static [&'static str],
    /// The memory at the issuing end and at the other end of one-sided transfers.
    pub local_memory: MemoryType,
    pub remote_memory: MemoryType,
}

impl Subject {
    pub fn named(name: &'static str) -> Self {
        let subject = Self {
            name,
            settings: Settings::defaults(),
            groups: &[],
            local_memory: MemoryType::Host,
            remote_memory: MemoryType::Host,
        };
        subject.with("NET_DEVICES", "lo")
    }

    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.settings.set(key, value);
        self
    }

    pub fn open(&self) -> ucs::Result<Arc<dyn MemoryDomain>> {
        let component = registry::COMPONENTS.iter().find(|it| it.name == self.name);
        (component.expect("the transport is registered").open)(&self.settings)
    }
}

/// Repeats `step` until it returns true.
#[track_caller]
pub fn until(mut step: impl FnMut() -> bool) {
    let start = Instant::now();
    while !step() {
        assert!(start.elapsed() < PATIENCE, "the wait never ended");
        std::thread::yield_now();
    }
}

/// Repeats `step` for a while, to give something that must not happen its chance.
pub fn during(time: Duration, mut step: impl FnMut()) {
    let start = Instant::now();
    while start.elapsed() < time {
        step();
        std::thread::sleep(Duration::from_micros(200));
    }
}
