//! The direct transports, where a check needs the stand-in's counts or its faults.

use std::collections::HashMap;

use mlx5_tests::{counts, fail, lose};
use ucs::Status;
use uct::Sent;

use super::checks::{a_dropped_worker_is_unreachable, few_receive_buffers_serve_many_links};
use super::stand_in;
use conformance::harness::{BOTH_RIGHTS, Child, End, Net, Note, Subject, in_own_process};
use conformance::peers::{admit, join_parent};
use conformance::registered::{Rig, host};

/// Makes a test of each `fn name(&Subject)`, in a process of its own: counts and faults are the
/// whole process's.
macro_rules! on {
    ($($module:ident = $transport:literal: $($check:ident)+;)+) => {$(
        mod $module {$(
            #[test]
            #[ignore = "needs the headers of libibverbs-dev"]
            fn $check() {
                super::in_own_process(&[], || super::$check(&super::stand_in($transport)));
            }
        )+}
    )+};
}

on! {
    rc_stand_in = "rc_mlx5": rings_wrap_many_times short_messages_arrive_in_their_completions
        fetched_bytes_never_arrive_in_completions an_error_ends_its_link_alone
        a_dropped_worker_is_unreachable few_receive_buffers_serve_many_links;
    dc_stand_in = "dc_mlx5": rings_wrap_many_times short_messages_arrive_in_their_completions
        fetched_bytes_never_arrive_in_completions an_error_ends_its_link_alone
        a_dropped_worker_is_unreachable few_receive_buffers_serve_many_links
        a_thousand_links_share_eight_initiators a_greedy_link_yields_its_initiator
        unequal_packet_sizes_are_explained;
    ud_stand_in = "ud_mlx5": rings_wrap_many_times losses_and_errors_are_made_up_for
        a_dropped_worker_is_unreachable few_receive_buffers_serve_many_links;
}

fn notes(count: usize, longest: usize) -> Vec<Note> {
    let note = |seed: usize| Note::new(seed, seed * seed % 9973 % (longest + 1));
    (0..count).map(note).collect()
}

/// Every queue goes round many times, and past the 16 bits of its counter.
fn rings_wrap_many_times(subject: &Subject) {
    let subject = subject.clone().with("DC_MLX5_NUM_DCI", "1");
    let (mut net, near, far) = Net::pair(&subject);
    let notes = notes(1000, 300);
    (0..70).for_each(|_| net.exchange(near, far, &notes));
    assert!(
        counts().wraps > 100 && counts().failures == 0,
        "{:?}",
        counts()
    );
}

fn short_messages_arrive_in_their_completions(subject: &Subject) {
    const HEADER: usize = 12;
    for (most, expected) in [("64", [21, 32]), ("32", [21, 0]), ("0", [0, 0])] {
        let subject = subject
            .clone()
            .with("RC_MLX5_RX_INLINE", most)
            .with("DC_MLX5_RX_INLINE", most);
        let (mut net, near, far) = Net::pair(&subject);
        let counters = |net: &mut Net| {
            let mut values = HashMap::new();
            net.iface(far)
                .count(&mut |name, value| _ = values.insert(name, value));
            [values["rx_inl_32"], values["rx_inl_64"]]
        };
        net.idle();
        let before = counters(&mut net);
        let notes: Vec<_> = (HEADER..=70)
            .map(|len| Note::new(len, len - HEADER))
            .collect();
        net.exchange(near, far, &notes);
        let after = counters(&mut net);
        assert_eq!([0, 1].map(|at| after[at] - before[at]), expected, "{most}");
    }
}

/// The processor would have to copy them from there, and their buffer may be on a GPU.
fn fetched_bytes_never_arrive_in_completions(subject: &Subject) {
    let mut rig = Rig::new(subject);
    let mut remote = host(1, 64);
    let key = remote.expose(&*rig.net.nodes[1].domain, BOTH_RIGHTS);
    rig.net.idle();
    let scattered = || counts().inline_32 + counts().inline_64;
    let before = scattered();
    for len in [8, 32, 64] {
        let local = host(2, len);
        assert_eq!(rig.get(&local, remote.address(), &key), Ok(()));
        assert_eq!(local.contents(), remote.contents()[..len]);
    }
    assert_eq!(scattered(), before);
}

fn an_error_ends_its_link_alone(subject: &Subject) {
    // With one initiator, every link needs the one that has failed.
    let subject = subject.clone().with("DC_MLX5_NUM_DCI", "1");
    let (mut net, spared, neighbour) =
        Net::pair(&subject.clone().with("RC_KEEPALIVE_INTERVAL", "inf"));
    let notes = notes(40, 9000);
    for (nth, (syndrome, status)) in (1..).zip([
        (0x01, Status::Protocol),
        (0x02, Status::Io),
        (0x04, Status::AccessDenied),
        (0x12, Status::Protocol),
        (0x13, Status::InvalidKey),
        (0x15, Status::PeerTimeout),
        (0x16, Status::PeerTimeout),
        (0x7f, Status::Io),
    ]) {
        let (near, far) = net.link();
        net.idle();
        fail(nth as u64, syndrome);
        for note in &notes[..10] {
            assert_ne!(net.offer(near, note), Sent::Busy);
        }
        assert_eq!(net.closed(near), status, "{syndrome:#x}");
        net.expect(far, &notes[..nth - 1]);
        net.exchange(spared, neighbour, &notes);
        net.exchange(neighbour, spared, &notes);
    }
}

