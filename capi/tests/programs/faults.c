/* Dead peers, floods, barred paths and the system's limits. The argument names one situation. */
#define _GNU_SOURCE
#include "pair.h"

#include "remote.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static void exchange(void)
{
    refill(LARGE);
    void *send = ucp_tag_send_nbx(a.ep, outgoing, LARGE, 1, &plain);
    OK(finish(ucp_tag_recv_nbx(b.worker, incoming, LARGE, 1, ALL_BITS, &plain)));
    OK(finish(send));
    CHECK(arrived(LARGE));
}

static int uses(ucp_ep_h ep, const char *transport)
{
    ucp_transport_entry_t entry;
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                          .transports = {&entry, 1, sizeof(entry)}};
    OK(ucp_ep_query(ep, &attr));
    return strcmp(entry.transport_name, transport) == 0;
}

/* A line of /proc/self/status, in bytes. */
static long own_status(const char *field)
{
    char text[8192] = "";
    int file        = open("/proc/self/status", O_RDONLY);
    CHECK(read(file, text, sizeof(text) - 1) > 0 && close(file) == 0);
    return atol(strstr(text, field) + strlen(field)) << 10;
}

static void count_call(void *request, ucs_status_t status, void *user_data)
{
    ((own_t *)request)->calls++;
}

static void count_read(void *request, ucs_status_t status, size_t length, void *user_data)
{
    ((own_t *)request)->calls++;
}

static void death(void)
{
    remote_t *peer = start_remote(NULL, NULL);
    ucp_request_param_t counted = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = count_call};
    ucp_request_param_t reading = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv_stream = count_read};
    size_t length;
    signal_remote(peer, SIGSTOP);
    own_t *requests[] = {
        ucp_tag_send_nbx(peer->ep, outgoing, LARGE, 1, &counted),
        ucp_tag_send_sync_nbx(peer->ep, outgoing, 8, 1, &counted),
        ucp_am_send_nbx(peer->ep, 1, NULL, 0, outgoing, LARGE, &counted),
        ucp_stream_recv_nbx(peer->ep, incoming, 8, &length, &reading),
        ucp_get_nbx(peer->ep, incoming + 8, 8, peer->window, peer->rkey, &counted),
        ucp_ep_flush_nbx(peer->ep, &counted),
    };
    settle();
    CHECK(peer->failures == 0);
    signal_remote(peer, SIGKILL);
    UNTIL(peer->failures);
    settle();
    for (size_t i = 0; i < COUNT(requests); i++) {
        CHECK(UCS_PTR_IS_PTR(requests[i]) && requests[i]->calls == 1);
        EXPECT(finish(requests[i]), UCS_ERR_CONNECTION_RESET);
    }
    CHECK(peer->failures == 1);
    EXPECT(finish(ucp_tag_send_nbx(peer->ep, outgoing, 8, 1, &plain)), UCS_ERR_CONNECTION_RESET);
    end_remote(peer);
}

static void restart(void)
{
    remote_t *old = start_remote(NULL, NULL);
    signal_remote(old, SIGKILL);
    remote_t *new = start_remote(NULL, NULL);
    ucp_rkey_h rkey;
    ucp_ep_h ep;
    ucs_status_t status = ucp_ep_create(a.worker, TO(old->address), &ep);
    if (status == UCS_OK) {
        status = finish(ucp_tag_send_sync_nbx(ep, outgoing, 8, 1, &plain));
    }
    EXPECT(status, UCS_ERR_UNREACHABLE);
    EXPECT(ucp_ep_rkey_unpack(new->ep, old->packed, &rkey), UCS_ERR_INVALID_PARAM);
    EXPECT(finish(ucp_put_nbx(new->ep, outgoing, 8, old->window, old->rkey, &plain)), UCS_ERR_INVALID_PARAM);
    check_remote(new);
    end_remote(old);
    end_remote(new);
}

/* Needs UCX_MAX_UNEXPECTED=4m. */
static void flood(void)
{
    enum { MESSAGES = 50000, LENGTH = 4000 };
    static void *sends[MESSAGES];
    ucp_tag_recv_info_t info;
    refill(LARGE);
    long before = own_status("RssAnon:");
    for (int i = 0; i < MESSAGES; i++) {
        sends[i] = ucp_tag_send_nbx(a.ep, outgoing + i, LENGTH, i, &plain);
        progress();
    }
    UNTIL(ucp_tag_probe_nb(b.worker, MESSAGES - 1, ALL_BITS, 0, &info));
    /* That allows for the requests at one end, and the headers at the other. */
    CHECK(own_status("RssAnon:") - before < MESSAGES * LENGTH / 2);
    for (int turn = 0; turn < MESSAGES; turn++) {
        int i = (turn + MESSAGES - 1) % MESSAGES;
        OK(finish(ucp_tag_recv_nbx(b.worker, incoming, LENGTH, i, turn == 0 ? ALL_BITS : 0, &plain)));
        CHECK(memcmp(incoming, outgoing + i, LENGTH) == 0);
        OK(finish(sends[i]));
    }
}

