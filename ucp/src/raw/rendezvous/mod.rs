//! Rendezvous: the sender offers a payload, and the receiver decides how it moves.
//!
//! | The receiver | Then | The sender completes on |
//! |---|---|---|
//! | reads it over a one-sided lane | `MATCHED` | the `MATCHED` |
//! | sends `HELP` and reads from the front, while the sender writes from the back | `HELPED` or `MATCHED`, at least from the end that is last | its own write, or else the `MATCHED` |
//! | sends `HELP` and leaves it all to the sender | `HELPED` | its own write |
//! | reads it through network cards, as [`rails`](super::rails) describes | `ACK` | the `ACK` |
//! | sends `PULL` with a ticket | `STRIPE`s on the rails, `ACK` | the `ACK` |
//! | sends `PULL`, also if any of those fails | `DATA` | sending it |

mod claim;
mod exchange;
mod receiver;
mod run;
mod sender;

use std::ops::Range;

use ucs::{Status, slab::Key};
use uct::hints::LINE;

pub(super) use self::claim::Claims;
pub(super) use self::exchange::Exchange;
pub(super) use self::receiver::Offered;
pub(super) use self::run::Manner;
use super::direct::PAGE;
use super::engine::Core;
use super::request::{Op, Receive, Step};
use super::wire;

/// The most pages that are touched ahead of a copy.
const PAGES_AHEAD: usize = 16;

/// The first lines of the first pages in a range of a buffer. If those are fetched ahead of a copy, the
/// processor looks their addresses up together, and not one by one in the middle of it.
#[inline(always)]
fn page_starts(
    address: usize,
    range: Range<usize>,
    lines: usize,
) -> impl Iterator<Item = *const u8> {
    let pages = range.step_by(PAGE).take(PAGES_AHEAD);
    pages.flat_map(move |page| {
        (0..lines).map(move |line| address.wrapping_add(page + line * LINE) as *const u8)
    })
}

impl wire::Offer {
    /// Whether both ends' cores may copy it.
    pub(super) fn is_shared(&self) -> bool {
        self.chunks > 1
    }

    /// The slot and the serial number of its claim word.
    fn claim(&self) -> Option<(u16, u32)> {
        (self.serial != 0).then_some((self.slot, self.serial))
    }
}

impl Core {
    /// A device has ended the copy that a request was waiting for.
    pub fn copied(&mut self, key: Key, result: Result<(), Status>) {
        let Some(request) = self.requests.get_mut(key) else {
            return;
        };
        if request.flight.is_under_way() {
            return self.stripe_ended(key, result);
        }
        request.step = Step::Awaiting;
        match (&request.op, request.outcome.result) {
            (
                &Op::Receive(Receive {
                    offer: Some(held), ..
                }),
                Ok(()),
            ) => self.conclude(held, |it| it.read = Some(result)),
            (
                &Op::Receive(Receive {
                    offer: Some(held), ..
                }),
                Err(_),
            ) => {
                self.discard(held);
                self.finish(key, result);
            }
            (Op::Send(_), Ok(())) => self.wrote(key, result),
            (Op::Access(_), Ok(())) => self.access_copied(key, result),
            _ => self.finish(key, result),
        }
    }
}
