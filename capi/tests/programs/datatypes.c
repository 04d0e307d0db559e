/* Every pairing of contiguous, IOV and generic buffers. */
#include "generic.h"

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
    verdict = UCS_ERR_INVALID_PARAM;
    EXPECT(exchange(kinds[0], kinds[2], 8, 0), UCS_ERR_INVALID_PARAM);

    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE};
    EXPECT(ucp_dt_query(ucp_dt_make_iov(), &attr), UCS_ERR_INVALID_PARAM);
    ucp_dt_destroy(kinds[2]);
    return close_pair();
}
