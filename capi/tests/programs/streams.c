/* Byte streams. */
#include "pair.h"

/* Waits for a receive, and gives its length. */
static size_t length_of(void *reply, const size_t *at_once)
{
    size_t length = *at_once;
    if (reply != NULL) {
        CHECK(UCS_PTR_IS_PTR(reply));
        UNTIL(ucp_stream_recv_request_test(reply, &length) != UCS_INPROGRESS);
        OK(finish(reply));
    }
    return length;
}

static void in_two_parts(size_t size)
{
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    size_t length = 0, half = size / 2;
    refill(size);
    void *first  = ucp_stream_send_nbx(a.ep, outgoing, half, &plain);
    void *second = ucp_stream_send_nb(a.ep, outgoing + half, size - half, ucp_dt_make_contig(1), ignore, 0);
    length = length_of(ucp_stream_recv_nbx(b.ep, incoming, size, &length, &all), &length);
    OK(finish(first));
    OK(finish(second));
    CHECK(length == size && arrived(size));
    printf("%zu bytes\n", length);
}

static void in_place(size_t size)
{
    size_t total = 0, length;
    refill(size);
    void *send = ucp_stream_send_nbx(a.ep, outgoing, size, &plain);
    while (total < size) {
        void *chunk;
        UNTIL((chunk = ucp_stream_recv_data_nb(b.ep, &length)));
        CHECK(UCS_PTR_IS_PTR(chunk) && total + length <= size);
        memcpy(incoming + total, chunk, length);
        ucp_stream_data_release(b.ep, chunk);
        total += length;
    }
    OK(finish(send));
    CHECK(arrived(size));
}

static void sends_that_waited_are_taken_one_by_one(void)
{
    size_t length;
    refill(40);
    for (int at = 0; at < 40; at += 8)
        OK(finish(ucp_stream_send_nbx(b.ep, outgoing + at, 8, &plain)));
    settle();
    for (int at = 0; at < 40; at += 8) {
        void *chunk;
        UNTIL((chunk = ucp_stream_recv_data_nb(a.ep, &length)));
        CHECK(UCS_PTR_IS_PTR(chunk) && length == 8 && !memcmp(chunk, outgoing + at, 8));
        ucp_stream_data_release(a.ep, chunk);
    }
}

static void whole_elements(void)
{
    ucp_request_param_t words = with_datatype(ucp_dt_make_contig(4));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_USER_DATA, .user_data = &b};
    ucp_stream_poll_ep_t ready[2];
    size_t length = 0;

    OK(finish(ucp_ep_modify_nb(b.ep, &params)));
    refill(11);
    OK(finish(ucp_stream_send_nbx(a.ep, outgoing, 11, &plain)));
    settle();
    UNTIL(ucp_stream_worker_poll(b.worker, ready, 2, 0) == 1);
    CHECK(ready[0].ep == b.ep && ready[0].user_data == &b);
    CHECK(length_of(ucp_stream_recv_nbx(b.ep, incoming, 100, &length, &words), &length) == 8);

    /* What is left of a partly read chunk. */
    void *rest = ucp_stream_recv_data_nb(b.ep, &length);
    CHECK(UCS_PTR_IS_PTR(rest) && length == 3 && arrived(8) && !memcmp(rest, outgoing + 8, 3));
    ucp_stream_data_release(b.ep, rest);
    CHECK(ucp_stream_recv_data_nb(b.ep, &length) == NULL);
}

int main(void)
{
    open_pair();
    for (size_t i = 2; i < COUNT(sizes); i++) {
        in_two_parts(sizes[i]);
        in_place(sizes[i]);
    }
    sends_that_waited_are_taken_one_by_one();
    whole_elements();
    return close_pair();
}
