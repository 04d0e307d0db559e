/* Tagged messages, and the life of requests. */
#include "pair.h"

static const ucp_datatype_t bytes = ucp_dt_make_contig(1);
static ucp_tag_recv_info_t last;
static int calls;

static void received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data)
{
    CHECK(((own_t *)request)->initialized && data == &calls);
    CHECK(ucp_request_check_status(request) == status);
    last = *info;
    calls++;
}

static const ucp_request_param_t counted = {
    .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
    .cb.recv      = received,
    .user_data    = &calls};

static void send_small(ucp_tag_t tag)
{
    ucp_tag_recv_info_t info;
    refill(8);
    OK(finish(ucp_tag_send_nbx(a.ep, outgoing, 8, tag, &plain)));
    UNTIL(ucp_tag_probe_nb(b.worker, tag, ALL_BITS, 0, &info));
}

static void every_size(size_t size)
{
    ucp_tag_recv_info_t info;

    refill(size);
    void *receive = ucp_tag_recv_nbx(b.worker, incoming, LARGE, 0x1200, 0xff00, &counted);
    OK(finish(ucp_tag_send_nbx(a.ep, outgoing, size, 0x1234, &plain)));
    UNTIL(ucp_tag_recv_request_test(receive, &info) == UCS_OK);
    OK(finish(receive));
    CHECK(arrived(size) && info.length == size && last.length == size);
    printf("expected: %zu bytes, tag %lx\n", info.length, info.sender_tag);

    refill(size);
    ucp_tag_message_h message;
    void *send = ucp_tag_send_sync_nbx(a.ep, outgoing, size, 7, &plain);
    UNTIL((message = ucp_tag_probe_nb(b.worker, 0, 0, 1, &info)));
    settle();
    CHECK(ucp_request_check_status(send) == UCS_INPROGRESS);
    CHECK(ucp_tag_probe_nb(b.worker, 0, 0, 0, &last) == NULL);
    OK(finish(ucp_tag_msg_recv_nbx(b.worker, incoming, size, message, &plain)));
    OK(finish(send));
    CHECK(arrived(size) && info.length == size && info.sender_tag == 7);

    if (size > 0) {
        receive = ucp_tag_recv_nbx(b.worker, incoming, size - 1, 8, ALL_BITS, &plain);
        EXPECT(finish(ucp_tag_send_nbx(a.ep, outgoing, size, 8, &plain)), UCS_OK);
        EXPECT(finish(receive), UCS_ERR_MESSAGE_TRUNCATED);
    }
}

static void immediate_completion(void)
{
    ucp_tag_recv_info_t info = {0};
    ucp_request_param_t param = counted;
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    param.recv_info.tag_info = &info;

    calls = 0;
    send_small(21);
    CHECK(ucp_tag_recv_nbx(b.worker, incoming, 99, 21, ALL_BITS, &param) == NULL);
    CHECK(calls == 0 && info.length == 8 && info.sender_tag == 21 && arrived(8));

    send_small(22);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    void *request = ucp_tag_recv_nbx(b.worker, incoming, 99, 22, ALL_BITS, &param);
    CHECK(UCS_PTR_IS_PTR(request) && calls == 1 && last.sender_tag == 22);
    OK(finish(request));

    param = (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    EXPECT(finish(ucp_tag_recv_nbx(b.worker, incoming, 8, 23, ALL_BITS, &param)), UCS_ERR_NO_RESOURCE);
    send_small(23);
    EXPECT(finish(ucp_tag_recv_nbx(b.worker, incoming, 8, 23, ALL_BITS, &param)), UCS_OK);
    EXPECT(finish(ucp_tag_send_nbx(a.ep, outgoing, LARGE, 24, &param)), UCS_ERR_NO_RESOURCE);
    settle();
    CHECK(ucp_tag_probe_nb(b.worker, 0, 0, 0, &info) == NULL);
}

/* Open MPI's blocking calls: the header on the stack, and the return value ignored. */
static void external_requests(void)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_tag_recv_info_t info;
    OK(ucp_context_query(b.context, &attr));
    char *storage = malloc(2 * attr.request_size);
    char *receive = storage + attr.request_size, *send = receive + attr.request_size;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = receive};

    memset(storage, 0xa5, 2 * attr.request_size);
    send_small(31);
    ucp_tag_recv_nbx(b.worker, incoming, 99, 31, ALL_BITS, &param);
    EXPECT(ucp_request_test(receive, &info), UCS_OK);
    CHECK(info.length == 8 && info.sender_tag == 31 && arrived(8));

    refill(LARGE);
    EXPECT(ucp_tag_send_nbr(a.ep, outgoing, LARGE, bytes, 32, send), UCS_INPROGRESS);
    EXPECT(ucp_tag_recv_nbr(b.worker, incoming, LARGE, bytes, 32, ALL_BITS, receive), UCS_OK);
    UNTIL(ucp_request_is_completed(send) && ucp_request_test(receive, &info) == UCS_OK);
    CHECK(info.length == LARGE && arrived(LARGE));
    free(storage);
}

