//! How links begin and end.

use ucs::Status;
use uct::Sent;

use crate::harness::{Net, Note, Subject};

pub fn close_delivers_what_was_taken(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let taken = net.fill(near, 5000);
    net.iface(near).close(near.link);
    assert_eq!(net.closed(far), Status::ConnectionReset);
    net.expect(far, &taken);
    assert_eq!(net.log(near).closed, None, "its own close is no news");
}

pub fn close_survives_unread_messages(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let taken = net.fill(near, 5000);
    let ignored = Note::new(1, 100);
    net.offer(far, &ignored);
    net.iface(near).close(near.link);
    // The far end writes on, and may hear of the close that way before it has read everything.
    net.until(|net| {
        let _ = net
            .iface(far)
            .send_short(far.link, 0, ignored.word, &ignored.bytes);
        net.log(far).closed.is_some()
    });
    net.expect(far, &taken);
}

pub fn a_closed_link_is_silent_and_refuses_sends(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    assert_ne!(net.offer(far, &Note::new(1, 8)), Sent::Busy);
    net.iface(near).close(near.link);
    net.closed(far);

    // New links take the old ones' places.
    let (new_near, new_far) = net.link();
    for end in [near, far] {
        let iface = net.iface(end);
        assert!(iface.send_short(end.link, 0, 0, &[]).is_err());
        assert!(iface.send(end.link, 0, 0, &[], &[]).is_err());
        assert!(iface.send_body(end.link, &[0]).is_err());
        assert_eq!(iface.settle(end.link, &[0]), 0);
        iface.close(end.link);
    }
    net.exchange(new_near, new_far, &[Note::new(2, 8)]);
    assert_eq!(net.log(near).notes, []);
    assert_eq!(net.log(near).closed, None);
}

pub fn a_wrong_secret_is_turned_away(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let (address, secret) = (net.nodes[far.node].address(), net.nodes[far.node].secret);
    let start = address
        .windows(secret.len())
        .position(|bytes| bytes == secret);
    let start = start.expect("the address holds the secret");
    for at in [start, start + secret.len() - 1] {
        let mut forged = address.clone();
        forged[at] ^= 1;
        if let Ok(intruder) = net.try_connect(near.node, &forged) {
            let _ = net.iface(intruder).send_short(intruder.link, 0, 0, &[]);
            net.closed(intruder);
        }
    }
    net.exchange(near, far, &[Note::new(1, 8)]);
    assert!(net.nodes[far.node].recorder.accepted.is_empty());
}
