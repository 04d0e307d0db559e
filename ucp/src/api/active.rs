//! Active messages: those that a handler receives, with no matching.

// Shows the bytes that the engine holds as slices.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::{fmt, mem, ptr, slice};

use super::handle::{Handle, Mode, Multi, Single};
use super::hold::Hold;
use super::operation::{Call, Operation};
use super::state::State;
use super::{Buffer, BufferMut, Endpoint, Worker};
use crate::raw::{self, ActiveFlags, EndpointId, Held, Iov};

/// When an active message's payload travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// Whichever is faster at its size. A receiver that is far behind gets a rendezvous.
    #[default]
    Auto,
    /// With the header.
    Eager,
    /// When the receiver [asks for it](ActiveMessage::recv).
    Rendezvous,
}

/// An active message that arrived. Keep it as long as you like; dropping it discards it.
pub struct ActiveMessage<M: Mode = Single> {
    hold: Hold<M>,
    parts: Parts,
}

#[derive(Clone, Copy)]
struct Parts {
    from: EndpointId,
    header: Iov,
    payload: Iov,
    rendezvous: bool,
}

impl<M: Mode> ActiveMessage<M> {
    #[inline]
    fn bytes(&self, range: Iov) -> &[u8] {
        if range.len == 0 {
            return &[];
        }
        // SAFETY: a held message's bytes are private to this process, and stay as they are until
        // the hold ends.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(range.address), range.len) }
    }

    /// The sender's header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.bytes(self.parts.header)
    }

    /// The payload, unless it is still with the sender.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        (!self.parts.rendezvous).then(|| self.bytes(self.parts.payload))
    }

    /// The payload's length, wherever it is.
    #[inline]
    pub fn payload_len(&self) -> usize {
        self.parts.payload.len
    }

    /// The endpoint that leads back to the sender. Dropping it closes nothing.
    #[inline]
    pub fn sender(&self) -> Endpoint<M> {
        Endpoint::visiting(&self.hold.handle, self.parts.from)
    }

    /// Moves the payload, wherever it is, into `buffer`.
    #[inline]
    pub fn recv<B: BufferMut>(self, buffer: B) -> Operation<'static, B, M> {
        Operation::receiving(self.hold, Call::RecvActive, buffer)
    }
}

impl<M: Mode> fmt::Debug for ActiveMessage<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveMessage")
            .field("header_len", &self.parts.header.len)
            .field("payload_len", &self.parts.payload.len)
            .field("rendezvous", &self.parts.rendezvous)
            .finish()
    }
}

/// Active messages. Those from one endpoint are handled in the order that they were started.
impl<M: Mode> Endpoint<M> {
    /// Sends a message to the peer's handler for `id`. The header, of up to 8,000 bytes, is
    /// copied when the operation starts.
    #[inline(always)]
    pub fn send_active<'a, B: Buffer>(
        &'a self,
        id: u16,
        header: &'a [u8],
        payload: B,
    ) -> Operation<'a, B, M> {
        self.send_active_as(id, header, payload, Delivery::Auto)
    }

    /// Like [`send_active`](Self::send_active), with a say in when the payload travels.
    #[inline(always)]
    pub fn send_active_as<'a, B: Buffer>(
        &'a self,
        id: u16,
        header: &'a [u8],
        payload: B,
        delivery: Delivery,
    ) -> Operation<'a, B, M> {
        let flags = match delivery {
            Delivery::Auto => ActiveFlags::empty(),
            Delivery::Eager => ActiveFlags::EAGER,
            Delivery::Rendezvous => ActiveFlags::RENDEZVOUS,
        };
        // A handler written in C is told the sender only if this is set.
        let flags = flags | ActiveFlags::REPLY;
        self.operation(Call::SendActive(self.id, id, header, flags), payload)
    }
}

/// Active messages.
impl Worker {
    /// Has `handler` receive the active messages for `id`, in place of any earlier one. Messages
    /// that have no handler are discarded.
    ///
    /// Handlers run during progress, one at a time. They may do anything with the worker, even
    /// block, but no other handler runs meanwhile. A panic in one passes to whatever made the
    /// progress, and leaves the worker usable.
    pub fn on_active(&self, id: u16, handler: impl FnMut(&Self, ActiveMessage) + 'static) {
        self.set_handler(id, Some(Box::new(handler)));
    }
}

/// Active messages.
impl Worker<Multi> {
    /// The same as for a [`Single`] worker. The handler runs on whichever thread makes progress,
    /// without the worker's lock.
    pub fn on_active(
        &self,
        id: u16,
        handler: impl FnMut(&Self, ActiveMessage<Multi>) + Send + 'static,
    ) {
        self.set_handler(id, Some(Box::new(handler)));
    }
}

/// Active messages.
impl<M: Mode> Worker<M> {
    /// Drops the handler for `id`.
    pub fn remove_handler(&self, id: u16) {
        self.set_handler(id, None);
    }

