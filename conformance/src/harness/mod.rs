//! Workers that record what happens to them, and the means to wait for it.

pub mod allocations;
mod child;
mod memory;
mod node;
mod recorder;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::Status;
use ucs::config::Settings;
use uct::{Caps, MemoryDomain, MemoryType, Scope, registry};

pub use child::{Channel, Child, in_own_process, repeat_command_line};
pub use memory::{BOTH_RIGHTS, Memory};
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
    pub groups: Vec<&'static str>,
    /// The memory at the issuing end and at the other end of one-sided transfers.
    pub local_memory: MemoryType,
    pub remote_memory: MemoryType,
    /// The device of a test's later workers and of its child, if it is not the first one's.
    pub far_device: Option<&'static str>,
    /// Where the first worker and the later ones listen.
    pub hosts: [IpAddr; 2],
    /// How a link ends whose peer has died.
    pub death: Status,
    /// By how much a slow device divides the tests' long counts and lengths.
    pub slowness: usize,
}

impl Subject {
    pub fn named(name: &'static str) -> Self {
        let subject = Self {
            name,
            settings: Settings::defaults(),
            groups: Vec::new(),
            local_memory: MemoryType::Host,
            remote_memory: MemoryType::Host,
            far_device: None,
            hosts: [Ipv4Addr::LOCALHOST.into(); 2],
            death: Status::ConnectionReset,
            slowness: 1,
        };
        subject.with("NET_DEVICES", "lo")
    }

    /// Whatever a transport turns out to offer under these settings, on one device if it has a network.
    pub fn found(name: &'static str, settings: Settings, device: &str) -> ucs::Result<Self> {
        let mut subject = Self {
            settings,
            ..Self::named(name)
        };
        let node = Node::try_new(&subject)?;
        let attr = node.attr();
        subject.groups = crate::basics::groups_for(attr);
        if attr.scope == Scope::Network {
            subject = subject.with("NET_DEVICES", device);
            // A port of an RDMA device is written `name:number`.
            if device.contains(':') {
                subject = subject.on_fabric();
            }
        }
        let mut types = attr.local_memory.iter().chain(attr.remote_memory.iter());
        if !attr.caps.contains(Caps::MESSAGES)
            && let Some(memory) = types.find(|&it| it != MemoryType::Host)
        {
            subject.remote_memory = memory;
            if attr.scope == Scope::Host {
                subject.local_memory = memory;
            }
        }
        Ok(subject)
    }

    /// An RDMA transport that makes up for a loss, and notices a death, sooner than by default.
    pub fn on_fabric(self) -> Self {
        // The kernel refuses requests for a process that is gone.
        let death = match self.name {
            "cm" => Status::ConnectionReset,
            _ => Status::PeerTimeout,
        };
        Self { death, ..self }
            .with("RC_TIMEOUT", "33ms")
            .with("RC_KEEPALIVE_INTERVAL", "200ms")
            .with("RC_STALL_TIMEOUT", "5s")
            .with("UD_TIMEOUT", "5s")
            .with("CM_TIMEOUT", "100ms")
            .with("CM_RETRY_COUNT", "100")
    }

    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.settings.set(key, value);
        self
    }

    /// A long count or length, cut down for a slow device.
    pub fn scaled(&self, amount: usize) -> usize {
        amount.div_ceil(self.slowness)
    }

    /// The same at the other end of the cable.
    pub fn far(&self) -> Self {
        let with_device = |subject: Self, device| subject.with("NET_DEVICES", device);
        self.far_device.into_iter().fold(self.clone(), with_device)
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
