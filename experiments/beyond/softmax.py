"""A softmax classifier on three classes: cross-entropy against the squared loss, by class error."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import TIME, Figure, main

N, CLASSES, ETA, T_MAX = 1000, 3, 1.0, 100


def largest_field(field: Tensor) -> Tensor:
    return nn.functional.one_hot(field.argmax(-1), CLASSES)


def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return -(target * output.log()).sum(-1)


def wrong_class(output: Tensor, target: Tensor) -> Tensor:
    return output.argmax(-1) != target.argmax(-1)


LOSSES = {"cross-entropy": cross_entropy, "squared loss": None}


def train(loss: Any, device: Any = "cpu", times: Any = 51, **options: Any) -> to.Result:
    teacher = to.Teacher(N, CLASSES, head=largest_field, orthonormal=True, device=device)
    student = to.Student(N, CLASSES, head=nn.Softmax(-1), device=device).initialize(teacher)
    rule, errors = to.GradientRule(ETA, loss=loss), {"class_error": wrong_class}
    return to.Trainer(student, teacher, rule, errors=errors, **options).fit(T_MAX, times=times)


def draw(figure: Figure) -> None:
    panel = figure.panel(TIME, "class error", xscale="log", yscale="log")
    times = T_MAX * torch.logspace(-3, 0, 22, dtype=torch.float64).numpy()
    for label, loss in LOSSES.items():
        result = train(loss, figure.device, times, replicas=16, log_dir=figure.folder / label)
        panel.curve(label, result, "class_error")


if __name__ == "__main__":
    main(draw)
