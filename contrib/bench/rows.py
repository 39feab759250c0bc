"""What the benchmark measures, and the target of each row."""
from dataclasses import dataclass
from itertools import zip_longest

KIB, MIB = 1 << 10, 1 << 20
LEVEL = 0.95  # no slower, within the noise
BARE = "bare"  # a floor: the row's own program, on the MPI of the folder bare

SETTINGS: dict[str, dict[str, str]] = {
    "app": {},
    "crowd": {},
    "net": {"UCX_TLS": "tcp,self"},
    "batch": {},
    "whole": {},
    "failover": {"UCX_TLS": "tcp", "BENCH_TWO_LINKS": "1"},
    "shm": {},
    "err": {"BENCH_PEER_ERRORS": "1"},
    "tcp": {"UCX_TLS": "tcp"},
    "mpi": {},
    "use": {},
    "multi": {"BENCH_MULTI": "1"},
    "crowded": {"BENCH_ONE_CORE": "1"},
    "sweep": {"BENCH_QUICK": "1"},
    "tcpsweep": {"BENCH_QUICK": "1", "UCX_TLS": "tcp"},
    "scale": {},
    "hpcc": {},
    "netpipe": {},
}

# The groups that run under MPI, with the source of each one's program; empty for Debian's programs.
MPI_PROGRAMS = {"app": "application", "crowd": "application", "net": "application", "mpi": "mpi_pair",
                "whole": "", "hpcc": "", "netpipe": ""}


@dataclass(frozen=True)
class Row:
    group: str
    case: str
    size: int
    floor: str | None = None
    target: float = 1  # the best peer's cost over ours
    limit: float | None = None  # on our cost, in place of a target
    most_rounds: int = 1000
    against: int | None = None  # our own cost at this size takes the place of the peers
    larger: int | None = None  # a size that must not cost us less

    @property
    def name(self) -> str:
        return f"{self.group}:{self.case}:{self.size}:"

    @property
    def is_packaged(self) -> bool:
        return MPI_PROGRAMS.get(self.group) == ""

    @property
    def takes_turns(self) -> bool:
        return not (self.is_packaged or self.group == "scale" or self.case == "startup" or self.case.endswith("_ms"))


def sweep(group: str, *switches: int) -> list[Row]:
    """Powers of two, and the sizes on both sides of each change of protocol."""
    sizes = sorted({1 << power for power in range(27)} | {size + step for size in switches for step in (-1, 0)})
    return [Row(group, "tag_lat", size, target=LEVEL, most_rounds=3, larger=larger)
            for size, larger in zip_longest(sizes, sizes[1:])]


ROWS = [
    Row("app", "halo", 512, BARE, 1.3),
    Row("app", "halo", 16 * KIB, BARE, 1.3),
    Row("app", "halo", 256 * KIB, BARE, 1.3),
    Row("app", "cold", 64 * KIB, BARE, 1.2),
    Row("app", "cold", MIB, BARE, 1.2),
    Row("app", "mixed", 128 * KIB, BARE, 1.3),
    Row("app", "strided", 256 * KIB, BARE, 1.2),
    Row("app", "allreduce", 8, BARE, 1.2),
    Row("app", "allreduce", MIB, BARE, 1.2),
    Row("app", "alltoall", 32 * KIB, BARE, 1.3),
    Row("app", "fence", 4 * KIB, BARE, 1.2),
    Row("crowd", "halo", 4 * KIB, BARE, 1.3),
    Row("crowd", "alltoall", 8 * KIB, BARE, 1.3),
    Row("crowd", "alltoall", 64 * KIB, BARE, 1.3),
    Row("net", "halo", 4 * KIB, BARE, 1.5),
    Row("net", "mixed", 128 * KIB, BARE, 1.3),
    Row("net", "alltoall", MIB, BARE, 1.2),
    Row("shm", "tag_lat", 8, "line_lat", 1.4),
    Row("shm", "tag_lat", 256, None, 1.25),
    Row("shm", "tag_lat", 4 * KIB, None, 1.2),
    Row("shm", "tag_lat", 64 * KIB, None, 1.3),
    Row("shm", "tag_lat", MIB, "cma_both", 1.7),
    Row("shm", "tag_lat_used", 64 * KIB, None, 1.25),
    Row("shm", "tag_lat_used", MIB, None, 1.25),
    Row("shm", "tag_lat_wild", 8, "line_lat", 25),
    Row("shm", "tag_bw", 8, "line_rate", 2),
    Row("shm", "tag_bw", 4 * KIB, None, 1.2),
    Row("shm", "tag_bw", 64 * KIB, None, 1.5),
    Row("shm", "tag_bw", MIB, "cma_both", 1.8),
    Row("shm", "tag_bw", 16 * MIB, "cma_both", 1.8),
    Row("shm", "am_lat", 8, "line_lat", 1.3),
    Row("shm", "put_alloc", 8, None, 2),
    Row("shm", "fadd_alloc", 8, None, 1.3),
    Row("shm", "put_heap", 8, None, 1.8),
    Row("shm", "get_heap", 8, None, 1.8),
    Row("shm", "fadd_heap", 8, None, 1.6),
    Row("shm", "put_heap", MIB, "cma_both", 1.5),
    Row("shm", "get_heap", MIB, "cma_both", 1.5),
    Row("shm", "startup", 8, None, 10),
    Row("err", "tag_lat", 8, "line_lat", 40),
    Row("err", "tag_bw", MIB, "cma_both", 2.5),
    Row("tcp", "tag_lat", 8, "tcp_lat", 1.3),
    Row("tcp", "tag_lat", 64 * KIB, "tcp_lat", 2),
    Row("tcp", "tag_bw", 8, None, 1.5),
    Row("tcp", "tag_bw", 4 * KIB, None, 1.3),
    Row("tcp", "tag_bw", MIB, "tcp_bw", 1.2),
    Row("tcp", "startup", 8, None, 5),
    Row("mpi", "lat", 8, None, 1.2),
    Row("mpi", "bw", 8, None, 1.25),
    Row("mpi", "lat", 4 * KIB, None, 1.15),
    Row("mpi", "lat", 64 * KIB, None, 1.3),
    Row("mpi", "bw", MIB, "cma_both", 1.7),
]
ROWS += [Row("use", f"tag_lat_{kind}", size, target=LEVEL)
         for kind in ("late", "iov", "generic") for size in (64, 4 * KIB, MIB)]
