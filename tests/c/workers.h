/* Making workers and endpoints, and waiting on them. */

#include "check.h"
#include <sched.h>
#include <signal.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

static const ucp_request_param_t plain;

static inline void on_alarm(int number)
{
    static const char text[] = "it has waited too long\n";
    _exit(write(STDERR_FILENO, text, sizeof text - 1) < 0 ? 3 : 2);
}

/* One time-out for every wait that follows, so that no measured loop has to read a clock. */
static inline void give_up_after(unsigned seconds)
{
    signal(SIGALRM, on_alarm);
    alarm(seconds);
}

static inline ucp_context_h make_context(uint64_t features)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    ucp_context_h context;
    CHECK(ucp_init(&params, NULL, &context) == UCS_OK);
    return context;
}

static inline ucp_worker_h make_worker(ucp_context_h context)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_worker_h worker;
    CHECK(ucp_worker_create(context, &params, &worker) == UCS_OK);
    return worker;
}

/* An address or a packed key, in a form that can be copied to another process. */
struct parcel {
    char bytes[1024];
};

static inline struct parcel parcel_of(const void *bytes, size_t length)
{
    struct parcel parcel = {{0}};
    CHECK(length <= sizeof parcel.bytes);
    memcpy(parcel.bytes, bytes, length);
    return parcel;
}

static inline struct parcel address_of(ucp_worker_h worker)
{
    ucp_address_t *address;
    size_t length;
    CHECK(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
    struct parcel parcel = parcel_of(address, length);
    ucp_worker_release_address(worker, address);
    return parcel;
}

static inline ucp_ep_h connect_to(ucp_worker_h worker, struct parcel address)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (ucp_address_t *)address.bytes};
    ucp_ep_h endpoint;
    CHECK(ucp_ep_create(worker, &params, &endpoint) == UCS_OK);
    return endpoint;
}

/* The transport of the endpoint's first lane, which carries its messages. */
static inline const char *transport_of(ucp_ep_h endpoint)
{
    ucp_transport_entry_t lanes[16];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {lanes, COUNT(lanes), sizeof lanes[0]}};
    CHECK(ucp_ep_query(endpoint, &attr) == UCS_OK && attr.transports.num_entries > 0);
    return lanes[0].transport_name;
}

static inline void on_active_message(ucp_worker_h worker, unsigned id, ucp_am_recv_callback_t handler)
{
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = id,
        .cb = handler,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
    };
    CHECK(ucp_worker_set_am_recv_handler(worker, &param) == UCS_OK);
}

/* For waits on a process or thread that may need this processor. */
static inline unsigned progress_or_yield(ucp_worker_h worker)
{
    unsigned count = ucp_worker_progress(worker);
    if (count == 0)
        sched_yield();
    return count;
}

typedef unsigned (*progress_t)(ucp_worker_h);

/* The operation must succeed. */
static inline void finish(ucp_worker_h worker, progress_t progress, ucs_status_ptr_t request)
{
    CHECK(!UCS_PTR_IS_ERR(request));
    if (request == NULL)
        return;
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        progress(worker);
    CHECK(status == UCS_OK);
    ucp_request_free(request);
}
