/* Another vendor's driver, as a thin layer over the CUDA library that the macro CUDA names: the
 * stand-in, or NVIDIA's own. It has that vendor's names, arguments and known quirks, and nothing of
 * its hardware. One of these is defined:
 *
 *   MUSA    `mu`, with `_v2` names
 *   SUPA    `su`, with plain names
 *   SUDRV   `sudrv`, beside a runtime whose `su` calls take other arguments
 *   HIP     `hip`, with a selected device in place of contexts
 *
 * A blocking copy returns early, as it may on the real ones. STANDIN_FAULTS makes the driver differ
 * from Ferrux's table: types, buffer_id, not_ready, streams, long_handles.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, NOT_READY = 600, NOT_SUPPORTED = 801, DEVICES = 16 };
typedef struct { char bytes[64]; } IpcHandle;
typedef void *Handle;

#define CU(name) ({ \
    static int (*call)(); \
    if (!call) call = (int (*)())dlsym(dlopen(CUDA, RTLD_NOW), "cu" #name); \
    call; \
})
#define REQUIRE(condition, failure) if (!(condition)) return failure

static int fault(const char *name)
{
    const char *faults = getenv("STANDIN_FAULTS");
    return faults && strstr(faults, name);
}

__attribute__((unused)) static int misuse(const char *what)
{
    fprintf(stderr, "the stand-in driver was misused: %s\n", what);
    abort();
}

/* NAME(MUSA's, SUPA's, SUDRV's, HIP's) */
#if defined MUSA
#define NAME(musa, supa, sudrv, hip_) mu##musa
#elif defined SUPA
#define NAME(musa, supa, sudrv, hip_) su##supa
#elif defined SUDRV
#define NAME(musa, supa, sudrv_, hip_) sudrv##sudrv_
#else
#define NAME(musa, supa, sudrv, hip_) hip##hip_
#endif
#define SAME(name) NAME(name, name, name, name)

/* Devices and contexts */

#ifdef HIP
static __thread int selected;

static int enter(void)
{
    static Handle contexts[DEVICES];
    int code = CU(Init)(0);
    if (!code && !contexts[selected]) code = CU(DevicePrimaryCtxRetain)(&contexts[selected], selected);
    return code ?: CU(CtxPushCurrent_v2)(contexts[selected]);
}

static int leave(int code)
{
    CU(CtxPopCurrent_v2)(&(Handle){0});
    return code;
}

#define ON_DEVICE(call) (enter() ?: leave(call))
int hipGetDevice(int *device) { *device = selected; return OK; }
int hipSetDevice(int device) { selected = device; return OK; }
int hipGetDevicePropertiesR0600(void) { return NOT_SUPPORTED; }
#else
#define ON_DEVICE(call) (call)

int NAME(CtxGetDevice, CtxGetDevice, ContextGetDevice, )(int *device)
{
    return CU(CtxGetDevice)(device);
}

int NAME(CtxPushCurrent_v2, CtxPushCurrent, ContextPushCurrent, )(Handle context)
{
    return CU(CtxPushCurrent_v2)(context);
}

int NAME(CtxPopCurrent_v2, CtxPopCurrent, ContextPopCurrent, )(Handle *context)
{
    return CU(CtxPopCurrent_v2)(context);
}

int NAME(CtxSynchronize, CtxSynchronize, ContextSynchronize, )(void)
{
    return CU(CtxSynchronize)();
}

int NAME(DevicePrimaryCtxRetain, DevicePrimaryCtxRetain, PrimaryContextRetain, )(
    Handle *context, int device)
{
    return CU(DevicePrimaryCtxRetain)(context, device);
}

int NAME(DevicePrimaryCtxGetState, DevicePrimaryCtxGetState, PrimaryContextGetState, )(
    int device, unsigned *flags, int *active)
{
    return CU(DevicePrimaryCtxGetState)(device, flags, active);
}

int SAME(DeviceGetAttribute)(int *value, int name, int device)
{
    return CU(DeviceGetAttribute)(value, name, device);
}
#endif

int SAME(Init)(unsigned flags) { return CU(Init)(flags); }

int NAME(GetErrorString, GetErrorString, GetErrorString, DrvGetErrorString)(
    int code, const char **text)
{
    return CU(GetErrorString)(code, text);
}

int NAME(DeviceGetCount, DeviceGetCount, GetDeviceCount, GetDeviceCount)(int *count)
{
    return CU(DeviceGetCount)(count);
}

int SAME(DeviceGet)(int *device, int ordinal) { return CU(DeviceGet)(device, ordinal); }

int SAME(DeviceGetPCIBusId)(char *text, int len, int device)
{
    return CU(DeviceGetPCIBusId)(text, len, device);
}

int SAME(DeviceGetByPCIBusId)(int *device, const char *text)
{
    return CU(DeviceGetByPCIBusId)(device, text);
}

/* Memory */

static uint64_t attribute(int name, uintptr_t address)
{
    uint64_t value = 0;
    CU(PointerGetAttributes)(1, &name, &(void *){&value}, address);
    return name == 2 && value && fault("types") ? value + 10 : value;
}

int SAME(PointerGetAttribute)(void *value, int name, uintptr_t address)
{
#ifdef HIP
    REQUIRE(attribute(2, address) && name != 1, misuse("a failed query became the thread's last error"));
#endif
    REQUIRE(attribute(2, address), INVALID_VALUE);
    if (fault("buffer_id") && (name == 7 || name == 27)) name ^= 7 ^ 27;
    REQUIRE(name == 1 || name == 2 || (name >= 7 && name <= 9), INVALID_VALUE);
    memcpy(value, &(uint64_t){attribute(name, address)}, name == 1 || name == 7 ? 8 : 4);
    return OK;
}

