/* Times GPU transfers through UCX's C interface, so one program measures both libraries.
 *
 *   speed [--small] ROW...
 *
 * Prints each row's name and microseconds, after checking its bytes. --small is for the stand-in.
 */
#include "pair.h"

#include <netinet/in.h>
#include <sys/wait.h>
#include <time.h>

enum { BLOCK = 16 << 10, MAX_BLOCKS = 15000, TAG = 7 };
typedef enum { DEVICE, PINNED, HEAP, KINDS } Kind;

typedef struct Row {
    const char *name;
    ucs_status_t (*step)(const struct Row *);
    /* 0 for the large size. */
    size_t len;
    Kind from, to;
    int kernels;
} Row;

static size_t blocks = MAX_BLOCKS, large = 64 << 20, room;
static double seconds = 0.15;
static char *sources[KINDS], *targets[KINDS];
static uint64_t *scratch;
static void *kernel, *stream;
static int tcp;

/* The blocks of a list, in another order at each end. */
static void *near[MAX_BLOCKS];
static uint64_t far[MAX_BLOCKS];
static size_t lengths[MAX_BLOCKS];
static ucp_rkey_h keys[MAX_BLOCKS];
static ucp_mem_h handles[MAX_BLOCKS];
static size_t near_slot(size_t index) { return index * 7919 % blocks; }
static size_t far_slot(size_t index) { return index * 4001 % blocks; }

static size_t length(const Row *row) { return row->len ?: large; }

/* Steps */

static void transmit(const Row *row)
{
    if (row->kernels) {
        CUDA(cuLaunchKernel, kernel, 1L, 1L, 1L, 256L, 1L, 1L, 0L, stream, NULL, NULL);
        CUDA(cuStreamSynchronize, stream);
    }
    OK(finish(ucp_tag_send_nbx(ep, sources[row->from], length(row), TAG, &plain)));
}

static ucs_status_ptr_t post_receive(const Row *row)
{
    return ucp_tag_recv_nbx(worker, targets[row->to], length(row), TAG, -1, &plain);
}

static ucs_status_t ping_pong(const Row *row)
{
    if (first) transmit(row);
    OK(finish(post_receive(row)));
    if (!first) transmit(row);
    return UCS_OK;
}

static ucs_status_t one_way(const Row *row)
{
    return first ? transmit(row), UCS_OK : finish(post_receive(row));
}

static ucs_status_t bare_socket(const Row *row)
{
    ssize_t len = length(row);
    CHECK(len == (first ? send(tcp, sources[row->from], len, MSG_NOSIGNAL)
                        : recv(tcp, targets[row->to], len, MSG_WAITALL)));
    return UCS_OK;
}

/* As NIXL posts them: one call a block, then a flush. */
static ucs_status_t puts_apart(const Row *row)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND, .memh = handles[0]};
    for (size_t i = 0; first && i < blocks; i++) {
        ucs_status_ptr_t reply = ucp_put_nbx(ep, near[i], row->len, far[i], keys[i], &param);
        if (UCS_PTR_IS_ERR(reply)) return UCS_PTR_STATUS(reply);
        if (reply) ucp_request_free(reply);
    }
    return first ? finish(ucp_ep_flush_nbx(ep, &plain)) : UCS_OK;
}

static ucs_status_t list(int get)
{
    if (!first) return UCS_OK;
    ucp_dt_local_sgl_t local = {
        .field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS | UCP_DT_LOCAL_SGL_FIELD_MEMHS,
        .buffers = near, .lengths = lengths, .memhs = handles};
    ucp_dt_remote_sgl_t remote = {
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
        far, lengths, keys};
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE |
                        UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT,
        .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(),
        .remote = &remote, .remote_count = blocks};
    if (get) return finish(ucp_get_nbx(ep, &local, blocks, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param));
    return finish(ucp_put_nbx(ep, &local, blocks, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param))
        ?: finish(ucp_ep_flush_nbx(ep, &plain));
}

static ucs_status_t list_put(const Row *row) { return (void)row, list(0); }
static ucs_status_t list_get(const Row *row) { return (void)row, list(1); }

static const Row rows[] = {
    {"ping-8", ping_pong, 8, DEVICE, DEVICE, 0},
    {"ping-4k", ping_pong, 4 << 10, DEVICE, DEVICE, 0},
    {"ping-64k", ping_pong, 64 << 10, DEVICE, DEVICE, 0},
    {"ping-1m", ping_pong, 1 << 20, DEVICE, DEVICE, 0},
    {"kernels-8", ping_pong, 8, DEVICE, DEVICE, 1},
    {"kernels-1m", ping_pong, 1 << 20, DEVICE, DEVICE, 1},
    {"kernels-host-8", ping_pong, 8, HEAP, HEAP, 1},
    {"device-device", one_way, 0, DEVICE, DEVICE, 0},
    {"pinned-device", one_way, 0, PINNED, DEVICE, 0},
    {"device-pinned", one_way, 0, DEVICE, PINNED, 0},
    {"heap-device", one_way, 0, HEAP, DEVICE, 0},
    {"device-heap", one_way, 0, DEVICE, HEAP, 0},
    {"socket", bare_socket, 0, HEAP, HEAP, 0},
    {"puts", puts_apart, BLOCK, DEVICE, DEVICE, 0},
    {"list-put", list_put, BLOCK, DEVICE, DEVICE, 0},
    {"list-get", list_get, BLOCK, DEVICE, DEVICE, 0},
};

