#include "mappings.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define UCS_MAPS_PATH      "/proc/self/maps"
#define UCS_MAPS_HUGE_NAME "/anon_hugepage"
#define UCS_MAPS_SHARED    8
#define UCS_MAPS_QUERY     _IOWR('f', 17, ucs_maps_query_t)

/* Linux's PROCMAP_QUERY. */
typedef struct {
    uint64_t size;
    uint64_t query_flags;
    uint64_t address;
    uint64_t start;
    uint64_t end;
    uint64_t flags;
    uint64_t page_size;
    uint64_t offset;
    uint64_t inode;
    uint64_t unused[4];
} ucs_maps_query_t;

bool ucs_mappings_widen_by_text(ucs_address_range_t *range)
{
    FILE *maps        = fopen(UCS_MAPS_PATH, "re");
    uintptr_t reached = range->start;
    char *line        = NULL;
    size_t size       = 0;

    while (maps != NULL && reached < range->end && getline(&line, &size, maps) > 0) {
        char *field;
        uintptr_t start = strtoull(line, &field, 16);
        uintptr_t end   = strtoull(field + 1, &field, 16);
        if (end <= reached) {
            continue;
        }
        const char *path = strchr(field, '/');
        if (start > reached || field[4] != 'p' ||
            (path != NULL && strncmp(path, UCS_MAPS_HUGE_NAME, strlen(UCS_MAPS_HUGE_NAME)) != 0)) {
            break;
        }
        range->start = ucs_min(range->start, start);
        reached      = end;
    }
    free(line);
    if (maps != NULL) {
        fclose(maps);
    }
    bool is_whole = reached >= range->end;
    range->end    = reached;
    return is_whole;
}

bool ucs_mappings_widen(ucs_address_range_t *range)
{
    int fd                 = open(UCS_MAPS_PATH, O_RDONLY | O_CLOEXEC);
    ucs_maps_query_t query = {.end = range->start};
    bool is_plain          = fd >= 0;
    bool needs_text        = false;

    while (is_plain && query.end < range->end) {
        query = (ucs_maps_query_t){.size = sizeof(query), .address = query.end};
        if (ioctl(fd, UCS_MAPS_QUERY, &query) != 0) {
            needs_text = errno != ENOENT;
            is_plain   = false;
        } else if (query.inode != 0 || (query.flags & UCS_MAPS_SHARED)) {
            needs_text = query.page_size > (uint64_t)getpagesize(); /* huge pages have a file */
            is_plain   = false;
        } else {
            range->start = ucs_min(range->start, query.start);
        }
    }
    if (fd >= 0) {
        close(fd);
    }
    range->end = is_plain ? query.end : range->end;
    return needs_text ? ucs_mappings_widen_by_text(range) : is_plain;
}

size_t ucs_mappings_count(void)
{
    FILE *maps   = fopen(UCS_MAPS_PATH, "re");
    size_t count = 0;

    if (maps == NULL) {
        return SIZE_MAX;
    }
    for (int letter; (letter = getc_unlocked(maps)) != EOF;) {
        count += letter == '\n';
    }
    fclose(maps);
    return count;
}
