/* Two workers in one process, each with its own context and an endpoint to the other. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            exit(1); \
        } \
    } while (0)

#define OK(call) CHECK((call) == UCS_OK)

/* Checks a status, and prints it for the comparison between the libraries. */
#define EXPECT(call, wanted) \
    do { \
        ucs_status_t found = (call); \
        printf("line %d: %s\n", __LINE__, ucs_status_string(found)); \
        CHECK(found == (wanted)); \
    } while (0)

#define UNTIL(condition) \
    while (!(condition)) { \
        progress(); \
    }

#define ALL_BITS ((ucp_tag_t)-1)
#define LARGE    (1 << 20)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

typedef struct {
    ucp_context_h context;
    ucp_worker_h  worker;
    ucp_ep_h      ep;
} side_t;

/* The program's own bytes in each request. */
typedef struct {
    int initialized;
    int calls;
} own_t;

static side_t a, b;
static int slots;
static const ucp_request_param_t plain;
static const size_t sizes[] = {0, 1, 8, 1000, 8192, 70001, LARGE};
static char outgoing[LARGE], incoming[LARGE];

static inline void init_own(void *request)
{
    *(own_t *)request = (own_t){.initialized = 1};
    __atomic_fetch_add(&slots, 1, __ATOMIC_RELAXED);
}

static inline void cleanup_own(void *request)
{
    CHECK(((own_t *)request)->initialized == 1);
    slots--;
}

static inline void open_side(side_t *side, ucp_worker_params_t worker_params)
{
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                      UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA |
                    UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP,
        .request_size    = sizeof(own_t),
        .request_init    = init_own,
        .request_cleanup = cleanup_own};
    OK(ucp_init(&params, NULL, &side->context));
    OK(ucp_worker_create(side->context, &worker_params, &side->worker));
}

static inline ucp_ep_h connect_to(ucp_worker_h from, ucp_worker_h to)
{
    ucp_address_t *address;
    size_t length;
    ucp_ep_h ep;
    OK(ucp_worker_get_address(to, &address, &length));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    OK(ucp_ep_create(from, &params, &ep));
    ucp_worker_release_address(to, address);
    return ep;
}

static inline void progress(void)
{
    if (ucp_worker_progress(a.worker) + ucp_worker_progress(b.worker) == 0) {
        sched_yield();
    }
}

static inline void settle(void)
{
    for (int round = 0; round < 200; round++) {
        progress();
    }
}

/* Waits for an operation, and frees its request. */
static inline ucs_status_t finish(ucs_status_ptr_t reply)
{
    if (!UCS_PTR_IS_PTR(reply)) {
        return UCS_PTR_STATUS(reply);
    }
    UNTIL(ucp_request_check_status(reply) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(reply);
    ucp_request_free(reply);
    return status;
}

/* The deprecated calls need a callback. */
static inline void ignore(void *request, ucs_status_t status)
{
}

static inline void open_pair_with(ucp_worker_params_t params)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    open_side(&a, params);
    open_side(&b, params);
    a.ep = connect_to(a.worker, b.worker);
    b.ep = connect_to(b.worker, a.worker);
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    OK(finish(ucp_ep_flush_nbx(b.ep, &plain)));
}

static inline void open_pair(void)
{
    open_pair_with((ucp_worker_params_t){0});
}

static inline int close_pair(void)
{
    side_t *sides[] = {&a, &b};
    for (int i = 0; i < 2; i++) {
        if (sides[i]->ep != NULL) {
            OK(finish(ucp_ep_close_nbx(sides[i]->ep, &plain)));
        }
    }
    for (int i = 0; i < 2; i++) {
        ucp_worker_destroy(sides[i]->worker);
        ucp_cleanup(sides[i]->context);
    }
    CHECK(slots == 0);
    puts("done");
    return 0;
}

/* Gives `outgoing` bytes that it has not had before, and clears `incoming`. */
static inline void refill(size_t length)
{
    static unsigned state = 1;
    for (size_t i = 0; i < length; i++) {
        state       = state * 1103515245 + 12345;
        outgoing[i] = state >> 16;
    }
    memset(incoming, 0, length);
}

static inline int arrived(size_t length)
{
    return memcmp(outgoing, incoming, length) == 0;
}

static inline ucp_request_param_t with_flags(uint32_t flags)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

static inline ucp_request_param_t with_datatype(ucp_datatype_t datatype)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
}

static inline void set_handler(side_t *side, unsigned id, ucp_am_recv_callback_t cb, uint32_t flags)
{
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id, .cb = cb, .flags = flags, .arg = side};
    OK(ucp_worker_set_am_recv_handler(side->worker, &param));
}

/* Memory of b's, and a's key to it. */
typedef struct {
    ucp_mem_h  memh;
    ucp_rkey_h rkey;
    char       *bytes;
    uint64_t   remote;
} window_t;

static inline window_t open_window(ucp_mem_map_params_t params)
{
    window_t window;
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH |
                                         UCP_MEM_ATTR_FIELD_MEM_TYPE};
    void *packed;
    size_t length;

    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                         UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    OK(ucp_mem_map(b.context, &params, &window.memh));
    OK(ucp_mem_query(window.memh, &attr));
    CHECK(attr.length >= params.length && attr.mem_type == UCS_MEMORY_TYPE_HOST);
    window.bytes  = attr.address;
    window.remote = (uintptr_t)attr.address;
    OK(ucp_rkey_pack(b.context, window.memh, &packed, &length));
    OK(ucp_ep_rkey_unpack(a.ep, packed, &window.rkey));
    ucp_rkey_buffer_release(packed);
    return window;
}

static inline void close_window(window_t window)
{
    ucp_rkey_destroy(window.rkey);
    OK(ucp_mem_unmap(b.context, window.memh));
}

static inline ucs_status_t flush(void)
{
    return finish(ucp_ep_flush_nbx(a.ep, &plain));
}
