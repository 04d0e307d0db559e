/* Listeners: accepting, rejecting, and learning that the peer has gone. */
#include "pair.h"

#include <netinet/in.h>

static ucp_conn_request_h waiting;
static ucp_ep_h accepted;
static struct sockaddr_in server = {.sin_family = AF_INET};

static void on_request(ucp_conn_request_h request, void *arg)
{
    CHECK(arg == &b);
    waiting = request;
}

static void on_accept(ucp_ep_h ep, void *arg)
{
    accepted = ep;
}

static void on_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    CHECK(*(ucs_status_t *)arg == UCS_OK);
    *(ucs_status_t *)arg = status;
}

static ucp_ep_h create(ucp_worker_h worker, ucp_ep_params_t params, ucs_status_t *failure)
{
    ucp_ep_h ep;
    *failure = UCS_OK;
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    params.err_mode    = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){on_error, failure};
    OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

static ucp_ep_h dial(ucs_status_t *failure)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
        .flags      = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
        .sockaddr   = {(struct sockaddr *)&server, sizeof(server)}};
    waiting = NULL;
    return create(a.worker, params, failure);
}

static ucp_listener_h listen_with(ucp_listener_params_t params)
{
    ucp_listener_h listener, second;
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    server.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    server.sin_port        = 0;
    params.field_mask     |= UCP_LISTENER_PARAM_FIELD_SOCK_ADDR;
    params.sockaddr        = (ucs_sock_addr_t){(struct sockaddr *)&server, sizeof(server)};
    OK(ucp_listener_create(b.worker, &params, &listener));
    OK(ucp_listener_query(listener, &attr));
    server.sin_port = ((struct sockaddr_in *)&attr.sockaddr)->sin_port;
    EXPECT(ucp_listener_create(a.worker, &params, &second), UCS_ERR_BUSY);
    return listener;
}

static void force_close(ucp_ep_h ep)
{
    ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    OK(finish(ucp_ep_close_nbx(ep, &force)));
}

/* A client talks and then leaves, with the given flags. */
static void session(uint32_t close_flags)
{
    ucs_status_t client_failure, server_failure;
    ucp_ep_h client = dial(&client_failure);
    refill(LARGE);
    void *send = ucp_tag_send_nbx(client, outgoing, LARGE, 3, &plain);
    UNTIL(waiting);

    ucp_conn_request_attr_t who = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID |
                                                 UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
    OK(ucp_conn_request_query(waiting, &who));
    CHECK(who.client_id == 42 && who.client_address.ss_family == AF_INET);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = waiting};
    ucp_ep_h served = create(b.worker, params, &server_failure);
    OK(finish(ucp_tag_recv_nbx(b.worker, incoming, LARGE, 3, ALL_BITS, &plain)));
    OK(finish(send));
    CHECK(arrived(LARGE));

    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    OK(ucp_ep_query(client, &attr));
    CHECK(memcmp(&attr.remote_sockaddr, &server, 8) == 0);
    CHECK(memcmp(&attr.local_sockaddr, &who.client_address, 8) == 0);

    size_t length;
    ucp_request_param_t how = with_flags(close_flags);
    void *receive = ucp_stream_recv_nbx(served, incoming, 8, &length, &plain);
    void *closing = ucp_ep_close_nbx(client, &how);
    UNTIL(server_failure != UCS_OK);
    EXPECT(server_failure, UCS_ERR_CONNECTION_RESET);
    force_close(served);
    EXPECT(finish(receive), UCS_ERR_CONNECTION_RESET);
    EXPECT(finish(closing), UCS_OK);
    CHECK(client_failure == UCS_OK);
}

int main(void)
{
    ucs_status_t failure;
    /* Or UCX would refuse shared memory to endpoints with error handling. */
    setenv("UCX_MM_ERROR_HANDLING", "y", 1);
    open_pair_with((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID, .client_id = 42});
    ucp_listener_h listener = listen_with((ucp_listener_params_t){
        .field_mask = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, .conn_handler = {on_request, &b}});
    session(0);
    session(UCP_EP_CLOSE_FLAG_FORCE);

    ucp_ep_h client = dial(&failure);
    UNTIL(waiting);
    OK(ucp_listener_reject(listener, waiting));
    UNTIL(failure != UCS_OK);
    EXPECT(failure, UCS_ERR_REJECTED);
    force_close(client);
    ucp_listener_destroy(listener);

    listener = listen_with((ucp_listener_params_t){
        .field_mask = UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER, .accept_handler = {on_accept}});
    client = dial(&failure);
    UNTIL(accepted);
    refill(8);
    OK(finish(ucp_tag_send_nbx(accepted, outgoing, 8, 4, &plain)));
    OK(finish(ucp_tag_recv_nbx(a.worker, incoming, 8, 4, ALL_BITS, &plain)));
    CHECK(arrived(8));
    void *closing = ucp_disconnect_nb(accepted);
    UNTIL(failure != UCS_OK);
    force_close(client);
    OK(finish(closing));
    ucp_listener_destroy(listener);
    return close_pair();
}
