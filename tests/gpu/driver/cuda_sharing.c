/* The part of the stand-in in cuda.c that shares memory: with other processes, with network cards,
 * and with the stand-in for gdrcopy. Calls omit the last arguments if those do not matter here. */

static int export_file(int *file, int fd, int type)
{
    REQUIRE(type == 1, INVALID_VALUE);
    *file = dup(fd);
    return *file >= 0 ? OK : OUT_OF_MEMORY;
}

static IpcHandle handle_of(const Region *region)
{
    struct stat file;
    fstat(region->fd, &file);
    counts.exports++;
    return (IpcHandle){getpid(), region->fd, file.st_ino, region->address, {0}};
}

static void count_import(void)
{
    regions->backing.imported = 1;
    counts.opens++;
    counts.mapped++;
}

static int open_handle(uintptr_t *address, IpcHandle handle, Kind kind)
{
    char path[64];
    struct stat file;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
    REQUIRE(!stat(path, &file) && file.st_ino == handle.inode, INVALID_HANDLE);
    int code = add_region(address, (size_t)file.st_size, kind, open(path, O_RDWR | O_CLOEXEC));
    REQUIRE(code == OK, code);
    regions->origin = handle;
    count_import();
    return OK;
}

/* Plain memory */

int cuIpcGetMemHandle(IpcHandle *handle, uintptr_t address)
{
    IN_CONTEXT;
    Region *region = find(address);
    REQUIRE(region && region->kind == PLAIN, INVALID_VALUE);
    *handle = handle_of(region);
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
    return open_handle(address, handle, IMPORTED);
}

/* It does not wait for copies that use the mapping, so those then fault. */
int cuIpcCloseMemHandle(uintptr_t address)
{
    IN_CONTEXT;
    Region *region = find(address);
    REQUIRE(region && region->kind == IMPORTED && region->address == address, INVALID_VALUE);
    if (--region->opens == 0) remove_region(region);
    return OK;
}

/* Virtual memory. Like the real driver, it gives the reserved range as a pointer's attribute, and
 * the chunk as its address range. */

typedef struct Range { struct Range *next; uintptr_t start; size_t len; } Range;
static Range *ranges;

static int new_backing(Backing **backing, int fd, int shareable, int imported)
{
    REQUIRE(fd >= 0, OUT_OF_MEMORY);
    *backing = malloc(sizeof **backing);
    **backing = (Backing){.fd = fd, .shareable = shareable, .imported = imported};
    return OK;
}

int cuMemAddressReserve(uintptr_t *at, size_t len)
{
    IN_CONTEXT;
    REQUIRE(len && len % PAGE == 0, INVALID_VALUE);
    REQUIRE((*at = reserve(len)), OUT_OF_MEMORY);
    Range *range = malloc(sizeof *range);
    *range = (Range){ranges, *at, len};
    ranges = range;
    return OK;
}

int cuMemAddressFree(uintptr_t at, size_t len)
{
    IN_CONTEXT;
    Range **link = &ranges;
    while (*link && (*link)->start != at) link = &(*link)->next;
    Range *range = *link;
    REQUIRE(range && range->len == len && !find(at), INVALID_VALUE);
    *link = range->next;
    free(range);
    return munmap((void *)at, len);
}

int cuMemCreate(Backing **chunk, size_t len, const int *properties)
{
    IN_CONTEXT;
    return new_backing(chunk, new_file(len), properties[1], 0);
}

int cuMemRetainAllocationHandle(Backing **chunk, uintptr_t address)
{
    IN_CONTEXT;
    Region *region = find(address);
    REQUIRE(region && region->kind == VIRTUAL, INVALID_VALUE);
    return new_backing(chunk, dup(region->fd), region->backing.shareable, 0);
}

int cuMemRelease(Backing *chunk)
{
    close(chunk->fd);
    free(chunk);
    return OK;
}

int cuMemExportToShareableHandle(int *file, Backing *chunk, int type)
{
    IN_CONTEXT;
    REQUIRE(chunk->shareable, INVALID_VALUE);
    counts.exports++;
    return export_file(file, chunk->fd, type);
}

int cuMemImportFromShareableHandle(Backing **chunk, uintptr_t file, int type)
{
    IN_CONTEXT;
    return type == 1 ? new_backing(chunk, dup((int)file), 0, 1) : INVALID_VALUE;
}

int cuMemMap(uintptr_t at, size_t len, size_t offset, Backing *chunk)
{
    IN_CONTEXT;
    struct stat file;
    Range *range = ranges;
    while (range && at - range->start >= range->len) range = range->next;
    REQUIRE(range && len <= range->start + range->len - at && !find(at), INVALID_VALUE);
    REQUIRE(!offset && !fstat(chunk->fd, &file) && (size_t)file.st_size == len, INVALID_VALUE);
    int code = add_region(&at, len, VIRTUAL, dup(chunk->fd));
    REQUIRE(code == OK, code);
    regions->backing.shareable = chunk->shareable;
    regions->range = range->start;
    regions->range_len = range->len;
    regions->forbidden = 1;
    if (chunk->imported) count_import();
    return OK;
}

