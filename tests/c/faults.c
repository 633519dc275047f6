/* The faults that a C program meets: a peer that leaves, stalls or is killed, and its own fork. */

#define _GNU_SOURCE
#include "processes.h"
#include <sys/resource.h>

#define LARGE (32 << 20)
#define FEATURES (UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64)

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_rkey_h key;
static uint64_t remote;
static int failures, endings;
static char large[LARGE];
/* As a Fortran program may have. Each thread's stack must have room for it. */
__thread char thread_private[4 << 20];

static void on_sent(void *request, ucs_status_t status, void *result)
{
    CHECK(*(ucs_status_t *)result == UCS_INPROGRESS);
    *(ucs_status_t *)result = status;
    endings++;
}

static ucs_status_t outcome(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        progress_or_yield(worker);
    ucp_request_free(request);
    return status;
}

static void expect_every_call_to_fail(ucp_ep_h ep)
{
    static uint64_t word;
    size_t length;
    ucp_request_param_t atomic = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};
    ucs_status_ptr_t answers[] = {
        ucp_tag_send_nbx(ep, &word, 8, 1, &plain),
        ucp_tag_send_sync_nbx(ep, &word, 8, 1, &plain),
        ucp_am_send_nbx(ep, 1, NULL, 0, &word, 8, &plain),
        ucp_stream_send_nbx(ep, &word, 8, &plain),
        ucp_stream_recv_nbx(ep, &word, 8, &length, &plain),
        ucp_put_nbx(ep, &word, 8, remote, key, &plain),
        ucp_get_nbx(ep, &word, 8, remote, key, &plain),
        ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &word, 1, remote, key, &atomic),
        ucp_ep_flush_nbx(ep, &plain),
    };
    for (size_t index = 0; index < COUNT(answers); index++)
        CHECK(UCS_PTR_STATUS(answers[index]) == UCS_ERR_CONNECTION_RESET);
}

static void on_failure(void *argument, ucp_ep_h ep, ucs_status_t status)
{
    CHECK(status == UCS_ERR_CONNECTION_RESET);
    failures++;
    if (key != NULL)
        expect_every_call_to_fail(ep);
}

/* With failure reports, which must not cost shared memory. */
static ucp_ep_h connect_over(int socket)
{
    struct parcel address = swap(socket, address_of(worker));
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (ucp_address_t *)address.bytes,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_failure, NULL},
    };
    ucp_ep_h ep;
    CHECK(ucp_ep_create(worker, &params, &ep) == UCS_OK);
    CHECK(outcome(ucp_ep_flush_nbx(ep, &plain)) == UCS_OK && strncmp(transport_of(ep), getenv("UCX_TLS"), 3) == 0);
    return ep;
}

static void start(void)
{
    context = make_context(FEATURES);
    worker = make_worker(context);
}

static void send_close_and_exit(int socket, int unused)
{
    start();
    struct parcel address;
    hear(socket, &address, sizeof address, NULL);
    ucp_ep_h ep = connect_to(worker, address);
    for (int number = 0; number < 1000; number++)
        CHECK(outcome(ucp_tag_send_nbx(ep, &number, sizeof number, 1, &plain)) == UCS_OK);
    CHECK(outcome(ucp_ep_close_nbx(ep, &plain)) == UCS_OK);
}

/* It offers memory, starts a large send, and never progresses again. */
static void stall(int socket, int unused)
{
    /* By default the receiver would read the data, and need no progress here. */
    setenv("UCX_RNDV_SCHEME", "am", 1);
    start();
    ucp_ep_h ep = connect_over(socket);
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = large, .length = 64};
    ucp_mem_h memory;
    void *packed;
    size_t size;
    CHECK(ucp_mem_map(context, &map, &memory) == UCS_OK && ucp_rkey_pack(context, memory, &packed, &size) == UCS_OK);
    CHECK(UCS_PTR_IS_PTR(ucp_tag_send_nbx(ep, large, LARGE, 2, &plain)));
    ucp_worker_progress(worker);
    swap(socket, parcel_of(packed, size));
    pause();
}

static void a_late_receiver_gets_all_that_was_closed(struct child sender)
{
    struct parcel address = address_of(worker);
    tell(sender.socket, &address, sizeof address);
    join(sender);
    for (int expected = 0, number; expected < 1000; expected++)
        CHECK(outcome(ucp_tag_recv_nbx(worker, &number, sizeof number, 1, -1, &plain)) == UCS_OK && number == expected);
}

