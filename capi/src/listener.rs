//! `ucp_listener_h`, `ucp_conn_request_h`, and C's socket addresses.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ptr;

use libc::{AF_INET, AF_INET6, sockaddr_in, sockaddr_in6, sockaddr_storage};
use rustix::net::SocketAddrAny;
use ucp::raw::{ConnectionRequest, ListenerId};

use crate::abi::*;
use crate::code::{Code, Result, invalid};
use crate::edge::{Fields, Out, answer, field, guard, status};
use crate::endpoint;
use crate::worker::Worker;

/// # Safety
/// `address.addr` must be null, or readable for `address.addrlen` bytes.
pub unsafe fn read_socket_address(address: ucs_sock_addr_t) -> Result<SocketAddr> {
    let wrong = || invalid("a socket address must be a whole IPv4 or IPv6 address");
    let given = address.addrlen as usize;
    if address.addr.is_null() || given < size_of::<sockaddr_in>() {
        return Err(wrong());
    }
    // SAFETY: as required above; no more than `given` bytes are read.
    let any = unsafe {
        let len = match (*address.addr).sa_family.into() {
            AF_INET => size_of::<sockaddr_in>(),
            AF_INET6 if given >= size_of::<sockaddr_in6>() => size_of::<sockaddr_in6>(),
            _ => return Err(wrong()),
        };
        SocketAddrAny::read(address.addr.cast(), len as _)
    };
    SocketAddr::try_from(any).map_err(|_| wrong())
}

pub fn socket_storage(address: SocketAddr) -> sockaddr_storage {
    let any = SocketAddrAny::from(address);
    // SAFETY: zeros are a valid `sockaddr_storage`, which has room for any address.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        let (source, len) = (any.as_ptr().cast::<u8>(), any.addr_len() as usize);
        ptr::copy_nonoverlapping(source, (&raw mut storage).cast(), len);
        storage
    }
}

#[derive(Clone, Copy)]
struct Handler {
    callback: unsafe extern "C" fn(Opaque, Opaque),
    argument: Opaque,
    /// The deprecated kind, which gets an endpoint rather than a request.
    accepts_all: bool,
}

/// The handlers of a worker's listeners, by cookie. No cookie is used twice, as an event may
/// outlast its listener.
#[derive(Default)]
pub struct Handlers {
    by_cookie: HashMap<u64, Handler>,
    last_cookie: u64,
}

struct Listener<'a> {
    worker: &'a Worker,
    id: ListenerId,
    cookie: u64,
    address: SocketAddr,
}

/// Hands a client to its listener's handler.
#[cold]
pub fn reached(worker: &Worker, cookie: u64, request: Box<ConnectionRequest>) {
    let Some(handler) = worker.listeners.borrow().by_cookie.get(&cookie).copied() else {
        return worker.engine().reject(*request);
    };
    let subject = if handler.accepts_all {
        let accepted = worker.engine().accept(*request);
        match accepted {
            Ok(id) => endpoint::handle_of(worker, id).as_opaque(),
            Err(error) => return ucs::warn!("cannot accept a client: {error}"),
        }
    } else {
        Box::into_raw(request).cast()
    };
    // SAFETY: the program set this handler for such calls, and no cell is borrowed.
    unsafe { (handler.callback)(subject, handler.argument) };
}

fn handler(params: Fields<ucp_listener_params_t>) -> Option<Handler> {
    let accept = field!(
        params.accept_handler,
        UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER
    );
    let decide = field!(params.conn_handler, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    let (callback, argument) = match (accept, decide) {
        (Some(handler), None) => (handler.cb?, handler.arg),
        (None, Some(handler)) => (handler.cb?, handler.arg),
        _ => return None,
    };
    Some(Handler {
        callback,
        argument,
        accepts_all: accept.is_some(),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_create<'a>(
    worker: &'a Worker,
    params: Fields<ucp_listener_params_t>,
    listener: Out<Box<Listener<'a>>>,
) -> Code {
    status(|| {
        let address = field!(params.sockaddr, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR)
            .ok_or_else(|| invalid("a listener needs sockaddr"))?;
        // SAFETY: by the contract, the address is readable.
        let address = unsafe { read_socket_address(address) }?;
        let handler = handler(params)
            .ok_or_else(|| invalid("a listener needs either conn_handler or accept_handler"))?;
        let _lock = worker.lock();
        let mut handlers = worker.listeners.borrow_mut();
        handlers.last_cookie += 1;
        let cookie = handlers.last_cookie;
        let (id, address) = worker.engine().listen(address, cookie)?;
        handlers.by_cookie.insert(cookie, handler);
        listener.write(Box::new(Listener {
            worker,
            id,
            cookie,
            address,
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: Box<Listener>) {
    guard(|| {
        let Listener {
            worker, id, cookie, ..
        } = *listener;
        let _lock = worker.lock();
        worker.listeners.borrow_mut().by_cookie.remove(&cookie);
        worker.engine().unlisten(id);
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(listener: &Listener, attr: Fields<ucp_listener_attr_t>) -> Code {
    answer!(
        attr.sockaddr,
        UCP_LISTENER_ATTR_FIELD_SOCKADDR,
        socket_storage(listener.address)
    );
    Code::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_reject(listener: &Listener, request: Box<ConnectionRequest>) -> Code {
    status(|| {
        listener.worker.with(|engine| engine.reject(*request));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    request: &ConnectionRequest,
    attr: Fields<ucp_conn_request_attr_t>,
) -> Code {
    status(|| {
        let (address, id) = (request.client_address(), request.client_id());
        answer!(
            attr.client_address,
            UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR,
            socket_storage(address)
        );
        answer!(
            attr.client_id,
            UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID,
            id.unwrap_or(0)
        );
        Ok(())
    })
}
