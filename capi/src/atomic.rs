//! Atomic operations.

use ucp::raw::{self, Atomic, AtomicKind, Iov, MemoryType, RemoteKey};
use ucs::Status;

use crate::abi::*;
use crate::code::{Code, Reply, Result, invalid};
use crate::datatype::{self, BYTES};
use crate::edge::{reply, status};
use crate::endpoint::Endpoint;
use crate::params::{Options, Params};
use crate::progress::detach;
use crate::request::{Conversion, Kind, Task};
use crate::rma::{Target, required};
use crate::submit::{Buffer, submit};

/// Copies a word of 4 or 8 bytes to or from the program's `place`, which may be on a GPU.
///
/// # Safety
/// Both ends must be valid for `place.len` bytes.
#[inline(always)]
unsafe fn copy_word(
    context: &raw::Context,
    place: Iov,
    target: usize,
    source: usize,
) -> Result<(), Status> {
    // SAFETY: as required above.
    unsafe {
        match (context.classify(place.address), place.len) {
            (MemoryType::Host, 4) => *(target as *mut [u8; 4]) = *(source as *const [u8; 4]),
            (MemoryType::Host, _) => *(target as *mut [u8; 8]) = *(source as *const [u8; 8]),
            _ => return context.copy(target, source, place.len),
        }
    }
    Ok(())
}

const _: () = assert!(
    cfg!(target_endian = "little"),
    "a narrow word is the start of a wide one"
);

/// # Safety
/// `place` must be 4 or 8 readable bytes.
#[inline(always)]
pub unsafe fn load_word(context: &raw::Context, place: Iov) -> Result<u64, Status> {
    let mut word = 0u64;
    // SAFETY: as required above.
    unsafe { copy_word(context, place, (&raw mut word) as usize, place.address) }?;
    Ok(word)
}

/// # Safety
/// `place` must be 4 or 8 writable bytes.
#[inline(always)]
pub unsafe fn store_word(context: &raw::Context, place: Iov, word: u64) -> Result<(), Status> {
    // SAFETY: as required above.
    unsafe { copy_word(context, place, place.address, (&raw const word) as usize) }
}

/// Takes `ucp_atomic_op_t`, or `ucp_atomic_fetch_op_t`, which has the same values.
#[inline(always)]
fn kind(opcode: u32) -> Result<AtomicKind> {
    Ok(match opcode {
        UCP_ATOMIC_OP_ADD => AtomicKind::Add,
        UCP_ATOMIC_OP_SWAP => AtomicKind::Swap,
        UCP_ATOMIC_OP_CSWAP => AtomicKind::CompareSwap,
        UCP_ATOMIC_OP_AND => AtomicKind::And,
        UCP_ATOMIC_OP_OR => AtomicKind::Or,
        UCP_ATOMIC_OP_XOR => AtomicKind::Xor,
        _ => return Err(invalid(format!("{opcode} is not an atomic operation"))),
    })
}

#[inline(always)]
fn width(size: usize) -> Result<u8> {
    match size {
        4 | 8 => Ok(size as u8),
        _ => Err(invalid(
            "an atomic operation takes one element of 4 or 8 bytes",
        )),
    }
}

