"""The perceptron rule on handwritten digits, beside the theory of Gaussians with their covariance.

A random teacher gives the labels.

The images are the test set of E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten
Digits" (UCI Machine Learning Repository), as scikit-learn ships it.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import TIME, Figure, main

RULE, TIMES = to.PerceptronRule(eta=1.0), np.geomspace(0.125, 4096, 46)
TRAINING_IMAGES = 1200  # of 1,797


def load() -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Training and held-out images of 64 pixels, and the classes of both.

    The training images get the mean and the total variance of white inputs.
    """
    try:
        from sklearn.datasets import load_digits
    except ModuleNotFoundError:
        raise SystemExit('This script needs scikit-learn: pip install ".[experiments]"') from None
    images, classes = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(0).permutation(len(images)), [TRAINING_IMAGES])
    images = images - images[parts[0]].mean(0)
    images /= images[parts[0]].std()
    return [images[part] for part in parts], [classes[part] for part in parts]


def trainer(inputs: Any, teacher: to.Teacher, **options: Any) -> to.Trainer:
    """From zero. A random start would already agree or disagree with the teacher on the digits,
    which vary in few directions."""
    student = to.Student(teacher.in_features, device=teacher.weight.device).initialize(teacher, Q=0)
    # The runs are to be compared with the ODE, although they do not concentrate around it.
    theory = "analytic" if isinstance(inputs, to.GaussianInputs) else "auto"
    return to.Trainer(student, teacher, RULE, inputs=inputs, theory=theory, **options)


def draw(figure: Figure) -> None:
    (digits, held_out), _ = load()
    teacher = to.Teacher(digits.shape[1], device=figure.device)
    kinds = {
        "white": "gaussian",
        "Gaussian, the digits' covariance": to.GaussianInputs(np.cov(digits.T, bias=True)),
        "digits, held out": to.Data(digits, test=held_out),
    }
    errors, ratios = figure.panels(
        (TIME, "error on the same kind of input"), (TIME, "error / theory"), xscale="log"
    )
    errors.ax.set(yscale="log")
    for number, (name, inputs) in enumerate(kinds.items()):
        options = {
            "replicas": 128,
            "test_size": 20_000,
            "log_dir": figure.folder / f"inputs{number}",
        }
        result = trainer(inputs, teacher, **options).fit(TIMES[-1], times=TIMES)
        if result.theory is not None:  # the digits are compared with that of their covariance
            theory = result.theory.eps_g
        for counted, label in (("eps_test", name), ("eps_train", "digits, trained on")):
            if counted in result.simulation:
                errors.curve(label, result, counted)
                ratios.simulation(label, TIMES[::2], (result.simulation[counted] / theory).T[::2])
    ratios.guide("theory", TIMES, 1.0)


if __name__ == "__main__":
    main(draw)
