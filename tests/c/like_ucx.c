/* Behaviour of UCX that its header does not promise, and that programs rely on. This runs on UCX too. */
#define _GNU_SOURCE
#include "processes.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <sys/mman.h>

#define LARGE (2 << 20)
#define UNTIL(condition) \
    while (!(condition)) \
    progress_or_yield(a), progress_or_yield(b)

static ucp_context_h context;
static ucp_worker_h a, b;
static ucp_ep_h ep;
static char large[LARGE];

static ucs_status_t outcome(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

static void idle(void)
{
    double start = seconds();
    UNTIL(seconds() > start + 0.1);
}

static ucp_mem_h map(void *address, size_t length, unsigned flags)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address, .length = length, .flags = flags};
    ucp_mem_h memory;
    CHECK(ucp_mem_map(context, &params, &memory) == UCS_OK);
    return memory;
}

static void *address_in(ucp_mem_h memory)
{
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    CHECK(ucp_mem_query(memory, &attr) == UCS_OK);
    return attr.address;
}

static void an_empty_mapping_has_no_address(void)
{
    ucp_mem_h all[] = {map(NULL, 0, UCP_MEM_MAP_ALLOCATE), map(NULL, 0, 0), map(large, 0, 0)};
    for (size_t index = 0; index < COUNT(all); index++)
        CHECK(address_in(all[index]) == NULL && ucp_mem_unmap(context, all[index]) == UCS_OK);
}

static void *volatile reserved;
static volatile int gaps, looks;

/* A hint is granted only where nothing is mapped. */
static void *look_for_gaps(void *unused)
{
    for (void *place; (place = reserved) != NULL; looks++) {
        void *page = mmap(place, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page == place)
            gaps++;
        else
            munmap(page, 4096);
    }
    return NULL;
}

static void a_fixed_mapping_leaves_no_gap_for_another_thread(void)
{
    for (int round = 0; round < 100; round++) {
        void *place = reserved = mmap(NULL, LARGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        pthread_t thread;
        looks = 0;
        CHECK(pthread_create(&thread, NULL, look_for_gaps, NULL) == 0);
        while (looks == 0)
            sched_yield();
        ucp_mem_h memory = map(place, LARGE, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED);
        reserved = NULL;
        CHECK(pthread_join(thread, NULL) == 0 && gaps == 0 && address_in(memory) == place);
        memset(place, 1, LARGE);
        ucp_mem_unmap(context, memory);
    }
}

/* Open MPI does this on a dynamic window. */
static void an_access_may_run_on_into_the_next_mapping(void)
{
    const size_t cut = 50001, size = 200000;
    unsigned char *sent = pattern(3, size), *read = calloc(size, 1);
    ucp_mem_h parts[] = {map(large, cut, 0), map(large + cut, 10, 0), map(large + cut + 10, size - cut - 10, 0)};
    void *packed;
    size_t length;
    ucp_rkey_h key;
    CHECK(ucp_rkey_pack(context, parts[0], &packed, &length) == UCS_OK && ucp_ep_rkey_unpack(ep, packed, &key) == UCS_OK);
    CHECK(outcome(ucp_put_nbx(ep, sent, size, (uintptr_t)large, key, &plain)) == UCS_OK);
    CHECK(outcome(ucp_ep_flush_nbx(ep, &plain)) == UCS_OK && has_pattern(large, 3, size));
    CHECK(outcome(ucp_get_nbx(ep, read, size, (uintptr_t)large, key, &plain)) == UCS_OK && has_pattern(read, 3, size));
    ucp_rkey_destroy(key), ucp_rkey_buffer_release(packed), free(sent), free(read);
    for (size_t index = 0; index < COUNT(parts); index++)
        ucp_mem_unmap(context, parts[index]);
}

/* A datatype of 12-byte elements, which refuses to split one. */
struct job {
    char *data;
    size_t size;
};

static ucs_status_t unpack_status;

static void *start_unpack(void *unused, void *data, size_t count)
{
    struct job *job = malloc(sizeof *job);
    *job = (struct job){data, 12 * count};
    return job;
}

static void *start_pack(void *unused, const void *data, size_t count) { return start_unpack(NULL, (void *)data, count); }

static size_t packed_size(void *job) { return ((struct job *)job)->size; }

static size_t pack(void *state, size_t offset, void *room, size_t length)
{
    struct job *job = state;
    length = (length < job->size - offset ? length : job->size - offset) / 12 * 12;
    memcpy(room, job->data + offset, length);
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *piece, size_t length)
{
    CHECK(offset % 12 == 0 && length % 12 == 0);
    memcpy(((struct job *)state)->data + offset, piece, length);
    return unpack_status;
}

static void unpack_gets_whole_elements_and_its_status_is_the_receives(void)
{
    ucp_request_param_t typed = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE};
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, free};
    CHECK(ucp_dt_create_generic(&ops, NULL, &typed.datatype) == UCS_OK);
    for (size_t count = 100000; count > 0; count /= 10) {
        unpack_status = count == 1 ? UCS_ERR_OUT_OF_RANGE : UCS_OK;
        unsigned char *sent = pattern(count, 12 * count);
        void *receive = ucp_tag_recv_nbx(b, large, count, 1, -1, &typed);
        CHECK(outcome(ucp_tag_send_nbx(ep, sent, count, 1, &typed)) == UCS_OK);
        CHECK(outcome(receive) == unpack_status && has_pattern(large, count, 12 * count));
        free(sent);
    }
    ucp_dt_destroy(typed.datatype);
}

