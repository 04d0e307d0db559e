//! Tagged messages, active messages and streams, between all kinds of memory.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use gpu_tests::{Memory, Origin, counts, current_context};
use ucp::{Delivery, Status};

use crate::process::pair;
use crate::rig::pattern;
use crate::side::{KINDS, Side, holding, pairs_of_kinds};

/// Around the transports' whole messages, the kernel's shares and the stages.
const SIZES: [usize; 9] = [
    0,
    1,
    4096,
    8449,
    16897,
    70_001,
    1 << 20,
    (1 << 20) + 1,
    4_500_000,
];
const ROOM: usize = 4_500_064;
const MARGIN: u8 = 0xa5;

on_every_route!(
    tags_cross_between_all_kinds,
    a_burst_arrives_in_order,
    scattered_buffers_cross,
    a_long_message_is_truncated,
    active_messages_cross_between_all_kinds,
    streams_cross_between_all_kinds,
);
on_every_route!(
    #[ignore = "needs a GPU with 16 GiB free"]
    a_message_beyond_4_gib_crosses
);

/// Checks `len` bytes at offset 3, and their margins.
#[track_caller]
fn assert_received(side: &Side, target: &Memory, len: usize, what: impl std::fmt::Debug) {
    let expected = [
        &[MARGIN; 3],
        &pattern(side.theirs, len + 1)[1..],
        &[MARGIN; 3],
    ]
    .concat();
    assert!(target.read(0, len + 6) == expected, "{len} bytes, {what:?}");
}

fn for_each_case(side: &Side, mut case: impl FnMut(&Arc<Memory>, &Arc<Memory>, usize)) {
    for (from, to) in pairs_of_kinds() {
        let source = holding(from, &pattern(side.ours, ROOM));
        let target = Arc::new(Memory::new(to, ROOM));
        for len in SIZES {
            target.write(0, &vec![MARGIN; len + 6]);
            case(&source, &target, len);
            assert_received(side, &target, len, (from, to));
        }
    }
    assert_eq!(current_context(), 0);
}

fn exchange_tags(side: &Side, unexpected: bool) {
    for_each_case(side, |source, target, len| {
        let send = || side.endpoint.send(7, side.part(source, 1, len)).start();
        let recv = || side.worker.recv(7, side.part(target, 3, len + 3)).start();
        let (sending, receiving) = if unexpected {
            let sending = send();
            side.until(|| side.worker.probe(7).now().is_some());
            (sending, recv())
        } else {
            let receiving = recv();
            side.barrier();
            (send(), receiving)
        };
        assert_eq!(side.finish(receiving).unwrap().len, len);
        side.finish(sending).unwrap();
    });
}

pub fn tags_cross_between_all_kinds(side: &Side) {
    exchange_tags(side, false);
    exchange_tags(side, true);
}

#[test]
fn tags_cross_eagerly() {
    Side::between_processes(&[("RNDV_THRESH", "inf")], tags_cross_between_all_kinds);
}

#[test]
fn tags_cross_by_rendezvous() {
    Side::between_processes(&[("RNDV_THRESH", "0")], tags_cross_between_all_kinds);
}

#[test]
fn tags_cross_by_rendezvous_over_tcp() {
    let settings = [("TLS", "tcp,cuda"), ("RNDV_THRESH", "0")];
    Side::between_processes(&settings, tags_cross_between_all_kinds);
}

fn burst(side: &Side, count: usize) {
    const LEN: usize = 1000;
    let source = holding(Origin::Device, &pattern(side.ours, count * LEN));
    let target = Arc::new(Memory::new(Origin::Device, count * LEN));
    let mut requests = Vec::new();
    for at in (0..count * LEN).step_by(LEN) {
        requests.push(side.worker.recv(1, side.part(&target, at, LEN)).start());
        requests.push(side.endpoint.send(1, side.part(&source, at, LEN)).start());
    }
    for request in requests {
        side.finish(request).unwrap();
    }
    assert!(target.to_vec() == pattern(side.theirs, count * LEN));
}

