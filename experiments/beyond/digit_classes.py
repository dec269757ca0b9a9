"""A softmax classifier on the ten classes of the digits, with held-out images.

`digits.py` names the source of the images.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.beyond import digits
from experiments.figure import Figure, main

EPOCHS = np.geomspace(1 / 64, 1024, 17)


def log_loss(output: Tensor, target: Tensor) -> Tensor:
    return -(target * output.log_softmax(-1)).sum(-1)


def class_error(output: Tensor, target: Tensor) -> Tensor:
    return output.argmax(-1) != target.argmax(-1)


def train(epochs: np.ndarray, device: Any = "cpu", **options: Any) -> to.Result:
    (x, test_x), classes = digits.load()
    y, test_y = (torch.nn.functional.one_hot(torch.as_tensor(part), 10) for part in classes)
    data = to.Data(x, y, test=(test_x, test_y), order="shuffled")
    student = to.Student(x.shape[1], 10, activation="linear", device=device).initialize(data, Q=0)
    rule, times = to.GradientRule(2.0, loss=log_loss), epochs * len(x) / x.shape[1]
    errors = {"class_error": class_error, "log_loss": log_loss}
    return to.Trainer(student, data, rule, errors=errors, **options).fit(times[-1], times=times)


def draw(figure: Figure) -> None:
    found = train(EPOCHS, figure.device, replicas=16, log_dir=figure.folder / "run").simulation
    panels = figure.panels(("epochs", "class error"), ("epochs", "log loss"), xscale="log")
    for panel, name in zip(panels, ("class_error", "log_loss"), strict=True):
        panel.simulation("training images", EPOCHS, found[f"{name}_train"].T)
        panel.simulation("held-out images", EPOCHS, found[f"{name}_test"].T)
    panels[1].ax.set(yscale="log")


if __name__ == "__main__":
    main(draw)
