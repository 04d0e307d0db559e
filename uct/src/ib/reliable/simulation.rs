//! Stations on a seeded network that loses, delays and repeats datagrams, with a clock of its own.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use ucs::{Result, Status};

use super::packet::{Header, Kind};
use super::station::{Identity, Station};
use super::{Arrival, Desk, Place, Post, Roster, Rules, Timing};
use crate::ib::brief::Brief;
use crate::{Flow, IfaceId, Link, Message, Rest, Sent, Sink};

pub const STEP: Duration = Duration::from_micros(500);
pub const TIMEOUT: Duration = Duration::from_secs(4);
pub const SECRET: [u8; 16] = [7; 16];
/// The datagrams that a worker's receive queue holds.
const INBOX: usize = 256;

/// What the network does to datagrams. Chances are in thousandths.
#[derive(Clone, Copy, Debug)]
pub struct Weather {
    pub loss: u32,
    pub repeat: u32,
    /// The chance that a send finds the queue full.
    pub full: u32,
    /// A datagram takes from 1 to this many steps.
    pub jitter: u32,
    pub mtu: usize,
    /// Longer datagrams vanish, whatever the MTU says.
    pub carries: usize,
}

impl Weather {
    pub const FINE: Self = Self {
        loss: 0,
        repeat: 0,
        full: 0,
        jitter: 1,
        mtu: 1024,
        carries: usize::MAX,
    };
    pub const FOUL: Self = Self {
        loss: 200,
        repeat: 100,
        full: 50,
        jitter: 12,
        ..Self::FINE
    };
}

pub struct Air {
    pub weather: Weather,
    pub random: TestRng,
    /// Every datagram that was sent.
    pub sent: Vec<Vec<u8>>,
    /// By the step of arrival, then by the order of sending.
    flying: BTreeMap<(u64, usize), (usize, Desk, Vec<u8>)>,
    step: u64,
}

impl Air {
    pub fn below(&mut self, limit: usize) -> usize {
        self.random.next_u32() as usize % limit
    }

    fn chance(&mut self, thousandths: u32) -> bool {
        self.below(1000) < thousandths as usize
    }

    pub fn count(&self, kinds: &[Kind]) -> usize {
        let headers = self.sent.iter().filter_map(|packet| Header::split(packet));
        headers.filter(|it| kinds.contains(&it.0.kind)).count()
    }
}

/// One node's access to the air. A route is a node's index.
pub struct Antenna<'a>(pub &'a mut Air, pub usize);

impl Post for Antenna<'_> {
    type Route = usize;

    fn route(&mut self, place: &Place) -> Result<usize> {
        Ok(usize::from(u16::from_le_bytes([place[0], place[1]])))
    }

    fn return_place(&self, _: usize) -> Place {
        std::array::from_fn(|at| self.1.checked_shr(8 * at as u32).unwrap_or(0) as u8)
    }

    fn mtu(&self, _: usize) -> usize {
        self.0.weather.mtu
    }

    fn send(&mut self, to: usize, desk: Desk, _: u64, parts: [&[u8]; 3]) -> bool {
        let (air, packet) = (&mut *self.0, parts.concat());
        let weather = air.weather;
        assert!(packet.len() <= weather.mtu);
        if air.chance(weather.full) {
            return false;
        }
        for copy in 0..=usize::from(air.chance(weather.repeat)) {
            // A repeat may come very late.
            let delay = 1 + air.below(weather.jitter as usize * (1 + 30 * copy));
            if !air.chance(weather.loss) && packet.len() <= weather.carries {
                let when = (air.step + delay as u64, air.sent.len() * 2 + copy);
                air.flying.insert(when, (to, desk, packet.clone()));
            }
        }
        air.sent.push(packet);
        true
    }
}

/// What a link's owner was told.
#[derive(Debug, Default)]
pub struct Log {
    /// Each message's id, word and bytes, its body included.
    pub messages: Vec<(u8, u64, Vec<u8>)>,
    pub drained: usize,
    pub closed: Option<Status>,
}

/// A token is the index of a log.
#[derive(Default)]
pub struct Logs {
    pub all: Vec<Log>,
    pub accepted: Vec<(Link, usize)>,
}

impl Logs {
    pub fn add(&mut self) -> usize {
        self.all.push(Log::default());
        self.all.len() - 1
    }

    fn open(&mut self, token: u64) -> &mut Log {
        let log = &mut self.all[token as usize];
        assert_eq!(log.closed, None, "nothing follows the end of a link");
        log
    }
}

impl Sink for Logs {
    fn accepted(&mut self, _: IfaceId, link: Link, _: Option<u64>) -> u64 {
        let token = self.add();
        self.accepted.push((link, token));
        token as u64
    }

    fn message(&mut self, token: u64, Message { id, word, bytes }: Message<'_>) -> Flow {
        self.open(token).messages.push((id, word, bytes.to_vec()));
        Flow::Continue
    }

    fn body(&mut self, token: u64, bytes: &[u8]) -> Flow {
        if let Some(last) = self.open(token).messages.last_mut() {
            last.2.extend_from_slice(bytes);
        }
        Flow::Continue
    }

    fn drained(&mut self, token: u64) {
        self.open(token).drained += 1;
    }

    fn completed(&mut self, _: u64, _: Result<(), Status>) {
        unreachable!("there are no transfers");
    }

