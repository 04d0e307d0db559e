//! A worker's connection to another, and its byte stream.

use std::fmt;
use std::net::SocketAddr;

use ucs::slab::Key;
use ucs::{Result, Status};

use super::handle::{Handle, Mode, Single};
use super::operation::{Call, Operation};
use super::slots::NO_COOKIE;
use super::watch::{Topic, Watch};
use super::{Buffer, BufferMut, Worker};
use crate::raw::{Close, EndpointId, EndpointInfo, Engine};

/// The engine's cookie for an endpoint counts its owners in steps of two. This bit asks for
/// failure events without owning.
const WATCHED: u64 = 1;
const OWNER: u64 = 2;

#[inline(always)]
fn check_open(engine: &Engine, id: EndpointId, owner: bool) -> Result<(), Status> {
    if owner && engine.cookie(id) < OWNER {
        Err(Status::Closed)
    } else {
        Ok(())
    }
}

/// A connection from one worker to another. Endpoints are equal if they name the same one.
///
/// Dropping the last clone of one that came from [`connect`](Worker::connect),
/// [`dial`](Worker::dial) or [`accept`](Worker::accept) closes it in the background, and what was
/// started on it carries on.
pub struct Endpoint<M: Mode = Single> {
    pub(super) handle: Handle<M>,
    pub(super) id: EndpointId,
    owner: bool,
}

impl<M: Mode> Endpoint<M> {
    pub(super) fn open(
        handle: &Handle<M>,
        open: impl FnOnce(&mut Engine) -> Result<EndpointId>,
    ) -> Result<Self> {
        let id = handle.control(|state| open(state.engine()?))?;
        Ok(Self::owning(handle, id))
    }

    fn owning(handle: &Handle<M>, id: EndpointId) -> Self {
        handle.with(|state| {
            if let Some(engine) = &mut state.engine {
                engine.set_cookie(id, engine.cookie(id) + OWNER);
            }
        });
        let (handle, owner) = (handle.clone(), true);
        Self { handle, id, owner }
    }

    /// An endpoint that neither keeps the connection open nor closes it.
    #[inline]
    pub(super) fn visiting(handle: &Handle<M>, id: EndpointId) -> Self {
        let (handle, owner) = (handle.clone(), false);
        Self { handle, id, owner }
    }

    #[inline(always)]
    pub(super) fn operation<'a, B: Buffer>(
        &'a self,
        call: Call<'a>,
        buffer: B,
    ) -> Operation<'a, B, M> {
        Operation::on(self, call, buffer)
    }

    /// The engine keeps a closed endpoint working for replies, until the peer has closed it too.
    #[inline(always)]
    pub(super) fn check_open(&self, engine: &Engine) -> Result<(), Status> {
        check_open(engine, self.id, self.owner)
    }

    /// Ends when the messages started so far have left this process, and the puts, gets and atomic
    /// operations have taken effect. Fails if the target refused any of those.
    #[inline]
    pub fn flush(&self) -> Operation<'_, (), M> {
        self.operation(Call::Flush(self.id), ())
    }

    /// Closes the connection once every send has completed and every put has landed.
    /// Later operations fail with [`Status::Closed`].
    pub fn close(&self) -> Operation<'_, (), M> {
        self.operation(Call::Close(self.id), ())
    }

    /// Closes the connection at once. Its requests end with [`Status::Canceled`], and the peer
    /// sees [`Status::ConnectionReset`].
    pub fn abort(&self) {
        self.handle.control(|state| {
            if let Some(engine) = &mut state.engine {
                let _ = engine.close(self.id, Close::Force, NO_COOKIE);
            }
            state.wake_watchers(Topic::Connections);
        });
    }

    /// Why the connection ended, once it has: this side closed it, or the peer died or aborted it.
    /// A peer's graceful close also ends a connection that was dialed. One that was made by
    /// worker address stays open the other way.
    ///
    /// Its requests fail by themselves, but a tagged receive belongs to no endpoint and does not.
    pub fn ended(&self) -> Watch<'_, Status, M> {
        let subject = [self.id.0.to_bits(), self.owner.into()];
        Watch::new(
            &self.handle,
            Topic::Connections,
            subject,
            |_, state, [id, owner]| {
                let id = EndpointId(Key::from_bits(id)?);
                let status = state.engine().and_then(|engine| {
                    check_open(engine, id, owner != 0).and(engine.status(id))?;
                    engine.set_cookie(id, engine.cookie(id) | WATCHED);
                    Ok(())
                });
                status.err()
            },
        )
    }

    fn info(&self) -> Option<EndpointInfo> {
        self.handle.with(|state| state.engine()?.info(self.id)).ok()
    }

    /// The names of the transports in use, such as `shm` and `cma`. The first carries messages.
    pub fn transports(&self) -> Vec<&'static str> {
        let lanes = self.info().into_iter().flat_map(|info| info.lanes);
        lanes.map(|(transport, _)| transport).collect()
    }

    /// The peer's socket address, if the endpoint was dialed or accepted.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.info()?.sockets.map(|(_, peer)| peer)
    }

    /// A table, for people, of the protocol chosen at each size, and why each faster transport
    /// was refused.
    pub fn explain(&self) -> String {
        let text = self
            .handle
            .with(|state| state.engine().map(|engine| engine.explain(self.id)));
        text.unwrap_or_else(|status| status.to_string())
    }
}

