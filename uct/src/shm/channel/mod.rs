//! One end of a link: what it sends and receives by its two rings and its shuttles.

mod attention;
mod lull;
mod run;
mod waits;

use std::hint::cold_path;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use ucs::Status;

pub(super) use self::attention::Attention;
use self::waits::Waits;
use super::backoff::Backoff;
use super::distance::Distance;
use super::doorbell::Doorbell;
use super::ring::{
    Budget, Burst, Consumer, INLINE, LINE, Label, Memory, Producer, Row, record_size,
};
use super::segment::{CARGO, Ring, Segment};
use super::shuttle::Shuttles;
use crate::hints::prefetch;
use crate::processor::{IS_AMD, is_recent_amd};
use crate::{Flow, Link, Message, Private, Sent, Sink, host};

/// Payload in one record of a cut message. The receiver copies one while the sender writes the next.
const CHUNK: usize = 8 << 10;
/// The messages that suit a deep ring. The buffers of longer ones need the cache themselves.
const DEEP: Range<usize> = 512..80 << 10;
/// A longer message gains nothing from fetching its first lines early.
const LONGEST_EXPECTED: usize = INLINE + 2 * LINE;
/// A poll starts on no more of a link's records once it has taken this many.
const BATCH: usize = 64;
/// The most records that are looked at before the first of them is delivered, on a link that is
/// polled alone. In a crowd, the reader is behind and has no writer to keep up with.
const BURST: usize = 32;
/// This many records with none sent back make a stream.
const STREAK: usize = 12;
/// A near writer gets far enough ahead while the program deals with this many records.
const LEAD: usize = 24;
/// After this many polls that each found one record, more are likely to wait behind it.
const UNBROKEN: u8 = 32;

#[derive(Clone, Copy)]
pub(super) enum Arrival {
    Shuttle(bool),
    Ring,
}

/// A link's place among those that are polled.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Company {
    Alone,
    /// It was [guessed](super::partner) to bring the one message that is waited for.
    Partner,
    Crowd,
}

pub(super) struct Channel {
    pub producer: Producer<Ring>,
    pub consumer: Consumer<Ring>,
    shuttles: Shuttles,
    pub segment: Arc<Segment>,
    pub token: u64,
    /// Missing until the hello is sent, and once the link has ended.
    pub socket: Option<Private>,
    /// Who has the other end of that socket.
    pub process: Option<u32>,
    /// The peer's doorbell, and this link's mark on it. Until it comes, the socket serves.
    pub doorbell: Option<(Doorbell, u32)>,
    /// The link whose records come before the first on this one.
    pub after: Option<Link>,
    /// Why the link has ended. It lives on until its last record is delivered.
    pub ended: Option<Status>,
    /// Whether the peer has written something malformed.
    pub broken: bool,
    /// What this end last asked for.
    pub attention: Attention,
    /// Whether it is on the list of links to poll.
    pub polled: bool,
    /// Ticks since a record last arrived.
    pub quiet: u8,
    /// The number of the last poll that found records.
    last_poll: u64,
    /// The number of the poll whose records would follow those in a row, or 0.
    next_in_a_row: u64,
    /// Whether this end has sent by the ring since then.
    answered: bool,
    /// The value of `last_poll` when a message of several lines could last have taken a shuttle,
    /// and whether it was new then.
    last_long: (u64, bool),
    /// Whether its last shuttle was the first thing that it sent after a record arrived.
    replied: bool,
    /// Whether no other link was polled when a lone record last came.
    is_alone: bool,
    /// What the sink said of the last record that it got alone.
    last_flow: Flow,
    /// Whether that was lent, and of a length whose lines an idle writer takes in one step.
    has_lent_briefly: bool,
    /// The records that have arrived since this end last sent.
    streak: usize,
    /// The polls in a row that have found a record, or [`UNBROKEN`] while they find several.
    unbroken: u8,
    /// Whether the last poll that found records found several.
    is_in_bulk: bool,
    /// Whether the last message that came by [`send`](Self::send) is too long for a deep ring.
    is_bulky: bool,
    /// About how many records the sink last took of a burst with which it yielded. To look at more
    /// would take their lines from a writer that is still busy there.
    appetite: usize,
    waits: Waits,
    bursts: Backoff,
    /// How long the next poll leaves the peer's lines alone.
    pub pauses: u8,
    /// From then on, the peer cannot still believe that this end is hot, if it is not.
    pub settled_at: Instant,
}

