/* Tells valgrind and AddressSanitizer about memory that they cannot follow themselves. */
#ifndef UCS_SYS_MEMCHECK_H_
#define UCS_SYS_MEMCHECK_H_

#include <ucs/sys/compiler.h>

#if defined(__SANITIZE_ADDRESS__)
#define UCS_ASAN 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define UCS_ASAN 1
#endif
#endif

#ifdef UCS_ASAN
#include <sanitizer/asan_interface.h>
#endif
#ifdef HAVE_VALGRIND
#include <valgrind/memcheck.h>
#endif

/* Any access is a fault. */
UCS_INLINE void ucs_memcheck_forbid(void *address, size_t length)
{
#ifdef UCS_ASAN
    ASAN_POISON_MEMORY_REGION(address, length);
#endif
#ifdef HAVE_VALGRIND
    VALGRIND_MAKE_MEM_NOACCESS(address, length);
#endif
}

/* May be written, and read after that. */
UCS_INLINE void ucs_memcheck_allow(void *address, size_t length)
{
#ifdef UCS_ASAN
    ASAN_UNPOISON_MEMORY_REGION(address, length);
#endif
#ifdef HAVE_VALGRIND
    VALGRIND_MAKE_MEM_UNDEFINED(address, length);
#endif
}

/* Was written by a device or by another process. */
UCS_INLINE void ucs_memcheck_defined(void *address, size_t length)
{
#ifdef HAVE_VALGRIND
    VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(address, length);
#endif
}

#endif
