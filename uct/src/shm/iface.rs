//! The interface: sets links up, and hands the rest to [`Links`].

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::net::SocketAddrUnix;
use ucs::{Error, Result, Status};
use zerocopy::IntoBytes;

use super::Domain;
use super::accept::{self, Acceptor, Caller};
use super::channel::Channel;
use super::doorbell::Doorbell;
use super::links::Links;
use super::ring::{BRIEF, INLINE, Label, Memory, PAIRED};
use super::segment::{Ring, Segment};
use super::socket::{Address, Call, Packet, VERSION};
use crate::{
    Activity, Attr, Board, Caps, Cost, Iface, IfaceEnv, Interest, Link, MemoryTypes, Message,
    Private, Readiness, Registrar, Rest, Scope, Sent, Sink, Worker, host,
};

/// How often to try the calls that could not be placed.
const REDIAL: Duration = Duration::from_millis(5);

pub(crate) struct Shm {
    links: Links,
    address: Address,
    cost: Cost,
    clear_bandwidth: Option<f64>,
    directory: Option<PathBuf>,
    acceptor: Acceptor,
    doorbell_file: OwnedFd,
    calls: Vec<(Link, Call)>,
    next_redial: Instant,
    /// Whether a link that was busy for want of its hello can now send.
    call_placed: bool,
    registrar: Registrar,
}

impl Shm {
    pub(super) fn new(domain: &Domain, env: IfaceEnv) -> Result<Self> {
        let address = Address {
            version: VERSION,
            host: domain.host,
            network_namespace: host::namespace("net"),
            user_namespace: host::namespace("user"),
            user: rustix::process::geteuid().as_raw(),
            name: u64::from_ne_bytes(Worker::random()?),
            secret: env.secret,
        };
        let directory = domain.directory.clone();
        let (doorbell, doorbell_file) = Doorbell::create()?;
        Ok(Self {
            links: Links::new(doorbell, domain.ring_budget, env.registrar.clone()),
            acceptor: Acceptor::new(&address, directory.as_deref(), env.registrar.clone())?,
            address,
            cost: domain.cost,
            clear_bandwidth: domain.clear_bandwidth,
            directory,
            doorbell_file,
            calls: Vec::new(),
            next_redial: Instant::now(),
            call_placed: false,
            registrar: env.registrar,
        })
    }

    /// Where the peer's socket is, as seen from here.
    fn locate(&self, peer: &Address) -> Result<SocketAddrUnix> {
        self.address.host.check_same(peer.host)?;
        if peer.network_namespace == self.address.network_namespace {
            return peer.abstract_socket();
        }
        if let Some(directory) = &self.directory
            && let (socket, path) = peer.socket_file(directory)?
            && path.exists()
        {
            return Ok(socket);
        }
        let message = "the peer is in another network namespace; \
                       set UCX_SHM_SOCKET_DIR on both ends to a directory that they share";
        Err(Error::new(Status::Unreachable, message))
    }

    /// Sends a link's hello and watches its socket, unless that must wait.
    fn place(&self, link: Link, call: &Call) -> Result<Option<Private>> {
        let socket = call.place(self.doorbell_file.as_fd())?;
        if let Some(socket) = &socket {
            self.registrar.add(socket, link.index(), Interest::Read)?;
        }
        Ok(socket)
    }

    fn redial(&mut self) {
        for (link, call) in std::mem::take(&mut self.calls) {
            match self.place(link, &call) {
                Ok(None) => self.calls.push((link, call)),
                Ok(Some(socket)) => {
                    self.links.channels[link].plug(socket);
                    self.call_placed = true;
                }
                Err(error) => self.links.end(link, error.status()),
            }
        }
    }

    fn welcome(&mut self, caller: Caller, sink: &mut dyn Sink) {
        let slot = self.links.channels.next_key().index();
        if (self.registrar.add(&caller.socket, slot, Interest::Read)).is_err() {
            return;
        }
        // A caller that has left still has its messages delivered, and one that gets no doorbell
        // uses the socket instead.
        let files = [self.doorbell_file.as_fd()];
        let _ = Packet::new(Packet::WELCOME, slot).send(&caller.socket, &files);

        let mut channel = Channel::new(caller.segment, 0);
        channel.plug(caller.socket);
        channel.doorbell = Some((caller.doorbell, caller.slot));
        let link = self.links.insert(channel);
        self.links.channels[link].token = sink.accepted(self.registrar.iface(), link, None);
    }

