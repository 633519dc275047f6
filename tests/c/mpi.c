/* Checks what an MPI library does through UCP, on an even number of ranks. With `kill`, a rank dies. */

#include "check.h"
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>

#define WORLD MPI_COMM_WORLD
#define THREADS 3

static const int sizes[] = {0, 1, 8, 48, 49, 100, 1000, 8192, 8257, 16384, 33000, 65537, 300000, 1048577, 5000000};
static int rank, ranks, partner;

typedef int (*sender)(const void *, int, MPI_Datatype, int, int, MPI_Comm);

/* The receive is always posted first, which a ready send needs. */
static void every_send_mode_at_every_size(void)
{
    const sender modes[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    int room = 3 * 5000000;
    void *attached = malloc(room);
    MPI_Buffer_attach(attached, room);
    for (size_t mode = 0; mode < COUNT(modes); mode++)
        for (size_t index = 0; index < COUNT(sizes); index++) {
            int size = sizes[index], count;
            unsigned char *sent = pattern(rank + size, size), *received = calloc(1, size + 1);
            MPI_Request receive;
            MPI_Status status;
            MPI_Irecv(received, size + 1, MPI_BYTE, index % 2 ? partner : MPI_ANY_SOURCE, mode, WORLD, &receive);
            MPI_Sendrecv(NULL, 0, MPI_BYTE, partner, 99, NULL, 0, MPI_BYTE, partner, 99, WORLD, &status);
            modes[mode](sent, size, MPI_BYTE, partner, mode, WORLD);
            MPI_Wait(&receive, &status);
            MPI_Get_count(&status, MPI_BYTE, &count);
            CHECK(count == size && status.MPI_SOURCE == partner && has_pattern(received, partner + size, size));
            free(sent), free(received);
        }
    MPI_Buffer_detach(&attached, &room);
    free(attached);
}

static void probes_find_unexpected_messages_in_order(void)
{
    MPI_Request sends[COUNT(sizes)];
    MPI_Status statuses[COUNT(sizes)], status;
    unsigned char *sent = pattern(rank, 5000000), *received = malloc(5000000);
    for (size_t index = 0; index < COUNT(sizes); index++)
        MPI_Isend(sent, sizes[index], MPI_BYTE, partner, index, WORLD, &sends[index]);
    for (int index = 0; index < (int)COUNT(sizes); index++) {
        MPI_Message message;
        int count;
        if (index % 2)
            MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
        else
            MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &count);
        CHECK(status.MPI_TAG == index && status.MPI_SOURCE == partner && count == sizes[index]);
        if (index % 2)
            MPI_Mrecv(received, count, MPI_BYTE, &message, &status);
        else
            /* On UCX too, MPICH hangs if a receive from any source finds its message waiting. */
            MPI_Recv(received, count, MPI_BYTE, status.MPI_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_TAG == index && has_pattern(received, partner, count));
    }
    MPI_Waitall(COUNT(sizes), sends, statuses);
    free(sent), free(received);
}

static void cancels_truncations_and_persistent_requests(void)
{
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int in = 0, out[2] = {0}, flag;
    MPI_Irecv(&in, 1, MPI_INT, partner, 1, WORLD, &requests[0]);
    MPI_Cancel(&requests[0]);
    MPI_Wait(&requests[0], statuses);
    MPI_Test_cancelled(statuses, &flag);
    CHECK(flag);
    MPI_Barrier(WORLD);

    MPI_Send_init(out, 1, MPI_INT, partner, 1, WORLD, &requests[0]);
    MPI_Recv_init(&in, 1, MPI_INT, partner, 1, WORLD, &requests[1]);
    for (int round = 0; round < 20; round++) {
        out[0] = 100 * rank + round;
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, statuses);
        CHECK(in == 100 * partner + round);
    }
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Isend(out, 2, MPI_INT, partner, 2, WORLD, &requests[0]);
    MPI_Error_class(MPI_Recv(&in, 1, MPI_INT, partner, 2, WORLD, statuses), &flag);
    CHECK(flag == MPI_ERR_TRUNCATE);
    MPI_Wait(&requests[0], statuses);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Packed, an element has 13 bytes, so fragments end inside its members. */
static void derived_types(void)
{
    struct element {
        char letter;
        double half;
        int number;
    };
    MPI_Datatype members[] = {MPI_CHAR, MPI_DOUBLE, MPI_INT}, loose, type;
    MPI_Aint offsets[] = {offsetof(struct element, letter), offsetof(struct element, half), offsetof(struct element, number)};
    MPI_Type_create_struct(3, (int[]){1, 1, 1}, offsets, members, &loose);
    MPI_Type_create_resized(loose, 0, sizeof(struct element), &type);
    MPI_Type_commit(&type);
    for (int count = 1; count < 300000; count *= 11) {
        struct element *sent = calloc(count, sizeof *sent), *received = calloc(count, sizeof *sent);
        for (int index = 0; index < count; index++)
            sent[index] = (struct element){(char)index, index / 2.0, index + rank};
        for (int is_probed = 0; is_probed < 2; is_probed++) {
            MPI_Request send;
            MPI_Message message;
            memset(received, 0, count * sizeof *received);
            MPI_Isend(sent, count, type, partner, 3, WORLD, &send);
            if (is_probed) {
                MPI_Mprobe(partner, 3, WORLD, &message, MPI_STATUS_IGNORE);
                MPI_Mrecv(received, count, type, &message, MPI_STATUS_IGNORE);
            } else {
                MPI_Recv(received, count, type, partner, 3, WORLD, MPI_STATUS_IGNORE);
            }
            MPI_Wait(&send, MPI_STATUS_IGNORE);
            for (int index = 0; index < count; index++)
                CHECK(received[index].letter == (char)index && received[index].half == index / 2.0 &&
                      received[index].number == index + partner);
        }
        free(sent), free(received);
    }
    MPI_Type_free(&type), MPI_Type_free(&loose);
}

