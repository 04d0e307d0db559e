//! A driver and its devices, which live as long as the process.
//!
//! Streams, events and kernels are reused and never destroyed, so closing a worker is safe after
//! the program has reset the device, and while the driver shuts down.

// Calls the driver.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::OnceLock;

use parking_lot::Mutex;
use ucs::config::Value;
use ucs::{Error, Result, Status};

use super::Vendor;
use super::config::{DeviceName, GpuConfig};
use super::constants::Constants;
use super::driver::{Code, Driver, Handle};
use super::gather::Kernel;
use super::queue::Queue;
use super::self_test::{Feature, Verdict};

const CONTEXT_SYNC_MEMOPS: u32 = 0x80;
/// The driver rounds this to its most urgent level, so copies pass the program's waiting kernels.
const STREAM_PRIORITY: i32 = -100;
/// Has HIP tell the direction of a copy from its addresses.
const COPY_KIND_DEFAULT: u32 = 4;

/// Identifies a GPU in every process, whichever of them each can see.
pub type Uuid = [u8; 16];

/// A loaded driver.
pub struct Gpu {
    pub vendor: &'static Vendor,
    pub driver: Driver,
    pub constants: Constants,
    pub verdict: OnceLock<Verdict>,
    slots: OnceLock<Result<Box<[Slot]>, Code>>,
    opening: Mutex<()>,
}

/// A device that may not have been used yet.
struct Slot {
    id: i32,
    uuid: Uuid,
    bus_id: Option<String>,
    device: OnceLock<Device>,
}

/// A device in use, through its primary context if the vendor has contexts.
pub struct Device {
    pub gpu: &'static Gpu,
    pub ordinal: usize,
    /// The driver's name for it.
    pub id: i32,
    pub uuid: Uuid,
    pub bus_id: Option<&'static str>,
    pub context: Handle,
    pub kernel: OnceLock<Option<Kernel>>,
    pub spare_streams: Mutex<Vec<Handle>>,
    pub spare_queues: Mutex<Vec<Queue>>,
}

