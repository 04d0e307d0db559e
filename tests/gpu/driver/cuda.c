/* A stand-in for NVIDIA's driver, with two devices. It is harsher than the real one:
 *
 * - Device memory faults when the CPU touches it. Its bytes are in a second, hidden mapping.
 * - A copy happens only when somebody waits for it, or has asked about it several times.
 * - Calls that need a current context check it.
 * - A stray address in a copy or a kernel breaks every later call.
 *
 * Device memory is a memfd, which another process opens through /proc.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
    INVALID_DEVICE = 101, INVALID_CONTEXT = 201, ALREADY_MAPPED = 208, INVALID_PTX = 218,
    INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712,
};
enum { DEVICES = 2, POLLS_UNTIL_DONE = 3, MAX_DEPTH = 16 };
static const size_t CAPACITY = (size_t)16 << 30;

typedef struct { int device, active; unsigned flags; } Context;
typedef enum { PLAIN, POOL, VIRTUAL, IMPORTED, MANAGED, PINNED, REGISTERED } Kind;
typedef struct { int pid, fd; uint64_t inode, address; char unused[40]; } IpcHandle;
typedef struct { uintptr_t target, source; size_t len; } Piece;

typedef struct Region {
    struct Region *next;
    Kind kind;
    Context *context;
    uintptr_t address;
    size_t len;
    char *bytes;
    uint64_t id;
    int fd, opens;
    IpcHandle origin;
} Region;

/* A copy, or a kernel over `count` pieces, which it reads only when it runs. */
typedef struct Work { struct Work *next; Piece copy; const Piece *pieces; unsigned count; } Work;

typedef struct Stream {
    struct Stream *next;
    Context *context;
    Work *first, *last;
    uint64_t started, ended;
} Stream;

typedef struct { Context *context; Stream *stream; uint64_t mark; int polls; } Event;

/* What tests can ask about. */
static struct {
    uint64_t initialized, contexts, copies, launches, exports, opens, mapped, registered;
} counts;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Context primaries[DEVICES] = {{.device = 0}, {.device = 1}};
static Region *regions;
static Stream *streams;
static uint64_t last_id;
static int broken;
static __thread Context *stack[MAX_DEPTH + 1];
static __thread int depth;
#define current stack[depth]

static void unlock(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }
#define REQUIRE(condition, failure) if (!(condition)) return failure
#define LOCKED \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = &lock; \
    pthread_mutex_lock(held)
#define INITIALIZED LOCKED; REQUIRE(counts.initialized, NOT_INITIALIZED)
#define IN_CONTEXT INITIALIZED; REQUIRE(current, INVALID_CONTEXT); REQUIRE(!broken, broken)

void standin_counts(void *out) { LOCKED; memcpy(out, &counts, sizeof counts); }

int cuGetErrorString(int code, const char **text)
{
    *text = code == OUT_OF_MEMORY ? "out of memory"
          : code == NO_DEVICE     ? "no device is detected"
                                  : "the stand-in refused";
    return OK;
}

/* Devices and contexts */

int cuInit(unsigned flags)
{
    LOCKED;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(!visible || *visible, NO_DEVICE);
    counts.initialized = 1;
    return OK;
}

int cuDeviceGetCount(int *count) { INITIALIZED; *count = DEVICES; return OK; }

int cuDeviceGet(int *device, int ordinal)
{
    INITIALIZED;
    REQUIRE(ordinal >= 0 && ordinal < DEVICES, INVALID_DEVICE);
    *device = ordinal;
    return OK;
}

int cuDeviceGetUuid_v2(char *uuid, int device)
{
    INITIALIZED;
    memset(uuid, 'a' + device, 16);
    return OK;
}

int cuDevicePrimaryCtxRetain(Context **context, int device)
{
    INITIALIZED;
    REQUIRE(device >= 0 && device < DEVICES, INVALID_DEVICE);
    *context = &primaries[device];
    counts.contexts += !primaries[device].active;
    primaries[device].active = 1;
    return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    INITIALIZED;
    *flags = primaries[device].flags;
    *active = primaries[device].active;
    return OK;
}