static void collectives(void)
{
    enum { LENGTH = 100000 };
    int *mine = malloc(ranks * LENGTH * sizeof(int)), *result = malloc(ranks * LENGTH * sizeof(int));
    for (int index = 0; index < ranks * LENGTH; index++)
        mine[index] = index + rank;
    MPI_Allreduce(mine, result, LENGTH, MPI_INT, MPI_SUM, WORLD);
    for (int index = 0; index < LENGTH; index++)
        CHECK(result[index] == ranks * index + ranks * (ranks - 1) / 2);
    MPI_Alltoall(mine, LENGTH, MPI_INT, result, LENGTH, MPI_INT, WORLD);
    for (int index = 0; index < ranks * LENGTH; index++)
        CHECK(result[index] == rank * LENGTH + index % LENGTH + index / LENGTH);
    MPI_Bcast(mine, LENGTH, MPI_INT, 1, WORLD);
    CHECK(mine[0] == 1 && mine[LENGTH - 1] == LENGTH);
    free(mine), free(result);
}

static void windows(int allocates)
{
    enum { COUNTER, SUM, OWNER, DATA, LENGTH = 200000, ROUNDS = 10 };
    long *memory = NULL, one = 1, zero = 0, name = rank + 1, old, size = DATA * sizeof(long) + LENGTH;
    MPI_Win window;
    if (allocates)
        MPI_Win_allocate(size, sizeof(long), MPI_INFO_NULL, WORLD, &memory, &window);
    else
        MPI_Win_create(memory = malloc(size), size, sizeof(long), MPI_INFO_NULL, WORLD, &window);
    memset(memory, 0, size);

    unsigned char *sent = pattern(rank, LENGTH), *received = calloc(1, LENGTH);
    MPI_Win_fence(0, window);
    MPI_Put(sent, LENGTH, MPI_BYTE, partner, DATA, LENGTH, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    CHECK(has_pattern(&memory[DATA], partner, LENGTH));
    MPI_Get(received, LENGTH, MPI_BYTE, partner, DATA, LENGTH, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(has_pattern(received, rank, LENGTH));

    for (int round = 0; round < ROUNDS; round++) {
        MPI_Win_lock(round % 2 ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, COUNTER, MPI_SUM, window);
        MPI_Accumulate(&name, 1, MPI_LONG, 0, SUM, 1, MPI_LONG, MPI_SUM, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Compare_and_swap(&name, &zero, &old, MPI_LONG, 0, OWNER, window);
    MPI_Win_unlock(0, window);
    int has_won = old == 0, winners;
    MPI_Allreduce(&has_won, &winners, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(winners == 1);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        CHECK(memory[COUNTER] == ROUNDS * ranks && memory[SUM] == ROUNDS * ranks * (ranks + 1) / 2);
        MPI_Win_unlock(0, window);
    }
    MPI_Win_free(&window);
    free(sent), free(received), free(allocates ? NULL : memory);
}

static void dynamic_windows(void)
{
    long *word = calloc(1, sizeof *word), name = rank + 1;
    MPI_Aint mine, theirs;
    MPI_Win window;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, word, sizeof *word);
    MPI_Get_address(word, &mine);
    MPI_Sendrecv(&mine, 1, MPI_AINT, partner, 4, &theirs, 1, MPI_AINT, partner, 4, WORLD, MPI_STATUS_IGNORE);
    MPI_Win_fence(0, window);
    MPI_Put(&name, 1, MPI_LONG, partner, theirs, 1, MPI_LONG, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(*word == partner + 1);
    MPI_Win_detach(window, word);
    MPI_Win_free(&window);
    free(word);
}

static void *exchange(void *number)
{
    int tag = (int)(size_t)number;
    for (int round = 0; round < 12; round++) {
        int size = sizes[round];
        unsigned char *sent = pattern(tag + round, size), *received = calloc(1, size + 1);
        MPI_Sendrecv(sent, size, MPI_BYTE, partner, tag, received, size, MPI_BYTE, partner, tag, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(received, tag + round, size));
        free(sent), free(received);
    }
    return NULL;
}

static void threads_at_once(void)
{
    pthread_t threads[THREADS];
    for (size_t index = 0; index < THREADS; index++)
        CHECK(pthread_create(&threads[index], NULL, exchange, (void *)index) == 0);
    for (size_t index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
}

int main(int count, char **arguments)
{
    int level;
    MPI_Init_thread(&count, &arguments, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    CHECK(level == MPI_THREAD_MULTIPLE && ranks % 2 == 0 && count == 2);
    partner = rank ^ 1;
    MPI_Barrier(WORLD);
    if (strcmp(arguments[1], "kill") == 0 && rank == 1) {
        fputs("rank 1 dies\n", stderr);
        raise(SIGKILL);
    }

    void (*const checks[])(void) = {every_send_mode_at_every_size, probes_find_unexpected_messages_in_order,
                                    cancels_truncations_and_persistent_requests, derived_types, collectives,
                                    threads_at_once, dynamic_windows};
    for (size_t index = 0; index < COUNT(checks); index++)
        checks[index](), MPI_Barrier(WORLD);
    windows(0), windows(1);
    MPI_Finalize();
    if (rank == 0)
        printf("%d ranks passed\n", ranks);
}
