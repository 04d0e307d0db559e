//! The host side of operations that GPU kernels start. Those need UCX's own device code, so no
//! memory list can be made; the counters are plain words, and work.

use ucp::raw::Iov;
use ucs::{Error, Status};

use crate::abi::*;
use crate::atomic::{load_word, store_word};
use crate::code::Code;
use crate::edge::{guard_or, status};
use crate::worker::Worker;

fn no_lists() -> Code {
    let message = "Ferrux has no operations that a GPU kernel starts; use ucp_put_nbx";
    status(|| Err(Error::new(Status::Unsupported, message).into()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_local_mem_list_create(_params: Opaque, _list: Opaque) -> Code {
    no_lists()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_remote_mem_list_create(_params: Opaque, _list: Opaque) -> Code {
    no_lists()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_get_mem_list_length(_list: Opaque) -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release(_list: Opaque) {}

fn counter(address: usize) -> Iov {
    Iov {
        address,
        len: size_of::<u64>(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_device_counter_init(
    worker: &Worker,
    _params: Opaque,
    address: usize,
) -> Code {
    // SAFETY: by the contract, the counter is writable.
    status(|| Ok(unsafe { store_word(&worker.context, counter(address), 0) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_device_counter_read(
    worker: &Worker,
    _params: Opaque,
    address: usize,
) -> u64 {
    guard_or(0, || {
        // SAFETY: by the contract, the counter is readable.
        unsafe { load_word(&worker.context, counter(address)) }.unwrap_or(0)
    })
}
