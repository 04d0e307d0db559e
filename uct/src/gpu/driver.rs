//! The calls of a vendor's driver, bound at run time.

// Loads a library and calls into it.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use libloading::Library;
use ucs::{Error, Result, Status};

use super::Vendor;

/// Why a call failed. The vendors agree on the numbers that are named here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub i32);

impl Code {
    pub const INVALID_VALUE: Self = Self(1);
    pub const OUT_OF_MEMORY: Self = Self(2);
    const STUB_LIBRARY: Self = Self(34);
    pub const NO_DEVICE: Self = Self(100);
    pub const ALREADY_MAPPED: Self = Self(208);
    const NOT_SUPPORTED: Self = Self(801);
    /// Ours: the library has no such call.
    pub const MISSING: Self = Self(-1);
}

impl From<Code> for Status {
    fn from(code: Code) -> Self {
        match code {
            Code::INVALID_VALUE => Self::InvalidParam,
            Code::OUT_OF_MEMORY => Self::NoMemory,
            Code::STUB_LIBRARY | Code::NO_DEVICE => Self::NoDevice,
            Code::NOT_SUPPORTED | Code::MISSING => Self::Unsupported,
            _ => Self::Io,
        }
    }
}

/// A context, stream, event, kernel, pool or the like. The driver lets any thread use one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    pub const NULL: Self = Self(0);
}

/// Names an allocation to other processes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// Room for a result whose size is not certain. It starts as zeros.
pub type Roomy = [u64; 32];

/// What HIP says of a pointer.
#[derive(Default)]
#[repr(C)]
pub struct PointerRecord {
    pub memory_type: u32,
    pub device: i32,
    addresses: [usize; 2],
    pub is_managed: u32,
    flags: u32,
}

const _: () = assert!(size_of::<PointerRecord>() == 32);

/// Lets a device read and write.
#[repr(C)]
pub struct Grant([i32; 3]);

impl Grant {
    pub fn to(device: i32) -> Self {
        const ON_DEVICE: i32 = 1;
        const READ_WRITE: i32 = 3;
        Self([ON_DEVICE, device, READ_WRITE])
    }
}

macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        /// One way of naming the calls. Each has its names in the order of preference, or none.
        pub struct Symbols {
            /// What stands before every name.
            pub prefix: &'static str,
            /// Names that tell this way from others, where calls may take other arguments.
            pub marks: &'static [&'static str],
            $(pub $name: &'static [&'static str],)*
        }

        impl Symbols {
            pub const NONE: Self = Self { prefix: "", marks: &[], $($name: &[],)* };
        }

        /// The calls that a library has.
        pub struct Calls {
            $(pub $name: Option<unsafe extern "C" fn($($type),*) -> i32>,)*
        }

        impl Calls {
            /// # Safety
            /// Each name must be that of a function with the signature declared here, and the
            /// library must stay loaded.
            unsafe fn bind(library: &Library, names: &Symbols) -> Self {
                Self {
                    $($name: names.$name.iter().find_map(|name| {
                        // SAFETY: the caller's promise.
                        unsafe { library.get([names.prefix, name].concat()) }.ok().map(|call| *call)
                    }),)*
                }
            }
        }

        /// Each is as unsafe as the vendor's call. Addresses are `usize`, wherever they point.
        #[expect(clippy::too_many_arguments)]
        impl Driver {
            $(
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Code> {
                    // SAFETY: the caller's promise.
                    match unsafe { self.calls.$name.ok_or(Code::MISSING)?($($argument),*) } {
                        0 => Ok(()),
                        failure => Err(Code(failure)),
                    }
                }
            )*
        }
    };
}

