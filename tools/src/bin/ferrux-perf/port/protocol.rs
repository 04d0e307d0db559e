//! One engine, its endpoint and its buffers. Operations are counted, and not tracked one by one.

use std::ptr::{NonNull, with_exposed_provenance};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use ucp::raw::{
    self, ActiveFlags, ActiveMessage, Atomic, Block, Context, Data, EndpointId, Engine, Event, Iov,
    Outcome, Posted, PutOptions, RemoteKey,
};

use super::Buffers;
use crate::case::{Case, Operation};
use crate::control::{Alarm, Contact};
use crate::wait::{Patience, Wait};

const ACTIVE_ID: u16 = 1;
/// Signals carry their value in the tag, below this bit.
const SIGNAL: u64 = 1 << 63;
const LONGEST_SLEEP: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

// The cookies of requests.
const SEND: u64 = 0;
const RECV: u64 = 1;
const HEAR: u64 = 2;

/// Calls the engine, under its lock if it has one.
macro_rules! engine {
    ($port:ident.$method:ident($($argument:expr),*)) => {{
        let _guard = $port.lock.as_ref().map(Mutex::lock);
        $port.engine.$method($($argument),*)
    }};
}

/// What has happened since it was last reset.
#[derive(Debug, Default)]
pub struct Tally {
    /// Sends, puts, gets, atomics and flushes that have not completed.
    pub sending: u64,
    /// Receives that were asked for, and those that completed.
    pub expected: u64,
    pub received: u64,
    /// The tag of the message that was received last.
    pub last_tag: u64,
    /// The sum of the values that atomics fetched.
    pub fetched: u64,
    /// Active messages that arrived, and stream bytes that were taken.
    arrivals: usize,
    taken: usize,
}

struct Peer {
    endpoint: EndpointId,
    buffer: u64,
    key: RemoteKey,
    /// For each slot, the blocks of a list test.
    lists: Vec<Box<[Block]>>,
}

pub struct ProtocolPort {
    // First, so that it is dropped before all that its operations point to.
    engine: Engine,
    peer: Option<Peer>,
    buffers: Buffers,
    lock: Option<Mutex<()>>,
    header: Vec<u8>,
    case: Case,
    /// The length of each message that arrives.
    size: usize,
    alarm: Arc<Alarm>,
    heard: Option<u64>,
    pub tally: Tally,
}

fn connected(peer: &Option<Peer>) -> &Peer {
    peer.as_ref()
        .expect("a port is connected before it is used")
}

impl ProtocolPort {
    pub fn new(context: &Arc<Context>, case: &Case, alarm: &Arc<Alarm>) -> Result<Self> {
        Ok(Self {
            engine: Engine::new(context)?,
            peer: None,
            buffers: Buffers::new(context, case)?,
            lock: case.locked.then(Mutex::default),
            header: (0..case.header).map(|index| index as u8).collect(),
            case: case.clone(),
            // A put's notice is empty.
            size: case.size() * usize::from(!case.notify),
            alarm: alarm.clone(),
            heard: None,
            tally: Tally::default(),
        })
    }

    pub fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    pub fn contact(&self) -> Contact {
        let region = &self.buffers.recv.region;
        Contact {
            address: self.engine.address(false),
            buffer: region.range().address as u64,
            key: region.pack_key(),
        }
    }

    pub fn connect(&mut self, contact: &Contact) -> Result<()> {
        ensure!(self.peer.is_none(), "the port is connected already");
        let endpoint = self.engine.connect(&contact.address)?;
        // Only an endpoint with a cookie reports its failure.
        self.engine.set_cookie(endpoint, 1);
        let send = &self.buffers.send;
        let block = |piece: &Iov| Block {
            local: piece.address,
            remote: contact
                .buffer
                .wrapping_add((piece.address - send.region.range().address) as u64),
            len: piece.len,
        };
        let slots = if self.case.test.operation().is_list() {
            self.case.slots()
        } else {
            0
        };
        self.peer = Some(Peer {
            endpoint,
            buffer: contact.buffer,
            key: self.engine.unpack_key(endpoint, &contact.key)?,
            lists: Vec::from_iter(
                (0..slots).map(|slot| send.pieces(slot).iter().map(block).collect()),
            ),
        });
        Ok(())
    }

