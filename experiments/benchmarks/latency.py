"""What a user waits for besides the examples."""

import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

import torchonline as to

from .timing import dnp, fit_seconds, medians, perceptron


def later_fits(count: int = 400, window: int = 20) -> tuple[float, float]:
    """CPU seconds of a trainer's early fits, and of another's after `count`. They take turns."""
    young, old = (to.Trainer(*perceptron(100), replicas=4, theory=None) for _ in range(2))

    def one_more(trainer: to.Trainer) -> float:
        began = time.process_time()
        trainer.fit(trainer.t + 2)
        return time.process_time() - began

    for _ in range(count):
        one_more(old)
    early, late = medians(partial(one_more, young), partial(one_more, old), rounds=window)
    return early, late


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        demo = [sys.executable, "-m", "torchonline", "demo", "--log-dir", f"{folder}/demo"]
        subprocess.check_output(demo)
        print(f"The whole demo, in a new process: {time.perf_counter() - began:.1f} s")

        torch.set_num_threads(1)
        early, late = later_fits()
        print(f"A later fit: {early * 1e3:.1f} ms at first, {late * 1e3:.1f} ms after 400 fits")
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