calls! {
    init(flags: u32);
    error_string(code: i32, text: &mut *const c_char);

    device_count(count: &mut i32);
    device_get(id: &mut i32, ordinal: i32);
    device_attribute(value: &mut i32, name: u32, id: i32);
    device_uuid(uuid: &mut [u8; 16], id: i32);
    device_bus_id(text: &mut [u8; 32], len: i32, id: i32);
    device_by_bus_id(id: &mut i32, text: *const c_char);
    device_current(id: &mut i32);
    device_select(id: i32);

    primary_retain(context: &mut Handle, id: i32);
    primary_state(id: i32, flags: &mut u32, active: &mut i32);
    context_push(context: Handle);
    context_pop(context: &mut Handle);
    context_flags(flags: &mut u32);
    context_set_flags(flags: u32);
    context_wait();

    pointer_attribute(value: &mut Roomy, name: u32, address: usize);
    pointer_attributes(count: u32, names: *const u32, values: *const *mut u64, address: usize);
    pointer_record(record: &mut PointerRecord, address: usize);
    address_range(start: &mut usize, len: &mut usize, address: usize);

    alloc(address: &mut usize, len: usize);
    alloc_managed(address: &mut usize, len: usize, flags: u32);
    alloc_host(address: &mut usize, len: usize);
    alloc_host_with_flags(address: &mut usize, len: usize, flags: u32);
    free(address: usize);
    free_host(address: usize);
    pin(address: usize, len: usize, flags: u32);
    unpin(address: usize);

    copy(target: usize, source: usize, len: usize);
    copy_with_kind(target: usize, source: usize, len: usize, kind: u32);
    copy_async(target: usize, source: usize, len: usize, stream: Handle);
    copy_async_with_kind(target: usize, source: usize, len: usize, kind: u32, stream: Handle);

    stream_create(stream: &mut Handle, flags: u32);
    stream_create_with_priority(stream: &mut Handle, flags: u32, priority: i32);
    stream_query(stream: Handle);
    stream_wait(stream: Handle);
    event_create(event: &mut Handle, flags: u32);
    event_record(event: Handle, stream: Handle);
    event_query(event: Handle);

    module_load(module: &mut Handle, text: *const c_char);
    module_function(kernel: &mut Handle, module: Handle, name: *const c_char);
    launch(
        kernel: Handle, blocks: u32, blocks_y: u32, blocks_z: u32,
        threads: u32, threads_y: u32, threads_z: u32, shared_bytes: u32,
        stream: Handle, arguments: *const *const c_void, extra: usize
    );

    ipc_export(handle: &mut Roomy, address: usize);
    ipc_open(address: &mut usize, handle: IpcHandle, flags: u32);
    ipc_close(address: usize);
    dmabuf_export(file: &mut i32, address: usize, len: usize, kind: u32, flags: u64);

    chunk_retain(chunk: &mut Handle, address: usize);
    chunk_release(chunk: Handle);
    chunk_export(file: &mut i32, chunk: Handle, kind: u32, flags: u64);
    chunk_import(chunk: &mut Handle, file: usize, kind: u32);
    chunk_map(address: usize, len: usize, offset: usize, chunk: Handle, flags: u64);
    chunk_unmap(address: usize, len: usize);
    range_reserve(address: &mut usize, len: usize, alignment: usize, hint: usize, flags: u64);
    range_grant(address: usize, len: usize, grant: &Grant, count: usize);
    range_free(address: usize, len: usize);

    pool_export(file: &mut i32, pool: Handle, kind: u32, flags: u64);
    pool_import(pool: &mut Handle, file: usize, kind: u32, flags: u64);
    pool_grant(pool: Handle, grant: &Grant, count: usize);
    pool_destroy(pool: Handle);
    pool_export_pointer(data: &mut [u8; 64], address: usize);
    pool_import_pointer(address: &mut usize, pool: Handle, data: &mut [u8; 64]);
}

/// A loaded driver. A call that it lacks fails with [`Code::MISSING`].
pub struct Driver {
    pub calls: Calls,
    _library: Library,
}

impl Driver {
    /// Loads the first of these libraries that exists, and calls nothing in it.
    pub fn load(vendor: &Vendor, paths: &[String]) -> Result<Self> {
        let mut first_failure = None;
        let found = paths.iter().find_map(|path| {
            // SAFETY: the library is the vendor's driver, or what the user named in its place.
            let failure = match unsafe { Library::new(path) } {
                Ok(library) => return Some(Self::bind(vendor, library, path)),
                Err(failure) => failure,
            };
            first_failure.get_or_insert_with(|| failure.source().unwrap_or(&failure).to_string());
            None
        });
        let driver = found.unwrap_or_else(|| Err(first_failure.unwrap_or_default()));
        driver.map_err(|cause| {
            let (name, setting) = (vendor.name, vendor.setting("DRIVER_LIBRARY"));
            let message = format!(
                "cannot load the {name} driver: {cause}; install it, or give its path in {setting}"
            );
            Error::new(Status::NoDevice, message)
        })
    }

    fn bind(vendor: &Vendor, library: Library, path: &str) -> Result<Self, String> {
        let mut absent = Vec::new();
        for names in vendor.schemes {
            let mut marks = names.marks.iter().map(|mark| [names.prefix, mark].concat());
            // SAFETY: the symbol is only looked up.
            match marks.find(|mark| unsafe { library.get::<*const ()>(mark) }.is_err()) {
                Some(mark) => absent.push(mark),
                None => {
                    return Ok(Self {
                        // SAFETY: the marks show that the library follows this table, and it
                        // stays loaded for as long as the calls exist.
                        calls: unsafe { Calls::bind(&library, names) },
                        _library: library,
                    });
                }
            }
        }
        let (absent, wanted) = (absent.join(" or "), vendor.release);
        Err(format!("{path} has no {absent}, so it is not {wanted}"))
    }

    /// A failed call, displayed as "cannot `action`: the driver's reason".
    pub fn error(&self, action: impl std::fmt::Display, code: Code) -> Error {
        if code == Code::MISSING {
            let message = format!("cannot {action}: the driver has no call for it");
            return Error::new(code.into(), message);
        }
        let mut text = ptr::null();
        // SAFETY: the call leaves a static C string in `text`, or else null.
        let reason = unsafe {
            let _ = self.error_string(code.0, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        };
        let reason = reason.unwrap_or("unknown error".into());
        let message = format!("cannot {action}: {reason} (driver error {})", code.0);
        Error::new(code.into(), message)
    }
}
