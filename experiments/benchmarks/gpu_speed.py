"""Examples a second on a GPU, beside one CPU core: a warm `fit` as a user calls it, theory off."""

import time
from collections.abc import Iterator
from typing import Any

import torch

import torchonline as to
from torchonline.compiler.cuda import why_not_installed

SECONDS = 2.0  # the least that a timed fit lasts
SETUPS = (  # engine, back end, replicas
    ("overlap", "compiled", 1024),
    ("overlap", "compiled", 131_072),
    ("overlap", "torch", 1024),
    ("overlap", "torch", 131_072),
    ("weights", "torch", 256),
)


def perceptron(device: str) -> tuple:
    teachers = to.EnsembleTeachers(to.Teacher(2000, device=device), 10, 0.7, 0.49)
    return to.Student(2000, device=device), teachers, to.PerceptronRule(0.2)


def dnp(device: str) -> tuple:
    like: dict[str, Any] = {"activation": "linear", "device": device}
    return to.Student(1000, 8, **like), to.Teacher(1000, 8, **like), to.DNP(0.05, 0.01)


JOBS = (perceptron, dnp)


def seconds_for(job: tuple, examples: int, engine: str, backend: str, replicas: int) -> float:
    trainer = to.Trainer(
        *job, replicas=replicas, engine=engine, backend=backend, theory=None, progress=False
    )
    began = time.perf_counter()
    trainer.fit(examples / job[0].in_features, times=1)  # it ends by reading from the device
    return time.perf_counter() - began


def examples_a_second(job: tuple, engine: str, backend: str, replicas: int) -> float:
    seconds_for(job, 64, engine, backend, replicas)  # compiles
    examples, overhead = 256, seconds_for(job, 64, engine, backend, replicas)
    # Setting up and reading back are counted, so the fit must be long enough to dwarf them.
    enough = max(SECONDS, 10 * overhead)
    while (seconds := seconds_for(job, examples, engine, backend, replicas)) < enough:
        examples = int(examples * min(8, 1.5 * enough / seconds))
    return examples * replicas / seconds


def on_one_core(engine: str) -> list[float]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [examples_a_second(job("cpu"), engine, "compiled", 16) for job in JOBS]
    finally:
        torch.set_num_threads(threads)


def table() -> Iterator[str]:
    """The lines of a table in Markdown, each as soon as it has been measured."""
    torch.manual_seed(0)
    yield "examples a second over all replicas, with the ratio to the same engine on one CPU core"
    yield "| engine | back end | replicas | perceptron, N = 2000, K = 10 | DNP, N = 1000, M = 8 |"
    yield "|---|---|---|---|---|"
    on_cpu = {engine: on_one_core(engine) for engine in ("overlap", "weights")}
    for engine, rates in on_cpu.items():
        yield f"| {engine} | compiled, one CPU core | 16 | {rates[0]:.2g} | {rates[1]:.2g} |"
    for engine, backend, replicas in SETUPS:
        if backend == "compiled" and why_not_installed():
            cells = ["needs the cuda extra"] * 2
        else:
            rates = [examples_a_second(job("cuda"), engine, backend, replicas) for job in JOBS]
            cells = [f"{a:.2g} ({a / b:.3g}×)" for a, b in zip(rates, on_cpu[engine], strict=True)]
        yield f"| {engine} | {backend} | {replicas:,} | {' | '.join(cells)} |"


def main() -> None:
    if not torch.cuda.is_available():
        print("No CUDA device: the GPU benchmark did not run.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for line in table():
        print(line, flush=True)


if __name__ == "__main__":
    main()
