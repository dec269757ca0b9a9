"""Two students go on without their teacher, each learning from the other, and still improve.

After Hara and Okada's mutual learning.
"""

import sys
from pathlib import Path
from typing import Any

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, SWITCH, PAIR = 2000, 1, ["a", "b"]
# The activation, the rule with the teacher, the rule between the students, and the end.
MODELS = {
    "linear": ("linear", to.GradientRule(0.5), to.GradientRule, (0.1, 0.5), 20),
    "sign": ("sign", to.PerceptronRule(1.0), to.PerceptronRule, (0.1, 1.0), 40),
}


def learn(model: str, eta: float, device: Any = None, **options: Any) -> to.Result:
    activation, first_rule, mutual_rule, _, t_max = MODELS[model]
    shape = {"activation": activation, "device": device}
    teacher = to.Teacher(N, orthonormal=True, **shape)
    students = {name: to.Student(N, **shape).initialize(teacher) for name in PAIR}
    trainer = to.Trainer(students, teacher, first_rule, vote=PAIR, starts="random", **options)
    trainer.fit(SWITCH, times=11)
    return trainer.fit(t_max, rule=mutual_rule(eta), learns_from={"a": "b", "b": "a"})


def draw(figure: Figure) -> None:
    panels = figure.panels((TIME, ERROR), (TIME, ERROR))
    for panel, (model, (*_, etas, t_max)) in zip(panels, MODELS.items(), strict=True):
        panel.ax.set_title(f"{model} units")
        for eta in etas:
            log_dir = figure.folder / f"{model}-{eta}"
            result = learn(model, eta, figure.device, replicas=16, log_dir=log_dir)
            panel.curve(rf"$\eta$ = {eta:g}", result, learner="a")
        at_switch = result.theory.eps_mean.sel(t=SWITCH)
        panel.guide("their mean weights when the teacher left", [SWITCH, t_max], at_switch)


if __name__ == "__main__":
    main(draw)