static void giving_up(void)
{
    calls = 0;
    void *request = ucp_tag_recv_nbx(b.worker, incoming, 8, 41, ALL_BITS, &counted);
    ucp_request_attr_t attr = {.field_mask = UCP_REQUEST_ATTR_FIELD_STATUS | UCP_REQUEST_ATTR_FIELD_MEM_TYPE};
    OK(ucp_request_query(request, &attr));
    CHECK(attr.status == UCS_INPROGRESS && attr.mem_type == UCS_MEMORY_TYPE_HOST);
    ucp_request_cancel(b.worker, request);
    CHECK(calls == 1);
    EXPECT(finish(request), UCS_ERR_CANCELED);

    ucp_request_free(ucp_tag_recv_nbx(b.worker, incoming, 4, 42, ALL_BITS, &counted));
    ucp_request_release(ucp_tag_recv_nbx(b.worker, incoming + 4, 4, 43, ALL_BITS, &counted));
    refill(8);
    OK(finish(ucp_tag_send_nbx(a.ep, outgoing, 4, 42, &plain)));
    OK(finish(ucp_tag_send_nbx(a.ep, outgoing + 4, 4, 43, &plain)));
    UNTIL(last.sender_tag == 43);
    CHECK(calls == 2 && arrived(8));
}

static ucp_request_param_t chained = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL};

/* Frees its own request and posts the next, from inside the callback. */
static void chain(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data)
{
    (void)data;
    CHECK(status == UCS_OK && info->sender_tag == (ucp_tag_t)calls);
    ucp_request_free(request);
    if (++calls < 1000) {
        ucp_tag_recv_nbx(b.worker, incoming, 8, 0, 0, &chained);
    }
    CHECK(info->length == 8);
}

static void free_request(void *request, ucs_status_t status)
{
    OK(status);
    ucp_request_free(request);
}

static void reentry(void)
{
    int before = slots;
    calls = 0;
    chained.cb.recv = chain;
    ucp_tag_recv_nbx(b.worker, incoming, 8, 0, 0, &chained);
    for (int tag = 0; tag < 1000; tag++) {
        CHECK(!UCS_PTR_IS_ERR(ucp_tag_send_nb(a.ep, outgoing, 8, bytes, tag, free_request)));
        UNTIL(calls > tag - 5);
    }
    UNTIL(calls == 1000);
    CHECK(slots == before);
}

/* The program's bytes keep their place and their values while the pool grows. */
static void many_requests(void)
{
    own_t *requests[1000];
    for (int i = 0; i < 1000; i++) {
        requests[i] = ucp_tag_recv_nbx(b.worker, incoming, 8, i, ALL_BITS, &plain);
        requests[i]->calls = i;
    }
    for (int i = 0; i < 1000; i++) {
        OK(finish(ucp_tag_send_sync_nb(a.ep, outgoing, 8, bytes, i, ignore)));
        CHECK(requests[i]->initialized && requests[i]->calls == i);
        OK(finish(requests[i]));
    }
}

/* One poll ends many polled receives together, and one among them that needs more than that. */
static void windows(void)
{
    enum { WINDOW = 40, ODD = 25 };
    enum { CALLED, GIVEN_UP, TRUNCATED, KINDS };
    ucp_tag_recv_info_t info;
    void *requests[WINDOW];
    int before = slots;

    for (int round = 0; round < KINDS * (before + 1); round++) {
        int kind = round % KINDS, backwards = round / KINDS % 2;
        refill(8 * WINDOW);
        calls = 0;
        for (int n = 0; n < WINDOW; n++) {
            int i = backwards ? WINDOW - 1 - n : n, odd = i == ODD;
            requests[i] = ucp_tag_recv_nbx(b.worker, incoming + 8 * i, 8 - (odd && kind == TRUNCATED),
                                           i, ALL_BITS, odd && kind == CALLED ? &counted : &plain);
        }
        if (kind == GIVEN_UP) {
            ucp_request_free(requests[ODD]);
        }
        for (int i = 0; i < WINDOW; i++) {
            OK(finish(ucp_tag_send_nbx(a.ep, outgoing + 8 * i, 8, i, &plain)));
        }
        for (int i = 0; i < WINDOW; i++) {
            if (i == ODD && kind == TRUNCATED) {
                CHECK(finish(requests[i]) == UCS_ERR_MESSAGE_TRUNCATED);
            } else if (i != ODD || kind == CALLED) {
                UNTIL(ucp_tag_recv_request_test(requests[i], &info) != UCS_INPROGRESS);
                OK(finish(requests[i]));
                CHECK(info.sender_tag == (ucp_tag_t)i && info.length == 8);
            }
        }
        CHECK(calls == (kind == CALLED) && (kind == TRUNCATED || arrived(8 * WINDOW)));
    }
    CHECK(slots == before);
}

