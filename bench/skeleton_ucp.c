/* The least that can stand behind `on_ucp.c`'s calls, to show what any library could gain there.
 *
 * It is no library: it takes 8 bytes, or a page in ping-pong, checks no argument, matches no tag, and
 * has no flow control, failures or threads. It relies on the tag naming the sender, and on the
 * barriers to keep a ring from overflowing. It must be preloaded, so that the ranks inherit its
 * memory. */

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <ucp/api/ucp.h>

#include "port.h"

enum { SLOTS = 4 * MAX_WINDOW, LINE = 64, PAGE = 4096, PAGES = 4 };

struct slot {
    _Atomic uint64_t number;
    uint64_t payload;
};

struct receive {
    ucs_status_t status;
    unsigned size;
    void *buffer;
};

static struct slot (*rings)[MAX_RANKS][SLOTS];
/* Two ranks' long payloads. The gaps keep a reader's processor from reading ahead into the next. */
static char (*pages)[PAGES][2 * PAGE];

static struct ucp_ep {
    struct slot *to, *from;
    uint64_t sent, posted, received;
    struct receive receives[SLOTS];
} peers[MAX_RANKS];

/* A bit for each peer that a receive waits for. */
static uint64_t awaited;

__attribute__((constructor)) static void share_rings(void)
{
    int flags = MAP_SHARED | MAP_ANONYMOUS;
    rings = mmap(NULL, MAX_RANKS * sizeof *rings, PROT_READ | PROT_WRITE, flags, -1, 0);
    pages = mmap(NULL, 2 * sizeof *pages, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (rings == MAP_FAILED || pages == MAP_FAILED)
        abort();
}

/* Afterwards it takes the next page from the reader's cache, while that is busy with this one. */
__attribute__((noinline)) static void *send_long(ucp_ep_h peer, const void *buffer, size_t size)
{
    struct slot *slot = &peer->to[peer->sent % SLOTS];
    memcpy(pages[rank][peer->sent++ % PAGES], buffer, size);
    atomic_store_explicit(&slot->number, peer->sent, memory_order_release);
    volatile char *next = pages[rank][peer->sent % PAGES];
    for (size_t at = 0; at < size; at += LINE)
        next[at] = 0;
    return NULL;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h peer, const void *buffer, size_t size, ucp_tag_t,
                                  const ucp_request_param_t *)
{
    if (size > sizeof peer->to->payload)
        return send_long(peer, buffer, size);
    struct slot *slot = &peer->to[peer->sent++ % SLOTS];
    if (size)
        memcpy(&slot->payload, buffer, sizeof slot->payload);
    atomic_store_explicit(&slot->number, peer->sent, memory_order_release);
    return NULL;
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h, void *buffer, size_t size, ucp_tag_t tag,
                                  ucp_tag_t, const ucp_request_param_t *)
{
    struct ucp_ep *peer = &peers[tag >> 32];
    struct receive *receive = &peer->receives[peer->posted++ % SLOTS];
    *receive = (struct receive){UCS_INPROGRESS, size, buffer};
    awaited |= (uint64_t)1 << (tag >> 32);
    return receive;
}

unsigned ucp_worker_progress(ucp_worker_h)
{
    unsigned count = 0;
    for (uint64_t left = awaited; left; left &= left - 1) {
        struct ucp_ep *peer = &peers[__builtin_ctzll(left)];
        for (; peer->received < peer->posted; peer->received++, count++) {
            struct slot *slot = &peer->from[peer->received % SLOTS];
            struct receive *receive = &peer->receives[peer->received % SLOTS];
            if (atomic_load_explicit(&slot->number, memory_order_acquire) <= peer->received)
                break;
            if (receive->size == sizeof slot->payload)
                memcpy(receive->buffer, &slot->payload, sizeof slot->payload);
            else if (receive->size)
                memcpy(receive->buffer, pages[!rank][peer->received % PAGES], receive->size);
            receive->status = UCS_OK;
        }
        if (peer->received == peer->posted)
            awaited ^= left & -left;
    }
    return count;
}

ucs_status_t ucp_request_check_status(void *request) { return ((struct receive *)request)->status; }

ucs_status_t ucp_worker_get_address(ucp_worker_h, ucp_address_t **address, size_t *length)
{
    *address = (ucp_address_t *)&rank;
    *length = sizeof rank;
    return UCS_OK;
}

ucs_status_t ucp_ep_create(ucp_worker_h, const ucp_ep_params_t *params, ucp_ep_h *endpoint)
{
    int other = *(const int *)params->address;
    *endpoint = &peers[other];
    peers[other].to = rings[rank][other];
    peers[other].from = rings[other][rank];
    return UCS_OK;
}

ucs_status_t ucp_init_version(unsigned, unsigned, const ucp_params_t *, const ucp_config_t *,
                              ucp_context_h *)
{
    return UCS_OK;
}

ucs_status_t ucp_worker_create(ucp_context_h, const ucp_worker_params_t *, ucp_worker_h *)
{
    return UCS_OK;
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h, const ucp_request_param_t *) { return NULL; }
void ucp_request_free(void *) {}
void ucp_worker_release_address(ucp_worker_h, ucp_address_t *) {}
void ucp_worker_destroy(ucp_worker_h) {}
void ucp_cleanup(ucp_context_h) {}
