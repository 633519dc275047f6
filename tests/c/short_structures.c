/* A program built against an older header passes shorter structures. Here each structure ends with the last field
 * in its mask, and an inaccessible page follows, so reading or writing any later field crashes. */

#include "workers.h"
#include <arpa/inet.h>
#include <stddef.h>
#include <sys/mman.h>

/* Copies `length` bytes to the end of a page that an inaccessible one follows. */
static void *before_guard_page(const void *bytes, size_t length)
{
    size_t page = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    length = (length + 7) / 8 * 8;
    return memcpy(pages + page - length, bytes, length);
}

/* A `type` with these initializers, cut off after the field `last`. */
#define SHORT(type, last, ...) \
    ((type *)before_guard_page(&(type){__VA_ARGS__}, offsetof(type, last) + sizeof(((type *)0)->last)))

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;
static int handled;

static ucs_status_t on_message(void *arg, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param)
{
    handled++;
    return UCS_OK;
}

static void on_client(ucp_ep_h client, void *arg) {}

static void complete(ucs_status_ptr_t request) { finish(worker, progress_or_yield, request); }

static void set_up(void)
{
    uint64_t features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP;
    CHECK(ucp_init(SHORT(ucp_params_t, features, UCP_PARAM_FIELD_FEATURES, features), NULL, &context) == UCS_OK);
    ucp_context_attr_t *sizes = SHORT(ucp_context_attr_t, request_size, UCP_ATTR_FIELD_REQUEST_SIZE);
    CHECK(ucp_context_query(context, sizes) == UCS_OK && sizes->request_size > 0);
    CHECK(ucp_lib_query(SHORT(ucp_lib_attr_t, field_mask, 0)) == UCS_OK);

    CHECK(ucp_worker_create(context, SHORT(ucp_worker_params_t, field_mask, 0), &worker) == UCS_OK);
    ucp_worker_attr_t *own = SHORT(ucp_worker_attr_t, address_length, UCP_WORKER_ATTR_FIELD_ADDRESS);
    CHECK(ucp_worker_query(worker, own) == UCS_OK && own->address_length > 0);
    CHECK(ucp_worker_address_query(own->address, SHORT(ucp_worker_address_attr_t, field_mask, 0)) == UCS_OK);
    CHECK(ucp_ep_create(worker, SHORT(ucp_ep_params_t, address, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, own->address), &endpoint) == UCS_OK);
    CHECK(ucp_ep_query(endpoint, SHORT(ucp_ep_attr_t, name, UCP_EP_ATTR_FIELD_NAME)) == UCS_OK);
    CHECK(ucp_worker_set_am_recv_handler(worker, SHORT(ucp_am_handler_param_t, cb,
        UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = 1, .cb = on_message)) == UCS_OK);
    CHECK(ucp_dt_query(ucp_dt_make_contig(8), SHORT(ucp_datatype_attr_t, packed_size, UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE)) == UCS_OK);

    struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_listener_h listener;
    CHECK(ucp_listener_create(worker, SHORT(ucp_listener_params_t, accept_handler,
        UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
        {(struct sockaddr *)&place, sizeof place}, {on_client}), &listener) == UCS_OK);
    CHECK(ucp_listener_query(listener, SHORT(ucp_listener_attr_t, field_mask, 0)) == UCS_OK);
    ucp_listener_destroy(listener);
}

static void exchange_messages(const ucp_request_param_t *param, size_t size)
{
    unsigned char *data = pattern(1, size), *tagged = calloc(size, 1), *streamed = calloc(size, 1);
    void *receive = ucp_tag_recv_nbx(worker, tagged, size, 1, -1, param);
    CHECK(UCS_PTR_IS_PTR(receive) && ucp_request_query(receive, SHORT(ucp_request_attr_t, field_mask, 0)) == UCS_OK);
    complete(ucp_tag_send_nbx(endpoint, data, size, 1, param));
    complete(receive);

    size_t length;
    receive = ucp_stream_recv_nbx(endpoint, streamed, size, &length,
        SHORT(ucp_request_param_t, flags, UCP_OP_ATTR_FIELD_FLAGS, UCP_STREAM_RECV_FLAG_WAITALL));
    complete(ucp_stream_send_nbx(endpoint, data, size, param));
    complete(receive);
    CHECK(has_pattern(tagged, 1, size) && has_pattern(streamed, 1, size));

    handled = 0;
    complete(ucp_am_send_nbx(endpoint, 1, NULL, 0, data, 8, param));
    while (!handled)
        progress_or_yield(worker);
}

static void access_memory(const ucp_request_param_t *param)
{
    static uint64_t word;
    ucp_mem_h memory;
    CHECK(ucp_mem_map(context, SHORT(ucp_mem_map_params_t, length,
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, &word, sizeof word), &memory) == UCS_OK);
    ucp_mem_attr_t *mapped = SHORT(ucp_mem_attr_t, address, UCP_MEM_ATTR_FIELD_ADDRESS);
    CHECK(ucp_mem_query(memory, mapped) == UCS_OK && mapped->address == &word);
    void *packed;
    size_t length;
    ucp_rkey_h key;
    CHECK(ucp_memh_pack(memory, SHORT(ucp_memh_pack_params_t, field_mask, 0), &packed, &length) == UCS_OK);
    CHECK(ucp_ep_rkey_unpack(endpoint, packed, &key) == UCS_OK);

    uint64_t value = 21, sum = 0;
    complete(ucp_put_nbx(endpoint, &value, 8, (uintptr_t)&word, key, param));
    complete(ucp_ep_flush_nbx(endpoint, param));
    complete(ucp_atomic_op_nbx(endpoint, UCP_ATOMIC_OP_ADD, &value, 1, (uintptr_t)&word, key,
        SHORT(ucp_request_param_t, datatype, UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8))));
    complete(ucp_worker_flush_nbx(worker, param));
    complete(ucp_get_nbx(endpoint, &sum, 8, (uintptr_t)&word, key, param));
    CHECK(sum == 42);
    ucp_rkey_destroy(key);
}

int main(void)
{
    give_up_after(120);
    set_up();
    const ucp_request_param_t *empty = SHORT(ucp_request_param_t, op_attr_mask, 0);
    /* The first round makes the connection, the second takes the fast paths, and the third uses rendezvous. */
    size_t sizes[] = {8, 8, 1 << 20};
    for (size_t round = 0; round < COUNT(sizes); round++)
        exchange_messages(empty, sizes[round]);
    access_memory(empty);
    complete(ucp_ep_close_nbx(endpoint, empty));
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    puts("no structure was overrun");
    return 0;
}
