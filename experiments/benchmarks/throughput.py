"""`fit` beside the plain loops, on one thread."""

from dataclasses import dataclass

import torch

import torchonline as to

from . import floors, plain_loops
from .timing import committee, dnp, medians, perceptron, sized

SETUPS = {
    "overlap, 16 replicas": {"replicas": 16},
    "overlap, one replica": {"replicas": 1},
    "weights, compiled, 16 replicas": {"replicas": 16, "engine": "weights"},
    "overlap, torch, 1,024 replicas": {"replicas": 1024, "backend": "torch"},
}
# The job, its plain loop, and the normals in one example of the overlap and the weights engine.
JOBS = {
    "perceptron": (perceptron, plain_loops.ensemble_perceptron, 14, 2000),
    "DNP": (dnp, plain_loops.double_node_perturbation, 41, 1016),
    "erf committee": (committee, plain_loops.erf_committee, 11, 1000),
}


@dataclass(frozen=True)
class OwnPerceptronRule(to.Rule):
    eta: float

    def modulation(self, s: to.Signals) -> torch.Tensor:
        return self.eta * s.target * (s.target * s.field <= 0)


def main() -> None:
    torch.set_num_threads(1)
    cells: dict[str, list[str]] = {name: [] for name in ("plain loop", *SETUPS)}
    for build, plain_loop, overlap_normals, weights_normals in JOBS.values():
        fits = (sized(build(), **setup) for setup in SETUPS.values())
        overlap_normal, weights_normal, torch_normal, plain, *ours = medians(
            floors.overlap_normal, floors.weights_normal, floors.torch_normal, plain_loop, *fits
        )
        cells["plain loop"].append(f"{plain * 1e9:,.0f}")
        for (name, setup), seconds in zip(SETUPS.items(), ours, strict=True):
            floor = overlap_normals * (torch_normal if "backend" in setup else overlap_normal)
            floor = weights_normals * weights_normal if "engine" in setup else floor
            speed_up = f"{plain / seconds:.{0 if plain > 30 * seconds else 1}f}"
            cells[name].append(f"**{speed_up}×** {seconds * 1e9:,.0f} ({floor * 1e9:,.0f})")

    print("Speed-up, then ns for one example and replica, then (ns for its normals alone)\n")
    for name, row in {"": list(JOBS), "-" * 30: ["-" * 24] * len(JOBS), **cells}.items():
        print(f"| {name:30} | {' | '.join(f'{cell:24}' for cell in row)} |")
    rules = (to.PerceptronRule(0.2), OwnPerceptronRule(0.2))
    built_in, own = medians(*(sized(perceptron(rule=rule), replicas=16) for rule in rules))
    print(
        f"\nA user's copy of PerceptronRule takes {own / built_in:.2f} times the built-in's time."
    )


if __name__ == "__main__":
    main()
