/* The patterns on UCX's C API. Rank 0 forks the others, which find each other in shared memory. */

#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

#include "port.h"

/* More empty polls than a round trip takes. After them, a rank that shares its CPU gives way. */
enum { PATIENCE = 1 << 16 };

static struct {
    atomic_int arrivals;
    char addresses[MAX_RANKS][8192];
} *meeting;

static int ranks, posted;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoints[MAX_RANKS];
static void *requests[MAX_POSTED];
static const ucp_request_param_t PLAIN;

static void check(ucs_status_t status)
{
    if (status != UCS_OK)
        fail(ucs_status_string(status));
}

static void meet(void)
{
    int goal = (atomic_fetch_add(&meeting->arrivals, 1) / ranks + 1) * ranks;
    while (meeting->arrivals < goal) {
        ucp_worker_progress(worker);
        sched_yield();
    }
}

static void pin(void)
{
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    int cpu = -1;
    for (int skip = rank % CPU_COUNT(&allowed); skip >= 0; skip -= CPU_ISSET(cpu, &allowed))
        cpu++;
    CPU_ZERO(&own);
    CPU_SET(cpu, &own);
    sched_setaffinity(0, sizeof own, &own);
}

void join(int wanted)
{
    ranks = wanted;
    meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (meeting == MAP_FAILED)
        fail("out of memory");
    for (int next = 1; rank == 0 && next < ranks; next++) {
        pid_t child = fork();
        if (child < 0)
            fail("cannot start a rank");
        if (child == 0) {
            rank = next;
            prctl(PR_SET_PDEATHSIG, SIGKILL);
        }
    }
    pin();

    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_address_t *address;
    size_t length;
    check(ucp_init(&features, NULL, &context));
    check(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    check(ucp_worker_get_address(worker, &address, &length));
    if (length > sizeof *meeting->addresses)
        fail("the address is too long");
    memcpy(meeting->addresses[rank], address, length);
    ucp_worker_release_address(worker, address);
    meet();
    for (int peer = 0; peer < ranks; peer++) {
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)meeting->addresses[peer]};
        if ((rank == 0) != (peer == 0))
            check(ucp_ep_create(worker, &to, &endpoints[peer]));
    }
}

static void note(ucs_status_ptr_t request)
{
    if (UCS_PTR_IS_ERR(request))
        check(UCS_PTR_STATUS(request));
    if (request)
        requests[posted++] = request;
}

int leave(void)
{
    for (int peer = 0; peer < ranks; peer++)
        if (endpoints[peer])
            note(ucp_ep_flush_nbx(endpoints[peer], &PLAIN));
    wait_all();
    meet();
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    int failed = 0;
    for (int status; rank == 0 && wait(&status) > 0;)
        failed |= status != 0;
    return failed;
}

void post_send(int to, int tag, const void *buffer, size_t size)
{
    note(ucp_tag_send_nbx(endpoints[to], buffer, size, (ucp_tag_t)rank << 32 | tag, &PLAIN));
}

void post_recv(int from, int tag, void *buffer, size_t size)
{
    note(ucp_tag_recv_nbx(worker, buffer, size, (ucp_tag_t)from << 32 | tag, -1, &PLAIN));
}

void wait_all(void)
{
    for (int i = 0; i < posted; i++) {
        ucs_status_t status;
        for (int idle = 0; (status = ucp_request_check_status(requests[i])) == UCS_INPROGRESS;)
            if (!ucp_worker_progress(worker) && ++idle % PATIENCE == 0)
                sched_yield();
        check(status);
        ucp_request_free(requests[i]);
    }
    posted = 0;
}

void all_to_all(const uint64_t *send, uint64_t *recv, size_t words_each)
{
    (void)send, (void)recv, (void)words_each;
    fail("collectives need MPI");
}

void sum_all(const uint64_t *send, uint64_t *recv, size_t words) { all_to_all(send, recv, words); }
