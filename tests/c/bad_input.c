/* Bad input gives a status. `write FILE` saves a worker's address, and `read FILE` runs the checks. */

#include "check.h"
#include <ucp/api/ucp.h>

#define INVALID(call) CHECK((call) == UCS_ERR_INVALID_PARAM)
#define FAILS(call, status) CHECK(UCS_PTR_STATUS(call) == (status))

static void refuse_operations(ucp_context_h context, ucp_worker_h worker, ucp_ep_h ep)
{
    static char bytes[64] __attribute__((aligned(8)));
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = bytes, .length = 64};
    ucp_mem_h memory;
    INVALID(ucp_mem_map(context, &map, &memory));
    map.field_mask |= UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    map.memory_type = UCS_MEMORY_TYPE_ROCM;
    CHECK(ucp_mem_map(context, &map, &memory) == UCS_ERR_UNSUPPORTED);
    map.memory_type = UCS_MEMORY_TYPE_HOST;
    CHECK(ucp_mem_map(context, &map, &memory) == UCS_OK);

    ucp_rkey_h key;
    void *packed, *request;
    size_t size;
    INVALID(ucp_ep_rkey_unpack(ep, bytes, &key));
    CHECK(ucp_rkey_pack(context, memory, &packed, &size) == UCS_OK && ucp_ep_rkey_unpack(ep, packed, &key) == UCS_OK);
    ucp_rkey_buffer_release(packed);

    ucp_request_param_t plain = {0}, strange = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = 3};
    uint64_t address = (uintptr_t)bytes;
    struct {
        void *answer;
        ucs_status_t expected;
    } cases[] = {
        {ucp_tag_send_nbx(NULL, bytes, 1, 1, &plain), UCS_ERR_INVALID_PARAM},
        {ucp_tag_send_nbx(ep, NULL, 1, 1, &plain), UCS_ERR_INVALID_PARAM},
        {ucp_tag_send_nbx(ep, bytes, 1, 1, NULL), UCS_ERR_INVALID_PARAM},
        {ucp_tag_send_nbx(ep, bytes, 1, 1, &strange), UCS_ERR_INVALID_PARAM},
        {ucp_stream_send_nbx(ep, bytes, 1, &plain), UCS_ERR_INVALID_PARAM},
        {ucp_am_recv_data_nbx(worker, bytes, bytes, 1, &plain), UCS_ERR_INVALID_PARAM},
        {ucp_put_nbx(ep, bytes, 2, address + 64, key, &plain), UCS_ERR_OUT_OF_RANGE},
        {ucp_get_nbx(ep, bytes, 1, address - 1, key, &plain), UCS_ERR_OUT_OF_RANGE},
        {ucp_get_nbx(ep, bytes, 1, address, NULL, &plain), UCS_ERR_INVALID_PARAM},
    };
    for (size_t index = 0; index < COUNT(cases); index++)
        FAILS(cases[index].answer, cases[index].expected);
    /* A put may run on into the next mapping, so only the target can refuse one that starts inside this. */
    ucs_status_ptr_t overrun = ucp_put_nbx(ep, bytes, 2, address + 63, key, &plain);
    CHECK(!UCS_PTR_IS_ERR(overrun) && ucp_ep_flush(ep) != UCS_OK);
    ucp_request_free(overrun);
    INVALID(ucp_atomic_add64(ep, 1, address + 4, key));
    INVALID(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 3, address, key));
    INVALID(ucp_worker_arm(worker));
    ucp_request_free(NULL);

    /* The endpoint still works, and a receive that is left pending goes with the worker. */
    CHECK(ucp_put(ep, "!", 1, address + 63, key) == UCS_OK && ucp_ep_flush(ep) == UCS_OK && bytes[63] == '!');
    request = ucp_tag_recv_nbx(worker, bytes, 1, 1, -1, &plain);
    FAILS(request, UCS_INPROGRESS);
    ucp_rkey_destroy(key);
    CHECK(ucp_mem_unmap(context, memory) == UCS_OK);
}

static void refuse_setup(ucp_context_h context, ucp_worker_h worker, const void *foreign)
{
    ucp_params_t params = {0};
    INVALID(ucp_init(NULL, NULL, &context));
    INVALID(ucp_init(&params, NULL, &context));
    params.field_mask = UCP_PARAM_FIELD_FEATURES, params.features = 2 * UCP_FEATURE_DEVICE;
    INVALID(ucp_init(&params, NULL, &context));

    ucp_config_t *config;
    CHECK(ucp_config_read("TEST", NULL, &config) == UCS_OK && ucp_config_modify(config, "MAX_RMA_RAILS", "4") == UCS_OK);
    INVALID(ucp_config_modify(config, "RNDV_THRESH", "12abc"));
    CHECK(ucp_config_modify(config, "WATCHDOG", "12abc") == UCS_OK);
    params.features = UCP_FEATURE_TAG;
    INVALID(ucp_init(&params, config, &context));
    ucp_config_release(config);

    ucp_worker_params_t mode = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = 77};
    INVALID(ucp_worker_create(context, &mode, &worker));
    ucp_listener_params_t listen = {0};
    ucp_listener_h listener;
    INVALID(ucp_listener_create(worker, &listen, &listener));

    ucp_ep_params_t peer = {.address = foreign, .err_mode = 77};
    ucp_ep_h ep;
    INVALID(ucp_ep_create(worker, &peer, &ep));
    peer.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    CHECK(ucp_ep_create(worker, &peer, &ep) == UCS_ERR_INVALID_ADDR);
    peer.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    INVALID(ucp_ep_create(worker, &peer, &ep));
}

int main(int count, char **arguments)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
    ucp_worker_params_t defaults = {0};
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t length;
    CHECK(count == 3 && ucp_init(&params, NULL, &context) == UCS_OK);
    CHECK(ucp_worker_create(context, &defaults, &worker) == UCS_OK);
    CHECK(ucp_worker_get_address(worker, &address, &length) == UCS_OK);

    int writes = strcmp(arguments[1], "write") == 0;
    FILE *file = fopen(arguments[2], writes ? "w" : "r");
    CHECK(file != NULL);
    if (writes) {
        CHECK(fwrite(address, length, 1, file) == 1);
    } else {
        static char foreign[4096];
        ucp_ep_params_t own = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
        ucp_ep_h ep;
        CHECK(fread(foreign, 1, sizeof foreign, file) > 0 && ucp_ep_create(worker, &own, &ep) == UCS_OK);
        refuse_setup(context, worker, foreign);
        refuse_operations(context, worker, ep);
        puts("all were refused");
    }
    fclose(file);
    ucp_worker_release_address(worker, address);
    ucp_worker_destroy(worker), ucp_cleanup(context);
}
