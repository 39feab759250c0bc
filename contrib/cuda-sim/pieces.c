/* Virtual memory management, and dmabufs. A handle is a block. */
#include "sim.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int cuMemCreate(void **handle, size_t size, const cu_properties_t *properties, uint64_t flags)
{
    SIM_CALL(0)
    if (size == 0 || size % SIM_GRANULE != 0 || properties->device < 0 ||
        properties->device >= SIM_DEVICES) {
        return CU_INVALID_VALUE;
    }
    sim_block_t *block = sim_block_create(properties->device, size);
    if (block == NULL) {
        return CU_OUT_OF_MEMORY;
    }
    block->handle_types    = properties->handle_types;
    block->is_rdma_capable = properties->is_rdma_capable;
    *handle                = block;
    return CU_OK;
}

int cuMemRelease(void *handle)
{
    SIM_CALL(0)
    sim_block_put(handle);
    return CU_OK;
}

static sim_range_t *sim_piece_of(const void *address)
{
    sim_range_t *range = sim_range_of(address);

    return range != NULL && range->kind == SIM_PIECE ? range : NULL;
}

int cuMemRetainAllocationHandle(void **handle, const void *address)
{
    SIM_CALL(0)
    const sim_range_t *piece = sim_piece_of(address);
    if (piece == NULL) {
        return CU_INVALID_VALUE;
    }
    piece->block->users++;
    *handle = piece->block;
    return CU_OK;
}

int cuMemGetAllocationPropertiesFromHandle(cu_properties_t *properties, void *handle)
{
    SIM_CALL(0)
    const sim_block_t *block = handle;
    *properties              = (cu_properties_t){1, block->handle_types, 1, sim_board(block->board),
                                                 .is_rdma_capable = block->is_rdma_capable};
    return CU_OK;
}

int cuMemExportToShareableHandle(int *fd, void *handle, int type, uint64_t flags)
{
    SIM_CALL(0)
    const sim_block_t *block = handle;
    if (type != 1 || !(block->handle_types & type)) {
        return CU_INVALID_VALUE;
    }
    return (*fd = sim_block_reopen(block)) >= 0 ? CU_OK : CU_OUT_OF_MEMORY;
}

int cuMemImportFromShareableHandle(void **handle, intptr_t fd, int type)
{
    SIM_CALL(0)
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof(link), "/proc/self/fd/%d", (int)fd);
    const char *slash = readlink(link, path, sizeof(path) - 1) > 0 ? strrchr(path, '/') : NULL;
    *handle           = type == 1 && slash != NULL ? sim_block_open(slash + 1) : NULL;
    return *handle != NULL ? CU_OK : CU_INVALID_VALUE;
}

int cuMemAddressReserve(char **address, size_t size, size_t alignment, void *hint, uint64_t flags)
{
    SIM_CALL(0)
    sim_span_t *span = size > 0 && size % SIM_GRANULE == 0 ? sim_span_create(size) : NULL;
    if (span == NULL) {
        return CU_INVALID_VALUE;
    }
    span->is_reservation = true;
    *address             = span->base;
    return CU_OK;
}

static bool sim_is_vacant(const char *address, size_t size)
{
    sim_each(sim_range_t, range, sim_ranges)
    {
        if (address < range->base + range->size && range->base < address + size) {
            return false;
        }
    }
    return true;
}

int cuMemAddressFree(void *address, size_t size)
{
    SIM_CALL(0)
    sim_span_t *span = sim_span_of(address);
    if (span == NULL || !span->is_reservation || span->base != address || span->size != size ||
        !sim_is_vacant(address, size)) {
        return CU_INVALID_VALUE;
    }
    sim_span_destroy(span);
    return CU_OK;
}

int cuMemMap(char *address, size_t size, size_t offset, void *handle, uint64_t flags)
{
    SIM_CALL(0)
    const sim_span_t *span = sim_span_of(address);
    sim_block_t *block     = handle;
    if (span == NULL || !span->is_reservation || (uintptr_t)address % SIM_GRANULE != 0 ||
        size > (size_t)(span->base + span->size - address) || offset != 0 || size != block->size ||
        !sim_is_vacant(address, size)) {
        return CU_INVALID_VALUE;
    }
    sim_range_t *piece = sim_range_add(SIM_PIECE, address, size);
    piece->block       = block;
    piece->device      = sim_board(block->board);
    block->users++;
    return CU_OK;
}

static bool sim_is_whole_pieces(const char *address, size_t size)
{
    const sim_range_t *piece;

    while (size > 0 && (piece = sim_piece_of(address)) != NULL && piece->base == address &&
           piece->size <= size) {
        address += piece->size;
        size -= piece->size;
    }
    return size == 0;
}

/* Copies that are still under way are not waited for. */
int cuMemUnmap(char *address, size_t size)
{
    SIM_CALL(SIM_SLOW)
    if (!sim_is_whole_pieces(address, size)) {
        return CU_INVALID_VALUE;
    }
    for (char *end = address + size; address < end;) {
        sim_range_t *piece = sim_piece_of(address);
        address += piece->size;
        sim_range_destroy(piece);
    }
    return CU_OK;
}

int cuMemSetAccess(char *address, size_t size, const cu_access_t *access, size_t count)
{
    SIM_CALL(0)
    if (!sim_is_whole_pieces(address, size)) {
        return CU_INVALID_VALUE;
    }
    for (char *end = address + size; address < end; address += sim_piece_of(address)->size) {
        sim_range_t *piece = sim_piece_of(address);
        for (size_t i = 0; i < count; i++) {
            if (!sim_can_reach(access[i].device, piece->block->board)) {
                return CU_INVALID_DEVICE;
            }
            piece->access &= ~(1u << access[i].device);
            piece->access |= (unsigned)(access[i].flags == 3) << access[i].device;
        }
    }
    return CU_OK;
}

int cuMemGetAccess(uint64_t *flags, const void *location, const void *address)
{
    SIM_CALL(0)
    const sim_range_t *piece = sim_piece_of(address);
    if (piece == NULL) {
        return CU_INVALID_VALUE;
    }
    *flags = piece->access >> ((const int *)location)[1] & 1 ? 3 : 0;
    return CU_OK;
}

/* The descriptor is the block's file, and its position is the range's first byte. So unlike a real
 * dmabuf, it cannot span pieces. */
int cuMemGetHandleForAddressRange(int *fd, const char *address, size_t size, int type,
                                  uint64_t flags)
{
    SIM_CALL(SIM_CONTEXT)
    size_t page              = (size_t)getpagesize();
    const sim_range_t *found = NULL;
    if (!sim_setting("CUDA_SIM_DMABUF", 1)) {
        return CU_NOT_SUPPORTED;
    }
    sim_each(sim_range_t, range, sim_ranges)
    {
        found = address < range->base + range->size && range->base < address + page ? range : found;
    }
    if (type != 1 || (uintptr_t)address % page != 0 || size % page != 0 || size == 0 ||
        found == NULL || found->block == NULL || !found->block->is_rdma_capable) {
        return CU_INVALID_VALUE;
    }
    size_t offset = found->offset + (size_t)(address - found->base);
    if (size > found->block->size - offset) {
        return CU_NOT_SUPPORTED;
    }
    *fd = sim_block_reopen(found->block);
    return *fd >= 0 && lseek(*fd, (off_t)offset, SEEK_SET) >= 0 ? CU_OK : CU_OUT_OF_MEMORY;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope)
{
    SIM_CALL(SIM_CONTEXT)
    return target == 0 && (scope == 100 || scope == 200) ? CU_OK : CU_INVALID_VALUE;
}
