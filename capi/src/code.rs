//! UCX's status codes, and the pointers that may hold one.

use std::ffi::c_char;

use ucs::log::Level;
use ucs::{Error, Status};

use crate::abi::*;

/// `ucs_status_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Code(pub i8);

pub type Result<T = (), E = Code> = std::result::Result<T, E>;

/// Where statuses share a code, the first is what the code means in the other direction.
const CODES: [(Status, i8); 21] = [
    (Status::Canceled, UCS_ERR_CANCELED),
    (Status::Truncated, UCS_ERR_MESSAGE_TRUNCATED),
    (Status::InvalidParam, UCS_ERR_INVALID_PARAM),
    (Status::InvalidAddress, UCS_ERR_INVALID_ADDR),
    (Status::Unsupported, UCS_ERR_UNSUPPORTED),
    (Status::NoDevice, UCS_ERR_NO_DEVICE),
    (Status::NoMemory, UCS_ERR_NO_MEMORY),
    (Status::ExceedsLimit, UCS_ERR_EXCEEDS_LIMIT),
    (Status::Busy, UCS_ERR_BUSY),
    (Status::Unreachable, UCS_ERR_UNREACHABLE),
    (Status::Rejected, UCS_ERR_REJECTED),
    (Status::ConnectionReset, UCS_ERR_CONNECTION_RESET),
    (Status::PeerTimeout, UCS_ERR_ENDPOINT_TIMEOUT),
    (Status::Closed, UCS_ERR_NOT_CONNECTED),
    (Status::TimedOut, UCS_ERR_TIMED_OUT),
    (Status::OutOfRange, UCS_ERR_OUT_OF_RANGE),
    (Status::Io, UCS_ERR_IO_ERROR),
    (Status::Protocol, UCS_ERR_IO_ERROR),
    (Status::VersionMismatch, UCS_ERR_UNSUPPORTED),
    (Status::InvalidKey, UCS_ERR_INVALID_PARAM),
    (Status::AccessDenied, UCS_ERR_REJECTED),
];

impl Code {
    pub const OK: Self = Self(UCS_OK);
    pub const IN_PROGRESS: Self = Self(UCS_INPROGRESS);
    /// What a function returns after a panic.
    pub const PANICKED: Self = Self(UCS_ERR_IO_ERROR);

    #[inline]
    pub fn of(result: Result<(), impl Into<Self>>) -> Self {
        result.map_or_else(Into::into, |()| Self::OK)
    }

    #[inline]
    pub fn result(self) -> Result {
        if self.0 < 0 { Err(self) } else { Ok(()) }
    }

    /// What a callback's verdict means to the engine.
    pub fn verdict(self) -> Result<(), Status> {
        self.result().map_err(|_| {
            let known = CODES.iter().find(|entry| entry.1 == self.0);
            known.map_or(Status::Io, |entry| entry.0)
        })
    }
}

impl From<Status> for Code {
    #[cold]
    fn from(status: Status) -> Self {
        let known = CODES.iter().find(|entry| entry.0 == status);
        Self(known.map_or(UCS_ERR_IO_ERROR, |entry| entry.1))
    }
}

/// A code has no room for the error's message, so that goes to the log.
impl From<Error> for Code {
    #[cold]
    fn from(error: Error) -> Self {
        // Programs look for a free port by trying.
        let expected = error.status() == Status::Busy;
        ucs::log!(if expected { Level::Diag } else { Level::Error }, "{error}");
        error.status().into()
    }
}

/// Logs what is wrong with an argument.
#[cold]
pub fn invalid(message: impl Into<String>) -> Code {
    Error::new(Status::InvalidParam, message).into()
}

/// `ucs_status_ptr_t`: null, an error code, or the address of a request or of data.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Reply(pub Opaque);

impl Reply {
    /// The address, or else the code.
    #[inline]
    pub fn pointer(self) -> Result<Opaque> {
        match self.0 as isize {
            code if (UCS_ERR_LAST.into()..=0).contains(&code) => Err(Code(code as i8)),
            _ => Ok(self.0),
        }
    }
}

impl From<Code> for Reply {
    #[inline]
    fn from(code: Code) -> Self {
        Self(isize::from(code.0) as Opaque)
    }
}

/// The texts are part of the interface: programs and their tests match on them.
#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(code: Code) -> *const c_char {
    let text = match code.0 {
        UCS_OK => c"Success",
        UCS_INPROGRESS => c"Operation in progress",
        UCS_ERR_NO_MESSAGE => c"No pending message",
        UCS_ERR_NO_RESOURCE => c"No resources are available to initiate the operation",
        UCS_ERR_IO_ERROR => c"Input/output error",
        UCS_ERR_NO_MEMORY => c"Out of memory",
        UCS_ERR_INVALID_PARAM => c"Invalid parameter",
        UCS_ERR_UNREACHABLE => c"Destination is unreachable",
        UCS_ERR_INVALID_ADDR => c"Address not valid",
        UCS_ERR_NOT_IMPLEMENTED => c"Function not implemented",
        UCS_ERR_MESSAGE_TRUNCATED => c"Message truncated",
        UCS_ERR_NO_PROGRESS => c"No progress",
        UCS_ERR_BUFFER_TOO_SMALL => c"Provided buffer is too small",
        UCS_ERR_NO_ELEM => c"No such element",
        UCS_ERR_SOME_CONNECTS_FAILED => c"Failed to connect some of the requested endpoints",
        UCS_ERR_NO_DEVICE => c"No such device",
        UCS_ERR_BUSY => c"Device is busy",
        UCS_ERR_CANCELED => c"Request canceled",
        UCS_ERR_SHMEM_SEGMENT => c"Shared memory error",
        UCS_ERR_ALREADY_EXISTS => c"Element already exists",
        UCS_ERR_OUT_OF_RANGE => c"Index out of range",
        UCS_ERR_TIMED_OUT => c"Operation timed out",
        UCS_ERR_EXCEEDS_LIMIT => c"User-defined limit was reached",
        UCS_ERR_UNSUPPORTED => c"Unsupported operation",
        UCS_ERR_REJECTED => c"Operation rejected by remote peer",
        UCS_ERR_NOT_CONNECTED => c"Endpoint is not connected",
        UCS_ERR_CONNECTION_RESET => c"Connection reset by remote peer",
        UCS_ERR_ENDPOINT_TIMEOUT => c"Endpoint timeout",
        _ => c"Unknown error",
    };
    text.as_ptr()
}
