//! The matcher against two plain lists.

use std::cell::Cell;
use std::rc::Rc;

use fastrand::Rng;
use ucp::{Endpoint, External, Match, Request, Status, Worker};

use crate::harness::*;

on_every_route!(random_operations_agree_with_a_list_model);
on_routes!([shm = Shm] deep_queues_match_in_any_order, receives_of_one_mask_agree_with_a_list_model,
    windows_of_one_length_agree_with_a_list_model,
    short_messages_keep_their_order_and_outlive_their_endpoint,
    a_lone_receive_finds_its_tag_at_any_peer, awaited_peers_do_not_shut_out_the_others);

type Transfer = Request<External<Unaligned>>;

#[derive(Clone, Copy)]
struct Message {
    tag: u64,
    len: usize,
    seed: u64,
}

struct Receive {
    tag: u64,
    mask: u64,
    room: usize,
    request: Transfer,
}

struct Model {
    rng: Rng,
    posted: Vec<Receive>,
    unexpected: Vec<Message>,
    matched: Vec<(Receive, Message)>,
    sends: Vec<Transfer>,
    /// Whether every message sent so far is known to have reached the matcher.
    arrived: Rc<Cell<bool>>,
    max_shift: u32,
    pair: Pair,
}

impl Model {
    fn new(pair: Pair, seed: u64, max_shift: u32) -> Self {
        let arrived = Rc::new(Cell::new(true));
        let flag = arrived.clone();
        pair.b.on_active(0, move |_, _| flag.set(true));
        Self {
            rng: Rng::with_seed(seed),
            posted: Vec::new(),
            unexpected: Vec::new(),
            matched: Vec::new(),
            sends: Vec::new(),
            arrived,
            max_shift,
            pair,
        }
    }

    fn tag(&mut self) -> u64 {
        self.rng.u64(0..4) << 62 | self.rng.u64(0..4) << 30 | self.rng.u64(0..4)
    }

    fn pattern(&mut self) -> (u64, u64) {
        let masks = [!0, !0, !0, 0, 3, 3 << 62, !3, 1 << 30, self.rng.u64(..)];
        (self.tag(), masks[self.rng.usize(..masks.len())])
    }

    /// An active message travels behind the tagged ones.
    fn await_arrivals(&self) {
        if !self.arrived.get() {
            self.pair.ab.send_active(0, &[], ()).start().detach();
            self.pair.until(|| self.arrived.get());
        }
    }

    fn oldest(&self, tag: u64, mask: u64) -> Option<usize> {
        self.unexpected
            .iter()
            .position(|message| (message.tag ^ tag) & mask == 0)
    }

    fn send(&mut self) {
        let (tag, is_sync) = (self.tag(), self.rng.u8(..8) == 0);
        let len = random_size(&mut self.rng, self.max_shift);
        self.send_as(tag, len, is_sync);
    }

    fn send_as(&mut self, tag: u64, len: usize, is_sync: bool) {
        let seed = self.rng.u64(..);
        let buffer = Unaligned::buffer(&pattern(seed, len), self.rng.usize(..64));
        self.sends.push(match is_sync {
            true => self.pair.ab.send_sync(tag, buffer).start(),
            false => self.pair.ab.send(tag, buffer).start(),
        });
        self.arrived.set(false);
        let message = Message { tag, len, seed };
        match self
            .posted
            .iter()
            .position(|receive| (receive.tag ^ tag) & receive.mask == 0)
        {
            Some(at) => self.matched.push((self.posted.remove(at), message)),
            None => self.unexpected.push(message),
        }
    }

    /// Needs no arrivals: the outcome is the same whether the message or the receive is first.
    fn receive(&mut self, tag: u64, mask: u64, claim: bool) {
        let oldest = self.oldest(tag, mask);
        let room = match (self.rng.u8(..8), oldest) {
            (0, _) => random_size(&mut self.rng, self.max_shift),
            (_, Some(at)) => self.unexpected[at].len,
            (_, None) => 1 << self.max_shift,
        };
        let buffer = Unaligned::buffer(&vec![0; room], self.rng.usize(..64));
        let tags = Match::masked(tag, mask);
        let request = if claim {
            self.await_arrivals();
            let claimed = self.pair.b.claim(tags).now();
            assert_eq!(claimed.is_some(), oldest.is_some());
            let Some(claimed) = claimed else { return };
            claimed.recv(buffer).start()
        } else {
            self.pair.b.recv(tags, buffer).start()
        };
        let receive = Receive {
            tag,
            mask,
            room,
            request,
        };
        match oldest {
            Some(at) => self.matched.push((receive, self.unexpected.remove(at))),
            None => self.posted.push(receive),
        }
    }

