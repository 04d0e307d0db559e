//! Kills, stops and restarts a storm's members, cuts their links, and holds them to account:
//! each must lose every peer that has gone, and no other.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;

use crate::hosts::Hosts;
use crate::peer::{Flow, Tally};
use crate::process::{News, Order, Process, Report};
use crate::system::{PATIENCE, now};

/// The first members are never killed, nor their host cut off, so that leaks add up in them.
const SURVIVORS: u32 = 2;
/// For a silent host. Short cuts are well below it, and long stops above.
const TIMEOUT: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
pub struct Plan {
    /// Decides the traffic and the faults, though not how they interleave
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value_t = 100)]
    kills: u32,
    /// Processes at a time
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u32).range(3..))]
    members: u32,
    /// The mean time from a restart to the next kill, in milliseconds
    #[arg(long, default_value_t = 30)]
    pause: u64,
    /// Above 1: spread the members over network namespaces, and cut their links
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..250))]
    hosts: u32,
    /// Each member gets one of these. Any two must have a transport in common
    #[arg(long, value_name = "UCX_KEY=VALUE ...", default_values = [
        "UCX_TLS=sm,tcp",
        "UCX_TLS=sm,tcp UCX_RNDV_SCHEME=put_zcopy",
        "UCX_TLS=sm,tcp UCX_RNDV_SCHEME=get_zcopy",
        "UCX_TLS=posix,tcp",
        "UCX_TLS=tcp",
    ])]
    settings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    /// Killed, on the observer's host.
    Killed,
    /// Killed on another host, perhaps behind a cut.
    KilledAfar,
    CutOff,
}

struct Member {
    process: Process,
    host: u32,
    address: Option<Vec<u8>>,
    /// The peers that it has met and not lost, with what has become of them and when.
    peers: BTreeMap<u32, Option<(Fate, Duration)>>,
    /// When it may run again, if it is stopped, and when it last did.
    stopped_until: Option<Duration>,
    resumed: Duration,
    /// Whether it may be lost though it lives.
    isolated: bool,
    /// The memory that it reported with its last order.
    done: Option<f64>,
}

struct Cut {
    host: u32,
    /// Without one, it lasts until both sides have given up on each other.
    until: Option<Duration>,
}

struct Storm {
    plan: Plan,
    rng: Rng,
    hosts: Option<Hosts>,
    members: BTreeMap<u32, Member>,
    news: (Sender<News>, Receiver<News>),
    started: u32,
    cut: Option<Cut>,
    next_cut: Duration,
    /// Kills, stops, short cuts and long cuts.
    faults: [u32; 4],
    delays: BTreeMap<Fate, Vec<Duration>>,
    tally: Tally,
}

pub fn run(plan: Plan) {
    let mut storm = Storm {
        rng: Rng::with_seed(plan.seed),
        hosts: (plan.hosts > 1).then(|| Hosts::new(plan.hosts as usize)),
        members: BTreeMap::new(),
        news: mpsc::channel(),
        started: 0,
        cut: None,
        next_cut: now(),
        faults: [0; _],
        delays: BTreeMap::new(),
        tally: Tally::new(),
        plan,
    };
    let start = now();
    for id in 0..storm.plan.members {
        storm.start(id.saturating_sub(SURVIVORS) % storm.plan.hosts);
    }
    while storm.faults[0] < storm.plan.kills || storm.cut.is_some() {
        storm.strike();
    }
    let mortals = storm.members.range(SURVIVORS..).map(|(&id, _)| id);
    for id in mortals.collect::<Vec<_>>() {
        storm.kill(id);
    }
    storm.until(|it| {
        it.members
            .values()
            .all(|it| it.peers.len() < SURVIVORS as usize)
    });
    for order in [Order::Calm, Order::Audit] {
        for member in storm.members.values_mut() {
            (member.done, member.isolated) = (None, matches!(order, Order::Audit));
            member.process.order(order.clone());
        }
        storm.until(|it| it.members.values().all(|it| it.done.is_some()));
    }
    storm.summarize(now() - start);
}

