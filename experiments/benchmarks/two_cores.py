"""Sweeps of numeric theories: their wall time on one core and on two."""

import os
import statistics
import subprocess
import sys

# A sweep of one point first loads the libraries and compiles.
SWEEP = """
import hashlib, os, sys, time
cores, points = map(int, sys.argv[1:])
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
import numpy as np, torch, torchonline as to
torch.set_num_threads(cores)

class Margin(to.Rule):
    def __init__(self, margin):
        self.margin = margin

    def modulation(self, s):
        return 0.2 * s.target * (s.target * s.field <= self.margin)

def build(margin):
    teachers = to.EnsembleTeachers(to.Teacher(100), 10, 0.7, 0.49)
    return to.Trainer(to.Student(100), teachers, Margin(margin), replicas=4)

to.sweep(build, dict(margin=[0.1]), t_max=50)
began = time.perf_counter()
result = to.sweep(build, dict(margin=np.linspace(0.1, 1, points)), t_max=50)
print(time.perf_counter() - began, hashlib.sha256(result.theory.eps_g.values.tobytes()).hexdigest())
"""


def run(cores: int, points: int) -> tuple[float, str]:
    """The seconds of a sweep in a new process, and a digest of its theory."""
    command = [sys.executable, "-c", SWEEP, str(cores), str(points)]
    seconds, digest = subprocess.check_output(command, text=True).split()
    return float(seconds), digest


def main() -> None:
    if (os.cpu_count() or 1) < 2:
        return
    print("| points | seconds on one core / on two | the same bits |\n|---|---|---|")
    for points in (40, 120):
        runs = [run(cores, points) for _ in range(3) for cores in (1, 2)]
        one, two = (statistics.median(seconds for seconds, _ in runs[k::2]) for k in (0, 1))
        is_same = len({digest for _, digest in runs}) == 1
        print(f"| {points} | {one:.1f} / {two:.1f} = **{one / two:.2f}** | {is_same} |", flush=True)


if __name__ == "__main__":
    main()
