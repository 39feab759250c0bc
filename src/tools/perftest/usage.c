#include "command.h"

#include <stdio.h>

void perf_print_usage(void)
{
    puts("Usage: ucx_perftest [-p PORT] [-c CPUS]       the server; takes its tests from the "
         "client\n"
         "       ucx_perftest HOST -t TEST [OPTION...]  the client\n"
         "       ucx_perftest -l -t TEST [OPTION...]    one process that talks to itself\n\n"
         "Tests (those of UCT, the transport layer, need -x):");
    for (const perf_test_t *test = perf_tests; test->name != NULL; test++) {
        printf("  %-16s %s %s\n", test->name, test->is_uct ? "UCT" : "UCP", test->title);
    }
    puts("\nOptions of a test, also in batch files:\n"
         "  -s SIZE[,SIZE]   message size (8), such as 64k, or its pieces; SIZE:N repeats one\n"
         "  --sweep MIN:MAX  run at every doubling of the size\n"
         "  -n COUNT         iterations (1000000; fewer in a sweep)\n"
         "  -w COUNT         warm-up iterations (a tenth of -n, up to 10000)\n"
         "  -O COUNT         operations in flight\n"
         "  --verify         check the data, outside the timed part\n"
         "  -x TRANSPORT     as ucx_info -d names it\n"
         "  -d DEVICE        the same; a server's own -d overrides the client's\n"
         "  -T COUNT         threads, each with a worker (1)\n"
         "  -M MODE          thread mode: single, serialized or multi\n"
         "  -D SEND[,RECV]   layout: contig or iov; for UCT messages short, shortiov, bcopy or "
         "zcopy\n"
         "  -i STRIDE        from the start of one iov piece to the next (0: no gaps)\n"
         "  -o               the target of one-sided operations makes no progress\n"
         "  -E MODE          wait by poll or sleep\n"
         "  -I               ask for the wake-up feature\n"
         "  -e               handle peer failure\n"
         "  -C               receive any tag\n"
         "  -U               probe first, so that each message is unexpected\n"
         "  -r MODE          read streams with recv or recv_data\n"
         "  -H SIZE          header of a UCP active message (0)\n"
         "  -y               copy each active message to a buffer\n"
         "  -z               pass the memory handle to each operation\n"
         "  -B               map memory with UCP_MEM_MAP_NONBLOCK\n"
         "  -m SEND[,RECV]   memory type: host, cuda or cuda-managed\n\n"
         "Options of the run:\n"
         "  -b FILE          a test a line: a name, then options. Several files combine\n"
         "  -p PORT          the server's port (13337)\n"
         "  -6               use IPv6 for that port\n"
         "  -c CPU[,CPU]     pin the threads to these CPUs\n"
         "  -f               final results only\n"
         "  -N               group digits\n"
         "  -R RANK          the percentile to show (50)\n"
         "  --tail           add the 90th, 99th and 99.9th percentiles and the maximum\n"
         "  -v               CSV\n"
         "  --json           one JSON object a line");
}
