/* The patterns on MPI. `mpirun` starts and pins the ranks, and MPI ends them all at any error. */

#include <mpi.h>

#include "port.h"

static MPI_Request requests[MAX_POSTED];
static int posted;

void join(int ranks)
{
    int started;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &started);
    if (started != ranks)
        fail("give mpirun the same number of ranks");
}

int leave(void) { return MPI_Finalize(); }

void post_send(int to, int tag, const void *buffer, size_t size)
{
    MPI_Isend(buffer, size, MPI_BYTE, to, tag, MPI_COMM_WORLD, &requests[posted++]);
}

void post_recv(int from, int tag, void *buffer, size_t size)
{
    MPI_Irecv(buffer, size, MPI_BYTE, from, tag, MPI_COMM_WORLD, &requests[posted++]);
}

void wait_all(void)
{
    MPI_Waitall(posted, requests, MPI_STATUSES_IGNORE);
    posted = 0;
}

void all_to_all(const uint64_t *send, uint64_t *recv, size_t words_each)
{
    MPI_Alltoall(send, words_each, MPI_UINT64_T, recv, words_each, MPI_UINT64_T, MPI_COMM_WORLD);
}

void sum_all(const uint64_t *send, uint64_t *recv, size_t words)
{
    MPI_Allreduce(send, recv, words, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
}
