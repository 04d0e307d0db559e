/* The card's receiving side: it executes peers' requests in order, and answers them. */
#include "device.h"

#include <sys/uio.h>

enum { NO_ANSWER = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, NOT_NOW = -1 };

/* How long a sender keeps trying a queue pair that is not ready, or has no receive posted. */
static const double RETRY_SECONDS = 10;

static void answer(Packet *request, Packet *reply, uint8_t syndrome)
{
    if (request->sender != UD) {
        reply = reply ?: new_packet(0);
        *reply = (Packet){
            .from = request->to, .to = request->from, .reply = true, .to_qp = request->from_qp,
            .job = request->job, .syndrome = syndrome, .size = reply->size,
        };
        transmit(reply);
    }
    free(request);
}

/* Takes the next posted receive, if there is one, and gives the counter that names it. */
static const char *take_receive(Rq *rq, uint16_t *counter)
{
    uint16_t posted = be32toh(__atomic_load_n(rq->record, __ATOMIC_ACQUIRE)) - rq->taken;
    if (!posted) return NULL;
    if (posted > rq->count - rq->linked) FATAL("a receive queue's record counts more than it holds");
    *counter = rq->linked ? rq->next : rq->taken;
    rq->taken++;
    const char *wqe = rq->ring + (size_t)(*counter % rq->count) * rq->stride;
    if (!rq->linked) return wqe;
    /* The link is read now, so it must have been final when the entry was posted. */
    const struct mlx5_wqe_srq_next_seg *link = (const void *)wqe;
    rq->next = be16toh(link->next_wqe_index);
    if (rq->next >= rq->count || rq->next == *counter) FATAL("a shared receive queue's list is broken");
    return (const char *)(link + 1);
}

/* What a card puts in front of a datagram. For IPv4, that is 20 unused bytes and the IP header. */
static void write_route(char *to, const Packet *request)
{
    union ibv_gid source = gid_of(request->from), target = gid_of(request->to);
    memset(to, 0xa5, GRH);
    if (request->to.card == ROCE) {
        to[20] = 0x45;
        memcpy(to + 32, source.raw + 12, 4);
        memcpy(to + 36, target.raw + 12, 4);
    } else if (request->global) {
        struct ibv_grh grh = {.version_tclass_flow = htobe32(6 << 28), .next_hdr = 0x1b, .sgid = source, .dgid = target};
        memcpy(to, &grh, GRH);
    }
}

static int receive(Qp *qp, const Packet *request)
{
    static const uint8_t reported[] = {
        [MLX5_OPCODE_SEND] = MLX5_CQE_RESP_SEND, [MLX5_OPCODE_SEND_IMM] = MLX5_CQE_RESP_SEND_IMM,
        [MLX5_OPCODE_RDMA_WRITE_IMM] = MLX5_CQE_RESP_WR_IMM,
    };
    Cq *cq = (Cq *)qp->verbs.recv_cq;
    uint16_t counter;
    const void *pieces = take_receive(qp->rq, &counter);
    if (!pieces) return NOT_NOW;
    char datagram[GRH + MTU];
    const char *bytes = request->bytes;
    uint32_t len = request->len;
    if (qp->kind == UD) {
        write_route(datagram, request);
        memcpy(datagram + GRH, bytes, len);
        bytes = datagram, len += GRH;
    }
    bool written = request->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
    bool in_entry = qp->scatter && cq->direct && !written && len && len <= cq->stride / 2;
    int count = qp->rq->stride / sizeof(struct mlx5_wqe_data_seg) - qp->rq->linked;
    uint8_t syndrome = written ? 0 : scatter(qp->rq->pd, pieces, count, bytes, len, !in_entry);
    if (syndrome) {
        complete_badly(cq, qp, MLX5_CQE_RESP_ERR, counter, syndrome, 0);
        return syndrome == MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR ? MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR
                                                              : MLX5_CQE_SYNDROME_REMOTE_OP_ERR;
    }
    struct mlx5_cqe64 cqe = {
        .imm_inval_pkey = request->opcode == MLX5_OPCODE_SEND ? 0 : request->immediate,
        .byte_cnt = htobe32(len), .sop_drop_qpn = htobe32(qp->number), .wqe_counter = htobe16(counter),
    };
    cqe.slid = htobe16(qp->card == ROCE ? 0 : request->from.host);
    cqe.flags_rqpn = htobe32(request->global << 28 | request->from_qp);
    complete(cq, &cqe, reported[request->opcode], in_entry ? bytes : NULL, len);
    return 0;
}

