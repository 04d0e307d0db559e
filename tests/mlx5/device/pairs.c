/* Queue pairs: creation, states, and the view that mlx5dv_init_obj gives of all queues. */
#include "device.h"

Qp *qps;
static Qp *by_number[BUCKETS];

Qp *find_qp(uint32_t number)
{
    Qp *qp = by_number[number % BUCKETS];
    while (qp && qp->number != number) qp = qp->chain;
    return qp;
}

static Qp *make_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init, Kind kind, uint32_t flags)
{
    /* The most that the provider allows for in front of a request's data. */
    static const uint32_t overhead[] = {[RC] = 192, [UD] = 64, [DCI] = 240};
    static uint32_t serial;
    struct ibv_qp_cap *cap = &init->cap;
    if (!pd || !init->recv_cq || (kind == DCT ? !init->srq : !init->send_cq)) return refuse(EINVAL);
    if (kind == DCI && (cap->max_recv_wr || cap->max_recv_sge)) return refuse(EINVAL);
    if (cap->max_recv_wr > MAX_QUEUE || cap->max_recv_sge > MAX_SGE) return refuse(EINVAL);
    uint64_t blocks = 0;
    if (kind != DCT && cap->max_send_wr) {
        uint64_t gathered = cap->max_send_sge * 16ull, inlined = cap->max_inline_data + 4ull;
        uint64_t each = (overhead[kind] + (gathered > inlined ? gathered : inlined) + 63) / 64;
        if (each * 64 > MAX_WQE || each * cap->max_send_wr > MAX_QUEUE) return refuse(EINVAL);
        blocks = power_of_two(each * cap->max_send_wr);
        cap->max_send_wr = blocks / each;
        cap->max_inline_data = each * 64 - overhead[kind] - 4;
    }

    LOCKED;
    Qp *qp = calloc(1, sizeof *qp);
    do qp->number = (this_host * 251 + ++serial) & 0xffffff;
    while (qp->number < 2 || qp->number == 0xffffff || find_qp(qp->number));
    qp->verbs = (struct ibv_qp){
        .context = pd->context, .qp_context = init->qp_context, .pd = pd, .recv_cq = init->recv_cq,
        .send_cq = init->send_cq ?: init->recv_cq, .srq = init->srq, .qp_type = init->qp_type,
        .qp_num = kind == DCT ? 0 : qp->number,
    };
    qp->kind = kind;
    qp->card = card_of(pd->context);
    qp->signal_all = init->sq_sig_all;
    qp->scatter = kind != UD && !(flags & MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE);
    qp->scatter_replies = qp->scatter && (qp->signal_all || flags & MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE);
    qp->blocks = blocks;
    qp->ring = pages(blocks * MLX5_SEND_WQE_BB);
    /* A card sees every write to a shared register. A thread needs one for each queue pair. */
    qp->reg = memset(aligned_alloc(2 * BLUEFLAME, 2 * BLUEFLAME), 0, 2 * BLUEFLAME);
    qp->posts = calloc(blocks + 1, sizeof *qp->posts);
    cap->max_recv_wr = init->srq || !cap->max_recv_wr ? 0 : power_of_two(cap->max_recv_wr);
    qp->cap = *cap;
    make_rq(&qp->own, pd, cap->max_recv_wr, cap->max_recv_sge, &qp->record[MLX5_RCV_DBR], false);
    qp->rq = init->srq ? &((Srq *)init->srq)->rq : &qp->own;

    if (init->srq) ((Srq *)init->srq)->users++;
    ((Cq *)qp->verbs.send_cq)->users++, ((Cq *)qp->verbs.recv_cq)->users++, ((Pd *)pd)->users++;
    counts.queue_pairs++;
    counts.initiators_made += kind == DCI;
    qp->chain = by_number[qp->number % BUCKETS];
    qp->next = qps;
    return qps = by_number[qp->number % BUCKETS] = qp;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    if (init->qp_type != IBV_QPT_RC && init->qp_type != IBV_QPT_UD) return refuse(EINVAL);
    return (void *)make_qp(pd, init, init->qp_type == IBV_QPT_RC ? RC : UD, 0);
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *init,
                                struct mlx5dv_qp_init_attr *more)
{
    bool dc = more->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_DC;
    uint32_t flags = more->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS ? more->create_flags : 0;
    Kind kind;
    if (init->comp_mask != IBV_QP_INIT_ATTR_PD || init->pd->context != context) return refuse(EINVAL);
    if (dc != (init->qp_type == IBV_QPT_DRIVER)) return refuse(EINVAL);
    if (init->qp_type == IBV_QPT_RC) kind = RC;
    else if (init->qp_type == IBV_QPT_UD) kind = UD;
    else if (dc && more->dc_init_attr.dc_type == MLX5DV_DCTYPE_DCI) kind = DCI;
    else if (dc && more->dc_init_attr.dc_type == MLX5DV_DCTYPE_DCT) kind = DCT;
    else return refuse(EINVAL);
    if (flags & ~(MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | (kind == DCT ? 0 : MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE)))
        return refuse(EINVAL);
    Qp *qp = make_qp(init->pd, (struct ibv_qp_init_attr *)init, kind, flags);
    if (qp) qp->dc_key = more->dc_init_attr.dct_access_key;
    return (void *)qp;
}

