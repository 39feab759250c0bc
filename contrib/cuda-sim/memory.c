/* Allocations of every kind but mapped pieces, questions about addresses, and IPC handles. */
#include "sim.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SIM_SMALL     (SIM_GRANULE / 2) /* allocations up to this share a block */
#define SIM_ALIGNMENT 512

typedef struct {
    char block[32];
    uint64_t id;
    uint64_t offset;
    uint64_t size;
    int64_t pid;
} sim_handle_t;

_Static_assert(sizeof(sim_handle_t) == sizeof(cu_handle_t), "a handle has 64 bytes");

sim_range_t *sim_ranges; /* by address */

static size_t sim_round_up(size_t size, size_t unit)
{
    return (size + unit - 1) / unit * unit;
}

sim_range_t *sim_range_of(const void *address)
{
    sim_each(sim_range_t, range, sim_ranges)
    {
        if ((uintptr_t)address - (uintptr_t)range->base < range->size) {
            return range;
        }
    }
    return NULL;
}

sim_range_t *sim_range_add(sim_kind_t kind, char *base, size_t size)
{
    sim_range_t **at   = &sim_ranges;
    sim_range_t *range = sim_new(sizeof(*range));

    while (*at != NULL && (*at)->base < base) {
        at = &(*at)->next;
    }
    *range = (sim_range_t){*at, base, size, kind, .id = sim_next_id(), .span = sim_span_of(base)};
    if (kind != SIM_PIECE) {
        range->context = kind == SIM_POOL ? NULL : sim_current();
        range->device  = sim_current()->device;
    }
    return *at = range;
}

void sim_check_registered(const sim_range_t *range)
{
    size_t skip = (uintptr_t)range->base % (size_t)getpagesize();

    if (range->kind == SIM_REGISTERED && msync(range->base - skip, range->size + skip, MS_ASYNC)) {
        sim_violation("registered memory at %p has been unmapped", (void *)range->base);
    }
}

void sim_range_destroy(sim_range_t *range)
{
    sim_check_registered(range);
    sim_unlink(sim_ranges, range);
    if (range->kind == SIM_MANAGED || range->kind == SIM_PINNED) {
        munmap(range->base, range->size);
    } else if (range->block != NULL) {
        sim_block_mark(range->block, range->id, false);
        if (range->kind != SIM_PIECE && range->block->users == 1) {
            sim_span_destroy(range->span);
        }
        sim_block_put(range->block);
    }
    free(range);
}

/* A range whose block has room for `size` bytes at *base. */
static sim_range_t *sim_find_neighbour(sim_kind_t kind, size_t size, char **base)
{
    const sim_span_t *last = NULL;

    sim_each(sim_range_t, range, sim_ranges)
    {
        const sim_span_t *span = range->span;
        if (range->kind != kind || range->size > SIM_SMALL ||
            range->device != sim_current()->device ||
            (kind == SIM_DEVICE && range->context != sim_current())) {
            continue;
        }
        char *end = range->next != NULL && range->next->span == span ? range->next->base
                                                                     : span->base + span->size;
        if (span != last && (size_t)(range->base - span->base) >= size) {
            *base = span->base;
            return range;
        }
        last  = span;
        *base = range->base + sim_round_up(range->size, SIM_ALIGNMENT);
        if ((size_t)(end - *base) >= size) {
            return range;
        }
    }
    return NULL;
}

static int sim_allocate(sim_kind_t kind, char **address, size_t size)
{
    sim_range_t *neighbour = size <= SIM_SMALL ? sim_find_neighbour(kind, size, address) : NULL;
    sim_block_t *block;

    if (size == 0) {
        return CU_INVALID_VALUE;
    }
    if (neighbour != NULL) {
        block = neighbour->block;
        block->users++;
    } else {
        block = sim_block_create(sim_current()->device, sim_round_up(size, SIM_GRANULE));
        if (block == NULL) {
            return CU_OUT_OF_MEMORY;
        }
        *address               = sim_span_create(block->size)->base;
        block->is_rdma_capable = kind == SIM_DEVICE;
    }
    sim_range_t *range = sim_range_add(kind, *address, size);
    range->block       = block;
    range->offset      = (size_t)(range->base - range->span->base);
    sim_block_mark(block, range->id, true);
    return CU_OK;
}

static int sim_allocate_on_host(sim_kind_t kind, char **address, size_t size)
{
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*address == MAP_FAILED) {
        return CU_OUT_OF_MEMORY;
    }
    sim_range_add(kind, *address, size);
    return CU_OK;
}

