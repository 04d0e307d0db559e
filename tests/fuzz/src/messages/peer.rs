//! The peer. It spells the wire format out, and fills it with values that are nearly right.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};

use arbitrary::Arbitrary;
use ucp::Address;
use uct::{Link, MemoryDomain, Sent};

use crate::mock::{Mock, domains, entry};

const HELP: u8 = 11;
const HELLO: u8 = 22;
const KNOCK: u8 = 29;
/// Of a tagged message, an active one, and a stream's bytes.
const OFFERS: [u8; 3] = [2, 5, 33];
/// The ids below this include all that a message lane carries.
const IDS: u8 = 34;
/// FNV-1a of `cma`, with the lowest bit set.
const CMA: u64 = {
    let (mut hash, mut name) = (0x811c_9dc5_u32, b"cma".as_slice());
    while let [byte, rest @ ..] = name {
        (hash, name) = ((hash ^ *byte as u32).wrapping_mul(0x0100_0193), rest);
    }
    (hash | 1) as u64
};
const MAX_LEN: usize = u16::MAX as usize;
static PAYLOAD: [u8; MAX_LEN] = [0x5a; _];
/// The address of the only memory that the worker is invited to write.
static SCRATCH: LazyLock<u64> =
    LazyLock::new(|| Vec::leak(vec![0_u8; MAX_LEN]).as_mut_ptr() as u64);

/// A length. Few values, so that those of different messages often agree.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Len(u8);

