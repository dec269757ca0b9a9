"""`scan` gives each point's own answer, on every executor, and names what it cannot join."""

import io
import multiprocessing
import os
import random
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import torchonline as to
from torchonline._support import messages

NOISE_VAR = 0.5


def linear(units=1):
    shape = {"activation": "linear"}
    return to.Student(50, units, **shape), to.Teacher(50, units, noise_var=NOISE_VAR, **shape)


def steady(eta, units=1):
    return to.theory.fixed_point(*linear(units), to.GradientRule(eta))


def test_a_linear_units_steady_error_is_its_closed_form_on_every_executor():
    def steady_error(eta):
        return steady(eta).eps_g

    grid = {"eta": [0.5, 1.5, 2.5]}
    found = to.scan(steady_error, grid)
    eta = found.eta[:2]
    np.testing.assert_allclose(found.value[:2], eta * NOISE_VAR / (2 * (2 - eta)), rtol=1e-8)
    assert np.isnan(found.value[2]) and found.failure.values.tolist()[:2] == ["", ""]
    assert found.failure[2].item().startswith("NoTheory: No fixed point can be given")
    for pool in ThreadPoolExecutor(3), ProcessPoolExecutor(1, multiprocessing.get_context("fork")):
        with pool:
            assert to.scan(steady_error, grid, executor=pool).identical(found)


def test_each_point_is_seeded_and_the_callers_generators_stay():
    def draw(shift=0):
        return torch.rand(()).item() + np.random.rand() + random.random() + shift

    before = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        found = to.scan(draw, {"shift": range(6)}, seed=7, executor=pool)
    assert torch.equal(torch.get_rng_state(), before)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(7)
    np.testing.assert_array_equal(found.value, draw() + np.arange(6))


def test_fixed_points_of_any_size_keep_their_attributes_and_can_be_saved(tmp_path):
    found = to.scan(steady, {"eta": [1.0, 3.0], "units": [2, 1]})
    torch.manual_seed(0)
    alone = steady(1.0, 1)
    point = found.sel(eta=1.0, units=1)
    assert point.eps_g == alone.eps_g and point.error_estimate == alone.error_estimate
    assert point.Q_matrix.isnull().values.tolist() == [[False, True], [True, True]]
    np.testing.assert_array_equal(point.eigenvalues.dropna("mode"), alone.eigenvalues)
    np.testing.assert_array_equal(found.stable, [[1, 1], [np.nan, np.nan]])
    assert found.time.values.tolist() == [["t", "t"], ["", ""]]
    found.to_netcdf(tmp_path / "scan.nc")
    assert xr.load_dataset(tmp_path / "scan.nc").identical(found)


LABELS = st.lists(st.integers(0, 5), min_size=1, max_size=4, unique=True)


@given(st.lists(st.tuples(LABELS, LABELS, st.booleans()), min_size=1, max_size=4))
def test_datasets_line_up_as_in_xarrays_outer_join(shapes):
    def answer(k):
        times, names, is_turned = shapes[k]
        data = np.random.default_rng(k).random((len(times), len(names)))
        labels = {"t": times, "name": list(map(str, names)), "lowest": k}
        dataset = xr.Dataset({"x": (("t", "name"), data)}, labels)
        return dataset.transpose() if is_turned else dataset

    found = to.scan(answer, {"k": range(len(shapes))})
    expected = xr.concat([answer(k).x for k in range(len(shapes))], "k", join="outer", coords="all")
    assert found.lowest.values.tolist() == list(range(len(shapes)))
    found, expected = (
        x.sortby(["t", "name"]).transpose("k", "t", "name") for x in (found.x, expected)
    )
    np.testing.assert_array_equal(found, expected)


def test_numbers_come_in_any_form_and_names_give_way_to_keys():
    forms = [2, True, np.float32(0.5), torch.tensor(3.0), np.array(4), xr.DataArray(5.0)]
    found = to.scan(lambda value, failure: forms[value], {"value": range(6), "failure": ["a"]})
    assert found.value_.values.ravel().tolist() == [2, 1, 0.5, 3, 4, 5]
    assert (found.failure_ == "").all()


def test_a_point_that_raises_or_diverges_does_not_lose_the_others():
    with pytest.warns(RuntimeWarning, match="1 of 3 points failed") as caught:
        found = to.scan(lambda x: 1 / x, {"x": [1, 0, 2]})
    np.testing.assert_array_equal(found.value, [1, np.nan, 0.5])
    assert len(caught) == 1 and found.failure[1].item().startswith("ZeroDivisionError")

    def curve(eta):
        return to.theory.solve(*linear(), to.GradientRule(eta), [1, 50])

    with pytest.warns(to.DivergenceWarning, match="1 of 2 points diverged") as caught:
        found = to.scan(curve, {"eta": [1, 5]})
    assert found.eps_g.count("t").values.tolist() == [2, 1]
    assert len(caught) == 1 and "diverges at" in found.failure[1].item()


def test_a_scan_without_any_number_says_why():
    def refuse(x):
        raise to.theory.NoTheory("none here") if x else KeyError("a slip")

    with pytest.warns(UserWarning, match="No point of the scan has a theory.*none here"):
        assert to.scan(refuse, {"x": [1, 2]}).value.isnull().all()
    with pytest.raises(RuntimeError, match=r"(?s)Every point of the scan.*a slip.*Traceback"):
        to.scan(refuse, {"x": [1, 0]})


