/* A recursive lock for short sections. It spins, then yields, since its holder may be descheduled.
 */
#ifndef UCS_SYS_LOCK_H_
#define UCS_SYS_LOCK_H_

#include <ucs/sys/compiler.h>

#include <pthread.h>
#include <sched.h>

/* All zero is an unlocked lock. */
typedef struct {
    void *owner;
    unsigned depth;
} ucs_lock_t;

UCS_INLINE void ucs_cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb" ::: "memory"); /* `yield` does nothing on most cores */
#endif
}

/* ThreadSanitizer cannot follow fences, and gcc warns of that. They order memory between
 * processes here, which it does not see either. */
#ifdef __SANITIZE_THREAD__
#define ucs_load_fence() __sync_synchronize()
#define ucs_full_fence() __sync_synchronize()
#define ucs_data_fence() __sync_synchronize()
#else
#define ucs_load_fence() __atomic_thread_fence(__ATOMIC_ACQUIRE)
#define ucs_full_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define ucs_data_fence() __atomic_thread_fence(__ATOMIC_ACQ_REL)
#endif

/* One step of a wait for another thread or process; `spins` starts at 0. */
UCS_INLINE void ucs_spin_wait(unsigned *spins)
{
    if (++*spins < 128) {
        ucs_cpu_relax();
    } else {
        sched_yield();
    }
}

/* An address that no other live thread has. */
UCS_INLINE void *ucs_thread_self(void)
{
    void *self;

#if defined(__x86_64__)
    __asm__("mov %%fs:0, %0" : "=r"(self));
#elif defined(__aarch64__)
    __asm__("mrs %0, tpidr_el0" : "=r"(self));
#else
    self = (void *)pthread_self();
#endif
    return self;
}

UCS_INLINE bool ucs_try_lock(ucs_lock_t *lock)
{
    void *self  = ucs_thread_self();
    void *owner = __atomic_load_n(&lock->owner, __ATOMIC_RELAXED);

    /* The acquire pairs with the release in ucs_unlock. */
    if (owner == self ||
        (owner == NULL && __atomic_compare_exchange_n(&lock->owner, &owner, self, false,
                                                      __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))) {
        lock->depth++;
        return true;
    }
    return false;
}

UCS_INLINE void ucs_lock(ucs_lock_t *lock)
{
    for (unsigned spins = 0; !ucs_try_lock(lock);) {
        ucs_spin_wait(&spins);
    }
}

UCS_INLINE void ucs_unlock(ucs_lock_t *lock)
{
    if (--lock->depth == 0) {
        __atomic_store_n(&lock->owner, NULL, __ATOMIC_RELEASE);
    }
}

#endif
