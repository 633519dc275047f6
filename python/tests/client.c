/* A program for UCX that connects a worker to itself. It declares what it uses, to need no headers. */
#include <stddef.h>
#include <stdint.h>

int ucp_init_version(unsigned, unsigned, const void *, const void *, void **);
int ucp_worker_create(void *, const void *, void **);
int ucp_worker_get_address(void *, void **, size_t *);
int ucp_ep_create(void *, const void *, void **);
int ucp_ep_flush(void *);

int main(void) {
    /* Each structure starts with a mask of its fields that are set. */
    uint64_t with_tags[32] = {1, 1}, defaults[32] = {0}, to_address[32] = {1};
    void *context, *worker, *address, *endpoint;
    size_t length;
    if (ucp_init_version(1, 22, with_tags, NULL, &context) || ucp_worker_create(context, defaults, &worker) ||
        ucp_worker_get_address(worker, &address, &length))
        return 42;
    to_address[1] = (uintptr_t)address;
    return ucp_ep_create(worker, to_address, &endpoint) || ucp_ep_flush(endpoint);
}
