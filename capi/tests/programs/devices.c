/* Short messages in windows, among whose buffers some are on a device. The CPU may not touch those. */
#include <dlfcn.h>

#include "pair.h"

static void *driver;

#define CUDA(name, ...) CHECK(((int (*)())dlsym(driver, #name))(__VA_ARGS__) == 0)

int main(void)
{
    enum { WINDOW = 200, SIZE = 8 * WINDOW };
    void *context, *requests[2 * WINDOW];
    char *source, *target, found[SIZE];

    CHECK(driver = dlopen(getenv("UCX_CUDA_DRIVER_LIBRARY"), RTLD_NOW));
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA(cuCtxPushCurrent_v2, context);
    CUDA(cuMemAlloc_v2, &source, (size_t)SIZE);
    CUDA(cuMemAlloc_v2, &target, (size_t)SIZE);
    open_pair();

    for (int round = 0; round < 3; round++) {
        refill(SIZE);
        CUDA(cuMemcpy, source, outgoing, (size_t)SIZE);
        for (int i = 0; i < WINDOW; i++) {
            char *to = (i % 30 == 29 ? target : incoming) + 8 * i;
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
        for (int i = 29; i < WINDOW; i += 30) {
            memcpy(incoming + 8 * i, found + 8 * i, 8);
        }
        CHECK(arrived(SIZE));
    }
    return close_pair();
}
