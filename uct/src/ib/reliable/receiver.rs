//! One direction of a link, at the receiving end: packets in any order become messages in order.

use std::collections::VecDeque;

use super::packet::Kind;
use super::sender::MAX_WINDOW;
use super::spares::Spares;
use crate::{Attr, Message};

/// The most packets that all of a station's links keep for being early. More count as lost.
const MAX_EARLY: usize = 4096;

/// A numbered packet.
#[derive(Clone, Copy)]
pub struct Incoming<B> {
    pub kind: Kind,
    pub id: u8,
    pub bytes: B,
}

/// What a link holds while a packet is missing, or a message is incomplete.
#[derive(Default)]
pub struct Intake {
    /// Entry n is for packet `next + n`. The last one is filled.
    early: VecDeque<Option<Incoming<Box<[u8]>>>>,
    parts: Vec<u8>,
}

/// What a station's receivers share.
pub struct Intakes {
    pub spares: Spares<Intake>,
    early: usize,
}

impl Intakes {
    pub fn new() -> Self {
        let spares = Spares::new();
        Self { spares, early: 0 }
    }

    /// Counts the early packets of a receiver that joins the station.
    pub fn admit(&mut self, receiver: &Receiver) {
        self.early += receiver.held().count_ones() as usize;
    }

    /// Stops counting those of one that leaves it.
    pub fn dismiss(&mut self, receiver: &Receiver) {
        self.early -= receiver.held().count_ones() as usize;
    }
}

/// What a packet completed.
pub enum Delivery<'a> {
    Message(Message<'a>),
    Body(&'a [u8]),
}

/// Why nothing more will be delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Closed,
    Malformed,
}

pub struct Receiver {
    intake: Option<Box<Intake>>,
    /// The number of the first packet that is missing.
    next: u32,
}

impl Receiver {
    pub fn new(next: u32) -> Self {
        Self { intake: None, next }
    }

    #[inline]
    pub fn ack(&self) -> u32 {
        self.next
    }

    #[inline]
    pub fn has_gaps(&self) -> bool {
        self.intake.as_ref().is_some_and(|it| !it.early.is_empty())
    }

    #[cfg(test)]
    pub fn holds_memory(&self) -> bool {
        self.intake.is_some()
    }

    /// Bit n is set if packet `ack + n` has arrived.
    pub fn held(&self) -> u128 {
        let early = self.intake.iter().flat_map(|intake| &intake.early);
        early
            .rev()
            .fold(0, |bits, packet| bits << 1 | u128::from(packet.is_some()))
    }

    #[inline]
    pub fn accept(
        &mut self,
        intakes: &mut Intakes,
        seq: u32,
        packet: Incoming<&[u8]>,
        mut deliver: impl FnMut(Delivery<'_>),
    ) -> Result<(), End> {
        if seq != self.next {
            self.keep(intakes, seq.wrapping_sub(self.next) as usize, packet);
            return Ok(());
        }
        self.consume(intakes, packet, &mut deliver)?;
        while let Some(intake) = &mut self.intake {
            intake.early.pop_front();
            if let Some(Incoming { kind, id, bytes }) =
                intake.early.front_mut().and_then(Option::take)
            {
                intakes.early -= 1;
                let bytes = &*bytes;
                self.consume(intakes, Incoming { kind, id, bytes }, &mut deliver)?;
                continue;
            }
            let is_empty = |it: &mut Box<Intake>| it.early.is_empty() && it.parts.is_empty();
            if let Some(intake) = self.intake.take_if(is_empty) {
                intakes.spares.give(intake);
            }
            break;
        }
        Ok(())
    }

    /// Keeps a packet that is `ahead` of the missing one, unless it is a duplicate.
    #[cold]
    fn keep(&mut self, intakes: &mut Intakes, ahead: usize, packet: Incoming<&[u8]>) {
        if ahead >= MAX_WINDOW || intakes.early >= MAX_EARLY {
            return;
        }
        let early = &mut self
            .intake
            .get_or_insert_with(|| intakes.spares.take())
            .early;
        if early.len() <= ahead {
            early.resize_with(ahead + 1, || None);
        }
        early[ahead].get_or_insert_with(|| {
            intakes.early += 1;
            let (kind, id, bytes) = (packet.kind, packet.id, packet.bytes.into());
            Incoming { kind, id, bytes }
        });
    }

    #[inline]
    fn consume(
        &mut self,
        intakes: &mut Intakes,
        Incoming { kind, id, bytes }: Incoming<&[u8]>,
        deliver: &mut impl FnMut(Delivery<'_>),
    ) -> Result<(), End> {
        self.next = self.next.wrapping_add(1);
        let begun = self.intake.as_ref().is_some_and(|it| !it.parts.is_empty());
        match kind {
            Kind::Message if !begun => deliver(message(id, bytes)?),
            Kind::Body if !begun => deliver(Delivery::Body(bytes)),
            Kind::Fin if !begun => return Err(End::Closed),
            Kind::Message | Kind::Part => {
                let parts = &mut self
                    .intake
                    .get_or_insert_with(|| intakes.spares.take())
                    .parts;
                if parts.len() + bytes.len() > size_of::<u64>() + Attr::MIN_WHOLE {
                    return Err(End::Malformed);
                }
                parts.extend_from_slice(bytes);
                if kind == Kind::Message {
                    deliver(message(id, parts)?);
                    parts.clear();
                }
            }
            _ => return Err(End::Malformed),
        }
        Ok(())
    }
}

#[inline]
fn message(id: u8, bytes: &[u8]) -> Result<Delivery<'_>, End> {
    let (word, bytes) = bytes.split_first_chunk().ok_or(End::Malformed)?;
    let word = u64::from_le_bytes(*word);
    Ok(Delivery::Message(Message { id, word, bytes }))
}
