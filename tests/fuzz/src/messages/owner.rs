//! The worker's owner. It frees each buffer as soon as its request has ended, so that a sanitizer
//! sees any later use.

// Maps a vector.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use arbitrary::Arbitrary;
use ucp::{
    Access, ActiveMessage, Address, Atomic, Block, Buffer, Claimed, Context, Delivery, Endpoint,
    Match, Operation, Region, Request, Worker,
};

use super::peer::Len;
use crate::subject::{poll, until};

const REGION_LEN: usize = 30_000;

#[derive(Arbitrary, Debug)]
pub enum Verb {
    Receive(Option<u8>),
    ReceiveScattered,
    /// Receives a message that was claimed, or an active one.
    Fetch,
    Send,
    SendSync,
    SendActive {
        offered: bool,
    },
    StreamSend,
    StreamReceive {
        exact: bool,
    },
    Put {
        notify: bool,
    },
    Get,
    GetList,
    Add,
    Flush,
    Close,
}

#[derive(Arbitrary, Debug)]
pub enum Act {
    /// Starts a request, which if `hurried` is due at once.
    Start {
        verb: Verb,
        len: Len,
        hurried: bool,
    },
    Cancel(u8),
    Claim,
    Discard,
    Fence,
    Unmap,
    Connect,
    Abort,
    Disown,
}

trait Pending {
    fn is_done(&self) -> bool;
    fn cancel(&self);
}

impl<B: Send> Pending for Request<B> {
    fn is_done(&self) -> bool {
        self.is_done()
    }

    fn cancel(&self) {
        self.cancel();
    }
}

/// Each request, and whether it may wait for ever, as a receive that has matched nothing does.
#[derive(Default)]
struct Requests(Vec<(Box<dyn Pending>, bool)>);

impl Requests {
    fn start<B: Buffer + Send + 'static>(&mut self, operation: Operation<'_, B>, hurried: bool) {
        let limit = if hurried {
            Duration::ZERO
        } else {
            Duration::MAX
        };
        self.0
            .push((Box::new(operation.timeout(limit).start()), false));
    }
}

pub struct Owner {
    pub worker: Worker,
    /// Acts go to the last.
    endpoints: Vec<Endpoint>,
    requests: Requests,
    claimed: Vec<Claimed>,
    active: Rc<RefCell<Vec<ActiveMessage>>>,
    /// Each region, then its memory.
    regions: Vec<(Region, Vec<u64>)>,
    key: Vec<u8>,
}

impl Owner {
    pub fn new(context: &Context) -> Self {
        let (worker, active) = (
            Worker::new(context).unwrap(),
            Rc::<RefCell<Vec<_>>>::default(),
        );
        for id in 0..2 {
            let inbox = Rc::clone(&active);
            worker.on_active(id, move |_, message| inbox.borrow_mut().push(message));
        }
        let map = |_| {
            let mut memory = vec![0_u64; REGION_LEN / 8];
            let start = memory.as_mut_ptr().cast();
            // SAFETY: the region is dropped first, and only this thread accesses it.
            let region = unsafe { context.map(start, REGION_LEN, Access::ReadWrite) };
            (region.unwrap(), memory)
        };
        let regions: Vec<_> = (0..2).map(map).collect();
        Self {
            worker,
            endpoints: Vec::new(),
            requests: Requests::default(),
            claimed: Vec::new(),
            active,
            // The peer claims to be in this context, so it can pass for the region's owner.
            key: regions[0].0.key(),
            regions,
        }
    }

    pub fn keys(&self) -> Vec<Vec<u8>> {
        self.regions.iter().map(|it| it.0.key()).collect()
    }

    pub fn act(&mut self, act: Act, peer: &Address) {
        self.requests.0.retain(|it| !it.0.is_done());
        match act {
            Act::Start { verb, len, hurried } => _ = self.start(verb, len.get(), hurried),
            Act::Cancel(age) => {
                let request = self.requests.0.iter().nth_back(usize::from(age % 4));
                request.inspect(|it| it.0.cancel());
            }
            Act::Claim => self.claimed.extend(self.worker.claim(Match::ANY).now()),
            Act::Discard => drop((self.claimed.pop(), self.active.take())),
            Act::Fence => self.worker.fence(),
            Act::Unmap => self.regions.truncate(1),
            Act::Connect => self.endpoints.extend(self.worker.connect(peer)),
            Act::Abort => self.endpoints.last().into_iter().for_each(Endpoint::abort),
            Act::Disown => drop(self.endpoints.pop()),
        }
    }

    fn start(&mut self, verb: Verb, len: usize, hurried: bool) -> Option<()> {
        let (requests, buffer) = (&mut self.requests, vec![1; len]);
        let to = self.endpoints.last();
        let key = || to?.unpack_key(&self.key).ok();
        let is_receive = matches!(verb, Verb::Receive(_) | Verb::ReceiveScattered);
        match verb {
            Verb::Receive(tag) => {
                let tags = tag.map_or(Match::ANY, |tag| u64::from(tag % 4).into());
                requests.start(self.worker.recv(tags, buffer), hurried);
            }
            Verb::ReceiveScattered => {
                requests.start(self.worker.recv(Match::ANY, [vec![0; 5], buffer]), hurried);
            }
            Verb::Fetch => match self.claimed.pop() {
                Some(message) => requests.start(message.recv(buffer), hurried),
                None => requests.start(self.active.borrow_mut().pop()?.recv(buffer), hurried),
            },
            Verb::Send => requests.start(to?.send(0, buffer), hurried),
            Verb::SendSync => requests.start(to?.send_sync(0, buffer), hurried),
            Verb::SendActive { offered } => {
                let delivery = if offered {
                    Delivery::Rendezvous
                } else {
                    Delivery::Eager
                };
                requests.start(to?.send_active_as(0, b"header", buffer, delivery), hurried);
            }
            Verb::StreamSend => requests.start(to?.stream_send(buffer), hurried),
            Verb::StreamReceive { exact: true } => {
                requests.start(to?.stream_recv_exact(buffer), hurried);
            }
            Verb::StreamReceive { .. } => requests.start(to?.stream_recv(buffer), hurried),
            Verb::Put { notify: true } => {
                requests.start(to?.put_notify(buffer, &key()?, 0, 0), hurried);
            }
            Verb::Put { .. } => requests.start(to?.put(buffer, &key()?, 0), hurried),
            Verb::Get => requests.start(to?.get(buffer, &key()?, 0), hurried),
            Verb::GetList => {
                let (remote, len) = (0, len / 2);
                let blocks = [0, len].map(|local| Block { local, remote, len });
                requests.start(to?.get_list(buffer, &key()?, &blocks), hurried);
            }
            Verb::Add => requests.start(to?.atomic_fetch(Atomic::Add(1_u64), &key()?, 0), hurried),
            Verb::Flush => requests.start(to.map_or(self.worker.flush(), Endpoint::flush), hurried),
            Verb::Close => requests.start(to?.close(), hurried),
        }
        requests.0.last_mut()?.1 = is_receive;
        Some(())
    }

    /// The peer has gone.
    pub fn finish(mut self) {
        let patient = self.requests.0.iter().filter(|it| it.1);
        patient.for_each(|it| it.0.cancel());
        until("a request or an endpoint", || {
            poll(&self.worker);
            self.requests.0.retain(|it| !it.0.is_done());
            self.endpoints.retain(|it| it.ended().now().is_none());
            self.requests.0.is_empty() && self.endpoints.is_empty()
        });
    }
}
