/* Two processes on one GPU, with an endpoint to each other and a socket for everything untimed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            exit(1); \
        } \
    } while (0)

#define OK(call) CHECK((call) == UCS_OK)
#define CUDA(name, ...) CHECK(((int (*)())dlsym(driver, #name))(__VA_ARGS__) == 0)

static void *driver;
static int first, line;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static const ucp_request_param_t plain;

/* Sends these bytes to the other process, and replaces them with its. */
static void swap(void *bytes, size_t len)
{
    char byte;
    CHECK(send(line, bytes, len, MSG_NOSIGNAL) == (ssize_t)len);
    while (recv(line, &byte, 1, MSG_PEEK | MSG_DONTWAIT) < 0)
        for (int i = 0; i < 100; i++) ucp_worker_progress(worker);
    CHECK(recv(line, bytes, len, MSG_WAITALL) == (ssize_t)len);
}

/* Returns the first process's number in both. */
static long agree(long number)
{
    long theirs = number;
    swap(&theirs, sizeof theirs);
    return first ? number : theirs;
}

static void *swap_packed(const void *packed, size_t len)
{
    static char room[1 << 14];
    CHECK(len <= sizeof room);
    swap(memcpy(room, packed, len), sizeof room);
    return room;
}

static ucs_status_t finish(ucs_status_ptr_t reply)
{
    if (!UCS_PTR_IS_PTR(reply)) return UCS_PTR_STATUS(reply);
    ucs_status_t status;
    while ((status = ucp_request_check_status(reply)) == UCS_INPROGRESS) ucp_worker_progress(worker);
    ucp_request_free(reply);
    return status;
}

/* Each takes one of the last two CPUs. */
static void take_cpu(void)
{
    cpu_set_t cpus;
    CHECK(!sched_getaffinity(0, sizeof cpus, &cpus));
    int skip = first && CPU_COUNT(&cpus) > 1, cpu = CPU_SETSIZE;
    while (!CPU_ISSET(--cpu, &cpus) || skip--) {}
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    CHECK(!sched_setaffinity(0, sizeof cpus, &cpus));
}

static void open_pair(void)
{
    int ends[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    first = fork() != 0;
    if (!first) prctl(PR_SET_PDEATHSIG, SIGKILL);
    line = ends[first];
    close(ends[!first]);

    void *gpu;
    CHECK((driver = dlopen(getenv("UCX_CUDA_DRIVER_LIBRARY") ?: "libcuda.so.1", RTLD_NOW)));
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &gpu, 0);
    CUDA(cuCtxPushCurrent_v2, gpu);

    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    OK(ucp_init(&params, NULL, &context));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    ucp_address_t *address;
    size_t len;
    OK(ucp_worker_get_address(worker, &address, &len));
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = swap_packed(address, len)};
    OK(ucp_ep_create(worker, &peer, &ep));
    OK(finish(ucp_ep_flush_nbx(ep, &plain)));
    take_cpu();
}
