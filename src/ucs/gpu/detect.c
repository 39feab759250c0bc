/* Which drivers the process has loaded. An application may load one at any time, and asking the
 * dynamic loader costs as much as a short message. So callers watch the end of the loader's list:
 * the link from its last library turns non-null when another is loaded. */
#include "gpu.h"

#include <ucs/debug/log.h>

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const ucs_gpu_kind_t *const ucs_gpu_kinds[] = {&ucs_gpu_cuda};

#define UCS_GPU_KINDS ucs_array_size(ucs_gpu_kinds)

/* A library that was watched stays loaded. Past so many, loading the driver is the lesser cost. */
#define UCS_GPU_MAX_WATCHED 64

const void *const ucs_gpu_never  = NULL;
const void *const ucs_gpu_always = &ucs_gpu_always;

static struct {
    ucs_gpu_watch_t watch; /* NULL before the first look */
    unsigned num_watched;
    unsigned seen; /* these two have a bit per kind */
    unsigned bound;
} ucs_gpu_drivers;

/* Whether some item of the list, with `suffix` behind it, is a file. */
static bool ucs_gpu_any_exists(const char *list, const char *separators, const char *suffix)
{
    char path[PATH_MAX];

    for (size_t length; list != NULL && *(list += strspn(list, separators)) != '\0';
         list += length) {
        length = strcspn(list, separators);
        snprintf(path, sizeof(path), "%.*s%s%s", (int)length, list, *suffix ? "/" : "", suffix);
        if (access(path, F_OK) == 0) {
            return true;
        }
    }
    return false;
}

static bool ucs_gpu_is_installed(const ucs_gpu_kind_t *kind)
{
    return ucs_gpu_any_exists(kind->device_files, " ", "") ||
           ucs_gpu_any_exists(secure_getenv("LD_LIBRARY_PATH"), ":", kind->library);
}

typedef struct {
    char last[PATH_MAX];
    unsigned drivers;
} ucs_gpu_libraries_t;

static int ucs_gpu_note_library(struct dl_phdr_info *info, size_t size, void *arg)
{
    ucs_gpu_libraries_t *libraries = arg;
    const char *slash              = strrchr(info->dlpi_name, '/');
    const char *file               = slash != NULL ? slash + 1 : info->dlpi_name;

    snprintf(libraries->last, sizeof(libraries->last), "%s", info->dlpi_name);
    for (unsigned i = 0; i < UCS_GPU_KINDS; i++) {
        const char *library = ucs_gpu_kinds[i]->library;
        libraries->drivers |= (strncmp(file, library, strcspn(library, ".")) == 0) << i;
    }
    return 0;
}

/* The library is kept loaded, so that its link can be read for good. */
static ucs_gpu_watch_t ucs_gpu_watch_behind(const char *library)
{
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    struct link_map *map;

    return handle != NULL && dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0
               ? (ucs_gpu_watch_t)&map->l_next
               : NULL;
}

/* Threads may do this at once, to the same effect. */
static void ucs_gpu_bind(unsigned index)
{
    void *library = dlopen(ucs_gpu_kinds[index]->library, RTLD_LAZY | RTLD_NOLOAD);

    if (library != NULL) {
        unsigned bit = ucs_gpu_kinds[index]->bind(library) ? 1u << index : 0;
        __atomic_or_fetch(&ucs_gpu_drivers.bound, bit, __ATOMIC_RELEASE);
        __atomic_or_fetch(&ucs_gpu_drivers.seen, 1u << index, __ATOMIC_RELEASE);
    }
}

