//! The queue of events for the engine's caller.

use std::collections::VecDeque;

use ucs::{Status, slab::Key};

use super::{ActiveMessage, Event, Iov, Outcome, active};

/// An event in the queue. With no destructor, the frequent kinds are written
/// straight to their place; a copy of a value that was just built would stall the processor.
#[derive(Clone, Copy)]
#[repr(u8)]
enum Entry {
    Completed {
        result: Result<(), Status>,
        cookie: u64,
        word: u64,
        len: usize,
    },
    /// An active message whose header and payload are still in its transport.
    Lent {
        len: u32,
        from: Key,
        word: u64,
        address: usize,
    },
    /// The next of the rare events.
    Rare,
}

// A poll of many peers leaves hundreds, which should stay in the first cache.
const _: () = assert!(size_of::<Entry>() == 32);

impl Entry {
    #[inline(always)]
    fn lent(&self) -> Option<ActiveMessage> {
        let &Self::Lent {
            len,
            from,
            word,
            address,
        } = self
        else {
            return None;
        };
        let len = len as usize;
        Some(active::lent(from, word, Iov { address, len }))
    }
}

#[derive(Default)]
pub(super) struct Events {
    /// Taken from `next` on. Callers take them all, so it soon starts over.
    entries: Vec<Entry>,
    next: usize,
    rare: VecDeque<Event>,
}

impl Events {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len() - self.next
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    fn entries_with_room(&mut self) -> &mut Vec<Entry> {
        if self.entries.len() == self.entries.capacity() {
            self.make_room();
        }
        &mut self.entries
    }

    #[inline(always)]
    pub fn push(&mut self, event: Event) {
        match event {
            Event::Completed(cookie, Outcome { result, len, word }) => {
                self.entries_with_room().push(Entry::Completed {
                    cookie,
                    len,
                    word,
                    result,
                });
            }
            rare => {
                self.rare.push_back(rare);
                self.entries_with_room().push(Entry::Rare);
            }
        }
    }

    /// Queues a well-formed active message, whose bytes stay in place.
    #[inline(always)]
    pub fn lend(&mut self, from: Key, word: u64, bytes: &[u8]) {
        self.entries_with_room().push(Entry::Lent {
            len: bytes.len() as u32,
            from,
            word,
            address: bytes.as_ptr() as usize,
        });
    }

    /// Queues the success of a receive.
    #[inline(always)]
    pub fn received(&mut self, cookie: u64, word: u64, len: usize) {
        let result = Ok(());
        self.push(Event::Completed(cookie, Outcome { result, len, word }));
    }

    /// The same for what `next` gives, while that takes no growth. Returns how many.
    #[inline(always)]
    pub fn push_received(&mut self, mut next: impl FnMut() -> Option<(u64, u64, usize)>) -> usize {
        // Out of its place, the compiler can keep the queue's fields in registers.
        let mut entries = std::mem::take(&mut self.entries);
        let before = entries.len();
        while entries.len() != entries.capacity()
            && let Some((cookie, word, len)) = next()
        {
            let result = Ok(());
            entries.push(Entry::Completed {
                cookie,
                len,
                word,
                result,
            });
        }
        self.entries = entries;
        self.entries.len() - before
    }

    /// Keeps the queue bounded for a caller that never quite empties it.
    #[cold]
    fn make_room(&mut self) {
        if self.next >= self.entries.len() / 2 {
            self.entries.drain(..std::mem::take(&mut self.next));
        }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Event> {
        let Some(entry) = self.entries.get(self.next) else {
            self.entries.clear();
            self.next = 0;
            return None;
        };
        self.next += 1;
        match *entry {
            Entry::Completed {
                cookie,
                len,
                word,
                result,
            } => Some(Event::Completed(cookie, Outcome { result, len, word })),
            Entry::Lent { .. } => entry.lent().map(Event::Active),
            // Taken apart and rebuilt, so that the other kinds need not pass through memory.
            Entry::Rare => match self.rare.pop_front()? {
                Event::Failed {
                    endpoint,
                    cookie,
                    cause,
                } => Some(Event::Failed {
                    endpoint,
                    cookie,
                    cause,
                }),
                Event::Connection(cookie, request) => Some(Event::Connection(cookie, request)),
                Event::Active(message) => Some(Event::Active(message)),
                Event::Completed(..) => None,
            },
        }
    }

    #[inline(always)]
    pub fn pop_completion(&mut self) -> Option<(u64, Outcome)> {
        let &Entry::Completed {
            cookie,
            len,
            word,
            result,
        } = self.entries.get(self.next)?
        else {
            return None;
        };
        self.pass();
        Some((cookie, Outcome { result, len, word }))
    }

    #[inline(always)]
    pub fn pop_lent(&mut self) -> Option<ActiveMessage> {
        let message = self.entries.get(self.next)?.lent()?;
        self.pass();
        Some(message)
    }

    #[inline(always)]
    fn pass(&mut self) {
        self.next += 1;
        if self.is_empty() {
            self.entries.clear();
            self.next = 0;
        }
    }

    /// Removes the oldest events for as long as they are completions that `take` accepts, and
    /// returns how many.
    #[inline(always)]
    pub fn take_completions(&mut self, mut take: impl FnMut(u64, Outcome) -> bool) -> usize {
        let taken = self.entries[self.next..].iter().take_while(|entry| {
            matches!(**entry, Entry::Completed { cookie, len, word, result }
                if take(cookie, Outcome { result, len, word }))
        });
        let count = taken.count();
        self.next += count;
        count
    }

    /// Drops the failures, connections and held messages that `keep` refuses.
    pub fn retain_rare(&mut self, keep: impl Fn(&Event) -> bool) {
        self.entries.drain(..std::mem::take(&mut self.next));
        let mut rare = self.rare.iter();
        self.entries
            .retain(|entry| !matches!(entry, Entry::Rare) || rare.next().is_some_and(&keep));
        self.rare.retain(keep);
    }

    pub fn clear(&mut self) {
        while self.pop().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use ucs::slab::Slab;

    use super::*;
    use crate::raw::EndpointId;

    #[test]
    fn events_keep_their_order_in_bounded_room() {
        let (mut events, mut expected) = (Events::default(), VecDeque::new());
        let (endpoint, cause) = (EndpointId(Slab::new().insert(())), Status::Io);
        for cookie in 0..1000 {
            events.push(match cookie % 3 {
                0 => Event::Failed {
                    endpoint,
                    cookie,
                    cause,
                },
                _ => Event::Completed(cookie, Outcome::OK),
            });
            expected.push_back(cookie);
            if cookie == 501 {
                events.retain_rare(|event| !matches!(event, Event::Failed { cookie: 498, .. }));
                expected.retain(|&cookie| cookie != 498);
            }
            if events.len() > 5 {
                let Some(Event::Completed(found, _) | Event::Failed { cookie: found, .. }) =
                    events.pop()
                else {
                    panic!("an event is missing");
                };
                assert_eq!(Some(found), expected.pop_front());
            }
        }
        assert!(events.entries.capacity() <= 32);
    }
}
