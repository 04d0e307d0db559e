//! Flow control, apart from all I/O: the peer's credits, the room in the queues, and which
//! requests ask for a completion.

use ucs::{Error, Result, Status};

use crate::Transfer;

/// The messages that either end may send before it has heard from the other. A link gets its
/// whole window, and the receive buffers for that, only once it carries messages.
pub const FIRST_CREDITS: u16 = 16;

/// The longest run of requests that ends in a completion.
const RUN: u32 = Transfer::MAX_BLOCKS as u32;

/// The limits that all links of an interface share.
pub struct Room {
    /// The most unfinished requests of one link, and of all.
    each: u32,
    all: u32,
    used: u32,
}

impl Room {
    /// There must be room for the longest transfer behind a run without a completion.
    pub fn new(each: usize, all: usize) -> Result<Self> {
        if each < 2 * RUN as usize || all < 4 * RUN as usize {
            return Err(Error::new(
                Status::Unsupported,
                "the device's queues are too short",
            ));
        }
        Ok(Self {
            each: each as u32,
            all: all as u32,
            used: 0,
        })
    }
}

/// One link's accounts.
pub struct Flow {
    /// Messages that may be sent with no further check and no completion. They are already entered
    /// in every account below, as if they had been sent.
    quick: u32,
    credits: u32,
    unfinished: u32,
    /// The requests since the last one that asked for a completion.
    unsignalled: u32,
    /// Credits that the peer has not been told of.
    owed: u16,
    /// The window that the peer has been given, or 0 before its first message.
    window: u16,
}

impl Flow {
    pub fn new() -> Self {
        let credits = FIRST_CREDITS.into();
        Self {
            quick: 0,
            credits,
            unfinished: 0,
            unsignalled: 0,
            owed: 0,
            window: 0,
        }
    }

    /// Enters a message that was set aside.
    #[inline]
    pub fn take_quick(&mut self) {
        self.quick -= 1;
    }

    #[inline]
    pub fn has_quick(&self) -> bool {
        self.quick > 0
    }

    /// Gives back what was set aside.
    pub fn recall(&mut self, room: &mut Room) {
        let quick = std::mem::take(&mut self.quick);
        self.credits += quick;
        self.unfinished -= quick;
        self.unsignalled -= quick;
        room.used -= quick;
    }

    /// Sets quick messages aside. Requests without a completion may stay unfinished for ever, so
    /// they get only half of the shared room.
    pub fn advance(&mut self, room: &mut Room) {
        let quick = (RUN - 1).saturating_sub(self.unsignalled).min(self.credits);
        let quick = quick.min(room.each - self.unfinished);
        let quick = quick.min((room.all / 2).saturating_sub(room.used));
        self.quick += quick;
        self.credits -= quick;
        self.unfinished += quick;
        self.unsignalled += quick;
        room.used += quick;
    }

    /// Whether this many more requests fit. If not, a completion is due that makes room.
    pub fn fits(&mut self, room: &mut Room, requests: u32) -> bool {
        self.recall(room);
        self.unfinished + requests <= room.each && room.used + requests <= room.all
    }

    pub fn has_credit(&self) -> bool {
        self.credits + self.quick > 0
    }

    /// Enters a message that is not quick, after [`fits`](Self::fits).
    pub fn spend_credit(&mut self) {
        self.credits -= 1;
    }

    /// Whether a request that needs no completion for itself must ask for one all the same.
    pub fn must_signal(&self, room: &Room) -> bool {
        self.unsignalled + 1 >= RUN || room.used >= room.all / 2
    }

    /// Enters requests that fit. If the last is signalled, returns how many its completion ends.
    pub fn enter(&mut self, room: &mut Room, requests: u32, signalled: bool) -> Option<u32> {
        self.unfinished += requests;
        self.unsignalled += requests;
        room.used += requests;
        signalled.then(|| std::mem::take(&mut self.unsignalled))
    }

    pub fn finish(&mut self, room: &mut Room, requests: u32) {
        self.unfinished -= requests;
        room.used -= requests;
    }