/* Does what a container's sandbox does. */
static void denial(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    exchange();
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(rules), rules}) == 0);
    exchange();
}

static char *address_of(ucp_worker_h worker, size_t *length)
{
    ucp_address_t *address;
    OK(ucp_worker_get_address(worker, &address, length));
    return (char *)address;
}

static side_t side_with(const char *name, const char *value)
{
    side_t side;
    setenv(name, value, 1);
    open_side(&side, (ucp_worker_params_t){0});
    unsetenv(name);
    return side;
}

static void close_side(side_t side)
{
    ucp_worker_destroy(side.worker);
    ucp_cleanup(side.context);
}

static void detour(void)
{
    size_t length;
    ucp_ep_h ep;
    char *address = address_of(b.worker, &length);
    /* Moves `shm` to another network namespace: past the name, length, version and host. */
    ((char *)memmem(address, length, "\3shm", 4))[4 + 1 + 1 + 16] ^= 1;
    for (int round = 0; round < 3; round++) {
        OK(ucp_ep_create(a.worker, TO(address), &ep));
        CHECK(uses(ep, "tcp"));
    }
    side_t strict = side_with("UCX_FALLBACK", "error");
    EXPECT(ucp_ep_create(strict.worker, TO(address), &ep), UCS_ERR_UNREACHABLE);
    close_side(strict);
    ucp_worker_release_address(b.worker, (ucp_address_t *)address);
}

static void mismatch(void)
{
    size_t length;
    ucp_ep_h ep;
    side_t recluse = side_with("UCX_TLS", "self");
    char *address  = address_of(recluse.worker, &length);
    EXPECT(ucp_ep_create(a.worker, TO(address), &ep), UCS_ERR_UNREACHABLE);
    address[3] = 99;
    EXPECT(ucp_ep_create(a.worker, TO(address), &ep), UCS_ERR_UNSUPPORTED);
    ucp_worker_release_address(recluse.worker, (ucp_address_t *)address);
    close_side(recluse);
}

static void forking(void)
{
    ucp_tag_recv_info_t info;
    int status;
    refill(LARGE);
    void *send = ucp_tag_send_nbx(a.ep, outgoing, LARGE, 2, &plain);
    UNTIL(ucp_tag_probe_nb(b.worker, 2, ALL_BITS, 0, &info));
    pid_t child = fork();
    if (child == 0) {
        close_side(a);
        close_side(b);
        open_pair();
        exchange();
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(finish(ucp_tag_recv_nbx(b.worker, incoming, LARGE, 2, ALL_BITS, &plain)));
    OK(finish(send));
    CHECK(arrived(LARGE));
}

/* The signal handlers and mask, and where the memory functions are and how they start. */
typedef struct {
    void     *handlers[NSIG];
    sigset_t mask;
    char     code[7][16];
} habits_t;

static habits_t at_start;

static void observe(habits_t *habits)
{
    const char *names[] = {"mmap", "munmap", "mremap", "madvise", "brk", "malloc", "free"};
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        habits->handlers[number] = action.sa_handler;
    }
    sigprocmask(SIG_BLOCK, NULL, &habits->mask);
    for (size_t i = 0; i < COUNT(names); i++) {
        Dl_info place;
        void *function = dlsym(RTLD_DEFAULT, names[i]);
        CHECK(dladdr(function, &place) && !strstr(place.dli_fname, "libucp"));
        memcpy(habits->code[i], function, sizeof(habits->code[i]));
    }
}

static void habits(void)
{
    static habits_t now;
    exchange();
    close_window(open_window((ucp_mem_map_params_t){.address = incoming, .length = LARGE}));
    observe(&now);
    CHECK(memcmp(&now, &at_start, sizeof(now)) == 0);
}

static rlim_t limit(int resource, rlim_t value)
{
    struct rlimit limits;
    CHECK(getrlimit(resource, &limits) == 0);
    rlim_t before   = limits.rlim_cur;
    limits.rlim_cur = value;
    CHECK(setrlimit(resource, &limits) == 0);
    return before;
}