    fn set_handler(&self, id: u16, handler: Option<Handler<M>>) {
        let unneeded = self.0.with(|state| {
            let Some(engine) = &mut state.engine else {
                return handler;
            };
            engine.active_hold(id, handler.is_some());
            state.handlers.replace(id, handler)
        });
        drop(unneeded);
    }
}

type Handler<M> = Box<dyn FnMut(&Worker<M>, ActiveMessage<M>)>;

pub(super) struct Handlers<M: Mode> {
    by_id: Vec<Option<Handler<M>>>,
    queue: VecDeque<(u16, Held, Parts)>,
    /// Whether some call is working through the queue.
    dispatching: bool,
    /// The id whose handler is out of the table, running, and is to go back.
    lent: Option<u16>,
    warned: bool,
}

impl<M: Mode> Handlers<M> {
    pub fn new() -> Self {
        Self {
            by_id: Vec::new(),
            queue: VecDeque::new(),
            dispatching: false,
            lent: None,
            warned: false,
        }
    }

    pub fn clear(&mut self) -> Vec<Option<Handler<M>>> {
        self.lent = None;
        self.queue.clear();
        mem::take(&mut self.by_id)
    }

    fn replace(&mut self, id: u16, handler: Option<Handler<M>>) -> Option<Handler<M>> {
        self.lent.take_if(|lent| *lent == id);
        let index = usize::from(id);
        if index >= self.by_id.len() {
            self.by_id.resize_with(index + 1, || None);
        }
        mem::replace(&mut self.by_id[index], handler)
    }

    /// Puts back the handler that ran, unless it was replaced meanwhile.
    #[inline]
    fn restore(&mut self, running: &mut Option<Handler<M>>) {
        if let Some(id) = self.lent.take() {
            mem::swap(&mut self.by_id[usize::from(id)], running);
        }
    }
}

impl<M: Mode> State<M> {
    #[inline(always)]
    pub fn queue_message(&mut self, message: raw::ActiveMessage) {
        // The engine holds every message whose id has a handler.
        let Some(held) = message.held else {
            return self.discard(message.id, None);
        };
        let parts = Parts {
            from: message.from,
            header: message.header,
            payload: message.payload,
            rendezvous: message.rendezvous,
        };
        self.handlers.queue.push_back((message.id, held, parts));
        self.due.handlers = !self.handlers.dispatching;
    }

    #[cold]
    fn discard(&mut self, id: u16, held: Option<Held>) {
        if !mem::replace(&mut self.handlers.warned, true) {
            ucs::warn!("discarded an active message: no handler is set for id {id}");
        }
        if let (Some(held), Some(engine)) = (held, &mut self.engine) {
            engine.release(held, Ok(()));
        }
    }

    /// Takes the next message, and moves its handler to `running`, which must be empty.
    #[inline(always)]
    fn next_message(
        &mut self,
        handle: &Handle<M>,
        running: &mut Option<Handler<M>>,
    ) -> Option<ActiveMessage<M>> {
        while let Some((id, held, parts)) = self.handlers.queue.pop_front() {
            let Some(handler @ Some(_)) = self.handlers.by_id.get_mut(usize::from(id)) else {
                self.discard(id, Some(held));
                continue;
            };
            mem::swap(handler, running);
            self.handlers.lent = Some(id);
            let hold = Hold::new(handle, held);
            return Some(ActiveMessage { hold, parts });
        }
        None
    }
}

/// Ends a dispatch, even if a handler panics.
struct Dispatch<'a, M: Mode> {
    handle: &'a Handle<M>,
    running: Option<Handler<M>>,
}

impl<M: Mode> Drop for Dispatch<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        let due = self.handle.with(|state| {
            state.handlers.restore(&mut self.running);
            state.handlers.dispatching = false;
            // Other threads may have queued messages since the queue was seen empty, or have gone
            // to sleep waiting for what the handlers did.
            state.due.handlers = !state.handlers.queue.is_empty();
            state.news += 1;
            state.disturb();
            state.due
        });
        if due.wakers {
            self.handle.notify();
        }
    }
}

impl<M: Mode> Handle<M> {
    /// Hands queued messages to their handlers, unless another call is doing so. Returns how many.
    pub fn dispatch(&self) -> usize {
        let taken = self.with(|state| {
            state.due.handlers = false;
            mem::replace(&mut state.handlers.dispatching, true)
        });
        if taken {
            return 0;
        }
        let (handle, running) = (self, None);
        let mut dispatch = Dispatch { handle, running };
        let running = &mut dispatch.running;
        let mut count = 0;
        while let Some(message) = self.with(
            #[inline(always)]
            |state| state.next_message(self, running),
        ) && let Some(handler) = running
        {
            handler(self.as_worker(), message);
            self.with(|state| state.handlers.restore(running));
            // One that was replaced is still here.
            *running = None;
            count += 1;
        }
        count
    }
}
