"""What `Data` and `TrainingSet` take, and what they refuse."""

import copy
import re

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from problems import fit, single

import torchonline as to

X = np.random.default_rng(0).integers(0, 17, (12, 4))
Y = np.where(X[:, 0] > X[:, 1], 1, -1)
CLASSES = X[:, :3].argmax(1)
RULE = to.Hebbian(1.0)


def test_data_as_people_hold_it_gives_the_result_of_a_clean_tensor(tmp_path):
    def mapped(array):
        np.save(path := tmp_path / f"{array.ndim}-{len(array)}.npy", array.astype(np.float32))
        return np.load(path, mmap_mode="r")

    def as_table(array):
        kind = pd.DataFrame if array.ndim == 2 else pd.Series
        return kind(array, index=range(50, 50 - len(array), -1))

    def run(form):
        data = to.Data(form(X[:8]), form(Y[:8]), test=[form(X[8:]), form(Y[8:])])
        return fit((copy.deepcopy(student), data), RULE, 2, 3, backend="torch").simulation

    student = to.Student(4)
    clean = run(lambda x: torch.tensor(x, dtype=torch.float64))
    for form in (
        *(mapped, as_table, xr.DataArray, np.ndarray.tolist, np.ma.masked_invalid),
        lambda x: as_table(x).convert_dtypes(),
        lambda x: x.astype(np.uint8 if x.ndim == 2 else ">f4"),
        lambda x: x[::-1].astype(float)[::-1],
        lambda x: list(torch.tensor(x).bfloat16().requires_grad_()),
    ):
        assert run(form).identical(clean)


def test_data_is_a_copy():
    x = torch.ones(3, 4)
    data = to.Data(x)
    x.zero_()
    assert data.x.all() and repr(data) == "Data(x=[3, 4], order='random')"


FRAME = pd.DataFrame(X, columns=list("abcd"))
REFUSED = {
    "x has 12 rows, but y has 11": lambda: to.Data(X, Y[1:]),
    "test's x has 12 rows, but test's y has 3": lambda: to.Data(X, Y, test=(X, Y[:3])),
    "test's x has 3 columns, but x has 4": lambda: to.Data(X, test=X[:, 1:]),
    "test's y has 4 columns, but y has 1": lambda: to.Data(X, Y, test=(X, X)),
    "columns of x in another order": lambda: to.Data(FRAME, test=FRAME[list("badc")]),
    "columns of x only in part": lambda: to.Data(FRAME, test=FRAME.set_axis(list("acde"), axis=1)),
    "pass them apart": lambda: to.Data((X, Y)),
    "activation='linear'": lambda: to.Trainer(to.Student(4), to.Data(X, Y / 2), RULE),
    r"pass test=\(x, y\)": lambda: to.Data(X, Y, test=X),
    "test has labels, but Data has no y": lambda: to.Data(X, test=(X, Y)),
    "y holds 12 NaN": lambda: to.Data(X, Y * np.nan),
    "x must have no masked entries": lambda: to.Data(np.ma.masked_less(X, 5)),
    "none missing": lambda: to.Data(FRAME.convert_dtypes().where(FRAME > 4)),
    "real numbers": lambda: to.Data((1j * X).tolist()),
    "get_dummies": lambda: to.Data(X, ["cat", "dog"] * 6),
    "x is empty": lambda: to.Data([]),
    "test's x is empty": lambda: to.Data(X, test=X[:0]),
    r"x.reshape\(len\(x\), -1\)": lambda: to.Data(X.reshape(12, 2, 2)),
    "same length": lambda: to.Data([[1, 2], [3]]),
    "sparse": lambda: to.Data(torch.eye(3).to_sparse()),
    "Did you mean 'shuffled'": lambda: to.Data(X, order="shuffle"),
    "at least 1": lambda: to.TrainingSet(0),
    "whole number": lambda: to.TrainingSet(2.5),
    "limit of 100,000,000": lambda: to.TrainingSet(10**8 + 1),
    "pass it as teacher": lambda: to.Trainer(*single(4), RULE, inputs=to.Data(X, Y)),
    "Data without y": lambda: to.Trainer(to.Student(4), to.Data(X), RULE),
    "own inputs": lambda: to.Trainer(to.Student(4), to.Data(X, Y), RULE, inputs=X),
    "in_features=5": lambda: to.Trainer(to.Student(5), to.Data(X, Y), RULE),
    "student's dtype": lambda: to.Trainer(to.Student(4), to.Data(X * 1e50, Y), RULE),
    "oracle": lambda: to.Trainer(to.Student(4), to.Data(X, Y), to.OptimalRule()),
    "cannot drift": lambda: on_a_set(to.Teacher(4, drift=0.1)),
    "labels each example once": lambda: on_a_set(Moody(4)),
    r"GaussianInputs\(variances\)": lambda: to.Trainer(*single(4), RULE, inputs=[1, 2, 3, 4]),
}


class Moody(to.Teacher):
    def forward(self, x):
        return super().forward(x + 0.001 * torch.randn_like(x))


def on_a_set(teacher):
    return to.Trainer(to.Student(4), teacher, RULE, inputs=to.TrainingSet(5))


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_with_its_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


@pytest.mark.parametrize(
    ("y", "units", "activation"),
    [
        ((Y + 1) // 2, 1, "sign"),
        (Y > 0, 1, "sign"),
        ((Y > 0).astype(np.uint8), 1, "sign"),
        (CLASSES, 1, "sign"),
        (CLASSES, 3, "sign"),
        (CLASSES + 1, 3, "linear"),
        (pd.Series(CLASSES, index=range(20, 32)), 3, "linear"),
    ],
)
def test_class_numbers_are_refused_with_a_line_that_converts_them(y, units, activation):
    student = to.Student(4, units, activation=activation)
    with pytest.raises(ValueError, match="never class numbers") as refusal:
        to.Trainer(student, to.Data(X, y), RULE)
    line = re.findall(r"pass (.*?)(?:, or give|\.$|;)", str(refusal.value))[-1]
    converted = np.asarray(eval(line, {"torch": torch, "numpy": np, "y": y}))
    to.Trainer(student, to.Data(X, converted), RULE)
    assert (converted.argmax(1) == CLASSES).all() if units > 1 else len(set(converted)) == 2


def test_a_bare_array_that_looks_like_a_covariance_gets_a_hint():
    with pytest.warns(UserWarning, match=r"GaussianInputs\(array\)"):
        to.Trainer(*single(4), RULE, inputs=np.cov(X.T))
    to.Trainer(*single(4), RULE, inputs=to.Data(np.cov(X.T)))
    to.Trainer(*single(4), RULE, inputs=X[:4])
