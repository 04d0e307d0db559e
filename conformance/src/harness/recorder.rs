//! A sink that puts cut messages together again, and fails on any breach of the contract.

use std::fmt;

use ucs::Status;
use uct::{Flow, IfaceId, Link, Message, Sink};

/// Bytes that differ with their position and with `seed`.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    // A prime period, so that no misplaced power of two goes unseen.
    let period =
        (0..len.min(4093)).map(|at| ((at + seed * 4093).wrapping_mul(0x9e37_79b1) >> 15) as u8);
    let mut bytes = period.collect::<Vec<u8>>().repeat(len / 4093 + 1);
    bytes.truncate(len);
    bytes
}

/// A message of the tests. The low half of its word is its length.
#[derive(Clone, PartialEq, Eq)]
pub struct Note {
    pub id: u8,
    pub word: u64,
    pub bytes: Vec<u8>,
}

impl Note {
    pub fn new(seed: usize, len: usize) -> Self {
        Self {
            id: seed as u8,
            word: !(seed as u64) << 32 | len as u64,
            bytes: pattern(seed, len),
        }
    }

    fn missing(&self) -> usize {
        let len = self.word as u32 as usize;
        len.checked_sub(self.bytes.len())
            .expect("no more arrives than was sent")
    }
}

impl fmt::Debug for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = &self.bytes[..self.bytes.len().min(4)];
        write!(
            f,
            "{}:{:x}:{}{start:x?}",
            self.id,
            self.word,
            self.bytes.len()
        )
    }
}

/// What happened on one link.
#[derive(Default)]
pub struct Log {
    /// In the order of their beginnings.
    pub notes: Vec<Note>,
    /// How much of each came with its beginning.
    pub first_parts: Vec<usize>,
    pub drained: usize,
    pub closed: Option<Status>,
    /// The last cut message.
    cut: Option<usize>,
}

impl Log {
    /// Whether `count` messages have arrived to their ends.
    pub fn has(&self, count: usize) -> bool {
        self.notes.len() >= count && self.cut.is_none_or(|cut| self.notes[cut].missing() == 0)
    }

    pub fn forget(&mut self) {
        (self.notes, self.first_parts, self.cut) = Default::default();
    }

    pub fn take_first(&mut self) -> Note {
        self.cut = self.cut.and_then(|cut| cut.checked_sub(1));
        self.first_parts.remove(0);
        self.notes.remove(0)
    }

    fn cut_note(&mut self) -> &mut Note {
        &mut self.notes[self.cut.expect("a body follows a cut message")]
    }
}

pub struct Accepted {
    pub link: Link,
    pub token: u64,
    pub listener: Option<u64>,
}

pub struct Recorder {
    /// By token.
    pub logs: Vec<Log>,
    pub accepted: Vec<Accepted>,
    pub completed: Vec<(u64, Result<(), Status>)>,
    /// What the atomics among those found.
    pub fetched: Vec<u64>,
    /// The answer to every message.
    pub flow: Flow,
    /// Where payloads land. It starts empty, which turns landing off.
    pub landing: Vec<u8>,
    pub landed: usize,
    /// The address and length of each message that was answered with `Borrow`.
    pub borrowed: Vec<(usize, usize)>,
}

impl Recorder {
    pub(super) fn new() -> Self {
        Self {
            logs: Vec::new(),
            accepted: Vec::new(),
            completed: Vec::new(),
            fetched: Vec::new(),
            flow: Flow::Continue,
            landing: Vec::new(),
            landed: 0,
            borrowed: Vec::new(),
        }
    }

    pub fn new_token(&mut self) -> u64 {
        self.logs.push(Log::default());
        self.logs.len() as u64 - 1
    }

    fn open_log(&mut self, token: u64) -> &mut Log {
        let log = &mut self.logs[token as usize];
        assert_eq!(log.closed, None, "nothing follows the end of a link");
        log
    }
}

impl Sink for Recorder {
    fn accepted(&mut self, _iface: IfaceId, link: Link, listener: Option<u64>) -> u64 {
        let token = self.new_token();
        self.accepted.push(Accepted {
            link,
            token,
            listener,
        });
        token
    }

    fn message(&mut self, token: u64, Message { id, word, bytes }: Message<'_>) -> Flow {
        if self.flow == Flow::Borrow {
            self.borrowed
                .push((bytes.as_ptr().expose_provenance(), bytes.len()));
        }
        let log = self.open_log(token);
        log.first_parts.push(bytes.len());
        let note = Note {
            id,
            word,
            bytes: bytes.to_vec(),
        };
        if note.missing() > 0 {
            log.cut = Some(log.notes.len());
        }
        log.notes.push(note);
        self.flow
    }

    fn body(&mut self, token: u64, bytes: &[u8]) -> Flow {
        let note = self.open_log(token).cut_note();
        assert!(bytes.len() <= note.missing(), "the body is too long");
        note.bytes.extend_from_slice(bytes);
        self.flow
    }

    fn landing(&mut self, token: u64) -> Option<&mut [u8]> {
        let missing = self.open_log(token).cut_note().missing();
        let len = missing.min(self.landing.len());
        (len > 0).then(|| &mut self.landing[..len])
    }

    fn landed(&mut self, token: u64, len: usize) -> Flow {
        self.landed += len;
        let landing = std::mem::take(&mut self.landing);
        let flow = self.body(token, &landing[..len]);
        self.landing = landing;
        flow
    }

    fn drained(&mut self, token: u64) {
        self.open_log(token).drained += 1;
    }

    fn completed(&mut self, cookie: u64, result: Result<(), Status>) {
        self.completed.push((cookie, result));
    }

    fn fetched(&mut self, cookie: u64, result: Result<u64, Status>) {
        self.fetched.extend(result);
        self.completed(cookie, result.map(drop));
    }

    fn closed(&mut self, token: u64, cause: Status) {
        self.open_log(token).closed = Some(cause);
    }
}
