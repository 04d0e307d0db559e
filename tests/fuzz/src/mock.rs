//! A peer with real transports and no protocols, so that it can say anything.

use std::sync::Arc;

use ucs::Status;
use uct::registry::COMPONENTS;
use uct::{Flow, Iface, IfaceId, Link, MemoryDomain, Message, Sink};

/// The bytes of a worker address ahead of its entries.
const ADDRESS_FIELDS: usize = 24;

/// The domain of each port of a transport.
pub fn domains(name: &str, settings: &str) -> Vec<Arc<dyn MemoryDomain>> {
    let component = COMPONENTS.iter().find(|it| it.name == name).unwrap();
    let first = (component.open)(&crate::subject::settings(settings)).unwrap();
    [vec![Arc::clone(&first)], first.siblings()].concat()
}

/// One transport's part of a worker address.
pub fn entry<'a>(address: &'a [u8], name: &str) -> &'a [u8] {
    let mut rest = &address[ADDRESS_FIELDS..];
    let mut next = || {
        let len = *rest.split_off_first().expect("the address has the entry");
        rest.split_off(..usize::from(len)).unwrap()
    };
    loop {
        if let (true, bytes) = (next() == name.as_bytes(), next()) {
            return bytes;
        }
    }
}

/// What has reached a mock. A token is an index into `links`.
#[derive(Default)]
pub struct Heard {
    pub links: Vec<Link>,
    /// Each message's token, id, word and bytes, with its body.
    pub messages: Vec<(u64, u8, u64, Vec<u8>)>,
    pub closed: usize,
}

impl Sink for Heard {
    fn accepted(&mut self, _: IfaceId, link: Link, _: Option<u64>) -> u64 {
        self.links.push(link);
        self.links.len() as u64 - 1
    }

    fn message(&mut self, token: u64, Message { id, word, bytes }: Message<'_>) -> Flow {
        self.messages.push((token, id, word, bytes.to_vec()));
        Flow::Continue
    }

    fn burst(&mut self, token: u64, burst: uct::Burst<'_>) -> (usize, Flow) {
        let taken = burst.take_while(|it| it.id % 4 > 0);
        (
            taken.map(|it| self.message(token, it)).count(),
            Flow::Borrow,
        )
    }

    fn body(&mut self, token: u64, bytes: &[u8]) -> Flow {
        if let Some(last) = self.messages.iter_mut().rfind(|it| it.0 == token) {
            last.3.extend_from_slice(bytes);
        }
        Flow::Continue
    }

    fn drained(&mut self, _: u64) {}

    fn completed(&mut self, _: u64, _: Result<(), Status>) {}

    fn closed(&mut self, _: u64, _: Status) {
        self.closed += 1;
    }
}

pub struct Mock {
    pub worker: uct::Worker,
    /// The first carries the messages.
    pub ifaces: Vec<IfaceId>,
    pub heard: Heard,
}

impl Mock {
    pub fn new(domains: &[Arc<dyn MemoryDomain>]) -> Self {
        let mut worker = uct::Worker::new().unwrap();
        Self {
            ifaces: domains.iter().map(|it| worker.open(it).unwrap()).collect(),
            heard: Heard::default(),
            worker,
        }
    }

    pub fn iface(&mut self) -> &mut dyn Iface {
        &mut self.worker[self.ifaces[0]]
    }

    pub fn connect(&mut self, address: &[u8]) -> Link {
        let token = self.heard.links.len() as u64;
        let link = self.iface().connect(address, token).unwrap();
        self.heard.links.push(link);
        link
    }

    /// Makes progress, and looks at the descriptors whatever the clock says.
    pub fn poll(&mut self) -> usize {
        self.worker.arm(None);
        self.worker.progress(&mut self.heard)
    }

    /// Its worker address, with this identity, in the context of the worker at `model`.
    pub fn address(&self, identity: u64, names: &[&str], model: &[u8]) -> Vec<u8> {
        let mut bytes = model[..ADDRESS_FIELDS].to_vec();
        bytes[8..16].copy_from_slice(&identity.to_le_bytes());
        for (name, &iface) in names.iter().zip(&self.ifaces) {
            for part in [name.as_bytes(), &self.worker[iface].address()] {
                bytes.push(part.len() as u8);
                bytes.extend(part);
            }
        }
        let len = (bytes.len() as u16).to_le_bytes();
        bytes[4..6].copy_from_slice(&len);
        bytes
    }
}
