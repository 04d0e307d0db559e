/* A stand-in for libibverbs, libmlx5 and two ConnectX cards: mlx5_0 on InfiniBand, mlx5_1 on RoCE.
 *
 * A thread plays the cards. It watches the doorbell registers, reads work requests from the rings
 * through mlx5dv.h's structs, and writes completions. Each process is a host, and packets travel
 * between hosts over Unix sockets.
 *
 * What a card reports, it reports the same way. What would silently corrupt a card's queues
 * aborts the process. It knows nothing of barriers, write combining or firmware, and unlike a card
 * it stops when its process is stopped.
 */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum {
    INFINIBAND, ROCE, CARDS,
    MTU = 4096, GRH = 40, MAX_WQE = 512, MAX_SGE = 30, MAX_QUEUE = 32768, MAX_READS = 16,
    BLUEFLAME = 256, PAGE = 4096, BUCKETS = 1024, FOREVER = 7,
};

/* The vendor syndromes of the stand-in: why it failed a request. */
enum {
    BAD_DOORBELL = 1, BAD_INDEX, BAD_QP_NUMBER, BAD_SIZE, BAD_OPCODE, BAD_STATE, BAD_VECTOR, OVERRUN,
    INJECTED,
};

typedef enum { RC, UD, DCI, DCT } Kind;

/* One card of one process. */
typedef struct { uint16_t host; uint8_t card; } Place;

typedef struct Packet {
    struct Packet *next;
    double since;
    Place from, to;
    Kind sender;
    bool reply, global, patient;
    uint8_t opcode, syndrome;
    uint32_t from_qp, to_qp, psn, rkey, len, size;
    __be32 immediate;
    uint64_t job, key, address, swap_add, compare;
    char bytes[]; /* `size` of them */
} Packet;

typedef struct { Packet *first, *last; } Packets;

typedef struct Pd { struct ibv_pd verbs; struct Pd *parent; int users; } Pd;
typedef struct Mr { struct ibv_mr verbs; struct Mr *next; Pd *pd; unsigned access; char *bytes; } Mr;
typedef struct { struct ibv_ah verbs; struct mlx5_wqe_av av; } Ah;
typedef struct { struct ibv_comp_channel verbs; int writer; } Channel;

typedef struct Cq {
    struct ibv_cq verbs;
    struct Cq *next;
    char *ring, *uar;
    __be32 record[2];
    uint32_t number, count, stride, produced, consumed, events, taken, acknowledged;
    bool direct, armed;
    int users;
} Cq;

/* A receive queue: a queue pair's own ring, or a shared, linked one. */
typedef struct {
    char *ring;
    __be32 *record;
    uint64_t *ids;
    bool *busy; /* posted through verbs, and not yet polled */
    uint32_t count, stride;
    uint16_t posted, taken, next, head, tail;
    bool linked;
    Pd *pd;
} Rq;

typedef struct { struct ibv_srq verbs; Rq rq; __be32 record; int users; } Srq;

/* A work request that the card has read. */
typedef struct Job {
    struct Job *next;
    uint64_t id;
    uint16_t counter, end, host;
    uint8_t opcode, syndrome, reason;
    bool signaled, done;
    uint32_t len;
    int pieces;
    struct mlx5_wqe_data_seg piece[MAX_SGE];
    Packet *reply;
} Job;

typedef struct Qp {
    struct ibv_qp verbs;
    struct Qp *next, *chain;
    Kind kind;
    int card;
    uint32_t number;
    struct ibv_qp_attr attr;
    struct ibv_qp_cap cap;
    Place peer;
    uint64_t dc_key, refused; /* the last initiator that a target turned away */
    bool scatter, scatter_replies, signal_all, halted;
    __be32 record[2];
    char *ring, *reg;
    uint32_t blocks;
    uint16_t rung, fetched, reported;
    Job *first, *last;
    int reads;
    Rq own, *rq;
    Packets waiting;
    /* The provider's side of the send queue. */
    struct { uint64_t id; uint16_t count; } *posts;
    uint16_t produced, posted, polled;
} Qp;

/* What tests can ask about. */
typedef struct {
    uint64_t queue_pairs, initiators_made, requests, wraps, inline_32, inline_64, failures, regions;
    uint64_t inline_requests;
} Counts;

/* Everything below needs the lock. */
extern pthread_mutex_t lock;
extern Counts counts;
extern uint16_t this_host;
extern Qp *qps;
extern Cq *cqs;

static inline void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)
#define FATAL(...) \
    (fprintf(stderr, "mlx5 stand-in: " __VA_ARGS__), fputc('\n', stderr), abort())

static inline void *refuse(int error) { return errno = error, NULL; }
static inline Pd *real_pd(struct ibv_pd *pd) { return ((Pd *)pd)->parent ?: (Pd *)pd; }

/* context.c */
int card_of(struct ibv_context *context);
union ibv_gid gid_of(Place place);
bool fill_vector(struct mlx5_wqe_av *av, int card, const struct ibv_ah_attr *attr);
Place place_of(const struct mlx5_wqe_av *av, int card);
bool permits(Pd *pd, uint32_t key, uint64_t address, uint64_t len, unsigned access);
struct ibv_mr *add_region(struct ibv_pd *pd, uintptr_t address, size_t len, unsigned access, char *bytes);
/* Where the card finds a permitted address. */
char *bytes_at(uint32_t key, uint64_t address);

/* gpu.c */
struct ibv_mr *add_peer_memory(struct ibv_pd *pd, uintptr_t address, size_t len, unsigned access);

/* queues.c */
void *pages(size_t len);
uint32_t power_of_two(uint32_t least);
void make_rq(Rq *rq, struct ibv_pd *pd, uint32_t count, uint32_t sge, __be32 *record, bool linked);
void free_rq(Rq *rq);
struct mlx5_cqe64 *entry(Cq *cq, uint32_t index);
void complete(Cq *cq, struct mlx5_cqe64 *cqe, uint8_t opcode, const void *scatter, uint32_t len);
void complete_badly(Cq *cq, Qp *qp, uint8_t opcode, uint16_t counter, uint8_t syndrome, uint8_t why);
void arm(Cq *cq, uint32_t consumed);
void watch_arming(Cq *cq);

/* pairs.c */
Qp *find_qp(uint32_t number);
void break_qp(Qp *qp);

/* requester.c */
bool run_requests(Qp *qp);
void take_reply(Packet *reply);
void lose_host(uint16_t host);
uint8_t scatter(Pd *pd, const struct mlx5_wqe_data_seg *piece, int pieces, const char *bytes,
                uint32_t len, bool copy);

/* responder.c */
void take_request(Packet *request);
bool run_responses(Qp *qp);
void turn_away(Qp *qp);

/* provider.c */
extern const struct ibv_context_ops provider;
bool combines_writes(void);
void purge(Cq *cq, Qp *qp);

/* fabric.c */
bool join_fabric(void);
double now(void);
Packet *new_packet(uint32_t size);
void push(Packets *queue, Packet *packet);
Packet *pop(Packets *queue);
void transmit(Packet *packet);
bool deliver(void);
