//! Connects pairs, by a handshake of datagrams on a thread of its own.
//!
//! The thread serves all of a domain's interfaces. So a peer connects while the worker computes or
//! sleeps, silence means that the process is gone, and no worker waits for the slow calls that make
//! a pair. It never touches a pair that it has handed over.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use ucs::{Result, Status};
use zerocopy::{FromBytes, IntoBytes};

use super::config::RcConfig;
use super::desk::{Desk, Line, Mailbox, News};
use super::wire::{Address, End, Packet, Secret, VERSION, step};
use crate::ib::path::{Path, PortAddress};
use crate::ib::port::Port;
use crate::ib::queue::{Maker, Peer, Remote, Shape};
use crate::ib::thread;
use crate::ib::ud::queue::Datagrams;
use crate::ib::verbs::VerbsDatagrams;
use crate::{Link, Worker};

/// The first wait for an answer. It doubles as far as the second.
const RESEND: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];

const SHAPE: Shape = Shape {
    message: size_of::<Packet>(),
    receives: 256,
    receive_batch: 1,
    sends: 64,
    completions: 0,
    inline: size_of::<Packet>(),
};

pub enum Order<M: Maker> {
    /// Accept links for the interface with this secret.
    Open(Secret, Arc<Desk<M>>),
    Close(Secret),
    /// Connect a link of the interface with this secret.
    Dial(Secret, Link, Address, Path),
    Stop,
}

/// The thread, as its domain sees it.
pub struct Switchboard<M: Maker> {
    /// Its datagram queue pair.
    pub number: u32,
    pub orders: Arc<Mailbox<Order<M>>>,
    port: Arc<Port>,
    thread: Option<JoinHandle<()>>,
}

impl<M: Maker> Switchboard<M> {
    pub fn start(port: &Arc<Port>, config: &RcConfig) -> Result<Self> {
        let mut post = VerbsDatagrams::open(port, SHAPE, &())?;
        post.reserve(SHAPE.receives)?;
        let operator = Operator {
            post,
            orders: Arc::new(Mailbox::new()?),
            reads: config.reads(&port.device.limits),
            port: Arc::clone(port),
            config: config.clone(),
            desks: HashMap::new(),
            calls: HashMap::new(),
        };
        Ok(Self {
            number: operator.post.number(),
            orders: Arc::clone(&operator.orders),
            port: Arc::clone(port),
            thread: Some(thread::spawn("ferrux-connect", move || operator.run())?),
        })
    }
}