static void scarcity(void)
{
    size_t length;
    ucp_worker_h worker;
    ucp_mem_h memh;
    ucp_ep_h ep;
    char *address = address_of(b.worker, &length);
    ucp_mem_map_params_t huge = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                 .length = 1 << 30, .flags = UCP_MEM_MAP_ALLOCATE};
    exchange();
    rlim_t before = limit(RLIMIT_NOFILE, 3);
    CHECK(ucp_worker_create(a.context, &(ucp_worker_params_t){0}, &worker) < 0);
    CHECK(ucp_ep_create(a.worker, TO(address), &ep) < 0);
    CHECK(ucp_mem_map(a.context, &huge, &memh) < 0);
    exchange();
    limit(RLIMIT_NOFILE, before);

    before = limit(RLIMIT_AS, own_status("VmSize:") + (256 << 20));
    EXPECT(ucp_mem_map(a.context, &huge, &memh), UCS_ERR_NO_MEMORY);
    exchange();
    limit(RLIMIT_AS, before);
    OK(ucp_ep_create(a.worker, TO(address), &ep));
    OK(finish(ucp_ep_flush_nbx(ep, &plain)));
    ucp_worker_release_address(b.worker, (ucp_address_t *)address);
}

static void enter_container(void)
{
    CHECK(unshare(CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWNS | CLONE_NEWPID) == 0);
    CHECK(mount("full", "/dev/shm", "tmpfs", 0, "size=4k") == 0);
    CHECK(write(creat("/dev/shm/filler", 0600), outgoing, 4096) == 4096);
    if (fork() > 0) {
        _exit(wait(NULL));
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

/* Needs a user namespace, and UCX_SHM_SOCKET_DIR. */
static void container(void)
{
    remote_t *peer = start_remote(enter_container, NULL);
    CHECK(uses(peer->ep, "shm"));
    check_remote(peer);
    end_remote(peer);
}

static void enter_host(void)
{
    CHECK(unshare(CLONE_NEWNET) == 0);
    setenv("UCX_NET_DEVICES", "all", 1);
}

static void shell(const char *format, pid_t there)
{
    char command[1000];
    snprintf(command, sizeof(command), format, there);
    CHECK(system(command) == 0);
}

/* Both hosts get one address that they share, one that leads nowhere, and one that works. */
static void lay_cables(pid_t there)
{
    shell("set -e; pid=%d; ip link add wire type veth peer name wire netns $pid\n"
          "for host in 1 2; do\n"
          "  on() { if [ $host = 1 ]; then \"$@\"; else nsenter --target $pid --net \"$@\"; fi; }\n"
          "  on ip link add dead type veth peer name double\n"
          "  on ip address add 10.0.0.1/24 dev double; on ip address add 10.0.1.$host/24 dev dead\n"
          "  on ip address add 10.0.2.$host/24 dev wire\n"
          "  for device in lo dead double wire; do on ip link set $device up; done\n"
          "done\n"
          "for host in 1 2; do for device in dead double wire; do\n"
          "  until on ip link show $device | grep -q 'state UP'; do sleep 0.05; done\n"
          "done; done", there);
    setenv("UCX_NET_DEVICES", "all", 1);
    close_pair();
    open_pair();
}

/* Needs user and network namespaces, and UCX_TCP_USER_TIMEOUT=2s. */
static void hosts(void)
{
    remote_t *peer = start_remote(enter_host, lay_cables);
    check_remote(peer);

    signal_remote(peer, SIGSTOP);
    void *get = ucp_get_nbx(peer->ep, incoming, LARGE, peer->window, peer->rkey, &plain);
    for (int round = 0; round < 400; round++) {
        usleep(10000);
        progress();
    }
    signal_remote(peer, SIGCONT);
    OK(finish(get));

    shell("nsenter --target %d --net ip address flush dev wire", peer->pid);
    EXPECT(finish(ucp_tag_send_sync_nbx(peer->ep, outgoing, 8, 1, &plain)), UCS_ERR_ENDPOINT_TIMEOUT);
    end_remote(peer);
}

int main(int argc, char **argv)
{
#define SITUATION(name) {#name, name}
    const struct {
        const char *name;
        void (*run)(void);
    } all[] = {SITUATION(death),   SITUATION(restart),  SITUATION(flood),     SITUATION(denial),
               SITUATION(detour),  SITUATION(mismatch), SITUATION(forking),   SITUATION(habits),
               SITUATION(scarcity), SITUATION(container), SITUATION(hosts)};
    size_t i = 0;
    while (strcmp(all[i].name, argv[1]) != 0) {
        CHECK(++i < COUNT(all));
    }
    observe(&at_start);
    open_pair();
    all[i].run();
    /* Whatever has happened, other peers are undisturbed. */
    exchange();
    return close_pair();
}
