"""What a user waits for besides the examples."""

import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

import torchonline as to

from .timing import fit_seconds, medians, perceptron, print_header, print_row


class NewRule(to.Rule):
    """A rule that no other part of the benchmark has compiled."""

    def modulation(self, s: to.Signals) -> torch.Tensor:
        return s.target * torch.sigmoid(-s.target * s.field)


def short_fit(points: int, is_logged: bool) -> float:
    """A fit with two examples for each point, so that each has a TensorBoard step of its own."""
    with tempfile.TemporaryDirectory() as folder:
        log_dir = folder if is_logged else None
        return fit_seconds(perceptron(), 2 * points, points, replicas=16, log_dir=log_dir)


def main() -> None:
    print_header("wait", "ms")
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "torchonline", "demo", "--log-dir", folder])
        print_row("the whole demo, in a new process", f"{(time.perf_counter() - began) * 1e3:,.0f}")

    torch.set_num_threads(1)
    fit_seconds(perceptron(), 4, replicas=16)  # loads the libraries
    first = fit_seconds(perceptron(rule=NewRule()), 4, replicas=16)
    print_row("the first fit of a new rule, which compiles it", f"{first * 1e3:,.0f}")
    for words, is_logged in (("", False), (", with a `log_dir`", True)):
        few, many = medians(*(partial(short_fit, n, is_logged) for n in (2, 5002)))
        print_row(f"a fit of 4 examples{words}", f"{few * 1e3:,.0f}")
        print_row(f"each further point{words}", f"{(many - few) / 5:.3f}")
