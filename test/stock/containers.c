/* The memory pool, the page table and classes. */
#include "check.h"

#include <ucs/datastruct/mpool.h>
#include <ucs/datastruct/pgtable.h>
#include <ucs/type/class.h>

#define SLOTS 400

static void count_up(ucs_mpool_t *pool, void *object, void *chunk)
{
    ++*(int *)ucs_mpool_priv(pool);
    memset(object, 7, 100);
}

static int cleaned;

static void count_cleaned(ucs_mpool_t *pool, void *object)
{
    cleaned++;
}

static void pool_aligns_and_keeps_its_limit(void)
{
    ucs_mpool_ops_t ops = {ucs_mpool_chunk_malloc, ucs_mpool_chunk_free, count_up, count_cleaned};
    ucs_mpool_params_t params;
    unsigned char *objects[50];
    ucs_mpool_t pool;

    ucs_mpool_params_reset(&params);
    params.ops = &ops;
    CHECK(ucs_mpool_init(&params, &pool) == UCS_ERR_INVALID_PARAM);
    params.priv_size       = sizeof(int);
    params.elem_size       = 100;
    params.align_offset    = 24;
    params.alignment       = 128;
    params.elems_per_chunk = 3;
    params.grow_factor     = 1.5;
    params.max_elems       = 50;
    CHECK(ucs_mpool_init(&params, &pool) == UCS_OK && pool.data->ops == &ops);
    *(int *)ucs_mpool_priv(&pool) = 0;

    for (int i = 0; i < 50; i++) {
        objects[i] = ucs_mpool_get(&pool);
        CHECK(objects[i] != NULL && (uintptr_t)(objects[i] + 24) % 128 == 0 && objects[i][99] == 7);
        memset(objects[i], i, 100);
    }
    CHECK(ucs_mpool_get(&pool) == NULL && *(int *)ucs_mpool_priv(&pool) == 50);
    ucs_mpool_put(objects[9]);
    CHECK(ucs_mpool_get(&pool) == objects[9]);
    for (int i = 0; i < 50; i++) {
        CHECK(objects[i][0] == i && objects[i][99] == i);
        ucs_mpool_put(objects[i]);
    }
    ucs_mpool_cleanup(&pool, 1);
    CHECK(cleaned == 50);
}

static ucs_pgt_dir_t *new_directory(const ucs_pgtable_t *table)
{
    return malloc(256);
}

static void free_directory(const ucs_pgtable_t *table, ucs_pgt_dir_t *directory)
{
    free(directory);
}

static void add_start(const ucs_pgtable_t *table, ucs_pgt_region_t *region, void *sum)
{
    *(unsigned long *)sum += region->start + 1;
}

/* The model is a scan of the regions that are in. */
static unsigned long sum_of_starts(const ucs_pgt_region_t *regions, unsigned long first,
                                   unsigned long last)
{
    unsigned long sum = 0;

    for (int i = 0; i < SLOTS; i++) {
        sum += regions[i].end > first && regions[i].start <= last ? regions[i].start + 1 : 0;
    }
    return sum;
}

static void page_table_follows_a_model(void)
{
    static ucs_pgt_region_t regions[SLOTS];
    unsigned seed  = 1;
    unsigned count = 0;
    ucs_pgtable_t table;

    CHECK(ucs_pgtable_init(&table, new_directory, free_directory) == UCS_OK);
    CHECK(ucs_pgtable_insert(&table, &(ucs_pgt_region_t){8, 32}) == UCS_ERR_INVALID_PARAM);
    for (int step = 0; step < 5000; step++) {
        ucs_pgt_region_t *region = &regions[rand_r(&seed) % SLOTS];
        unsigned long first      = rand_r(&seed) % 8000 * UCS_PGT_ADDR_ALIGN;
        unsigned long last       = first + (1 + rand_r(&seed) % 40) * UCS_PGT_ADDR_ALIGN - 1;
        unsigned long expected   = sum_of_starts(regions, first, last);
        unsigned long found      = 0;

        ucs_pgtable_search_range(&table, first, last, add_start, &found);
        CHECK(found == expected);
        const ucs_pgt_region_t *holder = ucs_pgtable_lookup(&table, last);
        CHECK((holder != NULL ? holder->start + 1 : 0) == sum_of_starts(regions, last, last));

        if (region->end != 0) {
            CHECK(ucs_pgtable_remove(&table, region) == UCS_OK);
            *region = (ucs_pgt_region_t){0, 0};
            count--;
        } else if (expected == 0) {
            *region = (ucs_pgt_region_t){first, last + 1};
            CHECK(ucs_pgtable_insert(&table, region) == UCS_OK);
            count++;
        } else {
            CHECK(ucs_pgtable_insert(&table, &(ucs_pgt_region_t){first, last + 1}) ==
                  UCS_ERR_ALREADY_EXISTS);
        }
        CHECK(table.num_regions == count);
    }
    unsigned long purged = 0;
    ucs_pgtable_purge(&table, add_start, &purged);
    CHECK(count > 50 && purged == sum_of_starts(regions, 0, -1UL) && table.num_regions == 0);
    ucs_pgtable_cleanup(&table);
}

static void end_base(void *trace)
{
    *strchr(trace, '\0') = 'b';
}

static void end_derived(void *trace)
{
    *strchr(trace, '\0') = 'd';
}

static void destructors_run_for_what_was_constructed(void)
{
    static const char *const traces[] = {"db", "", "", "b", "db"};
    ucs_class_t base                  = {"base", 4, &void_class, NULL, end_base};
    ucs_class_t derived               = {"derived", 8, &base, NULL, end_derived};

    for (int limit = -1; limit <= 3; limit++) {
        char *trace = memset(ucs_class_malloc(&derived), 0, derived.size);

        ucs_class_call_cleanup_chain(&derived, trace, limit);
        CHECK_TEXT(traces[limit + 1], trace);
        ucs_class_free(trace);
    }
}

int main(void)
{
    pool_aligns_and_keeps_its_limit();
    page_table_follows_a_model();
    destructors_run_for_what_was_constructed();
    return 0;
}
