/* Sends from a buffer, gives its memory back, gets new memory at the same address, and sends again.
 * The receiver does the same. A stale registration at either end would move the old bytes.
 * Two ranks. Rank 0 prints "remap_smoke ok" and the number of messages; any failure aborts. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define LARGE   (1 << 20)
#define ROUNDS  3
#define REPEATS 4 /* for each mapping, so that its registration is kept */

enum {
    BY_MUNMAP,
    BY_MADVISE,
    BY_FREE,
    WAYS
};

static int rank, messages;

static void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "rank %d, message %d: %s\n", rank, messages, what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static char *map(char *address, size_t size)
{
    char *pages = mmap(address, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | (address != NULL ? MAP_FIXED : 0), -1, 0);

    require(pages != MAP_FAILED, "mmap failed");
    return pages;
}

/* An allocator may answer with another address, but tends not to. */
static char *renew(int way, char *buffer, size_t size)
{
    if (way == BY_MUNMAP) {
        munmap(buffer, size);
        return map(buffer, size);
    }
    if (way == BY_MADVISE) {
        madvise(buffer, size, MADV_DONTNEED);
        return buffer;
    }
    free(buffer);
    return malloc(size);
}

static void transfer(char *buffer, size_t size)
{
    char value = (char)(++messages % 127 + 1);

    if (rank == 0) {
        memset(buffer, value, size);
        MPI_Send(buffer, (int)size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    } else {
        MPI_Recv(buffer, (int)size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        require(buffer[0] == value && memcmp(buffer, buffer + 1, size - 1) == 0, "stale bytes");
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int way = 0; way < WAYS; way++) {
        for (size_t size = LARGE / 128; size <= LARGE; size *= 128) {
            char *buffer = way == BY_FREE ? malloc(size) : map(NULL, size);
            for (int round = 0; round < ROUNDS; round++) {
                require(buffer != NULL, "out of memory");
                for (int i = 0; i < REPEATS; i++) {
                    transfer(buffer, size);
                }
                buffer = renew(way, buffer, size);
            }
            way == BY_FREE ? free(buffer) : (void)munmap(buffer, size);
        }
    }
    MPI_Finalize();
    if (rank == 0) {
        printf("remap_smoke ok, %d messages\n", messages);
    }
    return 0;
}
