/* Two ranks hand an MPI library device pointers, which that passes on to UCP. */

#include "check.h"
#include "cuda_driver.h"
#include <mpi.h>

int main(int count, char **arguments)
{
    const int sizes[] = {1, 100, 8193, 300000, 5000000};
    int rank;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    start_cuda();
    for (int index = 0; index < (int)COUNT(sizes); index++) {
        int size = sizes[index], partner = 1 - rank;
        char *sent = upload(rank + index, size), *received = upload(99, size), *host = malloc(size);
        MPI_Sendrecv(sent, size, MPI_BYTE, partner, 0, received, size, MPI_BYTE, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(holds_pattern(received, partner + index, size));
        if (rank == 0)
            MPI_Ssend(received, size, MPI_BYTE, 1, 1, MPI_COMM_WORLD);
        else
            MPI_Recv(host, size, MPI_BYTE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(rank == 0 || has_pattern(host, 1 + index, size));
        release(sent), release(received), free(host);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    if (rank == 0)
        puts("2 ranks passed");
}
