/* A peer of a's in a process of its own, which offers a window and makes progress. */
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define TO(bytes) \
    (&(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, \
                        .address    = (const ucp_address_t *)(bytes)})

typedef struct {
    /* What the process reports. */
    char       address[4096], packed[4096];
    uint64_t   window;

    pid_t      pid;
    ucp_ep_h   ep;
    ucp_rkey_h rkey;
    int        failures;
} remote_t;

static void count_failure(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    ((remote_t *)arg)->failures++;
}

static void serve(remote_t *self, int parent)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = incoming, .length = LARGE};
    ucp_address_t *address;
    ucp_mem_h memh;
    void *packed;
    size_t length;
    open_side(&a, (ucp_worker_params_t){0});
    OK(ucp_worker_get_address(a.worker, &address, &length));
    memcpy(self->address, address, length);
    OK(ucp_mem_map(a.context, &params, &memh));
    OK(ucp_rkey_pack(a.context, memh, &packed, &length));
    memcpy(self->packed, packed, length);
    self->window = (uintptr_t)incoming;
    CHECK(write(parent, self, sizeof(*self)) == sizeof(*self));
    for (;;) {
        if (ucp_worker_progress(a.worker) == 0) {
            OK(ucp_worker_wait(a.worker));
        }
    }
}

/* Before the peer opens its context, it runs `inside`, and then this process runs `outside`. */
static remote_t *start_remote(void (*inside)(void), void (*outside)(pid_t))
{
    remote_t *peer = calloc(1, sizeof(*peer));
    int ends[2];
    char step = 0;
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    pid_t pid = fork();
    close(ends[pid != 0]);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (inside != NULL) {
            inside();
        }
        CHECK(write(ends[1], &step, 1) == 1 && read(ends[1], &step, 1) == 1);
        serve(peer, ends[1]);
    }
    CHECK(read(ends[0], &step, 1) == 1);
    if (outside != NULL) {
        outside(pid);
    }
    CHECK(write(ends[0], &step, 1) == 1 && read(ends[0], peer, sizeof(*peer)) == sizeof(*peer));
    close(ends[0]);

    ucp_ep_params_t params = *TO(peer->address);
    params.field_mask     |= UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_handler     = (ucp_err_handler_t){count_failure, peer};
    peer->pid              = pid;
    OK(ucp_ep_create(a.worker, &params, &peer->ep));
    OK(ucp_ep_rkey_unpack(peer->ep, peer->packed, &peer->rkey));
    OK(finish(ucp_get_nbx(peer->ep, incoming, 8, peer->window, peer->rkey, &plain)));
    return peer;
}

/* Returns once the signal has taken effect. */
static void signal_remote(remote_t *peer, int number)
{
    CHECK(kill(peer->pid, number) == 0);
    CHECK(waitpid(peer->pid, NULL, WUNTRACED | WCONTINUED) == peer->pid);
    peer->pid = number == SIGKILL ? 0 : peer->pid;
}

static void check_remote(remote_t *peer)
{
    refill(LARGE);
    OK(finish(ucp_put_nbx(peer->ep, outgoing, LARGE, peer->window, peer->rkey, &plain)));
    OK(finish(ucp_ep_flush_nbx(peer->ep, &plain)));
    OK(finish(ucp_get_nbx(peer->ep, incoming, LARGE, peer->window, peer->rkey, &plain)));
    CHECK(arrived(LARGE));
}

static void end_remote(remote_t *peer)
{
    ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    ucp_rkey_destroy(peer->rkey);
    OK(finish(ucp_ep_close_nbx(peer->ep, &force)));
    if (peer->pid != 0) {
        signal_remote(peer, SIGKILL);
    }
    free(peer);
}
