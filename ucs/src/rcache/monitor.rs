//! The process's log of memory whose pages have changed.
//!
//! A thread that unmaps watched memory waits until the report is taken, perhaps while it holds the
//! allocator's lock or a cache's. So the thread that takes reports neither allocates nor locks: it
//! writes to a ring, which the caches read when they are next used.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread;

use parking_lot::Mutex;

use super::userfault::{self, Userfault};
use super::{fork, maps};
use crate::{Error, Result, Status};

const RING: u64 = 4096;
/// How often to give way to a thread that is unmapping, before doing without the cache.
const PATIENCE: usize = 64;
/// Before this release, the kernel forgot one thread's unmapping when another's was reported.
const FIRST_KERNEL: [u32; 2] = [5, 15];

pub(super) struct Monitor {
    userfault: Userfault,
    ring: Box<[[AtomicUsize; 2]]>,
    /// How many changes were logged.
    logged: AtomicU64,
    /// Odd from before a report is taken until it is logged.
    turns: AtomicU64,
    /// Whether the kernel owned up to the first change before its report was taken.
    candid: OnceLock<bool>,
    stopped: AtomicBool,
}

impl Monitor {
    /// The monitor of this process, since the kernel allows one for any page, or why there is none.
    pub fn get() -> Result<Arc<Self>> {
        static CURRENT: Mutex<Option<(u64, Result<Arc<Monitor>>)>> = Mutex::new(None);
        let (mut current, generation) = (CURRENT.lock(), fork::generation());
        current.take_if(|(owner, _)| *owner != generation);
        let (_, monitor) = current.get_or_insert_with(|| (generation, Self::start()));
        monitor.clone()
    }

    fn start() -> Result<Arc<Self>> {
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy();
        let numbers = release
            .split(['.', '-'])
            .map_while(|it| it.parse::<u32>().ok());
        if numbers.lt(FIRST_KERNEL) {
            let text = format!("Linux {release} is older than 5.15");
            return Err(Error::new(Status::Unsupported, text));
        }
        let failed = |cause| Error::os("use userfaultfd", cause);
        let monitor = Arc::new(Self {
            userfault: Userfault::open().map_err(failed)?,
            ring: (0..RING).map(|_| Default::default()).collect(),
            logged: AtomicU64::new(0),
            turns: AtomicU64::new(0),
            candid: OnceLock::new(),
            stopped: AtomicBool::new(false),
        });
        let reader = Arc::clone(&monitor);
        let builder = thread::Builder::new().name("ferrux-unmaps".into());
        builder.spawn(move || reader.run()).map_err(failed)?;
        userfault::cause_report(&monitor.userfault).map_err(failed)?;
        if monitor.candid.get() != Some(&true) || monitor.userfault.is_changing() {
            let text = "this kernel's userfaultfd does not tell of unmaps under way";
            return Err(Error::new(Status::Unsupported, text));
        }
        Ok(monitor)
    }

    fn run(&self) {
        userfault::block_signals();
        while self.userfault.wait() {
            self.candid.get_or_init(|| self.userfault.is_changing());
            self.turns.fetch_add(1, SeqCst);
            if let Some(range) = self.userfault.take() {
                let [start, end] = &self.ring[(self.logged.load(SeqCst) % RING) as usize];
                start.store(range.start, SeqCst);
                end.store(range.end, SeqCst);
                self.logged.fetch_add(1, SeqCst);
            }
            self.turns.fetch_add(1, SeqCst);
        }
        self.stopped.store(true, SeqCst);
    }

    /// A length of the log that takes in every change so far, unless changes keep coming.
    ///
    /// An address is free for reuse before its report is even queued, so only the kernel can tell.
    pub fn now(&self) -> Option<u64> {
        let is_calm = |_| !self.userfault.is_changing() || (thread::yield_now(), false).1;
        if self.stopped.load(SeqCst) || !(0..PATIENCE).any(is_calm) {
            return None;
        }
        let turn = self.turns.load(SeqCst);
        while turn % 2 == 1 && self.turns.load(SeqCst) == turn {
            thread::yield_now();
        }
        Some(self.logged.load(SeqCst))
    }

    /// Visits part of the log. Returns false if some of that was overwritten.
    pub fn replay(&self, part: Range<u64>, mut visit: impl FnMut(Range<usize>)) -> bool {
        let is_intact = || self.logged.load(SeqCst) - part.start < RING;
        for index in part.clone().take_while(|_| is_intact()) {
            let [start, end] = &self.ring[(index % RING) as usize];
            visit(start.load(SeqCst)..end.load(SeqCst));
        }
        is_intact()
    }

    /// Whether one of the latest changes touched this range. `madvise` reports before it discards,
    /// so those pages may be about to go.
    pub fn changed_lately(&self, range: &Range<usize>) -> bool {
        let (end, mut found) = (self.logged.load(SeqCst), false);
        let part = end.saturating_sub(RING / 4)..end;
        let intact = self.replay(part, |changed| found |= super::overlap(&changed, range) > 0);
        found || !intact
    }

    /// Has changes to a range logged, and says whether all of them will be.
    ///
    /// It watches whole mappings: watching a part splits one, and `mremap` refuses to move two.
    pub fn watch(&self, range: &Range<usize>) -> bool {
        let mut next = range.start;
        while next < range.end {
            match maps::anonymous(next) {
                // A hole that was made just before the registration would stay unwatched.
                Some(mapping)
                    if self.userfault.register(&mapping).is_ok()
                        && maps::anonymous(next)
                            .is_some_and(|now| super::contains(&now, &mapping)) =>
                {
                    next = mapping.end
                }
                _ => return false,
            }
        }
        true
    }
}
