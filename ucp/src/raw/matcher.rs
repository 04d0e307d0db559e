//! Tag matching, apart from any I/O.
//!
//! Each side keeps new entries in a queue, which is all that in-order traffic ever touches. When a
//! search runs deep, the queue moves into hash chains. Chained entries are older than queued ones.

use std::collections::{VecDeque, hash_map::Entry};
use std::hash::Hash;
use std::hint::cold_path;

use foldhash::HashMap;
use ucs::slab::Key;

/// How many queue entries a search may pass over.
const SHALLOW: usize = 16;
/// How many distinct masks the waiting messages are indexed by at once.
const MASKS: usize = 8;

/// What a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    pub bits: u64,
    pub mask: u64,
}

impl Pattern {
    #[inline]
    pub fn new(tag: u64, mask: u64) -> Self {
        Self {
            bits: tag & mask,
            mask,
        }
    }

    #[inline]
    pub fn accepts(self, tag: u64) -> bool {
        tag & self.mask == self.bits
    }
}

#[derive(Clone, Copy, Default)]
struct Node {
    before: Option<Key>,
    after: Option<Key>,
    value: u64,
}

/// Doubly linked lists of slab keys, found by hash. A key's index locates its node.
struct Chains<B> {
    ends: HashMap<B, (Key, Key)>,
    nodes: Vec<Node>,
}

impl<B: Copy + Eq + Hash> Chains<B> {
    fn new() -> Self {
        Self {
            ends: HashMap::default(),
            nodes: Vec::new(),
        }
    }

    fn node(&mut self, key: Key) -> &mut Node {
        let index = key.index() as usize;
        if index >= self.nodes.len() {
            self.nodes.resize(index + 1, Node::default());
        }
        &mut self.nodes[index]
    }

    fn chain(&self, bucket: B) -> impl Iterator<Item = (Key, u64)> {
        let node = |key: Key| self.nodes[key.index() as usize];
        let first = self.ends.get(&bucket).map(|ends| ends.0);
        std::iter::successors(first, move |&key| node(key).after)
            .map(move |key| (key, node(key).value))
    }

    /// Links `key` in ahead of `after`, or else last.
    fn insert(&mut self, bucket: B, key: Key, value: u64, after: Option<Key>) {
        let before = after.map(|after| self.node(after).before.replace(key));
        let before = match self.ends.entry(bucket) {
            Entry::Vacant(entry) => {
                entry.insert((key, key));
                None
            }
            Entry::Occupied(mut entry) => {
                let ends = entry.get_mut();
                if before == Some(None) {
                    ends.0 = key;
                }
                before.unwrap_or_else(|| Some(std::mem::replace(&mut ends.1, key)))
            }
        };
        if let Some(before) = before {
            self.node(before).after = Some(key);
        }
        *self.node(key) = Node {
            before,
            after,
            value,
        };
    }

    fn remove(&mut self, bucket: B, key: Key) {
        let Node { before, after, .. } = *self.node(key);
        if let Some(before) = before {
            self.node(before).after = after;
        }
        if let Some(after) = after {
            self.node(after).before = before;
        }
        match (before, after, self.ends.entry(bucket)) {
            (None, None, Entry::Occupied(entry)) => drop(entry.remove()),
            (None, Some(after), Entry::Occupied(mut entry)) => entry.get_mut().0 = after,
            (Some(before), None, Entry::Occupied(mut entry)) => entry.get_mut().1 = before,
            _ => {}
        }
    }
}

/// Receives that wait for a message. `order` rises from one to the next.
pub(super) struct Receives {
    queue: VecDeque<(Pattern, Key, u64)>,
    chains: Chains<Pattern>,
    /// The masks in the chains, with how many receives use each.
    masks: Vec<(u64, usize)>,
}

impl Receives {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            chains: Chains::new(),
            masks: Vec::new(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.masks.is_empty()
    }

    /// What the one receive accepts, if it is plain that there is no other.
    #[inline]
    pub fn only(&self) -> Option<Pattern> {
        let is_alone = self.queue.len() == 1 && self.masks.is_empty();
        is_alone.then(|| self.queue[0].0)
    }

