#!/usr/bin/env python3
"""Times our libucp beside its peers and the machine's floor, alternating them in one run.

contrib/benchmark builds the library and starts this in a network namespace of its own.
"""
import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import programs
from rows import BARE, MPI_PROGRAMS, ROWS, SETTINGS, Row
from turns import Command, Sample, run_round

HERE = Path(__file__).resolve().parent
NEAR_FLOOR = 1.1  # a row this close to its floor has met its target, whatever the peers do
NOISE = 1.15  # a size may cost this much more than the next larger one
PML_UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
CROWD = 48

Times = dict[str, list[Sample]]


@dataclass
class Bench:
    lib: Path
    conda: Path | None
    rounds: int
    work: Path

    def build(self, compiler: str, source: str, name: str, *flags: str) -> str:
        program = self.work / name
        if not program.exists():
            subprocess.run([compiler, "-O2", "-w", "-D_GNU_SOURCE", "-o", program, HERE / source, *flags],
                           check=True, env=os.environ | {"OMPI_CC": "gcc"})
        return str(program)

    def ucp_contenders(self, row: Row) -> dict[str, Command]:
        name = "scale" if row.group == "scale" else "pair"
        program = [self.build("gcc", f"{name}.c", name, "-lucp", "-lpthread")]
        if row.group == "failover":
            settings = SETTINGS[row.group] | {"LD_LIBRARY_PATH": str(self.lib)}
            switches = {"ours": "y"} if row.limit is not None else {"ours": "y", "ours-without": "n"}
            return {name: Command(program, settings | {"UCX_LANEWAY_FAILOVER": on})
                    for name, on in switches.items()}
        libraries = {"ours": str(self.lib)}
        if self.conda:
            libraries["ucx-1.22"] = str(self.conda / "lib")
        if not self.conda or row.group in ("shm", "err", "tcp"):
            libraries["ucx-system"] = ""
        contenders = {peer: Command(program, SETTINGS[row.group] | {"LD_LIBRARY_PATH": folder})
                      for peer, folder in libraries.items()}
        if row.group == "batch":  # with it, stock UCX would give up its shared memory
            contenders["ours"].environment["BENCH_PEER_ERRORS"] = "1"
        return contenders

    def mpi_contenders(self, row: Row) -> dict[str, Command]:
        """Open MPI on stock UCX and on its own transport; ours runs under the newest one that can."""
        source = MPI_PROGRAMS[row.group]
        ranks = {"crowd": CROWD, "whole": row.size}.get(row.group, 2)
        is_crowded = ranks > len(os.sched_getaffinity(0))
        launch = f"--allow-run-as-root --use-hwthread-cpus -n {ranks}"
        launch += " --bind-to none" if source or is_crowded else " --bind-to hwthread"
        launch += " --oversubscribe --mca mpi_yield_when_idle 1" if is_crowded or row.group == "crowd" else ""
        ucx = PML_UCX + (" --mca osc ucx" if row.case == "fence" else "")
        ours = self.lib / "libucp.so.0"

        def job(launcher: str, options: str, program: list[str], library: Path | None = None) -> Command:
            preload = ["-x", f"LD_PRELOAD={library}", "-x", f"BENCH_LIBRARY={library}"] if library else []
            argv = [launcher, *launch.split(), *options.split(), *preload, *program]
            return Command(argv, SETTINGS[row.group], ranks)

        def own(shared_memory: str) -> str:
            btl = "tcp,self --mca btl_tcp_if_include lo" if row.group == "net" else f"{shared_memory},self"
            return f"--mca pml ob1 --mca osc ^ucx --mca btl {btl}"

        launcher = "mpirun.openmpi"
        if source:
            program = [self.build("mpicc.openmpi", f"{source}.c", f"{source}_system", "-O3")]
        else:
            program = programs.prepare(row, ranks, self.work)
        found = {"ompi4-ucx": job(launcher, ucx, program)}
        if row.group not in ("hpcc", "netpipe"):
            found["ompi4-own"] = job(launcher, own("vader"), program)
        if self.conda and source:
            launcher = f"{self.conda}/bin/mpirun"
            program = [self.build(f"{self.conda}/bin/mpicc", f"{source}.c", f"{source}_conda", "-O3")]
            found |= {"ompi5-ucx": job(launcher, ucx, program), "ompi5-own": job(launcher, own("sm"), program)}
        elif self.conda and row.group == "whole":
            found["ompi4-ucx-1.22"] = job(launcher, ucx, program, self.conda / "lib" / "libucp.so.0")
        return {"ours": job(launcher, ucx, program, ours)} | found

    def floor(self, row: Row) -> Command:
        if row.floor != BARE:
            return Command([self.build("gcc", "floor.c", "floor"), str(row.floor), str(row.size)], {})
        bare = HERE / "bare"
        wire = [f"{bare}/socket.c"] if row.group == "net" else [f"{bare}/memory.c", "-Wl,--wrap=aligned_alloc"]
        program = self.build("gcc", "application.c", f"bare_{row.group}", "-O3", f"-I{bare}", f"{bare}/mpi.c", *wire)
        ranks = CROWD if row.group == "crowd" else 2
        return Command([program, row.case, str(row.size)], {"BENCH_RANKS": str(ranks)}, ranks)

    def contenders(self, row: Row) -> dict[str, Command]:
        found = self.mpi_contenders(row) if row.group in MPI_PROGRAMS else self.ucp_contenders(row)

        def at(size: int, command: Command) -> Command:
            return command if row.is_packaged else replace(command, argv=[*command.argv, row.case, str(size)])

        commands = {name: at(row.size, command) for name, command in found.items()}
        if row.against:
            commands = {"ours": commands["ours"], f"ours-at-{row.against}": at(row.against, found["ours"])}
        if row.larger:
            commands["larger"] = at(row.larger, found["ours"])
        if row.floor:
            commands["floor"] = self.floor(row)
        return commands

    def time_round(self, row: Row, commands: dict[str, Command]) -> Times:
        """The samples of those that do not fail. A program that cannot take turns gives one."""
        if row.takes_turns:
            return run_round(commands)
        times: Times = {}
        for name, command in commands.items():
            process = command.start(self.work, 600 if row.group == "whole" else 120)
            output = process.communicate()[0]
            with suppress(LookupError, ValueError, OSError):
                if process.returncode == 0:
                    times[name] = [Sample(programs.read_cost(row, output, self.work) if row.is_packaged
                                          else float(output.split()[-1]))]
        return times

    def time_row(self, row: Row) -> Times:
        """Each contender's samples, in step with the others'. A peer that fails twice is left out."""
        commands = self.contenders(row)
        times: Times = {name: [] for name in commands}
        for turn in range(min(self.rounds, row.most_rounds)):
            left = {name: commands[name] for name in list(times)[::-1 if turn % 2 else 1]}
            samples = self.time_round(row, left)
            if "ours" in samples and len(samples) < len(left):  # stock UCX sometimes fails
                samples = self.time_round(row, left)
            for name in left.keys() - samples.keys():
                print(f"{name} failed in {row.name}", flush=True)
            times = {name: earlier + samples[name] for name, earlier in times.items() if name in samples}
        return times


