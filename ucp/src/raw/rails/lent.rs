//! The sender's side of a rendezvous over cards: it lends the receiver its buffer.
//!
//! A send may be canceled without the receiver's help, and its buffer reused at once. So each loan
//! has a word that holds the send's name for as long as the offer stands. The receiver reads that
//! word after the payload, and believes only a payload that the word still vouches for.

// Lets peers' cards read callers' buffers.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use ucs::{Status, slab::Key};
use uct::{Exposure, MemoryType, Purpose, Registration};
use zerocopy::FromBytes;

use crate::raw::direct::LONGEST_KEY;
use crate::raw::engine::{Core, Opened};

/// Stands for the transport in an offer whose key is a [`Loan`]. Transports' codes are odd.
pub const LENT: u32 = 2;
const WORDS: usize = 512;

/// The key of an offer: the word's address, then a [`Way`] for each card.
pub(super) struct Loan<'a> {
    pub word: u64,
    ways: &'a [u8],
}

/// On the wire: the code of the sender's interface, its nearness in 255ths, the two keys' lengths,
/// and the keys.
pub(super) struct Way<'a> {
    pub nearness: f64,
    pub payload_key: &'a [u8],
    pub word_key: &'a [u8],
}

impl<'a> Loan<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (word, ways) = u64::read_from_prefix(bytes).ok()?;
        Some(Self { word, ways })
    }

    /// The way through the sender's interface with this code.
    pub fn way(&self, code: u32) -> Option<Way<'a>> {
        let mut rest = self.ways;
        loop {
            let (&[owner @ .., nearness, first, second], _) = rest.split_first_chunk::<7>()?;
            rest = &rest[7..];
            let way = Way {
                nearness: f64::from(nearness) / 255.0,
                payload_key: rest.split_off(..first.into())?,
                word_key: rest.split_off(..second.into())?,
            };
            if u32::from_le_bytes(owner) == code {
                return Some(way);
            }
        }
    }
}

/// A worker's loans, each at the place of its request.
#[derive(Default)]
pub struct Loans {
    pages: Vec<Option<Page>>,
}

struct Page {
    /// The words' registration with each interface. These end before the words do.
    keys: Vec<Option<Arc<dyn Registration>>>,
    words: Box<[AtomicU64]>,
    /// The registrations of each loan's payload.
    payloads: Box<[Vec<Arc<dyn Registration>>]>,
}

impl Page {
    fn new() -> Self {
        Self {
            keys: Vec::new(),
            words: (0..WORDS).map(|_| AtomicU64::new(0)).collect(),
            payloads: vec![Vec::new(); WORDS].into(),
        }
    }

    fn key(&mut self, iface: &Opened) -> Result<&[u8], Status> {
        let index = iface.id.index();
        self.keys.resize(self.keys.len().max(index + 1), None);
        let range = self.words.as_ptr_range();
        let exposure = Exposure {
            range: range.start as usize..range.end as usize,
            memory: MemoryType::Host,
            purpose: Purpose::Region {
                read: true,
                write: false,
            },
        };
        Ok(match &mut self.keys[index] {
            Some(known) => known.key(),
            // SAFETY: the words outlive the registration.
            absent => absent
                .insert(unsafe { iface.domain.expose(exposure) }?)
                .key(),
        })
    }
}

impl Loans {
    fn place(&mut self, request: Key) -> (&mut Page, usize) {
        let (page, slot) = (
            request.index() as usize / WORDS,
            request.index() as usize % WORDS,
        );
        (self.pages).resize_with(self.pages.len().max(page + 1), || None);
        (self.pages[page].get_or_insert_with(Page::new), slot)
    }

    /// Ends a send's loan. No receiver believes what it reads from now on.
    #[inline(never)]
    pub fn end(&mut self, request: Key) {
        let (page, slot) = self.place(request);
        page.words[slot].store(0, Ordering::Relaxed);
        // The caller's next stores to the buffer must not show before that one.
        fence(Ordering::SeqCst);
        page.payloads[slot].clear();
    }
}

impl Core {
    /// Lends a send's buffer through the best cards that can register it. Otherwise the same as
    /// [`export`](Self::export).
    pub fn lend(&mut self, to: Key, key: Key) -> Option<u32> {
        let cursor = &self.requests[key].cursor;
        let (address, len, memory) = (cursor.address()?, cursor.len(), cursor.memory());
        let rails = &self.endpoints[to].rails;
        // Two of the peer's cards may be reached from one of ours.
        let shares = self.choose_cards(to, (address, len, memory), |index, rail| {
            let mut earlier = super::live(&rails[..index]);
            (len > 0 && earlier.all(|it| it.1.iface != rail.iface)).then_some(1.0)
        });
        let (page, slot) = self.loans.place(key);
        let loan = &mut self.memory_key;
        loan.clear();
        loan.extend((page.words[slot].as_ptr() as u64).to_le_bytes());
        let mut refusal = None;
        for &(index, weight) in shares.all() {
            let iface = &self.ifaces[rails[index].iface.index()];
            let nearness = (weight / rails[index].attr.cost.bandwidth * 255.0).ceil() as u8;
            let exposure = Exposure {
                range: address..address + len,
                memory,
                purpose: Purpose::Offer,
            };
            // SAFETY: the buffer is the request's, and peers only read it.
            let payload = unsafe { iface.domain.expose(exposure) };
            match payload.and_then(|payload| Ok((payload, page.key(iface)?))) {
                Ok((payload, word_key)) => {
                    let lead = [nearness, payload.key().len() as u8, word_key.len() as u8];
                    let way = [
                        &iface.code.to_le_bytes()[..],
                        &lead,
                        payload.key(),
                        word_key,
                    ];
                    if loan.len() + way.iter().map(|it| it.len()).sum::<usize>() <= LONGEST_KEY {
                        way.iter().for_each(|part| loan.extend_from_slice(part));
                        page.payloads[slot].push(payload);
                    }
                }
                Err(cause) => refusal = Some(cause),
            }
        }
        if page.payloads[slot].is_empty() {
            self.not_registered(to, len, refusal?);
            return None;
        }
        // The offer's message publishes this store.
        page.words[slot].store(key.to_bits(), Ordering::Release);
        Some(LENT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_loan_has_only_its_whole_ways() {
        let bytes = b"\x08\0\0\0\0\0\0\0\x01\0\0\0\xff\x01\x02abc\x03\0\0\0\x33\x02\x01def";
        let keys = |len, code| {
            let way = Loan::parse(&bytes[..len])?.way(code)?;
            Some((way.nearness, way.payload_key, way.word_key))
        };
        assert_eq!(keys(bytes.len(), 1), Some((1.0, &b"a"[..], &b"bc"[..])));
        assert_eq!(keys(bytes.len(), 3), Some((0.2, &b"de"[..], &b"f"[..])));
        assert_eq!(keys(bytes.len(), 5), None);
        assert!((0..bytes.len()).all(|len| keys(len, 3).is_none()));
    }
}
