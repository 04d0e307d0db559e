//! A table that has never met its vendor's hardware tries itself out before it is trusted.

// Calls the driver.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use ucs::{Error, Result, Status};

use super::Trust;
use super::device::{Device, Gpu};
use super::driver::{Code, Handle, IpcHandle, Roomy};
use super::memory::Memory;
use super::region::{Kind, Region};
use crate::Allocation;

const LEN: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

/// What can be turned off on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// Allocating, recognizing and copying device memory. All else needs it.
    Memory,
    /// Copies that run while the thread goes on.
    Streams,
    /// Knowing an allocation's bounds, and telling it from an earlier one at its address.
    Identity,
    /// Naming an allocation to another process. It needs `Identity`.
    Ipc,
}

/// Why each feature is off, if it is.
pub type Verdict = [Result<()>; 4];

/// What went wrong, in words.
type Finding<T = ()> = Result<T, String>;

impl Device {
    /// Runs the self-test the first time.
    #[inline]
    pub fn offers(&'static self, feature: Feature) -> Result<()> {
        if self.gpu.vendor.trust == Trust::Proven {
            return Ok(());
        }
        self.gpu.verdict.get_or_init(|| Trial(self).run())[feature as usize].clone()
    }
}

impl Gpu {
    /// Whether to believe what the driver says of a pointer.
    #[inline]
    pub fn classifies(&'static self) -> bool {
        self.vendor.trust != Trust::Guessed
            || match self.verdict.get() {
                Some(verdict) => verdict[Feature::Memory as usize].is_ok(),
                None => (self.device_in_use()).is_some_and(|it| it.offers(Feature::Memory).is_ok()),
            }
    }
}

struct Trial(&'static Device);

impl Trial {
    #[cold]
    fn run(&self) -> Verdict {
        let vendor = self.0.gpu.vendor;
        let judge = |consequence: &str, finding: Finding| {
            finding.map_err(|why| {
                let (name, setting) = (vendor.name, vendor.setting("CONSTANTS"));
                let message = format!(
                    "the {name} driver failed its self-test, so {consequence}: {why}; \
                     if its header has other numbers than CUDA's, give them in {setting}"
                );
                ucs::warn!("{message}");
                Error::new(Status::Unsupported, message)
            })
        };
        if let Err(error) = judge("its memory cannot be used", self.memory()) {
            return std::array::from_fn(|_| Err(error.clone()));
        }
        let streams = judge("each copy blocks its thread", self.streams());
        let apart = "its memory crosses between processes through the host";
        let identity = judge(apart, self.identity());
        let ipc = identity.clone().and_then(|()| judge(apart, self.ipc()));
        [Ok(()), streams, identity, ipc]
    }

    fn check<T>(&self, action: &str, result: Result<T, Code>) -> Finding<T> {
        result.map_err(|code| self.0.driver().error(action, code).to_string())
    }

    fn allocate(&self) -> Finding<Memory> {
        self.check("allocate", Memory::new(self.0, Kind::Device, LEN))
    }

    /// Copies a pattern to the device and back, and has `wait` wait for the end.
    fn round_trip(&self, stream: Handle, wait: impl FnOnce() -> Finding) -> Finding {
        let (device, memory) = (self.0, self.allocate()?);
        let sent = Vec::from_iter((0..LEN).map(|at| (at % 251) as u8));
        let mut back = vec![0u8; LEN];
        let (from, to) = (sent.as_ptr() as usize, back.as_mut_ptr() as usize);
        let _entered = self.check("enter the device", device.enter())?;
        // SAFETY: all three are this long, and outlive the last wait below.
        let started = unsafe {
            (device.copy(memory.address(), from, LEN, stream))
                .and_then(|()| device.copy(to, memory.address(), LEN, stream))
        };
        let waited = self.check("copy", started).and_then(|()| wait());
        if let Err(why) = self.check("wait for a stream", device.wait(stream)) {
            // The driver may yet use them.
            std::mem::forget((sent, back, memory));
            return Err(why);
        }
        waited?;
        (sent == back)
            .then_some(())
            .ok_or("bytes that were copied there and back differ".into())
    }

    fn memory(&self) -> Finding {
        let (gpu, memory, heap) = (self.0.gpu, self.allocate()?, String::from("host"));
        let kinds = [memory.address() + 1, heap.as_ptr() as usize].map(|at| Kind::of(gpu, at));
        if kinds[0] != Kind::Device || !kinds[1].is_host() {
            return Err(format!(
                "device memory and the heap are taken for {kinds:?}, by pointer_memory_type, \
                 pointer_is_managed and type_device"
            ));
        }
        let region = Region::of(gpu, memory.address());
        if region.ordinal != self.0.ordinal {
            let (found, real) = (region.ordinal, self.0.ordinal);
            return Err(format!("pointer_device gives {found} for device {real}"));
        }
        if ![Handle::NULL, self.0.context].contains(&region.context) {
            return Err("pointer_context gives no context".into());
        }
        self.round_trip(Handle::NULL, || Ok(()))
    }

    fn streams(&self) -> Finding {
        let (device, driver, mut event) = (self.0, self.0.driver(), Handle::NULL);
        let constants = &device.gpu.constants;
        let stream = self.check("create a stream with stream_flags", device.new_stream())?;
        self.round_trip(stream, || {
            // SAFETY: the device is current, and neither the stream nor the event is destroyed.
            unsafe {
                let created = driver.event_create(&mut event, constants.event_flags);
                self.check("create an event with event_flags", created)?;
                self.check("record an event", driver.event_record(event, stream))?;
                let start = Instant::now();
                while start.elapsed() < PATIENCE {
                    match driver.event_query(event) {
                        Err(Code(code)) if code as u32 == constants.not_ready => {}
                        result => return self.check("poll an event, expecting not_ready", result),
                    }
                    std::thread::yield_now();
                }
            }
            Err(format!("an event had not passed after {PATIENCE:?}"))
        })?;
        device.spare_streams.lock().push(stream);
        Ok(())
    }

    fn identity(&self) -> Finding {
        let look = || {
            let memory = self.allocate()?;
            let [first, last] =
                [0, LEN - 1].map(|at| Region::of(self.0.gpu, memory.address() + at));
            match last.start == memory.address() && last.len >= LEN {
                true => Ok([first.id, last.id]),
                false => Err(String::from("it gives the wrong bounds for an allocation")),
            }
        };
        // The second allocation is likely to get the first one's address.
        match (look()?, look()?) {
            ([a, b], [c, d]) if a == b && c == d && a != c => Ok(()),
            _ => Err("pointer_buffer_id does not tell allocations apart".into()),
        }
    }

    fn ipc(&self) -> Finding {
        let (driver, memory, mut handle) = (self.0.driver(), self.allocate()?, Roomy::default());
        let _entered = self.check("enter the device", self.0.enter())?;
        // SAFETY: the call only writes its result, which has room to spare.
        let exported = unsafe { driver.ipc_export(&mut handle, memory.address()) };
        self.check("name an allocation to other processes", exported)?;
        if handle[size_of::<IpcHandle>() / 8..]
            .iter()
            .any(|&word| word != 0)
        {
            return Err("its handles for other processes are longer than 64 bytes".into());
        }
        let can_map = driver.calls.ipc_open.is_some() && driver.calls.ipc_close.is_some();
        self.check(
            "map another process's memory",
            can_map.then_some(()).ok_or(Code::MISSING),
        )
    }
}