ROWS += [Row("use", "tag_busy", size, target=LEVEL) for size in (4 * KIB, 16 * KIB, 64 * KIB, MIB)]
ROWS += [Row("use", "tag_bw", size, target=LEVEL) for size in (KIB, 16 * KIB)]
ROWS += [Row("use", "tag_swap", size, target=LEVEL) for size in (8, 4 * KIB, 16 * KIB, 64 * KIB, MIB)]
ROWS += [Row("mpi", "serial", size, target=LEVEL) for size in (4 * KIB, 16 * KIB, 64 * KIB, 192 * KIB)]
ROWS += [Row("multi", case, 8, target=LEVEL) for case in ("tag_lat", "tag_bw")]
ROWS += [Row("multi", "tag_threads", MIB, target=1.3)]
ROWS += [Row("batch", case, size, target=1.3) for case in ("put_batch", "get_batch") for size in (512, 32 * KIB)]
ROWS += [Row("crowded", "tag_lat", size, target=LEVEL) for size in (8, 64 * KIB, MIB)]
ROWS += sweep("sweep", 49, 4 * KIB + 113, 16 * KIB + 113, 32 * KIB, 256 * KIB)
ROWS += sweep("tcpsweep", 16 * KIB + 1, 256 * KIB)
ROWS += [
    Row("scale", "job_mib", 64, limit=190, most_rounds=1),
    Row("scale", "descriptors", 64, limit=16, most_rounds=1),
    Row("scale", "unexpected_bytes", 64, limit=192, most_rounds=1),
    Row("scale", "unexpected_bytes", 4 * KIB, limit=4500, most_rounds=1),
    Row("scale", "endpoint_bytes", 20000, limit=256, most_rounds=1),
    Row("scale", "endpoint_ns", 20000, most_rounds=1),
    Row("scale", "idle_ns", 192, target=0.33, against=2, most_rounds=3),
    Row("scale", "match_ns", 100000, target=0.8, against=10),
    Row("scale", "two_workers_ns", 1, target=LEVEL, against=2),
    Row("hpcc", "AvgPingPongLatency_usec", 0, most_rounds=3),
    Row("hpcc", "AvgPingPongBandwidth_GBytes", 0, most_rounds=3),
    Row("hpcc", "MPIRandomAccess_GUPs", 0),
]
ROWS += [Row("netpipe", "lat", size, most_rounds=3) for size in (8, 4 * KIB, 64 * KIB, MIB)]
# The peer of these is Laneway without failover.
ROWS += [
    Row("failover", "tag_lat", 8, target=0.9),
    Row("failover", "tag_bw", 8, target=0.9),
    Row("failover", "tag_bw", MIB, target=0.97),
    Row("failover", "silent_loss_ms", 8, limit=2000),
    Row("failover", "link_down_ms", 8, limit=100),
]
# A whole program's size is its number of ranks.
ROWS += [Row("whole", case, ranks, most_rounds=1000 if ranks == 2 or case == "PTRANS_GBs" else 3)
         for case in ("MPIFFT_Gflops", "PTRANS_GBs", "lammps") for ranks in (2, 16)]