int cuCtxCreate_v2(Context **context, unsigned flags, int device)
{
    INITIALIZED;
    REQUIRE(depth < MAX_DEPTH, INVALID_VALUE);
    stack[++depth] = *context = malloc(sizeof **context);
    **context = (Context){device, 1, flags};
    counts.contexts++;
    return OK;
}

int cuCtxPushCurrent_v2(Context *context)
{
    INITIALIZED;
    REQUIRE(context && depth < MAX_DEPTH, INVALID_VALUE);
    stack[++depth] = context;
    return OK;
}

int cuCtxPopCurrent_v2(Context **context)
{
    INITIALIZED;
    REQUIRE(current, INVALID_CONTEXT);
    *context = stack[depth--];
    return OK;
}

int cuCtxGetCurrent(Context **context) { INITIALIZED; *context = current; return OK; }
int cuCtxGetDevice(int *device) { IN_CONTEXT; *device = current->device; return OK; }
int cuCtxGetFlags(unsigned *flags) { IN_CONTEXT; *flags = current->flags; return OK; }
int cuCtxSetFlags(unsigned flags) { IN_CONTEXT; current->flags = flags; return OK; }

/* Streams */

static Region *find(uintptr_t address)
{
    Region *region = regions;
    while (region && address - region->address >= region->len) region = region->next;
    return region;
}

/* Where the CPU finds these bytes. A kernel, running in `context`, sees less than a copy does. */
static char *resolve(uintptr_t address, size_t len, const Context *context)
{
    Region *region = find(address);
    if (!region) return context ? NULL : (char *)address;
    size_t offset = address - region->address;
    int hidden = context && region->kind < PINNED && region->context != context;
    return hidden || len > region->len - offset ? NULL : region->bytes + offset;
}

static void move(Piece piece, const Context *context)
{
    char *target = resolve(piece.target, piece.len, context);
    char *source = resolve(piece.source, piece.len, context);
    if (target && source) memmove(target, source, piece.len);
    else broken = ILLEGAL_ADDRESS;
}

static void run_until(Stream *stream, uint64_t mark)
{
    for (; stream->ended < mark; stream->ended++) {
        Work *work = stream->first;
        stream->first = work->next;
        if (!work->pieces) move(work->copy, NULL);
        else if (!resolve((uintptr_t)work->pieces, work->count * sizeof(Piece), stream->context))
            broken = ILLEGAL_ADDRESS;
        /* Thread blocks have no order, so take the least expected one. */
        while (work->count && !broken) move(work->pieces[--work->count], stream->context);
        free(work);
    }
}

static void run_all(void)
{
    for (Stream *stream = streams; stream; stream = stream->next)
        run_until(stream, stream->started);
}

static int start(Stream *stream, Work what)
{
    REQUIRE(stream && stream->context == current, INVALID_HANDLE);
    Work *work = malloc(sizeof *work);
    *work = what;
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->started++;
    return OK;
}

int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority)
{
    IN_CONTEXT;
    REQUIRE(flags == 1 && priority <= 0, INVALID_VALUE);
    *stream = malloc(sizeof **stream);
    **stream = (Stream){.next = streams, .context = current};
    streams = *stream;
    return OK;
}

int cuStreamSynchronize(Stream *stream)
{
    IN_CONTEXT;
    run_until(stream, stream->started);
    return broken;
}

int cuCtxSynchronize(void) { IN_CONTEXT; run_all(); return broken; }

int cuEventCreate(Event **event, unsigned flags)
{
    IN_CONTEXT;
    REQUIRE(flags == 2, INVALID_VALUE);
    *event = malloc(sizeof **event);
    **event = (Event){.context = current};
    return OK;
}

int cuEventRecord(Event *event, Stream *stream)
{
    IN_CONTEXT;
    REQUIRE(event->context == stream->context, INVALID_HANDLE);
    *event = (Event){event->context, stream, stream->started, 0};
    return OK;
}

int cuEventQuery(Event *event)
{
    IN_CONTEXT;
    REQUIRE(event->stream, OK);
    REQUIRE(++event->polls >= POLLS_UNTIL_DONE, NOT_READY);
    run_until(event->stream, event->mark);
    return broken;
}

int cuMemcpyAsync(uintptr_t target, uintptr_t source, size_t len, Stream *stream)
{
    IN_CONTEXT;
    REQUIRE(resolve(target, len, NULL) && resolve(source, len, NULL), INVALID_VALUE);
    counts.copies++;
    return start(stream, (Work){.copy = {target, source, len}});
}

