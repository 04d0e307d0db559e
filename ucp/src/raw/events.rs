//! The queue of events for the engine's caller.

use std::collections::VecDeque;
use std::hint::cold_path;

use ucs::slab::Key;

use super::{ActiveMessage, Event, Iov, Outcome, active};

const FIRST_ROOM: usize = 16;

/// An event in the queue. With no destructor, the frequent kinds are written
/// straight to their place; a copy of a value that was just built would stall the processor.
#[derive(Clone, Copy)]
#[repr(u8)]
enum Entry {
    Succeeded {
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
    /// The next of the rare events, which include failed operations.
    Rare,
}

// A poll of many peers leaves hundreds, which should stay in the first cache.
const _: () = assert!(size_of::<Entry>() == 32);

impl Entry {
    #[inline(always)]
    fn success(&self) -> Option<(u64, Outcome)> {
        let &Self::Succeeded { cookie, word, len } = self else {
            return None;
        };
        let result = Ok(());
        Some((cookie, Outcome { result, len, word }))
    }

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
    /// Those from `next` up to `end` wait. Callers take them all, so it soon starts over.
    entries: Vec<Entry>,
    next: usize,
    end: usize,
    rare: VecDeque<Event>,
}

impl Events {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.end - self.next
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.end == self.next
    }

    #[inline(always)]
    fn add(&mut self) -> &mut Entry {
        if self.end >= self.entries.len() {
            self.make_room();
        }
        self.end += 1;
        &mut self.entries[self.end - 1]
    }

    #[inline(always)]
    pub fn push(&mut self, event: Event) {
        match event {
            Event::Completed(cookie, Outcome { result, len, word }) if result.is_ok() => {
                self.succeeded(cookie, word, len);
            }
            rare => {
                self.rare.push_back(rare);
                *self.add() = Entry::Rare;
            }
        }
    }

    /// Queues a well-formed active message, whose bytes stay in place.
    #[inline(always)]
    pub fn lend(&mut self, from: Key, word: u64, bytes: &[u8]) {
        *self.add() = Entry::Lent {
            len: bytes.len() as u32,
            from,
            word,
            address: bytes.as_ptr() as usize,
        };
    }

    #[inline(always)]
    pub fn succeeded(&mut self, cookie: u64, word: u64, len: usize) {
        *self.add() = Entry::Succeeded { cookie, word, len };
    }

    /// The same for the items that `end` turns into a cookie, a word and a length, up to the first
    /// that it refuses or that would take growth. Returns how many.
    #[inline(always)]
    pub fn succeeded_each<T>(
        &mut self,
        items: impl Iterator<Item = T>,
        mut end: impl FnMut(T) -> Option<(u64, u64, usize)>,
    ) -> usize {
        let mut count = 0;
        for (item, entry) in items.zip(self.entries.get_mut(self.end..).unwrap_or_default()) {
            let Some((cookie, word, len)) = end(item) else {
                break;
            };
            *entry = Entry::Succeeded { cookie, word, len };
            count += 1;
        }
        self.end += count;
        count
    }

    /// Stays bounded for a caller that never quite empties the queue.
    #[cold]
    fn make_room(&mut self) {
        if self.next > self.end / 2 {
            self.entries.copy_within(self.next..self.end, 0);
            self.end -= std::mem::take(&mut self.next);
        } else {
            self.entries
                .resize(FIRST_ROOM.max(2 * self.end), Entry::Rare);
        }
    }

    #[inline(always)]
    fn oldest(&self) -> Option<&Entry> {
        self.entries.get(self.next).filter(|_| !self.is_empty())
    }

    #[inline(always)]
    fn pass(&mut self, count: usize) {
        self.next += count;
        if self.is_empty() {
            cold_path();
            (self.next, self.end) = (0, 0);
        }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Event> {
        if let Some((cookie, outcome)) = self.pop_success() {
            return Some(Event::Completed(cookie, outcome));
        } else if let Some(message) = self.pop_lent() {
            return Some(Event::Active(message));
        }
        // Taken apart and rebuilt, so that the other kinds need not pass through memory.
        let event = match self.rare.pop_front()? {
            Event::Failed {
                endpoint,
                cookie,
                cause,
            } => Event::Failed {
                endpoint,
                cookie,
                cause,
            },
            Event::Connection(cookie, request) => Event::Connection(cookie, request),
            Event::Active(message) => Event::Active(message),
            Event::Completed(cookie, outcome) => Event::Completed(cookie, outcome),
        };
        self.pass(1);
        Some(event)
    }

    #[inline(always)]
    pub fn pop_success(&mut self) -> Option<(u64, Outcome)> {
        let success = self.oldest()?.success()?;
        self.pass(1);
        Some(success)
    }

    /// Only a refusal starts an empty queue over.
    #[inline(always)]
    pub fn pop_success_if(&mut self, wanted: impl FnOnce(u64) -> bool) -> Option<(u64, Outcome)> {
        let success = (self.oldest().and_then(Entry::success)).filter(|it| wanted(it.0));
        match success {
            Some(_) => self.next += 1,
            None => self.pass(0),
        }
        success
    }

    #[inline(always)]
    pub fn pop_lent(&mut self) -> Option<ActiveMessage> {
        let message = self.oldest()?.lent()?;
        self.pass(1);
        Some(message)
    }

    /// Removes the oldest events for as long as they are successes that `take` accepts.
    #[inline(always)]
    pub fn take_successes(&mut self, mut take: impl FnMut(u64, Outcome) -> bool) {
        let is_taken = |entry: &&Entry| entry.success().is_some_and(|it| take(it.0, it.1));
        let count = (self.entries[self.next..self.end]
            .iter()
            .take_while(is_taken))
        .count();
        self.pass(count);
    }

    /// Drops the events that `keep` refuses. It sees all but successes and lent messages.
    pub fn retain_rare(&mut self, keep: impl Fn(&Event) -> bool) {
        self.entries.truncate(self.end);
        self.entries.drain(..std::mem::take(&mut self.next));
        let mut rare = self.rare.iter();
        self.entries
            .retain(|entry| !matches!(entry, Entry::Rare) || rare.next().is_some_and(&keep));
        self.end = self.entries.len();
        self.rare.retain(keep);
    }

    pub fn clear(&mut self) {
        while self.pop().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use ucs::{Status, slab::Slab};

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

    #[test]
    fn a_choosy_caller_stops_at_what_it_does_not_want() {
        let mut events = Events::default();
        let take = |events: &mut Events| Some(events.pop_success_if(|it| it != 100)?.0);
        // No refusal starts the queue over, so it comes to the end of its room while it is empty.
        for cookie in 0..100 {
            events.succeeded(cookie, 0, 0);
            assert_eq!(take(&mut events), Some(cookie));
        }
        events.succeeded(100, 0, 0);
        events.push(Event::Completed(
            101,
            Outcome {
                result: Err(Status::Io),
                ..Outcome::OK
            },
        ));
        for cookie in [100, 101] {
            assert_eq!(take(&mut events), None);
            assert!(matches!(events.pop(), Some(Event::Completed(it, _)) if it == cookie));
        }
        assert!(events.is_empty() && events.entries.len() == FIRST_ROOM);
    }
}
