//! AMD's table, and its two transports. HIP has no contexts: a thread selects a device.

use super::constants::Constants;
use super::driver::Symbols;
use super::{Trust, Vendor};
use crate::{Evidence, MemoryType};

transports! {
    /// AMD's GPUs
    "rocm", "ROCM_", Evidence::StandIn("HIP's calls forwarded to CUDA; no AMD hardware")
}

static VENDOR: Vendor = Vendor {
    name: "rocm",
    release: "HIP from ROCm 6 or later",
    libraries: &["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"],
    sdk: Some(("ROCM_PATH", "/opt/rocm", &["lib"])),
    schemes: &[SYMBOLS],
    constants: Constants {
        pointer_context: 0,
        // HIP numbers the attributes of devices in its own way.
        device_has_dmabuf: 0,
        ..Constants::CUDA
    },
    trust: Trust::Documented,
    device_memory: MemoryType::Rocm,
    managed_memory: None,
    gather: None,
};

const SYMBOLS: Symbols = Symbols {
    prefix: "hip",
    // The second came with ROCm 6, which renumbered the memory types.
    marks: &["Init", "GetDevicePropertiesR0600"],
    init: &["Init"],
    error_string: &["DrvGetErrorString"],
    device_count: &["GetDeviceCount"],
    device_get: &["DeviceGet"],
    device_bus_id: &["DeviceGetPCIBusId"],
    device_by_bus_id: &["DeviceGetByPCIBusId"],
    device_current: &["GetDevice"],
    device_select: &["SetDevice"],
    pointer_attribute: &["PointerGetAttribute"],
    // It succeeds for host memory. A failure would become the program's own last error.
    pointer_record: &["PointerGetAttributes"],
    address_range: &["MemGetAddressRange"],
    alloc: &["Malloc"],
    alloc_host_with_flags: &["HostMalloc"],
    free: &["Free"],
    free_host: &["HostFree"],
    pin: &["HostRegister"],
    unpin: &["HostUnregister"],
    copy_with_kind: &["Memcpy"],
    copy_async_with_kind: &["MemcpyAsync"],
    stream_create: &["StreamCreateWithFlags"],
    stream_wait: &["StreamSynchronize"],
    event_create: &["EventCreateWithFlags"],
    event_record: &["EventRecord"],
    event_query: &["EventQuery"],
    ipc_export: &["IpcGetMemHandle"],
    ipc_open: &["IpcOpenMemHandle"],
    ipc_close: &["IpcCloseMemHandle"],
    dmabuf_export: &["MemGetHandleForAddressRange"],
    ..Symbols::NONE
};
