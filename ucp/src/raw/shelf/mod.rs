//! The youngest posted receives, for as long as they need no request.
//!
//! Most receives are for one range of host memory, and are matched by a whole message. They wait
//! here in a ring, and end here. A message that the oldest does not accept has the ring [indexed](index),
//! and leaves a hole where it matches. Anything else that happens to a receive first *promotes* it to a
//! request. Those that stay posted go to the matcher in order, so whatever that holds is older.

mod index;

use std::hint::cold_path;
use std::mem;

use ucs::slab::{Key, Slab};
use uct::{Burst, Message, Pace};

use self::index::{Index, Miss};
use super::cursor::Spot;
use super::engine::Core;
use super::events::Events;
use super::matcher::Pattern;
use super::request::Request;

const FIRST_CAPACITY: usize = 8;
/// Bounds a search among receives whose tags collide in the index.
const MAX_CAPACITY: usize = 4096;

/// The longest messages for which each loop over a burst is compiled. The first two make no call,
/// and the first keeps all its state in registers.
const WORD: usize = size_of::<u64>();
const SHORT: usize = Spot::LONGEST_SHORT;
const ANY: usize = usize::MAX;

#[repr(align(64))]
struct Place {
    pattern: Pattern,
    spot: Spot,
    cookie: u64,
    /// Its place among all receives, once it is [numbered](Shelf::number).
    order: u64,
    /// The receive's name: a slot that this place has reserved among the requests.
    key: Key,
}

impl Place {
    #[inline(always)]
    fn takes(&self, tag: u64, len: usize) -> bool {
        self.pattern.accepts(tag) && len <= self.spot.len()
    }

    /// Ends its receive with a message that fits, and returns the cookie.
    #[inline(always)]
    fn fill(&mut self, bytes: &[u8]) -> u64 {
        let (mut spot, cookie) = self.end();
        spot.fill(bytes);
        cookie
    }

    #[inline(always)]
    fn end(&mut self) -> (Spot, u64) {
        let spot = self.spot.take();
        self.key = self.key.successor();
        (spot, self.cookie)
    }

    /// Makes its receive a request, and returns what the matcher needs of it.
    fn promote(&mut self, requests: &mut Slab<Request>) -> (Pattern, Key, u64) {
        let (pattern, cookie, order) = (self.pattern, self.cookie, self.order);
        let key = mem::replace(&mut self.key, requests.reserve());
        let cursor = self.spot.take().into();
        requests.fill(key, || Request::posted(pattern, order, cursor, cookie));
        (pattern, key, order)
    }
}

#[derive(Default)]
pub(super) struct Shelf {
    /// A power of two of them.
    places: Vec<Place>,
    /// The counts of the oldest receive and of the next to come, since the shelf was last packed.
    head: usize,
    tail: usize,
    /// The receives with a lower count are in the index, or have left a hole. While the index has
    /// any, the head may be a hole too.
    indexed: usize,
    index: Index,
    /// The receives with a lower count have their order, and this is the last that was given.
    numbered: usize,
    last_order: u64,
    /// The number of places, or 0 while messages may wait, which a new receive must search first.
    open_places: usize,
}

impl Shelf {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// Holes count too.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline(always)]
    fn slot(&self, count: usize) -> usize {
        count & self.places.len().wrapping_sub(1)
    }

    /// Whether it is plain that no receive accepts `tag`. A collective often has one posted, while
    /// other peers are a step ahead.
    #[inline(always)]
    pub fn refuses(&self, tag: u64) -> bool {
        self.is_empty() || self.only().is_some_and(|(it, _)| !it.accepts(tag))
    }

    /// Whether the index has every receive, and none that accepts `tag`. Then an unexpected message
    /// need not have them all numbered.
    #[inline(always)]
    fn is_absent_from_index(&mut self, tag: u64) -> bool {
        self.indexed == self.tail && self.index.take_run(&mut self.places, tag, |_| ()).is_none()
    }

