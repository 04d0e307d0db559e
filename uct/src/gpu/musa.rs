//! Moore Threads' table, and its two transports.

use super::constants::Constants;
use super::driver::Symbols;
use super::{Trust, Vendor};
use crate::{Evidence, MemoryType};

transports! {
    /// Moore Threads' GPUs
    "musa", "MUSA_", Evidence::StandIn("MUSA's calls forwarded to CUDA; no Moore Threads hardware")
}

static VENDOR: Vendor = Vendor {
    name: "musa",
    release: "MUSA's driver",
    libraries: &["libmusa.so.1", "libmusa.so"],
    sdk: Some(("MUSA_HOME", "/usr/local/musa", &["lib", "lib64"])),
    schemes: &[SYMBOLS],
    constants: Constants {
        // Pinned for every context. No kernel needs it mapped.
        pin_flags: 1,
        ..Constants::CUDA
    },
    trust: Trust::Documented,
    device_memory: MemoryType::Musa,
    managed_memory: None,
    gather: None,
};

/// Unlike CUDA's, the plain names take 64-bit arguments too, and some releases have only those.
pub(super) const SYMBOLS: Symbols = Symbols {
    prefix: "mu",
    marks: &["Init"],
    init: &["Init"],
    error_string: &["GetErrorString"],
    device_count: &["DeviceGetCount"],
    device_get: &["DeviceGet"],
    device_attribute: &["DeviceGetAttribute"],
    device_bus_id: &["DeviceGetPCIBusId"],
    device_by_bus_id: &["DeviceGetByPCIBusId"],
    device_current: &["CtxGetDevice"],
    primary_retain: &["DevicePrimaryCtxRetain"],
    primary_state: &["DevicePrimaryCtxGetState"],
    context_push: &["CtxPushCurrent_v2", "CtxPushCurrent"],
    context_pop: &["CtxPopCurrent_v2", "CtxPopCurrent"],
    context_wait: &["CtxSynchronize"],
    pointer_attribute: &["PointerGetAttribute"],
    address_range: &["MemGetAddressRange_v2", "MemGetAddressRange"],
    alloc: &["MemAlloc_v2", "MemAlloc"],
    alloc_host: &["MemAllocHost_v2", "MemAllocHost"],
    free: &["MemFree_v2", "MemFree"],
    free_host: &["MemFreeHost"],
    pin: &["MemHostRegister_v2", "MemHostRegister"],
    unpin: &["MemHostUnregister"],
    copy: &["Memcpy"],
    copy_async: &["MemcpyAsync"],
    stream_create: &["StreamCreate"],
    stream_wait: &["StreamSynchronize"],
    event_create: &["EventCreate"],
    event_record: &["EventRecord"],
    event_query: &["EventQuery"],
    ipc_export: &["IpcGetMemHandle"],
    ipc_open: &["IpcOpenMemHandle_v2", "IpcOpenMemHandle"],
    ipc_close: &["IpcCloseMemHandle"],
    dmabuf_export: &["MemGetHandleForAddressRange"],
    ..Symbols::NONE
};
