//! Shared-memory links at scale, at the system's limits, and among strangers.

// Calls `unshare`.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, iter, process};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use ucs::Status;
use uct::{Flow, Message, Sent};

use conformance::harness::{Net, Node, Note, Subject, during, in_own_process};

fn shm() -> Subject {
    Subject::named("shm")
}

fn allow_descriptors(count: u64) {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = Some(count);
    setrlimit(Resource::Nofile, limit).expect("the hard limit on descriptors is high enough");
}

/// Lets every worker tick often enough to stop polling its links.
fn cool_down(net: &mut Net) {
    (0..30).for_each(|_| {
        during(Duration::from_millis(1), || {
            net.nodes.iter_mut().for_each(|node| _ = node.progress());
        });
    });
}

/// A directory for sockets.
struct Directory(PathBuf);

impl Directory {
    fn new(name: &str) -> Self {
        let path = env::temp_dir().join(format!("ferrux-{name}-{}", process::id()));
        fs::create_dir(&path).unwrap();
        Self(path)
    }

    fn subject(&self) -> Subject {
        shm().with("SHM_SOCKET_DIR", self.0.to_str().unwrap())
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).expect("workers remove their sockets");
    }
}

/// Connects to the socket of this test's worker at `address`, and says nothing.
fn knock(address: &[u8]) -> Result<OwnedFd, Errno> {
    // The socket's name comes just before the secret.
    let name = u64::from_ne_bytes(address[address.len() - 24..][..8].try_into().unwrap());
    let name = SocketAddrUnix::new_abstract_name(format!("ferrux-{name:016x}").as_bytes())?;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    net::connect(&socket, &name).map(|()| socket)
}

#[test]
fn messages_are_delivered_from_a_link_that_closed_before_it_was_accepted() {
    let mut net = Net::of(&shm(), 2);
    let (near, note) = (net.connect(0, &net.nodes[1].address()), Note::new(1, 5000));
    assert_eq!(net.offer(near, &note), Sent::Done);
    net.iface(near).close(near.link);
    let far = net.accept(1);
    assert_eq!(net.closed(far), Status::ConnectionReset);
    net.expect(far, &[note]);
}

#[test]
fn skimmed_messages_keep_their_place_among_polled_ones() {
    let (mut net, near, far) = Net::pair(&shm());
    net.nodes[far.node].recorder.flow = Flow::Pause;
    let (mut skimmed, mut asked) = (0, 0);
    for round in 0..100 {
        let notes = net.fill(near, round * 37 % 1500);
        net.until(|net| {
            let mut taken = Vec::new();
            let mut take = |Message { id, word, bytes }: Message<'_>| {
                asked += 1;
                let bytes = bytes.to_vec();
                taken.extend((asked % 7 != 0).then_some(Note { id, word, bytes }));
                asked % 7 != 0
            };
            while net.iface(far).skim(far.link, &mut take) {
                skimmed += 1;
            }
            net.log(far).notes.extend(taken);
            net.log(far).notes.len() == notes.len()
        });
        assert!(net.log(far).notes == notes);
        net.log(far).forget();
        // An answer hands the sender a shuttle.
        if round % 3 == 0 {
            net.exchange(far, near, &[Note::new(round, 8)]);
        }
    }
    assert!(skimmed > 1000, "{skimmed}");
}

#[test]
fn the_doorbell_finds_any_of_a_thousand_idle_links_and_nothing_leaks() {
    in_own_process(&[], || {
        allow_descriptors(2100);
        let held = || {
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
            (descriptors, maps.matches("memfd:ferrux").count())
        };
        let mut net = Net::of(&shm(), 2);
        let before = held();
        let links: Vec<_> = (0..1000).map(|_| net.link()).collect();
        cool_down(&mut net);
        for (index, &(near, far)) in links.iter().enumerate() {
            assert_eq!(net.offer(near, &Note::new(index, 8)), Sent::Done);
            assert_eq!(net.nodes[1].progress_iface(), 1, "link {index}");
            net.expect(far, &[Note::new(index, 8)]);
        }
        for (near, far) in links {
            net.iface(near).close(near.link);
            net.closed(far);
        }
        assert_eq!(held(), before);
    });
}