static void release_and_note(void *request, ucs_status_t status, void *is_done)
{
    *(int *)is_done = 1;
    ucp_request_release(request);
}

/* MPICH does this, and gets away with it where the send completes at once. */
static void the_first_send_may_be_released_twice(void)
{
    int is_done = 0;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .cb.send = release_and_note, .user_data = &is_done};
    ucp_ep_h fresh = connect_to(a, address_of(b));
    void *first = ucp_tag_send_nbx(fresh, "x", 1, 2, &param), *receives[40];
    if (first != NULL) {
        UNTIL(is_done);
        ucp_request_release(first);
    }
    for (size_t index = 0; index < COUNT(receives); index++) {
        receives[index] = ucp_tag_recv_nbx(a, large, 1, 3, -1, &plain);
        for (size_t other = 0; other < index; other++)
            CHECK(receives[index] != receives[other]);
    }
    for (size_t index = 0; index < COUNT(receives); index++)
        ucp_request_cancel(a, receives[index]), ucp_request_free(receives[index]);
    CHECK(outcome(ucp_tag_recv_nbx(b, large, 1, 2, -1, &plain)) == UCS_OK && outcome(ucp_ep_close_nbx(fresh, &plain)) == UCS_OK);
}

static void await_message(ucp_tag_t tag)
{
    ucp_tag_recv_info_t info;
    UNTIL(ucp_tag_probe_nb(b, tag, -1, 0, &info) != NULL);
}

static void a_send_is_never_cancelled(void)
{
    for (size_t size = 4; size <= LARGE; size *= LARGE / 4) {
        void *send = ucp_tag_send_sync_nbx(ep, large, size, 4, &plain);
        await_message(4);
        ucp_request_cancel(a, send);
        idle();
        CHECK(outcome(ucp_tag_recv_nbx(b, large, size, 4, -1, &plain)) == UCS_OK && outcome(send) == UCS_OK);
    }
}

static int calls;
static void *pending_rts;

static void count_tagged(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused) { calls++; }

static void count_data(void *request, ucs_status_t status, size_t length, void *unused) { calls++; }

static ucs_status_t keep_rts(void *unused, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    pending_rts = data;
    return UCS_INPROGRESS;
}

