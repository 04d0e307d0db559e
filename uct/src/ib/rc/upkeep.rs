//! What an interface does of its own accord: it returns credits, probes silent peers, says goodbye,
//! and destroys pairs.

use std::time::{Duration, Instant};

use ucs::Status;

use super::flow::FIRST_CREDITS;
use super::iface::RcIface;
use super::link::{Entry, Stage, Step};
use super::links::Ready;
use super::messages::post_inline;
use super::wire::{Header, kind};
use crate::ib::brief::Brief;
use crate::ib::custody::Ward;
use crate::ib::queue::Queues;
use crate::{Flow, IfaceId, Link, Message, Sent, Sink};

/// The receives that an interface starts with.
pub const FIRST_RECEIVES: usize = 2 * FIRST_CREDITS as usize;
/// Receives for a link's messages that take no credit.
const SPARE_RECEIVES: usize = 4;
/// How long a halted pair has to hand back the receives that it was filling.
const GRACE: Duration = Duration::from_millis(2);
/// How long a dropped interface waits for peers that take nothing.
const LINGER: Duration = Duration::from_secs(10);

impl<Q: Queues> RcIface<Q> {
    /// A chore that finds no room stays, and the completion that makes room brings it back here.
    #[inline(never)]
    pub(super) fn do_chores(&mut self) {
        // The buffers come before the credits that stand for them.
        if std::mem::take(&mut self.links.hungry) {
            let links = &self.links;
            let wanted = links.wide * usize::from(links.window) + links.tags.len() * SPARE_RECEIVES;
            if let Err(why) = self
                .queues
                .reserve(FIRST_RECEIVES + wanted.next_multiple_of(32))
            {
                ucs::warn_once!("messages may wait for receive buffers: {why}");
            }
        }
        let mut chores = std::mem::take(&mut self.links.chores);
        chores.retain(|&link| {
            let done = self.do_chore(link);
            if let Some(connection) = self.links.connection(link) {
                connection.listed = !done;
            }
            !done
        });
        self.links.chores = chores;
    }

    fn do_chore(&mut self, link: Link) -> bool {
        let (links, queues) = (&mut self.links, &mut self.queues);
        let Some(Entry::Connected(connection)) = links.entries.get_mut(link) else {
            return true;
        };
        let leaves = connection.token.is_none();
        if connection.stage == Stage::Open
            && (leaves || connection.must_probe || connection.flow.must_repay())
        {
            // A goodbye could overtake the answers to reads.
            if (leaves && connection.transfers > 0)
                || !connection.flow.fits(&mut links.room, 1)
                || !queues.can_send(&mut connection.line.pair)
            {
                return false;
            }
            let probes = std::mem::take(&mut connection.must_probe);
            let mut ready = Ready {
                connection,
                room: &mut links.room,
                pool: &mut links.pool,
            };
            let result = if leaves {
                ready.connection.stage = Stage::Leaving;
                ready.connection.steps.push_back(Step::Part);
                post_inline(
                    queues,
                    &mut ready,
                    Header::new(kind::GOODBYE, 0, 0),
                    &[],
                    true,
                )
            } else if ready.connection.flow.must_repay() {
                post_inline(
                    queues,
                    &mut ready,
                    Header::new(kind::CREDITS, 0, 0),
                    &[],
                    probes,
                )
            } else {
                ready.enter(1, true);
                queues.probe(&mut ready.connection.line.pair)
            };
            if let Err(cause) = result {
                connection.stage = Stage::Doomed(cause);
            }
        }
        if let Stage::Doomed(cause) = connection.stage {
            queues.halt(&mut connection.line.pair);
            connection.stage = Stage::Halted(Instant::now(), cause);
            links.ending.push(link);
        }
        true
    }

    /// When [`keep_time`](Self::keep_time) has work next.
    pub(super) fn next_due(&self) -> Option<Instant> {
        let ends = self
            .links
            .ending
            .iter()
            .filter_map(|&link| self.end_of(link));
        ends.chain((!self.links.tags.is_empty()).then_some(self.next_probes))
            .min()
    }

    fn end_of(&self, link: Link) -> Option<Instant> {
        match self.links.entries.get(link)? {
            Entry::Connected(connection) => match connection.stage {
                Stage::Waiting(until) => Some(until),
                Stage::Halted(since, _) => Some(since + GRACE),
                _ => None,
            },
            Entry::Dialing(_) => None,
        }
    }

