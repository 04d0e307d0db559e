//! The two error types: [`Status`] on the data path, [`Error`] for set-up.

use std::{fmt, io};

/// Why an operation failed. One byte and `Copy`, so completions never allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Status {
    /// An argument or a setting is not acceptable.
    #[error("invalid parameter")]
    InvalidParam,
    /// A worker address, socket address or packed key is malformed.
    #[error("invalid address")]
    InvalidAddress,
    /// An address, key or peer comes from an incompatible release.
    #[error("incompatible version; run the same Ferrux release on both ends")]
    VersionMismatch,
    /// The operation is not offered for this transport or memory type.
    #[error("unsupported operation")]
    Unsupported,
    /// A device, or its driver, is missing.
    #[error("no such device")]
    NoDevice,
    /// Memory ran out.
    #[error("out of memory")]
    NoMemory,
    /// A stated limit, or one of the operating system's, was reached.
    #[error("limit exceeded")]
    ExceedsLimit,
    /// The resource is in use, such as a listener's port.
    #[error("resource is busy")]
    Busy,
    /// No transport leads to the peer.
    #[error("peer is unreachable")]
    Unreachable,
    /// The listener turned the connection down.
    #[error("connection rejected by the peer")]
    Rejected,
    /// The peer closed the connection or died.
    #[error("connection reset: the peer closed or died")]
    ConnectionReset,
    /// The peer's host stopped answering.
    #[error("the peer stopped answering")]
    PeerTimeout,
    /// The peer sent something that breaks the wire format.
    #[error("the peer broke the protocol")]
    Protocol,
    /// The endpoint was closed on this side.
    #[error("endpoint is closed")]
    Closed,
    /// The message is longer than the receive buffer.
    #[error("message truncated: the receive buffer is too small")]
    Truncated,
    /// The request was canceled before it took effect.
    #[error("request canceled")]
    Canceled,
    /// The request's deadline passed.
    #[error("deadline passed")]
    TimedOut,
    /// An access lies outside its memory region, or is misaligned.
    #[error("access is outside the memory region, or misaligned")]
    OutOfRange,
    /// A remote key is wrong, or its region has been unmapped.
    #[error("remote key is stale or belongs to another peer")]
    InvalidKey,
    /// The region's rights, or the operating system, forbid the access.
    #[error("access denied")]
    AccessDenied,
    /// The operating system or a driver reported a failure.
    #[error("input/output error")]
    Io,
}

impl From<&io::Error> for Status {
    fn from(error: &io::Error) -> Self {
        use io::ErrorKind as Kind;
        const OUT_OF_DESCRIPTORS: [i32; 2] = [23, 24];
        match error.kind() {
            Kind::OutOfMemory | Kind::StorageFull => Self::NoMemory,
            Kind::PermissionDenied => Self::AccessDenied,
            Kind::AddrInUse => Self::Busy,
            Kind::AddrNotAvailable => Self::InvalidAddress,
            Kind::InvalidInput => Self::InvalidParam,
            Kind::Unsupported => Self::Unsupported,
            Kind::TimedOut => Self::PeerTimeout,
            Kind::ConnectionRefused | Kind::HostUnreachable | Kind::NetworkUnreachable => {
                Self::Unreachable
            }
            Kind::ConnectionReset
            | Kind::ConnectionAborted
            | Kind::BrokenPipe
            | Kind::UnexpectedEof => Self::ConnectionReset,
            _ => match error.raw_os_error() {
                Some(code) if OUT_OF_DESCRIPTORS.contains(&code) => Self::ExceedsLimit,
                _ => Self::Io,
            },
        }
    }
}

/// A [`Status`] with a message that names the cause and, where there is one, the remedy.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    status: Status,
    message: Option<Box<str>>,
}

/// The result of a set-up call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error that displays as `message`.
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        let message = Some(message.into().into_boxed_str());
        Self { status, message }
    }

    /// A failed system call, displayed as "cannot `action`: reason".
    pub fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let status = Status::from(&cause);
        let remedy = match status {
            Status::ExceedsLimit => "; raise the descriptor limit with `ulimit -n`",
            _ => "",
        };
        Self::new(status, format!("cannot {action}: {cause}{remedy}"))
    }

    /// The kind of failure, for programs to match on.
    pub fn status(&self) -> Status {
        self.status
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let message = None;
        Self { status, message }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.message {
            Some(message) => f.write_str(message),
            None => self.status.fmt(f),
        }
    }
}

// `main` and `unwrap` print errors with `Debug`, so it reads like `Display`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.status)
    }
}

impl std::error::Error for Error {}
