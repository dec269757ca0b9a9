"""The perceptron rule on Gaussian inputs and on handwritten digits, labelled by a random teacher.

The images are the test set of E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten
Digits" (UCI Machine Learning Repository), as scikit-learn ships it.
"""

import sys
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import TIME, Figure, main

RULE, TIMES = to.PerceptronRule(eta=1.0), np.geomspace(0.125, 128, 41)


def centred_digits() -> np.ndarray:
    """1,797 images of 64 pixels, with the mean and the total variance of Gaussian inputs."""
    try:
        from sklearn.datasets import load_digits
    except ModuleNotFoundError:
        raise SystemExit('This script needs scikit-learn: pip install ".[experiments]"') from None
    images = load_digits().data
    images = images - images.mean(0)
    return images / images.std()


def draw(figure: Figure) -> None:
    digits = centred_digits()
    n = digits.shape[1]
    teacher = to.Teacher(n, device=figure.device)
    error, cosine = figure.panels(
        (TIME, "error on the same kind of input"),
        (TIME, "cosine to the teacher $R_J$"),
        xscale="log",
    )
    for name, inputs in (("Gaussian", "gaussian"), ("digits", digits)):
        # A random start would already agree or disagree with the teacher on the digits, which
        # vary in few directions.
        student = to.Student(n, device=figure.device).initialize(teacher, Q=0)
        trainer = to.Trainer(
            student,
            teacher,
            RULE,
            replicas=32,
            inputs=inputs,
            test_size=10_000,
            log_dir=figure.folder / name,
        )
        result = trainer.fit(TIMES[-1], times=TIMES)
        error.curve(name, result, "eps_test")
        cosine.curve(name, result, "R_J")


if __name__ == "__main__":
    main(draw)
