/* The least that can stand behind `on_mpi.c`'s collectives for long messages, to show what any
 * library could gain there.
 *
 * Each byte that must cross is read once, by the kernel, straight from its owner's buffer. MPI
 * only tells the ranks where the buffers are, and when they are free. */

#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

#include <mpi.h>

#include "port.h"

static struct member {
    pid_t process;
    const uint64_t *send, *recv;
} members[MAX_RANKS];

/* Returns the number of ranks. */
static int meet(const uint64_t *send, const uint64_t *recv)
{
    struct member own = {getpid(), send, recv};
    int ranks;
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Allgather(&own, sizeof own, MPI_BYTE, members, sizeof own, MPI_BYTE, MPI_COMM_WORLD);
    return ranks;
}

static void fetch(uint64_t *to, int owner, const uint64_t *from, size_t words)
{
    struct iovec local = {to, words * sizeof *to}, remote = {(void *)from, local.iov_len};
    if (process_vm_readv(members[owner].process, &local, 1, &remote, 1, 0) != (ssize_t)local.iov_len)
        abort();
}

static void copy(uint64_t *restrict to, const uint64_t *restrict from, size_t words)
{
    for (size_t word = 0; word < words; word++)
        to[word] = from[word];
}

int MPI_Alltoall(const void *send, int count, MPI_Datatype, void *recv, int, MPI_Datatype, MPI_Comm)
{
    int ranks = meet(send, recv);
    size_t words = count;
    copy((uint64_t *)recv + rank * words, members[rank].send + rank * words, words);
    for (int step = 1; step < ranks; step++) {
        int peer = (rank + step) % ranks;
        fetch((uint64_t *)recv + peer * words, peer, members[peer].send + rank * words, words);
    }
    return MPI_Barrier(MPI_COMM_WORLD);
}

/* Each rank sums one share, and then gathers the others' sums. */
int MPI_Allreduce(const void *send, void *recv, int count, MPI_Datatype, MPI_Op, MPI_Comm)
{
    int ranks = meet(send, recv);
    size_t words = count / ranks;
    uint64_t *sum = (uint64_t *)recv + rank * words;
    uint64_t *part = (uint64_t *)recv + (rank + 1) % ranks * words;
    copy(sum, members[rank].send + rank * words, words);
    for (int step = 1; step < ranks; step++) {
        int peer = (rank + step) % ranks;
        fetch(part, peer, members[peer].send + rank * words, words);
        for (size_t word = 0; word < words; word++)
            sum[word] += part[word];
    }
    MPI_Barrier(MPI_COMM_WORLD);
    for (int step = 1; step < ranks; step++) {
        int peer = (rank + step) % ranks;
        fetch((uint64_t *)recv + peer * words, peer, members[peer].recv + peer * words, words);
    }
    return MPI_Barrier(MPI_COMM_WORLD);
}
