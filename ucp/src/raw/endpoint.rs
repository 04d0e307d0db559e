//! The state kept for one peer, and its end.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::HashMap;
use ucs::log::Level;
use ucs::{Error, Status, slab::Key};
use uct::{Board, IfaceId, Link, SharedMemory};
use zerocopy::IntoBytes;

use super::engine::{Chore, Core, Engine};
use super::flush::Waits;
use super::inbound::Inbound;
use super::outbound::{Controls, Outgoing};
use super::rails::{Landing, Rail};
use super::rendezvous::Claims;
use super::select::Plan;
use super::stream::Stream;
use super::{EndpointId, Event, origin, wire};

/// A message link. Its key is the token that the transport knows it by.
pub(super) struct Path {
    pub iface: IfaceId,
    pub link: Link,
    /// None until the peer has said who it is.
    pub endpoint: Option<Key>,
    /// The cookie of the listener that it came through.
    pub listener: Option<u64>,
    /// The ticket of the client that opened it, until the server has accepted.
    pub ticket: Option<u64>,
    /// Whether it is a client's socket to a listener. Behind NAT, no other link would connect.
    pub dialed: bool,
    /// The endpoint that opened it as a rail.
    pub rail_of: Option<Key>,
    /// The latest stripe, if the peer opened it as a rail.
    pub landing: Option<Box<Landing>>,
}

/// A path, with its details at hand.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub path: Key,
    pub iface: IfaceId,
    pub link: Link,
}

/// A one-sided lane. It connects when it is first used.
pub(super) struct Lane {
    pub iface: IfaceId,
    /// The [code](wire::device_code) and the address of the peer's interface.
    pub code: u32,
    pub address: Vec<u8>,
    pub link: Option<Link>,
    /// The paths of the endpoint's message links when they were last found to lead to its process.
    pub vouched_by: Option<[Option<Key>; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Nothing was sent yet, so it can still take over a link that the peer opens.
    Silent,
    /// It has sent `KNOCK` and nothing else, so it still can.
    Knocking,
    /// A client, with this ticket, whose server has not accepted.
    Dialing(u64),
    /// A server whose link to its client, on a faster network, has yet to connect.
    Joining,
    Open,
}

/// How an endpoint that has two links uses them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Links {
    /// Each end sends on its own.
    Crossed,
    /// The peer's brought only a `KNOCK`, so the peer will give it up for ours.
    Knocked,
    /// This end will move to the peer's, between two messages.
    Invited,
    /// The peer may send on the one that we send on.
    Merged,
}

/// Who is at the other end.
pub(super) struct Peer {
    pub worker: u64,
    pub context: u64,
    pub address: Vec<u8>,
}

pub(super) struct Endpoint {
    /// Host messages shorter than this skip the queue. Zero while anything could be overtaken.
    pub inline_below: usize,
    /// The route's link while eager messages may [go at once](uct::Worker::send_at_once) on it.
    pub express: Link,
    /// The link that we send on.
    pub route: Option<Route>,
    /// The other link, if both ends spoke before either had heard the other.
    pub spare: Option<Route>,
    pub links: Links,
    pub status: Result<(), Status>,
    pub phase: Phase,
    pub plan: Arc<Plan>,
    pub lanes: Vec<Lane>,
    pub rails: Vec<Rail>,
    pub peer: Option<Peer>,
    /// Its key in the table of pairs.
    pub pair: Option<(u64, u64)>,
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    pub cookie: u64,
    /// Whether the caller has it from `connect`, `dial` or `accept`, and has not closed it.
    pub owned: bool,
    /// Whether the caller has closed it.
    pub left: bool,
    /// Whether the peer has closed its end.
    pub peer_done: bool,
    /// It goes as soon as its requests have ended.
    pub retiring: bool,
    /// It goes as soon as no copy is under way.
    pub forcing: bool,
    /// Whether the peer asked us to hold back, and whether we asked it.
    pub throttled: bool,
    /// Whether the peer has begun a long message since this end last posted one.
    pub is_owed_reply: bool,
    pub throttling: bool,
    pub listed_busy: bool,
    /// Why a link failed. A timer ends the endpoint, unless its links all end first.
    pub doom: Option<Status>,
    /// What more is known of why it fails.
    pub remark: Option<Box<str>>,

    /// Answers and notices, which may overtake everything else.
    pub controls: Controls,
    /// Payloads that the peer asked for. Nothing holds these back.
    pub replies: VecDeque<Key>,
    /// The caller's operations, in order.
    pub queue: VecDeque<Key>,
    pub outgoing: Option<Outgoing>,
    /// The outgoing message's header.
    pub header: Vec<u8>,
    pub draining: Vec<Key>,
    pub inbound: Inbound,
    pub stream: Stream,
    pub requests: usize,
    pub waits: Waits,

