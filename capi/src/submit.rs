//! The one way in which every operation starts: from C's options to the engine and back.

use std::hint::cold_path;
use std::{ptr, slice};

use ucp::raw::{Data, Engine, Iov, MemoryType, Operation, Outcome, Posted, RequestId, Sent, Way};

use crate::abi::*;
use crate::code::{Code, Reply, Result, invalid};
use crate::datatype::{self, BYTES};
use crate::endpoint::Endpoint;
use crate::generic;
use crate::params::Params;
use crate::pool::Header;
use crate::request::{Kind, Marks, Request, Role, Task};
use crate::worker::Worker;

/// The address of a buffer that the caller lends to an operation. By the contract, it fits the
/// operation's count and datatype, and is left alone until the operation completes.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Buffer(usize);

impl Buffer {
    #[inline(always)]
    pub fn address(self) -> usize {
        self.0
    }
}

/// How far a short cut goes to learn that a buffer is in host memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// It takes only bytes that are [plain](Worker::is_plain_at), and so cannot panic.
    None,
    /// The same in all the memory that the context knows to be the host's.
    Glance,
    /// It also heeds the options, and asks the drivers about a short buffer.
    Ask,
}

/// A longer message is unlikely to go at once, and then the question would be asked again.
const MOST_ASKED_ABOUT: usize = 8 << 10;

/// Sends the commonest messages by `now`, with no thought of a request.
#[inline(always)]
pub fn at_once<T>(
    worker: &Worker,
    buffer: (Buffer, usize),
    (params, effort): (Params, Effort),
    now: impl FnOnce(&mut Engine, &[u8]) -> Option<T>,
) -> Option<T> {
    let unless = UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    let range = plain_range(worker, buffer, (params, effort), unless)?;
    // SAFETY: by the contract, the buffer is readable, and it is host memory.
    let bytes = unsafe { bytes_of(range) }?;
    now(&mut *worker.idle_engine()?, bytes)
}

/// The ways to send at a glance. Each is compiled apart, so that it saves no registers for another.
pub mod lane {
    use super::Way;

    /// One of the shortest messages, while the worker [has a row](crate::worker::Worker::has_row).
    /// If that fails, the caller [leaves](super::leave_row) the row.
    pub const IN_ROW: u8 = 0;
    /// One of those at other times.
    pub const SHORTEST: u8 = 1;
    /// A longer one, of up to two cache lines.
    pub const BRIEF: u8 = 2;
    /// [`IN_ROW`] and [`SHORTEST`] in fewer steps, for [words](super::is_words) on a
    /// [simple](crate::worker::Worker::is_simple) worker.
    pub const WORDS_IN_ROW: u8 = 3;
    pub const WORDS: u8 = 4;
    /// One that is longer than [`BRIEF`], up to where it takes other steps in a ring, and one beyond that.
    pub const LINES: u8 = 5;
    pub const LONG: u8 = 6;
    /// [`IN_ROW`] for the lengths of [`BRIEF`].
    pub const BRIEF_IN_ROW: u8 = 7;

    /// The lane for a message of this length outside a row.
    #[inline(always)]
    pub fn of(count: usize) -> u8 {
        const NINE_LINES: usize = 48 + 8 * 64;
        match count {
            ..=Way::LONGEST_IN_ROW => SHORTEST,
            _ if count <= Way::LONGEST_BRIEF => BRIEF,
            _ if count <= NINE_LINES => LINES,
            _ => LONG,
        }
    }
}

/// Whether this length is among the shortest, and is copied as two words.
#[inline(always)]
pub fn is_words(count: usize) -> bool {
    (size_of::<u64>()..=Way::LONGEST_IN_ROW).contains(&count)
}

