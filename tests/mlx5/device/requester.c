/* The card's sending side: doorbells, work requests, and their completions. */
#include "device.h"

static struct { uint64_t countdown; uint8_t syndrome; unsigned loss, seed; } faults;

static bool is_unlucky(void) { return faults.countdown && !--faults.countdown; }

/* Fails the nth request from now. Datagrams through plain verbs do not count. */
void stand_in_fail(uint64_t nth, uint8_t syndrome)
{
    LOCKED;
    faults.countdown = nth;
    faults.syndrome = syndrome;
}

/* Loses this share of datagrams. */
void stand_in_lose(unsigned percent) { LOCKED; faults.loss = percent; }

static bool fetches(uint8_t opcode)
{
    return opcode == MLX5_OPCODE_RDMA_READ || opcode == MLX5_OPCODE_ATOMIC_CS || opcode == MLX5_OPCODE_ATOMIC_FA;
}

/* Fails a request here, and stops the queue behind it. */
static Packet *reject(Qp *qp, Job *job, uint8_t syndrome, uint8_t reason)
{
    job->done = qp->halted = true;
    job->syndrome = syndrome;
    job->reason = reason;
    return NULL;
}

static Packet *malformed(Qp *qp, Job *job, uint8_t reason)
{
    return reject(qp, job, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, reason);
}

static Job *new_job(Qp *qp)
{
    static uint64_t serial;
    Job *job = calloc(1, sizeof *job);
    *job = (Job){.id = ++serial, .counter = qp->fetched, .end = qp->fetched};
    *(qp->first ? &qp->last->next : &qp->first) = job;
    return qp->last = job;
}

/* Work starts only with a write to the register, and the record must count the request that the
 * write names. */
static void watch_doorbell(Qp *qp)
{
    for (int half = 0; half < 2; half++) {
        uint64_t *reg = (uint64_t *)(qp->reg + half * BLUEFLAME), rung;
        if (!__atomic_load_n(reg, __ATOMIC_RELAXED)) continue;
        rung = __atomic_exchange_n(reg, 0, __ATOMIC_ACQ_REL);
        struct mlx5_wqe_ctrl_seg ctrl;
        memcpy(&ctrl, &rung, sizeof rung);
        uint32_t count = be32toh(__atomic_load_n(&qp->record[MLX5_SND_DBR], __ATOMIC_ACQUIRE));
        uint16_t end = (be32toh(ctrl.opmod_idx_opcode) >> 8) + ((be32toh(ctrl.qpn_ds) & 0x3f) + 3) / 4;
        uint8_t reason = 0;
        if (qp->verbs.state < IBV_QPS_RTS) reason = BAD_STATE;
        else if (be32toh(ctrl.qpn_ds) >> 8 != qp->number) reason = BAD_QP_NUMBER;
        else if (count > UINT16_MAX || (int16_t)(count - end) < 0) reason = BAD_DOORBELL;
        else if ((uint16_t)(count - qp->reported) > qp->blocks) reason = OVERRUN;
        if (reason) malformed(qp, new_job(qp), reason);
        else qp->rung = count;
    }
}

uint8_t scatter(Pd *pd, const struct mlx5_wqe_data_seg *piece, int pieces, const char *bytes,
                uint32_t len, bool copy)
{
    for (; len && pieces && be32toh(piece->lkey) != MLX5_INVALID_LKEY; piece++, pieces--) {
        uint32_t room = be32toh(piece->byte_count) ?: 1u << 31, part = room < len ? room : len;
        uint64_t address = be64toh(piece->addr);
        if (!permits(pd, be32toh(piece->lkey), address, part, IBV_ACCESS_LOCAL_WRITE))
            return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
        if (copy) memcpy(bytes_at(be32toh(piece->lkey), address), bytes, part);
        bytes += part;
        len -= part;
    }
    return len ? MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR : 0;
}

