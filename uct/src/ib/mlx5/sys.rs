//! libmlx5, bound at run time, and the parts of libibverbs that only it needs.

// Declares foreign structures and functions.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use crate::ib::sys::layout::{c_constants, c_structs};
use crate::ib::sys::{Channel, Context, Cq, Device, Pd, Qp, QpCap, Srq, c_functions};

c_functions! {
    /// The exported calls of libmlx5.
    struct Direct, "mlx5dv_";
    required {
        is_supported(*mut Device) -> bool;
        init_obj(&mut Objects, u64) -> c_int;
        create_cq(*mut Context, &mut CqInitAttrEx, &mut DirectCqAttr) -> *mut Cq;
        create_qp(*mut Context, &mut QpInitAttrEx, &mut DirectQpAttr) -> *mut Qp;
    }
    optional {}
}

/// The calls that make a thread domain, and a protection domain that uses it.
pub type AllocTd = unsafe extern "C" fn(*mut Context, &mut u32) -> *mut c_void;
pub type DeallocTd = unsafe extern "C" fn(*mut c_void) -> c_int;
pub type AllocParent = unsafe extern "C" fn(*mut Context, &mut ParentAttr) -> *mut Pd;

/// The end of `struct verbs_context`, which lies in front of a device's context. It grows towards
/// lower addresses.
#[repr(C)]
pub struct Extension {
    pub alloc_parent_domain: Option<AllocParent>,
    pub dealloc_td: Option<DeallocTd>,
    pub alloc_td: Option<AllocTd>,
    older: [usize; 22],
    pub sz: usize,
}

/// One entry of `struct mlx5dv_obj`: an object, and where its description goes.
pub type Query = [*mut c_void; 2];

c_structs! {
    structure_facts;

    prefix ("struct mlx5dv_obj") struct Objects {
        qp: Query,
        cq: Query,
        srq: Query,
        rwq: Query,
        dm: Query,
        ah: Query,
        pd: Query,
    }
    ("struct mlx5dv_qp") struct QpView {
        dbrec: *mut u32,
        sq_buf as "sq.buf": *mut u8,
        sq_blocks as "sq.wqe_cnt": u32,
        sq_stride as "sq.stride": u32,
        rq: [u64; 2],
        bf_reg as "bf.reg": *mut u8,
        bf_size as "bf.size": u32,
        comp_mask: u64,
        optional as "": [u64; 4],
    }
    ("struct mlx5dv_cq") struct CqView {
        buf: *mut u8,
        dbrec: *mut u32,
        cqe_cnt: u32,
        cqe_size: u32,
        cq_uar: *mut u8,
        cqn: u32,
        comp_mask: u64,
    }
    ("struct mlx5dv_srq") struct SrqView {
        buf: *mut u8,
        dbrec: *mut u32,
        stride: u32,
        head: u32,
        tail: u32,
        comp_mask: u64,
        srqn: u32,
    }
    ("struct mlx5dv_ah") struct AhView {
        av: *const [u8; 48],
        comp_mask: u64,
    }
    ("struct ibv_cq_init_attr_ex") struct CqInitAttrEx {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut Channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut Pd,
    }
    ("struct mlx5dv_cq_init_attr") struct DirectCqAttr {
        comp_mask: u64,
        cqe_comp_res_format: u8,
        flags: u32,
        cqe_size: u16,
    }
    ("struct ibv_qp_init_attr_ex") struct QpInitAttrEx {
        qp_context: *mut c_void,
        send_cq: *mut Cq,
        recv_cq: *mut Cq,
        srq: *mut Srq,
        cap: QpCap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut Pd,
        optional as "": [u64; 8],
    }
    ("struct mlx5dv_qp_init_attr") struct DirectQpAttr {
        comp_mask: u64,
        create_flags: u32,
        padding as "": u32,
        dc_type as "dc_init_attr.dc_type": u32,
        access_key as "dc_init_attr.dct_access_key": u64,
        send_ops_flags: u64,
    }
    ("struct ibv_parent_domain_init_attr") struct ParentAttr {
        pd: *mut Pd,
        td: *mut c_void,
        comp_mask: u32,
        optional as "": [usize; 3],
    }
    ("struct mlx5_cqe64") struct Cqe {
        scatter as "": [u8; 24],
        flags_rqpn: u32,
        vlan as "": u32,
        srqn_uidx: u32,
        imm_inval_pkey: u32,
        application as "": u32,
        byte_cnt: u32,
        timestamp: [u8; 8],
        sop_drop_qpn: u32,
        wqe_counter: u16,
        signature: u8,
        op_own: u8,
    }
    ("struct mlx5_err_cqe") struct ErrorCqe {
        reserved as "": [u8; 54],
        vendor_err_synd: u8,
        syndrome: u8,
        s_wqe_opcode_qpn: u32,
        wqe_counter: u16,
        signature: u8,
        op_own: u8,
    }
    ("struct mlx5_wqe_srq_next_seg") struct SrqLink {
        rsvd0: u16,
        next_wqe_index: u16,
        reserved as "": [u8; 12],
    }
}

