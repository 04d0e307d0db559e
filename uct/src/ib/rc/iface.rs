//! The interface: one worker's links on one port.

// Passes on the contracts of one-sided transfers.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use ucs::{Result, Status};

use super::Domain;
use super::desk::Desk;
use super::flow::Room;
use super::link::Entry;
use super::links::Links;
use super::messages::MAX_INLINE;
use super::switchboard::{Order, Switchboard};
use super::transfers::Way;
use super::upkeep::FIRST_RECEIVES;
use super::wire::{Address, Header, Secret, kind};
use crate::ib::brief::Brief;
use crate::ib::buffers::Pool;
use crate::ib::custody::Ward;
use crate::ib::gpu_direct::GpuDirect;
use crate::ib::memory::Cached;
use crate::ib::path::Path;
use crate::ib::queue::{Head, Queues};
use crate::{
    Activity, Atomicity, Attr, Caps, Cost, Iface, IfaceEnv, Interest, Link, Readiness, Registrar,
    RemoteAtomic, Rest, Scope, Sent, Sink, Transfer,
};

const MAIL: u32 = 0;
const COMPLETIONS: u32 = 1;
/// The buffers that an interface starts with, for sending and receiving.
pub const FIRST_BUFFERS: usize = Transfer::MAX_BLOCKS + FIRST_RECEIVES;
const MAX_SEND_BUFFERS: usize = 2048;

pub struct RcIface<Q: Queues> {
    pub(super) links: Links<Q>,
    pub(super) queues: Q,
    /// The most bytes of a message that are sent inline.
    pub(super) inline: usize,
    /// Scratch space of a transfer.
    pub(super) registered: Vec<Cached>,
    pub(super) next_probes: Instant,
    pub(super) domain: Arc<Domain<Q>>,
    switchboard: Arc<Switchboard<Q::Maker>>,
    secret: Secret,
    registrar: Registrar,
}

impl<Q: Queues> RcIface<Q> {
    pub fn open(
        domain: Arc<Domain<Q>>,
        switchboard: Arc<Switchboard<Q::Maker>>,
        env: IfaceEnv,
    ) -> Result<Self> {
        let (port, config) = (&domain.port, &domain.config);
        let mut queues = Q::open(port, config.shape(), &domain.options)?;
        queues.reserve(FIRST_RECEIVES)?;
        let shape = queues.shape();
        let links = Links {
            entries: Default::default(),
            tags: Default::default(),
            recent: None,
            chores: Vec::new(),
            ending: Vec::new(),
            room: Room::new(shape.sends, shape.completions)?,
            pool: Pool::new(
                &port.device,
                shape.message,
                Transfer::MAX_BLOCKS,
                MAX_SEND_BUFFERS,
            )?,
            desk: Desk::new(queues.maker())?,
            iface: env.registrar.iface(),
            window: config.window(),
            time_wait: config.time_wait(),
            wide: 0,
            hungry: false,
        };
        let iface = Self {
            inline: MAX_INLINE.min(shape.inline - size_of::<Head>()),
            registered: Vec::with_capacity(Transfer::MAX_BLOCKS),
            next_probes: Instant::now() + config.keepalive(),
            secret: env.secret,
            registrar: env.registrar,
            links,
            queues,
            domain,
            switchboard,
        };
        let desk = &iface.links.desk;
        iface.registrar.add(desk.mail.fd(), MAIL, Interest::Read)?;
        iface
            .registrar
            .add(iface.queues.cq().fd(), COMPLETIONS, Interest::Read)?;
        iface
            .switchboard
            .orders
            .post(Order::Open(iface.secret, Arc::clone(desk)));
        Ok(iface)
    }

    #[inline]
    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        let links = &mut self.links;
        self.queues.poll(|event| links.handle(event, sink))
    }

    fn path_to(&self, address: &Address) -> Result<Path> {
        let path = self.domain.port.path_to(&address.port)?;
        Q::check_path(&self.domain.port, &address.port, &path).map(|()| path)
    }

    fn cost(&self, path: Option<&Path>) -> Cost {
        self.domain.port.cost(path, self.domain.overhead)
    }
}

impl<Q: Queues> Iface for RcIface<Q> {
    fn attr(&self) -> Attr {
        let mut caps = Caps::MESSAGES | Caps::ONE_SIDED | Caps::REGISTERED;
        caps.set(
            Caps::ATOMICS,
            self.domain.memory.card().atomicity != Atomicity::None,
        );
        Attr {
            caps,
            scope: Scope::Network,
            max_whole: Attr::MIN_WHOLE,
            remote_memory: GpuDirect::remote_memory(),
            local_memory: self.domain.memory.gpus.local_memory(),
            cost: self.cost(None),
        }
    }

