/* Hash functions. They detect damage and spread keys; they are not cryptographic. */
#ifndef UCS_SYS_HASHING_H_
#define UCS_SYS_HASHING_H_

#include <ucs/sys/compiler.h>

#include <string.h>

/* 2^64 divided by the golden ratio. */
#define UCS_HASH_MULTIPLIER 0x9e3779b97f4a7c15ull

/* One-to-one, and every input bit reaches every output bit. */
UCS_INLINE uint64_t ucs_mix64(uint64_t value)
{
    value = (value ^ (value >> 32)) * UCS_HASH_MULTIPLIER;
    value = (value ^ (value >> 29)) * UCS_HASH_MULTIPLIER;
    return value ^ (value >> 32);
}

static inline uint64_t ucs_checksum(const void *data, size_t length)
{
    uint64_t sum = ucs_mix64(length + 1);

    for (size_t offset = 0; offset < length; offset += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + offset, ucs_min(sizeof(word), length - offset));
        sum = ucs_mix64(sum ^ word) + 1;
    }
    return sum;
}

#endif
