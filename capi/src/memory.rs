//! `ucp_mem_h` and `ucp_rkey_h`: mapped memory, and the keys that let peers reach it.

use std::ffi::c_int;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use ucp::raw::{Access, Iov, MemoryType, Region, RemoteKey};
use ucs::{Error, Status};

use crate::abi::*;
use crate::code::{Code, Result, invalid};
use crate::context::Context;
use crate::edge::{self, Fields, Lent, Out, answer, field, guard, status};
use crate::endpoint::Endpoint;

/// The first values of `ucs_memory_type_t`, by the names that Ferrux gives them too.
const MEMORY_NAMES: [&str; 5] = ["host", "cuda", "cuda-managed", "rocm", "rocm-managed"];

/// `None` if the type must be looked up.
#[inline]
pub fn memory_type(number: u32) -> Option<MemoryType> {
    match number {
        UCS_MEMORY_TYPE_HOST => Some(MemoryType::Host),
        _ => memory_named(MEMORY_NAMES.get(number as usize)?),
    }
}

pub fn memory_named(name: &str) -> Option<MemoryType> {
    (MemoryType::ALL.iter().copied()).find(|memory| memory.name().eq_ignore_ascii_case(name))
}

pub fn memory_number(memory: MemoryType) -> u32 {
    let position = MEMORY_NAMES.iter().position(|&name| name == memory.name());
    position.map_or(UCS_MEMORY_TYPE_UNKNOWN, |number| number as u32)
}

pub struct Memory {
    /// Dropped while the pages are still mapped.
    _locked: Option<LockedPages>,
    pub region: Region,
    /// Dropped after the region that covers it.
    _fixed: Option<FixedPages>,
}

struct LockedPages(Iov);

impl Drop for LockedPages {
    fn drop(&mut self) {
        // SAFETY: unlocking changes no byte, and fails harmlessly if the pages have gone.
        let _ = unsafe { mm::munlock(self.0.address as Opaque, self.0.len) };
    }
}

/// Pages at an address of the program's choice.
struct FixedPages(Iov);

impl FixedPages {
    /// # Safety
    /// Whatever was mapped in the range is lost.
    unsafe fn new(range: Iov) -> Result<Self> {
        let (rights, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::FIXED,
        );
        // SAFETY: as required above.
        unsafe { mm::mmap_anonymous(range.address as Opaque, range.len, rights, flags) }
            .map_err(|cause| Error::os(format_args!("allocate at {:#x}", range.address), cause))?;
        Ok(Self(range))
    }
}

impl Drop for FixedPages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and the program has given them up.
        let _ = unsafe { mm::munmap(self.0.address as Opaque, self.0.len) };
    }
}

fn access(rights: u32) -> Access {
    let mut access = Access::empty();
    access.set(Access::READ, rights & UCP_MEM_MAP_PROT_REMOTE_READ != 0);
    access.set(Access::WRITE, rights & UCP_MEM_MAP_PROT_REMOTE_WRITE != 0);
    access
}

fn check_flags(flags: u32, range: Iov) -> Result {
    let has = |wanted| flags & wanted == wanted;
    let on_page = range.address.is_multiple_of(rustix::param::page_size());
    if has(UCP_MEM_MAP_FIXED) && !(has(UCP_MEM_MAP_ALLOCATE) && on_page && range.address != 0) {
        Err(invalid(
            "UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and a page's address",
        ))
    } else if has(UCP_MEM_MAP_NONBLOCK | UCP_MEM_MAP_LOCK) {
        Err(invalid(
            "UCP_MEM_MAP_NONBLOCK and UCP_MEM_MAP_LOCK exclude each other",
        ))
    } else if range.address == 0 && !has(UCP_MEM_MAP_ALLOCATE) {
        Err(invalid(
            "ucp_mem_map needs an address, or UCP_MEM_MAP_ALLOCATE",
        ))
    } else {
        Ok(())
    }
}

/// As in UCX on a host with no such adapter.
fn no_exported_handles() -> Code {
    ucs::debug!("exported memory handles need an adapter that shares its registrations");
    Code(UCS_ERR_UNSUPPORTED)
}

