/* The least that can stand behind Open MPI's calls to UCX, to show what any library could gain there.
 *
 * It is no library: it matches by the sender alone, checks no argument, and has no flow control,
 * failures or threads. A short message is written to its receiver's memory. A long one is read once,
 * by the kernel, straight from the sender's buffer. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

#include "port.h"

/* Open MPI puts the sender's rank at this bit of a tag. */
enum { SLOTS = 4 * MAX_WINDOW, SHORT = 120, RANK_BIT = 20 };

struct slot {
    /* The receiver clears `size` once it has read a long message. */
    _Atomic uint32_t number, size;
    union {
        char bytes[SHORT];
        struct {
            pid_t process;
            const void *buffer;
        };
    };
};

/* Open MPI's part of a request follows it. */
struct request {
    _Alignas(16) ucs_status_t status;
    struct request *next;
    struct slot *slot;
    void *buffer;
    size_t count;
    struct datatype *datatype;
    void *callback;
    ucp_tag_recv_info_t info;
};

struct datatype {
    ucp_generic_dt_ops_t ops;
    void *context;
};

static struct address {
    pid_t process;
    int file, rank;
} own;

static struct ucp_ep {
    struct slot *to;
    uint32_t sent, posted, received;
    struct request *receives[SLOTS];
} peers[MAX_RANKS];

static struct slot (*inbox)[SLOTS];
/* A bit for each peer that a receive waits for. */
static uint64_t awaited;
static struct request *spare, *long_sends;
static ucp_params_t wishes;

static void *map_inbox(int file)
{
    void *memory = mmap(NULL, MAX_RANKS * sizeof *inbox, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED)
        abort();
    return memory;
}

static struct request *new_request(const ucp_request_param_t *param)
{
    struct request *request = spare;
    if (param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST) {
        request = (struct request *)param->request - 1;
    } else if (request) {
        spare = request->next;
    } else {
        request = malloc(sizeof *request + wishes.request_size);
        wishes.request_init(request + 1);
    }
    request->status = UCS_INPROGRESS;
    request->callback = param->op_attr_mask & UCP_OP_ATTR_FIELD_CALLBACK ? param->cb.send : NULL;
    return request;
}

/* Returns the datatype if it packs itself, and otherwise makes `count` a number of bytes. */
static struct datatype *datatype_of(const ucp_request_param_t *param, size_t *count)
{
    if (!(param->op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE))
        return NULL;
    if ((param->datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC)
        return (struct datatype *)(param->datatype - UCP_DATATYPE_GENERIC);
    *count *= param->datatype >> UCP_DATATYPE_SHIFT;
    return NULL;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h peer, const void *buffer, size_t size, ucp_tag_t,
                                  const ucp_request_param_t *param)
{
    struct slot *slot = &peer->to[peer->sent++ % SLOTS];
    struct datatype *datatype = datatype_of(param, &size);
    struct request *request = NULL;
    if (datatype) {
        void *state = datatype->ops.start_pack(datatype->context, buffer, size);
        size = datatype->ops.pack(state, 0, slot->bytes, SHORT);
        datatype->ops.finish(state);
    } else if (size <= SHORT) {
        memcpy(slot->bytes, buffer, size);
    } else {
        slot->process = own.process;
        slot->buffer = buffer;
        request = new_request(param);
        request->slot = slot;
        request->next = long_sends;
        long_sends = request++;
    }
    atomic_store_explicit(&slot->size, size, memory_order_relaxed);
    atomic_store_explicit(&slot->number, peer->sent, memory_order_release);
    return request;
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h, void *buffer, size_t count, ucp_tag_t tag, ucp_tag_t,
                                  const ucp_request_param_t *param)
{
    int from = (tag >> RANK_BIT) % MAX_RANKS;
    struct request *request = new_request(param);
    request->datatype = datatype_of(param, &count);
    request->buffer = buffer;
    request->count = count;
    request->info.sender_tag = tag;
    peers[from].receives[peers[from].posted++ % SLOTS] = request;
    awaited |= (uint64_t)1 << from;
    return request + 1;
}

static void deliver(struct slot *slot, struct request *request)
{
    struct datatype *datatype = request->datatype;
    size_t size = request->info.length = slot->size;
    if (datatype) {
        void *state = datatype->ops.start_unpack(datatype->context, request->buffer, request->count);
        datatype->ops.unpack(state, 0, slot->bytes, size);
        datatype->ops.finish(state);
    } else if (size <= SHORT) {
        memcpy(request->buffer, slot->bytes, size);
    } else {
        struct iovec local = {request->buffer, size}, remote = {(void *)slot->buffer, size};
        if (process_vm_readv(slot->process, &local, 1, &remote, 1, 0) != (ssize_t)size)
            abort();
        slot->size = 0;
    }
    request->status = UCS_OK;
    if (request->callback)
        ((ucp_tag_recv_nbx_callback_t)request->callback)(request + 1, UCS_OK, &request->info, NULL);
}

unsigned ucp_worker_progress(ucp_worker_h)
{
    unsigned count = 0;
    for (uint64_t left = awaited; left; left &= left - 1) {
        int from = __builtin_ctzll(left);
        struct ucp_ep *peer = &peers[from];
        for (; peer->received != peer->posted; peer->received++, count++) {
            struct slot *slot = &inbox[from][peer->received % SLOTS];
            if (atomic_load_explicit(&slot->number, memory_order_acquire) != peer->received + 1)
                break;
            deliver(slot, peer->receives[peer->received % SLOTS]);
        }
        if (peer->received == peer->posted)
            awaited ^= left & -left;
    }
    for (struct request **link = &long_sends, *request; (request = *link);) {
        if (request->slot->size) {
            link = &request->next;
            continue;
        }
        *link = request->next;
        request->status = UCS_OK;
        count++;
        if (request->callback)
            ((ucp_send_nbx_callback_t)request->callback)(request + 1, UCS_OK, NULL);
    }
    return count;
}

ucs_status_t ucp_request_check_status(void *request) { return ((struct request *)request)[-1].status; }

ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info)
{
    *info = ((struct request *)request)[-1].info;
    return ((struct request *)request)[-1].status;
}

