//! Workers, and the addresses by which they find each other.

use std::fmt;

use ucs::Result;

use super::alarm::Alarm;
use super::handle::{Handle, Mode, Multi, Single, Turn};
use super::operation::{Call, Operation};
use super::state::State;
use super::{Context, Endpoint};
use crate::raw::Engine;

/// What a peer needs in order to [connect](Worker::connect) to a worker.
///
/// Carry its bytes to the peer by any means. Whoever has them can reach the worker.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(Vec<u8>);

impl Address {
    /// Checks bytes that came from [`as_bytes`](Self::as_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Engine::id_of(bytes)?;
        Ok(Self(bytes.to_vec()))
    }

    /// The address in a versioned form that any host can read.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The bytes hold secrets, which logs should not.
        write!(f, "Address({:016x})", Engine::id_of(&self.0).unwrap_or(0))
    }
}

/// Sends, receives and matches messages. One for each thread is fastest.
///
/// A worker moves data only while it makes progress: in [`progress`](Self::progress), in a call
/// that blocks, or while one of its futures is polled.
///
/// Dropping it ends its connections, and cancels its requests; [flush](Self::flush) first.
#[repr(transparent)]
pub struct Worker<M: Mode = Single>(pub(super) Handle<M>);

impl Worker {
    /// A worker for this thread alone.
    pub fn new(context: &Context) -> Result<Self> {
        Self::open(context)
    }
}

impl Worker<Multi> {
    /// A worker that any threads may use: at once, or [in turns](Self::turn).
    pub fn multi(context: &Context) -> Result<Self> {
        Self::open(context)
    }

    /// Serializes the worker: waits for other threads to leave it, and keeps them out until the
    /// turn is dropped. Meanwhile this thread's operations take no lock.
    pub fn turn(&self) -> Turn<'_> {
        self.0.turn()
    }
}

impl<M: Mode> Worker<M> {
    fn open(context: &Context) -> Result<Self> {
        let engine = Engine::new(&context.0)?;
        let alarm = Alarm::new(&engine)?;
        Ok(Self(Handle::new(
            State::new(engine),
            alarm,
            context.clone(),
        )))
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        self.0.context()
    }

    /// Its address.
    pub fn address(&self) -> Address {
        let address = self
            .0
            .with(|state| state.engine().map(|engine| engine.address(false)));
        Address(address.unwrap_or_default())
    }

    /// An endpoint to the worker at `address`, which may be this one. It can be used at once.
    ///
    /// # Errors
    /// If no transport leads there. A peer that turns out to be gone fails the endpoint later.
    pub fn connect(&self, address: &Address) -> Result<Endpoint<M>> {
        Endpoint::open(&self.0, |engine| engine.connect(&address.0))
    }

    /// Does the work that is ready, and runs handlers. Never waits. Returns 0 if there was none.
    #[inline]
    pub fn progress(&self) -> usize {
        self.0.progress()
    }

    /// [Flushes](Endpoint::flush) every endpoint that has not failed.
    #[inline]
    pub fn flush(&self) -> Operation<'_, (), M> {
        Operation::new(&self.0, Call::FlushAll, ())
    }

    /// Makes the puts, gets and atomic operations started so far take effect before later ones
    /// on the same endpoint. Does not wait.
    #[inline]
    pub fn fence(&self) {
        let _ = self.0.with(|state| state.engine().map(Engine::fence));
    }
}

impl<M: Mode> Drop for Worker<M> {
    fn drop(&mut self) {
        let unneeded = self.0.with(|state| {
            state.shut_down();
            (state.handlers.clear(), state.tasks.watcher.take())
        });
        self.0.notify();
        // Handlers may hold endpoints and messages, which would keep the state alive for ever.
        drop(unneeded);
    }
}

impl<M: Mode> fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.address()).finish()
    }
}
