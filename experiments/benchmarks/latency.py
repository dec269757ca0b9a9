"""What a user waits for besides the examples."""

import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

from .timing import dnp, fit_seconds, medians, perceptron


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        demo = [sys.executable, "-m", "torchonline", "demo", "--log-dir", f"{folder}/demo"]
        subprocess.check_output(demo)
        print(f"The whole demo, in a new process: {time.perf_counter() - began:.1f} s")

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
