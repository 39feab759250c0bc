#include "sys.h"

#include <numa.h>
#include <numaif.h>
#include <sys/syscall.h>
#include <unistd.h>

int ucs_numa_current_node(void)
{
    unsigned cpu;
    unsigned node;

    return syscall(SYS_getcpu, &cpu, &node, NULL) == 0 ? (int)node : 0;
}

int ucs_numa_distance(int from, int to)
{
    return from < 0 || to < 0 || numa_max_node() == 0 ? 0 : numa_distance(from, to);
}

void ucs_numa_prefer(void *address, size_t length, int node)
{
    if (numa_max_node() == 0) {
        return;
    }
    struct bitmask *nodes = numa_allocate_nodemask();
    numa_bitmask_setbit(nodes, (unsigned)(node < 0 ? ucs_numa_current_node() : node));
    /* Not numa_tonode_memory: that prints when a container forbids the call. */
    mbind(address, length, MPOL_PREFERRED, nodes->maskp, nodes->size + 1, 0);
    numa_free_nodemask(nodes);
}
