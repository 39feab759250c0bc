/* What a program can see of its job must not change under laneway-run.
 * Usage: family shared|spawn|flush|sync|nothing; prints "family ok" once. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (void)(puts("failed: " #condition), MPI_Abort(MPI_COMM_WORLD, 1)))

static void share_a_host(void)
{
    MPI_Comm host;
    int everyone, here;

    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(MPI_COMM_WORLD, &everyone);
    MPI_Comm_size(host, &here);
    REQUIRE(here == everyone);
    MPI_Comm_free(&host);
}

/* Rank 0 waits for a word of its window, as a lock does, and makes `call` meanwhile. A window that
 * MPI allocated on a single host needs none. */
static void await_a_word(int rank, const char *call)
{
    static int own;
    int *word = &own, one = 1;
    MPI_Win window;

    if (strcmp(call, "nothing") == 0) {
        MPI_Win_allocate(sizeof(int), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &word, &window);
    } else {
        MPI_Win_create(word, sizeof(int), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    }
    *word = 0;
    MPI_Win_lock_all(0, window);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1) {
        usleep(100000); /* the barrier must not be what serves it */
        MPI_Accumulate(&one, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_REPLACE, window);
    }
    while (rank == 0 && *(volatile int *)word == 0) {
        if (strcmp(call, "flush") == 0) {
            MPI_Win_flush(0, window);
        } else if (strcmp(call, "sync") == 0) {
            MPI_Win_sync(window);
        }
    }
    REQUIRE(MPI_Win_sync(window) == MPI_SUCCESS);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

/* Each child answers with the length of its last argument. */
static void hear_children(MPI_Comm children, int rank, int count)
{
    for (int i = 0; rank == 0 && i < count; i++) {
        int length = 0;
        MPI_Recv(&length, 1, MPI_INT, i, 0, children, MPI_STATUS_IGNORE);
        REQUIRE(length == 3 + i);
    }
    MPI_Comm_disconnect(&children);
}

static void spawn(char *self, int rank)
{
    char *first[] = {"child", "-v ", NULL}, *second[] = {"child", "a b;", NULL};
    char *commands[] = {self, self}, **arguments[] = {first, second};
    MPI_Info infos[] = {MPI_INFO_NULL, MPI_INFO_NULL};
    int counts[]     = {1, 1};
    MPI_Comm children;

    MPI_Comm_spawn(self, first, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &children,
                   MPI_ERRCODES_IGNORE);
    hear_children(children, rank, 1);
    MPI_Comm_spawn_multiple(2, commands, arguments, counts, infos, 0, MPI_COMM_WORLD, &children,
                            MPI_ERRCODES_IGNORE);
    hear_children(children, rank, 2);
}

int main(int argc, char **argv)
{
    MPI_Comm parent;
    int rank;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_get_parent(&parent);
    REQUIRE(argc == (parent != MPI_COMM_NULL ? 3 : 2));
    if (parent != MPI_COMM_NULL) {
        int length = (int)strlen(argv[2]);
        MPI_Send(&length, 1, MPI_INT, 0, 0, parent);
        MPI_Comm_disconnect(&parent);
        return MPI_Finalize();
    }
    if (strcmp(argv[1], "spawn") == 0) {
        spawn(argv[0], rank);
    } else if (strcmp(argv[1], "shared") == 0) {
        share_a_host();
    } else {
        await_a_word(rank, argv[1]);
    }
    if (rank == 0) {
        puts("family ok");
    }
    return MPI_Finalize();
}
