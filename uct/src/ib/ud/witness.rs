//! Tells a stopped peer from a dead one.
//!
//! A process that a debugger has stopped answers no datagram, but its card still acknowledges on a
//! reliable pair. So the sentinels of two processes that share a link keep one such pair, a
//! *witness*. It carries no data: only an empty write, when a worker has waited long for the peer.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::{Error, Result, Status};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::wire::{Inquiry, Whereabouts};
use crate::Worker;
use crate::ib::path::Path;
use crate::ib::port::Port;
use crate::ib::queue::{Event, Head, Maker, Peer, Queues, Remote, Shape, Timers};
use crate::ib::reliable::{Desk, Place, Roster};
use crate::ib::verbs::VerbsQueues;

/// Starts an introduction, and ends with its version.
const MARK: [u8; 8] = *b"witness1";
/// The wait for an answer to the first introduction. It doubles for each of the others.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const INTRODUCTIONS: u32 = 11;
/// How often an unused witness is tried, so that those of dead peers end.
const UPKEEP: Duration = Duration::from_secs(60);
/// How long a write may take. Soft-RoCE would retry for ever.
const STALL: Duration = Duration::from_secs(10);
/// A write is repeated after 270 ms.
const TIMERS: Timers = Timers {
    timeout: 16,
    retries: 7,
    rnr_timer: 0,
    rnr_retries: 0,
};

type Pair = <VerbsQueues as Queues>::Pair;

/// A peer's process, as its sentinel's datagram queue.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Process {
    pub path: Path,
    pub sentinel: u32,
}

/// A station here and one there. Knowing them is what tells a peer from a stranger.
#[derive(Clone, Copy)]
pub struct Stations {
    pub ours: u64,
    pub theirs: u64,
}

/// One end of a witness.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct End {
    number: U32,
    psn: U32,
}

/// The datagram that sentinels exchange.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Introduction {
    mark: [u8; 8],
    to_station: U64,
    from_station: U64,
    place: Place,
    from: End,
    /// The end that this answers, or zeros if it asks.
    to: End,
}

struct Witness {
    pair: Pair,
    tag: u32,
    stations: Stations,
    ours: End,
    theirs: Option<End>,
    introductions: u32,
    /// Who waits for the write that is under way, if one is.
    writing: Option<Vec<Inquiry>>,
    due: Instant,
}

/// A sentinel's witnesses.
pub struct Witnesses {
    port: Arc<Port>,
    /// The number of the sentinel's datagram queue.
    sentinel: u32,
    most: usize,
    /// Opened for the first witness.
    queues: Option<VerbsQueues>,
    by_process: HashMap<Process, Witness>,
    last_tag: u32,
    /// What the sentinel should send.
    pub outbox: Vec<(Process, Introduction)>,
}

impl Witnesses {
    pub fn new(port: &Arc<Port>, sentinel: u32, most: usize) -> Self {
        Self {
            port: Arc::clone(port),
            sentinel,
            most,
            queues: None,
            by_process: HashMap::new(),
            last_tag: 0,
            outbox: Vec::new(),
        }
    }

    /// Makes a witness for a peer that has none. Returns whether it had one.
    pub fn meet(&mut self, process: Process, stations: Stations) -> bool {
        // A later process may have a dead one's queue number.
        let known = (self.by_process.get(&process))
            .is_some_and(|it| Roster::are_related(it.stations.theirs, stations.theirs));
        if !known {
            self.renew(process, stations);
        }
        known
    }

    /// Confirms the inquiry if the peer's card answers.
    pub fn inquire(&mut self, process: Process, stations: Stations, inquiry: Inquiry) {
        if self.meet(process, stations)
            && let Some(waiting) = self.write(process)
            && !waiting.contains(&inquiry)
        {
            waiting.push(inquiry);
        }
    }

    /// Takes in a datagram, if it is an introduction from a peer.
    pub fn hear(&mut self, packet: &[u8], roster: &Roster) -> Option<()> {
        let heard = Introduction::read_from_bytes(packet).ok()?;
        (heard.mark == MARK && roster.has_issued(heard.to_station.get())).then_some(())?;
        let whereabouts = Whereabouts::of(&heard.place);
        let process = Process {
            path: whereabouts.path(&self.port).ok()?,
            sentinel: whereabouts.number(Desk::Sentinel),
        };
        let stations = Stations {
            ours: heard.to_station.get(),
            theirs: heard.from_station.get(),
        };
        // Only a question replaces a witness, so that late answers cannot do so for ever.
        let asks = heard.to == End::default();
        let fits = |it: &Witness| it.theirs.is_none_or(|theirs| theirs == heard.from);
        if asks && !self.by_process.get(&process).is_some_and(fits) {
            self.renew(process, stations);
        }
        let witness = self.by_process.get_mut(&process)?;
        if witness.theirs.is_none() && (asks || heard.to == witness.ours) {
            let peer = Peer {
                path: process.path,
                number: heard.from.number.get(),
                beacon: Remote::default(),
                send_psn: witness.ours.psn.get(),
                receive_psn: heard.from.psn.get(),
                reads: 0,
                timers: TIMERS,
            };
            let maker = self.queues.as_ref()?.maker();
            if let Err(why) = maker.connect(&mut witness.pair, &peer) {
                self.by_process.remove(&process);
                do_without(&why);
                return None;
            }
            (witness.theirs, witness.stations) = (Some(heard.from), stations);
            witness.due = Instant::now() + UPKEEP;
        }
        asks.then(|| self.introduce(process, heard.from))
    }

