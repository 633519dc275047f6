/* What idle peers cost a worker: `idle_peers PEERS ROUNDS`. This runs on UCX too.
 *
 * This process, the hub, has a crowded worker and a lone one. Each plays ping-pong with a worker of
 * a partner process. The crowded one also has an endpoint to each of the idle workers, which live
 * in further processes. */

#define _GNU_SOURCE
#include "processes.h"
#include <dirent.h>
#include <sys/resource.h>

#define MOST_PEERS 10000
#define WORKERS_IN_A_PROCESS 125
/* Generous, for either library. */
#define DESCRIPTORS_OF_A_WORKER 24
#define DESCRIPTORS_OF_AN_ENDPOINT 3
/* Each turn of a round lasts about a millisecond, so that both usually find the host in one state. */
#define TRIPS_OVER_MEMORY 2000
#define TRIPS_OVER_TCP 100

enum { LONE, CROWDED };

struct link {
    ucp_worker_h worker;
    ucp_ep_h endpoint;
};

struct usage {
    /* The hub's private memory, and all shared memory, whoever has touched it. */
    double memory;
    /* The private memory of the others. It includes what a worker sets up for its first peer. */
    double far_memory;
    double descriptors;
};

static struct child children[1 + MOST_PEERS / WORKERS_IN_A_PROCESS];
static int child_count;

static void send_word(struct link link, progress_t progress, uint64_t word)
{
    finish(link.worker, progress, ucp_tag_send_nbx(link.endpoint, &word, sizeof word, 1, &plain));
}

static void expect_word(struct link link, progress_t progress, uint64_t expected)
{
    uint64_t word = ~expected;
    finish(link.worker, progress, ucp_tag_recv_nbx(link.worker, &word, sizeof word, 1, -1, &plain));
    CHECK(word == expected);
}

/* One message each way. Both sides call it, and the hub asks. */
static void trip(struct link link, progress_t progress, int is_hub, uint64_t word)
{
    if (is_hub) {
        send_word(link, progress, word);
        expect_word(link, progress, ~word);
    } else {
        expect_word(link, progress, word);
        send_word(link, progress, ~word);
    }
}

static struct link get_acquainted(int socket, ucp_worker_h worker, int is_hub, uint64_t word)
{
    struct link link = {worker, connect_to(worker, swap(socket, address_of(worker)))};
    trip(link, progress_or_yield, is_hub, word);
    meet(socket, worker);
    return link;
}

/* Returns the one-way latency. */
static double take_turn(struct link link, int is_hub)
{
    static uint64_t word;
    int trips = strcmp(transport_of(link.endpoint), "tcp") ? TRIPS_OVER_MEMORY : TRIPS_OVER_TCP;
    /* The other pair has had the caches. */
    for (int index = 0; index < trips / 10; index++)
        trip(link, ucp_worker_progress, is_hub, ++word);
    double start = seconds();
    for (int index = 0; index < trips; index++)
        trip(link, ucp_worker_progress, is_hub, ++word);
    return (seconds() - start) / trips / 2;
}

/* The pair that goes first changes with each round. */
static void play_round(const struct link links[2], int is_hub, int round, double latencies[2])
{
    for (int turn = round; turn < round + 2; turn++)
        latencies[turn % 2] = take_turn(links[turn % 2], is_hub);
}

static void make_pairs(int socket, int is_hub, struct link links[2])
{
    ucp_context_h context = make_context(UCP_FEATURE_TAG);
    for (int pair = LONE; pair <= CROWDED; pair++)
        links[pair] = get_acquainted(socket, make_worker(context), is_hub, pair);
}

static void be_partner(int socket, int rounds)
{
    struct link links[2];
    double latencies[2];
    make_pairs(socket, 0, links);
    meet(socket, NULL);
    pin(1, 1);
    for (int round = 0; round < rounds; round++)
        play_round(links, 0, round, latencies);
    meet(socket, NULL);
}

static void be_idle(int socket, int count)
{
    ucp_context_h context = make_context(UCP_FEATURE_TAG);
    ucp_worker_h workers[WORKERS_IN_A_PROCESS];
    for (int index = 0; index < count; index++)
        workers[index] = make_worker(context);
    meet(socket, NULL);
    for (int index = 0; index < count; index++)
        get_acquainted(socket, workers[index], 0, index);
    meet(socket, NULL);
}

