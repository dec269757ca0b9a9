"""Gradient descent, node perturbation and weight perturbation, each at its best learning rate.

After Werfel, Xie and Seung. With small perturbations, an example multiplies the mean error of a
linear student by 1 − (2r − r²)/c, where r = ηc/N and c is the rule's cost.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main

N, M, PERTURBATION_VAR, REPLICAS = 20, 5, 1e-8, 128
RULES: dict[str, tuple[int, Callable[[float], to.Rule | to.WeightRule]]] = {
    "gradient": (N + 2, to.GradientRule),
    "node": ((M + 2) * (N + 2), partial(to.SNP, perturbation_var=PERTURBATION_VAR)),
    "weight": (
        (M * N + 2) * (N + 2),
        partial(to.WeightPerturbation, perturbation_var=PERTURBATION_VAR),
    ),
}
RELATIVE_RATES = (0.25, 0.6, 1.0, 1.4, 1.75)


def relative_error(
    figure: Figure, name: str, relative_rate: float, examples: np.ndarray
) -> np.ndarray:
    """ε_g over its starting value, `[point, replica]`."""
    cost, make_rule = RULES[name]
    teacher = to.Teacher(N, M, activation="linear", device=figure.device)
    student = to.Student(N, M, activation="linear", device=figure.device)
    rule = make_rule(relative_rate * N / cost)
    folder = figure.folder / f"{name},rate={relative_rate},examples={examples[-1]}"
    # N is small, so the exact mean takes the place of the theory for N → ∞.
    trainer = to.Trainer(student, teacher, rule, replicas=REPLICAS, theory=None, log_dir=folder)
    error = trainer.fit(examples[-1] / N, times=np.append(0, examples) / N).simulation.eps_g
    return (error / error.isel(t=0)).transpose("t", "replica").values[1:]


def draw(figure: Figure) -> None:
    course, optimum = figure.panels(
        ("examples", r"$\epsilon_g / \epsilon_g(0)$ at $\eta = N/c$"),
        (r"learning rate $\eta c/N$", r"$\epsilon_g / \epsilon_g(0)$ after $c$ examples"),
    )
    course.ax.set(xscale="log", yscale="log", ylim=(3e-3, 1.3))
    for name, (cost, _) in RULES.items():
        label = f"{name}, $c$ = {cost}"
        examples = np.geomspace(1, 4 * cost, 200)
        course.theory(label, examples, (1 - 1 / cost) ** examples)
        examples = np.unique(np.geomspace(cost / 10, 4 * cost, 12).round().astype(int))
        course.simulation(label, examples, relative_error(figure, name, 1.0, examples))

        rates = np.linspace(0, 2, 101)
        optimum.theory(name, rates, (1 - (2 * rates - rates**2) / cost) ** cost)
        measured = [relative_error(figure, name, r, np.array([cost]))[-1] for r in RELATIVE_RATES]
        optimum.simulation(name, RELATIVE_RATES, measured)


if __name__ == "__main__":
    main(draw)
