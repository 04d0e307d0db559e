//! Cross-memory attach at the kernel's limits, and when the kernel says no.

// Issues one-sided transfers.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::ptr;
use std::time::Duration;

use rustix::process::{
    DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit,
};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use ucs::Status;
use uct::{Block, MemoryType, Sent, Transfer};

use conformance::harness::{Child, End, Net, Subject, pattern};

fn cma() -> Subject {
    Subject::named("cma")
}

/// Reads the peer's `ranges`, one after the other, into `target`.
fn get(
    net: &mut Net,
    end: End,
    ranges: &[(usize, usize)],
    target: &mut [u8],
) -> Result<Sent, Status> {
    assert_eq!(ranges.iter().map(|it| it.1).sum::<usize>(), target.len());
    let mut next = target.as_mut_ptr().expose_provenance();
    let block = |&(remote, len): &(usize, usize)| {
        next += len;
        let (local, remote) = (next - len, remote as u64);
        Block { local, remote, len }
    };
    let blocks: Vec<Block> = ranges.iter().map(block).collect();
    let transfer = Transfer {
        blocks: &blocks,
        memory: MemoryType::Host,
        key: &[],
        cookie: 0,
    };
    // SAFETY: the local blocks make up `target`, and the transfer ends within the call.
    unsafe { net.iface(end).get(end.link, transfer) }
}

fn link() -> (Net, End) {
    let mut net = Net::of(&cma(), 2);
    let end = net.connect(0, &net.nodes[1].address());
    (net, end)
}

#[test]
fn a_list_may_be_longer_than_the_kernel_takes() {
    let ((mut net, end), source) = (link(), pattern(1, 5000 * 7));
    let start = source.as_ptr().expose_provenance();
    let pieces = (0..5000).map(|index| (index * 7, index % 8));
    let ranges: Vec<_> = pieces.clone().map(|(at, len)| (start + at, len)).collect();
    let expected: Vec<u8> = pieces
        .flat_map(|(at, len)| source[at..at + len].to_vec())
        .collect();
    let mut target = vec![0; expected.len()];
    assert_eq!(get(&mut net, end, &ranges, &mut target), Ok(Sent::Done));
    assert!(target == expected);
}

#[test]
#[ignore = "needs 2 GiB of free memory"]
fn a_block_may_be_longer_than_the_kernel_takes() {
    let ((mut net, end), len) = (link(), (2 << 30) + 12_345);
    let (mut source, mut target) = (vec![0u8; len], vec![0u8; len]);
    let tail = pattern(1, 100_000);
    source[len - tail.len()..].copy_from_slice(&tail);
    let ranges = [(source.as_ptr().expose_provenance(), len)];
    assert_eq!(get(&mut net, end, &ranges, &mut target), Ok(Sent::Done));
    assert!(target.ends_with(&tail));
}

#[test]
fn a_bad_address_midway_fails_only_that_transfer() {
    let ((mut net, end), source) = (link(), [5u8; 8]);
    let (good, mut target) = ((source.as_ptr().expose_provenance(), 8), [0; 16]);
    for bad in [8, usize::MAX - 3] {
        let result = get(&mut net, end, &[good, (bad, 8)], &mut target);
        assert_eq!(result, Err(Status::OutOfRange));
    }
    assert_eq!(
        get(&mut net, end, &[good, good], &mut target),
        Ok(Sent::Done)
    );
    assert_eq!(target, [5; 16]);
}

#[test]
fn a_live_process_id_does_not_stand_for_a_worker_that_is_gone() {
    let ((mut net, end), source) = (link(), [5u8; 8]);
    let address = net.nodes.pop().unwrap().address();
    // Longer than any tick of the kernel's clock.
    std::thread::sleep(Duration::from_millis(25));
    let ranges = [(source.as_ptr().expose_provenance(), 8)];
    let result = get(&mut net, end, &ranges, &mut [0; 8]);
    assert_eq!(result, Err(Status::ConnectionReset));
    let error = net.try_connect(0, &address).unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
}

