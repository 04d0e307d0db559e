/* A generic datatype of 4-byte elements, which it never splits when it packs. */
#include "pair.h"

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
