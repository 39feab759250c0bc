/* Tables of names, at UCX's sizes, since a program may copy one into itself when it is loaded.
 * memory_type.h stays out, as it has a static table of its own. */
#include <ucs/sys/compiler_def.h>

UCS_API_BEGIN

const char *ucs_memory_type_names[] = {"host",         "cuda",  "cuda-managed", "rocm",
                                       "rocm-managed", "rdma",  "ze-host",      "ze-device",
                                       "ze-managed",   "gaudi", "unknown",      NULL};

const char *ucs_thread_mode_names[] = {"single", "serialized", "multi"};

const char *ucs_profile_mode_names[] = {"accum", "log", NULL};

UCS_API_END