int cuMemSetAccess(uintptr_t at, size_t len, const int *grant, size_t count)
{
    IN_CONTEXT;
    REQUIRE(count == 1 && grant[0] == 1 && grant[1] == current->device && grant[2] == 3, INVALID_VALUE);
    for (uintptr_t end = at + len; at < end; at += find(at)->len) {
        REQUIRE(find(at), INVALID_VALUE);
        find(at)->forbidden = 0;
    }
    return OK;
}

/* It does not wait for copies either. */
int cuMemUnmap(uintptr_t at, size_t len)
{
    IN_CONTEXT;
    Region *region = find(at);
    REQUIRE(region && region->kind == VIRTUAL && region->address == at, INVALID_VALUE);
    REQUIRE(region->len == len, INVALID_VALUE);
    remove_region(region);
    return OK;
}

/* Pools */

int cuMemPoolCreate(Backing **pool, const int *properties)
{
    IN_CONTEXT;
    return new_backing(pool, new_file(0), properties[1], 0);
}

int cuMemPoolDestroy(Backing *pool)
{
    IN_CONTEXT;
    if (pool->users) broken = ILLEGAL_ADDRESS;
    return broken ?: cuMemRelease(pool);
}

static int join_pool(int code, Backing *pool)
{
    REQUIRE(code == OK, code);
    regions->pool = pool;
    regions->backing.shareable = pool->shareable;
    regions->forbidden = pool->imported && !pool->granted;
    pool->users++;
    return OK;
}

int cuMemAllocFromPoolAsync(uintptr_t *at, size_t len, Backing *pool)
{
    IN_CONTEXT;
    return join_pool(add_region(at, len, POOL, new_file(len)), pool);
}

int cuMemAllocAsync(uintptr_t *at, size_t len)
{
    static Backing usual;
    return cuMemAllocFromPoolAsync(at, len, &usual);
}

int cuMemPoolExportToShareableHandle(int *file, Backing *pool, int type)
{
    IN_CONTEXT;
    pool->exported = pool->shareable;
    return pool->shareable ? export_file(file, pool->fd, type) : INVALID_VALUE;
}

int cuMemPoolImportFromShareableHandle(Backing **pool, uintptr_t file, int type)
{
    return cuMemImportFromShareableHandle(pool, file, type);
}

int cuMemPoolSetAccess(Backing *pool, const int *grant, size_t count)
{
    IN_CONTEXT;
    pool->granted = count == 1 && grant[0] == 1 && grant[1] == current->device && grant[2] == 3;
    return pool->granted ? OK : INVALID_VALUE;
}

int cuMemPoolExportPointer(IpcHandle *data, uintptr_t address)
{
    IN_CONTEXT;
    Region *region = find(address);
    REQUIRE(region && region->kind == POOL && region->pool->exported, INVALID_VALUE);
    *data = handle_of(region);
    return OK;
}

int cuMemPoolImportPointer(uintptr_t *address, Backing *pool, IpcHandle *data)
{
    IN_CONTEXT;
    REQUIRE(pool->imported, INVALID_VALUE);
    return join_pool(open_handle(address, *data, POOL), pool);
}

/* Other devices */

/* The file is as long as the range, and holds only its address. */
int cuMemGetHandleForAddressRange(int *file, uintptr_t at, size_t len, int type, uint64_t flags)
{
    IN_CONTEXT;
    Region *region = find(at);
    size_t page = (size_t)getpagesize();
    REQUIRE(!lacks("dmabuf"), NOT_SUPPORTED);
    REQUIRE(region && region->kind < MANAGED && region->context->device == current->device, INVALID_VALUE);
    REQUIRE(len && at % page == 0 && len % page == 0 && find(at + len - page), INVALID_VALUE);
    REQUIRE(type == 1 && flags <= 1, INVALID_VALUE);
    *file = memfd_create(flags ? "dmabuf over PCIe" : "dmabuf", 0);
    return ftruncate(*file, (off_t)len) || pwrite(*file, &at, sizeof at, 0) < 0 ? OUT_OF_MEMORY : OK;
}

/* What a network card sees of whole pages. It keeps showing them after they are freed. */
char *standin_window(uintptr_t address, size_t len)
{
    LOCKED;
    char *window = mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t done = 0, part; done < len; done += part) {
        Region *region = find(address + done);
        if (!region || region->kind >= MANAGED) return munmap(window, len), NULL;
        size_t offset = address + done - region->address;
        part = region->len - offset < len - done ? region->len - offset : len - done;
        mmap(window + done, part, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, region->fd, (off_t)offset);
    }
    return window;
}

/* A descriptor of the plain device memory at `address`, and the offset of that address in it. */
int standin_plain_file(uintptr_t address, size_t *offset)
{
    LOCKED;
    Region *region = find(address);
    REQUIRE(region && region->kind == PLAIN, -1);
    *offset = address - region->address;
    return dup(region->fd);
}
