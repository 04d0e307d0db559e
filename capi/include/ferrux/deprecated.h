/*
 * The older forms of the calls, which MPI libraries still use. Part of <ucp/api/ucp.h>.
 *
 * _nb is _nbx with its options as arguments. _nbr takes an external request, and _nbi none; a send,
 * put or get of these kinds returns UCS_INPROGRESS if it is not done yet. Operations with no suffix
 * make progress until they are done.
 */

typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status,
                                        ucp_tag_recv_info_t *info);
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

int ucp_request_is_completed(void *request);
ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info);
void ucp_request_release(void *request);      /* ucp_request_free, but the callback still runs */
void *ucp_request_alloc(ucp_worker_h worker); /* always NULL */

ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address, size_t *length);

enum ucp_ep_close_mode { UCP_EP_CLOSE_MODE_FORCE, UCP_EP_CLOSE_MODE_FLUSH };

ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned mode);
ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep);
void ucp_ep_destroy(ucp_ep_h ep);

/* Changes the error handler or the user data. */
ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params);

ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_send_callback_t cb);
ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                      ucp_datatype_t datatype, ucp_tag_t tag,
                                      ucp_send_callback_t cb);
ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep, const void *buffer, size_t count,
                              ucp_datatype_t datatype, ucp_tag_t tag, void *request);

/* These three always use a request, as with UCP_OP_ATTR_FLAG_NO_IMM_CMPL. */
ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                 ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t mask,
                                 ucp_tag_recv_callback_t cb);
ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count,
                                     ucp_datatype_t datatype, ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t cb);
ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker, void *buffer, size_t count,
                              ucp_datatype_t datatype, ucp_tag_t tag, ucp_tag_t mask,
                              void *request);

enum ucp_cb_param_flags {
    UCP_CB_PARAM_FLAG_DATA = UCS_BIT(0) /* the handler may keep data */
};

/* Takes only eager messages without a header, which is what ucp_am_send_nb sends. */
typedef ucs_status_t (*ucp_am_callback_t)(void *arg, void *data, size_t length, ucp_ep_h reply_ep,
                                          unsigned flags);

ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t cb,
                                       void *arg, uint32_t flags);
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count,
                                ucp_datatype_t datatype, ucp_send_callback_t cb, unsigned flags);

ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep, const void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_send_callback_t cb,
                                    unsigned flags);
ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count,
                                    ucp_datatype_t datatype, ucp_stream_recv_callback_t cb,
                                    size_t *length, unsigned flags);

ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **packed, size_t *length);
void ucp_rkey_buffer_release(void *packed);

ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote,
                     ucp_rkey_h rkey);
ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote,
                         ucp_rkey_h rkey);
ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote,
                            ucp_rkey_h rkey, ucp_send_callback_t cb);

ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote, ucp_rkey_h rkey);
ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote,
                         ucp_rkey_h rkey);
ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote,
                            ucp_rkey_h rkey, ucp_send_callback_t cb);

ucs_status_t ucp_ep_flush(ucp_ep_h ep);
ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned flags, ucp_send_callback_t cb);
ucs_status_t ucp_worker_flush(ucp_worker_h worker);
ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned flags, ucp_send_callback_t cb);

typedef enum {
    UCP_ATOMIC_POST_OP_ADD,
    UCP_ATOMIC_POST_OP_AND,
    UCP_ATOMIC_POST_OP_OR,
    UCP_ATOMIC_POST_OP_XOR,
    UCP_ATOMIC_POST_OP_LAST
} ucp_atomic_post_op_t;

typedef enum {
    UCP_ATOMIC_FETCH_OP_FADD,
    UCP_ATOMIC_FETCH_OP_SWAP,
    UCP_ATOMIC_FETCH_OP_CSWAP, /* compares with operand, and stores what *old holds at the start */
    UCP_ATOMIC_FETCH_OP_FAND,
    UCP_ATOMIC_FETCH_OP_FOR,
    UCP_ATOMIC_FETCH_OP_FXOR,
    UCP_ATOMIC_FETCH_OP_LAST
} ucp_atomic_fetch_op_t;

/* width is 4 or 8. Without a result, only a flush tells that the word has changed. */
ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t op, uint64_t operand, size_t width,
                             uint64_t remote, ucp_rkey_h rkey);
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t op, uint64_t operand,
                                     void *old, size_t width, uint64_t remote, ucp_rkey_h rkey,
                                     ucp_send_callback_t cb);

ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t amount, uint64_t remote, ucp_rkey_h rkey);
ucs_status_t ucp_atomic_fadd32(ucp_ep_h ep, uint32_t amount, uint64_t remote, ucp_rkey_h rkey,
                               uint32_t *old);
ucs_status_t ucp_atomic_swap32(ucp_ep_h ep, uint32_t value, uint64_t remote, ucp_rkey_h rkey,
                               uint32_t *old);
ucs_status_t ucp_atomic_cswap32(ucp_ep_h ep, uint32_t expected, uint32_t value, uint64_t remote,
                                ucp_rkey_h rkey, uint32_t *old);

ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t amount, uint64_t remote, ucp_rkey_h rkey);
ucs_status_t ucp_atomic_fadd64(ucp_ep_h ep, uint64_t amount, uint64_t remote, ucp_rkey_h rkey,
                               uint64_t *old);
ucs_status_t ucp_atomic_swap64(ucp_ep_h ep, uint64_t value, uint64_t remote, ucp_rkey_h rkey,
                               uint64_t *old);
ucs_status_t ucp_atomic_cswap64(ucp_ep_h ep, uint64_t expected, uint64_t value, uint64_t remote,
                                ucp_rkey_h rkey, uint64_t *old);
