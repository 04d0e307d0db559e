//! Active messages: sending, the program's handlers, and payloads that it keeps.

use std::collections::HashMap;
use std::hint::cold_path;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use ucp::raw::{ActiveFlags, ActiveMessage, Held, Iov, MAX_ACTIVE_HEADER, Operation};
use ucs::Status;

use crate::abi::*;
use crate::code::{Code, Reply, Result, invalid};
use crate::edge::{Fields, field, guard, reply, status};
use crate::endpoint::{self, Endpoint};
use crate::params::{Options, Params};
use crate::request::Kind;
use crate::submit::{Buffer, at_a_glance, lane, leave_row, message, transfer};
use crate::worker::Worker;

#[derive(Clone, Copy)]
enum Callback {
    Current(ActiveHandler),
    /// Takes neither a header nor a rendezvous.
    Deprecated(OldActiveHandler),
}

#[derive(Clone, Copy)]
struct Handler {
    callback: Callback,
    argument: Opaque,
}

pub struct Handlers {
    by_id: Vec<Option<Handler>>,
    /// What the program needs of a payload's address.
    alignment: usize,
    /// Copies of held payloads that lacked the alignment, by the address that the program has.
    realigned: HashMap<usize, (Held, Vec<u8>)>,
    spare_copy: Vec<u8>,
}

impl Handlers {
    pub fn new(alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() {
            return Err(invalid(format!(
                "am_alignment {alignment} is not a power of two"
            )));
        }
        Ok(Self {
            by_id: Vec::new(),
            alignment,
            realigned: HashMap::new(),
            spare_copy: Vec::new(),
        })
    }

    /// An aligned copy of the payload of an eager message, and the storage that it lies in.
    fn realign(&mut self, payload: Iov) -> (usize, Vec<u8>) {
        let mut storage = std::mem::take(&mut self.spare_copy);
        storage.resize(payload.len + self.alignment, 0);
        let padding = storage.as_ptr().align_offset(self.alignment);
        let copy = storage[padding..].as_mut_ptr();
        // SAFETY: the engine keeps the payload readable, and the storage has room for it.
        unsafe { ptr::copy_nonoverlapping(payload.address as *const u8, copy, payload.len) };
        (copy as usize, storage)
    }

    /// Frees the aligned copy at `data`, if it is one, and gives its message.
    fn end_copy(&mut self, data: usize) -> Option<Held> {
        if self.realigned.is_empty() {
            return None;
        }
        let (held, storage) = self.realigned.remove(&data)?;
        self.spare_copy = storage;
        Some(held)
    }
}

/// The message whose payload the program has been given at `data`, and now hands back.
///
/// # Safety
/// A handler must have got `data` as a payload that it may keep.
unsafe fn held_message(worker: &Worker, data: usize) -> Option<Held> {
    let copied = worker.active.borrow_mut().end_copy(data);
    // SAFETY: as required above, and it is no copy.
    copied.or_else(|| unsafe { Held::from_payload(data) })
}

/// Runs the handler of a message.
#[inline(always)]
pub fn arrived(worker: &Worker, message: &ActiveMessage) {
    let (handler, alignment) = {
        let handlers = worker.active.borrow();
        let handler = handlers.by_id.get(usize::from(message.id)).copied();
        (handler.flatten(), handlers.alignment)
    };
    let Some(handler) = handler else {
        return refuse(
            worker,
            (message.id, message.held),
            "no handler is set for it",
        );
    };
    if matches!(handler.callback, Callback::Deprecated(_))
        && (message.rendezvous || message.header.len != 0)
    {
        return refuse(
            worker,
            (message.id, message.held),
            "it needs ucp_worker_set_am_recv_handler",
        );
    }
    let aligned = message.rendezvous || message.payload.address & (alignment - 1) == 0;
    match message.held {
        None if aligned => call_lent(worker, handler, message, message.payload.address),
        // Copies, so that the common case need not keep the message in memory.
        None => call_lent_copy(worker, handler, &{ *message }),
        Some(held) => call_held(worker, handler, &{ *message }, held, aligned),
    }
}

#[inline(never)]
fn call_lent_copy(worker: &Worker, handler: Handler, message: &ActiveMessage) {
    let (data, storage) = worker.active.borrow_mut().realign(message.payload);
    call_lent(worker, handler, message, data);
    worker.active.borrow_mut().spare_copy = storage;
}

#[cold]
fn refuse(worker: &Worker, (id, held): (u16, Option<Held>), reason: &str) {
    ucs::warn!("dropped an active message with id {id}: {reason}");
    if let Some(held) = held {
        worker.engine().release(held, Err(Status::InvalidParam));
    }
}

#[inline(always)]
fn call_lent(worker: &Worker, handler: Handler, message: &ActiveMessage, data: usize) {
    let outer = worker.lending.replace(true);
    let code = call(worker, handler, message, message.header.address, data);
    worker.lending.set(outer);
    if code == Code::IN_PROGRESS {
        ucs::warn_once!("a handler cannot keep a payload that lacks UCP_AM_RECV_ATTR_FLAG_DATA");
    }
}

