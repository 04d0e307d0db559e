//! The youngest posted receives, for as long as they need no request.
//!
//! Most receives are for one range of host memory, and are matched in order by a whole message. They
//! wait here in a ring, and end here. Anything else that happens to one first *promotes* it, and
//! those before it, to requests in the matcher. So whatever the matcher holds is older.

use std::mem;

use ucs::slab::{Key, Slab};

use super::cursor::Spot;
use super::engine::Core;
use super::matcher::Pattern;
use super::request::Request;

const FIRST_CAPACITY: usize = 8;
/// A deeper queue is unlikely to be matched in order.
const MAX_CAPACITY: usize = 256;

struct Place {
    pattern: Pattern,
    spot: Spot,
    cookie: u64,
    order: u64,
    /// The receive's name: a slot that this place has reserved among the requests.
    key: Key,
}

#[derive(Default)]
pub(super) struct Shelf {
    /// A power of two of them.
    places: Vec<Place>,
    /// How many receives have left, and how many have come, since the shelf last grew.
    head: usize,
    tail: usize,
}

impl Shelf {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    #[inline(always)]
    fn place(&mut self, count: usize) -> Option<&mut Place> {
        let index = count & self.places.len().wrapping_sub(1);
        self.places.get_mut(index)
    }

    /// Adds a receive, if there is room.
    #[inline(always)]
    pub fn post(&mut self, pattern: Pattern, spot: Spot, cookie: u64, order: u64) -> Option<Key> {
        if self.tail - self.head == self.places.len() {
            return None;
        }
        let place = self.place(self.tail)?;
        (place.pattern, place.spot, place.cookie, place.order) = (pattern, spot, cookie, order);
        let key = place.key;
        self.tail += 1;
        Some(key)
    }

    /// Ends the oldest receive with this message, if that fits it. Returns its cookie.
    #[inline(always)]
    pub fn deliver(&mut self, tag: u64, bytes: &[u8]) -> Option<u64> {
        if self.is_empty() {
            return None;
        }
        let place = self.place(self.head)?;
        if !place.pattern.accepts(tag) || place.spot.len() < bytes.len() {
            return None;
        }
        let (mut spot, cookie) = (mem::replace(&mut place.spot, Spot::NOWHERE), place.cookie);
        place.key = place.key.successor();
        self.head += 1;
        spot.fill(bytes);
        Some(cookie)
    }

    /// Makes the oldest receive a request, and returns what the matcher needs of it.
    fn promote(&mut self, requests: &mut Slab<Request>) -> Option<(Pattern, Key, u64)> {
        if self.is_empty() {
            return None;
        }
        let place = self.place(self.head)?;
        let (pattern, cookie, order) = (place.pattern, place.cookie, place.order);
        let key = mem::replace(&mut place.key, requests.reserve());
        let cursor = mem::replace(&mut place.spot, Spot::NOWHERE).into();
        requests.fill(key, || Request::posted(pattern, order, cursor, cookie));
        self.head += 1;
        Some((pattern, key, order))
    }

    /// Doubles a shelf that is full, unless it is large.
    fn grow(&mut self, requests: &mut Slab<Request>) -> bool {
        let full = self.places.len();
        if full == MAX_CAPACITY {
            return false;
        }
        self.places.rotate_left(self.head % full.max(1));
        (self.head, self.tail) = (0, full);
        self.places
            .resize_with(FIRST_CAPACITY.max(2 * full), || Place {
                pattern: Pattern::new(0, 0),
                spot: Spot::NOWHERE,
                cookie: 0,
                order: 0,
                key: requests.reserve(),
            });
        true
    }
}

impl Core {
    /// Makes room on a full shelf.
    #[cold]
    pub fn widen_shelf(&mut self) {
        if !self.shelf.grow(&mut self.requests) {
            self.promote_oldest();
        }
    }

    /// Moves the shelf's oldest receive to the matcher, and returns whether there was one.
    fn promote_oldest(&mut self) -> bool {
        let promoted = self.shelf.promote(&mut self.requests);
        promoted
            .map(|(pattern, key, order)| self.receives.post(pattern, key, order))
            .is_some()
    }

    /// Makes every posted receive a request.
    #[inline(never)]
    pub fn clear_shelf(&mut self) {
        while self.promote_oldest() {}
    }

    /// Removes the oldest receive that accepts `tag`.
    #[inline]
    pub fn take_receive(&mut self, tag: u64) -> Option<Key> {
        (self.receives.take(tag)).or_else(|| self.take_from_shelf(tag))
    }

    /// The same, when the matcher has none.
    #[inline(never)]
    pub fn take_from_shelf(&mut self, tag: u64) -> Option<Key> {
        loop {
            let (pattern, key, order) = self.shelf.promote(&mut self.requests)?;
            if pattern.accepts(tag) {
                return Some(key);
            }
            self.receives.post(pattern, key, order);
        }
    }
}