int cuMemcpy(uintptr_t target, uintptr_t source, size_t len)
{
    IN_CONTEXT;
    move((Piece){target, source, len}, NULL);
    return broken;
}

/* The one kernel. A module and a function are both named by their context. */

int cuModuleLoadData(Context **module, const char *text)
{
    IN_CONTEXT;
    REQUIRE(strstr(text, ".entry gather(") && !getenv("STANDIN_NO_COMPILER"), INVALID_PTX);
    *module = current;
    return OK;
}

int cuModuleGetFunction(Context **function, Context *module, const char *name)
{
    IN_CONTEXT;
    REQUIRE(!strcmp(name, "gather"), NOT_FOUND);
    *function = module;
    return OK;
}

int cuLaunchKernel(Context *function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                   Stream *stream, void **arguments, void **extra)
{
    IN_CONTEXT;
    REQUIRE(function == current, INVALID_HANDLE);
    REQUIRE(blocks && threads == 256 && !shared && !extra, INVALID_VALUE);
    REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1, INVALID_VALUE);
    counts.launches++;
    return start(stream, (Work){.pieces = *(Piece **)arguments[0], .count = blocks});
}

/* Memory */

static void *reserve(size_t len)
{
    return mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

/* Takes over `fd`. Only virtual memory has its address already. */
static int add_region(uintptr_t *address, size_t len, Kind kind, int fd)
{
    char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED || kind != PLAIN) close(fd);
    REQUIRE(bytes != MAP_FAILED, OUT_OF_MEMORY);
    if (kind == MANAGED || kind == PINNED) *address = (uintptr_t)bytes;
    else if (kind != VIRTUAL) *address = (uintptr_t)reserve(len);
    Region *region = malloc(sizeof *region);
    *region = (Region){regions, kind, current, *address, len, bytes, ++last_id, fd, 1, {0}};
    regions = region;
    return OK;
}

static int allocate(uintptr_t *address, size_t len, Kind kind)
{
    IN_CONTEXT;
    REQUIRE(len, INVALID_VALUE);
    REQUIRE(len <= CAPACITY, OUT_OF_MEMORY);
    int fd = memfd_create("stand-in GPU", MFD_CLOEXEC);
    REQUIRE(fd >= 0 && ftruncate(fd, (off_t)len) == 0, OUT_OF_MEMORY);
    int code = add_region(address, len, kind, fd);
    /* The real driver does not clear memory either. */
    if (code == OK) memset(regions->bytes, 0xd7, len < 4096 ? len : 4096);
    return code;
}

static void remove_region(Region *region)
{
    Region **link = &regions;
    while (*link != region) link = &(*link)->next;
    *link = region->next;
    if (region->kind == PLAIN) close(region->fd);
    if (region->address != (uintptr_t)region->bytes) munmap((void *)region->address, region->len);
    if (region->kind != REGISTERED) munmap(region->bytes, region->len);
    free(region);
}

static int release(uintptr_t address, int pinned)
{
    IN_CONTEXT;
    Region *region = find(address);
    REQUIRE(region && region->address == address, INVALID_VALUE);
    REQUIRE((region->kind == PINNED) == pinned && region->kind != IMPORTED, INVALID_VALUE);
    run_all();
    remove_region(region);
    return OK;
}

int cuMemAlloc_v2(uintptr_t *at, size_t len) { return allocate(at, len, PLAIN); }
int cuMemFree_v2(uintptr_t address) { return release(address, 0); }
int cuMemFreeHost(uintptr_t address) { return release(address, 1); }

int cuMemAllocManaged(uintptr_t *at, size_t len, unsigned flags)
{
    return flags == 1 ? allocate(at, len, MANAGED) : INVALID_VALUE;
}

int cuMemHostAlloc(uintptr_t *at, size_t len, unsigned flags)
{
    return flags < 8 ? allocate(at, len, PINNED) : INVALID_VALUE;
}

int cuMemHostRegister_v2(uintptr_t at, size_t len, unsigned flags)
{
    IN_CONTEXT;
    REQUIRE(len && flags < 4, INVALID_VALUE);
    REQUIRE(!find(at) && !find(at + len - 1), ALREADY_REGISTERED);
    Region *region = malloc(sizeof *region);
    *region = (Region){regions, REGISTERED, current, at, len, (char *)at, ++last_id, -1, 1, {0}};
    regions = region;
    counts.registered++;
    return OK;
}

