//! Posts 8-byte messages on the stand-in, for `count-instructions`: `posts TRANSPORT COUNT`.

use conformance::harness::{Net, Note, Subject};
use uct::Sent;

/// So few that no post finds its link busy, which would be counted as a cheap one.
const BURST: usize = 16;

fn main() {
    let [_, transport, count] = std::env::args().collect::<Vec<_>>().try_into().unwrap();
    let subject = Subject::named(transport.leak()).with("NET_DEVICES", "mlx5_0:1");
    let library = |subject: Subject, key| subject.with(key, mlx5_tests::library());
    let subject = mlx5_tests::LIBRARY_SETTINGS
        .into_iter()
        .fold(subject, library);
    let (mut net, near, far) = Net::pair(&subject);
    let notes: Vec<_> = (0..BURST).map(|seed| Note::new(seed, 8)).collect();
    for _ in 0..count.parse::<usize>().unwrap() / BURST {
        for note in &notes {
            assert_ne!(net.offer(near, note), Sent::Busy);
        }
        net.until(|net| net.log(far).has(BURST));
        assert!(net.log(far).notes == notes);
        net.log(far).forget();
        net.progress();
    }
}