    fn count(&self, visitor: &mut dyn FnMut(&'static str, u64)) {
        if let Some(counters) = self.queues.counters() {
            counters.visit(visitor);
        }
    }

    fn address(&self) -> Vec<u8> {
        let (switchboard, port) = (self.switchboard.number, self.domain.port.address());
        Address {
            switchboard,
            secret: self.secret,
            port,
        }
        .pack()
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        let path = self.path_to(&Address::unpack(address)?)?;
        Ok(self.cost(Some(&path)))
    }

    fn connect(&mut self, address: &[u8], token: u64) -> Result<Link> {
        let address = Address::unpack(address)?;
        let path = self.path_to(&address)?;
        let link = self.links.entries.insert(Entry::Dialing(Some(token)));
        self.switchboard
            .orders
            .post(Order::Dial(self.secret, link, address, path));
        Ok(link)
    }

    fn close(&mut self, link: Link) {
        self.links.close(link);
        self.do_chores();
    }

    #[inline]
    fn progress(&mut self, sink: &mut dyn Sink) -> Activity {
        let mut events = self.poll(sink);
        if self.links.desk.mail.is_filled() {
            events += self.links.read_mail(sink);
        }
        if self.links.hungry || !self.links.chores.is_empty() {
            self.do_chores();
        }
        Activity {
            events,
            watch: false,
        }
    }

    fn is_dormant(&self) -> bool {
        // Mail rings a bell, and nothing else comes without a link.
        self.links.entries.is_empty() && self.links.chores.is_empty()
    }

    fn ready(&mut self, source: u32, _: Readiness, sink: &mut dyn Sink) {
        match source {
            MAIL => _ = self.links.read_mail(sink),
            _ => self.queues.cq().take_events(),
        }
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.keep_time(now, sink);
    }

    fn arm(&mut self) -> Rest {
        if self.links.entries.is_empty() {
            return Rest::Idle;
        }
        self.do_chores();
        if !self.queues.arm() {
            return Rest::Busy;
        }
        let wait = |due: Instant| Rest::For(due.saturating_duration_since(Instant::now()));
        self.next_due().map_or(Rest::Idle, wait)
    }

    #[inline]
    fn send_short(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        payload: &[u8],
    ) -> Result<Sent, Status> {
        let header = Header::new(kind::MESSAGE, id, word);
        if (Brief::MAX + 1..=self.inline).contains(&payload.len())
            && let Some(result) = self.send_quick(link, header, payload)
        {
            return result;
        }
        self.send_whole(link, header, [&[], payload])
    }

    fn send(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(Sent, usize), Status> {
        let room = Attr::MIN_WHOLE.saturating_sub(header.len());
        let (first, rest) = payload.split_at(payload.len().min(room));
        Ok(
            match self.send_whole(link, Header::new(kind::MESSAGE, id, word), [header, first])? {
                Sent::Busy => (Sent::Busy, 0),
                sent => (sent, first.len() + self.send_pieces(link, rest)?),
            },
        )
    }

    fn send_body(&mut self, link: Link, bytes: &[u8]) -> Result<(Sent, usize), Status> {
        let taken = self.send_pieces(link, bytes)?;
        let busy = taken == 0 && !bytes.is_empty();
        Ok((if busy { Sent::Busy } else { Sent::Done }, taken))
    }

    unsafe fn get(&mut self, link: Link, transfer: Transfer<'_>) -> Result<Sent, Status> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(link, Way::Get, transfer) }
    }

    unsafe fn put(&mut self, link: Link, transfer: Transfer<'_>) -> Result<Sent, Status> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(link, Way::Put, transfer) }
    }

    unsafe fn atomic(&mut self, link: Link, atomic: RemoteAtomic<'_>) -> Result<Sent, Status> {
        // SAFETY: the caller's promise.
        unsafe { self.fetch(link, atomic) }
    }
}

impl<Q: Queues> Drop for RcIface<Q> {
    fn drop(&mut self) {
        if self.domain.port.device.is_inherited() {
            return;
        }
        self.switchboard.orders.post(Order::Close(self.secret));
        self.registrar.remove(self.links.desk.mail.fd());
        self.registrar.remove(self.queues.cq().fd());
        self.wind_up();
    }
}