fn a_burst_arrives_in_order(side: &Side) {
    burst(side, 700);
}

#[test]
fn one_of_two_processes_on_a_gpu_issues_every_copy() {
    Side::between_processes(&[], |side| {
        side.finish(side.endpoint.flush().start()).unwrap();
        for count in [1, 10, 700] {
            burst(side, count);
        }
        if let Some(counts) = counts() {
            let idle = counts.copies + counts.launches == 0;
            assert_eq!(
                side.exchange(&[idle.into()]),
                [u8::from(!idle)],
                "{counts:?}"
            );
        }
    });
}

fn scattered_buffers_cross(side: &Side) {
    const LEN: usize = 1_300_000;
    for (from, to) in pairs_of_kinds() {
        let source = holding(from, &pattern(side.ours, LEN + 1));
        let target = holding(to, &vec![MARGIN; LEN + 6]);
        let pieces = |memory, start, cuts: [usize; 4]| {
            [0, 1, 2].map(|at| side.part(memory, start + cuts[at], cuts[at + 1] - cuts[at]))
        };
        let receiving = side
            .worker
            .recv(2, pieces(&target, 3, [0, 70_000, 70_000, LEN]));
        let receiving = receiving.start();
        let sending = side
            .endpoint
            .send(2, pieces(&source, 1, [0, 5, 1_200_000, LEN]));
        side.finish(sending.start()).unwrap();
        side.finish(receiving).unwrap();
        assert_received(side, &target, LEN, (from, to));
    }
}

fn a_long_message_is_truncated(side: &Side) {
    for (origin, len) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, 100), (kind, 3 << 20)])
    {
        let source = holding(origin, &pattern(side.ours, len));
        let target = holding(Origin::Device, &vec![MARGIN; len]);
        let receiving = side.worker.recv(3, side.part(&target, 0, len - 1)).start();
        let sending = side.endpoint.send(3, side.part(&source, 0, len)).start();
        assert_eq!(
            side.finish(receiving).unwrap_err().status,
            Status::Truncated
        );
        side.finish(sending).unwrap();
        assert_eq!(target.read(len - 1, 1), [MARGIN]);
    }
}

fn active_messages_cross_between_all_kinds(side: &Side) {
    let inbox = Rc::new(RefCell::new(Vec::new()));
    let kept = Rc::clone(&inbox);
    side.worker
        .on_active(1, move |_, message| kept.borrow_mut().push(message));
    side.barrier();
    for delivery in [Delivery::Auto, Delivery::Eager, Delivery::Rendezvous] {
        for_each_case(side, |source, target, len| {
            let payload = side.part(source, 1, len);
            let sending = side
                .endpoint
                .send_active_as(1, b"header", payload, delivery)
                .start();
            side.until(|| !inbox.borrow().is_empty());
            let message = inbox.borrow_mut().remove(0);
            assert_eq!(
                (message.header(), message.payload_len()),
                (&b"header"[..], len)
            );
            side.finish(message.recv(side.part(target, 3, len)).start())
                .unwrap();
            side.finish(sending).unwrap();
        });
    }
}

fn streams_cross_between_all_kinds(side: &Side) {
    for_each_case(side, |source, target, len| {
        let sending = side.endpoint.stream_send(side.part(source, 1, len)).start();
        for (at, len) in [(0, len / 3), (len / 3, len - len / 3)] {
            let receiving = side
                .endpoint
                .stream_recv_exact(side.part(target, 3 + at, len));
            assert_eq!(side.finish(receiving.start()).unwrap().len, len);
        }
        side.finish(sending).unwrap();
    });
}

