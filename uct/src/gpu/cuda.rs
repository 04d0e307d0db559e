//! NVIDIA's table, and its two transports.

use std::ffi::CStr;
use std::sync::Arc;

use ucs::Result;
use ucs::config::{Count, Settings, Size, Table};

use super::device::Gpu;
use super::driver::Symbols;
use super::{Vendor, copy, ipc};
use crate::{Component, Evidence, MemoryType};

ucs::config_table! {
    /// CUDA
    pub struct CudaConfig {
        prefix: "CUDA_",
        /// The name or path of NVIDIA's driver library.
        DRIVER_LIBRARY => library: String = "libcuda.so.1",
    }
}

ucs::config_table! {
    /// CUDA memory of other processes
    pub struct CudaIpcConfig {
        prefix: "CUDA_IPC_",
        /// The most allocations of peers that stay mapped between transfers.
        CACHE_MAX_REGIONS => max_regions: Count = "4096",
        /// The most bytes of peers that stay mapped between transfers. Memory that a peer has
        /// freed is not released while it is mapped here.
        CACHE_MAX_SIZE => max_size: Size = "inf",
    }
}

const EVIDENCE: Evidence = Evidence::Hardware("one NVIDIA H100, and one H200");

/// Copies between the host and NVIDIA GPUs, inside a process.
pub static COPY: Component = Component {
    name: "cuda_copy",
    aliases: &["cuda"],
    sockets: false,
    evidence: EVIDENCE,
    tables: &[CudaConfig::INFO],
    open: |settings| Ok(Arc::new(copy::Domain::new(load(settings)?))),
};

/// Reads and writes the NVIDIA GPU memory of other processes on the host.
pub static IPC: Component = Component {
    name: "cuda_ipc",
    aliases: &["cuda"],
    sockets: false,
    evidence: EVIDENCE,
    tables: &[CudaIpcConfig::INFO],
    open: |settings| {
        let config: CudaIpcConfig = settings.read()?;
        let limits = ipc::Limits {
            regions: config.max_regions.get(),
            bytes: config.max_size.bytes(),
        };
        Ok(Arc::new(ipc::Domain::new(load(settings)?, limits)?))
    },
};

fn load(settings: &Settings) -> Result<&'static Gpu> {
    Gpu::load(&NVIDIA, &settings.read::<CudaConfig>()?.library)
}

static NVIDIA: Vendor = Vendor {
    name: "cuda",
    library_setting: "UCX_CUDA_DRIVER_LIBRARY",
    device_memory: MemoryType::Cuda,
    managed_memory: MemoryType::CudaManaged,
    gather: match CStr::from_bytes_with_nul(concat!(include_str!("gather.ptx"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the kernel's text holds a zero byte"),
    },
    // Exact names: without `_v2`, some are the old 32-bit calls, and with it, others take more
    // arguments.
    symbols: Symbols {
        init: "cuInit",
        error_string: "cuGetErrorString",
        device_count: "cuDeviceGetCount",
        device_get: "cuDeviceGet",
        device_uuid: "cuDeviceGetUuid_v2",
        primary_retain: "cuDevicePrimaryCtxRetain",
        primary_state: "cuDevicePrimaryCtxGetState",
        context_push: "cuCtxPushCurrent_v2",
        context_pop: "cuCtxPopCurrent_v2",
        context_device: "cuCtxGetDevice",
        context_flags: "cuCtxGetFlags",
        context_set_flags: "cuCtxSetFlags",
        pointer_attributes: "cuPointerGetAttributes",
        address_range: "cuMemGetAddressRange_v2",
        alloc: "cuMemAlloc_v2",
        alloc_managed: "cuMemAllocManaged",
        alloc_host: "cuMemHostAlloc",
        free: "cuMemFree_v2",
        free_host: "cuMemFreeHost",
        pin: "cuMemHostRegister_v2",
        unpin: "cuMemHostUnregister",
        copy_async: "cuMemcpyAsync",
        stream_create: "cuStreamCreateWithPriority",
        stream_wait: "cuStreamSynchronize",
        event_create: "cuEventCreate",
        event_record: "cuEventRecord",
        event_query: "cuEventQuery",
        module_load: "cuModuleLoadData",
        module_function: "cuModuleGetFunction",
        launch: "cuLaunchKernel",
        ipc_export: "cuIpcGetMemHandle",
        ipc_open: "cuIpcOpenMemHandle_v2",
        ipc_close: "cuIpcCloseMemHandle",
    },
};
