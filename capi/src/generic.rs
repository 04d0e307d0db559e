//! Operations on generic datatypes.
//!
//! A short tagged message is *staged*: packed before it is sent, or unpacked once it has arrived. The
//! engine then sees plain bytes, which it handles in a third of the instructions.

use std::ptr::NonNull;
use std::slice;

use ucp::raw::{Data, Engine, Iov, Operation, Packer, Posted};
use ucs::Status;

use crate::code::{Code, Reply, Result};
use crate::datatype::Packing;
use crate::params::Params;
use crate::pool::{Header, UserArea};
use crate::request::{Conversion, Kind, Role, Task};
use crate::submit::{Buffer, submit};
use crate::worker::Worker;

/// What each slot of a worker's `stages` holds.
pub const STAGE: UserArea = UserArea {
    size: 1024,
    init: None,
    cleanup: None,
};

/// [`transfer`](crate::submit::transfer) for a generic datatype.
#[inline(always)]
pub fn transfer(
    worker: &Worker,
    role: Role,
    (buffer, count): (Buffer, usize),
    (datatype, params): (u64, Params),
    post: impl Fn(&mut Engine, Data, u64) -> Posted,
) -> Result<Reply> {
    let packs = matches!(role.kind, Kind::Outbound(operation) if operation != Operation::Get);
    let _lock = worker.lock();
    // SAFETY: by the contract, the datatype and the buffer outlive the operation.
    let mut packing = unsafe { Packing::start(datatype, buffer.address(), count, !packs) }?;
    let (mut task, len, mut is_whole) = (Task::bare(role), packing.len, true);
    task.conversion = Conversion::Direct;
    if matches!(role.kind, Kind::Outbound(Operation::Tag) | Kind::TagReceive)
        && len <= STAGE.size
        && let Ok(slot) = worker.stages.get()
    {
        let start = Header::handle(slot).cast::<u8>();
        // SAFETY: the slot is ours, and its bytes are initialized and at least this many.
        let stage = unsafe { slice::from_raw_parts_mut(start, len) };
        is_whole = !packs || pack_all(&mut packing, stage);
        let address = start as usize;
        (task.conversion, task.range) = (Conversion::Staged, Iov { address, len });
    }
    submit(
        worker,
        task,
        params,
        #[inline(always)]
        |engine, cookie| {
            // SAFETY: the cookie is the operation's header, which stays where it is.
            let packer = unsafe {
                let place = &raw mut (*(cookie as *mut Header)).packing;
                place.write(packing);
                NonNull::new_unchecked(place)
            };
            let data = match task.conversion {
                _ if !is_whole => return Err(Status::InvalidParam).into(),
                Conversion::Staged => Data::host(task.range.address, task.range.len),
                _ => Data::Packed(packer),
            };
            post(engine, data, cookie)
        },
    )
    // SAFETY: the task has not started, so nothing else will end it.
    .inspect_err(|_| _ = unsafe { end(worker, &task, packing, (Err(Status::NoMemory), 0)) })
}

/// Returns false if the datatype stops short.
#[inline(always)]
fn pack_all(packing: &mut Packing, stage: &mut [u8]) -> bool {
    let mut filled = 0;
    while filled < stage.len() {
        match packing.pack(filled, &mut stage[filled..]) {
            0 => return false,
            count => filled = filled.saturating_add(count),
        }
    }
    true
}

/// Unpacks what a staged receive has got, and ends the datatype's run.
///
/// # Safety
/// [`transfer`] must have started the task with this run, and the engine be done with it. It must end
/// only once.
#[inline(always)]
pub unsafe fn end(
    worker: &Worker,
    task: &Task,
    mut packing: Packing,
    (mut result, received): (Result<(), Status>, usize),
) -> Code {
    if task.conversion == Conversion::Staged {
        let Iov { address, len } = task.range;
        if task.role.kind == Kind::TagReceive && result.is_ok() && received > 0 {
            // SAFETY: the range lies in the task's stage.
            let stage = unsafe { slice::from_raw_parts(address as *const u8, len) };
            result = packing.unpack(0, &stage[..received]);
        }
        // SAFETY: the stage came from that pool, and is no longer used.
        unsafe { worker.stages.put(Header::of(address as _)) };
    }
    // SAFETY: as required above.
    unsafe { packing.finish() };
    Code::of(result)
}
