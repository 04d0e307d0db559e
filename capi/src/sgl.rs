//! Puts and gets of scatter-gather lists. Each run of elements that share a key is one part for
//! the engine, and the request completes with the last part.

use std::collections::HashMap;
use std::ptr::{self, NonNull};
use std::slice;

use ucp::raw::{Block, Operation, Outcome, Posted, PutOptions, RemoteKey, RequestId};
use ucs::Status;

use crate::abi::*;
use crate::code::{Reply, Result, invalid};
use crate::edge::{Fields, field};
use crate::endpoint::Endpoint;
use crate::params::Params;
use crate::request::{Request, Role, Task};
use crate::rma::required;
use crate::submit::{Buffer, submit};
use crate::worker::Worker;

/// Marks a part's cookie. The rest is its request's, which is an aligned address.
const PART: u64 = 1;

#[inline(always)]
pub fn is_part(cookie: u64) -> bool {
    cookie & PART != 0
}

pub fn part_of(cookie: u64) -> u64 {
    cookie | PART
}

pub struct Batch {
    parts: Vec<RequestId>,
    /// What the engine's lists point into.
    _blocks: Vec<Block>,
    pending: usize,
    result: Result<(), Status>,
}

impl Batch {
    pub fn pending(&self) -> usize {
        self.pending
    }
}

/// Cancels every part of a request's list, if it has one.
pub fn cancel(worker: &Worker, cookie: u64) {
    if let Some(batch) = worker.batches.borrow().get(&part_of(cookie)) {
        batch
            .parts
            .iter()
            .for_each(|&part| worker.engine().cancel(part));
    }
}

/// The lists under way, by their parts' cookie.
pub type Batches = HashMap<u64, Batch>;

#[inline(never)]
pub fn part_completed(worker: &Worker, cookie: u64, outcome: Outcome) {
    let mut batches = worker.batches.borrow_mut();
    let batch = batches
        .get_mut(&cookie)
        .expect("a batch outlives its parts");
    batch.pending -= 1;
    batch.result = batch.result.and(outcome.result);
    if batch.pending == 0 {
        let result = batch.result;
        batches.remove(&cookie);
        drop(batches);
        // SAFETY: the request was pending for these parts alone.
        unsafe { Request::complete(cookie & !PART, Outcome { result, ..outcome }) };
    }
}

/// The blocks of a list, and for each run of them its key and its end.
type Plan<'a> = (Vec<Block>, Vec<(&'a RemoteKey, usize)>);

/// # Safety
/// The descriptors must be valid, with `count` entries in each of their arrays.
unsafe fn plan<'a>(
    local: Fields<ucp_dt_local_sgl_t>,
    remote: Fields<ucp_dt_remote_sgl_t>,
    count: usize,
) -> Result<Plan<'a>> {
    macro_rules! array {
        ($fields:ident.$name:ident, $bit:expr) => {
            (field!($fields.$name, $bit).filter(|first| !first.is_null()))
                // SAFETY: as required above.
                .map(|first| unsafe { slice::from_raw_parts(first, count) })
        };
    }
    let missing = || invalid("an SGL needs buffers, lengths, remote_addrs and rkeys");
    let buffers = array!(local.buffers, UCP_DT_LOCAL_SGL_FIELD_BUFFERS).ok_or_else(missing)?;
    let lengths = array!(local.lengths, UCP_DT_LOCAL_SGL_FIELD_LENGTHS).ok_or_else(missing)?;
    let repeats = array!(local.counts, UCP_DT_LOCAL_SGL_FIELD_COUNTS);
    let strides = array!(local.strides, UCP_DT_LOCAL_SGL_FIELD_STRIDES);
    let targets = array!(remote.remote_addrs, UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS);
    let keys = array!(remote.rkeys, UCP_DT_REMOTE_SGL_FIELD_RKEYS);
    let (targets, keys) = targets.zip(keys).ok_or_else(missing)?;
    let remote_lengths = array!(remote.lengths, UCP_DT_REMOTE_SGL_FIELD_LENGTHS);

    let (mut blocks, mut runs): Plan = (Vec::with_capacity(count), Vec::new());
    for (index, &len) in lengths.iter().enumerate() {
        let repeats = repeats.map_or(1, |repeats| repeats[index]);
        let stride = strides.map_or(0, |strides| strides[index]);
        let total = len.checked_mul(repeats);
        if total.is_none() || remote_lengths.is_some_and(|lengths| total != Some(lengths[index])) {
            return Err(invalid(format!(
                "the lengths of SGL element {index} do not match"
            )));
        }
        if total == Some(0) {
            continue;
        }
        // Strided blocks lie one after another in the peer.
        blocks.try_reserve(repeats).map_err(|_| Status::NoMemory)?;
        blocks.extend((0..repeats).map(|repeat| Block {
            local: buffers[index].wrapping_add(repeat.wrapping_mul(stride)),
            remote: targets[index].wrapping_add((repeat * len) as u64),
            len,
        }));
        // SAFETY: as required above, this is null or a live key.
        let key = required(unsafe { keys[index].cast::<RemoteKey>().as_ref() })?;
        match runs.last_mut() {
            Some((last, end)) if ptr::eq(*last, key) => *end = blocks.len(),
            _ => runs.push((key, blocks.len())),
        }
    }
    Ok((blocks, runs))
}

#[inline(never)]
pub fn access(
    operation: Operation,
    ep: &Endpoint,
    (buffer, count): (Buffer, usize),
    params: Params,
) -> Result<Reply> {
    if params.remote_datatype() != Some(UCP_DATATYPE_SGL)
        || params.remote_count().is_some_and(|remote| remote != count)
    {
        return Err(invalid(
            "a local SGL needs a remote SGL with as many elements",
        ));
    }
    let remote = params.remote().unwrap_or_default() as usize;
    // SAFETY: by the contract, these are the descriptors of an SGL with `count` elements.
    let (blocks, runs) = unsafe { plan(Fields::at(buffer.address()), Fields::at(remote), count) }?;
    let (worker, id, memory) = (ep.worker(), ep.id, params.memory());
    let task = Task::bare(Role::outbound(operation, id));
    submit(worker, task, params, |engine, cookie| {
        let cookie = part_of(cookie);
        let (mut start, mut parts, mut result) = (0, Vec::new(), Ok(()));
        for (key, end) in runs {
            let part = NonNull::from(&blocks[start..end]);
            start = end;
            // SAFETY: the batch keeps the list, and by the contract the program keeps the buffers.
            let posted = unsafe {
                match operation {
                    Operation::Put => {
                        engine.put_list(id, part, memory, key, PutOptions::default(), cookie)
                    }
                    _ => engine.get_list(id, part, memory, key, cookie),
                }
            };
            match posted {
                Posted::Done(outcome) => result = result.and(outcome.result),
                Posted::Pending(id) => parts.push(id),
            }
        }
        let Some(&last) = parts.last() else {
            return Posted::Done(Outcome {
                result,
                len: 0,
                word: 0,
            });
        };
        let batch = Batch {
            _blocks: blocks,
            pending: parts.len(),
            parts,
            result,
        };
        worker.batches.borrow_mut().insert(cookie, batch);
        Posted::Pending(last)
    })
}
