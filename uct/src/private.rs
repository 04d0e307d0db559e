//! Descriptors and mappings that a forked child does not keep.
//!
//! A peer learns of our death when our sockets close, so a child that held them would hide it. And
//! a child that tidies up must not write to its parent's rings. So in the child, each such
//! descriptor becomes an inert one of the same number, and each such mapping private zeros.

// Registers fork handlers, which replace descriptors and mappings behind their owners' backs.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;
use std::{fs, ptr, thread};

use rustix::mm::{self, MapFlags, ProtFlags};

struct Registry {
    descriptors: BTreeSet<RawFd>,
    /// Lengths by address.
    mappings: BTreeMap<usize, usize>,
    /// The descriptors of devices, whose libraries map them at addresses that only the kernel tells.
    devices: BTreeSet<RawFd>,
    /// Those mappings' addresses and lengths, as the last fork found them.
    device_mappings: Vec<(usize, usize)>,
}

/// The standard mutex, since a child can unlock that whichever threads were waiting for it.
static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    descriptors: BTreeSet::new(),
    mappings: BTreeMap::new(),
    devices: BTreeSet::new(),
    device_mappings: Vec::new(),
});

thread_local! {
    /// Held across a fork, so that the child finds the registry complete.
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Registry>>>> =
        const { Cell::new(None) };
}

fn registry() -> MutexGuard<'static, Registry> {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are functions of this library, and the C library forgets them if it is
    // unloaded. If memory is short they are left out, and children keep everything.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(hold), Some(resume), Some(cut)) });
    lock()
}

fn lock() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn hold() {
    let mut registry = lock();
    registry.device_mappings = mappings_of(&registry.devices);
    FORKING.set(Some(ManuallyDrop::new(registry)));
}

fn mappings_of(files: &BTreeSet<RawFd>) -> Vec<(usize, usize)> {
    let path = |number| fs::read_link(format!("/proc/self/fd/{number}")).ok();
    let paths: Vec<_> = files.iter().filter_map(path).collect();
    if paths.is_empty() {
        return Vec::new();
    }
    let parse = |line: &str| {
        let (range, path) = (line.split(' ').next()?, line.rsplit(' ').next()?);
        paths.iter().find(|it| it.as_os_str() == path)?;
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        Some((start?, end? - start?))
    };
    let table = fs::read("/proc/self/maps").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    table.lines().filter_map(parse).collect()
}

extern "C" fn resume() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

/// Runs in the child, and makes only system calls.
extern "C" fn cut() {
    let Some(registry) = FORKING.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    if let Some(&first) = registry.descriptors.first() {
        // SAFETY: this thread is the only one, and the number is filled again before it goes on.
        // Closing it makes room, should the parent have used up its descriptors.
        let inert = unsafe { (libc::close(first), open_inert()).1 };
        for &number in registry.descriptors.iter().filter(|&&it| it != inert) {
            replace(number, inert);
        }
        if !registry.descriptors.contains(&inert) {
            // SAFETY: it was opened above, and has no other owner.
            unsafe { libc::close(inert) };
        }
    }
    let own = registry.mappings.iter().map(|(&start, &len)| (start, len));
    for (address, len) in own.chain(registry.device_mappings.iter().copied()) {
        let start = ptr::with_exposed_provenance_mut(address);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range stays mapped, and its owner allows for another process changing it.
        let _ =
            unsafe { mm::mmap_anonymous(start, len, ProtFlags::READ | ProtFlags::WRITE, flags) };
    }
}

/// A descriptor on which every socket call fails, or else -1.
fn open_inert() -> RawFd {
    // SAFETY: the call takes no pointer.
    unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) }
}

fn replace(number: RawFd, with: RawFd) {
    // SAFETY: `number` stays open for its owner, who can only see calls on it fail.
    unsafe { libc::dup3(with, number, libc::O_CLOEXEC) };
}

/// A descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct Private(ManuallyDrop<OwnedFd>);

impl Private {
    /// Keeps what `open` returns. No thread can fork meanwhile, so it must not block, nor open or
    /// drop another of these.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut registry = registry();
        let descriptor = open()?;
        registry.descriptors.insert(descriptor.as_raw_fd());
        Ok(Self(ManuallyDrop::new(descriptor)))
    }

    /// For a process that is exiting: takes the chosen descriptors from their owners, who are left
    /// with inert ones.
    pub(crate) fn confiscate(wanted: impl Fn(BorrowedFd<'_>) -> bool) -> Vec<Self> {
        // `exit` may have been called from a signal handler that interrupted the lock's holder.
        let pause = |_| thread::sleep(Duration::from_millis(1));
        let Some(registry) = (0..100).find_map(|_| REGISTRY.try_lock().map_err(pause).ok()) else {
            return Vec::new();
        };
        let mut inert = None;
        let take = |&number: &RawFd| {
            // SAFETY: a registered descriptor is open, and the lock keeps it so.
            let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
            let copy = wanted(descriptor).then(|| descriptor.try_clone_to_owned())?;
            let copy = ManuallyDrop::new(copy.ok()?);
            replace(number, *inert.get_or_insert_with(open_inert));
            Some(Self(copy))
        };
        registry.descriptors.iter().filter_map(take).collect()
    }
}

impl AsFd for Private {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.descriptors.remove(&self.0.as_raw_fd());
        // SAFETY: this is its last use. Under the lock, no fork comes between the two steps.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

/// Keeps a library's descriptor of a device, and every mapping of that device, from forked
/// children, until this is dropped. Either would keep a dead parent's queues answering.
pub(crate) struct PrivateDevice(RawFd);

impl PrivateDevice {
    /// # Safety
    /// The descriptor must stay open for that long.
    pub unsafe fn new(number: RawFd) -> Self {
        let mut registry = registry();
        registry.descriptors.insert(number);
        registry.devices.insert(number);
        Self(number)
    }
}

impl Drop for PrivateDevice {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.descriptors.remove(&self.0);
        registry.devices.remove(&self.0);
    }
}

/// Keeps a range of shared memory from forked children, until this is dropped.
pub(crate) struct PrivateRange(usize);

impl PrivateRange {
    /// # Safety
    /// The range must stay mapped for that long, and its users must allow for any change to it.
    pub unsafe fn new(address: usize, len: usize) -> Self {
        registry().mappings.insert(address, len);
        Self(address)
    }
}

impl Drop for PrivateRange {
    fn drop(&mut self) {
        registry().mappings.remove(&self.0);
    }
}
