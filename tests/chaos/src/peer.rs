//! The traffic with one peer: every kind of operation, with its bytes and its order checked.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use ucp::{ActiveMessage, Atomic, Completion, Endpoint, Match, RemoteKey, Request, Status, Worker};

use crate::noise;
use crate::system::{PATIENCE, now};
use crate::window::{self, Window};

pub const HANDLER: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Flow {
    Tagged,
    /// Tagged messages with a short deadline, which arrive whole or not at all.
    Hurried,
    Active,
    Stream,
    /// A key each way, then rounds of put, flush, get and atomic addition.
    Memory,
}

/// The operations whose results were checked, and their bytes.
pub type Tally = BTreeMap<Flow, (u64, u64)>;

impl Flow {
    pub const ALL: [Self; 5] = {
        use Flow::*;
        [Tagged, Hurried, Active, Stream, Memory]
    };

    fn tag(self, sender: u32, number: u64) -> u64 {
        u64::from(sender) << 32 | (self as u64) << 28 | number
    }

    fn from(self, sender: u32) -> Match {
        Match::masked(self.tag(sender, 0), !0 << 28)
    }
}

pub fn sender_of(tag: u64) -> u32 {
    (tag >> 32) as u32
}

/// What a request is for, and so what its result must be.
#[derive(Clone, Copy, Debug)]
enum Goal {
    Send,
    /// The message with this tag.
    Receive(u64),
    Read,
    Key,
    Put(u64, &'static [u8]),
    Flush(u64, &'static [u8]),
    Get(&'static [u8]),
    Add,
}

enum Pending {
    Out(Request<&'static [u8]>),
    In(Request<Vec<u8>>),
    Bare(Request),
}

/// The bytes received, and the tag or the word's old value.
type Outcome = Result<(Vec<u8>, u64), Status>;

impl Pending {
    fn is_done(&self) -> bool {
        match self {
            Self::Out(request) => request.is_done(),
            Self::In(request) => request.is_done(),
            Self::Bare(request) => request.is_done(),
        }
    }

    fn outcome(self) -> Outcome {
        fn bare<B>(completion: Completion<B>) -> Outcome {
            (completion.map(|done| (Vec::new(), done.value))).map_err(|failed| failed.status)
        }
        match self {
            Self::Out(request) => bare(request.wait()),
            Self::Bare(request) => bare(request.wait()),
            Self::In(request) => {
                let mut done = request.wait().map_err(|failed| failed.status)?;
                done.buffer.truncate(done.len);
                Ok((done.buffer, done.tag))
            }
        }
    }
}

struct Job {
    flow: Flow,
    goal: Goal,
    pending: Pending,
    since: Duration,
}

pub struct Peer {
    pub id: u32,
    own: u32,
    pub endpoint: Endpoint,
    pub met: Duration,
    pub calm: bool,
    /// When a message showed that the peer has died, ahead of the endpoint.
    pub died: Option<Duration>,
    jobs: Vec<Job>,
    /// For each flow, the next message, byte or counter value in each direction.
    sent: [u64; Flow::ALL.len()],
    received: [u64; Flow::ALL.len()],
    key: Option<RemoteKey>,
    _window: Window,
    rng: Rng,
}

impl Peer {
    pub fn new(worker: &Worker, own: u32, id: u32, endpoint: Endpoint, mut rng: Rng) -> Self {
        let window = Window::new(worker.context(), rng.bool());
        let key = endpoint.send(Flow::Memory.tag(own, 0), window.region.key());
        key.start().detach();
        let mut peer = Self {
            id,
            own,
            endpoint,
            met: now(),
            calm: false,
            died: None,
            jobs: Vec::new(),
            sent: [0; _],
            received: [0; _],
            key: None,
            _window: window,
            rng,
        };
        let key = worker.recv(Flow::Memory.from(id), vec![0; 4096]).start();
        peer.add(Flow::Memory, Goal::Key, Pending::In(key));
        peer
    }

    fn add(&mut self, flow: Flow, goal: Goal, pending: Pending) {
        self.jobs.push(Job {
            flow,
            goal,
            pending,
            since: now(),
        });
    }

    pub fn uses_memory(&self) -> bool {
        self.jobs.iter().any(|job| job.flow == Flow::Memory)
    }

    /// Checks what has ended, and starts more. Once the peer has gone, returns why.
    pub fn step(&mut self, worker: &Worker, tally: &mut Tally) -> Option<Status> {
        let ended = self.endpoint.ended().now();
        let mut done = Vec::new();
        for job in std::mem::take(&mut self.jobs) {
            // A receive that has matched nothing involves no peer.
            if let (Some(_), Goal::Receive(_) | Goal::Key, Pending::In(receive)) =
                (ended, job.goal, &job.pending)
            {
                receive.cancel();
            }
            let Job { flow, goal, .. } = job;
            let (own, id) = (self.own, self.id);
            assert!(
                now() - job.since < PATIENCE,
                "{own} hangs on {id} in {flow:?}"
            );
            match job.pending.is_done() {
                true => done.push((flow, goal, job.pending.outcome())),
                false => self.jobs.push(job),
            }
        }
        for (flow, goal, outcome) in done {
            self.judge(flow, goal, outcome, tally);
        }
        if ended.is_none() {
            let overdue = self.died.is_some_and(|since| now() - since > PATIENCE);
            assert!(
                !overdue,
                "{} lost a message of {}, which lives",
                self.own, self.id
            );
            let flow = Flow::ALL[self.rng.usize(..Flow::ALL.len())];
            self.start_receive(worker, flow);
            self.start_send(flow);
        }
        ended.filter(|_| self.jobs.is_empty())
    }

    fn count(&self, flow: Flow, sends: bool) -> usize {
        let matches = |job: &&Job| job.flow == flow && matches!(job.goal, Goal::Send) == sends;
        self.jobs.iter().filter(matches).count()
    }

    fn start_send(&mut self, flow: Flow) {
        if flow == Flow::Memory {
            return self.start_put();
        }
        // Bursts let messages overtake their receives, and queue behind each other.
        for _ in self.count(flow, true)..self.rng.usize(..=2).pow(2) {
            let (endpoint, next) = (&self.endpoint, &mut self.sent[flow as usize]);
            let tag = flow.tag(self.own, *next);
            let (mut payload, header) = (noise::message(tag, self.id), tag.to_le_bytes());
            let operation = match flow {
                Flow::Stream => {
                    let len = noise::size(&mut self.rng, noise::MAX_LEN / 4);
                    payload = noise::at(*next + u64::from(self.own), len);
                    endpoint.stream_send(payload)
                }
                Flow::Active => endpoint.send_active(HANDLER, &header, payload),
                Flow::Hurried => {
                    let limit = noise::size(&mut self.rng, 8000) as u64;
                    (endpoint.send(tag, payload)).timeout(Duration::from_micros(limit))
                }
                _ if self.rng.u8(..8) == 0 => endpoint.send_sync(tag, payload),
                _ => endpoint.send(tag, payload),
            };
            *next += if flow == Flow::Stream {
                payload.len() as u64
            } else {
                1
            };
            let request = operation.start();
            self.add(flow, Goal::Send, Pending::Out(request));
        }
    }

    fn start_receive(&mut self, worker: &Worker, flow: Flow) {
        match flow {
            Flow::Tagged => {
                for _ in self.count(flow, false)..self.rng.usize(..=6) {
                    let tag = flow.tag(self.id, self.received[flow as usize]);
                    self.received[flow as usize] += 1;
                    let buffer = vec![0; noise::message(tag, self.own).len()];
                    let request = worker.recv(flow.from(self.id), buffer).start();
                    self.add(flow, Goal::Receive(tag), Pending::In(request));
                }
            }
            Flow::Hurried => {
                while let Some(message) = worker.claim(flow.from(self.id)).now() {
                    let (tag, len) = (message.envelope().tag, message.envelope().len);
                    let next = &mut self.received[flow as usize];
                    assert!(tag >= flow.tag(self.id, *next), "{tag:#x} is late");
                    *next = tag - flow.tag(self.id, 0) + 1;
                    let request = message.recv(vec![0; len]).start();
                    self.add(flow, Goal::Receive(tag), Pending::In(request));
                }
            }
            Flow::Stream if self.count(flow, false) == 0 => {
                let buffer = vec![0; self.rng.usize(1..=noise::MAX_LEN / 4)];
                let request = self.endpoint.stream_recv(buffer).start();
                self.add(flow, Goal::Read, Pending::In(request));
            }
            _ => {}
        }
    }

    pub fn take_active(&mut self, tag: u64, message: ActiveMessage) {
        let (flow, len) = (Flow::Active, message.payload_len());
        assert_eq!(tag, flow.tag(self.id, self.received[flow as usize]));
        self.received[flow as usize] += 1;
        let request = message.recv(vec![0; len]).start();
        self.add(flow, Goal::Receive(tag), Pending::In(request));
    }

    fn start_put(&mut self) {
        let (Some(key), false) = (&self.key, self.calm || self.uses_memory()) else {
            return;
        };
        let bytes = noise::at(self.rng.u64(..), noise::size(&mut self.rng, window::LEN));
        let offset = self.rng.usize(..=window::LEN - bytes.len()) as u64;
        let request = self.endpoint.put(bytes, key, offset).start();
        self.add(
            Flow::Memory,
            Goal::Put(offset, bytes),
            Pending::Out(request),
        );
    }

    fn judge(&mut self, flow: Flow, goal: Goal, outcome: Outcome, tally: &mut Tally) {
        let what = (self.own, "with", self.id, flow);
        let is_gone = || self.endpoint.ended().now().is_some();
        let (bytes, word) = match outcome {
            Ok(done) => done,
            Err(Status::TimedOut | Status::Canceled) if flow == Flow::Hurried => return,
            // It may have been offered by a peer that died before it was met. This endpoint is
            // then a new one, which has yet to find that out.
            Err(Status::ConnectionReset)
                if matches!(goal, Goal::Receive(_) | Goal::Key) && !is_gone() =>
            {
                return self.died = self.died.or(Some(now()));
            }
            Err(status) => return assert!(is_gone(), "{what:?}: {status} on a working endpoint"),
        };
        let (endpoint, position) = (&self.endpoint, &mut self.received[flow as usize]);
        let next = match (goal, &self.key) {
            (Goal::Send, _) => return,
            (Goal::Receive(tag), _) => {
                assert!(
                    flow == Flow::Active || word == tag,
                    "{word:#x} for {tag:#x}"
                );
                noise::check(&bytes, noise::message(tag, self.own), what);
                None
            }
            (Goal::Read, _) => {
                let expected = noise::at(*position + u64::from(self.id), bytes.len());
                noise::check(&bytes, expected, what);
                *position += bytes.len() as u64;
                None
            }
            (Goal::Key, _) | (_, None) => {
                return self.key = Some(endpoint.unpack_key(&bytes).unwrap());
            }
            (Goal::Put(offset, put), _) => {
                let flush = Pending::Bare(endpoint.flush().start());
                return self.add(flow, Goal::Flush(offset, put), flush);
            }
            (Goal::Flush(offset, put), Some(key)) => {
                let get = endpoint.get(vec![0; put.len()], key, offset).start();
                return self.add(flow, Goal::Get(put), Pending::In(get));
            }
            (Goal::Get(put), Some(key)) => {
                noise::check(&bytes, put, what);
                let add = endpoint.atomic_fetch(Atomic::Add(1_u64), key, window::LEN as u64);
                Some(Pending::Bare(add.start()))
            }
            (Goal::Add, _) => {
                assert_eq!(word, *position, "{what:?}");
                *position += 1;
                None
            }
        };
        if let Some(add) = next {
            self.add(flow, Goal::Add, add);
        }
        let (operations, total) = tally.entry(flow).or_default();
        (*operations, *total) = (*operations + 1, *total + bytes.len() as u64);
    }
}
