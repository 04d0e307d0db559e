//! An operation that is described but not started.

// The one place where buffers are lent to the engine.
#![allow(unsafe_code)]

use std::fmt;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use ucs::Status;

use super::buffer::{Buffer, Describe};
use super::endpoint::Endpoint;
use super::handle::{Handle, Mode, Single};
use super::hold::Hold;
use super::orphan::Aliased;
use super::request::{Completion, Pending, Request, Stage, completion};
use super::rma::{Block, RemoteKey};
use super::state::{Lists, State, failure};
use super::task::Ticket;
use super::watch::Topic;
use crate::raw::{
    ActiveFlags, Atomic, Close, Data, EndpointId, Engine, Held, Posted, PutOptions, SendOptions,
};

/// Which of the engine's calls to make. Inlining reduces the choice to that one call.
#[derive(Clone, Copy)]
pub(super) enum Call<'a> {
    Send(EndpointId, u64),
    SendSync(EndpointId, u64),
    Recv { tag: u64, mask: u64 },
    RecvClaimed(Held),
    SendActive(EndpointId, u16, &'a [u8], ActiveFlags),
    RecvActive(Held),
    StreamSend(EndpointId),
    StreamRecv(EndpointId),
    StreamRecvExact(EndpointId),
    Put(EndpointId, &'a RemoteKey, u64, PutOptions),
    Get(EndpointId, &'a RemoteKey, u64),
    PutList(EndpointId, &'a RemoteKey, &'a [Block], PutOptions),
    GetList(EndpointId, &'a RemoteKey, &'a [Block]),
    Atomic(EndpointId, &'a RemoteKey, u64, Atomic),
    Flush(EndpointId),
    FlushAll,
    Close(EndpointId),
}

impl Call<'_> {
    /// # Safety
    /// `data` and `lists` must stay as they are until the request completes, and `data` must be
    /// writable if the call receives.
    #[inline(always)]
    unsafe fn post(
        self,
        engine: &mut Engine,
        data: Data,
        lists: &mut Lists,
        hints: SendOptions,
        cookie: u64,
    ) -> Result<Posted, Status> {
        // SAFETY: the caller's promise is what each of these asks for.
        Ok(unsafe {
            match self {
                Self::Send(to, tag) => engine.tag_send_with(to, tag, data, hints, cookie),
                Self::SendSync(to, tag) => engine.tag_send_sync(to, tag, data, cookie),
                Self::Recv { tag, mask } => engine.tag_recv(tag, mask, data, cookie),
                Self::RecvClaimed(held) => engine.tag_recv_probed(held, data, cookie),
                Self::SendActive(to, id, header, flags) => {
                    engine.active_send(to, id, header, data, flags, cookie)
                }
                Self::RecvActive(held) => engine.active_recv(held, data, cookie),
                Self::StreamSend(to) => engine.stream_send(to, data, cookie),
                Self::StreamRecv(from) => engine.stream_recv(from, data, 1, cookie),
                Self::StreamRecvExact(from) => {
                    let len = match data {
                        Data::Contiguous(range, _) => range.len,
                        Data::Scattered(pieces, _) => pieces.as_ref().iter().map(|p| p.len).sum(),
                        Data::Packed(mut packer) => packer.as_mut().packed_len(),
                    };
                    engine.stream_recv(from, data, len.max(1), cookie)
                }
                Self::Put(to, key, offset, options) => {
                    engine.put(to, data, key.address(offset)?, &key.0, options, cookie)
                }
                Self::Get(from, key, offset) => {
                    engine.get(from, data, key.address(offset)?, &key.0, cookie)
                }
                Self::PutList(to, key, blocks, options) => {
                    let memory = key.resolve(blocks, data, &mut lists.blocks)?;
                    let blocks = NonNull::from(&lists.blocks[..]);
                    engine.put_list(to, blocks, memory, &key.0, options, cookie)
                }
                Self::GetList(from, key, blocks) => {
                    let memory = key.resolve(blocks, data, &mut lists.blocks)?;
                    let blocks = NonNull::from(&lists.blocks[..]);
                    engine.get_list(from, blocks, memory, &key.0, cookie)
                }
                Self::Atomic(to, key, offset, atomic) => {
                    engine.atomic(to, atomic, key.address(offset)?, &key.0, cookie)
                }
                Self::Flush(endpoint) => engine.flush(endpoint, cookie),
                Self::FlushAll => engine.flush_all(cookie),
                Self::Close(endpoint) => engine.close(endpoint, Close::Graceful, cookie),
            }
        })
    }
}

enum Origin<'a, M: Mode> {
    Worker(&'a Handle<M>),
    Endpoint(&'a Endpoint<M>),
    /// The message to receive, which is discarded if the operation never starts.
    Message(Hold<M>),
}

#[derive(Clone, Copy)]
enum Limit {
    After(Duration),
    At(Instant),
}

/// A send, receive, put, get, atomic operation, flush or close that has not started.
///
/// | To start it | The buffer is | You get |
/// |---|---|---|
/// | [`.blocking()`](Self::blocking) | borrowed or owned | its result |
/// | [`.start()`](Self::start) | owned | a [`Request`] |
/// | `.await` | owned | its result and the buffer |
///
/// Operations are ordered by when they start, not by when they were described.
#[must_use = "this does nothing until it starts: call `blocking` or `start`, or `.await` it"]
pub struct Operation<'a, B = (), M: Mode = Single> {
    origin: Origin<'a, M>,
    call: Call<'a>,
    buffer: Aliased<B>,
    limit: Option<Limit>,
}

impl<'a, B: Buffer, M: Mode> Operation<'a, B, M> {
    /// A call that writes its buffer must be given a [`BufferMut`](super::BufferMut).
    #[inline(always)]
    pub(super) fn new(handle: &'a Handle<M>, call: Call<'a>, buffer: B) -> Self {
        Self {
            origin: Origin::Worker(handle),
            call,
            buffer: Aliased::new(buffer),
            limit: None,
        }
    }

    #[inline(always)]
    pub(super) fn on(endpoint: &'a Endpoint<M>, call: Call<'a>, buffer: B) -> Self {
        Self {
            origin: Origin::Endpoint(endpoint),
            call,
            buffer: Aliased::new(buffer),
            limit: None,
        }
    }

    #[inline(always)]
    pub(super) fn receiving(hold: Hold<M>, call: fn(Held) -> Call<'a>, buffer: B) -> Self {
        Self {
            call: call(hold.held.expect("only a receive takes the message")),
            origin: Origin::Message(hold),
            buffer: Aliased::new(buffer),
            limit: None,
        }
    }

    /// Sets a [`deadline`](Self::deadline) this long after the start.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limit = Some(Limit::After(timeout));
        self
    }

    /// Cancels the operation, with [`Status::TimedOut`], if it is not over by then. A receive
    /// that is in mid-message loses that message.
    #[inline]
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.limit = Some(Limit::At(deadline));
        self
    }

    /// Runs the operation to its end, making progress meanwhile: it spins briefly, then yields,
    /// then sleeps.
    #[inline(always)]
    pub fn blocking(mut self) -> Completion {
        // SAFETY: `drain` outlasts the request, and `self` outlasts `drain`.
        let outcome = match unsafe { self.post(SendOptions { awaited: true }) } {
            Stage::Over(outcome) => outcome,
            Stage::Pending(pending) => pending.drain(),
        };
        completion(outcome, ())
    }

    /// Starts the operation. It advances whenever the worker makes progress.
    #[inline(always)]
    pub fn start(mut self) -> Request<B, M>
    where
        B: Send + 'static,
    {
        // SAFETY: the request keeps the buffer out of reach until the end, or leaks it.
        let stage = unsafe { self.post(SendOptions::default()) };
        Request::new(stage, self.buffer)
    }

    /// # Safety
    /// The buffer may move, but must be neither used nor dropped until the request is over.
    #[inline(always)]
    unsafe fn post(&mut self, hints: SendOptions) -> Stage<M> {
        let (handle, endpoint, held) = match &mut self.origin {
            Origin::Worker(handle) => (*handle, None, None),
            Origin::Endpoint(endpoint) => (&endpoint.handle, Some(*endpoint), None),
            Origin::Message(hold) => (&hold.handle, None, Some(&mut hold.held)),
        };
        let (call, limit, buffer) = (self.call, self.limit, self.buffer.get_mut());
        let stage = handle.with(
            #[inline(always)]
            |state| {
                let engine = state.engine.as_mut().ok_or(Status::Closed)?;
                endpoint.map_or(Ok(()), |endpoint| endpoint.check_open(engine))?;
                let data = Describe::data(buffer, &mut state.lists.pieces)?;
                let slot = state.slots.next();
                let guard = AbortOnUnwind;
                // SAFETY: the caller vouches for the buffer, and the lists are set aside below.
                let posted =
                    unsafe { call.post(engine, data, &mut state.lists, hints, slot as u64) };
                std::mem::forget(guard);
                let posted = posted?;
                if let Some(held) = held {
                    *held = None;
                }
                if let Call::Close(_) = call {
                    state.wake_watchers(Topic::Connections);
                    state.rouse();
                }
                let id = match posted {
                    Posted::Done(outcome) => return Ok(Stage::Over(outcome)),
                    Posted::Pending(id) => id,
                };
                let listed = matches!(data, Data::Scattered(..))
                    || matches!(call, Call::PutList(..) | Call::GetList(..));
                state.slots.occupy();
                if listed {
                    state.slots[slot].lists = Some(state.lend_lists());
                }
                if let Some(limit) = limit {
                    state.limit(id, limit);
                }
                Ok(Stage::Pending(Pending {
                    handle: handle.clone(),
                    slot,
                    id,
                    ticket: Ticket::default(),
                }))
            },
        );
        stage.unwrap_or_else(|status| Stage::Over(failure(status)))
    }
}

/// A panic in the engine would free a buffer that nothing has taken back from it.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

impl<M: Mode> State<M> {
    fn limit(&mut self, request: crate::raw::RequestId, limit: Limit) {
        let deadline = match limit {
            Limit::After(timeout) => Instant::now().checked_add(timeout),
            Limit::At(deadline) => Some(deadline),
        };
        if let (Some(deadline), Some(engine)) = (deadline, &mut self.engine) {
            engine.set_deadline(request, deadline);
        }
    }

    /// Has any sleeper make progress, without running the user's wakers here.
    fn rouse(&mut self) {
        self.news += 1;
        if let (true, Some(engine)) = (self.armed, &self.engine) {
            engine.waker().wake();
        }
    }
}

impl<B: Buffer + Send + 'static, M: Mode> IntoFuture for Operation<'_, B, M> {
    type Output = Completion<B>;
    type IntoFuture = Request<B, M>;

    #[inline(always)]
    fn into_future(self) -> Request<B, M> {
        self.start()
    }
}

impl<B, M: Mode> fmt::Debug for Operation<'_, B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}
