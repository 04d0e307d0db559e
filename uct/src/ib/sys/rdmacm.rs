//! librdmacm, bound at run time.

use std::ffi::{c_int, c_void};

use libc::{sockaddr, sockaddr_storage};

use super::layout::{c_constants, c_structs};
use super::{Context, c_functions};

c_structs! { structure_facts;
    prefix ("struct rdma_event_channel") struct Channel {
        fd: c_int,
    }
    prefix ("struct rdma_cm_id") struct Id {
        verbs: *mut Context,
        channel: *mut Channel,
        context: usize,
        qp: *mut c_void,
        local as "route.addr.src_storage": sockaddr_storage,
        remote as "route.addr.dst_storage": sockaddr_storage,
        path as "": [u64; 7],
        ps: u32,
        port_num: u8,
    }
    ("struct rdma_conn_param") struct ConnParam {
        private_data: *const u8,
        private_data_len: u8,
        others as "": [u8; 6],
        qp_num: u32,
    }
    prefix ("struct rdma_cm_event") struct Event {
        id: *mut Id,
        listen_id: *mut Id,
        event: u32,
        status: c_int,
        private_data as "param.ud.private_data": *const u8,
        private_data_len as "param.ud.private_data_len": u8,
    }
}

c_constants! { constant_facts, "RDMA_";
    u32 {
        PS_UDP = 0x111,
        CM_EVENT_ADDR_RESOLVED = 0,
        CM_EVENT_ROUTE_RESOLVED = 2,
        CM_EVENT_CONNECT_REQUEST = 4,
        CM_EVENT_UNREACHABLE = 7,
        CM_EVENT_ESTABLISHED = 9,
    }
}

/// The status of a SIDR reply from a host where nobody listens, in the InfiniBand specification.
pub const SIDR_UNSUPPORTED: c_int = 1;
/// The private data of a SIDR request, less the kernel's own header.
pub const SIDR_REQUEST_DATA: usize = 180;

c_functions! {
    /// The calls of librdmacm. Those that return -1 leave the reason in `errno`.
    struct RdmaCm, "rdma_";
    required {
        create_event_channel() -> *mut Channel;
        destroy_event_channel(*mut Channel);
        create_id(*mut Channel, &mut *mut Id, usize, u32) -> c_int;
        destroy_id(*mut Id) -> c_int;
        bind_addr(*mut Id, *const sockaddr) -> c_int;
        listen(*mut Id, c_int) -> c_int;
        resolve_addr(*mut Id, *const sockaddr, *const sockaddr, c_int) -> c_int;
        resolve_route(*mut Id, c_int) -> c_int;
        connect(*mut Id, &mut ConnParam) -> c_int;
        accept(*mut Id, &mut ConnParam) -> c_int;
        get_cm_event(*mut Channel, &mut *mut Event) -> c_int;
        ack_cm_event(*mut Event) -> c_int;
    }
    optional {}
}

#[cfg(test)]
#[test]
#[ignore = "needs the headers of librdmacm-dev"]
fn layouts_match_the_headers() {
    let facts = [structure_facts(), constant_facts()].concat();
    super::layout::check("rdma/rdma_cma.h", &facts);
}
