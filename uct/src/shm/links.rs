//! A worker's links, and the choice of which ones to poll.

use std::hint::cold_path;
use std::mem;

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use rustix::net::{Shutdown, shutdown};
use ucs::{Status, slab::Slab};

use super::channel::{Attention, Channel, Company};
use super::doorbell::{Doorbell, MARKS, bits};
use super::partner::Partners;
use super::ring::Budget;
use super::rows::Rows;

use crate::processor::is_recent_amd;
use crate::{Link, Message, Registrar, Rest, Sink};

/// A link that brings nothing for this many ticks is no longer polled.
const PATIENCE: u8 = 4;
/// The least time between two searches for rings that no longer need their growth.
const RECLAIM: Duration = Duration::from_millis(20);
/// How much of the next link's stream is fetched ahead. A first cache waits for no more at once.
const LINES_AHEAD: usize = 16;

pub(super) struct Links {
    pub channels: Slab<Channel>,
    pub budget: Budget,
    pub rows: Rows,
    polled: Vec<Link>,
    partners: Partners,
    /// How many polls there have been.
    polls: u64,
    doorbell: Doorbell,
    /// Whether the next poll has credit to return, a row to end, or links to free or report.
    has_chores: bool,
    /// Links that owe credit, or are broken. They wait for the next poll, as records may be on loan
    /// or need an answer.
    owing: Vec<Link>,
    /// Removed links, whose memory may still be on loan.
    retired: Vec<Channel>,
    /// Links whose end is yet to be reported.
    ending: Vec<Link>,
    /// The link that last had each slot.
    slots: Vec<Link>,
    /// Whether any record has been lent since the last poll began.
    lending: bool,
    /// A worker that sleeps often keeps its links from turning hot, so that it needs no timer.
    sleepy: bool,
    armed_since_tick: bool,
    next_reclaim: Instant,
    registrar: Registrar,
}

impl Links {
    pub fn new(doorbell: Doorbell, budget: usize, registrar: Registrar) -> Self {
        Self {
            channels: Slab::new(),
            budget: Budget::new(budget),
            rows: Rows::default(),
            polled: Vec::new(),
            partners: Partners::new(),
            polls: 0,
            doorbell,
            has_chores: false,
            owing: Vec::new(),
            retired: Vec::new(),
            ending: Vec::new(),
            slots: Vec::new(),
            lending: false,
            sleepy: false,
            armed_since_tick: false,
            next_reclaim: Instant::now(),
            registrar,
        }
    }

    pub fn insert(&mut self, channel: Channel) -> Link {
        let link = self.channels.insert(channel);
        match self.slots.get_mut(link.index() as usize) {
            Some(slot) => *slot = link,
            None => self.slots.push(link),
        }
        // These hold each link at most once, so the data path never makes them grow.
        for list in [&mut self.polled, &mut self.owing] {
            list.reserve(self.slots.len().saturating_sub(list.len()));
        }
        self.attend(link);
        link
    }

    /// The link that has this slot, or had it last.
    pub fn in_slot(&self, slot: usize) -> Option<Link> {
        self.slots.get(slot).copied()
    }

    /// Hangs up. The link is reported as closed once its ring is empty.
    #[cold]
    pub fn end(&mut self, link: Link, cause: Status) {
        let Some(channel) = self.channels.get_mut(link) else {
            return;
        };
        if channel.ended.is_none() {
            channel.ended = Some(cause);
            channel.producer.hold();
            self.hang_up(link);
            self.ending.push(link);
            self.has_chores = true;
            self.attend(link);
        }
    }

    fn hang_up(&mut self, link: Link) {
        // A child that is on its way to `exec` still holds the socket, so closing is not enough.
        if let Some(socket) = self.channels[link].socket.take() {
            self.registrar.remove(&socket);
            let _ = shutdown(&socket, Shutdown::Both);
        }
    }

    pub fn remove(&mut self, link: Link) {
        if !self.channels.contains(link) {
            return;
        }
        self.hang_up(link);
        if let Some(channel) = self.channels.remove(link) {
            self.budget.refund(channel.producer.growth());
            if channel.polled {
                self.polled.retain(|&other| other != link);
            }
            if self.lending {
                self.retired.push(channel);
                self.has_chores = true;
            }
        }
    }

    /// Returns whether the link has room for one.
    #[cold]
    #[inline(never)]
    pub fn start_row(&mut self, link: Link) -> bool {
        self.rows.start(&mut self.channels, link);
        self.has_chores |= self.rows.is_open();
        self.rows.is_open()
    }

    #[inline(always)]
    pub fn end_row(&mut self) {
        if self.rows.is_open() {
            cold_path();
            self.rows.end(&mut self.channels);
        }
    }

