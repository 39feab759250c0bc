/* One step of what MPI applications do, on any even number of ranks: data is written before it is
 * sent, and read after it arrives. Usage: application CASE SIZE; prints ns per step. */
#include "mpi_turns.h"
#include "preloaded.h"

#include <mpi.h>

enum {
    FACES        = 6,
    COLD_BYTES   = 256 << 20,
    MIX_MESSAGES = 64,
    WORK_BYTES   = 256 << 10,
    WORD         = sizeof(uint64_t)
};

static int rank, ranks, partner, size;
static uint64_t round_no, *src, *dst, *work;
static MPI_Datatype column;
static MPI_Win window;

static uint64_t *block(uint64_t *words, size_t index)
{
    return words + index * (size / WORD);
}

static void fill(uint64_t *words, size_t bytes, int from)
{
    for (size_t i = 0; i < bytes / WORD; i++) {
        words[i] = round_no + from + i;
    }
}

static void check(const uint64_t *words, size_t bytes, int from)
{
    uint64_t wrong = 0;

    for (size_t i = 0; i < bytes / WORD; i++) {
        wrong |= words[i] ^ (round_no + from + i);
    }
    REQUIRE(wrong == 0);
}

/* Six faces with the two neighbours on a ring, and a little computing while they travel. */
static void halo(void)
{
    MPI_Request requests[2 * FACES];
    int neighbours[2] = {(rank + 1) % ranks, (rank + ranks - 1) % ranks};

    for (int i = 0; i < FACES; i++) {
        MPI_Irecv(block(dst, i), size, MPI_BYTE, neighbours[i % 2], i, MPI_COMM_WORLD,
                  &requests[i]);
    }
    round_no++;
    for (int i = 0; i < FACES; i++) {
        fill(block(src, i), size, rank);
        MPI_Isend(block(src, i), size, MPI_BYTE, neighbours[1 - i % 2], i, MPI_COMM_WORLD,
                  &requests[FACES + i]);
    }
    fill(work, size < WORK_BYTES ? size : WORK_BYTES, 0);
    MPI_Waitall(2 * FACES, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < FACES; i++) {
        check(block(dst, i), size, neighbours[i % 2]);
    }
}

static void exchange(const void *out, void *in, int count, MPI_Datatype type)
{
    MPI_Sendrecv(out, count, type, partner, 1, in, count, type, partner, 1, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
}

/* An exchange whose buffers are in no cache. */
static void cold(void)
{
    size_t index = ++round_no % (COLD_BYTES / size);

    stamp((char *)block(src, index), size, round_no);
    exchange(block(src, index), block(dst, index), size, MPI_BYTE);
    check_stamp((char *)block(dst, index), size, round_no);
}

/* Sizes spread evenly over the powers of two up to SIZE, which the receiver learns by probing. */
static void mixed(void)
{
    unsigned seed   = 1;
    unsigned powers = 32 - __builtin_clz(size / WORD);

    for (int tag = 0; tag < MIX_MESSAGES; tag++) {
        int bytes  = WORD << rand_r(&seed) % powers;
        int sender = rand_r(&seed) % 2;
        MPI_Status status;
        int count;

        round_no++;
        if (rank % 2 == sender) {
            fill(src, bytes, rank);
            MPI_Send(src, bytes, MPI_BYTE, partner, tag, MPI_COMM_WORLD);
        } else {
            MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
            MPI_Get_count(&status, MPI_BYTE, &count);
            REQUIRE(count == bytes);
            MPI_Recv(dst, count, MPI_BYTE, partner, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            check(dst, count, partner);
        }
    }
}

/* An exchange of a derived datatype: 64 bytes of every 128. */
static void strided(void)
{
    round_no++;
    fill(src, 2 * (size_t)size, rank);
    exchange(src, dst, 1, column);
    for (int i = 0; i < 2 * size / WORD; i += 128 / WORD) {
        REQUIRE(dst[i] == round_no + partner + i);
    }
}

static void allreduce(void)
{
    round_no++;
    fill(src, size, 0);
    MPI_Allreduce(src, dst, size / WORD, MPI_UINT64_T, MPI_MAX, MPI_COMM_WORLD);
    check(dst, size, 0);
}

static void alltoall(void)
{
    round_no++;
    for (int i = 0; i < ranks; i++) {
        fill(block(src, i), size, rank);
    }
    MPI_Alltoall(src, size, MPI_BYTE, dst, size, MPI_BYTE, MPI_COMM_WORLD);
    for (int i = 0; i < ranks; i++) {
        check(block(dst, i), size, i);
    }
}

/* A put into a window on the heap, between fences. */
static void fence(void)
{
    round_no++;
    fill(src, size, rank);
    MPI_Win_fence(0, window);
    MPI_Put(src, size, MPI_BYTE, partner, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    check(dst, size, partner);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*step)(void);
    } cases[]    = {{"halo", halo},       {"cold", cold},           {"mixed", mixed},
                    {"strided", strided}, {"allreduce", allreduce}, {"alltoall", alltoall},
                    {"fence", fence}};
    size_t which = 0;

    REQUIRE(argc == 3);
    while (strcmp(cases[which].name, argv[1]) != 0) {
        REQUIRE(++which < sizeof(cases) / sizeof(*cases));
    }
    void (*step)(void) = cases[which].step;
    alarm(100);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    pin(rank % 2);
    require_preloaded_library();
    partner = rank ^ 1;
    size    = atoi(argv[2]);
    REQUIRE(ranks % 2 == 0 && size >= WORD && size % WORD == 0 && size <= COLD_BYTES);

    size_t room = step == cold ? COLD_BYTES : (size_t)size * (ranks > FACES ? ranks : FACES);
    src         = (uint64_t *)new_buffer(room);
    dst         = (uint64_t *)new_buffer(room);
    work        = (uint64_t *)new_buffer(WORK_BYTES);
    MPI_Type_vector(size / 64, 64, 128, MPI_BYTE, &column);
    MPI_Type_commit(&column);
    if (step == fence) {
        MPI_Win_create(dst, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    }

    take_turns((work_t){rank, step, 1, agree, ranks > 2});
    if (step == fence) {
        MPI_Win_free(&window);
    }
    return MPI_Finalize();
}