    #[inline(always)]
    pub fn post(&mut self, pattern: Pattern, key: Key, order: u64) {
        self.queue.push_back((pattern, key, order));
    }

    /// Puts a receive back in the place that it had.
    pub fn restore(&mut self, pattern: Pattern, key: Key, order: u64) {
        self.spill();
        let younger = self.chains.chain(pattern).find(|other| other.1 > order);
        self.chain(pattern, key, order, younger.map(|other| other.0));
    }

    /// Removes the oldest receive that accepts `tag`.
    #[inline(always)]
    pub fn take(&mut self, tag: u64) -> Option<Key> {
        if self.masks.is_empty() && self.queue.front()?.0.accepts(tag) {
            return self.queue.pop_front().map(|entry| entry.1);
        }
        cold_path();
        self.search(tag)
    }

    #[inline(never)]
    fn search(&mut self, tag: u64) -> Option<Key> {
        let patterns = self.masks.iter().map(|&(mask, _)| Pattern::new(tag, mask));
        let firsts = patterns.filter_map(|it| Some((it, self.chains.chain(it).next()?)));
        if let Some((pattern, (key, _))) = firsts.min_by_key(|(_, (_, order))| *order) {
            self.unchain(pattern, key);
            return Some(key);
        }
        match self
            .queue
            .iter()
            .take(SHALLOW)
            .position(|entry| entry.0.accepts(tag))
        {
            Some(place) => self.queue.remove(place).map(|entry| entry.1),
            None if self.queue.len() <= SHALLOW => None,
            None => {
                self.spill();
                self.search(tag)
            }
        }
    }

    /// Removes a receive that is posted.
    pub fn remove(&mut self, pattern: Pattern, key: Key) {
        if let Some(place) = self
            .queue
            .iter()
            .take(SHALLOW)
            .position(|entry| entry.1 == key)
        {
            self.queue.remove(place);
        } else {
            self.spill();
            self.unchain(pattern, key);
        }
    }

    fn spill(&mut self) {
        while let Some((pattern, key, order)) = self.queue.pop_front() {
            self.chain(pattern, key, order, None);
        }
    }

    fn chain(&mut self, pattern: Pattern, key: Key, order: u64, after: Option<Key>) {
        self.chains.insert(pattern, key, order, after);
        match self.masks.iter_mut().find(|known| known.0 == pattern.mask) {
            Some(known) => known.1 += 1,
            None => self.masks.push((pattern.mask, 1)),
        }
    }

    fn unchain(&mut self, pattern: Pattern, key: Key) {
        self.chains.remove(pattern, key);
        self.masks.retain_mut(|known| {
            known.1 -= usize::from(known.0 == pattern.mask);
            known.1 > 0
        });
    }
}

/// Messages that wait for a receive.
pub(super) struct Unexpected {
    queue: VecDeque<(u64, Key)>,
    /// Every chained message under each of these masks. The first is 0: the order of arrival.
    indexes: Vec<(u64, Chains<u64>)>,
    chained: usize,
}

