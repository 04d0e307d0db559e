//! `ucp_worker_h`: an engine, and the callbacks and handles that C attaches to it.
//!
//! Callbacks may call the library again, so everything that changes sits in a cell, and no cell is
//! borrowed while a callback runs.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::hint::cold_path;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use rustix::event::epoll::{self, EventData, EventFlags};
use ucp::raw::{self, Engine, Event, MAX_ACTIVE_HEADER, MemoryType, Waker};
use ucs::{Error, Heap};

use crate::abi::*;
use crate::code::{Code, Result, invalid};
use crate::context::Context;
use crate::edge::{self, Fields, Lent, Out, Text, answer, entity_name, field, guard, status};
use crate::pool::Pool;
use crate::{active, endpoint, generic, listener, sgl};

/// Room for the text of `ucp_request_query`.
const MAX_REQUEST_TEXT: usize = 200;

pub struct Worker {
    /// Dropped first: it points into the requests and batches.
    engine: RefCell<Engine>,
    /// Only in multi-thread mode. It is held while callbacks run, as programs expect.
    lock: Option<ReentrantMutex<()>>,
    /// Whether it has no lock, and its context no device: then every buffer is plain.
    pub is_simple: bool,
    /// Where buffers are plain on any other worker with no lock.
    heap: Heap,
    pub pool: Pool,
    /// Room for the packed form of short [`generic`] messages.
    pub stages: Pool,
    /// Events that were taken from the engine in a search for another one.
    pub backlog: RefCell<VecDeque<Event>>,
    /// Whether there are any, which every progress call asks.
    pub backlogged: Cell<bool>,
    /// Whether a running handler reads bytes that polling the engine would overwrite.
    pub lending: Cell<bool>,
    /// Whether the program may be asleep on `fd`.
    pub watched: Cell<bool>,
    /// Whether the engine had a row after the last send that went at once. Never, if it is shared.
    pub has_row: Cell<bool>,
    pub active: RefCell<active::Handlers>,
    pub endpoints: RefCell<endpoint::Handles>,
    pub listeners: RefCell<listener::Handlers>,
    pub batches: RefCell<sgl::Batches>,
    pub context: Arc<raw::Context>,
    pub waker: Waker,
    /// The engine's descriptor, for sleeping without the lock.
    pub fd: RawFd,
    /// The program's epoll set, if it gave one for `fd` to join.
    pub program_epoll: Option<RawFd>,
    pub name: String,
    pub client_id: u64,
    thread_mode: u32,
}

impl Worker {
    fn new(context: &Context, params: Fields<ucp_worker_params_t>) -> Result<Self> {
        let thread_mode = field!(params.thread_mode, UCP_WORKER_PARAM_FIELD_THREAD_MODE)
            .unwrap_or(UCS_THREAD_MODE_SINGLE);
        if thread_mode > UCS_THREAD_MODE_MULTI {
            return Err(invalid(format!("{thread_mode} is not a thread mode")));
        }
        let alignment = field!(params.am_alignment, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT);
        let active = active::Handlers::new(alignment.unwrap_or(1))?;
        let engine = Engine::new(&context.raw)?;
        let name = field!(params.name, UCP_WORKER_PARAM_FIELD_NAME)
            // SAFETY: by the contract, the name is a C string.
            .and_then(|name| unsafe { Text::at(name) }.string())
            .unwrap_or_else(|| format!("{:016x}", engine.id()));
        Ok(Self {
            lock: (thread_mode == UCS_THREAD_MODE_MULTI).then(ReentrantMutex::default),
            is_simple: thread_mode != UCS_THREAD_MODE_MULTI
                && (context.raw.memory_types().iter()).all(|it| it == MemoryType::Host),
            heap: match thread_mode {
                UCS_THREAD_MODE_MULTI => Heap::NONE,
                _ => context.raw.heap(),
            },
            pool: Pool::new(context.user_area)?,
            stages: Pool::new(generic::STAGE)?,
            backlog: RefCell::default(),
            backlogged: Cell::new(false),
            lending: Cell::new(false),
            watched: Cell::new(false),
            has_row: Cell::new(false),
            active: RefCell::new(active),
            endpoints: RefCell::default(),
            listeners: RefCell::default(),
            batches: RefCell::default(),
            context: context.raw.clone(),
            waker: engine.waker(),
            fd: engine.fd().as_raw_fd(),
            program_epoll: join_epoll(engine.fd(), params)?,
            name,
            client_id: field!(params.client_id, UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            thread_mode,
            engine: RefCell::new(engine),
        })
    }

    /// Must be held for every use of the worker's cells.
    #[inline(always)]
    #[must_use]
    pub fn lock(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        #[cold]
        #[inline(never)]
        fn acquire(lock: &ReentrantMutex<()>) -> ReentrantMutexGuard<'_, ()> {
            lock.lock()
        }
        self.lock.as_ref().map(acquire)
    }

