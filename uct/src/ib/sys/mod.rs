//! libibverbs, bound at run time. Tests check every layout against the distribution's headers.

// Loads a library, and declares its structures.
#![allow(unsafe_code)]

pub(crate) mod layout;
pub mod rdmacm;
mod types;

use std::error::Error as _;
use std::ffi::{c_int, c_void};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use ucs::{Error, Result, Status};

pub use types::*;

/// Loads a library for good: providers register exit handlers, and load further libraries.
/// `setting` is the one that names its `path`.
///
/// # Safety
/// Its initializers run.
pub unsafe fn load_library(path: &str, setting: &str) -> Result<Library> {
    // SAFETY: the caller's promise.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE) };
    library.map_err(|failure| unusable(&failure, setting))
}

/// Why a library of rdma-core cannot be used.
pub fn unusable(failure: &libloading::Error, setting: &str) -> Error {
    let cause = failure.source().unwrap_or(failure);
    let message = format!("cannot load {cause}; install rdma-core, or give the path in {setting}");
    Error::new(Status::NoDevice, message)
}

/// Declares a table of a library's functions. Each symbol is `$prefix` and the field's name, unless
/// `as` gives another.
macro_rules! c_functions {
    (
        $(#[$attribute:meta])*
        struct $table:ident, $prefix:literal;
        required { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($extra:ident $(as $symbol:literal)? ($($extra_argument:ty),*) -> $extra_result:ty;)* }
    ) => {
        $(#[$attribute])*
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $extra: Option<unsafe extern "C" fn($($extra_argument),*) -> $extra_result>,)*
        }

        impl $table {
            /// Loads the library at `path`, which `setting` names, and calls nothing in it.
            pub fn load(path: &str, setting: &str) -> ucs::Result<Self> {
                // SAFETY: the library is the one that is declared here, or what the user named in
                // its place. It is never unloaded.
                unsafe {
                    let library = $crate::ib::sys::load_library(path, setting)?;
                    Ok(Self {
                        $($name: *library
                            .get(concat!($prefix, stringify!($name)))
                            .map_err(|failure| $crate::ib::sys::unusable(&failure, setting))?,)*
                        $($extra: library
                            .get([$($symbol,)? concat!($prefix, stringify!($extra))][0])
                            .ok()
                            .map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

pub(crate) use c_functions;

c_functions! {
    /// The exported calls of libibverbs. A plain look-up finds each one's current version.
    struct Verbs, "ibv_";
    required {
        get_device_list(&mut c_int) -> *mut *mut Device;
        free_device_list(*mut *mut Device);
        open_device(*mut Device) -> *mut Context;
        close_device(*mut Context) -> c_int;
        query_device(*mut Context, &mut DeviceAttr) -> c_int;
        query_port(*mut Context, u8, &mut PortAttr) -> c_int;
        query_gid(*mut Context, u8, c_int, &mut [u64; 2]) -> c_int;
        query_pkey(*mut Context, u8, c_int, &mut u16) -> c_int;
        get_async_event(*mut Context, &mut AsyncEvent) -> c_int;
        ack_async_event(&mut AsyncEvent);
        alloc_pd(*mut Context) -> *mut Pd;
        dealloc_pd(*mut Pd) -> c_int;
        reg_mr(*mut Pd, usize, usize, u32) -> *mut Mr;
        dereg_mr(*mut Mr) -> c_int;
        create_comp_channel(*mut Context) -> *mut Channel;
        destroy_comp_channel(*mut Channel) -> c_int;
        create_cq(*mut Context, c_int, *mut c_void, *mut Channel, c_int) -> *mut Cq;
        destroy_cq(*mut Cq) -> c_int;
        get_cq_event(*mut Channel, &mut *mut Cq, &mut *mut c_void) -> c_int;
        ack_cq_events(*mut Cq, u32);
        create_srq(*mut Pd, &mut SrqInitAttr) -> *mut Srq;
        destroy_srq(*mut Srq) -> c_int;
        create_qp(*mut Pd, &mut QpInitAttr) -> *mut Qp;
        modify_qp(*mut Qp, &mut QpAttr, c_int) -> c_int;
        destroy_qp(*mut Qp) -> c_int;
        create_ah(*mut Pd, &mut AhAttr) -> *mut Ah;
        destroy_ah(*mut Ah) -> c_int;
    }
    optional {
        query_gid_ex as "_ibv_query_gid_ex"(*mut Context, u32, u32, &mut GidEntry, u32, usize) -> c_int;
        reg_mr_iova2(*mut Pd, usize, usize, u64, u32) -> *mut Mr;
        reg_dmabuf_mr(*mut Pd, u64, usize, u64, c_int, u32) -> *mut Mr;
    }
}