    /// What the one receive accepts and its length, if it is plain that there is no other.
    #[inline(always)]
    pub fn only(&self) -> Option<(Pattern, usize)> {
        let place = (self.len() == 1).then(|| self.places.get(self.slot(self.head)))??;
        Some((place.pattern, place.spot.len()))
    }

    /// It may be open only while no waiting message could suit a new receive.
    #[inline(always)]
    pub fn set_open(&mut self, is_open: bool) {
        self.open_places = if is_open { self.places.len() } else { 0 };
    }

    /// Gives the receives their order. Most end before anything needs it.
    fn number(&mut self) {
        for count in self.numbered.max(self.head)..self.tail {
            let slot = self.slot(count);
            self.last_order += 1;
            self.places[slot].order = self.last_order;
        }
        self.numbered = self.tail;
    }

    /// The order of a new receive that does not come here.
    pub fn next_order(&mut self) -> u64 {
        self.number();
        self.last_order += 1;
        self.last_order
    }

    /// Adds a receive, if it is open and has room.
    #[inline(always)]
    pub fn post(&mut self, pattern: Pattern, spot: Spot, cookie: u64) -> Option<Key> {
        let (tail, slot) = (self.tail, self.slot(self.tail));
        if self.len() >= self.open_places {
            cold_path();
            return None;
        }
        let place = self.places.get_mut(slot)?;
        self.tail = tail + 1;
        (place.pattern, place.spot, place.cookie) = (pattern, spot, cookie);
        Some(place.key)
    }

    /// Ends the oldest receive that accepts this message, if the index can tell and the message
    /// fits. Returns its cookie.
    #[inline(always)]
    pub fn deliver(&mut self, tag: u64, bytes: &[u8]) -> Option<u64> {
        (self.deliver_to_head(tag, bytes)).or_else(|| self.deliver_out_of_order(tag, bytes))
    }

    /// The same if that receive is at the head, and needs no index.
    #[inline(always)]
    pub fn deliver_to_head(&mut self, tag: u64, bytes: &[u8]) -> Option<u64> {
        if self.is_empty() || self.is_indexed() {
            return None;
        }
        let slot = self.slot(self.head);
        let place = self.places.get_mut(slot)?;
        if !place.takes(tag, bytes.len()) {
            return None;
        }
        self.head += 1;
        let (mut spot, cookie) = place.end();
        match Spot::is_short(bytes.len()) || !self.is_empty() {
            true => spot.fill(bytes),
            false => spot.fill_at(Pace::Awaited, bytes),
        }
        Some(cookie)
    }

    /// Whether messages have lately come in another order than their receives.
    #[inline(always)]
    fn is_indexed(&self) -> bool {
        self.head < self.indexed
    }

    /// [`deliver`](Self::deliver) for the first tagged messages of a burst, as far as that is simple.
    /// Queues their events, and returns how many.
    #[inline(always)]
    pub fn deliver_burst(&mut self, burst: Burst<'_>, events: &mut Events) -> usize {
        match burst.message_len() {
            WORD => self.deliver_up_to::<WORD>(burst, events),
            len if Spot::is_short(len) => self.deliver_up_to::<SHORT>(burst, events),
            _ => self.deliver_up_to::<ANY>(burst, events),
        }
    }

    #[inline(always)]
    fn deliver_up_to<const MOST: usize>(&mut self, burst: Burst<'_>, events: &mut Events) -> usize {
        if !self.is_indexed() {
            self.deliver_in_order::<MOST>(burst, events)
        } else if let Some(tag) = burst.repeated_word().filter(|_| MOST != ANY) {
            self.deliver_run::<MOST>(tag, burst, events)
        } else {
            self.deliver_indexed::<MOST>(burst, events)
        }
    }

