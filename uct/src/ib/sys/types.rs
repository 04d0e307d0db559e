//! The structures and constants of `infiniband/verbs.h` that are used.

// A binding names every field of a structure and every value of an enumeration, used or not.
#![allow(dead_code)]

use std::ffi::{c_char, c_int, c_void};

use super::layout::{c_constants, c_structs};

/// The calls that the header inlines: each goes through the device's context.
pub type PollCq = unsafe extern "C" fn(*mut Cq, c_int, *mut Wc) -> c_int;
pub type NotifyCq = unsafe extern "C" fn(*mut Cq, c_int) -> c_int;
pub type PostSend = unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int;
pub type PostRecv<Queue> = unsafe extern "C" fn(*mut Queue, *mut RecvWr, *mut *mut RecvWr) -> c_int;

c_structs! {
    structure_facts;

    ("struct ibv_device") struct Device {
        ops as "_ops": [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }
    prefix ("struct ibv_context") struct Context {
        device: *mut Device,
        first_ops as "": [usize; 11],
        poll_cq as "ops.poll_cq": Option<PollCq>,
        req_notify_cq as "ops.req_notify_cq": Option<NotifyCq>,
        cq_ops as "": [usize; 7],
        post_srq_recv as "ops.post_srq_recv": Option<PostRecv<Srq>>,
        qp_ops as "": [usize; 4],
        post_send as "ops.post_send": Option<PostSend>,
        post_recv as "ops.post_recv": Option<PostRecv<Qp>>,
        last_ops as "": [usize; 5],
        cmd_fd: c_int,
        async_fd: c_int,
    }
    ("struct ibv_device_attr") struct DeviceAttr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: u32,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int,
        max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int,
        atomic_cap: u32,
        other_limits as "": [c_int; 11],
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    ("struct ibv_port_attr") struct PortAttr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
    }
    ("struct ibv_gid_entry") struct GidEntry {
        gid: [u64; 2],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    ("struct ibv_async_event") struct AsyncEvent {
        element: usize,
        event_type: u32,
    }
    ("struct ibv_pd") struct Pd {
        context: *mut Context,
        handle: u32,
    }
    ("struct ibv_mr") struct Mr {
        context: *mut Context,
        pd: *mut Pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    ("struct ibv_comp_channel") struct Channel {
        context: *mut Context,
        fd: c_int,
        refcnt: c_int,
    }
    prefix ("struct ibv_cq") struct Cq {
        context: *mut Context,
        channel: *mut Channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
    }
    prefix ("struct ibv_srq") struct Srq {
        context: *mut Context,
    }
    prefix ("struct ibv_qp") struct Qp {
        context: *mut Context,
        qp_context: *mut c_void,
        pd: *mut Pd,
        send_cq: *mut Cq,
        recv_cq: *mut Cq,
        srq: *mut Srq,
        handle: u32,
        qp_num: u32,
    }
    prefix ("struct ibv_ah") struct Ah {
        context: *mut Context,
    }
    ("struct ibv_ah_attr") struct AhAttr {
        dgid as "grh.dgid": [u64; 2],
        flow_label as "grh.flow_label": u32,
        sgid_index as "grh.sgid_index": u8,
        hop_limit as "grh.hop_limit": u8,
        traffic_class as "grh.traffic_class": u8,
        grh_padding as "": u8,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    ("struct ibv_srq_init_attr") struct SrqInitAttr {
        srq_context: *mut c_void,
        max_wr as "attr.max_wr": u32,
        max_sge as "attr.max_sge": u32,
        srq_limit as "attr.srq_limit": u32,
    }
    ("struct ibv_qp_cap") struct QpCap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    ("struct ibv_qp_init_attr") struct QpInitAttr {
        qp_context: *mut c_void,
        send_cq: *mut Cq,
        recv_cq: *mut Cq,
        srq: *mut Srq,
        cap: QpCap,
        qp_type: u32,
        sq_sig_all: c_int,
    }
    ("struct ibv_qp_attr") struct QpAttr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: QpCap,
        ah_attr: AhAttr,
        alt_ah_attr: AhAttr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
    ("struct ibv_sge") struct Sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    ("struct ibv_recv_wr") struct RecvWr {
        wr_id: u64,
        next: *mut RecvWr,
        sg_list: *mut Sge,
        num_sge: c_int,
    }
    ("struct ibv_send_wr") struct SendWr {
        wr_id: u64,
        next: *mut SendWr,
        sg_list: *mut Sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: Target,
        others as "": [u64; 7],
    }
    ("__typeof__(((struct ibv_send_wr *)0)->wr.rdma)") struct RdmaTarget {
        remote_addr: u64,
        rkey: u32,
    }
    ("__typeof__(((struct ibv_send_wr *)0)->wr.atomic)") struct AtomicTarget {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }
    ("__typeof__(((struct ibv_send_wr *)0)->wr.ud)") struct UdTarget {
        ah: *mut Ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }
    ("struct ibv_wc") struct Wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}

/// Where a send request leads, by its opcode and the type of its queue pair.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Target {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
    pub ud: UdTarget,
}

c_constants! {
    constant_facts, "IBV_";

    c_int {
        TRANSPORT_IB = 0,
        QP_STATE = 1,
        QP_ACCESS_FLAGS = 1 << 3,
        QP_PKEY_INDEX = 1 << 4,
        QP_PORT = 1 << 5,
        QP_QKEY = 1 << 6,
        QP_AV = 1 << 7,
        QP_PATH_MTU = 1 << 8,
        QP_TIMEOUT = 1 << 9,
        QP_RETRY_CNT = 1 << 10,
        QP_RNR_RETRY = 1 << 11,
        QP_RQ_PSN = 1 << 12,
        QP_MAX_QP_RD_ATOMIC = 1 << 13,
        QP_MIN_RNR_TIMER = 1 << 15,
        QP_SQ_PSN = 1 << 16,
        QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        QP_DEST_QPN = 1 << 20,
    }
    u8 {
        LINK_LAYER_ETHERNET = 2,
        QPF_GRH_REQUIRED = 1,
    }
    u32 {
        PORT_ACTIVE = 4,
        MTU_256 = 1,
        MTU_4096 = 5,
        GID_TYPE_IB = 0,
        GID_TYPE_ROCE_V1 = 1,
        GID_TYPE_ROCE_V2 = 2,
        ATOMIC_NONE = 0,
        ATOMIC_HCA = 1,
        ATOMIC_GLOB = 2,
        ACCESS_LOCAL_WRITE = 1,
        ACCESS_REMOTE_WRITE = 1 << 1,
        ACCESS_REMOTE_READ = 1 << 2,
        ACCESS_REMOTE_ATOMIC = 1 << 3,
        ACCESS_RELAXED_ORDERING = 1 << 20,
        QPT_RC = 2,
        QPT_UD = 4,
        QPT_DRIVER = 0xff,
        QPS_RESET = 0,
        QPS_INIT = 1,
        QPS_RTR = 2,
        QPS_RTS = 3,
        QPS_ERR = 6,
        WR_RDMA_WRITE = 0,
        WR_SEND = 2,
        WR_SEND_WITH_IMM = 3,
        WR_RDMA_READ = 4,
        WR_ATOMIC_CMP_AND_SWP = 5,
        WR_ATOMIC_FETCH_AND_ADD = 6,
        SEND_FENCE = 1,
        SEND_SIGNALED = 1 << 1,
        SEND_INLINE = 1 << 3,
        WC_GRH = 1,
        WC_WITH_IMM = 1 << 1,
        WC_SUCCESS = 0,
        WC_LOC_LEN_ERR = 1,
        WC_LOC_PROT_ERR = 4,
        WC_WR_FLUSH_ERR = 5,
        WC_REM_INV_REQ_ERR = 9,
        WC_REM_ACCESS_ERR = 10,
        WC_REM_OP_ERR = 11,
        WC_RETRY_EXC_ERR = 12,
        WC_RNR_RETRY_EXC_ERR = 13,
        EVENT_CQ_ERR = 0,
        EVENT_QP_FATAL = 1,
        EVENT_DEVICE_FATAL = 8,
        EVENT_PORT_ACTIVE = 9,
        EVENT_PORT_ERR = 10,
        EVENT_LID_CHANGE = 11,
        EVENT_PKEY_CHANGE = 12,
        EVENT_SRQ_ERR = 14,
        EVENT_GID_CHANGE = 18,
    }
}

#[cfg(test)]
#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn layouts_match_the_headers() {
    let mut facts = [structure_facts(), constant_facts()].concat();
    // Later releases append a field to this structure. The call that is bound fills the old ones.
    facts.retain(|(expression, _)| expression != "sizeof(struct ibv_port_attr)");
    super::layout::check("infiniband/verbs.h", &facts);
}
