"""A teacher of two fields, whose second direction is learnt only after the first.

After Abbe, Boix-Adserà and Misiakiewicz, "The Merged-Staircase Property: A Necessary and Nearly
Sufficient Condition for SGD Learning of Sparse Functions on Two-Layer Neural Networks".
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, ETA, T_MAX = 4000, 0.05, 160


def staircase(field: Tensor) -> Tensor:
    return field[..., :1] + field[..., :1] * field[..., 1:]


def product(field: Tensor) -> Tensor:
    """The staircase without its first step."""
    return field[..., :1] * field[..., 1:]


def modules(head: Any, device: Any = "cpu") -> tuple[to.Student, to.Teacher]:
    teacher = to.Teacher(N, 2, head=head, orthonormal=True, device=device)
    return to.Student(N, 2, head=head, device=device).initialize(teacher, Q=1e-4), teacher


def train(head: Any, device: Any = "cpu", times: Any = 81, **options: Any) -> to.Result:
    trainer = to.Trainer(*modules(head, device), to.GradientRule(ETA), **options)
    return trainer.fit(T_MAX, times=times)


def draw(figure: Figure) -> None:
    overlaps, errors = figure.panels((TIME, "overlap $R_{ii}$"), (TIME, ERROR), xscale="log")
    times = T_MAX * torch.logspace(-2.5, 0, 41, dtype=torch.float64).numpy()
    for label, head in {"$u_1 + u_1 u_2$": staircase, "$u_1 u_2$": product}.items():
        folder = figure.folder / head.__name__
        result = train(head, figure.device, times, replicas=16, log_dir=folder)
        errors.curve(label, result)
        for unit, name in enumerate(["first", "second"] if head is staircase else []):
            overlaps.curve(f"{name} direction", result, "R_matrix", unit=unit, teacher_unit=unit)


if __name__ == "__main__":
    main(draw)
