/* The rules of requests and callbacks that programs rely on. This runs on UCX too. */

#include "check.h"
#include <alloca.h>
#include <netinet/in.h>
#include <time.h>
#include <ucp/api/ucp.h>

#define LARGE (2 << 20)
#define MADE 0x600d

/* The program's part of a request. */
struct own {
    int mark, calls;
    ucs_status_t status;
    size_t length;
};

static ucp_context_h context;
static ucp_worker_h a, b;
static ucp_ep_h ep;
static int made, cleaned;
static const ucp_request_param_t plain;

#define UNTIL(condition) \
    for (time_t start = time(NULL); !(condition); ucp_worker_progress(a), ucp_worker_progress(b)) \
    CHECK(time(NULL) < start + 30)

static void init(void *request)
{
    *(struct own *)request = (struct own){.mark = MADE};
    made++;
}

static void cleanup(void *request)
{
    CHECK(((struct own *)request)->mark >= MADE);
    cleaned++;
}

static ucs_status_t finish(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

static ucp_ep_h connect_to(ucp_worker_h from, ucp_worker_h to)
{
    ucp_ep_params_t params;
    ucp_address_t *address;
    ucp_ep_h endpoint;
    size_t length;
    /* Fields whose bits are not in the mask hold garbage. */
    memset(&params, 0xab, sizeof params);
    CHECK(ucp_worker_get_address(to, &address, &length) == UCS_OK);
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = address;
    CHECK(ucp_ep_create(from, &params, &endpoint) == UCS_OK);
    ucp_worker_release_address(to, address);
    return endpoint;
}

/* Returns once a message waits at b. */
static void deliver(const char *text, ucp_tag_t tag)
{
    ucp_tag_recv_info_t info;
    CHECK(finish(ucp_tag_send_nbx(ep, text, strlen(text), tag, &plain)) == UCS_OK);
    UNTIL(ucp_tag_probe_nb(b, tag, -1, 0, &info) != NULL);
    CHECK(info.sender_tag == tag && info.length == strlen(text));
}

static void count_send(void *request, ucs_status_t status, void *calls) { *(int *)calls += status == UCS_OK ? 1 : 100; }

static void note_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *place)
{
    struct own *own = place;
    own->calls++, own->status = status;
    if (status == UCS_OK)
        own->length = info->length;
}

static void note_older_receive(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    note_receive(request, status, info, request);
}

static ucp_request_param_t calling(void *callback, void *user_data, uint32_t more)
{
    ucp_request_param_t param;
    memset(&param, 0xab, sizeof param);
    param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | more;
    param.cb.send = (ucp_send_nbx_callback_t)callback;
    param.user_data = user_data;
    return param;
}

static void user_bytes_are_made_once_and_kept(void)
{
    char byte;
    struct own *first = ucp_tag_recv_nbx(b, &byte, 1, 1, -1, &plain);
    CHECK(UCS_PTR_IS_PTR(first) && first->mark == MADE);
    first->mark++;
    ucp_request_cancel(b, first);
    CHECK(finish(first) == UCS_ERR_CANCELED);

    int before = made;
    struct own *second = ucp_tag_recv_nbx(b, &byte, 1, 1, -1, &plain);
    CHECK(second == first && second->mark == MADE + 1 && made == before);
    ucp_request_cancel(b, second);
    ucp_request_free(second);
}

static void a_request_can_be_on_the_stack(void)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    CHECK(ucp_context_query(context, &attr) == UCS_OK);
    char *memory = alloca(attr.request_size), text[8];
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = memory + attr.request_size};
    ucp_tag_recv_info_t info;

    CHECK(ucp_tag_recv_nbx(b, text, 8, 2, -1, &param) == param.request);
    CHECK(finish(ucp_tag_send_nbx(ep, "late", 4, 2, &plain)) == UCS_OK);
    UNTIL(ucp_request_test(param.request, &info) != UCS_INPROGRESS);
    CHECK(info.sender_tag == 2 && info.length == 4);
    memset(memory, 0xcd, attr.request_size);
    deliver("early", 3);
    for (size_t index = 0; index < attr.request_size; index++)
        CHECK(memory[index] == (char)0xcd);

    /* One that completes at once leaves its result there too. */
    ucp_tag_recv_nbx(b, text, 8, 3, -1, &param);
    CHECK(ucp_request_test(param.request, &info) == UCS_OK && info.sender_tag == 3 && info.length == 5);
    deliver("much too long", 4);
    ucp_tag_recv_nbx(b, text, 8, 0, 0, &param);
    CHECK(ucp_request_test(param.request, &info) == UCS_ERR_MESSAGE_TRUNCATED && info.sender_tag == 4);
}

