"""Times that the library makes are the decimals that they show, and stored ones are kept."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import fit, single, trainer_for

import torchonline as to
from torchonline.training.config import check_times

HALF_DONE = Path(__file__).parents[1] / "fixtures" / "sweep-v1-half-done"


def times_of(now, t_max, count):
    return check_times(now, t_max, count, size=1, recorded_now=False).points.tolist()


def test_every_time_can_be_selected_and_two_fits_share_theirs():
    short, long = (fit(single(), to.Hebbian(1.0), t, 201, theory="auto") for t in (10, 30))
    decimals = [float(f"{5 * i}e-2") for i in range(201)]
    assert short.simulation.sel(t=decimals).sizes["t"] == short.theory.sel(t=decimals).t.size == 201
    assert (short.simulation.eps_g - long.simulation.eps_g).sizes["t"] == 67


def test_a_later_fit_has_decimals_too_and_given_times_stay():
    trainer = trainer_for(single(), theory=None)
    trainer.fit(0.7, times=[0.1 * 3, 0.7])
    times = trainer.fit(1.3, times=7).simulation.t.values.tolist()
    assert times == [0.30000000000000004, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.3]


@pytest.mark.parametrize(
    ("now", "t_max", "expected"),
    [
        (0, 0.1 * 3, [0, 0.1, 0.2, 0.1 * 3]),
        (0, 10 / 3, [i / 3 for i in range(11)]),
        (0, 7e-30, [float(f"{i}e-30") for i in range(8)]),
        (1e9 + 0.1, 1e9 + 0.7, [float(f"1000000000.{i}") for i in range(1, 8)]),
        (0, np.pi, [0, np.pi / 2, np.pi]),
        (0, 2, [2]),
    ],
)
def test_awkward_ends(now, t_max, expected):
    assert times_of(now, t_max, len(expected)) == expected


def build(eta, **options):
    """What left the fixture, by Ctrl-C at eta = 0.5 and t = 1. Its weights need no generator."""
    teacher, student = to.Teacher(30), to.Student(30)
    teacher.weight.copy_(torch.eye(30)[:1])
    student.weight.data = torch.eye(30)[1:2].clone()
    return to.Trainer(student, teacher, to.Hebbian(eta), seed=7, theory=None, **options)


@pytest.mark.parametrize("outside", [False, True])
def test_a_half_done_sweep_of_the_first_release_keeps_its_times(
    outside, tmp_path, without_pictures
):
    folder = shutil.copytree(HALF_DONE, tmp_path / "s")
    stored = json.loads((folder / "sweep.json").read_text())["times"]
    assert stored != times_of(0, 10, 201)
    given = {"grid": {"eta": [0.2, 0.5, 1.0]}, "t_max": 10, "log_dir": folder, "resume": True}
    with pytest.raises(ValueError, match="times differ"):
        to.sweep(build, times=np.array(stored) * (1 - 1e-10), **given)
    with ThreadPoolExecutor(1) as pool:
        errors = to.sweep(build, executor=pool if outside else None, **given).simulation.eps_g

    assert errors.t.values.tolist() == stored and errors.notnull().all()
    finished = np.load(HALF_DONE / "eta=0.2" / "point.npz")["simulation.eps_g"]
    assert np.array_equal(errors.sel(eta=0.2), finished)
    if not outside:
        begun = torch.load(HALF_DONE / "eta=0.5" / "checkpoint.pt", weights_only=True)
        assert np.array_equal(errors.sel(eta=0.5)[:, :21].T, begun["values"]["eps_g"])


def test_a_half_done_fit_of_the_first_release_keeps_its_times(tmp_path, without_pictures):
    begun = torch.load(shutil.copy(HALF_DONE / "eta=0.5" / "checkpoint.pt", tmp_path))
    errors = build(0.5, log_dir=tmp_path, resume=True).fit(10, times=201).simulation.eps_g
    assert errors.t.values.tolist() == np.linspace(0, 10, 201).tolist() != times_of(0, 10, 201)
    assert np.array_equal(errors[:, :21].T, begun["values"]["eps_g"]) and errors.notnull().all()
