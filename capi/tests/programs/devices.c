/* Short messages in windows, among whose buffers some are on a device. The CPU may not touch those. */
#include <dlfcn.h>

#include "pair.h"

static void *driver;

#define CUDA(name, ...) CHECK(((int (*)())dlsym(driver, #name))(__VA_ARGS__) == 0)

int main(void)
{
    enum { WINDOW = 200, SIZE = 8 * WINDOW };
    void *context, *requests[2 * WINDOW];
    char *source, *target, found[SIZE], on_stack[SIZE], *on_heap = malloc(SIZE);
    /* Each kind of host memory is told from the device's in its own way. */
    char *hosts[] = {incoming, on_heap, on_stack};

    CHECK(driver = dlopen(getenv("UCX_CUDA_DRIVER_LIBRARY"), RTLD_NOW));
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA(cuCtxPushCurrent_v2, context);
    CUDA(cuMemAlloc_v2, &source, (size_t)SIZE);
    CUDA(cuMemAlloc_v2, &target, (size_t)SIZE);
    open_pair();

    for (size_t round = 0; round < 2 * COUNT(hosts); round++) {
        char *host = hosts[round % COUNT(hosts)];
        refill(SIZE);
        CUDA(cuMemcpy, source, outgoing, (size_t)SIZE);
        for (int i = 0; i < WINDOW; i++) {
            char *to = (i % 30 == 29 ? target : host) + 8 * i;
            requests[i] = ucp_tag_recv_nbx(b.worker, to, 8, i, ALL_BITS, &plain);
        }
        for (int i = 0; i < WINDOW; i++) {
            char *from = (i % 45 == 44 ? source : outgoing) + 8 * i;
            requests[WINDOW + i] = ucp_tag_send_nbx(a.ep, from, 8, i, &plain);
        }
        for (size_t i = 0; i < COUNT(requests); i++) {
            OK(finish(requests[i]));
        }
        CUDA(cuMemcpy, found, target, (size_t)SIZE);
        for (int i = 0; i < WINDOW; i++) {
            memmove(incoming + 8 * i, (i % 30 == 29 ? found : host) + 8 * i, 8);
        }
        CHECK(arrived(SIZE));
    }
    free(on_heap);
    return close_pair();
}
