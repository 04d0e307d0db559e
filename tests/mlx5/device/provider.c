/* The plain verbs of the data path. Like a real provider, they write the card's rings. */
#include "device.h"

enum { PURGED = 0xffffff };

static const struct { uint8_t wire; enum ibv_wc_opcode reported; } OPCODES[] = {
    [IBV_WR_RDMA_WRITE] = {MLX5_OPCODE_RDMA_WRITE, IBV_WC_RDMA_WRITE},
    [IBV_WR_RDMA_WRITE_WITH_IMM] = {MLX5_OPCODE_RDMA_WRITE_IMM, IBV_WC_RDMA_WRITE},
    [IBV_WR_SEND] = {MLX5_OPCODE_SEND, IBV_WC_SEND},
    [IBV_WR_SEND_WITH_IMM] = {MLX5_OPCODE_SEND_IMM, IBV_WC_SEND},
    [IBV_WR_RDMA_READ] = {MLX5_OPCODE_RDMA_READ, IBV_WC_RDMA_READ},
    [IBV_WR_ATOMIC_CMP_AND_SWP] = {MLX5_OPCODE_ATOMIC_CS, IBV_WC_COMP_SWAP},
    [IBV_WR_ATOMIC_FETCH_AND_ADD] = {MLX5_OPCODE_ATOMIC_FA, IBV_WC_FETCH_ADD},
};
enum { OPCODE_COUNT = sizeof OPCODES / sizeof *OPCODES };

static const enum ibv_wc_status STATUSES[256] = {
    [MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR] = IBV_WC_LOC_LEN_ERR,
    [MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR] = IBV_WC_LOC_QP_OP_ERR,
    [MLX5_CQE_SYNDROME_LOCAL_PROT_ERR] = IBV_WC_LOC_PROT_ERR,
    [MLX5_CQE_SYNDROME_WR_FLUSH_ERR] = IBV_WC_WR_FLUSH_ERR,
    [MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR] = IBV_WC_REM_INV_REQ_ERR,
    [MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR] = IBV_WC_REM_ACCESS_ERR,
    [MLX5_CQE_SYNDROME_REMOTE_OP_ERR] = IBV_WC_REM_OP_ERR,
    [MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR] = IBV_WC_RETRY_EXC_ERR,
    [MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR] = IBV_WC_RNR_RETRY_EXC_ERR,
};

const char *ibv_wc_status_str(enum ibv_wc_status status) { return status ? "failed on the stand-in" : "success"; }

