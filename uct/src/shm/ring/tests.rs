//! The ring against a deque, and against a peer that writes nonsense.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use ucs::Status;

use super::*;
use crate::Message;
use crate::shm::distance::Distance;

/// A small ring for one thread. Any access out of bounds panics.
#[derive(Clone)]
struct Plain {
    bytes: Rc<[Cell<u8>]>,
    credit: Rc<Cell<u64>>,
}

impl Memory for Plain {
    const MIN_SIZE: usize = 1024;
    const USUAL_SIZE: usize = 4096;
    const MAX_SIZE: usize = 16384;
    const MAX_BYTES: usize = 750;
    const LONGEST: usize = 1900;

    type Bytes<'a> = Vec<u8>;

    fn load(&self, at: usize, _: Ordering) -> u64 {
        u64::from_ne_bytes(self.read(at..at + 8).try_into().unwrap())
    }

    fn store(&self, at: usize, word: u64, _: Ordering) {
        self.write(at, &word.to_ne_bytes(), Pace::Run);
    }

    fn read(&self, range: Range<usize>) -> Vec<u8> {
        self.bytes[range].iter().map(Cell::get).collect()
    }

    fn write(&self, at: usize, bytes: &[u8], _: Pace) {
        let cells = &self.bytes[at..at + bytes.len()];
        cells
            .iter()
            .zip(bytes)
            .for_each(|(cell, &byte)| cell.set(byte));
    }

    fn load_credit(&self, _: Ordering) -> u64 {
        self.credit.get()
    }

    fn store_credit(&self, credit: u64, _: Ordering) {
        self.credit.set(credit);
    }

    fn discard(&self, at: usize) {
        self.bytes[at..].iter().for_each(|cell| cell.set(0));
    }
}

struct Rig {
    memory: Plain,
    producer: Producer<Plain>,
    consumer: Consumer<Plain>,
    budget: Budget,
    model: VecDeque<(Label, Vec<u8>)>,
    /// Records that were taken since the last credit, each with its end.
    lent: Vec<(usize, Vec<u8>)>,
    count: u64,
}

impl Rig {
    fn new(budget: usize) -> Self {
        let memory = Plain {
            bytes: vec![Cell::new(0); Plain::LAST + LINE].into(),
            credit: Rc::default(),
        };
        Self {
            producer: Producer::new(memory.clone(), Distance::fixed(false)),
            consumer: Consumer::new(memory.clone()),
            memory,
            budget: Budget::new(budget),
            model: VecDeque::new(),
            lent: Vec::new(),
            count: 0,
        }
    }

    fn push(&mut self, len: usize) -> Result<bool, Status> {
        self.count += 1;
        let len = len.min(self.producer.longest());
        let (id, word) = (self.count as u8, !self.count);
        let label = [Label::Message { id, word }, Label::Body][usize::from(id % 5 == 0)];
        // Never zero, so that a stale byte would pass for a header.
        let bytes: Vec<u8> = (0..len).map(|at| (at as u8).wrapping_add(id) | 1).collect();
        let (first, second) = bytes.split_at(len / 3);
        let is_quick = self
            .producer
            .push_quickly(label, id % 3 == 0, first, second);
        if is_quick {
            self.producer.hand_over(len);
        }
        let pushed = is_quick || self.producer.push(label, first, second, &mut self.budget)?;
        self.model.extend(pushed.then_some((label, bytes)));
        Ok(pushed)
    }

    /// Pushes up to `count` messages in a row, while the consumer takes some.
    fn push_row(&mut self, count: usize) {
        let Some(mut row) = self.producer.start_row(count.is_multiple_of(3)) else {
            return;
        };
        let before = self.count;
        assert!(!self.producer.push_quickly(Label::Body, false, &[], &[]));
        assert!(!row.push(1, 1, &[1; BRIEF + 1]));
        for index in 0..count {
            let longest = if count % 4 < 2 { PAIRED } else { BRIEF };
            let (id, word, bytes) = (
                index as u8,
                !self.count,
                vec![0xff; index * count % (longest + 1)],
            );
            if !row.push(id, word, &bytes) {
                assert!(index > 0, "a row has room");
                break;
            }
            self.count += 1;
            self.model.push_back((Label::Message { id, word }, bytes));
            if count % 2 == 1 {
                self.pop();
            }
        }
        assert_eq!(self.producer.end_row(row) as u64, self.count - before);
    }

    fn pop(&mut self) {
        assert_eq!(self.consumer.is_empty(), self.model.is_empty());
        let record = self.consumer.pop().unwrap();
        assert_eq!(record, self.model.pop_front());
        let end = self.consumer.place();
        self.lent.extend(record.map(|(_, bytes)| (end, bytes)));
    }