static void a_stall_is_explained_and_a_death_ends_everything_once(struct child peer)
{
    ucp_ep_h ep = connect_over(peer.socket);
    struct parcel packed = swap(peer.socket, (struct parcel){{0}});
    CHECK(ucp_ep_rkey_unpack(ep, packed.bytes, &key) == UCS_OK);
    /* The peer is a fork of this process. */
    remote = (uintptr_t)large;

    ucs_status_t results[2] = {UCS_INPROGRESS, UCS_INPROGRESS};
    void *sends[2], *receive = ucp_tag_recv_nbx(worker, malloc(LARGE), LARGE, 2, -1, &plain);
    for (int index = 0; index < 2; index++) {
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .cb.send = on_sent, .user_data = &results[index]};
        CHECK(UCS_PTR_IS_PTR(sends[index] = ucp_tag_send_nbx(ep, large, LARGE, 3, &param)));
    }
    size_t count;
    void *read = ucp_stream_recv_nbx(ep, large, 8, &count, &plain);
    ucp_request_cancel(worker, read);
    CHECK(outcome(read) == UCS_ERR_CANCELED);
    char *text = NULL;
    do {
        size_t length;
        free(text);
        FILE *stream = open_memstream(&text, &length);
        progress_or_yield(worker);
        ucp_worker_print_info(worker, stream);
        fclose(stream);
    } while (strstr(text, "waits for the peer to send data") == NULL);
    CHECK(endings == 0 && strstr(text, "send of 33554432 bytes with tag 0x3"));

    CHECK(kill(peer.id, SIGKILL) == 0);
    while (failures == 0)
        progress_or_yield(worker);
    CHECK(outcome(receive) == UCS_ERR_CONNECTION_RESET && outcome(sends[1]) == UCS_ERR_CONNECTION_RESET);
    CHECK(results[0] == UCS_ERR_CONNECTION_RESET && results[1] == UCS_ERR_CONNECTION_RESET && endings == 2);
    expect_every_call_to_fail(ep);
    ucp_rkey_destroy(key);
    key = NULL;
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    CHECK(outcome(ucp_ep_close_nbx(ep, &force)) == UCS_OK && failures == 1);
}

static void a_close_gives_up_on_a_peer_that_never_polls(struct child peer)
{
    ucp_ep_h ep = connect_over(peer.socket);
    swap(peer.socket, (struct parcel){{0}});
    void *send = ucp_stream_send_nbx(ep, large, LARGE, &plain);
    CHECK(outcome(ucp_ep_close_nbx(ep, &plain)) == UCS_ERR_TIMED_OUT && outcome(send) == UCS_ERR_TIMED_OUT);
}


static void talk_to_itself(int socket, int unused)
{
    int sent = 7, received = 0;
    ucp_ep_h ep = connect_to(worker, address_of(worker));
    void *receive = ucp_tag_recv_nbx(worker, &received, sizeof received, 4, -1, &plain);
    CHECK(outcome(ucp_tag_send_nbx(ep, &sent, sizeof sent, 4, &plain)) == UCS_OK && outcome(receive) == UCS_OK && received == 7);
}

static void clean_up_and_start_again(int socket, int unused)
{
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    start();
    talk_to_itself(socket, 0);
}

static void running_out_of_descriptors_is_a_status(void)
{
    struct rlimit usual, none;
    CHECK(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    none = (struct rlimit){0, usual.rlim_max};
    ucp_worker_h another;
    CHECK(setrlimit(RLIMIT_NOFILE, &none) == 0 && ucp_worker_create(context, &(ucp_worker_params_t){0}, &another) == UCS_ERR_EXCEEDS_LIMIT);
    CHECK(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    ucp_worker_destroy(make_worker(context));
}

int main(void)
{
    give_up_after(PATIENCE);
    setenv("UCX_CLOSE_TIMEOUT", "2s", 1);
    struct child sender = spawn(send_close_and_exit, 0), victim = spawn(stall, 0), sleeper = spawn(stall, 0);
    struct sigaction before[NSIG] = {0}, after;
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &before[number]);
    start();

    a_late_receiver_gets_all_that_was_closed(sender);
    join(spawn(clean_up_and_start_again, 0));
    a_stall_is_explained_and_a_death_ends_everything_once(victim);
    a_close_gives_up_on_a_peer_that_never_polls(sleeper);
    running_out_of_descriptors_is_a_status();
    talk_to_itself(-1, 0);
    for (int number = 1; number < NSIG; number++)
        CHECK(sigaction(number, NULL, &after) != 0 || after.sa_handler == before[number].sa_handler);
    puts("every fault was survived");
}
