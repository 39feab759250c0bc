#include "sys.h"

#include <ucs/config/types.h>

#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define UCS_NUMA_FOLDER    "/sys/devices/system/node"
#define UCS_NUMA_MAX_NODES 1024

int ucs_numa_current_node(void)
{
    unsigned cpu;
    unsigned node;

    return syscall(SYS_getcpu, &cpu, &node, NULL) == 0 ? (int)node : 0;
}

static bool ucs_numa_has_several_nodes(void)
{
    static ucs_ternary_auto_value_t cached = UCS_AUTO;
    ucs_ternary_auto_value_t answer        = __atomic_load_n(&cached, __ATOMIC_RELAXED);
    char online[32];

    if (answer == UCS_AUTO) {
        ucs_read_small_file(UCS_NUMA_FOLDER "/online", online, sizeof(online));
        answer = strpbrk(online, ",-") != NULL ? UCS_YES : UCS_NO;
        __atomic_store_n(&cached, answer, __ATOMIC_RELAXED);
    }
    return answer == UCS_YES;
}

int ucs_numa_distance_in(const char *online, const char *row, int to)
{
    for (char *end; *online >= '0' && *online <= '9'; online = end + (*end == ',')) {
        long first = strtol(online, &end, 10);
        long last  = *end == '-' ? strtol(end + 1, &end, 10) : first;

        for (long node = first; node <= last && node < UCS_NUMA_MAX_NODES; node++) {
            long distance = strtol(row, (char **)&row, 10);
            if (node == to) {
                return (int)distance;
            }
        }
    }
    return 0;
}

int ucs_numa_distance(int from, int to)
{
    char online[256];
    char row[4 * UCS_NUMA_MAX_NODES];
    char path[64];

    if (from < 0 || to < 0 || !ucs_numa_has_several_nodes()) {
        return 0;
    }
    ucs_read_small_file(UCS_NUMA_FOLDER "/online", online, sizeof(online));
    snprintf(path, sizeof(path), UCS_NUMA_FOLDER "/node%d/distance", from);
    ucs_read_small_file(path, row, sizeof(row));
    return ucs_numa_distance_in(online, row, to);
}

void ucs_numa_prefer(void *address, size_t length, int node)
{
    uint64_t nodes[UCS_NUMA_MAX_NODES / 64] = {0};

    if (ucs_numa_has_several_nodes()) {
        unsigned bit = (unsigned)(node < 0 ? ucs_numa_current_node() : node) % UCS_NUMA_MAX_NODES;

        nodes[bit / 64] = UCS_BIT(bit % 64);
        /* A container may forbid the call, which costs only speed. */
        syscall(SYS_mbind, address, length, MPOL_PREFERRED, nodes, UCS_NUMA_MAX_NODES + 1L, 0);
    }
}
