/* Checks what OpenSHMEM does through UCP, on its heap and on static data. */

#include "check.h"
#include <shmem.h>

#define LENGTH 3000000
#define ROUNDS 20

static long static_words[3];

static void check(unsigned char *data, long *words)
{
    enum { READY, COUNTER, OWNER };
    int me = shmem_my_pe(), all = shmem_n_pes(), next = (me + 1) % all, previous = (me + all - 1) % all;
    memset(words, 0, sizeof static_words);
    shmem_barrier_all();

    /* The fence makes the word say that the data is there. */
    long round = 0;
    for (size_t size = 3; size <= LENGTH; size *= 10) {
        unsigned char *sent = pattern(me + size, size), *received = calloc(1, size);
        shmem_putmem_nbi(data, sent, size, next);
        shmem_fence();
        shmem_long_p(&words[READY], ++round, next);
        shmem_long_wait_until(&words[READY], SHMEM_CMP_EQ, round);
        CHECK(has_pattern(data, previous + size, size));
        shmem_quiet();
        shmem_getmem(received, data, size, next);
        CHECK(has_pattern(received, me + size, size));
        free(sent), free(received);
        shmem_barrier_all();
    }

    for (long last = -1, index = 0; index < ROUNDS; index++) {
        long ticket = shmem_long_atomic_fetch_inc(&words[COUNTER], 0);
        CHECK(ticket > last);
        shmem_long_atomic_add(&words[COUNTER], 1, 0);
        last = ticket;
    }
    int has_won = shmem_long_atomic_compare_swap(&words[OWNER], 0, me + 1, 0) == 0;
    shmem_barrier_all();
    CHECK(shmem_long_atomic_fetch(&words[COUNTER], 0) == 2 * ROUNDS * all);
    CHECK(has_won == (shmem_long_g(&words[OWNER], 0) == me + 1));
    shmem_barrier_all();
}

int main(void)
{
    static unsigned char static_data[LENGTH];
    shmem_init();
    int me = shmem_my_pe(), all = shmem_n_pes();
    unsigned char *data = shmem_malloc(LENGTH);
    long *words = shmem_malloc(sizeof static_words);
    check(data, words), check(static_data, words), check(data, static_words);
    shmem_finalize();
    if (me == 0)
        printf("%d ranks passed\n", all);
}
