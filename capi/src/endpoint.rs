//! `ucp_ep_h`: opening, closing and asking about endpoints.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::ffi::{CString, c_char};
use std::ptr;
use std::rc::Rc;

use ucp::raw::{Close, EndpointId, MemoryType, Operation};
use ucs::Status;
use ucs::log::Level;

use crate::abi::*;
use crate::code::{Code, Reply, Result, invalid};
use crate::edge::{self, Fields, Out, Text, answer, entity_name, field, reply, status};
use crate::listener::{read_socket_address, socket_storage};
use crate::params::{Options, Params};
use crate::request::{Kind, Task};
use crate::submit::submit;
use crate::worker::Worker;

/// Its address is the engine's cookie for the endpoint.
pub struct Endpoint {
    worker: *const Worker,
    pub id: EndpointId,
    /// The callback for failure. Its argument is also what stream polling reports.
    on_error: Cell<ucp_err_handler_t>,
    user_data: Cell<Opaque>,
    name: Cell<Option<Name>>,
}

/// Owns a worker's endpoint handles. One that a peer opened lasts as long as the worker, unless
/// the program closes it, since the program may keep it for replies.
#[derive(Default)]
pub struct Handles {
    by_id: HashMap<EndpointId, Rc<Endpoint>>,
    /// The names of transports and devices that queries have pointed the program to.
    names: HashSet<CString>,
}

impl Handles {
    fn intern(&mut self, name: &str) -> *const c_char {
        let name = CString::new(name).unwrap_or_default();
        self.names.insert(name.clone());
        self.names
            .get(&name)
            .map_or(ptr::null(), |kept| kept.as_ptr())
    }
}

impl Endpoint {
    #[inline(always)]
    pub fn worker<'a>(&self) -> &'a Worker {
        // SAFETY: the worker owns its endpoints, and outlives any call on one.
        unsafe { &*self.worker }
    }

    pub fn as_opaque(&self) -> Opaque {
        ptr::from_ref(self).cast_mut().cast()
    }

    pub fn argument(&self) -> Opaque {
        self.on_error.get().arg
    }

    fn adjust(&self, params: Fields<ucp_ep_params_t>) {
        if let Some(handler) = field!(params.err_handler, UCP_EP_PARAM_FIELD_ERR_HANDLER) {
            self.on_error.set(handler);
        }
        if let Some(arg) = field!(params.user_data, UCP_EP_PARAM_FIELD_USER_DATA) {
            self.user_data.set(arg);
            self.on_error
                .update(|handler| ucp_err_handler_t { arg, ..handler });
        }
        // SAFETY: by the contract, the name is a C string.
        let read = |name| unsafe { Text::at(name) }.string();
        if let Some(name) = field!(params.name, UCP_EP_PARAM_FIELD_NAME).and_then(read) {
            self.name.set(Some(entity_name(&name)));
        }
    }
}

/// The handle of an endpoint, made on first use. It lives until the program closes it.
/// The worker's lock must be held.
#[inline]
pub fn handle_of(worker: &Worker, id: EndpointId) -> &Endpoint {
    let mut handle = worker.engine().cookie(id) as *const Endpoint;
    if handle.is_null() {
        handle = new_handle(worker, id);
    }
    // SAFETY: the worker owns the handle, and closing it clears the cookie.
    unsafe { &*handle }
}

#[cold]
fn new_handle(worker: &Worker, id: EndpointId) -> *const Endpoint {
    let mut handles = worker.endpoints.borrow_mut();
    let handle = Rc::as_ptr(handles.by_id.entry(id).or_insert_with(|| {
        Rc::new(Endpoint {
            worker,
            id,
            on_error: Cell::new(ucp_err_handler_t {
                cb: None,
                arg: ptr::null_mut(),
            }),
            user_data: Cell::default(),
            name: Cell::default(),
        })
    }));
    worker.engine().set_cookie(id, handle as u64);
    handle
}

/// Tells the program of a failure, unless it has closed the endpoint since.
#[cold]
pub fn failed(worker: &Worker, id: EndpointId, cause: Status) {
    let Some(ep) = worker.endpoints.borrow().by_id.get(&id).cloned() else {
        return;
    };
    let handler = ep.on_error.get();
    match handler.cb {
        // SAFETY: the program set this handler for such calls, and no cell is borrowed.
        Some(callback) => unsafe { callback(handler.arg, ep.as_opaque(), Code::from(cause).0) },
        None => ucs::log!(
            Level::Diag,
            "an endpoint with no error handler failed: {cause}"
        ),
    }
}

