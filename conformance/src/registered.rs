//! What a network card does with registered memory, and what it refuses.

// Issues one-sided transfers, and maps memory for them.
#![allow(unsafe_code)]

use std::ptr;

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use ucs::Status;
use uct::{Block, Iface, Link, MemoryType, Purpose, RemoteAtomic, Sent, Transfer};

use crate::harness::{BOTH_RIGHTS, Child, End, Memory, Net, Node, Note, Subject, pattern};

/// Too long to be copied in place of registering it.
const LONG: usize = 64 << 10;

type Way = unsafe fn(&mut (dyn Iface + 'static), Link, Transfer<'_>) -> Result<Sent, Status>;
const GET: Way = <dyn Iface>::get;
const PUT: Way = <dyn Iface>::put;

pub fn host(seed: usize, len: usize) -> Memory {
    Memory::holding(&Subject::named(""), MemoryType::Host, &pattern(seed, len))
}

fn block(local: &Memory, remote: usize) -> Block {
    let (local, remote, len) = (local.address(), remote as u64, local.len);
    Block { local, remote, len }
}

/// A link whose near end accesses the memory at its far end.
pub struct Rig {
    pub net: Net,
    pub near: End,
    pub far: End,
    queued: u64,
}

impl Rig {
    pub fn new(subject: &Subject) -> Self {
        let (net, near, far) = Net::pair(subject);
        Self {
            net,
            near,
            far,
            queued: 0,
        }
    }

    fn expose(&self, seed: usize, len: usize, purpose: Purpose) -> (Memory, Vec<u8>) {
        let mut memory = host(seed, len);
        let key = memory.expose(&*self.net.nodes[1].domain, purpose);
        (memory, key)
    }

    fn issue(
        &mut self,
        mut start: impl FnMut(&mut (dyn Iface + 'static), Link, u64) -> Result<Sent, Status>,
    ) -> Result<(), Status> {
        let mut sent = Ok(Sent::Busy);
        self.net.until(|net| {
            sent = start(net.iface(self.near), self.near.link, self.queued);
            sent != Ok(Sent::Busy)
        });
        self.queued += u64::from(sent? == Sent::Queued);
        Ok(())
    }

    /// The local memory must stay until [`finish`](Self::finish).
    fn start(&mut self, way: Way, block: Block, key: &[u8]) -> Result<(), Status> {
        self.issue(|iface, link, cookie| {
            let (blocks, memory) = (&[block], MemoryType::Host);
            // SAFETY: the tests keep their buffers, and the card guards the peer's.
            unsafe {
                way(
                    iface,
                    link,
                    Transfer {
                        blocks,
                        memory,
                        key,
                        cookie,
                    },
                )
            }
        })
    }

    /// How each of those that were started has ended.
    fn finish(&mut self) -> Vec<Result<(), Status>> {
        let count = std::mem::take(&mut self.queued);
        self.net
            .until(|net| net.nodes[0].recorder.completed.len() as u64 >= count);
        let completed = std::mem::take(&mut self.net.nodes[0].recorder.completed);
        let (cookies, results): (Vec<u64>, _) = completed.into_iter().unzip();
        assert_eq!(cookies, Vec::from_iter(0..count));
        results
    }

    fn run(&mut self, way: Way, block: Block, key: &[u8]) -> Result<(), Status> {
        self.start(way, block, key)?;
        self.finish().into_iter().collect()
    }

    pub fn get(&mut self, local: &Memory, remote: usize, key: &[u8]) -> Result<(), Status> {
        self.run(GET, block(local, remote), key)
    }

    /// A refusal may end a link, so this takes a new one.
    fn relink(&mut self) {
        (self.near, self.far) = self.net.link();
    }
}

pub fn a_get_sees_earlier_puts(subject: &Subject) {
    let mut rig = Rig::new(subject);
    let (remote, key) = rig.expose(0, 2 * LONG, BOTH_RIGHTS);
    let lengths = [8, 300, 4096, LONG, 1];
    let buffers = lengths.map(|len| (host(len, len), host(0, len)));
    // Each pair has its own place, since a get may see later puts too.
    let mut place = remote.address();
    for (source, copy) in &buffers {
        rig.start(PUT, block(source, place), &key).unwrap();
        rig.start(GET, block(copy, place), &key).unwrap();
        place += source.len;
    }
    assert!(rig.finish().iter().all(Result::is_ok));
    for (source, copy) in &buffers {
        assert!(source.contents() == copy.contents(), "{} bytes", copy.len);
    }
}

pub fn rights_and_bounds_are_enforced(subject: &Subject) {
    let mut rig = Rig::new(subject);
    let only = |read, write| Purpose::Region { read, write };
    for (purpose, way, offset) in [
        (only(true, false), PUT, 0),
        (only(false, true), GET, 0),
        (Purpose::Offer, PUT, 0),
        (BOTH_RIGHTS, PUT, 93),
        (BOTH_RIGHTS, GET, -1),
    ] {
        let ((remote, key), local) = (rig.expose(1, 100, purpose), host(2, 8));
        let block = block(&local, remote.address().wrapping_add_signed(offset));
        assert_eq!(
            rig.run(way, block, &key),
            Err(Status::InvalidKey),
            "{purpose:?}"
        );
        assert_eq!(
            (remote.contents(), local.contents()),
            (pattern(1, 100), pattern(2, 8))
        );
        rig.relink();
    }
    assert_eq!(rig.get(&host(0, 8), 0, &[]), Err(Status::InvalidKey));
}

pub fn a_dropped_registration_is_revoked(subject: &Subject) {
    let mut rig = Rig::new(subject);
    let ((mut remote, key), local) = (rig.expose(1, 8, BOTH_RIGHTS), host(2, 8));
    let (other, other_key) = rig.expose(3, 8, BOTH_RIGHTS);
    assert_eq!(rig.get(&host(0, 8), remote.address(), &key), Ok(()));
    remote.registration = None;
    rig.start(PUT, block(&local, remote.address()), &key)
        .unwrap();
    let behind = rig.start(PUT, block(&local, other.address()), &other_key);
    let results = rig.finish().into_iter().chain(behind.err().map(Err));
    assert_eq!(Vec::from_iter(results), [Err(Status::InvalidKey); 2]);
    assert_eq!(
        [remote.contents(), other.contents()],
        [pattern(1, 8), pattern(3, 8)]
    );
}

pub fn a_refusal_spares_other_links(subject: &Subject) {
    let mut rig = Rig::new(subject);
    let (near, far) = rig.net.link();
    let (remote, key) = rig.expose(1, 8, BOTH_RIGHTS);
    let taken = rig.net.fill(near, 1000);
    assert_eq!(
        rig.get(&host(0, 9), remote.address(), &key),
        Err(Status::InvalidKey)
    );
    rig.net.expect(far, &taken);
    rig.net.exchange(far, near, &[Note::new(1, 100_000)]);
    rig.near = near;
    assert_eq!(rig.get(&host(0, 8), remote.address(), &key), Ok(()));
}

/// Maps fresh pages that hold a pattern, in place of those at `address` unless that is 0.
///
/// # Safety
/// The old pages must be the caller's.
unsafe fn map(address: usize, seed: usize) -> usize {
    let place = if address == 0 {
        MapFlags::empty()
    } else {
        MapFlags::FIXED
    };
    let (hint, rights) = (
        ptr::with_exposed_provenance_mut(address),
        ProtFlags::READ | ProtFlags::WRITE,
    );
    // SAFETY: the caller's promise. The pages are writable, and never unmapped.
    unsafe {
        let pages = mm::mmap_anonymous(hint, LONG, rights, MapFlags::PRIVATE | place).unwrap();
        pages.copy_from(pattern(seed, LONG).as_ptr().cast(), LONG);
        pages.expose_provenance()
    }
}

pub fn read_only_memory_can_be_sent(subject: &Subject) {
    let mut rig = Rig::new(subject);
    let (remote, key) = rig.expose(0, LONG, BOTH_RIGHTS);
    // SAFETY: the pages are new, and only read from here on.
    let local = unsafe {
        let local = map(0, 1);
        mm::mprotect(
            ptr::with_exposed_provenance_mut(local),
            LONG,
            MprotectFlags::READ,
        )
        .unwrap();
        local
    };
    let block = Block {
        local,
        ..block(&remote, remote.address())
    };
    assert_eq!(rig.run(PUT, block, &key), Ok(()));
    assert!(remote.contents() == pattern(1, LONG));
}

pub fn remapped_memory_is_never_stale(subject: &Subject) {
    let mut rig = Rig::new(subject);
    let ((remote, key), mut local) = (rig.expose(0, LONG, BOTH_RIGHTS), 0);
    for seed in 1..5 {
        // SAFETY: the pages are this test's, and no transfer is under way.
        local = unsafe { map(local, seed) };
        let block = Block {
            local,
            ..block(&remote, remote.address())
        };
        assert_eq!(rig.run(PUT, block, &key), Ok(()));
        assert!(remote.contents() == pattern(seed, LONG), "mapping {seed}");
    }
}

pub fn transfers_end_when_their_link_is_closed(subject: &Subject) {
    let mut rig = Rig::new(subject);
    let ((remote, key), local) = (rig.expose(1, LONG, BOTH_RIGHTS), host(2, LONG));
    for closes_itself in [true, false] {
        for _ in 0..8 {
            rig.start(GET, block(&local, remote.address()), &key)
                .unwrap();
        }
        let end = if closes_itself { rig.near } else { rig.far };
        rig.net.iface(end).close(end.link);
        let results = rig.finish();
        assert!(
            !closes_itself || results.iter().all(Result::is_ok),
            "{results:?}"
        );
        rig.relink();
    }
}

pub fn transfers_to_a_killed_peer_fail(subject: &Subject) {
    let mut child = Child::spawn(|parent| {
        let (node, mut memory) = (Node::new(&subject.far()), host(1, LONG));
        let key = memory.expose(&*node.domain, BOTH_RIGHTS);
        for field in [&node.address()[..], &memory.address().to_ne_bytes(), &key] {
            parent.send(field);
        }
        parent.receive();
    });
    let [address, remote, key] = [(); 3].map(|()| child.channel.receive());
    let (remote, local) = (
        usize::from_ne_bytes(remote.try_into().unwrap()),
        host(2, LONG),
    );
    let mut rig = Rig::new(subject);
    let spared = std::mem::replace(&mut rig.near, rig.net.connect(0, &address));
    assert_eq!(rig.get(&local, remote, &key), Ok(()));

    for way in [GET, PUT].repeat(8) {
        rig.start(way, block(&local, remote), &key).unwrap();
    }
    drop(child);
    let last = rig.start(GET, block(&local, remote), &key);
    assert!(last.and(rig.finish().pop().unwrap()).is_err());
    rig.net.closed(rig.near);
    rig.net.exchange(spared, rig.far, &[Note::new(1, 100_000)]);
}

pub fn atomics_return_the_old_value(subject: &Subject) {
    let mut rig = Rig::new(subject);
    let (remote, key) = rig.expose(1, 64, Purpose::Words);
    let offset = remote.address().next_multiple_of(8) - remote.address();
    let word = || u64::from_ne_bytes(*remote.contents()[offset..].first_chunk().unwrap());
    let (first, big) = (word(), 0x0102_0304_0506_07ff);
    let mut apply = |offset, value, compare| {
        let (remote, key) = ((remote.address() + offset) as u64, &key);
        // SAFETY: the memory is in a cell, and exposed for this.
        rig.issue(|iface, link, cookie| unsafe {
            iface.atomic(
                link,
                RemoteAtomic {
                    remote,
                    key,
                    value,
                    compare,
                    cookie,
                },
            )
        })
    };
    assert_eq!(apply(offset + 4, 1, None), Err(Status::OutOfRange));
    apply(offset, 5, Some(!first)).unwrap();
    apply(offset, big, Some(first)).unwrap();
    (0..300).for_each(|_| apply(offset, 1, None).unwrap());
    assert!(rig.finish().iter().all(Result::is_ok));
    let expected = [first, first].into_iter().chain(big..big + 300);
    assert_eq!(rig.net.nodes[0].recorder.fetched, Vec::from_iter(expected));
    assert_eq!(word(), big + 300);
}
