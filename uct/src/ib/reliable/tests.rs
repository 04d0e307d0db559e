//! The protocol's promises, on the simulated network.

use std::time::Duration;

use proptest::prelude::Rng;
use ucs::Status;

use super::link::Link;
use super::packet::{Header, Kind, MIN_MTU};
use super::simulation::{End, Life, SECRET, TIMEOUT, Weather, World};
use crate::Attr;

const NUMBERED: [Kind; 3] = [Kind::Message, Kind::Part, Kind::Body];

/// Messages of random sizes that one end sends as fast as its link takes them.
struct Script {
    from: End,
    to: End,
    messages: Vec<(u8, u64, Vec<u8>)>,
    next: usize,
    /// How much of the next message has been taken, once it has begun.
    taken: Option<usize>,
}

impl Script {
    fn new(world: &mut World, (from, to): (End, End), count: usize) -> Self {
        let message = |index: usize| {
            let limit = [1, 60, 60, 60, 2000, Attr::MIN_WHOLE + 2, 40_000][world.air.below(7)];
            let mut bytes = vec![0; world.air.below(limit)];
            world.air.random.fill_bytes(&mut bytes);
            // The id is also the header's length, and only a message without one is brief.
            let id = index as u8 * world.air.below(2) as u8;
            (id, world.air.random.next_u64(), bytes)
        };
        Self {
            from,
            to,
            messages: (0..count).map(message).collect(),
            next: 0,
            taken: None,
        }
    }

    /// Returns whether everything has been taken.
    fn play(&mut self, world: &mut World) -> bool {
        while let Some((id, word, bytes)) = self.messages.get(self.next) {
            let start = self.taken.unwrap_or(bytes.len().min(usize::from(*id)));
            let head = self
                .taken
                .is_none()
                .then_some((*id, *word, &bytes[..start]));
            let Some(taken) = world.offer(self.from, head, &bytes[start..]) else {
                return false;
            };
            self.taken = Some(start + taken).filter(|&end| end < bytes.len());
            assert!(
                self.taken.is_none() || bytes.len() > Attr::MIN_WHOLE,
                "a short message was cut"
            );
            self.next += usize::from(self.taken.is_none());
        }
        true
    }

    fn is_acknowledged(&self, world: &World) -> bool {
        let link = &world.nodes[self.from.node].station.links[self.from.link];
        link.sender.unacknowledged() == 0
    }

    #[track_caller]
    fn check(&self, world: &mut World) {
        assert!(
            world.log(self.to).messages == self.messages,
            "the messages differ"
        );
    }
}

#[track_caller]
fn play_all(world: &mut World, scripts: &mut [Script]) -> Duration {
    let time = world.until(|world| {
        let done = |script: &mut Script| script.play(world) && script.is_acknowledged(world);
        scripts
            .iter_mut()
            .map(done)
            .fold(true, |all, done| all & done)
    });
    for script in scripts {
        script.check(world);
        assert!(world.log(script.from).drained > 0);
    }
    time
}

#[track_caller]
fn exchange(world: &mut World, (near, far): (End, End), count: usize) {
    let mut scripts = [(near, far), (far, near)].map(|ends| Script::new(world, ends, count));
    play_all(world, &mut scripts);
    world.log(near).messages.clear();
    world.log(far).messages.clear();
}

fn link_counts(world: &World) -> Vec<usize> {
    world
        .nodes
        .iter()
        .map(|it| it.station.links.len())
        .collect()
}

#[test]
fn messages_arrive_once_and_in_order_in_any_weather() {
    for seed in 0..24 {
        let weather = Weather {
            loss: [0, 10, 50, 300][usize::from(seed % 4)],
            jitter: [1, 3, 20][usize::from(seed % 3)],
            mtu: [4096, 1024, 256, MIN_MTU, 1024][usize::from(seed % 5)],
            ..Weather::FOUL
        };
        let mut world = World::new(seed, weather, 2);
        let ends = world.link(0, 1);
        exchange(&mut world, ends, 120);
        world.pass(TIMEOUT);
        assert_eq!(link_counts(&world), [1, 1], "seed {seed}");
        assert_eq!(world.nodes[1].logs.accepted, [], "seed {seed}");
    }
}

#[test]
fn only_what_was_lost_is_resent() {
    let run = |loss| {
        let mut world = World::new(1, Weather::FINE, 2);
        let ends = world.link(0, 1);
        let mut script = [Script::new(&mut world, ends, 1500)];
        world.air.weather.loss = loss;
        play_all(&mut world, &mut script);
        (world.air.count(&NUMBERED), world.air.count(&[Kind::Probe]))
    };
    let ((clean, probes), (lossy, _)) = (run(0), run(50));
    assert_eq!(probes, 0);
    assert!(
        lossy > clean * 103 / 100 && lossy < clean * 108 / 100,
        "{lossy} for {clean}"
    );
}