    /// The protocol and the transport that carry the test's operation.
    pub fn route(&self) -> Result<(&'static str, &'static str)> {
        let endpoint = connected(&self.peer).endpoint;
        let operation = match self.case.test.operation() {
            Operation::Tag | Operation::TagSync => raw::Operation::Tag,
            Operation::Active => raw::Operation::Active,
            Operation::Stream => raw::Operation::Stream,
            Operation::Put | Operation::PutList => raw::Operation::Put,
            Operation::Get | Operation::GetList => raw::Operation::Get,
            _ => {
                let lanes = self.engine.info(endpoint)?.lanes;
                return Ok(("atomic", lanes.first().map_or("", |lane| lane.0)));
            }
        };
        let memory = self.buffers.send.memory;
        let choice = self
            .engine
            .choice(endpoint, operation, memory, self.case.size())?;
        Ok((choice.protocol, choice.transport))
    }

    /// Starts any operation but an atomic one, from a slot of the send buffer.
    #[inline(always)]
    pub fn send(&mut self, operation: Operation, tag: u64, slot: usize) -> Result<()> {
        let Peer {
            endpoint,
            buffer,
            ref key,
            ref lists,
        } = *connected(&self.peer);
        let (data, hint) = (self.buffers.send.data(slot), self.buffers.send.hint);
        let remote = || buffer.wrapping_add(self.buffers.recv.offset(slot));
        let list = || NonNull::from(&*lists[slot]);
        let (flags, options) = (ActiveFlags::empty(), PutOptions::default());
        // SAFETY: the data and the lists belong to this port, which drops its engine first.
        let posted = unsafe {
            match operation {
                Operation::TagSync => engine!(self.tag_send_sync(endpoint, tag, data, SEND)),
                Operation::Active => {
                    engine!(self.active_send(endpoint, ACTIVE_ID, &self.header, data, flags, SEND))
                }
                Operation::Stream => engine!(self.stream_send(endpoint, data, SEND)),
                Operation::Put => engine!(self.put(endpoint, data, remote(), key, options, SEND)),
                Operation::PutNotify => {
                    let mut options = options;
                    options.notify = Some(tag);
                    engine!(self.put(endpoint, data, remote(), key, options, SEND))
                }
                Operation::Get => engine!(self.get(endpoint, data, remote(), key, SEND)),
                Operation::PutList => {
                    engine!(self.put_list(endpoint, list(), hint, key, options, SEND))
                }
                Operation::GetList => engine!(self.get_list(endpoint, list(), hint, key, SEND)),
                _ => engine!(self.tag_send(endpoint, tag, data, SEND)),
            }
        };
        self.started(posted).map(drop)
    }

    #[inline(always)]
    pub fn atomic(&mut self, atomic: Atomic) -> Result<()> {
        let peer = connected(&self.peer);
        let posted = engine!(self.atomic(peer.endpoint, atomic, peer.buffer, &peer.key, SEND));
        let fetched = self.started(posted)?;
        self.tally.fetched = self.tally.fetched.wrapping_add(fetched);
        Ok(())
    }

    #[inline(always)]
    pub fn tag_recv(&mut self, tag: u64, mask: u64, slot: usize) -> Result<()> {
        let data = self.buffers.recv.data(slot);
        // SAFETY: the data belongs to this port, which drops its engine first.
        let posted = unsafe { engine!(self.tag_recv(tag, mask, data, RECV)) };
        self.tally.expected += 1;
        self.posted(RECV, posted)
    }

