/* Hands out ids that are safe to send to a peer: {generation, slot}. An id that was retired, or
 * never issued, finds nothing. All zero is an empty table, and 0 is never an id. */
#ifndef UCS_DATASTRUCT_IDTABLE_H_
#define UCS_DATASTRUCT_IDTABLE_H_

#include <ucs/sys/compiler.h>

BEGIN_C_DECLS

typedef struct {
    void *object; /* NULL in a free slot */
    uint32_t generation;
    uint32_t next_free;
} ucs_idtable_slot_t;

typedef struct {
    ucs_idtable_slot_t *slots;
    uint32_t capacity;
    uint32_t first_free; /* `capacity` if there is none */
    uint32_t count;
    uint32_t past_generation; /* the highest of the slots that were given back */
    uint64_t pinned_by;       /* the id that kept the last trim from going further */
} ucs_idtable_t;

bool ucs_idtable_grow(ucs_idtable_t *table);
void ucs_idtable_cleanup(ucs_idtable_t *table);

/* Gives back the slots above the highest one in use, if the table is mostly empty. */
void ucs_idtable_trim(ucs_idtable_t *table);

/* 0 without memory. */
UCS_INLINE uint64_t ucs_idtable_insert(ucs_idtable_t *table, void *object)
{
    if (ucs_unlikely(table->first_free == table->capacity) && !ucs_idtable_grow(table)) {
        return 0;
    }
    uint32_t index           = table->first_free;
    ucs_idtable_slot_t *slot = &table->slots[index];

    table->first_free = slot->next_free;
    slot->object      = object;
    table->count++;
    return (uint64_t)slot->generation << 32 | index;
}

UCS_INLINE void *ucs_idtable_find(const ucs_idtable_t *table, uint64_t id)
{
    uint32_t index = (uint32_t)id;

    if (index >= table->capacity || table->slots[index].generation != id >> 32) {
        return NULL;
    }
    return table->slots[index].object;
}

UCS_INLINE void ucs_idtable_retire(ucs_idtable_t *table, uint64_t id)
{
    ucs_idtable_slot_t *slot = &table->slots[(uint32_t)id];

    slot->object = NULL;
    slot->generation += 2; /* stays odd, so no id is 0 */
    slot->next_free   = table->first_free;
    table->first_free = (uint32_t)id;
    table->count--;
}

END_C_DECLS

#endif