    /// The same for tags and payloads from anywhere, for as long as they come in the receives' order.
    #[inline(always)]
    pub fn deliver_each<'a>(
        &mut self,
        messages: impl Iterator<Item = (u64, &'a [u8])>,
        events: &mut Events,
    ) -> usize {
        if self.is_indexed() {
            return 0;
        }
        let pairs = messages.zip(self.first_places());
        let count = events.succeeded_each(pairs, |((tag, bytes), place)| {
            (place.takes(tag, bytes.len())).then(|| (place.fill(bytes), tag, bytes.len()))
        });
        self.head += count;
        count
    }

    /// The oldest receives, as far as they lie side by side.
    #[inline(always)]
    fn first_places(&mut self) -> &mut [Place] {
        let (first, len) = (self.slot(self.head), self.len());
        let places = self.places.get_mut(first..).unwrap_or_default();
        let count = places.len().min(len);
        &mut places[..count]
    }

    #[inline(never)]
    fn deliver_in_order<const MOST: usize>(
        &mut self,
        burst: Burst<'_>,
        events: &mut Events,
    ) -> usize {
        let places = self.first_places().iter_mut();
        let count = fill_each::<MOST, _>(burst, places, events, |place, tag, bytes| {
            place.takes(tag, bytes.len()).then(|| place.fill(bytes))
        });
        self.head += count;
        count
    }

    #[inline(never)]
    fn deliver_indexed<const MOST: usize>(
        &mut self,
        burst: Burst<'_>,
        events: &mut Events,
    ) -> usize {
        let (index, places) = (&mut self.index, &mut self.places[..]);
        let count = fill_each::<MOST, _>(burst, 0..usize::MAX, events, |_, tag, bytes| {
            Some(index.take(places, tag, bytes.len()).ok()?.fill(bytes))
        });
        self.forget_holes();
        count
    }

    /// One look-up serves the short messages for as long as the front of that bucket accepts them.
    #[inline(never)]
    fn deliver_run<const MOST: usize>(
        &mut self,
        tag: u64,
        burst: Burst<'_>,
        events: &mut Events,
    ) -> usize {
        let count = self.index.take_run(&mut self.places, tag, |run| {
            fill_each::<MOST, _>(burst, 0..usize::MAX, events, |_, tag, bytes| {
                run.take(tag, bytes.len(), |place| place.fill(bytes))
            })
        });
        self.forget_holes();
        count.unwrap_or(0)
    }

    #[inline(never)]
    fn deliver_out_of_order(&mut self, tag: u64, bytes: &[u8]) -> Option<u64> {
        if self.refuses(tag) {
            return None;
        }
        self.end_indexed(tag, bytes.len(), |place| place.fill(bytes))
    }

    /// Gives `end` the oldest receive that accepts `tag`, among those ahead of the first change of
    /// mask, unless it has no room for `len` bytes. That leaves a hole.
    #[inline(always)]
    fn end_indexed<T>(
        &mut self,
        tag: u64,
        len: usize,
        end: impl FnOnce(&mut Place) -> T,
    ) -> Option<T> {
        let place = match self.index.take(&mut self.places, tag, len) {
            Ok(place) => place,
            Err(Miss::TooShort) => return None,
            Err(Miss::Absent) => {
                self.index_the_rest();
                self.index.take(&mut self.places, tag, len).ok()?
            }
        };
        let ended = end(place);
        self.forget_holes();
        Some(ended)
    }

    #[inline(never)]
    fn index_the_rest(&mut self) {
        let rest = self.indexed.max(self.head)..self.tail;
        self.indexed = self.index.extend(&self.places, rest);
    }

    /// Passes all the holes at once, when nothing else is left among them.
    #[inline(always)]
    fn forget_holes(&mut self) {
        if self.index.len() == 0 {
            self.head = self.head.max(self.indexed);
        }
    }

