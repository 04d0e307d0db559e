//! Active messages at their receiver. They are sent like tagged ones.

use ucs::{Status, slab::Key};
use uct::{Burst, Caps, Flow};

use super::direct::LONGEST_KEY;
use super::engine::{Core, Engine};
use super::held::{Envelope, Place, Source};
use super::inbound::Target;
use super::{ActiveFlags, ActiveMessage, EndpointId, Event, Held, Iov, wire};

/// The longest header of an active message. With any protocol header, it arrives whole.
pub const MAX_ACTIVE_HEADER: usize = uct::Attr::MIN_WHOLE - size_of::<wire::Offer>() - LONGEST_KEY;

/// The word of an active message.
#[inline]
pub(super) fn word(id: u16, flags: ActiveFlags, header_len: usize) -> u64 {
    u64::from(id) | u64::from(flags.bits()) << 16 | (header_len as u64) << 32
}

#[inline(always)]
fn header_len(word: u64) -> usize {
    (word >> 32) as usize
}

fn split_header(word: u64, bytes: &[u8]) -> Result<(&[u8], &[u8]), Status> {
    let parts = bytes.split_at_checked(header_len(word));
    parts
        .filter(|(header, _)| header.len() <= MAX_ACTIVE_HEADER)
        .ok_or(Status::Protocol)
}

/// The message whose header and payload are these `bytes`, which [`split_header`] has accepted.
#[inline(always)]
pub(super) fn lent(from: Key, word: u64, bytes: Iov) -> ActiveMessage {
    let len = header_len(word);
    let payload = Iov {
        address: bytes.address + len,
        len: bytes.len - len,
    };
    describe(from, word, (payload, Iov { len, ..bytes }))
}

#[inline(always)]
fn describe(from: Key, word: u64, (payload, header): (Iov, Iov)) -> ActiveMessage {
    ActiveMessage {
        id: word as u16,
        from: EndpointId(from),
        flags: ActiveFlags::from_bits_truncate((word >> 16) as u8),
        header,
        payload,
        rendezvous: false,
        held: None,
    }
}

impl Engine {
    /// Whether messages with this id always arrive held. Otherwise they may be lent, with no copy.
    pub fn active_hold(&mut self, id: u16, hold: bool) {
        match hold {
            true => self.core.hold_ids.insert(id),
            false => self.core.hold_ids.remove(&id),
        };
    }
}

impl Core {
    pub fn raise_held(&mut self, key: Key) {
        let message = &mut self.held[key];
        message.place = Place::Claimed;
        self.events.push(Event::Active(ActiveMessage {
            rendezvous: matches!(message.source, Source::Offered(_)),
            held: Some(Held(key)),
            ..describe(message.from, message.word, message.expose(key))
        }));
    }

    /// Raises a whole message where it lies, and returns whether that was possible.
    #[inline(always)]
    pub fn lend_active(&mut self, path: Key, from: Key, word: u64, bytes: &[u8]) -> bool {
        let may = split_header(word, bytes).is_ok() && self.lends(path) && !self.must_hold(word);
        if may {
            self.lent = true;
            self.events.lend(from, word, bytes);
        }
        may
    }

    /// Lends the first messages of a burst, and returns how many.
    #[inline(never)]
    pub fn actives_arrived(&mut self, path: Key, from: Key, burst: Burst<'_>) -> (usize, Flow) {
        if !self.lends(path) {
            return (0, Flow::Continue);
        }
        let mut count = 0;
        for message in burst {
            if split_header(message.word, message.bytes).is_err() || self.must_hold(message.word) {
                break;
            }
            self.events.lend(from, message.word, message.bytes);
            count += 1;
        }
        self.lent |= count > 0;
        (count, Flow::Borrow)
    }

    #[inline(always)]
    fn lends(&self, path: Key) -> bool {
        let iface = &self.ifaces[self.paths[path].iface.index()];
        iface.attr.caps.contains(Caps::LENDS)
    }

    #[inline(always)]
    fn must_hold(&self, word: u64) -> bool {
        !self.hold_ids.is_empty() && self.hold_ids.contains(&(word as u16))
    }

    /// A whole message arrived that cannot be lent.
    pub fn copy_active(&mut self, from: Key, word: u64, bytes: &[u8]) -> Result<Flow, Status> {
        let (header, payload) = split_header(word, bytes)?;
        let key = self.hold_active(from, word, header, payload.len())?;
        self.held[key].fill(payload);
        self.raise_held(key);
        Ok(Flow::Continue)
    }

    fn hold_active(
        &mut self,
        from: Key,
        word: u64,
        header: &[u8],
        len: usize,
    ) -> Result<Key, Status> {
        let envelope = Envelope {
            from,
            word,
            len,
            ack: 0,
            place: Place::Arriving,
        };
        self.hold(envelope, Source::Eager(0), len, Some(header))
    }

    pub fn long_active_arrived(
        &mut self,
        from: Key,
        word: u64,
        bytes: &[u8],
    ) -> Result<Flow, Status> {
        let (wire::Long { len, .. }, rest) = wire::split(bytes)?;
        let (header, first) = split_header(word, rest)?;
        let key = self.hold_active(from, word, header, len as usize)?;
        let flow = self.receive(from, Target::Held(key), len, first);
        flow.inspect_err(|&cause| self.lose(key, cause))
    }

    pub fn active_offered(&mut self, from: Key, word: u64, bytes: &[u8]) -> Result<(), Status> {
        let key = self.hold_offer(from, word, Place::Arriving, bytes, true)?;
        self.raise_held(key);
        Ok(())
    }
}
