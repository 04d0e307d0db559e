//! The calls that a vendor's driver must offer, bound at run time.

// Loads a library and calls into it.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use libloading::Library;
use ucs::{Error, Result, Status};

use super::Vendor;

/// What a call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Code(i32);

impl Code {
    pub const SUCCESS: Self = Self(0);
    const INVALID_VALUE: Self = Self(1);
    pub const OUT_OF_MEMORY: Self = Self(2);
    const STUB_LIBRARY: Self = Self(34);
    pub const NO_DEVICE: Self = Self(100);
    pub const ALREADY_MAPPED: Self = Self(208);
    pub const NOT_READY: Self = Self(600);
    const NOT_SUPPORTED: Self = Self(801);

    pub fn check(self) -> Result<(), Self> {
        match self {
            Self::SUCCESS => Ok(()),
            failure => Err(failure),
        }
    }
}

impl From<Code> for Status {
    fn from(code: Code) -> Self {
        match code {
            Code::INVALID_VALUE => Self::InvalidParam,
            Code::OUT_OF_MEMORY => Self::NoMemory,
            Code::STUB_LIBRARY | Code::NO_DEVICE => Self::NoDevice,
            Code::NOT_SUPPORTED => Self::Unsupported,
            _ => Self::Io,
        }
    }
}

/// A context, stream, event, module or kernel. The driver lets any thread use one.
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

macro_rules! calls {
    (
        required { $($name:ident($($argument:ty),*);)* }
        optional { $($extra:ident($($extra_argument:ty),*);)* }
    ) => {
        /// A vendor's name for each call.
        pub struct Symbols {
            $(pub $name: &'static str,)*
            $(pub $extra: &'static str,)*
        }

        /// The calls of a loaded driver. Addresses are `usize`, on the host and on a device.
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Code,)*
            $(pub $extra: Option<unsafe extern "C" fn($($extra_argument),*) -> Code>,)*
            _library: Library,
        }

        impl Driver {
            /// # Safety
            /// Each name must be that of a function with the signature declared here.
            unsafe fn bind(library: Library, names: &Symbols) -> Result<Self, libloading::Error> {
                // SAFETY: the caller vouches for the types, and the library stays loaded for as
                // long as the pointers exist.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(names.$name)?,)*
                        $($extra: library.get(names.$extra).ok().map(|symbol| *symbol),)*
                        _library: library,
                    })
                }
            }
        }
    };
}

calls! {
    required {
        init(u32);
        error_string(Code, &mut *const c_char);
        device_count(&mut i32);
        device_get(&mut i32, i32);
        device_uuid(&mut [u8; 16], i32);
        primary_retain(&mut Handle, i32);
        primary_state(i32, &mut u32, &mut i32);
        context_push(Handle);
        context_pop(&mut Handle);
        context_device(&mut i32);
        context_flags(&mut u32);
        pointer_attributes(u32, *const u32, *const *mut u64, usize);
        address_range(&mut usize, &mut usize, usize);
        alloc(&mut usize, usize);
        alloc_managed(&mut usize, usize, u32);
        alloc_host(&mut usize, usize, u32);
        free(usize);
        free_host(usize);
        pin(usize, usize, u32);
        unpin(usize);
        copy_async(usize, usize, usize, Handle);
        stream_create(&mut Handle, u32, i32);
        stream_wait(Handle);
        event_create(&mut Handle, u32);
        event_record(Handle, Handle);
        event_query(Handle);
        module_load(&mut Handle, *const c_char);
        module_function(&mut Handle, Handle, *const c_char);
        launch(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *const *const c_void, usize);
        ipc_export(&mut IpcHandle, usize);
        ipc_open(&mut usize, IpcHandle, u32);
        ipc_close(usize);
    }
    optional {
        context_set_flags(u32);
    }
}

impl Driver {
    /// Loads the library at `path`, and calls nothing in it.
    pub fn load(vendor: &Vendor, path: &str) -> Result<Self> {
        // SAFETY: the library is the vendor's driver, or what the user named in its place.
        let driver =
            unsafe { Library::new(path).and_then(|library| Self::bind(library, &vendor.symbols)) };
        driver.map_err(|failure| {
            let cause = failure.source().unwrap_or(&failure);
            let (name, setting) = (vendor.name, vendor.library_setting);
            let message = format!(
                "cannot load the {name} driver: {cause}; install it, or give its path in {setting}"
            );
            Error::new(Status::NoDevice, message)
        })
    }

    /// A failed call, displayed as "cannot `action`: the driver's reason".
    pub fn error(&self, action: impl std::fmt::Display, code: Code) -> Error {
        let mut text = ptr::null();
        // SAFETY: the call leaves a static C string in `text`, or else null.
        let reason = unsafe {
            let _ = (self.error_string)(code, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        };
        let reason = reason.unwrap_or("unknown error".into());
        let message = format!("cannot {action}: {reason} (driver error {})", code.0);
        Error::new(code.into(), message)
    }

    /// Makes `context` the thread's current one, until the result is dropped.
    ///
    /// # Safety
    /// The context must exist for that long.
    pub unsafe fn enter(&self, context: Handle) -> Result<Entered<'_>, Code> {
        // SAFETY: the caller's promise.
        unsafe { (self.context_push)(context) }.check()?;
        Ok(Entered(self))
    }
}

/// Gives the thread its own context back.
pub struct Entered<'a>(&'a Driver);

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // SAFETY: pops what `enter` pushed.
        let _ = unsafe { (self.0.context_pop)(&mut Handle::default()) };
    }
}