impl Channel {
    pub fn new(segment: Segment, token: u64) -> Self {
        let segment = Arc::new(segment);
        let (outgoing, incoming) = segment.rings();
        Self {
            producer: Producer::new(outgoing, Distance::unknown()),
            consumer: Consumer::new(incoming),
            shuttles: Shuttles::new(segment.lines(), segment.side),
            segment,
            token,
            socket: None,
            process: None,
            doorbell: None,
            after: None,
            ended: None,
            broken: false,
            attention: Attention::Warm,
            polled: false,
            quiet: 0,
            last_poll: 0,
            next_in_a_row: 0,
            last_long: (0, true),
            answered: false,
            replied: false,
            is_alone: false,
            last_flow: Flow::Continue,
            has_lent_briefly: false,
            streak: 0,
            unbroken: 0,
            is_in_bulk: false,
            is_bulky: false,
            appetite: BATCH,
            waits: Waits::new(),
            bursts: Backoff::default(),
            pauses: 0,
            settled_at: Instant::now(),
        }
    }

    pub fn plug(&mut self, socket: Private) {
        self.process = host::peer(&socket).map(|peer| peer.pid as u32);
        self.socket = Some(socket);
    }

    #[inline(always)]
    fn suits_shuttle(&self, len: usize) -> bool {
        (self.shuttles).is_ready_for(len, self.producer.distance.is_near(), self.is_alone)
    }

    /// Notes a message of several lines, and returns whether both it and the last such were the first
    /// since an arrival. At the head of a window, a shuttle would only hold the others up.
    #[inline(always)]
    fn goes_alone(&mut self) -> bool {
        let is_first = mem::replace(&mut self.last_long.0, self.last_poll) != self.last_poll;
        mem::replace(&mut self.last_long.1, is_first) && is_first
    }

    /// Sends a whole message without telling the peer, if that takes no decision.
    #[inline(always)]
    pub fn push_whole(&mut self, id: u8, word: u64, first: &[u8], second: &[u8]) -> bool {
        // Amid a window of messages, a shuttle and the wait for its answer only break the run.
        let len = first.len() + second.len();
        if self.suits_shuttle(len) && !self.is_in_bulk && (len <= INLINE || self.goes_alone()) {
            let Some(place) = self.producer.place() else {
                return false;
            };
            self.shuttles.send(place, id, word, first, second);
            if self.is_alone {
                self.shuttles.hand_over();
            }
            (self.pauses, self.replied) = (self.waits.answer, mem::take(&mut self.streak) > 0);
            return true;
        }
        self.push_quickly(Label::Message { id, word }, first, second)
    }

    /// The same for any record, by the ring.
    #[inline(always)]
    fn push_quickly(&mut self, label: Label, first: &[u8], second: &[u8]) -> bool {
        let is_reply = mem::take(&mut self.streak) > 0;
        self.answered = true;
        let len = first.len() + second.len();
        if len > CARGO {
            // The next poll is better spent on the next record's lines.
            self.pauses = 0;
        }
        let gains_by_gap = || is_recent_amd() || self.producer.distance.is_near();
        let spaced = len > CARGO && is_reply && self.producer.is_at_rest() && gains_by_gap();
        let pushed = self.producer.push_quickly(label, spaced, first, second);
        match (is_reply, pushed) {
            (true, true) => self.producer.hand_over(len),
            (true, false) if len > INLINE => self.producer.expect_replies(len, self.is_alone),
            _ => {}
        }
        pushed
    }

