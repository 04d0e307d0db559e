/* Datatypes, the options of an operation, and requests. Part of <ucp/api/ucp.h>. */

/* How an operation reads its buffer and count. The default is bytes. */
typedef uint64_t ucp_datatype_t;

enum ucp_dt_type {
    UCP_DATATYPE_CONTIG     = 0,
    UCP_DATATYPE_STRIDED    = 1, /* reserved */
    UCP_DATATYPE_IOV        = 2,
    UCP_DATATYPE_SGL        = 4,
    UCP_DATATYPE_GENERIC    = 7,
    UCP_DATATYPE_SHIFT      = 3,
    UCP_DATATYPE_CLASS_MASK = 7
};

/* count elements of this size, side by side. */
#define ucp_dt_make_contig(_size) ((ucp_datatype_t)(_size) << UCP_DATATYPE_SHIFT)

/* An array of count ucp_dt_iov_t. */
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)

/* For put and get: one ucp_dt_local_sgl_t with count elements. */
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

typedef struct ucp_dt_iov {
    void   *buffer;
    size_t length;
} ucp_dt_iov_t;

/*
 * Your own conversion to and from bytes. A start function returns the state that the others get.
 * pack returns how many bytes it wrote, at least one. Offsets rise, but may start again at 0.
 */
typedef struct ucp_generic_dt_ops {
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    size_t (*packed_size)(void *state);
    size_t (*pack)(void *state, size_t offset, void *into, size_t room);
    ucs_status_t (*unpack)(void *state, size_t offset, const void *bytes, size_t length);
    void (*finish)(void *state);
} ucp_generic_dt_ops_t;

ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context,
                                   ucp_datatype_t *datatype);
void ucp_dt_destroy(ucp_datatype_t datatype);

enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = UCS_BIT(0),
    UCP_DATATYPE_ATTR_FIELD_BUFFER      = UCS_BIT(1),
    UCP_DATATYPE_ATTR_FIELD_COUNT       = UCS_BIT(2)
};

typedef struct ucp_datatype_attr {
    uint64_t   field_mask;
    size_t     packed_size;
    const void *buffer; /* an input; required unless the datatype is contiguous */
    size_t     count;   /* an input; default: 1 */
} ucp_datatype_attr_t;

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

typedef uint64_t ucp_tag_t;

typedef struct ucp_tag_recv_info {
    ucp_tag_t sender_tag;
    size_t    length; /* of the whole message, even if it was truncated */
} ucp_tag_recv_info_t;

/* Completion callbacks. They run only for an operation that returned a request. */
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request, ucs_status_t status,
                                            const ucp_tag_recv_info_t *info, void *user_data);
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                               void *user_data);
typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                                void *user_data);

typedef enum {
    UCP_OP_ATTR_FIELD_REQUEST         = UCS_BIT(0),
    UCP_OP_ATTR_FIELD_CALLBACK        = UCS_BIT(1),
    UCP_OP_ATTR_FIELD_USER_DATA       = UCS_BIT(2),
    UCP_OP_ATTR_FIELD_DATATYPE        = UCS_BIT(3),
    UCP_OP_ATTR_FIELD_FLAGS           = UCS_BIT(4),
    UCP_OP_ATTR_FIELD_REPLY_BUFFER    = UCS_BIT(5),
    UCP_OP_ATTR_FIELD_MEMORY_TYPE     = UCS_BIT(6),
    UCP_OP_ATTR_FIELD_RECV_INFO       = UCS_BIT(7),
    UCP_OP_ATTR_FIELD_MEMH            = UCS_BIT(8),
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = UCS_BIT(9),
    UCP_OP_ATTR_FIELD_REMOTE          = UCS_BIT(10),
    UCP_OP_ATTR_FIELD_REMOTE_COUNT    = UCS_BIT(11),

    /* Always return a request. The callback may then run before the call returns. */
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = UCS_BIT(16),
    /* Complete within the call, or else fail with UCS_ERR_NO_RESOURCE. */
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = UCS_BIT(18),
    /* A hint that the caller will wait for this tagged send. */
    UCP_OP_ATTR_FLAG_FAST_CMPL  = UCS_BIT(17),
    /* A hint, not needed. */
    UCP_OP_ATTR_FLAG_MULTI_SEND = UCS_BIT(19)
} ucp_op_attr_t;

typedef struct {
    uint32_t op_attr_mask;
    uint32_t flags; /* each operation has its own */
    /*
     * An external request: an 8-byte aligned address with the context's request_size bytes free
     * below it. It holds the outcome even if the call completes at once. Do not ucp_request_free it.
     */
    void *request;
    union {
        ucp_send_nbx_callback_t         send; /* and everything else that is not a receive */
        ucp_tag_recv_nbx_callback_t     recv;
        ucp_stream_recv_nbx_callback_t  recv_stream;
        ucp_am_recv_data_nbx_callback_t recv_am;
    } cb;
    ucp_datatype_t    datatype;
    void              *user_data;
    void              *reply_buffer; /* see ucp_atomic_op_nbx */
    ucs_memory_type_t memory_type;   /* saves looking it up */
    /* Where a receive that completes at once puts its results. */
    union {
        size_t              *length;
        ucp_tag_recv_info_t *tag_info;
    } recv_info;
    ucp_mem_h      memh; /* a mapping that covers the buffer */
    /* The far side of an SGL: ucp_dt_make_sgl(), a ucp_dt_remote_sgl_t, and the same count. */
    ucp_datatype_t remote_datatype;
    const void     *remote;
    size_t         remote_count;
} ucp_request_param_t;

/* UCS_INPROGRESS, or the outcome. None of these makes progress. */
ucs_status_t ucp_request_check_status(void *request);
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length);

/*
 * Ends a receive or a send early. It completes with UCS_ERR_CANCELED, perhaps within this call,
 * or as usual if it is too late. It must still be freed. A synchronous send whose payload is on its
 * way waits for the peer to say which; no other cancel needs the peer.
 */
void ucp_request_cancel(ucp_worker_h worker, void *request);

/* Gives a request up. If it is in progress it carries on, and its callback will not run. */
void ucp_request_free(void *request);

typedef enum {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING      = UCS_BIT(0),
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = UCS_BIT(1),
    UCP_REQUEST_ATTR_FIELD_STATUS           = UCS_BIT(2),
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE         = UCS_BIT(3)
} ucp_req_attr_field;

typedef struct {
    uint64_t          field_mask;
    char              *debug_string; /* your room for the protocol's and transport's names */
    size_t            debug_string_size;
    ucs_status_t      status;
    ucs_memory_type_t mem_type;
} ucp_request_attr_t;

ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);
