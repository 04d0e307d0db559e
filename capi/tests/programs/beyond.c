/* What Ferrux does and UCX does not, or does only on some hardware. */
#include <poll.h>
#include <stdbool.h>

#include "generic.h"

static void cancel_a_send(void)
{
    ucp_tag_recv_info_t info;
    char text[200];
    ucp_request_attr_t attr = {
        .field_mask   = UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
        .debug_string = text, .debug_string_size = 7};
    void *send = ucp_tag_send_nbx(a.ep, outgoing, LARGE, 1, &plain);
    UNTIL(ucp_tag_probe_nb(b.worker, 1, ALL_BITS, 0, &info));
    OK(ucp_request_query(send, &attr));
    CHECK(strcmp(text, "ferrux") == 0);
    ucp_request_cancel(a.worker, send);
    EXPECT(finish(send), UCS_ERR_CANCELED);
    UNTIL(!ucp_tag_probe_nb(b.worker, 1, ALL_BITS, 0, &info));
}

/* MPI needs a send to be either canceled or received, never both. */
static void cancel_a_synchronous_send(void)
{
    ucp_tag_recv_info_t info;
    void *receive = ucp_tag_recv_nbx(b.worker, incoming, 8, 2, ALL_BITS, &plain);
    void *send    = ucp_tag_send_sync_nbx(a.ep, outgoing, 8, 2, &plain);
    ucp_request_cancel(a.worker, send);
    OK(finish(send));
    OK(finish(receive));

    send = ucp_tag_send_sync_nbx(a.ep, outgoing, 8, 2, &plain);
    ucp_request_cancel(a.worker, send);
    EXPECT(finish(send), UCS_ERR_CANCELED);
    CHECK(!ucp_tag_probe_nb(b.worker, 2, ALL_BITS, 0, &info));
}

static void cancel_what_is_no_request(void)
{
    memset(incoming, UCS_INPROGRESS, 4096);
    ucp_request_cancel(a.worker, incoming + 2048);
}

static void stay_readable_until_armed(void)
{
    struct pollfd worker = {.events = POLLIN};
    OK(ucp_worker_get_efd(b.worker, &worker.fd));
    void *receive = ucp_tag_recv_nbx(b.worker, incoming, 8, 3, ALL_BITS, &plain);
    UNTIL(ucp_worker_arm(b.worker) == UCS_OK);
    OK(finish(ucp_tag_send_nbx(a.ep, outgoing, 8, 3, &plain)));
    OK(finish(receive));
    settle();
    CHECK(poll(&worker, 1, 0) == 1);
}

static int handled;

/* Makes progress while its own payload is in use, and while more messages keep coming. */
static ucs_status_t nest(void *arg, const void *header, size_t header_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param)
{
    static int depth;
    int number = handled++;
    if (depth++ < 3) {
        for (int round = 0; round < 20; round++) {
            progress();
        }
    }
    depth--;
    CHECK(length == 1000 && memcmp(data, outgoing + number, length) == 0);
    if (number == 0 && !(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA)) {
        EXPECT(ucp_ep_flush(b.ep), UCS_ERR_NO_PROGRESS);
        EXPECT(ucp_worker_arm(b.worker), UCS_ERR_BUSY);
    }
    return UCS_OK;
}

static void nested_progress(void)
{
    static void *sends[2000];
    ucp_request_param_t eager = with_flags(UCP_AM_SEND_FLAG_EAGER);
    set_handler(&b, 1, nest, 0);
    refill(4000);
    for (size_t i = 0; i < COUNT(sends); i++) {
        sends[i] = ucp_am_send_nbx(a.ep, 1, NULL, 0, outgoing + i, 1000, &eager);
    }
    UNTIL(handled == COUNT(sends));
    for (size_t i = 0; i < COUNT(sends); i++) {
        OK(finish(sends[i]));
    }
}

static bool was_lent;

