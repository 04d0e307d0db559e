//! Tagged messages.

use std::ffi::c_int;
use std::hint::cold_path;

use ucp::raw::{Held, Operation, Way};
use ucs::slab::Key;

use crate::abi::*;
use crate::code::{Code, Reply, Result, invalid};
use crate::edge::{Out, guard_or, reply};
use crate::endpoint::Endpoint;
use crate::generic;
use crate::params::{Options, Params};
use crate::request::{Kind, Role};
use crate::submit::{
    Buffer, Effort, at_a_glance, bytes_of, is_words, lane, leave_row, message, postpone, transfer,
};
use crate::worker::Worker;

#[inline(always)]
fn send(ep: &Endpoint, buffer: (Buffer, usize), tag: u64, params: Params) -> Result<Reply> {
    if let Some(datatype) = params.generic() {
        let role = Role::outbound(Operation::Tag, ep.id);
        // SAFETY: `transfer` passes data that outlives the operation.
        return generic::transfer(
            ep.worker(),
            role,
            buffer,
            (datatype, params),
            #[inline(always)]
            |engine, data, cookie| unsafe { engine.tag_send(ep.id, tag, data, cookie) },
        );
    }
    // SAFETY: `message` passes data that outlives the operation.
    message(
        ep,
        Operation::Tag,
        buffer,
        params,
        #[inline(always)]
        move |engine, bytes| engine.tag_send_now(ep.id, tag, bytes),
        move |engine, data, cookie| unsafe {
            engine.tag_send_with(ep.id, tag, data, params.hints(), cookie)
        },
    )
}

#[inline(never)]
fn send_sync(ep: &Endpoint, buffer: (Buffer, usize), tag: u64, params: Params) -> Result<Reply> {
    let id = ep.id;
    let role = Role::outbound(Operation::Tag, id);
    // SAFETY: `transfer` passes data that outlives the operation.
    transfer(
        ep.worker(),
        role,
        buffer,
        params,
        #[inline(always)]
        move |engine, data, cookie| unsafe { engine.tag_send_sync(id, tag, data, cookie) },
    )
}

/// Posts a receive that has nothing to match. Unless it `MAY_BE_FIRST`, another must be posted already.
#[inline(always)]
fn receive_later<const MAY_BE_FIRST: bool>(
    worker: &Worker,
    buffer: (Buffer, usize),
    (tag, mask): (u64, u64),
    how: (Params, Effort),
) -> Option<Reply> {
    let mut is_lone = false;
    // SAFETY: this only puts the receive on a list, and `postpone` passes a range that outlives it.
    let posted = unsafe {
        postpone(
            worker,
            Kind::TagReceive.into(),
            buffer,
            how,
            #[inline(always)]
            |engine, range, cookie| {
                if !MAY_BE_FIRST && !engine.awaits_some() {
                    cold_path();
                    return None;
                }
                let id = engine.tag_recv_later(tag, mask, range, cookie)?;
                is_lone = MAY_BE_FIRST && engine.awaits_one();
                Some(id)
            },
        )
    }?;
    Some(if is_lone {
        expect(worker, posted)
    } else {
        posted
    })
}

/// Passes the reply on, so that the call is a jump and its caller saves no registers.
#[inline(never)]
extern "C" fn expect(worker: &Worker, posted: Reply) -> Reply {
    if let Some(mut engine) = worker.idle_engine() {
        engine.expect();
    }
    // Or the compiler would keep it in the caller.
    std::hint::black_box(posted)
}

#[inline(always)]
fn receive(
    worker: &Worker,
    buffer: (Buffer, usize),
    (tag, mask): (u64, u64),
    params: Params,
) -> Result<Reply> {
    if params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        cold_path();
        let found = worker.with(|engine| {
            engine
                .tag_probe(tag, mask, false)
                .filter(|found| found.whole)?;
            engine.tag_probe(tag, mask, true)
        });
        let found = found.ok_or(Code(UCS_ERR_NO_RESOURCE))?;
        return receive_probed(worker, buffer, found.message.0.to_bits(), params);
    }
    let role = Kind::TagReceive.into();
    if let Some(datatype) = params.generic() {
        // SAFETY: `transfer` passes data that outlives the operation.
        return generic::transfer(
            worker,
            role,
            buffer,
            (datatype, params),
            #[inline(always)]
            |engine, data, cookie| unsafe { engine.tag_recv(tag, mask, data, cookie) },
        );
    }
    // SAFETY: `transfer` passes data that outlives the operation.
    transfer(
        worker,
        role,
        buffer,
        params,
        #[inline(always)]
        move |engine, data, cookie| unsafe { engine.tag_recv(tag, mask, data, cookie) },
    )
}