static void a_large_receive_never_calls_back_before_it_returns(void)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    ucp_request_param_t rendezvous = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_RNDV};
    on_active_message(b, 1, keep_rts);
    void *send = ucp_tag_send_nbx(ep, large, LARGE / 2, 5, &plain);
    await_message(5);
    calls = 0, param.cb.recv = count_tagged;
    void *receive = ucp_tag_recv_nbx(b, large + LARGE / 2, LARGE / 2, 5, -1, &param);
    CHECK(calls == 0 && outcome(receive) == UCS_OK && calls == 1 && outcome(send) == UCS_OK);

    for (size_t size = 8; size <= LARGE / 2; size *= LARGE / 16) {
        pending_rts = NULL, calls = 0, param.cb.recv_am = count_data;
        send = ucp_am_send_nbx(ep, 1, NULL, 0, large, size, &rendezvous);
        UNTIL(pending_rts != NULL);
        receive = ucp_am_recv_data_nbx(b, pending_rts, large + LARGE / 2, size, &param);
        CHECK(calls == 0 && outcome(receive) == UCS_OK && calls == 1 && outcome(send) == UCS_OK);
    }
}

static void a_close_cancels_its_own_streams_receive(void)
{
    size_t length;
    ucp_ep_h closing = connect_to(a, address_of(b));
    CHECK(outcome(ucp_ep_flush_nbx(closing, &plain)) == UCS_OK);
    void *receive = ucp_stream_recv_nbx(closing, large, 8, &length, &plain);
    CHECK(outcome(ucp_ep_close_nbx(closing, &plain)) == UCS_OK && outcome(receive) == UCS_ERR_CANCELED);
}

static void a_close_leaves_an_unmatched_send_to_be_received(void)
{
    unsigned char *sent = pattern(6, LARGE);
    ucp_ep_h closing = connect_to(a, address_of(b));
    void *send = ucp_tag_send_nbx(closing, sent, LARGE, 6, &plain);
    await_message(6);
    CHECK(outcome(ucp_ep_close_nbx(closing, &plain)) == UCS_OK);
    idle();
    CHECK(outcome(ucp_tag_recv_nbx(b, large, LARGE, 6, -1, &plain)) == UCS_OK && has_pattern(large, 6, LARGE));
    CHECK(outcome(send) == UCS_OK);
    free(sent);
}

static void small_sends_are_buffered_without_limit(void)
{
    const int count = 300000;
    for (int index = 0; index < count; index++)
        CHECK(outcome(ucp_tag_send_nbx(ep, large, 1024, 7, &plain)) == UCS_OK);
    for (int index = 0; index < count; index++)
        CHECK(outcome(ucp_tag_recv_nbx(b, large, 1024, 7, -1, &plain)) == UCS_OK);
}

/* This is how Open MPI posts MPI_Send. Two ranks may then both send before they receive. */
static void a_blocking_send_below_256_kib_needs_no_receive(void)
{
    const size_t size = (256 << 10) - 1;
    unsigned char *sent = pattern(5, size);
    ucp_request_param_t blocking = {.op_attr_mask = UCP_OP_ATTR_FLAG_FAST_CMPL};
    CHECK(outcome(ucp_tag_send_nbx(ep, sent, size, 77, &blocking)) == UCS_OK);
    free(sent);
    CHECK(outcome(ucp_tag_recv_nbx(b, large, size, 77, -1, &plain)) == UCS_OK && has_pattern(large, 5, size));
}

enum { BLOCKS = 300, BLOCK = 3000 };