static ucs_status_t read_in_place(void *arg, const void *header, size_t header_length, void *data,
                                  size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(header_length == 3 && memcmp(header, "abc", 3) == 0);
    CHECK(length == 16384 && memcmp(data, outgoing + handled++, length) == 0);
    was_lent = !(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA);
    return UCS_OK;
}

/* Once a ring has grown, a payload of two pieces reaches its handler without being copied aside. */
static void lend_a_long_payload(void)
{
    ucp_request_param_t eager = with_flags(UCP_AM_SEND_FLAG_EAGER);
    set_handler(&b, 1, read_in_place, 0);
    refill(20000);
    for (int sent = handled = 0; sent < 200; sent++) {
        OK(finish(ucp_am_send_nbx(a.ep, 1, "abc", 3, outgoing + sent, 16384, &eager)));
        UNTIL(handled > sent);
    }
    CHECK(was_lent == (strcmp(getenv("UCX_TLS"), "tcp") != 0));
}

/* Three elements over two keys, the last one strided. */
static void scatter_gather(void)
{
    static char own[100000];
    window_t first  = open_window((ucp_mem_map_params_t){.length = 4096, .flags = UCP_MEM_MAP_ALLOCATE});
    window_t second = open_window((ucp_mem_map_params_t){.length = sizeof(own), .address = own});
    void *buffers[]    = {outgoing, outgoing + 100, outgoing + 90100};
    size_t lengths[]   = {100, 90000, 10}, counts[] = {1, 1, 3}, strides[] = {0, 0, 20};
    size_t totals[]    = {100, 90000, 30};
    uint64_t targets[] = {first.remote + 8, second.remote + 30, second.remote};
    ucp_rkey_h keys[]  = {first.rkey, second.rkey, second.rkey};
    ucp_dt_local_sgl_t local = {
        .field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS |
                      UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES,
        .buffers = buffers, .lengths = lengths, .counts = counts, .strides = strides};
    ucp_dt_remote_sgl_t remote = {7, targets, totals, keys};
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE |
                        UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT,
        .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(),
        .remote = &remote, .remote_count = 3};

    refill(100000);
    OK(finish(ucp_put_nbx(a.ep, &local, 3, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
    OK(flush());
    CHECK(!memcmp(first.bytes + 8, outgoing, 100) && !memcmp(own + 20, outgoing + 90140, 10));
    for (int i = 0; i < 3; i++) {
        buffers[i] = incoming + ((char *)buffers[i] - outgoing);
    }
    OK(finish(ucp_get_nbx(a.ep, &local, 3, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
    CHECK(arrived(90110) && !memcmp(incoming + 90120, outgoing + 90120, 10) && !incoming[90115]);

    totals[2] = 29;
    EXPECT(finish(ucp_put_nbx(a.ep, &local, 3, UCP_REMOTE_ADDR_INVALID, NULL, &param)), UCS_ERR_INVALID_PARAM);
    close_window(first);
    close_window(second);
}

static ucs_status_t put(window_t window, size_t offset)
{
    ucs_status_t status = finish(ucp_put_nbx(a.ep, outgoing, 8, window.remote + offset, window.rkey, &plain));
    return status == UCS_OK ? flush() : status;
}

static void bounds_and_rights(void)
{
    ucp_mem_map_params_t params = {.length = 4096, .flags = UCP_MEM_MAP_ALLOCATE};
    window_t window = open_window(params);
    void *packed;
    size_t length;
    ucp_rkey_destroy(window.rkey);
    OK(ucp_memh_pack(window.memh, &(ucp_memh_pack_params_t){0}, &packed, &length));
    OK(ucp_ep_rkey_unpack(a.ep, packed, &window.rkey));
    ucp_memh_buffer_release(packed, &(ucp_memh_buffer_release_params_t){0});
    EXPECT(put(window, 4089), UCS_ERR_OUT_OF_RANGE);
    EXPECT(put(window, 4088), UCS_OK);
    close_window(window);

    params.field_mask = UCP_MEM_MAP_PARAM_FIELD_PROT;
    params.prot       = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ;
    window            = open_window(params);
    EXPECT(put(window, 0), UCS_ERR_REJECTED);
    close_window(window);
}

static void wrong_arguments(void)
{
    ucp_request_param_t huge = with_datatype(ucp_dt_make_contig(1 << 20));
    ucp_request_param_t strided = with_datatype(UCP_DATATYPE_STRIDED);
    ucp_ep_params_t garbage = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                               .address    = (const ucp_address_t *)"not an address"};
    ucp_device_local_mem_list_h list;
    ucp_ep_h ep;
    EXPECT(finish(ucp_tag_send_nbx(a.ep, outgoing, SIZE_MAX / 2, 1, &huge)), UCS_ERR_INVALID_PARAM);
    EXPECT(finish(ucp_tag_send_nbx(a.ep, outgoing, 1, 1, &strided)), UCS_ERR_INVALID_PARAM);
    EXPECT(finish(ucp_put_nbx(a.ep, outgoing, 1, 0, NULL, &plain)), UCS_ERR_INVALID_PARAM);
    EXPECT(finish(ucp_am_send_nbx(a.ep, 65536, NULL, 0, NULL, 0, &plain)), UCS_ERR_INVALID_PARAM);
    EXPECT(finish(ucp_am_send_nbx(a.ep, 1, outgoing, LARGE, NULL, 0, &plain)), UCS_ERR_INVALID_PARAM);
    CHECK(ucp_ep_create(a.worker, &garbage, &ep) < 0);
    EXPECT(ucp_device_local_mem_list_create(NULL, &list), UCS_ERR_UNSUPPORTED);
}

static void *start_nothing(void *context, const void *buffer, size_t count)
{
    return NULL;
}

/* Too long to be packed before the engine runs. */
static size_t long_size(void *state)
{
    return 2000;
}

/* Breaks the rule that a datatype's callbacks leave the library alone. */
static size_t sends_from_inside(void *state, size_t offset, void *into, size_t room)
{
    EXPECT(finish(ucp_tag_send_nbx(a.ep, outgoing, 1, 1, &plain)), UCS_ERR_IO_ERROR);
    return room;
}

static void a_panic_stays_inside(void)
{
    ucp_generic_dt_ops_t ops = {.start_pack = start_nothing, .packed_size = long_size, .pack = sends_from_inside};
    ucp_request_param_t param = with_datatype(0);
    OK(ucp_dt_create_generic(&ops, NULL, &param.datatype));
    OK(finish(ucp_tag_send_nbx(a.ep, outgoing, 1, 9, &param)));
    OK(finish(ucp_tag_recv_nbx(b.worker, incoming, 2000, 9, ALL_BITS, &plain)));
    ucp_dt_destroy(param.datatype);
}

/* A receive that is canceled, or too short for its message, ends its run and leaves its buffer alone. */
static void end_without_a_message(void)
{
    const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, end_run};
    ucp_request_param_t receiving = with_datatype(0);
    OK(ucp_dt_create_generic(&ops, &runs, &receiving.datatype));
    refill(16);
    memset(incoming, 7, 16);
    void *canceled = ucp_tag_recv_nbx(b.worker, incoming, 2, 6, ALL_BITS, &receiving);
    ucp_request_cancel(b.worker, canceled);
    EXPECT(finish(canceled), UCS_ERR_CANCELED);
    void *truncated = ucp_tag_recv_nbx(b.worker, incoming, 2, 6, ALL_BITS, &receiving);
    OK(finish(ucp_tag_send_nbx(a.ep, outgoing, 12, 6, &plain)));
    EXPECT(finish(truncated), UCS_ERR_MESSAGE_TRUNCATED);
    void *roomy = ucp_tag_recv_nbx(b.worker, incoming + 8, 2, 6, ALL_BITS, &receiving);
    OK(finish(ucp_tag_send_nbx(a.ep, outgoing, 4, 6, &plain)));
    OK(finish(roomy));
    CHECK(runs == 0 && memcmp(incoming, "\7\7\7\7\7\7\7\7", 8) == 0);
    CHECK(memcmp(incoming + 8, outgoing, 4) == 0 && memcmp(incoming + 12, incoming, 4) == 0);
    ucp_dt_destroy(receiving.datatype);
}

static size_t pack_nothing(void *state, size_t offset, void *into, size_t room)
{
    return 0;
}

static void stop_short(void)
{
    const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack_nothing, unpack, end_run};
    ucp_request_param_t sending = with_datatype(0);
    OK(ucp_dt_create_generic(&ops, &runs, &sending.datatype));
    sending.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    void *send = ucp_tag_send_nbx(a.ep, outgoing, 2, 7, &sending);
    CHECK(UCS_PTR_IS_PTR(send));
    EXPECT(finish(send), UCS_ERR_INVALID_PARAM);
    CHECK(runs == 0);
    ucp_dt_destroy(sending.datatype);
}

enum { WINDOW = 40 };
enum { UNDISTURBED, NESTING, CANCELING, FREEING, SENDING, DISTURBANCES };
static void *window[WINDOW];
static int disturbance, disturber, next_tag;

static void in_window(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data)
{
    /* The options have a value for it, but not its bit. */
    CHECK(data == NULL);
    if (status == UCS_ERR_CANCELED) {
        return ucp_request_free(request);
    }
    int tag = next_tag++;
    OK(status);
    CHECK(request == window[tag] && info->sender_tag == (ucp_tag_t)tag && info->length == 8);
    ucp_request_free(request);
    if (tag != disturber) {
        return;
    }
    ucp_request_param_t called = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = in_window};
    if (disturbance == NESTING) {
        ucp_worker_progress(b.worker);
    } else if (disturbance == CANCELING) {
        ucp_request_cancel(b.worker, ucp_tag_recv_nbx(b.worker, NULL, 0, WINDOW, ALL_BITS, &called));
    } else if (disturbance == FREEING && next_tag < WINDOW) {
        ucp_request_free(window[next_tag++]);
    } else if (disturbance == SENDING) {
        void *receive = ucp_tag_recv_nbx(b.worker, NULL, 0, WINDOW, ALL_BITS, &plain);
        OK(finish(ucp_tag_send_nbx(a.ep, NULL, 0, WINDOW, &plain)));
        OK(finish(receive));
    }
    CHECK(info->sender_tag == (ucp_tag_t)tag);
}

/* One poll ends many receives with callbacks, in order, whatever one of those does meanwhile. */
static void windows_with_callbacks(void)
{
    ucp_request_param_t called = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = in_window, .user_data = window};
    for (int round = 0; round < DISTURBANCES * WINDOW; round++) {
        disturbance = round % DISTURBANCES, disturber = round / DISTURBANCES, next_tag = 0;
        refill(8 * WINDOW);
        for (int i = 0; i < WINDOW; i++) {
            window[i] = ucp_tag_recv_nbx(b.worker, incoming + 8 * i, 8, i, ALL_BITS, &called);
        }
        for (int i = 0; i < WINDOW; i++) {
            OK(finish(ucp_tag_send_nbx(a.ep, outgoing + 8 * i, 8, i, &plain)));
        }
        UNTIL(next_tag == WINDOW && arrived(8 * WINDOW));
    }
}

int main(void)
{
    open_pair();
    cancel_a_send();
    cancel_a_synchronous_send();
    cancel_what_is_no_request();
    stay_readable_until_armed();
    nested_progress();
    windows_with_callbacks();
    lend_a_long_payload();
    scatter_gather();
    bounds_and_rights();
    wrong_arguments();
    a_panic_stays_inside();
    end_without_a_message();
    stop_short();
    /* More arguments than either kind of register holds. */
    ucs_log_dispatch("some/where/beyond.c", 7, "main", UCS_LOG_LEVEL_WARN, NULL,
                     "%s %d %.2f %g %g %g %g %g %g %g %g %g %zu", "text", -3, 1.5, 1., 2., 3., 4.,
                     5., 6., 7., 8., 9.5, SIZE_MAX);
    return close_pair();
}
