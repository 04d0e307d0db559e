/* The least that can stand behind `on_ucp.c`'s calls, to show what any library could gain there.
 *
 * It is no library: it checks no argument, matches no tag, and has no flow control, failures or
 * threads. It takes 8 bytes, up to a page between two ranks, and more in ping-pong. It relies on the
 * tag naming the sender, and on the barriers to keep a ring from overflowing. It must be preloaded,
 * so that the ranks inherit its memory. */

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

#include "port.h"

enum { SLOTS = 4 * MAX_WINDOW, LINE = 64, PAGE = 4096, PAGES = MAX_WINDOW };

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
/* Two ranks' payloads of up to a page. The gaps keep a reader's processor from reading ahead into the next. */
static char (*pages)[PAGES][2 * PAGE];

/* Each end copies half of a longer one, in one system call. Its sender has one of these. */
static struct share {
    _Alignas(2 * LINE) char *_Atomic target;
    _Alignas(2 * LINE) _Atomic enum { RECEIVED, WRITTEN } stage;
    _Alignas(2 * LINE) pid_t process;
} *shares;
static struct receive offer;
/* The size of the last payload in a page, and how many have gone since the last poll. */
static size_t last_size, unprepared;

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
    shares = mmap(NULL, MAX_RANKS * sizeof *shares, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (rings == MAP_FAILED || pages == MAP_FAILED || shares == MAP_FAILED)
        abort();
}

__attribute__((noinline)) static void *send_long(ucp_ep_h peer, const void *buffer, size_t size)
{
    struct slot *slot = &peer->to[peer->sent % SLOTS];
    if (size > PAGE) {
        slot->payload = (uintptr_t)buffer;
        offer = (struct receive){UCS_INPROGRESS, size, (void *)buffer};
    } else {
        memcpy(pages[rank][peer->sent % PAGES], buffer, size);
        last_size = size;
        unprepared++;
    }
    atomic_store_explicit(&slot->number, ++peer->sent, memory_order_release);
    return size > PAGE ? &offer : NULL;
}

/* Takes the next page from the reader's cache, while that is busy with a lone payload. */
__attribute__((noinline)) static void prepare(void)
{
    volatile char *next = pages[rank][peers[!rank].sent % PAGES];
    for (size_t at = 0; unprepared == 1 && at < last_size; at += LINE)
        next[at] = 0;
    unprepared = 0;
}

static void copy(typeof(process_vm_readv) call, char *ours, char *theirs, size_t start, size_t end)
{
    struct iovec local = {ours + start, end - start}, remote = {theirs + start, end - start};
    if (call(shares[!rank].process, &local, 1, &remote, 1, 0) != (ssize_t)(end - start))
        abort();
}

__attribute__((noinline)) static void receive_long(const struct slot *slot, struct receive *receive)
{
    struct share *share = &shares[!rank];
    if (receive->size <= PAGE) {
        memcpy(receive->buffer, pages[!rank][peers[!rank].received % PAGES], receive->size);
        return;
    }
    atomic_store_explicit(&share->target, receive->buffer, memory_order_release);
    copy(process_vm_readv, receive->buffer, (char *)slot->payload, 0, receive->size / 2);
    while (share->stage != WRITTEN)
        ;
    atomic_store_explicit(&share->stage, RECEIVED, memory_order_release);
}

__attribute__((noinline)) static void help(void)
{
    struct share *share = &shares[rank];
    while (!share->target)
        ;
    copy(process_vm_writev, offer.buffer, share->target, offer.size / 2, offer.size);
    atomic_store_explicit(&share->target, NULL, memory_order_relaxed);
    atomic_store_explicit(&share->stage, WRITTEN, memory_order_release);
    while (share->stage != RECEIVED)
        ;
    offer.status = UCS_OK;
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
    if (offer.status == UCS_INPROGRESS)
        help();
    if (unprepared)
        prepare();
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
                receive_long(slot, receive);
            receive->status = UCS_OK;
        }
        if (peer->received == peer->posted)
            awaited ^= left & -left;
    }
    return count;
}

ucs_status_t ucp_request_check_status(void *request) { return ((struct receive *)request)->status; }

ucs_status_t ucp_ep_create(ucp_worker_h, const ucp_ep_params_t *params, ucp_ep_h *endpoint)
{
    int other = *(const int *)params->address;
    shares[rank].process = getpid();
    *endpoint = &peers[other];
    peers[other].to = rings[rank][other];
    peers[other].from = rings[other][rank];
    return UCS_OK;
}
