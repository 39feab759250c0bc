/* The devices' memory and addresses. */
#include "sim.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define SIM_ARENA_SIZE ((size_t)64 << 30)

static char *sim_arena;
static sim_span_t *sim_spans; /* by address */

static char *sim_path(char *path, const char *prefix, const char *name)
{
    snprintf(path, PATH_MAX, "%s/%s%s", getenv("CUDA_SIM_FOLDER"), prefix, name);
    return path;
}

size_t sim_capacity(void)
{
    return (size_t)sim_setting("CUDA_SIM_MIB", 1024) << 20;
}

/* Also removes the blocks that nobody holds. A block's name starts with its board. */
size_t sim_board_usage(int board)
{
    char path[PATH_MAX];
    DIR *folder = opendir(sim_path(path, "", ""));
    size_t used = 0;
    struct stat facts;

    for (struct dirent *entry; folder != NULL && (entry = readdir(folder)) != NULL;) {
        int fd = entry->d_name[0] == '0' + board
                     ? openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC)
                     : -1;
        if (fd < 0) {
            continue;
        }
        if (flock(fd, LOCK_EX | LOCK_NB) == 0) {
            unlinkat(dirfd(folder), entry->d_name, 0);
        } else if (fstat(fd, &facts) == 0) {
            used += (size_t)facts.st_size;
        }
        close(fd);
    }
    if (folder != NULL) {
        closedir(folder);
    }
    return used;
}

static int sim_hold_file(const char *prefix, const char *name, int flags)
{
    char path[PATH_MAX];
    int fd = open(sim_path(path, prefix, name), O_RDWR | O_CLOEXEC | flags, 0600);

    if (fd >= 0) {
        flock(fd, LOCK_SH);
    }
    return fd;
}

int sim_block_reopen(const sim_block_t *block)
{
    return sim_hold_file("", block->name, 0);
}

static sim_block_t *sim_block_map(int fd, const char *name)
{
    struct stat facts;
    char *bytes = fd >= 0 && fstat(fd, &facts) == 0
                      ? mmap(NULL, (size_t)facts.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                      : MAP_FAILED;

    if (bytes == MAP_FAILED) {
        close(fd);
        return NULL;
    }
    sim_block_t *block = sim_new(sizeof(*block));
    *block = (sim_block_t){fd, bytes, (size_t)facts.st_size, 1, name[0] - '0', .id = sim_next_id()};
    snprintf(block->name, sizeof(block->name), "%s", name);
    return block;
}

/* It is locked under another name first, or a count of the board's usage could remove it. */
sim_block_t *sim_block_create(int device, size_t size)
{
    char name[32], hidden[PATH_MAX], path[PATH_MAX];

    if (size > sim_capacity() || sim_board_usage(sim_board(device)) > sim_capacity() - size) {
        return NULL;
    }
    snprintf(name, sizeof(name), "%d-%d-%u", sim_board(device), getpid(), (unsigned)sim_next_id());
    int fd = sim_hold_file(".", name, O_CREAT | O_TRUNC);
    if (fd < 0 || ftruncate(fd, (off_t)size) != 0 ||
        rename(sim_path(hidden, ".", name), sim_path(path, "", name)) != 0) {
        sim_violation("cannot make a block in %s: %m", getenv("CUDA_SIM_FOLDER"));
    }
    return sim_block_map(fd, name);
}

sim_block_t *sim_block_open(const char *name)
{
    sim_block_t *block = sim_block_map(sim_hold_file("", name, 0), name);

    if (block != NULL) {
        block->is_imported = true;
    }
    return block;
}

void sim_block_put(sim_block_t *block)
{
    if (--block->users == 0) {
        munmap(block->bytes, block->size);
        close(block->fd);
        sim_board_usage(block->board);
        free(block);
    }
}

/* An allocation's owner locks one byte of the file for it, until it frees it or dies. */
void sim_block_mark(const sim_block_t *block, uint64_t id, bool is_allocated)
{
    struct flock lock = {
        .l_type = is_allocated ? F_RDLCK : F_UNLCK, .l_start = (off_t)id, .l_len = 1};

    fcntl(block->fd, F_OFD_SETLK, &lock);
}

bool sim_block_has(const sim_block_t *block, uint64_t id)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)id, .l_len = 1};

    return fcntl(block->fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* The lowest addresses that fit, so that freed ones are used again at once. */
sim_span_t *sim_span_create(size_t size)
{
    if (sim_arena == NULL) {
        char *arena = mmap(NULL, SIM_ARENA_SIZE + SIM_GRANULE, PROT_NONE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (arena == MAP_FAILED) {
            return NULL;
        }
        sim_arena = arena + -(uintptr_t)arena % SIM_GRANULE;
    }
    sim_span_t **at = &sim_spans;
    char *base      = sim_arena;
    for (; *at != NULL && (size_t)((*at)->base - base) < size; at = &(*at)->next) {
        base = (*at)->base + (*at)->size;
    }
    if (size > (size_t)(sim_arena + SIM_ARENA_SIZE - base)) {
        return NULL;
    }
    sim_span_t *span = sim_new(sizeof(*span));
    *span            = (sim_span_t){*at, base, size};
    return *at       = span;
}

sim_span_t *sim_span_of(const void *address)
{
    sim_each(sim_span_t, span, sim_spans)
    {
        if ((uintptr_t)address - (uintptr_t)span->base < span->size) {
            return span;
        }
    }
    return NULL;
}

void sim_span_destroy(sim_span_t *span)
{
    sim_unlink(sim_spans, span);
    free(span);
}

bool sim_is_device_address(const void *address)
{
    return sim_arena != NULL && (uintptr_t)address - (uintptr_t)sim_arena < SIM_ARENA_SIZE;
}
