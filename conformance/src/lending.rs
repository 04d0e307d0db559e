//! Messages that stay in the transport's memory.

// Reads the lent bytes after the call that delivered them.
#![allow(unsafe_code)]

use std::{ptr, slice};

use uct::{Flow, Sent};

use crate::harness::{Net, Note, Subject, until};

pub fn borrowed_bytes_stay_in_place(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    net.nodes[far.node].recorder.flow = Flow::Borrow;
    let note = |seed: usize| Note::new(seed, 1 + seed * 131 % 3000);
    let (mut sent, mut checked) = (0, 0);
    for round in (0..50).rev() {
        let mut flood = |net: &mut Net| {
            net.nodes[near.node].progress();
            while net.offer(near, &note(sent)) != Sent::Busy {
                sent += 1;
            }
        };
        until(|| {
            flood(&mut net);
            net.nodes[far.node].progress();
            !net.nodes[far.node].recorder.borrowed.is_empty()
        });
        // The sender takes whatever room it is given.
        flood(&mut net);
        if round == 0 {
            net.iface(far).close(far.link);
        }
        for (address, len) in net.nodes[far.node].recorder.borrowed.drain(..) {
            // SAFETY: the transport keeps the bytes until its next progress.
            let bytes =
                unsafe { slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(address), len) };
            assert!(bytes == note(checked).bytes, "message {checked} changed");
            checked += 1;
        }
    }
}
