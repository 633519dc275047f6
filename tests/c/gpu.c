/* Two processes pass UCP device pointers unannounced. They load CUDA only after they have connected. */

#define _GNU_SOURCE
#include "processes.h"
#include "cuda_driver.h"
#include <sys/mman.h>

#define SIZE (1 << 20)

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;
static int line, side;

static void await(ucs_status_ptr_t request) { finish(worker, progress_or_yield, request); }

/* Each side sends `sent` to the other's `room`. */
static void trade(void *sent, void *room, size_t count, const ucp_request_param_t *param)
{
    ucs_status_ptr_t receive = ucp_tag_recv_nbx(worker, room, count, 1, -1, param);
    await(ucp_tag_send_nbx(endpoint, sent, count, 1, param));
    await(receive);
}

static ucp_mem_h map(void *address, ucs_memory_type_t type, ucp_mem_attr_t *attr)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = address,
        .length = SIZE,
        .flags = address == NULL ? UCP_MEM_MAP_ALLOCATE : 0,
        .memory_type = type,
    };
    ucp_mem_h handle;
    attr->field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_MEM_TYPE;
    CHECK(ucp_mem_map(context, &params, &handle) == UCS_OK && ucp_mem_query(handle, attr) == UCS_OK);
    return handle;
}

static void the_library_leaves_cuda_unloaded(void)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    long sent = side, received;
    trade(&sent, &received, sizeof sent, &plain);
    CHECK(ucp_context_query(context, &attr) == UCS_OK && attr.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
    CHECK(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) == NULL);
}

static void messages_of_each_size_arrive(void)
{
    const size_t sizes[] = {1, 8, 1000, 8193, 100000, 3000000};
    for (int index = 0; index < (int)COUNT(sizes); index++) {
        char *sent = upload(side + index, sizes[index]), *room = upload(99, sizes[index]);
        trade(sent, room, sizes[index], &plain);
        CHECK(holds_pattern(room, 1 - side + index, sizes[index]));

        ucp_request_param_t iov = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
        size_t half = sizes[index] / 2, rest = sizes[index] - half;
        trade((ucp_dt_iov_t[]){{room, half}, {room + half, rest}}, (ucp_dt_iov_t[]){{sent, rest}, {sent + rest, half}}, 2, &iov);
        CHECK(holds_pattern(sent, side + index, sizes[index]));
        release(sent), release(room);
    }
}

/* A real driver keeps its addresses reserved, so only the simulated one lets the host have them. */
static void an_address_can_change_its_kind(void)
{
    char *sent = upload(side, SIZE), *room = upload(99, SIZE), *host;
    trade(sent, room, SIZE, &plain);
    release(room);
    host = mmap(room, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    trade(sent, host, SIZE, &plain);
    CHECK(has_pattern(host, 1 - side, SIZE) && munmap(host, SIZE) == 0);
    room = upload(99, SIZE);
    trade(sent, room, SIZE, &plain);
    CHECK(holds_pattern(room, 1 - side, SIZE));
    release(sent), release(room);
}

static void each_type_is_allocated_and_detected(void)
{
    const ucs_memory_type_t types[] = {UCS_MEMORY_TYPE_HOST, UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_CUDA_MANAGED};
    for (int index = 0; index < (int)COUNT(types); index++) {
        ucp_mem_attr_t made, found;
        ucp_mem_h allocated = map(NULL, types[index], &made), detected = map(made.address, UCS_MEMORY_TYPE_UNKNOWN, &found);
        CHECK(made.mem_type == types[index] && found.mem_type == types[index]);

        ucp_request_param_t told = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = types[index]};
        ucp_request_param_t handle = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = detected};
        ucp_request_attr_t pending = {.field_mask = UCP_REQUEST_ATTR_FIELD_MEM_TYPE};
        void *request = ucp_tag_recv_nbx(worker, made.address, SIZE, 2, -1, &plain);
        CHECK(ucp_request_query(request, &pending) == UCS_OK && pending.mem_type == types[index]);
        ucp_request_cancel(worker, request), ucp_request_free(request);

        char *second = (char *)made.address + SIZE / 2;
        write_pattern(made.address, side, SIZE / 2);
        trade(made.address, second, SIZE / 2, &told);
        trade(second, made.address, SIZE / 2, &handle);
        CHECK(holds_pattern(second, 1 - side, SIZE / 2) && holds_pattern(made.address, side, SIZE / 2));
        ucp_mem_unmap(context, detected), ucp_mem_unmap(context, allocated);
    }
}

static void puts_gets_and_atomics_reach_a_region(void)
{
    char *region = upload(99, SIZE), *local = upload(side, SIZE);
    ucp_mem_attr_t attr;
    ucp_mem_h handle = map(region, UCS_MEMORY_TYPE_UNKNOWN, &attr);
    void *packed;
    size_t length;
    uint64_t remote;
    ucp_rkey_h key;
    CHECK(ucp_rkey_pack(context, handle, &packed, &length) == UCS_OK);
    CHECK(ucp_ep_rkey_unpack(endpoint, swap(line, parcel_of(packed, length)).bytes, &key) == UCS_OK);
    memcpy(&remote, swap(line, parcel_of(&region, sizeof region)).bytes, sizeof remote);

    ucp_request_param_t more = {.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND};
    ucs_status_ptr_t puts[64];
    for (size_t index = 0, block = SIZE / COUNT(puts); index < COUNT(puts); index++)
        puts[index] = ucp_put_nbx(endpoint, local + index * block, block, remote + index * block, key, &more);
    await(ucp_ep_flush_nbx(endpoint, &plain));
    for (size_t index = 0; index < COUNT(puts); index++)
        await(puts[index]);
    meet(line, worker);
    CHECK(holds_pattern(region, 1 - side, SIZE));
    write_pattern(local, 99, SIZE);
    await(ucp_get_nbx(endpoint, local, SIZE, remote, key, &plain));
    CHECK(holds_pattern(local, side, SIZE));

    /* The operand, the new value and the target are all on the GPU. */
    ucp_request_param_t swapping = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(8),
        .reply_buffer = local + 8,
    };
    void *pointer;
    write_pattern(local + 8, 42, 8);
    await(ucp_atomic_op_nbx(endpoint, UCP_ATOMIC_OP_CSWAP, local, 1, remote, key, &swapping));
    meet(line, worker);
    CHECK(holds_pattern(local + 8, side, 8) && holds_pattern(region, 42, 8));
    CHECK(ucp_rkey_ptr(key, remote, &pointer) != UCS_OK);
    meet(line, worker);
    ucp_rkey_destroy(key), ucp_rkey_buffer_release(packed), ucp_mem_unmap(context, handle);
    release(region), release(local);
}

static void run(int socket, int argument)
{
    line = socket, side = argument;
    context = make_context(UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64);
    worker = make_worker(context);
    endpoint = connect_to(worker, swap(line, address_of(worker)));
    the_library_leaves_cuda_unloaded();
    start_cuda();
    messages_of_each_size_arrive();
    an_address_can_change_its_kind();
    each_type_is_allocated_and_detected();
    puts_gets_and_atomics_reach_a_region();
    meet(line, worker);
}

int main(void)
{
    give_up_after(PATIENCE);
    struct child child = spawn(run, 1);
    run(child.socket, 0);
    join(child);
    puts("GPU memory has passed");
}
