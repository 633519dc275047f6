/* Checks the collectives that UCC takes over from Open MPI, from one element to megabytes. */

#include "check.h"
#include <mpi.h>

#define WORLD MPI_COMM_WORLD

static int rank, ranks;

static long element(int owner, int index) { return 1000003L * owner + index; }

static void check_with(int count)
{
    long *mine = calloc(ranks * count, sizeof(long)), *result = calloc(ranks * count, sizeof(long));
    MPI_Request request;
    for (int index = 0; index < ranks * count; index++)
        mine[index] = element(rank, index);

    MPI_Allreduce(mine, result, count, MPI_LONG, MPI_SUM, WORLD);
    for (int index = 0; index < count; index++)
        CHECK(result[index] == element(ranks * (ranks - 1) / 2, ranks * index));

    MPI_Ialltoall(mine, count, MPI_LONG, result, count, MPI_LONG, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int index = 0; index < ranks * count; index++)
        CHECK(result[index] == element(index / count, rank * count + index % count));

    MPI_Allgather(mine, count, MPI_LONG, result, count, MPI_LONG, WORLD);
    for (int index = 0; index < ranks * count; index++)
        CHECK(result[index] == element(index / count, index % count));

    MPI_Bcast(mine, count, MPI_LONG, ranks - 1, WORLD);
    for (int index = 0; index < count; index++)
        CHECK(mine[index] == element(ranks - 1, index));
    MPI_Barrier(WORLD);
    free(mine), free(result);
}

int main(int count, char **arguments)
{
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    check_with(1), check_with(1001), check_with(300000);
    MPI_Finalize();
    if (rank == 0)
        printf("%d ranks passed\n", ranks);
}
