"""With the best schedule for each, SNP falls faster at first and DNP ends lower."""

import sys
from pathlib import Path
from typing import Any

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main
from experiments.hara.linear import PERTURBATION_VAR, N

T_MAX, OUTPUT_COUNTS = 800, (3, 8)
RULES = {"SNP": to.SNP(1, PERTURBATION_VAR), "DNP": to.DNP(1, PERTURBATION_VAR, gamma=1)}


def with_best_schedule(
    rule: to.Rule, units: int, t_max: float, device: Any = None, **options: Any
) -> to.Result:
    shape = {"activation": "linear", "device": device}
    teacher = to.Teacher(N, units, orthonormal=True, **shape)
    student = to.Student(N, units, **shape).initialize(teacher)
    best = to.theory.optimal_schedule(student, teacher, rule, t_max, max_factor=1)
    return to.Trainer(student, teacher, best, **options).fit(t_max)


def draw(figure: Figure) -> None:
    panels = figure.panels(*[(TIME, ERROR)] * len(OUTPUT_COUNTS), yscale="log")
    for units, panel in zip(OUTPUT_COUNTS, panels, strict=True):
        panel.ax.set_title(f"$M$ = {units}")
        for name, rule in RULES.items():
            result = with_best_schedule(rule, units, T_MAX, figure.device, replicas=8)
            panel.curve(f"{name}, best schedule", result)


if __name__ == "__main__":
    main(draw)
