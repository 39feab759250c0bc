/* What the library takes from its host, replaced when linking so that a seed decides it all. */
#include "world.h"

#include <ucs/debug/log.h>

#include <stdarg.h>
#include <string.h>

unsigned host_allocation_failures;
long host_allocations;
ucs_time_t host_time;

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);
void *__real_aligned_alloc(size_t alignment, size_t size);
void __real_free(void *memory);

ucs_time_t __wrap_ucs_time_now(void)
{
    return host_time += UCS_USEC;
}

int __wrap_usleep(unsigned microseconds)
{
    host_time += 50 * UCS_MSEC;
    return 0;
}

uint64_t __wrap_ucs_random(void)
{
    return sim_random() | 1;
}

static bool host_grants(bool is_new)
{
    if (sim_chance(host_allocation_failures)) {
        TRACE("an allocation fails\n");
        return false;
    }
    host_allocations += is_new;
    return true;
}

void *__wrap_malloc(size_t size)
{
    return host_grants(true) ? __real_malloc(size) : NULL;
}

void *__wrap_calloc(size_t count, size_t size)
{
    return host_grants(true) ? __real_calloc(count, size) : NULL;
}

void *__wrap_realloc(void *memory, size_t size)
{
    return host_grants(memory == NULL) ? __real_realloc(memory, size) : NULL;
}

void *__wrap_aligned_alloc(size_t alignment, size_t size)
{
    return host_grants(true) ? __real_aligned_alloc(alignment, size) : NULL;
}

void __wrap_free(void *memory)
{
    host_allocations -= memory != NULL;
    __real_free(memory);
}

void *host_allocate(size_t size)
{
    void *memory = __real_malloc(size);

    CHECK(memory != NULL);
    return memory;
}

void host_release(void *memory)
{
    __real_free(memory);
}

/* No worker may ever find another's message malformed, nor complain while all is well. */
void __wrap_ucs_log_write(ucs_log_level_t level, const char *file, int line, const char *format,
                          ...)
{
    bool is_excused = world.may_fail;

    for (unsigned i = 0; i < MAX_NODES * MAX_NODES; i++) {
        is_excused |= world.is_disturbed[i / MAX_NODES][i % MAX_NODES];
    }
    is_excused |= world.has_cuts && level == UCS_LOG_LEVEL_WARN &&
                  (strstr(format, "link") != NULL || strstr(format, "is waited for") != NULL);
    is_excused &= strstr(format, "malformed") == NULL;
    if (world.is_verbose || !is_excused) {
        va_list arguments;
        va_start(arguments, format);
        vprintf(format, arguments);
        va_end(arguments);
        putchar('\n');
    }
    if (!is_excused) {
        world_fail("the library logs nothing here", file, line);
    }
}
