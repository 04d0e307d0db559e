//! Byte streams.

use ucp::raw::{Data, Held, Operation};

use crate::abi::*;
use crate::code::{Code, Reply, Result};
use crate::datatype::{self, BYTES};
use crate::edge::{Out, guard, guard_or, reply};
use crate::endpoint::{self, Endpoint};
use crate::params::{Options, Params};
use crate::request::Role;
use crate::submit::{Buffer, message, transfer};
use crate::worker::Worker;

#[inline(always)]
fn send(ep: &Endpoint, buffer: (Buffer, usize), params: Params) -> Result<Reply> {
    let id = ep.id;
    // SAFETY: `message` passes data that outlives the operation.
    message(
        ep,
        Operation::Stream,
        buffer,
        params,
        #[inline(always)]
        move |engine, bytes| engine.stream_send_now(id, bytes),
        move |engine, data, cookie| unsafe { engine.stream_send(id, data, cookie) },
    )
}

/// # Safety
/// `data` must be valid, and not yet with the engine.
unsafe fn total_len(data: Data) -> usize {
    // SAFETY: as required above.
    unsafe {
        match data {
            Data::Contiguous(range, _) => range.len,
            Data::Scattered(list, _) => datatype::iov_len(list.as_ref()),
            Data::Packed(mut packer) => packer.as_mut().packed_len(),
        }
    }
}

#[inline(always)]
fn receive(
    ep: &Endpoint,
    buffer: (Buffer, usize),
    len: *mut usize,
    params: Params,
) -> Result<Reply> {
    let (id, wait_all) = (ep.id, params.has_flag(UCP_STREAM_RECV_FLAG_WAITALL));
    let element = datatype::element_size(params.datatype().unwrap_or(BYTES)).unwrap_or(1);
    let role = Role::stream_receive(len);
    // SAFETY: `transfer` passes data that outlives the operation.
    transfer(
        ep.worker(),
        role,
        buffer,
        params,
        #[inline(always)]
        move |engine, data, cookie| unsafe {
            let granule = if wait_all { total_len(data) } else { element };
            engine.stream_recv(id, data, granule.max(1), cookie)
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_send_nbx(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    params: Params,
) -> Reply {
    reply(|| send(ep, (buffer, count), params))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_send_nb(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    callback: Option<Completion>,
    _flags: u32,
) -> Reply {
    reply(|| {
        send(
            ep,
            (buffer, count),
            Options::new(datatype, callback).params(),
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nbx(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    len: *mut usize,
    params: Params,
) -> Reply {
    reply(|| receive(ep, (buffer, count), len, params))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nb(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    callback: Option<Completion>,
    len: *mut usize,
    flags: u32,
) -> Reply {
    let options = Options::new(datatype, callback).flags(flags);
    reply(|| receive(ep, (buffer, count), len, options.params()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(ep: &Endpoint, len: Out<usize>) -> Reply {
    reply(|| {
        let chunk = ep.worker().with(|engine| engine.stream_take(ep.id))?;
        Ok(chunk.map_or(Code::OK.into(), |(_, bytes)| {
            len.write(bytes.len);
            Reply(bytes.address as Opaque)
        }))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_data_release(ep: &Endpoint, data: usize) {
    guard(|| {
        // SAFETY: by the contract, `ucp_stream_recv_data_nb` gave this address.
        if let Some(chunk) = unsafe { Held::from_payload(data) } {
            ep.worker().with(|engine| engine.release(chunk, Ok(())));
        }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_worker_poll(
    worker: &Worker,
    ready: *mut ucp_stream_poll_ep_t,
    room: usize,
    _flags: u32,
) -> isize {
    guard_or(UCS_ERR_IO_ERROR.into(), || {
        let _lock = worker.lock();
        let mut count = 0;
        while count < room {
            let Some(id) = worker.engine().stream_poll() else {
                break;
            };
            let ep = endpoint::handle_of(worker, id);
            let entry = ucp_stream_poll_ep_t {
                ep: ep.as_opaque(),
                user_data: ep.argument(),
                flags: 0,
                reserved: [0; 16],
            };
            // SAFETY: by the contract, the array has `room` entries.
            unsafe { ready.add(count).write(entry) };
            count += 1;
        }
        count as isize
    })
}
