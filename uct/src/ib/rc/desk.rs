//! What an interface shares with the switchboard: the maker of its pairs, and its mail.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use ucs::{Error, Result, Status};

use crate::Link;
use crate::ib::device::insist;
use crate::ib::queue::Maker;

/// About the locked memory of a pair's send queue.
const PAIR_BYTES: usize = 128 << 10;

/// Items for another thread, with a descriptor that is readable while there are any.
pub struct Mailbox<T> {
    items: Mutex<Vec<T>>,
    /// Only a hint; the lock orders the items.
    filled: AtomicBool,
    bell: OwnedFd,
}

impl<T> Mailbox<T> {
    pub fn new() -> Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::os("create an event descriptor", cause))?;
        Ok(Self {
            items: Mutex::default(),
            filled: AtomicBool::new(false),
            bell,
        })
    }

    pub fn post(&self, item: T) {
        let mut items = self.items.lock();
        items.push(item);
        if !self.filled.swap(true, Ordering::Relaxed) {
            // The only failure is a full counter, which is readable too.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    #[inline]
    pub fn is_filled(&self) -> bool {
        self.filled.load(Ordering::Relaxed)
    }

    pub fn take(&self) -> Vec<T> {
        let mut items = self.items.lock();
        if self.filled.swap(false, Ordering::Relaxed) {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
        std::mem::take(&mut items)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

/// A connected pair.
pub struct Line<P> {
    pub pair: P,
    pub tag: u32,
    pub peer_tag: u32,
}

/// How a handshake has advanced.
pub enum News<P> {
    /// A link of ours has connected, or failed to.
    Dialed(Link, Result<Line<P>, Status>),
    /// A peer is connecting. This is posted before the peer can send.
    Accepted(Line<P>),
    /// The peer of the accepted line with this tag is ready, or never said so.
    Confirmed(u32, Result<(), Status>),
}

pub struct Desk<M: Maker> {
    pub maker: Arc<M>,
    pub mail: Mailbox<News<M::Pair>>,
    tags: AtomicU32,
}

impl<M: Maker> Desk<M> {
    pub fn new(maker: Arc<M>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            maker,
            mail: Mailbox::new()?,
            tags: AtomicU32::new(1),
        }))
    }

    /// Makes a pair, with a tag that no recent one had.
    pub fn create(&self) -> Result<(M::Pair, u32)> {
        let tag = self.tags.fetch_add(1, Ordering::Relaxed);
        Ok((insist(PAIR_BYTES, || self.maker.create(tag))?, tag))
    }
}
