/* Completion queues, their events, and receive queues. */
#include "device.h"

#include <fcntl.h>

enum { CONSUMER, ARMING, CI_MASK = 0xffffff };

Cq *cqs;

void *pages(size_t len)
{
    len = (len + PAGE) / PAGE * PAGE;
    return memset(aligned_alloc(PAGE, len), 0, len);
}

uint32_t power_of_two(uint32_t least)
{
    uint32_t power = 1;
    while (power < least) power *= 2;
    return power;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return NULL;
    Channel *channel = malloc(sizeof *channel);
    *channel = (Channel){{context, ends[0], 0}, ends[1]};
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *verbs)
{
    if (verbs->refcnt) FATAL("a completion channel is destroyed before its queues");
    close(verbs->fd);
    close(((Channel *)verbs)->writer);
    free(verbs);
    return 0;
}

struct mlx5_cqe64 *entry(Cq *cq, uint32_t index)
{
    return (struct mlx5_cqe64 *)(cq->ring + (size_t)(index % cq->count + 1) * cq->stride) - 1;
}

static Cq *make_cq(struct ibv_context *context, uint32_t entries, void *user,
                   struct ibv_comp_channel *channel, uint32_t stride)
{
    static uint32_t serial;
    LOCKED;
    if (!entries || entries >= 1 << 22 || (stride != 64 && stride != 128)) return refuse(EINVAL);
    Cq *cq = calloc(1, sizeof *cq);
    *cq = (Cq){.next = cqs, .number = ++serial, .count = power_of_two(entries + 1), .stride = stride};
    cq->verbs = (struct ibv_cq){.context = context, .channel = channel, .cq_context = user, .cqe = cq->count - 1};
    cq->ring = pages((size_t)cq->count * stride);
    cq->uar = pages(0);
    for (uint32_t i = 0; i < cq->count; i++) entry(cq, i)->op_own = MLX5_CQE_INVALID << 4;
    if (channel) channel->refcnt++;
    return cqs = cq;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user,
                             struct ibv_comp_channel *channel, int vector)
{
    return vector ? refuse(EINVAL) : make_cq(context, entries, user, channel, 64);
}

struct ibv_cq_ex *mlx5dv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr,
                                   struct mlx5dv_cq_init_attr *more)
{
    uint64_t mask = more ? more->comp_mask : 0;
    if (attr->comp_vector || attr->comp_mask || mask & ~MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE)
        return refuse(EINVAL);
    return (void *)make_cq(context, attr->cqe, attr->cq_context, attr->channel, mask ? more->cqe_size : 64);
}

int ibv_destroy_cq(struct ibv_cq *verbs)
{
    LOCKED;
    Cq *cq = (Cq *)verbs, **link = &cqs;
    if (cq->users) FATAL("a completion queue is destroyed before its queue pairs");
    if (cq->taken != cq->acknowledged) FATAL("ibv_destroy_cq would hang on unacknowledged events");
    while (*link != cq) link = &(*link)->next;
    *link = cq->next;
    if (verbs->channel) verbs->channel->refcnt--;
    free(cq->ring), free(cq->uar), free(cq);
    return 0;
}

static void raise_event(Cq *cq)
{
    Channel *channel = (Channel *)cq->verbs.channel;
    cq->armed = false;
    cq->events++;
    if (channel && write(channel->writer, &cq->number, sizeof cq->number) < 0) FATAL("an event is lost");
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **verbs, void **user)
{
    for (uint32_t number; read(channel->fd, &number, sizeof number) > 0;) {
        LOCKED;
        for (Cq *cq = cqs; cq; cq = cq->next) {
            if (cq->number != number) continue;
            cq->taken++;
            *verbs = &cq->verbs;
            *user = cq->verbs.cq_context;
            return 0;
        }
    }
    return -1;
}

void ibv_ack_cq_events(struct ibv_cq *verbs, unsigned events) { LOCKED; ((Cq *)verbs)->acknowledged += events; }

/* Entries that the consumer has not seen raise the event at once. */
void arm(Cq *cq, uint32_t consumed)
{
    cq->armed = true;
    if ((cq->produced ^ consumed) & CI_MASK) raise_event(cq);
}