    #[inline(always)]
    pub fn tag_probe(&mut self, tag: u64, mask: u64) -> bool {
        engine!(self.tag_probe(tag, mask, false)).is_some()
    }

    #[inline(always)]
    pub fn stream_recv(&mut self, slot: usize) -> Result<()> {
        let (endpoint, data) = (connected(&self.peer).endpoint, self.buffers.recv.data(slot));
        // SAFETY: the data belongs to this port, which drops its engine first.
        let posted = unsafe { engine!(self.stream_recv(endpoint, data, self.size, RECV)) };
        self.tally.expected += 1;
        self.posted(RECV, posted)
    }

    /// Takes stream data as it is, until this many messages' worth has come or there is no more.
    pub fn stream_take(&mut self, messages: u64) -> Result<bool> {
        let endpoint = connected(&self.peer).endpoint;
        while self.tally.taken < messages as usize * self.size {
            let Some((held, chunk)) = engine!(self.stream_take(endpoint))? else {
                return Ok(false);
            };
            if self.case.verify {
                // SAFETY: the chunk is held until the release below.
                self.keep_stream(unsafe { bytes(chunk) })?;
            }
            self.tally.taken += chunk.len;
            engine!(self.release(held, Ok(())));
        }
        Ok(true)
    }

    fn keep_stream(&self, mut chunk: &[u8]) -> Result<()> {
        let mut position = self.tally.taken;
        while !chunk.is_empty() {
            let (message, start) = (position / self.size, position % self.size);
            let (part, rest) = chunk.split_at(chunk.len().min(self.size - start));
            self.buffers
                .recv
                .write(message % self.case.slots(), start, part)?;
            (chunk, position) = (rest, position + part.len());
        }
        Ok(())
    }

    /// Waits until every operation has completed and taken effect.
    pub fn flush(&mut self) -> Result<()> {
        self.wait(|port| Ok(port.tally.sending == 0))?;
        let posted = engine!(self.flush_all(SEND));
        self.started(posted)?;
        self.wait(|port| Ok(port.tally.sending == 0))
    }

    /// Starts to send the peer 63 bits, for `hear`. As a rendezvous, it ends only once that is called.
    pub fn signal(&mut self, word: u64) -> Result<()> {
        let endpoint = connected(&self.peer).endpoint;
        // SAFETY: no bytes are read.
        let posted = unsafe { engine!(self.tag_send(endpoint, SIGNAL | word, nothing(), SEND)) };
        self.started(posted).map(drop)
    }

    pub fn hear(&mut self, patience: Patience) -> Result<u64> {
        // SAFETY: no bytes are written.
        let posted = unsafe { engine!(self.tag_recv(SIGNAL, SIGNAL, nothing(), HEAR)) };
        self.posted(HEAR, posted)?;
        self.wait_with(patience, self.case.sleep, |port| {
            Ok(port.heard.is_some() && port.tally.sending == 0)
        })?;
        Ok(self.heard.take().unwrap_or_default())
    }

    #[inline(always)]
    pub fn wait(&mut self, done: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        self.wait_with(Patience::Brief, self.case.sleep, done)
    }

    #[inline(always)]
    pub fn wait_with(
        &mut self,
        patience: Patience,
        sleep: bool,
        mut done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let mut wait = Wait::new(patience);
        while !done(self)? {
            let events = self.progress()?;
            if sleep && events == 0 {
                self.sleep(&mut wait)?;
            }
            wait.polled(events, &self.alarm)?;
        }
        Ok(())
    }

    fn sleep(&mut self, wait: &mut Wait) -> Result<()> {
        if engine!(self.arm()) {
            let fd = PollFd::from_borrowed_fd(self.engine.fd(), PollFlags::IN);
            // The time-out only looks for a dead peer. It must not hide a lost wake-up.
            let mut fds = [fd];
            while poll(&mut fds, Some(&LONGEST_SLEEP)) == Ok(0) {
                wait.check(&self.alarm)?;
            }
        }
        Ok(())
    }

