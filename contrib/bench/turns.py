"""Runs the contenders of one round side by side, and gives each its turns. See turns.h."""
import os
import select
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

MOVED = 2  # a line's time changes by this factor only if the host has moved the CPUs
FEWEST_TURNS, MOST_TURNS, ENOUGH_SECONDS = 9, 40, 4
PATIENCE_SECONDS = 120


@dataclass
class Command:
    argv: list[str]
    environment: dict[str, str]
    ranks: int = 2

    def start(self, folder: Path, seconds: int, **more: str) -> subprocess.Popen[str]:
        return subprocess.Popen(["timeout", "-k", "2", str(seconds), *self.argv], cwd=folder, text=True,
                                env=os.environ | self.environment | more, stdin=subprocess.DEVNULL,
                                stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


@dataclass
class Sample:
    cost: float
    before: float = 1  # a cache line's time between the two CPUs
    after: float = 1

    def is_placed_like(self, other: "Sample") -> bool:
        distances = (self.before, self.after, other.before, other.after)
        return max(distances) <= MOVED * min(distances)


class Contender:
    def __init__(self, command: Command, stack: ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "page").write_bytes(bytes(4096))
        os.mkfifo(folder / "go")
        os.mkfifo(folder / "done")
        self.go = stack.enter_context((folder / "go").open("r+b", buffering=0))
        self.done = stack.enter_context((folder / "done").open("r+b", buffering=0))
        self.ranks = command.ranks
        self.process = stack.enter_context(command.start(folder, 600, BENCH_TURNS=str(folder)))
        stack.callback(self.process.terminate)

    def take_turn(self) -> Sample | None:
        self.go.write(bytes(self.ranks))
        return self.read()

    def read(self) -> Sample | None:
        """None if the program has failed."""
        for _ in range(PATIENCE_SECONDS):
            if select.select([self.done], [], [], 1)[0]:
                return Sample(*map(float, self.done.read(100).split()))
            if self.process.poll() is not None:
                return None
        self.process.terminate()
        return None

    def wait(self) -> int | None:
        """Its status, or None if it does not end."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        return self.process.returncode


def run_round(commands: dict[str, Command]) -> dict[str, list[Sample]]:
    """The samples of the contenders that did not fail, one from each pass over them all."""
    with ExitStack() as stack:
        contenders = {name: Contender(command, stack) for name, command in commands.items()}
        ready = [name for name, contender in contenders.items() if contender.read()]
        # A first turn is spent on finding its length.
        samples: dict[str, list[Sample]] = {name: [] for name in ready if contenders[name].take_turn()}
        deadline = time.monotonic() + ENOUGH_SECONDS
        for turn in range(MOST_TURNS):
            if turn >= FEWEST_TURNS and time.monotonic() > deadline:
                break
            for name in list(samples)[::-1 if turn % 2 else 1]:
                if sample := contenders[name].take_turn():
                    samples[name].append(sample)
                else:
                    del samples[name]
        for contender in contenders.values():
            contender.go.close()
        # The last payload checks come now. Stock UCX sometimes hangs at exit.
        passed = [name for name in samples if contenders[name].wait() in ((0,) if name == "ours" else (0, None))]
    return {name: samples[name] for name in passed}
