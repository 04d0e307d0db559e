//! Workers with one interface each, alone or polled together.

use std::iter;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use ucs::Result;
use uct::{Attr, Iface, IfaceEnv, IfaceId, Link, MemoryDomain, Scope, Sent, Worker};

use super::recorder::Log;
use super::{Note, PATIENCE, Recorder, Subject, during, until};

/// Learns the secret that a worker gives to an interface.
struct Spy(Arc<dyn MemoryDomain>, OnceLock<[u8; 16]>);

impl MemoryDomain for Spy {
    fn devices(&self) -> Vec<String> {
        self.0.devices()
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        self.1.set(env.secret).unwrap();
        Arc::clone(&self.0).open_iface(env)
    }
}

pub struct Node {
    pub worker: Worker,
    pub domain: Arc<dyn MemoryDomain>,
    pub recorder: Recorder,
    pub secret: [u8; 16],
    id: IfaceId,
}

impl Node {
    pub fn new(subject: &Subject) -> Self {
        Self::try_new(subject).unwrap()
    }

    pub fn try_new(subject: &Subject) -> Result<Self> {
        let domain = subject.open()?;
        let spy = Arc::new(Spy(Arc::clone(&domain), OnceLock::new()));
        let mut worker = Worker::new()?;
        Ok(Self {
            id: worker.open(&(Arc::clone(&spy) as Arc<dyn MemoryDomain>))?,
            secret: *spy.1.get().unwrap(),
            recorder: Recorder::new(),
            worker,
            domain,
        })
    }

    pub fn iface(&mut self) -> &mut (dyn Iface + 'static) {
        &mut self.worker[self.id]
    }

    pub fn attr(&self) -> Attr {
        self.worker[self.id].attr()
    }

    pub fn address(&self) -> Vec<u8> {
        self.worker[self.id].address()
    }

    pub fn progress(&mut self) -> usize {
        self.worker.progress(&mut self.recorder)
    }

    /// Polls the interface but not its descriptors.
    pub fn progress_iface(&mut self) -> usize {
        self.worker[self.id].progress(&mut self.recorder).events
    }

    /// Whether the worker's descriptor is readable within `limit`.
    pub fn wakes_within(&self, limit: Duration) -> bool {
        let mut fds = [PollFd::from_borrowed_fd(self.worker.fd(), PollFlags::IN)];
        let limit = limit.try_into().unwrap();
        rustix::io::retry_on_intr(|| poll(&mut fds, Some(&limit))).unwrap() > 0
    }

    /// Sleeps if the worker allows it, then makes progress.
    #[track_caller]
    pub fn sleep(&mut self) {
        if self.worker.arm(None) {
            assert!(self.wakes_within(PATIENCE), "a wake-up was lost");
        }
        self.progress();
    }
}

/// One end of a link.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub node: usize,
    pub link: Link,
    pub token: u64,
}

/// The workers of this process.
pub struct Net {
    pub nodes: Vec<Node>,
}

impl Net {
    pub fn of(subject: &Subject, count: usize) -> Self {
        let subjects = iter::once(subject.clone()).chain(iter::repeat(subject.far()));
        let nodes = subjects.take(count).map(|it| Node::new(&it)).collect();
        Self { nodes }
    }

    /// Two workers, or one for a transport that reaches no further, with a working link.
    pub fn pair(subject: &Subject) -> (Self, End, End) {
        let mut net = Self::of(subject, 1);
        if net.nodes[0].attr().scope != Scope::Worker {
            net.nodes.push(Node::new(&subject.far()));
        }
        let (near, far) = net.link();
        (net, near, far)
    }

    /// A new link from the first worker to the last. Both ends have sent, and forgotten it.
    pub fn link(&mut self) -> (End, End) {
        let last = self.nodes.len() - 1;
        let near = self.connect(0, &self.nodes[last].address());
        let far = self.accept(last);
        for (from, to) in [(near, far), (far, near)] {
            self.exchange(from, to, &[Note::new(0, 0)]);
        }
        (near, far)
    }

    pub fn connect(&mut self, node: usize, address: &[u8]) -> End {
        self.try_connect(node, address).unwrap()
    }

    pub fn try_connect(&mut self, node: usize, address: &[u8]) -> Result<End> {
        self.open(node, |iface, token| iface.connect(address, token))
    }

    pub fn dial(&mut self, node: usize, to: SocketAddr) -> End {
        self.open(node, |iface, token| iface.dial(to, None, token))
            .unwrap()
    }