fn a_message_beyond_4_gib_crosses(side: &Side) {
    const LEN: usize = (4 << 30) + 4099;
    // Not a divisor of 4 GiB, so an offset that has wrapped shows.
    const STRIDE: usize = 50_000_017;
    let strides = || {
        (0..LEN)
            .step_by(STRIDE)
            .map(|at| (at, STRIDE.min(LEN - at)))
    };
    let (host, device) = (Origin::Host, Origin::Device);
    for (round, (from, to)) in [(device, device), (device, host), (host, device)]
        .into_iter()
        .enumerate()
    {
        let [source, target] = [from, to].map(|origin| Arc::new(Memory::new(origin, LEN)));
        let [ours, theirs] = [side.ours, side.theirs].map(|seed| pattern(seed + 2 * round, STRIDE));
        strides().for_each(|(at, len)| source.write(at, &ours[..len]));
        let receiving = side.worker.recv(4, side.part(&target, 0, LEN)).start();
        side.finish(side.endpoint.send(4, side.part(&source, 0, LEN)).start())
            .unwrap();
        assert_eq!(side.finish(receiving).unwrap().len, LEN);
        side.barrier();
        assert!(strides().all(|(at, len)| target.read(at, len) == theirs[..len]));
    }
}

#[test]
fn a_peer_that_leaves_ends_its_requests_and_its_mappings() {
    pair(|peer| {
        let side = Side::new(&[], Some(peer));
        side.finish(side.endpoint.flush().start()).unwrap();
        // With host memory at one end, the other one does the mapping.
        let origin = if peer.first {
            Origin::Host
        } else {
            Origin::Device
        };
        let memory = holding(origin, &[1; 1 << 20]);
        if !peer.first {
            side.finish(
                side.endpoint
                    .send(5, side.part(&memory, 0, 1 << 20))
                    .start(),
            )
            .unwrap();
            return side.barrier();
        }
        side.finish(side.worker.recv(5, side.part(&memory, 0, 1 << 20)).start())
            .unwrap();
        assert!(counts().is_none_or(|counts| counts.mapped == 1));
        let unwanted = holding(Origin::Device, &[2; 1000]);
        let sending = side
            .endpoint
            .send_sync(6, side.part(&unwanted, 0, 1000))
            .start();
        side.barrier();
        assert_eq!(
            side.finish(sending).unwrap_err().status,
            Status::ConnectionReset
        );
        side.until(|| counts().is_none_or(|counts| counts.mapped == 0));
    });
}

#[test]
fn a_process_without_a_driver_talks_to_device_memory() {
    pair(|peer| {
        let missing = [(gpu_tests::LIBRARY_SETTING, "/no/libcuda.so")];
        let side = Side::new(if peer.first { &missing } else { &[] }, Some(peer));
        let bytes = pattern(0, 3 << 20);
        if peer.first {
            side.finish(side.endpoint.send(8, bytes.clone()).start())
                .unwrap();
            let echo = side.finish(side.worker.recv(8, vec![0; bytes.len()]).start());
            assert!(echo.unwrap().bytes() == bytes);
        } else {
            let memory = Arc::new(Memory::new(Origin::Device, bytes.len()));
            let whole = || side.part(&memory, 0, bytes.len());
            side.finish(side.worker.recv(8, whole()).start()).unwrap();
            side.finish(side.endpoint.send(8, whole()).start()).unwrap();
        }
        side.barrier();
    });
}

#[test]
fn a_canceled_send_arrives_whole_or_not_at_all() {
    Side::between_processes(&[], |side| {
        const LEN: usize = 100_000;
        let target = holding(Origin::Device, &[0; LEN]);
        let source = holding(Origin::Device, &[0; LEN]);
        for polls in 0..40 {
            source.write(0, &[polls + 1; LEN]);
            let tag = u64::from(polls);
            let receiving = side.worker.recv(tag, side.part(&target, 0, LEN)).start();
            side.barrier();
            let sending = side.endpoint.send(tag, side.part(&source, 0, LEN)).start();
            (0..polls).for_each(|_| _ = side.worker.progress());
            sending.cancel();
            let sent = side.finish(sending).is_ok();
            source.write(0, &[0xff; LEN]);
            if side.exchange(&[sent.into()]) == [1] {
                side.finish(receiving).unwrap();
                assert!(target.to_vec() == [polls + 1; LEN]);
            } else {
                receiving.cancel();
                assert_eq!(side.finish(receiving).unwrap_err().status, Status::Canceled);
            }
        }
    });
}
