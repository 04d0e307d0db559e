//! The calls that take a caller's buffer.
//!
//! # Safety
//! They share one contract. The buffer, and any list or packer that describes it, must be valid
//! and left alone until the operation completes or the engine is dropped. An operation that
//! receives needs it writable.

// Turns callers' addresses into cursors.
#![allow(unsafe_code, clippy::missing_safety_doc)]

use std::ptr::NonNull;

use ucs::{Status, mpool::BufferPool, slab::Key};
use uct::{Block, MemoryType, Message, Sent};

use super::active::{self, MAX_ACTIVE_HEADER};
use super::cursor::{Cursor, Spot};
use super::direct::Direction;
use super::matcher::Pattern;
use super::request::{Outbound, Request, Verb};
use super::wire::id;
use super::{
    ActiveFlags, Context, Data, EndpointId, Engine, Held, Iov, Posted, PutOptions, RemoteKey,
    RequestId, SendOptions, Way,
};

impl Engine {
    /// Sends a tagged message.
    #[inline(always)]
    pub unsafe fn tag_send(&mut self, to: EndpointId, tag: u64, data: Data, cookie: u64) -> Posted {
        // SAFETY: the module's contract.
        unsafe { self.tag_send_with(to, tag, data, SendOptions::default(), cookie) }
    }

    /// The same with hints.
    #[inline(always)]
    pub unsafe fn tag_send_with(
        &mut self,
        to: EndpointId,
        tag: u64,
        data: Data,
        options: SendOptions,
        cookie: u64,
    ) -> Posted {
        // SAFETY: the module's contract.
        let mut cursor = unsafe { Cursor::new(&self.core.context, data) };
        if let Some(bytes) = cursor.whole() {
            if self.has_row() && self.tag_send_at_once(to, tag, bytes, Way::InRow) {
                return Ok(()).into();
            }
            self.end_row();
            if self.tag_send_at_once(to, tag, bytes, Way::Alone) {
                return Ok(()).into();
            }
            if let Some(sent) = self.tag_send_now(to, tag, bytes) {
                return self.short_sent(to.0, sent, cookie);
            }
        }
        let send = Outbound {
            is_awaited: options.awaited,
            ..Outbound::new(tag, None, false)
        };
        self.post_send(to.0, send, &[], cursor.moved(), cookie)
    }

    /// Sends a tagged message if that takes no decision, and returns whether it did.
    #[inline(always)]
    pub fn tag_send_at_once(&mut self, to: EndpointId, tag: u64, bytes: &[u8], way: Way) -> bool {
        let (id, word) = (id::TAG, tag);
        self.send_at_once(to.0, Message { id, word, bytes }, way)
    }

    /// The same for an active message that has no header.
    #[inline(always)]
    pub fn active_send_at_once(
        &mut self,
        to: EndpointId,
        id: u16,
        bytes: &[u8],
        flags: ActiveFlags,
        way: Way,
    ) -> bool {
        let (id, word) = (id::ACTIVE, active::word(id, flags, 0));
        !flags.contains(ActiveFlags::RENDEZVOUS)
            && self.send_at_once(to.0, Message { id, word, bytes }, way)
    }

    /// Sends a tagged message if it can go straight from the call. One that is queued needs
    /// [`await_drain`](Self::await_drain) next.
    #[inline(always)]
    pub fn tag_send_now(&mut self, to: EndpointId, tag: u64, bytes: &[u8]) -> Option<Sent> {
        self.send_short(to.0, id::TAG, tag, [&[], bytes])
    }

    /// The same for bytes of a stream, if there are any.
    #[inline(always)]
    pub fn stream_send_now(&mut self, to: EndpointId, bytes: &[u8]) -> Option<Sent> {
        let len = (!bytes.is_empty()).then_some(bytes.len() as u64)?;
        self.send_short(to.0, id::STREAM, len, [&[], bytes])
    }

