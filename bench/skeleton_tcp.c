/* The least that can stand behind `on_ucp.c`'s calls on TCP: a ping-pong, with no header.
 *
 * A send is one system call, and a receive spins on another. It must be preloaded, so that the two
 * ranks inherit its connection. */

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>

#include <ucp/api/ucp.h>

#include "port.h"

static int ends[2];
static uint64_t nothing;
static struct {
    ucs_status_t status;
    char *next;
    size_t left;
} receive;

__attribute__((constructor)) static void connect_ends(void)
{
    struct sockaddr_in place = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *name = (struct sockaddr *)&place;
    socklen_t length = sizeof place;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    for (int *each = (int[]){listener, ends[0], -1}; *each >= 0; each++) {
        setsockopt(*each, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        setsockopt(*each, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof "reno");
    }
    if (bind(listener, name, length) || listen(listener, 1) || getsockname(listener, name, &length) ||
        connect(ends[0], name, length) || (ends[1] = accept(listener, NULL, NULL)) < 0)
        abort();
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h, const void *buffer, size_t size, ucp_tag_t,
                                  const ucp_request_param_t *)
{
    ssize_t length = size ? size : sizeof nothing;
    if (send(ends[rank], size ? buffer : &nothing, length, 0) != length)
        abort();
    return NULL;
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h, void *buffer, size_t size, ucp_tag_t, ucp_tag_t,
                                  const ucp_request_param_t *)
{
    receive.status = UCS_INPROGRESS;
    receive.next = size ? buffer : &nothing;
    receive.left = size ? size : sizeof nothing;
    return &receive;
}

unsigned ucp_worker_progress(ucp_worker_h)
{
    ssize_t count = receive.left ? recv(ends[rank], receive.next, receive.left, MSG_DONTWAIT) : 0;
    if (count <= 0)
        return 0;
    receive.next += count;
    receive.left -= count;
    if (receive.left == 0)
        receive.status = UCS_OK;
    return 1;
}

ucs_status_t ucp_request_check_status(void *) { return receive.status; }

ucs_status_t ucp_ep_create(ucp_worker_h, const ucp_ep_params_t *, ucp_ep_h *) { return UCS_OK; }