    /// Takes one packet. More are rare, and leave the socket ready.
    fn read_socket(&mut self, link: Link) -> Result<(), Status> {
        if let Some(channel) = self.links.channels.get_mut(link)
            && let Some(socket) = &channel.socket
            && let Some((packet, [file, _])) = Packet::receive(socket)?
        {
            match packet.kind {
                Packet::WAKE => {}
                Packet::WELCOME => {
                    let doorbell = file.and_then(|file| Doorbell::open(file).ok());
                    channel.doorbell = doorbell.map(|doorbell| (doorbell, packet.slot));
                }
                Packet::REFUSAL => return Err(Status::Rejected),
                _ => return Err(Status::Protocol),
            }
        }
        Ok(())
    }

    /// Follows up a send that left bytes behind.
    #[cold]
    fn stalled(&mut self, link: Link, error: Option<Status>) {
        match error {
            Some(cause) => self.links.end(link, cause),
            None => self.links.attend(link),
        }
    }

    #[inline(never)]
    fn send_whole(&mut self, link: Link, id: u8, word: u64, bytes: &[u8]) -> Result<Sent, Status> {
        if bytes.len() > Ring::MAX_BYTES {
            return Err(Status::ExceedsLimit);
        }
        if self.send_quickly(link, id, word, [&[], bytes]) {
            return Ok(Sent::Done);
        }
        Ok(self.send(link, id, word, &[], bytes)?.0)
    }

    /// [`Iface::progress`], compiled into its caller together with the sink.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> usize {
        self.links.poll(sink)
    }

    /// See [`Worker::expect`].
    #[inline(always)]
    pub fn expect(&mut self, word: u64, len: usize) {
        self.links.expect(word, len);
    }

    /// Sends a whole message if that takes no decision, and returns whether it did.
    #[inline(always)]
    pub fn send_quickly(&mut self, link: Link, id: u8, word: u64, parts: [&[u8]; 2]) -> bool {
        let ([header, payload], Some(channel)) = (parts, self.links.channels.get_mut(link)) else {
            return false;
        };
        let is_sent = header.len() + payload.len() <= Ring::MAX_BYTES
            && channel.push_whole(id, word, header, payload);
        if is_sent {
            channel.announce();
        }
        is_sent
    }

    /// See [`Worker::send_at_once`].
    #[inline(always)]
    pub fn send_at_once(&mut self, link: Link, message: Message<'_>) -> Option<bool> {
        let channel = self.links.channels.get_mut(link)?;
        (channel.push_whole(message.id, message.word, &[], message.bytes)).then_some(())?;
        channel.announce();
        let is_due = message.bytes.len() <= BRIEF
            && channel.producer.is_in_a_run()
            && self.links.rows.is_due();
        Some(is_due && self.links.start_row(link))
    }

    /// See [`Worker::send_in_row`].
    #[inline(always)]
    pub fn send_in_row(&mut self, message: Message<'_>) -> bool {
        self.links.rows.send(&mut self.links.channels, message)
    }

    /// Must come before any use as an [`Iface`].
    #[inline(always)]
    pub fn end_row(&mut self) {
        self.links.end_row();
    }
}