    /// The same for an active message.
    #[inline(always)]
    pub fn active_send_now(
        &mut self,
        to: EndpointId,
        id: u16,
        [header, bytes]: [&[u8]; 2],
        flags: ActiveFlags,
    ) -> Option<Sent> {
        if header.len() > MAX_ACTIVE_HEADER || flags.contains(ActiveFlags::RENDEZVOUS) {
            return None;
        }
        let word = active::word(id, flags, header.len());
        self.send_short(to.0, id::ACTIVE, word, [header, bytes])
    }

    /// Sends a tagged message, and completes only once it has been matched.
    #[inline(always)]
    pub unsafe fn tag_send_sync(
        &mut self,
        to: EndpointId,
        tag: u64,
        data: Data,
        cookie: u64,
    ) -> Posted {
        // SAFETY: the module's contract.
        let cursor = unsafe { Cursor::new(&self.core.context, data) };
        self.post_sync_send(to.0, tag, cursor, cookie)
    }

    /// Receives the oldest message whose tag equals `tag` in the bits of `mask`.
    #[inline(always)]
    pub unsafe fn tag_recv(&mut self, tag: u64, mask: u64, data: Data, cookie: u64) -> Posted {
        // SAFETY: the module's contract.
        let cursor = unsafe { Cursor::new(&self.core.context, data) };
        let pattern = Pattern::new(tag, mask);
        let Some(key) = (cursor.spot()).and_then(|spot| self.shelve(pattern, spot, cookie)) else {
            return self.post_receive(pattern, cursor.moved(), cookie);
        };
        self.expect();
        Posted::Pending(RequestId(key))
    }

    /// The same for a range of host memory, if it can simply be posted. If it is
    /// [alone](Self::awaits_one), [`expect`](Self::expect) should follow.
    #[inline(always)]
    pub unsafe fn tag_recv_later(
        &mut self,
        tag: u64,
        mask: u64,
        range: Iov,
        cookie: u64,
    ) -> Option<RequestId> {
        // SAFETY: the module's contract.
        let spot = unsafe { Spot::new(range) };
        (self.shelve(Pattern::new(tag, mask), spot, cookie)).map(RequestId)
    }

    /// Receives a message that a probe removed.
    pub unsafe fn tag_recv_probed(&mut self, message: Held, data: Data, cookie: u64) -> Posted {
        if self.core.claimed(message).is_none() {
            return Err(Status::InvalidParam).into();
        }
        // SAFETY: the module's contract.
        let cursor = unsafe { Cursor::new(&self.core.context, data) };
        self.receive_held(message.0, None, cursor, cookie)
    }

    /// Sends an active message. The header is copied if need be.
    #[inline(always)]
    pub unsafe fn active_send(
        &mut self,
        to: EndpointId,
        id: u16,
        header: &[u8],
        data: Data,
        flags: ActiveFlags,
        cookie: u64,
    ) -> Posted {
        if header.len() > MAX_ACTIVE_HEADER {
            return Err(Status::ExceedsLimit).into();
        }
        // SAFETY: the module's contract.
        let mut cursor = unsafe { Cursor::new(&self.core.context, data) };
        if let Some(bytes) = cursor.whole()
            && let Some(sent) = self.active_send_now(to, id, [header, bytes], flags)
        {
            return self.short_sent(to.0, sent, cookie);
        }
        let send = Outbound::new(active::word(id, flags, header.len()), Some(flags), false);
        self.post_send(to.0, send, header, cursor.moved(), cookie)
    }

    /// Moves a held active message's payload into `data`, and releases the message.
    pub unsafe fn active_recv(&mut self, message: Held, data: Data, cookie: u64) -> Posted {
        // SAFETY: the module's contract.
        unsafe { self.tag_recv_probed(message, data, cookie) }
    }

    /// Appends bytes to the endpoint's stream.
    #[inline(always)]
    pub unsafe fn stream_send(&mut self, to: EndpointId, data: Data, cookie: u64) -> Posted {
        // SAFETY: the module's contract.
        let cursor = unsafe { Cursor::new(&self.core.context, data) };
        self.post_stream_send(to.0, cursor, cookie)
    }

