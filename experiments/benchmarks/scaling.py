"""How the compiled overlap engine's cost changes with threads, replicas, N, K, M and time."""

import tracemalloc
from collections.abc import Callable
from functools import partial

import torch

from . import floors
from .timing import dnp, fit_seconds, medians, perceptron, sized


def compare(title: str, timers: dict[str, Callable[[], float]], rounds: int = 3) -> None:
    seconds = medians(*timers.values(), rounds=rounds)
    cells = (
        f"{name}: {s * 1e9:,.1f} ({s / seconds[0]:.2f}×)"
        for name, s in zip(timers, seconds, strict=True)
    )
    print(f"{title:12}{'; '.join(cells)}", flush=True)


def with_threads(threads: int, timer: Callable[[], float]) -> Callable[[], float]:
    def timed() -> float:
        torch.set_num_threads(threads)
        seconds = timer()
        torch.set_num_threads(1)
        return seconds

    return timed


def without_set_up(n: int, examples: int = 6_000_000) -> Callable[[], float]:
    """The basis and the write-back cost time in proportion to N, but once for each fit."""
    job = perceptron(n)
    return lambda: (
        (fit_seconds(job, examples, 201, replicas=16) - fit_seconds(job, 1, replicas=16))
        / examples
        / 16
    )


def peak_memory(examples: int) -> float:
    job = perceptron()
    tracemalloc.start()
    fit_seconds(job, examples, 201, replicas=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def main() -> None:
    torch.set_num_threads(1)
    print("ns for one example and replica, and the ratio to the first\n")
    for name, job in (("perceptron", perceptron), ("DNP", dnp)):
        timer = sized(job(), 3.0, replicas=64)
        compare(
            name,
            {f"{count} thread{'s' * (count > 1)}": with_threads(count, timer) for count in (2, 1)},
            5,
        )
    compare(
        "normals",
        {"2 threads": partial(floors.on_threads, 2), "1 thread": partial(floors.on_threads, 1)},
        5,
    )
    compare("replicas", {str(n): sized(perceptron(), replicas=n) for n in (16, 2, 5, 17, 32, 160)})
    compare("N", {f"{n:,}": without_set_up(n) for n in (10**3, 10**6)}, 5)
    compare("K", {str(k): sized(perceptron(count=k), replicas=16) for k in (10, 100)})
    compare("M", {str(m): sized(dnp(units=m), 2.0, replicas=16) for m in (8, 80)})
    (set_up,) = medians(partial(fit_seconds, perceptron(10**6), 1, replicas=16), rounds=3)
    print(f"\nSet-up and write-back at N = 10⁶: {set_up:.2f} s")
    short, long = peak_memory(10**5), peak_memory(10**7)
    print(f"Peak memory of a fit: {short:.1f} MiB to t = 50, {long:.1f} MiB to t = 5,000")


if __name__ == "__main__":
    main()
