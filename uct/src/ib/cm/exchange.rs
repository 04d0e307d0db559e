//! One worker's SIDR requests, in both directions.
//!
//! A datagram is a request whose private data is its length and then its bytes. It has an
//! identifier of its own, which resolves the address and the route, sends, and ends with the reply.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::slab::{Key, Slab};
use ucs::{Error, Result};

use super::ids::{Channel, Data, Event, Id};
use crate::ib::reliable::{Arrival, Door, MIN_MTU};

/// The longest datagram.
pub const MTU: usize = size_of::<Data>() - 1;
const _: () = assert!(MTU >= MIN_MTU);

/// Comes before the station's identity in a reply, to tell it from another program's.
const MAGIC: [u8; 8] = *b"ferruxcm";
/// The requests that wait in the kernel for each listener.
const BACKLOG: i32 = 1024;
/// The arrivals that wait for the worker. More are lost.
const MAX_INBOX: usize = 1024;
const MAX_EVENTS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Route {
    pub local: IpAddr,
    pub remote: SocketAddr,
}

/// What an identifier is for.
#[expect(clippy::large_enum_variant, reason = "nearly all of them send")]
enum Role {
    /// With a token, it is a listener's. Without, the station's own.
    Listens(Option<u64>),
    Sends(Outgoing),
}

struct Outgoing {
    link: u64,
    route: Route,
    data: Data,
    start: Instant,
    has_left: bool,
}

/// An [`Arrival`] that owns its bytes.
pub enum Letter {
    Packet(Data, Option<(Key, Door)>),
    Receipt(u64, Route, Option<u64>),
}

impl Letter {
    pub fn arrival(&self) -> Arrival<'_, Route> {
        match *self {
            Self::Packet([len, ref bytes @ ..], door) => {
                let packet = bytes.get(..len.into()).unwrap_or_default();
                Arrival::Packet(packet, door.map(|door| door.1))
            }
            Self::Receipt(link, route, station) => Arrival::Receipt {
                link,
                route,
                station,
            },
        }
    }
}

pub struct Exchange {
    channel: Arc<Channel>,
    ids: Slab<(Id, Role)>,
    /// How many of them send, and the most that may.
    sending: usize,
    max_sending: usize,
    timeout: Duration,
    station: u64,
    pub inbox: VecDeque<Letter>,
}

impl Exchange {
    pub fn new(
        channel: &Arc<Channel>,
        station: u64,
        max_sending: usize,
        timeout: Duration,
    ) -> Self {
        Self {
            channel: Arc::clone(channel),
            ids: Slab::new(),
            sending: 0,
            max_sending: max_sending.max(1),
            timeout,
            station,
            inbox: VecDeque::with_capacity(MAX_INBOX),
        }
    }

    pub fn listen(&mut self, address: SocketAddr, token: Option<u64>) -> Result<(Key, SocketAddr)> {
        let open = || {
            let mut id = self.channel.id(self.ids.next_key().to_bits())?;
            id.bind(address)?;
            id.listen(BACKLOG).map(|()| id)
        };
        let id = open()
            .map_err(|cause| Error::os(format_args!("listen on {address} with rdma_cm"), cause))?;
        let bound = id.addresses()[0].unwrap_or(address);
        Ok((self.ids.insert((id, Role::Listens(token))), bound))
    }

    pub fn unlisten(&mut self, listener: Key) -> Option<u64> {
        let &(_, Role::Listens(Some(token))) = self.ids.get(listener)? else {
            return None;
        };
        self.ids.discard(listener);
        let is_its = |letter: &Letter| matches!(letter, Letter::Packet(_, Some((key, _))) if *key == listener);
        self.inbox.retain(|letter| !is_its(letter));
        Some(token)
    }

    /// Returns false while too many requests are under way.
    pub fn send(&mut self, from: IpAddr, route: Route, link: u64, parts: [&[u8]; 3]) -> bool {
        let start = Instant::now();
        if self.sending >= self.max_sending {
            // The kernel would go on repeating these for a minute.
            let is_late = |(_, role): &(Id, Role)| matches!(role, Role::Sends(it) if start - it.start >= self.timeout);
            let Some((late, _)) = self.ids.iter().find(|(_, entry)| is_late(entry)) else {
                return false;
            };
            self.finish(late);
        }
        let (mut data, mut len) = ([0; MTU + 1], 0);
        for part in parts {
            data[1 + len..][..part.len()].copy_from_slice(part);
            len += part.len();
        }
        data[0] = len as u8;
        let begin = || {
            let mut id = self.channel.id(self.ids.next_key().to_bits())?;
            id.resolve_address(from, route.remote, self.timeout)
                .map(|()| id)
        };
        match begin() {
            Ok(id) => {
                let outgoing = Outgoing {
                    link,
                    route,
                    data,
                    start,
                    has_left: false,
                };
                self.ids.insert((id, Role::Sends(outgoing)));
                self.sending += 1;
            }
            Err(cause) => ucs::debug!("cannot send to {} with rdma_cm: {cause}", route.remote),
        }
        true
    }

    fn finish(&mut self, key: Key) {
        self.ids.discard(key);
        self.sending -= 1;
    }

    pub fn is_flushed(&self) -> bool {
        let waits = |role: &Role| matches!(role, Role::Sends(it) if !it.has_left);
        !self.ids.iter().any(|(_, (_, role))| waits(role))
    }

    /// Handles a bounded number of the channel's events.
    pub fn serve(&mut self) {
        for _ in 0..MAX_EVENTS {
            let Some((tag, event)) = self.channel.next() else {
                return;
            };
            let letter = Key::from_bits(tag).and_then(|key| self.handle(key, event));
            if self.inbox.len() < MAX_INBOX {
                self.inbox.extend(letter);
            }
        }
    }

    fn handle(&mut self, key: Key, event: Event) -> Option<Letter> {
        let (id, outgoing, event) = match (self.ids.get_mut(key)?, event) {
            (&mut (_, Role::Listens(token)), Event::Request(request, data)) => {
                let [local, remote] = request.addresses();
                // If the reply fails, the sender only lacks one sign of life.
                let _ = request.reply([MAGIC, self.station.to_le_bytes()].as_flattened());
                let (local, remote) = (local?, remote?.ip());
                let door = token.map(|token| {
                    (
                        key,
                        Door {
                            token,
                            local,
                            remote,
                        },
                    )
                });
                return Some(Letter::Packet(data, door));
            }
            ((_, Role::Listens(_)), _) => return None,
            ((id, Role::Sends(outgoing)), event) => (id, outgoing, event),
        };
        let station = match event {
            Event::AddressResolved if id.resolve_route(self.timeout).is_ok() => return None,
            Event::RouteResolved if id.request(&outgoing.data).is_ok() => {
                outgoing.has_left = true;
                return None;
            }
            Event::Reply(data) => {
                let station = data.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk);
                Some(station.copied().map(u64::from_le_bytes))
            }
            Event::Refused => Some(None),
            _ => None,
        };
        let receipt =
            station.map(|station| Letter::Receipt(outgoing.link, outgoing.route, station));
        self.finish(key);
        receipt
    }
}
