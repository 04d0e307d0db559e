//! Lets others finish an interface's sends when its worker does not: the exit of the process, and a
//! thread while the worker computes.
//!
//! The worker pays three plain memory accesses a call for this. It marks the interface as in use
//! and then looks whether it is taken. A borrower does the reverse, and its `membarrier` between
//! the two steps orders those of both.

// Shares an interface between threads, and places a function among the library's destructors.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, compiler_fence};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{process, thread};

use parking_lot::Mutex;
use rustix::thread::{MembarrierCommand, membarrier};
use ucs::{Result, Status, slab::Key};

use super::background::Background;
use super::brief::Brief;
use crate::{Activity, Attr, Board, Cost, Iface, Link, Readiness, RemoteAtomic, Rest, Sent};
use crate::{Message, Sink, Transfer};

/// A worker that has made no call for this long is away.
const ABSENCE: Duration = Duration::from_millis(50);
/// How long an exit waits for a call that is under way. It may have interrupted that itself.
const EXIT_PATIENCE: Duration = Duration::from_millis(200);

/// An interface that can go on without its worker.
pub trait Ward: Iface + 'static {
    /// Closes every link, and waits until the peers have what was sent.
    fn wind_up(&mut self);

    /// Does what [`Iface::send_short`] does, if nothing unusual stands in the way.
    fn send_brief(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        payload: Brief<'_>,
    ) -> Option<Result<Sent, Status>>;

    /// Whether a send that is done may yet need [`mind`](Self::mind).
    #[inline]
    fn needs_minding(&self) -> bool {
        false
    }

    /// Moves sends on, and keeps all events for the worker.
    fn mind(&mut self) {}
}

/// Where the worker is. Only the worker leaves `CALLING`.
mod presence {
    pub const CALLING: u8 = 0;
    pub const NEAR: u8 = 1;
    /// It has made no call since the minder last looked.
    pub const AWAY: u8 = 2;
}

struct Shared<W: ?Sized> {
    presence: AtomicU8,
    /// Only the holder of `borrower` sets it.
    taken: AtomicBool,
    borrower: Mutex<()>,
    needs_minding: AtomicBool,
    process: u32,
    ward: UnsafeCell<W>,
}

// SAFETY: `Guarded::enter` and `Shared::borrow` give the interface to one thread at a time.
unsafe impl<W: Send + ?Sized> Sync for Shared<W> {}

impl<W: Ward + ?Sized> Shared<W> {
    /// Runs `work`, unless the worker is in a call or the kernel has no barrier. Says if it did.
    fn borrow(&self, work: impl FnOnce(&mut W)) -> bool {
        let _turn = self.borrower.lock();
        if membarrier(MembarrierCommand::RegisterPrivateExpedited).is_err() {
            return false;
        }
        self.taken.store(true, SeqCst);
        // Pairs with the release in `Call::drop`.
        let is_free = membarrier(MembarrierCommand::PrivateExpedited).is_ok()
            && self.presence.load(Acquire) != presence::CALLING;
        if is_free {
            // SAFETY: no call is under way, and after the barrier any new one sees `taken`.
            let ward = unsafe { &mut *self.ward.get() };
            // The panic has been reported, and must not keep the worker out for ever.
            let _ = catch_unwind(AssertUnwindSafe(|| work(ward)));
            self.needs_minding.store(ward.needs_minding(), Relaxed);
        }
        // Pairs with the acquire in `Guarded::enter`.
        self.taken.store(false, Release);
        is_free
    }
}

static WARDS: Mutex<Vec<Weak<Shared<dyn Ward>>>> = Mutex::new(Vec::new());

/// Runs after the program's own exit handlers and destructors, which may still use a worker.
#[used]
// SAFETY: the section holds pointers to functions that need no argument.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = wind_up_all;

extern "C" fn wind_up_all() {
    let Some(wards) = WARDS.try_lock_for(EXIT_PATIENCE) else {
        return;
    };
    let wards = wards.iter().filter_map(Weak::upgrade);
    for shared in wards.filter(|shared| shared.process == process::id()) {
        let start = Instant::now();
        while !shared.borrow(Ward::wind_up) && start.elapsed() < EXIT_PATIENCE {
            thread::yield_now();
        }
    }
}

/// The worker's hold on an interface.
pub struct Guarded<W: Ward> {
    /// Started by the first send that needs it, and ended before the interface.
    minder: Option<Result<Background>>,
    shared: Arc<Shared<W>>,
    /// Calls through `&self` must not overlap either.
    _unshared: PhantomData<Cell<()>>,
}

