//! The ring under every interleaving and every reordering that its atomics allow.

use loom::cell::UnsafeCell;
use loom::sync::{Arc, atomic::AtomicU64};
use loom::thread;

use super::*;
use crate::shm::distance::Distance;

struct Half {
    /// A header, or payload in a record's later halves.
    first: AtomicU64,
    second: AtomicU64,
    /// Loom reports a race if payload is read and written with nothing between to order the two.
    payload: UnsafeCell<()>,
}

/// A ring of four to eight lines. Of a payload it keeps only what lands on a header's place.
#[derive(Clone)]
struct Modelled(Arc<(Vec<Half>, AtomicU64)>);

impl Modelled {
    fn new() -> Self {
        let half = |_| Half {
            first: AtomicU64::new(0),
            second: AtomicU64::new(0),
            payload: UnsafeCell::new(()),
        };
        let halves = (0..=Self::LAST / HALF).map(half).collect();
        Self(Arc::new((halves, AtomicU64::new(0))))
    }

    fn half(&self, at: usize) -> &Half {
        &self.0.0[at / HALF]
    }

    fn word(&self, at: usize) -> &AtomicU64 {
        match at % HALF {
            0 => &self.half(at).first,
            _ => &self.half(at).second,
        }
    }
}

impl Memory for Modelled {
    const MIN_SIZE: usize = 4 * LINE;
    const MAX_SIZE: usize = 8 * LINE;
    const MAX_BYTES: usize = LINE;

    type Bytes<'a> = Vec<u8>;

    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    fn store(&self, at: usize, word: u64, order: Ordering) {
        self.word(at).store(word, order);
    }

    fn read(&self, range: Range<usize>) -> Vec<u8> {
        self.half(range.start).payload.with(|_| ());
        match range.len() {
            LINE => vec![self.load(range.start, Relaxed) as u8; LINE],
            len => vec![0; len],
        }
    }

    fn write(&self, at: usize, bytes: &[u8], _: Pace) {
        if !bytes.is_empty() {
            self.half(at).payload.with_mut(|_| ());
        }
        if bytes.len() == LINE {
            for at in [at, at + HALF] {
                self.store(at, bytes[0].into(), Relaxed);
            }
        }
    }

    fn load_credit(&self, order: Ordering) -> u64 {
        self.0.1.load(order)
    }

    fn store_credit(&self, credit: u64, order: Ordering) {
        self.0.1.store(credit, order);
    }

    fn discard(&self, _: usize) {}
}

/// A short payload is zeros. A long one fills a line, and would pass for a header.
fn record(index: usize, len: usize) -> (Label, Vec<u8>) {
    let (id, word) = (index as u8, index as u64 + 100);
    let byte = if len == LINE { id << 3 | 1 } else { 0 };
    (Label::Message { id, word }, vec![byte; len])
}

fn check(lengths: &'static [usize], budget: usize, idle_work: bool) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let memory = Modelled::new();
        let mut producer = Producer::new(memory.clone(), Distance::fixed(false));
        let mut consumer = Consumer::new(memory);
        let sender = thread::spawn(move || {
            let mut budget = Budget::new(budget);
            for (index, &len) in lengths.iter().enumerate() {
                let (label, bytes) = record(index, len);
                while !producer.push_quickly(label, false, &[], &bytes)
                    && !producer.push(label, &[], &bytes, &mut budget).unwrap()
                {
                    thread::yield_now();
                }
                if idle_work {
                    producer.prepare();
                }
            }
        });
        for (index, &len) in lengths.iter().enumerate() {
            loop {
                if let Some(found) = consumer.pop().unwrap() {
                    break assert_eq!(found, record(index, len));
                }
                thread::yield_now();
            }
            if consumer.owes_credit() {
                if idle_work {
                    consumer.scrub();
                }
                consumer.return_credit();
            }
        }
        sender.join().unwrap();
        assert!(consumer.is_empty());
    });
}

#[test]
fn a_second_lap_never_shows_the_first() {
    check(&[LINE, LINE, 8, 8], 0, false);
}

#[test]
fn clearing_lines_spares_records() {
    check(&[LINE, LINE, 8, LINE], 0, true);
}

#[test]
fn a_ring_grows_under_its_consumer() {
    check(&[LINE, LINE, LINE, 8], 1 << 10, false);
}

#[test]
fn half_a_line_of_credit_spares_the_other_half() {
    check(&[8, LINE, LINE, 8, 8], 0, true);
}
