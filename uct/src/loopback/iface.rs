//! One queue of events for all of a worker's links to itself.

// One-sided transfers copy between raw addresses.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, atomic::AtomicU64};

use ucs::{Error, Result, Status, slab::Slab};

use crate::{
    Activity, Attr, Board, BoardWords, Caps, Cost, Flow, Iface, IfaceEnv, IfaceId, Link,
    MemoryType, MemoryTypes, Message, Rest, Scope, Sent, Sink, Transfer,
};

/// Sends are busy while this many events wait.
const MAX_EVENTS: usize = 1024;
/// The most payload that waits: little enough to stay in the cache.
const MAX_BYTES: usize = 128 << 10;
const BOARD_WORDS: usize = 256;
const COST: Cost = Cost {
    overhead: 30e-9,
    latency: 0.0,
    bandwidth: 20e9,
};

enum Event {
    Accepted,
    Message(u8, u64, Range<usize>),
    Body(Range<usize>),
    Closed,
}

/// One of a pair of links.
struct End {
    token: u64,
    other: Link,
    board: Board,
}

struct HeapBoard {
    ours: Arc<[AtomicU64]>,
    theirs: Arc<[AtomicU64]>,
}

impl BoardWords for HeapBoard {
    fn ours(&self) -> &[AtomicU64] {
        &self.ours
    }

    fn theirs(&self) -> &[AtomicU64] {
        &self.theirs
    }
}

pub(super) struct Loopback {
    id: IfaceId,
    secret: [u8; 16],
    process: u32,
    ends: Slab<End>,
    /// Each event with the end that it is for.
    events: VecDeque<(Link, Event)>,
    /// What the events' ranges refer to. It starts over whenever the queue runs empty.
    bytes: Vec<u8>,
}

impl Loopback {
    pub fn new(env: &IfaceEnv) -> Self {
        Self {
            id: env.registrar.iface(),
            secret: env.secret,
            process: std::process::id(),
            ends: Slab::new(),
            events: VecDeque::new(),
            bytes: Vec::new(),
        }
    }

    /// The end that receives what `link` sends, and how many bytes the queue has room for.
    fn route(&self, link: Link) -> Result<(Link, Option<usize>), Status> {
        let to = self.ends.get(link).ok_or(Status::Closed)?.other;
        let room = (self.events.len() < MAX_EVENTS).then(|| MAX_BYTES - self.bytes.len());
        Ok((to, room))
    }

    fn store(&mut self, header: &[u8], payload: &[u8]) -> Range<usize> {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(header);
        self.bytes.extend_from_slice(payload);
        start..self.bytes.len()
    }

    fn check(&self, link: Link, transfer: &Transfer<'_>) -> Result<(), Status> {
        self.ends.get(link).ok_or(Status::Closed)?;
        match transfer.memory {
            MemoryType::Host => Ok(()),
            _ => Err(Status::Unsupported),
        }
    }

    #[inline(never)]
    fn deliver(&mut self, sink: &mut dyn Sink) -> usize {
        let mut count = 0;
        while let Some((link, event)) = self.events.pop_front() {
            let Some(end) = self.ends.get_mut(link) else {
                continue;
            };
            count += 1;
            let flow = match event {
                Event::Accepted => {
                    end.token = sink.accepted(self.id, link, None);
                    Flow::Continue
                }
                Event::Message(id, word, range) => {
                    let bytes = &self.bytes[range];
                    sink.message(end.token, Message { id, word, bytes })
                }
                Event::Body(range) => sink.body(end.token, &self.bytes[range]),
                Event::Closed => {
                    sink.closed(end.token, Status::ConnectionReset);
                    self.ends.remove(link);
                    Flow::Continue
                }
            };
            if flow == Flow::Pause && !self.events.is_empty() {
                return count;
            }
        }
        self.bytes.clear();
        count
    }
}

