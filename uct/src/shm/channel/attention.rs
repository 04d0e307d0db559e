//! How each end of a link gets the other's attention.

use std::mem;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{compiler_fence, fence};
use std::time::{Duration, Instant};

use super::Channel;
use crate::shm::segment::Signals;
use crate::shm::socket::Packet;

/// How long after leaving [`Attention::Hot`] to look at a ring again. It stands for the time that a
/// store needs to leave its core, which is some thousand times less.
const GRACE: Duration = Duration::from_millis(1);

/// What an end asks of a peer that has written a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::shm) enum Attention {
    /// It polls, but may stop at any moment: fence, then look here again.
    Warm = 0,
    /// It polls: nothing. Without a fence, the peer may still see this just after it has changed,
    /// while its record is not yet visible. So an end that leaves this state looks once more later.
    Hot = 1,
    /// It may not be polling: make this `Warm` and ring its doorbell.
    Cold = 2,
}

impl Signals {
    /// Whether their end is sure to see what the other has just written.
    #[inline(always)]
    pub(in crate::shm) fn is_hot(&self) -> bool {
        compiler_fence(SeqCst);
        self.attention.0.load(Relaxed) == Attention::Hot as u64
    }
}

impl Channel {
    fn ours(&self) -> &Signals {
        self.consumer.memory().reader()
    }

    #[inline(always)]
    fn theirs(&self) -> &Signals {
        self.producer.memory().reader()
    }

    #[inline(always)]
    pub fn announce(&self) {
        if !self.theirs().is_hot() {
            self.rouse();
        }
    }

    #[cold]
    #[inline(never)]
    fn rouse(&self) {
        let (cold, warm) = (Attention::Cold as u64, Attention::Warm as u64);
        let attention = &self.theirs().attention.0;
        // Pairs with the fence between turning cold and the last look at the ring.
        fence(SeqCst);
        if attention.load(Relaxed) == cold
            && attention
                .compare_exchange(cold, warm, SeqCst, Relaxed)
                .is_ok()
        {
            self.ring();
        }
    }

    fn ring(&self) {
        let must_wake = (self.doorbell.as_ref()).is_none_or(|(bell, slot)| bell.ring(*slot));
        if must_wake && let Some(socket) = &self.socket {
            // A full socket is readable already, and a broken one is about to be reported.
            let _ = Packet::new(Packet::WAKE, 0).send(socket, &[]);
        }
    }

    /// Follows a return of credit.
    #[inline(always)]
    pub(super) fn announce_room(&self) {
        // A peer that waits for room polls this link, so being hot means the same as for records.
        if !self.theirs().is_hot() {
            let wants_room = &self.theirs().wants_room.0;
            // Pairs with the fence between asking for room and the last look at the credit.
            fence(SeqCst);
            if wants_room.load(Relaxed) != 0 && wants_room.swap(0, SeqCst) != 0 {
                self.ring();
            }
        }
    }

    /// Sets what the peer must do after writing.
    pub fn ask_for(&mut self, attention: Attention) {
        let before = mem::replace(&mut self.attention, attention);
        self.ours().attention.0.store(attention as u64, Relaxed);
        if before == Attention::Hot {
            fence(SeqCst);
            self.settled_at = Instant::now() + GRACE;
        }
    }

    /// Has the peer ring the doorbell when it next returns credit.
    pub fn ask_for_room(&self) {
        self.ours().wants_room.0.store(1, Relaxed);
    }
}