    /// The claim words of our offers, and of the peer's.
    pub claims: Claims,
    pub their_board: Option<Board>,
    /// The peer's messages that it may still retract, by its request.
    pub offers: HashMap<u64, Key>,
    /// Says which of the peer's regions are mapped.
    pub ledger: Option<Arc<SharedMemory>>,
}

impl Endpoint {
    pub fn new(route: Route, plan: Arc<Plan>, phase: Phase) -> Self {
        Self {
            inline_below: 0,
            express: Link::NONE,
            route: Some(route),
            spare: None,
            links: Links::Crossed,
            left: false,
            status: Ok(()),
            phase,
            plan,
            lanes: Vec::new(),
            rails: Vec::new(),
            peer: None,
            pair: None,
            sockets: None,
            cookie: 0,
            owned: false,
            peer_done: false,
            retiring: false,
            forcing: false,
            throttled: false,
            is_owed_reply: false,
            throttling: false,
            listed_busy: false,
            doom: None,
            remark: None,
            controls: Controls::default(),
            replies: VecDeque::new(),
            queue: VecDeque::new(),
            outgoing: None,
            header: Vec::new(),
            draining: Vec::new(),
            inbound: Inbound::default(),
            stream: Stream::default(),
            requests: 0,
            waits: Waits::default(),
            claims: Claims::default(),
            their_board: None,
            offers: HashMap::default(),
            ledger: None,
        }
    }

    /// Has all sends go through the queue, until that is next found empty.
    #[inline]
    pub fn stop_inline(&mut self, row_owner: &mut u64) {
        (self.inline_below, self.express, *row_owner) = (0, Link::NONE, 0);
    }

    /// Names the peer for people.
    pub fn peer_name(&self) -> String {
        match (&self.peer, self.sockets) {
            (Some(peer), _) => origin::name(peer.worker, &peer.address),
            (None, Some((_, server))) => format!("the listener at {server}"),
            (None, None) => "a peer that has just connected".into(),
        }
    }

    /// Why it has failed, with what more is known.
    pub fn failure(&self, cause: Status) -> String {
        let remark = self.remark.as_ref();
        remark.map_or_else(|| cause.to_string(), |remark| format!("{cause}: {remark}"))
    }

    /// Programs hear only a status, so the failures that need a person are warnings. Peers that
    /// leave, and servers that are not up yet, are part of life.
    fn log_end(&self, cause: Status) {
        let level = match cause {
            Status::PeerTimeout | Status::VersionMismatch | Status::AccessDenied => Level::Warn,
            Status::Unreachable if self.peer.is_some() && self.requests > 0 && !self.forcing => {
                Level::Warn
            }
            Status::ConnectionReset | Status::Canceled if self.requests == 0 => Level::Debug,
            _ => Level::Diag,
        };
        ucs::log!(level, "lost {}: {}", self.peer_name(), self.failure(cause));
    }

    /// Whether new operations may be posted.
    #[inline]
    pub fn usable(&self) -> Result<(), Status> {
        if self.forcing || self.retiring {
            self.status.and(Err(Status::Closed))
        } else {
            self.status
        }
    }
}

impl Core {
    /// The endpoint, if new operations may be posted on it.
    #[inline]
    pub fn usable(&mut self, key: Key) -> Result<&mut Endpoint, Status> {
        let endpoint = self.endpoints.get_mut(key).ok_or(Status::Closed)?;
        endpoint.usable().map(|()| endpoint)
    }

    /// Has the endpoint looked at before the current call returns.
    pub fn stir(&mut self, key: Key) {
        if let Some(endpoint) = self.endpoints.get_mut(key) {
            endpoint.stop_inline(&mut self.row_owner);
            if !std::mem::replace(&mut endpoint.listed_busy, true) {
                self.busy.push_back(key);
            }
        }
    }

    /// Queues a control message, unless the endpoint has failed.
    pub fn tell(&mut self, key: Key, id: u8, word: u64, header: &[&[u8]]) {
        if let Some(endpoint) = self.endpoints.get_mut(key).filter(|it| it.status.is_ok()) {
            endpoint.controls.push(id, word, header);
            self.stir(key);
        }
    }

    /// Completes the peer's request, if it named one.
    pub fn answer(&mut self, key: Key, request: u64, result: Result<u64, Status>) {
        if request != 0 {
            let ack = wire::Ack {
                value: result.unwrap_or(0),
                ..wire::Ack::new(result.map(drop))
            };
            self.tell(key, wire::id::ACK, request, &[ack.as_bytes()]);
        }
    }

    pub fn drop_path(&mut self, key: Key) {
        if let Some(path) = self.paths.remove(key) {
            self.chores
                .push_back(Chore::CloseLink(path.iface, path.link));
        }
    }

