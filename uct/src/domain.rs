//! The parts of a transport that a whole process shares.

// Declares the contracts of `MemoryDomain::copy`, `expose` and `pin`.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::{fmt, sync::Arc};

use ucs::config::{Settings, TableInfo};
use ucs::{Result, Status};

use crate::{
    Card, Cost, Exposure, Iface, MemoryType, MemoryTypes, Registrar, Registration, RunningCopy,
};

/// The most real thing that a transport has run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Evidence {
    /// The hardware that it is meant for, as described.
    Hardware(&'static str),
    /// Only a software stand-in, as described.
    StandIn(&'static str),
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hardware(what) => write!(f, "real hardware ({what})"),
            Self::StandIn(what) => write!(f, "only a stand-in ({what})"),
        }
    }
}

/// A transport, before it is opened: one line of the [registry](crate::registry).
#[derive(Debug)]
pub struct Component {
    /// Its name in `UCX_TLS`, in reports and in worker addresses.
    pub name: &'static str,
    /// Further names in `UCX_TLS` that include it.
    pub aliases: &'static [&'static str],
    /// Whether its interface has [`Caps::SOCKETS`](crate::Caps::SOCKETS). Listeners use such a
    /// transport whatever `UCX_TLS` says.
    pub sockets: bool,
    /// What it has run on.
    pub evidence: Evidence,
    /// Its settings.
    pub tables: &'static [&'static TableInfo],
    /// Opens it, or says why it is unavailable.
    pub open: fn(&Settings) -> Result<Arc<dyn MemoryDomain>>,
}

impl Component {
    /// Its name, and then its aliases.
    pub fn names(&self) -> Vec<&'static str> {
        [&[self.name], self.aliases].concat()
    }

    /// Whether a user who typed this may mean it.
    pub fn answers_to(&self, name: &str) -> bool {
        self.names()
            .iter()
            .any(|known| known.eq_ignore_ascii_case(name.trim()))
    }
}

/// What a worker gives to each of its interfaces.
#[derive(Debug)]
pub struct IfaceEnv {
    /// The worker's random identity.
    pub worker: u64,
    /// An unguessable value for the interface's address. Peers that lack it are turned away.
    pub secret: [u8; 16],
    /// Watches the interface's descriptors.
    pub registrar: Registrar,
}

/// Memory that a domain allocated. Dropping it frees the memory.
pub trait Allocation: Send + Sync {
    /// The address of its first byte.
    fn address(&self) -> usize;
}

/// The whole allocations behind a range of device memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Changes when any of them is freed. Without it, nothing about them may be cached.
    pub id: Option<u64>,
    /// Their addresses.
    pub bounds: Range<usize>,
    /// The device's PCI address, such as `0000:3b:00.0`.
    pub bus_id: Option<&'static str>,
}

/// Device memory as a file that other devices can map.
#[derive(Debug)]
pub struct DmaBuf {
    /// It keeps the memory alive.
    pub file: OwnedFd,
    /// Where in it the range starts.
    pub offset: u64,
}

/// A domain's offer to do short [copies](MemoryDomain::copy) for the one that serves a memory type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shortcut {
    /// The type.
    pub memory: MemoryType,
    /// It refuses longer copies, and may refuse any.
    pub longest: usize,
    /// A copy to the host and one back, together.
    pub out_and_in: Cost,
}

/// An opened transport: its devices, and the memory that it understands.
pub trait MemoryDomain: Send + Sync {
    /// The devices that it uses, such as `memory` or `eth0`.
    fn devices(&self) -> Vec<String>;

    /// Opens its interface for one worker.
    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>>;

    /// For a transport with one domain a device: the other devices' domains, in a fixed order.
    /// Only the domain that [`Component::open`] returned is asked. A worker opens an interface on
    /// each, and offers each of a peer's addresses for the transport to each of them.
    fn siblings(&self) -> Vec<Arc<dyn MemoryDomain>> {
        Vec::new()
    }

    /// Whether its peers are on this host, and so could map the host memory that we allocate.
    fn is_local(&self) -> bool {
        false
    }

    /// Present if its interfaces have [`Caps::REGISTERED`](crate::Caps::REGISTERED). Then
    /// [`expose`](Self::expose) takes the place of [`export`](Self::export).
    fn card(&self) -> Option<Card> {
        None
    }

    /// The share of its bandwidth, above 0 and up to 1, at which the card reaches the memory at
    /// `address`. It is asked for every large transfer.
    fn nearness(&self, _address: usize, _memory: MemoryType) -> f64 {
        1.0
    }

    /// Lets peers' cards reach local memory. [`Status::NoMemory`] means that no more can be locked.
    ///
    /// # Safety
    /// The range must be allocated. If peers may write, it must allow that until the result is
    /// dropped.
    unsafe fn expose(&self, _exposure: Exposure) -> Result<Arc<dyn Registration>, Status> {
        Err(Status::Unsupported)
    }

    /// Appends to `key` what a peer needs for one-sided access to this range of local memory:
    /// at most 255 bytes, and nothing where the address is enough. Fails if the range cannot be
    /// shared.
    fn export(&self, _address: usize, _len: usize, _key: &mut Vec<u8>) -> Result<(), Status> {
        Ok(())
    }

    /// The types of device memory that the methods below serve.
    fn device_memory(&self) -> MemoryTypes {
        MemoryTypes::NONE
    }

    /// The type of the memory at `address`, if it is one of this domain's.
    fn classify(&self, _address: usize) -> Option<MemoryType> {
        None
    }

    /// The device memory that holds a range, if a network card or the CPU could map it.
    fn locate(&self, _range: Range<usize>) -> Option<Placement> {
        None
    }

    /// Whether the settings forbid a card to reach its memory in any other way than as a DMA-BUF.
    fn requires_dmabuf(&self) -> bool {
        false
    }

    /// Exports the pages of a range of device memory.
    fn export_dmabuf(&self, _range: Range<usize>) -> Result<DmaBuf> {
        Err(Status::Unsupported.into())
    }

    /// Allocates device memory, or for [`MemoryType::Host`] zeroed memory that the device copies
    /// to and from at full speed.
    fn allocate(&self, _memory: MemoryType, _len: usize) -> Result<Box<dyn Allocation>> {
        Err(Status::Unsupported.into())
    }

    /// Lets the device copy to and from this host memory at full speed, until the result is
    /// dropped.
    ///
    /// # Safety
    /// The range must stay allocated for that long.
    unsafe fn pin(&self, _address: usize, _len: usize) -> Result<Box<dyn Send>> {
        Err(Status::Unsupported.into())
    }

    /// The cost of [`copy`](Self::copy) between the host and the device.
    fn copy_cost(&self) -> Option<Cost> {
        None
    }

    /// Present if [`copy`](Self::copy) should be tried before the memory's own domain.
    fn shortcut(&self) -> Option<Shortcut> {
        None
    }

    /// Copies between host and device memory in any combination, and waits for the end.
    ///
    /// # Safety
    /// `source` must be readable and `target` writable for `len` bytes, without overlap.
    unsafe fn copy(&self, _target: usize, _source: usize, _len: usize) -> Result<(), Status> {
        Err(Status::Unsupported)
    }

    /// Starts a [`copy`](Self::copy) that has device memory at one end at least.
    ///
    /// # Safety
    /// As for `copy`, until the result is dropped.
    unsafe fn start_copy(
        &self,
        _target: usize,
        _source: usize,
        _len: usize,
    ) -> Result<RunningCopy, Status> {
        Err(Status::Unsupported)
    }
}