/* This is how NIXL posts a transfer. The blocks lie in the opposite order at the peer. */
static void batched_accesses_have_all_landed_after_a_flush(void)
{
    unsigned char *sent = pattern(6, BLOCKS * BLOCK), *read = calloc(BLOCKS, BLOCK);
    ucp_mem_h memory = map(large, LARGE, 0);
    ucp_request_param_t batched = {.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND};
    void *packed;
    size_t length;
    ucp_rkey_h key;
    CHECK(ucp_rkey_pack(context, memory, &packed, &length) == UCS_OK && ucp_ep_rkey_unpack(ep, packed, &key) == UCS_OK);
    for (int is_get = 0; is_get < 2; is_get++) {
        void *requests[BLOCKS];
        for (int index = 0; index < BLOCKS; index++) {
            uintptr_t remote = (uintptr_t)large + (BLOCKS - 1 - index) * BLOCK;
            void *request = is_get ? ucp_get_nbx(ep, read + index * BLOCK, BLOCK, remote, key, &batched)
                                   : ucp_put_nbx(ep, sent + index * BLOCK, BLOCK, remote, key, &batched);
            CHECK(!UCS_PTR_IS_ERR(request));
            requests[index] = request;
        }
        CHECK(outcome(ucp_ep_flush_nbx(ep, &plain)) == UCS_OK);
        for (int index = 0; index < BLOCKS; index++)
            CHECK(!requests[index] || (ucp_request_check_status(requests[index]) == UCS_OK && outcome(requests[index]) == UCS_OK));
    }
    CHECK(memcmp(large, sent + (BLOCKS - 1) * BLOCK, BLOCK) == 0 && has_pattern(read, 6, BLOCKS * BLOCK));

    /* UCX takes an SGL only on some transports. */
    if (getenv("LD_PRELOAD")) {
        void *buffers[] = {sent, sent + 7};
        size_t lengths[] = {50000, 10}, counts[] = {1, 3}, strides[] = {0, 20}, totals[] = {50000, 30};
        uint64_t addresses[] = {(uintptr_t)large + 100, (uintptr_t)large};
        ucp_rkey_h keys[] = {key, key};
        ucp_dt_local_sgl_t local = {.field_mask = 31 & ~UCP_DT_LOCAL_SGL_FIELD_MEMHS, buffers, lengths, NULL, counts, strides};
        ucp_dt_remote_sgl_t remote = {.field_mask = 7, addresses, totals, keys};
        ucp_request_param_t list = {
            .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE |
                            UCP_OP_ATTR_FIELD_REMOTE_COUNT,
            .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(), .remote = &remote, .remote_count = 2};
        CHECK(outcome(ucp_put_nbx(ep, &local, 2, 0, NULL, &list)) == UCS_OK && outcome(ucp_ep_flush_nbx(ep, &plain)) == UCS_OK);
        CHECK(has_pattern(large + 100, 6, 50000) && memcmp(large + 20, sent + 47, 10) == 0);
        buffers[0] = memset(read, 0, 50000), list.remote_count = 1;
        CHECK(outcome(ucp_get_nbx(ep, &local, 1, 0, NULL, &list)) == UCS_OK && has_pattern(read, 6, 50000));
        CHECK(outcome(ucp_put_nbx(ep, &local, 2, 0, NULL, &list)) == UCS_ERR_INVALID_PARAM);
        lengths[0] = totals[0] = SIZE_MAX;
        CHECK(outcome(ucp_put_nbx(ep, &local, 1, 0, NULL, &list)) == UCS_ERR_EXCEEDS_LIMIT);
    }
    ucp_rkey_destroy(key), ucp_rkey_buffer_release(packed), free(sent), free(read);
    ucp_mem_unmap(context, memory);
}

static size_t arrived;

static ucs_status_t note_length(void *unused, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(((char *)data)[length - 1] == 7);
    arrived = length;
    return UCS_OK;
}

static void an_eager_message_may_be_above_a_gigabyte(void)
{
    const size_t size = (size_t)1127 << 20;
    ucp_request_param_t eager = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_EAGER};
    char *bytes = calloc(size, 1);
    bytes[size - 1] = 7;
    on_active_message(b, 2, note_length);
    CHECK(outcome(ucp_am_send_nbx(ep, 2, NULL, 0, bytes, size, &eager)) == UCS_OK);
    UNTIL(arrived == size);
    free(bytes);
}

static ucs_status_t failure;
static ucp_conn_request_h request;

static void note_failure(void *unused, ucp_ep_h failed, ucs_status_t status) { failure = status; }

static void note_request(ucp_conn_request_h new_request, void *unused) { request = new_request; }

static const ucp_ep_params_t handled = {
    .field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
    .err_mode = UCP_ERR_HANDLING_MODE_PEER, .err_handler.cb = note_failure};
