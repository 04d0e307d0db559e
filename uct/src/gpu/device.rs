//! A driver and its devices, which live as long as the process.
//!
//! Streams, events and kernels are reused and never destroyed, so closing a worker is safe after
//! the program has reset the device, and while the driver shuts down.

// Calls the driver.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::OnceLock;

use parking_lot::Mutex;
use ucs::Result;

use super::Vendor;
use super::driver::{Code, Driver, Entered, Handle};
use super::gather::Kernel;
use super::queue::Queue;

const CONTEXT_SYNC_MEMOPS: u32 = 0x80;
const STREAM_NON_BLOCKING: u32 = 1;
/// The driver rounds this to its most urgent level, so copies pass the program's waiting kernels.
const STREAM_PRIORITY: i32 = -100;

/// Identifies a GPU in every process, whichever of them each can see.
pub type Uuid = [u8; 16];

/// A loaded driver.
pub struct Gpu {
    pub vendor: &'static Vendor,
    pub driver: Driver,
    path: String,
    slots: OnceLock<Result<Box<[Slot]>, Code>>,
    opening: Mutex<()>,
}

/// A device that may not have been used yet.
struct Slot {
    id: i32,
    uuid: Uuid,
    device: OnceLock<Device>,
}

/// A device in use, through its primary context.
pub struct Device {
    pub gpu: &'static Gpu,
    pub ordinal: usize,
    pub uuid: Uuid,
    pub context: Handle,
    pub kernel: OnceLock<Option<Kernel>>,
    pub spare_streams: Mutex<Vec<Handle>>,
    pub spare_queues: Mutex<Vec<Queue>>,
}

impl Gpu {
    /// The driver in the library at `path`.
    pub fn load(vendor: &'static Vendor, path: &str) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&Gpu>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock();
        let same = |gpu: &&&Self| ptr::eq(gpu.vendor, vendor) && gpu.path == path;
        if let Some(gpu) = loaded.iter().find(same) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self {
            vendor,
            driver: Driver::load(vendor, path)?,
            path: path.into(),
            slots: OnceLock::new(),
            opening: Mutex::new(()),
        }));
        loaded.push(gpu);
        Ok(gpu)
    }

    /// Initializes the driver the first time.
    fn slots(&self) -> Result<&[Slot], Code> {
        let driver = &self.driver;
        let slot = |ordinal| {
            let (mut id, mut uuid) = (0, Uuid::default());
            // SAFETY: the calls only write their results.
            unsafe {
                (driver.device_get)(&mut id, ordinal).check()?;
                (driver.device_uuid)(&mut uuid, id).check()?;
            }
            let device = OnceLock::new();
            Ok(Slot { id, uuid, device })
        };
        let slots = self.slots.get_or_init(|| {
            let mut count = 0;
            // SAFETY: as above.
            unsafe {
                (driver.init)(0).check()?;
                (driver.device_count)(&mut count).check()?;
            }
            (0..count).map(slot).collect()
        });
        slots.as_deref().map_err(|&code| code)
    }

    /// The device with this number. Makes its context, unless the program has.
    pub fn device(&'static self, ordinal: usize) -> Result<&'static Device, Code> {
        let slot = self.slots()?.get(ordinal).ok_or(Code::NO_DEVICE)?;
        match slot.device.get() {
            Some(device) => Ok(device),
            None => self.open(slot, ordinal),
        }
    }

    #[cold]
    fn open(&'static self, slot: &'static Slot, ordinal: usize) -> Result<&'static Device, Code> {
        let _one_at_a_time = self.opening.lock();
        if let Some(device) = slot.device.get() {
            return Ok(device);
        }
        let (driver, mut context, mut flags) = (&self.driver, Handle::NULL, 0);
        // SAFETY: the calls take plain values, and the context is never released.
        unsafe {
            (driver.primary_retain)(&mut context, slot.id).check()?;
            let _entered = driver.enter(context)?;
            // Programs send a buffer straight after a blocking copy into it. Without this flag,
            // such a copy may return before it has ended.
            if let Some(set_flags) = driver.context_set_flags
                && (driver.context_flags)(&mut flags) == Code::SUCCESS
            {
                let _ = set_flags(flags | CONTEXT_SYNC_MEMOPS);
            }
        }
        Ok(slot.device.get_or_init(|| Device {
            gpu: self,
            ordinal,
            uuid: slot.uuid,
            context,
            kernel: OnceLock::new(),
            spare_streams: Mutex::default(),
            spare_queues: Mutex::default(),
        }))
    }

    /// The device for work that no local pointer ties to one: the calling thread's, or else one
    /// that already has a context. Among equals it is the one `near`, or the first.
    pub fn usual_device(&'static self, near: Option<&Uuid>) -> Result<&'static Device, Code> {
        let slots = self.slots()?;
        let mut id = 0;
        // SAFETY: the call only writes its result.
        let current = unsafe { (self.driver.context_device)(&mut id) }.check();
        let rank = |&ordinal: &usize| {
            let slot = &slots[ordinal];
            let mut active = slot.device.get().is_some().into();
            if active == 0 {
                // SAFETY: as above.
                let _ = unsafe { (self.driver.primary_state)(slot.id, &mut 0, &mut active) };
            }
            (active == 0, near != Some(&slot.uuid))
        };
        let threads = current.map_or(None, |()| slots.iter().position(|slot| slot.id == id));
        let best = threads.or_else(|| (0..slots.len()).min_by_key(rank));
        self.device(best.ok_or(Code::NO_DEVICE)?)
    }
}

impl Device {
    pub fn driver(&self) -> &'static Driver {
        &self.gpu.driver
    }

    /// Makes this the thread's current device, until the result is dropped.
    pub fn enter(&self) -> Result<Entered<'static>, Code> {
        // SAFETY: the context is never released.
        unsafe { self.driver().enter(self.context) }
    }

    /// A stream that does not wait for the program's own.
    pub fn stream(&self) -> Result<Handle, Code> {
        if let Some(stream) = self.spare_streams.lock().pop() {
            return Ok(stream);
        }
        let (_entered, mut stream) = (self.enter()?, Handle::NULL);
        // SAFETY: the call only writes its result.
        unsafe { (self.driver().stream_create)(&mut stream, STREAM_NON_BLOCKING, STREAM_PRIORITY) }
            .check()?;
        Ok(stream)
    }
}
