//! Device memory as a DMA-BUF, which a network card can register.

// Calls the driver.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use rustix::io::{FdFlags, fcntl_setfd};
use ucs::{Error, Result, Status};

use super::device::Gpu;
use super::driver::Code;
use super::region::{Kind, Region};
use crate::DmaBuf;

pub fn export(gpu: &'static Gpu, range: Range<usize>, over_pcie: bool) -> Result<DmaBuf> {
    let (name, constants) = (gpu.vendor.name, &gpu.constants);
    let refused = |why: &str| {
        let message = format!("cannot export {name} memory as a DMA-BUF: {why}");
        Err(Error::new(Status::Unsupported, message))
    };
    let region = Region::of(gpu, range.start);
    if region.kind != Kind::Device {
        return refused("it is managed memory, or not on a GPU");
    }
    if over_pcie && constants.dmabuf_pcie_flag == 0 {
        let setting = gpu.vendor.setting("PCIE_MAPPING");
        return refused(&format!("the driver has no PCIe mapping; unset {setting}"));
    }
    let page = rustix::param::page_size();
    let (start, mut file) = (range.start / page * page, -1);
    let len = range.end.next_multiple_of(page) - start;
    let flags = u64::from(constants.dmabuf_pcie_flag) * u64::from(over_pcie);
    let exported = region.enter(gpu).and_then(|_entered| {
        let kind = constants.dmabuf_handle_type;
        // SAFETY: the call only writes its result, which is a new descriptor.
        unsafe {
            gpu.driver
                .dmabuf_export(&mut file, start, len, kind, flags)?;
            take_file(file)
        }
    });
    match exported {
        Ok(file) => Ok(DmaBuf {
            file,
            offset: (range.start - start) as u64,
        }),
        Err(_) if lacks_dmabuf(gpu, &region) => {
            refused("the GPU, or its kernel module, does not support that")
        }
        Err(code) => {
            let how = if over_pcie { " mapped over PCIe" } else { "" };
            let action = format_args!("export {name} memory as a DMA-BUF{how}");
            Err(gpu.driver.error(action, code))
        }
    }
}

/// Only explains a failure, since the attribute's number may be a guess.
fn lacks_dmabuf(gpu: &'static Gpu, region: &Region) -> bool {
    let (name, mut has) = (gpu.constants.device_has_dmabuf, 1);
    if let Ok(device) = gpu.device(region.ordinal)
        && name != 0
    {
        // SAFETY: the call only writes its result.
        let _ = unsafe { gpu.driver.device_attribute(&mut has, name, device.id) };
    }
    has == 0
}

/// Takes over a descriptor that the driver has just made.
///
/// # Safety
/// Unless `file` is negative, it must be open and nobody else's.
pub unsafe fn take_file(file: i32) -> Result<OwnedFd, Code> {
    if file < 0 {
        return Err(Code::INVALID_VALUE);
    }
    // SAFETY: the caller's promise.
    let file = unsafe { OwnedFd::from_raw_fd(file) };
    // A child that inherited it would keep the memory.
    let _ = fcntl_setfd(&file, FdFlags::CLOEXEC);
    Ok(file)
}
