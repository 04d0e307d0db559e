//! What network cards do without the peer's worker, and what happens when they cannot.

use std::sync::atomic::Ordering::SeqCst;
use std::{ptr, slice, thread};

use ucp::{Access, Atomic, Status, Worker};

use crate::harness::*;
use crate::rails::carried;

on_routes!([
    #[ignore = "needs the headers of libibverbs-dev"] stand_in_rc = Rc(StandIn),
    #[ignore = "needs the headers of libibverbs-dev"] stand_in_mlx5_rc = RcMlx5,
    #[ignore = "needs the headers of libibverbs-dev"] stand_in_mlx5_dc = DcMlx5,
    #[ignore = "needs the RDMA guest"] guest_rc = Rc(Guest)
]
    a_receiver_reads_while_the_sender_does_nothing,
    a_withdrawn_buffer_is_never_believed,
    a_buffer_that_was_mapped_again_sends_its_new_bytes,
    accesses_need_no_progress_at_the_target,
    a_stale_key_harms_no_other_access,
    a_card_does_every_atomic,
    );
on_routes!([
    #[ignore = "needs the headers of libibverbs-dev"] stand_in_rc = Rc(StandIn),
    #[ignore = "needs the RDMA guest"] guest_rc = Rc(Guest)
]
    one_card_serves_local_and_remote_atomics,
    datagrams_carry_the_messages_of_many_peers,
);
on_routes!([#[ignore = "needs the headers of libibverbs-dev"] stand_in_rails = Rails(StandIn)]
    a_repeated_send_registers_nothing,
    a_transfer_outlives_its_rail,
    a_canceled_access_ends_with_its_rail,
    what_cannot_be_locked_is_copied,
);

const LEN: usize = 1 << 20;
const RETRY_EXCEEDED: u8 = 0x15;
const ON_CARD: (&str, &str) = ("ATOMIC_MODE", "device");
const ZERO_COPY: Settings = &[("RNDV_THRESH", "64k"), ("RNDV_SCHEME", "get_zcopy")];

fn a_receiver_reads_while_the_sender_does_nothing(route: Route) {
    let pair = Pair::new(route);
    let send = pair.ab.send(1, pattern(1, LEN)).start();
    pair.until(|| pair.b.probe(1).now().is_some());
    let got = pair.b.recv(1, vec![0; LEN]).start().wait().unwrap();
    assert_same(got.bytes(), &pattern(1, LEN));
    assert_eq!(carried(&pair.ba), [LEN]);
    pair.finish(send).unwrap();
}

fn a_withdrawn_buffer_is_never_believed(route: Route) {
    let pair = Pair::new(route);
    // The receive below starts to read before it can hear of the cancel.
    pair.exchange(LEN);
    let send = pair.ab.send(1, pattern(1, LEN)).start();
    pair.until(|| pair.b.probe(1).now().is_some());
    send.cancel();
    let mut buffer: Vec<u8> = send.wait().unwrap_err().buffer;
    buffer.fill(0xee);
    let receive = pair.b.recv(1, vec![0; LEN]).start();
    assert_eq!(carried(&pair.ba), [2 * LEN]);
    pair.ab.send(1, "next").start().detach();
    assert_eq!(pair.finish(receive).unwrap().bytes(), b"next");
}

#[allow(unsafe_code)]
fn a_buffer_that_was_mapped_again_sends_its_new_bytes(route: Route) {
    let map = |at: *mut u8, fixed: i32| {
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | fixed;
        // SAFETY: it replaces only pages of this test. No wrapper in libc sees the call.
        let pages = unsafe { libc::syscall(libc::SYS_mmap, at, LEN, rights, flags, -1, 0_usize) };
        assert!(pages > 0);
        // SAFETY: the pages are ours, and no earlier slice of them is used again.
        unsafe { slice::from_raw_parts_mut(pages as *mut u8, LEN) }
    };
    for watched in ["y", "n"] {
        let pair = Pair::multi(
            route,
            &[ZERO_COPY, &[("RCACHE_USERFAULTFD", watched)]].concat(),
        );
        let (mut source, mut target) = (map(ptr::null_mut(), 0), map(ptr::null_mut(), 0));
        for round in 0..4 {
            source.copy_from_slice(&pattern(round, LEN));
            pair.duet(
                || _ = pair.ab.send(1, &*source).blocking().unwrap(),
                || _ = pair.b.recv(1, &mut *target).blocking().unwrap(),
            );
            assert_same(target, &pattern(round, LEN));
            source = map(source.as_mut_ptr(), libc::MAP_FIXED);
            target = map(target.as_mut_ptr(), libc::MAP_FIXED);
        }
        assert!(pair.ba.explain().contains(&format!("carried {}", 4 * LEN)));
    }
}

fn accesses_need_no_progress_at_the_target(route: Route) {
    let pair = Pair::with(route, &[ON_CARD]);
    for mapped in [false, true] {
        let (target, key) = pair.target(mapped, LEN + 8, Access::ReadWrite);
        for (count, len) in (0..).zip([1, 200, 5000, LEN]) {
            pair.ab.put(pattern(count, len), &key, 8).start().detach();
            pair.a.fence();
            pair.ab.atomic(Atomic::Add(1_u64), &key, 0).start().detach();
            pair.ab.flush().timeout(PATIENCE).blocking().unwrap();
            assert_eq!(target.region.word(0).unwrap().load(SeqCst), count + 1);
            let got = pair.ab.get(vec![0; len], &key, 8).timeout(PATIENCE).start();
            assert_same(&got.wait().unwrap().buffer, &pattern(count, len));
        }
    }
}

fn a_stale_key_harms_no_other_access(route: Route) {
    let pair = Pair::new(route);
    let (region, good) = pair.region(LEN, Access::ReadWrite);
    for round in 0..3 {
        let (gone, stale) = pair.target(true, 4096, Access::ReadWrite);
        let Target {
            region: old,
            backing,
        } = gone;
        drop(old);
        let refused = pair.ab.put(vec![1; 4096], &stale, 0).start();
        let behind = pair.ab.put(pattern(round, LEN), &good, 0).start();
        let flush = pair.ab.flush().start();
        assert_eq!(status(pair.finish(refused)), Err(Status::InvalidKey));
        pair.finish(flush).unwrap();
        assert_same(&contents(&region), &pattern(round, LEN));
        pair.finish(behind).unwrap();
        assert!(backing.iter().all(|&word| word == 0));
        // The card is back in use.
        let got = pair
            .ab
            .get(vec![0; LEN], &good, 0)
            .timeout(PATIENCE)
            .start();
        assert_same(&got.wait().unwrap().buffer, &pattern(round, LEN));
    }
}

fn a_card_does_every_atomic(route: Route) {
    crate::rma::check_every_atomic(&Pair::with(route, &[ON_CARD]));
}

fn one_card_serves_local_and_remote_atomics(route: Route) {
    const EACH: u32 = 100;
    let worker =
        |transports| Worker::multi(&route.context(&[ON_CARD, ("TLS", transports)])).unwrap();
    let owner = worker("posix,rc_verbs");
    let target = Target::new(owner.context(), false, 8, Access::ReadWrite);
    let (address, packed) = (owner.address(), target.region.key());
    let add = |worker: &Worker<ucp::Multi>, count| {
        let endpoint = worker.connect(&address).unwrap();
        let key = endpoint.unpack_key(&packed).unwrap();
        let add = |_| {
            endpoint
                .atomic_fetch(Atomic::Add(1_u32), &key, 4)
                .start()
                .wait()
        };
        let values = (0..count).map(add).map(|it| it.map(|done| done.value));
        values
            .collect::<Result<Vec<_>, _>>()
            .map_err(|failed| failed.status)
    };
    let workers = ["posix,rc_verbs", "rc_verbs", "rc_verbs"].map(worker);
    let mut values: Vec<_> = thread::scope(|scope| {
        let adders = workers.each_ref().map(|it| scope.spawn(|| add(it, EACH)));
        adders
            .into_iter()
            .flat_map(|it| it.join().unwrap().unwrap())
            .collect()
    });
    values.sort_unstable();
    assert!(values.into_iter().eq(0..3 * u64::from(EACH)));
    assert_eq!(add(&worker("posix"), 1), Err(Status::Unsupported));
}

fn datagrams_carry_the_messages_of_many_peers(route: Route) {
    for (peers, lane) in [
        ("auto", "rc_verbs"),
        ("256", "rc_verbs"),
        ("257", "ud_verbs"),
    ] {
        let pair = Pair::with(route, &[("TLS", "rc_verbs,ud_verbs"), ("NUM_EPS", peers)]);
        assert_eq!(pair.ab.transports(), [lane, "rc_verbs"]);
        pair.exchange(LEN);
        assert_eq!(carried(&pair.ba), [LEN]);
    }
}

fn a_repeated_send_registers_nothing(route: Route) {
    alone(|| {
        // Regions stay registered even where nothing reports unmapped memory.
        let pair = Pair::with(route, &[ZERO_COPY, &[("RCACHE_USERFAULTFD", "n")]].concat());
        let regions = [&pair.a, &pair.b]
            .map(|it| Target::new(it.context(), false, LEN, Access::ReadWrite).region);
        let exchange = || {
            let send = pair.ab.send(1, regions[0].slice(..).unwrap()).start();
            pair.finish(pair.b.recv(1, regions[1].slice(..).unwrap()).start())
                .unwrap();
            pair.finish(send).unwrap();
        };
        until(|| (exchange(), !carried(&pair.ba).contains(&0)).1);
        // On a busy host, setting the rails up can still register memory after that.
        pair.settle();
        let before = mlx5_tests::counts().regions;
        (0..20).for_each(|_| exchange());
        assert_eq!(mlx5_tests::counts().regions, before);
        pair.exchange(LEN);
        assert!(mlx5_tests::counts().regions >= before + 4);
    });
}

fn what_cannot_be_locked_is_copied(route: Route) {
    alone(|| {
        let one_rail = [ZERO_COPY, &[("MAX_RNDV_RAILS", "1")]].concat();
        let pair = Pair::with(route, &one_rail);
        let strict = Pair::with(route, &[&one_rail[..], &[("FALLBACK", "error")]].concat());
        // Messages get their buffers while there is room.
        pair.ab.stream_send(vec![0; 4 * LEN]).start().detach();
        pair.finish(pair.ba.stream_recv_exact(vec![0; 4 * LEN]).start())
            .unwrap();
        mlx5_tests::limit_locking(3 * LEN);
        let zero_copy = || carried(&pair.ba).iter().sum::<usize>();

        // Idle registrations give way to new buffers.
        let buffers: Vec<_> = (0..6)
            .map(|seed| (pattern(seed, LEN), vec![0; LEN]))
            .collect();
        let mut kept = Vec::new();
        for (source, target) in buffers {
            let send = pair.ab.send(1, source).start();
            let got = pair.finish(pair.b.recv(1, target).start()).unwrap();
            kept.push([got.buffer, pair.finish(send).unwrap().buffer]);
        }
        assert!(kept.iter().all(|[got, sent]| got == sent));
        assert_eq!(zero_copy(), 6 * LEN);

        // First the receiver has no room, then neither end has.
        pair.exchange(2 * LEN);
        pair.exchange(4 * LEN);
        assert_eq!(zero_copy(), 6 * LEN);
        let (region, key) = pair.region(4 * LEN, Access::ReadWrite);
        pair.finish(pair.ab.put(pattern(1, LEN), &key, 0).start())
            .unwrap();
        pair.finish(pair.ab.flush().start()).unwrap();
        assert_same(&contents(&region)[..LEN], &pattern(1, LEN));

        let refused = strict.ab.send(1, vec![0; 4 * LEN]).start();
        assert_eq!(status(strict.finish(refused)), Err(Status::Unreachable));
        let text = strict.ab.explain();
        assert!(
            text.contains("4096 KiB") && text.contains("ulimit -l"),
            "{text}"
        );
    });
}

fn a_transfer_outlives_its_rail(route: Route) {
    alone(|| {
        let pair = Pair::new(route);
        until(|| (pair.exchange(LEN), !carried(&pair.ba).contains(&0)).1);
        for lost in 1..=2 {
            let send = pair.ab.send(1, pattern(1, LEN)).start();
            pair.until(|| pair.b.probe(1).now().is_some());
            pair.settle();
            mlx5_tests::fail(1, RETRY_EXCEEDED);
            let got = pair.finish(pair.b.recv(1, vec![0; LEN]).start()).unwrap();
            assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
            assert_eq!(pair.ba.explain().matches("lost: ").count(), lost);
            pair.exchange(LEN);
        }
        assert!(!pair.ba.explain().contains("zero-copy"));
    });
}

fn a_canceled_access_ends_with_its_rail(route: Route) {
    alone(|| {
        let pair = Pair::new(route);
        let (_target, key) = pair.target(true, LEN, Access::Read);
        let get = || pair.ab.get(vec![0; LEN], &key, 0).start();
        until(|| (pair.finish(get()).unwrap(), !carried(&pair.ab).contains(&0)).1);
        pair.settle();
        mlx5_tests::fail(1, RETRY_EXCEEDED);
        let request = get();
        request.cancel();
        // The target makes no progress, so it could not do the get in the card's place.
        until(|| (pair.a.progress(), request.is_done()).1);
        assert_eq!(status(request.wait()), Err(Status::Canceled));
    });
}