impl Unexpected {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            indexes: vec![(0, Chains::new())],
            chained: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.chained == 0
    }

    #[inline]
    pub fn push(&mut self, tag: u64, key: Key) {
        self.queue.push_back((tag, key));
    }

    /// The oldest message that the pattern accepts, and its tag.
    pub fn find(&mut self, pattern: Pattern, remove: bool) -> Option<(Key, u64)> {
        if self.chained > 0 {
            let found = self.index(pattern.mask).chain(pattern.bits).next();
            if let Some((key, tag)) = found {
                if remove {
                    self.unchain(tag, key);
                }
                return found;
            }
        }
        match self
            .queue
            .iter()
            .take(SHALLOW)
            .position(|entry| pattern.accepts(entry.0))
        {
            Some(0) if remove => self.queue.pop_front(),
            Some(place) if remove => self.queue.remove(place),
            Some(place) => Some(self.queue[place]),
            None if self.queue.len() <= SHALLOW => None,
            None => {
                self.spill();
                return self.find(pattern, remove);
            }
        }
        .map(|(tag, key)| (key, tag))
    }

    /// Removes a message that is waiting.
    pub fn remove(&mut self, tag: u64, key: Key) {
        self.spill();
        self.unchain(tag, key);
    }

    fn index(&mut self, mask: u64) -> &Chains<u64> {
        let place = self
            .indexes
            .iter()
            .position(|index| index.0 == mask)
            .unwrap_or_else(|| {
                if self.indexes.len() == MASKS {
                    self.indexes.remove(1);
                }
                let mut chains = Chains::new();
                for (key, tag) in self.indexes[0].1.chain(0) {
                    chains.insert(tag & mask, key, tag, None);
                }
                self.indexes.push((mask, chains));
                self.indexes.len() - 1
            });
        &self.indexes[place].1
    }

    fn spill(&mut self) {
        self.chained += self.queue.len();
        for (tag, key) in self.queue.drain(..) {
            for (mask, chains) in &mut self.indexes {
                chains.insert(tag & *mask, key, tag, None);
            }
        }
    }

    fn unchain(&mut self, tag: u64, key: Key) {
        self.chained -= 1;
        for (mask, chains) in &mut self.indexes {
            chains.remove(tag & *mask, key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ucs::slab::Slab;

    /// A seeded generator of numbers below a bound.
    fn dice(mut state: u64) -> impl FnMut(u64) -> u64 {
        move |bound| {
            state = state
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            (state >> 33) % bound
        }
    }

    fn pattern(roll: &mut impl FnMut(u64) -> u64) -> Pattern {
        let mask = if roll(4) == 0 { roll(256) } else { !0 };
        Pattern::new(roll(256), mask)
    }

    #[test]
    fn receives_agree_with_a_list() {
        for seed in 0..20 {
            let mut roll = dice(seed);
            let (mut keys, mut real) = (Slab::new(), Receives::new());
            let mut list: Vec<(Pattern, Key, u64)> = Vec::new();
            let mut taken = Vec::new();
            for order in 0..3000 {
                match roll(10) {
                    0..=2 => {
                        list.push((pattern(&mut roll), keys.insert(()), order));
                        let (pattern, key, _) = list[list.len() - 1];
                        real.post(pattern, key, order);
                    }
                    3 if !list.is_empty() => {
                        let (pattern, key, _) = list.remove(roll(list.len() as u64) as usize);
                        real.remove(pattern, key);
                        keys.remove(key);
                    }
                    4 if roll(4) == 0 && !taken.is_empty() => {
                        let entry: (_, _, _) = taken.swap_remove(0);
                        real.restore(entry.0, entry.1, entry.2);
                        list.push(entry);
                        list.sort_by_key(|entry| entry.2);
                    }
                    _ => {
                        let tag = roll(256);
                        let place = list.iter().position(|entry| entry.0.accepts(tag));
                        let expected = place.map(|place| list.remove(place));
                        assert_eq!(real.take(tag), expected.map(|entry| entry.1));
                        taken.extend(expected);
                    }
                }
                assert_eq!(real.is_empty(), list.is_empty());
            }
        }
    }

    #[test]
    fn unexpected_messages_agree_with_a_list() {
        for seed in 0..20 {
            let mut roll = dice(seed);
            let (mut keys, mut real) = (Slab::new(), Unexpected::new());
            let mut list: Vec<(Key, u64)> = Vec::new();
            for _ in 0..3000 {
                match roll(20) {
                    0..=5 => {
                        let (key, tag) = (keys.insert(()), roll(256));
                        real.push(tag, key);
                        list.push((key, tag));
                    }
                    6 if !list.is_empty() => {
                        let (key, tag) = list.remove(roll(list.len() as u64) as usize);
                        real.remove(tag, key);
                        keys.remove(key);
                    }
                    _ => {
                        let (pattern, remove) = (pattern(&mut roll), roll(3) > 0);
                        let place = list.iter().position(|entry| pattern.accepts(entry.1));
                        assert_eq!(real.find(pattern, remove), place.map(|place| list[place]));
                        if let Some(place) = place.filter(|_| remove) {
                            keys.remove(list.remove(place).0);
                        }
                    }
                }
                assert_eq!(real.is_empty(), list.is_empty());
            }
        }
    }
}