    /// Receives a non-zero multiple of `granule` bytes; the buffer's length waits for all of it.
    /// At the stream's end it fails with [`Status::ConnectionReset`], and the bytes so far.
    #[inline(always)]
    pub unsafe fn stream_recv(
        &mut self,
        from: EndpointId,
        data: Data,
        granule: usize,
        cookie: u64,
    ) -> Posted {
        // SAFETY: the module's contract.
        let cursor = unsafe { Cursor::new(&self.core.context, data) };
        self.post_stream_receive(from.0, cursor, granule, cookie)
    }

    /// Writes a range of host memory to a mapped region, if that takes no decision and succeeds.
    /// Returns whether it did. It cannot panic.
    #[inline(always)]
    pub unsafe fn put_at_once(
        &self,
        to: EndpointId,
        range: Iov,
        remote: u64,
        key: &RemoteKey,
    ) -> bool {
        // SAFETY: the module's contract.
        self.copy_at_once(
            to.0,
            Direction::Put,
            unsafe { Spot::new(range) },
            remote,
            key,
        )
    }

    /// The same for a read.
    #[inline(always)]
    pub unsafe fn get_at_once(
        &self,
        from: EndpointId,
        range: Iov,
        remote: u64,
        key: &RemoteKey,
    ) -> bool {
        // SAFETY: the module's contract.
        self.copy_at_once(
            from.0,
            Direction::Get,
            unsafe { Spot::new(range) },
            remote,
            key,
        )
    }

    /// Writes to a peer's region.
    #[inline(always)]
    pub unsafe fn put(
        &mut self,
        to: EndpointId,
        data: Data,
        remote: u64,
        key: &RemoteKey,
        options: PutOptions,
        cookie: u64,
    ) -> Posted {
        // SAFETY: the module's contract.
        let cursor = unsafe { Cursor::new(&self.core.context, data) };
        self.transfer(to.0, Verb::Put(options), cursor, remote, key, cookie)
    }

    /// Reads from a peer's region.
    #[inline(always)]
    pub unsafe fn get(
        &mut self,
        from: EndpointId,
        data: Data,
        remote: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Posted {
        // SAFETY: the module's contract.
        let cursor = unsafe { Cursor::new(&self.core.context, data) };
        self.transfer(from.0, Verb::Get, cursor, remote, key, cookie)
    }

    /// Writes many blocks as one request. If any is out of range, none is touched.
    pub unsafe fn put_list(
        &mut self,
        to: EndpointId,
        blocks: NonNull<[Block]>,
        memory: Option<MemoryType>,
        key: &RemoteKey,
        options: PutOptions,
        cookie: u64,
    ) -> Posted {
        // SAFETY: the module's contract.
        let cursor = unsafe { Cursor::over(&self.core.context, blocks, memory) };
        self.access(to.0, Verb::Put(options), cursor, 0, key, cookie)
    }

    /// Reads many blocks as one request. If any is out of range, none is touched.
    pub unsafe fn get_list(
        &mut self,
        from: EndpointId,
        blocks: NonNull<[Block]>,
        memory: Option<MemoryType>,
        key: &RemoteKey,
        cookie: u64,
    ) -> Posted {
        // SAFETY: the module's contract.
        let cursor = unsafe { Cursor::over(&self.core.context, blocks, memory) };
        self.access(from.0, Verb::Get, cursor, 0, key, cookie)
    }
}

impl Held {
    /// The handle of a held payload or stream chunk.
    ///
    /// # Safety
    /// `address` must be that payload's, and the payload must not have been released.
    pub unsafe fn from_payload(address: usize) -> Option<Self> {
        // SAFETY: `Message::expose` stored the handle just ahead of the payload.
        Key::from_bits(unsafe { (address as *const u64).sub(1).read_unaligned() }).map(Self)
    }
}

impl Request {
    /// Frees the caller's buffer, by going on from a copy of what is left of it.
    pub fn copy_rest(&mut self, context: &Context, pool: &mut BufferPool) -> Result<(), Status> {
        let copy = self.owned.insert(pool.get(self.cursor.left())?);
        self.cursor.read(context, copy)?;
        // SAFETY: the copy's address is stable, and the request keeps it as long as the cursor.
        self.cursor =
            unsafe { Cursor::new(context, Data::host(copy.as_mut_ptr() as usize, copy.len())) };
        Ok(())
    }
}
