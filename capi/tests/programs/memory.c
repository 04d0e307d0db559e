/* Put, get and atomics, on allocated memory and on the program's own. */
#include "pair.h"

#include <pthread.h>
#include <sys/mman.h>

static void put_and_get(window_t window, size_t size)
{
    refill(size);
    OK(finish(ucp_put_nbx(a.ep, outgoing, size, window.remote, window.rkey, &plain)));
    OK(flush());
    CHECK(memcmp(window.bytes, outgoing, size) == 0);
    OK(finish(ucp_get_nbx(a.ep, incoming, size, window.remote, window.rkey, &plain)));
    CHECK(arrived(size));

    refill(size);
    CHECK(ucp_put_nbi(a.ep, outgoing, size, window.remote, window.rkey) >= 0);
    OK(finish(ucp_ep_flush_nb(a.ep, 0, ignore)));
    CHECK(ucp_get_nbi(a.ep, incoming, size, window.remote, window.rkey) >= 0);
    OK(finish(ucp_worker_flush_nb(a.worker, 0, ignore)));
    CHECK(arrived(size));
}

static void atomics(window_t window, size_t width)
{
    /* For compare-and-swap, the operand is what it expects. */
    const struct {
        ucp_atomic_op_t op;
        uint64_t        operand, after;
    } steps[] = {{UCP_ATOMIC_OP_SWAP, 0x10, 0x10}, {UCP_ATOMIC_OP_ADD, 0x0f, 0x1f},
                 {UCP_ATOMIC_OP_AND, 0x35, 0x15},  {UCP_ATOMIC_OP_OR, 0x41, 0x55},
                 {UCP_ATOMIC_OP_XOR, 0x0f, 0x5a},  {UCP_ATOMIC_OP_CSWAP, 0x11, 0x5a},
                 {UCP_ATOMIC_OP_CSWAP, 0x5a, 0x77}};
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(width));
    uint64_t before = 0, reply, one = 1;

    memset(window.bytes, 0, 8);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.reply_buffer = &reply;
    for (size_t i = 0; i < COUNT(steps); i++) {
        reply = 0x77;
        OK(finish(ucp_atomic_op_nbx(a.ep, steps[i].op, &steps[i].operand, 1, window.remote, window.rkey, &param)));
        CHECK(reply == before && *(uint64_t *)window.bytes == steps[i].after);
        before = steps[i].after;
    }
    param = with_datatype(ucp_dt_make_contig(width));
    OK(finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &one, 1, window.remote, window.rkey, &param)));
    OK(finish(ucp_atomic_fetch_nb(a.ep, UCP_ATOMIC_FETCH_OP_FOR, 1, &reply, width, window.remote, window.rkey, ignore)));
    printf("%zu-byte word: %lx\n", width, reply);
    CHECK(reply == 0x78);

    param = with_datatype(ucp_dt_make_contig(2));
    EXPECT(finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &one, 1, window.remote, window.rkey, &param)),
           UCS_ERR_INVALID_PARAM);
}

static void *serve(void *stop)
{
    while (!__atomic_load_n((int *)stop, __ATOMIC_ACQUIRE)) {
        ucp_worker_progress(b.worker);
        sched_yield();
    }
    return NULL;
}

/* These calls drive only their own worker, so the target gets a thread. */
static void blocking(window_t window)
{
    uint64_t wide, at = window.remote;
    uint32_t narrow;
    pthread_t thread;
    int stop = 0;

    CHECK(pthread_create(&thread, NULL, serve, &stop) == 0);
    refill(LARGE);
    OK(ucp_put(a.ep, outgoing, LARGE, at, window.rkey));
    OK(ucp_worker_fence(a.worker));
    OK(ucp_get(a.ep, incoming, LARGE, at, window.rkey));
    CHECK(arrived(LARGE));

    OK(ucp_atomic_swap64(a.ep, UINT32_MAX, at, window.rkey, &wide));
    OK(ucp_atomic_add32(a.ep, 3, at, window.rkey));
    OK(ucp_ep_flush(a.ep));
    OK(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_XOR, 1, 4, at, window.rkey));
    OK(ucp_worker_flush(a.worker));
    OK(ucp_atomic_fadd64(a.ep, 1, at, window.rkey, &wide));
    CHECK(wide == 3);
    OK(ucp_atomic_cswap32(a.ep, 4, 9, at, window.rkey, &narrow));
    OK(ucp_atomic_cswap64(a.ep, 4, 1, at, window.rkey, &wide));
    CHECK(narrow == 4 && wide == 9);
    __atomic_store_n(&stop, 1, __ATOMIC_RELEASE);
    pthread_join(thread, NULL);
}

static void exercise(ucp_mem_map_params_t params)
{
    window_t window = open_window(params);
    CHECK(params.address == NULL || window.bytes == params.address);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        put_and_get(window, sizes[i]);
    }
    atomics(window, 4);
    atomics(window, 8);
    blocking(window);

    void *local;
    if (ucp_rkey_ptr(window.rkey, window.remote + 16, &local) == UCS_OK) {
        CHECK(memcmp(local, outgoing + 16, 100) == 0);
    }
    int order = 1;
    OK(ucp_rkey_compare(a.worker, window.rkey, window.rkey, &(ucp_rkey_compare_params_t){0}, &order));
    CHECK(order == 0);

    ucp_mem_advise_params_t advice = {7, window.bytes, 4096, UCP_MADV_WILLNEED};
    EXPECT(ucp_mem_advise(b.context, window.memh, &advice), UCS_OK);
    advice.address = window.bytes - 1;
    EXPECT(ucp_mem_advise(b.context, window.memh, &advice), UCS_ERR_INVALID_PARAM);
    close_window(window);
}

int main(void)
{
    static uint64_t own[LARGE / 8];
    void *reserved = mmap(NULL, LARGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    open_pair();
    exercise((ucp_mem_map_params_t){.length = LARGE, .flags = UCP_MEM_MAP_ALLOCATE});
    exercise((ucp_mem_map_params_t){.length = LARGE, .address = own});
    exercise((ucp_mem_map_params_t){.length = LARGE, .address = reserved,
                                    .flags = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED});
    close_window(open_window((ucp_mem_map_params_t){.length = 0}));

    ucp_mem_h memh;
    ucp_mem_map_params_t wrong = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH, .length = 8};
    EXPECT(ucp_mem_map(b.context, &wrong, &memh), UCS_ERR_INVALID_PARAM);
    wrong.field_mask = 0;
    EXPECT(ucp_mem_map(b.context, &wrong, &memh), UCS_ERR_INVALID_PARAM);
    return close_pair();
}
