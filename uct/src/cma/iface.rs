//! Addresses and links. A link is only a peer's identity, so the peer never hears of it.

// Implements one-sided transfers.
#![allow(unsafe_code)]

use ucs::{Error, Result, Status, slab::Slab};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::gate::Gate;
use super::process::{Direction, Nameplate, Process};
use crate::host::{self, Host};
use crate::{Attr, Caps, Cost, Iface, Link, MemoryType, MemoryTypes, Scope, Sent, Transfer};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Address {
    host: Host,
    pid_namespace: u64,
    pid: i32,
    nameplate: u64,
    cookie: [u8; 16],
}

pub(super) struct Cma {
    address: Address,
    cost: Cost,
    /// Dropped ahead of the gate, so that a peer which misses that finds this gone too.
    _nameplate: Box<Nameplate>,
    gate: Gate,
    peers: Slab<Process>,
}

impl Cma {
    pub fn new(host: Host, cost: Cost, secret: [u8; 16]) -> Result<Self> {
        let gate = Gate::new()?;
        let nameplate = Box::new(Nameplate {
            cookie: secret,
            gate: gate.handle(),
        });
        let address = Address {
            host,
            pid_namespace: host::namespace("pid"),
            pid: rustix::process::getpid().as_raw_pid(),
            nameplate: std::ptr::from_ref(&*nameplate).expose_provenance() as u64,
            cookie: secret,
        };
        Ok(Self {
            address,
            cost,
            gate,
            _nameplate: nameplate,
            peers: Slab::new(),
        })
    }

    fn locate(&self, address: &[u8]) -> Result<Address> {
        let peer = Address::read_from_bytes(address).or(Err(Status::InvalidAddress))?;
        self.address.host.check_same(peer.host)?;
        if peer.pid_namespace != self.address.pid_namespace {
            let message = "the peer is in another pid namespace; let the containers share one";
            return Err(Error::new(Status::Unreachable, message));
        }
        Ok(peer)
    }

    /// # Safety
    /// As for [`Process::copy`].
    unsafe fn transfer(
        &mut self,
        link: Link,
        way: Direction,
        transfer: Transfer<'_>,
    ) -> Result<Sent, Status> {
        let peer = self.peers.get_mut(link).ok_or(Status::Closed)?;
        if transfer.memory != MemoryType::Host {
            return Err(Status::Unsupported);
        }
        // SAFETY: by the contract above.
        unsafe { peer.copy(way, transfer.blocks) }?;
        Ok(Sent::Done)
    }
}

impl Iface for Cma {
    fn attr(&self) -> Attr {
        Attr {
            caps: Caps::ONE_SIDED | Caps::CPU_COPIES,
            scope: Scope::Host,
            max_whole: 0,
            remote_memory: MemoryTypes::HOST,
            local_memory: MemoryTypes::HOST,
            cost: self.cost,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.address.as_bytes().to_vec()
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        self.locate(address).map(|_| self.cost)
    }

    fn connect(&mut self, address: &[u8], _token: u64) -> Result<Link> {
        let peer = self.locate(address)?;
        let pid = peer.pid;
        match Process::attach(pid, peer.nameplate, peer.cookie) {
            Ok(process) => Ok(self.peers.insert(process)),
            Err(Status::AccessDenied) => Err(Error::new(
                Status::AccessDenied,
                format!(
                    "cross-memory attach to process {pid} is denied; run both ends as one user \
                     with kernel.yama.ptrace_scope at most 1, or grant CAP_SYS_PTRACE"
                ),
            )),
            Err(Status::ConnectionReset) => Err(Error::new(
                Status::Unreachable,
                format!("the worker in process {pid} no longer exists"),
            )),
            Err(status) => Err(status.into()),
        }
    }

    fn is_passive(&self) -> bool {
        true
    }

    fn close(&mut self, link: Link) {
        self.peers.remove(link);
    }

    fn process(&self, link: Link) -> Option<u32> {
        self.peers.get(link).map(Process::id)
    }

    fn shut_out(&mut self, link: Link) -> bool {
        self.gate.shut();
        self.peers.get(link).is_some_and(Process::is_at_rest)
    }

    unsafe fn get(&mut self, link: Link, transfer: Transfer<'_>) -> Result<Sent, Status> {
        // SAFETY: the caller vouches for the local blocks.
        unsafe { self.transfer(link, Direction::Read, transfer) }
    }

    unsafe fn put(&mut self, link: Link, transfer: Transfer<'_>) -> Result<Sent, Status> {
        // SAFETY: the caller vouches for the remote blocks.
        unsafe { self.transfer(link, Direction::Write, transfer) }
    }
}
