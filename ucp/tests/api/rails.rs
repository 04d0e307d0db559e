//! Large transfers that are striped over several devices or sockets.

use fastrand::Rng;
use ucp::{Access, Endpoint, Status};

use crate::harness::*;

on_routes!([
    tcp6 = Tcp6,
    #[ignore = "needs the headers of libibverbs-dev"] stand_in_rails = Rails(StandIn),
    #[ignore = "needs the RDMA guest"] guest_rails = Rails(Guest)
]
    both_rails_carry_a_large_message,
    both_rails_carry_datagrams_or_sockets,
    one_rail_is_used_if_the_settings_say_so,
    striped_sends_arrive_whole_or_not_at_all,
);
on_routes!([
    #[ignore = "needs the headers of libibverbs-dev"] stand_in_rails = Rails(StandIn),
    #[ignore = "needs the RDMA guest"] guest_rails = Rails(Guest)
] both_rails_carry_puts_and_gets);

const LEN: usize = (1 << 20) + 77;
const OFFERED: (&str, &str) = ("RNDV_THRESH", "64k");

/// The bytes that this end has moved on each of its rails.
pub fn carried(endpoint: &Endpoint) -> Vec<usize> {
    let bytes = |line: &str| {
        line.split_once("carried ")?
            .1
            .split(' ')
            .next()?
            .parse()
            .ok()
    };
    endpoint.explain().lines().filter_map(bytes).collect()
}

/// Repeats a transfer of `LEN` bytes until both rails have connected, and checks the next one.
fn assert_halved(mover: &Endpoint, transfer: impl Fn()) {
    until(|| (transfer(), !carried(mover).contains(&0)).1);
    let before = carried(mover);
    transfer();
    let after = carried(mover);
    let parts: Vec<_> = (after.iter().zip(before)).map(|(a, b)| a - b).collect();
    assert_eq!((parts.len(), parts.iter().sum()), (2, LEN));
    // The stand-in's two cards differ in speed.
    assert!(parts.iter().all(|&part| part > LEN / 6), "{parts:?}");
}

fn both_rails_carry_a_large_message(route: Route) {
    let pair = Pair::with(route, &[OFFERED]);
    let mover = if route.has_cards() {
        &pair.ba
    } else {
        &pair.ab
    };
    assert_halved(mover, || pair.exchange(LEN));
}

fn both_rails_carry_datagrams_or_sockets(route: Route) {
    let pair = Pair::with(
        route,
        &[OFFERED, ("TLS", "ud_verbs")][..1 + usize::from(route.has_cards())],
    );
    assert_halved(&pair.ab, || pair.exchange(LEN));
    assert!(pair.ab.explain().contains("rendezvous striped"));
}

fn one_rail_is_used_if_the_settings_say_so(route: Route) {
    let pair = Pair::with(route, &[OFFERED, ("MAX_RNDV_RAILS", "1")]);
    (0..5).for_each(|_| pair.exchange(LEN));
    let mut used = [carried(&pair.ab), carried(&pair.ba)].concat();
    used.retain(|&bytes| bytes > 0);
    assert_eq!(used, vec![5 * LEN; route.has_cards().into()]);
}

fn both_rails_carry_puts_and_gets(route: Route) {
    let pair = Pair::new(route);
    let (region, key) = pair.region(LEN, Access::ReadWrite);
    let bytes = pattern(1, LEN);
    assert_halved(&pair.ab, || {
        region.write(0, &vec![0; LEN]).unwrap();
        pair.ab.put(&bytes, &key, 0).blocking().unwrap();
        assert_same(&contents(&region), &bytes);
    });
    assert_halved(&pair.ab, || {
        let got = pair.ab.get(vec![0; LEN], &key, 0).start().wait();
        assert_same(&got.unwrap().buffer, &bytes);
    });
}

/// Several at once, so that a cancel in mid-stripe has neighbours to harm.
fn striped_sends_arrive_whole_or_not_at_all(route: Route) {
    let (pair, mut rng) = (Pair::with(route, &[OFFERED]), Rng::with_seed(1));
    let (rounds, len) = match route {
        Route::Rails(Fabric::Guest) => (4, LEN),
        _ => (30, 8 * LEN),
    };
    let bytes = pattern(1, len);
    for _ in 0..rounds {
        pair.exchange(LEN);
        let receives = [0, 1, 2].map(|tag| pair.b.recv(tag, vec![0; len]).start());
        let [first, victim, last] = [0, 1, 2].map(|tag| pair.ab.send(tag, bytes.clone()).start());
        (0..rng.usize(..24)).for_each(|_| _ = pair.progress());
        victim.cancel();
        let outcome = victim.wait();
        let sent = outcome.is_ok();
        let mut buffer = outcome.map_or_else(|failed| failed.buffer, |done| done.buffer);
        buffer.fill(0xee);
        pair.finish(first).and(pair.finish(last)).unwrap();
        pair.exchange(1);
        for (tag, receive) in receives.into_iter().enumerate() {
            receive.cancel();
            match pair.finish(receive) {
                Ok(got) => assert_same(got.bytes(), &bytes),
                Err(failed) => assert_eq!((failed.status, tag, sent), (Status::Canceled, 1, false)),
            }
        }
    }
}
