//! Connecting by socket address.

use std::collections::VecDeque;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};

use ucs::slab::Key;
use ucs::{Error, Result, Status};

use super::handle::{Handle, Mode, Single};
use super::watch::{Topic, Watch};
use super::{Endpoint, Worker};
use crate::raw::{ConnectionRequest, ListenerId};

/// Takes connections at a socket address. Dropping it leaves those already accepted open.
pub struct Listener<M: Mode = Single> {
    handle: Handle<M>,
    id: ListenerId,
    backlog: Key,
    address: SocketAddr,
}

/// A client that waits for an answer. It can move to any thread, for any worker to
/// [accept](Worker::accept). Dropping it resets the client.
#[derive(Debug)]
pub struct Incoming(ConnectionRequest);

impl Incoming {
    /// Where the client connects from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.client_address()
    }
}

impl<M: Mode> Listener<M> {
    /// The address that it listens at, with the port that the system chose in place of 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next client, or [`Status::Closed`] if the worker was dropped.
    pub fn incoming(&self) -> Watch<'_, Result<Incoming, Status>, M> {
        let subject = [self.backlog.to_bits(), 0];
        Watch::new(
            &self.handle,
            Topic::Connections,
            subject,
            |_, state, [backlog, _]| {
                let client = state.backlogs[Key::from_bits(backlog)?].pop_front();
                state.engine().map(|_| client.map(Incoming)).transpose()
            },
        )
    }

    /// Turns a client down. Its endpoint fails with [`Status::Rejected`].
    pub fn reject(&self, client: Incoming) {
        let _ = self
            .handle
            .control(|state| state.engine().map(|engine| engine.reject(client.0)));
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        self.handle.control(|state| {
            state.backlogs.remove(self.backlog);
            if let Some(engine) = &mut state.engine {
                engine.unlisten(self.id);
            }
        });
    }
}

impl<M: Mode> fmt::Debug for Listener<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

fn resolve(address: impl ToSocketAddrs) -> Result<SocketAddr> {
    let cause = match address.to_socket_addrs().map(|mut found| found.next()) {
        Ok(Some(address)) => return Ok(address),
        Ok(None) => "it names no host".to_owned(),
        Err(cause) => cause.to_string(),
    };
    let message = format!("cannot resolve the socket address: {cause}; expected host:port");
    Err(Error::new(Status::InvalidAddress, message))
}

/// Connecting by socket address. A host name is looked up, which blocks, and its first address
/// is used.
impl<M: Mode> Worker<M> {
    /// Listens for clients that [`dial`](Self::dial). Anyone who can reach the port may try.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener<M>> {
        let address = resolve(address)?;
        self.0.control(|state| {
            let cookie = state.backlogs.next_key().to_bits();
            let (id, address) = state.engine()?.listen(address, cookie)?;
            Ok(Listener {
                handle: self.0.clone(),
                id,
                backlog: state.backlogs.insert(VecDeque::new()),
                address,
            })
        })
    }

    /// An endpoint to the listener at `address`. It can be used at once, and a
    /// [flush](Endpoint::flush) ends when the server has accepted or rejected it.
    ///
    /// The server never connects back, so the client may be behind NAT. On one host, the pair
    /// moves to shared memory.
    pub fn dial(&self, address: impl ToSocketAddrs) -> Result<Endpoint<M>> {
        let address = resolve(address)?;
        Endpoint::open(&self.0, |engine| engine.dial(address, None, None))
    }

    /// An endpoint to a client of any worker's listener.
    pub fn accept(&self, client: Incoming) -> Result<Endpoint<M>> {
        Endpoint::open(&self.0, |engine| engine.accept(client.0))
    }
}
