/* Prints its process id, and then everything that the library says of itself. */
#include "pair.h"

#include <unistd.h>

int main(void)
{
    printf("%d\n", getpid());
    open_pair();
    printf("# %s\n", ferrux_version());
    ucp_context_print_info(a.context, stdout);
    ucp_worker_print_info(a.worker, stdout);
    ucp_ep_print_info(a.ep, stdout);
    ucp_mem_print_info("1M,host", a.context, stdout);
    return 0;
}
