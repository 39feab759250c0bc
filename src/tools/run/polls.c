/* Preloaded by laneway-run, to add progress to the calls by which a rank polls its own memory. Over
 * UCX, Open MPI makes none in them, so a put or a lock that comes as a message would never be
 * served.
 */
#include "interpose.h"

#include <stddef.h>

typedef int window_sync_t(handle_t window);
typedef int shmem_test_t(void *address, int comparison, void *value, int type, int *result);

EXPORTED window_sync_t MPI_Win_sync, PMPI_Win_sync;
EXPORTED shmem_test_t mca_spml_base_test; /* behind every shmem_test */

typedef struct {
    void *real;
    void (*progress)(void); /* NULL in other MPIs */
} poll_t;

/* Returns the MPI's own function. Threads may look it up at once, to the same effect. */
static void *progress_before(poll_t *poll, const char *name, const void *caller)
{
    void *real = __atomic_load_n(&poll->real, __ATOMIC_ACQUIRE);

    if (real == NULL) {
        real = find_in_mpi(name, caller);
        __atomic_store_n(&poll->progress, find_in_mpi("opal_progress", caller), __ATOMIC_RELAXED);
        __atomic_store_n(&poll->real, real, __ATOMIC_RELEASE);
    }
    void (*progress)(void) = __atomic_load_n(&poll->progress, __ATOMIC_RELAXED);
    if (progress != NULL) {
        progress();
    }
    return real;
}

int MPI_Win_sync(handle_t window)
{
    static poll_t poll;
    window_sync_t *real = progress_before(&poll, __func__, __builtin_return_address(0));

    return real != NULL ? real(window) : MPI_FAILURE;
}

int PMPI_Win_sync(handle_t window)
{
    static poll_t poll;
    window_sync_t *real = progress_before(&poll, __func__, __builtin_return_address(0));

    return real != NULL ? real(window) : MPI_FAILURE;
}

int mca_spml_base_test(void *address, int comparison, void *value, int type, int *result)
{
    static poll_t poll;
    shmem_test_t *real = progress_before(&poll, __func__, __builtin_return_address(0));

    return real != NULL ? real(address, comparison, value, type, result) : MPI_FAILURE;
}