#[test]
fn many_senders_share_one_receive_queue() {
    let mut world = World::new(2, Weather::FINE, 41);
    let ends: Vec<_> = (1..41).map(|node| world.link(node, 0)).collect();
    let script = |&ends| Script::new(&mut world, ends, 60);
    let mut scripts: Vec<_> = ends.iter().map(script).collect();
    play_all(&mut world, &mut scripts);
    let size = world.air.weather.mtu - Header::LEN;
    let messages = scripts.iter().flat_map(|script| &script.messages);
    let needed: usize = messages.map(|it| (it.2.len() + 8).div_ceil(size)).sum();
    let sent = world.air.count(&NUMBERED);
    assert!(
        sent > needed && sent < needed * 3 / 2,
        "{sent} for {needed}"
    );
}

#[test]
fn a_close_comes_after_everything_that_was_sent() {
    for seed in 0..30 {
        let mut world = World::new(seed, Weather::FOUL, 2);
        let (near, far) = world.link(0, 1);
        let mut script = Script::new(&mut world, (near, far), 20);
        world.until(|world| script.play(world));
        world.offer(far, Some((0, 0, &[])), &[0; 3000]);
        world.nodes[0].station.close(near.link);
        assert_eq!(world.closed(far).0, Status::ConnectionReset);
        script.check(&mut world);
        world.until(|world| link_counts(world) == [0, 0]);
        assert_eq!(world.log(near).closed, None);
        assert_eq!(world.log(near).messages, []);
    }
}

#[test]
fn closes_may_cross() {
    for seed in 0..30 {
        let mut world = World::new(seed, Weather::FOUL, 2);
        for end in <[End; 2]>::from(world.link(0, 1)) {
            world.offer(end, Some((0, 0, &[])), &[0; 3000]);
            world.nodes[end.node].station.close(end.link);
        }
        assert!(world.until(|world| link_counts(world) == [0, 0]) < TIMEOUT / 2);
    }
}

#[test]
fn a_busy_peer_is_waited_for_and_gets_no_copies() {
    let mut world = World::new(3, Weather::FINE, 2);
    let (idle, loaded) = (world.link(0, 1), world.link(0, 1));
    world.nodes[1].life = Life::Busy;
    let early = world.call(0, 1, SECRET);
    assert_eq!(world.offer(loaded.0, Some((1, 2, &[])), &[3]), Some(1));
    world.air.weather.loss = 200;
    world.pass(TIMEOUT * 10);
    assert_eq!(world.air.count(&NUMBERED), 1);
    assert_eq!(world.log(loaded.0).drained, 0);

    // Its own absence is not held against the other end either.
    world.nodes[1].life = Life::Working;
    world.until(|world| world.log(loaded.0).drained == 1);
    assert_eq!(
        std::mem::take(&mut world.log(loaded.1).messages),
        [(1, 2, vec![3])]
    );
    world.pass(TIMEOUT);
    let [(link, token)] = world.nodes[1].logs.accepted[..] else {
        panic!("the call must be accepted once");
    };
    for ends in [
        idle,
        loaded,
        (
            early,
            End {
                node: 1,
                link,
                token,
            },
        ),
    ] {
        exchange(&mut world, ends, 5);
    }
}

#[test]
fn a_dead_peer_times_out_whatever_its_link_was_doing() {
    let mut world = World::new(4, Weather::FINE, 3);
    let (idle, loaded, closing, other) = (
        world.link(0, 1),
        world.link(0, 1),
        world.link(0, 1),
        world.link(0, 2),
    );
    world.nodes[1].life = Life::Dead;
    let (start, calling) = (world.now, world.call(0, 1, SECRET));
    world.offer(loaded.0, Some((0, 0, &[])), &[]);
    world.nodes[0].station.close(closing.0.link);
    for (end, cause) in [
        (idle.0, Status::PeerTimeout),
        (loaded.0, Status::PeerTimeout),
        (calling, Status::Unreachable),
    ] {
        assert_eq!(world.closed(end).0, cause);
        let time = world.now - start;
        assert!(time > TIMEOUT * 3 / 4 && time < TIMEOUT * 5 / 4, "{time:?}");
    }
    assert_eq!(world.log(loaded.0).drained, 0);
    world.until(|world| link_counts(world)[0] == 1);
    exchange(&mut world, other, 5);
}

