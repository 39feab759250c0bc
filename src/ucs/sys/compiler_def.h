/* Compiler vocabulary that the public headers, and programs written against them, rely on. */

#ifndef UCS_COMPILER_DEF_H
#define UCS_COMPILER_DEF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS   }
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#endif

/* Functions declared between these two have C linkage and default visibility. */
#define UCS_API_BEGIN BEGIN_C_DECLS _Pragma("GCC visibility push(default)")
#define UCS_API_END   _Pragma("GCC visibility pop") END_C_DECLS

/* Attributes: F for functions, S for types, V for variables. */
#define UCS_F_ALWAYS_INLINE              inline __attribute__((always_inline))
#define UCS_F_NOINLINE                   __attribute__((noinline))
#define UCS_F_NORETURN                   __attribute__((noreturn))
#define UCS_F_PURE                       __attribute__((pure))
#define UCS_F_NON_NULL                   __attribute__((nonnull))
#define UCS_F_MAYBE_UNUSED               __attribute__((unused))
#define UCS_F_CTOR                       __attribute__((constructor))
#define UCS_F_DTOR                       __attribute__((destructor))
#define UCS_F_PRINTF(format_at, args_at) __attribute__((format(printf, format_at, args_at)))
#define UCS_S_PACKED                     __attribute__((packed))
#define UCS_S_MAY_ALIAS                  __attribute__((may_alias))
#define UCS_V_UNUSED                     __attribute__((unused))
#define UCS_V_ALIGNED(bytes)             __attribute__((aligned(bytes)))

#define UCS_BIT(index)            (1UL << (index))
#define UCS_BIT_GET(value, index) (((value)&UCS_BIT(index)) != 0)

/* The lowest `count` bits, for a count from 0 to 64. */
#define UCS_MASK(count) ((count) < 64 ? UCS_BIT((count)&63) - 1 : ~0UL)

#define UCS_PTR_BYTE_OFFSET(pointer, bytes) ((void *)((char *)(pointer) + (bytes)))
#define UCS_PTR_BYTE_DIFF(from, to)         ((const char *)(to) - (const char *)(from))

#define ucs_typeof(expression)         __typeof__(expression)
#define ucs_offsetof(type, member)     offsetof(type, member)
#define ucs_field_sizeof(type, member) sizeof(((type *)0)->member)
#define ucs_static_array_size(array)   (sizeof(array) / sizeof(*(array)))

/* The `type` whose `member` is at `pointer`. */
#define ucs_container_of(pointer, type, member) \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* A statement that does not compile unless `condition` holds. */
#define UCS_STATIC_ASSERT(condition) ((void)sizeof(char[(condition) ? 1 : -1]))

#define ucs_likely(condition)   __builtin_expect(!!(condition), 1)
#define ucs_unlikely(condition) __builtin_expect(!!(condition), 0)

/* Keeps the compiler, but not the CPU, from moving memory accesses across it. */
#define ucs_compiler_fence() __asm__ volatile("" ::: "memory")

#endif
