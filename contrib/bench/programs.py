"""Whole programs from Debian: each one's command, its input, and how its cost is read."""
import math
import re
from pathlib import Path

from rows import Row

PTRANS = "PTRANS_GBs"  # the best of its sizes, each at the worst of five runs

# A small box for each rank, so that the exchange of atoms is a large share of a step.
LAMMPS_INPUT = """units lj
lattice fcc 0.85
region box block 0 {cells} 0 {cells} 0 {cells}
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 1.5 1 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
fix move all nve
run {steps}
"""


def prepare(row: Row, ranks: int, folder: Path) -> list[str]:
    """Writes the row's input, and returns its command."""
    if row.group == "netpipe":
        return ["NPopenmpi", "-l", str(row.size), "-u", str(row.size), "-p", "0"]
    if row.case == "lammps":
        cells, steps = (4, 5000) if ranks <= 2 else (8, 500)
        (folder / "liquid.in").write_text(LAMMPS_INPUT.format(cells=cells, steps=steps))
        return ["lmp", "-in", "liquid.in", "-log", "none"]
    grid = f"{math.isqrt(ranks)} {ranks // math.isqrt(ranks)}"
    # PTRANS gets a size of its own: at half of HPL's order it would be over in a millisecond.
    order, more = (1500, "0 256") if row.group == "hpcc" else (128, "1 2048") if row.case == PTRANS else (1024, "0 256")
    words = f"HPLinpack input HPL.out 8 1 {order} 1 64 0 1 {grid} 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 # {more} 0 64"
    (folder / "hpccinf.txt").write_text(words.replace(" ", "\n") + "\n")
    return ["hpcc"]


def read_cost(row: Row, output: str, folder: Path) -> float:
    """Lower is better, so a rate is turned into the nanoseconds of 10^9 units."""
    if row.group == "netpipe":
        _, megabits, _ = (folder / "np.out").read_text().split()
        return row.size * 8e9 / (float(megabits) * 2**20)
    if row.case == "lammps":
        seconds, steps = re.findall(r"^Loop time of (\S+) on \d+ procs for (\d+) steps", output, re.MULTILINE)[0]
        return float(seconds) * 1e9 / int(steps)
    results = folder / "hpccoutf.txt"
    figures = dict(re.findall(r"^(\w+)=(.*)$", results.read_text(), re.MULTILINE))
    results.unlink()
    if figures["Success"] != "1":
        raise ValueError("HPCC's own checks failed")
    value = float(figures[row.case])
    return value * 1e3 if row.case.endswith("usec") else 1e3 / value
