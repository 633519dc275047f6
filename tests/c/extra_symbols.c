/* Calls the functions that clients import though ucp.h lacks them. With the path of UCX's libucs, it loads that
 * privately, as Python packages do, and checks that the log goes to a handler pushed there. */

#include "workers.h"
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>

void ucs_log_dispatch(const char *file, unsigned line, const char *function, int level, void *component,
                      const char *format, ...);
ucs_status_t ucp_device_local_mem_list_create(const void *params, void **list);
ucs_status_t ucp_device_remote_mem_list_create(const void *params, void **list);
void ucp_device_mem_list_release(void *list);

static int handler(const char *file, unsigned line, const char *function, int level, const void *component,
                   const char *format, va_list arguments)
{
    int error = errno;
    printf("the handler has %s:%u %s %d: ", file, line, function, level);
    errno = error;
    vprintf(format, arguments);
    putchar('\n');
    return 0;
}

int main(int count, char **arguments)
{
    uint64_t params[16] = {0};
    void *list = NULL;
    ucp_cleanup(make_context(UCP_FEATURE_RMA | UCP_FEATURE_DEVICE | UCP_FEATURE_EXPORTED_MEMH));
    CHECK(ucp_device_local_mem_list_create(params, &list) == UCS_ERR_UNSUPPORTED);
    CHECK(ucp_device_remote_mem_list_create(params, &list) == UCS_ERR_UNSUPPORTED && list == NULL);
    ucp_device_mem_list_release(list);

    if (count == 2) {
        void *library = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
        CHECK(library != NULL);
        ((void (*)(void *))dlsym(library, "ucs_log_push_handler"))(handler);
    }
    /* There are more numbers of each kind than registers. */
    errno = ENOENT;
    ucs_log_dispatch("src/client.c", 42, "main", 5, NULL, "%s %d %d %zu %g %g %g %g %g %g %g %g %g %d %g %m", "text", -1, 2,
                     (size_t)1 << 40, 0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5, 3, 9.5);
}
