/* Loads, stores and atomic operations on memory that others may be polling. */
#ifndef UCP_RMA_ACCESS_H_
#define UCP_RMA_ACCESS_H_

#include <ucp/api/ucp.h>
#include <ucs/sys/copy.h>

/* A word is stored exactly once: a second store could undo its reader's answer. */
UCS_INLINE void ucp_access_copy(void *dest, const void *source, size_t length)
{
    if (ucs_likely(length == 8)) {
        __builtin_memcpy(dest, source, 8);
    } else if (length == 4) {
        __builtin_memcpy(dest, source, 4);
    } else if (length == 2) {
        __builtin_memcpy(dest, source, 2);
    } else if (length == 1) {
        __builtin_memcpy(dest, source, 1);
    } else if (length > 0) {
        __builtin_memmove(dest, source, length);
    }
}

UCS_INLINE uint64_t ucp_access_operand(const void *source, size_t size)
{
    uint64_t wide;
    uint32_t narrow;

    return size == 8 ? (__builtin_memcpy(&wide, source, 8), wide)
                     : (__builtin_memcpy(&narrow, source, 4), narrow);
}

#define UCP_ACCESS_ATOMIC(name, type) \
    UCS_INLINE type name(void *address, unsigned op, type value, type compare) \
    { \
        __typeof__(value) *word = address; \
        if (ucs_likely(op == UCP_ATOMIC_OP_ADD)) { \
            return __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST); \
        } \
        switch (op) { \
        case UCP_ATOMIC_OP_SWAP: \
            return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST); \
        case UCP_ATOMIC_OP_CSWAP: \
            return __sync_val_compare_and_swap(word, compare, value); \
        case UCP_ATOMIC_OP_AND: \
            return __atomic_fetch_and(word, value, __ATOMIC_SEQ_CST); \
        case UCP_ATOMIC_OP_OR: \
            return __atomic_fetch_or(word, value, __ATOMIC_SEQ_CST); \
        default: \
            return __atomic_fetch_xor(word, value, __ATOMIC_SEQ_CST); \
        } \
    }

UCP_ACCESS_ATOMIC(ucp_access_atomic32, uint32_t)
UCP_ACCESS_ATOMIC(ucp_access_atomic64, uint64_t)

/* Returns the old value. */
UCS_INLINE uint64_t ucp_access_atomic(void *address, size_t size, unsigned op, uint64_t value,
                                      uint64_t compare)
{
    return size == 8 ? ucp_access_atomic64(address, op, value, compare)
                     : ucp_access_atomic32(address, op, (uint32_t)value, (uint32_t)compare);
}

UCS_INLINE bool ucp_access_atomic_is_valid(uint64_t address, size_t size, unsigned op)
{
    return (size == 4 || size == 8) && (address & (size - 1)) == 0 && op < UCP_ATOMIC_OP_LAST;
}

#endif
