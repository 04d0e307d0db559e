//! perftest's flags for GPU memory.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};
use ucp::raw::{Context, Iov};
use ucs::config::{Settings, Value};
use uct::MemoryType;
use uct::gpu::DeviceName;

use crate::case::Memory;
use crate::values;

#[derive(Debug, Args)]
#[command(
    next_help_heading = "GPU memory, as in perftest",
    rename_all = "snake_case"
)]
pub struct GpuArgs {
    /// Use this NVIDIA GPU's memory. So do --use_musa, --use_supa and --use_rocm for Moore Threads,
    /// Biren and AMD, each with its _bus_id and _dmabuf
    #[arg(long, value_name = "INDEX", value_parser = values::count)]
    use_cuda: Option<usize>,
    /// The same, by PCI bus id
    #[arg(long, value_name = "ID", value_parser = bus_id)]
    use_cuda_bus_id: Option<String>,
    /// Fail unless the buffers can be exported as DMA-BUF, and register them in no other way
    #[arg(long)]
    use_cuda_dmabuf: bool,
    /// Map that DMA-BUF over PCIe. There is also --use_musa_pcie_mapping
    #[arg(long)]
    use_cuda_pcie_mapping: bool,
    #[arg(long, hide = true, value_name = "INDEX", value_parser = values::count)]
    use_musa: Option<usize>,
    #[arg(long, hide = true, value_name = "ID", value_parser = bus_id)]
    use_musa_bus_id: Option<String>,
    #[arg(long, hide = true)]
    use_musa_dmabuf: bool,
    #[arg(long, hide = true)]
    use_musa_pcie_mapping: bool,
    #[arg(long, hide = true, value_name = "INDEX", value_parser = values::count)]
    use_supa: Option<usize>,
    #[arg(long, hide = true, value_name = "ID", value_parser = bus_id)]
    use_supa_bus_id: Option<String>,
    #[arg(long, hide = true)]
    use_supa_dmabuf: bool,
    #[arg(long, hide = true, value_name = "INDEX", value_parser = values::count)]
    use_rocm: Option<usize>,
    #[arg(long, hide = true, value_name = "ID", value_parser = bus_id)]
    use_rocm_bus_id: Option<String>,
    #[arg(long, hide = true)]
    use_rocm_dmabuf: bool,
}

fn bus_id(text: &str) -> Result<String, &'static str> {
    match DeviceName::parse(text) {
        Some(DeviceName::BusId(id)) => Ok(id),
        _ => Err("expected a PCI bus id, such as 0000:3b:00.0"),
    }
}

/// What one vendor's flags ask for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub memory: Memory,
    device: Option<String>,
    dmabuf: bool,
    pcie_mapping: bool,
}

impl GpuArgs {
    /// `memories` is what `-m` says, which must agree.
    pub fn choice(&self, memories: Option<[Memory; 2]>) -> Result<Option<Gpu>> {
        use MemoryType::{Cuda, Musa, Rocm, Supa};
        #[rustfmt::skip]
        let vendors = [
            (Cuda, self.use_cuda, &self.use_cuda_bus_id, self.use_cuda_dmabuf, self.use_cuda_pcie_mapping),
            (Musa, self.use_musa, &self.use_musa_bus_id, self.use_musa_dmabuf, self.use_musa_pcie_mapping),
            (Supa, self.use_supa, &self.use_supa_bus_id, self.use_supa_dmabuf, false),
            (Rocm, self.use_rocm, &self.use_rocm_bus_id, self.use_rocm_dmabuf, false),
        ];
        let mut choice: Option<Gpu> = None;
        for (memory, index, bus_id, dmabuf, pcie_mapping) in vendors {
            let flag = format!("--use_{memory}");
            let device = match (index, bus_id) {
                (Some(_), Some(_)) => bail!("give either {flag} or {flag}_bus_id"),
                (None, None) if !dmabuf && !pcie_mapping => continue,
                _ => index.map(|index| index.to_string()).or(bus_id.clone()),
            };
            if let Some(other) = &choice {
                bail!("give either --use_{} or {flag}", other.memory.0);
            }
            ensure!(
                dmabuf || !pcie_mapping,
                "{flag}_pcie_mapping needs {flag}_dmabuf"
            );
            match memories {
                Some(both) => ensure!(
                    both.iter().any(|it| vendor(it.0) == memory.name()),
                    "{flag} needs {memory} memory on one side of -m"
                ),
                None => ensure!(
                    device.is_some(),
                    "{flag}_dmabuf needs {flag} or {flag}_bus_id"
                ),
            }
            choice = Some(Gpu {
                memory: Memory(memory),
                device,
                dmabuf,
                pcie_mapping,
            });
        }
        Ok(choice)
    }
}

/// The name of the transports for a type of device memory.
pub fn vendor(memory: MemoryType) -> &'static str {
    memory.name().trim_end_matches("-managed")
}

impl Gpu {
    pub fn configure(&self, settings: &mut Settings) {
        let mut set = |key, value| settings.set(&format!("{}_{key}", self.memory.0), value);
        if let Some(device) = &self.device {
            set("DEVICE", device);
        }
        if self.dmabuf {
            set("COPY_DMABUF", "y");
        }
        if self.pcie_mapping {
            set("PCIE_MAPPING", "y");
        }
    }

    /// Exports a buffer at once if the flags ask for DMA-BUF, as perftest does.
    pub fn check_buffer(&self, context: &Context, memory: MemoryType, range: Iov) -> Result<()> {
        if self.dmabuf && memory != MemoryType::Host {
            let addresses = range.address..range.address + range.len;
            (domain(context, memory)?.export_dmabuf(addresses))
                .with_context(|| format!("--use_{}_dmabuf", self.memory.0))?;
        }
        Ok(())
    }
}

/// The transport that serves a type of device memory, or why it is unavailable.
pub fn domain(context: &Context, memory: MemoryType) -> Result<&dyn uct::MemoryDomain> {
    let copier = ferrux_tools::transports(context, &format!("{}_copy", vendor(memory)))?[0];
    (copier.domain.as_deref()).map_err(|why| anyhow!("{memory} memory is not available: {why}"))
}
