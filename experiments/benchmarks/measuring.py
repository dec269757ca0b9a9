"""The CPU time of measuring 201 points of 16 replicas, where errors have no closed form."""

import time
from typing import Any

import torch
from torch import nn

import torchonline as to

N, REPLICAS, POINTS = 1000, 16, 201


def winner(fields: torch.Tensor) -> torch.Tensor:
    return (fields == fields.amax(-1, keepdim=True)).to(fields.dtype)


def class_error(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return output.argmax(-1) != target.argmax(-1)


def measured(units: int, ours: Any, theirs: Any, cosine: float, errors: Any, points: int) -> Any:
    """A short fit near the teacher, whose time is nearly all for measuring, and that time."""
    teacher = to.Teacher(N, units, orthonormal=True, **theirs)
    student = to.Student(N, units, **ours).initialize(teacher, R_J=cosine, Q=1.0)
    options = {"replicas": REPLICAS, "theory": None, "progress": False, "seed": 0}
    trainer = to.Trainer(student, teacher, to.GradientRule(0.1), errors=errors, **options)
    began = time.process_time()
    return trainer.fit(0.5, times=points).simulation, time.process_time() - began


def main() -> None:
    softmax, linear = {"head": nn.Softmax(-1)}, {"activation": "linear"}
    classes = {"class_error": class_error}
    jobs = {
        "`eps_g` of an erf unit with a bias": (1, {"head": to.Bias(0.0, "erf")}, {}, 0.5, None),
        "`eps_g` of a softmax of 4": (4, softmax, softmax, 0.5, None),
        "`eps_g` of a softmax of 3 against labels": (3, softmax, {"head": winner}, 0.5, None),
        "a large class error of 3 logits": (3, linear, linear, 0.9, classes),
        "a small one": (3, linear, linear, 1 - 3e-6, classes),
    }
    print("| error | its last value | largest stated share | CPU s |\n|---|---|---|---|")
    for label, job in jobs.items():
        measured(*job, points=1)  # compiles
        found, seconds = measured(*job, points=POINTS)
        name = "class_error" if job[-1] else "eps_g"
        last, share = found[name][:, -1].mean(), (found[f"{name}_error"] / found[name]).max()
        print(f"| {label} | {last:.2g} | {share:.1g} | {seconds:.1f} |", flush=True)
