/* Two PEs count on each other's memory until the file `enough` exists. An atomic that is lost,
 * repeated or overtaken gives a wrong count. PE 0 makes the file `started`, and prints "atomics
 * ok". */
#include <shmem.h>
#include <stdio.h>
#include <unistd.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (puts("failed: " #condition), fflush(stdout), shmem_global_exit(1)))

enum {
    STEPS = 100
};

static long fetched, posted, swapped, stop;

int main(void)
{
    shmem_init();
    int other  = 1 - shmem_my_pe();
    long count = 0;

    shmem_barrier_all();
    FILE *started = other == 1 ? fopen("started", "w") : NULL;
    REQUIRE(other == 0 || (started != NULL && fclose(started) == 0));
    for (long is_last = 0; !is_last;) {
        for (int i = 0; i < STEPS; i++, count++) {
            shmem_long_atomic_add(&posted, 3, other);
            REQUIRE(shmem_long_atomic_fetch_inc(&fetched, other) == count);
            REQUIRE(shmem_long_atomic_compare_swap(&swapped, count, count + 1, other) == count);
        }
        if (other == 1 && access("enough", F_OK) == 0) {
            stop = 1;
            shmem_long_p(&stop, 1, other);
        }
        shmem_barrier_all();
        REQUIRE(fetched == count && posted == 3 * count && swapped == count);
        is_last = stop;
        shmem_barrier_all();
    }
    if (other == 1) {
        printf("atomics ok after %ld rounds\n", count);
    }
    shmem_finalize();
    return 0;
}