ucs_gpu_watch_t ucs_gpu_watch(void)
{
    ucs_gpu_watch_t watch = __atomic_load_n(&ucs_gpu_drivers.watch, __ATOMIC_ACQUIRE);

    if (watch == &ucs_gpu_always || (watch != NULL && watch != &ucs_gpu_never && *watch == NULL)) {
        return watch;
    }
    ucs_gpu_libraries_t libraries = {"", 0};
    bool is_installed             = false;
    for (unsigned i = 0;
         i < UCS_GPU_KINDS &&
         __atomic_load_n(&ucs_gpu_drivers.num_watched, __ATOMIC_RELAXED) >= UCS_GPU_MAX_WATCHED;
         i++) {
        (void)!dlopen(ucs_gpu_kinds[i]->library, RTLD_LAZY | RTLD_NODELETE);
    }
    dl_iterate_phdr(ucs_gpu_note_library, &libraries);
    for (unsigned i = 0; i < UCS_GPU_KINDS; i++) {
        if ((libraries.drivers & ~__atomic_load_n(&ucs_gpu_drivers.seen, __ATOMIC_ACQUIRE)) >> i &
            1) {
            ucs_gpu_bind(i);
        }
        is_installed = is_installed || ucs_gpu_is_installed(ucs_gpu_kinds[i]);
    }
    if (__atomic_load_n(&ucs_gpu_drivers.bound, __ATOMIC_ACQUIRE) != 0) {
        __atomic_store_n(&ucs_gpu_drivers.watch, &ucs_gpu_always, __ATOMIC_RELEASE);
        return &ucs_gpu_always;
    }
    /* Past the limit, the driver has failed to load or to bind, and would do so for the program. */
    is_installed         = is_installed && __atomic_fetch_add(&ucs_gpu_drivers.num_watched, 1,
                                                              __ATOMIC_RELAXED) < UCS_GPU_MAX_WATCHED;
    ucs_gpu_watch_t next = is_installed ? ucs_gpu_watch_behind(libraries.last) : &ucs_gpu_never;
    if (next == NULL) {
        return &ucs_gpu_always; /* it has just been unloaded: look again next time */
    }
    __atomic_compare_exchange_n(&ucs_gpu_drivers.watch, &watch, next, false, __ATOMIC_RELEASE,
                                __ATOMIC_RELAXED);
    return next;
}

const ucs_gpu_kind_t *ucs_gpu_kind(unsigned index)
{
    return index < UCS_GPU_KINDS &&
                   (__atomic_load_n(&ucs_gpu_drivers.bound, __ATOMIC_ACQUIRE) >> index & 1)
               ? ucs_gpu_kinds[index]
               : NULL;
}

unsigned ucs_gpu_kind_index(const ucs_gpu_kind_t *kind)
{
    unsigned index = 0;

    while (ucs_gpu_kinds[index] != kind) {
        index++;
    }
    return index;
}

uint64_t ucs_gpu_types(void)
{
    uint64_t types = 0;

    ucs_gpu_watch();
    for (unsigned i = 0; i < UCS_GPU_KINDS; i++) {
        if (ucs_gpu_kind(i) != NULL || ucs_gpu_is_installed(ucs_gpu_kinds[i])) {
            types |= ucs_gpu_kinds[i]->types;
        }
    }
    return types;
}

bool ucs_gpu_detect(const void *address, ucs_gpu_memory_t *memory)
{
    for (unsigned i = 0; i < UCS_GPU_KINDS; i++) {
        *memory = (ucs_gpu_memory_t){.kind = ucs_gpu_kind(i)};
        if (memory->kind != NULL && memory->kind->detect(address, memory)) {
            return true;
        }
    }
    *memory = (ucs_gpu_memory_t){0};
    return false;
}

bool ucs_gpu_current(ucs_gpu_memory_t *memory)
{
    for (unsigned i = 0; i < UCS_GPU_KINDS; i++) {
        *memory = (ucs_gpu_memory_t){.kind = ucs_gpu_kind(i)};
        if (memory->kind != NULL && (memory->context = memory->kind->context_of(-1)) != NULL) {
            return true;
        }
    }
    return false;
}

ucs_status_t ucs_gpu_alloc(ucs_memory_type_t type, size_t size, void **address)
{
    ucs_gpu_memory_t owner;
    int saved;

    ucs_gpu_watch();
    if (!ucs_gpu_current(&owner) || !(owner.kind->types & UCS_BIT(type))) {
        ucs_error("%s memory can be allocated only by a thread that has a GPU context",
                  ucs_memory_type_names[type]);
        return UCS_ERR_NO_DEVICE;
    }
    ucs_status_t status = owner.kind->enter(owner.context, &saved);
    if (status == UCS_OK) {
        status = owner.kind->alloc(type, size, address);
        owner.kind->leave(saved);
    }
    return status;
}

void ucs_gpu_free(void *address)
{
    ucs_gpu_memory_t memory;
    int saved;

    if (ucs_gpu_detect(address, &memory) && ucs_gpu_enter(&memory, &saved)) {
        memory.kind->free(address);
        memory.kind->leave(saved);
    }
}
