/* Several threads on the same two workers, each completing the others' requests. */
#include "pair.h"

#include <pthread.h>

enum { THREADS = 4, ROUNDS = 300, WORDS = 20000 };

static int callbacks;

static void received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data)
{
    CHECK(status == UCS_OK && info->sender_tag == (uintptr_t)data);
    __atomic_fetch_add(&callbacks, 1, __ATOMIC_RELAXED);
}

static void *converse(void *name)
{
    ucp_tag_t tag = (uintptr_t)name;
    side_t *from = tag % 2 ? &a : &b, *to = tag % 2 ? &b : &a;
    unsigned sent[WORDS], got[WORDS];
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.recv = received, .user_data = name};

    for (unsigned round = 0; round < ROUNDS; round++) {
        size_t words = round % 10 ? 1 + round : WORDS, length = words * sizeof(*sent);
        for (size_t i = 0; i < words; i++) {
            sent[i] = tag << 28 | round << 16 | i;
        }
        void *send = ucp_tag_send_nbx(from->ep, sent, length, tag, &plain);
        OK(finish(ucp_tag_recv_nbx(to->worker, got, length, tag, ALL_BITS, &param)));
        OK(finish(send));
        CHECK(memcmp(sent, got, length) == 0);
    }
    return NULL;
}

int main(void)
{
    pthread_t threads[THREADS];
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    open_pair_with((ucp_worker_params_t){.field_mask  = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = UCS_THREAD_MODE_MULTI});
    OK(ucp_worker_query(a.worker, &attr));
    CHECK(attr.thread_mode == UCS_THREAD_MODE_MULTI);
    for (uintptr_t i = 0; i < THREADS; i++) {
        CHECK(pthread_create(&threads[i], NULL, converse, (void *)i) == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
    printf("%d callbacks\n", callbacks);
    CHECK(callbacks == THREADS * ROUNDS);
    return close_pair();
}
