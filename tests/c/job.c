/* A job on one host, as an ordinary user with 1,024 descriptors: `job RANKS all|ring`. This runs on UCX too.
 *
 * Each rank makes an endpoint to every other, as MPICH does. It then exchanges a checked message
 * with every other rank, or only with its two neighbours. What a rank holds after that is printed. */
#define _GNU_SOURCE
#include "processes.h"
#include <dirent.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { STARTED, EXCHANGED, MEASURED, CLOSED, PHASES };

static struct board {
    atomic_int arrived[PHASES];
    atomic_long kibibytes, descriptors;
    struct parcel addresses[];
} *board;
static int ranks, is_ring;

/* Waits for all ranks, and keeps `worker` going meanwhile unless that is NULL. */
static void await_ranks(int phase, ucp_worker_h worker)
{
    atomic_int *arrived = &board->arrived[phase];
    struct timespec pause = {0, 20000000};
    for (int seen; (seen = *arrived) < ranks;)
        if (worker == NULL || ucp_worker_progress(worker) == 0)
            syscall(SYS_futex, arrived, FUTEX_WAIT, seen, worker ? &pause : NULL);
}

static void barrier(int phase, ucp_worker_h worker)
{
    if (++board->arrived[phase] == ranks)
        syscall(SYS_futex, &board->arrived[phase], FUTEX_WAKE, INT32_MAX);
    await_ranks(phase, worker);
}

static long kibibytes(const char *path, const char *name)
{
    char line[256];
    FILE *file = fopen(path, "r");
    do
        CHECK(fgets(line, sizeof line, file));
    while (strncmp(line, name, strlen(name)));
    fclose(file);
    return atol(line + strlen(name));
}

static void measure(void)
{
    board->kibibytes += kibibytes("/proc/self/smaps_rollup", "Pss:") + kibibytes("/proc/self/status", "VmPTE:");
    DIR *folder = opendir("/proc/self/fd");
    /* The folder's own descriptor and the three standard streams are not counted. */
    for (struct dirent *entry; (entry = readdir(folder));)
        board->descriptors += atoi(entry->d_name) > 2 && atoi(entry->d_name) != dirfd(folder);
    closedir(folder);
}

static void play(int rank)
{
    ucp_context_h context = make_context(UCP_FEATURE_TAG);
    ucp_worker_h worker = make_worker(context);
    board->addresses[rank] = address_of(worker);
    barrier(STARTED, NULL);

    struct peer { ucp_ep_h endpoint; uint64_t sent, received; void *send, *receive; } *peers = calloc(ranks, sizeof *peers);
    for (int step = 1; step < ranks; step++)
        peers[step].endpoint = connect_to(worker, board->addresses[(rank + step) % ranks]);
    for (int step = 1; step < ranks; step++) {
        struct peer *peer = &peers[step];
        int other = (rank + step) % ranks;
        peer->sent = rank * ranks + other;
        peer->received = other * ranks + rank;
        if (is_ring && step != 1 && step != ranks - 1)
            continue;
        peer->received = -1;
        peer->receive = ucp_tag_recv_nbx(worker, &peer->received, 8, other, -1, &plain);
        peer->send = ucp_tag_send_nbx(peer->endpoint, &peer->sent, 8, rank, &plain);
    }
    for (int step = 1; step < ranks; step++) {
        finish(worker, progress_or_yield, peers[step].send);
        finish(worker, progress_or_yield, peers[step].receive);
        CHECK(peers[step].received == (uint64_t)((rank + step) % ranks * ranks + rank));
    }
    barrier(EXCHANGED, worker);
    measure();
    if (rank == 0)
        print_subject(peers[1].endpoint);
    barrier(MEASURED, worker);

    for (int step = 1; step < ranks; step++)
        peers[step].send = ucp_ep_close_nbx(peers[step].endpoint, &plain);
    for (int step = 1; step < ranks; step++)
        finish(worker, progress_or_yield, peers[step].send);
    barrier(CLOSED, worker);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
}

int main(int count, char **arguments)
{
    CHECK(count == 3 && (ranks = atoi(arguments[1])) > 2);
    is_ring = !strcmp(arguments[2], "ring");
    /* Root may have any number of descriptors in flight. In a user namespace it is ordinary already. */
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}) == 0);
    if (setuid(4242) == 0)
        CHECK(prctl(PR_SET_DUMPABLE, 1) == 0);
    board = mmap(NULL, sizeof *board + ranks * sizeof(struct parcel), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    give_up_after(240);

    double start = seconds();
    for (int rank = 0; rank < ranks; rank++) {
        if (fork() == 0) {
            CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
            play(rank);
            exit(0);
        }
    }
    int status;
    for (struct timespec pause = {0, 1000000}; board->arrived[EXCHANGED] < ranks; nanosleep(&pause, NULL))
        CHECK(waitpid(-1, &status, WNOHANG) == 0);
    double time = seconds() - start;
    for (int rank = 0; rank < ranks; rank++)
        CHECK(wait(&status) > 0 && status == 0);
    printf("start-up: %f\nmemory: %f\ndescriptors: %f\n", time, 1024.0 * board->kibibytes / ranks, 1.0 * board->descriptors / ranks);
}