def ratio(above: list[Sample], below: list[Sample]) -> float:
    """Between samples from one placement of the CPUs, if there are any: it can triple any time."""
    pairs = list(zip(above, below, strict=True))
    alike = [(a, b) for a, b in pairs if a.is_placed_like(b)]
    return statistics.median(a.cost / max(b.cost, 1e-9) for a, b in alike or pairs)


def median_cost(samples: list[Sample]) -> float:
    return statistics.median(sample.cost for sample in samples)


def report(row: Row, times: Times) -> tuple[float, bool]:
    """Prints the row. Returns our gain over its best peer (0: no result), and whether it is enough."""
    peers = [costs for name, costs in times.items() if name not in ("ours", "larger", "floor")]
    gain = min(ratio(peer, times["ours"]) for peer in peers) if "ours" in times and peers else 0
    line = f"{row.name:36} " + " ".join(f"{name}={median_cost(costs):.1f}" for name, costs in times.items())
    if row.limit is not None:
        is_met = "ours" in times and median_cost(times["ours"]) <= row.limit
        line += f" | limit {row.limit}"
    else:
        is_met = gain >= row.target
        line += f" | {gain:.2f}x (target {row.target})"
    if "floor" in times and "ours" in times:
        over_floor = ratio(times["ours"], times["floor"])
        is_met |= over_floor <= NEAR_FLOOR and gain >= 1 and row.floor != BARE  # which some ways beat
        line += f", {over_floor:.2f}x floor"
    if row.larger:
        over_larger = ratio(times["ours"], times["larger"]) if {"ours", "larger"} <= times.keys() else float("inf")
        is_met &= over_larger <= NOISE
        line += f", {over_larger:.2f}x the next size"
    if (distance := statistics.median(sample.before for sample in times.get("ours", [Sample(0)]))) > 1:
        line += f", line {distance:.0f} ns"
    print(line + ("" if is_met else " SHORT"), flush=True)
    return gain, is_met