    fn progress(&mut self) -> Result<usize> {
        let events = engine!(self.progress());
        if events > 0 {
            while let Some((cookie, outcome)) = self.engine.next_success() {
                self.completed(cookie, outcome)?;
            }
            while let Some(event) = self.engine.next_event() {
                match event {
                    Event::Completed(cookie, outcome) => self.completed(cookie, outcome)?,
                    Event::Active(message) => self.arrived(message)?,
                    Event::Failed { cause, .. } => bail!("the endpoint failed: {cause}"),
                    Event::Connection(..) => {}
                }
            }
        }
        Ok(events)
    }

    /// Counts an operation that this side initiated. Returns its word if it is over already.
    #[inline(always)]
    fn started(&mut self, posted: Posted) -> Result<u64> {
        match posted {
            Posted::Done(Outcome { result, word, .. }) => result.map(|()| word).map_err(failure),
            Posted::Pending(_) => {
                self.tally.sending += 1;
                Ok(0)
            }
        }
    }

    #[inline(always)]
    fn posted(&mut self, cookie: u64, posted: Posted) -> Result<()> {
        match posted {
            Posted::Done(outcome) => self.completed(cookie, outcome),
            Posted::Pending(_) => Ok(()),
        }
    }

    #[inline(always)]
    fn completed(&mut self, cookie: u64, outcome: Outcome) -> Result<()> {
        outcome.result.map_err(failure)?;
        match cookie {
            SEND => {
                self.tally.sending -= 1;
                self.tally.fetched = self.tally.fetched.wrapping_add(outcome.word);
            }
            RECV => {
                self.tally.last_tag = outcome.word;
                self.received(outcome.len)?;
            }
            _ => self.heard = Some(outcome.word & !SIGNAL),
        }
        Ok(())
    }

    #[inline(always)]
    fn received(&mut self, len: usize) -> Result<()> {
        ensure!(
            len == self.size,
            "wrong data: {len} bytes came, not {}",
            self.size
        );
        self.tally.received += 1;
        Ok(())
    }

    #[inline(always)]
    fn arrived(&mut self, message: ActiveMessage) -> Result<()> {
        let mut slot = 0;
        if self.case.verify {
            // SAFETY: the header is valid until the next progress, or until it is released.
            let header = unsafe { bytes(message.header) };
            ensure!(
                header == self.header,
                "wrong data in an active message's header"
            );
            slot = self.tally.arrivals % self.case.slots();
            self.tally.arrivals += 1;
        }
        if message.rendezvous {
            let held = message
                .held
                .context("a rendezvous came without its handle")?;
            let data = self.buffers.recv.data(slot);
            // SAFETY: the data belongs to this port, which drops its engine first.
            let posted = unsafe { engine!(self.active_recv(held, data, RECV)) };
            return self.posted(RECV, posted);
        }
        if self.case.copy_active {
            // SAFETY: an eager payload is valid for as long as the header.
            let payload = unsafe { bytes(message.payload) };
            self.buffers.recv.write(slot, 0, payload)?;
        }
        if let Some(held) = message.held {
            engine!(self.release(held, Ok(())));
        }
        self.received(message.payload.len)
    }
}

#[cold]
fn failure(status: ucs::Status) -> anyhow::Error {
    anyhow::anyhow!("an operation failed: {status}")
}

fn nothing() -> Data {
    Data::host(NonNull::<u8>::dangling().as_ptr().addr(), 0)
}

/// # Safety
/// The range must be host memory that stays unchanged while the slice is in use.
unsafe fn bytes<'a>(range: Iov) -> &'a [u8] {
    if range.len == 0 {
        return &[];
    }
    // SAFETY: by this function's contract.
    unsafe { std::slice::from_raw_parts(with_exposed_provenance(range.address), range.len) }
}
