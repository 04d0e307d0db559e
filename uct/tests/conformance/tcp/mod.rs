//! What is particular to TCP: settings, polling, strangers, limits and real networks.

mod limits;
mod networks;
mod polling;
mod settings;
mod strangers;

use conformance::harness::Subject;

fn tcp() -> Subject {
    Subject::named("tcp")
}

/// Gives up on hosts and strangers as soon as the settings allow.
fn impatient() -> Subject {
    tcp().with("TCP_USER_TIMEOUT", "1s")
}
