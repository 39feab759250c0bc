/* The floor of the application rows: as much of MPI as application.c calls, with no library. It
 * has no matching, no errors and no isolation. Messages between two ranks arrive in the order of
 * their receives, and BENCH_RANKS processes are forked from one. */
#ifndef BENCH_BARE_MPI_H
#define BENCH_BARE_MPI_H

#include <stddef.h>

/* A datatype is the size of its element, or negative for one element that has gaps. */
typedef int MPI_Datatype, MPI_Request, MPI_Win;
typedef size_t MPI_Status;

enum {
    MPI_COMM_WORLD,
    MPI_INFO_NULL,
    MPI_ANY_SOURCE,
    MPI_ANY_TAG,
    MPI_MAX,
    MPI_BYTE     = 1,
    MPI_LONG     = 8,
    MPI_UINT64_T = 8
};

#define MPI_STATUS_IGNORE   NULL
#define MPI_STATUSES_IGNORE NULL

#define MPI_Comm_rank(comm, rank)                    (*(rank) = bare_rank)
#define MPI_Comm_size(comm, size)                    (*(size) = bare_ranks)
#define MPI_Type_vector(count, run, step, old, type) (*(type) = -(count) * (run))
#define MPI_Type_commit(type)                        ((void)(type))
#define MPI_Get_count(status, type, count)           (*(count) = (int)*(status))
#define MPI_Win_fence(flags, window)                 MPI_Barrier(MPI_COMM_WORLD)
#define MPI_Win_free(window)                         ((void)(window))

extern int bare_rank, bare_ranks;

void MPI_Init(int *argc, char ***argv);
int MPI_Finalize(void);
void MPI_Isend(const void *data, int count, int type, int peer, int tag, int comm, int *request);
void MPI_Irecv(void *data, int count, int type, int peer, int tag, int comm, int *request);
void MPI_Waitall(int count, int *requests, MPI_Status *statuses);
void MPI_Send(const void *data, int count, int type, int peer, int tag, int comm);
void MPI_Recv(void *data, int count, int type, int peer, int tag, int comm, MPI_Status *status);
void MPI_Sendrecv(const void *out, int count, int type, int to, int tag, void *in, int in_count,
                  int in_type, int from, int in_tag, int comm, MPI_Status *status);
void MPI_Alltoall(const void *out, int count, int type, void *in, int in_count, int in_type,
                  int comm);
void MPI_Barrier(int comm);
void MPI_Bcast(void *data, int count, int type, int root, int comm);

/* These are between the two ranks of a pair. */
void MPI_Probe(int peer, int tag, int comm, MPI_Status *status);
void MPI_Allreduce(const void *out, void *in, int count, int type, int op, int comm);
void MPI_Win_create(void *base, int size, int unit, int info, int comm, MPI_Win *window);
void MPI_Put(const void *data, int count, int type, int peer, int offset, int peer_count,
             int peer_type, MPI_Win window);

#endif
