//! The messages between engines, from a peer that holds the worker's address and follows no rule,
//! while the worker's owner goes about its business.

mod owner;
mod peer;

use arbitrary::Arbitrary;

use self::owner::{Act, Owner};
use self::peer::{Move, Peer};
use crate::subject::{context, poll};

#[derive(Arbitrary, Debug)]
enum Step {
    Peer(Move),
    Owner(Act),
    /// The peer moves, and the worker hears of it at once.
    Turn(Move),
    Progress,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Route {
    Rings,
    RingsAndCopies,
    SharedCopies,
    Sockets,
}

/// Once the peer has gone, every request must end.
#[derive(Arbitrary, Debug)]
pub struct Case {
    route: Route,
    /// Whether the worker holds senders back almost at once.
    cramped: bool,
    /// Which end has the higher identity, and which one connects.
    senior: bool,
    calls: bool,
    steps: Vec<Step>,
}

impl Case {
    /// Panics on any fault.
    pub fn run(self) {
        let (names, scheme): (&[&str], _) = match self.route {
            Route::Rings => (&["shm"], "auto"),
            Route::RingsAndCopies => (&["shm", "cma"], "get_zcopy"),
            Route::SharedCopies => (&["shm", "cma"], "put_zcopy"),
            Route::Sockets => (&["tcp"], "auto"),
        };
        let cap = if self.cramped { "4k" } else { "16m" };
        let context = context(&format!(
            "TLS={} RNDV_SCHEME={scheme} RNDV_THRESH=15000 MAX_UNEXPECTED={cap}",
            names.join(",")
        ));
        let mut owner = Owner::new(&context);
        let mut peer = Peer::new(names, self.senior, &owner.worker.address(), &owner.keys());
        let settle = |owner: &Owner, peer: &mut Peer| {
            // A peer that lies about its credit could keep this going.
            (0..64).find(|_| poll(&owner.worker) + peer.poll() == 0);
        };
        if self.calls {
            peer.play(Move::CALL);
            settle(&owner, &mut peer);
            settle(&owner, &mut peer);
        }
        owner.act(Act::Connect, &peer.address);
        for step in self.steps.into_iter().take(64) {
            match step {
                Step::Peer(it) => peer.play(it),
                Step::Owner(it) => owner.act(it, &peer.address),
                Step::Turn(it) => (peer.play(it), settle(&owner, &mut peer)).1,
                Step::Progress => settle(&owner, &mut peer),
            }
        }
        peer.hang_up();
        settle(&owner, &mut peer);
        drop(peer);
        owner.finish();
    }
}
