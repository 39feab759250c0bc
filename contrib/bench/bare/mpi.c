#include "wire.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

int bare_rank, bare_ranks;

static transfer_t transfers[MAX_TRANSFERS];
static int num_transfers;
static char *peer_window;

void MPI_Init(int *argc, char ***argv)
{
    const char *ranks = getenv("BENCH_RANKS");

    REQUIRE(ranks != NULL && (bare_ranks = atoi(ranks)) <= MAX_RANKS);
    wire_open();
    for (int rank = 1; rank < bare_ranks && bare_rank == 0; rank++) {
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child == 0) {
            bare_rank = rank;
            prctl(PR_SET_PDEATHSIG, SIGKILL);
        }
    }
}

int MPI_Finalize(void)
{
    int status, failures = 0;

    while (wait(&status) > 0) {
        failures += status != 0;
    }
    return failures > 0;
}

static void start(const void *data, int count, int type, transfer_t transfer)
{
    transfer.data            = (char *)data;
    transfer.length          = (size_t)count * abs(type);
    transfer.has_gaps        = type < 0;
    transfers[num_transfers] = transfer;
    wire_start(&transfers[num_transfers++]);
}

static void finish(void)
{
    wire_finish(transfers, num_transfers);
    num_transfers = 0;
}

void MPI_Isend(const void *data, int count, int type, int peer, int tag, int comm, int *request)
{
    start(data, count, type, (transfer_t){.peer = peer, .is_send = true});
}

void MPI_Irecv(void *data, int count, int type, int peer, int tag, int comm, int *request)
{
    start(data, count, type, (transfer_t){.peer = peer});
}

void MPI_Waitall(int count, int *requests, MPI_Status *statuses)
{
    finish();
}

void MPI_Send(const void *data, int count, int type, int peer, int tag, int comm)
{
    start(data, count, type, (transfer_t){.peer = peer, .is_send = true, .is_blocking = true});
    finish();
}

void MPI_Recv(void *data, int count, int type, int peer, int tag, int comm, MPI_Status *status)
{
    start(data, count, type, (transfer_t){.peer = peer, .is_blocking = true});
    finish();
}

void MPI_Probe(int peer, int tag, int comm, MPI_Status *status)
{
    *status = wire_peek(bare_rank ^ 1);
}

void MPI_Sendrecv(const void *out, int count, int type, int to, int tag, void *in, int in_count,
                  int in_type, int from, int in_tag, int comm, MPI_Status *status)
{
    start(out, count, type, (transfer_t){.peer = to, .is_send = true});
    start(in, in_count, in_type, (transfer_t){.peer = from});
    finish();
}

void MPI_Allreduce(const void *out, void *in, int count, int type, int op, int comm)
{
    REQUIRE(bare_ranks == 2);
    start(out, count, type, (transfer_t){.peer = bare_rank ^ 1, .is_send = true});
    start(in, count, type, (transfer_t){.peer = bare_rank ^ 1, .other = out});
    finish();
}

void MPI_Alltoall(const void *out, int count, int type, void *in, int in_count, int in_type,
                  int comm)
{
    size_t length = (size_t)count * type;

    for (int i = 1; i < bare_ranks; i++) {
        int peer = (bare_rank + i) % bare_ranks;
        start((const char *)out + peer * length, count, type,
              (transfer_t){.peer = peer, .is_send = true});
        start((char *)in + peer * length, count, type, (transfer_t){.peer = peer});
    }
    memcpy((char *)in + bare_rank * length, (const char *)out + bare_rank * length, length);
    finish();
}

void MPI_Barrier(int comm)
{
    char out[MAX_RANKS] = {0}, in[MAX_RANKS];

    MPI_Alltoall(out, 1, MPI_BYTE, in, 1, MPI_BYTE, comm);
}

void MPI_Bcast(void *data, int count, int type, int root, int comm)
{
    for (int peer = 0; peer < bare_ranks; peer++) {
        if ((bare_rank == root) != (peer == root)) {
            start(data, count, type, (transfer_t){.peer = peer, .is_send = bare_rank == root});
        }
    }
    finish();
}

void MPI_Win_create(void *base, int size, int unit, int info, int comm, MPI_Win *window)
{
    MPI_Sendrecv(&base, sizeof(base), MPI_BYTE, bare_rank ^ 1, 0, &peer_window, sizeof(base),
                 MPI_BYTE, bare_rank ^ 1, 0, comm, NULL);
}

/* Only with memory.c, where the peer's buffers are ours too. */
void MPI_Put(const void *data, int count, int type, int peer, int offset, int peer_count,
             int peer_type, MPI_Win window)
{
    memcpy(peer_window + offset, data, (size_t)count * type);
}