void break_qp(Qp *qp) { qp->verbs.state = IBV_QPS_ERR; }

static void forget_work(Qp *qp)
{
    turn_away(qp);
    for (Job *job; (job = qp->first); free(job)) {
        qp->first = job->next;
        free(job->reply);
    }
}

/* The attributes that Linux requires and allows on the way up to each state. */
static const struct { int required, optional; } STEPS[][IBV_QPS_RTS + 1] = {
    [RC] = {
        [IBV_QPS_INIT] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
        [IBV_QPS_RTR] = {IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                         IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
        [IBV_QPS_RTS] = {IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                             IBV_QP_MAX_QP_RD_ATOMIC,
                         IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
    },
    [UD] = {
        [IBV_QPS_INIT] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0},
        [IBV_QPS_RTR] = {0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
        [IBV_QPS_RTS] = {IBV_QP_SQ_PSN, IBV_QP_QKEY},
    },
    [DCI] = {
        [IBV_QPS_INIT] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT, 0},
        [IBV_QPS_RTR] = {IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV},
        [IBV_QPS_RTS] = {IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                             IBV_QP_MAX_QP_RD_ATOMIC,
                         IBV_QP_MIN_RNR_TIMER},
    },
    [DCT] = {
        [IBV_QPS_INIT] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
        [IBV_QPS_RTR] = {IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU, 0},
    },
};

static bool in_range(const struct ibv_qp_attr *attr, int mask)
{
    return !(mask & IBV_QP_PORT && attr->port_num != 1) && !(mask & IBV_QP_PKEY_INDEX && attr->pkey_index) &&
           !(mask & IBV_QP_PATH_MTU && (attr->path_mtu < IBV_MTU_256 || attr->path_mtu > IBV_MTU_4096)) &&
           !(mask & IBV_QP_MAX_QP_RD_ATOMIC && attr->max_rd_atomic > MAX_READS) &&
           !(mask & IBV_QP_MAX_DEST_RD_ATOMIC && attr->max_dest_rd_atomic > MAX_READS) &&
           !(mask & IBV_QP_TIMEOUT && (attr->timeout > 31 || attr->retry_cnt > 7 || attr->rnr_retry > 7)) &&
           !(mask & IBV_QP_MIN_RNR_TIMER && attr->min_rnr_timer > 31);
}

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask)
{
    LOCKED;
    Qp *qp = (Qp *)verbs;
    enum ibv_qp_state to = attr->qp_state;
    if (!(mask & IBV_QP_STATE)) return EINVAL;
    mask &= ~IBV_QP_STATE;
    /* A card would have started on what was posted long before this call got through. */
    run_requests(qp);
    if (to == IBV_QPS_ERR && qp->kind != DCT && !mask) return break_qp(qp), 0;
    /* Not every kernel resets a DC queue pair. */
    if (to == IBV_QPS_RESET && qp->kind < DCI && !mask) {
        forget_work(qp);
        qp->rung = qp->fetched = qp->reported = qp->produced = qp->posted = qp->polled = 0;
        qp->record[0] = qp->record[1] = qp->own.posted = qp->own.taken = qp->reads = qp->halted = 0;
        return verbs->state = to, 0;
    }
    if (to != verbs->state + 1 || to > (qp->kind == DCT ? IBV_QPS_RTR : IBV_QPS_RTS)) return EINVAL;
    int required = STEPS[qp->kind][to].required;
    if ((mask & ~STEPS[qp->kind][to].optional) != required || !in_range(attr, mask)) return EINVAL;
    if (mask & IBV_QP_AV) {
        struct mlx5_wqe_av av;
        if (!fill_vector(&av, qp->card, &attr->ah_attr)) return EINVAL;
        qp->peer = place_of(&av, qp->card);
    }
    if (mask & IBV_QP_ACCESS_FLAGS) qp->attr.qp_access_flags = attr->qp_access_flags;
    if (mask & IBV_QP_QKEY) qp->attr.qkey = attr->qkey;
    if (mask & IBV_QP_DEST_QPN) qp->attr.dest_qp_num = attr->dest_qp_num;
    if (mask & IBV_QP_RQ_PSN) qp->attr.rq_psn = attr->rq_psn & 0xffffff;
    if (mask & IBV_QP_SQ_PSN) qp->attr.sq_psn = attr->sq_psn & 0xffffff;
    if (mask & IBV_QP_RNR_RETRY) qp->attr.rnr_retry = attr->rnr_retry;
    if (to == IBV_QPS_RTR) verbs->qp_num = qp->number;
    return verbs->state = to, 0;
}

