/* The calls, flags and sizes of UCX's ucx_perftest, with every payload different and checked. This
 * runs on UCX too.
 *
 * That benchmark sends one buffer over and over and looks at none of it, so it cannot tell a fast
 * library from one that loses data. Here the messages in flight have a slot of the buffer each. */

#define _GNU_SOURCE
#include "payloads.h"
#include "processes.h"

#define WINDOW 32
#define MOST_SLOTS 4096
#define TAG 0x1234
#define HANDLER 1
#define PING_PONGS 200

enum kind { TAGGED, ACTIVE, STREAM_LENT, STREAM_COPIED, PUT, GET, KINDS };

static const struct {
    const char *name;
    uint64_t feature;
} kinds[KINDS] = {
    {"tag", UCP_FEATURE_TAG},       {"am", UCP_FEATURE_AM},   {"stream data", UCP_FEATURE_STREAM},
    {"stream", UCP_FEATURE_STREAM}, {"put", UCP_FEATURE_RMA}, {"get", UCP_FEATURE_RMA},
};

/* There are more messages than slots, so an address comes again with other contents. */
static const struct shape {
    size_t size;
    uint64_t slots, messages;
} bursts[] = {
    {8, MOST_SLOTS, 3 * MOST_SLOTS}, {1 << 10, 512, 1536}, {8 << 10, 128, 384}, {64 << 10, 64, 192}, {1 << 20, WINDOW, 48}, {64 << 20, 2, 3},
};

/* Messages are numbered through the whole run, and each has the slot that its number gives. */
struct buffer {
    char *bytes;
    ucp_mem_h handle;
    int in_flight;
    char is_busy[MOST_SLOTS];
};

static int line, is_first_side;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;

static enum kind kind;
static struct shape shape;
static uint32_t more_flags;
static struct buffer local, exposed;
static uint64_t remote_address;
static ucp_rkey_h remote_key;
/* The number of the next message that a handler or a stream will bring. */
static uint64_t next_arrival;

#define UNTIL(condition) \
    while (!(condition)) \
    progress_or_yield(worker)

static char *slot(const struct buffer *buffer, uint64_t serial) { return buffer->bytes + serial % shape.slots * shape.size; }

static int holds(const struct buffer *buffer, uint64_t serial) { return is_payload(slot(buffer, serial), serial, 0, shape.size); }

static void occupy(struct buffer *buffer, uint64_t serial)
{
    UNTIL(buffer->in_flight < WINDOW && !buffer->is_busy[serial % shape.slots]);
    buffer->in_flight++, buffer->is_busy[serial % shape.slots] = 1;
}

static void vacate(struct buffer *buffer, uint64_t serial)
{
    CHECK(buffer->is_busy[serial % shape.slots]);
    buffer->in_flight--, buffer->is_busy[serial % shape.slots] = 0;
}

/* No memory handle is passed: the library has to find its own memory by the address. */
static ucp_request_param_t calling(void *callback, uint64_t serial)
{
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | more_flags,
        .datatype = ucp_dt_make_contig(1),
        .cb.send = (ucp_send_nbx_callback_t)callback,
        .user_data = (void *)serial,
    };
}

/* `request` is NULL if the call has ended at once. */
static void on_issued(void *request, ucs_status_t status, void *number)
{
    uint64_t serial = (uintptr_t)number;
    CHECK(status == UCS_OK);
    if (kind == GET)
        CHECK(holds(&local, serial));
    /* The buffer is ours again. A library that still reads it will deliver this. */
    memset(slot(&local, serial) + shape.size - 8, 0xdd, 8);
    vacate(&local, serial);
    if (request != NULL)
        ucp_request_free(request);
}

static void issue(uint64_t serial)
{
    ucp_request_param_t param = calling(on_issued, serial);
    uint64_t target = remote_address + serial % shape.slots * shape.size;
    char *bytes = slot(&local, serial);
    occupy(&local, serial);
    if (kind != GET)
        write_payload(bytes, serial, shape.size);
    ucs_status_ptr_t request = kind == TAGGED   ? ucp_tag_send_nbx(endpoint, bytes, shape.size, TAG, &param)
                               : kind == ACTIVE ? ucp_am_send_nbx(endpoint, HANDLER, NULL, 0, bytes, shape.size, &param)
                               : kind == PUT    ? ucp_put_nbx(endpoint, bytes, shape.size, target, remote_key, &param)
                               : kind == GET    ? ucp_get_nbx(endpoint, bytes, shape.size, target, remote_key, &param)
                                                : ucp_stream_send_nbx(endpoint, bytes, shape.size, &param);
    if (!UCS_PTR_IS_PTR(request))
        on_issued(NULL, UCS_PTR_STATUS(request), param.user_data);
}

static void on_received(void *unused, ucs_status_t status, size_t length, void *number)
{
    CHECK(status == UCS_OK && length == shape.size && holds(&exposed, (uintptr_t)number));
    vacate(&exposed, (uintptr_t)number);
}

