//! What several of the transports on verbs must do.

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use ucs::Status;

use conformance::harness::{Child, Net, Node, Subject};

pub fn a_dropped_worker_is_unreachable(subject: &Subject) {
    let mut net = Net::of(subject, 2);
    let gone = net.nodes.pop().unwrap();
    let (address, _domain) = (gone.address(), gone.domain.clone());
    drop(gone);
    let end = net.connect(0, &address);
    assert_eq!(net.closed(end), Status::Unreachable);
}

pub fn a_dead_process_is_unreachable(subject: &Subject) {
    let mut child = Child::spawn(|parent| parent.send(&Node::new(&subject.far()).address()));
    let address = child.channel.receive();
    child.join();
    let mut net = Net::of(subject, 1);
    let end = net.connect(0, &address);
    while net.log(end).closed.is_none() {
        net.nodes[0].sleep();
    }
    assert_eq!(net.log(end).closed, Some(Status::Unreachable));
}

pub fn few_receive_buffers_serve_many_links(subject: &Subject) {
    let mut net = Net::of(&subject.clone().with("IB_RX_QUEUE_LEN", "16"), 2);
    let links: Vec<_> = (0..4).map(|_| net.link()).collect();
    let taken: Vec<_> = links.iter().map(|&(near, _)| net.fill(near, 50)).collect();
    for (&(_, far), notes) in links.iter().zip(&taken) {
        net.expect(far, notes);
    }
}

/// Holds this process to a limit on locked memory, which root would otherwise be exempt from.
pub fn limit_locked_memory(bytes: u64) {
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
    let limit = Rlimit {
        current: Some(bytes),
        maximum: Some(bytes),
    };
    setrlimit(Resource::Memlock, limit).unwrap();
}
