//! The process around the transport: its descriptors, signals and children.

// Calls `fork` and `signal`.
#![allow(unsafe_code)]

use std::fs::File;
use std::iter;
use std::time::Duration;

use rustix::process::{Pid, Resource, WaitOptions, getrlimit, setrlimit, waitpid};
use ucs::Status;

use super::tcp;
use conformance::harness::{End, Net, Note, in_own_process, until};

fn allow_descriptors(count: u64) {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = Some(count);
    setrlimit(Resource::Nofile, limit).expect("the hard limit on descriptors is high enough");
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn running_out_of_descriptors_leaves_the_worker_usable() {
    in_own_process(&[], || {
        let (mut net, near, far) = Net::pair(&tcp());
        let address = net.nodes[1].address();
        let waiting = net.connect(0, &address);
        allow_descriptors(64);
        let hoard: Vec<File> = iter::from_fn(|| File::open("/dev/null").ok()).collect();

        let error = net.try_connect(0, &address).unwrap_err();
        assert_eq!(error.status(), Status::ExceedsLimit);
        net.exchange(near, far, &[Note::new(1, 8)]);
        // The connection that cannot be accepted lets the worker sleep.
        let server = &mut net.nodes[1];
        until(|| {
            server.progress();
            server.worker.arm(None) && !server.wakes_within(Duration::from_millis(2))
        });

        drop(hoard);
        let accepted = net.accept(1);
        net.exchange(waiting, accepted, &[Note::new(2, 8)]);
    });
}

#[test]
fn five_thousand_links_work_and_leave_no_descriptor_behind() {
    in_own_process(&[], || {
        allow_descriptors(10_200);
        let mut net = Net::of(&tcp(), 2);
        let (address, before) = (net.nodes[1].address(), open_descriptors());
        let mut ends: Vec<End> = Vec::new();
        for _ in 0..5 {
            ends.extend((0..1000).map(|_| net.connect(0, &address)));
            net.until(|net| net.nodes[1].recorder.accepted.len() == ends.len());
        }
        for &end in &ends {
            net.send(end, &Note::new(7, 100));
        }
        for end in ends {
            net.iface(end).close(end.link);
        }
        for _ in 0..5000 {
            let far = net.accept(1);
            net.closed(far);
            net.expect(far, &[Note::new(7, 100)]);
        }
        net.until(|_| open_descriptors() == before);
    });
}

#[test]
fn writing_to_a_dead_peer_raises_no_signal_and_keeps_its_last_words() {
    in_own_process(&[], || {
        // SAFETY: restores the default action, which the Rust runtime has changed.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        for len in [8, 100_000] {
            let (mut net, near, far) = Net::pair(&tcp());
            let last_words = Note::new(1, 8);
            net.send(far, &last_words);
            net.nodes.pop();
            let payload = vec![0; len];
            until(|| {
                // Arming ends a round of sends without reading anything.
                net.nodes[0].worker.arm(None);
                net.iface(near)
                    .send(near.link, 0, 0, &[], &payload)
                    .is_err()
            });
            assert_eq!(net.closed(near), Status::ConnectionReset);
            net.expect(near, &[last_words]);
        }
    });
}

#[test]
fn a_forked_child_that_drops_the_worker_leaves_the_parent_unharmed() {
    in_own_process(&[], || {
        let (mut net, near, far) = Net::pair(&tcp());
        net.idle();
        // SAFETY: the only other thread is waiting for this one, and holds no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop(net);
            // SAFETY: ends the copy at once.
            unsafe { libc::_exit(0) };
        }
        waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap();
        net.exchange(near, far, &[Note::new(1, 8)]);
        net.link();
    });
}