#[inline(never)]
fn call_held(
    worker: &Worker,
    handler: Handler,
    message: &ActiveMessage,
    held: Held,
    aligned: bool,
) {
    let mut data = message.payload.address;
    if !aligned {
        let mut handlers = worker.active.borrow_mut();
        let (copy, storage) = handlers.realign(message.payload);
        handlers.realigned.insert(copy, (held, storage));
        data = copy;
    }
    // The header must last for the whole handler, even if that receives or frees the payload.
    let mut header = [MaybeUninit::<u64>::uninit(); MAX_ACTIVE_HEADER.div_ceil(size_of::<u64>())];
    let header = header.as_mut_ptr().cast::<u8>();
    let Iov { address, len } = message.header;
    assert!(len <= MAX_ACTIVE_HEADER);
    // SAFETY: the engine keeps the header readable, and it fits.
    unsafe { ptr::copy_nonoverlapping(address as *const u8, header, len) };

    let code = call(worker, handler, message, header as usize, data);
    if code != Code::IN_PROGRESS {
        // If the handler has already received or freed it, the key is stale and nothing happens.
        let mut handlers = worker.active.borrow_mut();
        // By then a later message may have a copy in the same place.
        if handlers.realigned.get(&data).is_some_and(|it| it.0 == held) {
            handlers.end_copy(data);
        }
        drop(handlers);
        worker.engine().release(held, code.verdict());
    }
}

#[inline(always)]
fn call(
    worker: &Worker,
    handler: Handler,
    message: &ActiveMessage,
    header: usize,
    data: usize,
) -> Code {
    let mut param = ucp_am_recv_param_t {
        recv_attr: match (message.rendezvous, message.held) {
            (true, _) => UCP_AM_RECV_ATTR_FLAG_RNDV,
            (false, Some(_)) => UCP_AM_RECV_ATTR_FLAG_DATA,
            (false, None) => 0,
        },
        reply_ep: ptr::null_mut(),
    };
    if message.flags.contains(ActiveFlags::REPLY) {
        param.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
        param.reply_ep = endpoint::handle_of(worker, message.from).as_opaque();
    }
    let (argument, header_len, len) = (handler.argument, message.header.len, message.payload.len);
    let (header, data) = (header as Opaque, data as Opaque);
    // SAFETY: the program set this handler for such calls, and no cell is borrowed.
    Code(unsafe {
        match handler.callback {
            Callback::Current(callback) => {
                callback(argument, header, header_len, data, len, &param)
            }
            Callback::Deprecated(callback) => {
                let flags = message.held.map_or(0, |_| UCP_CB_PARAM_FLAG_DATA);
                callback(argument, data, len, param.reply_ep, flags)
            }
        }
    })
}

fn set_handler(worker: &Worker, id: u16, callback: Option<Callback>, argument: Opaque, flags: u32) {
    let _lock = worker.lock();
    (worker.engine()).active_hold(id, flags & UCP_AM_FLAG_PERSISTENT_DATA != 0);
    let by_id = &mut worker.active.borrow_mut().by_id;
    by_id.resize(by_id.len().max(usize::from(id) + 1), None);
    by_id[usize::from(id)] = callback.map(|callback| Handler { callback, argument });
}