static const ucp_request_param_t by_force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};

static ucp_ep_h dial(struct sockaddr_storage *server, struct sockaddr_in *local)
{
    ucp_ep_params_t params = handled;
    params.field_mask |= UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
    params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
    params.sockaddr = (ucs_sock_addr_t){(struct sockaddr *)server, sizeof *local};
    params.local_sockaddr = (ucs_sock_addr_t){(struct sockaddr *)local, sizeof *local};
    ucp_ep_h client;
    CHECK(ucp_ep_create(a, &params, &client) == UCS_OK);
    return client;
}

static void a_client_has_its_address_and_hears_of_a_close_and_a_refusal(void)
{
    struct sockaddr_in any = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}, local = any;
    socklen_t length = sizeof local;
    int spare = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(spare, (struct sockaddr *)&any, length) == 0 && getsockname(spare, (struct sockaddr *)&local, &length) == 0 && close(spare) == 0);

    ucp_listener_params_t listen = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&any, sizeof any}, .conn_handler.cb = note_request};
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener;
    CHECK(ucp_listener_create(b, &listen, &listener) == UCS_OK && ucp_listener_query(listener, &bound) == UCS_OK);
    ucp_ep_h client = dial(&bound.sockaddr, &local), server;
    UNTIL(request != NULL);
    ucp_conn_request_attr_t who = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    CHECK(ucp_conn_request_query(request, &who) == UCS_OK && who.client_id == 0);
    CHECK(((struct sockaddr_in *)&who.client_address)->sin_port == local.sin_port);

    ucp_ep_params_t accept = handled;
    accept.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST, accept.conn_request = request;
    CHECK(ucp_ep_create(b, &accept, &server) == UCS_OK && outcome(ucp_ep_flush_nbx(client, &plain)) == UCS_OK);
    CHECK(outcome(ucp_tag_send_nbx(client, "x", 1, 8, &plain)) == UCS_OK);
    void *unmatched = ucp_tag_send_nbx(server, large, LARGE, 9, &plain);
    idle();
    void *closing = ucp_ep_close_nbx(client, &plain);
    UNTIL(failure != UCS_OK);
    CHECK(failure == UCS_ERR_CONNECTION_RESET && outcome(unmatched) != UCS_OK);
    CHECK(outcome(ucp_tag_send_nbx(server, "x", 1, 9, &plain)) != UCS_OK);
    CHECK(outcome(ucp_tag_recv_nbx(b, large, 1, 8, -1, &plain)) == UCS_OK);
    CHECK(outcome(ucp_ep_close_nbx(server, &by_force)) == UCS_OK && outcome(closing) == UCS_OK);

    ucp_listener_destroy(listener);
    failure = UCS_OK, client = dial(&bound.sockaddr, &any);
    UNTIL(failure != UCS_OK);
    CHECK(failure == UCS_ERR_NOT_CONNECTED && outcome(ucp_ep_close_nbx(client, &by_force)) == UCS_OK);
}

static void two_endpoints_without_loopback_lead_to_each_other(void)
{
    struct parcel address = address_of(a);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_FLAGS,
        .address = (ucp_address_t *)address.bytes, .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    ucp_ep_h ends[2];
    CHECK(ucp_ep_create(a, &params, &ends[0]) == UCS_OK && ucp_ep_create(a, &params, &ends[1]) == UCS_OK);
    for (int from = 0; from < 2; from++) {
        ucp_stream_poll_ep_t ready[2];
        size_t length;
        CHECK(outcome(ucp_stream_send_nbx(ends[from], "x", 1, &plain)) == UCS_OK);
        UNTIL(ucp_stream_worker_poll(a, ready, 2, 0) == 1);
        /* It is listed once for each arrival. */
        CHECK(ready[0].ep == ends[1 - from] && ucp_stream_worker_poll(a, ready, 2, 0) == 0);
        CHECK(outcome(ucp_stream_recv_nbx(ends[1 - from], large, 1, &length, &plain)) == UCS_OK);
    }
}

