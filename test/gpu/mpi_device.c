/* Checked sends, an allreduce and a put on device buffers, as a CUDA-aware MPI program makes them.
 * With an argument, CUDA starts only after MPI_Init. */
#include "../../contrib/cuda-sim/api.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define DECLARE(name, ...) int name(__VA_ARGS__);
CUDA_CALLS(DECLARE)

#define LONGEST (1 << 19)

#define REQUIRE(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            exit(1); \
        } \
    } while (0)

static int numbers[LONGEST];

static void start_cuda(void)
{
    void *context;

    REQUIRE(cuInit(0) == CU_OK && cuDevicePrimaryCtxRetain(&context, 0) == CU_OK);
    REQUIRE(cuCtxSetCurrent(context) == CU_OK);
}

/* Element i is first + step * i. */
static char *device_numbers(int count, int first, int step)
{
    char *device;

    for (int i = 0; i < count; i++) {
        numbers[i] = first + step * i;
    }
    REQUIRE(cuMemAlloc_v2(&device, count * sizeof(int)) == CU_OK);
    REQUIRE(cuMemcpy(device, numbers, count * sizeof(int)) == CU_OK && cuCtxSynchronize() == CU_OK);
    return device;
}

static void expect_numbers(const char *device, int count, int first, int step)
{
    REQUIRE(cuMemcpy(numbers, device, count * sizeof(int)) == CU_OK);
    for (int i = 0; i < count; i++) {
        REQUIRE(numbers[i] == first + step * i);
    }
}

static void exchange(int rank, int ranks, int count)
{
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    char *mine = device_numbers(count, rank + 1, 1), *other = device_numbers(count, 0, 0);
    MPI_Win window;

    MPI_Sendrecv(mine, count, MPI_INT, next, 0, other, count, MPI_INT, previous, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    expect_numbers(other, count, previous + 1, 1);
    MPI_Allreduce(mine, other, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    expect_numbers(other, count, ranks * (ranks + 1) / 2, ranks);
    MPI_Win_create(other, count * (MPI_Aint)sizeof(int), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD,
                   &window);
    MPI_Win_fence(0, window);
    MPI_Put(mine, count, MPI_INT, next, 0, count, MPI_INT, window);
    MPI_Win_fence(0, window);
    expect_numbers(other, count, previous + 1, 1);
    MPI_Win_free(&window);
    REQUIRE(cuMemFree_v2(mine) == CU_OK && cuMemFree_v2(other) == CU_OK);
}

int main(int argc, char **argv)
{
    int rank, ranks;

    if (argc == 1) {
        start_cuda();
    }
    MPI_Init(NULL, NULL);
    if (argc > 1) {
        start_cuda();
    }
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int count = 2; count <= LONGEST; count *= 64) {
        exchange(rank, ranks, count);
    }
    MPI_Finalize();
    if (rank == 0) {
        puts("device_smoke ok");
    }
    return 0;
}
