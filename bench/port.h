/* What the patterns need of a library. `on_ucp.c` and `on_mpi.c` each supply it. */

#ifndef PORT_H
#define PORT_H

#include <stddef.h>
#include <stdint.h>

/* The most messages in one window, and the most ranks. */
enum { MAX_WINDOW = 64, MAX_RANKS = 64, MAX_POSTED = 2 * MAX_WINDOW * MAX_RANKS };

extern int rank;

/* Returns in each of `ranks` processes, every one on its own CPU. */
void join(int ranks);
/* Returns the exit status. */
int leave(void);

void post_send(int to, int tag, const void *buffer, size_t size);
void post_recv(int from, int tag, void *buffer, size_t size);
/* Waits for everything that is posted. */
void wait_all(void);

void all_to_all(const uint64_t *send, uint64_t *recv, size_t words_each);
void sum_all(const uint64_t *send, uint64_t *recv, size_t words);

_Noreturn void fail(const char *reason);

#endif