static int post_one(Qp *qp, const struct ibv_send_wr *wr)
{
    _Alignas(16) char wqe[2 * MAX_WQE] = {0};
    char *at = wqe + sizeof(struct mlx5_wqe_ctrl_seg);
#define ADD(type, ...) (at = mempcpy(at, &(struct type){__VA_ARGS__}, sizeof(struct type)))
    if (wr->opcode >= (unsigned)OPCODE_COUNT || qp->kind >= DCI) return EINVAL;
    if ((uint16_t)(qp->posted - qp->polled) >= qp->cap.max_send_wr) return ENOMEM;
    if (!(wr->send_flags & IBV_SEND_INLINE) && (unsigned)wr->num_sge > qp->cap.max_send_sge) return ENOMEM;
    if (qp->kind == UD) {
        struct mlx5_wqe_av av = ((Ah *)wr->wr.ud.ah)->av;
        av.key.qkey.qkey = htobe32(wr->wr.ud.remote_qkey);
        av.dqp_dct = htobe32(wr->wr.ud.remote_qpn | MLX5_EXTENDED_UD_AV);
        ADD(mlx5_wqe_datagram_seg, av);
    } else if (wr->opcode >= IBV_WR_ATOMIC_CMP_AND_SWP) {
        uint64_t first = wr->wr.atomic.compare_add;
        bool adds = wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        ADD(mlx5_wqe_raddr_seg, htobe64(wr->wr.atomic.remote_addr), htobe32(wr->wr.atomic.rkey), 0);
        ADD(mlx5_wqe_atomic_seg, htobe64(adds ? first : wr->wr.atomic.swap), htobe64(first));
    } else if (OPCODES[wr->opcode].reported != IBV_WC_SEND) {
        ADD(mlx5_wqe_raddr_seg, htobe64(wr->wr.rdma.remote_addr), htobe32(wr->wr.rdma.rkey), 0);
    }
    uint32_t inlined = 0;
    for (const struct ibv_sge *sge = wr->sg_list; sge < wr->sg_list + wr->num_sge; sge++) {
        if (!sge->length) continue;
        if (wr->send_flags & IBV_SEND_INLINE) {
            if (sge->length > qp->cap.max_inline_data - inlined) return ENOMEM;
            memcpy(at + 4 + inlined, (void *)sge->addr, sge->length);
            inlined += sge->length;
        } else {
            ADD(mlx5_wqe_data_seg, htobe32(sge->length), htobe32(sge->lkey), htobe64(sge->addr));
        }
    }
    if (inlined) ADD(mlx5_wqe_inl_data_seg, htobe32(inlined | MLX5_INLINE_SEG));

    unsigned units = (at + inlined - wqe + 15) / 16, first = qp->produced % qp->blocks;
    uint8_t flags = (wr->send_flags & IBV_SEND_SIGNALED ? MLX5_WQE_CTRL_CQ_UPDATE : 0) |
                    (wr->send_flags & IBV_SEND_FENCE ? MLX5_WQE_CTRL_FENCE : 0);
    mlx5dv_set_ctrl_seg((void *)wqe, qp->produced, OPCODES[wr->opcode].wire, 0, qp->number, flags, units, 0, wr->imm_data);
    for (unsigned i = 0; i < units; i += 4) memcpy(qp->ring + qp->produced++ % qp->blocks * 64, wqe + i * 16, 64);
    qp->posts[first].id = wr->wr_id;
    qp->posts[first].count = ++qp->posted;
    qp->record[MLX5_SND_DBR] = htobe32(qp->produced);
    memcpy(qp->reg, wqe, 8);
    return 0;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    LOCKED;
    int error = 0;
    while (wr && !(error = post_one((Qp *)verbs, wr))) wr = wr->next;
    *bad = wr;
    run_requests((Qp *)verbs);
    deliver();
    return error;
}