/// Streams: each endpoint carries one sequence of bytes each way, with no message boundaries.
impl<M: Mode> Endpoint<M> {
    /// Appends `bytes` to the stream.
    #[inline]
    pub fn stream_send<B: Buffer>(&self, bytes: B) -> Operation<'_, B, M> {
        self.operation(Call::StreamSend(self.id), bytes)
    }

    /// Reads what has arrived, and waits only for the first byte. At the end of the stream it
    /// fails with [`Status::ConnectionReset`].
    #[inline]
    pub fn stream_recv<B: BufferMut>(&self, buffer: B) -> Operation<'_, B, M> {
        self.operation(Call::StreamRecv(self.id), buffer)
    }

    /// Like [`stream_recv`](Self::stream_recv), but waits until `buffer` is full.
    #[inline]
    pub fn stream_recv_exact<B: BufferMut>(&self, buffer: B) -> Operation<'_, B, M> {
        self.operation(Call::StreamRecvExact(self.id), buffer)
    }
}

/// Streams.
impl<M: Mode> Worker<M> {
    /// One of this worker's own endpoints, whose stream got bytes since it was last returned.
    /// Dropping the result closes nothing.
    pub fn stream_ready(&self) -> Watch<'_, Endpoint<M>, M> {
        Watch::new(&self.0, Topic::Data, [0; 2], |handle, state, _| {
            let id = state.engine.as_mut()?.stream_poll()?;
            Some(Endpoint::visiting(handle, id))
        })
    }
}

impl<M: Mode> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        let (id, owner) = (self.id, self.owner);
        if owner {
            self.handle.with(|state| {
                // A closed endpoint has no owners, and a clone must not reopen it.
                if let Some(engine) = state.engine.as_mut().filter(|it| it.cookie(id) >= OWNER) {
                    engine.set_cookie(id, engine.cookie(id) + OWNER);
                }
            });
        }
        let handle = self.handle.clone();
        Self { handle, id, owner }
    }
}

impl<M: Mode> Drop for Endpoint<M> {
    #[inline]
    fn drop(&mut self) {
        if self.owner {
            self.disown();
        }
    }
}

impl<M: Mode> Endpoint<M> {
    fn disown(&self) {
        self.handle.control(|state| {
            let Some(engine) = &mut state.engine else {
                return;
            };
            // Closing clears the cookie, so the count may already be gone.
            match engine.cookie(self.id).checked_sub(OWNER) {
                Some(rest) if rest >= OWNER => engine.set_cookie(self.id, rest),
                Some(_) => {
                    let _ = engine.close(self.id, Close::Flush, NO_COOKIE);
                    state.wake_watchers(Topic::Connections);
                }
                None => {}
            }
        });
    }
}

impl<M: Mode> PartialEq for Endpoint<M> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && self.handle.same_worker(&other.handle)
    }
}

impl<M: Mode> Eq for Endpoint<M> {}

impl<M: Mode> std::hash::Hash for Endpoint<M> {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.id.hash(hasher);
    }
}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.id.0).finish()
    }
}
