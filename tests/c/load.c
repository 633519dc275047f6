/* A pile of work whose instructions callgrind counts: `load KIND COUNT`. It runs as instructions.c does. */

#include "workers.h"
#include <valgrind/callgrind.h>

static ucp_worker_h workers[2];
static ucp_ep_h endpoint;
static uint64_t word;
static size_t length;

static unsigned progress_both(ucp_worker_h unused) { return progress_or_yield(workers[0]) + progress_or_yield(workers[1]); }

static void *receive(ucp_tag_t tag) { return ucp_tag_recv_nbx(workers[1], &word, sizeof word, tag, -1, &plain); }
static void *send_eager(ucp_tag_t tag) { return ucp_tag_send_nbx(endpoint, &word, sizeof word, tag, &plain); }
static void *send_sync(ucp_tag_t tag) { return ucp_tag_send_sync_nbx(endpoint, &word, sizeof word, tag, &plain); }
static void *read_stream(ucp_tag_t unused) { return ucp_stream_recv_nbx(endpoint, &word, sizeof word, &length, &plain); }

/* Each is met by its counterpart, the newest first. */
static void meet(size_t count, void **requests, void *(*first)(ucp_tag_t), void *(*second)(ucp_tag_t))
{
    for (size_t tag = 0; tag < count; tag++)
        requests[tag] = first(tag);
    while (progress_both(NULL) > 0) {}
    for (size_t tag = count; tag-- > 0;)
        finish(NULL, progress_both, second(tag));
    for (size_t tag = 0; tag < count; tag++)
        finish(NULL, progress_both, requests[tag]);
}

static void expect_cancelled(size_t count, void **requests)
{
    for (size_t tag = 0; tag < count; tag++) {
        while (ucp_request_check_status(requests[tag]) == UCS_INPROGRESS)
            progress_both(NULL);
        CHECK(ucp_request_check_status(requests[tag]) == UCS_ERR_CANCELED);
        ucp_request_free(requests[tag]);
    }
}

/* As in UCX, only a forced close cancels a send. */
static void abort_sends(size_t count, void **requests)
{
    for (size_t tag = 0; tag < count; tag++)
        CHECK(UCS_PTR_IS_PTR(requests[tag] = send_sync(tag)));
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    finish(NULL, progress_both, ucp_ep_close_nbx(endpoint, &force));
    expect_cancelled(count, requests);
}

/* Half from the oldest on, and half from the newest. */
static void cancel(size_t count, void **requests, void *(*post)(ucp_tag_t), ucp_worker_h worker)
{
    for (size_t tag = 0; tag < count; tag++)
        CHECK(UCS_PTR_IS_PTR(requests[tag] = post(tag)));
    for (size_t step = 0; step < count; step++)
        ucp_request_cancel(worker, requests[step < count / 2 ? step : count / 2 + count - 1 - step]);
    expect_cancelled(count, requests);
}

int main(int arguments, char **words)
{
    CHECK(arguments == 3);
    size_t count = strtoull(words[2], NULL, 10);
    void **requests = calloc(count, sizeof *requests);
    give_up_after(50);
    ucp_context_h context = make_context(UCP_FEATURE_TAG | UCP_FEATURE_STREAM);
    for (int side = 0; side < 2; side++)
        workers[side] = make_worker(context);
    endpoint = connect_to(workers[0], address_of(workers[1]));
    meet(1, requests, receive, send_eager);

    char transport[16];
    snprintf(transport, sizeof transport, "%s", transport_of(endpoint));
    CALLGRIND_TOGGLE_COLLECT;
    if (!strcmp(words[1], "expected"))
        meet(count, requests, receive, send_eager);
    else if (!strcmp(words[1], "unexpected"))
        meet(count, requests, send_eager, receive);
    else if (!strcmp(words[1], "rendezvous"))
        meet(count, requests, send_sync, receive);
    else if (!strcmp(words[1], "cancelled-receives"))
        cancel(count, requests, receive, workers[1]);
    else if (!strcmp(words[1], "cancelled-sends"))
        abort_sends(count, requests);
    else if (!strcmp(words[1], "cancelled-reads"))
        cancel(count, requests, read_stream, workers[0]);
    else
        CHECK(!"the kind is known");
    CALLGRIND_TOGGLE_COLLECT;
    CHECK(!strcmp(transport, "shm"));
    printf("%zu are done\n", count);
}