    /// Ends every request.
    pub fn abandon(&mut self, room: &mut Room) {
        room.used -= self.unfinished;
        *self = Self::new();
    }

    #[inline]
    pub fn gain(&mut self, credits: u16) {
        // An honest peer never gets near the bound.
        self.credits = (self.credits + u32::from(credits)).min(1 << 20);
    }

    /// Opens the whole window, unless that has been done. Says whether it did.
    #[inline]
    pub fn widen(&mut self, window: u16) -> bool {
        let narrow = self.window == 0;
        if narrow {
            (self.window, self.owed) = (window, window - FIRST_CREDITS);
        }
        narrow
    }

    pub fn is_wide(&self) -> bool {
        self.window > 0
    }

    /// Enters a message that arrived.
    #[inline]
    pub fn consume(&mut self) {
        self.owed = self.owed.saturating_add(1);
    }

    /// Whether the peer needs its credits before a message can take them along.
    #[inline]
    pub fn must_repay(&self) -> bool {
        self.owed > self.window / 2
    }

    #[inline]
    pub fn repay(&mut self) -> u16 {
        std::mem::take(&mut self.owed)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const EACH: u32 = 64;
    const ALL: u32 = 200;
    const WINDOW: u16 = 40;

    /// A sender, its receiver, and what is truly under way between them.
    struct Model {
        sender: Flow,
        receiver: Flow,
        posted: u32,
        completions: VecDeque<u32>,
        unread: u32,
    }

    impl Model {
        fn send(&mut self, room: &mut Room) -> bool {
            if self.sender.has_quick() {
                self.sender.take_quick();
            } else {
                if !self.sender.has_credit() || !self.sender.fits(room, 1) {
                    return false;
                }
                self.sender.spend_credit();
                let signal = self.sender.must_signal(room);
                self.completions.extend(self.sender.enter(room, 1, signal));
                self.sender.advance(room);
            }
            (self.posted, self.unread) = (self.posted + 1, self.unread + 1);
            true
        }

        fn transfer(&mut self, room: &mut Room, blocks: u32) -> bool {
            let fits = self.sender.fits(room, blocks);
            if fits {
                self.completions
                    .extend(self.sender.enter(room, blocks, true));
                self.posted += blocks;
            }
            fits
        }

        fn complete(&mut self, room: &mut Room) -> bool {
            let requests = self.completions.pop_front();
            self.sender.finish(room, requests.unwrap_or(0));
            self.posted -= requests.unwrap_or(0);
            requests.is_some()
        }

        fn receive(&mut self) {
            for _ in 0..std::mem::take(&mut self.unread) {
                self.receiver.widen(WINDOW);
                self.receiver.consume();
                if self.receiver.must_repay() {
                    self.sender.gain(self.receiver.repay());
                }
            }
        }
    }

    proptest! {
        #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_queue_overflows_and_no_link_starves(
            steps in prop::collection::vec((0..8usize, 0..5, 1..=32u32), 0..300),
        ) {
            let room = &mut Room::new(EACH as usize, ALL as usize).unwrap();
            let mut links: [Model; 8] = std::array::from_fn(|_| Model {
                sender: Flow::new(),
                receiver: Flow::new(),
                posted: 0,
                completions: VecDeque::new(),
                unread: 0,
            });
            for (index, action, count) in steps {
                let link = &mut links[index];
                match action {
                    0 | 1 => (0..count).for_each(|_| _ = link.send(room)),
                    2 => _ = link.transfer(room, count),
                    3 => _ = link.complete(room),
                    _ => link.receive(),
                }
                prop_assert!(link.posted <= EACH && link.unread <= WINDOW.into());
                prop_assert!(links.iter().map(|link| link.posted).sum::<u32>() <= ALL);
            }
            for index in 0..links.len() {
                for link in &mut links {
                    while link.complete(room) {}
                    link.receive();
                }
                prop_assert!(links[index].send(room) && links[index].transfer(room, 32));
            }
        }
    }
}