/// [`at_once`] by one of those [lanes](lane). Returns whether `send` has sent the message.
#[inline(always)]
pub fn at_a_glance<const LANE: u8>(
    worker: &Worker,
    (buffer, count): (Buffer, usize),
    params: Params,
    send: impl FnOnce(&mut Engine, &[u8], Way) -> bool,
) -> bool {
    let fits = match LANE {
        lane::BRIEF | lane::LINES | lane::LONG => lane::of(count) == LANE && count <= Way::LONGEST,
        lane::BRIEF_IN_ROW => lane::of(count) == lane::BRIEF,
        lane::WORDS | lane::WORDS_IN_ROW => is_words(count),
        _ => (1..=Way::LONGEST_IN_ROW).contains(&count),
    };
    let (way, effort) = match LANE {
        lane::WORDS_IN_ROW => (Way::InRow, Effort::None),
        lane::WORDS => (Way::Alone, Effort::None),
        lane::IN_ROW | lane::BRIEF_IN_ROW => (Way::InRow, Effort::Glance),
        _ => (Way::Alone, Effort::Glance),
    };
    fits && at_once(
        worker,
        (buffer, count),
        (params, effort),
        #[inline(always)]
        |engine, bytes| {
            send(engine, bytes, way).then_some(())?;
            if matches!(LANE, lane::SHORTEST | lane::WORDS | lane::BRIEF) {
                worker.has_row.set(engine.has_row());
            }
            Some(())
        },
    )
    .is_some()
}

pub fn leave_row(worker: &Worker) {
    worker.has_row.set(false);
    if let Some(mut engine) = worker.idle_engine() {
        engine.end_row();
    }
}

/// The bytes of a range, if it has any.
///
/// # Safety
/// It must be host memory that is readable and left alone for `'a`.
#[inline(always)]
pub unsafe fn bytes_of<'a>(Iov { address, len }: Iov) -> Option<&'a [u8]> {
    // SAFETY: as required above.
    (len.cast_signed() > 0).then(|| unsafe { slice::from_raw_parts(address as *const u8, len) })
}

/// Starts a message, [at once](at_once) if it can.
#[inline(always)]
pub fn message(
    ep: &Endpoint,
    operation: Operation,
    buffer: (Buffer, usize),
    params: Params,
    now: impl FnOnce(&mut Engine, &[u8]) -> Option<Sent>,
    post: impl Fn(&mut Engine, Data, u64) -> Posted + Copy,
) -> Result<Reply> {
    let sent = at_once(ep.worker(), buffer, (params, Effort::Ask), now);
    if sent == Some(Sent::Done) {
        return Ok(Code::OK.into());
    }
    cold_path();
    Ok(message_by_request(
        ep,
        operation,
        buffer,
        params,
        sent.is_some(),
        post,
    ))
}

#[inline(never)]
fn message_by_request(
    ep: &Endpoint,
    operation: Operation,
    buffer: (Buffer, usize),
    params: Params,
    queued: bool,
    post: impl Fn(&mut Engine, Data, u64) -> Posted + Copy,
) -> Reply {
    let to = ep.id;
    let post = move |engine: &mut Engine, data, cookie| match queued {
        true => engine.await_drain(to, cookie),
        false => post(engine, data, cookie),
    };
    transfer(
        ep.worker(),
        Role::outbound(operation, to),
        buffer,
        params,
        post,
    )
    .unwrap_or_else(Reply::from)
}

/// The range of a buffer that is plainly in host memory, on a worker that takes no lock, unless the
/// options have one of the bits in `unless`.
#[inline(always)]
pub fn plain_range(
    worker: &Worker,
    (Buffer(address), count): (Buffer, usize),
    (params, effort): (Params, Effort),
    unless: u32,
) -> Option<Iov> {
    let context = &worker.context;
    let len = match effort {
        Effort::None | Effort::Glance => params
            .datatype()
            .is_none_or(|it| it == BYTES)
            .then_some(count)?,
        Effort::Ask => byte_count(count, params)?,
    };
    let is_plain = match effort {
        Effort::None => worker.is_plain_at(address) && !params.has(unless | Params::MEMORY),
        _ if worker.is_shared() => false,
        Effort::Glance => !params.has(unless | Params::MEMORY) && context.is_known_host(address),
        Effort::Ask if params.has(unless) => false,
        Effort::Ask => match params.memory() {
            Some(memory) => memory == MemoryType::Host,
            None if len == 0 => true,
            None if len > MOST_ASKED_ABOUT => context.is_known_host(address),
            None => context.classify(address) == MemoryType::Host,
        },
    };
    if !is_plain {
        cold_path();
        return None;
    }
    Some(Iov { address, len })
}