void ucp_request_free(void *request)
{
    ((struct request *)request)[-1].next = spare;
    spare = (struct request *)request - 1;
}

ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context, ucp_datatype_t *made)
{
    struct datatype *datatype = malloc(sizeof *datatype);
    *datatype = (struct datatype){*ops, context};
    *made = (uintptr_t)datatype + UCP_DATATYPE_GENERIC;
    return UCS_OK;
}

void ucp_dt_destroy(ucp_datatype_t datatype)
{
    if ((datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC)
        free((void *)(datatype - UCP_DATATYPE_GENERIC));
}

ucs_status_t ucp_init_version(unsigned, unsigned, const ucp_params_t *params, const ucp_config_t *,
                              ucp_context_h *context)
{
    wishes = *params;
    own = (struct address){getpid(), memfd_create("inbox", 0), atoi(getenv("OMPI_COMM_WORLD_RANK"))};
    if (ftruncate(own.file, MAX_RANKS * sizeof *inbox))
        abort();
    inbox = map_inbox(own.file);
    *context = (ucp_context_h)&own;
    return UCS_OK;
}

ucs_status_t ucp_context_query(ucp_context_h, ucp_context_attr_t *attributes)
{
    attributes->request_size = sizeof(struct request);
    return UCS_OK;
}

ucs_status_t ucp_worker_query(ucp_worker_h, ucp_worker_attr_t *attributes)
{
    attributes->address = (ucp_address_t *)&own;
    attributes->address_length = sizeof own;
    return UCS_OK;
}

ucs_status_t ucp_ep_create(ucp_worker_h, const ucp_ep_params_t *params, ucp_ep_h *endpoint)
{
    const struct address *other = (const struct address *)params->address;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", other->process, other->file);
    *endpoint = &peers[other->rank];
    (*endpoint)->to = (struct slot *)map_inbox(open(path, O_RDWR)) + own.rank * SLOTS;
    return UCS_OK;
}

ucs_status_t ucp_worker_create(ucp_context_h, const ucp_worker_params_t *, ucp_worker_h *)
{
    return UCS_OK;
}

ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h) { return NULL; }
void ucp_worker_release_address(ucp_worker_h, ucp_address_t *) {}
void ucp_worker_destroy(ucp_worker_h) {}
void ucp_cleanup(ucp_context_h) {}