    fn pop_burst(&mut self) {
        let (records, len) = self.consumer.burst(4);
        for Message { id, word, bytes } in Burst::new(&records, len) {
            let record = (Label::Message { id, word }, bytes.to_vec());
            assert_eq!(Some(record), self.model.pop_front());
        }
        self.consumer.skip(records.len());
    }

    fn return_credit(&mut self, scrub: bool) {
        for (end, bytes) in self.lent.drain(..) {
            assert_eq!(self.memory.read(end - bytes.len()..end), bytes);
        }
        if scrub {
            self.consumer.scrub();
        }
        self.consumer.return_credit();
    }

    /// Takes everything, and gives only the credit that was asked for.
    fn drain(&mut self) {
        loop {
            if self.consumer.owes_credit() {
                self.return_credit(false);
            }
            if self.model.is_empty() {
                return;
            }
            self.pop();
        }
    }
}

fn lengths() -> impl Strategy<Value = usize> + Clone {
    prop_oneof![
        0..=PAIRED,
        0..=INLINE + 1,
        0..=Plain::MAX_BYTES,
        Just(Plain::MAX_BYTES),
        0..=Plain::LONGEST,
        Just(Plain::LONGEST)
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn it_behaves_like_a_deque(
        budget in prop_oneof![Just(0), Just(2048), Just(1 << 20)],
        steps in vec((0..20, lengths()), 0..600),
    ) {
        let mut rig = Rig::new(budget);
        for (step, len) in steps {
            match step {
                0..=5 => _ = rig.push(len).unwrap(),
                6..=8 => rig.pop(),
                9 => rig.pop_burst(),
                10 | 11 => rig.return_credit(step == 10),
                12 => rig.producer.prepare(),
                13 => rig.producer.shrink(&mut rig.budget),
                14 => rig.drain(),
                15 => assert!(!rig.producer.check_near()),
                18 => rig.producer.set_deep(len % 3 > 0),
                16 | 17 => rig.push_row(len % 50),
                _ => {
                    rig.drain();
                    assert_eq!(rig.producer.is_waiting(), rig.producer.end_wait());
                    assert!(rig.push(len).unwrap(), "lazy credit stalled an empty ring");
                }
            }
            assert_eq!(rig.producer.growth() + rig.budget.left, budget);
        }
        rig.drain();
    }

    #[test]
    fn no_header_leads_the_consumer_astray(
        headers in vec((0..32u64, prop_oneof![0..2000u64, any::<u64>()]), 1..200),
    ) {
        let mut rig = Rig::new(0);
        for (low, len) in headers {
            rig.memory.store(rig.consumer.place(), low | len << 32, Relaxed);
            match rig.consumer.pop() {
                Ok(record) => assert!(record.is_none_or(|it| it.1.len() <= Plain::LONGEST)),
                Err(status) => assert_eq!(status, Status::Protocol),
            }
            rig.return_credit(true);
        }
    }

    #[test]
    fn no_credit_leads_the_producer_astray(steps in vec((0..400u64, lengths()), 1..200)) {
        let mut rig = Rig::new(1 << 20);
        for (credit, len) in steps {
            rig.memory.credit.set(credit * 16);
            assert!(matches!(rig.push(len), Ok(_) | Err(Status::Protocol)));
            rig.producer.prepare();
        }
    }
}

#[test]
fn malformed_records_and_credit_are_errors() {
    let too_long = (Plain::LONGEST as u64 + 1) << 32 | MESSAGE;
    for header in [too_long, WRAP, WANTS_CREDIT, u64::MAX] {
        let mut rig = Rig::new(0);
        rig.memory.store(0, header, Relaxed);
        assert_eq!(rig.consumer.pop(), Err(Status::Protocol), "{header:#x}");
    }
    for credit in [1, (Plain::LAST + LINE) as u64] {
        let mut rig = Rig::new(0);
        while rig.push(100).unwrap() {}
        rig.memory.credit.set(credit);
        assert_eq!(rig.push(100), Err(Status::Protocol), "{credit}");
    }
}

#[test]
fn only_a_full_ring_grows_and_only_an_empty_one_shrinks() {
    let mut rig = Rig::new(1 << 20);
    for _ in 0..100 {
        assert!(rig.push(8).unwrap());
        rig.drain();
    }
    assert_eq!(rig.producer.growth(), 0);

    for _ in 0..3 {
        rig.drain();
        while rig.push(8).unwrap() {}
    }
    rig.producer.shrink(&mut rig.budget);
    assert_eq!(rig.producer.size, Plain::USUAL_SIZE);

    rig.drain();
    rig.return_credit(false);
    rig.producer.shrink(&mut rig.budget);
    assert_eq!((rig.producer.growth(), rig.budget.left), (0, 1 << 20));
}

#[test]
fn a_sender_that_waited_with_a_long_record_is_woken_after_the_ring_shrinks() {
    for before in 0..Plain::USUAL_SIZE / HALF {
        let mut rig = Rig::new(1 << 20);
        for pushes in [usize::MAX, usize::MAX, usize::MAX, before] {
            rig.drain();
            let _ = (0..pushes).all(|_| rig.push(8).unwrap());
        }
        assert_eq!(rig.producer.longest(), Plain::LONGEST);
        while rig.push(Plain::LONGEST).unwrap() {}
        rig.drain();
        rig.return_credit(false);
        rig.producer.shrink(&mut rig.budget);
        assert_eq!(rig.producer.longest(), Plain::MAX_BYTES);
        assert!(rig.producer.end_wait(), "{before}");
    }
}

#[test]
fn a_deep_ring_grows_unfilled_and_may_turn_shallow_at_any_record() {
    for before in 200..200 + Plain::MAX_SIZE / record_size(300) {
        let mut rig = Rig::new(1 << 20);
        let furthest = |rig: &mut Rig, count, len, is_deep| {
            let places = (0..count).map(|_| {
                rig.producer.set_deep(is_deep);
                assert!(rig.push(len).unwrap(), "lazy credit stalled an empty ring");
                rig.drain();
                rig.consumer.place()
            });
            places.max().unwrap()
        };
        assert!(furthest(&mut rig, before, 300, true) >= Plain::MAX_SIZE);
        let shallow = furthest(&mut rig, 20, Plain::LONGEST, false);
        assert!(shallow < Plain::USUAL_SIZE + record_size(Plain::LONGEST));
    }
}

#[test]
fn long_replies_double_a_ring_once_unless_it_is_roomy() {
    let (once, most) = (Plain::MIN_SIZE, Plain::USUAL_SIZE - Plain::MIN_SIZE);
    for (len, roomy, growth) in [(200, false, 0), (300, false, once), (200, true, most)] {
        let mut rig = Rig::new(1 << 20);
        for _ in 0..100 {
            rig.producer.expect_replies(len, roomy);
            assert!(rig.push(len).unwrap());
            rig.drain();
        }
        assert_eq!(rig.producer.growth(), growth, "{len}");
    }
}

#[test]
fn a_long_record_asks_for_credit_without_a_decision() {
    let mut rig = Rig::new(0);
    assert!(rig.push(8).unwrap());
    let mut push = |len| {
        rig.producer
            .push_quickly(Label::Body, false, &[], &vec![1; len])
    };
    // Both reach the first quarter of the ring, and a third long one would end behind its lap.
    assert_eq!(
        [300, 400, 400, 400].map(&mut push),
        [false, true, true, false]
    );
    rig.consumer.pop().unwrap();
    assert!(!rig.consumer.owes_credit());
    assert_eq!(rig.consumer.pop(), Ok(Some((Label::Body, vec![1; 400]))));
    assert!(rig.consumer.owes_credit());
}

#[test]
fn a_reply_may_follow_short_records_across_a_wrap() {
    for before in 0..2 * Plain::MIN_SIZE / HALF {
        let mut rig = Rig::new(0);
        for _ in 0..before {
            assert!(rig.push(0).unwrap());
            rig.drain();
        }
        rig.producer.prepare();
        for len in [0, 0, 2 * LINE] {
            assert!(rig.push(len).unwrap());
        }
        rig.drain();
    }
}

#[test]
fn the_consumer_learns_the_distance_from_requests_for_credit() {
    let mut rig = Rig::new(0);
    rig.producer = Producer::new(rig.memory.clone(), Distance::fixed(true));
    assert!(rig.push(8).unwrap());
    rig.drain();
    assert!(!rig.consumer.is_plain());
    for _ in 0..100 {
        assert!(rig.push(Plain::MAX_BYTES).unwrap());
        rig.drain();
        assert!(rig.consumer.is_plain());
        // Credit that nobody asked for says nothing.
        rig.return_credit(false);
        assert!(rig.consumer.is_plain());
    }
}

#[test]
fn a_far_consumer_takes_only_the_longest_records_of_a_cut_message_plainly() {
    let mut rig = Rig::new(1 << 20);
    while rig.producer.longest() < Plain::LONGEST {
        while rig.push(Plain::MAX_BYTES).unwrap() {}
        rig.drain();
    }
    for (is_cutting, len, expected) in [
        (true, Plain::LONGEST, true),
        (true, Plain::MAX_BYTES, false),
        (false, Plain::LONGEST, false),
    ] {
        rig.producer.is_cutting = is_cutting;
        for _ in 0..4 {
            assert!(rig.push(len).unwrap());
            rig.drain();
        }
        assert_eq!(rig.consumer.is_plain(), expected, "{is_cutting} {len}");
    }
}