    fn probe(&mut self) {
        self.await_arrivals();
        let (tag, mask) = self.pattern();
        let found = self.pair.b.probe(Match::masked(tag, mask)).now();
        let expected = self.oldest(tag, mask).map(|at| self.unexpected[at]);
        assert_eq!(
            found.map(|it| (it.tag, it.len)),
            expected.map(|it| (it.tag, it.len))
        );
    }

    fn cancel(&mut self) {
        self.await_arrivals();
        if !self.posted.is_empty() {
            let receive = self.posted.remove(self.rng.usize(..self.posted.len()));
            receive.request.cancel();
            assert_eq!(
                status(self.pair.finish(receive.request)),
                Err(Status::Canceled)
            );
        }
    }

    fn check_matches(&mut self) {
        for (receive, Message { tag, len, seed }) in self.matched.drain(..) {
            match self.pair.finish(receive.request) {
                Ok(got) => {
                    assert_eq!((got.tag, got.len), (tag, len));
                    let (bytes, rest) = got.buffer.owner().bytes().split_at(len);
                    assert_same(bytes, &pattern(seed, len));
                    assert_same(rest, &vec![0; receive.room - len]);
                }
                Err(cut) => {
                    assert_eq!(
                        (cut.status, cut.tag, cut.len),
                        (Status::Truncated, tag, len)
                    );
                    assert!(cut.buffer.owner().bytes().len() < len);
                }
            }
        }
    }

    fn run(mut self, steps: usize) {
        for step in 0..steps {
            // Tides, so that each queue in turn grows deep and empties.
            let sending = [85, 15, 15, 85, 50][step * 5 / steps];
            let (tag, mask) = self.pattern();
            match self.rng.u8(..20) {
                0 => self.probe(),
                1 => self.cancel(),
                2 => self.receive(tag, mask, true),
                3 => self.check_matches(),
                4 => _ = self.pair.progress(),
                _ if self.rng.u8(..100) < sending => self.send(),
                _ => self.receive(tag, mask, false),
            }
        }
        self.finish();
    }

    fn finish(mut self) {
        while !self.unexpected.is_empty() {
            self.receive(0, 0, false);
        }
        self.check_matches();
        for send in self.sends.drain(..) {
            self.pair.finish(send).unwrap();
        }
        assert!(self.posted.iter().all(|receive| !receive.request.is_done()));
    }
}

fn random_operations_agree_with_a_list_model(route: Route) {
    let rounds: [(Settings, u32, usize); 4] = [
        (&[], 7, 4000),
        (&[], 19, 600),
        (&[("RNDV_THRESH", "300")], 15, 1200),
        (
            &[("RNDV_THRESH", "inf"), ("MAX_UNEXPECTED", "200k")],
            17,
            1000,
        ),
    ];
    for (seed, (settings, max_shift, steps)) in (0..).zip(rounds) {
        Model::new(
            Pair::with(route, settings),
            seed * 8 + route.seed(),
            max_shift,
        )
        .run(steps);
    }
}

/// Such receives stay on the shelf, which a cancel or a miss among mixed masks would empty.
fn receives_of_one_mask_agree_with_a_list_model(route: Route) {
    for (seed, depth) in (0..).zip([2, 5, 40, 300, 6000]) {
        let mut model = Model::new(Pair::with(route, &[("RNDV_THRESH", "100")]), seed, 7);
        // Nothing matches it, so the holes behind it must be closed.
        model.receive(7, !0, false);
        for step in 0..2000 + 3 * depth {
            let (tag, odd_mask) = model.pattern();
            let mask = if step % 701 == 700 { odd_mask } else { !0 };
            match model.rng.usize(..2 * depth) {
                place if place + depth / 2 >= model.posted.len() => model.receive(tag, mask, false),
                _ => model.send(),
            }
            if model.rng.u8(..8) == 0 {
                model.check_matches();
            }
        }
        model.finish();
    }
}

/// Such messages arrive in bursts. Random tags collide in the shelf's index, and some repeat.
fn windows_of_one_length_agree_with_a_list_model(route: Route) {
    for (seed, len) in (0..).zip([0, 8, 9, 16, 17, 48, 100]) {
        let mut model = Model::new(Pair::new(route), seed, 7);
        for _ in 0..60 {
            let rng = &mut model.rng;
            let kinds = [4, 200][rng.usize(..2)];
            let pool: Vec<u64> = (0..rng.usize(1..kinds)).map(|_| rng.u64(..)).collect();
            let count = rng.usize(1..300);
            let mut tags: Vec<u64> = (0..count).map(|_| pool[rng.usize(..pool.len())]).collect();
            tags.iter().for_each(|&tag| model.receive(tag, !0, false));
            let in_order = [0, count / 2, count][model.rng.usize(..3)];
            model.rng.shuffle(&mut tags[in_order..]);
            if model.rng.bool() {
                // As from several peers, each of which sends a run.
                tags[in_order..].sort_unstable();
            }
            // As from a peer that is a window ahead: one message more, whose receive comes later.
            let early = [tags[0], model.rng.u64(..)][model.rng.usize(..2)];
            tags.insert(model.rng.usize(..count), early);
            tags.iter().for_each(|&tag| model.send_as(tag, len, false));
            model.check_matches();
            model.receive(early, !0, false);
        }
        model.finish();
    }
}

