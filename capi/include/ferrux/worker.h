/* Workers: progress, addresses and sleeping. Part of <ucp/api/ucp.h>. */

#define UCS_CPU_SETSIZE 1024

typedef unsigned long ucs_cpu_mask_t;

#define UCS_NCPUBITS (sizeof(ucs_cpu_mask_t) * 8)

typedef struct {
    ucs_cpu_mask_t ucs_bits[UCS_CPU_SETSIZE / UCS_NCPUBITS];
} ucs_cpu_set_t;

static __inline__ void ferrux_cpu_assign(size_t cpu, ucs_cpu_set_t *set, int member)
{
    if (cpu < UCS_CPU_SETSIZE) {
        ucs_cpu_mask_t *word = &set->ucs_bits[cpu / UCS_NCPUBITS];
        ucs_cpu_mask_t bit   = UCS_BIT(cpu % UCS_NCPUBITS);
        *word                = member ? *word | bit : *word & ~bit;
    }
}

#define UCS_CPU_ZERO(_set)      ((void)__builtin_memset(_set, 0, sizeof(ucs_cpu_set_t)))
#define UCS_CPU_SET(_cpu, _set) ferrux_cpu_assign(_cpu, _set, 1)
#define UCS_CPU_CLR(_cpu, _set) ferrux_cpu_assign(_cpu, _set, 0)

/* Every kind of event wakes a Ferrux worker, so only the last of these changes anything. */
typedef enum ucp_wakeup_event_types {
    UCP_WAKEUP_RMA      = UCS_BIT(0),
    UCP_WAKEUP_AMO      = UCS_BIT(1),
    UCP_WAKEUP_TAG_SEND = UCS_BIT(2),
    UCP_WAKEUP_TAG_RECV = UCS_BIT(3),
    UCP_WAKEUP_TX       = UCS_BIT(10),
    UCP_WAKEUP_RX       = UCS_BIT(11),
    UCP_WAKEUP_EDGE     = UCS_BIT(16) /* join event_fd edge-triggered */
} ucp_wakeup_event_t;

typedef enum { UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = UCS_BIT(0) } ucp_worker_flags_t;

enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE  = UCS_BIT(0),
    UCP_WORKER_PARAM_FIELD_CPU_MASK     = UCS_BIT(1),
    UCP_WORKER_PARAM_FIELD_EVENTS       = UCS_BIT(2),
    UCP_WORKER_PARAM_FIELD_USER_DATA    = UCS_BIT(3),
    UCP_WORKER_PARAM_FIELD_EVENT_FD     = UCS_BIT(4),
    UCP_WORKER_PARAM_FIELD_FLAGS        = UCS_BIT(5),
    UCP_WORKER_PARAM_FIELD_NAME         = UCS_BIT(6),
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = UCS_BIT(7),
    UCP_WORKER_PARAM_FIELD_CLIENT_ID    = UCS_BIT(8)
};

typedef struct ucp_worker_params {
    uint64_t          field_mask;
    ucs_thread_mode_t thread_mode; /* default: single */
    ucs_cpu_set_t     cpu_mask;    /* a hint, not needed */
    unsigned          events;
    void              *user_data; /* the epoll data of this worker's events in event_fd */
    int               event_fd;   /* your epoll set, for the worker to join */
    uint64_t          flags;
    const char        *name;
    size_t            am_alignment; /* of the payloads that handlers get; a power of two */
    uint64_t          client_id;    /* for UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID */
} ucp_worker_params_t;

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker);

/* Ends its endpoints and requests too, without callbacks. Destroy its listeners first. */
void ucp_worker_destroy(ucp_worker_h worker);

typedef enum { UCP_WORKER_ADDRESS_FLAG_NET_ONLY = UCS_BIT(0) } ucp_worker_address_flags_t;

enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE     = UCS_BIT(0),
    UCP_WORKER_ATTR_FIELD_ADDRESS         = UCS_BIT(1),
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS   = UCS_BIT(2),
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER   = UCS_BIT(3),
    UCP_WORKER_ATTR_FIELD_NAME            = UCS_BIT(4),
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = UCS_BIT(5)
};

typedef struct ucp_worker_attr {
    uint64_t          field_mask;
    ucs_thread_mode_t thread_mode;
    uint32_t          address_flags; /* an input */
    ucp_address_t     *address;      /* for peers; free it with ucp_worker_release_address */
    size_t            address_length;
    size_t            max_am_header;
    char              name[UCP_ENTITY_NAME_MAX];
    size_t            max_debug_string; /* room enough for ucp_request_query */
} ucp_worker_attr_t;

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);
void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address);

enum ucp_worker_address_attr_field { UCP_WORKER_ADDRESS_ATTR_FIELD_UID = UCS_BIT(0) };

typedef struct ucp_worker_address_attr {
    uint64_t field_mask;
    uint64_t worker_uid; /* equal for all addresses of one worker */
} ucp_worker_address_attr_t;

ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);

/* Lists the worker's transports and counters. */
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);

/*
 * Moves data and runs callbacks. Returns 0 if there was nothing to do. Inside an active-message
 * handler that got neither the DATA nor the RNDV flag, it only runs callbacks that are already due.
 */
unsigned ucp_worker_progress(ucp_worker_h worker);

/* To sleep: make progress until there is none, arm, and on UCS_OK wait for fd to be readable. */
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);
ucs_status_t ucp_worker_arm(ucp_worker_h worker); /* UCS_ERR_BUSY: make progress again */

/* Arms the worker and sleeps, unless there is work. */
ucs_status_t ucp_worker_wait(ucp_worker_h worker);

/* Ends the worker's sleep, or prevents its next one. Any thread may call it, in any mode. */
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

/* A pause for a loop that watches address. It may return before anything has changed. */
void ucp_worker_wait_mem(ucp_worker_h worker, void *address);