impl Iface for Shm {
    fn attr(&self) -> Attr {
        Attr {
            caps: Caps::MESSAGES | Caps::SHARED_MEMORY | Caps::LENDS,
            scope: Scope::Host,
            max_whole: Ring::MAX_BYTES,
            remote_memory: MemoryTypes::NONE,
            local_memory: MemoryTypes::NONE,
            cost: self.cost,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.address.as_bytes().to_vec()
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        self.locate(&Address::parse(address)?).map(|_| self.cost)
    }

    fn connect(&mut self, address: &[u8], token: u64) -> Result<Link> {
        let peer = Address::parse(address)?;
        let to = self.locate(&peer)?;
        let (segment, file) = Segment::create()?;
        let link = self.links.channels.next_key();
        let call = Call {
            to,
            user: (peer.user_namespace == self.address.user_namespace).then_some(peer.user),
            hello: Packet {
                secret: peer.secret,
                ..Packet::new(Packet::HELLO, link.index())
            },
            segment: file,
        };
        let mut channel = Channel::new(segment, token);
        match self.place(link, &call)? {
            Some(socket) => channel.plug(socket),
            None => self.calls.push((link, call)),
        }
        Ok(self.links.insert(channel))
    }

    fn close(&mut self, link: Link) {
        self.calls.retain(|&(other, _)| other != link);
        self.links.remove(link);
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> Activity {
        Activity {
            events: self.links.poll(sink),
            watch: false,
        }
    }

    fn skim(&mut self, link: Link, take: &mut dyn FnMut(Message<'_>) -> bool) -> bool {
        self.links.skim(link, take)
    }

    fn speed_now(&mut self, link: Link) -> Option<f64> {
        self.clear_bandwidth
            .filter(|_| self.links.has_clear_run(link))
    }

    fn is_dormant(&self) -> bool {
        self.links.is_dormant()
    }

    fn ready(&mut self, source: u32, _readiness: Readiness, sink: &mut dyn Sink) {
        if source == accept::SOURCE {
            for caller in self.acceptor.accept() {
                self.welcome(caller, sink);
            }
        } else if let Some(link) = self.links.in_slot(source as usize) {
            match self.read_socket(link) {
                Ok(()) => self.links.attend(link),
                Err(cause) => self.links.end(link, cause),
            }
        }
    }

    fn tick(&mut self, now: Instant, _sink: &mut dyn Sink) {
        self.links.tick(now);
        self.acceptor.tick(now);
        if !self.calls.is_empty() && now >= self.next_redial {
            self.next_redial = now + REDIAL;
            self.redial();
        }
    }

    fn arm(&mut self) -> Rest {
        let rest = self.links.arm();
        if std::mem::take(&mut self.call_placed) {
            return Rest::Busy;
        }
        let redial = (!self.calls.is_empty()).then_some(self.next_redial);
        let deadlines = redial.into_iter().chain(self.acceptor.deadline());
        deadlines
            .map(|deadline| Rest::For(deadline.saturating_duration_since(Instant::now())))
            .fold(rest, Rest::min)
    }

    fn send_short(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        payload: &[u8],
    ) -> Result<Sent, Status> {
        // Each size of record gets its own code. Longer ones need a call to copy them, which would
        // cost these some registers.
        let is_sent = match payload.len() {
            ..=PAIRED => self.send_quickly(link, id, word, [&[], payload]),
            len => len <= INLINE && self.send_quickly(link, id, word, [&[], payload]),
        };
        if is_sent {
            return Ok(Sent::Done);
        }
        self.send_whole(link, id, word, payload)
    }

    fn send(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(Sent, usize), Status> {
        if header.len() > Ring::MAX_BYTES {
            return Err(Status::ExceedsLimit);
        }
        if self.send_quickly(link, id, word, [header, payload]) {
            return Ok((Sent::Done, payload.len()));
        }
        let channel = self.links.channels.get_mut(link).ok_or(Status::Closed)?;
        let label = Label::Message { id, word };
        let result = channel.send(label, header, payload, &mut self.links.budget);
        if result != Ok((Sent::Done, payload.len())) {
            self.stalled(link, result.err());
        }
        result
    }

    fn send_uncut(&mut self, link: Link, id: u8, word: u64, parts: [&[u8]; 2]) -> bool {
        let (label, budget) = (Label::Message { id, word }, &mut self.links.budget);
        (self.links.channels.get_mut(link)).is_some_and(|it| it.send_uncut(label, parts, budget))
    }

    fn send_body(&mut self, link: Link, bytes: &[u8]) -> Result<(Sent, usize), Status> {
        let channel = self.links.channels.get_mut(link).ok_or(Status::Closed)?;
        let result = channel.stream(bytes, &mut self.links.budget);
        if result != Ok(bytes.len()) {
            self.stalled(link, result.err());
        }
        match result? {
            0 if !bytes.is_empty() => Ok((Sent::Busy, 0)),
            taken => Ok((Sent::Done, taken)),
        }
    }

    fn follow(&mut self, earlier: Link, later: Link) -> bool {
        let channel = self.links.channels.get_mut(later);
        channel
            .map(|channel| channel.after = Some(earlier))
            .is_some()
    }

    fn process(&self, link: Link) -> Option<u32> {
        self.links.channels.get(link)?.process
    }

    fn board(&self, link: Link) -> Option<Board> {
        Some(self.links.channels.get(link)?.segment.clone())
    }
}
