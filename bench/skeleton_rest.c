/* The calls of `on_ucp.c` that need no work of a skeleton. A worker's address is its rank. */

#include <ucp/api/ucp.h>

#include "port.h"

ucs_status_t ucp_worker_get_address(ucp_worker_h, ucp_address_t **address, size_t *length)
{
    *address = (ucp_address_t *)&rank;
    *length = sizeof rank;
    return UCS_OK;
}

ucs_status_t ucp_init_version(unsigned, unsigned, const ucp_params_t *, const ucp_config_t *,
                              ucp_context_h *)
{
    return UCS_OK;
}

ucs_status_t ucp_worker_create(ucp_context_h, const ucp_worker_params_t *, ucp_worker_h *)
{
    return UCS_OK;
}

ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h, const ucp_request_param_t *) { return NULL; }
void ucp_request_free(void *) {}
void ucp_worker_release_address(ucp_worker_h, ucp_address_t *) {}
void ucp_worker_destroy(ucp_worker_h) {}
void ucp_cleanup(ucp_context_h) {}
