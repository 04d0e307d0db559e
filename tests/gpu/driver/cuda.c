/* A stand-in for NVIDIA's driver, with two devices. It is harsher than the real one:
 *
 * - Device memory faults when the CPU touches it. Its bytes are in a second, hidden mapping.
 * - A copy happens only when somebody waits for it, or has asked about it several times.
 * - Calls that need a current context check it.
 * - A stray address in a copy or a kernel breaks every later call.
 *
 * Device memory is a memfd, which another process opens through /proc. STANDIN_FAULTS lists what
 * it lacks: compiler, dmabuf.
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
    ALREADY_REGISTERED = 712, NOT_SUPPORTED = 801,
};
enum { DEVICES = 2, POLLS_UNTIL_DONE = 3, MAX_DEPTH = 16, PAGE = 64 << 10, SHARE = 16 << 10 };
static const size_t CAPACITY = (size_t)16 << 30;

typedef struct { int device, active; unsigned flags; } Context;
typedef enum { PLAIN, POOL, VIRTUAL, IMPORTED, MANAGED, PINNED, REGISTERED } Kind;
/* A pool, or a chunk of virtual memory. */
typedef struct { int fd, shareable, exported, imported, granted, users; } Backing;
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
    Backing backing, *pool;
    /* For virtual memory: the reserved range, and whether the device may use the chunk. */
    uintptr_t range;
    size_t range_len;
    int forbidden;
} Region;

/* A copy, or a kernel of `count` blocks. That reads its pieces only when it runs; without any, it
 * shares the copy out and sets flags. */
typedef struct Work {
    struct Work *next;
    Piece copy;
    const Piece *pieces;
    unsigned count;
    uint32_t *flags, serial;
} Work;