#[inline(never)]
fn receive_probed(
    worker: &Worker,
    buffer: (Buffer, usize),
    message: u64,
    params: Params,
) -> Result<Reply> {
    let message = Key::from_bits(message).ok_or_else(|| invalid("the message handle is null"))?;
    // SAFETY: `transfer` passes data that outlives the operation.
    transfer(
        worker,
        Kind::TagReceive.into(),
        buffer,
        params,
        #[inline(always)]
        move |engine, data, cookie| unsafe { engine.tag_recv_probed(Held(message), data, cookie) },
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nbx(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    tag: u64,
    params: Params,
) -> Reply {
    let worker = ep.worker();
    match (worker.is_simple && is_words(count), worker.has_row.get()) {
        (true, true) => send_by::<{ lane::WORDS_IN_ROW }>(ep, buffer, count, tag, params),
        (true, false) => send_by::<{ lane::WORDS }>(ep, buffer, count, tag, params),
        (false, true) if count > Way::LONGEST_IN_ROW => {
            send_by::<{ lane::BRIEF_IN_ROW }>(ep, buffer, count, tag, params)
        }
        (false, true) => send_by::<{ lane::IN_ROW }>(ep, buffer, count, tag, params),
        (false, false) => send_alone(ep, buffer, count, tag, params),
    }
}

#[inline(always)]
fn send_alone(ep: &Endpoint, buffer: Buffer, count: usize, tag: u64, params: Params) -> Reply {
    let send = match lane::of(count) {
        lane::SHORTEST => return send_by::<{ lane::SHORTEST }>(ep, buffer, count, tag, params),
        lane::BRIEF => send_by::<{ lane::BRIEF }>,
        lane::LINES => send_by::<{ lane::LINES }>,
        _ => send_by::<{ lane::LONG }>,
    };
    send(ep, buffer, count, tag, params)
}

#[inline(never)]
extern "C" fn send_by<const LANE: u8>(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    tag: u64,
    params: Params,
) -> Reply {
    if at_a_glance::<LANE>(
        ep.worker(),
        (buffer, count),
        params,
        #[inline(always)]
        |engine, bytes, way| engine.tag_send_at_once(ep.id, tag, bytes, way),
    ) {
        return Code::OK.into();
    }
    cold_path();
    let send = match LANE {
        lane::IN_ROW | lane::WORDS_IN_ROW | lane::BRIEF_IN_ROW => send_after_row,
        _ => send_with_care,
    };
    send(ep, buffer, count, tag, params)
}

#[inline(never)]
extern "C" fn send_after_row(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    tag: u64,
    params: Params,
) -> Reply {
    leave_row(ep.worker());
    send_alone(ep, buffer, count, tag, params)
}

/// With the caller's convention, so that the call is a jump.
#[inline(never)]
extern "C" fn send_with_care(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    tag: u64,
    params: Params,
) -> Reply {
    reply(|| send(ep, (buffer, count), tag, params))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_sync_nbx(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    tag: u64,
    params: Params,
) -> Reply {
    // These ranges take different steps in a ring. Other bounds would only be slower.
    const ONE_LINE: usize = 32;
    const SIX_LINES: usize = ONE_LINE + 5 * 64;
    let send = match count {
        1..=ONE_LINE => sync_by::<1, ONE_LINE>,
        _ if (1..=SIX_LINES).contains(&count) => sync_by::<{ ONE_LINE + 1 }, SIX_LINES>,
        _ => sync_by::<0, { usize::MAX }>,
    };
    send(ep, buffer, count, tag, params)
}

/// Compiled apart for each range of lengths, which drops the steps that only the others take.
#[inline(never)]
extern "C" fn sync_by<const LEAST: usize, const MOST: usize>(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    tag: u64,
    params: Params,
) -> Reply {
    assert!((LEAST..=MOST).contains(&count));
    let (id, how) = (ep.id, (params, Effort::Glance));
    let role = Role::outbound(Operation::Tag, id);
    reply(
        #[inline(always)]
        || {
            // With no external storage to think of, fewer values must outlast the send.
            if params.has(UCP_OP_ATTR_FIELD_REQUEST) {
                return send_sync(ep, (buffer, count), tag, params);
            }
            // SAFETY: this only writes to a ring, and `postpone` passes host memory that is readable.
            let posted = unsafe {
                postpone(
                    ep.worker(),
                    role,
                    (buffer, count),
                    how,
                    #[inline(always)]
                    |engine, range, cookie| {
                        engine.tag_send_sync_at_once(id, tag, bytes_of(range)?, cookie)
                    },
                )
            };
            posted.map_or_else(|| send_sync(ep, (buffer, count), tag, params), Ok)
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nbx(
    worker: &Worker,
    buffer: Buffer,
    count: usize,
    tag: u64,
    mask: u64,
    params: Params,
) -> Reply {
    receive_at_a_glance::<false>(worker, (buffer, count), (tag, mask), (params, Effort::None))
}

/// With the caller's convention, so that the call is a jump.
#[inline(never)]
extern "C" fn receive_anywhere(
    worker: &Worker,
    buffer: Buffer,
    count: usize,
    tag: u64,
    mask: u64,
    params: Params,
) -> Reply {
    receive_at_a_glance::<true>(
        worker,
        (buffer, count),
        (tag, mask),
        (params, Effort::Glance),
    )
}

/// Without external storage or a lone receive to think of, this needs few registers.
#[inline(always)]
fn receive_at_a_glance<const MAY_BE_FIRST: bool>(
    worker: &Worker,
    (buffer, count): (Buffer, usize),
    (tag, mask): (u64, u64),
    how @ (params, _): (Params, Effort),
) -> Reply {
    // All the bits that a glance refuses, so that one test serves.
    const RARE: u32 = UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | Params::MEMORY;
    if !params.has(RARE)
        && let Some(posted) =
            receive_later::<MAY_BE_FIRST>(worker, (buffer, count), (tag, mask), how)
    {
        return posted;
    }
    cold_path();
    let receive = match MAY_BE_FIRST {
        false => receive_anywhere,
        true => receive_with_care,
    };
    receive(worker, buffer, count, tag, mask, params)
}

/// With the caller's convention, so that the call is a jump.
#[inline(never)]
extern "C" fn receive_with_care(
    worker: &Worker,
    buffer: Buffer,
    count: usize,
    tag: u64,
    mask: u64,
    params: Params,
) -> Reply {
    reply(|| {
        match receive_later::<true>(worker, (buffer, count), (tag, mask), (params, Effort::Ask)) {
            Some(posted) => Ok(posted),
            None => receive(worker, (buffer, count), (tag, mask), params),
        }
    })
}

/// A `ucp_tag_message_h` is no address, but the bits of the engine's key, which are never zero.
#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: u64,
    mask: u64,
    remove: c_int,
    info: Out<ucp_tag_recv_info_t>,
) -> u64 {
    guard_or(0, || {
        let found = worker.with(|engine| engine.tag_probe(tag, mask, remove != 0));
        found.map_or(0, |found| {
            info.write(ucp_tag_recv_info_t {
                sender_tag: found.tag,
                length: found.len,
            });
            found.message.0.to_bits()
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    buffer: Buffer,
    count: usize,
    message: u64,
    params: Params,
) -> Reply {
    reply(|| receive_probed(worker, (buffer, count), message, params))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nb(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    tag: u64,
    callback: Option<Completion>,
) -> Reply {
    reply(|| {
        send(
            ep,
            (buffer, count),
            tag,
            Options::new(datatype, callback).params(),
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbr(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    tag: u64,
    request: Opaque,
) -> Code {
    // SAFETY: by the contract, this is an external request.
    let options = unsafe { Options::new(datatype, None).external(request) }.awaited();
    let started = reply(|| send(ep, (buffer, count), tag, options.params()));
    started.pointer().err().unwrap_or(Code::IN_PROGRESS)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_sync_nb(
    ep: &Endpoint,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    tag: u64,
    callback: Option<Completion>,
) -> Reply {
    reply(|| {
        send_sync(
            ep,
            (buffer, count),
            tag,
            Options::new(datatype, callback).params(),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nb(
    worker: &Worker,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    callback: Option<Completion>,
) -> Reply {
    let options = Options::new(datatype, callback).always_request();
    reply(|| receive(worker, (buffer, count), (tag, mask), options.params()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: &Worker,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    request: Opaque,
) -> Code {
    // SAFETY: by the contract, this is an external request.
    let options = unsafe { Options::new(datatype, None).external(request) }.always_request();
    let started = reply(|| receive(worker, (buffer, count), (tag, mask), options.params()));
    started.pointer().err().unwrap_or(Code::OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_msg_recv_nb(
    worker: &Worker,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    message: u64,
    callback: Option<Completion>,
) -> Reply {
    let options = Options::new(datatype, callback).always_request();
    reply(|| receive_probed(worker, (buffer, count), message, options.params()))
}
