//! Which of a process's stations exist, for answering on behalf of those that are busy.

use std::collections::HashSet;

use parking_lot::Mutex;
use zerocopy::{FromBytes, IntoBytes};

use super::packet::{Call, Header, Kind, Notice, Place, Reason};

/// Hands out stations' identities. They are consecutive from a random start, so one that has
/// ended is told from a stranger's guess without being remembered.
pub struct Roster {
    first: u64,
    /// How many it has handed out, and those that remain.
    state: Mutex<(u64, HashSet<u64>)>,
}

impl Roster {
    pub fn new(random: u64) -> Self {
        // 0 stands for no station.
        let first = random >> 1 | 1;
        let state = Mutex::default();
        Self { first, state }
    }

    pub fn enter(&self) -> u64 {
        let (count, present) = &mut *self.state.lock();
        let station = self.first + *count;
        *count += 1;
        present.insert(station);
        station
    }

    pub fn leave(&self, station: u64) {
        self.state.lock().1.remove(&station);
    }

    /// Whether it has ever handed this identity out.
    pub fn has_issued(&self, station: u64) -> bool {
        station.wrapping_sub(self.first) < self.state.lock().0
    }

    /// Whether two identities come from one roster.
    pub fn are_related(one: u64, other: u64) -> bool {
        one.abs_diff(other) < 1 << 32
    }

    /// The answer to a packet for the sentinel, and where to send it. Strangers get none.
    pub fn answer(&self, packet: &[u8]) -> Option<(Place, Vec<u8>)> {
        let (header, body) = Header::split(packet).filter(|it| it.0.kind == Kind::Probe)?;
        let (call, _) = Call::read_from_prefix(body).ok()?;
        let (to, about, station) = (call.from.get(), header.to.get(), call.station.get());
        let notice = match self.state.lock().1.contains(&station) {
            true => Notice::alive(to, about),
            false => Notice::gone(to, about, Reason::Ended),
        };
        self.has_issued(station)
            .then(|| (call.place, notice.as_bytes().to_vec()))
    }
}