static void on_tagged(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *number)
{
    CHECK(status == UCS_OK && info->sender_tag == TAG);
    on_received(NULL, status, info->length, number);
    ucp_request_free(request);
}

static void receive_tagged(uint64_t serial)
{
    ucp_request_param_t param = calling(on_tagged, serial);
    occupy(&exposed, serial);
    ucs_status_ptr_t request = ucp_tag_recv_nbx(worker, slot(&exposed, serial), shape.size, TAG, -1, &param);
    if (!UCS_PTR_IS_PTR(request))
        on_received(NULL, UCS_PTR_STATUS(request), shape.size, param.user_data);
}

/* Rendezvous descriptors that found no room. The sender's window keeps their numbers close together. */
static void *pending_rts[MOST_SLOTS];

static void fetch(uint64_t serial, void *descriptor)
{
    ucp_request_param_t param = calling(on_received, serial);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    occupy(&exposed, serial);
    ucs_status_ptr_t request = ucp_am_recv_data_nbx(worker, descriptor, slot(&exposed, serial), shape.size, &param);
    CHECK(UCS_PTR_IS_PTR(request));
    ucp_request_release(request);
}

static ucs_status_t on_active(void *unused, const void *header, size_t header_length, void *data, size_t length,
                              const ucp_am_recv_param_t *param)
{
    uint64_t serial = next_arrival++;
    CHECK(header_length == 0 && length == shape.size);
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
        CHECK(is_payload(data, serial, 0, length));
        return UCS_OK;
    }
    /* A handler cannot wait. */
    if (exposed.in_flight == WINDOW || exposed.is_busy[serial % shape.slots])
        pending_rts[serial % MOST_SLOTS] = data;
    else
        fetch(serial, data);
    return UCS_INPROGRESS;
}

static void receive_active(uint64_t serial)
{
    UNTIL(next_arrival > serial);
    void *descriptor = pending_rts[serial % MOST_SLOTS];
    pending_rts[serial % MOST_SLOTS] = NULL;
    if (descriptor != NULL)
        fetch(serial, descriptor);
}

/* A piece may begin and end anywhere in a message. */
static void receive_lent(uint64_t serial)
{
    static size_t offset;
    while (next_arrival <= serial) {
        size_t length;
        progress_or_yield(worker);
        char *piece = ucp_stream_recv_data_nb(endpoint, &length);
        CHECK(!UCS_PTR_IS_ERR(piece));
        if (piece == NULL)
            continue;
        for (size_t done = 0, step; done < length; done += step) {
            step = length - done < shape.size - offset ? length - done : shape.size - offset;
            CHECK(is_payload(piece + done, next_arrival, offset, step));
            offset = (offset + step) % shape.size;
            next_arrival += offset == 0;
        }
        ucp_stream_data_release(endpoint, piece);
    }
}

static void ignore(void *request, ucs_status_t status, size_t length) {}

static void receive_copied(uint64_t serial)
{
    for (size_t done = 0, length; done < shape.size; done += length) {
        ucs_status_ptr_t request =
            ucp_stream_recv_nb(endpoint, slot(&exposed, serial) + done, shape.size - done, ucp_dt_make_contig(1), ignore, &length, 0);
        ucs_status_t status = UCS_PTR_STATUS(request);
        if (UCS_PTR_IS_PTR(request)) {
            UNTIL((status = ucp_stream_recv_request_test(request, &length)) != UCS_INPROGRESS);
            ucp_request_release(request);
        }
        CHECK(status == UCS_OK && length <= shape.size - done);
    }
    CHECK(holds(&exposed, serial));
}

/* A put tells nobody, so its target watches the memory: the end first, since that is cheap. */
static void receive_put(uint64_t serial)
{
    size_t end = shape.size - 8;
    UNTIL(is_payload(slot(&exposed, serial) + end, serial, end, 8) && holds(&exposed, serial));
}

static void (*const receive[])(uint64_t) = {receive_tagged, receive_active, receive_lent, receive_copied, receive_put};

static void ping_pong(uint64_t first, uint64_t end)
{
    for (uint64_t serial = first; serial < end; serial++) {
        if (serial % 2 == is_first_side) {
            next_arrival = serial + 1;
            issue(serial);
        } else {
            receive[kind](serial);
            UNTIL(exposed.in_flight == 0);
        }
    }
}

/* The fence makes the last put a sign that the others have landed. */
static void put_all(uint64_t first, uint64_t end)
{
    if (is_first_side) {
        for (uint64_t serial = first; serial < end - 1; serial++)
            issue(serial);
        CHECK(ucp_worker_fence(worker) == UCS_OK);
        issue(end - 1);
    } else {
        receive_put(end - 1);
        for (uint64_t serial = first; serial < end - 1; serial++)
            CHECK(holds(&exposed, serial));
    }
}

