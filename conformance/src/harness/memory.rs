//! A buffer of any memory type.

// Copies through raw addresses, as transports do.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::Arc;

use uct::{Allocation, Exposure, MemoryDomain, MemoryType, Purpose, Registration, registry};

use super::Subject;

pub const BOTH_RIGHTS: Purpose = Purpose::Region {
    read: true,
    write: true,
};

enum Backing {
    Host(Box<UnsafeCell<[u8]>>),
    Device(Box<dyn Allocation>, Arc<dyn MemoryDomain>),
}

pub struct Memory {
    // Dropped before the memory.
    pub registration: Option<Arc<dyn Registration>>,
    memory: MemoryType,
    backing: Backing,
    pub len: usize,
}

impl Memory {
    /// Device memory comes from whichever transport serves its type.
    pub fn holding(subject: &Subject, memory: MemoryType, bytes: &[u8]) -> Self {
        let len = bytes.len();
        if memory == MemoryType::Host {
            let plain = Box::into_raw(Box::<[u8]>::from(bytes));
            // SAFETY: a cell has the layout of its contents.
            let backing = Backing::Host(unsafe { Box::from_raw(plain as *mut UnsafeCell<[u8]>) });
            return Self {
                registration: None,
                memory,
                backing,
                len,
            };
        }
        let domain = (registry::COMPONENTS.iter())
            .filter_map(|component| (component.open)(&subject.settings).ok())
            .find(|domain| domain.device_memory().contains(memory))
            .expect("a transport serves the memory type");
        let allocation = domain.allocate(memory, len).unwrap();
        let source = bytes.as_ptr().expose_provenance();
        // SAFETY: both are `len` bytes long.
        unsafe { domain.copy(allocation.address(), source, len) }.unwrap();
        let backing = Backing::Device(allocation, domain);
        Self {
            registration: None,
            memory,
            backing,
            len,
        }
    }

    pub fn address(&self) -> usize {
        match &self.backing {
            Backing::Host(cell) => cell.get().expose_provenance(),
            Backing::Device(allocation, _) => allocation.address(),
        }
    }

    /// Lets peers' cards reach all of it, and returns their key.
    pub fn expose(&mut self, domain: &dyn MemoryDomain, purpose: Purpose) -> Vec<u8> {
        let (range, memory) = (self.address()..self.address() + self.len, self.memory);
        // SAFETY: the bytes are in a cell or on a device, and outlive the registration.
        let registration = unsafe {
            domain.expose(Exposure {
                range,
                memory,
                purpose,
            })
        };
        self.registration
            .insert(registration.unwrap())
            .key()
            .to_vec()
    }

    /// What it holds. No transfer may be under way.
    pub fn contents(&self) -> Vec<u8> {
        match &self.backing {
            // SAFETY: nothing writes it meanwhile.
            Backing::Host(cell) => unsafe { &*cell.get() }.to_vec(),
            Backing::Device(_, domain) => {
                let mut bytes = vec![0; self.len];
                let target = bytes.as_mut_ptr().expose_provenance();
                // SAFETY: both are `len` bytes long.
                unsafe { domain.copy(target, self.address(), self.len) }.unwrap();
                bytes
            }
        }
    }
}