    fn closed(&mut self, token: u64, cause: Status) {
        self.open(token).closed = Some(cause);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// It sleeps whenever it may, so a wake-up that it fails to ask for shows as a hang.
    Working,
    /// Only its sentinel answers.
    Busy,
    Dead,
}

/// A process with one worker.
pub struct Node {
    pub station: Station<usize>,
    pub roster: Roster,
    pub logs: Logs,
    pub life: Life,
    pub inbox: VecDeque<Vec<u8>>,
}

#[derive(Clone, Copy, Debug)]
pub struct End {
    pub node: usize,
    pub link: Link,
    pub token: usize,
}

pub struct World {
    pub air: Air,
    pub nodes: Vec<Node>,
    pub now: Instant,
}

impl World {
    pub fn new(seed: u8, weather: Weather, nodes: usize) -> Self {
        let air = Air {
            weather,
            random: TestRng::from_seed(RngAlgorithm::XorShift, &[seed; 16].map(|it| it ^ 0xa5)),
            sent: Vec::new(),
            flying: BTreeMap::new(),
            step: 0,
        };
        let mut world = Self {
            air,
            nodes: Vec::new(),
            now: Instant::now(),
        };
        world.nodes = (0..nodes).map(|_| world.node()).collect();
        world
    }

    pub fn node(&mut self) -> Node {
        let roster = Roster::new(self.air.random.next_u64());
        let identity = Identity {
            iface: IfaceId::FIRST,
            station: roster.enter(),
            secret: SECRET,
            mask: self.air.random.next_u64(),
        };
        let rules = Rules {
            timing: Timing::backing_off(Duration::from_millis(5), TIMEOUT),
            window: 128,
            early_completion: false,
            linger: TIMEOUT,
        };
        Node {
            station: Station::new(identity, rules, self.now),
            roster,
            logs: Logs::default(),
            life: Life::Working,
            inbox: VecDeque::new(),
        }
    }

    pub fn step(&mut self) {
        self.air.step += 1;
        self.now += STEP;
        let now = self.air.step;
        while let Some(entry) = self.air.flying.first_entry().filter(|it| it.key().0 <= now) {
            let (to, desk, packet) = entry.remove();
            let Some(node) = self.nodes.get_mut(to).filter(|it| it.life != Life::Dead) else {
                continue;
            };
            if desk == Desk::Worker {
                node.inbox
                    .extend((node.inbox.len() < INBOX).then_some(packet));
            } else if let Some((place, reply)) = node.roster.answer(&packet) {
                let mut post = Antenna(&mut self.air, to);
                let route = post.route(&place).unwrap();
                post.send(route, Desk::Worker, 0, [&reply, &[], &[]]);
            }
        }
        for (index, node) in self.nodes.iter_mut().enumerate() {
            let asleep = node.inbox.is_empty() && node.station.rest(self.now) >= Rest::For(STEP);
            if node.life != Life::Working || asleep {
                continue;
            }
            let mut post = Antenna(&mut self.air, index);
            for packet in node.inbox.drain(..node.inbox.len().min(64)) {
                node.station
                    .arrive(Arrival::Packet(&packet, None), &mut node.logs);
            }
            node.station.answer(&mut post, &mut node.logs);
            node.station.tick(self.now, &mut node.logs);
            node.station.transmit(&mut post);
        }
    }

    /// Steps until `done`, and returns how long that took.
    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) -> Duration {
        let start = self.now;
        while !done(self) {
            assert!(self.now - start < TIMEOUT * 20, "the wait never ended");
            self.step();
        }
        self.now - start
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        self.until(|world| world.now >= end);
    }

    pub fn call(&mut self, node: usize, to: usize, secret: [u8; 16]) -> End {
        let station = self.nodes[to].station.identity.station;
        let token = self.nodes[node].logs.add();
        let link = self.nodes[node]
            .station
            .connect(to, station, secret, token as u64);
        End { node, link, token }
    }

    pub fn link(&mut self, from: usize, node: usize) -> (End, End) {
        let near = self.call(from, node, SECRET);
        self.until(|world| !world.nodes[node].logs.accepted.is_empty());
        let (link, token) = self.nodes[node].logs.accepted.remove(0);
        (near, End { node, link, token })
    }

    pub fn log(&mut self, end: End) -> &mut Log {
        &mut self.nodes[end.node].logs.all[end.token]
    }

    /// Offers a message, or without a `head` a body. Returns how much was taken, unless busy.
    pub fn offer(
        &mut self,
        from: End,
        head: Option<(u8, u64, &[u8])>,
        payload: &[u8],
    ) -> Option<usize> {
        let post = &mut Antenna(&mut self.air, from.node);
        let station = &mut self.nodes[from.node].station;
        if let (Some((id, word, [])), Some(brief)) = (head, Brief::new(payload))
            && station
                .send_brief(post, from.link, (id, word, brief))
                .is_some()
        {
            return Some(payload.len());
        }
        let (sent, taken) = station.send(post, from.link, head, payload).unwrap();
        (sent != Sent::Busy).then_some(taken)
    }

    #[track_caller]
    pub fn closed(&mut self, end: End) -> (Status, Duration) {
        let time = self.until(|world| world.log(end).closed.is_some());
        (self.log(end).closed.unwrap(), time)
    }
}