typedef struct Stream {
    struct Stream *next;
    Context *context;
    Work *first, *last;
    uint64_t started, ended;
    int polls;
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

static int lacks(const char *what)
{
    const char *faults = getenv("STANDIN_FAULTS");
    return faults && strstr(faults, what);
}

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

int cuDeviceGetAttribute(int *value, int name, int device)
{
    INITIALIZED;
    REQUIRE(name == 124 && device < DEVICES, INVALID_VALUE);
    *value = !lacks("dmabuf");
    return OK;
}

int cuDeviceGetPCIBusId(char *text, int len, int device)
{
    INITIALIZED;
    snprintf(text, (size_t)len, "0000:%02X:00.0", 0x3b + device);
    return OK;
}

int cuDeviceGetByPCIBusId(int *device, const char *text)
{
    INITIALIZED;
    unsigned bus;
    REQUIRE(sscanf(text, "0000:%x:00.0", &bus) == 1 && bus - 0x3b < DEVICES, INVALID_DEVICE);
    *device = (int)bus - 0x3b;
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

/* Where the CPU finds the first of these bytes. Cuts `len` to what follows there, which for
 * virtual memory may be less than all. A kernel, running in `context`, sees less than a copy. */
static char *resolve(uintptr_t address, size_t *len, const Context *context)
{
    Region *region = find(address);
    if (!region) return context ? NULL : (char *)address;
    size_t offset = address - region->address, left = region->len - offset;
    int hidden = context && region->kind < PINNED && region->context != context;
    if (*len > left && region->kind == VIRTUAL && find(address + left)) *len = left;
    return hidden || region->forbidden || *len > left ? NULL : region->bytes + offset;
}

static int reaches(uintptr_t address, size_t len, const Context *context)
{
    return resolve(address, &len, context) != NULL;
}

static void move(Piece piece, const Context *context)
{
    for (size_t done = 0, len; done < piece.len && !broken; done += len) {
        len = piece.len - done;
        char *target = resolve(piece.target + done, &len, context);
        char *source = resolve(piece.source + done, &len, context);
        if (target && source) memmove(target, source, len);
        else broken = ILLEGAL_ADDRESS;
    }
}

static void run_kernel(const Work *work, const Context *context)
{
    uintptr_t words = work->pieces ? (uintptr_t)work->pieces : (uintptr_t)work->flags;
    if (!reaches(words, work->count * (work->pieces ? sizeof(Piece) : 4), context))
        broken = ILLEGAL_ADDRESS;
    /* Thread blocks have no order, so take the least expected one. */
    for (size_t block = work->count; block-- && !broken;) {
        Piece all = work->copy;
        size_t at = block * SHARE, len = all.len - at < SHARE ? all.len - at : SHARE;
        move(work->pieces ? work->pieces[block] : (Piece){all.target + at, all.source + at, len},
             context);
        if (work->flags && !broken)
            __atomic_store_n(&work->flags[block], work->serial, __ATOMIC_RELEASE);
    }
}

static void run_until(Stream *stream, uint64_t mark)
{
    for (; stream->ended < mark; stream->ended++) {
        Work *work = stream->first;
        stream->first = work->next;
        if (work->count) run_kernel(work, stream->context);
        else move(work->copy, NULL);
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

int cuStreamQuery(Stream *stream)
{
    IN_CONTEXT;
    REQUIRE(++stream->polls % POLLS_UNTIL_DONE == 0, NOT_READY);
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
    REQUIRE(reaches(target, len, NULL) && reaches(source, len, NULL), INVALID_VALUE);
    counts.copies++;
    return start(stream, (Work){.copy = {target, source, len}});
}

int cuMemcpy(uintptr_t target, uintptr_t source, size_t len)
{
    IN_CONTEXT;
    move((Piece){target, source, len}, NULL);
    return broken;
}

/* The gather kernel, and one that does nothing. A module and a function are both named by their
 * context. */

int cuModuleLoadData(Context **module, const char *text)
{
    IN_CONTEXT;
    REQUIRE(strstr(text, ".entry ") && !lacks("compiler"), INVALID_PTX);
    *module = current;
    return OK;
}

int cuModuleGetFunction(Context **function, Context *module, const char *name)
{
    IN_CONTEXT;
    REQUIRE(!strcmp(name, "gather") || !strcmp(name, "idle"), NOT_FOUND);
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
    REQUIRE(arguments, OK);
    counts.launches++;
    uintptr_t words[6];
    for (int i = 0; i < 6; i++) words[i] = *(uintptr_t *)arguments[i];
    REQUIRE(words[0] || blocks == (words[3] + SHARE - 1) / SHARE, INVALID_VALUE);
    return start(stream, (Work){.pieces = (Piece *)words[0], .copy = {words[1], words[2], words[3]},
                                .count = blocks, .flags = (uint32_t *)words[4],
                                .serial = (uint32_t)words[5]});
}

/* Memory */

static size_t whole_pages(size_t len) { return (len + PAGE - 1) / PAGE * PAGE; }

/* Whole pages of the device that fault. */
static uintptr_t reserve(size_t len)
{
    len = whole_pages(len);
    char *room = mmap(NULL, len + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) return 0;
    size_t lead = whole_pages((uintptr_t)room) - (uintptr_t)room;
    if (lead) munmap(room, lead);
    munmap(room + lead + len, PAGE - lead);
    return (uintptr_t)room + lead;
}

static int new_file(size_t len)
{
    int fd = len <= CAPACITY ? memfd_create("stand-in GPU", MFD_CLOEXEC) : -1;
    return fd >= 0 && ftruncate(fd, (off_t)len) == 0 ? fd : -1;
}

/* Takes over `fd`. Only virtual memory has its address already. */
static int add_region(uintptr_t *address, size_t len, Kind kind, int fd)
{
    REQUIRE(fd >= 0, OUT_OF_MEMORY);
    char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED) close(fd);
    REQUIRE(bytes != MAP_FAILED, OUT_OF_MEMORY);
    if (kind == MANAGED || kind == PINNED) *address = (uintptr_t)bytes;
    else if (kind != VIRTUAL) *address = reserve(len);
    Region *region = malloc(sizeof *region);
    *region = (Region){.next = regions, .kind = kind, .context = current, .address = *address,
                       .len = len, .bytes = bytes, .id = ++last_id, .fd = fd, .opens = 1};
    regions = region;
    return OK;
}

static int allocate(uintptr_t *address, size_t len, Kind kind)
{
    IN_CONTEXT;
    REQUIRE(len, INVALID_VALUE);
    int code = add_region(address, len, kind, new_file(len));
    /* The real driver does not clear memory either. */
    if (code == OK) memset(regions->bytes, 0xd7, len < 4096 ? len : 4096);
    return code;
}

static void remove_region(Region *region)
{
    Region **link = &regions;
    while (*link != region) link = &(*link)->next;
    *link = region->next;
    if (region->fd >= 0) close(region->fd);
    if (region->address != (uintptr_t)region->bytes && region->kind != VIRTUAL)
        munmap((void *)region->address, whole_pages(region->len));
    if (region->pool) region->pool->users--;
    counts.mapped -= region->backing.imported;
    if (region->kind != REGISTERED) munmap(region->bytes, region->len);
    free(region);
}

static int release(uintptr_t address, int pinned)
{
    IN_CONTEXT;
    Region *region = find(address);
    REQUIRE(region && region->address == address, INVALID_VALUE);
    REQUIRE((region->kind == PINNED) == pinned && region->kind != IMPORTED, INVALID_VALUE);
    REQUIRE(region->kind != VIRTUAL, INVALID_VALUE);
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
    *region = (Region){.next = regions, .kind = REGISTERED, .context = current, .address = at,
                       .len = len, .bytes = (char *)at, .id = ++last_id, .fd = -1};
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
        case 11: *(uintptr_t *)values[i] = region->range ?: region->address; break;
        case 12: *(size_t *)values[i] = region->range_len ?: region->len; break;
        case 14: *(uint64_t *)values[i] = (uint64_t)region->backing.shareable; break;
        case 17: *(Backing **)values[i] = region->pool; break;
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

#include "cuda_sharing.c"