static bool allows(Qp *qp, const Packet *request, unsigned access)
{
    return qp->attr.qp_access_flags & access &&
           (!request->len || permits(real_pd(qp->verbs.pd), request->rkey, request->address, request->len, access));
}

/* A card keeps using pinned pages that the process has unmapped, so a fault is no error. */
static void access_memory(const Packet *request, void *bytes, bool write)
{
    struct iovec ours = {bytes, request->len}, theirs = {bytes_at(request->rkey, request->address), request->len};
    if ((write ? process_vm_writev : process_vm_readv)(getpid(), &ours, 1, &theirs, 1, 0) < 0 && errno != EFAULT)
        FATAL("the process cannot access itself: %m");
}

/* Returns the syndrome for the requester, or NOT_NOW. */
static int execute(Qp *qp, Packet *request, Packet **reply)
{
    switch (request->opcode) {
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM:
        if (!allows(qp, request, IBV_ACCESS_REMOTE_WRITE)) return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
        access_memory(request, request->bytes, true);
        return request->opcode == MLX5_OPCODE_RDMA_WRITE ? 0 : receive(qp, request);
    case MLX5_OPCODE_RDMA_READ:
        if (!allows(qp, request, IBV_ACCESS_REMOTE_READ)) return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
        *reply = new_packet(request->len);
        access_memory(request, (*reply)->bytes, false);
        return 0;
    case MLX5_OPCODE_ATOMIC_CS:
    case MLX5_OPCODE_ATOMIC_FA: {
        if (request->address % 8) return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
        if (!allows(qp, request, IBV_ACCESS_REMOTE_ATOMIC)) return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
        uint64_t *word = (uint64_t *)request->address, old = request->compare;
        if (request->opcode == MLX5_OPCODE_ATOMIC_FA) old = __atomic_fetch_add(word, request->swap_add, __ATOMIC_SEQ_CST);
        else __atomic_compare_exchange_n(word, &old, request->swap_add, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
        *reply = new_packet(sizeof old);
        memcpy((*reply)->bytes, &old, sizeof old);
        return 0;
    }
    default:
        return receive(qp, request);
    }
}

static uint64_t initiator(const Packet *request) { return (uint64_t)request->from.host << 32 | request->from_qp; }

/* Whether the queue pair, which is ready to receive, would take any notice of the packet. */
static bool listens(Qp *qp, const Packet *request)
{
    if (qp->verbs.state == IBV_QPS_ERR) return false;
    if (qp->kind == UD) return request->key == qp->attr.qkey;
    if (qp->kind == DCT) return request->key == qp->dc_key && initiator(request) != qp->refused;
    return request->from.host == qp->peer.host && request->from_qp == qp->attr.dest_qp_num &&
           request->psn == qp->attr.rq_psn;
}

bool run_responses(Qp *qp)
{
    bool worked = false;
    for (Packet *request; (request = qp->waiting.first); worked = true) {
        Packet *reply = NULL;
        bool ready = qp->verbs.state >= IBV_QPS_RTR;
        int outcome = !ready ? NOT_NOW : listens(qp, request) ? execute(qp, request, &reply) : NO_ANSWER;
        if (outcome == NOT_NOW) {
            if (qp->kind != UD && ((ready && request->patient) || now() - request->since < RETRY_SECONDS)) break;
            outcome = ready ? MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR : NO_ANSWER;
        } else if (!outcome) {
            qp->attr.rq_psn = (qp->attr.rq_psn + 1) & 0xffffff;
        } else if (outcome != NO_ANSWER && qp->kind != DCT) {
            break_qp(qp);
        }
        /* What the initiator sent behind a failed request must not take effect. */
        if (outcome && outcome != NO_ANSWER) qp->refused = initiator(request);
        answer(pop(&qp->waiting), reply, outcome);
    }
    for (uint16_t counter; qp->verbs.state == IBV_QPS_ERR && take_receive(&qp->own, &counter); worked = true)
        complete_badly((Cq *)qp->verbs.recv_cq, qp, MLX5_CQE_RESP_ERR, counter, MLX5_CQE_SYNDROME_WR_FLUSH_ERR, 0);
    return worked;
}

void take_request(Packet *request)
{
    Qp *qp = find_qp(request->to_qp);
    if (!qp || qp->card != request->to.card || qp->kind != (request->sender == DCI ? DCT : request->sender))
        return answer(request, NULL, NO_ANSWER);
    request->since = now();
    push(&qp->waiting, request);
    run_responses(qp);
}

void turn_away(Qp *qp)
{
    for (Packet *request; (request = pop(&qp->waiting));) answer(request, NULL, NO_ANSWER);
}
