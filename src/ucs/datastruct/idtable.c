#include "idtable.h"

#include <stdlib.h>

#define UCS_IDTABLE_FIRST   16
#define UCS_IDTABLE_RESERVE 1024

bool ucs_idtable_grow(ucs_idtable_t *table)
{
    uint64_t capacity = ucs_max(UCS_IDTABLE_FIRST, 2 * (uint64_t)table->capacity);
    ucs_idtable_slot_t *slots;

    if (capacity > UINT32_MAX ||
        (slots = realloc(table->slots, capacity * sizeof(*slots))) == NULL) {
        return false;
    }
    for (uint32_t i = table->capacity; i < capacity; i++) {
        slots[i] =
            (ucs_idtable_slot_t){.generation = table->past_generation | 1, .next_free = i + 1};
    }
    table->slots    = slots;
    table->capacity = (uint32_t)capacity;
    return true;
}

void ucs_idtable_trim(ucs_idtable_t *table)
{
    ucs_idtable_slot_t *slots = table->slots;
    uint32_t capacity         = table->capacity;

    if (capacity <= UCS_IDTABLE_RESERVE || table->count > capacity / 4 ||
        ucs_idtable_find(table, table->pinned_by) != NULL) {
        return;
    }
    for (; capacity > UCS_IDTABLE_RESERVE && slots[capacity - 1].object == NULL; capacity--) {
        table->past_generation = ucs_max(table->past_generation, slots[capacity - 1].generation);
    }
    table->pinned_by = (uint64_t)slots[capacity - 1].generation << 32 | (capacity - 1);

    /* Low slots are handed out first from now on, which lets the high ones fall empty. */
    table->first_free = capacity;
    for (uint32_t i = capacity; i-- > 0;) {
        if (slots[i].object == NULL) {
            slots[i].next_free = table->first_free;
            table->first_free  = i;
        }
    }
    slots           = realloc(slots, capacity * sizeof(*slots));
    table->slots    = slots != NULL ? slots : table->slots;
    table->capacity = capacity;
}

void ucs_idtable_cleanup(ucs_idtable_t *table)
{
    free(table->slots);
    *table = (ucs_idtable_t){0};
}