#define FEATURES (UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_STREAM)

static void own_a_word(int socket, int unused)
{
    context = make_context(FEATURES);
    a = make_worker(context);
    ucp_mem_h memory = map(NULL, 8, UCP_MEM_MAP_ALLOCATE);
    uint64_t *word = address_in(memory);
    void *key;
    size_t length;
    CHECK(ucp_rkey_pack(context, memory, &key, &length) == UCS_OK);
    swap(socket, address_of(a)), swap(socket, parcel_of(key, length)), swap(socket, parcel_of(&word, sizeof word));
    meet(socket, a);
    CHECK(*word == 42);
}

/* The program hangs here if a call waits for the peer. */
static void no_query_waits_for_a_stopped_peer(struct child peer)
{
    struct parcel none = {{0}}, address = swap(peer.socket, none), packed = swap(peer.socket, none), word = swap(peer.socket, none);
    CHECK(kill(peer.id, SIGSTOP) == 0 && waitpid(peer.id, NULL, WUNTRACED) == peer.id);
    ucp_ep_h stopped = connect_to(a, address);
    ucp_rkey_h key;
    CHECK(ucp_ep_rkey_unpack(stopped, packed.bytes, &key) == UCS_OK && transport_of(stopped) != NULL);
    ucp_ep_evaluate_perf_param_t size = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, 8};
    ucp_ep_evaluate_perf_attr_t time = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME};
    CHECK(ucp_ep_evaluate_perf(stopped, &size, &time) == UCS_OK && time.estimated_time > 0);
    FILE *nowhere = fopen("/dev/null", "w");
    ucp_ep_print_info(stopped, nowhere);
    fclose(nowhere);

    uint64_t value = 42, remote;
    memcpy(&remote, word.bytes, sizeof remote);
    void *put = ucp_put_nbx(stopped, &value, sizeof value, remote, key, &plain);
    CHECK(kill(peer.id, SIGCONT) == 0 && outcome(put) == UCS_OK && outcome(ucp_ep_flush_nbx(stopped, &plain)) == UCS_OK);
    ucp_rkey_destroy(key);
    CHECK(outcome(ucp_ep_close_nbx(stopped, &plain)) == UCS_OK);
    meet(peer.socket, a);
    join(peer);
}

/* MPICH writes it in hexadecimal into a name of 256 bytes. */
static void an_address_for_tcp_fits_into_an_mpi_port(void)
{
    ucp_address_t *address;
    size_t length;
    CHECK(ucp_worker_get_address(a, &address, &length) == UCS_OK && length <= 118);
    ucp_worker_release_address(a, address);
}

int main(void)
{
    give_up_after(PATIENCE);
    struct child peer = spawn(own_a_word, 0);
    context = make_context(FEATURES);
    a = make_worker(context), b = make_worker(context);
    ep = connect_to(a, address_of(b));
    int is_on_tcp = strcmp(transport_of(ep), "tcp") == 0;

    no_query_waits_for_a_stopped_peer(peer);
    an_empty_mapping_has_no_address();
    a_fixed_mapping_leaves_no_gap_for_another_thread();
    unpack_gets_whole_elements_and_its_status_is_the_receives();
    an_access_may_run_on_into_the_next_mapping();
    a_send_is_never_cancelled();
    a_large_receive_never_calls_back_before_it_returns();
    a_close_leaves_an_unmatched_send_to_be_received();
    a_close_cancels_its_own_streams_receive();
    small_sends_are_buffered_without_limit();
    a_blocking_send_below_256_kib_needs_no_receive();
    batched_accesses_have_all_landed_after_a_flush();
    an_eager_message_may_be_above_a_gigabyte();
    two_endpoints_without_loopback_lead_to_each_other();
    if (is_on_tcp) {
        an_address_for_tcp_fits_into_an_mpi_port();
        a_client_has_its_address_and_hears_of_a_close_and_a_refusal();
    } else {
        the_first_send_may_be_released_twice();
    }
    puts("all is as on UCX");
}
