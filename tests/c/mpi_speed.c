/* Latency, message rate and bandwidth between two MPI ranks, for `cargo xtask compare`.
 *
 *   mpi_speed ROUND_TRIPS SMALL_WINDOWS LARGE_WINDOWS
 *
 * Rank 0 prints microseconds for half a round trip of 8 bytes, millions of 8-byte messages a second,
 * and units of 2^20 bytes a second in messages of that size. The buffers are the heap's, as most
 * programs' are. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SMALL = 8, LARGE = 1 << 20, WINDOW = 64, DATA = 1, RECEIPT = 2 };

typedef void traffic(int size, long count);

static int rank;
static unsigned char *outgoing, *incoming;

static void fail(const char *why)
{
    fprintf(stderr, "mpi_speed: %s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void ping_pong(int size, long count)
{
    for (long trip = 0; trip < count; trip++) {
        if (rank == 0)
            MPI_Send(outgoing, size, MPI_BYTE, 1, DATA, MPI_COMM_WORLD);
        MPI_Recv(incoming, size, MPI_BYTE, 1 - rank, DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1)
            MPI_Send(outgoing, size, MPI_BYTE, 0, DATA, MPI_COMM_WORLD);
    }
}

/* Each window ends with a receipt, so the time covers delivery. As in the perftest drivers, a
 * window's messages share one buffer on each side, which keeps the data in the caches. */
static void windows(int size, long count)
{
    MPI_Request requests[WINDOW];
    for (long window = 0; window < count; window++) {
        for (int index = 0; index < WINDOW; index++) {
            if (rank == 0)
                MPI_Isend(outgoing, size, MPI_BYTE, 1, DATA, MPI_COMM_WORLD, &requests[index]);
            else
                MPI_Irecv(incoming, size, MPI_BYTE, 0, DATA, MPI_COMM_WORLD, &requests[index]);
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        if (rank == 0)
            MPI_Recv(NULL, 0, MPI_BYTE, 1, RECEIPT, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else
            MPI_Send(NULL, 0, MPI_BYTE, 0, RECEIPT, MPI_COMM_WORLD);
    }
}

/* The seconds for each of `count` iterations. The bytes change after the warm-up, so that only the
 * timed messages can have brought those that are checked. */
static double measure(traffic *run, int size, long count)
{
    run(size, count / 10 + 1);
    for (int index = 0; index < size; index++)
        outgoing[index] += 1 + index % 251;

    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    run(size, count);
    double seconds = MPI_Wtime() - start;

    if (rank == 1 && memcmp(incoming, outgoing, size) != 0)
        fail("a message arrived with wrong bytes");
    return seconds / count;
}

int main(int count, char **arguments)
{
    int ranks;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2 || count != 4)
        fail("run it on two ranks, with three counts");

    long counts[3];
    for (int index = 0; index < 3; index++) {
        counts[index] = strtol(arguments[index + 1], NULL, 10);
        if (counts[index] < 1)
            fail("each count must be 1 or more");
    }
    outgoing = aligned_alloc(4096, LARGE);
    incoming = aligned_alloc(4096, LARGE);
    if (!outgoing || !incoming)
        fail("there is no memory for the buffers");
    memset(outgoing, 1, LARGE);
    memset(incoming, 0, LARGE);

    double latency = measure(ping_pong, SMALL, counts[0]) / 2 * 1e6;
    double rate = WINDOW / measure(windows, SMALL, counts[1]) / 1e6;
    double bandwidth = WINDOW / measure(windows, LARGE, counts[2]);
    if (rank == 0)
        printf("results: %g %g %g\n", latency, rate, bandwidth);

    MPI_Finalize();
    free(outgoing);
    free(incoming);
    return 0;
}
