//! What the driver knows about an address.

// Calls the driver.
#![allow(unsafe_code)]

use super::device::{Device, Gpu};
use super::driver::{Code, Handle};

const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;

const TYPE_HOST: u64 = 1;
const TYPE_DEVICE: u64 = 2;

/// Where memory is, as a GPU sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Host memory that the driver has never heard of.
    #[default]
    Pageable,
    Pinned,
    Device,
    Managed,
}

impl Kind {
    /// The fastest question. A driver that nobody has initialized stays so, and knows no memory.
    #[inline]
    pub fn of(gpu: &Gpu, address: usize) -> Self {
        let [memory_type, managed] = attributes(gpu, [MEMORY_TYPE, IS_MANAGED], address);
        Self::new(memory_type, managed)
    }

    fn new(memory_type: u64, managed: u64) -> Self {
        match memory_type {
            _ if managed != 0 => Self::Managed,
            TYPE_DEVICE => Self::Device,
            TYPE_HOST => Self::Pinned,
            _ => Self::Pageable,
        }
    }

    pub fn is_host(self) -> bool {
        matches!(self, Self::Pageable | Self::Pinned)
    }
}

/// One allocation. For pageable memory it is empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Region {
    pub kind: Kind,
    /// Null for memory from a pool, and for virtual memory that the program mapped itself.
    pub context: Handle,
    pub ordinal: usize,
    /// Never given to another allocation of this process.
    pub id: u64,
    pub start: usize,
    pub len: usize,
}

impl Region {
    pub fn of(gpu: &Gpu, address: usize) -> Self {
        let names = [
            MEMORY_TYPE,
            IS_MANAGED,
            CONTEXT,
            DEVICE_ORDINAL,
            BUFFER_ID,
            RANGE_START,
            RANGE_SIZE,
        ];
        let [memory_type, managed, context, ordinal, id, start, len] =
            attributes(gpu, names, address);
        match Kind::new(memory_type, managed) {
            Kind::Pageable => Self::default(),
            kind => Self {
                kind,
                context: Handle(context as usize),
                ordinal: ordinal as usize,
                id,
                start: start as usize,
                len: len as usize,
            },
        }
    }

    pub fn holds(&self, address: usize, len: usize) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset < self.len && len <= self.len - offset
    }

    /// Whether it is memory that the driver can name to other processes.
    pub fn is_shareable(&self) -> bool {
        self.kind == Kind::Device && self.context != Handle::NULL
    }

    /// Whether kernels on `device`, which is current, may use its addresses.
    pub fn is_visible_to(&self, device: &Device) -> bool {
        match self.kind {
            Kind::Pageable => false,
            Kind::Pinned => {
                attributes(device.gpu, [DEVICE_POINTER], self.start) == [self.start as u64]
            }
            Kind::Device | Kind::Managed => {
                self.ordinal == device.ordinal
                    && [Handle::NULL, device.context].contains(&self.context)
            }
        }
    }
}

/// Zero stands for whatever the driver does not know.
#[inline]
fn attributes<const N: usize>(gpu: &Gpu, names: [u32; N], address: usize) -> [u64; N] {
    const {
        assert!(
            cfg!(target_endian = "little"),
            "narrow values fill low bytes"
        )
    };
    let mut values = [0; N];
    let slots = values.each_mut().map(std::ptr::from_mut);
    // SAFETY: there is a slot for each name, none of whose values has more than eight bytes.
    // The address is only looked up.
    match unsafe {
        (gpu.driver.pointer_attributes)(N as u32, names.as_ptr(), slots.as_ptr(), address)
    } {
        Code::SUCCESS => values,
        _ => [0; N],
    }
}
