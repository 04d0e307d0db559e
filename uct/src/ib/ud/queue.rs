//! The queue layer of datagrams: all that differs between plain verbs and a device's own format.

use std::sync::Arc;

use ucs::{Result, Status};

use crate::ib::brief::Brief;
use crate::ib::objects::Cq;
use crate::ib::path::Path;
use crate::ib::port::Port;
use crate::ib::queue::Shape;
use crate::ib::reliable::Lead;

/// The room for a routing header before every datagram that is received.
pub const GRH: usize = 40;

/// Names a port that a queue can send to, for as long as the queue lasts. They count up from 0.
pub type Destination = u32;

/// One datagram queue pair, with its completion queue and all its buffers.
pub trait Datagrams: Send + Sized + 'static {
    /// Seconds that posting a datagram takes.
    const OVERHEAD: f64;
    /// The layer's own settings.
    type Options: Clone + Send + Sync + 'static;

    /// Creates the queues, ready to send and receive but with no buffers. `shape.message` is the
    /// longest datagram, and `shape.completions` is ignored.
    fn open(port: &Arc<Port>, shape: Shape, options: &Self::Options) -> Result<Self>;

    /// Keeps `count` receives posted from now on, and as many buffers for sending, as far as the
    /// shape allows. After an error, as for want of locked memory, those that there are stay.
    fn reserve(&mut self, count: usize) -> Result<()>;

    /// The number of its queue pair.
    fn number(&self) -> u32;

    /// The same path gives the same result. A new one may block while a neighbour's address is
    /// resolved.
    fn destination(&mut self, path: &Path) -> Result<Destination>;

    /// Sends a copy of `parts` to the queue pair `number`. Returns false if the queue is full,
    /// which polling mends.
    fn send(&mut self, to: Destination, number: u32, parts: [&[u8]; 3]) -> bool;

    /// The same for a whole message. It may refuse more readily.
    #[inline(always)]
    fn send_brief(&mut self, to: Destination, number: u32, lead: Lead, payload: Brief<'_>) -> bool {
        self.send(to, number, [&lead, payload.bytes(), &[]])
    }

    /// Handles a bounded number of completions, and returns it. Datagrams come without their
    /// routing header, and may be empty. An error is final.
    fn poll(&mut self, handle: impl FnMut(&[u8])) -> Result<usize, Status>;

    /// The completion queue, for its channel's descriptor and events.
    fn cq(&self) -> &Cq;

    /// Makes the next completion raise an event. Returns false if some are there to poll already.
    fn arm(&mut self) -> bool;

    /// Whether everything is known to have left. If not, polling will make it so.
    fn flush(&mut self) -> bool;
}
