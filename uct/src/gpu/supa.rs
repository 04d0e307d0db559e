//! Biren's table, and its two transports.
//!
//! SUPA has two ways of naming its calls. In one, the driver's begin with `su`. In the other they
//! begin with `sudrv`, and `suMemcpy` and its kin are the runtime's, with other arguments. No header
//! was at hand for either, so every constant is CUDA's until the self-test says otherwise.

use super::constants::Constants;
use super::driver::Symbols;
use super::{Trust, Vendor, musa};
use crate::{Evidence, MemoryType};

transports! {
    /// Biren's GPUs
    "supa", "SUPA_", Evidence::StandIn("SUPA's calls forwarded to CUDA; no Biren hardware")
}

static VENDOR: Vendor = Vendor {
    name: "supa",
    release: "SUPA's driver",
    libraries: &["libsupa.so"],
    sdk: Some((
        "BIREN_HOME",
        "/usr/local/birensupa/all/latest",
        &["supa/lib", "brumd/lib"],
    )),
    schemes: &[LIKE_CUDA, SUDRV],
    constants: Constants {
        pin_flags: 1,
        dmabuf_pcie_flag: 0,
        ..Constants::CUDA
    },
    trust: Trust::Guessed,
    device_memory: MemoryType::Supa,
    managed_memory: None,
    gather: None,
};

const LIKE_CUDA: Symbols = Symbols {
    prefix: "su",
    marks: &["Init", "MemAlloc"],
    ..musa::SYMBOLS
};

const SUDRV: Symbols = Symbols {
    prefix: "sudrv",
    marks: &["Init", "MallocDevice"],
    device_count: &["GetDeviceCount"],
    device_current: &["ContextGetDevice"],
    primary_retain: &["PrimaryContextRetain", "DevicePrimaryCtxRetain"],
    primary_state: &["PrimaryContextGetState"],
    context_push: &["ContextPushCurrent"],
    context_pop: &["ContextPopCurrent"],
    context_wait: &["ContextSynchronize"],
    alloc: &["MallocDevice"],
    alloc_host: &[],
    alloc_host_with_flags: &["MallocHost"],
    free: &["Free"],
    free_host: &["Free"],
    pin: &["RegisterHostMemory"],
    unpin: &["UnregisterHostMemory"],
    stream_create: &["StreamCreateWithFlags"],
    event_create: &["EventCreateWithFlags"],
    ..musa::SYMBOLS
};
