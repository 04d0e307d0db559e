/*
 * The C interface of Ferrux: UCX 1.22's UCP calls, with the same names, values and layouts.
 * Link with -lucp, or use `pkg-config ucx`.
 *
 * Rules for every call:
 *
 * - A structure that starts with a mask is read and written only in the fields that the mask
 *   names. The others need not be initialized.
 * - Handles must be live, and pointers valid. A pointer may be NULL only where its comment says so.
 * - An operation's buffer, and any list or datatype that describes it, must stay valid and be left
 *   alone until the operation completes.
 * - A context may be shared between threads. A worker, with its endpoints, listeners and requests,
 *   serves one thread at a time unless it was made with UCS_THREAD_MODE_MULTI.
 * - Callbacks may call the library, except those of a generic datatype. They must not destroy
 *   their worker, throw or jump out.
 */
#ifndef FERRUX_UCP_H
#define FERRUX_UCP_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#include <ferrux/base.h>
#include <ferrux/context.h>
#include <ferrux/worker.h>
#include <ferrux/request.h>
#include <ferrux/endpoint.h>
#include <ferrux/messages.h>
#include <ferrux/memory.h>
#include <ferrux/deprecated.h>
#include <ferrux/device.h>

#ifdef __cplusplus
}
#endif

#endif
