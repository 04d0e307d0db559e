/* Mapped memory, remote keys, put, get and atomics. Part of <ucp/api/ucp.h>. */

enum {
    UCP_MEM_MAP_NONBLOCK       = UCS_BIT(0), /* a hint, not needed */
    UCP_MEM_MAP_ALLOCATE       = UCS_BIT(1), /* new memory, which local peers reach fastest */
    UCP_MEM_MAP_FIXED          = UCS_BIT(2), /* allocate at address, replacing what is there */
    UCP_MEM_MAP_SYMMETRIC_RKEY = UCS_BIT(3), /* a hint, not followed */
    UCP_MEM_MAP_LOCK           = UCS_BIT(4)  /* keep the pages resident */
};

/* Ferrux enforces the remote rights. Atomics need both. */
enum {
    UCP_MEM_MAP_PROT_LOCAL_READ   = UCS_BIT(0),
    UCP_MEM_MAP_PROT_LOCAL_WRITE  = UCS_BIT(1),
    UCP_MEM_MAP_PROT_REMOTE_READ  = UCS_BIT(8),
    UCP_MEM_MAP_PROT_REMOTE_WRITE = UCS_BIT(9)
};

enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS              = UCS_BIT(0),
    UCP_MEM_MAP_PARAM_FIELD_LENGTH               = UCS_BIT(1),
    UCP_MEM_MAP_PARAM_FIELD_FLAGS                = UCS_BIT(2),
    UCP_MEM_MAP_PARAM_FIELD_PROT                 = UCS_BIT(3),
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE          = UCS_BIT(4),
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = UCS_BIT(5)
};

typedef struct ucp_mem_map_params {
    uint64_t          field_mask;
    void              *address; /* must stay valid until it is unmapped */
    size_t            length;   /* required; may be 0 */
    unsigned          flags;
    unsigned          prot; /* default: all rights */
    ucs_memory_type_t memory_type;
    const void        *exported_memh_buffer; /* gives UCS_ERR_UNSUPPORTED */
} ucp_mem_map_params_t;

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh);

/* Frees allocated memory. The mapping's keys stop working. */
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);

enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS  = UCS_BIT(0),
    UCP_MEM_ATTR_FIELD_LENGTH   = UCS_BIT(1),
    UCP_MEM_ATTR_FIELD_MEM_TYPE = UCS_BIT(2)
};

typedef struct ucp_mem_attr {
    uint64_t          field_mask;
    void              *address;
    size_t            length;
    ucs_memory_type_t mem_type;
} ucp_mem_attr_t;

ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);

/* Tries the allocation that "SIZE" or "SIZE,TYPE" describes, and reports on it. */
void ucp_mem_print_info(const char *allocation, ucp_context_h context, FILE *stream);

typedef enum ucp_mem_advice { UCP_MADV_NORMAL, UCP_MADV_WILLNEED } ucp_mem_advice_t;

enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = UCS_BIT(0),
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH  = UCS_BIT(1),
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE  = UCS_BIT(2)
};

/* Every field is required, and the range must lie inside the mapping. */
typedef struct ucp_mem_advise_params {
    uint64_t         field_mask;
    void             *address;
    size_t           length;
    ucp_mem_advice_t advice;
} ucp_mem_advise_params_t;

ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh,
                            ucp_mem_advise_params_t *params);

enum ucp_memh_pack_flags {
    UCP_MEMH_PACK_FLAG_EXPORT = UCS_BIT(0) /* gives UCS_ERR_UNSUPPORTED */
};

enum ucp_memh_pack_params_field { UCP_MEMH_PACK_PARAM_FIELD_FLAGS = UCS_BIT(0) };

typedef struct ucp_memh_pack_params {
    uint64_t field_mask;
    uint64_t flags;
} ucp_memh_pack_params_t;

typedef struct ucp_memh_buffer_release_params {
    uint64_t field_mask;
} ucp_memh_buffer_release_params_t;

/* Makes the bytes of a key, to be sent to peers and then released. */
ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **packed,
                           size_t *length);
void ucp_memh_buffer_release(void *packed, const ucp_memh_buffer_release_params_t *params);

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *packed, ucp_rkey_h *rkey);
void ucp_rkey_destroy(ucp_rkey_h rkey);

/* Where a remote address is mapped here; UCS_ERR_UNREACHABLE if the memory is not shared. */
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t remote, void **local);

typedef struct ucp_rkey_compare_params {
    uint64_t field_mask; /* must be 0 */
} ucp_rkey_compare_params_t;

/* Orders keys as strcmp orders strings. Keys of one mapping are equal. */
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h first, ucp_rkey_h second,
                              const ucp_rkey_compare_params_t *params, int *order);

/* Completes when the buffer is free again. Only a flush tells that the bytes have landed. */
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

/* Pass these as remote and rkey with an SGL, which names its own. */
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID        NULL

enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = UCS_BIT(0),
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = UCS_BIT(1),
    UCP_DT_LOCAL_SGL_FIELD_MEMHS   = UCS_BIT(2),
    UCP_DT_LOCAL_SGL_FIELD_COUNTS  = UCS_BIT(3),
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = UCS_BIT(4)
};

/* Parallel arrays, one entry an element. All buffers have one memory type. */
typedef struct {
    uint64_t        field_mask;
    void *const     *buffers; /* required */
    const size_t    *lengths; /* required */
    const ucp_mem_h *memhs;
    const size_t    *counts;  /* blocks in the element, which lie side by side in the peer */
    const size_t    *strides; /* from the start of one local block to that of the next */
} ucp_dt_local_sgl_t;

enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = UCS_BIT(0),
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS      = UCS_BIT(1),
    UCP_DT_REMOTE_SGL_FIELD_RKEYS        = UCS_BIT(2)
};

typedef struct {
    uint64_t         field_mask;
    const uint64_t   *remote_addrs; /* required */
    const size_t     *lengths;      /* each the whole length of its local element */
    const ucp_rkey_h *rkeys;        /* required */
} ucp_dt_remote_sgl_t;

typedef enum {
    UCP_ATOMIC_OP_ADD,
    UCP_ATOMIC_OP_SWAP,
    UCP_ATOMIC_OP_CSWAP,
    UCP_ATOMIC_OP_AND,
    UCP_ATOMIC_OP_OR,
    UCP_ATOMIC_OP_XOR,
    UCP_ATOMIC_OP_LAST
} ucp_atomic_op_t;

/*
 * Changes one aligned word: count is 1, and the datatype is contiguous with 4 or 8 bytes. The old
 * value goes to reply_buffer, if there is one. CSWAP compares the word with *operand, and stores
 * what reply_buffer holds at the start.
 */
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t op, const void *operand,
                                   size_t count, uint64_t remote, ucp_rkey_h rkey,
                                   const ucp_request_param_t *param);

/* On each endpoint, earlier puts, gets and atomics take effect before later ones. */
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

/* Complete when earlier messages have left, and earlier puts, gets and atomics have taken effect. */
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param);