impl Iface for Loopback {
    fn attr(&self) -> Attr {
        Attr {
            caps: Caps::MESSAGES | Caps::ONE_SIDED | Caps::SHARED_MEMORY,
            scope: Scope::Worker,
            max_whole: Attr::MIN_WHOLE,
            remote_memory: MemoryTypes::HOST,
            local_memory: MemoryTypes::HOST,
            cost: COST,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.secret.to_vec()
    }

    fn process(&self, _link: Link) -> Option<u32> {
        Some(self.process)
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        if address.len() != self.secret.len() {
            return Err(Status::InvalidAddress.into());
        }
        if address != self.secret {
            let message = "the peer is another worker";
            return Err(Error::new(Status::Unreachable, message));
        }
        Ok(COST)
    }

    fn connect(&mut self, address: &[u8], token: u64) -> Result<Link> {
        self.reach(address)?;
        // Reserved at once, so that no send allocates.
        self.events
            .reserve(MAX_EVENTS.saturating_sub(self.events.len()));
        self.bytes.reserve(MAX_BYTES - self.bytes.len());

        let words: [Arc<[AtomicU64]>; 2] =
            [(); 2].map(|()| (0..BOARD_WORDS).map(|_| AtomicU64::new(0)).collect());
        let end = |side: usize, other| End {
            token,
            other,
            board: Arc::new(HeapBoard {
                ours: Arc::clone(&words[side]),
                theirs: Arc::clone(&words[1 - side]),
            }),
        };
        let near = self.ends.insert(end(0, self.ends.next_key()));
        let far = self.ends.insert(end(1, near));
        self.ends[near].other = far;
        self.events.push_back((far, Event::Accepted));
        Ok(near)
    }

    fn close(&mut self, link: Link) {
        if let Some(end) = self.ends.remove(link) {
            self.events.push_back((end.other, Event::Closed));
        }
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> Activity {
        if self.events.is_empty() {
            return Activity::default();
        }
        Activity {
            events: self.deliver(sink),
            watch: false,
        }
    }

    fn is_dormant(&self) -> bool {
        self.events.is_empty()
    }

    fn arm(&mut self) -> Rest {
        if self.events.is_empty() {
            Rest::Idle
        } else {
            Rest::Busy
        }
    }

    fn send(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(Sent, usize), Status> {
        if header.len() > Attr::MIN_WHOLE {
            return Err(Status::ExceedsLimit);
        }
        let (to, room) = self.route(link)?;
        let least = (header.len() + payload.len()).min(Attr::MIN_WHOLE);
        let Some(room) = room.filter(|&room| room >= least) else {
            return Ok((Sent::Busy, 0));
        };
        let taken = payload.len().min(room - header.len());
        let range = self.store(header, &payload[..taken]);
        self.events.push_back((to, Event::Message(id, word, range)));
        Ok((Sent::Done, taken))
    }

    fn send_body(&mut self, link: Link, bytes: &[u8]) -> Result<(Sent, usize), Status> {
        let (to, room) = self.route(link)?;
        let taken = bytes.len().min(room.unwrap_or(0));
        if taken > 0 {
            let range = self.store(&[], &bytes[..taken]);
            self.events.push_back((to, Event::Body(range)));
        } else if !bytes.is_empty() {
            return Ok((Sent::Busy, 0));
        }
        Ok((Sent::Done, taken))
    }

    fn board(&self, link: Link) -> Option<Board> {
        Some(Arc::clone(&self.ends.get(link)?.board))
    }

    unsafe fn get(&mut self, link: Link, transfer: Transfer<'_>) -> Result<Sent, Status> {
        self.check(link, &transfer)?;
        for block in transfer.blocks {
            // SAFETY: the caller vouches for the local block, and this worker offered the other.
            unsafe { copy(block.remote as usize, block.local, block.len) };
        }
        Ok(Sent::Done)
    }

    unsafe fn put(&mut self, link: Link, transfer: Transfer<'_>) -> Result<Sent, Status> {
        self.check(link, &transfer)?;
        for block in transfer.blocks {
            // SAFETY: the caller vouches for both blocks.
            unsafe { copy(block.local, block.remote as usize, block.len) };
        }
        Ok(Sent::Done)
    }
}

/// # Safety
/// `source` must be readable and `target` writable for `len` bytes. They may overlap.
unsafe fn copy(source: usize, target: usize, len: usize) {
    let source = ptr::with_exposed_provenance::<u8>(source);
    // SAFETY: by the contract above.
    unsafe { ptr::copy(source, ptr::with_exposed_provenance_mut(target), len) };
}