impl Gpu {
    /// The driver that the settings name. Looking for one is slow, so a failure is kept too.
    pub fn load(vendor: &'static Vendor, config: &GpuConfig) -> Result<&'static Self> {
        type Attempt = (&'static Vendor, Option<String>, Constants);
        static ATTEMPTS: Mutex<Vec<(Attempt, Result<&Gpu>)>> = Mutex::new(Vec::new());
        let (path, constants) = (
            config.library.value(),
            config.constants.applied_to(vendor.constants),
        );
        let mut attempts = ATTEMPTS.lock();
        let same = |it: &Attempt| ptr::eq(it.0, vendor) && it.1 == path && it.2 == constants;
        if let Some((_, result)) = attempts.iter().find(|(attempt, _)| same(attempt)) {
            return result.clone();
        }
        let paths = (path.clone()).map_or_else(|| vendor.library_paths(), |path| vec![path]);
        let result = Driver::load(vendor, &paths).map(|driver| {
            &*Box::leak(Box::new(Self {
                vendor,
                driver,
                constants,
                verdict: OnceLock::new(),
                slots: OnceLock::new(),
                opening: Mutex::new(()),
            }))
        });
        attempts.push(((vendor, path, constants), result.clone()));
        result
    }

    /// Initializes the driver the first time.
    fn slots(&self) -> Result<&[Slot], Code> {
        let slots = self.slots.get_or_init(|| {
            let mut count = 0;
            // SAFETY: the calls only write their results.
            unsafe {
                self.driver.init(0)?;
                self.driver.device_count(&mut count)?;
            }
            (0..count).map(|ordinal| self.slot(ordinal)).collect()
        });
        slots.as_deref().map_err(|&code| code)
    }

    fn slot(&self, ordinal: i32) -> Result<Slot, Code> {
        let (mut id, mut uuid, mut text) = (0, Uuid::default(), [0; 32]);
        // SAFETY: the calls only write their results.
        let has_uuid = unsafe {
            self.driver.device_get(&mut id, ordinal)?;
            let _ = self.driver.device_bus_id(&mut text, 31, id);
            self.driver.device_uuid(&mut uuid, id).is_ok()
        };
        let name = CStr::from_bytes_until_nul(&text).map(CStr::to_string_lossy);
        let name = name.ok().and_then(|name| DeviceName::parse(&name));
        if !has_uuid {
            let name = name.clone().unwrap_or(DeviceName::Index(ordinal as usize));
            (uuid.iter_mut().zip(name.to_string().bytes())).for_each(|(to, from)| *to = from);
        }
        Ok(Slot {
            id,
            uuid,
            bus_id: name.map(|name| name.to_string()),
            device: OnceLock::new(),
        })
    }

    /// The device with this number. Makes its context, unless the program has.
    pub fn device(&'static self, ordinal: usize) -> Result<&'static Device, Code> {
        let slot = self.slots()?.get(ordinal).ok_or(Code::NO_DEVICE)?;
        match slot.device.get() {
            Some(device) => Ok(device),
            None => self.open(slot, ordinal),
        }
    }

    /// The device that a user named.
    pub fn named_device(&'static self, name: &DeviceName) -> Result<&'static Device> {
        let vendor = self.vendor.name;
        let failed = |code| (self.driver).error(format_args!("use {vendor} device {name}"), code);
        let slots = self.slots().map_err(failed)?;
        let ordinal = match name {
            DeviceName::Index(index) => Some(*index).filter(|&index| index < slots.len()),
            DeviceName::BusId(text) => {
                let (text, mut id) = (CString::new(&**text).unwrap_or_default(), 0);
                // SAFETY: the text ends with a zero, and the call only writes its result.
                let found = unsafe { self.driver.device_by_bus_id(&mut id, text.as_ptr()) };
                slots.iter().position(|slot| found.is_ok() && slot.id == id)
            }
        };
        let Some(ordinal) = ordinal else {
            let describe = |(index, slot): (usize, &Slot)| match &slot.bus_id {
                Some(bus_id) => format!("{index} ({bus_id})"),
                None => index.to_string(),
            };
            let known = Vec::from_iter(slots.iter().enumerate().map(describe)).join(", ");
            let message = format!("there is no {vendor} device {name}; choose from {known}");
            return Err(Error::new(Status::NoDevice, message));
        };
        self.device(ordinal).map_err(failed)
    }

    #[cold]
    fn open(&'static self, slot: &'static Slot, ordinal: usize) -> Result<&'static Device, Code> {
        let _one_at_a_time = self.opening.lock();
        if let Some(device) = slot.device.get() {
            return Ok(device);
        }
        let (driver, mut context, mut flags) = (&self.driver, Handle::NULL, 0);
        if driver.calls.device_select.is_none() {
            // SAFETY: the calls take plain values, and the context is never released.
            unsafe {
                driver.primary_retain(&mut context, slot.id)?;
                let _entered = Entered::context(driver, context)?;
                // Programs send a buffer straight after a blocking copy into it. Without this
                // flag, such a copy may return before it has ended.
                if driver.context_flags(&mut flags).is_ok() {
                    let _ = driver.context_set_flags(flags | CONTEXT_SYNC_MEMOPS);
                }
            }
        }
        Ok(slot.device.get_or_init(|| Device {
            gpu: self,
            ordinal,
            id: slot.id,
            uuid: slot.uuid,
            bus_id: slot.bus_id.as_deref(),
            context,
            kernel: OnceLock::new(),
            spare_streams: Mutex::default(),
            spare_queues: Mutex::default(),
        }))
    }

    /// The place of the calling thread's device.
    fn current(&self, slots: &[Slot]) -> Option<usize> {
        let mut id = 0;
        // SAFETY: the call only writes its result.
        unsafe { self.driver.device_current(&mut id) }.ok()?;
        slots.iter().position(|slot| slot.id == id)
    }

    fn has_context(&self, slot: &Slot) -> bool {
        let mut active = 0;
        // SAFETY: the call only writes its results.
        let asked = |active: &mut _| unsafe { self.driver.primary_state(slot.id, &mut 0, active) };
        slot.device.get().is_some() || asked(&mut active).is_ok() && active != 0
    }

    /// The device for work that no local pointer ties to one: the calling thread's, or else one
    /// that already has a context. Among equals it is the one `near`, or the first.
    pub fn usual_device(&'static self, near: Option<&Uuid>) -> Result<&'static Device, Code> {
        let slots = self.slots()?;
        let rank = |&ordinal: &usize| {
            let slot = &slots[ordinal];
            (!self.has_context(slot), near != Some(&slot.uuid))
        };
        let best = (self.current(slots)).or_else(|| (0..slots.len()).min_by_key(rank));
        self.device(best.ok_or(Code::NO_DEVICE)?)
    }

    /// A device that the program uses. Initializes nothing if there is none.
    pub fn device_in_use(&'static self) -> Option<&'static Device> {
        // SAFETY: the call only writes its result.
        unsafe { self.driver.device_count(&mut 0) }.ok()?;
        let slots = self.slots().ok()?;
        let in_use = || slots.iter().position(|slot| self.has_context(slot));
        self.device(self.current(slots).or_else(in_use)?).ok()
    }
}

impl Device {
    pub fn driver(&self) -> &'static Driver {
        &self.gpu.driver
    }

    /// Makes this the thread's current device, until the result is dropped.
    pub fn enter(&self) -> Result<Entered, Code> {
        let (driver, mut previous) = (self.driver(), 0);
        // SAFETY: the context is never released, and the other calls take plain values.
        unsafe {
            if self.context != Handle::NULL {
                return Entered::context(driver, self.context);
            }
            driver.device_current(&mut previous)?;
            driver.device_select(self.id)?;
        }
        Ok(Entered(driver, Some(previous)))
    }

    /// A stream that does not wait for the program's own. It is null if streams do not work.
    pub fn stream(&'static self) -> Result<Handle, Code> {
        if let Some(stream) = self.spare_streams.lock().pop() {
            return Ok(stream);
        }
        match self.offers(Feature::Streams) {
            Ok(()) => self.new_stream(),
            Err(_) => Ok(Handle::NULL),
        }
    }

    pub fn new_stream(&self) -> Result<Handle, Code> {
        let (driver, _entered, mut stream) = (self.driver(), self.enter()?, Handle::NULL);
        let flags = self.gpu.constants.stream_flags;
        // SAFETY: the calls only write their result.
        unsafe {
            match driver.calls.stream_create_with_priority {
                Some(_) => driver.stream_create_with_priority(&mut stream, flags, STREAM_PRIORITY),
                None => driver.stream_create(&mut stream, flags),
            }?;
        }
        Ok(stream)
    }

    /// Starts a copy on a stream. On the null stream, it also waits for the end.
    ///
    /// # Safety
    /// The device must be current, and the memory usable until the copy ends.
    pub unsafe fn copy(
        &self,
        target: usize,
        source: usize,
        len: usize,
        stream: Handle,
    ) -> Result<(), Code> {
        let (driver, kind) = (self.driver(), COPY_KIND_DEFAULT);
        // SAFETY: the caller's promise. A blocking copy may return early, so it takes a wait too.
        unsafe {
            match (driver.calls.copy_with_kind, stream) {
                (None, Handle::NULL) => {
                    driver.copy(target, source, len)?;
                    driver.context_wait()
                }
                (Some(_), Handle::NULL) => {
                    driver.copy_with_kind(target, source, len, kind)?;
                    driver.stream_wait(Handle::NULL)
                }
                (None, _) => driver.copy_async(target, source, len, stream),
                (Some(_), _) => driver.copy_async_with_kind(target, source, len, kind, stream),
            }
        }
    }

    /// Waits for all that was started on one of the device's streams.
    pub fn wait(&self, stream: Handle) -> Result<(), Code> {
        if stream == Handle::NULL {
            return Ok(());
        }
        let _entered = self.enter()?;
        // SAFETY: streams are never destroyed.
        unsafe { self.driver().stream_wait(stream) }
    }
}

/// Gives the thread its own context back, or else the device that it had selected.
pub struct Entered(&'static Driver, Option<i32>);

impl Entered {
    /// # Safety
    /// The context must exist until the result is dropped.
    pub unsafe fn context(driver: &'static Driver, context: Handle) -> Result<Self, Code> {
        // SAFETY: the caller's promise.
        unsafe { driver.context_push(context) }?;
        Ok(Self(driver, None))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: undoes what made this.
        let _ = unsafe {
            match self.1 {
                Some(previous) => self.0.device_select(previous),
                None => self.0.context_pop(&mut Handle::default()),
            }
        };
    }
}
