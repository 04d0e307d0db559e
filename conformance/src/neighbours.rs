//! Transports that find their peers on this host.

use uct::Caps;

use crate::harness::{Child, Net, Node, Subject};
use crate::one_sided::Target;

pub fn the_address_of_a_dead_process_fails(subject: &Subject) {
    let mut child = Child::spawn(|parent| Target::serve(subject, &Node::new(subject), parent));
    let target = Target::hear(&mut child.channel);
    drop(child);

    let mut net = Net::of(subject, 1);
    let Ok(end) = net.try_connect(0, &target.address) else {
        return;
    };
    if net.nodes[0].attr().caps.contains(Caps::MESSAGES) {
        net.closed(end);
    } else {
        assert!(target.probe(subject, &mut net, end).is_err());
    }
}
