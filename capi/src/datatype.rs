//! `ucp_datatype_t`: a class in the low bits, and above them an element size or a pointer.

use std::ptr::NonNull;

use ucp::raw::{Iov, Packer};
use ucs::Status;

use crate::abi::*;
use crate::code::{Code, Result, invalid};
use crate::edge::{Fields, Out, answer, field, guard, status};

pub const BYTES: u64 = contiguous(1);

pub const fn contiguous(element_size: usize) -> u64 {
    (element_size as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG
}

#[inline(always)]
pub fn class(datatype: u64) -> u64 {
    datatype & UCP_DATATYPE_CLASS_MASK
}

/// The size of an element, if the datatype is contiguous.
#[inline(always)]
pub fn element_size(datatype: u64) -> Option<usize> {
    (class(datatype) == UCP_DATATYPE_CONTIG).then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

/// A `ucp_dt_iov_t` array, which is laid out like the engine's list.
pub fn iov_list(buffer: usize, count: usize) -> Result<NonNull<[Iov]>> {
    match (NonNull::new(buffer as *mut Iov), count) {
        (_, 0) => Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0)),
        (Some(first), _) => Ok(NonNull::slice_from_raw_parts(first, count)),
        (None, _) => Err(invalid("the IOV list is null")),
    }
}

pub fn iov_len(list: &[Iov]) -> usize {
    (list.iter()).fold(0, |total, piece| total.saturating_add(piece.len))
}

/// The program's own conversion. Its alignment leaves the class bits of its address free.
#[repr(align(8))]
struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: Opaque,
}

fn generic(datatype: u64) -> *mut Generic {
    (datatype & !UCP_DATATYPE_CLASS_MASK) as *mut Generic
}

/// One run of a generic datatype over a buffer.
#[derive(Clone, Copy)]
pub struct Packing {
    generic: *const Generic,
    state: Opaque,
    pub len: usize,
}

impl Packing {
    /// # Safety
    /// `datatype` must be a generic one that lives until [`finish`](Self::finish), and whose
    /// callbacks accept the buffer.
    pub unsafe fn start(datatype: u64, buffer: usize, count: usize, unpack: bool) -> Result<Self> {
        // SAFETY: as required above.
        let generic = unsafe { generic(datatype).as_ref() };
        let generic = generic.ok_or_else(|| invalid("the generic datatype is null"))?;
        let ops = &generic.ops;
        let start = match unpack {
            true => ops.unpack.and(ops.start_unpack),
            false => ops.pack.and(ops.start_pack),
        };
        let (start, packed_size) = (start.zip(ops.packed_size))
            .ok_or_else(|| invalid("the generic datatype lacks a callback"))?;
        // SAFETY: as required above.
        let state = unsafe { start(generic.context, buffer, count) };
        // SAFETY: the state is this datatype's.
        let len = unsafe { packed_size(state) };
        Ok(Self {
            generic,
            state,
            len,
        })
    }

    fn ops(&self) -> &ucp_generic_dt_ops_t {
        // SAFETY: `start` requires the datatype to live this long.
        unsafe { &(*self.generic).ops }
    }

    /// # Safety
    /// No copy of this run may be used afterwards.
    pub unsafe fn finish(self) {
        if let Some(finish) = self.ops().finish {
            // SAFETY: the state is this datatype's, and ends here.
            unsafe { finish(self.state) };
        }
    }
}

impl Packer for Packing {
    fn packed_len(&mut self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> usize {
        let (target, room) = (into.as_mut_ptr(), into.len());
        // SAFETY: the state is this datatype's, and `into` is writable.
        (self.ops().pack).map_or(0, |pack| unsafe { pack(self.state, offset, target, room) })
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        let unpack = self.ops().unpack.ok_or(Status::InvalidParam)?;
        // SAFETY: the state is this datatype's, and `bytes` is readable.
        Code(unsafe { unpack(self.state, offset, bytes.as_ptr(), bytes.len()) }).verdict()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    ops: &ucp_generic_dt_ops_t,
    context: Opaque,
    datatype: Out<u64>,
) -> Code {
    let generic = Box::into_raw(Box::new(Generic { ops: *ops, context }));
    datatype.write(generic as u64 | UCP_DATATYPE_GENERIC);
    Code::OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_destroy(datatype: u64) {
    if class(datatype) == UCP_DATATYPE_GENERIC && !generic(datatype).is_null() {
        // SAFETY: by the contract, `ucp_dt_create_generic` made it and nothing uses it.
        guard(|| drop(unsafe { Box::from_raw(generic(datatype)) }));
    }
}

/// # Safety
/// `buffer` must hold `count` elements of `datatype`.
unsafe fn packed_size(datatype: u64, buffer: Option<usize>, count: usize) -> Result<usize> {
    let wrong = Code(UCS_ERR_INVALID_PARAM);
    if let Some(size) = element_size(datatype) {
        return size.checked_mul(count).ok_or(wrong);
    }
    let buffer = buffer.filter(|&buffer| buffer != 0).ok_or(wrong)?;
    // SAFETY: as required above.
    unsafe {
        match class(datatype) {
            UCP_DATATYPE_IOV => Ok(iov_len(iov_list(buffer, count)?.as_ref())),
            UCP_DATATYPE_GENERIC => {
                let packing = Packing::start(datatype, buffer, count, false)?;
                packing.finish();
                Ok(packing.len)
            }
            _ => Err(wrong),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_query(datatype: u64, attr: Fields<ucp_datatype_attr_t>) -> Code {
    status(|| {
        let buffer = field!(attr.buffer, UCP_DATATYPE_ATTR_FIELD_BUFFER);
        let count = field!(attr.count, UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        // SAFETY: by the contract, the buffer fits the datatype.
        let size = || unsafe { packed_size(datatype, buffer, count) };
        answer!(
            attr.packed_size,
            UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE,
            size()?
        );
        Ok(())
    })
}
