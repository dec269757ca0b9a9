"""Finite sets on the weights engine, on one thread: their step, their errors and their memory."""

import multiprocessing
import resource
import time
from functools import partial
from typing import Any

import torch

import torchonline as to

from .timing import medians

REPLICAS, ORDERS = 8, ("random", "shuffled", "cyclic")


def seconds(n: int, t_max: float, inputs: Any, times: int = 1) -> float:
    """The CPU time of a fit of the perceptron rule on flipped labels."""
    modules = to.Student(n), to.Teacher(n, flip_prob=0.1)
    options = {"engine": "weights", "replicas": REPLICAS, "theory": None, "progress": False}
    trainer = to.Trainer(*modules, to.PerceptronRule(1.0), inputs=inputs, **options)  # type: ignore[arg-type]
    began = time.process_time()
    trainer.fit(t_max, times=times)
    return time.process_time() - began


def peak_megabytes(rows: int, replicas: int) -> float:
    """How much `Data` and a fit on it add to the peak memory of a new process, on Linux."""

    def fit(x: torch.Tensor) -> int:
        data = to.Data(x, to.sgn(x[:, 0]))
        to.Trainer(to.Student(500), data, to.Hebbian(1.0), replicas=replicas).fit(1, times=2)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    torch.set_num_threads(1)
    x = torch.randn(rows, 500)
    before = fit(x[:100])
    return (fit(x) - before) / 1024


def main() -> None:
    torch.set_num_threads(1)
    print(f"| N | on-line | {' | '.join(ORDERS)} | one point's eps_train, for each example |")
    print("|---|---|---|---|---|---|")
    for n, t_max in ((200, 500), (1000, 40)):
        kinds = ["gaussian", *(to.TrainingSet(4 * n, order=order) for order in ORDERS)]
        timers = []
        for inputs in kinds:
            seconds(n, 1 / n, inputs)  # compiles
            timers += [partial(seconds, n, t, inputs) for t in (1 / n, t_max)]
        taken = medians(*timers, rounds=3)
        # The short fit has the set-up and the one count of eps_train, which are no part of a step.
        steps = [
            (b - a) / (t_max * n * REPLICAS) for a, b in zip(taken[::2], taken[1::2], strict=True)
        ]
        counting = seconds(n, 200 / n, kinds[1], 201) / (201 * 4 * n * REPLICAS)
        cells = " | ".join(f"{1e9 * x:,.0f} ({x / steps[0]:.2f}×)" for x in steps[1:])
        print(f"| {n:,} | {1e9 * steps[0]:,.0f} | {cells} | {1e9 * counting:,.0f} |", flush=True)

    print("\n| rows of 500 float32 | MiB | replicas | MiB added to the peak |\n|---|---|---|---|")
    for rows, replicas in ((20_000, 1), (200_000, 1), (200_000, 64)):
        # A spawned process would inherit this one's peak, which would hide its own.
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            peak = pool.apply(peak_megabytes, (rows, replicas))
        print(f"| {rows:,} | {rows * 2000 / 2**20:,.0f} | {replicas} | {peak:,.0f} |", flush=True)
