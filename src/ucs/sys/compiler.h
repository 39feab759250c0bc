/* Compiler helpers for the library's own sources. */
#ifndef UCS_SYS_COMPILER_H_
#define UCS_SYS_COMPILER_H_

#include <ucs/sys/compiler_def.h>

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Under a sanitizer, gcc loses track of which fields of a parameter block its mask guards. */
#if (defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define UCS_CACHE_LINE 64
#define UCS_KIB        ((size_t)1 << 10)
#define UCS_MIB        ((size_t)1 << 20)

#define UCS_INLINE             static inline __attribute__((always_inline))
#define UCS_NOINLINE           __attribute__((noinline))
#define UCS_COLD               __attribute__((noinline, cold))
#define UCS_PACKED             __attribute__((packed))
#define UCS_ALIGNED(bytes)     __attribute__((aligned(bytes)))
#define UCS_PRINTF(text, args) __attribute__((format(printf, text, args)))

#define ucs_array_size(array) (sizeof(array) / sizeof((array)[0]))

UCS_INLINE uint64_t ucs_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

UCS_INLINE uint64_t ucs_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

/* `alignment` is a power of two. */
UCS_INLINE uint64_t ucs_align_down(uint64_t value, uint64_t alignment)
{
    return value & ~(alignment - 1);
}

UCS_INLINE uint64_t ucs_align_up(uint64_t value, uint64_t alignment)
{
    return ucs_align_down(value + alignment - 1, alignment);
}

/* Whether [start, start + length) lies inside [base, base + size), with no overflow. */
UCS_INLINE bool ucs_range_contains(uint64_t base, uint64_t size, uint64_t start, uint64_t length)
{
    return start - base <= size && length <= size - (start - base);
}

#endif