/// Failures are always noticed and reported, so `err_mode` does not matter.
fn open(worker: &Worker, params: Fields<ucp_ep_params_t>) -> Result<EndpointId> {
    let flags = field!(params.flags, UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
    let request = field!(params.conn_request, UCP_EP_PARAM_FIELD_CONN_REQUEST);
    let address = field!(params.address, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
    let server = field!(params.sockaddr, UCP_EP_PARAM_FIELD_SOCK_ADDR);
    let local = field!(params.local_sockaddr, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR);
    let mut engine = worker.engine();
    // SAFETY: by the contract, each address is readable, and a connection request is the box that
    // a listener's handler got, which ends here.
    let opened = unsafe {
        if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 {
            let server = server.ok_or_else(|| invalid("a client endpoint needs sockaddr"))?;
            let local = local.map(|local| read_socket_address(local)).transpose()?;
            let id = (flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0).then_some(worker.client_id);
            engine.dial(read_socket_address(server)?, local, id)
        } else if let Some(request) = request.filter(|request| !request.is_null()) {
            engine.accept(*Box::from_raw(request.cast()))
        } else if let Some(address) = address {
            engine.connect(edge::packed(address)?)
        } else {
            return Err(invalid(
                "an endpoint needs a worker address, a server or a conn_request",
            ));
        }
    };
    Ok(opened?)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_create(
    worker: &Worker,
    params: Fields<ucp_ep_params_t>,
    ep: Out<Opaque>,
) -> Code {
    status(|| {
        let _lock = worker.lock();
        let handle = handle_of(worker, open(worker, params)?);
        handle.adjust(params);
        ep.write(handle.as_opaque());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_modify_nb(ep: &Endpoint, params: Fields<ucp_ep_params_t>) -> Reply {
    reply(|| {
        let fixed = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | UCP_EP_PARAM_FIELD_SOCK_ADDR
            | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
        if params.with(fixed).is_some() {
            return Err(Code(UCS_ERR_INVALID_PARAM));
        }
        let _lock = ep.worker().lock();
        ep.adjust(params);
        Ok(Code::OK.into())
    })
}

/// An endpoint that the call frees, which a reference would not allow.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Doomed(*const Endpoint);

impl Doomed {
    fn parts<'a>(self) -> (&'a Worker, EndpointId) {
        // SAFETY: by the contract, the handle is live, and its worker outlives the call.
        unsafe { (&*ptr::from_ref((*self.0).worker()), (*self.0).id) }
    }
}

fn close(ep: Doomed, params: Params) -> Result<Reply> {
    let (worker, id) = ep.parts();
    let force = params.has_flag(UCP_EP_CLOSE_FLAG_FORCE);
    submit(
        worker,
        Task::bare(Kind::Control),
        params,
        |engine, cookie| {
            worker.endpoints.borrow_mut().by_id.remove(&id);
            engine.close(id, if force { Close::Force } else { Close::Flush }, cookie)
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nbx(ep: Doomed, params: Params) -> Reply {
    reply(|| close(ep, params))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nb(ep: Doomed, mode: u32) -> Reply {
    let flags = if mode == UCP_EP_CLOSE_MODE_FORCE {
        UCP_EP_CLOSE_FLAG_FORCE
    } else {
        0
    };
    reply(|| close(ep, Options::NONE.flags(flags).params()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_disconnect_nb(ep: Doomed) -> Reply {
    reply(|| close(ep, Params::NONE))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_destroy(ep: Doomed) {
    status(|| ep.parts().0.block_if_possible(|| close(ep, Params::NONE)));
}

/// Fills the program's array, whose entries may be shorter or longer than ours.
///
/// # Safety
/// The array must be as `list` describes it.
unsafe fn list_lanes(
    worker: &Worker,
    lanes: &[(&str, String)],
    mut list: ucp_transports_t,
) -> ucp_transports_t {
    let mut handles = worker.endpoints.borrow_mut();
    let lanes = &lanes[..lanes.len().min(list.num_entries as usize)];
    for (index, (transport, device)) in lanes.iter().enumerate() {
        let names = [handles.intern(transport), handles.intern(device)];
        let fitting = names
            .len()
            .min(list.entry_size / size_of::<*const c_char>());
        // SAFETY: as required above; only whole fields that fit the entry are written.
        unsafe {
            let entry = list.entries.byte_add(index * list.entry_size);
            ptr::copy_nonoverlapping(names.as_ptr(), entry.cast(), fitting);
        }
    }
    list.num_entries = lanes.len() as u32;
    list
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_query(ep: &Endpoint, attr: Fields<ucp_ep_attr_t>) -> Code {
    status(|| {
        let worker = ep.worker();
        let _lock = worker.lock();
        let info = || worker.engine().info(ep.id);
        let sockets = || info()?.sockets.ok_or(Status::Closed);
        let name = || {
            ep.name
                .get()
                .unwrap_or_else(|| entity_name(&format!("{ep:p}")))
        };
        answer!(attr.name, UCP_EP_ATTR_FIELD_NAME, name());
        answer!(
            attr.user_data,
            UCP_EP_ATTR_FIELD_USER_DATA,
            ep.user_data.get()
        );
        answer!(
            attr.local_sockaddr,
            UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR,
            socket_storage(sockets()?.0)
        );
        answer!(
            attr.remote_sockaddr,
            UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR,
            socket_storage(sockets()?.1)
        );
        if let Some(list) = field!(attr.transports, UCP_EP_ATTR_FIELD_TRANSPORTS) {
            // SAFETY: by the contract, the list describes the program's array.
            let list = unsafe { list_lanes(worker, &info()?.lanes, list) };
            answer!(attr.transports, UCP_EP_ATTR_FIELD_TRANSPORTS, list);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    ep: &Endpoint,
    param: Fields<ucp_ep_evaluate_perf_param_t>,
    attr: Fields<ucp_ep_evaluate_perf_attr_t>,
) -> Code {
    status(|| {
        let len = field!(param.message_size, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE)
            .ok_or_else(|| invalid("ucp_ep_evaluate_perf needs message_size"))?;
        let choice = (ep.worker())
            .with(|engine| engine.choice(ep.id, Operation::Tag, MemoryType::Host, len))?;
        answer!(
            attr.estimated_time,
            UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME,
            choice.seconds
        );
        Ok(())
    })
}
