//! Put, get, fence and flush.

use std::hint::cold_path;

use ucp::raw::{Operation, PutOptions, RemoteKey};

use crate::abi::*;
use crate::code::{Code, Reply, Result, invalid};
use crate::datatype::BYTES;
use crate::edge::{guard_or, reply, status};
use crate::endpoint::Endpoint;
use crate::params::{Options, Params};
use crate::progress::detach;
use crate::request::{Kind, Role, Task};
use crate::sgl;
use crate::submit::{Buffer, Effort, plain_range, submit, transfer};
use crate::worker::Worker;

/// An address in a peer, and the key to it.
pub type Target<'a> = (u64, Option<&'a RemoteKey>);

#[inline(always)]
pub fn required(key: Option<&RemoteKey>) -> Result<&RemoteKey> {
    key.ok_or_else(|| invalid("the remote key is null"))
}

/// The commonest accesses are copies between host memory and a mapped region, with no thought of a request.
#[inline(always)]
fn access(
    operation: Operation,
    ep: &Endpoint,
    buffer: (Buffer, usize),
    (remote, key): Target,
    params: Params,
) -> Reply {
    let unless = UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_REQUEST;
    if let Some(range) = plain_range(ep.worker(), buffer, (params, Effort::Glance), unless)
        && let (Some(key), Some(engine)) = (key, ep.worker().idle_engine())
        // SAFETY: by the contract the buffer suits the operation, and it is host memory.
        && unsafe {
            match operation {
                Operation::Put => engine.put_at_once(ep.id, range, remote, key),
                _ => engine.get_at_once(ep.id, range, remote, key),
            }
        }
    {
        return Code::OK.into();
    }
    cold_path();
    let access = match operation {
        Operation::Put => access_with_care::<true>,
        _ => access_with_care::<false>,
    };
    access(ep, buffer.0, buffer.1, remote, key, params)
}

/// With the caller's convention, so that the call is a jump.
#[inline(never)]
extern "C" fn access_with_care<const IS_PUT: bool>(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    remote: u64,
    key: Option<&RemoteKey>,
    params: Params,
) -> Reply {
    let operation = if IS_PUT {
        Operation::Put
    } else {
        Operation::Get
    };
    reply(|| start(operation, ep, (buffer, count), (remote, key), params))
}

#[inline(always)]
fn start(
    operation: Operation,
    ep: &Endpoint,
    buffer: (Buffer, usize),
    (remote, key): Target,
    params: Params,
) -> Result<Reply> {
    // Programs pass any address and key when there is nothing to move.
    if buffer.1 == 0 {
        return Ok(Code::OK.into());
    }
    if params.datatype() == Some(UCP_DATATYPE_SGL) {
        return sgl::access(operation, ep, buffer, params);
    }
    let (id, key) = (ep.id, required(key)?);
    let role = Role::outbound(operation, id);
    // SAFETY: `transfer` passes data that outlives the operation.
    transfer(
        ep.worker(),
        role,
        buffer,
        params,
        #[inline(always)]
        move |engine, data, cookie| unsafe {
            match operation {
                Operation::Put => engine.put(id, data, remote, key, PutOptions::default(), cookie),
                _ => engine.get(id, data, remote, key, cookie),
            }
        },
    )
}

/// Defines the four forms of put, or of get.
macro_rules! forms {
    ($operation:expr, $current:ident, $with_callback:ident, $unwatched:ident, $blocking:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $current(
            ep: &Endpoint,
            buffer: Buffer,
            count: usize,
            remote: u64,
            key: Option<&RemoteKey>,
            params: Params,
        ) -> Reply {
            access($operation, ep, (buffer, count), (remote, key), params)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $with_callback(
            ep: &Endpoint,
            buffer: Buffer,
            len: usize,
            remote: u64,
            key: Option<&RemoteKey>,
            callback: Option<Completion>,
        ) -> Reply {
            let options = Options::new(BYTES, callback);
            access(
                $operation,
                ep,
                (buffer, len),
                (remote, key),
                options.params(),
            )
        }

        #[unsafe(no_mangle)]
        extern "C" fn $unwatched(
            ep: &Endpoint,
            buffer: Buffer,
            len: usize,
            remote: u64,
            key: Option<&RemoteKey>,
        ) -> Code {
            let reply = access($operation, ep, (buffer, len), (remote, key), Params::NONE);
            guard_or(Code::PANICKED, || detach(reply))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $blocking(
            ep: &Endpoint,
            buffer: Buffer,
            len: usize,
            remote: u64,
            key: Option<&RemoteKey>,
        ) -> Code {
            let start = || {
                Ok(access(
                    $operation,
                    ep,
                    (buffer, len),
                    (remote, key),
                    Params::NONE,
                ))
            };
            status(|| ep.worker().block_on(start))
        }
    };
}

forms!(
    Operation::Put,
    ucp_put_nbx,
    ucp_put_nb,
    ucp_put_nbi,
    ucp_put
);
forms!(
    Operation::Get,
    ucp_get_nbx,
    ucp_get_nb,
    ucp_get_nbi,
    ucp_get
);

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: &Worker) -> Code {
    status(|| {
        worker.with(|engine| engine.fence());
        Ok(())
    })
}

fn flush(ep: &Endpoint, params: Params) -> Result<Reply> {
    let task = Task::bare(Kind::Control);
    submit(ep.worker(), task, params, |engine, cookie| {
        engine.flush(ep.id, cookie)
    })
}

fn flush_all(worker: &Worker, params: Params) -> Result<Reply> {
    let task = Task::bare(Kind::Control);
    submit(worker, task, params, |engine, cookie| {
        engine.flush_all(cookie)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nbx(ep: &Endpoint, params: Params) -> Reply {
    reply(|| flush(ep, params))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(ep: &Endpoint, _flags: u32, callback: Option<Completion>) -> Reply {
    reply(|| flush(ep, Options::new(BYTES, callback).params()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush(ep: &Endpoint) -> Code {
    status(|| ep.worker().block_on(|| flush(ep, Params::NONE)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nbx(worker: &Worker, params: Params) -> Reply {
    reply(|| flush_all(worker, params))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(
    worker: &Worker,
    _flags: u32,
    callback: Option<Completion>,
) -> Reply {
    reply(|| flush_all(worker, Options::new(BYTES, callback).params()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush(worker: &Worker) -> Code {
    status(|| worker.block_on(|| flush_all(worker, Params::NONE)))
}