/// Starts the commonest operations that need a request: those on host memory that `post` leaves
/// pending. With a glance, it needs no guard but for `post`.
///
/// # Safety
/// `post` must use nothing of the worker but the engine that it gets, and run none of the program's code.
#[inline(always)]
pub unsafe fn postpone(
    worker: &Worker,
    role: Role,
    buffer: (Buffer, usize),
    (params, effort): (Params, Effort),
    post: impl FnOnce(&mut Engine, Iov, u64) -> Option<RequestId>,
) -> Option<Reply> {
    let external = params.request();
    let range = plain_range(
        worker,
        buffer,
        (params, effort),
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL,
    )?;
    let header = external.map(Header::of).or_else(|| worker.pool.peek())?;
    // Only a send's description needs its task. Written first, its parts need not outlast the send.
    if role.kind != Kind::TagReceive {
        // SAFETY: the header is free in the pool, or by the contract unused storage.
        unsafe { ptr::write(&raw mut (*header).task, Task::plain(role, range)) };
    }
    let id = match role.kind {
        // SAFETY: as required above, and a plain range shows that there is no lock.
        Kind::TagReceive => unsafe {
            worker.if_idle(
                #[inline(always)]
                |engine| post(engine, range, header as u64),
            )
        },
        _ => post(&mut *worker.idle_engine()?, range, header as u64),
    }?;
    let mut marks = external.map_or(Marks::empty(), |_| Marks::EXTERNAL);
    marks.set(Marks::TASK, role.kind != Kind::TagReceive);
    // SAFETY: the header is the pool's first, as `post` runs none of the program's code, or by the
    // contract unused storage.
    unsafe {
        if external.is_none() {
            worker.pool.take(header);
        }
        Request::start(
            header,
            worker,
            (role.kind, marks),
            Some(id),
            params.callback(),
        );
    }
    Some(Reply(Header::handle(header)))
}

/// The length of a buffer, if it is contiguous.
#[inline(always)]
fn byte_count(count: usize, params: Params) -> Option<usize> {
    match params.datatype() {
        None | Some(BYTES) => Some(count),
        Some(datatype) => datatype::element_size(datatype)?.checked_mul(count),
    }
}

/// Starts an operation on a buffer. `post` gets data that stays valid until it completes.
#[inline(always)]
pub fn transfer(
    worker: &Worker,
    role: Role,
    (buffer, count): (Buffer, usize),
    params: Params,
    post: impl Fn(&mut Engine, Data, u64) -> Posted + Copy,
) -> Result<Reply> {
    let Some(len) = byte_count(count, params) else {
        cold_path();
        // A copy, so that the common path need not keep the closure in memory.
        return transfer_pieces(worker, role, (buffer, count), params, &{ post });
    };
    let range = Iov {
        address: buffer.0,
        len,
    };
    let data = Data::Contiguous(range, params.memory());
    submit(
        worker,
        Task::plain(role, range),
        params,
        #[inline(always)]
        |engine, cookie| post(engine, data, cookie),
    )
}

#[inline(never)]
fn transfer_pieces(
    worker: &Worker,
    role: Role,
    (buffer, count): (Buffer, usize),
    params: Params,
    post: &dyn Fn(&mut Engine, Data, u64) -> Posted,
) -> Result<Reply> {
    let (datatype, task) = (params.datatype().unwrap_or(BYTES), Task::bare(role));
    match datatype::class(datatype) {
        UCP_DATATYPE_IOV => {
            let data = Data::Scattered(datatype::iov_list(buffer.0, count)?, params.memory());
            submit(worker, task, params, |engine, cookie| {
                post(engine, data, cookie)
            })
        }
        UCP_DATATYPE_GENERIC => {
            generic::transfer(worker, role, (buffer, count), (datatype, params), post)
        }
        UCP_DATATYPE_CONTIG => Err(invalid(format!("{count} elements do not fit in memory"))),
        _ => Err(invalid(format!(
            "this operation does not take datatype {datatype:#x}"
        ))),
    }
}

