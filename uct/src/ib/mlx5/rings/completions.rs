//! A completion queue: who owns an entry, what it says, and asking for an event.

use std::{fmt, slice};

use ucs::Status;

use super::barrier;
use crate::ib::mlx5::sys::{self, CqView, Cqe, ErrorCqe};
use crate::ib::queue::Fault;

const ENTRY: usize = size_of::<Cqe>();
/// Queue pair numbers and the consumer index have 24 bits.
const LOW_24: u32 = (1 << 24) - 1;
/// The words of the doorbell record.
const CONSUMED: usize = 0;
const ARMING: usize = 1;
/// A queue pair that the kernel keeps for itself.
const NOBODY: u32 = 0;

/// Where the bytes of a message are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place<'a> {
    /// This many, in the receive's buffer.
    Buffer(usize),
    /// In the completion itself.
    Inline32(&'a [u8]),
    /// In the first half of a 128-byte entry.
    Inline64(&'a [u8]),
}

/// An error, as the card reported it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome {
    pub code: u8,
    pub vendor: u8,
}

/// An entry. `number` is the queue pair that it is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion<'a> {
    Sent {
        number: u32,
    },
    /// A message used up the receive in `slot`.
    Received {
        number: u32,
        slot: u16,
        immediate: u32,
        place: Place<'a>,
    },
    /// A request failed, or else the receive in `slot`.
    Failed {
        number: u32,
        slot: Option<u16>,
        syndrome: Syndrome,
    },
    /// A peer used up a receive for something that Ferrux never sends.
    Stray {
        slot: u16,
    },
    /// A kind of entry that nothing here asks for.
    Other,
}

pub struct CompletionRing {
    view: CqView,
    consumed: u32,
}

// SAFETY: the memory belongs to the completion queue, and any thread may write its register.
unsafe impl Send for CompletionRing {}

impl CompletionRing {
    /// Returns `None` for a ring of a shape that this code does not know.
    ///
    /// # Safety
    /// The view must describe an unused queue that outlives the result, and that nothing else polls.
    pub unsafe fn new(view: CqView) -> Option<Self> {
        let known = view.cqe_cnt.is_power_of_two() && matches!(view.cqe_size, 64 | 128);
        known.then_some(Self { view, consumed: 0 })
    }

    /// The entry with this running index, if the card has written it. The card flips the owner bit
    /// with each lap, and the provider marks entries as invalid before the first.
    #[inline]
    fn written(&self, index: u32) -> Option<*mut Cqe> {
        let (count, stride) = (self.view.cqe_cnt, self.view.cqe_size as usize);
        let end = ((index & (count - 1)) as usize + 1) * stride;
        let entry = self.view.buf.wrapping_add(end - ENTRY).cast::<Cqe>();
        // SAFETY: the entry lies in the ring.
        let op_own = unsafe { (&raw const (*entry).op_own).read_volatile() };
        let odd_lap = index & count != 0;
        if (op_own & sys::CQE_OWNER_MASK != 0) != odd_lap || op_own >> 4 == sys::CQE_INVALID {
            return None;
        }
        barrier::from_device();
        Some(entry)
    }

    pub fn is_empty(&self) -> bool {
        self.written(self.consumed).is_none()
    }

