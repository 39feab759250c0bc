/* The ends of spin locks that a caller has made and used with pthread's own functions. */

#ifndef UCS_SPINLOCK_H
#define UCS_SPINLOCK_H

#include <ucs/sys/compiler_def.h>

#include <pthread.h>

UCS_API_BEGIN

typedef struct ucs_spinlock {
    volatile int lock; /* a pthread_spinlock_t, which strict C modes hide */
} ucs_spinlock_t;

typedef struct ucs_recursive_spinlock {
    ucs_spinlock_t super;
    int count;
    pthread_t owner;
} ucs_recursive_spinlock_t;

void ucs_spinlock_destroy(ucs_spinlock_t *lock);

/* Warns if the lock is held. */
void ucs_recursive_spinlock_destroy(ucs_recursive_spinlock_t *lock);

UCS_API_END

#endif
