/* Tagged messages, active messages and streams. Part of <ucp/api/ucp.h>. */

/* Completes when the buffer is free again. */
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param);

/* Completes only after a receive has matched the message. */
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                       ucp_tag_t tag, const ucp_request_param_t *param);

/* Takes the oldest message, from any peer, whose tag equals tag in the bits of mask. */
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t mask, const ucp_request_param_t *param);

/*
 * Looks for such a message among those that have arrived; NULL if there is none. With remove, no
 * receive can match it any more, and it must go to ucp_tag_msg_recv_nbx.
 */
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t mask, int remove,
                                   ucp_tag_recv_info_t *info);
ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param);

enum ucp_send_am_flags {
    UCP_AM_SEND_FLAG_REPLY       = UCS_BIT(0), /* give the handler an endpoint back to here */
    UCP_AM_SEND_FLAG_EAGER       = UCS_BIT(1), /* send the payload with the header */
    UCP_AM_SEND_FLAG_RNDV        = UCS_BIT(2), /* keep it until the receiver asks */
    UCP_AM_SEND_FLAG_COPY_HEADER = UCS_BIT(3), /* not needed: the header is always free on return */
    UCP_AM_SEND_REPLY            = UCP_AM_SEND_FLAG_REPLY
};

/* Runs the peer's handler for id, which is at most 65535. The header is in host memory. */
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header,
                                 size_t header_length, const void *buffer, size_t count,
                                 const ucp_request_param_t *param);

typedef enum {
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = UCS_BIT(0),
    UCP_AM_RECV_ATTR_FLAG_DATA      = UCS_BIT(16), /* data is the payload, and may be kept */
    UCP_AM_RECV_ATTR_FLAG_RNDV      = UCS_BIT(17)  /* data only stands for it, and may be kept */
} ucp_am_recv_attr_t;

typedef struct ucp_am_recv_param {
    uint64_t recv_attr;
    ucp_ep_h reply_ep;
} ucp_am_recv_param_t;

/*
 * header and data last until the handler returns. Where a flag allows it, UCS_INPROGRESS keeps data
 * until ucp_am_recv_data_nbx or ucp_am_data_release. Any other status drops a rendezvous that was
 * not received, and becomes its sender's outcome.
 */
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg, const void *header, size_t header_length,
                                               void *data, size_t length,
                                               const ucp_am_recv_param_t *param);

enum ucp_am_cb_flags {
    UCP_AM_FLAG_WHOLE_MSG       = UCS_BIT(0), /* not needed: messages always come whole */
    UCP_AM_FLAG_PERSISTENT_DATA = UCS_BIT(1)  /* every payload may be kept, at the cost of a copy */
};

enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID    = UCS_BIT(0),
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = UCS_BIT(1),
    UCP_AM_HANDLER_PARAM_FIELD_CB    = UCS_BIT(2),
    UCP_AM_HANDLER_PARAM_FIELD_ARG   = UCS_BIT(3)
};

typedef struct ucp_am_handler_param {
    uint64_t               field_mask;
    unsigned               id; /* required */
    uint32_t               flags;
    ucp_am_recv_callback_t cb; /* required; NULL removes the handler */
    void                   *arg;
} ucp_am_handler_param_t;

ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param);

/* Moves the payload of data that may be kept into buffer, and releases data. */
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data, void *buffer, size_t count,
                                      const ucp_request_param_t *param);
void ucp_am_data_release(ucp_worker_h worker, void *data);

/* A stream carries bytes in order between two endpoints, without message boundaries. */
ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param);

typedef enum {
    UCP_STREAM_RECV_FLAG_WAITALL = UCS_BIT(0) /* fill the buffer */
} ucp_stream_recv_flags_t;

/* Receives one or more whole elements. If that happens at once, length gets their bytes. */
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param);

/* Returns the next bytes in the library's own memory, to be released; NULL if there are none. */
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);
void ucp_stream_data_release(ucp_ep_h ep, void *data);

typedef struct ucp_stream_poll_ep {
    ucp_ep_h ep;
    void     *user_data;
    unsigned flags;
    uint8_t  reserved[16];
} ucp_stream_poll_ep_t;

/* Lists endpoints with new stream data, and returns how many. flags must be 0. */
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *ready, size_t room,
                               unsigned flags);