int ibv_query_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
    LOCKED;
    (void)mask;
    *attr = ((Qp *)verbs)->attr;
    attr->qp_state = attr->cur_qp_state = verbs->state;
    *init = (struct ibv_qp_init_attr){.cap = attr->cap = ((Qp *)verbs)->cap, .qp_type = verbs->qp_type};
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *verbs)
{
    LOCKED;
    Qp *qp = (Qp *)verbs, **link;
    run_requests(qp);
    forget_work(qp);
    for (link = &qps; *link != qp;) link = &(*link)->next;
    *link = qp->next;
    for (link = &by_number[qp->number % BUCKETS]; *link != qp;) link = &(*link)->chain;
    *link = qp->chain;
    if (!((Cq *)verbs->recv_cq)->direct) purge((Cq *)verbs->recv_cq, qp);
    if (!((Cq *)verbs->send_cq)->direct) purge((Cq *)verbs->send_cq, qp);
    if (verbs->srq) ((Srq *)verbs->srq)->users--;
    ((Cq *)verbs->send_cq)->users--, ((Cq *)verbs->recv_cq)->users--, ((Pd *)verbs->pd)->users--;
    counts.queue_pairs--;
    free_rq(&qp->own);
    free(qp->ring), free(qp->reg), free(qp->posts), free(qp);
    return 0;
}

int mlx5dv_init_obj(struct mlx5dv_obj *obj, uint64_t kinds)
{
    LOCKED;
    if (kinds & ~(MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ | MLX5DV_OBJ_AH)) return EINVAL;
    if (kinds & MLX5DV_OBJ_QP) {
        Qp *qp = (Qp *)obj->qp.in;
        if (qp->kind == DCT) FATAL("the provider crashes when asked for the queues of a DC target");
        if (obj->qp.out->comp_mask) return EINVAL;
        *obj->qp.out = (struct mlx5dv_qp){
            .dbrec = qp->record, .sq = {qp->ring, qp->blocks, MLX5_SEND_WQE_BB},
            .rq = {qp->own.ring, qp->own.count, qp->own.stride}, .bf = {qp->reg, combines_writes() ? BLUEFLAME : 0},
        };
    }
    if (kinds & MLX5DV_OBJ_CQ) {
        Cq *cq = (Cq *)obj->cq.in;
        cq->direct = true;
        *obj->cq.out = (struct mlx5dv_cq){cq->ring, cq->record, cq->count, cq->stride, cq->uar, cq->number, 0};
    }
    if (kinds & MLX5DV_OBJ_SRQ) {
        Rq *rq = &((Srq *)obj->srq.in)->rq;
        if (obj->srq.out->comp_mask) return EINVAL;
        *obj->srq.out = (struct mlx5dv_srq){rq->ring, rq->record, rq->stride, rq->head, rq->tail, 0, 0};
    }
    if (kinds & MLX5DV_OBJ_AH) *obj->ah.out = (struct mlx5dv_ah){&((Ah *)obj->ah.in)->av, 0};
    return 0;
}