impl Storm {
    fn start(&mut self, host: u32) {
        let (id, settings) = (self.started, &self.plan.settings);
        self.started += 1;
        let choice = if id < SURVIVORS {
            id as usize % settings.len()
        } else {
            self.rng.usize(..settings.len())
        };
        let devices = if self.hosts.is_some() {
            "lo,wire,dead,double"
        } else {
            "lo"
        };
        // The cap is low enough for senders to be held back.
        let base = format!(
            "UCX_NET_DEVICES={devices} UCX_MAX_UNEXPECTED=4m UCX_LOG_LEVEL=error UCX_TCP_USER_TIMEOUT={TIMEOUT:?}"
        );
        let words = base.split(' ').chain(settings[choice].split_whitespace());
        let mut launcher: Vec<String> = words.map(Into::into).collect();
        launcher.extend(self.hosts.iter().flat_map(|it| it.enter(host as usize)));
        let arguments = format!("member {id} {}", self.rng.u64(..));
        let member = Member {
            process: Process::spawn(id, &launcher, &arguments, self.news.0.clone()),
            host,
            address: None,
            peers: BTreeMap::new(),
            stopped_until: None,
            resumed: Duration::ZERO,
            isolated: false,
            done: None,
        };
        self.members.insert(id, member);
    }

    /// Returns the victim's host.
    fn kill(&mut self, id: u32) -> u32 {
        let (victim, at) = (self.members.remove(&id).unwrap(), now());
        victim.process.signal(Signal::KILL);
        self.faults[0] += 1;
        for member in self.members.values_mut() {
            let near = member.host == victim.host;
            let fate = if near { Fate::Killed } else { Fate::KilledAfar };
            if let Some(known) = member.peers.get_mut(&id) {
                known.get_or_insert((fate, at));
            }
        }
        victim.host
    }

    fn pick(&mut self, fits: impl Fn(u32, &Member) -> bool) -> Option<u32> {
        let fitting = self.members.iter().filter(|(id, it)| fits(**id, it));
        self.rng
            .choice(fitting.map(|(&id, _)| id).collect::<Vec<_>>())
    }

    /// One kill and restart, with whatever other faults fall due.
    fn strike(&mut self) {
        // Now and then, a member dies as it starts.
        if self.rng.u8(..16) > 0 {
            let is_up = |it: &Member| it.address.is_some() || it.stopped_until.is_some();
            self.until(|it| it.members.values().all(is_up));
        }
        if self.rng.u8(..4) == 0
            && let Some(id) = self.pick(|_, it| it.stopped_until.is_none())
        {
            let long = self.rng.u32(..200) == 0 && self.cut.is_none();
            let brief = Duration::from_millis(self.rng.u64(..200));
            let member = self.members.get_mut(&id).unwrap();
            member.stopped_until = Some(now() + if long { TIMEOUT * 3 / 2 } else { brief });
            member.process.signal(Signal::STOP);
            self.faults[1] += 1;
        }
        let end = now() + Duration::from_micros(self.rng.u64(..=2000 * self.plan.pause));
        self.until(|_| now() >= end);
        self.cut_or_mend();
        if let Some(id) = self.pick(|id, it| id >= SURVIVORS && !it.isolated) {
            let host = self.kill(id);
            self.start(host);
        }
    }

    fn cut_or_mend(&mut self) {
        let is_owed = |it: &Member| it.peers.values().flatten().any(|it| it.0 == Fate::CutOff);
        match self.cut {
            None if self.hosts.is_some() && now() >= self.next_cut => self.begin_cut(),
            Some(Cut { host, until: None }) if !self.members.values().any(is_owed) => {
                while let Some(id) = self.pick(|_, it| it.isolated) {
                    self.kill(id);
                    self.start(host);
                }
                self.mend(host);
            }
            _ => {}
        }
    }

    fn begin_cut(&mut self) {
        let host = self.rng.u32(1..self.plan.hosts);
        let long = self.faults[2] > 3 * self.faults[3];
        self.hosts.iter().for_each(|it| it.cut(host as usize, true));
        let until = (!long).then(|| now() + Duration::from_millis(self.rng.u64(..300)));
        self.cut = Some(Cut { host, until });
        self.faults[2 + usize::from(long)] += 1;
        if !long {
            return;
        }
        let sides = self.members.iter().map(|(&id, it)| (id, it.host == host));
        let sides: BTreeMap<u32, bool> = sides.collect();
        for member in self.members.values_mut() {
            member.isolated = member.host == host;
            for (peer, fate) in &mut member.peers {
                if sides.get(peer) == Some(&!member.isolated) {
                    fate.get_or_insert((Fate::CutOff, now()));
                }
            }
        }
    }

