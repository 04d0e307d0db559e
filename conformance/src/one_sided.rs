//! Reading and writing a peer's memory, of whatever types the subject names.

// Issues one-sided transfers.
#![allow(unsafe_code)]

use std::iter;

use ucs::Status;
use uct::{Block, Scope, Sent, Transfer};

use crate::harness::{BOTH_RIGHTS, Channel, Child, End, Memory, Net, Node, Subject, pattern};

const LEN: usize = 6 << 20;
const LOCAL_SEED: usize = 1;
const REMOTE_SEED: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Get,
    Put,
}

/// An offset in the local memory, one in the remote memory, and a length.
type Piece = (usize, usize, usize);

/// Memory that a worker has exported.
pub struct Target {
    pub address: Vec<u8>,
    base: usize,
    key: Vec<u8>,
}

impl Target {
    fn export(subject: &Subject, node: &Node) -> (Self, Memory) {
        let mut memory =
            Memory::holding(subject, subject.remote_memory, &pattern(REMOTE_SEED, LEN));
        let (address, base, mut key) = (node.address(), memory.address(), Vec::new());
        match node.domain.card() {
            Some(_) => key = memory.expose(&*node.domain, BOTH_RIGHTS),
            None => node.domain.export(base, LEN, &mut key).unwrap(),
        }
        assert!(key.len() <= 255);
        (Self { address, base, key }, memory)
    }

    /// Offers memory to the parent, with no progress, and shows it once when asked.
    pub fn serve(subject: &Subject, node: &Node, parent: &mut Channel) {
        let (target, memory) = Self::export(subject, node);
        for field in [&target.address[..], &target.base.to_ne_bytes(), &target.key] {
            parent.send(field);
        }
        parent.receive();
        parent.send(&memory.contents());
    }

    pub fn hear(child: &mut Channel) -> Self {
        Self {
            address: child.receive(),
            base: usize::from_ne_bytes(child.receive().try_into().unwrap()),
            key: child.receive(),
        }
    }

    /// Reads a few bytes.
    pub fn probe(&self, subject: &Subject, net: &mut Net, end: End) -> Result<(), Status> {
        let local = Memory::holding(subject, subject.local_memory, &[0; 8]);
        self.transfer(subject, net, end, Way::Get, &local, &[vec![(0, 0, 8)]])
    }

    /// Issues one transfer for each list, and then waits for all of them.
    fn transfer(
        &self,
        subject: &Subject,
        net: &mut Net,
        end: End,
        way: Way,
        local: &Memory,
        lists: &[Vec<Piece>],
    ) -> Result<(), Status> {
        let mut queued = Vec::new();
        let most = match net.nodes[0].domain.card() {
            Some(_) => Transfer::MAX_BLOCKS,
            None => usize::MAX,
        };
        let lists = (lists.iter())
            .flat_map(|list| list.chunks(most).chain(list.is_empty().then_some(&[][..])));
        for (cookie, pieces) in iter::zip(100.., lists) {
            let block = |&(here, there, len): &Piece| {
                assert!(here + len <= local.len && there + len <= LEN);
                let (local, remote) = (local.address() + here, (self.base + there) as u64);
                Block { local, remote, len }
            };
            let transfer = Transfer {
                blocks: &pieces.iter().map(block).collect::<Vec<_>>(),
                memory: subject.local_memory,
                key: &self.key,
                cookie,
            };
            let mut sent = Ok(Sent::Busy);
            net.until(|net| {
                // SAFETY: the blocks lie in the two buffers, which outlive the wait below.
                sent = unsafe {
                    match way {
                        Way::Get => net.iface(end).get(end.link, transfer),
                        Way::Put => net.iface(end).put(end.link, transfer),
                    }
                };
                sent != Ok(Sent::Busy)
            });
            if sent? == Sent::Queued {
                queued.push(cookie);
            }
        }
        net.until(|net| net.nodes[0].recorder.completed.len() >= queued.len());
        net.idle();
        let mut completed = std::mem::take(&mut net.nodes[0].recorder.completed);
        completed.sort_by_key(|&(cookie, _)| cookie);
        assert!(
            completed.iter().map(|&(cookie, _)| cookie).eq(queued),
            "each ends once"
        );
        completed.into_iter().try_for_each(|(_, result)| result)
    }
}

