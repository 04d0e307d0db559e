//! What the driver knows about an address.

// Calls the driver.
#![allow(unsafe_code)]

use super::device::{Device, Entered, Gpu};
use super::driver::{Code, Handle, PointerRecord, Roomy};

// Attributes that only CUDA is asked for.
const DEVICE_POINTER: u32 = 3;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;

const HIP_TYPE_MANAGED: u32 = 3;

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
        let names = &gpu.constants;
        if gpu.driver.calls.pointer_record.is_some() {
            let mut record = PointerRecord::default();
            // SAFETY: the call only writes its result.
            let _ = unsafe { gpu.driver.pointer_record(&mut record, address) };
            let managed = record.is_managed != 0 || record.memory_type == HIP_TYPE_MANAGED;
            return Self::new(gpu, record.memory_type.into(), managed.into());
        }
        let names = [names.pointer_memory_type, names.pointer_is_managed];
        let [memory_type, managed] = attributes(gpu, names, address);
        Self::new(gpu, memory_type, managed)
    }

    fn new(gpu: &Gpu, memory_type: u64, managed: u64) -> Self {
        match memory_type {
            _ if managed != 0 => Self::Managed,
            number if number == gpu.constants.type_device.into() => Self::Device,
            number if number == gpu.constants.type_host.into() => Self::Pinned,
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
    /// Null for memory from a pool, for virtual memory that the program mapped itself, and where
    /// the vendor has no contexts.
    pub context: Handle,
    pub ordinal: usize,
    /// Never given to another allocation of this process.
    pub id: u64,
    pub start: usize,
    pub len: usize,
}

impl Region {
    pub fn of(gpu: &'static Gpu, address: usize) -> Self {
        if gpu.driver.calls.pointer_attributes.is_none() {
            return Self::step_by_step(gpu, address);
        }
        let names = [
            gpu.constants.pointer_memory_type,
            gpu.constants.pointer_is_managed,
            gpu.constants.pointer_context,
            gpu.constants.pointer_device,
            gpu.constants.pointer_buffer_id,
            RANGE_START,
            RANGE_SIZE,
        ];
        let [memory_type, managed, context, ordinal, id, start, len] =
            attributes(gpu, names, address);
        match Kind::new(gpu, memory_type, managed) {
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

    fn step_by_step(gpu: &'static Gpu, address: usize) -> Self {
        let (kind, names) = (Kind::of(gpu, address), &gpu.constants);
        if kind == Kind::Pageable {
            return Self::default();
        }
        let [context, ordinal, id] = [
            names.pointer_context,
            names.pointer_device,
            names.pointer_buffer_id,
        ]
        .map(|name| attribute(gpu, name, address));
        let mut region = Self {
            kind,
            context: Handle(context as usize),
            ordinal: ordinal as usize,
            id,
            ..Self::default()
        };
        // The driver knows the range only on the memory's own device.
        if let Ok(_entered) = gpu.device(region.ordinal).and_then(Device::enter) {
            let Self { start, len, .. } = &mut region;
            // SAFETY: the call only writes its results.
            let _ = unsafe { gpu.driver.address_range(start, len, address) };
        }
        region
    }

    pub fn holds(&self, address: usize, len: usize) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset < self.len && len <= self.len - offset
    }

    /// Makes the context that allocated it current, or else its device.
    pub fn enter(&self, gpu: &'static Gpu) -> Result<Entered, Code> {
        match self.context {
            Handle::NULL => gpu.device(self.ordinal)?.enter(),
            // SAFETY: a context lives as long as its memory.
            context => unsafe { Entered::context(&gpu.driver, context) },
        }
    }

    /// Whether the gather kernel on `device`, which is current, may use its addresses.
    pub fn is_visible_to(&self, device: &Device) -> bool {
        match self.kind {
            _ if device.gpu.vendor.gather.is_none() => false,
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
pub fn attributes<const N: usize>(gpu: &Gpu, names: [u32; N], address: usize) -> [u64; N] {
    const {
        assert!(
            cfg!(target_endian = "little"),
            "narrow values fill low bytes"
        )
    };
    let mut values = [0; N];
    if gpu.driver.calls.pointer_attributes.is_none() {
        // Of host memory, the first answer is all that there is.
        for (value, name) in values.iter_mut().zip(names) {
            *value = attribute(gpu, name, address);
            if *value == 0 {
                break;
            }
        }
        return values;
    }
    // A setting may name an attribute with more than eight bytes.
    let mut rooms = [[0; 2]; N];
    let slots = rooms.each_mut().map(|room| room.as_mut_ptr());
    let (names, driver) = (names.as_ptr(), &gpu.driver);
    // SAFETY: there is a slot for each name, and none of CUDA's values has more than 16 bytes.
    // The address is only looked up.
    match unsafe { driver.pointer_attributes(N as u32, names, slots.as_ptr(), address) } {
        Ok(()) => rooms.map(|[value, _]| value),
        Err(_) => values,
    }
}

fn attribute(gpu: &Gpu, name: u32, address: usize) -> u64 {
    let mut value = Roomy::default();
    // SAFETY: there is room for any attribute's value. The address is only looked up.
    match name != 0 && unsafe { gpu.driver.pointer_attribute(&mut value, name, address) }.is_ok() {
        true => value[0],
        false => 0,
    }
}