    /// The oldest receive, which the head then names.
    fn oldest(&mut self) -> Option<&mut Place> {
        while self.is_indexed() && self.index.is_hole(self.slot(self.head)) {
            self.head += 1;
        }
        let slot = (!self.is_empty()).then(|| self.slot(self.head))?;
        Some(&mut self.places[slot])
    }

    fn promote_oldest(&mut self, requests: &mut Slab<Request>) -> Option<(Pattern, Key, u64)> {
        self.number();
        let is_indexed = self.is_indexed();
        let oldest = self.oldest()?;
        if is_indexed {
            let bits = oldest.pattern.bits;
            return self.end_indexed(bits, 0, |place| place.promote(requests));
        }
        let promoted = oldest.promote(requests);
        self.head += 1;
        Some(promoted)
    }

    /// Closes the holes of a full shelf, and doubles it unless half were holes. Returns false if it
    /// is too large for that.
    fn make_room(&mut self, requests: &mut Slab<Request>) -> bool {
        self.oldest();
        let (full, indexed) = (self.places.len(), self.indexed.max(self.head));
        if self.len() < full {
            return true;
        }
        let holes = indexed - self.head - self.index.len();
        let capacity = FIRST_CAPACITY.max(if 2 * holes < full { 2 * full } else { full });
        if capacity > MAX_CAPACITY {
            return false;
        }
        self.number();
        let mut kept = self.head;
        for count in self.head..self.tail {
            let (slot, target) = (self.slot(count), self.slot(kept));
            if count >= indexed || !self.index.is_hole(slot) {
                self.places.swap(slot, target);
                kept += 1;
            }
        }
        self.places.rotate_left(self.head % full.max(1));
        (self.head, self.tail, self.indexed) = (0, kept - self.head, 0);
        self.numbered = self.tail;
        self.index.reset(capacity);
        self.places.resize_with(capacity, || Place {
            pattern: Pattern::new(0, 0),
            spot: Spot::NOWHERE,
            cookie: 0,
            order: 0,
            key: requests.reserve(),
        });
        true
    }
}

/// Gives `fill` tagged messages, each with one of the `extras`, for as long as it returns a receive's
/// cookie and the events have room.
#[inline(always)]
fn fill_each<const MOST: usize, T>(
    burst: Burst<'_>,
    extras: impl Iterator<Item = T>,
    events: &mut Events,
    mut fill: impl FnMut(T, u64, &[u8]) -> Option<u64>,
) -> usize {
    if MOST != ANY && !(WORD..=MOST).contains(&burst.message_len()) {
        return 0;
    }
    events.succeeded_each(
        burst.messages().zip(extras),
        |(Message { word, bytes, .. }, extra)| Some((fill(extra, word, bytes)?, word, bytes.len())),
    )
}

impl Core {
    /// Makes room on a full shelf.
    #[cold]
    pub fn widen_shelf(&mut self) {
        if !self.shelf.make_room(&mut self.requests) {
            self.promote_oldest();
        }
    }

    /// Moves the shelf's oldest receive to the matcher, and returns whether there was one.
    fn promote_oldest(&mut self) -> bool {
        let promoted = self.shelf.promote_oldest(&mut self.requests);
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
        let shelf = &mut self.shelf;
        if shelf.refuses(tag) || shelf.is_absent_from_index(tag) {
            return None;
        }
        if shelf.oldest()?.pattern.accepts(tag) {
            return Some(shelf.promote_oldest(&mut self.requests)?.1);
        }
        shelf.number();
        if let Some((_, key, _)) = shelf.end_indexed(tag, 0, |it| it.promote(&mut self.requests)) {
            return Some(key);
        }
        if shelf.indexed == shelf.tail {
            return None;
        }
        // Masks differ, which only the matcher can index.
        loop {
            let (pattern, key, order) = shelf.promote_oldest(&mut self.requests)?;
            if pattern.accepts(tag) {
                return Some(key);
            }
            self.receives.post(pattern, key, order);
        }
    }
}