#[test]
fn rings_share_a_budget_and_idle_ones_give_it_back() {
    let mut net = Net::of(&shm().with("SHM_RING_BUDGET", "64k"), 2);
    let links = [(); 4].map(|()| net.link());
    let capacity = |net: &mut Net, (near, _)| net.fill(near, 1000).len();
    let kibibytes = links.map(|link| capacity(&mut net, link));
    assert_eq!(kibibytes, [32, 32, 32, 16]);
    for (near, far) in links {
        net.until(|net| net.log(far).notes.len() >= 16);
        cool_down(&mut net);
        net.log(far).forget();
        net.exchange(near, far, &[Note::new(1, 8)]);
    }
    // The last ring is turned down once more, which starts the search for idle ones.
    let (near, far) = links[3];
    net.until(|net| {
        let notes = net.fill(near, 1000);
        net.expect(far, &notes);
        cool_down(net);
        notes.len() > 20
    });
    for (near, far) in links {
        net.exchange(near, far, &[Note::new(2, 100_000)]);
    }
}

#[test]
fn a_full_backlog_delays_a_link_and_blocks_nobody() {
    let mut net = Net::of(&shm(), 2);
    let address = net.nodes[1].address();
    // A connection keeps its place after it is closed.
    while knock(&address).is_ok() {}
    assert_eq!(knock(&address).unwrap_err(), Errno::AGAIN);
    let (near, note) = (net.connect(0, &address), Note::new(1, 8));
    assert_eq!(net.offer(near, &note), Sent::Busy);
    while net.offer(near, &note) == Sent::Busy {
        net.nodes[1].progress();
        net.nodes[0].sleep();
    }
    let far = net.accept(1);
    net.expect(far, &[note]);
}

#[test]
fn strangers_are_dropped_while_peers_carry_on() {
    let (mut net, near, far) = Net::pair(&shm());
    let address = net.nodes[1].address();
    let is_dropped = |socket: &OwnedFd| rustix::io::read(socket, &mut [0; 64]) == Ok(0);
    for len in [1, 24, 10_000] {
        let stranger = knock(&address).unwrap();
        rustix::io::write(&stranger, &vec![1; len]).unwrap();
        net.until(|_| is_dropped(&stranger));
    }
    let silent: Vec<_> = (0..257).map(|_| knock(&address).unwrap()).collect();
    net.until(|_| is_dropped(&silent[0]));
    assert!(net.nodes[1].recorder.accepted.is_empty());
    net.exchange(near, far, &[Note::new(1, 8)]);
    net.link();
}

#[test]
fn running_out_of_descriptors_leaves_the_worker_usable() {
    in_own_process(&[], || {
        let (mut net, near, far) = Net::pair(&shm());
        let address = net.nodes[1].address();
        let waiting = net.connect(0, &address);
        allow_descriptors(64);
        let hoard: Vec<File> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
        let error = net.try_connect(0, &address).unwrap_err();
        assert_eq!(error.status(), Status::ExceedsLimit, "{error}");
        cool_down(&mut net);
        net.exchange(near, far, &[Note::new(1, 8)]);

        drop(hoard);
        let accepted = net.accept(1);
        net.exchange(waiting, accepted, &[Note::new(2, 8)]);
    });
}

#[test]
fn a_bad_socket_directory_is_named() {
    let directory = Directory::new("bad");
    for name in ["missing".into(), "long".repeat(30)] {
        let path = directory.0.join(name);
        let subject = shm().with("SHM_SOCKET_DIR", path.to_str().unwrap());
        let error = Node::try_new(&subject).err().unwrap().to_string();
        assert!(error.contains("UCX_SHM_SOCKET_DIR"), "{error}");
    }
}

#[test]
#[ignore = "needs user namespaces"]
fn containers_that_share_only_a_directory_connect() {
    in_own_process(&["unshare", "--map-root-user"], || {
        let directory = Directory::new("containers");
        let contained = |subject: Subject| {
            // SAFETY: only a new descriptor table could harm other threads.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWIPC) }.unwrap();
            Node::new(&subject)
        };
        let nodes = [directory.subject(), shm(), directory.subject()]
            .map(contained)
            .into();
        let mut net = Net { nodes };
        let (near, far) = net.link();
        net.exchange(near, far, &[Note::new(1, 100_000)]);

        let error = net.try_connect(0, &net.nodes[1].address()).unwrap_err();
        assert_eq!(error.status(), Status::Unreachable);
        assert!(error.to_string().contains("UCX_SHM_SOCKET_DIR"), "{error}");
    });
}
