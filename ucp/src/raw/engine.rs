//! One worker's state, and the loop that drives it.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::hint::cold_path;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use ucs::mpool::{Buffer, BufferPool};
use ucs::slab::{Key, Slab};
use ucs::{Result, Status};
use uct::{Attr, Flow, IfaceId, Link, MemoryDomain, Waker};

use super::absence::Absence;
use super::admission::Admission;
use super::dial::Call;
use super::direct::LONGEST_KEY;
use super::endpoint::{Endpoint, Path};
use super::events::Events;
use super::held::Message;
use super::inbox::Inbox;
use super::joining::Joining;
use super::listener::Caller;
use super::matcher::{Receives, Unexpected};
use super::rails::Loans;
use super::region::Mapping;
use super::rendezvous::{Exchange, Manner};
use super::request::Request;
use super::select::Plan;
use super::shelf::Shelf;
use super::sockets::Sockets;
use super::stage::Stage;
use super::synchronous::{Confirmation, Unconfirmed};
use super::timers::Timer;
use super::wire;
use super::{ActiveMessage, Context, Event, Outcome};

/// The bytes that may be sent between two progress calls. It bounds the time of one call, and how
/// far a sender can run before it hears that it is throttled.
pub(super) const BUDGET: isize = 4 << 20;

ucs::counters! {
    /// What a worker has done.
    pub struct EngineCounters {
        /// Messages sent straight from the call.
        short_sends,
        /// Other messages sent without waiting for their receive.
        eager_sends,
        /// Messages offered for rendezvous.
        offers,
        /// Offers that this worker had sent as messages.
        streamed_receives,
        /// Bytes that this worker moved over one-sided lanes.
        one_sided_bytes,
        /// Tagged messages that arrived before their receive.
        unexpected,
        /// Times that a sender was told to hold back.
        throttles,
        /// Puts, gets and atomics that the target's worker had to carry out.
        emulated_accesses,
    }
}

/// An open interface.
pub(super) struct Opened {
    pub id: IfaceId,
    pub attr: Attr,
    pub name: &'static str,
    /// Its place among the transport's devices, and the [code](wire::device_code) for that.
    pub device: usize,
    pub code: u32,
    pub domain: Arc<dyn MemoryDomain>,
    /// False if `UCX_TLS` leaves it out, and it is open only for listeners and their clients.
    pub listed: bool,
}