def plot(gains: dict[Row, float], path: Path) -> None:
    curves: dict[str, str] = {}
    for row, gain in gains.items():
        if row.group.endswith("sweep"):
            title = "TCP on loopback" if row.group == "tcpsweep" else "shared memory"
            curves[title] = curves.get(title, "") + f"{row.size} {gain:.3f}\n"
    if not curves or not shutil.which("gnuplot"):
        return
    script = f"""set terminal svg size 720,360 background 'white' noenhanced
        set logscale xy 2; set format x '%.0b %BB'; set xtics 16; set yrange [0.5:]; set grid
        set xlabel 'message size'; set ylabel 'stock UCX latency / Laneway latency'
        plot 1 notitle lc 'black', {", ".join(f"'-' with linespoints pt 7 ps 0.4 title '{t}'" for t in curves)}
"""
    drawn = subprocess.run(["gnuplot"], input=script + "e\n".join([*curves.values(), ""]), text=True,
                           capture_output=True, check=True)
    path.write_text(drawn.stdout)
    print(f"the sweep is plotted in {path}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="prefixes of GROUP:CASE:SIZE: such as shm or tcp:tag_lat:8:")
    parser.add_argument("--lib", type=Path, required=True, help="folder of the libucp.so.0 under test")
    parser.add_argument("--conda", type=Path, help="conda prefix with UCX 1.22 and Open MPI 5")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("sweep.svg"))
    args = parser.parse_args()
    rows = [row for row in ROWS if row.name.startswith(tuple(args.rows or [""]))]
    if not rows or args.rounds < 1:
        parser.error(f"give at least one round, and rows of these groups: {' '.join(SETTINGS)}")

    with tempfile.TemporaryDirectory() as work:
        bench = Bench(args.lib.resolve(), args.conda and args.conda.resolve(), args.rounds, Path(work))
        results = {row: report(row, bench.time_row(row)) for row in rows}
    plot({row: gain for row, (gain, _) in results.items()}, args.plot)
    for groups in (("app", "crowd", "net"), ("shm", "err", "tcp", "mpi")):
        gains = [gain for row, (gain, _) in results.items() if row.group in groups and row.case != "serial"]
        if len(gains) > 1 and all(gains):
            print(f"{len(gains)} rows of {', '.join(groups)}: geometric mean "
                  f"{statistics.geometric_mean(gains):.2f}x, worst {min(gains):.2f}x")
    met = sum(is_met for _, is_met in results.values())
    print(f"{met} of {len(rows)} targets met")
    return met < len(rows)


if __name__ == "__main__":
    sys.exit(main())
