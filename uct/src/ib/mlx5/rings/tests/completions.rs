use ucs::Status;

use super::Shared;
use crate::ib::mlx5::rings::completions::Syndrome;
use crate::ib::mlx5::rings::{Completion, CompletionRing, Place};
use crate::ib::mlx5::sys::CqView;

const COUNT: usize = 4;

/// Writes entries by their offsets, without the structures that the ring reads them through.
struct Card {
    entries: Shared,
    record: Shared,
    page: Shared,
    stride: usize,
    produced: usize,
}

impl Card {
    fn new(stride: usize) -> (Self, CompletionRing) {
        let [entries, record, page] = [COUNT * stride, 8, 64].map(Shared::new);
        (1..=COUNT).for_each(|index| entries.write(index * stride - 1, &[0xf0]));
        let view = CqView {
            buf: entries.start,
            dbrec: record.start.cast(),
            cqe_cnt: COUNT as u32,
            cqe_size: stride as u32,
            cq_uar: page.start,
            cqn: 0x12_3456,
            comp_mask: 0,
        };
        // SAFETY: the memory is new and is never freed.
        let ring = unsafe { CompletionRing::new(view) }.unwrap();
        (
            Self {
                entries,
                record,
                page,
                stride,
                produced: 0,
            },
            ring,
        )
    }

    /// Each field is an offset from the entry's last 64 bytes, and what stands there.
    fn complete(&mut self, op_own: u8, number: u8, fields: &[(isize, &[u8])]) {
        let start = (self.produced % COUNT + 1) * self.stride - 64;
        let owner = (self.produced / COUNT % 2) as u8;
        self.entries
            .write(start + 56, &[0x0b, 0, 0, number, 1, 2, 0, op_own | owner]);
        for &(offset, bytes) in fields {
            self.entries.write(start.strict_add_signed(offset), bytes);
        }
        self.produced += 1;
    }
}

#[test]
fn an_entry_is_taken_once_on_every_lap() {
    for stride in [64, 128] {
        let (mut card, mut ring) = Card::new(stride);
        for burst in (0..=COUNT as u8).cycle().take(50) {
            (0..burst).for_each(|number| card.complete(0, number, &[]));
            assert_eq!(ring.is_empty(), burst == 0);
            for number in 0..burst.into() {
                assert_eq!(ring.next(), Some(Completion::Sent { number }));
            }
            assert_eq!(ring.next(), None);
            ring.release();
            assert_eq!(card.record.number(0, 4), card.produced as u64);
        }
    }
}

#[test]
fn a_message_is_found_wherever_the_card_put_it() {
    let (mut card, mut ring) = Card::new(128);
    for (scatter, offset, len, place) in [
        (0, 0, 200, Place::Buffer(200)),
        (4, 0, 32, Place::Inline32(&[7; 32])),
        (8, -64, 33, Place::Inline64(&[7; 33])),
    ] {
        let bytes = &[7; 64][..usize::from(len) % 200];
        card.complete(
            0x30 | scatter,
            9,
            &[(36, &[0, 0, 3, 4]), (44, &[0, 0, 0, len]), (offset, bytes)],
        );
        let (number, slot, immediate) = (9, 0x102, 0x304);
        assert_eq!(
            ring.next(),
            Some(Completion::Received {
                number,
                slot,
                immediate,
                place
            })
        );
    }
}

#[test]
fn an_error_names_its_cause_and_its_receive() {
    let (mut card, mut ring) = Card::new(64);
    let syndrome = Syndrome {
        code: 0x13,
        vendor: 0x88,
    };
    for (op_own, slot) in [(0xd0, None), (0xe0, Some(0x102))] {
        card.complete(op_own, 9, &[(54, &[0x88, 0x13])]);
        assert_eq!(
            ring.next(),
            Some(Completion::Failed {
                number: 9,
                slot,
                syndrome
            })
        );
    }
    assert_eq!(syndrome.fault().status, Status::InvalidKey);
    assert_eq!(
        syndrome.to_string(),
        "the peer refused the key, the range or the kind of access (syndrome 0x13, vendor syndrome 0x88)"
    );
}

#[test]
fn a_destroyed_pair_is_struck_from_the_waiting_entries() {
    let (mut card, mut ring) = Card::new(64);
    [5, 6, 5]
        .into_iter()
        .for_each(|number| card.complete(0, number, &[]));
    ring.disown(5);
    card.complete(0, 5, &[]);
    for number in [0, 6, 0, 5] {
        assert_eq!(ring.next(), Some(Completion::Sent { number }));
    }
}

#[test]
fn arming_tells_the_events_and_the_entries_seen() {
    let (mut card, mut ring) = Card::new(64);
    card.complete(0, 1, &[]);
    ring.next();
    ring.arm(6);
    assert_eq!(card.record.number(4, 4), 0x2000_0001);
    assert_eq!(card.page.number(0x20, 8), 0x2000_0001_0012_3456);
}
