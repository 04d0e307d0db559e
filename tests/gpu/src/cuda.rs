//! What an application does with the driver, apart from Ferrux.

// Calls the driver.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use libloading::Library;

// SAFETY: it is the driver or its stand-in.
static DRIVER: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new(crate::library()) }.expect("the driver loads"));

/// Calls the driver with word-sized arguments, and expects success.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        type Call = unsafe extern "C" fn($(call!(@word $argument)),*) -> i32;
        // SAFETY: each use passes what the call is documented to take.
        let code = unsafe { DRIVER.get::<Call>(stringify!($name)).unwrap()($($argument),*) };
        assert_eq!(code, 0, stringify!($name));
    }};
    (@word $argument:expr) => { usize };
}

fn out<T>(place: &mut T) -> usize {
    std::ptr::from_mut(place) as usize
}

/// How often the stand-in has done each thing in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counts {
    /// 1 once it was initialized.
    pub initialized: u64,
    /// Contexts made.
    pub contexts: u64,
    /// Copies put on a stream.
    pub copies: u64,
    /// Kernels launched.
    pub launches: u64,
    /// Allocations named to other processes.
    pub exports: u64,
    /// Allocations of other processes that were mapped.
    pub opens: u64,
    /// How many of those still are.
    pub mapped: u64,
    /// Ranges of the program's host memory that are pinned now.
    pub registered: u64,
}

/// The stand-in's counts. A real driver has none.
pub fn counts() -> Option<Counts> {
    let mut counts = Counts::default();
    // SAFETY: the stand-in fills a struct of this layout.
    unsafe {
        let read = DRIVER.get::<unsafe extern "C" fn(&mut Counts)>("standin_counts");
        read.ok()?(&mut counts);
    }
    Some(counts)
}

/// The stand-in's call that maps device memory for a stand-in network card.
pub fn card_window() -> unsafe extern "C" fn(usize, usize) -> usize {
    // SAFETY: it takes an address and a length.
    *unsafe { DRIVER.get("standin_window") }.unwrap()
}

/// The number of GPUs.
pub fn devices() -> usize {
    let mut count = 0;
    call!(cuInit(0));
    call!(cuDeviceGetCount(out(&mut count)));
    count
}

/// The calling thread's context, or 0.
pub fn current_context() -> usize {
    let mut context = 0;
    call!(cuCtxGetCurrent(out(&mut context)));
    context
}

/// Makes a device's primary context the thread's current one, and returns it.
pub fn use_device(device: usize) -> usize {
    let mut context = 0;
    call!(cuInit(0));
    call!(cuDevicePrimaryCtxRetain(out(&mut context), device));
    call!(cuCtxPushCurrent_v2(context));
    context
}

fn leave_context() {
    call!(cuCtxPopCurrent_v2(out(&mut 0usize)));
}

/// The ways that a program gets memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The heap.
    Host,
    /// `cuMemHostAlloc`.
    Pinned,
    /// `cuMemAlloc`.
    Device,
    /// `cuMemAlloc` in a context of the program's own.
    OwnContext,
    /// `cuMemAllocManaged`.
    Managed,
    /// `cuMemAllocAsync`.
    Pool,
    /// `cuMemCreate` and `cuMemMap`, in chunks of [`Memory::CHUNK`] bytes.
    Virtual,
    /// A pool that allows descriptors.
    SharedPool,
    /// Chunks that allow descriptors, as PyTorch's expandable segments do.
    SharedVirtual,
}

impl Origin {
    /// Every way.
    pub const ALL: [Self; 9] = [
        Self::Host,
        Self::Pinned,
        Self::Device,
        Self::OwnContext,
        Self::Managed,
        Self::Pool,
        Self::Virtual,
        Self::SharedPool,
        Self::SharedVirtual,
    ];

    /// Those that another process can map.
    pub const SHAREABLE: [Self; 4] = [
        Self::Device,
        Self::OwnContext,
        Self::SharedPool,
        Self::SharedVirtual,
    ];
}

/// An allocation. No method changes the thread's current context.
pub struct Memory {
    origin: Origin,
    context: usize,
    address: usize,
    len: usize,
    _heap: Vec<u8>,
}

impl Memory {
    /// The unit of virtual memory.
    pub const CHUNK: usize = 2 << 20;

    /// Memory on the first GPU.
    pub fn new(origin: Origin, len: usize) -> Self {
        Self::on(0, origin, len)
    }

    /// Memory on the first GPU that holds `bytes`.
    pub fn holding(origin: Origin, bytes: &[u8]) -> Self {
        let memory = Self::new(origin, bytes.len());
        memory.write(0, bytes);
        memory
    }

