/* Times traffic as MPI programs make it: fresh data, in distinct buffers, posted in windows.
 *
 * Each round writes every buffer, meets at a barrier, moves one window, and checks every word that
 * arrived. Only the moving is timed, by rank 0, which prints the microseconds for each message. */

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "port.h"

enum { DATA, BARRIER };
/* Large messages get a smaller window, so that a rank's buffers stay near this size. */
static const size_t WINDOW_BYTES = 64 << 20;
/* A busy sender computes for as long as its window would take at this many bytes a second. */
static const double COMPUTE_RATE = 5e9;

int rank;
static int ranks, window;
static size_t size, words;
static uint64_t *outgoing, *incoming, round_number;

_Noreturn void fail(const char *reason)
{
    fprintf(stderr, "rank %d: %s\n", rank, reason);
    exit(1);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* The first word of a rank's buffer in this round. The words after it count up. */
static uint64_t stamp(int from, int buffer)
{
    return ((round_number * MAX_RANKS + from) * MAX_POSTED + buffer + 1) * 0x9e3779b97f4a7c15;
}

static uint64_t *out(int buffer) { return outgoing + buffer * words; }
static uint64_t *in(int buffer) { return incoming + buffer * words; }

static void expect(int buffer, uint64_t first, uint64_t step)
{
    uint64_t wrong = 0;
    const uint64_t *found = in(buffer);
    for (size_t word = 0; word < words; word++)
        wrong |= found[word] ^ (first + word * step);
    if (wrong)
        fail("wrong data");
}

static void barrier(void)
{
    for (int release = 0; release < 2; release++) {
        for (int peer = 0; peer < ranks; peer++) {
            if ((rank == 0) == (peer == 0))
                continue;
            if ((rank == 0) == release)
                post_send(peer, BARRIER, NULL, 0);
            else
                post_recv(peer, BARRIER, NULL, 0);
        }
        wait_all();
    }
}

static void ping_pong(void)
{
    for (int i = 0; i < window; i++) {
        for (int turn = 0; turn < 2; turn++) {
            if (turn == rank)
                post_send(!rank, DATA, out(i), size);
            else
                post_recv(!rank, DATA, in(i), size);
            wait_all();
        }
    }
}

static void exchange(void)
{
    for (int i = 0; i < window; i++)
        post_recv(!rank, DATA, in(i), size);
    for (int i = 0; i < window; i++)
        post_send(!rank, DATA, out(i), size);
    wait_all();
}

static void check_pair(void)
{
    for (int i = 0; i < window; i++)
        expect(i, stamp(!rank, i), 1);
}

static void post_towards_rank_0(void)
{
    for (int i = 0; i < window; i++) {
        if (rank != 0)
            post_send(0, DATA, out(i), size);
        for (int from = 1; rank == 0 && from < ranks; from++)
            post_recv(from, DATA, in(from * window + i), size);
    }
}

static void stream(void)
{
    post_towards_rank_0();
    wait_all();
}

static void stream_and_compute(void)
{
    post_towards_rank_0();
    for (double end = now() + size * window / COMPUTE_RATE; rank != 0 && now() < end;)
        ;
    wait_all();
    /* What the sender spends on copying counts too. */
    barrier();
}

static void check_stream(void)
{
    for (int buffer = window; rank == 0 && buffer < ranks * window; buffer++)
        expect(buffer, stamp(buffer / window, buffer % window), 1);
}

static void transpose(void)
{
    for (int i = 0; i < window; i++)
        all_to_all(out(i * ranks), in(i * ranks), words);
}

static void check_transpose(void)
{
    for (int buffer = 0; buffer < ranks * window; buffer++)
        expect(buffer, stamp(buffer % ranks, buffer - buffer % ranks + rank), 1);
}

static void reduce(void)
{
    for (int i = 0; i < window; i++)
        sum_all(out(i), in(i), words);
}

static void check_sums(void)
{
    for (int i = 0; i < window; i++) {
        uint64_t sum = 0;
        for (int from = 0; from < ranks; from++)
            sum += stamp(from, i);
        expect(i, sum, ranks);
    }
}

static const struct pattern {
    const char *name;
    void (*move)(void), (*check)(void);
} PATTERNS[] = {
    {"latency", ping_pong, check_pair},
    {"both", exchange, check_pair},
    {"stream", stream, check_stream},
    {"busy", stream_and_compute, check_stream},
    {"alltoall", transpose, check_transpose},
    {"allreduce", reduce, check_sums},
};

/* The messages, or the collective calls, in one round. */
static int messages(const struct pattern *pattern)
{
    if (pattern->check == check_stream)
        return window * (ranks - 1);
    return pattern->move == ping_pong ? 2 * window : window;
}

static double run(const struct pattern *pattern, int buffers, long rounds)
{
    double seconds = 0;
    for (long done = 0; done < rounds; done++, round_number++) {
        for (int buffer = 0; buffer < buffers; buffer++) {
            uint64_t *fresh = out(buffer), first = stamp(rank, buffer);
            for (size_t word = 0; word < words; word++)
                fresh[word] = first + word;
        }
        barrier();
        double start = now();
        pattern->move();
        seconds += now() - start;
        pattern->check();
    }
    return seconds;
}

int main(int argc, char **argv)
{
    const struct pattern *pattern = NULL;
    for (size_t i = 0; argc == 5 && i < sizeof PATTERNS / sizeof *PATTERNS; i++)
        if (strcmp(argv[1], PATTERNS[i].name) == 0)
            pattern = &PATTERNS[i];
    if (!pattern)
        fail("usage: latency|both|stream|busy|alltoall|allreduce RANKS BYTES ROUNDS");
    long rounds = atol(argv[4]);
    ranks = atoi(argv[2]);
    size = atol(argv[3]);
    words = size / sizeof *outgoing;
    if (ranks < 2 || ranks > (pattern->check == check_pair ? 2 : MAX_RANKS))
        fail("latency and both take 2 ranks, and the other patterns 2 to 64");
    if (words == 0 || size % sizeof *outgoing || size > 1 << 30 || rounds < 1)
        fail("give a size that is a multiple of 8, up to 1 GiB, and at least one round");

    size_t fitting = WINDOW_BYTES / size / (ranks - 1);
    window = fitting > MAX_WINDOW ? MAX_WINDOW : fitting ? fitting : 1;
    int buffers = pattern->move == transpose ? window * ranks : window;
    join(ranks);
    if (posix_memalign((void **)&outgoing, 4096, size * buffers) ||
        posix_memalign((void **)&incoming, 4096, size * window * ranks))
        fail("out of memory");

    run(pattern, buffers, rounds / 10 + 2);
    double start = now(), seconds = run(pattern, buffers, rounds), whole = now() - start;
    barrier();
    /* The second figure, seconds for a whole round, lets the caller choose ROUNDS. */
    if (rank == 0)
        printf("%g %g\n", seconds * 1e6 / rounds / messages(pattern), whole / rounds);
    return leave();
}