    /// Probes the idle links that have been silent for a round, and ends those that are stuck.
    fn keep_alive(&mut self, now: Instant) {
        let config = &self.domain.config;
        let (round, limit) = (
            config.keepalive(),
            config.stall_limit(&self.domain.port.device.limits),
        );
        self.next_probes = now + round;
        let mut stuck = Vec::new();
        for (link, entry) in self.links.entries.iter_mut() {
            let Entry::Connected(connection) = entry else {
                continue;
            };
            if std::mem::take(&mut connection.heard) {
                connection.silent_rounds = 0;
            } else if connection.steps.is_empty() {
                (connection.must_probe, connection.silent_rounds) = (true, 0);
                if !std::mem::replace(&mut connection.listed, true) {
                    self.links.chores.push(link);
                }
            } else if let Some(limit) = limit {
                // On other devices the completion that is to come tells of a failure.
                connection.silent_rounds += 1;
                if round.saturating_mul(connection.silent_rounds) >= limit {
                    stuck.push(link);
                }
            }
        }
        for link in stuck {
            self.links.doom(link, Status::PeerTimeout);
        }
    }

    pub(super) fn keep_time(&mut self, now: Instant, sink: &mut dyn Sink) {
        if now >= self.next_probes {
            self.keep_alive(now);
        }
        let is_due = |this: &Self, link| this.end_of(link).is_none_or(|end| end <= now);
        if self.links.ending.iter().any(|&link| is_due(self, link)) {
            // Destroying a pair discards its completions, and with them their receive buffers.
            let shape = self.queues.shape();
            let mut left = shape.receives + shape.completions;
            while let count @ 1.. = self.poll(sink)
                && let Some(rest) = left.checked_sub(count)
            {
                left = rest;
            }
            for link in std::mem::take(&mut self.links.ending) {
                match self.links.connection(link).map(|it| it.stage) {
                    _ if !is_due(self, link) => self.links.ending.push(link),
                    Some(Stage::Halted(_, cause)) => self.destroy(link, cause, sink),
                    _ => _ = self.links.doom(link, Status::ConnectionReset),
                }
            }
        }
        if !self.links.chores.is_empty() {
            self.do_chores();
        }
    }

    fn destroy(&mut self, link: Link, cause: Status, sink: &mut dyn Sink) {
        self.links
            .remove(link, cause, |pair| self.queues.destroy(pair), sink);
    }
}

impl<Q: Queues> Ward for RcIface<Q> {
    #[inline(always)]
    fn send_brief(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        payload: Brief<'_>,
    ) -> Option<Result<Sent, Status>> {
        self.send_quick(link, Header::new(kind::MESSAGE, id, word), payload.bytes())
    }

    fn wind_up(&mut self) {
        let mut last_event = Instant::now();
        loop {
            let events = self.links.read_mail(&mut Deaf) + self.poll(&mut Deaf);
            let links: Vec<Link> = self.links.entries.keys().collect();
            links.iter().for_each(|&link| self.links.close(link));
            self.links.hungry = false;
            self.do_chores();
            let mut stages = links
                .iter()
                .filter_map(|&link| Some(self.links.connection(link)?.stage));
            if !stages.any(|stage| matches!(stage, Stage::Open | Stage::Leaving))
                || last_event.elapsed() > LINGER
            {
                return links.into_iter().for_each(|link| {
                    if let Some(connection) = self.links.connection(link) {
                        self.queues.halt(&mut connection.line.pair);
                    }
                    self.destroy(link, Status::Closed, &mut Deaf);
                });
            }
            match events {
                0 => std::thread::sleep(Duration::from_micros(100)),
                _ => last_event = Instant::now(),
            }
        }
    }
}

/// The sink of an interface whose owner is gone.
struct Deaf;

impl Sink for Deaf {
    fn accepted(&mut self, _: IfaceId, _: Link, _: Option<u64>) -> u64 {
        0
    }

    fn message(&mut self, _: u64, _: Message<'_>) -> Flow {
        Flow::Continue
    }

    fn body(&mut self, _: u64, _: &[u8]) -> Flow {
        Flow::Continue
    }

    fn drained(&mut self, _: u64) {}

    fn completed(&mut self, _: u64, _: Result<(), Status>) {}

    fn closed(&mut self, _: u64, _: Status) {}
}
