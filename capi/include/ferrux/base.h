/* Versions, status codes and handles. Part of <ucp/api/ucp.h>. */

#define UCS_BIT(_n)  (1ul << (_n))
#define UCS_MASK(_n) ((_n) < 64 ? UCS_BIT((_n) & 63) - 1 : ~0ul)

/* Conveniences that UCX's programs take from its headers. */
#define UCS_BIT_GET(_bits, _n)             (((_bits) & UCS_BIT(_n)) != 0)
#define UCS_PTR_BYTE_OFFSET(_base, _bytes) ((void *)((uintptr_t)(_base) + (uintptr_t)(_bytes)))
#define UCS_PTR_BYTE_DIFF(_from, _to)      ((ptrdiff_t)((uintptr_t)(_to) - (uintptr_t)(_from)))
#define UCS_V_UNUSED                       __attribute__((unused))
#define ucs_likely(_condition)             __builtin_expect(!!(_condition), 1)
#define ucs_unlikely(_condition)           __builtin_expect(!!(_condition), 0)
#define ucs_static_array_size(_array)      (sizeof(_array) / sizeof(*(_array)))
#define ucs_offsetof(_type, _field)        offsetof(_type, _field)
#define ucs_container_of(_inner, _type, _field) \
    ((_type *)UCS_PTR_BYTE_OFFSET(_inner, -offsetof(_type, _field)))

/* The release of UCX whose interface this is. */
#define UCP_API_MAJOR           1
#define UCP_API_MINOR           22
#define UCP_VERSION_MAJOR_SHIFT 24
#define UCP_VERSION_MINOR_SHIFT 16
#define UCP_VERSION(_major, _minor) \
    ((_major) << UCP_VERSION_MAJOR_SHIFT | (_minor) << UCP_VERSION_MINOR_SHIFT)
#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)

/* These two report that release, 1.22.0, so that programs' version checks work. */
void ucp_get_version(unsigned *major, unsigned *minor, unsigned *patch);
const char *ucp_get_version_string(void);

/* Ferrux's own release. UCX has no such symbol, so dlsym can tell the libraries apart. */
const char *ferrux_version(void);

/* One byte. Errors are negative. When set-up fails, the log names the cause. */
typedef enum __attribute__((packed)) {
    UCS_INPROGRESS = 1,
    UCS_OK         = 0,

    UCS_ERR_NO_MESSAGE           = -1,
    UCS_ERR_NO_RESOURCE          = -2, /* could not complete at once, and was told not to wait */
    UCS_ERR_IO_ERROR             = -3,
    UCS_ERR_NO_MEMORY            = -4,
    UCS_ERR_INVALID_PARAM        = -5, /* also a stale remote key */
    UCS_ERR_UNREACHABLE          = -6,
    UCS_ERR_INVALID_ADDR         = -7,
    UCS_ERR_NOT_IMPLEMENTED      = -8,
    UCS_ERR_MESSAGE_TRUNCATED    = -9,
    UCS_ERR_NO_PROGRESS          = -10, /* a blocking call inside an active-message handler */
    UCS_ERR_BUFFER_TOO_SMALL     = -11,
    UCS_ERR_NO_ELEM              = -12,
    UCS_ERR_SOME_CONNECTS_FAILED = -13,
    UCS_ERR_NO_DEVICE            = -14,
    UCS_ERR_BUSY                 = -15,
    UCS_ERR_CANCELED             = -16,
    UCS_ERR_SHMEM_SEGMENT        = -17,
    UCS_ERR_ALREADY_EXISTS       = -18,
    UCS_ERR_OUT_OF_RANGE         = -19, /* an access outside its region, or a misaligned one */
    UCS_ERR_TIMED_OUT            = -20,
    UCS_ERR_EXCEEDS_LIMIT        = -21,
    UCS_ERR_UNSUPPORTED          = -22,
    UCS_ERR_REJECTED             = -23, /* by a listener, or by a region's rights */
    UCS_ERR_NOT_CONNECTED        = -24,
    UCS_ERR_CONNECTION_RESET     = -25, /* the peer closed or died */
    UCS_ERR_ENDPOINT_TIMEOUT     = -80, /* the peer's host fell silent */

    /* Bounds of ranges, never returned. */
    UCS_ERR_FIRST_LINK_FAILURE     = -40,
    UCS_ERR_LAST_LINK_FAILURE      = -59,
    UCS_ERR_FIRST_ENDPOINT_FAILURE = -60,
    UCS_ERR_LAST_ENDPOINT_FAILURE  = -89,
    UCS_ERR_LAST                   = -100
} ucs_status_t;

const char *ucs_status_string(ucs_status_t status);