#[test]
fn a_worker_that_has_ended_is_reported_by_its_process() {
    let mut world = World::new(5, Weather::FINE, 2);
    let (near, _) = world.link(0, 1);
    let node = &mut world.nodes[1];
    node.life = Life::Busy;
    node.roster.leave(node.station.identity.station);
    let calling = world.call(0, 1, SECRET);
    world.offer(near, Some((0, 0, &[])), &[]);
    let (cause, time) = world.closed(near);
    assert!(cause == Status::ConnectionReset && time < TIMEOUT / 4);
    assert_eq!(world.closed(calling).0, Status::Unreachable);
}

#[test]
fn a_new_worker_in_an_old_place_ignores_the_old_links() {
    let mut world = World::new(6, Weather::FINE, 2);
    let (old, _) = world.link(0, 1);
    world.nodes[1] = world.node();
    let new = world.link(0, 1);
    world.offer(old, Some((0, 0, &[])), &[]);
    assert_eq!(world.closed(old).0, Status::PeerTimeout);
    exchange(&mut world, new, 5);
}

#[test]
fn a_wrong_secret_is_rejected() {
    let mut world = World::new(7, Weather::FOUL, 2);
    for at in 0..SECRET.len() {
        let mut secret = SECRET;
        secret[at] ^= 1;
        let intruder = world.call(0, 1, secret);
        assert_eq!(world.closed(intruder).0, Status::Rejected);
    }
    assert_eq!(link_counts(&world), [0, 0]);
}

#[test]
fn a_path_that_drops_long_datagrams_ends_the_link() {
    let weather = Weather {
        carries: 500,
        ..Weather::FINE
    };
    let mut world = World::new(8, weather, 2);
    let (near, far) = world.link(0, 1);
    world.offer(near, Some((0, 0, &[])), &[0; 600]);
    assert_eq!(world.closed(near).0, Status::Io);
    assert_eq!(world.closed(far).0, Status::ConnectionReset);
}

#[test]
fn a_link_moves_between_stations_in_mid_stream() {
    for seed in 0..12 {
        let mut world = World::new(seed, Weather::FOUL, 4);
        let (near, mut far) = world.link(0, 1);
        let mut scripts = [(near, far), (far, near)].map(|ends| Script::new(&mut world, ends, 40));
        for (node, wait) in [(2, TIMEOUT * 2), (3, Duration::ZERO), (1, Duration::ZERO)] {
            for _ in 0..world.air.below(60) {
                scripts
                    .iter_mut()
                    .for_each(|script| _ = script.play(&mut world));
                world.step();
            }
            let detached = world.nodes[far.node].station.detach(far.link).unwrap();
            world.pass(wait);
            let (log, token) = (std::mem::take(world.log(far)), world.nodes[node].logs.add());
            let link = world.nodes[node].station.attach(detached, token as u64);
            far = End { node, link, token };
            *world.log(far) = log;
            (scripts[0].to, scripts[1].from) = (far, far);
        }
        play_all(&mut world, &mut scripts);
        drop(world.nodes[far.node].station.detach(far.link));
        assert_eq!(world.closed(near).0, Status::ConnectionReset);
        world.until(|world| link_counts(world) == [0; 4]);
    }
}

#[test]
fn damaged_packets_harm_only_the_link_that_they_name() {
    for seed in 0..40 {
        let mut world = World::new(seed, Weather::FOUL, 3);
        let victim = world.link(0, 1);
        exchange(&mut world, victim, 10);
        let recorded = std::mem::take(&mut world.air.sent);
        let bystander = world.link(2, 1);
        for _ in 0..500 {
            let mut packet = recorded[world.air.below(recorded.len())].clone();
            for _ in 0..world.air.below(4) {
                // The handle stays, or nearly every packet would be ignored.
                let at = 8 + world.air.below((packet.len() - 8).min(MIN_MTU));
                packet[at] = world.air.below(256) as u8 >> world.air.below(8);
            }
            packet.truncate(world.air.below(packet.len() * 8));
            let node = &mut world.nodes[world.air.below(2)];
            node.roster.answer(&packet);
            node.inbox.push_back(packet);
            world.step();
        }
        exchange(&mut world, bystander, 5);
    }
}

#[test]
fn an_idle_peer_takes_under_256_bytes() {
    // The slab's own fields, and a place in each of the station's two lists.
    let lists = 8 + 2 * size_of::<crate::Link>();
    let size = size_of::<Link<[u32; 4]>>() + lists;
    assert!(size < 256, "{size}");

    let mut world = World::new(9, Weather::FOUL, 2);
    let ends = world.link(0, 1);
    exchange(&mut world, ends, 50);
    for end in <[End; 2]>::from(ends) {
        let link = &world.nodes[end.node].station.links[end.link];
        assert!(!link.sender.holds_memory() && !link.receiver.holds_memory());
        assert!(link.sockets.is_none());
    }
}
