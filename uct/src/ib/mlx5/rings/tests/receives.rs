use proptest::prelude::*;

use super::{Shared, seeded};
use crate::ib::mlx5::rings::ReceiveList;
use crate::ib::mlx5::sys::SrqView;
use crate::ib::queue::Span;

const SLOTS: usize = 8;

/// The card takes slots along the list, and finishes them in any order.
#[test]
fn no_buffer_is_lost_or_given_out_twice() {
    for stride in [32, 64] {
        let [slots, record] = [SLOTS * stride, 4].map(Shared::new);
        (0..SLOTS).for_each(|slot| slots.write(slot * stride + 3, &[((slot + 1) % SLOTS) as u8]));
        let view = SrqView {
            buf: slots.start,
            dbrec: record.start.cast(),
            stride: stride as u32,
            tail: SLOTS as u32 - 1,
            ..Default::default()
        };
        // SAFETY: the memory is new and is never freed.
        let mut list = unsafe { ReceiveList::new(&view) }.unwrap();
        for address in 0..list.capacity() {
            // SAFETY: nothing writes the buffer.
            unsafe {
                list.post(Span {
                    address,
                    len: 100,
                    lkey: 77,
                })
            };
        }

        let (mut rng, mut next, mut taken) = (seeded(), 0, 0_u32);
        let mut filling: Vec<(u16, usize)> = Vec::new();
        while taken < 70_000 {
            list.publish();
            let posted = (record.number(0, 4) as u16).wrapping_sub(taken as u16);
            assert_eq!(usize::from(posted) + filling.len(), SLOTS - 1);
            for _ in 0..rng.next_u32() % (u32::from(posted) + 1) {
                let field = |offset, len| slots.number(next * stride + offset, len) as usize;
                assert_eq!((field(16, 4), field(20, 4)), (100, 77));
                assert!(stride == 32 || field(36, 4) == 0x100, "the pieces end");
                let new = (next as u16, field(24, 8));
                assert!(filling.iter().all(|it| it.0 != new.0 && it.1 != new.1));
                filling.push(new);
                (next, taken) = (field(2, 2), taken + 1);
            }
            for _ in 0..rng.next_u32() as usize % (filling.len() + 1) {
                let (slot, address) = filling.swap_remove(rng.next_u32() as usize % filling.len());
                assert_eq!(list.recycle(slot), address);
            }
        }
    }
}
