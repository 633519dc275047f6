/* Eight processes on two processors: `all_to_all spin|yield SECONDS`. This runs on UCX too.
 *
 * In a round each sends a message to every other, and checks the seven that it gets. So a round
 * needs all of them to have run. The rounds of each second are printed. */

#define _GNU_SOURCE
#include "processes.h"

#define RANKS 8

struct message {
    uint64_t is_last;
    uint64_t words[127];
};

static progress_t progress;
static ucp_worker_h worker;
static ucp_ep_h endpoints[RANKS];

static uint64_t word_at(uint64_t round, int from, int to, size_t index)
{
    return (((round * RANKS + from) * RANKS + to) * 128 + index + 1) * 0x9e3779b97f4a7c15;
}

/* Rank 0 says which round is the last, and this returns what it has said. */
static int play_round(int rank, uint64_t round, int is_last)
{
    static struct message sent[RANKS], received[RANKS];
    ucs_status_ptr_t sends[RANKS], receives[RANKS];
    for (int step = 1; step < RANKS; step++) {
        int peer = (rank + step) % RANKS;
        sent[peer].is_last = is_last;
        for (size_t index = 0; index < COUNT(sent[peer].words); index++)
            sent[peer].words[index] = word_at(round, rank, peer, index);
        receives[peer] = ucp_tag_recv_nbx(worker, &received[peer], sizeof received[peer], peer, -1, &plain);
        sends[peer] = ucp_tag_send_nbx(endpoints[peer], &sent[peer], sizeof sent[peer], rank, &plain);
    }
    for (int step = 1; step < RANKS; step++) {
        int peer = (rank + step) % RANKS;
        finish(worker, progress, sends[peer]);
        finish(worker, progress, receives[peer]);
        for (size_t index = 0; index < COUNT(received[peer].words); index++)
            CHECK(received[peer].words[index] == word_at(round, peer, rank, index));
    }
    return rank == 0 ? is_last : (int)received[0].is_last;
}

static void connect_all(int rank, const struct parcel addresses[RANKS])
{
    for (int step = 1; step < RANKS; step++)
        endpoints[(rank + step) % RANKS] = connect_to(worker, addresses[(rank + step) % RANKS]);
}

static void follow(int socket, int rank)
{
    worker = make_worker(make_context(UCP_FEATURE_TAG));
    struct parcel own = address_of(worker), addresses[RANKS];
    tell(socket, &own, sizeof own);
    hear(socket, addresses, sizeof addresses, NULL);
    connect_all(rank, addresses);
    for (uint64_t round = 0; !play_round(rank, round, 0); round++)
        ;
    meet(socket, worker);
}

static void lead(int intervals)
{
    /* The first round waits for the connections. */
    uint64_t round = 0;
    play_round(0, round++, 0);
    print_subject(endpoints[1]);
    double start = seconds();
    for (int interval = 0, rounds = 0; interval < intervals; rounds++) {
        play_round(0, round++, 0);
        /* A round counts for the second in which it ends, so a stall shows as a zero. */
        for (double elapsed = seconds() - start; interval < intervals && elapsed >= interval + 1; interval++) {
            printf("rounds: %d\n", rounds);
            rounds = 0;
        }
    }
    play_round(0, round, 1);
}

int main(int count, char **arguments)
{
    CHECK(count == 3 && (!strcmp(arguments[1], "spin") || !strcmp(arguments[1], "yield")));
    progress = strcmp(arguments[1], "spin") ? progress_or_yield : ucp_worker_progress;
    give_up_after(PATIENCE);
    pin(0, 2);

    struct child children[RANKS];
    for (int rank = 1; rank < RANKS; rank++)
        children[rank] = spawn(follow, rank);
    worker = make_worker(make_context(UCP_FEATURE_TAG));
    struct parcel addresses[RANKS] = {address_of(worker)};
    for (int rank = 1; rank < RANKS; rank++)
        hear(children[rank].socket, &addresses[rank], sizeof addresses[rank], NULL);
    for (int rank = 1; rank < RANKS; rank++)
        tell(children[rank].socket, addresses, sizeof addresses);
    connect_all(0, addresses);
    lead(atoi(arguments[2]));

    /* Nobody leaves before all have their last messages. */
    char byte;
    for (int rank = 1; rank < RANKS; rank++)
        hear(children[rank].socket, &byte, 1, worker);
    for (int rank = 1; rank < RANKS; rank++) {
        tell(children[rank].socket, &byte, 1);
        join(children[rank]);
    }
    fflush(stdout);
    _exit(0);
}
