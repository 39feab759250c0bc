/* How the ranks of an MPI program meet around their turns. */
#ifndef BENCH_MPI_TURNS_H
#define BENCH_MPI_TURNS_H

#include "turns.h"

#include <mpi.h>

static inline long agree(long number)
{
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Bcast(&number, 1, MPI_LONG, 0, MPI_COMM_WORLD);
    return number;
}

#endif