    /// Handles what has completed or fallen due. Returns how long it may be left alone.
    pub fn tend(&mut self) -> Option<Duration> {
        let mut outcomes = Vec::new();
        let queues = self.queues.as_mut()?;
        queues.cq().take_events();
        while !queues.arm() && queues.poll(|event| outcomes.extend(outcome_of(&event))) > 0 {}

        let now = Instant::now();
        for (tag, answered) in outcomes {
            match self.by_process.values_mut().find(|it| it.tag == tag) {
                Some(witness) if answered => {
                    let waiting = witness.writing.take().into_iter().flatten();
                    waiting.for_each(Inquiry::confirm);
                    witness.due = now + UPKEEP;
                }
                Some(witness) => witness.due = now,
                None => {}
            }
        }
        let due = self.by_process.iter().filter(|(_, it)| it.due <= now);
        for process in Vec::from_iter(due.map(|(&process, _)| process)) {
            self.look_after(process, now);
        }
        let next = self.by_process.values().map(|it| it.due).min()?;
        Some(next.saturating_duration_since(now))
    }

    /// Readable when a write has completed.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.queues.as_ref()?.cq().fd())
    }

    fn look_after(&mut self, process: Process, now: Instant) -> Option<()> {
        let witness = self.by_process.get_mut(&process)?;
        let stations = witness.stations;
        match witness.theirs {
            // The peer may only have been cut off for a while.
            Some(_) if witness.writing.is_some() => self.renew(process, stations),
            Some(_) => _ = self.write(process),
            None if witness.introductions == INTRODUCTIONS => _ = self.by_process.remove(&process),
            None => {
                witness.due = now + FIRST_PAUSE * (1 << witness.introductions);
                witness.introductions += 1;
                self.introduce(process, End::default());
            }
        }
        Some(())
    }

    /// Starts a write unless one is under way, and returns who waits for it.
    fn write(&mut self, process: Process) -> Option<&mut Vec<Inquiry>> {
        let witness = self.by_process.get_mut(&process)?;
        witness.theirs?;
        if witness.writing.is_none() {
            // One that cannot be posted counts as stalled.
            let _ = self.queues.as_mut()?.probe(&mut witness.pair);
            witness.due = Instant::now() + STALL;
        }
        Some(witness.writing.get_or_insert_default())
    }

    fn introduce(&mut self, process: Process, to: End) {
        let witness = &self.by_process[&process];
        let introduction = Introduction {
            mark: MARK,
            to_station: witness.stations.theirs.into(),
            from_station: witness.stations.ours.into(),
            place: Whereabouts::here(&self.port, &process.path, [self.sentinel; 2]),
            from: witness.ours,
            to,
        };
        self.outbox.push((process, introduction));
    }

    fn renew(&mut self, process: Process, stations: Stations) {
        self.by_process.remove(&process);
        match self.create(stations) {
            Ok(witness) => _ = self.by_process.insert(process, witness),
            Err(_) if self.most == 0 => {}
            Err(why) => do_without(&why),
        }
    }

    fn create(&mut self, stations: Stations) -> Result<Witness> {
        if self.by_process.len() >= self.most {
            let message = "the peers outnumber UCX_UD_MAX_WITNESSES";
            return Err(Error::new(Status::ExceedsLimit, message));
        }
        let shape = Shape {
            message: size_of::<Head>(),
            receives: 1,
            receive_batch: 1,
            sends: 1,
            completions: self.most.min(1 << 24),
            inline: size_of::<Head>(),
        };
        let queues = match &mut self.queues {
            Some(queues) => queues,
            absent => absent.insert(VerbsQueues::open(&self.port, shape, &())?),
        };
        self.last_tag = self.last_tag.wrapping_add(1);
        let pair = queues.maker().create(self.last_tag)?;
        Ok(Witness {
            ours: End {
                number: VerbsQueues::source(&pair).into(),
                psn: (u32::from_ne_bytes(Worker::random()?) >> 8).into(),
            },
            pair,
            tag: self.last_tag,
            stations,
            theirs: None,
            introductions: 0,
            writing: None,
            due: Instant::now(),
        })
    }
}

/// A write's tag, and whether the peer's card has answered it.
fn outcome_of(event: &Event<'_>) -> Option<(u32, bool)> {
    match *event {
        Event::Sent { tag } => Some((tag, true)),
        Event::Failed { tag, .. } => Some((tag, false)),
        Event::Received(_) => None,
    }
}

fn do_without(why: &Error) {
    ucs::warn_once!("on ud, some peers will count as dead if a debugger stops them: {why}");
}
