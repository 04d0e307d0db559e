//! The links of an interface that reaches only its own worker.

use ucs::slab::Slab;
use ucs::{Error, Result, Status};

use crate::Link;

pub struct OwnLinks {
    worker: u64,
    pub process: u32,
    links: Slab<()>,
}

impl OwnLinks {
    pub fn new(worker: u64) -> Self {
        let links = Slab::new();
        Self {
            worker,
            process: std::process::id(),
            links,
        }
    }

    pub fn address(&self) -> Vec<u8> {
        self.worker.to_le_bytes().into()
    }

    pub fn reach(&self, address: &[u8]) -> Result<()> {
        match address.try_into().map(u64::from_le_bytes) {
            Ok(worker) if worker == self.worker => Ok(()),
            Ok(_) => Err(Error::new(
                Status::Unreachable,
                "the peer is another worker",
            )),
            Err(_) => Err(Status::InvalidAddress.into()),
        }
    }

    pub fn connect(&mut self, address: &[u8]) -> Result<Link> {
        self.reach(address).map(|()| self.links.insert(()))
    }

    pub fn check(&self, link: Link) -> Result<(), Status> {
        self.links.get(link).copied().ok_or(Status::Closed)
    }

    pub fn close(&mut self, link: Link) {
        self.links.remove(link);
    }
}
