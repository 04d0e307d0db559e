//! One direction of a link, at the sending end: what is unacknowledged, and what may leave next.
//!
//! Nothing is resent on a hunch. A packet is lost once the receiver has reported one that left
//! well after it, or has answered a later probe. So a receiver that is only late costs no copies.

use std::collections::VecDeque;

use super::packet::{Kind, precedes};
use super::spares::Spares;
use crate::ib::brief::Brief;

/// The most packets that one acknowledgement describes, and so the widest window.
pub const MAX_WINDOW: usize = u128::BITS as usize;
const FIRST_WINDOW: u8 = 32;
/// Enough to notice a loss from the packets behind it.
const MIN_WINDOW: u8 = 4;
/// A packet may be overtaken by fewer than this many without counting as lost.
const REORDERING: u32 = 3;
/// Senders learn of completion only when everything is acknowledged. A link that has taken this
/// many packets without that takes no more until it happens.
const MAX_UNDRAINED: u32 = 4096;
/// A path that carries this many probes, but never the packet that they ask about, never will.
const MAX_FUTILE: u16 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    /// Not sent yet, or lost.
    Due,
    Flying,
    Arrived,
}

/// Where a packet's bytes are kept.
#[derive(Clone, Copy, Debug)]
enum Store {
    /// From this position among all that the flight has held.
    Queue(usize),
    /// A message's word and its brief payload.
    Own([[u8; 8]; 1 + Brief::MAX / 8]),
}

#[derive(Clone, Copy, Debug)]
struct Slot {
    store: Store,
    /// When it last left, counted in the link's transmissions.
    order: u32,
    len: u16,
    kind: Kind,
    id: u8,
    fate: Fate,
    resent: bool,
}

/// The unacknowledged packets, without their headers.
#[derive(Default)]
pub struct Flight {
    bytes: VecDeque<u8>,
    /// The position of the first of `bytes`.
    origin: usize,
    slots: VecDeque<Slot>,
    /// How many slots, from the first, have left at least once.
    sent: usize,
    /// How many of those are flying, and how many are due again.
    flying: usize,
    lost: usize,
    undrained: u32,
    futile: u16,
}

/// A packet that should leave now.
pub struct Outgoing<'a> {
    pub seq: u32,
    pub kind: Kind,
    pub id: u8,
    pub bytes: [&'a [u8]; 2],
}

/// What the receiver said.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    /// The first packet that it lacks.
    pub ack: u32,
    /// Bit n is set if it has packet `ack + n`.
    pub held: u128,
    /// The probe that it answers.
    pub probe: Option<u32>,
}

/// What a [`Report`] changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    Nothing,
    Headway,
    /// Everything is acknowledged now.
    Drained,
    /// Probes arrive, but one packet never does.
    Futile,
}

pub struct Sender {
    flight: Option<Box<Flight>>,
    /// The number of the oldest unacknowledged packet, or of the next one.
    first: u32,
    /// Counts transmissions, of packets and of probes.
    order: u32,
    /// Losses of packets that left before this belong to a congestion that has been answered.
    calm_from: u32,
    /// How many packets may be flying. A loss halves it, and it grows by one a round trip.
    window: u8,
    growth: u8,
}

impl Sender {
    pub fn new(first: u32) -> Self {
        Self {
            flight: None,
            first,
            order: first,
            calm_from: first,
            window: FIRST_WINDOW,
            growth: 0,
        }
    }

    #[inline]
    pub fn unacknowledged(&self) -> usize {
        self.flight.as_ref().map_or(0, |flight| flight.slots.len())
    }

    #[cfg(test)]
    pub fn holds_memory(&self) -> bool {
        self.flight.is_some()
    }

    /// How many more packets it takes, if `limit` may be unacknowledged.
    #[inline]
    pub fn room(&self, limit: usize) -> usize {
        match &self.flight {
            Some(flight) if flight.undrained >= MAX_UNDRAINED => 0,
            _ => limit.saturating_sub(self.unacknowledged()),
        }
    }

