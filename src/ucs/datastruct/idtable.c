#include "idtable.h"

#include <stdlib.h>

bool ucs_idtable_grow(ucs_idtable_t *table)
{
    uint64_t capacity = ucs_max(16, 2 * (uint64_t)table->capacity);
    ucs_idtable_slot_t *slots;

    if (capacity > UINT32_MAX ||
        (slots = realloc(table->slots, capacity * sizeof(*slots))) == NULL) {
        return false;
    }
    for (uint32_t i = table->capacity; i < capacity; i++) {
        slots[i] = (ucs_idtable_slot_t){.generation = 1, .next_free = i + 1};
    }
    table->slots    = slots;
    table->capacity = (uint32_t)capacity;
    return true;
}

void ucs_idtable_cleanup(ucs_idtable_t *table)
{
    free(table->slots);
    *table = (ucs_idtable_t){0};
}