    /// Sets aside room for a [row](super::rows), if there is any.
    pub fn start_row(&mut self) -> Option<Row<Ring>> {
        let is_near = self.producer.distance.is_near();
        (self.producer).start_row(is_near && self.is_alone && is_recent_amd())
    }

    /// Appends a record without telling the peer, unless there is no room.
    #[inline(always)]
    fn push(
        &mut self,
        label: Label,
        first: &[u8],
        second: &[u8],
        budget: &mut Budget,
    ) -> Result<bool, Status> {
        if self.push_quickly(label, first, second) {
            return Ok(true);
        }
        match (self.ended, &self.socket) {
            (Some(cause), _) => Err(cause),
            // Before the hello is out, exiting would lose the record.
            (None, None) => Ok(false),
            (None, Some(_)) => {
                self.choose_depth(first.len() + second.len());
                self.producer.push(label, first, second, budget)
            }
        }
    }

    /// Between near cores, a writer is up to half faster on lines that have left both cores' own caches.
    /// Any run gains there from asking for credit less often.
    fn choose_depth(&mut self, len: usize) {
        let has_the_cache = self.is_alone && self.producer.distance.is_near();
        (self.producer).set_deep(has_the_cache && DEEP.contains(&len) && !self.is_bulky);
        if has_the_cache && is_recent_amd() && self.producer.is_in_a_run() {
            self.producer.grow_soon();
        }
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        label: Label,
        header: &[u8],
        payload: &[u8],
        budget: &mut Budget,
    ) -> Result<(Sent, usize), Status> {
        let mut taken = payload.len();
        self.is_bulky = taken >= DEEP.end;
        if header.len() + taken > Ring::MAX_BYTES {
            let (longest, chunk) = self.cut();
            let room = longest.checked_sub(header.len());
            taken = room.ok_or(Status::ExceedsLimit)?.min(chunk).min(taken);
            self.producer.is_cutting = taken < payload.len();
        }
        if !self.push(label, header, &payload[..taken], budget)? {
            return Ok((Sent::Busy, 0));
        }
        self.announce();
        if taken < payload.len() {
            taken += self.stream(&payload[taken..], budget)?;
        }
        Ok((Sent::Done, taken))
    }

    /// Sends a message in one record, if the ring is large enough for that and has room.
    pub fn send_uncut(&mut self, label: Label, parts: [&[u8]; 2], budget: &mut Budget) -> bool {
        let [header, payload] = parts;
        if !self.producer.make_way_for(header.len() + payload.len()) {
            return false;
        }
        (self.is_bulky, self.producer.is_cutting) = (false, false);
        let is_sent = self.push(label, header, payload, budget) == Ok(true);
        if is_sent {
            self.announce();
        }
        is_sent
    }

    /// The most bytes in a record of a cut message, and the most payload. From Zen 4 on, a copy takes
    /// as long to start as to move a chunk, so a record has two where it can.
    fn cut(&self) -> (usize, usize) {
        match self.producer.longest() {
            Ring::LONGEST if is_recent_amd() => (Ring::LONGEST, 2 * CHUNK),
            _ => (Ring::MAX_BYTES, CHUNK),
        }
    }

    /// Sends as many body records as fit, and returns the bytes in them.
    #[inline(never)]
    pub fn stream(&mut self, bytes: &[u8], budget: &mut Budget) -> Result<usize, Status> {
        let mut taken = 0;
        for chunk in bytes.chunks(self.cut().1) {
            if !self.push(Label::Body, &[], chunk, budget)? {
                break;
            }
            self.announce();
            taken += chunk.len();
        }
        Ok(taken)
    }

    /// Starts to fetch the lines for a message of this length in each direction. A collective posts its
    /// receive about as long before its send as a line takes to cross.
    #[inline(always)]
    pub fn expect_exchange(&self, len: usize) {
        if self.suits_shuttle(len) {
            self.shuttles.expect_exchange();
        } else if len <= LONGEST_EXPECTED {
            self.producer.expect_push();
            self.consumer.expect_lines(2);
        }
    }

