/* Each rank exchanges a large message with a child of MPI_Comm_spawn, which must run on the same libucp. */

#define _GNU_SOURCE
#include "check.h"
#include <dlfcn.h>
#include <mpi.h>

#define SIZE 5000000

int main(int count, char **arguments)
{
    int rank, ranks;
    MPI_Comm parent, others;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Comm_get_parent(&parent);
    int is_child = parent != MPI_COMM_NULL;
    others = parent;
    if (!is_child)
        MPI_Comm_spawn(arguments[0], MPI_ARGV_NULL, ranks, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &others, MPI_ERRCODES_IGNORE);

    Dl_info library;
    char mine[4096] = "", theirs[4096];
    CHECK(dladdr(dlsym(RTLD_DEFAULT, "ucp_init_version"), &library) != 0);
    strncpy(mine, library.dli_fname, sizeof mine - 1);
    MPI_Sendrecv(mine, sizeof mine, MPI_CHAR, rank, 0, theirs, sizeof theirs, MPI_CHAR, rank, 0, others, MPI_STATUS_IGNORE);
    CHECK(strcmp(mine, theirs) == 0);

    unsigned char *sent = pattern(2 * rank + is_child, SIZE), *received = calloc(1, SIZE);
    MPI_Sendrecv(sent, SIZE, MPI_BYTE, rank, 1, received, SIZE, MPI_BYTE, rank, 1, others, MPI_STATUS_IGNORE);
    CHECK(has_pattern(received, 2 * rank + !is_child, SIZE));
    MPI_Comm_disconnect(&others);
    MPI_Finalize();
    if (rank == 0 && !is_child)
        printf("%d ranks passed\n", ranks);
}