/* `kinds` has a bit for each that this call frees. */
static int sim_free(const void *address, unsigned kinds, int refusal)
{
    sim_range_t *range = sim_range_of(address);

    if (range == NULL || range->base != address || !(kinds >> range->kind & 1)) {
        return refusal;
    }
    sim_drain();
    if (range->opens > 1) {
        range->opens--;
    } else {
        sim_range_destroy(range);
    }
    return CU_OK;
}

int cuMemAlloc_v2(char **address, size_t size)
{
    SIM_CALL(SIM_CONTEXT | SIM_UNSAFE)
    return sim_allocate(SIM_DEVICE, address, size);
}

int cuMemAllocAsync(char **address, size_t size, void *stream)
{
    SIM_CALL(SIM_CONTEXT)
    return sim_allocate(SIM_POOL, address, size);
}

int cuMemAllocManaged(char **address, size_t size, unsigned flags)
{
    SIM_CALL(SIM_CONTEXT | SIM_UNSAFE)
    return sim_allocate_on_host(SIM_MANAGED, address, size);
}

int cuMemFree_v2(void *address)
{
    SIM_CALL(SIM_UNSAFE | SIM_SLOW)
    return sim_free(address, 1 << SIM_DEVICE | 1 << SIM_POOL | 1 << SIM_MANAGED, CU_INVALID_VALUE);
}

int cuMemHostAlloc(char **address, size_t size, unsigned flags)
{
    SIM_CALL(SIM_CONTEXT | SIM_UNSAFE)
    return sim_allocate_on_host(SIM_PINNED, address, size);
}

int cuMemFreeHost(void *address)
{
    SIM_CALL(SIM_UNSAFE | SIM_SLOW)
    return sim_free(address, 1 << SIM_PINNED, CU_INVALID_VALUE);
}

int cuMemHostRegister_v2(void *address, size_t size, unsigned flags)
{
    SIM_CALL(SIM_CONTEXT | SIM_UNSAFE)
    sim_each(sim_range_t, range, sim_ranges)
    {
        if ((char *)address < range->base + range->size && range->base < (char *)address + size) {
            return range->kind >= SIM_PINNED ? CU_ALREADY_REGISTERED : CU_INVALID_VALUE;
        }
    }
    sim_range_add(SIM_REGISTERED, address, size);
    return CU_OK;
}

int cuMemHostUnregister(void *address)
{
    SIM_CALL(SIM_UNSAFE | SIM_SLOW)
    return sim_free(address, 1 << SIM_REGISTERED, CU_NOT_REGISTERED);
}

int cuMemPoolGetAccess(int *flags, void *pool, const void *location)
{
    SIM_CALL(0)
    *flags = 3;
    return pool != NULL ? CU_OK : CU_INVALID_VALUE;
}

int cuMemGetInfo_v2(size_t *available, size_t *total)
{
    SIM_CALL(SIM_CONTEXT)
    size_t used = sim_board_usage(sim_board(sim_current()->device));
    *total      = sim_capacity();
    *available  = used < *total ? *total - used : 0;
    return CU_OK;
}

int cuMemGetAddressRange_v2(char **base, size_t *size, const void *address)
{
    SIM_CALL(SIM_CONTEXT)
    const sim_range_t *range = sim_range_of(address);
    if (range == NULL) {
        return CU_NOT_FOUND;
    }
    *(base != NULL ? base : &(char *){NULL}) = range->base;
    *(size != NULL ? size : &(size_t){0})    = range->size;
    return CU_OK;
}

/* Writes exactly as many bytes as the attribute has. A null `range` gives null values. */
static int sim_attribute(void *value, int attribute, const sim_range_t *range, const void *address)
{
    static const sim_range_t none;
    const sim_range_t *r = range != NULL ? range : &none;
    bool is_piece        = r->kind == SIM_PIECE;
    const struct {
        size_t size;
        uint64_t value;
    } answers[] = {
        [1]  = {8, (uintptr_t)r->context},
        [2]  = {4, r->kind >= SIM_PINNED ? 1 : 2},
        [3]  = {8, (uintptr_t)address},
        [4]  = {8, r->block == NULL ? (uintptr_t)address : 0},
        [6]  = {4, r->is_synchronous},
        [7]  = {8, r->id},
        [8]  = {4, r->kind == SIM_MANAGED},
        [9]  = {4, (uint64_t)r->device},
        [10] = {4, r->kind == SIM_DEVICE},
        [11] = {8, (uintptr_t)(is_piece ? r->span->base : r->base)},
        [12] = {8, is_piece ? r->span->size : r->size},
        [13] = {4, 1},
        [14] = {8, is_piece ? (uint64_t)r->block->handle_types : 0},
        [15] = {4, r->block != NULL && r->block->is_rdma_capable},
        [17] = {8, r->kind == SIM_POOL ? (uintptr_t)&none : 0},
        [20] = {8, r->block != NULL ? r->block->id : 0},
    };

    if (attribute < 0 || attribute > 20 || answers[attribute].size == 0) {
        return CU_INVALID_VALUE;
    }
    memcpy(value, range != NULL ? &answers[attribute].value : &none.id, answers[attribute].size);
    return CU_OK;
}