static uint64_t handled;

static ucs_status_t count_up(void *arg, const void *header, size_t header_length, void *data,
                             size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(length == sizeof(handled) && memcmp(data, &handled, length) == 0);
    handled++;
    return UCS_OK;
}

/* Short messages go in long rows, which every other kind of send breaks into. */
static void rows(void)
{
    enum { MESSAGES = 2000, BREAK = 37 };
    static uint64_t words[MESSAGES + 16], found[16];
    static void *sends[MESSAGES];
    static size_t lengths[MESSAGES];
    ucp_ep_h second = connect_to(a.worker, b.worker);
    uint64_t active = 0;

    set_handler(&b, 1, count_up, 0);
    for (size_t i = 0; i < COUNT(words); i++) {
        words[i] = i;
    }
    for (int i = 0; i < MESSAGES; i++) {
        int kind = i % BREAK ? 0 : 1 + i / BREAK % 5;
        for (int n = 0; kind == 1 && n < BREAK; n++) {
            OK(finish(ucp_am_send_nbx(a.ep, 1, NULL, 0, &words[active++], 8, &plain)));
        }
        if (kind == 2) {
            OK(finish(ucp_tag_send_nbx(second, &words[i], 8, ALL_BITS, &plain)));
        }
        if (kind == 3) {
            progress();
        }
        size_t longest = i < MESSAGES / 2 ? 16 : 96;
        lengths[i] = kind == 5 ? 17 + i % (sizeof(found) - 16) : i % 3 ? 8 : 1 + i % longest;
        sends[i] = (kind == 4 ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(
            a.ep, &words[i], lengths[i], 7, &plain);
    }
    for (int i = 0; i < MESSAGES; i++) {
        OK(finish(ucp_tag_recv_nbx(b.worker, found, sizeof(found), 7, ALL_BITS, &plain)));
        CHECK(memcmp(found, &words[i], lengths[i]) == 0);
        OK(finish(sends[i]));
    }
    for (int i = BREAK; i < MESSAGES; i += 5 * BREAK) {
        OK(finish(ucp_tag_recv_nbx(b.worker, found, 8, ALL_BITS, ALL_BITS, &plain)));
        CHECK(*found == words[i]);
    }
    UNTIL(handled == active);
    OK(finish(ucp_ep_close_nbx(second, &plain)));
}

static ucs_status_t keep_payload(void *length, const void *header, size_t header_length, void *data,
                                 size_t found, const ucp_am_recv_param_t *param)
{
    memcpy(incoming + 1, data, *(size_t *)length = found);
    return UCS_OK;
}

/* Replies on either side of each length at which a send takes other steps, for several laps of a ring. */
static void replies(void)
{
    static const size_t bounds[] = {16, 96, 560, 2048, 4096, 8448};
    static size_t landed;
    const ucp_request_param_t eager = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_EAGER};
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = 2, .cb = keep_payload, .arg = &landed};

    OK(ucp_worker_set_am_recv_handler(a.worker, &handler));
    OK(ucp_worker_set_am_recv_handler(b.worker, &handler));
    for (size_t i = 0; i < 16384; i++) {
        outgoing[i] = i % 251 + 1;
    }
    for (size_t i = 0; i < 600 * COUNT(bounds); i++) {
        side_t *from = i % 2 ? &b : &a, *to = i % 2 ? &a : &b;
        size_t length = bounds[i / 600] + i % 3 - 1;
        const char *payload = outgoing + i % 67;
        memset(incoming, landed = 0, length + 2);
        if (i % 5) {
            void *request = ucp_tag_recv_nbx(to->worker, incoming + 1, length + 1, i, ALL_BITS, &plain);
            OK(finish(ucp_tag_send_nbx(from->ep, payload, length, i, &plain)));
            OK(finish(request));
        } else {
            OK(finish(ucp_am_send_nbx(from->ep, 2, NULL, 0, payload, length, &eager)));
            UNTIL(landed == length);
        }
        CHECK(memcmp(incoming + 1, payload, length) == 0 && !incoming[0] && !incoming[length + 1]);
    }
}

int main(void)
{
    open_pair();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        every_size(sizes[i]);
    }
    immediate_completion();
    external_requests();
    giving_up();
    reentry();
    windows();
    many_requests();
    rows();
    replies();
    return close_pair();
}
