#ifndef BENCH_PRELOADED_H
#define BENCH_PRELOADED_H

#include "measure.h"

#include <dlfcn.h>
#include <link.h>

/* A failed preload only warns, so see whether the libucp that BENCH_LIBRARY names is really there.
 */
static inline void require_preloaded_library(void)
{
    const char *path = getenv("BENCH_LIBRARY");
    struct link_map *loaded;

    if (path != NULL) {
        void *handle = dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD);
        REQUIRE(handle != NULL && dlinfo(handle, RTLD_DI_LINKMAP, &loaded) == 0 &&
                strcmp(loaded->l_name, path) == 0);
    }
}

#endif