/* Reads the data segments from `at` to `end` into a packet like `head`. */
static Packet *gather(Qp *qp, Job *job, const Packet *head, const char *at, const char *end)
{
    struct { const void *bytes; uint32_t len; } parts[MAX_WQE / 16];
    bool fetching = fetches(job->opcode);
    uint64_t total = 0;
    int count = 0;
    while (at < end) {
        const struct mlx5_wqe_data_seg *data = (const void *)at;
        uint32_t len = be32toh(data->byte_count);
        if (len & MLX5_INLINE_SEG) {
            len &= ~MLX5_INLINE_SEG;
            counts.inline_requests++;
            parts[count].bytes = at + sizeof(struct mlx5_wqe_inl_data_seg);
            at += (sizeof(struct mlx5_wqe_inl_data_seg) + len + 15) / 16 * 16;
            if (fetching || at > end) return malformed(qp, job, BAD_SIZE);
        } else {
            len = len ?: 1u << 31; /* A count of zero means 2 GiB. */
            if (job->pieces == MAX_SGE) return malformed(qp, job, BAD_SIZE);
            if (!permits(real_pd(qp->verbs.pd), be32toh(data->lkey), be64toh(data->addr), len,
                         fetching ? IBV_ACCESS_LOCAL_WRITE : 0))
                return reject(qp, job, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, 0);
            parts[count].bytes = bytes_at(be32toh(data->lkey), be64toh(data->addr));
            job->piece[job->pieces++] = *data;
            at += sizeof *data;
        }
        total += parts[count++].len = len;
    }
    bool atomic = fetching && job->opcode != MLX5_OPCODE_RDMA_READ;
    if (total > (qp->kind == UD ? MTU : 1 << 30) || (atomic && total != 8))
        return reject(qp, job, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, 0);
    Packet *packet = new_packet(fetching ? 0 : total);
    *packet = *head;
    packet->len = job->len = total;
    for (int i = 0; !fetching && i < count; i++) {
        memcpy(packet->bytes + packet->size, parts[i].bytes, parts[i].len);
        packet->size += parts[i].len;
    }
    return packet;
}

/* Turns a work request, which lies straight at `at`, into a packet. */
static Packet *decode(Qp *qp, Job *job, const char *at, const char *end)
{
#define NEXT(type) ((const struct type *)((at += sizeof(struct type)) - sizeof(struct type)))
    const struct mlx5_wqe_ctrl_seg *ctrl = NEXT(mlx5_wqe_ctrl_seg);
    Packet head = {
        .from = {this_host, qp->card}, .to = qp->peer, .sender = qp->kind, .opcode = job->opcode,
        .from_qp = qp->number, .to_qp = qp->attr.dest_qp_num, .psn = qp->attr.sq_psn,
        .immediate = ctrl->imm, .job = job->id, .patient = qp->attr.rnr_retry == FOREVER,
    };
    if (qp->kind != RC) {
        const struct mlx5_wqe_av *av = NEXT(mlx5_wqe_av);
        if (at > end || !(be32toh(av->dqp_dct) & MLX5_EXTENDED_UD_AV)) return malformed(qp, job, BAD_VECTOR);
        head.to = place_of(av, qp->card);
        head.to_qp = be32toh(av->dqp_dct) & 0xffffff;
        head.key = qp->kind == UD ? be32toh(av->key.qkey.qkey) : be64toh(av->key.dc_key);
        head.global = qp->card == ROCE || be32toh(av->grh_gid_fl) >> 30;
        if (qp->kind == UD && head.key >> 31) head.key = qp->attr.qkey;
    }
    bool sends = job->opcode == MLX5_OPCODE_SEND || job->opcode == MLX5_OPCODE_SEND_IMM;
    bool writes = job->opcode == MLX5_OPCODE_RDMA_WRITE || job->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
    if (!sends) {
        if (qp->kind == UD || !(writes || fetches(job->opcode))) return malformed(qp, job, BAD_OPCODE);
        const struct mlx5_wqe_raddr_seg *remote = NEXT(mlx5_wqe_raddr_seg);
        head.address = be64toh(remote->raddr);
        head.rkey = be32toh(remote->rkey);
    }
    if (job->opcode == MLX5_OPCODE_ATOMIC_CS || job->opcode == MLX5_OPCODE_ATOMIC_FA) {
        const struct mlx5_wqe_atomic_seg *operands = NEXT(mlx5_wqe_atomic_seg);
        head.swap_add = be64toh(operands->swap_add);
        head.compare = be64toh(operands->compare);
    }
    return at > end ? malformed(qp, job, BAD_SIZE) : gather(qp, job, &head, at, end);
}

