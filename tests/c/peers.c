/* Work for each of many peers, whose instructions callgrind counts in all threads: `peers KIND COUNT`.
 * Two workers stand for all of them, since each endpoint has a connection of its own. */
#include "workers.h"
#include <netinet/in.h>
#include <valgrind/callgrind.h>

static ucp_context_h context;
static ucp_worker_h workers[2];
static ucp_ep_h *endpoints[2];
static size_t count, accepted;
static uint64_t words[32];

static unsigned progress_both(ucp_worker_h unused) { return ucp_worker_progress(workers[1]) + progress_or_yield(workers[0]); }
static void await(void *request) { finish(NULL, progress_both, request); }

static void pass(ucp_ep_h endpoint, void *from, size_t length)
{
    void *receive = ucp_tag_recv_nbx(workers[1], words, length, 1, -1, &plain);
    await(ucp_tag_send_nbx(endpoint, from, length, 1, &plain));
    await(receive);
}

static void make_endpoints(void)
{
    for (int side = 0; side < 2; side++) {
        struct parcel address = address_of(workers[!side]);
        for (size_t peer = 0; peer < count; peer++)
            endpoints[side][peer] = connect_to(workers[side], address);
    }
}

static void take_turns(void)
{
    uint64_t word = 0;
    for (size_t peer = 0; peer < count; peer++)
        pass(endpoints[0][peer], &word, sizeof word);
}

static void connect_all(void)
{
    make_endpoints();
    take_turns();
}

/* With no address, this allocates. */
static ucp_mem_h map(void *address, size_t length)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address,
        .length = length,
        .flags = address ? 0 : UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_h region;
    CHECK(ucp_mem_map(context, &params, &region) == UCS_OK);
    return region;
}

static void fence_each_put(void)
{
    void *packed;
    size_t length;
    CHECK(ucp_rkey_pack(context, map(words, sizeof words), &packed, &length) == UCS_OK);
    for (size_t peer = 0; peer < count; peer++) {
        ucp_rkey_h key;
        CHECK(ucp_ep_rkey_unpack(endpoints[0][peer], packed, &key) == UCS_OK);
        await(ucp_put_nbx(endpoints[0][peer], &peer, sizeof peer, (uintptr_t)words, key, &plain));
        CHECK(ucp_worker_fence(workers[0]) == UCS_OK);
    }
    await(ucp_worker_flush_nbx(workers[0], &plain));
}

static void unmap_regions(void)
{
    for (size_t region = 0; region < count; region++)
        CHECK(ucp_mem_unmap(context, map(words, sizeof words)) == UCS_OK);
}

static void send_from_regions(void)
{
    ucp_ep_h endpoint = connect_to(workers[0], address_of(workers[1]));
    for (size_t region = 0; region < 10 * count; region++) {
        ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
        CHECK(ucp_mem_query(map(NULL, sizeof words), &attr) == UCS_OK);
        pass(endpoint, attr.address, sizeof words);
    }
}

/* Each endpoint is listed once, in the order of arrival, although none is read. */
static void poll_streams(void)
{
    for (size_t peer = 0; peer < count; peer++) {
        await(ucp_stream_send_nbx(endpoints[0][peer], words, 8, &plain));
        pass(endpoints[0][peer], &peer, sizeof peer);
    }
    ucp_stream_poll_ep_t ready;
    for (size_t peer = 0; peer < count; peer++) {
        CHECK(ucp_stream_worker_poll(workers[1], &ready, 1, 0) == 1 && ready.ep == endpoints[1][peer]);
        await(ucp_stream_send_nbx(endpoints[0][0], words, 8, &plain));
        pass(endpoints[0][0], &peer, sizeof peer);
    }
}

static void close_by_force(void)
{
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    for (size_t peer = 0; peer < count; peer++)
        ucp_request_free(ucp_tag_send_sync_nbx(endpoints[0][peer], words, 8, 2, &plain));
    for (size_t peer = 0; peer < count; peer++)
        await(ucp_ep_close_nbx(endpoints[0][peer], &force));
    while (progress_both(NULL) > 0) {}
}

static void on_client(ucp_conn_request_h request, void *unused)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request};
    CHECK(ucp_ep_create(workers[1], &params, &endpoints[1][accepted++]) == UCS_OK);
}

static void accept_clients(void)
{
    struct sockaddr_in any_port = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t listening = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&any_port, sizeof any_port},
        .conn_handler = {on_client, NULL},
    };
    ucp_listener_h listener;
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    CHECK(ucp_listener_create(workers[1], &listening, &listener) == UCS_OK && ucp_listener_query(listener, &attr) == UCS_OK);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = {(struct sockaddr *)&attr.sockaddr, sizeof any_port},
    };
    for (size_t peer = 0; peer < count; peer++) {
        CHECK(ucp_ep_create(workers[0], &params, &endpoints[0][peer]) == UCS_OK);
        pass(endpoints[0][peer], &peer, sizeof peer);
    }
}

static const struct {
    const char *name;
    void (*prepare)(void), (*work)(void);
    const char *setting, *value;
} kinds[] = {
    {"unused", NULL, make_endpoints, "TLS", "shm"},
    {"connects", NULL, connect_all, "TLS", "shm"},
    {"accepts", NULL, accept_clients, "TLS", "shm"},
    {"turns", connect_all, take_turns, "TLS", "shm"},
    {"fences", connect_all, fence_each_put, "TLS", "posix"},
    {"stream-polls", connect_all, poll_streams, "TLS", "shm"},
    {"unmaps", connect_all, unmap_regions, "TLS", "shm"},
    {"forced-closes", connect_all, close_by_force, "TLS", "shm"},
    {"regions", NULL, send_from_regions, "RNDV_THRESH", "128"},
};

int main(int arguments, char **words)
{
    CHECK(arguments == 3);
    size_t kind = 0;
    while (strcmp(kinds[kind].name, words[1]))
        CHECK(++kind < COUNT(kinds));
    count = strtoull(words[2], NULL, 10);
    give_up_after(50);

    ucp_config_t *config;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_RMA};
    CHECK(ucp_config_read(NULL, NULL, &config) == UCS_OK && ucp_config_modify(config, kinds[kind].setting, kinds[kind].value) == UCS_OK);
    CHECK(ucp_init(&params, config, &context) == UCS_OK);
    for (int side = 0; side < 2; side++) {
        workers[side] = make_worker(context);
        endpoints[side] = calloc(count, sizeof(ucp_ep_h));
    }
    if (kinds[kind].prepare)
        kinds[kind].prepare();
    CALLGRIND_START_INSTRUMENTATION;
    kinds[kind].work();
    CALLGRIND_STOP_INSTRUMENTATION;
    printf("%zu are done\n", count);
}
