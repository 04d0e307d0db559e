//! GPU memory: one implementation over a table for each vendor.
//!
//! A vendor has two transports. `copy` classifies, allocates and copies memory inside a process.
//! `ipc` maps the device memory of other processes on the host. Both hand their transfers to a
//! `Copier`, which keeps a queue for each device.
//!
//! Opening a transport only loads the driver's library. The driver is initialized, and a context
//! made, when device memory is first used.

/// Declares the settings and the two transports of the module's `VENDOR`.
macro_rules! transports {
    (#[doc = $title:literal] $name:literal, $prefix:literal, $evidence:expr) => {
        ucs::config_table! {
            #[doc = $title]
            pub(super) struct Config {
                prefix: $prefix,
                parent: gpu: super::config::GpuConfig,
            }
        }

        /// Copies between the host and this vendor's GPUs, inside a process.
        pub static COPY: crate::Component = crate::Component {
            name: concat!($name, "_copy"),
            aliases: &[$name],
            sockets: false,
            evidence: $evidence,
            tables: &[<Config as ucs::config::Table>::INFO],
            open: |settings| super::copy::open(&VENDOR, settings.read::<Config>()?.gpu),
        };

        /// Reads and writes this vendor's GPU memory in other processes on the host.
        pub static IPC: crate::Component = crate::Component {
            name: concat!($name, "_ipc"),
            tables: &[],
            open: |settings| super::ipc::open(&VENDOR, &settings.read::<Config>()?.gpu),
            ..COPY
        };
    };
}

mod config;
mod constants;
mod copier;
mod copy;
pub mod cuda;
mod device;
mod dmabuf;
mod driver;
mod extent;
mod gather;
pub mod gdr;
mod ipc;
mod memory;
pub mod musa;
mod own_links;
mod queue;
mod region;
pub mod rocm;
mod self_test;
pub mod supa;

use std::ffi::CStr;
use std::path::Path;

pub use config::DeviceName;
pub use memory::RunningCopy;

use crate::{Component, MemoryType, MemoryTypes};

/// The types of memory that other devices may be able to map, and the transports that serve them.
pub(crate) static MAPPABLE: [(MemoryType, &Component); 4] = [
    (MemoryType::Cuda, &cuda::COPY),
    (MemoryType::Rocm, &rocm::COPY),
    (MemoryType::Musa, &musa::COPY),
    (MemoryType::Supa, &supa::COPY),
];

/// All that differs between the makers of GPUs.
struct Vendor {
    /// Its name as a device, and in messages.
    name: &'static str,
    /// The driver that the table was written for.
    release: &'static str,
    /// The driver's file names, which the system's loader looks for.
    libraries: &'static [&'static str],
    /// Where else they may be: the variable that names a root, the usual root, and folders in it.
    sdk: Option<(&'static str, &'static str, &'static [&'static str])>,
    schemes: &'static [driver::Symbols],
    constants: constants::Constants,
    trust: Trust,
    device_memory: MemoryType,
    /// Without a type of its own, managed memory passes for device memory that cannot be shared.
    managed_memory: Option<MemoryType>,
    /// The gather kernel, in a form that the driver loads.
    gather: Option<&'static CStr>,
}

/// How sure a vendor's table is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    /// It has run on the vendor's hardware.
    Proven,
    /// It follows the vendor's headers, and tests itself when device memory is first used.
    Documented,
    /// Even recognizing device memory may fail, so it tests itself once the program uses a GPU.
    Guessed,
}

impl Vendor {
    fn memory_types(&self) -> MemoryTypes {
        let types = MemoryTypes::NONE.with(self.device_memory);
        self.managed_memory
            .map_or(types, |memory| types.with(memory))
    }

    /// The full name of one of its settings.
    fn setting(&self, key: &str) -> String {
        format!("UCX_{}_{key}", self.name.to_ascii_uppercase())
    }

    /// Where to look for the driver, in order.
    fn library_paths(&self) -> Vec<String> {
        let mut paths = Vec::from_iter(self.libraries.iter().map(|&name| name.to_owned()));
        if let Some((variable, usual, folders)) = self.sdk {
            let root = std::env::var(variable).unwrap_or_else(|_| usual.into());
            for folder in folders.iter().filter(|_| Path::new(&root).is_dir()) {
                let in_folder = |name| format!("{root}/{folder}/{name}");
                paths.extend(self.libraries.iter().map(in_folder));
            }
        }
        paths
    }
}