/// Runs `test` against another process's memory, or against the worker's own for a transport
/// that reaches no further. Returns what that memory holds afterwards.
fn with_target(subject: &Subject, test: impl FnOnce(&Target, &mut Net, End)) -> Vec<u8> {
    let mut net = Net::of(subject, 1);
    if net.nodes[0].attr().scope == Scope::Worker {
        let (target, memory) = Target::export(subject, &net.nodes[0]);
        let end = net.connect(0, &target.address);
        test(&target, &mut net, end);
        return memory.contents();
    }
    let mut child =
        Child::spawn(|parent| Target::serve(subject, &Node::new(&subject.far()), parent));
    let target = Target::hear(&mut child.channel);
    let end = net.connect(0, &target.address);
    test(&target, &mut net, end);
    child.channel.send(&[]);
    child.channel.receive()
}

/// Compares both memories, every byte, with what plain copies give.
fn check(subject: &Subject, steps: &[(Way, Vec<Vec<Piece>>)]) {
    let (mut here, mut there) = (pattern(LOCAL_SEED, LEN), pattern(REMOTE_SEED, LEN));
    let remote = with_target(subject, |target, net, end| {
        let local = Memory::holding(subject, subject.local_memory, &here);
        for (way, lists) in steps {
            target
                .transfer(subject, net, end, *way, &local, lists)
                .unwrap();
            for &(ours, theirs, len) in lists.iter().flatten() {
                let (ours, theirs) = (&mut here[ours..][..len], &mut there[theirs..][..len]);
                match way {
                    Way::Get => ours.copy_from_slice(theirs),
                    Way::Put => theirs.copy_from_slice(ours),
                }
            }
            assert!(local.contents() == here, "the local memory is wrong");
        }
    });
    assert!(remote == there, "the remote memory is wrong");
}

/// Pieces of these lengths, with gaps and differing alignments.
fn spread(lengths: impl IntoIterator<Item = usize>) -> Vec<Piece> {
    let (mut here, mut there) = (0, 0);
    let place = |len| {
        let piece = (here, there, len);
        (here, there) = (here + len + 3, there + len + 8);
        piece
    };
    lengths.into_iter().map(place).collect()
}

fn every_size(subject: &Subject) -> Vec<Vec<Piece>> {
    let edges = (5..=18).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
    let pieces = spread((0..20).chain(edges).chain([(4 << 20) / subject.slowness]));
    pieces.into_iter().map(|piece| vec![piece]).collect()
}

pub fn get_reads_every_size(subject: &Subject) {
    check(subject, &[(Way::Get, every_size(subject))]);
}

pub fn put_writes_every_size(subject: &Subject) {
    check(subject, &[(Way::Put, every_size(subject))]);
}

pub fn block_lists_scatter_and_gather(subject: &Subject) {
    // More blocks than a system call takes, empty ones among them.
    let many = spread((0..5000 / subject.slowness).map(|index| index * 37 % 1500));
    let backwards =
        (0..1000 / subject.slowness).map(|index| (index * 4096, LEN - (index + 1) * 4096, 4096));
    let steps = [
        (Way::Get, vec![Vec::new(), many.clone()]),
        (Way::Put, vec![backwards.collect(), Vec::new()]),
        (Way::Get, vec![many]),
    ];
    check(subject, &steps);
}

pub fn a_closed_link_refuses_transfers(subject: &Subject) {
    with_target(subject, |target, net, end| {
        assert_eq!(target.probe(subject, net, end), Ok(()));
        net.iface(end).close(end.link);
        assert!(target.probe(subject, net, end).is_err());
    });
}