#ifdef HIP
int hipPointerGetAttributes(uint32_t record[8], uintptr_t address)
{
    memset(record, 0, 32);
    record[6] = (uint32_t)attribute(8, address);
    record[0] = record[6] ? 3 : (uint32_t)attribute(2, address);
    record[1] = (uint32_t)attribute(9, address);
    return OK;
}
#endif

int NAME(MemGetAddressRange_v2, MemGetAddressRange, MemGetAddressRange, MemGetAddressRange)(
    uintptr_t *base, size_t *len, uintptr_t address)
{
    return ON_DEVICE(CU(MemGetAddressRange_v2)(base, len, address));
}

int NAME(MemAlloc_v2, MemAlloc, MallocDevice, Malloc)(uintptr_t *at, size_t len)
{
    return ON_DEVICE(CU(MemAlloc_v2)(at, len));
}

#if defined MUSA || defined SUPA
int NAME(MemAllocHost_v2, MemAllocHost, , )(uintptr_t *at, size_t len)
{
    return CU(MemHostAlloc)(at, len, 1);
}
#else
int NAME(, , MallocHost, HostMalloc)(uintptr_t *at, size_t len, unsigned flags)
{
    return ON_DEVICE(CU(MemHostAlloc)(at, len, flags));
}
#endif

#ifdef SUDRV
int sudrvFree(uintptr_t at)
{
    return attribute(2, at) % 10 == 1 ? CU(MemFreeHost)(at) : CU(MemFree_v2)(at);
}

int suInit(void) { return misuse("the runtime's suInit was taken for the driver's"); }
int suMemcpy(void) { return misuse("the runtime's suMemcpy was taken for the driver's"); }
#else
int NAME(MemFree_v2, MemFree, , Free)(uintptr_t at) { return ON_DEVICE(CU(MemFree_v2)(at)); }

int NAME(MemFreeHost, MemFreeHost, , HostFree)(uintptr_t at)
{
    return ON_DEVICE(CU(MemFreeHost)(at));
}
#endif

int NAME(MemHostRegister_v2, MemHostRegister, RegisterHostMemory, HostRegister)(
    uintptr_t at, size_t len, unsigned flags)
{
    return ON_DEVICE(CU(MemHostRegister_v2)(at, len, flags));
}

int NAME(MemHostUnregister, MemHostUnregister, UnregisterHostMemory, HostUnregister)(uintptr_t at)
{
    return ON_DEVICE(CU(MemHostUnregister)(at));
}

/* Copies */

/* The current device's default stream. */
static Handle usual_stream(void)
{
    static __thread Handle streams[DEVICES];
    int device = 0;
    CU(CtxGetDevice)(&device);
    if (!streams[device]) CU(StreamCreateWithPriority)(&streams[device], 1, 0);
    return streams[device];
}

#ifdef HIP
int hipMemcpyAsync(uintptr_t target, uintptr_t source, size_t len, int kind, Handle stream)
{
    return kind == 4 ? ON_DEVICE(CU(MemcpyAsync)(target, source, len, stream ?: usual_stream())) : INVALID_VALUE;
}

int hipMemcpy(uintptr_t target, uintptr_t source, size_t len, int kind)
{
    return hipMemcpyAsync(target, source, len, kind, NULL);
}
#else
int SAME(MemcpyAsync)(uintptr_t target, uintptr_t source, size_t len, Handle stream)
{
    return CU(MemcpyAsync)(target, source, len, stream);
}

int SAME(Memcpy)(uintptr_t target, uintptr_t source, size_t len)
{
    return CU(MemcpyAsync)(target, source, len, usual_stream());
}
#endif

int NAME(StreamCreate, StreamCreate, StreamCreateWithFlags, StreamCreateWithFlags)(
    Handle *stream, unsigned flags)
{
    return fault("streams") ? NOT_SUPPORTED : ON_DEVICE(CU(StreamCreateWithPriority)(stream, flags, 0));
}

int SAME(StreamSynchronize)(Handle stream)
{
    return ON_DEVICE(CU(StreamSynchronize)(stream ?: usual_stream()));
}

int NAME(EventCreate, EventCreate, EventCreateWithFlags, EventCreateWithFlags)(
    Handle *event, unsigned flags)
{
    return ON_DEVICE(CU(EventCreate)(event, flags));
}

int SAME(EventRecord)(Handle event, Handle stream)
{
    return ON_DEVICE(CU(EventRecord)(event, stream));
}

int SAME(EventQuery)(Handle event)
{
    int code = ON_DEVICE(CU(EventQuery)(event));
    return code == NOT_READY && fault("not_ready") ? 66 : code;
}

/* Sharing */

int SAME(IpcGetMemHandle)(IpcHandle *handle, uintptr_t address)
{
    if (fault("long_handles")) memset(handle + 1, 1, sizeof *handle);
    return ON_DEVICE(CU(IpcGetMemHandle)(handle, address));
}

int NAME(IpcOpenMemHandle_v2, IpcOpenMemHandle, IpcOpenMemHandle, IpcOpenMemHandle)(
    uintptr_t *address, IpcHandle handle, unsigned flags)
{
    return ON_DEVICE(CU(IpcOpenMemHandle_v2)(address, handle, flags));
}

int SAME(IpcCloseMemHandle)(uintptr_t address) { return ON_DEVICE(CU(IpcCloseMemHandle)(address)); }

int SAME(MemGetHandleForAddressRange)(int *file, uintptr_t at, size_t len, int type, uint64_t flags)
{
    return ON_DEVICE(CU(MemGetHandleForAddressRange)(file, at, len, type, flags));
}