#[test]
fn denial_is_reported_even_after_connecting() {
    let mut child = Child::spawn(|parent| {
        let (net, source) = (Net::of(&cma(), 1), [5u8; 8]);
        parent.send(&net.nodes[0].address());
        parent.send(&source.as_ptr().expose_provenance().to_ne_bytes());
        parent.receive();
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        parent.send(&[]);
        parent.receive();
    });
    let (mut net, address) = (Net::of(&cma(), 1), child.channel.receive());
    let source = usize::from_ne_bytes(child.channel.receive().try_into().unwrap());
    let end = net.connect(0, &address);
    child.channel.send(&[]);
    child.channel.receive();
    // Root would be let in. This changes only the test's own thread.
    let mut rights = capabilities(None).unwrap();
    rights.effective.remove(CapabilitySet::SYS_PTRACE);
    set_capabilities(None, rights).unwrap();

    let result = get(&mut net, end, &[(source, 8)], &mut [0; 8]);
    assert_eq!(result, Err(Status::AccessDenied));
    let error = net.try_connect(0, &address).unwrap_err();
    assert_eq!(error.status(), Status::AccessDenied, "{error}");
}

/// Writes sevens over `target`, one block for each byte, with gaps so that no two are joined.
fn put_sevens(net: &mut Net, end: End, target: &mut [u16]) -> Result<Sent, Status> {
    let source = 7u8;
    let block = |word: &mut u16| Block {
        local: ptr::from_ref(&source).expose_provenance(),
        remote: ptr::from_mut(word).expose_provenance() as u64,
        len: 1,
    };
    let transfer = Transfer {
        blocks: &target.iter_mut().map(block).collect::<Vec<_>>(),
        memory: MemoryType::Host,
        key: &[],
        cookie: 0,
    };
    // SAFETY: the blocks are ours, and the transfer ends within the call.
    unsafe { net.iface(end).put(end.link, transfer) }
}

#[test]
fn a_peer_that_is_shut_out_writes_nothing() {
    for has_written in [false, true] {
        let (mut net, near) = link();
        let (back, mut target) = (net.connect(1, &net.nodes[0].address()), [0; 600]);
        if has_written {
            assert_eq!(put_sevens(&mut net, near, &mut target), Ok(Sent::Done));
            assert_eq!(target.map(u16::from_le), [7; _]);
            target.fill(0);
        }
        // The writer is this very thread, so it is not at rest. It has just checked the cookie.
        assert!(!net.iface(back).shut_out(back.link));
        let result = put_sevens(&mut net, near, &mut target);
        assert_eq!((result, target), (Err(Status::ConnectionReset), [0; _]));
    }
}

#[test]
fn no_write_follows_the_end_of_a_worker() {
    let ((mut net, end), mut target) = (link(), [0]);
    assert_eq!(put_sevens(&mut net, end, &mut [0]), Ok(Sent::Done));
    net.nodes.pop();
    let result = put_sevens(&mut net, end, &mut target);
    assert_eq!((result, target), (Err(Status::ConnectionReset), [0]));
}

#[test]
fn a_first_write_that_lacks_a_descriptor_may_be_tried_again() {
    let mut child = Child::spawn(|parent| {
        let ((mut net, end), mut target) = (link(), [0]);
        let limit = getrlimit(Resource::Nofile);
        let current = Some(0);
        setrlimit(Resource::Nofile, Rlimit { current, ..limit }).unwrap();
        assert_eq!(put_sevens(&mut net, end, &mut target), Err(Status::Busy));
        setrlimit(Resource::Nofile, limit).unwrap();
        assert_eq!(put_sevens(&mut net, end, &mut target), Ok(Sent::Done));
        parent.send(&target[0].to_ne_bytes());
    });
    assert_eq!(child.channel.receive(), [7, 0]);
}

#[test]
fn a_peer_whose_gate_cannot_be_mapped_is_read_but_never_written() {
    let mut child = Child::spawn(|parent| {
        let ((mut net, end), mut target, mut copy) = (link(), [0x0505], [0; 2]);
        // As with the `/proc` of another pid namespace, the gates' numbers now name something else.
        let null = File::open("/dev/null").unwrap();
        for entry in fs::read_dir("/proc/self/fd").unwrap().map(Result::unwrap) {
            let name = fs::read_link(entry.path()).unwrap();
            if name.to_string_lossy().starts_with("/memfd:") {
                let number = entry.file_name().to_str().unwrap().parse().unwrap();
                // SAFETY: the descriptor stays open, and its owner only ever closes it.
                assert_eq!(unsafe { libc::dup2(null.as_raw_fd(), number) }, number);
            }
        }
        let result = put_sevens(&mut net, end, &mut target);
        assert_eq!(result, Err(Status::Unsupported));
        let ranges = [(target.as_ptr().expose_provenance(), 2)];
        assert_eq!(get(&mut net, end, &ranges, &mut copy), Ok(Sent::Done));
        parent.send(&copy);
    });
    assert_eq!(child.channel.receive(), [5, 5]);
}
