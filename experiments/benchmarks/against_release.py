"""This tree beside an earlier release, taking turns in one run. Times are CPU seconds.

The release comes from git, and needs Numba: `pip install ".[benchmarks]"`.
"""

import io
import os
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from .throughput import JOBS, SETUPS
from .timing import medians

ROOT, RELEASE = Path(__file__).resolve().parents[2], "4405e5b"
_ROUNDS = 9
TIMED = """
import time, torch
began = time.process_time(), time.perf_counter()
{}
print(time.process_time() - began[0], time.perf_counter() - began[1])
"""
FIRST_FIT = """
import torchonline as to
teachers = to.EnsembleTeachers(to.Teacher(2000), 10, 0.7, 0.49)
to.Trainer(to.Student(2000), teachers, to.PerceptronRule(0.2), replicas=16, theory=None).fit(1)
"""
# Answers each line, a Python expression, with its value.
SERVER = """
import sys, time, torch
from experiments.benchmarks import timing
torch.set_num_threads(1)
time.perf_counter = time.process_time
for line in sys.stdin:
    torch.manual_seed(0)
    print(eval(line), flush=True)
"""


@contextmanager
def unpacked_release() -> Iterator[tuple[Path, str]]:
    """The release's tree, and a folder for its cache."""
    with tempfile.TemporaryDirectory() as folder:
        release = Path(folder, "release")
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(release, filter="data")
        yield release, f"{folder}/cache"


def environment(tree: Path, cache: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(tree), "TORCHONLINE_CACHE": cache, "MPLBACKEND": "Agg"}


def start_up(tree: Path, code: str, warm_cache: str | None = None) -> list[float]:
    """The CPU and the wall time of `code` in a new process that has imported torch."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", TIMED.format(code)]
        env = environment(tree, warm_cache or f"{folder}/cache")
        return list(map(float, subprocess.check_output(command, cwd=folder, env=env).split()))


def compare_start_up(release: Path, cache: str) -> None:
    readme = (release / "README.md").read_text(encoding="utf-8")
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    print(f"Seconds from `import torchonline`: this tree / {RELEASE}\n")
    print("| | CPU time | wall time | CPU time, the release with a warm cache |\n|---|---|---|---|")
    for name, code in (("first fit", FIRST_FIT), ("the README's example", example)):
        runs = [(ROOT, code), (release, code), (release, code, cache)]
        start_up(ROOT, code), start_up(release, code, cache)  # Python's own caches, and that one
        rounds = [[start_up(*run) for run in runs] for _ in range(3)]
        ours, cold, warm = (
            [statistics.median(kind) for kind in zip(*column, strict=True)]
            for column in zip(*rounds, strict=True)
        )
        pairs = ((ours[0], cold[0]), (ours[1], cold[1]), (ours[0], warm[0]))
        cells = " | ".join(f"{a:.2f} / {b:.2f} = **{a / b:.2f}**" for a, b in pairs)
        print(f"| {name} | {cells} |", flush=True)


def server(tree: Path, cache: str, running: ExitStack) -> Callable[[str], float]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = running.enter_context(
        subprocess.Popen(
            [sys.executable, "-c", SERVER], cwd=tree, env=environment(tree, cache), **pipes
        )
    )

    def ask(expression: str) -> float:
        print(expression, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return ask


def compare_throughput(release: Path, cache: str) -> None:
    print(f"\nns for one example and replica: this tree / {RELEASE}\n")
    print(f"| | {' | '.join(JOBS)} |\n|{'---|' * (len(JOBS) + 1)}")
    with ExitStack() as running:
        servers = [server(tree, cache, running) for tree in (ROOT, release)]

        def cell(job: str, setup: dict) -> str:
            each = servers[0](f"timing.sized({job}, 0.2, **{setup})()") * setup["replicas"]
            examples = int(0.5 / each)
            fit = f"timing.fit_seconds({job}, {examples}, **{setup})"
            servers[1](fit)  # compiles
            seconds = medians(*(partial(ask, fit) for ask in servers), rounds=_ROUNDS)
            ours, theirs = (1e9 * s / examples / setup["replicas"] for s in seconds)
            return f"{ours:,.0f} / {theirs:,.0f} = **{ours / theirs:.2f}**"

        for name, setup in SETUPS.items():
            cells = (cell(f"timing.{build.__name__}()", setup) for build, *_ in JOBS.values())
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        many = cell("timing.perceptron(count=100)", {"replicas": 16})
        print(f"| overlap, 16 replicas, K = 100 | {many} | | |", flush=True)

        folder = f"{cache}/run"
        logged = f"timing.fit_seconds(timing.perceptron(), 4, 2, replicas=16, log_dir={folder!r})"
        ours, theirs = medians(*(partial(ask, logged) for ask in servers), rounds=_ROUNDS)
        print(f"\nSeconds for a tiny fit with a log_dir: {ours:.2f} / {theirs:.2f} =", end=" ")
        print(f"**{ours / theirs:.2f}**")


def main() -> None:
    with unpacked_release() as (release, cache):
        compare_start_up(release, cache)
        compare_throughput(release, cache)
