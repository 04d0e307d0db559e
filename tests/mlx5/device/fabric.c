/* The cards' thread, and the sockets between hosts. A host's LID names its abstract socket. */
#include "device.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { LAST_LID = 0xbfff, MAX_WIRES = 512 };

/* One direction between two hosts: outgoing if it has a `host`. */
typedef struct { int fd; uint16_t host; Packets queue; Packet head, *partial; size_t done; } Wire;

uint16_t this_host;
static pid_t owner;
static int listener, wire_count;
static Wire wires[MAX_WIRES];
static Packets arrived;

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

Packet *new_packet(uint32_t size)
{
    Packet *packet = calloc(1, sizeof *packet + size);
    packet->size = size;
    return packet;
}

void push(Packets *queue, Packet *packet)
{
    packet->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = packet;
    queue->last = packet;
}

Packet *pop(Packets *queue)
{
    Packet *packet = queue->first;
    if (packet) queue->first = packet->next;
    return packet;
}

/* Binds or connects a new socket to the name of `host`. */
static int open_socket(uint16_t host, __typeof__(bind) *attach)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "ferrux-mlx5-stand-in-%u-%u", getuid(), host);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && attach(fd, (struct sockaddr *)&name, sizeof name)) return close(fd), -1;
    return fd;
}

static Wire *add_wire(int fd, uint16_t host)
{
    if (wire_count == MAX_WIRES) FATAL("too many hosts");
    wires[wire_count] = (Wire){.fd = fd, .host = host};
    return &wires[wire_count++];
}

/* Nothing arrives on an outgoing wire but its end. */
static bool is_open(Wire *wire) { return read(wire->fd, &(char){0}, 1) < 0 && errno == EAGAIN; }

/* These two return whether the wire is still there. */
static bool write_wire(Wire *wire)
{
    for (Packet *packet; (packet = wire->queue.first);) {
        size_t len = sizeof *packet + packet->size;
        ssize_t sent = send(wire->fd, (char *)packet + wire->done, len - wire->done, MSG_NOSIGNAL);
        if (sent < 0) return errno == EAGAIN;
        if ((wire->done += sent) == len) free(pop(&wire->queue)), wire->done = 0;
    }
    return true;
}

static bool read_wire(Wire *wire)
{
    for (;;) {
        Packet *packet = wire->partial ?: &wire->head;
        size_t len = sizeof *packet + (wire->partial ? packet->size : 0);
        if (wire->done < len) {
            ssize_t got = read(wire->fd, (char *)packet + wire->done, len - wire->done);
            if (got <= 0) return got && errno == EAGAIN;
            wire->done += got;
        } else if (wire->partial) {
            push(&arrived, packet);
            wire->partial = NULL, wire->done = 0;
        } else {
            wire->partial = memcpy(new_packet(packet->size), packet, sizeof *packet);
        }
    }
}

void transmit(Packet *packet)
{
    uint16_t host = packet->to.host;
    if (host == this_host) return push(&arrived, packet);
    Wire *wire = wires;
    while (wire < wires + wire_count && (!host || wire->host != host)) wire++;
    if (wire == wires + wire_count) {
        int fd = host ? open_socket(host, connect) : -1;
        /* Nobody answers a packet to no queue pair either. */
        if (fd < 0) return packet->to_qp = 0, push(&arrived, packet);
        wire = add_wire(fd, host);
    }
    push(&wire->queue, packet);
    if (wire->queue.first == packet) write_wire(wire);
}

bool deliver(void)
{
    bool worked = arrived.first;
    for (Packet *packet; (packet = pop(&arrived));) (packet->reply ? take_reply : take_request)(packet);
    return worked;
}

static void drop_wire(Wire *wire)
{
    close(wire->fd);
    free(wire->partial);
    while (wire->queue.first) free(pop(&wire->queue));
    *wire = wires[--wire_count];
}

static bool serve_wires(void)
{
    /* A host is lost only after all that it had sent is delivered, so look for losses first. */
    uint16_t lost[MAX_WIRES];
    int losses = 0;
    for (int i = wire_count; i--;) {
        Wire *wire = &wires[i];
        if (wire->host && !(is_open(wire) && write_wire(wire))) lost[losses++] = wire->host, drop_wire(wire);
    }
    for (int fd; (fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0;) {
        struct ucred peer;
        socklen_t len = sizeof peer;
        if (!getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &len) && peer.uid == getuid()) add_wire(fd, 0);
        else close(fd);
    }
    for (int i = wire_count; i--;)
        if (!wires[i].host && !read_wire(&wires[i])) drop_wire(&wires[i]);
    bool worked = deliver();
    while (losses) lose_host(lost[--losses]);
    return worked;
}

static bool serve_queues(void)
{
    bool worked = false;
    for (Qp *qp = qps; qp; qp = qp->next) worked |= run_requests(qp) | run_responses(qp);
    for (Cq *cq = cqs; cq; cq = cq->next) watch_arming(cq);
    return deliver() || worked;
}

static void *run_cards(void *unused)
{
    struct pollfd fds[MAX_WIRES + 1];
    double active = now();
    prctl(PR_SET_TIMERSLACK, 1000);
    for (bool ready = true;;) {
        int count = 0;
        {
            LOCKED;
            if ((ready && serve_wires()) | serve_queues()) active = now();
            fds[count++] = (struct pollfd){listener, POLLIN, 0};
            for (Wire *wire = wires; wire < wires + wire_count; wire++)
                fds[count++] = (struct pollfd){wire->fd, POLLIN | (wire->queue.first ? POLLOUT : 0), 0};
        }
        /* A store to a doorbell wakes nobody, so look often while there is traffic. */
        double pause = 20e-6 + (now() - active) / 4;
        ready = ppoll(fds, count, &(struct timespec){0, pause < 2e-3 ? pause * 1e9 : 2e6}, NULL) > 0;
    }
    return unused;
}

/* A card sends what was posted within microseconds, long before the process is gone. */
__attribute__((destructor)) static void leave_fabric(void)
{
    if (owner != getpid()) return;
    LOCKED;
    serve_queues();
    double start = now();
    for (int i = 0; i < wire_count; i++)
        while (write_wire(&wires[i]) && wires[i].queue.first && now() - start < 1) usleep(100);
}

bool join_fabric(void)
{
    if (this_host) return true;
    for (int i = 0; i < 1000 && !this_host; i++) {
        uint16_t host = (getpid() + i) % LAST_LID + 1;
        if ((listener = open_socket(host, bind)) >= 0) this_host = host;
    }
    if (!this_host || listen(listener, MAX_WIRES)) return false;
    owner = getpid();
    sigset_t all, old;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    errno = pthread_create(&thread, NULL, run_cards, NULL);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    return !errno;
}
