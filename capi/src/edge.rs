//! What every exported function needs: a stop for panics, and typed views of C's pointers.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use ucp::raw::{LENGTH_PREFIX, packed_len};

use crate::abi::*;
use crate::code::{Code, Reply, Result, invalid};

/// Runs `body`, and gives `fallback` if it panics. The panic hook has printed why.
#[inline(always)]
pub fn guard_or<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(fallback)
}

/// The body of a function that returns nothing.
#[inline(always)]
pub fn guard(body: impl FnOnce()) {
    guard_or((), body);
}

/// The body of a function that returns `ucs_status_t`.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result) -> Code {
    guard_or(Code::PANICKED, || Code::of(body()))
}

/// The body of a function that returns `ucs_status_ptr_t`.
#[inline(always)]
pub fn reply(body: impl FnOnce() -> Result<Reply>) -> Reply {
    let fallback = Code::PANICKED.into();
    guard_or(fallback, || body().unwrap_or_else(Reply::from))
}

/// Where the caller wants a result.
pub type Out<'a, T> = &'a mut MaybeUninit<T>;

/// A caller's structure that starts with a `field_mask`. Fields outside the mask may hold
/// anything, or lie past the end of an older program's structure, so no reference is ever made.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Fields<T>(*mut T);

impl<T> Fields<T> {
    /// # Safety
    /// `address` must be null, or lead to a `T` whose masked fields are valid.
    pub unsafe fn at(address: usize) -> Self {
        Self(address as *mut T)
    }

    /// The mask. A null pointer has no fields.
    pub fn mask(&self) -> u64 {
        // SAFETY: by the contract, the structure starts with its mask.
        unsafe { self.0.cast::<u64>().as_ref() }.map_or(0, |mask| *mask)
    }

    /// The structure, if its mask has one of `bits`.
    pub fn with(&self, bits: u64) -> Option<*mut T> {
        (self.mask() & bits != 0).then_some(self.0)
    }
}

/// `field!(params.name, BIT)`: the field's value, if the caller has set it.
macro_rules! field {
    ($fields:ident.$name:ident, $bit:expr) => {
        // SAFETY: by the contract, a field is valid if its bit is in the mask.
        $fields.with($bit).map(|all| unsafe { (*all).$name })
    };
}

/// `answer!(attr.name, BIT, value)`: works the value out and stores it, if the caller asks for it.
macro_rules! answer {
    ($fields:ident.$name:ident, $bit:expr, $value:expr) => {
        if let Some(all) = $fields.with($bit) {
            let value = $value;
            // SAFETY: by the contract, a field is writable if its bit is in the mask.
            unsafe { (*all).$name = value };
        }
    };
}

pub(crate) use {answer, field};

/// A C string from the caller, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    /// # Safety
    /// `pointer` must be null or a C string.
    pub unsafe fn at(pointer: *const c_char) -> Self {
        Self(pointer)
    }

    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: by the contract, it is a C string if it is not null.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub fn string(self) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes()?).into_owned())
    }
}

/// `text`, cut to fit the name of a context, worker or endpoint.
pub fn entity_name(text: &str) -> Name {
    let mut name = [0; UCP_ENTITY_NAME_MAX];
    let fitting = &text[..text.floor_char_boundary(UCP_ENTITY_NAME_MAX - 1)];
    for (target, byte) in name.iter_mut().zip(fitting.bytes()) {
        *target = byte as c_char;
    }
    name
}

/// The caller's open `FILE`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Stream(*mut libc::FILE);

impl Stream {
    pub fn print(self, text: &str) {
        // SAFETY: by the contract, the stream is open. As with `printf`, its error flag tells
        // of a failure.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
    }
}

/// A copy of `bytes` for the caller to keep, which [`release_bytes`] frees.
pub fn lend_bytes(bytes: &[u8]) -> Result<Opaque> {
    // SAFETY: the new allocation is as long as `bytes`.
    unsafe {
        let copy = libc::malloc(bytes.len());
        if copy.is_null() {
            return Err(Code(UCS_ERR_NO_MEMORY));
        }
        ptr::copy_nonoverlapping(bytes.as_ptr(), copy.cast(), bytes.len());
        Ok(copy)
    }
}

/// A result of [`lend_bytes`], or null, that the caller gives back.
#[repr(transparent)]
pub struct Lent(Opaque);

pub fn release_bytes(bytes: Lent) {
    // SAFETY: by the contract, it came from `malloc` and is given back once.
    unsafe { libc::free(bytes.0) };
}

/// A worker address or packed key. C passes these without a length, so they state their own.
///
/// # Safety
/// `start` must be null, or lead to all of an address or key that outlives `'a`.
pub unsafe fn packed<'a>(start: Opaque) -> Result<&'a [u8]> {
    // SAFETY: as required above.
    let prefix = unsafe { start.cast::<[u8; LENGTH_PREFIX]>().as_ref() };
    let len = packed_len(prefix.ok_or_else(|| invalid("an address or packed key is null"))?)?;
    // SAFETY: as required above.
    Ok(unsafe { slice::from_raw_parts(start.cast(), len) })
}