    /// Ends an endpoint whose peer may be alive, as soon as no copy is under way.
    #[cold]
    pub fn fail(&mut self, key: Key, cause: Status) {
        let live = self
            .endpoints
            .get(key)
            .is_some_and(|it| it.status.is_ok() && it.requests > 0);
        if live && self.is_copying(Some(key)) {
            let endpoint = &mut self.endpoints[key];
            (endpoint.forcing, endpoint.doom) = (true, endpoint.doom.or(Some(cause)));
            self.stir(key);
        } else {
            self.end(key, cause);
        }
    }

    /// Fails an endpoint, for a reason that people may need.
    pub fn give_up(&mut self, key: Key, why: &Error) {
        if let Some(endpoint) = self.endpoints.get_mut(key)
            && *why != why.status().into()
        {
            endpoint.remark = Some(why.to_string().into());
        }
        self.fail(key, why.status());
    }

    /// The endpoint that a link serves, or is being opened for.
    pub fn owner(&self, path: &Path) -> Option<Key> {
        let client = || Some(self.tickets.get(&path.ticket?)?.endpoint);
        path.endpoint.or_else(client)
    }

    /// Closes an endpoint's links and ends everything that involves it.
    #[cold]
    pub fn end(&mut self, key: Key, cause: Status) {
        let Some(endpoint) = self.endpoints.get_mut(key) else {
            return;
        };
        if endpoint.status.is_ok() {
            endpoint.log_end(cause);
            endpoint.status = Err(cause);
            endpoint.stop_inline(&mut self.row_owner);
            let routes = [endpoint.route.take(), endpoint.spare.take()];
            let lanes = std::mem::take(&mut endpoint.lanes).into_iter();
            self.chores
                .extend(lanes.filter_map(|lane| Some(Chore::CloseLink(lane.iface, lane.link?))));
            if let Phase::Dialing(ticket) = endpoint.phase {
                self.tickets.remove(&ticket);
            }
            self.joining.remove(&key);
            (endpoint.outgoing, endpoint.ledger, endpoint.their_board) = (None, None, None);
            let cookie = endpoint.cookie;
            routes
                .into_iter()
                .flatten()
                .for_each(|route| self.drop_path(route.path));
            self.end_stream_receives(key, cause);
            self.end_requests(key, cause);
            self.close_rails(key, cause);
            self.lose_messages(key, cause);
            if cookie != 0 {
                self.events.push(Event::Failed {
                    endpoint: EndpointId(key),
                    cookie,
                    cause,
                });
            }
        }
        // Stream data stays for a caller that has yet to connect back.
        let endpoint = &mut self.endpoints[key];
        if !endpoint.owned && !endpoint.stream.has_data() {
            if let Some(pair) = endpoint
                .pair
                .filter(|pair| self.pairs.get(pair) == Some(&key))
            {
                self.pairs.remove(&pair);
            }
            self.endpoints.remove(key);
        }
    }

    fn end_requests(&mut self, key: Key, cause: Status) {
        if self.endpoints[key].requests == 0 {
            return;
        }
        self.promote_syncs();
        let involved = self
            .requests
            .iter()
            .filter(|(_, request)| request.endpoint == Some(key));
        let mut involved: Vec<_> = involved
            .map(|(key, request)| (request.order, key))
            .collect();
        involved.sort_unstable();
        for (_, key) in involved {
            match self.requests.get_mut(key) {
                Some(request) if request.is_copying() => request.note(Err(cause)),
                _ => self.cut_short(key, cause),
            }
        }
    }

    /// Whether a device or a peer is copying to or from a caller's buffer, for this endpoint or any.
    /// Keeps peers from starting on more.
    pub fn is_copying(&self, endpoint: Option<Key>) -> bool {
        let involved = self
            .requests
            .iter()
            .filter(|(_, it)| endpoint.is_none() || it.endpoint == endpoint);
        involved.fold(false, |found, (_, it)| {
            found | it.is_copying() | self.is_exposed(it)
        })
    }
}

impl Engine {
    /// The caller's value for an endpoint, or 0.
    pub fn cookie(&self, endpoint: EndpointId) -> u64 {
        self.core
            .endpoints
            .get(endpoint.0)
            .map_or(0, |endpoint| endpoint.cookie)
    }

    /// Sets that value. An endpoint that has one raises [`Event::Failed`].
    pub fn set_cookie(&mut self, endpoint: EndpointId, cookie: u64) {
        if let Some(endpoint) = self.core.endpoints.get_mut(endpoint.0) {
            endpoint.cookie = cookie;
        }
    }

    /// Why the endpoint takes no more operations, if so.
    pub fn status(&self, endpoint: EndpointId) -> Result<(), Status> {
        self.core
            .endpoints
            .get(endpoint.0)
            .ok_or(Status::Closed)?
            .usable()
    }
}
