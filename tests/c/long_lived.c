/* What a process keeps for endpoints that it never uses, and for clients that have gone. */
#define _GNU_SOURCE
#include "processes.h"
#include <dirent.h>
#include <malloc.h>

static ucp_context_h context;
static ucp_worker_h server, client;
static ucp_ep_h first_reply, last_reply;

static long heap(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

static int descriptors(void)
{
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static unsigned progress_both(ucp_worker_h unused) { return ucp_worker_progress(server) + progress_or_yield(client); }

static ucs_status_t on_request(void *unused, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param)
{
    last_reply = param->reply_ep;
    first_reply = first_reply ? first_reply : last_reply;
    return UCS_OK;
}

static void visit(struct parcel address, int visitors)
{
    ucp_request_param_t reply = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_REPLY};
    for (void *request; visitors > 0; visitors--) {
        client = make_worker(context);
        ucp_ep_h endpoint = connect_to(client, address);
        last_reply = NULL;
        finish(NULL, progress_both, ucp_am_send_nbx(endpoint, 1, NULL, 0, NULL, 0, &reply));
        while (last_reply == NULL)
            progress_both(NULL);
        finish(NULL, progress_both, ucp_ep_close_nbx(endpoint, &plain));
        ucp_worker_destroy(client);
        while (!UCS_PTR_IS_ERR(request = ucp_ep_flush_nbx(last_reply, &plain))) {
            if (request != NULL)
                ucp_request_free(request);
            progress_or_yield(server);
        }
    }
}

int main(void)
{
    give_up_after(PATIENCE);
    context = make_context(UCP_FEATURE_AM);
    server = make_worker(context);
    struct parcel address = address_of(server);
    on_active_message(server, 1, on_request);

    client = make_worker(context);
    int open = descriptors();
    long before = heap();
    for (int count = 0; count < 100000; count++)
        connect_to(client, address);
    finish(NULL, progress_both, ucp_worker_flush_nbx(client, &plain));
    printf("an unused endpoint takes %ld bytes\n", (heap() - before) / 100000);
    CHECK(heap() - before <= 100000 * 1024);
    CHECK(descriptors() <= open);
    CHECK(progress_both(NULL) == 0);
    ucp_worker_destroy(client);

    visit(address, 50);
    before = heap();
    visit(address, 3000);
    printf("a departed client leaves %ld bytes\n", (heap() - before) / 3000);
    CHECK(heap() - before < 3000 * 100);
    /* The program may still have the endpoint of a client that has long gone. */
    CHECK(UCS_PTR_STATUS(ucp_am_send_nbx(first_reply, 1, NULL, 0, NULL, 0, &plain)) == UCS_ERR_CONNECTION_RESET);
    puts("nothing is kept");
}
