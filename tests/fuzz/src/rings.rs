//! The records of a shared-memory link, whose peer can write anything anywhere in the segment.

// Writes to the segment behind its owners' backs.
#![allow(unsafe_code)]

use std::fs;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};

use arbitrary::Arbitrary;
use uct::{Board, MemoryDomain, Sent};

use crate::mock::{Mock, domains};
use crate::subject::until;

static SHM: LazyLock<Vec<Arc<dyn MemoryDomain>>> = LazyLock::new(|| domains("shm", ""));

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Area {
    /// The credit, the signals and the shuttle.
    Front,
    FirstRing,
    SecondRing,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Short {
        side: bool,
        len: u8,
        count: u8,
    },
    Long {
        side: bool,
        len: u16,
    },
    Progress {
        side: bool,
    },
    Poll {
        side: bool,
    },
    /// Stores the two halves of a line's first word.
    Scribble(Area, u16, u32, u16),
    /// Stores any word.
    Scrawl(Area, u16, u64),
}

/// Without scribbles, every message must arrive as it was sent.
#[derive(Arbitrary, Debug)]
pub struct Case {
    hostile: bool,
    steps: Vec<Step>,
}

/// Where an area is. The connecting end's board lies between the front and the rings.
fn locate(board: &Board, area: Area) -> Range<usize> {
    /// How far the segment reaches before and after the start of the board.
    static REACH: OnceLock<(usize, usize)> = OnceLock::new();
    let start = board.ours().as_ptr().expose_provenance();
    let (before, after) = REACH.get_or_init(|| {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let bounds = |line: &str| {
            let mut numbers = line
                .split(['-', ' '])
                .map(|it| usize::from_str_radix(it, 16));
            Some(numbers.next()?.ok()?..numbers.next()?.ok()?)
        };
        let mut mappings = maps.lines().filter_map(bounds);
        let segment = mappings.find(|it| it.contains(&start)).unwrap();
        (start - segment.start, segment.end - start)
    });
    let rings = board.theirs().as_ptr_range().end.addr()..start + after;
    let middle = rings.start.midpoint(rings.end);
    match area {
        Area::Front => start - before..start - before + 4096,
        Area::FirstRing => rings.start..middle,
        Area::SecondRing => middle..rings.end,
    }
}

fn store(board: &Board, area: Area, offset: usize, word: u64) {
    let area = locate(board, area);
    let place = std::ptr::with_exposed_provenance_mut(area.start + offset % area.len());
    // SAFETY: the word is aligned and in the segment, which the board keeps alive. Its owners must
    // allow for any change to it.
    unsafe { AtomicU64::from_ptr(place) }.store(word, Relaxed);
}

/// Sends as much as fits, and notes what that was.
fn send(from: &mut Mock, len: usize, sent: &mut Vec<(u64, u8, u64, Vec<u8>)>) {
    let (link, number) = (from.heard.links[0], sent.len());
    let (id, word) = (number as u8, !(number as u64));
    let mut bytes = vec![id | 1; len];
    let (header, payload) = bytes.split_at(len % 7);
    if let Ok((Sent::Done, taken)) = from.iface().send(link, id, word, header, payload) {
        bytes.truncate(len % 7 + taken);
        sent.push((0, id, word, bytes));
    }
}

impl Case {
    /// Panics on any fault.
    pub fn run(self) {
        let mut ends = [Mock::new(&SHM), Mock::new(&SHM)];
        let address = ends[1].iface().address();
        let link = ends[0].connect(&address);
        let board = ends[0].iface().board(link).unwrap();
        until("accepting", || {
            ends[1].poll();
            !ends[1].heard.links.is_empty()
        });
        let mut sent = [Vec::new(), Vec::new()];
        for step in self.steps {
            match step {
                Step::Short { side, len, count } => {
                    let (side, len) = (usize::from(side), usize::from(len % 64));
                    (0..=count % 32).for_each(|_| send(&mut ends[side], len, &mut sent[side]));
                }
                Step::Long { side, len } => {
                    let side = usize::from(side);
                    send(&mut ends[side], len.into(), &mut sent[side]);
                }
                Step::Progress { side } => {
                    let Mock { worker, heard, .. } = &mut ends[usize::from(side)];
                    worker.progress(heard);
                }
                Step::Poll { side } => _ = ends[usize::from(side)].poll(),
                _ if !self.hostile => {}
                Step::Scribble(area, line, low, high) => {
                    let word = u64::from(high) << 32 | u64::from(low);
                    store(&board, area, usize::from(line) * 64, word);
                }
                Step::Scrawl(area, at, word) => store(&board, area, usize::from(at) * 8, word),
            }
        }
        for (end, sent) in ends.iter_mut().rev().zip(&sent) {
            until("delivery", || {
                end.poll();
                self.hostile || end.heard.messages.len() >= sent.len() && end.poll() == 0
            });
            assert!(self.hostile || end.heard.messages == *sent && end.heard.closed == 0);
        }
    }
}
