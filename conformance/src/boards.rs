//! The words that both ends of a link share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::harness::{Net, Subject};

fn values(words: &[AtomicU64]) -> Vec<u64> {
    words.iter().map(|word| word.load(Relaxed)).collect()
}

pub fn both_ends_see_the_same_words(subject: &Subject) {
    let (mut net, other, far) = Net::pair(subject);
    let near = net.connect(0, &net.nodes[far.node].address());
    let early = net
        .iface(near)
        .board(near.link)
        .expect("a board from the start");
    let far = net.accept(far.node);
    let boards = [early, net.iface(far).board(far.link).unwrap()];
    let count = boards[0].ours().len();
    assert!(count > 0);

    let marks = |side: usize| (1..=count as u64).map(move |at| at << 1 | side as u64);
    for (side, board) in boards.iter().enumerate() {
        assert_eq!(values(board.ours()), vec![0; count]);
        board
            .ours()
            .iter()
            .zip(marks(side))
            .for_each(|(word, mark)| word.store(mark, Relaxed));
    }
    let untouched = net.iface(other).board(other.link).unwrap();
    assert_eq!(values(untouched.ours()), vec![0; count]);

    net.iface(near).close(near.link);
    net.closed(far);
    drop(net);
    for (side, board) in boards.iter().enumerate() {
        assert!(values(board.theirs()).into_iter().eq(marks(1 - side)));
    }
}
