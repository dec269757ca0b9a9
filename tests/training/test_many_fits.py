"""A later fit does not pay for the fits before it, and its result still has them all."""

import copy
import pickle

import numpy as np

import torchonline as to
from torchonline.results import datasets
from torchonline.results.datasets import History


def trainer():
    return to.Trainer(to.Student(20), to.Teacher(20), to.Hebbian(1.0), replicas=2, seed=0)


def test_few_points_and_no_settings_are_copied_until_a_result_is_read(monkeypatch):
    copied, settings, join, deepcopy = [], [], datasets._values_of, copy.deepcopy
    monkeypatch.setattr(
        datasets, "_values_of", lambda x: copied.append(sum(map(len, x))) or join(x)
    )
    monkeypatch.setattr(
        copy, "deepcopy", lambda x, *a: settings.append(type(x) is list) or deepcopy(x, *a)
    )
    learner, fits = trainer(), 40
    for t in range(1, fits + 1):
        result = learner.fit(t, times=[t])
    # Copying theory and simulation just once in each fit would take 40 × 41 points.
    assert sum(copied) < fits * (fits + 1) / 2 and not any(settings)
    for dataset in (result.simulation, result.theory):
        assert dataset.t.values.tolist() == list(range(1, fits + 1))
    assert [fit["t_max"] for fit in result.settings] == list(range(1, fits + 1))


def test_a_result_is_its_own_whenever_it_is_read():
    learner = trainer()
    first, second = learner.fit(1, times=3), learner.fit(2, times=3)
    stored = pickle.dumps(second)
    second.simulation.eps_g.values[:] = -1
    second.settings[0].clear()
    assert (second.simulation.eps_g == -1).all() and b"deferred" not in stored
    third = learner.fit(3, times=3)
    for earlier in (first, pickle.loads(stored)):
        assert third.simulation.sel(t=earlier.simulation.t).identical(earlier.simulation)
        assert third.settings[: len(earlier.settings)] == earlier.settings
    assert len(first.settings) == 1 and first.theory.t[-1] == 1


def test_pieces_of_any_shape_are_padded():
    long = History(np.arange(9.0), {"a": np.ones((9, 1))})
    joined = long + History(np.array([9.0]), {"a": np.full((1, 2), 2.0), "b": np.array([3.0])})
    assert len(joined._pieces) == 2 and joined.ends_at(9.0) and not joined.ends_at(8.0)
    np.testing.assert_equal(joined[8:].values, {"a": [[1, np.nan], [2, 2]], "b": [np.nan, 3]})
    assert list(joined.without("a").values) == ["b"]
