/* For the library that laneway-run preloads in front of an MPI's own functions. */
#ifndef TOOLS_RUN_INTERPOSE_H_
#define TOOLS_RUN_INTERPOSE_H_

#include <stdint.h>

#define EXPORTED    __attribute__((visibility("default")))
#define MPI_FAILURE 15 /* "other" or "truncated", by the MPI: anything but success */

/* An int in one MPI and a pointer in another, and either is passed as a word. Only an array of them
 * needs to be told apart, and that is passed on untouched. */
typedef uintptr_t handle_t;

/* The MPI's own symbol of that name, or NULL. `caller` is an address in the calling code. */
void *find_in_mpi(const char *name, const void *caller);

#endif
