//! libgdrapi, which maps device memory for the CPU.

// Loads the library and calls into it.
#![allow(unsafe_code)]

use std::error::Error as _;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use libloading::Library;
use parking_lot::Mutex;
use ucs::{Error, Result, Status};

/// Only the library's copies may be called from several threads at once.
static TURN: Mutex<()> = Mutex::new(());

/// The unit in which a GPU's memory is pinned.
pub const PAGE: usize = 64 << 10;

/// Names a pinned range.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Pinned(u64);

#[derive(Default)]
#[repr(C)]
struct Info {
    /// The device address that the mapping starts at.
    start: usize,
    len: usize,
    rest: [u64; 4],
}

type CopyCall = unsafe extern "C" fn(Pinned, usize, usize, usize) -> i32;

/// An open session of the library.
pub struct Gdr {
    session: usize,
    close: unsafe extern "C" fn(usize) -> i32,
    pin: unsafe extern "C" fn(usize, usize, usize, u64, u32, &mut Pinned) -> i32,
    unpin: unsafe extern "C" fn(usize, Pinned) -> i32,
    map: unsafe extern "C" fn(usize, Pinned, &mut usize, usize) -> i32,
    unmap: unsafe extern "C" fn(usize, Pinned, usize, usize) -> i32,
    info: unsafe extern "C" fn(usize, Pinned, &mut Info) -> i32,
    write: CopyCall,
    read: CopyCall,

    /// A forked child must leave the pins to its parent.
    process: u32,
    _library: Library,
}

fn check(action: &str, code: i32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::os(action, io::Error::from_raw_os_error(code.abs()))),
    }
}

impl Gdr {
    pub fn open(path: &str) -> Result<Arc<Self>> {
        let missing = |failure: libloading::Error| {
            let cause = failure.source().unwrap_or(&failure);
            let remedy = "install gdrcopy 2, or give its path in UCX_GDR_COPY_LIBRARY";
            Error::new(
                Status::NoDevice,
                format!("cannot load libgdrapi: {cause}; {remedy}"),
            )
        };
        // SAFETY: the library is gdrcopy's, or what the user named in its place. Its calls have
        // these signatures in every release 2, and it stays loaded for as long as they exist.
        unsafe {
            let library = Library::new(path).map_err(missing)?;
            macro_rules! call {
                ($name:literal) => {
                    *library.get($name).map_err(missing)?
                };
            }
            let open: unsafe extern "C" fn() -> usize = call!("gdr_open");
            let mut gdr = Self {
                session: 0,
                close: call!("gdr_close"),
                pin: call!("gdr_pin_buffer"),
                unpin: call!("gdr_unpin_buffer"),
                map: call!("gdr_map"),
                unmap: call!("gdr_unmap"),
                info: call!("gdr_get_info"),
                write: call!("gdr_copy_to_mapping"),
                read: call!("gdr_copy_from_mapping"),

                process: std::process::id(),
                _library: library,
            };
            gdr.session = open();
            if gdr.session == 0 {
                let text = "libgdrapi cannot open /dev/gdrdrv; load the gdrdrv kernel module \
                            (Docker: --device /dev/gdrdrv)";
                return Err(Error::new(Status::NoDevice, text));
            }
            Ok(Arc::new(gdr))
        }
    }

    fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }
}

impl Drop for Gdr {
    fn drop(&mut self) {
        if self.session != 0 && self.is_ours() {
            // SAFETY: each window holds the session, so none is left.
            unsafe { (self.close)(self.session) };
        }
    }
}

/// Whole pages of device memory, mapped for the library's copies.
pub struct Window {
    gdr: Arc<Gdr>,
    pinned: Pinned,
    /// The CPU's address, once it is mapped.
    mapping: usize,
    /// The device's addresses.
    pages: Range<usize>,
}

impl Window {
    /// The memory's context must be current.
    pub fn open(gdr: &Arc<Gdr>, range: Range<usize>) -> Result<Self> {
        let pages = range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE);
        let (session, len, mut pinned) = (gdr.session, pages.len(), Pinned::default());
        let alone = |call: &mut dyn FnMut() -> i32| (TURN.lock(), call()).1;
        // SAFETY: the kernel checks the range, and the call only writes its result.
        let code =
            alone(&mut || unsafe { (gdr.pin)(session, pages.start, len, 0, 0, &mut pinned) });
        check("pin it", code)?;
        let mut window = Self {
            gdr: Arc::clone(gdr),
            pinned,
            mapping: 0,
            pages,
        };
        let (mut mapping, mut info) = (0, Info::default());
        // SAFETY: the range is pinned, and the call only writes its result.
        let code = alone(&mut || unsafe { (gdr.map)(session, pinned, &mut mapping, len) });
        check("map it", code)?;
        window.mapping = mapping;
        // SAFETY: the same.
        let code = alone(&mut || unsafe { (gdr.info)(session, pinned, &mut info) });
        check("query it", code)?;
        if info.start > window.pages.start || info.start + len.min(info.len) < range.end {
            return Err(Error::new(Status::Io, "the mapping does not cover it"));
        }
        window.pages = info.start..info.start + len;
        Ok(window)
    }

    fn place(&self, device: usize, len: usize) -> usize {
        assert!(self.pages.start <= device && device + len <= self.pages.end);
        self.mapping + (device - self.pages.start)
    }

    /// # Safety
    /// `host` must be readable and `device` writable for `len` bytes.
    pub unsafe fn write(&self, device: usize, host: usize, len: usize) -> bool {
        // SAFETY: the caller's promise, and the place lies in the mapping.
        unsafe { (self.gdr.write)(self.pinned, self.place(device, len), host, len) == 0 }
    }

    /// # Safety
    /// `host` must be writable for `len` bytes.
    pub unsafe fn read(&self, device: usize, host: usize, len: usize) -> bool {
        // SAFETY: the caller's promise, and the place lies in the mapping.
        unsafe { (self.gdr.read)(self.pinned, host, self.place(device, len), len) == 0 }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let gdr = &*self.gdr;
        if gdr.is_ours() {
            let _alone = TURN.lock();
            // SAFETY: undoes what `open` did.
            unsafe {
                if self.mapping != 0 {
                    (gdr.unmap)(gdr.session, self.pinned, self.mapping, self.pages.len());
                }
                (gdr.unpin)(gdr.session, self.pinned);
            }
        }
    }
}
