#include "interpose.h"

#include <dlfcn.h>
#include <stddef.h>

/* Python loads its MPI out of the global scope, where only the caller's own libraries have it. */
void *find_in_mpi(const char *name, const void *caller)
{
    void *symbol = dlsym(RTLD_NEXT, name);
    void *library;
    Dl_info object;

    if (symbol == NULL && dladdr(caller, &object) != 0 &&
        (library = dlopen(object.dli_fname, RTLD_LAZY | RTLD_NOLOAD)) != NULL) {
        symbol = dlsym(library, name);
        dlclose(library);
    }
    /* A binding that jumps here leaves its own caller's address. */
    static const char *const sonames[] = {"libmpi.so.40", "libmpi.so.12", "libmpich.so.12"};
    for (size_t i = 0; symbol == NULL && i < sizeof(sonames) / sizeof(*sonames); i++) {
        if ((library = dlopen(sonames[i], RTLD_LAZY | RTLD_NOLOAD)) != NULL) {
            symbol = dlsym(library, name);
            dlclose(library);
        }
    }
    return symbol;
}