    /// Queues `parts` as packets of at most `size` bytes. The last is a `kind`, and so are the
    /// others unless that is a message.
    #[inline]
    pub fn push(
        &mut self,
        spares: &mut Spares<Flight>,
        (kind, id): (Kind, u8),
        parts: &[&[u8]],
        size: usize,
    ) {
        let flight = self.flight.get_or_insert_with(|| spares.take());
        let mut start = flight.origin.wrapping_add(flight.bytes.len());
        let mut left = 0;
        for &part in parts {
            flight.bytes.extend(part);
            left += part.len();
        }
        loop {
            let len = left.min(size);
            left -= len;
            let is_part = left > 0 && kind == Kind::Message;
            flight.slots.push_back(Slot {
                store: Store::Queue(start),
                order: 0,
                len: len as u16,
                kind: if is_part { Kind::Part } else { kind },
                id,
                fate: Fate::Due,
                resent: false,
            });
            flight.undrained += 1;
            start = start.wrapping_add(len);
            if left == 0 {
                break;
            }
        }
    }

    /// Takes a message only if it can leave at once, with nothing to allocate. `emit` is given its
    /// number, and may refuse.
    #[inline(always)]
    pub fn send_brief(
        &mut self,
        spares: &mut Spares<Flight>,
        limit: usize,
        (id, word, payload): (u8, u64, Brief<'_>),
        emit: impl FnOnce(u32) -> bool,
    ) -> Option<()> {
        if self.flight.is_none() {
            self.flight.get_or_insert(spares.try_take()?);
        }
        let flight = self.flight.as_deref_mut()?;
        let count = flight.slots.len();
        // If every slot is flying, none is due before this one.
        let is_clear = flight.flying == count
            && count < limit.min(self.window.into())
            && count != flight.slots.capacity()
            && flight.undrained < MAX_UNDRAINED;
        is_clear.then_some(())?;
        let slot = flight.slots.push_back_mut(Slot {
            store: Store::Own([word.to_le_bytes(); _]),
            order: self.order,
            len: (size_of::<u64>() + payload.bytes().len()) as u16,
            kind: Kind::Message,
            id,
            fate: Fate::Flying,
            resent: false,
        });
        if let Store::Own([_, room @ ..]) = &mut slot.store {
            payload.copy_to(zerocopy::transmute_mut!(room));
        }
        if !emit(self.first.wrapping_add(count as u32)) {
            flight.slots.pop_back();
            return None;
        }
        self.order = self.order.wrapping_add(1);
        (flight.sent, flight.flying) = (count + 1, count + 1);
        flight.undrained += 1;
        Some(())
    }

    /// Offers `emit` the packets that may leave, the lost ones first, until it refuses one.
    /// Returns false if it did.
    #[inline]
    pub fn transmit(&mut self, mut emit: impl FnMut(Outgoing<'_>) -> bool) -> bool {
        let Some(flight) = self.flight.as_deref_mut() else {
            return true;
        };
        let mut at = 0;
        while flight.flying < usize::from(self.window) {
            if flight.lost == 0 {
                at = flight.sent;
            }
            if at >= flight.slots.len().min(MAX_WINDOW) {
                break;
            }
            let slot = &flight.slots[at];
            if slot.fate == Fate::Due {
                let packet = Outgoing {
                    seq: self.first.wrapping_add(at as u32),
                    kind: slot.kind,
                    id: slot.id,
                    bytes: flight.bytes_of(slot),
                };
                if !emit(packet) {
                    return false;
                }
                let resent = at < flight.sent;
                let slot = &mut flight.slots[at];
                (slot.order, slot.fate, slot.resent) = (self.order, Fate::Flying, resent);
                self.order = self.order.wrapping_add(1);
                flight.lost -= usize::from(resent);
                flight.sent += usize::from(!resent);
                flight.flying += 1;
            }
            at += 1;
        }
        true
    }

    /// The number for a probe that leaves now.
    pub fn next_probe(&mut self) -> u32 {
        self.order = self.order.wrapping_add(1);
        self.order.wrapping_sub(1)
    }

    /// Makes everything that is flying due again.
    pub fn repeat(&mut self) {
        self.lose_before(self.order);
    }

    #[inline]
    pub fn acknowledge(&mut self, spares: &mut Spares<Flight>, report: Report) -> News {
        let count = report.ack.wrapping_sub(self.first) as usize;
        // A report that was overtaken by a later one is out of range too.
        let Some(flight) = self.flight.as_deref_mut().filter(|it| count <= it.sent) else {
            return News::Nothing;
        };
        let (mut arrivals, mut latest, mut disorder) = (0, None, report.held != 0);
        let held = u128::BITS - report.held.leading_zeros();
        for at in 0..flight.sent.min(count + held as usize) {
            let slot = &mut flight.slots[at];
            if slot.fate == Fate::Arrived || (at >= count && report.held >> (at - count) & 1 == 0) {
                continue;
            }
            match std::mem::replace(&mut slot.fate, Fate::Arrived) {
                Fate::Flying => flight.flying -= 1,
                _ => flight.lost -= 1,
            }
            arrivals += 1;
            disorder |= slot.resent;
            latest = latest
                .filter(|&it| precedes(slot.order, it))
                .or(Some(slot.order));
        }
        if count > 0 {
            flight.release(count);
            self.first = report.ack;
        }
        let drained = flight.slots.is_empty();
        if report.probe.is_some() && count == 0 {
            flight.futile += 1;
            if flight.futile >= MAX_FUTILE {
                return News::Futile;
            }
        }

        self.widen(arrivals);
        if let Some(mut flight) = self.flight.take_if(|_| drained) {
            flight.undrained = 0;
            spares.give(flight);
            // Keeps it within reach of `precedes`, however long the link goes without a loss.
            self.calm_from = self.order;
            return News::Drained;
        }
        if let Some(latest) = latest.filter(|_| disorder) {
            self.lose_before(latest.wrapping_sub(REORDERING - 1));
        }
        if let Some(probe) = report.probe {
            self.lose_before(probe);
        }
        if arrivals > 0 {
            News::Headway
        } else {
            News::Nothing
        }
    }

    #[inline]
    fn widen(&mut self, arrivals: usize) {
        let growth = usize::from(self.growth) + arrivals;
        let window = usize::from(self.window);
        if growth >= window {
            (self.window, self.growth) = ((window + 1).min(MAX_WINDOW) as u8, 0);
        } else {
            self.growth = growth as u8;
        }
    }

    #[cold]
    fn lose_before(&mut self, order: u32) {
        let Some(flight) = self.flight.as_deref_mut() else {
            return;
        };
        for slot in flight.slots.range_mut(..flight.sent) {
            if slot.fate != Fate::Flying || !precedes(slot.order, order) {
                continue;
            }
            slot.fate = Fate::Due;
            flight.flying -= 1;
            flight.lost += 1;
            if !precedes(slot.order, self.calm_from) {
                (self.window, self.growth) = ((self.window / 2).max(MIN_WINDOW), 0);
                self.calm_from = self.order;
            }
        }
    }
}

impl Flight {
    #[inline]
    fn bytes_of<'a>(&'a self, slot: &'a Slot) -> [&'a [u8]; 2] {
        let start = match &slot.store {
            Store::Queue(start) => start.wrapping_sub(self.origin),
            Store::Own(words) => return [&words.as_flattened()[..slot.len.into()], &[]],
        };
        let (front, back) = self.bytes.as_slices();
        let (end, seam) = (start + usize::from(slot.len), front.len());
        [
            &front[start.min(seam)..end.min(seam)],
            &back[start.saturating_sub(seam)..end.saturating_sub(seam)],
        ]
    }

    #[inline]
    fn release(&mut self, count: usize) {
        let len = self
            .slots
            .drain(..count)
            .filter(|it| matches!(it.store, Store::Queue(_)))
            .map(|it| usize::from(it.len))
            .sum();
        self.bytes.drain(..len);
        self.origin = self.origin.wrapping_add(len);
        self.sent -= count;
        self.futile = 0;
    }
}
