//! One worker's links: what their owner asks of them, and what time does to them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ucs::Status;
use ucs::slab::{Key, Slab};
use zerocopy::IntoBytes;

use super::arrival::Waiting;
use super::link::{Journey, Link, Owed, Peer, Phase};
use super::packet::{Header, Kind, Notice, Reason};
use super::patience::{Timing, Verdict};
use super::receiver::Intakes;
use super::sender::Flight;
use super::spares::Spares;
use super::{Desk, Post};
use crate::ib::brief::Brief;
use crate::{Attr, IfaceId, Rest, Sent, Sink};

/// No event tells of room on a full wire, which drains by itself.
const FULL_WIRE: Duration = Duration::from_micros(100);
/// The most that [`Rules::window`] counts for.
const MAX_BACKLOG: usize = 4096;

/// A station's settings.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub timing: Timing,
    /// A link is busy while this many of its packets are unacknowledged.
    pub window: usize,
    /// Whether a send is done once it is copied, rather than once it is acknowledged.
    pub early_completion: bool,
    /// How long an interface that is dropped waits for peers that take nothing.
    pub linger: Duration,
}

/// Who a station is.
#[derive(Clone, Copy)]
pub struct Identity {
    pub iface: IfaceId,
    pub station: u64,
    pub secret: [u8; 16],
    /// Random. A link's handle is its key under this mask, so a packet for an earlier station at
    /// the same place names no link.
    pub mask: u64,
}

pub struct Station<R> {
    pub identity: Identity,
    pub(super) rules: Rules,
    pub(super) links: Slab<Link<R>>,
    /// The links that may have output, and those that may wait for their peers.
    ready: VecDeque<Key>,
    watched: Vec<Key>,
    /// What needs the post, and arrived while that was in use.
    pub(super) calls: Vec<Waiting>,
    pub(super) notices: Vec<(R, Notice)>,
    pub(super) flights: Spares<Flight>,
    pub(super) intakes: Intakes,
    /// How many links have been granted to a listener's callers and not confirmed.
    pub(super) greeted: usize,
    pub(super) is_shut: bool,
    next_round: Instant,
}

/// A link between two stations. Dropping it resets the peer.
pub struct Detached<R> {
    link: Option<Link<R>>,
    journey: Arc<AtomicU8>,
}

impl<R> Drop for Detached<R> {
    fn drop(&mut self) {
        let end = match self.link {
            Some(_) => Journey::DROPPED,
            None => Journey::ATTACHED,
        };
        self.journey.store(end, Relaxed);
    }
}

impl<R: Copy + PartialEq> Station<R> {
    pub fn new(mut identity: Identity, mut rules: Rules, now: Instant) -> Self {
        rules.window = rules.window.clamp(1, MAX_BACKLOG);
        // No key has this bit, so no handle is 0.
        identity.mask |= 1 << 31;
        Self {
            identity,
            rules,
            links: Slab::new(),
            ready: VecDeque::new(),
            watched: Vec::new(),
            calls: Vec::new(),
            notices: Vec::new(),
            flights: Spares::new(),
            intakes: Intakes::new(),
            greeted: 0,
            is_shut: false,
            next_round: now + rules.timing.round(),
        }
    }

    #[inline]
    pub(super) fn handle(&self, key: Key) -> u64 {
        key.to_bits() ^ self.identity.mask
    }

    #[inline]
    pub(super) fn find(&mut self, handle: u64) -> Option<(Key, &mut Link<R>)> {
        let key = Key::from_bits(handle ^ self.identity.mask)?;
        Some((key, self.links.get_mut(key)?))
    }

    /// Starts a link to `station`, or with 0 to a listener.
    pub fn connect(&mut self, route: R, station: u64, secret: [u8; 16], token: u64) -> Key {
        let peer = Peer {
            route,
            station,
            handle: 0,
            moves: 0,
        };
        self.add(
            Link::new(Phase::Calling(secret), token, peer, 0),
            Owed::CALL,
        )
    }

