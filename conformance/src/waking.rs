//! Sleeping on the worker's descriptor.

use uct::Sent;

use crate::harness::{End, Net, Note, Subject, until};

/// Arms the worker at `end`, unless the other end shares it: using a worker disarms it.
fn doze(net: &mut Net, end: End) {
    if net.nodes.len() > 1 {
        let node = &mut net.nodes[end.node];
        until(|| node.progress() == 0 && node.worker.arm(None));
    }
}

/// Makes progress at `end` only when its descriptor, or a refusal to arm, calls for it.
#[track_caller]
fn sleep_until(net: &mut Net, end: End, mut done: impl FnMut(&mut Net) -> bool) {
    if net.nodes.len() > 1 {
        assert!(net.nodes[end.node].wakes_within(crate::harness::PATIENCE));
        net.nodes[end.node].progress();
    }
    until(|| {
        done(net) || {
            net.nodes[end.node].sleep();
            false
        }
    });
}

pub fn a_message_wakes_an_armed_worker(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    // Traffic in between lets a transport change how it polls the link.
    for traffic in [0, 1, 200] {
        for seed in 0..traffic {
            net.exchange(near, far, &[Note::new(seed, 8)]);
        }
        net.progress();
        doze(&mut net, far);
        let burst = [Note::new(1, 8), Note::new(2, 8), Note::new(3, 8)];
        for note in &burst {
            assert_ne!(net.offer(near, note), Sent::Busy);
        }
        // A sender that goes to sleep holds nothing back.
        doze(&mut net, near);
        sleep_until(&mut net, far, |net| net.log(far).has(burst.len()));
        net.expect(far, &burst);
    }
}

pub fn room_wakes_a_busy_sender(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let mut taken = net.fill(near, 4000);
    let last = Note::new(1, 4000);
    let alone = net.nodes.len() == 1;
    until(|| {
        if net.offer(near, &last) != Sent::Busy {
            return true;
        }
        if net.nodes[near.node].worker.arm(None) && !alone {
            until(|| {
                net.nodes[far.node].progress();
                net.nodes[near.node].wakes_within(std::time::Duration::ZERO)
            });
        }
        net.nodes[near.node].progress();
        false
    });
    taken.push(last);
    net.expect(far, &taken);
}

pub fn a_close_wakes_an_armed_worker(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    doze(&mut net, far);
    net.iface(near).close(near.link);
    sleep_until(&mut net, far, |net| net.log(far).closed.is_some());
}
