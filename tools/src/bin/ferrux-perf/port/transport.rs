//! One transport's interface, its link and its buffers, with no protocol above them.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use ucp::raw::Context;
use ucs::Status;
use uct::{Block, Caps, Flow, IfaceId, Link, MemoryDomain, Message, Sent, Sink, Transfer, Worker};

use super::Buffers;
use crate::case::{Case, Layout, Operation};
use crate::control::{Alarm, Contact};
use crate::wait::{Patience, Wait};

/// The part of a message's size that travels as its header word.
const WORD: usize = 8;

/// Counts what the interface reports.
#[derive(Default)]
pub struct Events {
    /// Whole messages.
    pub received: u64,
    /// Transfers that have not completed.
    pub moving: u64,
    /// Whether messages wait inside the transport.
    pub queued: bool,
    size: usize,
    /// The bytes that the last message still lacks.
    missing: usize,
    /// Messages as they came, if they are to be verified.
    kept: Option<Vec<u8>>,
    failure: Option<Status>,
}

impl Sink for Events {
    fn accepted(&mut self, _: IfaceId, _: Link, _: Option<u64>) -> u64 {
        0
    }

    fn message(&mut self, token: u64, message: Message<'_>) -> Flow {
        self.missing = self.size - WORD;
        if let Some(kept) = &mut self.kept {
            kept.extend(message.word.to_ne_bytes());
        }
        self.body(token, message.bytes)
    }

    fn body(&mut self, _: u64, bytes: &[u8]) -> Flow {
        if let Some(kept) = &mut self.kept {
            kept.extend(bytes);
        }
        match self.missing.checked_sub(bytes.len()) {
            Some(missing) => self.missing = missing,
            None => self.failure = Some(Status::Protocol),
        }
        self.received += u64::from(self.missing == 0);
        Flow::Continue
    }

    fn drained(&mut self, _: u64) {
        self.queued = false;
    }

    fn completed(&mut self, _: u64, result: Result<(), Status>) {
        self.moving -= 1;
        self.failure = self.failure.or(result.err());
    }

    fn closed(&mut self, _: u64, cause: Status) {
        self.failure = self.failure.or(Some(cause));
    }
}

pub struct TransportPort {
    // First, so that it is dropped before the buffers that its transfers point to.
    worker: Worker,
    buffers: Buffers,
    iface: IfaceId,
    domain: Arc<dyn MemoryDomain>,
    peer: Option<(Link, Contact)>,
    short: bool,
    /// The send buffer's messages, as slices may not point into the buffer itself.
    outgoing: Vec<u8>,
    alarm: Arc<Alarm>,
    pub name: &'static str,
    pub events: Events,
}

impl TransportPort {
    pub fn new(context: &Arc<Context>, case: &Case, alarm: &Arc<Alarm>) -> Result<Self> {
        let wanted = case.transport.as_deref().unwrap_or_default();
        let (name, domain) = ferrux_tools::transports(context, wanted)?
            .first()
            .map(|transport| (transport.component.name, &transport.domain))
            .context("no such transport")?;
        let domain = domain
            .clone()
            .with_context(|| format!("{name} is unavailable"))?;
        if let Some(device) = &case.device {
            let devices = domain.devices();
            ensure!(
                devices.contains(device),
                "{name} has no device {device:?}; it has {}",
                devices.join(", ")
            );
        }
        let mut worker = Worker::new()?;
        let iface = worker.open(&domain)?;

        let (attr, test) = (worker[iface].attr(), case.test.name());
        let messages = case.test.operation() == Operation::Active;
        let short = case.send.layout == Layout::Short;
        if messages {
            ensure!(
                attr.caps.contains(Caps::MESSAGES),
                "{name} carries no messages, so it cannot run {test}"
            );
            ensure!(
                !short || case.size() - WORD <= attr.max_whole,
                "{name} takes short messages of up to {} bytes; use -D bcopy",
                attr.max_whole + WORD
            );
        } else {
            ensure!(
                attr.caps.contains(Caps::ONE_SIDED),
                "{name} has no put or get; use `-x cma`, or the ucp_ tests, which work everywhere"
            );
            let (local, remote) = (case.send.memory.0, case.recv.memory.0);
            ensure!(
                attr.local_memory.contains(local) && attr.remote_memory.contains(remote),
                "{name} cannot move bytes between {local} and {remote} memory; change -m"
            );
        }
        Ok(Self {
            worker,
            buffers: Buffers::new(context, case)?,
            iface,
            domain,
            peer: None,
            short,
            outgoing: vec![
                0;
                if messages {
                    case.size() * case.slots()
                } else {
                    0
                }
            ],
            alarm: alarm.clone(),
            name,
            events: Events {
                size: case.size(),
                kept: case.verify.then(Vec::new),
                ..Events::default()
            },
        })
    }

