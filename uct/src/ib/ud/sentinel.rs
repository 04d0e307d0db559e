//! A thread that tells peers whether a silent worker exists.
//!
//! No device answers a datagram, so a worker that is computing would look dead. The thread has a
//! small queue pair of its own, sleeps on it, and never touches a worker's links.

use std::sync::Arc;

use ucs::Result;

use super::queue::Datagrams;
use super::wire::Whereabouts;
use crate::Worker;
use crate::ib::background::Background;
use crate::ib::port::Port;
use crate::ib::queue::Shape;
use crate::ib::reliable::Roster;
use crate::ib::verbs::VerbsDatagrams;

/// Every port carries datagrams this long, and a probe fits one.
const SHAPE: Shape = Shape {
    message: 256,
    receives: 256,
    receive_batch: 1,
    sends: 64,
    completions: 0,
    inline: 0,
};

pub struct Sentinel {
    pub roster: Arc<Roster>,
    /// The number of its queue pair.
    pub number: u32,
    _thread: Background,
}

impl Sentinel {
    pub fn start(port: &Arc<Port>) -> Result<Self> {
        let mut queue = VerbsDatagrams::open(port, SHAPE, &())?;
        queue.reserve(SHAPE.receives)?;
        let roster = Arc::new(Roster::new(u64::from_ne_bytes(Worker::random()?)));
        let (number, port, shared) = (queue.number(), Arc::clone(port), Arc::clone(&roster));
        let thread = Background::spawn("ferrux-ud", move |sleeper| {
            let mut answers = Vec::new();
            while queue
                .poll(|packet| answers.extend(shared.answer(packet)))
                .is_ok()
            {
                for (place, answer) in answers.drain(..) {
                    let peer = Whereabouts::of(&place);
                    // If it cannot be sent, the peer asks again.
                    if let Ok(to) = peer.path(&port).and_then(|path| queue.destination(&path)) {
                        queue.send(to, peer.worker(), [&answer, &[], &[]]);
                    }
                }
                let limit = (!queue.arm()).then(Default::default);
                if !sleeper.sleep(queue.cq().fd(), limit) {
                    break;
                }
                queue.cq().take_events();
            }
        })?;
        Ok(Self {
            roster,
            number,
            _thread: thread,
        })
    }
}
