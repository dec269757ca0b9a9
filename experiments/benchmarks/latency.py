"""What a user waits for besides the examples."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

from .timing import dnp, fit_seconds, medians, perceptron

FIRST_RESULT = """
import sys, time, torch
began = time.perf_counter()
import torchonline as to
rule = {"perceptron": to.PerceptronRule(0.2), "optimal": to.OptimalRule()}[sys.argv[1]]
theory = None if sys.argv[2] == "off" else "auto"
torch.set_num_threads(1)
to.Trainer(to.Student(2000), to.Teacher(2000), rule, replicas=16, theory=theory).fit(1)
print(time.perf_counter() - began)
"""


def python(cache: str, *arguments: str) -> str:
    environment = os.environ | {"TORCHONLINE_CACHE": cache}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print("Seconds from `import torch` to the first result, in a new process:")
        for title, rule, theory in (
            ("empty cache", "perceptron", "off"),
            ("a new rule", "optimal", "off"),
            ("warm cache", "perceptron", "off"),
            ("warm cache, with theory", "perceptron", "on"),
        ):
            start = partial(python, f"{folder}/a", "-c", FIRST_RESULT, rule, theory)
            seconds = [float(start()) for _ in range(3 if "warm" in title else 1)]
            print(f"  {title:26}{statistics.median(seconds):.2f}")
        began = time.perf_counter()
        python(f"{folder}/b", "-m", "torchonline", "demo", "--log-dir", f"{folder}/demo")
        print(f"The whole demo, with an empty cache: {time.perf_counter() - began:.1f} s")

        torch.set_num_threads(1)
        for name, job in (("perceptron", perceptron()), ("DNP", dnp())):
            for log_dir in (None, f"{folder}/run"):
                # Two examples a point, so that each has a TensorBoard step of its own.
                timers = (
                    partial(fit_seconds, job, 2 * n, n, replicas=16, log_dir=log_dir)
                    for n in (2, 5002)
                )
                few, many = medians(*timers)
                print(
                    f"{name}, {'with' if log_dir else 'without'} log_dir: a fit of 4 examples "
                    f"{few * 1e3:.1f} ms, each further point {(many - few) / 5:.3f} ms"
                )


if __name__ == "__main__":
    main()