    /// Takes the next entry. It stays in place until [`release`](Self::release).
    #[inline]
    pub fn next(&mut self) -> Option<Completion<'_>> {
        let pointer = self.written(self.consumed)?;
        self.consumed = self.consumed.wrapping_add(1);
        // SAFETY: the card leaves the entry alone until the record has passed it.
        let entry = unsafe { &*pointer };
        let number = u32::from_be(entry.sop_drop_qpn) & LOW_24;
        let slot = u16::from_be(entry.wqe_counter);
        Some(match entry.op_own >> 4 {
            sys::CQE_REQ => Completion::Sent { number },
            sys::CQE_RESP_SEND | sys::CQE_RESP_SEND_IMM => {
                let len = u32::from_be(entry.byte_cnt) as usize;
                // SAFETY: as above, and the bytes lie within the entry's stride.
                let inline = |before: usize, most: usize| unsafe {
                    slice::from_raw_parts(pointer.cast::<u8>().sub(before), len.min(most))
                };
                let place = if entry.op_own & sys::INLINE_SCATTER_32 != 0 {
                    Place::Inline32(inline(0, 32))
                } else if entry.op_own & sys::INLINE_SCATTER_64 != 0 && self.view.cqe_size == 128 {
                    Place::Inline64(inline(ENTRY, 64))
                } else {
                    Place::Buffer(len)
                };
                Completion::Received {
                    number,
                    slot,
                    immediate: u32::from_be(entry.imm_inval_pkey),
                    place,
                }
            }
            opcode @ (sys::CQE_REQ_ERR | sys::CQE_RESP_ERR) => {
                // SAFETY: the same bytes, under another description.
                let error = unsafe { &*pointer.cast::<ErrorCqe>() };
                let (code, vendor) = (error.syndrome, error.vendor_err_synd);
                Completion::Failed {
                    number,
                    slot: (opcode == sys::CQE_RESP_ERR).then_some(slot),
                    syndrome: Syndrome { code, vendor },
                }
            }
            sys::CQE_RESP_WR_IMM | sys::CQE_RESP_SEND_INV => Completion::Stray { slot },
            _ => Completion::Other,
        })
    }

    /// Lets the card write over the entries that were taken.
    #[inline]
    pub fn release(&mut self) {
        barrier::hand_back();
        let consumed = (self.consumed & LOW_24).to_be();
        // SAFETY: the record is the queue's.
        unsafe { self.view.dbrec.add(CONSUMED).write_volatile(consumed) };
    }

    /// Makes the waiting entries of a destroyed queue pair name none, since a new one may get its
    /// number. They stay, to give their receives back.
    pub fn disown(&mut self, number: u32) {
        let indices = (0..self.view.cqe_cnt).map(|ahead| self.consumed.wrapping_add(ahead));
        for entry in indices.map_while(|index| self.written(index)) {
            // SAFETY: the card is done with the entry, and nothing has borrowed it.
            let field = unsafe { &mut (*entry).sop_drop_qpn };
            if u32::from_be(*field) & LOW_24 == number {
                *field = NOBODY;
            }
        }
    }

    /// Asks for an event as soon as there is an entry that was not taken. The card ignores this
    /// unless `events` counts all that it has raised so far.
    pub fn arm(&mut self, events: u32) {
        let command = (events % 4) << 28 | sys::CQ_DB_REQ_NOT | self.consumed & LOW_24;
        let doorbell = u64::from(command) << 32 | u64::from(self.view.cqn);
        // SAFETY: the record and the register are the queue's. Other queues share the register,
        // but one aligned store needs no lock.
        unsafe {
            self.view.dbrec.add(ARMING).write_volatile(command.to_be());
            barrier::flush();
            let register = self.view.cq_uar.add(sys::CQ_DOORBELL).cast::<u64>();
            register.write_volatile(doorbell.to_be());
        }
        barrier::flush();
    }
}

impl Syndrome {
    /// Whether the request failed only because its queue pair had stopped.
    pub fn is_flush(self) -> bool {
        self.code == sys::CQE_SYNDROME_WR_FLUSH_ERR
    }

    pub fn fault(self) -> Fault {
        let (status, cause) = match self.code {
            sys::CQE_SYNDROME_LOCAL_LENGTH_ERR => {
                (Status::Protocol, "a message is longer than its buffer")
            }
            sys::CQE_SYNDROME_LOCAL_QP_OP_ERR => {
                (Status::Io, "the card found a work request malformed")
            }
            sys::CQE_SYNDROME_LOCAL_PROT_ERR | sys::CQE_SYNDROME_LOCAL_ACCESS_ERR => (
                Status::AccessDenied,
                "local memory is not registered for this access",
            ),
            sys::CQE_SYNDROME_WR_FLUSH_ERR => {
                (Status::ConnectionReset, "the queue pair had stopped")
            }
            sys::CQE_SYNDROME_BAD_RESP_ERR => {
                (Status::Protocol, "the peer's card answered out of turn")
            }
            sys::CQE_SYNDROME_REMOTE_INVAL_REQ_ERR => (
                Status::Protocol,
                "the peer found the request too long, misaligned or not allowed",
            ),
            sys::CQE_SYNDROME_REMOTE_ACCESS_ERR => (
                Status::InvalidKey,
                "the peer refused the key, the range or the kind of access",
            ),
            sys::CQE_SYNDROME_REMOTE_OP_ERR => {
                (Status::Io, "the peer's card could not do the request")
            }
            sys::CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => (
                Status::PeerTimeout,
                "the peer's card never answered: the peer or the path is gone",
            ),
            sys::CQE_SYNDROME_RNR_RETRY_EXC_ERR => {
                (Status::PeerTimeout, "the peer posted no receive in time")
            }
            sys::CQE_SYNDROME_REMOTE_ABORTED_ERR => {
                (Status::ConnectionReset, "the peer aborted the request")
            }
            _ => (Status::Io, "the card reported an unknown error"),
        };
        Fault { status, cause }
    }
}

impl fmt::Display for Syndrome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cause, Self { code, vendor }) = (self.fault().cause, self);
        write!(
            f,
            "{cause} (syndrome {code:#x}, vendor syndrome {vendor:#x})"
        )
    }
}