/// One call of the worker.
struct Call<'a, W: Ward>(&'a Shared<W>);

impl<W: Ward> Call<'_, W> {
    /// Ends a call that may have taken a message. Says whether that needs a minder.
    #[inline(always)]
    fn ends_in_need(self) -> bool {
        let needs_minding = self.needs_minding();
        if needs_minding {
            self.0.needs_minding.store(true, Relaxed);
        }
        needs_minding
    }
}

impl<W: Ward> Deref for Call<'_, W> {
    type Target = W;

    #[inline(always)]
    fn deref(&self) -> &W {
        // SAFETY: borrowers stay out while the worker is calling, and no call runs within another.
        unsafe { &*self.0.ward.get() }
    }
}

impl<W: Ward> DerefMut for Call<'_, W> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut W {
        // SAFETY: the same.
        unsafe { &mut *self.0.ward.get() }
    }
}

impl<W: Ward> Drop for Call<'_, W> {
    #[inline(always)]
    fn drop(&mut self) {
        // Pairs with the acquire in `Shared::borrow`.
        self.0.presence.store(presence::NEAR, Release);
    }
}

impl<W: Ward> Guarded<W> {
    pub fn boxed(ward: W) -> Box<dyn Iface> {
        let shared = Arc::new(Shared {
            presence: AtomicU8::new(presence::NEAR),
            taken: AtomicBool::new(false),
            borrower: Mutex::new(()),
            needs_minding: AtomicBool::new(false),
            process: process::id(),
            ward: UnsafeCell::new(ward),
        });
        let mut wards = WARDS.lock();
        wards.push(Arc::downgrade(&shared) as Weak<Shared<dyn Ward>>);
        Box::new(Self {
            minder: None,
            shared,
            _unshared: PhantomData,
        })
    }

    #[inline(always)]
    fn try_enter(&self) -> Option<Call<'_, W>> {
        let call = Call(&self.shared);
        call.0.presence.store(presence::CALLING, Relaxed);
        compiler_fence(SeqCst);
        // Pairs with the release in `Shared::borrow`.
        (!call.0.taken.load(Acquire)).then_some(call)
    }

    #[inline(always)]
    fn enter(&self) -> Call<'_, W> {
        loop {
            if let Some(call) = self.try_enter() {
                return call;
            }
            std::hint::cold_path();
            drop(self.shared.borrower.lock());
        }
    }

    /// Makes a call that may take a message.
    #[inline(always)]
    fn sending<T>(&mut self, send: impl FnOnce(&mut W) -> T) -> T {
        let mut call = self.enter();
        let result = send(&mut call);
        if call.ends_in_need() {
            self.keep_minder();
        }
        result
    }

    #[inline(always)]
    fn try_brief(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        payload: &[u8],
    ) -> Option<Result<Sent, Status>> {
        let payload = Brief::new(payload)?;
        let mut call = self.try_enter()?;
        let result = call.send_brief(link, id, word, payload)?;
        if call.ends_in_need() {
            self.keep_minder();
        }
        Some(result)
    }

    #[inline(never)]
    fn send_any(&mut self, link: Link, id: u8, word: u64, payload: &[u8]) -> Result<Sent, Status> {
        match self.try_brief(link, id, word, payload) {
            Some(result) => result,
            None => self.sending(|ward| ward.send_short(link, id, word, payload)),
        }
    }

    #[inline(always)]
    fn keep_minder(&mut self) {
        if self.minder.is_none() {
            self.start_minder();
        }
    }

    #[cold]
    fn start_minder(&mut self) {
        let shared = Arc::clone(&self.shared);
        let minder = Background::spawn("ferrux-resend", move |sleeper| {
            use presence::{AWAY, NEAR};
            while sleeper.nap(ABSENCE) {
                if shared
                    .presence
                    .compare_exchange(NEAR, AWAY, Relaxed, Relaxed)
                    == Err(AWAY)
                    && shared.needs_minding.load(Relaxed)
                {
                    shared.borrow(W::mind);
                }
            }
        });
        let warn = |why: &_| ucs::warn_once!("lost datagrams will wait for progress: {why}");
        self.minder = Some(minder.inspect_err(warn));
    }
}

impl<W: Ward> Drop for Guarded<W> {
    fn drop(&mut self) {
        let own = Arc::as_ptr(&self.shared);
        (WARDS.lock()).retain(|ward| !std::ptr::addr_eq(ward.as_ptr(), own));
    }
}

