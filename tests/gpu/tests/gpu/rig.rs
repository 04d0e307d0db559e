//! One transport in a worker of its own.

use std::sync::Arc;

use gpu_tests::{LIBRARY_SETTING, Memory, Vendor};
use ucs::{Status, config::Settings};
use uct::{
    Block, Component, Flow, Iface, IfaceId, Link, MemoryDomain, MemoryType, Message, Sent, Sink,
    Transfer, Worker,
};

use crate::process::until;

pub fn open(component: &Component, more: &[(&str, &str)]) -> ucs::Result<Arc<dyn MemoryDomain>> {
    let mut settings = Settings::defaults();
    settings.set(LIBRARY_SETTING, gpu_tests::library());
    for (key, value) in more {
        settings.set(key, value);
    }
    (component.open)(&settings)
}

/// Opens a vendor's `copy` or `ipc` transport. The keys of `more` lack the vendor's prefix.
pub fn open_for(vendor: Vendor, kind: &str, more: &[(&str, &str)]) -> Arc<dyn MemoryDomain> {
    let name = format!("{}_{kind}", vendor.name());
    let component = uct::registry::COMPONENTS.iter().find(|it| it.name == name);
    let mut settings = vec![vendor.driver()];
    settings.extend(
        more.iter()
            .map(|&(key, value)| (vendor.setting(key), value)),
    );
    let settings = Vec::from_iter(settings.iter().map(|(key, value)| (&**key, *value)));
    open(component.unwrap(), &settings).unwrap()
}

/// Bytes that differ for each seed and each place.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period = (0..65521).map(|at: usize| ((at + seed) * 2_654_435_761) >> 13);
    let period: Vec<u8> = period.take(len).map(|byte| byte as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(65521));
    bytes.truncate(len);
    bytes
}

pub fn block(local: &Memory, offset: usize, remote: usize, len: usize) -> Block {
    let (local, remote) = (local.address() + offset, remote as u64);
    Block { local, remote, len }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Get,
    Put,
}

#[derive(Default)]
pub struct Ends(pub Vec<(u64, Result<(), Status>)>);

impl Sink for Ends {
    fn completed(&mut self, cookie: u64, result: Result<(), Status>) {
        self.0.push((cookie, result));
    }

    fn accepted(&mut self, _: IfaceId, _: Link, _: Option<u64>) -> u64 {
        unreachable!()
    }

    fn message(&mut self, _: u64, _: Message<'_>) -> Flow {
        unreachable!()
    }

    fn body(&mut self, _: u64, _: &[u8]) -> Flow {
        unreachable!()
    }

    fn drained(&mut self, _: u64) {
        unreachable!()
    }

    fn closed(&mut self, _: u64, _: Status) {
        unreachable!()
    }
}

pub struct Rig {
    pub domain: Arc<dyn MemoryDomain>,
    pub worker: Worker,
    pub link: Link,
    pub ends: Ends,
    id: IfaceId,
    queued: u64,
}

impl Rig {
    /// Connects to whatever `peer` makes of the interface's own address.
    pub fn new(domain: Arc<dyn MemoryDomain>, peer: impl FnOnce(&[u8]) -> Vec<u8>) -> Self {
        let mut worker = Worker::new().unwrap();
        let id = worker.open(&domain).unwrap();
        let address = peer(&worker[id].address());
        let link = worker[id].connect(&address, 0).unwrap();
        Self {
            domain,
            worker,
            link,
            ends: Ends::default(),
            id,
            queued: 0,
        }
    }

    pub fn looped(component: &Component) -> Self {
        Self::new(open(component, &[]).unwrap(), <[u8]>::to_vec)
    }

    pub fn iface(&mut self) -> &mut dyn Iface {
        &mut self.worker[self.id]
    }

    pub fn export(&self, address: usize, len: usize) -> Result<Vec<u8>, Status> {
        let mut key = Vec::new();
        self.domain.export(address, len, &mut key).map(|()| key)
    }

    pub fn start(&mut self, op: Op, key: &[u8], blocks: &[Block]) -> Result<Sent, Status> {
        let transfer = Transfer {
            blocks,
            // These transports ask the driver.
            memory: MemoryType::Cuda,
            key,
            cookie: self.queued,
        };
        let link = self.link;
        // SAFETY: see the crate's root.
        let sent = unsafe {
            match op {
                Op::Get => self.iface().get(link, transfer),
                Op::Put => self.iface().put(link, transfer),
            }
        };
        self.queued += u64::from(sent == Ok(Sent::Queued));
        sent
    }

    /// Checks that every transfer ends well, once.
    pub fn finish(&mut self) {
        until(|| {
            self.worker.progress(&mut self.ends);
            self.ends.0.len() as u64 >= self.queued
        });
        self.ends.0.sort_by_key(|&(cookie, _)| cookie);
        let expected: Vec<_> = (0..self.queued).map(|cookie| (cookie, Ok(()))).collect();
        assert_eq!(std::mem::take(&mut self.ends.0), expected);
        self.queued = 0;
    }

    pub fn run(&mut self, op: Op, key: &[u8], blocks: &[Block]) {
        assert_eq!(self.start(op, key, blocks), Ok(Sent::Queued));
        self.finish();
    }
}

/// Disjoint (local offset, remote offset, length), with every alignment and each edge of the
/// kernel's loops, and the room that they need on either side.
pub fn awkward_blocks() -> (Vec<(usize, usize, usize)>, usize) {
    let lens = [
        0, 1, 3, 15, 16, 17, 255, 1027, 4096, 4112, 12304, 16384, 32768, 32769, 70001,
    ];
    let skews = [(0, 0), (4, 8), (1, 1), (0, 3), (16, 32)];
    let (mut blocks, mut at) = (Vec::new(), 0usize);
    for len in lens {
        for (local, remote) in skews {
            blocks.push((at + local, at + remote, len));
            at = (at + len + 64).next_multiple_of(64);
        }
    }
    blocks.push((at, at, (4 << 20) + 1));
    (blocks, at + (4 << 20) + 64)
}
