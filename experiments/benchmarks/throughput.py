"""`fit` beside hand-written loops in torch, Numba and JAX, on one thread."""

from dataclasses import dataclass

import torch

import torchonline as to

from . import peers, plain_loops
from .timing import committee, dnp, medians, perceptron, print_header, print_row, sized

PEERS = ("a plain torch loop", "a Numba loop", "JAX's `scan` under `vmap`, 16 replicas")
SETUPS = {
    "overlap, 16 replicas": {"replicas": 16},
    "overlap, one replica": {"replicas": 1},
    "weights, 16 replicas": {"replicas": 16, "engine": "weights"},
    "overlap, torch back end, 1,024 replicas": {"replicas": 1024, "backend": "torch"},
}
JOBS = {
    "perceptron": (perceptron, plain_loops.ensemble_perceptron),
    "DNP": (dnp, plain_loops.double_node_perturbation),
    "erf committee": (committee, plain_loops.erf_committee),
}


@dataclass(frozen=True)
class OwnPerceptronRule(to.Rule):
    eta: float

    def modulation(self, s: to.Signals) -> torch.Tensor:
        return self.eta * s.target * (s.target * s.field <= 0)


def column(job: str) -> list[str]:
    """The cells of the `PEERS` and of the `SETUPS`."""
    build, plain_loop = JOBS[job]
    fits = (sized(build(), 1.0, **setup) for setup in SETUPS.values())
    seconds = medians(plain_loop, peers.NUMBA[job], peers.JAX[job], *fits, rounds=5)
    theirs, ours = seconds[: len(PEERS)], seconds[len(PEERS) :]
    ratios = (f"{min(theirs) / x:,.{0 if min(theirs) > 30 * x else 1}f}" for x in ours)
    cells = [f"{x * 1e9:,.0f} (**{ratio}×**)" for x, ratio in zip(ours, ratios, strict=True)]
    return [f"{x * 1e9:,.0f}" for x in theirs] + cells


def main() -> None:
    torch.set_num_threads(1)
    print_header("ns for one example and replica", *JOBS)
    for cells in zip([*PEERS, *SETUPS], *map(column, JOBS), strict=True):
        print_row(*cells)
    rules = (to.PerceptronRule(0.2), OwnPerceptronRule(0.2))
    built_in, own = medians(*(sized(perceptron(rule=rule), replicas=16) for rule in rules))
    print(
        f"\nA user's copy of `PerceptronRule` takes {own / built_in:.2f} times the built-in's time."
    )
