//! A thread that tells peers whether a silent worker exists, and finds that out for this process.
//!
//! No device answers a datagram, so a worker that is computing would look dead. The thread has a
//! small queue pair of its own, sleeps on it, and never touches a worker's links. For peers whose
//! sentinel is stopped too, it keeps the [witnesses](super::witness).

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ucs::Result;
use zerocopy::IntoBytes;

use super::queue::Datagrams;
use super::wire::{Inquiry, Whereabouts};
use super::witness::{Process, Stations, Witnesses};
use crate::Worker;
use crate::ib::background::{Background, Bell, Sleeper};
use crate::ib::path::Path;
use crate::ib::port::Port;
use crate::ib::queue::Shape;
use crate::ib::reliable::{Desk, Roster};
use crate::ib::verbs::VerbsDatagrams;

/// Every port carries datagrams this long, and a probe fits one.
const SHAPE: Shape = Shape {
    message: 256,
    receives: 256,
    receive_batch: 1,
    sends: 64,
    completions: 0,
    inline: 0,
};

/// The peers that workers have met, or inquire about.
struct Errands {
    list: Mutex<Vec<(Process, Stations, Option<Inquiry>)>>,
    bell: Bell,
}

pub struct Sentinel {
    pub roster: Arc<Roster>,
    /// The number of its queue pair.
    pub number: u32,
    errands: Arc<Errands>,
    _thread: Background,
}

impl Sentinel {
    pub fn start(port: &Arc<Port>, max_witnesses: usize) -> Result<Self> {
        let mut queue = VerbsDatagrams::open(port, SHAPE, &())?;
        queue.reserve(SHAPE.receives)?;
        let roster = Arc::new(Roster::new(u64::from_ne_bytes(Worker::random()?)));
        let errands = Arc::new(Errands {
            list: Mutex::default(),
            bell: Bell::new()?,
        });
        let number = queue.number();
        let watch = Watch {
            queue,
            witnesses: Witnesses::new(port, number, max_witnesses),
            port: Arc::clone(port),
            roster: Arc::clone(&roster),
            errands: Arc::clone(&errands),
        };
        Ok(Self {
            roster,
            number,
            errands,
            _thread: Background::spawn("ferrux-ud", |sleeper| watch.keep(&sleeper))?,
        })
    }

    /// Has a witness made for a peer, and asked if there is an inquiry.
    pub fn attend(&self, process: Process, stations: Stations, inquiry: Option<Inquiry>) {
        self.errands.list.lock().push((process, stations, inquiry));
        self.errands.bell.ring();
    }
}

/// The thread's state.
struct Watch {
    queue: VerbsDatagrams,
    witnesses: Witnesses,
    port: Arc<Port>,
    roster: Arc<Roster>,
    errands: Arc<Errands>,
}

impl Watch {
    fn keep(mut self, sleeper: &Sleeper) {
        while self.answer().is_ok() {
            self.run_errands();
            let mut limit = self.witnesses.tend();
            for (to, introduction) in std::mem::take(&mut self.witnesses.outbox) {
                self.send(&to.path, to.sentinel, introduction.as_bytes());
            }
            if !self.queue.arm() {
                limit = Some(Duration::ZERO);
            }
            let fds = [self.queue.cq().fd(), self.errands.bell.as_fd()];
            if !sleeper.sleep(fds.into_iter().chain(self.witnesses.fd()), limit) {
                break;
            }
            self.queue.cq().take_events();
        }
    }

    fn answer(&mut self) -> Result<()> {
        let mut answers = Vec::new();
        self.queue.poll(|packet| {
            if self.witnesses.hear(packet, &self.roster).is_none() {
                answers.extend(self.roster.answer(packet));
            }
        })?;
        for (place, answer) in answers {
            let peer = Whereabouts::of(&place);
            if let Ok(path) = peer.path(&self.port) {
                self.send(&path, peer.number(Desk::Worker), &answer);
            }
        }
        Ok(())
    }

    fn run_errands(&mut self) {
        self.errands.bell.silence();
        let errands = std::mem::take(&mut *self.errands.list.lock());
        for (process, stations, inquiry) in errands {
            match inquiry {
                Some(inquiry) => self.witnesses.inquire(process, stations, inquiry),
                None => _ = self.witnesses.meet(process, stations),
            }
        }
    }

    /// What cannot be sent is asked for again.
    fn send(&mut self, path: &Path, number: u32, packet: &[u8]) {
        if let Ok(to) = self.queue.destination(path) {
            self.queue.send(to, number, [packet, &[], &[]]);
        }
    }
}