#[inline(always)]
fn short_id(id: u32) -> Result<u16> {
    u16::try_from(id).map_err(|_| invalid(format!("active-message id {id} is above 65535")))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(
    worker: &Worker,
    param: Fields<ucp_am_handler_param_t>,
) -> Code {
    status(|| {
        let id = field!(param.id, UCP_AM_HANDLER_PARAM_FIELD_ID);
        let callback = field!(param.cb, UCP_AM_HANDLER_PARAM_FIELD_CB);
        let (id, callback) = (id.zip(callback))
            .ok_or_else(|| invalid("an active-message handler needs the fields id and cb"))?;
        let argument = field!(param.arg, UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default();
        let flags = field!(param.flags, UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
        set_handler(
            worker,
            short_id(id)?,
            callback.map(Callback::Current),
            argument,
            flags,
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: &Worker,
    id: u16,
    callback: Option<OldActiveHandler>,
    argument: Opaque,
    flags: u32,
) -> Code {
    status(|| {
        set_handler(
            worker,
            id,
            callback.map(Callback::Deprecated),
            argument,
            flags,
        );
        Ok(())
    })
}

#[inline(always)]
fn send_flags(params: Params) -> ActiveFlags {
    let mut flags = ActiveFlags::empty();
    flags.set(ActiveFlags::REPLY, params.has_flag(UCP_AM_SEND_FLAG_REPLY));
    flags.set(ActiveFlags::EAGER, params.has_flag(UCP_AM_SEND_FLAG_EAGER));
    flags.set(
        ActiveFlags::RENDEZVOUS,
        params.has_flag(UCP_AM_SEND_FLAG_RNDV),
    );
    flags
}

#[inline(always)]
fn send(
    ep: &Endpoint,
    id: u16,
    header: &[u8],
    buffer: (Buffer, usize),
    params: Params,
) -> Result<Reply> {
    let flags = send_flags(params);
    let to = ep.id;
    // SAFETY: `message` passes data that outlives the operation.
    message(
        ep,
        Operation::Active,
        buffer,
        params,
        #[inline(always)]
        move |engine, bytes| engine.active_send_now(to, id, [header, bytes], flags),
        move |engine, data, cookie| unsafe {
            engine.active_send(to, id, header, data, flags, cookie)
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nbx(
    ep: &Endpoint,
    id: u32,
    header: *const u8,
    header_len: usize,
    buffer: Buffer,
    count: usize,
    params: Params,
) -> Reply {
    // SAFETY: by the contract, the header is readable.
    unsafe {
        match ep.worker().has_row.get() {
            false => lane_for(count)(ep, id, header, header_len, buffer, count, params),
            true if lane::of(count) == lane::BRIEF => {
                send_by::<{ lane::BRIEF_IN_ROW }>(ep, id, header, header_len, buffer, count, params)
            }
            true => send_by::<{ lane::IN_ROW }>(ep, id, header, header_len, buffer, count, params),
        }
    }
}

type Sender =
    unsafe extern "C" fn(&Endpoint, u32, *const u8, usize, Buffer, usize, Params) -> Reply;

#[inline(always)]
fn lane_for(count: usize) -> Sender {
    match lane::of(count) {
        lane::SHORTEST => send_by::<{ lane::SHORTEST }>,
        lane::BRIEF => send_by::<{ lane::BRIEF }>,
        lane::LINES => send_by::<{ lane::LINES }>,
        _ => send_by::<{ lane::LONG }>,
    }
}

#[inline(never)]
unsafe extern "C" fn send_by<const LANE: u8>(
    ep: &Endpoint,
    id: u32,
    header: *const u8,
    header_len: usize,
    buffer: Buffer,
    count: usize,
    params: Params,
) -> Reply {
    if let (0, Ok(id)) = (header_len, u16::try_from(id))
        && at_a_glance::<LANE>(
            ep.worker(),
            (buffer, count),
            params,
            #[inline(always)]
            |engine, bytes, way| {
                engine.active_send_at_once(ep.id, id, bytes, send_flags(params), way)
            },
        )
    {
        return Code::OK.into();
    }
    cold_path();
    let send = match LANE {
        lane::IN_ROW | lane::BRIEF_IN_ROW => send_after_row,
        _ => send_with_care,
    };
    // SAFETY: the caller's header is readable.
    unsafe { send(ep, id, header, header_len, buffer, count, params) }
}

#[inline(never)]
unsafe extern "C" fn send_after_row(
    ep: &Endpoint,
    id: u32,
    header: *const u8,
    header_len: usize,
    buffer: Buffer,
    count: usize,
    params: Params,
) -> Reply {
    leave_row(ep.worker());
    // SAFETY: the caller's header is readable.
    unsafe { lane_for(count)(ep, id, header, header_len, buffer, count, params) }
}

/// With the caller's convention, so that the call is a jump.
#[inline(never)]
unsafe extern "C" fn send_with_care(
    ep: &Endpoint,
    id: u32,
    header: *const u8,
    header_len: usize,
    buffer: Buffer,
    count: usize,
    params: Params,
) -> Reply {
    reply(|| {
        let header = match header_len {
            0 => &[],
            // SAFETY: by the contract, the header is readable.
            1..=MAX_ACTIVE_HEADER => unsafe { slice::from_raw_parts(header, header_len) },
            _ => {
                return Err(invalid(
                    "the header is longer than the worker's max_am_header",
                ));
            }
        };
        send(ep, short_id(id)?, header, (buffer, count), params)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_send_nb(
    ep: &Endpoint,
    id: u16,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    callback: Option<Completion>,
    flags: u32,
) -> Reply {
    let options = Options::new(datatype, callback).flags(flags | UCP_AM_SEND_FLAG_EAGER);
    reply(|| send(ep, id, &[], (buffer, count), options.params()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: &Worker,
    descriptor: usize,
    buffer: Buffer,
    count: usize,
    params: Params,
) -> Reply {
    reply(|| {
        let _lock = worker.lock();
        // SAFETY: by the contract, a handler got this descriptor.
        let message = unsafe { held_message(worker, descriptor) }
            .ok_or_else(|| invalid("the active message is not held, or was already received"))?;
        let role = Kind::ActiveReceive.into();
        // SAFETY: `transfer` passes data that outlives the operation.
        transfer(
            worker,
            role,
            (buffer, count),
            params,
            #[inline(always)]
            move |engine, data, cookie| unsafe { engine.active_recv(message, data, cookie) },
        )
        // The descriptor is spent even if the receive could not start.
        .inspect_err(|_| worker.engine().release(message, Err(Status::InvalidParam)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_data_release(worker: &Worker, data: usize) {
    guard(|| {
        let _lock = worker.lock();
        // SAFETY: by the contract, a handler kept this payload.
        if let Some(message) = unsafe { held_message(worker, data) } {
            worker.engine().release(message, Ok(()));
        }
    });
}
