/* Versions, settings, queries and sleeping. */
#include "pair.h"

#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

static void versions(void)
{
    unsigned major, minor, patch;
    ucp_lib_attr_t attr = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    ucp_get_version(&major, &minor, &patch);
    CHECK(major == 1 && minor == 22 && strncmp(ucp_get_version_string(), "1.22.", 5) == 0);
    OK(ucp_lib_query(&attr));
    CHECK(attr.max_thread_level == UCS_THREAD_MODE_MULTI);
    for (int code = UCS_INPROGRESS; code >= UCS_ERR_CONNECTION_RESET; code--) {
        puts(ucs_status_string(code));
    }
    puts(ucs_status_string(UCS_ERR_ENDPOINT_TIMEOUT));
}

static void settings(void)
{
    /* What NIXL and UCXX set. */
    const char *keys[][2] = {{"RNDV_THRESH", "inf"}, {"MAX_RMA_RAILS", "2"},
                             {"ADDRESS_VERSION", "v2"}, {"MEMTYPE_CACHE", "n"},
                             {"PROTO_ENABLE", "y"}, {"RNDV_FRAG_MEM_TYPES", "host"}};
    ucp_config_t *config;
    char *text;
    size_t length;

    setenv("MINE_UCX_TLS", "self", 1);
    OK(ucp_config_read("MINE", "/no/such/file", &config));
    unsetenv("MINE_UCX_TLS");
    for (size_t i = 0; i < COUNT(keys); i++) {
        EXPECT(ucp_config_modify(config, keys[i][0], keys[i][1]), UCS_OK);
    }
    EXPECT(ucp_config_modify(config, "RNDV_THRESH", "abc"), UCS_ERR_INVALID_PARAM);
    EXPECT(ucp_config_modify(config, "NO_SUCH_KEY", "1"), UCS_ERR_INVALID_PARAM);

    FILE *stream = open_memstream(&text, &length);
    fputc('\n', stream);
    ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG);
    fclose(stream);
    CHECK(strstr(text, "\nUCX_TLS=self\n") && strstr(text, "\nUCX_MAX_RMA_RAILS=2\n"));
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
        CHECK(strchr(line, '=') != NULL);
    }
    free(text);
    ucp_config_release(config);
}

/* Open MPI scans for these lines, 127 bytes at a time. */
static void resources(void)
{
    char line[128], transport[64], device[64];
    int found = 0;
    FILE *stream = tmpfile();
    ucp_context_print_info(a.context, stream);
    rewind(stream);
    while (fgets(line, sizeof(line), stream)) {
        if (sscanf(line, "# resource %*d : md %*d dev %*d flags -- %63[^/ \n\r]/%63[^/ \n\r]",
                   transport, device) == 2) {
            found |= !strcmp(transport, "self") || (!strcmp(transport, "tcp") && !strcmp(device, "lo"));
        }
    }
    fclose(stream);
    CHECK(found);
}

static uint64_t uid(ucp_worker_h worker, uint32_t flags)
{
    ucp_worker_attr_t attr = {
        .field_mask    = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
        .address_flags = flags};
    ucp_worker_address_attr_t address = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
    OK(ucp_worker_query(worker, &attr));
    CHECK(attr.address_length > 0 && attr.address_length <= 4096);
    OK(ucp_worker_address_query(attr.address, &address));
    ucp_worker_release_address(worker, attr.address);
    return address.worker_uid;
}

static void queries(void)
{
    ucp_context_attr_t context = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES, .request_size = 77};
    OK(ucp_context_query(a.context, &context));
    CHECK(context.memory_types & UCS_BIT(UCS_MEMORY_TYPE_HOST));
    CHECK(context.request_size == 77);

    ucp_worker_attr_t worker = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE |
                                              UCP_WORKER_ATTR_FIELD_NAME |
                                              UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(a.worker, &worker));
    CHECK(worker.max_am_header >= 1024 && !strcmp(worker.name, "named"));
    CHECK(worker.thread_mode == UCS_THREAD_MODE_SERIALIZED);
    CHECK(uid(a.worker, 0) != uid(b.worker, 0));
    CHECK(uid(a.worker, 0) == uid(a.worker, UCP_WORKER_ADDRESS_FLAG_NET_ONLY));

    /* Entries as short as an older program's. */
    const char *names[8] = {0};
    ucp_ep_attr_t ep = {
        .field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS | UCP_EP_ATTR_FIELD_USER_DATA,
        .transports = {(ucp_transport_entry_t *)names, 1, sizeof(*names)}};
    ucp_ep_params_t change = {.field_mask = UCP_EP_PARAM_FIELD_USER_DATA, .user_data = names};
    OK(finish(ucp_ep_modify_nb(a.ep, &change)));
    OK(ucp_ep_query(a.ep, &ep));
    CHECK(ep.transports.num_entries == 1 && names[0][0] && !names[1] && ep.user_data == names);
    ep.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    EXPECT(ucp_ep_query(a.ep, &ep), UCS_ERR_NOT_CONNECTED);

    ucp_ep_evaluate_perf_param_t size = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, 8};
    ucp_ep_evaluate_perf_attr_t small = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME}, large = small;
    OK(ucp_ep_evaluate_perf(a.ep, &size, &small));
    size.message_size = LARGE;
    OK(ucp_ep_evaluate_perf(a.ep, &size, &large));
    CHECK(0 < small.estimated_time && small.estimated_time < large.estimated_time);

    ucp_ep_h none;
    EXPECT(ucp_ep_create(a.worker, &(ucp_ep_params_t){0}, &none), UCS_ERR_INVALID_PARAM);
}

static void arm(ucp_worker_h worker)
{
    while (ucp_worker_progress(worker) || ucp_worker_arm(worker) == UCS_ERR_BUSY) {
    }
}

static void sleeping(void)
{
    struct pollfd watch = {.events = POLLIN};
    OK(ucp_worker_get_efd(b.worker, &watch.fd));
    settle();
    void *receive = ucp_tag_recv_nbx(b.worker, incoming, 8, 1, ALL_BITS, &plain);
    arm(b.worker);
    void *send = ucp_tag_send_nbx(a.ep, outgoing, 8, 1, &plain);
    while (poll(&watch, 1, 1) == 0) {
        ucp_worker_progress(a.worker);
    }
    OK(finish(receive));
    OK(finish(send));

    OK(ucp_worker_signal(b.worker));
    EXPECT(ucp_worker_wait(b.worker), UCS_OK);

    ucp_worker_h worker;
    struct epoll_event event;
    ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
        .event_fd   = epoll_create1(0),
        .user_data  = &worker};
    OK(ucp_worker_create(a.context, &params, &worker));
    EXPECT(ucp_worker_get_efd(worker, &watch.fd), UCS_ERR_UNSUPPORTED);
    arm(worker);
    OK(ucp_worker_signal(worker));
    CHECK(epoll_wait(params.event_fd, &event, 1, -1) == 1 && event.data.ptr == &worker);
    ucp_worker_destroy(worker);
    close(params.event_fd);
}

int main(void)
{
    versions();
    settings();
    open_pair_with((ucp_worker_params_t){
        .field_mask  = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_NAME,
        .thread_mode = UCS_THREAD_MODE_SERIALIZED,
        .name        = "named"});
    resources();
    queries();
    sleeping();
    return close_pair();
}