#define UCS_STATUS_IS_ERR(_status) ((_status) < UCS_OK)
#define UCS_IS_LINK_ERROR(_status) \
    (UCS_ERR_LAST_LINK_FAILURE <= (_status) && (_status) <= UCS_ERR_FIRST_LINK_FAILURE)
#define UCS_IS_ENDPOINT_ERROR(_status) \
    (UCS_ERR_LAST_ENDPOINT_FAILURE <= (_status) && (_status) <= UCS_ERR_FIRST_ENDPOINT_FAILURE)

/* What an operation returns: NULL if it is done, an error, or a request to wait for and free. */
typedef void *ucs_status_ptr_t;

#define UCS_STATUS_PTR(_status)    ((ucs_status_ptr_t)(intptr_t)(_status))
#define UCS_PTR_RAW_STATUS(_reply) ((ucs_status_t)(intptr_t)(_reply))
#define UCS_PTR_IS_ERR(_reply)     ((uintptr_t)UCS_ERR_LAST <= (uintptr_t)(_reply))
#define UCS_PTR_IS_PTR(_reply)     (~(uintptr_t)(_reply) + 1 > (uintptr_t)-UCS_ERR_LAST)
#define UCS_PTR_STATUS(_reply) \
    (UCS_PTR_IS_PTR(_reply) ? UCS_INPROGRESS : UCS_PTR_RAW_STATUS(_reply))

typedef struct ucp_context      *ucp_context_h;
typedef struct ucp_worker       *ucp_worker_h;
typedef struct ucp_ep           *ucp_ep_h;
typedef struct ucp_listener     *ucp_listener_h;
typedef struct ucp_conn_request *ucp_conn_request_h;
typedef struct ucp_mem          *ucp_mem_h;
typedef struct ucp_rkey         *ucp_rkey_h;
typedef struct ucp_recv_desc    *ucp_tag_message_h;
typedef struct ucp_config       ucp_config_t;
typedef struct ucp_address      ucp_address_t;

/* Room for the name of a context, worker or endpoint, with its final zero. */
#define UCP_ENTITY_NAME_MAX 32

typedef enum {
    UCS_THREAD_MODE_SINGLE,     /* one thread */
    UCS_THREAD_MODE_SERIALIZED, /* any thread, one at a time */
    UCS_THREAD_MODE_MULTI,      /* any thread at any time, at the cost of a lock */
    UCS_THREAD_MODE_LAST
} ucs_thread_mode_t;

/* ucp_context_query tells which of these can be used. */
typedef enum ucs_memory_type {
    UCS_MEMORY_TYPE_HOST,
    UCS_MEMORY_TYPE_CUDA,
    UCS_MEMORY_TYPE_CUDA_MANAGED,
    UCS_MEMORY_TYPE_ROCM,
    UCS_MEMORY_TYPE_ROCM_MANAGED,
    UCS_MEMORY_TYPE_RDMA,
    UCS_MEMORY_TYPE_ZE_HOST,
    UCS_MEMORY_TYPE_ZE_DEVICE,
    UCS_MEMORY_TYPE_ZE_MANAGED,
    UCS_MEMORY_TYPE_GAUDI,
    UCS_MEMORY_TYPE_LAST,
    UCS_MEMORY_TYPE_UNKNOWN = UCS_MEMORY_TYPE_LAST /* let the library find out */
} ucs_memory_type_t;

typedef enum {
    UCS_LOG_LEVEL_FATAL,
    UCS_LOG_LEVEL_ERROR,
    UCS_LOG_LEVEL_WARN,
    UCS_LOG_LEVEL_DIAG,
    UCS_LOG_LEVEL_INFO,
    UCS_LOG_LEVEL_DEBUG,
    UCS_LOG_LEVEL_TRACE,
    UCS_LOG_LEVEL_TRACE_REQ,
    UCS_LOG_LEVEL_TRACE_DATA,
    UCS_LOG_LEVEL_TRACE_ASYNC,
    UCS_LOG_LEVEL_TRACE_FUNC,
    UCS_LOG_LEVEL_TRACE_POLL,
    UCS_LOG_LEVEL_LAST,
    UCS_LOG_LEVEL_PRINT
} ucs_log_level_t;

typedef struct ucs_log_component_config {
    ucs_log_level_t log_level;
    char            name[16];
    const char      *file_filter;
} ucs_log_component_config_t;

/* Writes a line to the library's log, whatever UCX_LOG_LEVEL says. component is not read. */
void ucs_log_dispatch(const char *file, unsigned line, const char *function,
                      ucs_log_level_t level, ucs_log_component_config_t *component,
                      const char *format, ...) __attribute__((format(printf, 6, 7)));