static void only_a_request_has_a_callback(void)
{
    struct own seen = {0};
    char text[8];
    ucp_request_param_t param = calling(note_receive, &seen, 0);
    deliver("one", 5);
    CHECK(ucp_tag_recv_nbx(b, text, 8, 5, -1, &param) == NULL && seen.calls == 0);

    param = calling(note_receive, &seen, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    deliver("four", 5);
    void *request = ucp_tag_recv_nbx(b, text, 8, 5, -1, &param);
    CHECK(UCS_PTR_IS_PTR(request) && finish(request) == UCS_OK && seen.calls == 1 && seen.length == 4);

    deliver("older", 5);
    struct own *own = ucp_tag_recv_nb(b, text, 8, ucp_dt_make_contig(1), 5, -1, note_older_receive);
    CHECK(UCS_PTR_IS_PTR(own) && own->calls == 1 && own->length == 5 && ucp_request_is_completed(own));
    own->calls = 0;
    ucp_request_free(own);

    int calls = 0;
    param = calling(count_send, &calls, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    request = ucp_tag_send_nbx(ep, "", 0, 5, &param);
    CHECK(UCS_PTR_IS_PTR(request) && finish(request) == UCS_OK && calls == 1);
    CHECK(finish(ucp_tag_recv_nbx(b, NULL, 0, 5, -1, &plain)) == UCS_OK);
}

static void a_cancel_calls_back_at_once(void)
{
    struct own seen = {0};
    ucp_request_param_t param = calling(note_receive, &seen, 0);
    void *request = ucp_tag_recv_nbx(b, NULL, 0, 6, -1, &param);
    ucp_request_cancel(b, request);
    CHECK(seen.calls == 1 && seen.status == UCS_ERR_CANCELED);
    ucp_request_free(request);
}

static void cancel_another(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *other)
{
    ucp_request_cancel(b, other);
    CHECK(ucp_request_check_status(other) == UCS_ERR_CANCELED);
    ucp_request_free(other);
}

static void a_cancel_from_a_callback_is_as_prompt(void)
{
    ucp_request_param_t param = calling(cancel_another, ucp_tag_recv_nbx(b, NULL, 0, 6, -1, &plain), 0);
    void *request = ucp_tag_recv_nbx(b, NULL, 0, 13, -1, &param);
    CHECK(finish(ucp_tag_send_nbx(ep, NULL, 0, 13, &plain)) == UCS_OK && finish(request) == UCS_OK);
}

static void free_silences_and_release_does_not(void)
{
    unsigned char *sent = pattern(7, LARGE), *received = malloc(LARGE);
    int freed = 0, released = 0;
    ucp_request_param_t first = calling(count_send, &freed, 0), second = calling(count_send, &released, 0);
    ucp_request_free(ucp_tag_send_sync_nbx(ep, sent, LARGE, 7, &first));
    ucp_request_release(ucp_tag_send_sync_nbx(ep, sent, LARGE, 7, &second));
    for (int round = 0; round < 2; round++) {
        memset(received, 0, LARGE);
        CHECK(finish(ucp_tag_recv_nbx(b, received, LARGE, 7, -1, &plain)) == UCS_OK);
        CHECK(has_pattern(received, 7, LARGE));
    }
    UNTIL(released == 1);
    CHECK(freed == 0);
    free(sent), free(received);
}

static struct {
    ucp_ep_h back;
    void *receive, *close;
    int calls;
} busy;

static void do_everything(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused)
{
    ucp_request_free(request);
    void *send = ucp_tag_send_nbx(busy.back, "pong", 4, 9, &plain);
    if (UCS_PTR_IS_PTR(send))
        ucp_request_free(send);
    busy.receive = ucp_tag_recv_nbx(b, NULL, 0, 10, -1, &plain);
    busy.close = ucp_ep_close_nbx(busy.back, &plain);
    busy.calls++;
}

static void a_callback_can_send_receive_free_and_close(void)
{
    char text[4];
    ucp_request_param_t param = calling(do_everything, NULL, 0);
    busy.back = connect_to(b, a);
    CHECK(finish(ucp_ep_flush_nbx(busy.back, &plain)) == UCS_OK);
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(b, NULL, 0, 8, -1, &param)));
    CHECK(finish(ucp_tag_send_nbx(ep, NULL, 0, 8, &plain)) == UCS_OK);
    CHECK(finish(ucp_tag_recv_nbx(a, text, 4, 9, -1, &plain)) == UCS_OK && memcmp(text, "pong", 4) == 0);
    CHECK(busy.calls == 1 && finish(busy.close) == UCS_OK);
    CHECK(finish(ucp_tag_send_nbx(ep, NULL, 0, 10, &plain)) == UCS_OK && finish(busy.receive) == UCS_OK);
}

