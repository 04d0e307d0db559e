/* Endpoints and listeners. Part of <ucp/api/ucp.h>. */

/* IPv4 or IPv6. */
typedef struct ucs_sock_addr {
    const struct sockaddr *addr;
    socklen_t             addrlen;
} ucs_sock_addr_t;

/* Ferrux notices and reports a peer's failure in every mode, on every transport. */
typedef enum {
    UCP_ERR_HANDLING_MODE_NONE,
    UCP_ERR_HANDLING_MODE_PEER,
    UCP_ERR_HANDLING_MODE_FAILOVER
} ucp_err_handling_mode_t;

/* Runs once, after the endpoint's requests have failed. The endpoint must still be closed. */
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t cause);

typedef struct ucp_err_handler {
    ucp_err_handler_cb_t cb;
    void                 *arg;
} ucp_err_handler_t;

enum ucp_ep_params_flags_field {
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER  = UCS_BIT(0), /* connect to the listener at sockaddr */
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK    = UCS_BIT(1), /* accepted, with no effect */
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = UCS_BIT(2)  /* tell the listener the worker's client_id */
};

enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS    = UCS_BIT(0),
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = UCS_BIT(1),
    UCP_EP_PARAM_FIELD_ERR_HANDLER       = UCS_BIT(2),
    UCP_EP_PARAM_FIELD_USER_DATA         = UCS_BIT(3),
    UCP_EP_PARAM_FIELD_SOCK_ADDR         = UCS_BIT(4),
    UCP_EP_PARAM_FIELD_FLAGS             = UCS_BIT(5),
    UCP_EP_PARAM_FIELD_CONN_REQUEST      = UCS_BIT(6),
    UCP_EP_PARAM_FIELD_NAME              = UCS_BIT(7),
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR   = UCS_BIT(8)
};

/* The peer is named by one of address, sockaddr and conn_request. */
typedef struct ucp_ep_params {
    uint64_t                field_mask;
    const ucp_address_t     *address;
    ucp_err_handling_mode_t err_mode;
    ucp_err_handler_t       err_handler;
    void                    *user_data; /* replaces err_handler.arg */
    unsigned                flags;
    ucs_sock_addr_t         sockaddr;
    ucp_conn_request_h      conn_request; /* used up, even on failure; any worker may take it */
    const char              *name;
    ucs_sock_addr_t         local_sockaddr; /* where a client binds */
} ucp_ep_params_t;

/* Does not wait for the peer. Operations may be posted at once. */
ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep);

typedef enum {
    UCP_EP_CLOSE_FLAG_FORCE = UCS_BIT(0) /* cancel what is pending, rather than flush it */
} ucp_ep_close_flags_t;

/* The handle ends with this call, even if a request is returned. */
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

/* The names last as long as the worker. */
typedef struct {
    const char *transport_name;
    const char *device_name;
} ucp_transport_entry_t;

typedef struct {
    ucp_transport_entry_t *entries;    /* your array */
    unsigned              num_entries; /* its length going in, the number filled coming out */
    size_t                entry_size;  /* sizeof(ucp_transport_entry_t) */
} ucp_transports_t;

enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME            = UCS_BIT(0),
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR  = UCS_BIT(1),
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = UCS_BIT(2),
    UCP_EP_ATTR_FIELD_TRANSPORTS      = UCS_BIT(3),
    UCP_EP_ATTR_FIELD_USER_DATA       = UCS_BIT(4)
};

typedef struct ucp_ep_attr {
    uint64_t                field_mask;
    char                    name[UCP_ENTITY_NAME_MAX];
    struct sockaddr_storage local_sockaddr; /* only clients and servers have these two */
    struct sockaddr_storage remote_sockaddr;
    ucp_transports_t        transports;
    void                    *user_data;
} ucp_ep_attr_t;

ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr);

/* Shows which protocol serves each size, and why any faster transport is not used. */
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);

typedef enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = UCS_BIT(0)
} ucp_ep_perf_param_field_t;

typedef struct {
    uint64_t field_mask;
    size_t   message_size; /* required */
} ucp_ep_evaluate_perf_param_t;

typedef enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = UCS_BIT(0)
} ucp_ep_perf_attr_field_t;

typedef struct {
    uint64_t field_mask;
    double   estimated_time; /* seconds, from the cost model */
} ucp_ep_evaluate_perf_attr_t;

ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr);

/* Gets each client's request, which must go to ucp_ep_create or ucp_listener_reject. */
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h request, void *arg);

typedef struct ucp_listener_conn_handler {
    ucp_listener_conn_callback_t cb;
    void                         *arg;
} ucp_listener_conn_handler_t;

/* The older way: every client is accepted, and this gets its endpoint. */
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

typedef struct ucp_listener_accept_handler {
    ucp_listener_accept_callback_t cb;
    void                           *arg;
} ucp_listener_accept_handler_t;

enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR      = UCS_BIT(0),
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = UCS_BIT(1),
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER   = UCS_BIT(2)
};

/* Needs the address, where port 0 means any, and exactly one handler. */
typedef struct ucp_listener_params {
    uint64_t                      field_mask;
    ucs_sock_addr_t               sockaddr;
    ucp_listener_accept_handler_t accept_handler;
    ucp_listener_conn_handler_t   conn_handler;
} ucp_listener_params_t;

/* UCS_ERR_BUSY means that the port is taken. */
ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener);
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h request);
void ucp_listener_destroy(ucp_listener_h listener);

enum ucp_listener_attr_field { UCP_LISTENER_ATTR_FIELD_SOCKADDR = UCS_BIT(0) };

typedef struct ucp_listener_attr {
    uint64_t                field_mask;
    struct sockaddr_storage sockaddr;
} ucp_listener_attr_t;

ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);

enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = UCS_BIT(0),
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID   = UCS_BIT(1)
};

typedef struct ucp_conn_request_attr {
    uint64_t                field_mask;
    struct sockaddr_storage client_address;
    uint64_t                client_id; /* 0 if the client sent none */
} ucp_conn_request_attr_t;

ucs_status_t ucp_conn_request_query(ucp_conn_request_h request, ucp_conn_request_attr_t *attr);