    /// Starts polling a link.
    #[inline(never)]
    pub fn attend(&mut self, link: Link) {
        let Some(channel) = self.channels.get_mut(link) else {
            return;
        };
        channel.quiet = 0;
        if !mem::replace(&mut channel.polled, true) {
            self.polled.push(link);
        }
        if channel.attention != Attention::Hot {
            channel.ask_for(match self.sleepy {
                true => Attention::Warm,
                false => Attention::Hot,
            });
        }
    }

    #[cold]
    fn answer_doorbell(&mut self) {
        self.doorbell.set_asleep(false);
        for group in self.doorbell.take_groups() {
            for mark in self.doorbell.take_marks(group) {
                for slot in (mark..self.slots.len()).step_by(MARKS) {
                    self.attend(self.slots[slot]);
                }
            }
        }
    }

    /// Prepares the exchange with the partner that is guessed to send this word.
    #[inline(always)]
    pub fn expect(&mut self, word: u64, len: usize) {
        if self.polled.len() > 1
            && let Some(channel) = (self.partners.of(word)).and_then(|it| self.channels.get(it))
        {
            channel.expect_exchange(len);
        }
    }

    /// Delivers what has arrived, and returns the number of events.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut (impl Sink + ?Sized)) -> usize {
        if self.has_chores || self.doorbell.has_rung() {
            cold_path();
            return self.poll_after_chores(sink);
        }
        (self.polls, self.lending) = (self.polls + 1, false);
        let (link, channel, first, company) = if let [link] = self.polled[..] {
            let channel = &mut self.channels[link];
            if channel.pauses > 0 {
                channel.hold_off();
            }
            let Some(first) = channel.arrival() else {
                channel.idle();
                return 0;
            };
            (link, channel, first, Company::Alone)
        } else if let Some(link) = sink.awaited().and_then(|word| self.partners.guess(word))
            && let Some(channel) = self.channels.get_mut(link)
            && let Some(first) = channel.await_partner()
        {
            self.partners.answered(link);
            (link, channel, first, Company::Partner)
        } else {
            cold_path();
            return self.poll_all(sink);
        };
        if channel.after.is_some() {
            cold_path();
            return self.poll_all(sink);
        }
        let records = channel.receive(first, self.polls, company, sink, &mut self.lending);
        if channel.is_owing() {
            cold_path();
            self.note_debt(link);
        }
        records
    }

    #[inline(never)]
    fn poll_after_chores(&mut self, sink: &mut (impl Sink + ?Sized)) -> usize {
        let events = self.do_chores(sink);
        (self.polls, self.lending) = (self.polls + 1, false);
        events + self.poll_all(sink)
    }

    /// Looks at all the links before it acts on any, so that their cache misses overlap.
    #[inline(never)]
    fn poll_all(&mut self, sink: &mut (impl Sink + ?Sized)) -> usize {
        let mut awaited = sink.awaited();
        let (mut events, mut unprepared) = (0, false);
        for first in (0..self.polled.len()).step_by(u64::BITS as usize) {
            let mut news = 0;
            for (bit, &link) in (0..u64::BITS).zip(&self.polled[first..]) {
                let channel = &self.channels[link];
                news |= u64::from(!channel.is_quiet()) << bit;
                unprepared |= channel.producer.is_unprepared();
            }
            let (mut ready, mut records) = (bits(news).peekable(), 0);
            while let Some(bit) = ready.next() {
                // Where one peer has streamed, the others are likely to have too.
                if records >= LINES_AHEAD
                    && let Some(next) = ready.peek()
                {
                    let next = &self.channels[self.polled[first + next]];
                    next.consumer.expect_lines(LINES_AHEAD);
                }
                let link = self.polled[first + bit];
                records = self.receive(link, sink);
                events += records;
                if let Some(word) = awaited.take_if(|_| sink.awaited().is_none()) {
                    self.partners.brought(word, link);
                }
            }
        }
        if unprepared && events == 0 {
            for &link in &self.polled {
                let producer = &mut self.channels[link].producer;
                if producer.is_unprepared() {
                    producer.prepare();
                }
            }
        }
        events
    }

    #[inline(always)]
    fn receive(&mut self, link: Link, sink: &mut (impl Sink + ?Sized)) -> usize {
        let channel = &mut self.channels[link];
        if let Some(earlier) = channel.after {
            cold_path();
            // The peer wrote its last record there before it wrote this one.
            let is_due = self.channels.get(earlier).is_none_or(Channel::is_quiet);
            self.channels[link].after = (!is_due).then_some(earlier);
            return is_due.into();
        }
        let Some(first) = channel.arrival() else {
            return 0;
        };
        let company = match self.polled.len() {
            1 => Company::Alone,
            _ => Company::Crowd,
        };
        let records = channel.receive(first, self.polls, company, sink, &mut self.lending);
        if channel.is_owing() {
            self.note_debt(link);
        }
        records
    }

    #[inline(never)]
    fn note_debt(&mut self, link: Link) {
        self.has_chores = true;
        self.owing.push(link);
    }

    #[inline(always)]
    pub fn skim(&mut self, link: Link, take: &mut dyn FnMut(Message<'_>) -> bool) -> bool {
        // Broken links are among the chores.
        !(self.has_chores || self.lending)
            && (self.channels.get_mut(link)).is_some_and(|it| it.skim(take))
    }

    /// Whether few other links compete for the caches and the rings' budget, and this one's peer is
    /// near. From Zen 4 on, long messages are nearly as fast at any distance.
    pub fn has_clear_run(&mut self, link: Link) -> bool {
        let is_fast = |it: &mut Channel| is_recent_amd() || it.producer.check_near();
        self.polled.len() <= 2 && self.channels.get_mut(link).is_some_and(is_fast)
    }

    pub fn is_dormant(&self) -> bool {
        self.channels.is_empty() && !self.has_chores
    }

    fn end_loans(&mut self) {
        self.lending = false;
        self.retired.clear();
        while let Some(link) = self.owing.pop() {
            match self.channels.get_mut(link) {
                Some(channel) if channel.broken => {
                    self.end(link, Status::Protocol);
                    self.channels[link].ended = Some(Status::Protocol);
                }
                Some(channel) => channel.return_credit(),
                None => {}
            }
        }
    }

    #[inline(never)]
    fn do_chores(&mut self, sink: &mut (impl Sink + ?Sized)) -> usize {
        self.end_row();
        self.end_loans();
        let mut events = 0;
        for index in (0..self.ending.len()).rev() {
            let link = self.ending[index];
            if let Some(channel) = self.channels.get(link)
                && let Some(cause) = channel.ended
            {
                if cause != Status::Protocol && !channel.is_quiet() {
                    continue;
                }
                sink.closed(channel.token, cause);
                events += 1;
                self.remove(link);
            }
            self.ending.swap_remove(index);
        }
        self.has_chores = !self.ending.is_empty();
        if self.doorbell.has_rung() {
            self.answer_doorbell();
        }
        events
    }

    /// Lets quiet links cool down.
    pub fn tick(&mut self, now: Instant) {
        self.sleepy = mem::take(&mut self.armed_since_tick);
        self.polled.retain(|&link| {
            let channel = &mut self.channels[link];
            if channel.producer.is_waiting() || !channel.is_quiet() {
                channel.quiet = 0;
            }
            channel.quiet += 1;
            if channel.quiet < PATIENCE {
                if channel.attention == Attention::Warm && !self.sleepy {
                    channel.ask_for(Attention::Hot);
                }
                return true;
            }
            channel.quiet = PATIENCE;
            if channel.attention != Attention::Cold {
                channel.ask_for(Attention::Cold);
                return true;
            }
            if now < channel.settled_at {
                return true;
            }
            // Full credit lets the peer shrink the ring.
            if !self.lending {
                channel.return_credit();
            }
            channel.polled = false;
            false
        });
        // Comes between turning cold here and the last look, in a later tick.
        fence(SeqCst);

        if self.budget.short && now >= self.next_reclaim {
            (self.budget.short, self.next_reclaim) = (false, now + RECLAIM);
            for (_, channel) in self.channels.iter_mut() {
                channel.producer.shrink(&mut self.budget);
            }
        }
    }

    /// Has every peer wake this worker.
    pub fn arm(&mut self) -> Rest {
        self.end_loans();
        (self.sleepy, self.armed_since_tick) = (true, true);
        if self.doorbell.has_rung() {
            self.answer_doorbell();
        }
        // Looked at first as well, since cooling a busy link would only make its peer ring.
        if !self.ending.is_empty() || self.has_news() {
            return Rest::Busy;
        }

        self.doorbell.set_asleep(true);
        for &link in &self.polled {
            let channel = &mut self.channels[link];
            channel.return_credit();
            channel.ask_for(Attention::Cold);
            if channel.producer.is_waiting() {
                channel.ask_for_room();
            }
        }
        // Pairs with the fences in `Channel`, and with `Doorbell::ring`.
        fence(SeqCst);
        let now = Instant::now();
        if self.doorbell.has_rung() || self.has_news() {
            self.doorbell.set_asleep(false);
            return Rest::Busy;
        }
        let mut settled_at = now;
        self.polled.retain(|&link| {
            let channel = &mut self.channels[link];
            settled_at = settled_at.max(channel.settled_at);
            channel.polled = channel.producer.is_waiting() || now < channel.settled_at;
            channel.polled
        });
        if now < settled_at {
            Rest::For(settled_at - now)
        } else {
            Rest::Idle
        }
    }

    fn has_news(&mut self) -> bool {
        self.polled.iter().any(|&link| {
            let channel = &mut self.channels[link];
            !channel.is_quiet() || channel.producer.end_wait()
        })
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        for link in mem::take(&mut self.slots) {
            if self.channels.contains(link) {
                self.hang_up(link);
            }
        }
    }
}
