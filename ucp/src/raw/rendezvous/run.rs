//! The order and the manner in which a receiver reads the offers that it has matched together.

use ucs::slab::Key;

use crate::raw::engine::{Chore, Core, Engine};

/// Up to this length, the two ends share a run of offers by whole payloads, which halves their
/// system calls.
const LONGEST_WHOLE: u64 = 256 << 10;

/// How a receiver goes about its reads of an offer.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::raw) enum Manner {
    /// It takes a chunk at a time.
    Chunks,
    /// The same, but it has the first without asking.
    HeadStart,
    /// Whichever end comes first takes all that is left.
    Whole,
    /// It reads all, as the sender was not invited, and need not ask one that has kept its offers.
    Unaided,
}

impl Engine {
    /// Moves an offer that a receive has matched, and those that wait right behind it. The sender
    /// is invited to all of them first, so that it writes some while we read others.
    pub(in crate::raw) fn fetch(&mut self, first: Key) {
        let is_fetch = |chore: &mut Chore| matches!(chore, Chore::Fetch(_));
        let mut run = std::mem::take(&mut self.core.reads);
        run.push((first, Manner::Chunks));
        while let Some(Chore::Fetch(next)) = self.core.chores.pop_front_if(is_fetch) {
            run.push((next, Manner::Chunks));
        }
        self.core.plan_run(&mut run, self.net.id());
        run.retain_mut(|(held, wish)| self.arrange(*held, *wish).map(|it| *wish = it).is_some());
        // Our own halves come first. To take one that the sender was about to write would move its
        // lines between the cores for nothing.
        if run.len() > 1 {
            run.retain(|&(held, manner)| !self.read_offer(held, manner, true));
        }
        for (held, manner) in run.drain(..) {
            self.read_offer(held, manner, false);
        }
        self.core.reads = run;
    }
}

impl Core {
    /// Orders a run, and says how we would like to read each offer in it.
    fn plan_run(&self, run: &mut [(Key, Manner)], worker: u64) {
        if let [(_, wish)] = run {
            *wish = Manner::HeadStart;
            return;
        }
        let sender = |held| self.endpoints.get(self.held.get(held)?.from)?.peer.as_ref();
        let turn = |&(held, _): &(Key, Manner)| Some(sender(held)?.worker.wrapping_sub(worker));
        // The kernel holds up readers of one process, so each starts at the next one after itself.
        if self.exchange.is_usual() {
            run.sort_by_key(turn);
        }
        for at in 1..run.len() {
            let [Some((from, offer, key)), Some((next_from, _, next_key))] =
                [at - 1, at].map(|at| self.matched_offer(run[at].0))
            else {
                continue;
            };
            // Two cores that fill one buffer are better off with a half each.
            let address = |key| self.requests.get(key).and_then(|it| it.cursor.address());
            if from == next_from && offer.len <= LONGEST_WHOLE && address(key) != address(next_key)
            {
                run[at - 1].1 = Manner::Whole;
            }
        }
    }
}
