//! The settings that every vendor has, under its own prefix.

use ucs::config::{Auto, Count, Size, Ternary, Value};

use super::constants::Overrides;

ucs::config_table! {
    /// Every vendor's GPUs
    pub struct GpuConfig {
        prefix: "GPU_",
        /// The name or path of the driver's library.
        DRIVER_LIBRARY => library: Auto<String> = "auto",
        /// Numbers to use in place of the built-in ones, for a driver that fails its self-test.
        CONSTANTS => constants: Overrides = "",
        /// Where Ferrux allocates. With auto, on the calling thread's device.
        DEVICE => device: Auto<DeviceName> = "auto",
        /// Whether network cards reach the memory through DMA-BUF. The other way is peer memory.
        COPY_DMABUF => dmabuf: Ternary = "try",
        /// Whether a DMA-BUF maps the memory over PCIe, for a card with a direct link to the GPU.
        PCIE_MAPPING => pcie_mapping: bool = "n",
        /// The most allocations of peers that stay mapped between transfers.
        IPC_CACHE_MAX_REGIONS => max_regions: Count = "4096",
        /// The most bytes of peers that stay mapped between transfers. Memory that a peer has
        /// freed is not released while it is mapped here.
        IPC_CACHE_MAX_SIZE => max_size: Size = "inf",
    }
}

/// One of a vendor's devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceName {
    /// Its place among those that the process sees.
    Index(usize),
    /// Its PCI address, in full.
    BusId(String),
}

impl Value for DeviceName {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        if let Ok(index) = text.parse() {
            return Some(Self::Index(index));
        }
        let (place, function) = text.split_once('.')?;
        let hex = |part: &str| u32::from_str_radix(part, 16).ok();
        let (domain, bus, device) = match place.split(':').map(hex).collect::<Option<Vec<_>>>()?[..]
        {
            [bus, device] => (0, bus, device),
            [domain, bus, device] => (domain, bus, device),
            _ => return None,
        };
        let function = hex(function).filter(|&it| it < 8 && device < 32 && bus < 256)?;
        Some(Self::BusId(format!(
            "{domain:04x}:{bus:02x}:{device:02x}.{function}"
        )))
    }

    fn grammar() -> String {
        "<index> | <PCI bus id, such as 0000:3b:00.0>".into()
    }
}

impl std::fmt::Display for DeviceName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::BusId(id) => f.pad(id),
        }
    }
}
