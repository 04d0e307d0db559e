//! NVIDIA's table, and its two transports.

use std::ffi::CStr;

use super::constants::Constants;
use super::driver::Symbols;
use super::{Trust, Vendor};
use crate::{Evidence, MemoryType};

transports! {
    /// NVIDIA's GPUs
    "cuda", "CUDA_", Evidence::Hardware("one NVIDIA H100, and one H200")
}

pub(super) static VENDOR: Vendor = Vendor {
    name: "cuda",
    release: "the driver of CUDA 11.4 or later",
    libraries: &["libcuda.so.1"],
    sdk: None,
    schemes: &[SYMBOLS],
    constants: Constants::CUDA,
    trust: Trust::Proven,
    device_memory: MemoryType::Cuda,
    managed_memory: Some(MemoryType::CudaManaged),
    gather: match CStr::from_bytes_with_nul(concat!(include_str!("gather.ptx"), "\0").as_bytes()) {
        Ok(text) => Some(text),
        Err(_) => panic!("the kernel's text holds a zero byte"),
    },
};

/// One name for each: without `_v2`, some are the old 32-bit calls, and with it, others take more
/// arguments.
const SYMBOLS: Symbols = Symbols {
    prefix: "cu",
    marks: &["Init", "DeviceGetUuid_v2"],
    init: &["Init"],
    error_string: &["GetErrorString"],
    device_count: &["DeviceGetCount"],
    device_get: &["DeviceGet"],
    device_attribute: &["DeviceGetAttribute"],
    device_uuid: &["DeviceGetUuid_v2"],
    device_bus_id: &["DeviceGetPCIBusId"],
    device_by_bus_id: &["DeviceGetByPCIBusId"],
    device_current: &["CtxGetDevice"],
    primary_retain: &["DevicePrimaryCtxRetain"],
    primary_state: &["DevicePrimaryCtxGetState"],
    context_push: &["CtxPushCurrent_v2"],
    context_pop: &["CtxPopCurrent_v2"],
    context_flags: &["CtxGetFlags"],
    context_set_flags: &["CtxSetFlags"],
    pointer_attributes: &["PointerGetAttributes"],
    address_range: &["MemGetAddressRange_v2"],
    alloc: &["MemAlloc_v2"],
    alloc_managed: &["MemAllocManaged"],
    alloc_host_with_flags: &["MemHostAlloc"],
    free: &["MemFree_v2"],
    free_host: &["MemFreeHost"],
    pin: &["MemHostRegister_v2"],
    unpin: &["MemHostUnregister"],
    copy_async: &["MemcpyAsync"],
    stream_create_with_priority: &["StreamCreateWithPriority"],
    stream_query: &["StreamQuery"],
    stream_wait: &["StreamSynchronize"],
    event_create: &["EventCreate"],
    event_record: &["EventRecord"],
    event_query: &["EventQuery"],
    module_load: &["ModuleLoadData"],
    module_function: &["ModuleGetFunction"],
    launch: &["LaunchKernel"],
    ipc_export: &["IpcGetMemHandle"],
    ipc_open: &["IpcOpenMemHandle_v2"],
    ipc_close: &["IpcCloseMemHandle"],
    dmabuf_export: &["MemGetHandleForAddressRange"],
    chunk_retain: &["MemRetainAllocationHandle"],
    chunk_release: &["MemRelease"],
    chunk_export: &["MemExportToShareableHandle"],
    chunk_import: &["MemImportFromShareableHandle"],
    chunk_map: &["MemMap"],
    chunk_unmap: &["MemUnmap"],
    range_reserve: &["MemAddressReserve"],
    range_grant: &["MemSetAccess"],
    range_free: &["MemAddressFree"],
    pool_export: &["MemPoolExportToShareableHandle"],
    pool_import: &["MemPoolImportFromShareableHandle"],
    pool_grant: &["MemPoolSetAccess"],
    pool_destroy: &["MemPoolDestroy"],
    pool_export_pointer: &["MemPoolExportPointer"],
    pool_import_pointer: &["MemPoolImportPointer"],
    ..Symbols::NONE
};