impl<M: Maker> Drop for Switchboard<M> {
    fn drop(&mut self) {
        if self.port.device.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        self.orders.post(Order::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

enum Stage<P> {
    /// Our request awaits its reply.
    Requested(Link, P),
    /// Our reply awaits the peer's word that it is ready.
    Replied,
    /// That came. Late copies of the request must not make a second link.
    Settled,
}

/// One end of a handshake.
struct Call<M: Maker> {
    stage: Stage<M::Pair>,
    secret: Secret,
    desk: Arc<Desk<M>>,
    path: Path,
    switchboard: u32,
    packet: Packet,
    due: Instant,
    pause: Duration,
    deadline: Instant,
}

/// A handshake's nonce, and whether we began it: both ends may be on this thread.
type CallId = (u64, bool);

struct Operator<M: Maker> {
    port: Arc<Port>,
    config: RcConfig,
    reads: u8,
    post: VerbsDatagrams,
    orders: Arc<Mailbox<Order<M>>>,
    desks: HashMap<Secret, Arc<Desk<M>>>,
    calls: HashMap<CallId, Call<M>>,
}

impl<M: Maker> Operator<M> {
    fn run(mut self) {
        let mut packets = Vec::new();
        loop {
            let polled = self
                .post
                .poll(|bytes| packets.extend(Packet::read_from_bytes(bytes).ok()));
            // An interface is opened before any packet can name it, so orders go first.
            for order in self.orders.take() {
                match order {
                    Order::Open(secret, desk) => _ = self.desks.insert(secret, desk),
                    Order::Close(secret) => {
                        self.desks.remove(&secret);
                        self.calls.retain(|_, call| call.secret != secret);
                    }
                    Order::Dial(secret, link, to, path) => self.dial(secret, link, &to, path),
                    Order::Stop => return,
                }
            }
            packets.drain(..).for_each(|packet| self.handle(&packet));
            let next = self.keep_time();
            if polled.is_err() {
                // The device has failed. Handshakes run out their time, unless it recovers.
                self.sleep(Some(Instant::now() + RESEND[1]));
            } else if self.post.arm() {
                self.sleep(next);
            }
        }
    }

    fn sleep(&self, until: Option<Instant>) {
        let (device, cq) = (&self.port.device, self.post.cq());
        let fds = [self.orders.fd(), cq.fd()]
            .into_iter()
            .chain(device.events());
        let mut fds: Vec<_> = fds
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let limit = until.and_then(|until| {
            until
                .saturating_duration_since(Instant::now())
                .try_into()
                .ok()
        });
        let _ = poll(&mut fds, limit.as_ref());
        cq.take_events();
        match fds.get(2).map(PollFd::revents) {
            Some(PollFlags::IN) => device.log_events(),
            // The device was removed, and its descriptors stay ready.
            Some(flags) if !flags.is_empty() => std::thread::sleep(RESEND[0]),
            _ => {}
        }
    }

    /// Sends what is due, ends what is overdue, and returns when to look again.
    fn keep_time(&mut self) -> Option<Instant> {
        let now = Instant::now();
        for (_, call) in self.calls.extract_if(|_, call| call.deadline <= now) {
            let news = match call.stage {
                Stage::Requested(link, _) => {
                    let (port, peer) = (&self.port.name, call.path.remote.ip());
                    ucs::info!("{port}: nothing answers at {peer}; see UCX_RC_CONNECT_TIMEOUT");
                    News::Dialed(link, Err(Status::Unreachable))
                }
                Stage::Replied => {
                    News::Confirmed(call.packet.end.tag.get(), Err(Status::PeerTimeout))
                }
                Stage::Settled => continue,
            };
            call.desk.mail.post(news);
        }
        for call in self.calls.values_mut().filter(|call| call.due <= now) {
            let sent = send(&mut self.post, &call.packet, &call.path, call.switchboard);
            call.due = now + if sent { call.pause } else { RESEND[0] / 20 };
            call.pause = (call.pause * if sent { 2 } else { 1 }).min(RESEND[1]);
        }
        self.calls
            .values()
            .map(|call| call.due.min(call.deadline))
            .min()
    }

    fn packet(&self, step: u8, nonce: u64, path: &Path) -> Packet {
        Packet {
            version: VERSION,
            step,
            nonce: nonce.into(),
            secret: Secret::default(),
            end: End::default(),
            switchboard: self.post.number().into(),
            port: self.port.fixed,
            from: path.local,
            to: path.remote,
        }
    }

    /// A new pair, and its description.
    fn create(&self, desk: &Desk<M>) -> Result<(M::Pair, End)> {
        let (pair, tag) = desk.create()?;
        let beacon = M::beacon(&pair);
        let end = End {
            number: M::number(&pair).into(),
            psn: (u32::from_ne_bytes(Worker::random()?) >> 8).into(),
            tag: tag.into(),
            beacon: beacon.address.into(),
            beacon_key: beacon.rkey.into(),
            reads: self.reads,
        };
        Ok((pair, end))
    }

    fn connect(
        &self,
        desk: &Desk<M>,
        mut pair: M::Pair,
        [ours, theirs]: [End; 2],
        path: Path,
    ) -> Result<Line<M::Pair>> {
        let peer = Peer {
            path,
            number: theirs.number.get(),
            beacon: Remote {
                address: theirs.beacon.get(),
                rkey: theirs.beacon_key.get(),
            },
            send_psn: ours.psn.get(),
            receive_psn: theirs.psn.get(),
            reads: ours.reads.min(theirs.reads),
            timers: self.config.timers(),
        };
        desk.maker.connect(&mut pair, &peer)?;
        Ok(Line {
            pair,
            tag: ours.tag.get(),
            peer_tag: theirs.tag.get(),
        })
    }

    /// Starts to repeat `packet` to a switchboard, for the interface with this secret.
    fn call(
        &mut self,
        secret: Secret,
        stage: Stage<M::Pair>,
        packet: Packet,
        (path, switchboard): (Path, u32),
    ) {
        let now = Instant::now();
        let call = Call {
            desk: Arc::clone(&self.desks[&secret]),
            due: now,
            pause: RESEND[0],
            deadline: now + self.config.patience(),
            stage,
            secret,
            path,
            switchboard,
            packet,
        };
        self.calls
            .insert((packet.nonce.get(), packet.step == step::REQUEST), call);
    }

    fn dial(&mut self, secret: Secret, link: Link, to: &Address, path: Path) {
        let desk = &self.desks[&secret];
        match Worker::random().and_then(|nonce| Ok((nonce, self.create(desk)?))) {
            Ok((nonce, (pair, end))) => {
                let blank = self.packet(step::REQUEST, u64::from_ne_bytes(nonce), &path);
                let packet = Packet {
                    secret: to.secret,
                    end,
                    ..blank
                };
                self.call(
                    secret,
                    Stage::Requested(link, pair),
                    packet,
                    (path, to.switchboard),
                );
            }
            Err(why) => desk.mail.post(News::Dialed(link, Err(complain(why)))),
        }
    }

    fn handle(&mut self, packet: &Packet) {
        let sender = PortAddress {
            fixed: packet.port,
            gids: vec![packet.from],
        };
        let path = self.port.path_back(packet.to, &sender);
        let (Ok(path), VERSION) = (path, packet.version) else {
            return;
        };
        let nonce = packet.nonce.get();
        let answer = match packet.step {
            step::REQUEST if self.calls.contains_key(&(nonce, false)) => None,
            step::REQUEST => self.accept(packet, path).err(),
            step::READY => {
                if let Some(call) = self.calls.get_mut(&(nonce, false))
                    && matches!(call.stage, Stage::Replied)
                {
                    (call.stage, call.due) = (Stage::Settled, call.deadline);
                    call.desk
                        .mail
                        .post(News::Confirmed(call.packet.end.tag.get(), Ok(())));
                }
                None
            }
            _ => {
                self.conclude(packet);
                (packet.step == step::REPLY).then_some(step::READY)
            }
        };
        // If an answer is lost, the question comes again.
        if let Some(answer) = answer.map(|step| self.packet(step, nonce, &path)) {
            send(&mut self.post, &answer, &path, packet.switchboard.get());
        }
    }

    /// Makes the link that a peer asks for, or returns the step that turns it down.
    fn accept(&mut self, request: &Packet, path: Path) -> Result<(), u8> {
        let desk = self.desks.get(&request.secret).ok_or(step::UNKNOWN)?;
        let made = self
            .create(desk)
            .and_then(|(pair, end)| Ok((self.connect(desk, pair, [end, request.end], path)?, end)));
        let (line, end) = made.map_err(complain).or(Err(step::REFUSED))?;
        desk.mail.post(News::Accepted(line));
        let reply = Packet {
            end,
            ..self.packet(step::REPLY, request.nonce.get(), &path)
        };
        self.call(
            request.secret,
            Stage::Replied,
            reply,
            (path, request.switchboard.get()),
        );
        Ok(())
    }

    /// Ends the request that a packet answers.
    fn conclude(&mut self, answer: &Packet) {
        let Some(Call {
            stage: Stage::Requested(link, pair),
            desk,
            path,
            packet,
            ..
        }) = self.calls.remove(&(answer.nonce.get(), true))
        else {
            return;
        };
        let line = match answer.step {
            step::REPLY => self
                .connect(&desk, pair, [packet.end, answer.end], path)
                .map_err(complain),
            step::UNKNOWN => Err(Status::Unreachable),
            _ => Err(Status::Rejected),
        };
        desk.mail.post(News::Dialed(link, line));
    }
}

/// Returns false if the queue is full. A neighbour that cannot be resolved counts as a loss.
fn send(post: &mut VerbsDatagrams, packet: &Packet, path: &Path, switchboard: u32) -> bool {
    let to = post
        .destination(path)
        .inspect_err(|why| ucs::debug!("{why}"));
    to.map_or(true, |to| {
        post.send(to, switchboard, [packet.as_bytes(), &[], &[]])
    })
}

/// Only a status reaches the link's owner, so the explanation goes to the log.
fn complain(why: ucs::Error) -> Status {
    ucs::warn!("a link fails: {why}");
    why.status()
}