    pub(super) fn add(&mut self, link: Link<R>, owed: Owed) -> Key {
        let key = self.links.insert(link);
        self.owe(key, owed);
        self.watch(key);
        key
    }

    /// Has the link transmit soon.
    #[inline]
    pub(super) fn owe(&mut self, key: Key, owed: Owed) {
        let link = &mut self.links[key];
        link.owed |= owed;
        if !std::mem::replace(&mut link.is_ready, true) {
            self.ready.push_back(key);
        }
    }

    #[inline]
    fn watch(&mut self, key: Key) {
        if !std::mem::replace(&mut self.links[key].is_watched, true) {
            self.watched.push(key);
        }
    }

    /// Takes a message, and returns how much of its payload. A body has no `head`.
    #[inline]
    pub fn send(
        &mut self,
        post: &mut impl Post<Route = R>,
        key: Key,
        head: Option<(u8, u64, &[u8])>,
        payload: &[u8],
    ) -> Result<(Sent, usize), Status> {
        let handle = self.handle(key);
        let link = self.links.get_mut(key).filter(|link| link.is_owned());
        let link = link.ok_or(Status::Closed)?;
        if head.is_some_and(|(_, _, header)| header.len() > Attr::MIN_WHOLE) {
            return Err(Status::InvalidParam);
        }
        let room = link.sender.room(self.rules.window);
        if room == 0 || !matches!(link.phase, Phase::Open) {
            return Ok((Sent::Busy, 0));
        }
        let size = post.mtu(link.peer.route) - Header::LEN;
        let taken = if let Some((id, word, header)) = head {
            let word = word.to_le_bytes();
            let (lead, whole) = (word.len() + header.len(), Attr::MIN_WHOLE - header.len());
            // A message that is cut fills the packets that its header needs, and no more.
            let taken = match payload.len() {
                len if len <= whole => len,
                _ => whole.min(lead.next_multiple_of(size) - lead),
            };
            let parts = [&word, header, &payload[..taken]];
            link.sender
                .push(&mut self.flights, (Kind::Message, id), &parts, size);
            taken
        } else {
            let taken = payload.len().min(room * size);
            link.sender.push(
                &mut self.flights,
                (Kind::Body, 0),
                &[&payload[..taken]],
                size,
            );
            taken
        };
        if !link.transmit(post, self.identity.station, handle) {
            self.owe(key, Owed::empty());
        }
        self.watch(key);
        Ok((self.verdict(), taken))
    }