/* In bytes. Proportional shares, summed over all that map a page, count it once. */
static double share_of(pid_t process, const char *kind)
{
    char text[256], name[64];
    double kibibytes;
    snprintf(text, sizeof text, "/proc/%d/smaps_rollup", process);
    FILE *table = fopen(text, "r");
    CHECK(table != NULL);
    do
        CHECK(fgets(text, sizeof text, table) != NULL);
    while (sscanf(text, "%63[^:]: %lf", name, &kibibytes) != 2 || strcmp(name, kind));
    fclose(table);
    return kibibytes * 1024;
}

static struct usage usage(void)
{
    struct usage usage = {share_of(getpid(), "Pss_Anon") + share_of(getpid(), "Pss_Shmem")};
    for (int index = 0; index < child_count; index++) {
        usage.memory += share_of(children[index].id, "Pss_Shmem");
        usage.far_memory += share_of(children[index].id, "Pss_Anon");
    }
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder != NULL);
    while (readdir(folder))
        usage.descriptors++;
    closedir(folder);
    return usage;
}

static int least(int first, int second) { return first < second ? first : second; }

static void raise_descriptor_limit(int peers)
{
    rlim_t needed = 256 + DESCRIPTORS_OF_A_WORKER * least(peers, WORKERS_IN_A_PROCESS);
    if (needed < 256 + DESCRIPTORS_OF_AN_ENDPOINT * (rlim_t)peers)
        needed = 256 + DESCRIPTORS_OF_AN_ENDPOINT * peers;
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = limit.rlim_max;
    if (limit.rlim_max < needed || setrlimit(RLIMIT_NOFILE, &limit) != 0) {
        fprintf(stderr, "%d peers need %lu descriptors, and the hard limit is %lu: raise it with `ulimit -Hn`\n", peers,
                (unsigned long)needed, (unsigned long)limit.rlim_max);
        exit(1);
    }
}

static void gather_crowd(struct link busy, int peers)
{
    for (int index = 1; index < child_count; index++)
        meet(children[index].socket, NULL);
    struct usage before = usage();
    double elapsed = 0;
    for (int peer = 0; peer < peers; peer++) {
        int socket = children[1 + peer / WORKERS_IN_A_PROCESS].socket;
        double start = seconds();
        struct link link = get_acquainted(socket, busy.worker, 1, peer % WORKERS_IN_A_PROCESS);
        elapsed += seconds() - start;
        CHECK(!strcmp(transport_of(link.endpoint), transport_of(busy.endpoint)));
    }
    struct usage after = usage();
    printf("memory: %f\n", (after.memory - before.memory) / peers);
    printf("far memory: %f\n", (after.far_memory - before.far_memory) / peers);
    printf("descriptors: %f\n", (after.descriptors - before.descriptors) / peers);
    printf("connect time: %.9f\n", elapsed / peers);
}

int main(int count, char **arguments)
{
    CHECK(count == 3);
    int peers = atoi(arguments[1]), rounds = atoi(arguments[2]);
    CHECK(peers >= 0 && peers <= MOST_PEERS && rounds > 0);
    give_up_after(PATIENCE);
    raise_descriptor_limit(peers);
    /* A huge page would count 2 MiB for one byte that is touched. */
    CHECK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);

    struct child partner = children[child_count++] = spawn(be_partner, rounds);
    for (int left = peers; left > 0; left -= WORKERS_IN_A_PROCESS)
        children[child_count++] = spawn(be_idle, least(left, WORKERS_IN_A_PROCESS));
    struct link links[2];
    make_pairs(partner.socket, 1, links);
    print_subject(links[CROWDED].endpoint);
    if (peers > 0)
        gather_crowd(links[CROWDED], peers);

    meet(partner.socket, NULL);
    pin(0, 1);
    for (int round = 0; round < rounds; round++) {
        double latencies[2];
        play_round(links, 1, round, latencies);
        printf("ratio: %f\n", latencies[CROWDED] / latencies[LONE]);
    }

    for (int index = 0; index < child_count; index++) {
        meet(children[index].socket, NULL);
        join(children[index]);
    }
    /* The peers are gone, so there is nobody to close with. */
    fflush(stdout);
    _exit(0);
}