    /// Gives the link that `make` returns a log.
    pub fn open(
        &mut self,
        node: usize,
        make: impl FnOnce(&mut dyn Iface, u64) -> Result<Link>,
    ) -> Result<End> {
        let token = self.nodes[node].recorder.new_token();
        let link = make(self.nodes[node].iface(), token)?;
        Ok(End { node, link, token })
    }

    /// Waits for a peer to connect to `node`.
    pub fn accept(&mut self, node: usize) -> End {
        self.until(|net| !net.nodes[node].recorder.accepted.is_empty());
        let accepted = self.nodes[node].recorder.accepted.remove(0);
        let (link, token) = (accepted.link, accepted.token);
        End { node, link, token }
    }

    pub fn iface(&mut self, end: End) -> &mut (dyn Iface + 'static) {
        self.nodes[end.node].iface()
    }

    pub fn log(&mut self, end: End) -> &mut Log {
        &mut self.nodes[end.node].recorder.logs[end.token as usize]
    }

    pub fn progress(&mut self) {
        for node in &mut self.nodes {
            node.progress();
        }
    }

    /// Makes progress until `done`, which is asked first.
    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        until(|| {
            done(self) || {
                self.progress();
                false
            }
        });
    }

    /// Makes progress for long enough that anything due would show.
    pub fn idle(&mut self) {
        during(Duration::from_millis(30), || self.progress());
    }

    /// Offers a message without a header once.
    pub fn offer(&mut self, from: End, note: &Note) -> Sent {
        let sent = self
            .iface(from)
            .send_short(from.link, note.id, note.word, &note.bytes);
        sent.unwrap()
    }

    /// Starts to send `note`, `header` bytes of it as the header. Returns the rest.
    pub fn begin<'a>(&mut self, from: End, note: &'a Note, header: usize) -> &'a [u8] {
        let (header, mut rest) = note.bytes.split_at(header);
        self.until(|net| {
            let sent = net
                .iface(from)
                .send(from.link, note.id, note.word, header, rest);
            let (sent, taken) = sent.unwrap();
            assert!(
                sent != Sent::Busy || taken == 0,
                "a busy link takes nothing"
            );
            rest = &rest[taken..];
            sent != Sent::Busy
        });
        rest
    }

    /// Offers the rest of a payload once, and takes off what went.
    pub fn offer_body(&mut self, from: End, rest: &mut &[u8]) -> Sent {
        let (sent, taken) = self.iface(from).send_body(from.link, rest).unwrap();
        assert!(
            sent != Sent::Busy || taken == 0,
            "a busy link takes nothing"
        );
        *rest = &rest[taken..];
        sent
    }

    pub fn finish(&mut self, from: End, mut rest: &[u8]) {
        self.until(|net| {
            while !rest.is_empty() && net.offer_body(from, &mut rest) != Sent::Busy {}
            rest.is_empty()
        });
    }

    pub fn send(&mut self, from: End, note: &Note) {
        let rest = self.begin(from, note, 0);
        self.finish(from, rest);
    }

    /// Sends until the link stays busy, with no progress at any other worker.
    pub fn fill(&mut self, from: End, len: usize) -> Vec<Note> {
        let (mut taken, mut refusals) = (Vec::new(), 0);
        let alone = self.nodes[0].attr().scope == Scope::Worker;
        while refusals < 3 {
            assert!(taken.len() * len < 256 << 20, "the link never pushed back");
            let note = Note::new(taken.len(), len);
            if self.offer(from, &note) != Sent::Busy {
                taken.push(note);
                refusals = 0;
                continue;
            }
            refusals += 1;
            if !alone {
                let time = Duration::from_millis(if refusals > 1 { 50 } else { 1 });
                during(time, || _ = self.nodes[from.node].progress());
            }
        }
        taken
    }

    /// Waits for exactly these messages, and forgets them.
    #[track_caller]
    pub fn expect(&mut self, at: End, notes: &[Note]) {
        self.until(|net| net.log(at).has(notes.len()) || net.log(at).closed.is_some());
        let log = self.log(at);
        assert_eq!(log.notes.len(), notes.len(), "closed: {:?}", log.closed);
        for (index, (found, wanted)) in log.notes.iter().zip(notes).enumerate() {
            assert_eq!(found, wanted, "message {index}");
        }
        log.forget();
    }

    #[track_caller]
    pub fn exchange(&mut self, from: End, to: End, notes: &[Note]) {
        notes.iter().for_each(|note| self.send(from, note));
        self.expect(to, notes);
    }

    /// Waits for the link to end, and returns why it did.
    #[track_caller]
    pub fn closed(&mut self, end: End) -> ucs::Status {
        self.until(|net| net.log(end).closed.is_some());
        self.log(end).closed.unwrap()
    }
}