    /// Memory on any GPU.
    pub fn on(device: usize, origin: Origin, len: usize) -> Self {
        let mut context = use_device(device);
        let (size, mut address, mut heap) = (len.max(1), 0, Vec::new());
        match origin {
            Origin::Host => {
                heap = vec![0; size];
                address = heap.as_mut_ptr() as usize;
            }
            Origin::Pinned => call!(cuMemHostAlloc(out(&mut address), size, 0)),
            Origin::Device => call!(cuMemAlloc_v2(out(&mut address), size)),
            Origin::OwnContext => {
                context = *OWN_CONTEXT;
                call!(cuCtxPushCurrent_v2(context));
                call!(cuMemAlloc_v2(out(&mut address), size));
                leave_context();
            }
            Origin::Managed => call!(cuMemAllocManaged(out(&mut address), size, 1)),
            Origin::Pool => {
                call!(cuMemAllocAsync(out(&mut address), size, 0));
                call!(cuCtxSynchronize());
            }
            Origin::SharedPool => {
                call!(cuMemAllocFromPoolAsync(
                    out(&mut address),
                    size,
                    *SHARED_POOL,
                    0
                ));
                call!(cuCtxSynchronize());
            }
            Origin::Virtual | Origin::SharedVirtual => {
                call!(cuMemAddressReserve(
                    out(&mut address),
                    reserved(len),
                    0,
                    0,
                    0
                ));
                chunks(address, len).for_each(|chunk| map_chunk(device, origin, chunk));
            }
        }
        leave_context();
        Self {
            origin,
            context,
            address,
            len,
            _heap: heap,
        }
    }

    /// Puts a new chunk in the place of one of virtual memory on the first GPU.
    pub fn replace_chunk(&self, index: usize) {
        let chunk = self.address + index * Self::CHUNK;
        use_device(0);
        call!(cuMemUnmap(chunk, Self::CHUNK));
        map_chunk(0, self.origin, chunk);
        leave_context();
    }

    /// Where it starts.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Its length.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Copies `bytes` into it.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        self.copy(self.address + offset, bytes.as_ptr() as usize, bytes.len());
    }

    /// A copy of a part.
    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= self.len);
        let mut bytes = vec![0; len];
        self.copy(bytes.as_mut_ptr() as usize, self.address + offset, len);
        bytes
    }

    /// A copy of all of it.
    pub fn to_vec(&self) -> Vec<u8> {
        self.read(0, self.len)
    }

    fn copy(&self, target: usize, source: usize, len: usize) {
        call!(cuCtxPushCurrent_v2(self.context));
        call!(cuMemcpy(target, source, len));
        // The stand-in's copy has ended, and waiting would hide the lateness of others.
        if counts().is_none() {
            call!(cuCtxSynchronize());
        }
        leave_context();
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        call!(cuCtxPushCurrent_v2(self.context));
        match self.origin {
            Origin::Host => {}
            Origin::Virtual | Origin::SharedVirtual => {
                for chunk in chunks(self.address, self.len) {
                    call!(cuMemUnmap(chunk, Self::CHUNK));
                }
                call!(cuMemAddressFree(self.address, reserved(self.len)));
            }
            Origin::Pinned => call!(cuMemFreeHost(self.address)),
            _ => call!(cuMemFree_v2(self.address)),
        }
        leave_context();
    }
}

static OWN_CONTEXT: LazyLock<usize> = LazyLock::new(|| {
    let mut context = 0;
    call!(cuCtxCreate_v2(out(&mut context), 0, 0));
    leave_context();
    context
});

const PINNED: u32 = 1;
const DESCRIPTOR: u32 = 1;
const ON_DEVICE: u32 = 1;
const READ_WRITE: u32 = 3;

/// The first GPU must be current.
static SHARED_POOL: LazyLock<usize> = LazyLock::new(|| {
    let (mut properties, mut pool) = ([0; 22], 0);
    properties[..3].copy_from_slice(&[PINNED, DESCRIPTOR, ON_DEVICE]);
    call!(cuMemPoolCreate(out(&mut pool), out(&mut properties)));
    pool
});

/// Leaves a hole after the chunks, as an expandable segment has.
fn reserved(len: usize) -> usize {
    len.max(1).next_multiple_of(Memory::CHUNK) + Memory::CHUNK
}

fn chunks(address: usize, len: usize) -> impl Iterator<Item = usize> {
    (address..address + len.max(1)).step_by(Memory::CHUNK)
}

fn map_chunk(device: usize, origin: Origin, address: usize) {
    let (types, mut chunk) = (DESCRIPTOR * u32::from(origin == Origin::SharedVirtual), 0);
    let mut properties = [PINNED, types, ON_DEVICE, device as u32, 0, 0, 0, 0];
    let mut access = [ON_DEVICE, device as u32, READ_WRITE];
    call!(cuMemCreate(
        out(&mut chunk),
        Memory::CHUNK,
        out(&mut properties),
        0
    ));
    call!(cuMemMap(address, Memory::CHUNK, 0, chunk, 0));
    call!(cuMemRelease(chunk));
    call!(cuMemSetAccess(address, Memory::CHUNK, out(&mut access), 1));
}
