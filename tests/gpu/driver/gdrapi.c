/* A stand-in for libgdrapi, over the stand-in for CUDA that the macro CUDA names.
 *
 * A mapping faults unless the library's own copies go through it, and keeps showing the memory that
 * was pinned even after that is freed. Calls from two threads at once abort, but for the copies.
 * STANDIN_FAULTS may hold `gdrdrv`, for a host without the kernel module.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 64 << 10 };
typedef struct { uintptr_t address; size_t len; char *bytes, *mapping; } Pin;
typedef struct { Pin *pin; } Handle;

/* What tests can ask about. */
static struct { uint64_t pins, pinned, writes, reads; } counts;
static int inside;

#define REQUIRE(condition) if (!(condition)) return EINVAL
#define COUNT(name) __atomic_add_fetch(&counts.name, 1, __ATOMIC_RELAXED)

static void leave(int *unused) { (void)unused; __atomic_store_n(&inside, 0, __ATOMIC_RELEASE); }
#define ALONE \
    __attribute__((cleanup(leave))) int crowded = __atomic_exchange_n(&inside, 1, __ATOMIC_ACQUIRE); \
    if (crowded) abort(); \
    sched_yield()

void standin_counts(void *out) { memcpy(out, &counts, sizeof counts); }

void *gdr_open(void)
{
    const char *faults = getenv("STANDIN_FAULTS");
    return faults && strstr(faults, "gdrdrv") ? NULL : &counts;
}

int gdr_close(void *gdr) { return gdr == &counts ? 0 : EINVAL; }

int gdr_pin_buffer(void *gdr, uintptr_t address, size_t len, uint64_t token, uint32_t space, Handle *handle)
{
    ALONE;
    REQUIRE(gdr == &counts && !token && !space && len && address % PAGE == 0 && len % PAGE == 0);
    int (*file_of)(uintptr_t, size_t *) = dlsym(dlopen(CUDA, RTLD_NOW), "standin_plain_file");
    size_t offset;
    int fd = file_of(address, &offset);
    REQUIRE(fd >= 0);
    char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    close(fd);
    *(handle->pin = malloc(sizeof(Pin))) = (Pin){address, len, bytes, NULL};
    counts.pins++;
    counts.pinned++;
    return 0;
}

int gdr_map(void *gdr, Handle handle, void **mapping, size_t len)
{
    ALONE;
    REQUIRE(gdr == &counts && len == handle.pin->len && !handle.pin->mapping);
    *mapping = handle.pin->mapping = mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return 0;
}

int gdr_get_info(void *gdr, Handle handle, uint64_t info[5])
{
    ALONE;
    REQUIRE(gdr == &counts);
    memcpy(info, (uint64_t[5]){handle.pin->address, handle.pin->len, PAGE}, 40);
    return 0;
}

int gdr_unmap(void *gdr, Handle handle, void *mapping, size_t len)
{
    ALONE;
    REQUIRE(gdr == &counts && mapping == handle.pin->mapping && len == handle.pin->len);
    handle.pin->mapping = NULL;
    return munmap(mapping, len);
}

int gdr_unpin_buffer(void *gdr, Handle handle)
{
    ALONE;
    REQUIRE(gdr == &counts && !handle.pin->mapping);
    munmap(handle.pin->bytes, handle.pin->len);
    free(handle.pin);
    counts.pinned--;
    return 0;
}

static char *resolve(const Pin *pin, const char *mapped, size_t len)
{
    size_t offset = (size_t)(mapped - pin->mapping);
    if (offset > pin->len || len > pin->len - offset) abort();
    return pin->bytes + offset;
}

int gdr_copy_to_mapping(Handle handle, void *mapped, const void *host, size_t len)
{
    memcpy(resolve(handle.pin, mapped, len), host, len);
    COUNT(writes);
    return 0;
}

int gdr_copy_from_mapping(Handle handle, void *host, const void *mapped, size_t len)
{
    memcpy(host, resolve(handle.pin, mapped, len), len);
    COUNT(reads);
    return 0;
}
