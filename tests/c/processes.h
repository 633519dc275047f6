/* Child processes, the sockets that lead to them, and their processors. Needs _GNU_SOURCE. */

#include "workers.h"
#include <dlfcn.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

/* Far above any real time, and below the limit that xtask sets. */
#define PATIENCE 50

struct child {
    pid_t id;
    int socket;
};

static inline struct child spawn(void (*role)(int socket, int argument), int argument)
{
    int sockets[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    pid_t parent = getpid(), id = fork();
    CHECK(id >= 0);
    close(sockets[id != 0]);
    if (id != 0)
        return (struct child){id, sockets[0]};
    /* So a child needs no time-out of its own. */
    CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent);
    role(sockets[1], argument);
    _exit(0);
}

static inline void join(struct child child)
{
    int status;
    CHECK(waitpid(child.id, &status, 0) == child.id && status == 0);
}

static inline void tell(int socket, const void *bytes, size_t length)
{
    CHECK(send(socket, bytes, length, MSG_NOSIGNAL) == (ssize_t)length);
}

/* Keeps `worker` going meanwhile, unless that is NULL. */
static inline void hear(int socket, void *bytes, size_t length, ucp_worker_h worker)
{
    struct pollfd wish = {socket, POLLIN};
    while (worker != NULL && poll(&wish, 1, 0) <= 0)
        progress_or_yield(worker);
    CHECK(recv(socket, bytes, length, 0) == (ssize_t)length);
}

/* Returns once the other side has called it too. */
static inline void meet(int socket, ucp_worker_h worker)
{
    char byte = 0;
    tell(socket, &byte, 1);
    hear(socket, &byte, 1, worker);
}

static inline struct parcel swap(int socket, struct parcel parcel)
{
    tell(socket, &parcel, sizeof parcel);
    hear(socket, &parcel, sizeof parcel, NULL);
    return parcel;
}

/* Confines this thread to `count` of the processors that it may use, after the first `skipped`. */
static inline void pin(int skipped, int count)
{
    cpu_set_t allowed, chosen;
    CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    CPU_ZERO(&chosen);
    for (int processor = 0; processor < CPU_SETSIZE && CPU_COUNT(&chosen) < count; processor++)
        if (CPU_ISSET(processor, &allowed) && skipped-- <= 0)
            CPU_SET(processor, &chosen);
    if (CPU_COUNT(&chosen) < count) {
        fputs("this needs two processors\n", stderr);
        exit(1);
    }
    CHECK(sched_setaffinity(0, sizeof chosen, &chosen) == 0);
}

static inline double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* Says what was measured: a preload that fails is only a warning. */
static inline void print_subject(ucp_ep_h endpoint)
{
    Dl_info library;
    CHECK(dladdr(dlsym(RTLD_DEFAULT, "ucp_tag_send_nbx"), &library));
    printf("library: %s\ntransport: %s\n", library.dli_fname, transport_of(endpoint));
}
