/* Active messages: borrowed, kept and rendezvous payloads, replies, and the deprecated form. */
#include "pair.h"

enum { COPY, KEEP, FETCH, REFUSE, OLD, ANSWER = 65535 };

#define ALIGNMENT 64

static const char greeting[] = "a header";
static void *kept, *fetch;
static uint64_t attributes;
static size_t seen;
static int calls, answers;

#define HANDLER(name) \
    static ucs_status_t name(void *arg, const void *header, size_t header_length, void *data, \
                             size_t length, const ucp_am_recv_param_t *param)

static void note(void *arg, const void *header, size_t header_length, size_t length)
{
    CHECK(arg == &b && header_length == sizeof(greeting) && !strcmp(header, greeting));
    seen = length;
    calls++;
}

HANDLER(copy)
{
    note(arg, header, header_length, length);
    CHECK(!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV));
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
    memcpy(incoming, data, length);
    void *answer = ucp_am_send_nbx(param->reply_ep, ANSWER, NULL, 0, NULL, 0, &plain);
    CHECK(!UCS_PTR_IS_ERR(answer));
    if (answer != NULL) {
        ucp_request_free(answer);
    }
    return UCS_OK;
}

HANDLER(answered)
{
    CHECK(arg == &a && length == 0 && !(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP));
    answers++;
    return UCS_OK;
}

HANDLER(keep)
{
    note(arg, header, header_length, length);
    attributes = param->recv_attr;
    kept       = data;
    return UCS_INPROGRESS;
}

HANDLER(fetch_now)
{
    fetch = ucp_am_recv_data_nbx(b.worker, data, incoming, length, &plain);
    note(arg, header, header_length, length);
    return UCS_OK;
}

HANDLER(refuse)
{
    note(arg, header, header_length, length);
    return UCS_ERR_REJECTED;
}

static ucs_status_t old(void *arg, void *data, size_t length, ucp_ep_h reply_ep, unsigned flags)
{
    CHECK(arg == &calls && reply_ep == b.ep);
    memcpy(incoming, data, length);
    seen = length;
    calls++;
    return UCS_OK;
}

/* Sends, and waits until the handler has run. */
static void *deliver(unsigned id, size_t size, uint32_t flags)
{
    ucp_request_param_t param = with_flags(flags);
    refill(size);
    calls = 0;
    void *send = ucp_am_send_nbx(a.ep, id, greeting, sizeof(greeting), outgoing, size, &param);
    UNTIL(calls == 1);
    CHECK(seen == size);
    return send;
}

static void eager(size_t size)
{
    answers = 0;
    OK(finish(deliver(COPY, size, UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY)));
    UNTIL(answers == 1);
    CHECK(arrived(size));

    OK(finish(deliver(KEEP, size, UCP_AM_SEND_FLAG_EAGER)));
    settle();
    CHECK(attributes == UCP_AM_RECV_ATTR_FLAG_DATA && (uintptr_t)kept % ALIGNMENT == 0);
    CHECK(memcmp(kept, outgoing, size) == 0);
    ucp_am_data_release(b.worker, kept);

    size_t length = -1;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_RECV_INFO, .recv_info.length = &length};
    OK(finish(deliver(KEEP, size, UCP_AM_SEND_FLAG_EAGER)));
    CHECK(ucp_am_recv_data_nbx(b.worker, kept, incoming, LARGE, &param) == NULL);
    CHECK(length == size && arrived(size));

    refill(size);
    calls = 0;
    OK(finish(ucp_am_send_nb(a.ep, OLD, outgoing, size, ucp_dt_make_contig(1), ignore, UCP_AM_SEND_REPLY)));
    UNTIL(calls == 1);
    CHECK(seen == size && arrived(size));
}

static void rendezvous(size_t size)
{
    void *send = deliver(KEEP, size, UCP_AM_SEND_FLAG_RNDV);
    settle();
    CHECK(attributes == UCP_AM_RECV_ATTR_FLAG_RNDV && ucp_request_check_status(send) == UCS_INPROGRESS);
    /* UCXX counts on a rendezvous ending after this call, however quick the copy. */
    void *receive = ucp_am_recv_data_nbx(b.worker, kept, incoming, size, &plain);
    CHECK(UCS_PTR_IS_PTR(receive) && ucp_request_check_status(receive) == UCS_INPROGRESS);
    OK(finish(receive));
    OK(finish(send));
    CHECK(arrived(size));

    OK(finish(deliver(FETCH, size, UCP_AM_SEND_FLAG_RNDV)));
    OK(finish(fetch));
    CHECK(arrived(size));

    send = deliver(KEEP, size, UCP_AM_SEND_FLAG_RNDV);
    ucp_am_data_release(b.worker, kept);
    EXPECT(finish(send), UCS_OK);
    EXPECT(finish(deliver(REFUSE, size, UCP_AM_SEND_FLAG_RNDV)), UCS_ERR_REJECTED);
}

int main(void)
{
    open_pair_with((ucp_worker_params_t){.field_mask   = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT,
                                         .am_alignment = ALIGNMENT});
    set_handler(&b, COPY, copy, 0);
    set_handler(&b, KEEP, keep, UCP_AM_FLAG_PERSISTENT_DATA);
    set_handler(&b, FETCH, fetch_now, 0);
    set_handler(&b, REFUSE, refuse, 0);
    set_handler(&a, ANSWER, answered, 0);
    OK(ucp_worker_set_am_handler(b.worker, OLD, old, &calls, UCP_AM_FLAG_WHOLE_MSG));
    for (size_t i = 0; i < COUNT(sizes); i++) {
        eager(sizes[i]);
        if (sizes[i] > 0) {
            rendezvous(sizes[i]);
        }
    }
    return close_pair();
}