int cuMemHostUnregister(uintptr_t at)
{
    IN_CONTEXT;
    Region *region = find(at);
    REQUIRE(region && region->kind == REGISTERED && region->address == at, INVALID_VALUE);
    remove_region(region);
    counts.registered--;
    return OK;
}

/* Only tests call these, and their further arguments do not matter here. */
int cuMemAllocAsync(uintptr_t *at, size_t len) { return allocate(at, len, POOL); }
int cuMemAddressReserve(void **at, size_t len) { *at = reserve(len); return OK; }
int cuMemCreate(uint64_t *handle) { *handle = 1; return OK; }
int cuMemMap(uintptr_t at, size_t len) { return allocate(&at, len, VIRTUAL); }
int cuMemSetAccess(void) { return OK; }

int cuPointerGetAttributes(unsigned count, const int *names, void **values, uintptr_t address)
{
    INITIALIZED;
    Region none = {.context = primaries}, *found = find(address), *region = found ? found : &none;
    int has_context = found && region->kind != POOL && region->kind != VIRTUAL;
    for (unsigned i = 0; i < count; i++) {
        switch (names[i]) {
        case 1: *(Context **)values[i] = has_context ? region->context : NULL; break;
        case 2: *(int *)values[i] = !found ? 0 : region->kind >= PINNED ? 1 : 2; break;
        case 3: *(uintptr_t *)values[i] = found ? address : 0; break;
        case 7: *(uint64_t *)values[i] = region->id; break;
        case 8: *(int *)values[i] = region->kind == MANAGED; break;
        case 9: *(int *)values[i] = found ? region->context->device : -2; break;
        case 11: *(uintptr_t *)values[i] = region->address; break;
        case 12: *(size_t *)values[i] = region->len; break;
        default: return INVALID_VALUE;
        }
    }
    return OK;
}

int cuMemGetAddressRange_v2(uintptr_t *base, size_t *len, uintptr_t address)
{
    IN_CONTEXT;
    Region *region = find(address);
    REQUIRE(region, NOT_FOUND);
    *base = region->address;
    *len = region->len;
    return OK;
}

/* Sharing between processes */

int cuIpcGetMemHandle(IpcHandle *handle, uintptr_t address)
{
    IN_CONTEXT;
    Region *region = find(address);
    struct stat file;
    REQUIRE(region && region->kind == PLAIN && !fstat(region->fd, &file), INVALID_VALUE);
    *handle = (IpcHandle){getpid(), region->fd, file.st_ino, region->address, {0}};
    counts.exports++;
    return OK;
}

int cuIpcOpenMemHandle_v2(uintptr_t *address, IpcHandle handle, unsigned flags)
{
    IN_CONTEXT;
    REQUIRE(flags == 1, INVALID_VALUE);
    REQUIRE(handle.pid != getpid(), INVALID_CONTEXT);
    for (Region *old = regions; old; old = old->next) {
        if (old->kind != IMPORTED || old->context != current || old->origin.pid != handle.pid
            || old->origin.address != handle.address)
            continue;
        REQUIRE(old->origin.inode == handle.inode, ALREADY_MAPPED);
        old->opens++;
        *address = old->address;
        return OK;
    }
    char path[64];
    struct stat file;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
    REQUIRE(!stat(path, &file) && file.st_ino == handle.inode, INVALID_HANDLE);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    REQUIRE(fd >= 0, INVALID_HANDLE);
    int code = add_region(address, (size_t)file.st_size, IMPORTED, fd);
    REQUIRE(code == OK, code);
    regions->origin = handle;
    counts.opens++;
    counts.mapped++;
    return OK;
}

/* It does not wait for copies that use the mapping, so those then fault. */
int cuIpcCloseMemHandle(uintptr_t address)
{
    IN_CONTEXT;
    Region *region = find(address);
    REQUIRE(region && region->kind == IMPORTED && region->address == address, INVALID_VALUE);
    if (--region->opens == 0) {
        remove_region(region);
        counts.mapped--;
    }
    return OK;
}
