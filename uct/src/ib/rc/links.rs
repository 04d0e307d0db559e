//! An interface's links, and what news and completions do to them. Nothing here posts a request:
//! that waits on the list of chores until the poll is over.

// Copies what a get has read to its caller's memory.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ucs::slab::Slab;
use ucs::{Result, Status};
use zerocopy::FromBytes;

use super::desk::{Desk, Line, News};
use super::flow::Room;
use super::link::{Connection, Entry, Stage, Step};
use super::wire::{Header, kind};
use crate::ib::buffers::Pool;
use crate::ib::queue::{Event, Queues, Received};
use crate::{IfaceId, Link, Message, Sink};

pub struct Links<Q: Queues> {
    pub entries: Slab<Entry<Q::Pair>>,
    pub tags: HashMap<u32, Link>,
    /// The last look-up in `tags`.
    pub recent: Option<(u32, Link)>,
    /// Links that have something to post, or must be halted.
    pub chores: Vec<Link>,
    /// Links that are waiting or halted.
    pub ending: Vec<Link>,
    pub room: Room,
    pub pool: Pool,
    pub desk: Arc<Desk<Q::Maker>>,
    pub iface: IfaceId,
    pub window: u16,
    pub time_wait: Duration,
    /// How many links have their whole window.
    pub wide: usize,
    /// Whether links need more receive buffers than were last asked for.
    pub hungry: bool,
}

impl<Q: Queues> Links<Q> {
    #[inline]
    pub fn connection(&mut self, link: Link) -> Option<&mut Connection<Q::Pair>> {
        match self.entries.get_mut(link)? {
            Entry::Connected(connection) => Some(connection),
            Entry::Dialing(_) => None,
        }
    }

    /// The link, if its owner may post on it now and that many requests fit.
    pub fn ready(
        &mut self,
        link: Link,
        requests: u32,
    ) -> Result<Option<Ready<'_, Q::Pair>>, Status> {
        match self.entries.get_mut(link) {
            Some(Entry::Connected(connection)) => {
                let fits = connection.is_ready()? && connection.flow.fits(&mut self.room, requests);
                let (room, pool) = (&mut self.room, &mut self.pool);
                Ok(fits.then_some(Ready {
                    connection,
                    room,
                    pool,
                }))
            }
            Some(Entry::Dialing(Some(_))) => Ok(None),
            _ => Err(Status::Closed),
        }
    }

    pub fn enlist(&mut self, link: Link) {
        if let Some(connection) = self.connection(link)
            && !std::mem::replace(&mut connection.listed, true)
        {
            self.chores.push(link);
        }
    }

    /// Fails a link, unless it has failed already. Returns the cause.
    #[cold]
    pub fn doom(&mut self, link: Link, cause: Status) -> Status {
        if let Some(Entry::Connected(connection)) = self.entries.get_mut(link)
            && !connection.has_stopped()
        {
            connection.flow.recall(&mut self.room);
            connection.stage = Stage::Doomed(cause);
            self.enlist(link);
        }
        cause
    }

    pub fn close(&mut self, link: Link) {
        match self.entries.get_mut(link) {
            Some(Entry::Connected(connection)) => {
                connection.token = None;
                connection.flow.recall(&mut self.room);
                self.enlist(link);
            }
            Some(Entry::Dialing(token)) => *token = None,
            None => {}
        }
    }

    /// Takes in what the switchboard has done, and returns how much that was.
    #[cold]
    pub fn read_mail(&mut self, sink: &mut dyn Sink) -> usize {
        let mail = self.desk.mail.take();
        let count = mail.len();
        for news in mail {
            match news {
                News::Dialed(link, line) => {
                    let Some(&Entry::Dialing(token)) = self.entries.get(link) else {
                        continue;
                    };
                    match line {
                        Ok(line) => self.install(link, line, Stage::Open, token),
                        Err(cause) => {
                            self.entries.remove(link);
                            token
                                .into_iter()
                                .for_each(|token| sink.closed(token, cause));
                        }
                    }
                }
                News::Accepted(line) => {
                    let link = self.entries.insert(Entry::Dialing(None));
                    let token = sink.accepted(self.iface, link, None);
                    self.install(link, line, Stage::Unconfirmed, Some(token));
                }
                News::Confirmed(tag, result) => {
                    if let Some(&link) = self.tags.get(&tag)
                        && let Some(connection) = self.connection(link)
                        && connection.stage == Stage::Unconfirmed
                    {
                        connection.stage = result.map_or_else(Stage::Doomed, |()| Stage::Open);
                        self.enlist(link);
                    }
                }
            }
        }
        count
    }

    fn install(&mut self, link: Link, line: Line<Q::Pair>, stage: Stage, token: Option<u64>) {
        self.tags.insert(line.tag, link);
        let source = Q::source(&line.pair);
        self.entries[link] = Entry::Connected(Connection::new(line, source, stage, token));
        self.hungry = true;
        self.enlist(link);
    }

    #[inline]
    fn find(&mut self, tag: u32, sink: &mut dyn Sink) -> Option<Link> {
        match self.recent {
            Some((recent, link)) if recent == tag => Some(link),
            _ => {
                if self.desk.mail.is_filled() {
                    self.read_mail(sink);
                }
                let link = *self.tags.get(&tag)?;
                self.recent = Some((tag, link));
                Some(link)
            }
        }
    }

    #[inline]
    pub fn handle(&mut self, event: Event<'_>, sink: &mut dyn Sink) {
        let (Event::Received(Received { immediate: tag, .. })
        | Event::Sent { tag }
        | Event::Failed { tag, .. }) = event;
        let Some(link) = self.find(tag, sink) else {
            return;
        };
        match event {
            Event::Received(received) => self.receive(link, received, sink),
            Event::Sent { .. } => self.advance(link, sink),
            Event::Failed { fault, .. } => {
                if self
                    .connection(link)
                    .is_some_and(|it| it.is_ready().is_ok())
                {
                    ucs::info!("a link fails: {}", fault.cause);
                }
                self.doom(link, fault.status);
            }
        }
    }

    #[inline]
    fn receive(&mut self, link: Link, received: Received<'_>, sink: &mut dyn Sink) {
        let Some(Entry::Connected(connection)) = self.entries.get_mut(link) else {
            return;
        };
        if connection.source != received.source {
            return;
        }
        let Ok((header, bytes)) = Header::ref_from_prefix(received.bytes) else {
            return self.violated(link);
        };
        connection.heard = true;
        connection.flow.gain(header.credits.get());
        let confirms = connection.stage == Stage::Unconfirmed;
        if confirms {
            connection.stage = Stage::Open;
        }
        match (header.kind, connection.token) {
            (kind::MESSAGE, Some(token)) => {
                let (id, word) = (header.id, header.word.get());
                sink.message(token, Message { id, word, bytes });
            }
            (kind::BODY, Some(token)) => _ = sink.body(token, bytes),
            (kind::MESSAGE | kind::BODY | kind::CREDITS, _) => return self.enlist(link),
            (kind::GOODBYE, _) => return self.left(link, sink),
            _ => return self.violated(link),
        }
        if connection.flow.widen(self.window) {
            (self.wide, self.hungry) = (self.wide + 1, true);
        }
        connection.flow.consume();
        if connection.flow.must_repay() {
            self.enlist(link);
        }
    }

    #[cold]
    fn violated(&mut self, link: Link) {
        self.doom(link, Status::Protocol);
    }

    /// The peer's goodbye has come.
    #[cold]
    fn left(&mut self, link: Link, sink: &mut dyn Sink) {
        let Some(Entry::Connected(connection)) = self.entries.get_mut(link) else {
            return;
        };
        if let Some(token) = connection.token.take() {
            sink.closed(token, Status::ConnectionReset);
        }
        connection.flow.recall(&mut self.room);
        if connection.transfers > 0 {
            // The peer's pair is about to go, and would leave them to time out.
            self.doom(link, Status::ConnectionReset);
        } else if matches!(connection.stage, Stage::Open | Stage::Leaving) {
            connection.stage = Stage::Waiting(Instant::now() + self.time_wait);
            self.ending.push(link);
        }
    }

    /// The link's oldest signalled request is over.
    #[inline]
    fn advance(&mut self, link: Link, sink: &mut dyn Sink) {
        let Some(Entry::Connected(connection)) = self.entries.get_mut(link) else {
            return;
        };
        connection.heard = true;
        let mut parted = false;
        while let Some(step) = connection.steps.pop_front() {
            match step {
                Step::Mark(requests) => {
                    connection.flow.finish(&mut self.room, requests);
                    break;
                }
                Step::Part => parted = connection.stage == Stage::Leaving,
                step => connection.transfers -= take(step, Ok(()), &mut self.pool, sink),
            }
        }
        if parted {
            self.doom(link, Status::Closed);
        }
    }

    /// Removes a halted link. `destroy` must end its pair.
    pub fn remove(
        &mut self,
        link: Link,
        cause: Status,
        destroy: impl FnOnce(Q::Pair),
        sink: &mut dyn Sink,
    ) {
        let Some(Entry::Connected(mut connection)) = self.entries.remove(link) else {
            return;
        };
        self.tags.remove(&connection.line.tag);
        destroy(connection.line.pair);
        self.wide -= usize::from(connection.flow.is_wide());
        connection.flow.abandon(&mut self.room);
        for step in connection.steps {
            take(step, Err(cause), &mut self.pool, sink);
        }
        if let Some(token) = connection.token {
            sink.closed(token, cause);
        }
    }
}

