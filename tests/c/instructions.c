/* Short messages whose instructions callgrind counts: `instructions tag|am MESSAGES`.
 *
 * Two workers take turns on one thread, so that no wait has a length that depends on the machine.
 * Run it with --collect-atstart=no. Collection belongs to a thread, which leaves out the service
 * thread. */

#include "workers.h"
#include <valgrind/callgrind.h>

#define TAG 7
#define HANDLER 3
/* Enough to fill the pools and to go round the rings. */
#define WARM_UP 4096

static ucp_worker_h workers[2];
static ucp_ep_h endpoints[2];
static uint64_t payload, inbox, arrivals;

static void on_tagged(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused)
{
    CHECK(status == UCS_OK && info->length == sizeof inbox);
    arrivals++;
    ucp_request_free(request);
}

static ucs_status_t on_active(void *unused, const void *header, size_t header_length, void *data, size_t length,
                              const ucp_am_recv_param_t *param)
{
    CHECK(length == sizeof inbox);
    memcpy(&inbox, data, sizeof inbox);
    arrivals++;
    return UCS_OK;
}

/* The calls of a ping-pong, in which the receiver has polled in vain before the message comes. */
static void exchange(int is_tagged, uint64_t messages)
{
    static const ucp_request_param_t receive = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = on_tagged};
    for (uint64_t end = arrivals + messages, next = arrivals; next < end; next++) {
        ucp_ep_h endpoint = endpoints[next % 2];
        ucp_worker_h receiver = workers[1 - next % 2];
        payload = (next + 1) * 0x9e3779b97f4a7c15;
        if (is_tagged)
            CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(receiver, &inbox, sizeof inbox, TAG, -1, &receive)));
        ucp_worker_progress(receiver);
        if (is_tagged)
            CHECK(ucp_tag_send_nbx(endpoint, &payload, sizeof payload, TAG, &plain) == NULL);
        else
            CHECK(ucp_am_send_nbx(endpoint, HANDLER, NULL, 0, &payload, sizeof payload, &plain) == NULL);
        while (arrivals == next)
            ucp_worker_progress(receiver);
        CHECK(arrivals == next + 1 && inbox == payload);
    }
}

static unsigned progress_both(ucp_worker_h unused) { return progress_or_yield(workers[0]) + progress_or_yield(workers[1]); }

int main(int count, char **arguments)
{
    CHECK(count == 3 && (!strcmp(arguments[1], "tag") || !strcmp(arguments[1], "am")));
    int is_tagged = !strcmp(arguments[1], "tag");
    uint64_t messages = strtoull(arguments[2], NULL, 10);
    give_up_after(50);

    ucp_context_h context = make_context(UCP_FEATURE_TAG | UCP_FEATURE_AM);
    for (int side = 0; side < 2; side++) {
        workers[side] = make_worker(context);
        on_active_message(workers[side], HANDLER, on_active);
    }
    /* One after the other, so that the second endpoint always takes over the first's connection. */
    for (int side = 0; side < 2; side++) {
        endpoints[side] = connect_to(workers[side], address_of(workers[1 - side]));
        ucs_status_ptr_t greeting = ucp_tag_recv_nbx(workers[1 - side], &inbox, sizeof inbox, TAG, -1, &plain);
        finish(NULL, progress_both, ucp_tag_send_nbx(endpoints[side], &payload, sizeof payload, TAG, &plain));
        finish(NULL, progress_both, greeting);
    }

    exchange(is_tagged, WARM_UP);
    CALLGRIND_TOGGLE_COLLECT;
    exchange(is_tagged, messages);
    CALLGRIND_TOGGLE_COLLECT;
    printf("%lu messages arrived over %s and %s\n", (unsigned long)(arrivals - WARM_UP), transport_of(endpoints[0]),
           transport_of(endpoints[1]));

    for (int side = 0; side < 2; side++)
        ucp_worker_destroy(workers[side]);
    ucp_cleanup(context);
    return 0;
}