static void get_all(uint64_t first, uint64_t end)
{
    for (uint64_t serial = first; !is_first_side && serial < end; serial++)
        write_payload(slot(&exposed, serial), serial, shape.size);
    meet(line, worker);
    for (uint64_t serial = first; is_first_side && serial < end; serial++)
        issue(serial);
    UNTIL(local.in_flight == 0);
}

static void burst(uint64_t first, uint64_t end)
{
    if (kind != PUT && kind != GET) {
        for (uint64_t serial = first; serial < end; serial++)
            (is_first_side ? issue : receive[kind])(serial);
        return;
    }
    /* The owner of the memory has to see to each slot before it is used again. */
    for (; first < end; first += shape.slots) {
        (kind == PUT ? put_all : get_all)(first, end - first < shape.slots ? end : first + shape.slots);
        meet(line, worker);
    }
}

/* The program's own memory is mapped only where a peer needs a key to it. */
static struct buffer make_buffer(int is_allocated, int needs_key)
{
    size_t length = shape.size * shape.slots;
    struct buffer buffer = {is_allocated ? NULL : calloc(length, 1)};
    if (!is_allocated && !needs_key)
        return buffer;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = buffer.bytes,
        .length = length,
        .flags = is_allocated ? UCP_MEM_MAP_ALLOCATE : 0,
    };
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    CHECK(ucp_mem_map(context, &params, &buffer.handle) == UCS_OK && ucp_mem_query(buffer.handle, &attr) == UCS_OK);
    if (is_allocated)
        buffer.bytes = attr.address;
    return buffer;
}

static void drop_buffer(const struct buffer *buffer, int is_allocated)
{
    CHECK(buffer->handle == NULL || ucp_mem_unmap(context, buffer->handle) == UCS_OK);
    if (!is_allocated)
        free(buffer->bytes);
}

static void swap_keys(void)
{
    void *packed;
    size_t length;
    CHECK(ucp_rkey_pack(context, exposed.handle, &packed, &length) == UCS_OK);
    CHECK(ucp_ep_rkey_unpack(endpoint, swap(line, parcel_of(packed, length)).bytes, &remote_key) == UCS_OK);
    ucp_rkey_buffer_release(packed);
    memcpy(&remote_address, swap(line, parcel_of(&exposed.bytes, sizeof exposed.bytes)).bytes, sizeof remote_address);
}

static void run_case(void (*run)(uint64_t, uint64_t), struct shape chosen, int is_allocated)
{
    static uint64_t first;
    int needs_key = kind == PUT || kind == GET;
    /* The last such line tells which case has failed. */
    if (is_first_side)
        fprintf(stderr, "%s, %s of %zu bytes from %s\n", kinds[kind].name, run == burst ? "burst" : "ping-pong", chosen.size,
                is_allocated ? "ucp_mem_map" : "malloc");
    shape = chosen, next_arrival = first, more_flags = run == burst ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0;
    local = make_buffer(is_allocated, 0), exposed = make_buffer(is_allocated, needs_key);
    if (needs_key)
        swap_keys();
    meet(line, worker);

    run(first, first + shape.messages);
    first += shape.messages;
    UNTIL(local.in_flight == 0 && exposed.in_flight == 0);
    CHECK(ucp_worker_flush(worker) == UCS_OK);
    meet(line, worker);
    if (needs_key)
        ucp_rkey_destroy(remote_key);
    /* Memory must outlive the peer's key to it. */
    meet(line, NULL);
    drop_buffer(&local, is_allocated), drop_buffer(&exposed, is_allocated);
}

/* Each kind has a context with just its feature, since that can change the lanes. */
static void take_part(int socket, int is_first)
{
    line = socket, is_first_side = is_first;
    for (kind = 0; kind < KINDS; kind++) {
        context = make_context(kinds[kind].feature);
        worker = make_worker(context);
        if (kind == ACTIVE)
            on_active_message(worker, HANDLER, on_active);
        endpoint = connect_to(worker, swap(line, address_of(worker)));
        for (int is_allocated = 1; is_allocated >= 0; is_allocated--) {
            for (size_t size = 8; kind != GET && size <= 1024; size *= 128)
                run_case(ping_pong, (struct shape){size, 1, 2 * PING_PONGS}, is_allocated);
            for (size_t index = 0; index < COUNT(bursts); index++)
                run_case(burst, bursts[index], is_allocated);
        }
        finish(worker, progress_or_yield, ucp_ep_close_nbx(endpoint, &plain));
        meet(line, worker);
        ucp_worker_destroy(worker);
        ucp_cleanup(context);
    }
}

int main(void)
{
    give_up_after(PATIENCE);
    struct child child = spawn(take_part, 0);
    take_part(child.socket, 1);
    join(child);
    puts("every payload was right");
    return 0;
}