/* Starts the next request, unless it must wait behind a fence. */
static bool fetch(Qp *qp)
{
    _Alignas(16) char wqe[64 * 16] = {0};
    const struct mlx5_wqe_ctrl_seg *ctrl = (void *)wqe;
    unsigned size = 0, blocks = 0;
    do {
        memcpy(wqe + blocks * 64, qp->ring + (qp->fetched + blocks) % qp->blocks * 64, 64);
        size = (be32toh(ctrl->qpn_ds) & 0x3f) * 16;
    } while (++blocks * 64 < size);
    bool broken = qp->verbs.state == IBV_QPS_ERR;
    if (ctrl->fm_ce_se & MLX5_WQE_CTRL_FENCE && qp->reads && !broken) return false;

    Job *job = new_job(qp);
    uint32_t first = be32toh(ctrl->opmod_idx_opcode);
    uint16_t left = qp->rung - qp->fetched;
    counts.requests++;
    counts.wraps += qp->fetched % qp->blocks + blocks >= qp->blocks;
    job->end = qp->fetched += blocks < left ? blocks : left;
    job->opcode = first;
    job->signaled = qp->signal_all || ctrl->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
    Packet *packet = NULL;
    if (broken) return true;
    if (blocks > left) malformed(qp, job, BAD_DOORBELL);
    else if (first >> 8 != job->counter) malformed(qp, job, BAD_INDEX);
    else if (be32toh(ctrl->qpn_ds) >> 8 != qp->number) malformed(qp, job, BAD_QP_NUMBER);
    else if (!size || size > MAX_WQE) malformed(qp, job, BAD_SIZE);
    else if (job->opcode == MLX5_OPCODE_NOP) job->done = true;
    else if ((qp->kind != UD || ((Cq *)qp->verbs.send_cq)->direct) && is_unlucky()) reject(qp, job, faults.syndrome, INJECTED);
    else if (job->opcode == MLX5_OPCODE_ATOMIC_FA && getenv("STAND_IN_CANNOT_ADD")) reject(qp, job, MLX5_CQE_SYNDROME_REMOTE_OP_ERR, INJECTED);
    else packet = decode(qp, job, wqe, wqe + size);
    if (!packet) return true;

    qp->attr.sq_psn = (qp->attr.sq_psn + 1) & 0xffffff;
    qp->reads += fetches(job->opcode);
    job->host = packet->to.host;
    job->done = qp->kind == UD;
    if (qp->kind == UD && (unsigned)rand_r(&faults.seed) % 100 < faults.loss) free(packet);
    else transmit(packet);
    return true;
}

/* Ends the oldest request. In the error state each one gets a completion, asked for or not. */
static void retire(Qp *qp, Job *job)
{
    Cq *cq = (Cq *)qp->verbs.send_cq;
    const char *fetched = job->reply && fetches(job->opcode) ? job->reply->bytes : NULL;
    bool in_entry = fetched && qp->scatter_replies && job->signaled && cq->direct && job->len <= cq->stride / 2;
    if (qp->verbs.state == IBV_QPS_ERR) job->syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR, job->reason = 0;
    if (!job->syndrome && fetched)
        job->syndrome = scatter(real_pd(qp->verbs.pd), job->piece, job->pieces, fetched, job->len, !in_entry);
    if (job->syndrome || job->signaled) qp->reported = job->end;
    if (job->syndrome) {
        break_qp(qp);
        complete_badly(cq, qp, MLX5_CQE_REQ_ERR, job->counter, job->syndrome, job->reason);
    } else if (job->signaled) {
        struct mlx5_cqe64 cqe = {
            .byte_cnt = htobe32(job->len), .sop_drop_qpn = htobe32((uint32_t)job->opcode << 24 | qp->number),
            .wqe_counter = htobe16(job->counter),
        };
        complete(cq, &cqe, MLX5_CQE_REQ, in_entry ? fetched : NULL, job->len);
    }
    qp->reads -= fetches(job->opcode);
    qp->first = job->next;
    free(job->reply), free(job);
}

static bool retire_all(Qp *qp)
{
    bool worked = false;
    for (; qp->first && (qp->first->done || qp->verbs.state == IBV_QPS_ERR); worked = true) retire(qp, qp->first);
    return worked;
}

bool run_requests(Qp *qp)
{
    bool worked = false;
    watch_doorbell(qp);
    while (qp->fetched != qp->rung && (!qp->halted || qp->verbs.state == IBV_QPS_ERR) && fetch(qp)) worked = true;
    return retire_all(qp) || worked;
}

void take_reply(Packet *reply)
{
    Qp *qp = find_qp(reply->to_qp);
    Job *job = qp ? qp->first : NULL;
    while (job && job->id != reply->job) job = job->next;
    if (!job || job->done) return free(reply);
    job->done = true;
    job->syndrome = reply->syndrome;
    job->reply = reply;
    retire_all(qp);
}

void lose_host(uint16_t host)
{
    for (Qp *qp = qps; qp; qp = qp->next)
        for (Job *job = qp->first; job; job = job->next)
            if (!job->done && job->host == host) reject(qp, job, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, 0);
}