/// The target goes on answering, so only the beacon shows that a link's other end has gone.
#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn dc_stand_in_a_link_that_failed_at_one_end_fails_at_the_other() {
    let mut rig = Rig::new(&stand_in("dc_mlx5"));
    let mut remote = host(1, 8);
    let key = remote.expose(&*rig.net.nodes[1].domain, BOTH_RIGHTS);
    assert_eq!(
        rig.get(&host(0, 9), remote.address(), &key),
        Err(Status::InvalidKey)
    );
    // A new link takes over the beacon's word.
    rig.net.closed(rig.near);
    let (near, far) = rig.net.link();
    assert_eq!(rig.net.closed(rig.far), Status::ConnectionReset);
    rig.net.exchange(near, far, &notes(3, 100));
}

#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn dc_stand_in_the_only_initiator_outlives_a_killed_peer() {
    let subject = stand_in("dc_mlx5").with("DC_MLX5_NUM_DCI", "1");
    let mut child = Child::spawn(|parent| {
        let (mut net, end) = join_parent(&subject, parent);
        net.send(end, &Note::new(0, 0));
        net.closed(end);
    });
    let (mut net, near, far) = Net::pair(&subject);
    let doomed = admit(&mut net, &mut child);
    net.expect(doomed, &[Note::new(0, 0)]);
    drop(child);
    for note in notes(200, 9000) {
        let _ = net.iface(doomed).send_short(doomed.link, 0, 0, &[]);
        net.exchange(far, near, &[note]);
    }
    assert_eq!(net.closed(doomed), Status::PeerTimeout);
    net.exchange(far, near, &notes(200, 9000));
}

fn a_thousand_links_share_eight_initiators(subject: &Subject) {
    const LINKS: usize = 1000;
    const EACH: usize = 20;
    let mut net = Net::of(&subject.clone().with("DC_MLX5_NUM_DCI", "8"), 2);
    let (address, before) = (net.nodes[1].address(), counts());
    let links: Vec<End> = (0..LINKS).map(|_| net.connect(0, &address)).collect();

    let note = |link: usize, turn: usize| Note::new(link * EACH + turn, (link + turn * 97) % 400);
    let mut sent = [0; LINKS];
    net.until(|net| {
        for (index, (&link, sent)) in links.iter().zip(&mut sent).enumerate() {
            // Short bursts, so that a link's messages go through many initiators.
            for _ in 0..3.min(EACH - *sent) {
                *sent += usize::from(net.offer(link, &note(index, *sent)) != Sent::Busy);
            }
        }
        sent.iter().all(|&count| count == EACH)
    });
    let mut arrived = [false; LINKS];
    for _ in 0..LINKS {
        let far = net.accept(1);
        net.until(|net| net.log(far).has(1));
        let index = !(net.log(far).notes[0].word >> 32) as u32 as usize / EACH;
        net.expect(
            far,
            &Vec::from_iter((0..EACH).map(|turn| note(index, turn))),
        );
        arrived[index] = true;
    }
    assert_eq!(arrived, [true; LINKS]);
    // Each worker has its initiators, its target and the datagram pair of its handshakes.
    assert_eq!([before.queue_pairs, counts().queue_pairs], [2 * (8 + 2); 2]);
    assert_eq!(counts().initiators_made, before.initiators_made);
}

fn a_greedy_link_yields_its_initiator(subject: &Subject) {
    let subject = subject
        .clone()
        .with("DC_MLX5_NUM_DCI", "1")
        .with("DC_MLX5_QUOTA", "4");
    let (mut net, greedy, _) = Net::pair(&subject.with("RC_KEEPALIVE_INTERVAL", "inf"));
    let (modest, far) = net.link();
    let note = Note::new(1, 8);
    for _ in 0..20 {
        net.send(greedy, &note);
        // Nothing has polled, so the greedy link still holds the initiator.
        assert_eq!(net.offer(modest, &note), Sent::Busy);
        let mut overtaking = 0;
        net.until(|net| {
            while net.offer(greedy, &note) != Sent::Busy {
                overtaking += 1;
            }
            net.offer(modest, &note) != Sent::Busy
        });
        assert!(overtaking < 4, "{overtaking}");
    }
    net.expect(far, &vec![note; 20]);
}

fn unequal_packet_sizes_are_explained(subject: &Subject) {
    let address = Net::of(&subject.clone().with("IB_PATH_MTU", "1024"), 1).nodes[0].address();
    let why = Net::of(subject, 1).try_connect(0, &address).unwrap_err();
    assert_eq!(why.status(), Status::Unreachable);
    assert!(why.to_string().contains("UCX_IB_PATH_MTU"), "{why}");
}

fn losses_and_errors_are_made_up_for(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    lose(10);
    for nth in 1..=10 {
        fail(7 * nth, 0x04);
        net.exchange(near, far, &notes(100, 9000));
        net.exchange(far, near, &notes(10, 9000));
    }
    assert_eq!(counts().failures, 10);
}

#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn stand_in_a_host_without_write_combining_rings_plain_doorbells() {
    in_own_process(&["STAND_IN_NO_WRITE_COMBINING=y"], || {
        for name in ["rc_mlx5", "dc_mlx5", "ud_mlx5"] {
            let (mut net, near, far) = Net::pair(&stand_in(name));
            net.exchange(near, far, &notes(300, 9000));
        }
        assert_eq!(counts().failures, 0);
    });
}
