/* The traffic of real programs between two MPI ranks, for `cargo xtask compare`.
 *
 *   mpi_speed PATTERN BYTES STEPS [PATTERN BYTES STEPS ...]
 *
 * Rank 0 prints the microseconds of a step for each triple. The buffers are the heap's. Each step
 * stamps every cache line that it sends, and checks every line that it receives. */

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BUFFER = 16 << 20, WINDOW = 64, FACES = 6, WORDS_IN_LINE = 8 };

static int peer;
static uint64_t step, *outgoing, *incoming;
static MPI_Win window;

static void fail(const char *why)
{
    fprintf(stderr, "mpi_speed: %s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static uint64_t *stamped(uint64_t *words, int size)
{
    for (int index = 0; index < size / 8; index += WORDS_IN_LINE)
        words[index] = step;
    return words;
}

static void check(const uint64_t *words, int size, uint64_t expected)
{
    for (int index = 0; index < size / 8; index += WORDS_IN_LINE)
        if (words[index] != expected)
            fail("a message arrived with wrong bytes");
}

static void ping_pong(int size)
{
    if (peer == 1)
        MPI_Send(stamped(outgoing, size), size, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
    MPI_Recv(incoming, size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    check(incoming, size, step);
    if (peer == 0)
        MPI_Send(stamped(outgoing, size), size, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
}

/* Posts `receives` and then `sends`, each with a buffer of its own, and waits for them all. */
static void post_all(int size, int receives, int sends)
{
    MPI_Request requests[WINDOW];
    for (int index = 0; index < receives; index++)
        MPI_Irecv(incoming + index * (size / 8), size, MPI_BYTE, peer, index, MPI_COMM_WORLD, &requests[index]);
    for (int index = 0; index < sends; index++)
        MPI_Isend(stamped(outgoing + index * (size / 8), size), size, MPI_BYTE, peer, index, MPI_COMM_WORLD,
                  &requests[receives + index]);
    MPI_Waitall(receives + sends, requests, MPI_STATUSES_IGNORE);
    for (int index = 0; index < receives; index++)
        check(incoming + index * (size / 8), size, step);
}

/* An empty message in reply makes the time cover delivery. */
static void burst(int size)
{
    post_all(size, peer ? 0 : WINDOW, peer ? WINDOW : 0);
    post_all(0, peer, !peer);
}

static void halo(int size) { post_all(size, FACES, FACES); }

static void all_reduce(int size)
{
    MPI_Allreduce(stamped(outgoing, size), incoming, size / 8, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    check(incoming, size, 2 * step);
}

static void put_and_fence(int size)
{
    MPI_Win_fence(0, window);
    MPI_Put(stamped(outgoing, size), size, MPI_BYTE, peer, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    check(incoming, size, step);
}

/* Each step swaps its number into the peer's window, and gets that of the step before. */
static void lock_and_swap(int size)
{
    static uint64_t last;
    uint64_t number = step, earlier;
    MPI_Win_lock(MPI_LOCK_SHARED, peer, 0, window);
    MPI_Fetch_and_op(&number, &earlier, MPI_UINT64_T, peer, 0, MPI_REPLACE, window);
    MPI_Win_unlock(peer, window);
    if (last && last == number - 1 && earlier != last)
        fail("a swap has fetched the wrong word");
    last = number;
}

static const struct pattern {
    const char *name;
    void (*run)(int size);
    int buffers;
} patterns[] = {
    {"ping-pong", ping_pong, 1}, {"burst", burst, WINDOW},  {"halo", halo, FACES},
    {"all-reduce", all_reduce, 1}, {"put", put_and_fence, 1}, {"lock", lock_and_swap, 1}, {NULL},
};

static double microseconds(const struct pattern *pattern, int size, long steps)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long done = 0; done < steps; done++)
        step++, pattern->run(size);
    return (MPI_Wtime() - start) / steps * 1e6;
}

int main(int count, char **arguments)
{
    int rank, ranks, length = 0;
    char results[4096];
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    peer = 1 - rank, outgoing = malloc(BUFFER), incoming = malloc(BUFFER);
    if (ranks != 2 || count % 3 != 1 || count > 600 || !outgoing || !incoming)
        fail("it needs two ranks, 32 MiB, and up to 199 triples of arguments");
    memset(outgoing, 1, BUFFER), memset(incoming, 1, BUFFER);
    MPI_Win_create(incoming, BUFFER, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

    for (char **triple = arguments + 1; *triple; triple += 3) {
        const struct pattern *pattern = patterns;
        while (pattern->name && strcmp(pattern->name, triple[0]) != 0)
            pattern++;
        long size = atol(triple[1]), steps = atol(triple[2]);
        if (!pattern->name || size < 8 || size % 8 || size > BUFFER / pattern->buffers || steps < 1)
            fail("a triple is not a pattern, a size that fits, and a count");
        microseconds(pattern, size, steps / 4 + 2);
        length += sprintf(results + length, " %g", microseconds(pattern, size, steps));
    }
    if (rank == 0)
        printf("results:%.*s\n", length, results);

    MPI_Win_free(&window);
    MPI_Finalize();
    free(outgoing), free(incoming);
    return 0;
}
