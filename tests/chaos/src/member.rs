//! One process of a storm: a worker that keeps up traffic with every peer that it is told of.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use ucp::{ActiveMessage, Address, Match, Status, Worker};

use crate::peer::{self, Peer, Tally};
use crate::process::{Order, Report, enlist, report};
use crate::system::{self, PATIENCE, holdings, now};
use crate::window::Window;

/// How long to go on looking for a lost peer's messages, which may be on a link yet to be accepted.
const MOURNING: Duration = Duration::from_secs(1);

struct Member {
    id: u32,
    worker: Worker,
    peers: BTreeMap<u32, Peer>,
    lost: VecDeque<(u32, Duration)>,
    /// Active messages, some from peers that are yet to be met.
    inbox: Rc<RefCell<Vec<ActiveMessage>>>,
    tally: Tally,
    rng: Rng,
}

pub fn run(id: u32, seed: u64) {
    let mut member = Member {
        id,
        worker: system::worker(),
        peers: BTreeMap::new(),
        lost: VecDeque::new(),
        inbox: Rc::default(),
        tally: Tally::new(),
        rng: Rng::with_seed(seed),
    };
    let inbox = Rc::clone(&member.inbox);
    let keep = move |_: &Worker, message| inbox.borrow_mut().push(message);
    member.worker.on_active(peer::HANDLER, keep);
    // A context keeps the ledger that its first region opens.
    drop(Window::new(member.worker.context(), true));
    let (before, orders) = (holdings(), enlist(&member.worker));
    loop {
        match orders.try_recv() {
            Ok(Order::Meet(peer, address)) => member.meet(peer, &address),
            Ok(Order::Calm) => {
                member.peers.values_mut().for_each(|it| it.calm = true);
                member.finish(|it| !it.peers.values().any(Peer::uses_memory));
            }
            Ok(Order::Audit) => {
                member.peers.values().for_each(|it| it.endpoint.abort());
                let deadline = now() + PATIENCE / 2;
                member.finish(|it| {
                    let held = holdings();
                    let what = "(descriptors, mappings)";
                    assert!(
                        now() < deadline,
                        "{id} leaks {what}: {before:?} to {held:?}"
                    );
                    it.peers.is_empty() && held == before
                });
            }
            Err(_) => member.step(),
        }
    }
}

impl Member {
    fn meet(&mut self, peer: u32, address: &[u8]) {
        // Gives the peer time to send and to die before it is met.
        if self.rng.u8(..16) == 0 {
            let end = now() + Duration::from_millis(self.rng.u64(..50));
            while now() < end {
                self.step();
            }
        }
        match self.worker.connect(&Address::from_bytes(address).unwrap()) {
            Ok(endpoint) => {
                let traffic = Peer::new(&self.worker, self.id, peer, endpoint, self.rng.fork());
                self.peers.insert(peer, traffic);
            }
            Err(error) => self.lose(peer, error.status(), now()),
        }
    }

    fn lose(&mut self, peer: u32, cause: Status, met: Duration) {
        let (cause, at) = (cause.to_string(), now());
        let is_late = self.peers.remove(&peer).is_some_and(|it| it.died.is_some());
        report(Report::Lost {
            peer,
            cause,
            met,
            at,
            is_late,
        });
        report(Report::Checked(std::mem::take(&mut self.tally)));
        self.lost.push_back((peer, at));
    }

    fn finish(&mut self, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) {
            self.step();
        }
        report(Report::Done(system::memory("Pss")));
    }

    fn step(&mut self) {
        // Half of the time a worker polls, and otherwise it may fall asleep.
        if self.worker.progress() == 0 && self.rng.bool() {
            self.worker.wait(Some(Duration::from_millis(1)));
        }
        for message in self.inbox.take() {
            let tag = u64::from_le_bytes(message.header().try_into().unwrap());
            let sender = peer::sender_of(tag);
            match self.peers.get_mut(&sender) {
                Some(peer) => peer.take_active(tag, message),
                None if self.lost.iter().any(|lost| lost.0 == sender) => {}
                None => self.inbox.borrow_mut().push(message),
            }
        }
        let step = |it: &mut Peer| Some((it.id, it.step(&self.worker, &mut self.tally)?, it.met));
        for (peer, cause, met) in self.peers.values_mut().filter_map(step).collect::<Vec<_>>() {
            self.lose(peer, cause, met);
        }
        for &(peer, _) in &self.lost {
            let theirs = Match::masked(u64::from(peer) << 32, !0 << 32);
            while self.worker.claim(theirs).now().is_some() {}
        }
        self.lost.pop_front_if(|lost| now() - lost.1 > MOURNING);
    }
}
