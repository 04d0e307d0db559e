//! GPU memory: one implementation over a table for each vendor.
//!
//! A vendor has two transports. `copy` classifies, allocates and copies memory inside a process.
//! `ipc` maps the device memory of other processes on the host. Both hand their transfers to a
//! `Copier`, which keeps a queue for each device.
//!
//! Opening a transport only loads the driver's library. The driver is initialized, and a context
//! made, when device memory is first used.

mod copier;
mod copy;
pub mod cuda;
mod device;
mod driver;
mod gather;
mod ipc;
mod memory;
mod queue;
mod region;

use std::ffi::CStr;

use crate::{MemoryType, MemoryTypes};

/// All that differs between the makers of GPUs.
struct Vendor {
    /// Its name as a device, and in messages.
    name: &'static str,
    /// The setting that names the driver's library.
    library_setting: &'static str,
    symbols: driver::Symbols,
    device_memory: MemoryType,
    managed_memory: MemoryType,
    /// The gather kernel, in a form that the driver loads.
    gather: &'static CStr,
}

impl Vendor {
    fn memory_types(&self) -> MemoryTypes {
        MemoryTypes::NONE
            .with(self.device_memory)
            .with(self.managed_memory)
    }
}