static struct {
    void *data;
    size_t length;
    uint64_t attributes;
    ucp_ep_h reply;
} kept;

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    CHECK(arg == &kept && header_length == 3 && memcmp(header, "abc", 3) == 0);
    kept.data = data, kept.length = length, kept.attributes = param->recv_attr, kept.reply = param->reply_ep;
    return UCS_INPROGRESS;
}

static void active_data_can_be_kept(void)
{
    ucp_am_handler_param_t handler = {.field_mask = 15, 3, UCP_AM_FLAG_PERSISTENT_DATA, keep, &kept};
    CHECK(ucp_worker_set_am_recv_handler(b, &handler) == UCS_OK);
    unsigned char *sent = pattern(11, LARGE), *received = calloc(1, LARGE);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS};

    param.flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY;
    CHECK(finish(ucp_am_send_nbx(ep, 3, "abc", 3, sent, LARGE, &param)) == UCS_OK);
    UNTIL(kept.data != NULL);
    CHECK(kept.attributes == (UCP_AM_RECV_ATTR_FLAG_DATA | UCP_AM_RECV_ATTR_FIELD_REPLY_EP) && kept.reply != NULL);
    CHECK(kept.length == LARGE && has_pattern(kept.data, 11, LARGE));
    ucp_am_data_release(b, kept.data);

    kept.data = NULL, param.flags = UCP_AM_SEND_FLAG_RNDV;
    void *send = ucp_am_send_nbx(ep, 3, "abc", 3, sent, 10, &param);
    UNTIL(kept.data != NULL);
    CHECK(kept.attributes == UCP_AM_RECV_ATTR_FLAG_RNDV && kept.length == 10);
    CHECK(finish(ucp_am_recv_data_nbx(b, kept.data, received, 10, &plain)) == UCS_OK && has_pattern(received, 11, 10));
    CHECK(finish(send) == UCS_OK);
    free(sent), free(received);
}

/* Elements of 7 bytes, which it will not split. */
static int transfers;
static ucs_status_t refuse(void *unused, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param)
{
    return UCS_ERR_NO_MEMORY;
}

static void a_handlers_error_reaches_the_sender_of_a_rendezvous(void)
{
    ucp_am_handler_param_t handler = {.field_mask = 15, 4, 0, refuse, NULL};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_RNDV};
    CHECK(ucp_worker_set_am_recv_handler(b, &handler) == UCS_OK);
    CHECK(finish(ucp_am_send_nbx(ep, 4, NULL, 0, "data", 4, &param)) == UCS_ERR_NO_MEMORY);
}

static void a_stream_receive_takes_whole_elements(void)
{
    ucp_ep_h back = connect_to(b, a);
    ucp_request_param_t words = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(4)};
    char received[16];
    size_t length;
    void *receive = ucp_stream_recv_nbx(back, received, 4, &length, &words);
    CHECK(UCS_PTR_IS_PTR(receive) && finish(ucp_stream_send_nbx(ep, "abcdef", 6, &plain)) == UCS_OK);
    deliver("behind the bytes", 77);
    CHECK(finish(ucp_tag_recv_nbx(b, (char[16]){0}, 16, 77, -1, &plain)) == UCS_OK);
    CHECK(ucp_request_check_status(receive) == UCS_INPROGRESS);
    CHECK(finish(ucp_stream_send_nbx(ep, "gh", 2, &plain)) == UCS_OK);
    UNTIL(ucp_stream_recv_request_test(receive, &length) != UCS_INPROGRESS);
    CHECK(finish(receive) == UCS_OK && length == 8 && memcmp(received, "abcdefgh", 8) == 0);
}

static void *start_pack(void *context, const void *buffer, size_t count) { return transfers++, (void *)buffer; }
static void *start_unpack(void *context, void *buffer, size_t count) { return transfers++, buffer; }
static size_t packed_size(void *state) { return 7 * 50000; }
static void end_transfer(void *state) { transfers--; }

static size_t pack(void *state, size_t offset, void *to, size_t most)
{
    size_t left = packed_size(state) - offset, length = (most < left ? most : left) / 7 * 7;
    CHECK(offset % 7 == 0);
    memcpy(to, (char *)state + offset, length);
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length)
{
    memcpy((char *)state + offset, from, length);
    return UCS_OK;
}

static void a_generic_datatype_need_not_split_elements(void)
{
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, end_transfer};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE};
    unsigned char *sent = pattern(12, packed_size(NULL)), *received = calloc(1, packed_size(NULL));
    CHECK(ucp_dt_create_generic(&ops, NULL, &param.datatype) == UCS_OK);
    void *send = ucp_tag_send_nbx(ep, sent, 1, 12, &param);
    CHECK(finish(ucp_tag_recv_nbx(b, received, 1, 12, -1, &param)) == UCS_OK && finish(send) == UCS_OK);
    CHECK(has_pattern(received, 12, packed_size(NULL)) && transfers == 0);
    ucp_dt_destroy(param.datatype);
    free(sent), free(received);
}