    /// Whether several threads may use it at once.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.lock.is_some()
    }

    /// Whether it takes no lock, and this address is plainly in host memory.
    #[inline(always)]
    pub fn is_plain_at(&self, address: usize) -> bool {
        self.is_simple || {
            cold_path();
            self.heap.holds(address)
        }
    }

    /// The engine, for a caller that holds the lock.
    #[inline(always)]
    pub fn engine(&self) -> RefMut<'_, Engine> {
        self.engine.borrow_mut()
    }

    /// The same, but none in place of a panic if the engine is running.
    #[inline(always)]
    pub fn idle_engine(&self) -> Option<RefMut<'_, Engine>> {
        self.engine
            .try_borrow_mut()
            .inspect_err(|_| cold_path())
            .ok()
    }

    /// One use of that which leaves no mark on the cell. Stores are what limits the shortest calls.
    ///
    /// # Safety
    /// The lock must be held, if there is one. `action` must not reach the engine another way, so it
    /// may run none of the program's code.
    #[inline(always)]
    pub unsafe fn if_idle<T>(&self, action: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T> {
        drop(self.idle_engine()?);
        // SAFETY: as required above, and nothing has borrowed it.
        unsafe { self.while_idle(action) }
    }

    /// The same without the check, for a loop that has made it once.
    ///
    /// # Safety
    /// As for [`if_idle`](Self::if_idle), and the engine must not be borrowed.
    #[inline(always)]
    pub unsafe fn while_idle<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        // SAFETY: nothing has borrowed it, and nothing will until `action` returns.
        action(unsafe { &mut *self.engine.as_ptr() })
    }

    /// Takes the lock for one use of the engine.
    #[inline(always)]
    pub fn with<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let _lock = self.lock();
        action(&mut self.engine())
    }

    fn lend_address(&self, flags: u32) -> Result<(Opaque, usize)> {
        let network_only = flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY != 0;
        let address = self.with(|engine| engine.address(network_only));
        Ok((edge::lend_bytes(&address)?, address.len()))
    }
}

/// Adds `fd` to the program's epoll set, if it names one. Closing `fd` takes it out again.
fn join_epoll(fd: BorrowedFd, params: Fields<ucp_worker_params_t>) -> Result<Option<RawFd>> {
    let Some(set) = field!(params.event_fd, UCP_WORKER_PARAM_FIELD_EVENT_FD) else {
        return Ok(None);
    };
    if set < 0 {
        return Err(invalid("event_fd is not a descriptor"));
    }
    let events = field!(params.events, UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
    let mut flags = EventFlags::IN;
    flags.set(EventFlags::ET, events & UCP_WAKEUP_EDGE != 0);
    let data = field!(params.user_data, UCP_WORKER_PARAM_FIELD_USER_DATA).unwrap_or_default();
    // SAFETY: by the contract, the descriptor is open.
    let borrowed = unsafe { BorrowedFd::borrow_raw(set) };
    epoll::add(borrowed, fd, EventData::new_ptr(data), flags)
        .map_err(|cause| Error::os("add the worker to the epoll set in event_fd", cause))?;
    Ok(Some(set))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(
    context: &Context,
    params: Fields<ucp_worker_params_t>,
    worker: Out<Box<Worker>>,
) -> Code {
    status(|| {
        worker.write(Box::new(Worker::new(context, params)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(worker: Option<Box<Worker>>) {
    guard(|| drop(worker));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: &Worker, attr: Fields<ucp_worker_attr_t>) -> Code {
    status(|| {
        if attr.with(UCP_WORKER_ATTR_FIELD_ADDRESS).is_some() {
            let flags = field!(attr.address_flags, UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS);
            let (address, len) = worker.lend_address(flags.unwrap_or(0))?;
            answer!(attr.address, UCP_WORKER_ATTR_FIELD_ADDRESS, address);
            answer!(attr.address_length, UCP_WORKER_ATTR_FIELD_ADDRESS, len);
        }
        answer!(
            attr.thread_mode,
            UCP_WORKER_ATTR_FIELD_THREAD_MODE,
            worker.thread_mode
        );
        answer!(
            attr.max_am_header,
            UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER,
            MAX_ACTIVE_HEADER
        );
        answer!(
            attr.name,
            UCP_WORKER_ATTR_FIELD_NAME,
            entity_name(&worker.name)
        );
        answer!(
            attr.max_debug_string,
            UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING,
            MAX_REQUEST_TEXT
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(
    worker: &Worker,
    address: Out<Opaque>,
    len: Out<usize>,
) -> Code {
    status(|| {
        let lent = worker.lend_address(0)?;
        address.write(lent.0);
        len.write(lent.1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_release_address(_worker: Opaque, address: Lent) {
    edge::release_bytes(address);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_address_query(
    address: Opaque,
    attr: Fields<ucp_worker_address_attr_t>,
) -> Code {
    status(|| {
        // SAFETY: by the contract, this is a worker's address.
        let id = Engine::id_of(unsafe { edge::packed(address) }?)?;
        answer!(attr.worker_uid, UCP_WORKER_ADDRESS_ATTR_FIELD_UID, id);
        Ok(())
    })
}
