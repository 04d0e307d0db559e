//! `ucp_request_param_t`: the options of one operation.

use std::hint::select_unpredictable;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

use ucp::raw::{MemoryType, SendOptions};

use crate::abi::*;
use crate::datatype::{BYTES, class};
use crate::memory::{Memory, memory_type};
use crate::request::Call;

/// The caller's options. As with [`Fields`](crate::edge::Fields), only masked fields count.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Params<'a>(*const ucp_request_param_t, PhantomData<&'a ()>);

macro_rules! optional_fields {
    ($($name:ident: $type:ty = $bit:ident,)*) => {$(
        #[inline(always)]
        pub fn $name(self) -> Option<$type> {
            // SAFETY: by the contract, a field is valid if its bit is in the mask.
            self.has($bit).then(|| unsafe { (*self.0).$name })
        }
    )*};
}

impl Params<'_> {
    pub const NONE: Self = Self(&Options::NONE.0, PhantomData);
    /// The fields that may tell the [memory](Self::memory) type.
    pub const MEMORY: u32 = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;

    /// Whether the mask has one of `bits`.
    #[inline(always)]
    pub fn has(self, bits: u32) -> bool {
        // SAFETY: by the contract, the options and their mask are always there.
        unsafe { (*self.0).op_attr_mask & bits != 0 }
    }

    optional_fields! {
        request: Opaque = UCP_OP_ATTR_FIELD_REQUEST,
        cb: Option<Completion> = UCP_OP_ATTR_FIELD_CALLBACK,
        datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE,
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS,
        reply_buffer: usize = UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        memory_type: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        recv_info: Opaque = UCP_OP_ATTR_FIELD_RECV_INFO,
        memh: Opaque = UCP_OP_ATTR_FIELD_MEMH,
        remote_datatype: u64 = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE,
        remote: Opaque = UCP_OP_ATTR_FIELD_REMOTE,
        remote_count: usize = UCP_OP_ATTR_FIELD_REMOTE_COUNT,
    }

    /// The datatype, if it is a generic one.
    #[inline(always)]
    pub fn generic(self) -> Option<u64> {
        self.datatype()
            .filter(|&it| class(it) == UCP_DATATYPE_GENERIC)
    }

    /// The callback, and its argument.
    #[inline(always)]
    pub fn callback(self) -> Option<Call> {
        let callback = self.cb()??;
        // SAFETY: every version of the options has this field. Its value counts only if the mask says so.
        let user_data = unsafe {
            let given = (&raw const (*self.0).user_data)
                .cast::<MaybeUninit<Opaque>>()
                .read();
            let is_given = self.has(UCP_OP_ATTR_FIELD_USER_DATA);
            select_unpredictable(is_given, given, MaybeUninit::zeroed()).assume_init()
        };
        Some((callback, user_data))
    }

    #[inline(always)]
    pub fn has_flag(self, flag: u32) -> bool {
        self.flags().unwrap_or(0) & flag != 0
    }

    /// Blocking sends, such as `MPI_Send`, ask for a fast completion.
    #[inline(always)]
    pub fn hints(self) -> SendOptions {
        let mut options = SendOptions::default();
        options.awaited = self.has(UCP_OP_ATTR_FLAG_FAST_CMPL);
        options
    }

    /// The buffer's memory type, if the caller has spared us looking it up.
    #[inline(always)]
    pub fn memory(self) -> Option<MemoryType> {
        if !self.has(Self::MEMORY) {
            return None;
        }
        std::hint::cold_path();
        // SAFETY: by the contract, this is null or a live memory handle.
        let mapped = self
            .memh()
            .and_then(|memh| unsafe { memh.cast::<Memory>().as_ref() });
        match mapped {
            Some(mapped) => Some(mapped.region.memory()),
            None => memory_type(self.memory_type()?),
        }
    }
}

/// Options that the deprecated calls make from their arguments.
pub struct Options(ucp_request_param_t);

impl Options {
    pub const NONE: Self = Self(ucp_request_param_t {
        op_attr_mask: 0,
        flags: 0,
        request: ptr::null_mut(),
        cb: None,
        datatype: BYTES,
        user_data: ptr::null_mut(),
        reply_buffer: 0,
        memory_type: 0,
        recv_info: ptr::null_mut(),
        memh: ptr::null_mut(),
        remote_datatype: 0,
        remote: ptr::null_mut(),
        remote_count: 0,
    });

    #[inline(always)]
    pub fn new(datatype: u64, callback: Option<Completion>) -> Self {
        let mut options = Self::NONE.with(UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_CALLBACK);
        (options.0.datatype, options.0.cb) = (datatype, callback);
        options
    }

    #[inline(always)]
    fn with(mut self, bits: u32) -> Self {
        self.0.op_attr_mask |= bits;
        self
    }

    /// Returns a request even if the operation completes at once.
    #[inline(always)]
    pub fn always_request(self) -> Self {
        self.with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
    }

    #[inline(always)]
    pub fn awaited(self) -> Self {
        self.with(UCP_OP_ATTR_FLAG_FAST_CMPL)
    }

    #[inline(always)]
    pub fn flags(mut self, flags: u32) -> Self {
        self.0.flags = flags;
        self.with(UCP_OP_ATTR_FIELD_FLAGS)
    }

    /// # Safety
    /// `request` must be fit to be an external request.
    #[inline(always)]
    pub unsafe fn external(mut self, request: Opaque) -> Self {
        self.0.request = request;
        self.with(UCP_OP_ATTR_FIELD_REQUEST)
    }

    #[inline(always)]
    pub fn params(&self) -> Params<'_> {
        Params(&self.0, PhantomData)
    }
}