fn map(context: &Context, params: Fields<ucp_mem_map_params_t>) -> Result<Memory> {
    let exported = field!(
        params.exported_memh_buffer,
        UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER
    );
    if exported.is_some_and(|buffer| !buffer.is_null()) {
        return Err(no_exported_handles());
    }
    let mut range = Iov {
        address: field!(params.address, UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or(0),
        len: field!(params.length, UCP_MEM_MAP_PARAM_FIELD_LENGTH)
            .ok_or_else(|| invalid("ucp_mem_map needs a length"))?,
    };
    let mut flags = field!(params.flags, UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
    let access = field!(params.prot, UCP_MEM_MAP_PARAM_FIELD_PROT).map_or(Access::all(), access);
    let number = field!(params.memory_type, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
        .filter(|&number| number != UCS_MEMORY_TYPE_UNKNOWN);
    let unknown = || {
        Error::new(
            Status::Unsupported,
            "Ferrux does not offer this memory type",
        )
    };
    let mut memory = number
        .map(|number| memory_type(number).ok_or_else(unknown))
        .transpose()?;
    if range.len == 0 {
        (range.address, flags, memory) = (0, 0, Some(MemoryType::Host));
    } else {
        check_flags(flags, range)?;
    }

    let allocated = memory.unwrap_or_default();
    let mut fixed = None;
    let region = match flags & (UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED) {
        UCP_MEM_MAP_ALLOCATE => context.raw.allocate(range.len, allocated, access),
        // SAFETY: by the contract, the range stays valid until it is unmapped.
        0 => unsafe { context.raw.map(range, memory, access) },
        _ if allocated != MemoryType::Host => {
            return Err(invalid(
                "only host memory can be allocated at a fixed address",
            ));
        }
        // SAFETY: the program has set the range aside, and the pages outlive the region.
        _ => unsafe {
            fixed = Some(FixedPages::new(range)?);
            context.raw.map(range, Some(MemoryType::Host), access)
        },
    }?;
    let lock = flags & UCP_MEM_MAP_LOCK != 0 && region.memory() == MemoryType::Host;
    if lock {
        // SAFETY: the region's pages are mapped.
        unsafe { mm::mlock(region.range().address as Opaque, range.len) }
            .map_err(|cause| Error::os("lock the memory (see `ulimit -l`)", cause))?;
    }
    Ok(Memory {
        _locked: lock.then(|| LockedPages(region.range())),
        region,
        _fixed: fixed,
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_map(
    context: &Context,
    params: Fields<ucp_mem_map_params_t>,
    memory: Out<Box<Memory>>,
) -> Code {
    status(|| {
        memory.write(Box::new(map(context, params)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_context: Opaque, memory: Option<Box<Memory>>) -> Code {
    status(|| {
        memory
            .map(drop)
            .ok_or_else(|| invalid("the memory handle is null"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(memory: &Memory, attr: Fields<ucp_mem_attr_t>) -> Code {
    status(|| {
        let region = &memory.region;
        answer!(
            attr.address,
            UCP_MEM_ATTR_FIELD_ADDRESS,
            region.range().address
        );
        answer!(attr.length, UCP_MEM_ATTR_FIELD_LENGTH, region.range().len);
        answer!(
            attr.mem_type,
            UCP_MEM_ATTR_FIELD_MEM_TYPE,
            memory_number(region.memory())
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(
    _context: Opaque,
    memory: &Memory,
    params: Fields<ucp_mem_advise_params_t>,
) -> Code {
    status(|| {
        let wrong = Code(UCS_ERR_INVALID_PARAM);
        let address = field!(params.address, UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS).ok_or(wrong)?;
        let len = field!(params.length, UCP_MEM_ADVISE_PARAM_FIELD_LENGTH).ok_or(wrong)?;
        let advice = field!(params.advice, UCP_MEM_ADVISE_PARAM_FIELD_ADVICE).ok_or(wrong)?;
        let whole = memory.region.range();
        let end = (address.checked_sub(whole.address)).and_then(|offset| offset.checked_add(len));
        if end.is_none_or(|end| end > whole.len) || advice > UCP_MADV_WILLNEED {
            return Err(wrong);
        }
        if advice == UCP_MADV_WILLNEED && memory.region.memory() == MemoryType::Host {
            let skew = address % rustix::param::page_size();
            // SAFETY: this advice changes no byte. It is a hint, so a failure does not matter.
            let _ =
                unsafe { mm::madvise((address - skew) as Opaque, len + skew, Advice::WillNeed) };
        }
        Ok(())
    })
}

fn pack(memory: &Memory, packed: Out<Opaque>, len: Out<usize>) -> Result {
    let key = memory.region.pack_key();
    packed.write(edge::lend_bytes(&key)?);
    len.write(key.len());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_pack(
    memory: &Memory,
    params: Fields<ucp_memh_pack_params_t>,
    packed: Out<Opaque>,
    len: Out<usize>,
) -> Code {
    status(
        || match field!(params.flags, UCP_MEMH_PACK_PARAM_FIELD_FLAGS) {
            Some(flags) if flags & UCP_MEMH_PACK_FLAG_EXPORT != 0 => Err(no_exported_handles()),
            _ => pack(memory, packed, len),
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _context: Opaque,
    memory: &Memory,
    packed: Out<Opaque>,
    len: Out<usize>,
) -> Code {
    status(|| pack(memory, packed, len))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_buffer_release(packed: Lent, _params: Opaque) {
    edge::release_bytes(packed);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_buffer_release(packed: Lent) {
    edge::release_bytes(packed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_rkey_unpack(
    ep: &Endpoint,
    packed: Opaque,
    key: Out<Box<RemoteKey>>,
) -> Code {
    status(|| {
        // SAFETY: by the contract, this is a packed key.
        let packed = unsafe { edge::packed(packed) }?;
        key.write(Box::new(
            ep.worker()
                .with(|engine| engine.unpack_key(ep.id, packed))?,
        ));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(key: &RemoteKey, remote: u64, local: Out<usize>) -> Code {
    status(|| {
        // Programs tell "not mapped here" from a real failure by these two codes.
        local.write(key.local_address(remote).map_err(|cause| match cause {
            Status::OutOfRange | Status::InvalidAddress => Code(UCS_ERR_INVALID_ADDR),
            _ => Code(UCS_ERR_UNREACHABLE),
        })?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: Opaque,
    first: &RemoteKey,
    second: &RemoteKey,
    params: Fields<ucp_rkey_compare_params_t>,
    order: Option<Out<c_int>>,
) -> Code {
    status(|| {
        let order = (order.filter(|_| params.mask() == 0))
            .ok_or_else(|| invalid("ucp_rkey_compare needs a result and an empty field_mask"))?;
        order.write(first.identity().cmp(&second.identity()) as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(key: Option<Box<RemoteKey>>) {
    guard(|| drop(key));
}