    fn mend(&mut self, host: u32) {
        self.hosts
            .iter()
            .for_each(|it| it.cut(host as usize, false));
        // Two cuts close together could swallow every retransmission of one packet.
        (self.cut, self.next_cut) = (None, now() + TIMEOUT / 2);
    }

    /// Takes reports, and ends stops and short cuts, until the condition holds.
    fn until(&mut self, holds: impl Fn(&Self) -> bool) {
        let start = now();
        while !holds(self) {
            assert!(now() - start < 2 * PATIENCE, "the storm is stuck");
            let first = self.news.1.recv_timeout(Duration::from_millis(1));
            for (id, report) in first
                .into_iter()
                .chain(self.news.1.try_iter())
                .collect::<Vec<_>>()
            {
                if self.members.contains_key(&id) {
                    self.hear(id, report.unwrap_or_else(|| panic!("{id} has failed")));
                }
            }
            for (id, member) in &mut self.members {
                if member.stopped_until.take_if(|end| now() >= *end).is_some() {
                    member.process.signal(Signal::CONT);
                    member.resumed = now();
                }
                for (peer, fate) in &member.peers {
                    let late = fate.is_some_and(|(_, since)| now() - since > PATIENCE);
                    assert!(!late, "{id} has not noticed that {peer} is {fate:?}");
                }
            }
            if let Some(Cut {
                host,
                until: Some(end),
            }) = self.cut
                && now() >= end
            {
                self.mend(host);
            }
        }
    }

    fn hear(&mut self, id: u32, report: Report) {
        let mut member = self.members.remove(&id).unwrap();
        match report {
            Report::Ready(address) => {
                for (&peer, other) in &mut self.members {
                    let Some(theirs) = &other.address else {
                        continue;
                    };
                    other.process.order(Order::Meet(id, address.clone()));
                    member.process.order(Order::Meet(peer, theirs.clone()));
                    other.peers.insert(id, None);
                    member.peers.insert(peer, None);
                }
                member.address = Some(address);
            }
            Report::Lost {
                peer,
                cause,
                met,
                at,
                is_late,
            } => {
                let fate = member.peers.remove(&peer).expect("a peer is lost once");
                assert!(
                    !is_late || fate.is_some_and(|(_, since)| since <= met),
                    "{id} lost a message of {peer}, whom it met alive, on a working endpoint"
                );
                match fate {
                    // A stopped member cannot notice anything.
                    Some((_, since))
                        if member.resumed > since || member.stopped_until.is_some() => {}
                    Some((fate, since)) => {
                        let delay = at.saturating_sub(since.max(met));
                        self.delays.entry(fate).or_default().push(delay);
                    }
                    None => {
                        let apart = member.isolated || self.members[&peer].isolated;
                        assert!(apart, "{id} has lost {peer}, which is alive: {cause}");
                    }
                }
            }
            Report::Checked(tally) => {
                for (flow, (operations, bytes)) in tally {
                    let sum = self.tally.entry(flow).or_default();
                    *sum = (sum.0 + operations, sum.1 + bytes);
                }
            }
            Report::Done(memory) => member.done = Some(memory),
        }
        self.members.insert(id, member);
    }

    fn summarize(&mut self, time: Duration) {
        let (
            Plan {
                seed,
                members,
                hosts,
                ..
            },
            [kills, stops, short, long],
        ) = (&self.plan, self.faults);
        println!("seed {seed}, {members} members on {hosts} hosts, {time:.0?}");
        println!("{kills} kills, {stops} stops, {short} short and {long} long link cuts");
        for flow in Flow::ALL {
            let (operations, bytes) = self.tally.get(&flow).expect("every flow ran");
            println!(
                "{flow:?}: {operations} results and {} MiB checked",
                bytes >> 20
            );
        }
        for (fate, delays) in &mut self.delays {
            delays.sort_unstable();
            let [median, high, most] =
                [500, 999, 1000].map(|part| delays[(delays.len() - 1) * part / 1000]);
            let count = delays.len();
            println!(
                "{fate:?}: {count} noticed, in {median:.1?} (median), {high:.1?} (99.9%), {most:.1?} (most)"
            );
        }
        let memory: Vec<_> = self.members.values().filter_map(|it| it.done).collect();
        println!("no hang, wrong byte or leak; the survivors end with {memory:.0?} MiB");
    }
}
