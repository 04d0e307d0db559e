/* Every pairing of contiguous, IOV and generic buffers. */
#include "pair.h"

/* A generic datatype of 4-byte elements, which it never splits when it packs. */
typedef struct {
    char   *bytes;
    size_t length;
} run_t;

static int runs;
static ucs_status_t verdict = UCS_OK;

static void *start_unpack(void *context, void *buffer, size_t count)
{
    run_t *run = malloc(sizeof(*run));
    CHECK(context == &runs);
    *run = (run_t){buffer, 4 * count};
    runs++;
    return run;
}

static void *start_pack(void *context, const void *buffer, size_t count)
{
    return start_unpack(context, (void *)buffer, count);
}

static size_t packed_size(void *state)
{
    return ((run_t *)state)->length;
}

static size_t pack(void *state, size_t offset, void *into, size_t room)
{
    run_t *run = state;
    size_t length = (room < run->length - offset ? room : run->length - offset) / 4 * 4;
    memcpy(into, run->bytes + offset, length);
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *bytes, size_t length)
{
    run_t *run = state;
    CHECK(offset + length <= run->length);
    memcpy(run->bytes + offset, bytes, length);
    return verdict;
}

static void end_run(void *state)
{
    runs--;
    free(state);
}

typedef struct {
    void           *buffer;
    size_t         count;
    ucp_datatype_t datatype;
    ucp_dt_iov_t   pieces[4];
} view_t;

static void describe(view_t *view, ucp_datatype_t datatype, char *bytes, size_t length)
{
    size_t cut = length / 3;
    *view = (view_t){bytes, length / 4, datatype,
                     {{bytes, cut}, {NULL, 0}, {bytes + cut, length - cut}, {NULL, 0}}};
    if (datatype == ucp_dt_make_iov()) {
        view->buffer = view->pieces;
        view->count  = 4;
    }
    ucp_datatype_attr_t attr = {
        .field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_BUFFER |
                      UCP_DATATYPE_ATTR_FIELD_COUNT,
        .buffer = view->buffer, .count = view->count};
    OK(ucp_dt_query(datatype, &attr));
    CHECK(attr.packed_size == length);
}

static ucs_status_t exchange(ucp_datatype_t from, ucp_datatype_t to, size_t length, int early)
{
    ucp_request_param_t sending = with_datatype(from), receiving = with_datatype(to);
    ucp_tag_recv_info_t info;
    view_t source, target;
    describe(&source, from, outgoing, length);
    describe(&target, to, incoming, length);
    refill(length);

    void *send = ucp_tag_send_nbx(a.ep, source.buffer, source.count, 5, &sending);
    UNTIL(!early || ucp_tag_probe_nb(b.worker, 5, ALL_BITS, 0, &info));
    ucs_status_t status =
        finish(ucp_tag_recv_nbx(b.worker, target.buffer, target.count, 5, ALL_BITS, &receiving));
    OK(finish(send));
    CHECK(runs == 0 && (status != UCS_OK || arrived(length)));
    return status;
}

/* A receive that is canceled, or too short for its message, ends its run and leaves its buffer alone. */
static void end_without_a_message(ucp_datatype_t generic)
{
    ucp_request_param_t receiving = with_datatype(generic);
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
}

int main(void)
{
    const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, end_run};
    ucp_datatype_t kinds[] = {ucp_dt_make_contig(4), ucp_dt_make_iov(), 0};
    OK(ucp_dt_create_generic(&ops, &runs, &kinds[2]));
    open_pair();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        for (int pairing = 0; pairing < 18; pairing++) {
            OK(exchange(kinds[pairing % 3], kinds[pairing / 3 % 3], sizes[i] / 4 * 4, pairing / 9));
        }
        printf("%zu bytes\n", sizes[i]);
    }
    /* Either side of the longest that is packed ahead. */
    for (size_t length = 1020; length <= 1028; length += 4) {
        OK(exchange(kinds[2], kinds[2], length, 0));
    }
    end_without_a_message(kinds[2]);
    verdict = UCS_ERR_INVALID_PARAM;
    EXPECT(exchange(kinds[0], kinds[2], 8, 0), UCS_ERR_INVALID_PARAM);

    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE};
    EXPECT(ucp_dt_query(ucp_dt_make_iov(), &attr), UCS_ERR_INVALID_PARAM);
    ucp_dt_destroy(kinds[2]);
    return close_pair();
}