impl Len {
    pub fn get(self) -> usize {
        const LENS: [usize; 8] = [0, 1, 8, 48, 300, 9000, 20_000, 40_000];
        LENS[usize::from(self.0) % LENS.len()]
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Word {
    Small(u8),
    Len(Len),
    /// One of the requests that the worker has named, the latest first.
    Request(u8),
    Any(u64),
}

#[derive(Arbitrary, Debug)]
pub enum Move {
    /// Any message, with as much of a payload as the link takes.
    Say(u8, Word, [Word; 2], u8, Len),
    Tag(u8, Len, u8),
    Body(Len),
    Offer {
        kind: u8,
        tag: u8,
        len: Word,
        request: u8,
        slot: u8,
        chunks: u8,
        direct: bool,
    },
    Help {
        request: u8,
        alone: bool,
    },
    /// A put, get or atomic, with the right secret.
    Access {
        verb: u8,
        region: bool,
        offset: i16,
        len: Word,
        request: u8,
        option: u8,
        sent: Len,
    },
    /// Sets a claim word.
    Claim {
        ours: bool,
        slot: u8,
        serial: u8,
        front: u8,
        back: u8,
        flags: u8,
    },
    /// Opens a link, and says who it is.
    Call {
        knock: bool,
        serial: bool,
    },
    /// Has later moves use another link.
    Switch(u8),
    Close,
}

impl Move {
    pub const CALL: Self = Self::Call {
        knock: false,
        serial: false,
    };
}

pub struct Peer {
    mock: Mock,
    pub address: Address,
    /// The worker's address for the transport that carries messages.
    target: Vec<u8>,
    /// The secret, address and slot of each of the worker's regions.
    regions: Vec<[u64; 3]>,
    requests: Vec<u64>,
    current: usize,
    /// New links, with the id and word of their first message.
    greetings: Vec<(Link, u8, u64)>,
}

fn domain(name: &str) -> Arc<dyn MemoryDomain> {
    static OPEN: Mutex<BTreeMap<String, Arc<dyn MemoryDomain>>> = Mutex::new(BTreeMap::new());
    let (mut open, first) = (OPEN.lock().unwrap(), || domains(name, "").remove(0));
    Arc::clone(open.entry(name.into()).or_insert_with(first))
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    (bytes.as_chunks().0.iter()).map(|&it| u64::from_le_bytes(it))
}

impl Peer {
    pub fn new(names: &[&str], senior: bool, worker: &Address, keys: &[Vec<u8>]) -> Self {
        let mock = Mock::new(&names.iter().map(|it| domain(it)).collect::<Vec<_>>());
        let address = mock.address(if senior { u64::MAX } else { 1 }, names, worker.as_bytes());
        let fields = |key: &Vec<u8>| [2, 3, 5].map(|at| words(key).nth(at).unwrap());
        Self {
            mock,
            address: Address::from_bytes(&address).unwrap(),
            target: entry(worker.as_bytes(), names[0]).to_vec(),
            regions: keys.iter().map(fields).collect(),
            requests: Vec::new(),
            current: 0,
            greetings: Vec::new(),
        }
    }

    pub fn poll(&mut self) -> usize {
        let events = self.mock.poll();
        self.greet();
        // A request's name is a small generation above a small index.
        let is_request = |word: &u64| (1..1000).contains(&(word >> 32)) && (*word as u32) < 1000;
        for (_, _, word, bytes) in self.mock.heard.messages.drain(..) {
            let all = words(&bytes).take(3).chain([word]);
            self.requests.extend(all.filter(is_request));
        }
        events
    }

    fn link(&self) -> Option<Link> {
        self.mock.heard.links.get(self.current).copied()
    }

    fn value(&self, word: Word) -> u64 {
        match word {
            Word::Small(value) => (value % 4).into(),
            Word::Len(len) => len.get() as u64,
            Word::Request(age) => *self
                .requests
                .iter()
                .nth_back(usize::from(age % 4))
                .unwrap_or(&0),
            Word::Any(value) => value,
        }
    }

    fn send(&mut self, id: u8, word: u64, header: &[u64], len: usize) {
        let header: Vec<u8> = header.iter().flat_map(|it| it.to_le_bytes()).collect();
        if let Some(link) = self.link()
            && let Ok((_, taken)) = self
                .mock
                .iface()
                .send(link, id, word, &header, &PAYLOAD[..len])
        {
            self.mock.iface().settle(link, &PAYLOAD[taken..len]);
        }
    }

    pub fn play(&mut self, it: Move) {
        match it {
            // These would let the input choose where the worker writes, or whom it reads.
            Move::Say(id, ..) if matches!(id % IDS, HELP | HELLO | KNOCK) => {}
            Move::Say(id, word, header, count, len) => {
                let header = &header.map(|it| self.value(it))[..usize::from(count % 3)];
                self.send(id % IDS, self.value(word), header, len.get());
            }
            Move::Tag(tag, len, count) => {
                (0..=count % 4).for_each(|_| self.send(0, (tag % 4).into(), &[], len.get()));
            }
            Move::Body(len) => {
                let (link, iface, bytes) = (self.link(), self.mock.iface(), &PAYLOAD[..len.get()]);
                if let Some(link) = link
                    && let Ok((_, taken)) = iface.send_body(link, bytes)
                {
                    iface.settle(link, &bytes[taken..]);
                }
            }
            Move::Offer {
                kind,
                tag,
                len,
                request,
                slot,
                chunks,
                direct,
            } => {
                let (slot, chunks) = (slot % 2, chunks % 4);
                let (ours, serial, front, back, flags) = (true, 1, 0, chunks, 0);
                self.play(Move::Claim {
                    ours,
                    slot,
                    serial,
                    front,
                    back,
                    flags,
                });
                let header = [
                    self.value(len),
                    (request % 4).into(),
                    PAYLOAD.as_ptr() as u64,
                    if direct { 1 << 32 | CMA } else { 0 },
                    u64::from(slot) << 32 | u64::from(chunks),
                ];
                let id = OFFERS[usize::from(kind) % OFFERS.len()];
                self.send(id, (tag % 4).into(), &header, 0);
            }
            Move::Help { request, alone } => {
                let header = [*SCRATCH, u64::from(alone) << 32 | CMA];
                self.send(HELP, self.value(Word::Request(request)), &header, 0);
            }
            Move::Access {
                verb,
                region,
                offset,
                len,
                request,
                option,
                sent,
            } => {
                let [secret, start, slot] = self.regions[usize::from(region)];
                let place = u64::from(option % 8) << 32 | u64::from(slot as u32);
                let header = [secret, self.value(len), (request % 2).into(), 1, place];
                let address = start.wrapping_add_signed(offset.into());
                self.send(16 + verb % 3, address, &header, sent.get());
            }
            Move::Claim {
                ours,
                slot,
                serial,
                front,
                back,
                flags,
            } => {
                if let Some(board) = self.link().and_then(|it| self.mock.iface().board(it)) {
                    let side = if ours { board.ours() } else { board.theirs() };
                    let [serial, front, back] = [serial, front, back].map(|it| u64::from(it % 4));
                    let word = serial << 41 | u64::from(flags % 8) << 38 | front << 19 | back;
                    side[usize::from(slot % 2)].store(word, Relaxed);
                }
            }
            Move::Call { knock, serial } => {
                let link = self.mock.connect(&self.target);
                self.current = self.mock.heard.links.len() - 1;
                self.greetings
                    .push((link, if knock { KNOCK } else { HELLO }, serial.into()));
                self.greet();
            }
            Move::Switch(link) => {
                self.current = usize::from(link) % self.mock.heard.links.len().max(1);
            }
            Move::Close => self
                .link()
                .into_iter()
                .for_each(|it| self.mock.iface().close(it)),
        }
    }

    /// Says who it is on the new links that are ready for that.
    fn greet(&mut self) {
        let (iface, address) = (self.mock.iface(), self.address.as_bytes());
        self.greetings.retain(|&(link, id, serial)| {
            iface.send_short(link, id, serial, address) == Ok(Sent::Busy)
        });
    }

    pub fn hang_up(&mut self) {
        for link in self.mock.heard.links.clone() {
            self.mock.iface().close(link);
        }
    }
}