/// Passes calls on. An `unsafe` one has the contract of the method that it stands for.
macro_rules! forward {
    ($(fn $name:ident(&self $(, $argument:ident: $type:ty)*) -> $result:ty;)*) => {$(
        fn $name(&self $(, $argument: $type)*) -> $result {
            self.enter().$name($($argument),*)
        }
    )*};
    ($(fn $name:ident(&mut self $(, $argument:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        fn $name(&mut self $(, $argument: $type)*) $(-> $result)? {
            self.enter().$name($($argument),*)
        }
    )*};
    ($(sending fn $name:ident(&mut self $(, $argument:ident: $type:ty)*) -> $result:ty;)*) => {$(
        fn $name(&mut self $(, $argument: $type)*) -> $result {
            self.sending(|ward| ward.$name($($argument),*))
        }
    )*};
    ($(unsafe fn $name:ident(&mut self $(, $argument:ident: $type:ty)*) -> $result:ty;)*) => {$(
        unsafe fn $name(&mut self $(, $argument: $type)*) -> $result {
            // SAFETY: the caller's promise.
            unsafe { self.enter().$name($($argument),*) }
        }
    )*};
}

#[warn(clippy::missing_trait_methods)]
impl<W: Ward> Iface for Guarded<W> {
    /// The visitor runs outside the call, since it could make another.
    fn count(&self, visitor: &mut dyn FnMut(&'static str, u64)) {
        let mut counters = Vec::new();
        self.enter()
            .count(&mut |name, value| counters.push((name, value)));
        counters
            .into_iter()
            .for_each(|(name, value)| visitor(name, value));
    }

    fn send_short(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        payload: &[u8],
    ) -> Result<Sent, Status> {
        // A word or two, the commonest payload, gets code with no other case in it.
        if (8..=16).contains(&payload.len())
            && let Some(result) = self.try_brief(link, id, word, payload)
        {
            return result;
        }
        self.send_any(link, id, word, payload)
    }

    forward! {
        fn attr(&self) -> Attr;
        fn address(&self) -> Vec<u8>;
        fn reach(&self, address: &[u8]) -> Result<Cost>;
        fn ways(&self, address: &[u8]) -> Vec<(Vec<u8>, Cost)>;
        fn process(&self, link: Link) -> Option<u32>;
        fn is_passive(&self) -> bool;
        fn is_dormant(&self) -> bool;
        fn board(&self, link: Link) -> Option<Board>;
        fn defers_to_peer(&self, link: Link, key: &[u8], local: usize) -> bool;
        fn socket_addresses(&self, link: Link) -> Option<(SocketAddr, SocketAddr)>;
    }
    forward! {
        fn connect(&mut self, address: &[u8], token: u64) -> Result<Link>;
        fn close(&mut self, link: Link);
        fn progress(&mut self, sink: &mut dyn Sink) -> Activity;
        fn skim(&mut self, link: Link, take: &mut dyn FnMut(Message<'_>) -> bool) -> bool;
        fn speed_now(&mut self, link: Link) -> Option<f64>;
        fn ready(&mut self, source: u32, readiness: Readiness, sink: &mut dyn Sink);
        fn tick(&mut self, now: Instant, sink: &mut dyn Sink);
        fn arm(&mut self) -> Rest;
        fn settle(&mut self, link: Link, rest: &[u8]) -> usize;
        fn push(&mut self);
        fn follow(&mut self, earlier: Link, later: Link) -> bool;
        fn shut_out(&mut self, link: Link) -> bool;
        fn listen(&mut self, address: SocketAddr, token: u64) -> Result<(Key, SocketAddr)>;
        fn unlisten(&mut self, listener: Key);
        fn dial(&mut self, to: SocketAddr, local: Option<SocketAddr>, token: u64) -> Result<Link>;
        fn detach(&mut self, link: Link) -> Option<Box<dyn Any + Send>>;
        fn attach(&mut self, detached: Box<dyn Any + Send>, token: u64) -> Result<Link>;
    }
    forward! {
        sending fn send_uncut(&mut self, link: Link, id: u8, word: u64, parts: [&[u8]; 2]) -> bool;
        sending fn send(&mut self, link: Link, id: u8, word: u64, header: &[u8], payload: &[u8])
            -> Result<(Sent, usize), Status>;
        sending fn send_body(&mut self, link: Link, bytes: &[u8]) -> Result<(Sent, usize), Status>;
    }
    forward! {
        unsafe fn get(&mut self, link: Link, transfer: Transfer<'_>) -> Result<Sent, Status>;
        unsafe fn put(&mut self, link: Link, transfer: Transfer<'_>) -> Result<Sent, Status>;
        unsafe fn atomic(&mut self, link: Link, atomic: RemoteAtomic<'_>) -> Result<Sent, Status>;
    }
}