int cuPointerGetAttribute(void *value, int attribute, const void *address)
{
    SIM_CALL(0)
    const sim_range_t *range = sim_range_of(address);
    return range == NULL ? CU_INVALID_VALUE : sim_attribute(value, attribute, range, address);
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **values,
                           const void *address)
{
    SIM_CALL(0)
    const sim_range_t *range = sim_range_of(address);
    int result               = CU_OK;
    for (unsigned i = 0; i < count && result == CU_OK; i++) {
        result = sim_attribute(values[i], attributes[i], range, address);
    }
    return result;
}

int cuPointerSetAttribute(const void *value, int attribute, const void *address)
{
    SIM_CALL(0)
    sim_range_t *range = sim_range_of(address);
    if (range == NULL || attribute != 6) {
        return CU_INVALID_VALUE;
    }
    if (range->kind == SIM_PIECE) {
        return CU_NOT_SUPPORTED;
    }
    range->is_synchronous = *(const unsigned *)value != 0;
    return CU_OK;
}

int cuIpcGetMemHandle(cu_handle_t *bytes, const void *address)
{
    SIM_CALL(SIM_CONTEXT)
    const sim_range_t *range = sim_range_of(address);
    if (range == NULL || range->kind != SIM_DEVICE || range->base != address) {
        return CU_INVALID_VALUE;
    }
    sim_handle_t handle = {"", range->id, range->offset, range->size, getpid()};
    memcpy(handle.block, range->block->name, sizeof(handle.block));
    memcpy(bytes, &handle, sizeof(handle));
    return CU_OK;
}

static sim_range_t *sim_find_opened(const sim_handle_t *handle)
{
    sim_each(sim_range_t, range, sim_ranges)
    {
        if (range->kind == SIM_OPENED && range->exported_id == handle->id &&
            range->device == sim_current()->device &&
            strcmp(range->block->name, handle->block) == 0) {
            return range;
        }
    }
    return NULL;
}

int cuIpcOpenMemHandle_v2(char **address, cu_handle_t bytes, unsigned flags)
{
    SIM_CALL(SIM_CONTEXT | SIM_UNSAFE)
    sim_handle_t handle;
    memcpy(&handle, &bytes, sizeof(handle));
    handle.block[sizeof(handle.block) - 1] = '\0';
    if (handle.pid == getpid()) {
        return CU_INVALID_CONTEXT;
    }
    sim_range_t *range = sim_find_opened(&handle);
    sim_block_t *block = sim_block_open(handle.block);
    int result         = block == NULL || !sim_block_has(block, handle.id)     ? CU_INVALID_HANDLE
                         : !sim_can_reach(sim_current()->device, block->board) ? CU_NO_PEER_ACCESS
                         : range != NULL && range->context != sim_current()    ? CU_ALREADY_MAPPED
                                                                               : CU_OK;
    if (result == CU_OK && range == NULL) {
        range        = sim_range_add(SIM_OPENED, sim_span_create(block->size)->base + handle.offset,
                                     handle.size);
        range->block = block;
        range->offset      = handle.offset;
        range->exported_id = handle.id;
    } else if (block != NULL) {
        sim_block_put(block);
    }
    if (result == CU_OK) {
        range->opens++;
        *address = range->base;
    }
    return result;
}

int cuIpcCloseMemHandle(void *address)
{
    SIM_CALL(SIM_CONTEXT | SIM_UNSAFE | SIM_SLOW)
    return sim_free(address, 1 << SIM_OPENED, CU_INVALID_VALUE);
}

int cuIpcGetEventHandle(cu_handle_t *handle, void *event)
{
    SIM_CALL(SIM_CONTEXT)
    return CU_NOT_SUPPORTED;
}
