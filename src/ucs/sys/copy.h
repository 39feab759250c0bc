#ifndef UCS_SYS_COPY_H_
#define UCS_SYS_COPY_H_

#include <ucs/sys/compiler.h>

#include <string.h>

#define UCS_COPY_SHORT_MAX 64

/* Starts to take a line from the other cores. For x86-64, compilers emit this only if told that the
 * CPU has it, though every one since 2006 takes it. */
UCS_INLINE void ucs_prefetch_to_write(const char *address)
{
#ifdef __x86_64__
    __asm__("prefetchw %0" : : "m"(*address));
#else
    __builtin_prefetch(address, 1);
#endif
}

UCS_INLINE void ucs_prefetch_all_to_write(const char *start, size_t length)
{
    for (size_t i = 0; i < length; i += 64) {
        ucs_prefetch_to_write(start + i);
    }
}

/* Copies `width` to twice `width` bytes as two pieces that may overlap. */
UCS_INLINE void ucs_copy_ends(void *dest, const void *source, size_t length, size_t width)
{
    memcpy(dest, source, width);
    memcpy((char *)dest + length - width, (const char *)source + length - width, width);
}

/* Copies at most UCS_COPY_SHORT_MAX bytes with no call, so that the caller saves no registers. */
UCS_INLINE void ucs_copy_short(void *dest, const void *source, size_t length)
{
    if (ucs_likely(length - 8 <= 8)) {
        ucs_copy_ends(dest, source, length, 8);
    } else if (length > 32) {
        ucs_copy_ends(dest, source, length, 32);
    } else if (length > 16) {
        ucs_copy_ends(dest, source, length, 16);
    } else if (length >= 4) {
        ucs_copy_ends(dest, source, length, 4);
    } else if (length >= 2) {
        ucs_copy_ends(dest, source, length, 2);
    } else if (length == 1) {
        *(char *)dest = *(const char *)source;
    }
}

/* memcpy that takes null pointers with length 0. The C library picks vector code at run time. */
UCS_INLINE void ucs_copy(void *dest, const void *source, size_t length)
{
    if (ucs_likely(length <= UCS_COPY_SHORT_MAX)) {
        ucs_copy_short(dest, source, length);
    } else {
        memcpy(dest, source, length);
    }
}

#endif
