//! What one process tells another about its allocations.

// Calls the driver.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::OnceLock;

use parking_lot::Mutex;
use ucs::Status;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::lender::Lender;
use crate::gpu::device::{Gpu, Uuid};
use crate::gpu::driver::Roomy;
use crate::gpu::extent::{Extent, Part, Source};
use crate::gpu::self_test::Feature;

/// Nothing tells of a freed allocation, so the cache starts over at this size.
const MAX_EXPORTS: usize = 4096;

/// Describes whole allocations. It never leaves the host, so it has the host's byte order.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    pub process: u64,
    pub whole: Part,
    pub gpu: Uuid,
    /// The driver's handle for plain memory, and otherwise the [`Lender`]'s ticket.
    pub handle: [u8; 64],
    /// One of the constants below.
    pub source: u64,
}

impl Key {
    pub const PLAIN: u64 = 0;
    pub const VIRTUAL: u64 = 1;
    pub const POOL: u64 = 2;
}

type Answer = Result<[u8; 64], Status>;

/// Makes this process's keys.
pub struct Exports {
    gpu: &'static Gpu,
    process: u64,
    /// The driver's answers for plain memory, by address, with the id of the allocation.
    handles: Mutex<HashMap<u64, (u64, Answer)>>,
    lender: OnceLock<Option<Lender>>,
}

impl Exports {
    pub fn new(gpu: &'static Gpu, process: u64) -> Self {
        Self {
            gpu,
            process,
            handles: Mutex::default(),
            lender: OnceLock::new(),
        }
    }

    pub fn key(&self, address: usize, len: usize) -> Result<Key, Status> {
        let extent = Extent::of(self.gpu, address, len)?;
        let device = self.gpu.device(extent.region.ordinal)?;
        if !extent.shareable || device.offers(Feature::Ipc).is_err() {
            return Err(Status::Unsupported);
        }
        let (source, handle) = match extent.source {
            Source::Plain => (Key::PLAIN, self.handle(&extent)?),
            Source::Virtual => (Key::VIRTUAL, self.lender()?.ticket(extent.whole)),
            Source::Pool(_) => (Key::POOL, self.lender()?.ticket(extent.whole)),
        };
        Ok(Key {
            process: self.process,
            whole: extent.whole,
            gpu: device.uuid,
            handle,
            source,
        })
    }

    fn lender(&self) -> Result<&Lender, Status> {
        let warn = |why: &_| ucs::warn!("{why}; it will cross through the host");
        let start = || Lender::start(self.gpu).inspect_err(warn).ok();
        (self.lender.get_or_init(start).as_ref()).ok_or(Status::Unsupported)
    }

    fn handle(&self, extent: &Extent) -> Answer {
        let (Part { id, start, .. }, mut handles) = (extent.whole, self.handles.lock());
        if let Some(&(_, handle)) = handles.get(&start).filter(|known| known.0 == id) {
            return handle;
        }
        if handles.len() == MAX_EXPORTS {
            handles.clear();
        }
        let handle = self.ask_driver(extent);
        handles.insert(start, (id, handle));
        handle
    }

    #[cold]
    fn ask_driver(&self, Extent { region, .. }: &Extent) -> Answer {
        let (_entered, mut room) = (region.enter(self.gpu)?, Roomy::default());
        // SAFETY: the call only writes its result.
        unsafe { self.gpu.driver.ipc_export(&mut room, region.start) }
            .or(Err(Status::Unsupported))?;
        Ok(std::array::from_fn(|at| room.as_bytes()[at]))
    }
}