/// A link with room to post.
pub struct Ready<'a, P> {
    pub connection: &'a mut Connection<P>,
    pub room: &'a mut Room,
    pub pool: &'a mut Pool,
}

impl<P> Ready<'_, P> {
    /// Enters requests, after their steps.
    pub fn enter(&mut self, requests: u32, signalled: bool) {
        let run = self.connection.flow.enter(self.room, requests, signalled);
        if let Some(run) = run {
            self.connection.steps.push_back(Step::Mark(run));
        }
    }
}

/// Takes a step whose requests the device is done with. Returns how many transfers that ends.
#[inline]
fn take(step: Step, result: Result<(), Status>, pool: &mut Pool, sink: &mut dyn Sink) -> u32 {
    match step {
        Step::Free(slot) => pool.give(slot),
        Step::Deliver(slot, address, len) => {
            if result.is_ok() {
                // SAFETY: the read is over, and its caller leaves the block to us until the
                // transfer's last step.
                unsafe {
                    let source = pool.buffers.bytes(slot).as_ptr();
                    source.copy_to_nonoverlapping(
                        ptr::with_exposed_provenance_mut(address),
                        len as usize,
                    );
                }
            }
            pool.give(slot);
        }
        Step::Complete(cookie) => {
            sink.completed(cookie, result);
            return 1;
        }
        Step::Fetch(slot, cookie) => {
            // SAFETY: the atomic is over.
            let word = unsafe { pool.buffers.bytes(slot) }.first_chunk().copied();
            sink.fetched(
                cookie,
                result.map(|()| u64::from_ne_bytes(word.unwrap_or_default())),
            );
            pool.give(slot);
            return 1;
        }
        Step::Release(_) | Step::Part | Step::Mark(_) => {}
    }
    0
}