/// Work that a handler leaves until the transports are free again.
pub(super) enum Chore {
    CloseLink(IfaceId, Link),
    /// Learn an endpoint's lanes from its peer's address.
    Meet(Key, Vec<u8>),
    /// Offer the peer of an endpoint with two links to use one.
    Invite(Key),
    /// Report a client that reached a listener over this path.
    Announce(Key, Caller),
    /// Send a message, with this id and word, to a listener's caller. A new link has room for it.
    Say(IfaceId, Link, u8, u64, Vec<u8>),
    /// Connect the client with this ticket again, after skipping that many transports.
    Redial(u64, usize),
    /// Accept a client on its socket, as the link on this transport has failed.
    Stay(Key, &'static str, Status),
    /// Fetch a matched offer.
    Fetch(Key),
    /// Complete the stream receive that has got some bytes from this endpoint.
    Filled(Key),
    /// Deal this send's payload out to the rails.
    Stripe(Key),
    /// Write part of this send's payload to its receiver, whose key is in the buffer.
    Help(Key, wire::Help, Option<Buffer>),
    Cancel(Key, Status),
    /// Wait for the device's copy out of this endpoint's stage.
    Store(Key),
    /// Everything that this flush, fence or close waited for is over.
    Waited(Key),
}

/// Everything but the transports, so that it can be their sink.
pub(super) struct Core {
    pub context: Arc<Context>,
    pub ifaces: Vec<Opened>,
    pub paths: Slab<Path>,
    pub endpoints: Slab<Endpoint>,
    pub requests: Slab<Request>,
    pub held: Slab<Message>,
    pub receives: Receives,
    pub shelf: Shelf,
    pub unconfirmed: Unconfirmed,
    pub confirmations: Vec<Confirmation>,
    pub inbox: Inbox,
    pub unexpected: Unexpected,
    pub pool: BufferPool,
    pub stages: Vec<Stage>,
    pub loans: Loans,
    pub events: Events,
    pub chores: VecDeque<Chore>,
    /// How many of those are reads that may wait for the next progress call.
    pub put_off: usize,
    /// Endpoints with something to send or to conclude.
    pub busy: VecDeque<Key>,
    /// Endpoints whose peers were told to hold back.
    pub throttling: Vec<Key>,
    /// Endpoints with stream data that `stream_poll` has not reported.
    pub readable: VecDeque<Key>,
    pub timers: BinaryHeap<Reverse<(Instant, Timer)>>,
    pub plans: Vec<Arc<Plan>>,
    /// Endpoints by peer worker and serial number, which is how the two ends find each other.
    pub pairs: HashMap<(u64, u64), Key>,
    /// How many endpoints were made to each peer worker.
    pub connects: HashMap<u64, u64>,
    /// Clients that wait for a server, by ticket.
    pub tickets: HashMap<u64, Call>,
    pub admission: Admission,
    /// Active-message ids whose messages are never lent.
    pub hold_ids: HashSet<u16>,
    /// The region that peers used last.
    pub recent_region: Weak<Mapping>,
    /// Each listener and its cookie.
    pub listeners: Slab<(Sockets, u64)>,
    /// By endpoint.
    pub joining: HashMap<Key, Joining>,
    pub scratch: Vec<Key>,
    /// Where a short message's pieces are put together.
    pub gathered: Vec<u8>,
    /// The key of the memory that was last exported or lent, or that is being read.
    pub memory_key: Vec<u8>,
    /// The offers that `fetch` has yet to read.
    pub reads: Vec<(Key, Manner)>,
    /// The request that is being posted, and its outcome if it is over already.
    pub posting: Option<(Key, Option<Outcome>)>,
    pub budget: isize,
    /// The bits of the endpoint that started the last row, or 0 once any has stopped sending inline.
    pub row_owner: u64,
    pub absence: Absence,
    pub exchange: Exchange,
    /// Rises with every request that needs a place in an order.
    pub order: u64,
    pub fences: u64,
    /// Whether an event points into a transport's memory.
    pub lent: bool,
    /// Whether an answer sits in a transport's batch, where the peer would wait for it.
    pub unpushed: bool,
    pub armed: bool,
    pub counters: EngineCounters,
}

/// A worker's protocols and transports.
///
/// Events may be queued by any `&mut` call. Dropping it ends all use of callers' buffers.
pub struct Engine {
    pub(super) net: uct::Worker,
    pub(super) core: Core,
}

impl Engine {
    /// Opens an interface on each of the context's transports.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let core = Core {
            context: Arc::clone(context),
            ifaces: Vec::new(),
            paths: Slab::new(),
            endpoints: Slab::new(),
            requests: Slab::new(),
            held: Slab::new(),
            receives: Receives::new(),
            shelf: Shelf::default(),
            unconfirmed: Unconfirmed::default(),
            inbox: Inbox::new(),
            unexpected: Unexpected::new(),
            pool: BufferPool::new(&context.pool),
            stages: Vec::new(),
            loans: Loans::default(),
            events: Events::default(),
            chores: VecDeque::new(),
            put_off: 0,
            confirmations: Vec::new(),
            busy: VecDeque::new(),
            throttling: Vec::new(),
            readable: VecDeque::new(),
            timers: BinaryHeap::new(),
            plans: Vec::new(),
            pairs: HashMap::default(),
            connects: HashMap::default(),
            tickets: HashMap::default(),
            admission: Admission::default(),
            hold_ids: HashSet::default(),
            recent_region: Weak::new(),
            listeners: Slab::new(),
            joining: HashMap::default(),
            scratch: Vec::new(),
            gathered: Vec::new(),
            memory_key: Vec::with_capacity(LONGEST_KEY),
            reads: Vec::new(),
            posting: None,
            budget: BUDGET,
            row_owner: 0,
            absence: Absence::default(),
            exchange: Exchange::default(),
            order: 0,
            fences: 0,
            lent: false,
            unpushed: false,
            armed: false,
            counters: EngineCounters::default(),
        };
        let mut engine = Self {
            net: uct::Worker::new()?,
            core,
        };
        let mut shortage = None;
        for transport in context.transports() {
            let name = transport.component.name;
            for (device, domain) in transport.domains().enumerate() {
                match engine.open(name, device, domain, true) {
                    // Other workers may have taken the locked memory that a card needs.
                    Err(why) if why.status() == Status::NoMemory => shortage = Some((name, why)),
                    opened => _ = opened?,
                }
            }
        }
        match shortage {
            Some((_, why)) if engine.core.ifaces.is_empty() => return Err(why),
            Some((name, why)) => ucs::warn_once!("a worker does without {name}: {why}"),
            None => {}
        }
        Ok(engine)
    }

    pub(super) fn open(
        &mut self,
        name: &'static str,
        device: usize,
        domain: Arc<dyn MemoryDomain>,
        listed: bool,
    ) -> Result<IfaceId> {
        let id = self.net.open(&domain)?;
        let (attr, code) = (self.net[id].attr(), wire::device_code(name, device));
        self.core.ifaces.push(Opened {
            id,
            attr,
            name,
            device,
            code,
            domain,
            listed,
        });
        Ok(id)
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Arc<Context> {
        &self.core.context
    }

    /// Its random identity.
    pub fn id(&self) -> u64 {
        self.net.id()
    }

    /// What it has done so far.
    pub fn counters(&self) -> &dyn ucs::Counters {
        &self.core.counters
    }

    /// Does a bounded amount of work. Returns non-zero if anything happened or events wait.
    ///
    /// Lent active messages end here and in [`arm`](Self::arm), so call neither from their handlers.
    #[inline(always)]
    pub fn progress(&mut self) -> usize {
        let core = &mut self.core;
        if core.lent && !core.events.is_empty() {
            return core.events.len();
        }
        if core.absence.is_running() {
            core.absence.end();
        }
        (core.lent, core.armed, core.budget) = (false, false, BUDGET);
        let mut happened = self.net.progress(core);
        if core.is_behind() {
            cold_path();
            happened += self.catch_up();
        }
        happened.max(self.core.events.len())
    }

    #[inline(never)]
    fn catch_up(&mut self) -> usize {
        // This is often all there is, and two programs are waiting for it.
        if !self.core.confirmations.is_empty() {
            self.send_confirmations();
            if !self.core.is_behind() && !self.core.unpushed {
                return 1;
            }
        }
        self.do_the_rest()
    }

    #[inline(never)]
    fn do_the_rest(&mut self) -> usize {
        // More offers are likely behind one that leaves receives posted, and they move faster together.
        if matches!(self.core.chores.front(), Some(Chore::Fetch(_)))
            && self.core.after_match() == Flow::Continue
            && !self.core.lent
        {
            self.poll_again();
        }
        self.core.relieve();
        // A deadline must not end a receive whose read has only waited for this call.
        if self.core.put_off > 0 {
            self.advance();
        }
        self.fire_timers();
        self.advance();
        usize::from(self.core.budget != BUDGET)
    }

    #[inline(never)]
    fn poll_again(&mut self) {
        self.net.progress(&mut self.core);
    }

    /// Does the chores, and sends what can be sent.
    pub(super) fn advance(&mut self) {
        self.core.put_off = 0;
        loop {
            while let Some(chore) = self.core.chores.pop_front() {
                self.perform(chore);
            }
            self.send_confirmations();
            // Starting one further on each time shares the budget fairly.
            if let Some(first) = self.core.busy.pop_front() {
                self.core.busy.push_back(first);
            }
            for _ in 0..self.core.busy.len() {
                let Some(key) = self.core.busy.pop_front() else {
                    break;
                };
                if self.serve(key) {
                    self.core.busy.push_back(key);
                } else if let Some(endpoint) = self.core.endpoints.get_mut(key) {
                    endpoint.listed_busy = false;
                }
            }
            if self.core.chores.is_empty() && self.core.confirmations.is_empty() {
                break;
            }
        }
        self.push_answers();
    }

    /// Gives an endpoint's rails and its message lane what they can take. Either may make work for
    /// the other. Returns whether some is left.
    #[inline]
    fn serve(&mut self, key: Key) -> bool {
        loop {
            let (waits, blocked) = (self.feed_rails(key), self.pump(key));
            if waits || !self.core.has_stripes(key) {
                return waits || blocked;
            }
        }
    }

    pub(super) fn push_answers(&mut self) {
        if std::mem::take(&mut self.core.unpushed) {
            self.core
                .ifaces
                .iter()
                .for_each(|iface| self.net[iface.id].push());
        }
    }

    fn perform(&mut self, chore: Chore) {
        match chore {
            Chore::CloseLink(iface, link) => self.net[iface].close(link),
            Chore::Meet(endpoint, address) => self.meet(endpoint, &address),
            Chore::Invite(endpoint) => self.invite(endpoint),
            Chore::Announce(path, caller) => self.announce(path, caller),
            Chore::Say(iface, link, id, word, bytes) => {
                let _ = self.net[iface].send_short(link, id, word, &bytes);
                self.core.unpushed = true;
            }
            Chore::Redial(ticket, skip) => self.redial(ticket, skip),
            Chore::Stay(endpoint, failed, cause) => self.stay(endpoint, failed, cause),
            Chore::Fetch(offer) => self.fetch(offer),
            Chore::Filled(endpoint) => self.core.stream_filled(endpoint),
            Chore::Stripe(request) => self.stripe(request),
            Chore::Help(request, help, key) => {
                self.help(request, help, key.as_deref().unwrap_or_default());
                key.into_iter().for_each(|key| self.core.pool.put(key));
            }
            Chore::Cancel(request, status) => self.abandon(request, status, true),
            Chore::Store(endpoint) => self.core.finish_store(endpoint),
            Chore::Waited(request) => self.core.waited(request),
        }
    }

    /// Ends a call that may have left work: does what is not put off, and wakes a sleeper that has more.
    #[inline]
    pub(super) fn settle(&mut self) {
        if self.core.chores.len() > self.core.put_off || self.core.has_output() {
            self.advance();
        }
        self.rouse();
    }

    /// What was armed no longer covers everything that can happen.
    #[inline(always)]
    pub(super) fn rouse(&mut self) {
        if self.core.armed {
            self.disarm();
        }
    }

    #[cold]
    fn disarm(&mut self) {
        self.core.armed = false;
        self.net.waker().wake();
    }

    /// The oldest event.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.core.events.pop()
    }

    /// The oldest event, if it is a completion that reports success.
    #[inline(always)]
    pub fn next_success(&mut self) -> Option<(u64, Outcome)> {
        self.core.events.pop_success()
    }

    /// The same, if its cookie is `wanted`. It suits a loop that ends with a refusal.
    #[inline(always)]
    pub fn next_success_if(&mut self, wanted: impl FnOnce(u64) -> bool) -> Option<(u64, Outcome)> {
        self.core.events.pop_success_if(wanted)
    }

    /// The oldest event, if it is an active message that is lent.
    #[inline(always)]
    pub fn next_lent(&mut self) -> Option<ActiveMessage> {
        self.core.events.pop_lent()
    }

    /// Takes the oldest events for as long as they are successes that `take` accepts.
    /// As the engine stays borrowed, that is cheaper than one at a time.
    #[inline(always)]
    pub fn take_successes(&mut self, take: impl FnMut(u64, Outcome) -> bool) {
        self.core.events.take_successes(take);
    }

    /// Whether events wait.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.core.events.is_empty()
    }

    /// Prepares to sleep until [`fd`](Self::fd) is readable. Returns false if the caller must
    /// progress first, or was woken. A later call that needs progress makes `fd` readable.
    pub fn arm(&mut self) -> bool {
        self.core.absence.end();
        self.core.relieve();
        self.advance();
        if !self.core.events.is_empty() || self.core.budget <= 0 {
            return false;
        }
        self.core.armed = self.net.arm(self.core.until_next_timer());
        self.core.armed
    }

    /// The descriptor to sleep on.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.net.fd()
    }

    /// A handle that ends the sleep from any thread.
    pub fn waker(&self) -> Waker {
        self.net.waker()
    }
}

impl Core {
    #[inline(always)]
    fn has_output(&self) -> bool {
        self.busy.len() | self.confirmations.len() != 0
    }

    /// Whether progress has more to do than to poll.
    #[inline(always)]
    fn is_behind(&self) -> bool {
        self.has_output() | (self.chores.len() | self.timers.len() | self.throttling.len() != 0)
    }

    /// A copy of `bytes` from the pool, if there are any.
    #[inline(always)]
    pub fn copy_of(&mut self, bytes: &[u8]) -> Result<Option<Buffer>, Status> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let mut copy = self.pool.get(bytes.len())?;
        copy.copy_from_slice(bytes);
        Ok(Some(copy))
    }

    #[inline]
    pub fn next_order(&mut self) -> u64 {
        self.order += 1;
        self.order
    }
}