/* A command counts only if its sequence number shows that all events so far were seen. */
void watch_arming(Cq *cq)
{
    uint64_t rung = be64toh(__atomic_exchange_n((uint64_t *)(cq->uar + MLX5_CQ_DOORBELL), 0, __ATOMIC_ACQ_REL));
    uint32_t command = rung >> 32, recorded = be32toh(__atomic_load_n(&cq->record[ARMING], __ATOMIC_ACQUIRE));
    if (!rung) return;
    if ((uint32_t)rung != cq->number) FATAL("the doorbell of completion queue %u names another", cq->number);
    if ((recorded - command) & 1 << 23) FATAL("a completion queue is armed ahead of its record");
    if (command & MLX5_CQ_DB_REQ_NOT_SOL) FATAL("solicited events are not modelled");
    if (command >> 28 == cq->events % 4) arm(cq, command);
}

void complete(Cq *cq, struct mlx5_cqe64 *cqe, uint8_t opcode, const void *scattered, uint32_t len)
{
    uint32_t consumed = be32toh(__atomic_load_n(&cq->record[CONSUMER], __ATOMIC_ACQUIRE));
    if (((cq->produced - consumed) & CI_MASK) >= cq->count) FATAL("completion queue %u overran", cq->number);
    struct mlx5_cqe64 *slot = entry(cq, cq->produced);
    uint8_t op_own = opcode << 4 | (cq->produced / cq->count & MLX5_CQE_OWNER_MASK);
    memcpy(slot, cqe, offsetof(struct mlx5_cqe64, op_own));
    if (scattered) {
        op_own |= len <= 32 ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
        ++*(len <= 32 ? &counts.inline_32 : &counts.inline_64);
        memcpy(len <= 32 ? slot : slot - 1, scattered, len);
    }
    __atomic_store_n(&slot->op_own, op_own, __ATOMIC_RELEASE);
    cq->produced++;
    if (cq->armed) raise_event(cq);
}

void complete_badly(Cq *cq, Qp *qp, uint8_t opcode, uint16_t counter, uint8_t syndrome, uint8_t why)
{
    union { struct mlx5_err_cqe error; struct mlx5_cqe64 plain; } cqe = {{
        .vendor_err_synd = why, .syndrome = syndrome, .s_wqe_opcode_qpn = htobe32(qp->number),
        .wqe_counter = htobe16(counter),
    }};
    counts.failures += syndrome != MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    complete(cq, &cqe.plain, opcode, NULL, 0);
}

void make_rq(Rq *rq, struct ibv_pd *pd, uint32_t count, uint32_t sge, __be32 *record, bool linked)
{
    uint32_t stride = power_of_two(((sge ?: 1) + linked) * sizeof(struct mlx5_wqe_data_seg));
    *rq = (Rq){
        .ring = pages((size_t)count * stride), .record = record, .ids = calloc(count + 1, sizeof *rq->ids),
        .busy = calloc(count + 1, 1), .count = count, .stride = stride, .tail = count - 1,
        .linked = linked, .pd = real_pd(pd),
    };
    for (uint32_t i = 0; linked && i < count; i++)
        ((struct mlx5_wqe_srq_next_seg *)(rq->ring + i * stride))->next_wqe_index = htobe16((i + 1) % count);
}

void free_rq(Rq *rq) { free(rq->ring), free(rq->ids), free(rq->busy); }

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
    if (!init->attr.max_wr || init->attr.max_wr >= MAX_QUEUE || init->attr.max_sge > MAX_SGE)
        return refuse(EINVAL);
    Srq *srq = calloc(1, sizeof *srq);
    srq->verbs = (struct ibv_srq){.context = pd->context, .srq_context = init->srq_context, .pd = pd};
    /* One entry always stays behind as the list's tail. */
    make_rq(&srq->rq, pd, power_of_two(init->attr.max_wr + 1), init->attr.max_sge, &srq->record, true);
    init->attr.max_wr = srq->rq.count - 1;
    return &srq->verbs;
}

int ibv_destroy_srq(struct ibv_srq *verbs)
{
    LOCKED;
    Srq *srq = (Srq *)verbs;
    if (srq->users) FATAL("a shared receive queue is destroyed before its queue pairs");
    free_rq(&srq->rq);
    free(srq);
    return 0;
}