/* Data */

static uint64_t word(uint64_t seed, size_t index) { return (seed << 32 | index) * 0x9e3779b97f4a7c15; }

static void fill(char *buffer, size_t len, uint64_t seed)
{
    for (size_t i = 0; i < len / 8; i++) scratch[i] = word(seed, i);
    CUDA(cuMemcpy, buffer, scratch, len);
    CUDA(cuCtxSynchronize);
}

/* Checks `len` bytes of the scratch buffer, from `at`, against the pattern from `from`. */
static void expect(size_t at, size_t from, size_t len, uint64_t seed)
{
    for (size_t i = 0; i < len / 8; i++) CHECK(scratch[at / 8 + i] == word(seed, from / 8 + i));
}

static void check(const Row *row, size_t len, uint64_t seed)
{
    int get = row->step == list_get;
    if (row->step != ping_pong && first != get) return;
    CUDA(cuMemcpy, scratch, get ? sources[DEVICE] : targets[row->to], len);
    if (row->len != BLOCK) return expect(0, 0, len, seed);
    for (size_t i = 0; i < blocks; i++) {
        size_t here = near_slot(i) * BLOCK, there = far_slot(i) * BLOCK;
        expect(get ? here : there, get ? there : here, BLOCK, seed);
    }
}

/* Set-up */

static ucp_mem_h map(void *address)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = address, .length = room};
    ucp_mem_h handle;
    OK(ucp_mem_map(context, &params, &handle));
    return handle;
}

static void open_buffers(void)
{
    room = blocks * BLOCK > large ? blocks * BLOCK : large;
    CHECK((scratch = malloc(room)));
    for (char **kinds = sources; kinds; kinds = kinds == sources ? targets : NULL) {
        CUDA(cuMemAlloc_v2, &kinds[DEVICE], room);
        CUDA(cuMemHostAlloc, &kinds[PINNED], large, 0);
        CHECK((kinds[HEAP] = aligned_alloc(4096, large)));
    }
    void *packed;
    size_t len;
    ucp_rkey_h key;
    ucp_mem_h handle = map(sources[DEVICE]);
    OK(ucp_rkey_pack(context, map(targets[DEVICE]), &packed, &len));
    OK(ucp_ep_rkey_unpack(ep, swap_packed(packed, len), &key));
    uint64_t base = (uintptr_t)targets[DEVICE];
    swap(&base, sizeof base);
    for (size_t i = 0; i < blocks; i++) {
        near[i] = sources[DEVICE] + near_slot(i) * BLOCK, far[i] = base + far_slot(i) * BLOCK;
        lengths[i] = BLOCK, keys[i] = key, handles[i] = handle;
    }
}

static void open_kernel(void)
{
    void *module;
    CUDA(cuModuleLoadData, &module, ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry idle() { ret; }");
    CUDA(cuModuleGetFunction, &kernel, module, "idle");
    CUDA(cuStreamCreateWithPriority, &stream, 1, 0);
}

static void open_socket(void)
{
    struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t len = sizeof place;
    tcp = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!first || !(bind(tcp, (void *)&place, len) || listen(tcp, 1) || getsockname(tcp, (void *)&place, &len)));
    place.sin_port = agree(place.sin_port);
    CHECK(first ? (tcp = accept(tcp, NULL, NULL)) >= 0 : !connect(tcp, (void *)&place, len));
}

/* Timing */

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* The seconds for each step, until both processes are done. */
static double pass(const Row *row, long count)
{
    agree(0);
    double start = now();
    for (long i = 0; i < count; i++) OK(row->step(row));
    agree(0);
    return (now() - start) / count;
}

static void measure(const Row *row, uint64_t seed)
{
    size_t len = row->len == BLOCK ? blocks * BLOCK : length(row);
    ucs_status_t status = agree(row->step(row));
    if (status != UCS_OK) {
        if (first) fprintf(stderr, "%s: %s\n", row->name, ucs_status_string(status));
        return;
    }
    long count = 1;
    while (agree(pass(row, count) * count < seconds / 8)) count *= 2;
    fill(row->step == list_get ? targets[DEVICE] : sources[row->from], len, seed + first);
    double each = pass(row, agree(seconds / pass(row, count)) + 2);
    check(row, len, seed + !first);
    agree(0);
    if (first) printf("%s %.3f\n", row->name, each * 1e6 / (row->step == ping_pong ? 2 : 1));
}

int main(int count, char **names)
{
    int next = 1, status;
    if (count > 1 && !strcmp(names[1], "--small")) blocks = 64, large = 3 << 20, seconds = 0.002, next++;
    setvbuf(stdout, NULL, _IOLBF, 0);
    open_pair();
    open_buffers();
    open_kernel();
    open_socket();
    for (; next < count; next++) {
        const Row *row = rows;
        while (strcmp(row->name, names[next])) CHECK(++row < rows + sizeof rows / sizeof *rows);
        measure(row, 2 * next);
    }
    finish(ucp_ep_close_nbx(ep, &plain));
    agree(0);
    if (first) CHECK(wait(&status) > 0 && status == 0);
    return 0;
}