/// Starts an operation in UCX's terms: a compare-and-swap expects `operand`, and takes its new
/// value from `result`.
///
/// # Safety
/// `result` must be a word of this width that lasts until the operation completes.
#[inline(always)]
unsafe fn start(
    ep: &Endpoint,
    (kind, width): (AtomicKind, u8),
    operand: u64,
    result: Option<usize>,
    (remote, key): Target,
    params: Params,
) -> Result<Reply> {
    let (worker, key) = (ep.worker(), required(key)?);
    let result = result.map(|address| Iov {
        address,
        len: width.into(),
    });
    let operand = if width == 4 {
        operand & u64::from(u32::MAX)
    } else {
        operand
    };
    let value = match (kind, result) {
        // SAFETY: as required above.
        (AtomicKind::CompareSwap, Some(place)) => unsafe { load_word(&worker.context, place) }?,
        (AtomicKind::CompareSwap, None) => {
            return Err(invalid("compare-and-swap needs reply_buffer"));
        }
        _ => operand,
    };
    let atomic = Atomic {
        kind,
        width,
        value,
        compare: operand,
        fetch: result.is_some(),
    };
    let task = match result {
        Some(range) => Task {
            role: Kind::Fetch.into(),
            range,
            conversion: Conversion::None,
        },
        None => Task::bare(Kind::Control),
    };
    submit(
        worker,
        task,
        params,
        #[inline(always)]
        |engine, cookie| engine.atomic(ep.id, atomic, remote, key, cookie),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_op_nbx(
    ep: &Endpoint,
    opcode: u32,
    operand: Buffer,
    count: usize,
    remote: u64,
    key: Option<&RemoteKey>,
    params: Params,
) -> Reply {
    reply(|| {
        let size =
            datatype::element_size(params.datatype().unwrap_or(BYTES)).filter(|_| count == 1);
        let (kind, width) = (kind(opcode)?, width(size.unwrap_or(0))?);
        let place = Iov {
            address: operand.address(),
            len: width.into(),
        };
        // SAFETY: by the contract, the operand and the reply buffer are words of this width.
        unsafe {
            let operand = load_word(&ep.worker().context, place)?;
            start(
                ep,
                (kind, width),
                operand,
                params.reply_buffer(),
                (remote, key),
                params,
            )
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_fetch_nb(
    ep: &Endpoint,
    opcode: u32,
    operand: u64,
    result: Buffer,
    size: usize,
    remote: u64,
    key: Option<&RemoteKey>,
    callback: Option<Completion>,
) -> Reply {
    reply(|| {
        let (what, options) = ((kind(opcode)?, width(size)?), Options::new(BYTES, callback));
        // SAFETY: by the contract, the result is a word of this width.
        unsafe {
            start(
                ep,
                what,
                operand,
                Some(result.address()),
                (remote, key),
                options.params(),
            )
        }
    })
}

fn post(ep: &Endpoint, opcode: u32, operand: u64, size: usize, target: Target) -> Result<Reply> {
    let kind = match opcode {
        UCP_ATOMIC_POST_OP_ADD => AtomicKind::Add,
        UCP_ATOMIC_POST_OP_AND => AtomicKind::And,
        UCP_ATOMIC_POST_OP_OR => AtomicKind::Or,
        UCP_ATOMIC_POST_OP_XOR => AtomicKind::Xor,
        _ => return Err(invalid(format!("{opcode} is not an atomic operation"))),
    };
    let what = (kind, width(size)?);
    // SAFETY: there is no result.
    unsafe { start(ep, what, operand, None, target, Params::NONE) }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_post(
    ep: &Endpoint,
    opcode: u32,
    operand: u64,
    size: usize,
    remote: u64,
    key: Option<&RemoteKey>,
) -> Code {
    status(
        || match detach(post(ep, opcode, operand, size, (remote, key))?) {
            Code::IN_PROGRESS => Ok(()),
            code => code.result(),
        },
    )
}

/// Waits for the old value. `new` is what a compare-and-swap stores.
fn fetch(
    ep: &Endpoint,
    kind: AtomicKind,
    (operand, new): (u64, u64),
    result: Iov,
    target: Target,
) -> Code {
    let (worker, what) = (ep.worker(), (kind, result.len as u8));
    // SAFETY: by the contract, the result is a word of this width, and the call outlasts its use.
    status(|| unsafe {
        if kind == AtomicKind::CompareSwap {
            store_word(&worker.context, result, new)?;
        }
        worker.block_on(|| {
            start(
                ep,
                what,
                operand,
                Some(result.address),
                target,
                Params::NONE,
            )
        })
    })
}

/// Defines the blocking operations on one width of word.
macro_rules! blocking {
    ($word:ty, $add:ident, $fetch_add:ident, $swap:ident, $compare_swap:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $add(
            ep: &Endpoint,
            operand: $word,
            remote: u64,
            key: Option<&RemoteKey>,
        ) -> Code {
            let size = size_of::<$word>();
            let (opcode, target) = (UCP_ATOMIC_POST_OP_ADD, (remote, key));
            let add = || post(ep, opcode, operand.into(), size, target);
            status(|| ep.worker().block_if_possible(add))
        }

        blocking!($word, $fetch_add, AtomicKind::Add);
        blocking!($word, $swap, AtomicKind::Swap);

        #[unsafe(no_mangle)]
        extern "C" fn $compare_swap(
            ep: &Endpoint,
            expected: $word,
            new: $word,
            remote: u64,
            key: Option<&RemoteKey>,
            result: Buffer,
        ) -> Code {
            let result = Iov {
                address: result.address(),
                len: size_of::<$word>(),
            };
            let values = (expected.into(), new.into());
            fetch(ep, AtomicKind::CompareSwap, values, result, (remote, key))
        }
    };
    ($word:ty, $name:ident, $kind:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            ep: &Endpoint,
            operand: $word,
            remote: u64,
            key: Option<&RemoteKey>,
            result: Buffer,
        ) -> Code {
            let result = Iov {
                address: result.address(),
                len: size_of::<$word>(),
            };
            fetch(ep, $kind, (operand.into(), 0), result, (remote, key))
        }
    };
}

blocking!(
    u32,
    ucp_atomic_add32,
    ucp_atomic_fadd32,
    ucp_atomic_swap32,
    ucp_atomic_cswap32
);
blocking!(
    u64,
    ucp_atomic_add64,
    ucp_atomic_fadd64,
    ucp_atomic_swap64,
    ucp_atomic_cswap64
);
