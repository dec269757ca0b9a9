"""A sweep's time should be linear in its points, and its memory should grow by its results."""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import torchonline as to

MIB = 2**20


def build(eta: float) -> to.Trainer:
    return to.Trainer(to.Student(100), to.Teacher(100), to.PerceptronRule(eta), replicas=4)


def peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(points: int, logged: bool) -> tuple[float, float, float, float]:
    """Seconds, CPU seconds, the growth of peak memory and the result's size, both in MiB."""

    def run(count: int) -> to.Result:
        grid = {"eta": np.linspace(0.1, 1, count)}
        return to.sweep(build, grid, t_max=2, times=21, log_dir=folder if logged else None)

    with tempfile.TemporaryDirectory() as root:
        folder = f"{root}/sweep"
        run(4)  # loads the libraries and the compiled code
        began, cpu_began, memory = time.perf_counter(), time.process_time(), peak_memory()
        result = run(points)
        seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
    size = result.simulation.nbytes + result.theory.nbytes
    return seconds, cpu_seconds, (peak_memory() - memory) / MIB, size / MIB


def main() -> None:
    print("log_dir  points  seconds  CPU seconds  peak memory growth  result")
    for logged in (False, True):
        rows = []
        for points in (100, 1000):
            # A process for each, since peak memory never falls. A spawned one would inherit ours.
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                rows.append(pool.submit(measure, points, logged).result())
            seconds, cpu_seconds, growth, size = rows[-1]
            print(
                f"{'yes' if logged else 'no':7}  {points:6}  {seconds:7.1f}  {cpu_seconds:11.1f}  "
                f"{growth:14.1f} MiB  {size:.1f} MiB",
                flush=True,
            )
        print(f"Ten times the points took {rows[1][0] / rows[0][0]:.1f} times as long.")


if __name__ == "__main__":
    main()