static int post_receives(Rq *rq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    LOCKED;
    int room = rq->stride / sizeof(struct mlx5_wqe_data_seg) - rq->linked;
    for (; (*bad = wr); wr = wr->next) {
        if (wr->num_sge > room || !rq->count) return EINVAL;
        uint32_t slot = rq->linked ? rq->head : rq->posted % rq->count;
        if (rq->linked ? slot == rq->tail : rq->busy[slot]) return ENOMEM;
        struct mlx5_wqe_data_seg *piece = (void *)(rq->ring + (size_t)slot * rq->stride);
        if (rq->linked) rq->head = be16toh(((struct mlx5_wqe_srq_next_seg *)piece++)->next_wqe_index);
        for (int i = 0; i < wr->num_sge; i++)
            mlx5dv_set_data_seg(piece + i, wr->sg_list[i].length, wr->sg_list[i].lkey, wr->sg_list[i].addr);
        if (wr->num_sge < room) mlx5dv_set_data_seg(piece + wr->num_sge, 0, MLX5_INVALID_LKEY, 0);
        rq->ids[slot] = wr->wr_id;
        rq->busy[slot] = true;
        *rq->record = htobe32(++rq->posted);
    }
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    return post_receives(&((Qp *)qp)->own, wr, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    return post_receives(&((Srq *)srq)->rq, wr, bad);
}

static bool is_send(struct mlx5_cqe64 *cqe)
{
    return mlx5dv_get_cqe_opcode(cqe) == MLX5_CQE_REQ || mlx5dv_get_cqe_opcode(cqe) == MLX5_CQE_REQ_ERR;
}

static uint64_t release_receive(Rq *rq, struct mlx5_cqe64 *cqe)
{
    uint32_t slot = be16toh(cqe->wqe_counter) % rq->count;
    rq->busy[slot] = false;
    if (rq->linked) {
        ((struct mlx5_wqe_srq_next_seg *)(rq->ring + (size_t)rq->tail * rq->stride))->next_wqe_index = htobe16(slot);
        rq->tail = slot;
    }
    return rq->ids[slot];
}

/* The completions of a destroyed queue pair vanish, and with them the ids of its receives. */
void purge(Cq *cq, Qp *qp)
{
    for (uint32_t i = cq->consumed; i != cq->produced; i++) {
        struct mlx5_cqe64 *cqe = entry(cq, i);
        if ((be32toh(cqe->sop_drop_qpn) & 0xffffff) != qp->number) continue;
        if (!is_send(cqe)) release_receive(qp->rq, cqe);
        cqe->sop_drop_qpn = htobe32(PURGED);
    }
}

static void describe(struct ibv_wc *wc, Qp *qp, struct mlx5_cqe64 *cqe)
{
    uint8_t opcode = mlx5dv_get_cqe_opcode(cqe);
    *wc = (struct ibv_wc){.qp_num = qp->number};
    if (is_send(cqe)) {
        uint32_t first = be16toh(cqe->wqe_counter) % qp->blocks;
        wc->wr_id = qp->posts[first].id;
        qp->polled = qp->posts[first].count;
    } else {
        wc->wr_id = release_receive(qp->rq, cqe);
    }
    if (opcode >= MLX5_CQE_REQ_ERR) {
        wc->status = STATUSES[((struct mlx5_err_cqe *)cqe)->syndrome] ?: IBV_WC_GENERAL_ERR;
        wc->vendor_err = ((struct mlx5_err_cqe *)cqe)->vendor_err_synd;
        return;
    }
    wc->byte_len = be32toh(cqe->byte_cnt);
    if (opcode == MLX5_CQE_REQ) {
        for (int i = 0; i < OPCODE_COUNT; i++)
            if (OPCODES[i].wire == be32toh(cqe->sop_drop_qpn) >> 24) wc->opcode = OPCODES[i].reported;
        return;
    }
    wc->opcode = opcode == MLX5_CQE_RESP_WR_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
    wc->imm_data = cqe->imm_inval_pkey;
    wc->src_qp = be32toh(cqe->flags_rqpn) & 0xffffff;
    wc->slid = be16toh(cqe->slid);
    wc->wc_flags = (opcode == MLX5_CQE_RESP_SEND ? 0 : IBV_WC_WITH_IMM) | (be32toh(cqe->flags_rqpn) >> 28 ? IBV_WC_GRH : 0);
}

static int poll_cq(struct ibv_cq *verbs, int room, struct ibv_wc *wc)
{
    LOCKED;
    Cq *cq = (Cq *)verbs;
    int found = 0;
    if (cq->direct) FATAL("ibv_poll_cq on a queue that mlx5dv_init_obj has handed over");
    for (; found < room && cq->consumed != cq->produced; cq->consumed++) {
        struct mlx5_cqe64 *cqe = entry(cq, cq->consumed);
        Qp *qp = find_qp(be32toh(cqe->sop_drop_qpn) & 0xffffff);
        if (qp) describe(&wc[found++], qp, cqe);
    }
    cq->record[0] = htobe32(cq->consumed & 0xffffff);
    return found;
}

static int req_notify_cq(struct ibv_cq *verbs, int solicited)
{
    LOCKED;
    Cq *cq = (Cq *)verbs;
    if (cq->direct) FATAL("ibv_req_notify_cq on a queue that mlx5dv_init_obj has handed over");
    if (solicited) return EOPNOTSUPP;
    if (cq->taken == cq->events) arm(cq, cq->consumed);
    return 0;
}

const struct ibv_context_ops provider = {
    .poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_srq_recv = post_srq_recv,
    .post_send = post_send, .post_recv = post_recv,
};