    /// Sends a message at once, on a link that is watched already and has nothing else to do.
    #[inline(always)]
    pub fn send_brief(
        &mut self,
        post: &mut impl Post<Route = R>,
        key: Key,
        message @ (id, word, payload): (u8, u64, Brief<'_>),
    ) -> Option<Sent> {
        let handle = self.handle(key);
        let link = self.links.get_mut(key)?;
        (matches!(link.phase, Phase::Open) && link.is_watched && link.owed.is_empty())
            .then_some(())?;
        let (peer, receiver) = (&link.peer, &link.receiver);
        link.sender.send_brief(
            &mut self.flights,
            self.rules.window,
            message,
            #[inline(always)]
            |seq| {
                let header = Header::new(peer.handle, Kind::Message, id, seq, receiver.ack());
                post.send_brief(peer.route, handle, header.lead(word), payload)
            },
        )?;
        Some(self.verdict())
    }

    #[inline(always)]
    fn verdict(&self) -> Sent {
        match self.rules.early_completion {
            true => Sent::Done,
            false => Sent::Queued,
        }
    }

    /// Sends what the links owe, in turn, as far as the wire has room.
    #[inline]
    pub fn transmit(&mut self, post: &mut impl Post<Route = R>) {
        while let Some((route, notice)) = self.notices.pop() {
            // If it does not fit, the peer asks again.
            post.send(route, Desk::Worker, 0, [notice.as_bytes(), &[], &[]]);
        }
        while let Some(key) = self.ready.pop_front() {
            let handle = self.handle(key);
            let Some(link) = self.links.get_mut(key) else {
                continue;
            };
            if !link.transmit(post, self.identity.station, handle) {
                return self.ready.push_back(key);
            }
            link.is_ready = false;
        }
    }

    pub fn close(&mut self, key: Key) {
        let Some(link) = self.links.get_mut(key) else {
            return;
        };
        match link.phase {
            Phase::Calling(_) => self.links.discard(key),
            Phase::Open => {
                link.phase = Phase::Closing;
                link.sender.push(&mut self.flights, (Kind::Fin, 0), &[], 0);
                self.owe(key, Owed::empty());
                self.watch(key);
            }
            Phase::Greeted(_) | Phase::Closing | Phase::Away(_) => {}
        }
    }

    /// Forgets a link, and tells its owner why. With a `reason`, the peer is told too.
    #[cold]
    pub(super) fn end(
        &mut self,
        key: Key,
        cause: Status,
        reason: Option<Reason>,
        sink: &mut dyn Sink,
    ) {
        let Some(link) = self.links.remove(key) else {
            return;
        };
        self.intakes.dismiss(&link.receiver);
        self.greeted -= usize::from(matches!(link.phase, Phase::Greeted(Some(_))));
        if let Some(reason) = reason {
            let notice = Notice::gone(link.peer.handle, self.handle(key), reason);
            self.notices.push((link.peer.route, notice));
        }
        if link.is_owned() {
            sink.closed(link.token, cause);
        }
    }

    /// Ends the links that a listener has granted and not reported.
    pub fn dismiss_callers(&mut self, listener: u64, sink: &mut dyn Sink) {
        for key in self.links.keys().collect::<Vec<_>>() {
            if matches!(self.links[key].phase, Phase::Greeted(Some(token)) if token == listener) {
                self.end(key, Status::Closed, Some(Reason::Ended), sink);
            }
        }
    }

    /// Ends every link, because the wire has failed.
    #[cold]
    pub fn fail(&mut self, cause: Status, sink: &mut dyn Sink) -> usize {
        let keys: Vec<Key> = self.links.keys().collect();
        keys.iter()
            .for_each(|&key| self.end(key, cause, None, sink));
        keys.len()
    }

    pub fn tick(&mut self, now: Instant, sink: &mut dyn Sink) {
        let timing = self.rules.timing;
        if now >= self.next_round {
            self.next_round = now + timing.round();
            self.flights.trim();
            self.intakes.spares.trim();
            for (key, link) in self.links.iter_mut().filter(|(_, link)| !link.waits()) {
                link.patience.idle(&timing);
                if link.waits() && !std::mem::replace(&mut link.is_watched, true) {
                    self.watched.push(key);
                }
            }
        }
        let mut watched = std::mem::take(&mut self.watched);
        watched.retain(|&key| self.look_after(key, now, sink));
        self.watched = watched;
    }

    /// Acts on a link's timer. Returns whether it still waits.
    fn look_after(&mut self, key: Key, now: Instant, sink: &mut dyn Sink) -> bool {
        let Some(link) = self.links.get_mut(key) else {
            return false;
        };
        if !link.waits() {
            link.is_watched = false;
            link.patience.restart();
            return false;
        }
        let verdict = link.patience.judge(&self.rules.timing, now);
        match (&link.phase, verdict) {
            (Phase::Away(journey), _) => match journey.load(Relaxed) {
                Journey::UNDER_WAY => link.patience.vouched(),
                Journey::DROPPED => self.end(key, Status::Closed, Some(Reason::Ended), sink),
                // The peer has had a whole time-out to learn of the move.
                _ if verdict == Verdict::GiveUp => self.end(key, Status::Closed, None, sink),
                _ => {}
            },
            (_, Verdict::Wait) => {}
            (_, Verdict::Probe) => self.owe(key, Owed::CALL),
            (_, Verdict::Inquire) => self.owe(key, Owed::CALL | Owed::INQUIRY),
            (Phase::Calling(_), Verdict::GiveUp) => self.end(key, Status::Unreachable, None, sink),
            (_, Verdict::GiveUp) => self.end(key, Status::PeerTimeout, Some(Reason::Ended), sink),
        }
        true
    }

    /// Whether a send that counts as done may be unacknowledged.
    #[inline]
    pub fn needs_minding(&self) -> bool {
        self.rules.early_completion && !self.watched.is_empty()
    }

    /// Stands in for [`tick`](Self::tick) while the owner is away. It asks what has arrived, and
    /// gives no link up.
    pub fn insist(&mut self, now: Instant) {
        let mut watched = std::mem::take(&mut self.watched);
        watched.retain(|&key| {
            let Some(link) = self.links.get_mut(key) else {
                return false;
            };
            link.is_watched = link.waits();
            let stays = link.is_watched;
            if link.sender.unacknowledged() == 0 {
                link.patience.restart();
            } else if link.patience.judge(&self.rules.timing, now) != Verdict::Wait {
                link.patience.vouched();
                self.owe(key, Owed::CALL);
            }
            stays
        });
        self.watched = watched;
    }

    /// How long the station can do without a tick, after it has transmitted.
    pub fn rest(&mut self, now: Instant) -> Rest {
        if self.links.is_empty() {
            return Rest::Idle;
        } else if !self.ready.is_empty() {
            return Rest::For(FULL_WIRE);
        }
        let mut until = self.next_round;
        for &key in &self.watched {
            if let Some(link) = self.links.get_mut(key).filter(|link| link.waits()) {
                until = until.min(link.patience.due(&self.rules.timing, now));
            }
        }
        Rest::For(until.saturating_duration_since(now))
    }

    /// Closes every link and grants no more, before the station is dropped.
    pub fn shut(&mut self) {
        self.is_shut = true;
        for key in self.links.keys().collect::<Vec<_>>() {
            self.close(key);
        }
    }

    /// How many packets of closed links are unacknowledged, apart from those that close them.
    pub fn undelivered(&self) -> usize {
        let links = self.links.iter();
        links
            .map(|(_, link)| link.sender.unacknowledged().saturating_sub(1))
            .sum()
    }

    /// Repeats the last words, which nobody will be left to resend.
    pub fn repeat(&mut self) {
        for key in self.links.keys().collect::<Vec<_>>() {
            self.links[key].sender.repeat();
            self.owe(key, Owed::empty());
        }
    }

    pub fn has_output(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn detach(&mut self, key: Key) -> Option<Detached<R>> {
        let link = self.links.get_mut(key)?;
        if !matches!(link.phase, Phase::Open) {
            return None;
        }
        let journey = Arc::new(AtomicU8::new(Journey::UNDER_WAY));
        let mut stand_in = Link::new(
            Phase::Away(Arc::clone(&journey)),
            0,
            link.peer,
            link.session,
        );
        stand_in.is_ready = std::mem::take(&mut link.is_ready);
        stand_in.is_watched = std::mem::take(&mut link.is_watched);
        let link = std::mem::replace(link, stand_in);
        self.intakes.dismiss(&link.receiver);
        self.watch(key);
        let link = Some(link);
        Some(Detached { link, journey })
    }

    /// Adopts a link, whose route must be valid here. Its probes tell the peer of the move.
    pub fn attach(&mut self, mut detached: Detached<R>, token: u64) -> Key {
        let mut link = detached.link.take().expect("a link is attached once");
        (link.token, link.unannounced) = (token, true);
        link.moves = link.moves.wrapping_add(1);
        self.intakes.admit(&link.receiver);
        self.add(link, Owed::CALL | Owed::ACK)
    }
}
