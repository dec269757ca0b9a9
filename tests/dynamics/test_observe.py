"""Users' functions of the overlaps: their values, and what is refused."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

from torchonline.dynamics.observables import (
    OrderParameters,
    check_observables,
    observable_answers,
    observed,
    stale_reads,
)


def overlaps(*batch, units=2, readout=2):
    """T has no leading axes, and is broadcast."""
    rows, truth = torch.randn(*batch, units, 9).double(), torch.randn(3, 9).double()
    return OrderParameters(
        rows @ truth.T, rows @ rows.mT, truth @ truth.T, torch.randn(*batch, readout).double()
    )


def first(o):
    return o.R[..., 0, 0]


GOOD = {
    "first": first,
    "best ε": lambda o: o.R.abs().amax((-2, -1)),
    "inside": lambda o: (o.R * torch.linalg.solve(o.T, o.R.mT).mT).sum((-2, -1)),
    "escaped": lambda o: first(o) > 0.5,
    "angle": lambda o: torch.atan2(o.R.sum((-2, -1)), o.Q.sum((-2, -1))),
    "power": lambda o: (o.Q.abs() ** 1.37).sum((-2, -1)),
    "gate": lambda o: o.readout.sigmoid().mean(-1),
    "undefined at times": lambda o: first(o).log(),
}


def test_values_are_those_of_numpy():
    o = overlaps(5, 4)
    values, R, T = observed(check_observables(GOOD, overlaps()), o), o.R.numpy(), o.T.numpy()
    assert list(values) == list(GOOD)
    assert {(v.shape, str(v.dtype)) for v in values.values()} == {((5, 4), "float64")}
    assert np.array_equal(values["best ε"], abs(R).max((-2, -1)))
    assert np.array_equal(values["escaped"], R[..., 0, 0] > 0.5)
    assert np.allclose(values["inside"], np.einsum("...in,nm,...im", R, np.linalg.inv(T), R))


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_no_bit_depends_on_where_the_chunks_end(chunk):
    o = overlaps(101)
    cuts = [slice(start, start + chunk) for start in range(0, 101, chunk)]
    parts = [
        observed(GOOD, OrderParameters(o.R[cut], o.Q[cut], o.T, o.readout[cut])) for cut in cuts
    ]
    for name, whole in observed(GOOD, o).items():
        assert np.array_equal(np.concatenate([p[name] for p in parts]), whole, equal_nan=True), name


def test_only_a_diverged_or_singular_replica_gives_nan():
    o = overlaps(6)
    o.R[1, 1, 1], o.Q[4] = torch.nan, 0
    functions = {"escaped": GOOD["escaped"], "inverse": lambda o: o.Q.inverse()[..., 0, 0]}
    values = observed(check_observables(functions, overlaps()), o)
    assert np.flatnonzero(np.isnan(values["escaped"])).tolist() == [1]
    assert np.flatnonzero(np.isnan(values["inverse"])).tolist() == [1, 4]
    assert values["inverse"][5] == pytest.approx(np.linalg.inv(o.Q[5].numpy())[0, 0])


def counting():
    count = itertools.count()
    return lambda o: first(o) + next(count)


def remembering():
    seen = []
    return lambda o: seen.append(1) or first(o)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda o: first(o) + torch.randn(()), "draws random numbers itself, with torch.randn"),
        (lambda o: first(o) + random.random(), "draws random numbers itself, from random"),
        (lambda o: first(o) + np.random.rand(), "draws random numbers itself, from np.random"),
        (counting(), "not pure: it changes count"),
        (remembering(), "not pure: it changes seen"),
        (lambda o: first(o).mul_(2), r"writes into o\.R in place"),
        (lambda o: first(o) if first(o).max() > 0 else -first(o), "in a Python `if`"),
        (lambda o: math.exp(first(o).sum()), "Python or NumPy value"),
        (lambda o: np.exp(first(o)), "Python or NumPy value"),
        (lambda o: o.R.max(), "mixes the batch"),
        (lambda o: first(o) / o.Q.mean(), "mixes the batch"),
        (lambda o: first(o).cumsum(0), "mixes the batch"),
        (lambda o: first(o) - o.R[0, 0, 0], "mixes the batch"),
        (lambda o: first(o) / len(o.R), "mixes the batch"),
        (lambda o: o.R[0, 0], r"must return a tensor .* got \[3\]"),
        (lambda o: o.R[..., 0], r"must return a tensor .* got \[37, 2\]"),
        (lambda o: 1.0, "must return a tensor .* got float"),
        (lambda o: first(o) * 1j, "complex"),
        (lambda o: o.R[..., 5, 0], r"o\.R has the shape \[37, 2, 3\]\. IndexError"),
        (lambda o: o.eps_g, "AttributeError"),
        (lambda o: o.readout.sum(-1), "a student has no readout"),
    ],
)
def test_a_function_that_would_give_a_wrong_curve_is_refused(function, cause):
    with pytest.raises(ValueError, match=rf"observe\['m'\].*{cause}"):
        check_observables({"good": first, "m": function}, overlaps(readout=0))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["eps_g", "eps_vote", "t", "replica", "learner", "rule_state_0"], "variable or dimension"),
        (["eps_g_theory", "good_theory"], "to_dataframe"),
        (["", " m"], "empty, or start or end"),
        (["R/Q", "a\nb", "a\0", "\ud800", ".", "_nc4_x"], "netCDF"),
        (["ε" * 101], "longer than 200 bytes"),
    ],
)
def test_a_name_that_a_result_cannot_hold_is_refused(names, cause):
    for name in names:
        with pytest.raises(ValueError, match=f"cannot use the name .*{cause}"):
            check_observables({"good": first, name: first}, overlaps())


@pytest.mark.parametrize("observe", [first, [first], {"m": 1.0}, {0: first}])
def test_anything_but_a_dict_of_named_functions_is_refused(observe):
    with pytest.raises(TypeError, match="observe must"):
        check_observables(observe, overlaps())


def test_marks_tell_functions_apart_whatever_the_start():
    def marks(threshold):
        observe = {"m": lambda o: first(o) + (first(o) > threshold)}
        answers, (recording,) = observable_answers(observe, overlaps())
        return answers, recording.own_numbers

    assert torch.equal(marks(0.1)[0], marks(0.1)[0]) and marks(0.1)[1] == marks(0.1)[1]
    assert not torch.equal(marks(0.1)[0], marks(0.5)[0])
    assert marks(100.0)[1] != marks(200.0)[1]  # which no made-up overlap reaches


def test_a_read_of_the_students_own_tensors_is_found():
    tensors = {"weight": torch.ones(2, 9), "readout": torch.ones(2)}
    readout, copy = tensors["readout"], tensors["readout"].clone()
    assert stale_reads({"m": lambda o: first(o) * readout[0]}, overlaps(), tensors) == "readout"
    assert stale_reads({"m": lambda o: first(o) * copy[0]}, overlaps(), tensors) is None