    pub fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    pub fn contact(&self) -> Result<Contact> {
        let (range, mut key) = (self.buffers.recv.region.range(), Vec::new());
        if self.outgoing.is_empty() {
            let exported = self.domain.export(range.address, range.len, &mut key);
            exported.context("cannot share the receive buffer")?;
        }
        Ok(Contact {
            address: self.worker[self.iface].address(),
            buffer: range.address as u64,
            key,
        })
    }

    /// Each side sends on a link of its own.
    pub fn connect(&mut self, contact: Contact) -> Result<()> {
        let iface = &mut self.worker[self.iface];
        let link = iface
            .reach(&contact.address)
            .and_then(|_| iface.connect(&contact.address, 0));
        let link = link.with_context(|| format!("{} cannot reach the peer", self.name))?;
        self.peer = Some((link, contact));
        Ok(())
    }

    /// Takes the messages to send from the send buffer.
    pub fn load(&mut self) -> Result<()> {
        let mut messages = self.outgoing.chunks_mut(self.events.size).enumerate();
        messages.try_for_each(|(slot, message)| self.buffers.send.read(slot, 0, message))
    }

    /// Moves the messages that were kept to the receive buffer.
    pub fn unload(&mut self) -> Result<()> {
        let kept = self
            .events
            .kept
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default();
        ensure!(
            kept.len() <= self.outgoing.len(),
            "wrong data: too many messages came"
        );
        let mut messages = kept.chunks(self.events.size).enumerate();
        messages.try_for_each(|(slot, message)| self.buffers.recv.write(slot, 0, message))
    }

    /// Returns once the transport has taken all of a message.
    #[inline(always)]
    pub fn send(&mut self, slot: usize) -> Result<()> {
        let size = self.events.size;
        let mut taken = None;
        self.wait(|port| {
            let (link, _) = *port.peer.as_ref().context("the port is not connected")?;
            let iface = &mut port.worker[port.iface];
            let message = &port.outgoing[slot * size..][..size];
            let (word, payload) = message
                .split_first_chunk()
                .context("a message is too short")?;
            let word = u64::from_ne_bytes(*word);
            let (sent, more) = match taken {
                None if port.short => (iface.send_short(link, 0, word, payload)?, payload.len()),
                None => iface.send(link, 0, word, &[], payload)?,
                Some(taken) => iface.send_body(link, &payload[taken..])?,
            };
            port.events.queued |= sent == Sent::Queued;
            if sent != Sent::Busy {
                *taken.get_or_insert(0) += more;
            }
            Ok(taken == Some(payload.len()))
        })
    }

    /// Starts a put from, or a get into, a slot of the send buffer.
    pub fn transfer(&mut self, operation: Operation, slot: usize) -> Result<()> {
        self.wait(|port| {
            let (link, contact) = port.peer.as_ref().context("the port is not connected")?;
            let (send, iface) = (&port.buffers.send, &mut port.worker[port.iface]);
            let transfer = Transfer {
                blocks: &[Block {
                    local: send.pieces(slot)[0].address,
                    remote: contact.buffer.wrapping_add(send.offset(slot)),
                    len: port.events.size,
                }],
                memory: send.memory,
                key: &contact.key,
                cookie: 0,
            };
            // SAFETY: the local block belongs to this port, which drops its worker first. The peer
            // offered its receive buffer, which has the same slots.
            let sent = unsafe {
                match operation {
                    Operation::Get => iface.get(*link, transfer),
                    _ => iface.put(*link, transfer),
                }
            }?;
            port.events.moving += u64::from(sent == Sent::Queued);
            Ok(sent != Sent::Busy)
        })
    }

    #[inline(always)]
    pub fn wait(&mut self, mut done: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let mut wait = Wait::new(Patience::Brief);
        while !done(self)? {
            let events = self.progress()?;
            wait.polled(events, &self.alarm)?;
        }
        Ok(())
    }

    pub fn progress(&mut self) -> Result<usize> {
        let events = self.worker.progress(&mut self.events);
        if let Some(cause) = self.events.failure {
            bail!("the link failed: {cause}");
        }
        Ok(events)
    }
}