static void the_older_atomics_act_on_the_word(void)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = 16,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_ep_h own = connect_to(a, a);
    ucp_mem_h memory;
    ucp_rkey_h key;
    void *packed;
    size_t size;
    CHECK(ucp_mem_map(context, &params, &memory) == UCS_OK && ucp_mem_query(memory, &attr) == UCS_OK);
    CHECK(ucp_rkey_pack(context, memory, &packed, &size) == UCS_OK && ucp_ep_rkey_unpack(own, packed, &key) == UCS_OK);
    ucp_rkey_buffer_release(packed);

    uint64_t address = (uintptr_t)attr.address, words[2] = {5, 0}, wide;
    uint32_t narrow;
    CHECK(ucp_put(own, words, 16, address, key) == UCS_OK && ucp_ep_flush(own) == UCS_OK);
    CHECK(ucp_atomic_fadd64(own, 2, address, key, &wide) == UCS_OK && wide == 5);
    CHECK(ucp_atomic_cswap64(own, 7, 12, address, key, &wide) == UCS_OK && wide == 7);
    CHECK(ucp_atomic_post(own, UCP_ATOMIC_POST_OP_XOR, 6, 8, address, key) == UCS_OK);
    CHECK(ucp_atomic_add32(own, 9, address + 8, key) == UCS_OK && ucp_ep_flush(own) == UCS_OK);
    CHECK(ucp_atomic_swap32(own, 1, address + 8, key, &narrow) == UCS_OK && narrow == 9);
    CHECK(ucp_get(own, words, 16, address, key) == UCS_OK && words[0] == 10 && words[1] != 0);
    ucp_rkey_destroy(key);
    ucp_ep_destroy(own);
    CHECK(ucp_mem_unmap(context, memory) == UCS_OK);
}

static ucp_conn_request_h waiting;
static void note_client(ucp_conn_request_h request, void *unused) { waiting = request; }
static void note_failure(void *place, ucp_ep_h ep, ucs_status_t status) { *(ucs_status_t *)place = status; }

static void a_client_hears_of_a_rejection(void)
{
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = {(struct sockaddr *)&any, sizeof any},
                                    .conn_handler = {note_client, NULL}};
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener;
    CHECK(ucp_listener_create(b, &params, &listener) == UCS_OK && ucp_listener_query(listener, &attr) == UCS_OK);

    ucs_status_t failure = UCS_OK;
    ucp_ep_params_t dial = {.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS |
                                          UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                            .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                            .err_handler = {note_failure, &failure},
                            .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                            .sockaddr = {(struct sockaddr *)&attr.sockaddr, sizeof any}};
    ucp_ep_h client;
    CHECK(ucp_ep_create(a, &dial, &client) == UCS_OK);
    UNTIL(waiting != NULL);
    CHECK(ucp_listener_reject(listener, waiting) == UCS_OK);
    UNTIL(failure != UCS_OK);
    CHECK(failure == UCS_ERR_REJECTED && finish(ucp_ep_close_nb(client, UCP_EP_CLOSE_MODE_FORCE)) == UCS_OK);
    ucp_listener_destroy(listener);
}

int main(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                                         UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA |
                                       UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64,
                           .request_size = sizeof(struct own),
                           .request_init = init,
                           .request_cleanup = cleanup};
    ucp_worker_params_t defaults = {0};
    CHECK(ucp_init(&params, NULL, &context) == UCS_OK);
    CHECK(ucp_worker_create(context, &defaults, &a) == UCS_OK && ucp_worker_create(context, &defaults, &b) == UCS_OK);
    ep = connect_to(a, b);
    CHECK(finish(ucp_ep_flush_nbx(ep, &plain)) == UCS_OK);

    user_bytes_are_made_once_and_kept();
    a_request_can_be_on_the_stack();
    only_a_request_has_a_callback();
    a_cancel_calls_back_at_once();
    a_cancel_from_a_callback_is_as_prompt();
    free_silences_and_release_does_not();
    active_data_can_be_kept();
    a_handlers_error_reaches_the_sender_of_a_rendezvous();
    a_stream_receive_takes_whole_elements();
    a_generic_datatype_need_not_split_elements();
    the_older_atomics_act_on_the_word();
    /* After this, UCX has no way back for a reply. */
    a_callback_can_send_receive_free_and_close();
    /* UCX has listeners only with tcp. */
    if (strcmp(getenv("UCX_TLS"), "tcp") == 0)
        a_client_hears_of_a_rejection();

    CHECK(finish(ucp_disconnect_nb(ep)) == UCS_OK && cleaned == 0);
    ucp_worker_destroy(a), ucp_worker_destroy(b), ucp_cleanup(context);
    CHECK(made > 0 && cleaned == made);
    puts("all rules hold");
}
