#include "share.h"

#include "pieces.h"

#include <ucs/host/sys.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool ucs_gpu_extent(const ucs_gpu_memory_t *memory, const void *address, size_t length,
                    ucs_gpu_piece_t *extent)
{
    int saved;

    *extent = (ucs_gpu_piece_t){memory->base, memory->size, memory->id};
    if (memory->sharing == UCS_GPU_SHARING_HANDLE) {
        return true;
    }
    if (!ucs_gpu_enter(memory, &saved)) {
        return false;
    }
    unsigned count = ucs_gpu_pieces_list(memory->kind, (uintptr_t)address, length, extent, NULL);
    memory->kind->leave(saved);
    return count > 0;
}

void ucs_gpu_export(const ucs_gpu_memory_t *memory, const void *address, size_t length,
                    ucs_gpu_export_t *exported)
{
    ucs_gpu_piece_t extent;
    int saved;

    *exported = (ucs_gpu_export_t){.host_id = ucs_host_id(),
                                   .process = ucs_gpu_process_id(),
                                   .base    = (uintptr_t)address,
                                   .size    = length,
                                   .kind    = (uint8_t)ucs_gpu_kind_index(memory->kind)};
    if (!ucs_gpu_extent(memory, address, length, &extent)) {
        return;
    }
    exported->id   = extent.id;
    exported->base = extent.base;
    exported->size = extent.size;
    if (memory->sharing == UCS_GPU_SHARING_PIECES) {
        exported->sharing = ucs_gpu_pieces_offer(&extent, exported->handle) ? memory->sharing : 0;
    } else if (memory->sharing == UCS_GPU_SHARING_HANDLE && ucs_gpu_enter(memory, &saved)) {
        exported->sharing =
            memory->kind->export_handle(extent.base, exported->handle) ? memory->sharing : 0;
        memory->kind->leave(saved);
    }
}

bool ucs_gpu_export_is_current(const ucs_gpu_export_t *exported)
{
    ucs_gpu_memory_t memory;
    ucs_gpu_piece_t extent;

    return ucs_gpu_detect((void *)exported->base, &memory) &&
           ucs_gpu_extent(&memory, (void *)exported->base, exported->size, &extent) &&
           extent.id == exported->id && extent.size == exported->size;
}

bool ucs_gpu_export_is_ours(const ucs_gpu_export_t *exported)
{
    return exported->process == ucs_gpu_process_id();
}

static bool ucs_gpu_mapping_is_alive(const ucs_gpu_mapping_t *mapping)
{
    return mapping->kind->id_of((void *)mapping->address) == mapping->id;
}

/* Pieces belong to no context, and outlast the one that mapped them. */
static void ucs_gpu_mapping_destroy(ucs_gpu_entry_t *entry)
{
    ucs_gpu_mapping_t *mapping = ucs_container_of(entry, ucs_gpu_mapping_t, entry);
    int saved;

    if (mapping->mosaic.address != 0) {
        ucs_gpu_memory_t memory;
        bool is_entered = ucs_gpu_detect((void *)mapping->mosaic.address, &memory) &&
                          ucs_gpu_enter(&memory, &saved);
        mapping->kind->close_pieces(&mapping->mosaic);
        if (is_entered) {
            mapping->kind->leave(saved);
        }
    } else if (mapping->address != 0 && ucs_gpu_mapping_is_alive(mapping) &&
               mapping->kind->enter((void *)entry->key.owner, &saved) == UCS_OK) {
        mapping->kind->close_handle(mapping->address);
        mapping->kind->leave(saved);
    }
    free(mapping);
}

static ucs_gpu_mapping_t *ucs_gpu_map(const ucs_gpu_queue_t *queue,
                                      const ucs_gpu_export_t *exported)
{
    ucs_gpu_pieces_t *pieces =
        exported->sharing == UCS_GPU_SHARING_PIECES ? ucs_gpu_pieces_fetch(exported) : NULL;
    unsigned count             = pieces != NULL ? pieces->count : 0;
    ucs_gpu_mapping_t *mapping = calloc(1, sizeof(*mapping) + count * sizeof(uint64_t));
    int saved;

    if (mapping != NULL && queue->kind->enter(queue->context, &saved) == UCS_OK) {
        if (pieces != NULL) {
            memcpy(mapping->sizes, pieces->sizes, count * sizeof(uint64_t));
            mapping->mosaic = (ucs_gpu_mosaic_t){0, exported->size, mapping->sizes, count};
            if (queue->kind->import_pieces(&mapping->mosaic, pieces->fds)) {
                mapping->address = mapping->mosaic.address;
            }
        } else if (exported->sharing == UCS_GPU_SHARING_HANDLE) {
            mapping->address = queue->kind->import_handle(exported->handle);
        }
        mapping->id = queue->kind->id_of((void *)mapping->address);
        queue->kind->leave(saved);
    }
    ucs_gpu_pieces_free(pieces);
    return mapping;
}

ucs_gpu_mapping_t *ucs_gpu_import(const ucs_gpu_queue_t *queue, const ucs_gpu_export_t *exported,
                                  ucs_time_t lifetime)
{
    ucs_gpu_key_t key = {queue->context,
                         {exported->process, exported->id, exported->base, exported->size}};

    if (exported->host_id != ucs_host_id() || exported->sharing == UCS_GPU_SHARING_NONE ||
        ucs_gpu_kind(exported->kind) != queue->kind || ucs_gpu_export_is_ours(exported)) {
        return NULL;
    }
    ucs_gpu_mapping_t *mapping = (ucs_gpu_mapping_t *)ucs_gpu_cache_get(&key);
    if (mapping != NULL && mapping->address != 0 && !ucs_gpu_mapping_is_alive(mapping)) {
        ucs_gpu_cache_forget(&mapping->entry);
        ucs_gpu_cache_put(&mapping->entry, 0);
        mapping = NULL;
    }
    if (mapping == NULL && (mapping = ucs_gpu_map(queue, exported)) != NULL) {
        mapping->kind          = queue->kind;
        mapping->entry.key     = key;
        mapping->entry.destroy = ucs_gpu_mapping_destroy;
        ucs_gpu_cache_add(&mapping->entry);
    }
    if (mapping != NULL && mapping->address == 0) {
        ucs_gpu_cache_put(&mapping->entry, lifetime);
        return NULL;
    }
    return mapping;
}

int ucs_gpu_dmabuf(const ucs_gpu_memory_t *memory, const void *address, size_t length,
                   size_t *offset)
{
    uint64_t start = ucs_align_down((uintptr_t)address, ucs_page_size());
    uint64_t end   = ucs_align_up((uintptr_t)address + length, ucs_page_size());
    int saved, fd = -1;

    if (memory->type != UCS_MEMORY_TYPE_CUDA_MANAGED && ucs_gpu_enter(memory, &saved)) {
        fd = memory->kind->export_dmabuf(memory->device, start, end - start);
        memory->kind->leave(saved);
    }
    *offset = (uintptr_t)address - start;
    return fd;
}

void ucs_gpu_see_dma_writes(const ucs_gpu_memory_t *memory)
{
    int saved;

    if (ucs_gpu_enter(memory, &saved)) {
        memory->kind->see_dma_writes(memory->device);
        memory->kind->leave(saved);
    }
}