def over(*dimensions, data=1.0, **labels):
    return xr.Dataset({"a": (dimensions, np.full([2] * len(dimensions), data))}, labels)


@pytest.mark.parametrize(
    ("first", "second", "error", "words"),
    [
        (1.0, None, TypeError, "at k=1 it returned the NoneType None"),
        (1.0, "0.5", TypeError, "the str '0.5'"),
        (1.0, (1, [2]), TypeError, "the tuple"),
        (1.0, {"a": 1}, TypeError, "the dict"),
        (1.0, np.zeros(1000), TypeError, "the ndarray"),
        (over(), over(data=None), TypeError, "a holds neither numbers nor text"),
        (over("t"), over("t", t=[1, 1]), TypeError, "t has a label twice"),
        (1.0, over(), ValueError, "it is a number at k=0, but a Dataset at k=1"),
        (over("t"), over("u"), ValueError, r"a is numeric over \(t\) at k=0, but .*\(u\) at k=1"),
        (over(), over(data="x"), ValueError, "a is numeric and scalar at k=0, but text"),
        (over("t"), over("t", t=["x", "y"]), ValueError, "t is a dimension of numbers at k=0"),
        (over("t"), xr.Dataset({"t": 1}), ValueError, "t is a dimension of numbers at k=0"),
    ],
)
def test_an_answer_that_cannot_be_used_gets_one_short_message(first, second, error, words):
    with pytest.raises(error, match=words) as caught:
        to.scan(lambda k: [first, second][k], {"k": [0, 1]})
    assert len(str(caught.value)) < 160 and caught.value.result.failure[0] == ""


def test_bad_arguments_raise_before_any_work():
    with pytest.raises(TypeError, match="unexpected keyword argument 'etta'"):
        to.scan(steady, {"etta": [1]})
    with pytest.raises(TypeError, match="function must be a function that returns a number"):
        to.scan(1.0, {"eta": [1]})


def test_ctrl_c_ends_a_long_point_and_keeps_the_finished_ones():
    def slow(x):
        if x == 2:
            os.kill(os.getpid(), signal.SIGINT)
            for _ in range(6000):
                time.sleep(0.01)
        return x

    with pytest.raises(KeyboardInterrupt) as caught:
        to.scan(slow, {"x": [1, 2, 3]})
    np.testing.assert_array_equal(caught.value.result.value, [1, np.nan, np.nan])
    assert "interrupted" in caught.value.result.failure[2].item()


def test_one_progress_bar_counts_the_points(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(messages, "_PATIENCE", 0)
    to.scan(steady, {"eta": [0.5, 1]})
    assert screen.getvalue().count("\n") == 1 and "2/2" in screen.getvalue()
    assert {line.count("point") for line in screen.getvalue().split("\r") if line} == {1}


@pytest.mark.parametrize("shared", ["Student", "Teacher"])
def test_points_cannot_train_one_student_or_move_one_teacher(shared):
    def modules():
        return {"Student": to.Student(20), "Teacher": to.Teacher(20, drift=0.1)}

    def length(eta, outside):
        pair = (modules() | outside).values()
        trainer = to.Trainer(*pair, to.Hebbian(eta), backend="torch", theory=None)
        trainer.fit(0.1, times=1)
        return trainer.fit(0.2, times=1).simulation.Q[0, -1]

    found = to.scan(lambda eta: length(eta, {}), {"eta": [1, 2]}).value
    torch.manual_seed(0)
    assert found.sel(eta=2) == length(2, {})
    outside = {shared: modules()[shared]}
    with pytest.raises(ValueError, match=f"Make the {shared} inside function"):
        to.scan(lambda eta: length(eta, outside), {"eta": [1, 2]})


@pytest.mark.parametrize("orthonormal", [False, True])
def test_a_teacher_drawn_with_the_points_own_seed_gets_a_warning(orthonormal):
    def cosine(eta, place=lambda student: student):
        return to.theory.solve(place(to.Student(50)), teacher, to.Hebbian(eta), [0]).R_J[0]

    def build(starts):
        options = {"starts": starts, "backend": "torch", "theory": None}
        return to.Trainer(to.Student(50), teacher, to.Hebbian(1.0), **options)

    torch.manual_seed(0)
    teacher = to.Teacher(50, orthonormal=orthonormal)
    with pytest.warns(UserWarning, match="right after the same seed"):
        assert to.scan(cosine, {"eta": [1]}).value.item() == pytest.approx(1)
    with pytest.warns(UserWarning, match="right after the same seed"):
        to.sweep(build, {"starts": ["shared"]}, t_max=0.1, times=1)
    # There is none where the student is placed anew, or is put there on purpose.
    to.sweep(build, {"starts": ["random"]}, t_max=0.1, times=1)
    to.scan(cosine, {"eta": [1], "place": [lambda x: x.initialize(teacher)]})
    to.scan(cosine, {"eta": [1], "place": [lambda x: x.initialize(teacher, R_J=1)]}, seed=1)
