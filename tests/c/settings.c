/* Prints what the library makes of many values for each setting, so that two libraries can be compared.
 *
 * `modify NAME...` prints the status of ucp_config_modify and the value that reads back.
 * `start NAME...` prints whether a worker can be made with the value in the environment.
 * `print` prints all settings, and `statuses` the words for each status. */

#include "workers.h"
#include <sys/wait.h>

static const char *const values[] = {
    "", "0", "1", "7", "-1", "+3", "12abc", "1.5", "8192", "2m", "3MB", "4kbytes", "4kk", "inf", "auto", "ten", "y", "no",
    "try", "2s", "250ms", "1e3us", "5sec", "20000000.00us", "10GB/s", "100Gbps", "v2", "device", "am", "host,cuda",
    "intra:1k,inter:-1", "intra:1,intra:2,3", "host:1", "40000-40100", "all", "all,tcp", "tcp,all", "^all", "^rocm,^cuda",
    "tcp,^sysv,rc_x,cuda_copy", "lo,mlx5_[0-3]:1", "*tag*", "relative/path", "/no/such/folder/file", "invalid-size",
};

static void print_setting(const ucp_config_t *config, const char *name)
{
    char *text, start[100];
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG);
    fclose(stream);
    snprintf(start, sizeof start, "UCX_%s=", name);
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n"))
        if (strncmp(line, start, strlen(start)) == 0)
            printf(" %s", line);
    free(text);
}

static void modify(const char *name, const char *value)
{
    ucp_config_t *config;
    CHECK(ucp_config_read(NULL, NULL, &config) == UCS_OK);
    ucs_status_t status = ucp_config_modify(config, name, value);
    printf("case %s=%s -> %d", name, value, status);
    if (status == UCS_OK)
        print_setting(config, name);
    putchar('\n');
    ucp_config_release(config);
}

/* It runs in a child, because some values make UCX abort. */
static void start(const char *name, const char *value)
{
    int status;
    if (fork() == 0) {
        char variable[100];
        snprintf(variable, sizeof variable, "UCX_%s", name);
        setenv(variable, value, 1);
        give_up_after(20);
        make_worker(make_context(UCP_FEATURE_TAG | UCP_FEATURE_AMO64 | UCP_FEATURE_DEVICE | UCP_FEATURE_EXPORTED_MEMH));
        _exit(0);
    }
    CHECK(wait(&status) > 0);
    printf("case %s=%s -> %s\n", name, value, status == 0 ? "starts" : "fails");
}

int main(int count, char **arguments)
{
    CHECK(count >= 2 && setvbuf(stdout, NULL, _IOLBF, 0) == 0);
    if (strcmp(arguments[1], "statuses") == 0)
        for (int status = -128; status < 128; status++)
            printf("case %d -> %s\n", status, ucs_status_string((ucs_status_t)status));
    if (strcmp(arguments[1], "print") == 0) {
        ucp_config_t *config;
        CHECK(ucp_config_read(NULL, NULL, &config) == UCS_OK);
        ucp_config_print(config, stdout, NULL, UCS_CONFIG_PRINT_CONFIG);
        ucp_worker_destroy(make_worker(make_context(UCP_FEATURE_TAG)));
    }
    for (int name = 2; name < count; name++)
        for (size_t index = 0; index < COUNT(values); index++)
            (strcmp(arguments[1], "start") == 0 ? start : modify)(arguments[name], values[index]);
}
