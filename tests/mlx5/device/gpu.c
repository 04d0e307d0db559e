/* How the cards reach the memory of the stand-in GPU, which faults at its own addresses. */
#include "device.h"

/* Gives a mapping of whole pages of device memory, or NULL. */
static char *(*window_on)(uintptr_t address, size_t len);
static bool has_dmabuf, has_peer_memory;

void stand_in_attach_gpu(char *(*window)(uintptr_t, size_t), bool dmabuf, bool peer_memory)
{
    window_on = window;
    has_dmabuf = dmabuf;
    has_peer_memory = peer_memory;
}

static struct ibv_mr *add_window(struct ibv_pd *pd, uintptr_t address, size_t len, unsigned access)
{
    size_t skew = address % getpagesize();
    char *window = window_on(address - skew, len + skew);
    return window ? add_region(pd, address, len, access, window + skew) : refuse(EFAULT);
}

struct ibv_mr *add_peer_memory(struct ibv_pd *pd, uintptr_t address, size_t len, unsigned access)
{
    return has_peer_memory ? add_window(pd, address, len, access) : refuse(EFAULT);
}

/* The stand-in GPU's file starts with the address that it was exported from. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access)
{
    uintptr_t start;
    if (!has_dmabuf) return refuse(EOPNOTSUPP);
    if (pread(fd, &start, sizeof start, 0) != sizeof start) return refuse(EBADF);
    if (!len || start + offset != iova || offset + len > (uint64_t)lseek(fd, 0, SEEK_END)) return refuse(EINVAL);
    return add_window(pd, iova, len, access);
}