/// With a linear search this would take five billion steps each way, and meet the watchdog.
fn deep_queues_match_in_any_order(route: Route) {
    const DEPTH: u64 = 100_000;
    let pair = Pair::new(route);
    let send = |tag: u64| {
        pair.finish(pair.ab.send(tag, tag.to_le_bytes().to_vec()).start())
            .unwrap()
    };
    let receive = |tag| pair.b.recv(tag, vec![0; 8]).start();

    let posted: Vec<_> = (0..DEPTH).map(receive).collect();
    (0..DEPTH).rev().for_each(|tag| drop(send(tag)));
    for (tag, request) in (0..DEPTH).zip(posted) {
        assert_eq!(pair.finish(request).unwrap().bytes(), tag.to_le_bytes());
    }

    (0..DEPTH).for_each(|tag| drop(send(tag)));
    for tag in (0..DEPTH).rev() {
        assert_eq!(
            pair.finish(receive(tag)).unwrap().bytes(),
            tag.to_le_bytes()
        );
    }
}

/// More of them than the inbox holds, and with no room for payload, so that a claim throttles.
fn short_messages_keep_their_order_and_outlive_their_endpoint(route: Route) {
    let pair = Pair::with(route, &[("MAX_UNEXPECTED", "8k")]);
    let message = |number: u64| pattern(number, number as usize % 49);
    for number in 0..40 {
        pair.finish(pair.ab.send(1, message(number)).start())
            .unwrap();
    }
    pair.finish(pair.ab.send(2, vec![0; 7000]).start()).unwrap();
    pair.until(|| pair.b.probe(2).now().is_some());
    pair.ba.abort();
    pair.ab.abort();
    pair.settle();
    for number in 0..40 {
        let receive = match number % 2 {
            0 => pair.b.claim(1).now().unwrap().recv(vec![0; 48]).start(),
            _ => pair.b.recv(1, vec![0; 48]).start(),
        };
        assert_same(pair.finish(receive).unwrap().bytes(), &message(number));
    }
    assert_eq!(pair.b.probe(1).now(), None);
}

/// A worker with a peer on each of three links.
struct Hub {
    links: [Endpoint; 3],
    peers: [Worker; 3],
    centre: Worker,
}

impl Hub {
    fn new(route: Route) -> Self {
        let (centre, peers) = (route.worker(), [(); 3].map(|()| route.worker()));
        let links = (peers.each_ref()).map(|it| it.connect(&centre.address()).unwrap());
        Self {
            links,
            peers,
            centre,
        }
    }

    fn send(&self, peer: usize, tag: u64) {
        let send = self.links[peer].send(tag, vec![peer as u8]).start();
        until(|| send.is_done() || (self.peers[peer].progress() + self.centre.progress(), false).1);
        send.wait().unwrap();
    }

    /// Passes a message to the only receive that is posted, as a step of a collective does.
    fn step(&self, peer: usize, tag: u64) {
        let receive = self.centre.recv(tag, vec![0]).start();
        self.send(peer, tag);
        until(|| receive.is_done() || (self.centre.progress(), false).1);
        assert_eq!(receive.wait().unwrap().bytes(), [peer as u8]);
    }
}

fn a_lone_receive_finds_its_tag_at_any_peer(route: Route) {
    let (hub, mut rng) = (Hub::new(route), Rng::with_seed(route.seed()));
    let mut senders = [0, 1, 2];
    for round in 0..300 {
        if round % 10 == 0 {
            rng.shuffle(&mut senders);
        }
        (0..3).for_each(|tag| hub.step(senders[tag], tag as u64));
    }
}

fn awaited_peers_do_not_shut_out_the_others(route: Route) {
    let hub = Hub::new(route);
    (0..9).for_each(|step| hub.step(step % 3, step as u64 % 3));
    hub.send(2, 9);
    (0..100).for_each(|step| hub.step(step % 2, step as u64 % 2));
    assert!(hub.centre.probe(9).now().is_some());
}
