/* UCX programs include this name. Ferrux declares everything in one place. */
#include <ucp/api/ucp.h>