c_constants! {
    wire_facts, "MLX5_";

    usize {
        SND_DBR = 1,
        SEND_WQE_BB = 64,
        CQ_DOORBELL = 0x20,
    }
    u32 {
        INVALID_LKEY = 0x100,
        EXTENDED_UD_AV = 1 << 31,
        INLINE_SEG = 1 << 31,
        CQ_DB_REQ_NOT = 0,
    }
    u8 {
        OPCODE_RDMA_WRITE = 0x08,
        OPCODE_SEND = 0x0a,
        OPCODE_SEND_IMM = 0x0b,
        OPCODE_RDMA_READ = 0x10,
        OPCODE_ATOMIC_CS = 0x11,
        OPCODE_ATOMIC_FA = 0x12,
        WQE_CTRL_CQ_UPDATE = 0x08,
        INLINE_SCATTER_32 = 0x04,
        INLINE_SCATTER_64 = 0x08,
        CQE_OWNER_MASK = 1,
        CQE_REQ = 0,
        CQE_RESP_WR_IMM = 1,
        CQE_RESP_SEND = 2,
        CQE_RESP_SEND_IMM = 3,
        CQE_RESP_SEND_INV = 4,
        CQE_REQ_ERR = 13,
        CQE_RESP_ERR = 14,
        CQE_INVALID = 15,
        CQE_SYNDROME_LOCAL_LENGTH_ERR = 0x01,
        CQE_SYNDROME_LOCAL_QP_OP_ERR = 0x02,
        CQE_SYNDROME_LOCAL_PROT_ERR = 0x04,
        CQE_SYNDROME_WR_FLUSH_ERR = 0x05,
        CQE_SYNDROME_BAD_RESP_ERR = 0x10,
        CQE_SYNDROME_LOCAL_ACCESS_ERR = 0x11,
        CQE_SYNDROME_REMOTE_INVAL_REQ_ERR = 0x12,
        CQE_SYNDROME_REMOTE_ACCESS_ERR = 0x13,
        CQE_SYNDROME_REMOTE_OP_ERR = 0x14,
        CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR = 0x15,
        CQE_SYNDROME_RNR_RETRY_EXC_ERR = 0x16,
        CQE_SYNDROME_REMOTE_ABORTED_ERR = 0x22,
    }
}

c_constants! {
    library_facts, "MLX5DV_";

    u64 {
        OBJ_QP = 1,
        OBJ_CQ = 1 << 1,
        OBJ_SRQ = 1 << 2,
        OBJ_AH = 1 << 5,
        CQ_INIT_ATTR_MASK_CQE_SIZE = 1 << 2,
        QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1,
        QP_INIT_ATTR_MASK_DC = 1 << 1,
    }
    u32 {
        QP_CREATE_DISABLE_SCATTER_TO_CQE = 1 << 3,
        DCTYPE_DCT = 1,
        DCTYPE_DCI = 2,
    }
}

c_constants! {
    verbs_facts, "IBV_";

    u32 {
        QP_INIT_ATTR_PD = 1,
    }
}

#[cfg(test)]
#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn layouts_match_the_headers() {
    use std::mem::offset_of;

    let mut facts = [
        structure_facts(),
        wire_facts(),
        library_facts(),
        verbs_facts(),
    ]
    .concat();
    for (field, offset) in [
        (
            "alloc_parent_domain",
            offset_of!(Extension, alloc_parent_domain),
        ),
        ("dealloc_td", offset_of!(Extension, dealloc_td)),
        ("alloc_td", offset_of!(Extension, alloc_td)),
        ("sz", offset_of!(Extension, sz)),
    ] {
        let distance = format!(
            "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {field})"
        );
        facts.push((distance, (size_of::<Extension>() - offset) as i128));
    }
    facts.push(("sizeof(struct ibv_td_init_attr)".into(), 4));
    crate::ib::sys::layout::check("infiniband/mlx5dv.h", &facts);
}