/// Starts an operation. `post` must give the engine the cookie that it gets.
#[inline(always)]
pub fn submit(
    worker: &Worker,
    task: Task,
    params: Params,
    post: impl FnOnce(&mut Engine, u64) -> Posted,
) -> Result<Reply> {
    let _lock = worker.lock();
    let header = match params.request() {
        Some(external) => Header::of(external),
        None => worker.pool.spare()?,
    };
    let posted = post(&mut worker.engine(), header as u64);
    // Made in each arm, or the common ones would write it to memory for the sake of the rare.
    let start = || Start {
        worker,
        header,
        task,
        params,
    };
    // Programs poll their own storage for a receive, whatever its call returned.
    let needs_request = match task.role.kind {
        Kind::Outbound(Operation::Tag) => UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        _ => UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_REQUEST,
    };
    Ok(match posted {
        Posted::Done(outcome) if !params.has(needs_request) => {
            // SAFETY: the task ran in this header, and no request will end it again.
            let code = unsafe { task.end(worker, header, &outcome) };
            start().report(outcome.word, outcome.len);
            code.into()
        }
        Posted::Done(outcome) => start().complete_request(outcome),
        Posted::Pending(id) if params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) => start().force(id),
        Posted::Pending(id) => {
            start().fill_request(Some(id), true);
            Reply(Header::handle(header))
        }
    })
}

/// An operation that the engine has just taken, with the worker's lock still held.
#[derive(Clone, Copy)]
struct Start<'a> {
    worker: &'a Worker,
    header: *mut Header,
    task: Task,
    params: Params<'a>,
}

impl<'a> Start<'a> {
    #[inline(always)]
    fn fill_request(self, id: Option<RequestId>, with_callback: bool) -> &'a Request {
        let mut marks = self.task.marks();
        match self.params.has(UCP_OP_ATTR_FIELD_REQUEST) {
            true => marks |= Marks::EXTERNAL,
            false => self.worker.pool.take_spare(),
        }
        let call = self.params.callback().filter(|_| with_callback);
        // SAFETY: the header is the pool's spare or, by the contract, unused storage.
        unsafe {
            ptr::write(&raw mut (*self.header).task, self.task);
            Request::start(
                self.header,
                self.worker,
                (self.task.role.kind, marks),
                id,
                call,
            );
            &(*self.header).request
        }
    }

    /// Gives the results of an operation that has completed at once.
    #[inline(always)]
    fn report(self, sender_tag: u64, length: usize) {
        let info = || self.params.recv_info().filter(|info| !info.is_null());
        // SAFETY: by the contract, these places are writable, with the operation's type.
        unsafe {
            match self.task.role.kind {
                Kind::TagReceive if let Some(info) = info() => {
                    *info.cast() = ucp_tag_recv_info_t { sender_tag, length };
                }
                Kind::ActiveReceive if let Some(info) = info() => *info.cast() = length,
                _ if let Some(place) = self.task.role.length_place() => place.write(length),
                _ => {}
            }
        }
    }

    /// Completes at once into a request: the caller insists on one, or may poll its own.
    #[inline(never)]
    fn complete_request(self, outcome: Outcome) -> Reply {
        let wants_request = self.params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        self.report(outcome.word, outcome.len);
        let request = self.fill_request(None, wants_request);
        // SAFETY: the request is in progress, and the engine will not complete it.
        unsafe { Request::complete(self.header as u64, outcome) };
        if wants_request {
            Reply(Header::handle(self.header))
        } else {
            request.status().into()
        }
    }

    /// Ends an operation that may not stay pending: takes it back or, if that is too late, sees
    /// it through.
    #[cold]
    #[inline(never)]
    fn force(self, id: RequestId) -> Reply {
        if matches!(self.task.role.kind, Kind::TagReceive | Kind::ActiveReceive) {
            // These were given their message: canceling would lose it, and its sender may be idle.
            self.fill_request(Some(id), true);
            return Reply(Header::handle(self.header));
        }
        let request = self.fill_request(Some(id), false);
        // The caller retries what is refused, so what the peer may act on must not be.
        if !self.worker.engine().may_take_effect(id) {
            crate::request::cancel(self.worker, self.header, id);
        }
        if request.status() == Code::IN_PROGRESS && !self.worker.can_block() {
            return Reply(Header::handle(self.header));
        }
        let (code, info) = self.worker.wait_for(request);
        request.release();
        self.report(info.sender_tag, info.length);
        let has_bytes = self.task.role.kind == Kind::StreamReceive && info.length != 0;
        match code.0 {
            UCS_ERR_CANCELED if has_bytes => Code::OK.into(),
            UCS_ERR_CANCELED => Code(UCS_ERR_NO_RESOURCE).into(),
            _ => code.into(),
        }
    }
}