    /// Where the next message or record is, if one has arrived.
    #[inline(always)]
    pub fn arrival(&self) -> Option<Arrival> {
        // Looked at first, as a shuttle may go before it.
        let in_ring = (!self.consumer.is_empty()).then_some(Arrival::Ring);
        (self
            .shuttles
            .due(self.consumer.place())
            .map(Arrival::Shuttle))
        .or(in_ring)
    }

    /// Whether nothing has arrived.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.consumer.is_empty() && self.shuttles.due(self.consumer.place()).is_none()
    }

    /// Whether the peer waits for credit, or for the end that it has earned.
    #[inline(always)]
    pub fn is_owing(&self) -> bool {
        self.consumer.owes_credit() | self.broken
    }

    /// Uses a poll of this link alone that has found nothing.
    #[inline(always)]
    pub fn idle(&mut self) {
        (self.shuttles).expect_answer(self.producer.distance.is_near());
        if self.producer.is_unprepared() {
            cold_path();
            self.producer.prepare();
        } else {
            self.producer.keep();
        }
    }

    /// Delivers a bounded number of records, and returns how many.
    #[inline(always)]
    pub fn receive(
        &mut self,
        first: Arrival,
        poll: u64,
        company: Company,
        sink: &mut (impl Sink + ?Sized),
        lending: &mut bool,
    ) -> usize {
        self.quiet = 0;
        self.last_poll = poll;
        let in_a_row = mem::replace(&mut self.next_in_a_row, poll + 1) == poll;
        // With a send in between, two records in a row are two exchanges and no burst.
        if company != Company::Partner
            && (in_a_row && self.streak > 0 || self.streak >= STREAK || self.unbroken == UNBROKEN)
        {
            cold_path();
            self.waits.run.keep(if in_a_row { self.streak } else { 0 });
            return self.receive_many(first, company, sink, lending);
        }
        self.unbroken = if in_a_row {
            (self.unbroken + 1).min(UNBROKEN)
        } else {
            0
        };
        // An answer by the ring would wait for its line, so that travels meanwhile. Among several
        // peers, the next message is as likely to be for another.
        self.is_alone = company == Company::Alone;
        if mem::take(&mut self.answered) && self.is_alone {
            self.producer.expect_push();
        }
        // After a quiet spell a second record is unlikely, and looking for one can cost a cache
        // miss while the first waits for its answer.
        self.streak += 1;
        if self.deliver(first, sink) == Flow::Borrow {
            *lending = true;
        }
        1
    }

    #[inline(never)]
    fn receive_many(
        &mut self,
        mut next: Arrival,
        company: Company,
        sink: &mut (impl Sink + ?Sized),
        lending: &mut bool,
    ) -> usize {
        let (mut records, mut lent) = (0, false);
        let most = if company == Company::Crowd {
            BATCH
        } else {
            BURST
        };
        (self.pauses, self.waits.is_yielding) = (0, false);
        loop {
            let burst = (self.bursts.is_due().then(|| self.deliver_burst(most, sink))).flatten();
            let (count, flow) = burst.unwrap_or_else(|| (1, self.deliver(next, sink)));
            records += count;
            lent |= flow == Flow::Borrow;
            if matches!(flow, Flow::Pause | Flow::Yield) || records >= BATCH {
                break;
            }
            if self.consumer.owes_credit() && !lent {
                self.return_credit();
            }
            let Some(arrival) = self.arrival() else {
                let is_behind = records >= LEAD && self.producer.distance.is_near();
                if self.streak + records >= STREAK && !is_behind {
                    self.pauses = self.waits.stream;
                    self.waits.run.caught_up(Instant::now);
                }
                break;
            };
            next = arrival;
        }
        self.streak += records;
        self.waits.run.extend(records);
        // Two may be just an acknowledgement and an answer.
        self.is_in_bulk = records > 2 || self.waits.is_yielding;
        self.unbroken = if self.is_in_bulk { UNBROKEN } else { 0 };
        *lending |= lent;
        records
    }

    /// Delivers some of the next records, if they are a burst and the sink takes it.
    #[inline(always)]
    fn deliver_burst(
        &mut self,
        most: usize,
        sink: &mut (impl Sink + ?Sized),
    ) -> Option<(usize, Flow)> {
        let (lines, len) = self.consumer.burst(most.min(self.appetite));
        let place = self.consumer.place();
        // A message in a shuttle ends the burst at its place.
        let before_shuttle =
            (self.shuttles.place()).map_or(usize::MAX, |it| it.wrapping_sub(place));
        let lines = &lines[..lines.len().min(before_shuttle)];
        if lines.is_empty() {
            return None;
        }
        let (count, flow) = sink.burst(self.token, Burst::new(lines, len));
        let size = record_size(len.into());
        assert!(count.saturating_mul(size) <= lines.len());
        // Looking at records that the sink leaves is wasted.
        let has_left_some = count * size < lines.len();
        if count <= 1 && has_left_some {
            self.bursts.miss();
        } else {
            self.bursts.hit();
        }
        if flow != Flow::Yield || !self.give_head_start(len.into()) {
            self.appetite = BATCH;
        } else if has_left_some {
            self.appetite = count.max(1);
        } else if count == self.appetite {
            // Or one burst that ended early would shorten all later ones.
            self.appetite += 1;
        }
        self.consumer.skip(count * size);
        (count > 0).then_some((count, flow))
    }

    /// Offers `take` the next message of a stream. No record may be on loan.
    #[inline(always)]
    pub fn skim(&mut self, take: &mut dyn FnMut(Message<'_>) -> bool) -> bool {
        if self.streak < STREAK || self.pauses > 0 || self.after.is_some() {
            return false;
        }
        if self.consumer.is_empty() {
            self.pauses = self.waits.stream;
            return false;
        }
        let taken = self.shuttles.due(self.consumer.place()).is_none()
            && self.consumer.pop_if(|label, bytes| match label {
                Label::Message { id, word } => take(Message { id, word, bytes }),
                Label::Body => false,
            });
        self.quiet = 0;
        if self.consumer.owes_credit() {
            self.return_credit();
        }
        taken
    }

    #[inline(always)]
    fn deliver(&mut self, arrival: Arrival, sink: &mut (impl Sink + ?Sized)) -> Flow {
        let is_plain = self.consumer.is_plain();
        if let Arrival::Shuttle(line) = arrival {
            if let Some(message) = self.shuttles.take(line, |id| sink.may_borrow(id)) {
                // An acknowledgement and the answer behind it are no burst either.
                if message.bytes.is_empty() {
                    self.next_in_a_row = 0;
                }
                return sink.message(self.token, message);
            }
        } else if let Ok(Some((label, bytes))) = self.consumer.pop() {
            // What is lent may never be read. A Xeon's copy does as well by itself.
            if bytes.len() > INLINE && self.last_flow != Flow::Borrow && !is_plain && *IS_AMD {
                (bytes.iter().step_by(LINE)).for_each(|byte| prefetch(byte));
            }
            self.last_flow = match label {
                Label::Message { id, word } => {
                    sink.message(self.token, Message { id, word, bytes })
                }
                Label::Body => sink.body(self.token, bytes),
            };
            self.has_lent_briefly = self.last_flow == Flow::Borrow && bytes.len() < CHUNK;
            return self.last_flow;
        }
        cold_path();
        self.broken = true;
        Flow::Pause
    }

    /// Gives back the room of all delivered records. None of them may be on loan.
    #[inline(never)]
    pub fn return_credit(&mut self) {
        // An AMD core overwrites a line that another chiplet has written three to six times faster
        // than one that it has only read. In a ping-pong the writer has the time, and lines that were
        // lent may never have come here.
        if *IS_AMD && !self.consumer.is_plain() && !(self.streak == 0 && self.has_lent_briefly) {
            self.consumer.scrub();
        }
        if self.consumer.return_credit() {
            self.announce_room();
        }
    }
}
