"""The run's folder: TensorBoard and the picture."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from problems import (
    StopAt,
    ensemble,
    fit,
    read_events,
    read_scalars,
    single,
    snapshot,
    standard_error,
    trainer_for,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

import torchonline as to
from torchonline.results import charts

TAGS = {"eps_g", "R_J", "Q", "R", "l"}


def logged_text(folder):
    values = (value for event in read_events(folder) for value in event.summary.value)
    return [value.tensor.string_val[0].decode() for value in values if value.tag == "settings"]


def test_theory_and_simulation_share_tags_and_steps(tmp_path):
    folder = tmp_path / "mes résultats [1]" / "première"
    result = fit(
        ensemble(), to.PerceptronRule(0.2), 5, 21, replicas=4, theory="auto", log_dir=folder
    )
    assert result.log_dir == folder
    assert {"simulation", "theory", "result.nc", "curves.png"} <= {
        path.name for path in folder.iterdir()
    }
    for name, curves in (
        ("simulation", result.simulation.mean("replica")),
        ("theory", result.theory),
    ):
        reader = EventAccumulator(str(folder / name)).Reload()
        assert {tag for tag in reader.Tags()["scalars"] if "gap" not in tag} == TAGS
        for tag in TAGS:
            assert [point.step for point in reader.Scalars(tag)] == list(range(0, 5001, 250))
            assert np.allclose(
                [point.value for point in reader.Scalars(tag)], curves[tag], atol=1e-7
            )
    (text,) = logged_text(folder / "simulation")
    for line in ('rule = "PerceptronRule(eta=0.2)"', "teacher.mutual_cosine = 0.49", "seed = 1"):
        assert line in text
    assert plt.imread(folder / "curves.png").std() > 0.01


def test_theory_comes_first_and_the_simulation_follows_live(tmp_path, without_pictures):
    seen = []

    class Looking(to.Callback):
        def on_point(self, event):
            seen.append(
                [len(read_scalars(tmp_path / run)["Q"]) for run in ("theory", "simulation")]
            )

    fit(single(), to.Hebbian(1.0), 2, 3, theory="auto", log_dir=tmp_path, callbacks=[Looking()])
    assert seen == [[3, 1], [3, 2], [3, 3]]


def test_the_first_point_of_each_step_is_logged(tmp_path, without_pictures):
    result = fit(
        single(10_000), to.Hebbian(1.0), 0.002, [0, 0.0004, 0.0006, 0.0014, 0.002], log_dir=tmp_path
    )
    steps, values = read_scalars(tmp_path / "simulation")["R"].T
    assert steps.tolist() == [0, 1, 2]
    assert np.allclose(values, result.simulation.R[0, [0, 2, 4]], rtol=1e-6, atol=0)


def test_later_fits_extend_the_run_even_after_an_early_stop(tmp_path, without_pictures):
    stop = StopAt(2)
    trainer = to.Trainer(*single(), to.Hebbian(1.0), log_dir=tmp_path, callbacks=[stop])
    trainer.fit(9, times=10)
    stop.t = 99
    trainer.fit(4, times=3, rule=to.PerceptronRule(1.0))
    result = trainer.fit(5, times=2)
    for name, curve in (("simulation", result.simulation.Q[0]), ("theory", result.theory.Q)):
        steps, values = read_scalars(tmp_path / name)["Q"].T
        assert steps.tolist() == list(range(0, 5001, 1000)) and np.allclose(values, curve)
    assert len(logged_text(tmp_path / "simulation")) == 3
    assert to.load(tmp_path).simulation.identical(result.simulation)


def test_an_earlier_run_is_never_touched(tmp_path, without_pictures):
    trainers = [
        to.Trainer(*single(), to.Hebbian(1.0), log_dir=tmp_path / "first") for _ in range(3)
    ]
    trainers[0].fit(1, times=2)
    before = snapshot(tmp_path / "first")
    for trainer, name in zip(trainers[1:], ("first-2", "first-3"), strict=True):
        with pytest.warns(UserWarning, match=f"is taken, so this run is in .*{name}"):
            assert trainer.fit(1, times=2).log_dir == tmp_path / name
    assert snapshot(tmp_path / "first") == before


def test_a_watched_name_stays_text(tmp_path):
    name = "../<b>$a\\b$ é\n# x"
    student, teacher = single()
    result = fit(
        (student, teacher),
        to.Hebbian(1.0),
        watch={name: teacher},
        theory="auto",
        log_dir=tmp_path / "run",
    )
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    for run in ("theory", "simulation"):
        assert f"eps_watch/{name}" in read_scalars(result.log_dir / run)
    assert all(
        line.startswith("    ")
        for line in logged_text(result.log_dir / "simulation")[0].splitlines()
    )
    assert to.load(result.log_dir).simulation.watched.values.tolist() == [name]


def test_the_gap_is_charted_in_standard_errors_wherever_replicas_scatter(
    tmp_path, without_pictures
):
    student, teacher = to.Student(100, spherical=True), to.Teacher(100)
    trainer = trainer_for((student, teacher), replicas=4, log_dir=tmp_path)
    trainer.fit(1, times=3)
    result = trainer.fit(2, times=3)
    logged = read_scalars(tmp_path / "simulation")
    errors = result.simulation.eps_g.values[:, 1:]
    expected = (errors.mean(0) - result.theory.eps_g.values[1:]) / standard_error(errors)
    steps, gaps = logged["gap_in_standard_errors/eps_g"].T
    assert steps.tolist() == [500, 1000, 1500, 2000] and np.allclose(gaps, expected)
    assert "gap_in_standard_errors/Q" not in logged  # a spherical Q differs only by rounding


def test_a_committees_matrices_readout_and_picture_are_logged(tmp_path):
    teacher, student = (
        kind(50, units, activation="erf", readout="sum")
        for kind, units in ((to.Teacher, 3), (to.Student, 2))
    )
    rule = to.GradientRule(0.5, readout_eta=0.5)
    result = fit((student, teacher), rule, theory="auto", log_dir=tmp_path)
    for run, data in (("simulation", result.simulation.isel(replica=0)), ("theory", result.theory)):
        logged = read_scalars(tmp_path / run)
        assert np.allclose(logged["R_matrix/1,2"][:, 1], data.R_matrix[:, 1, 2])
        assert np.allclose(logged["Q_matrix/0,1"][:, 1], data.Q_matrix[:, 0, 1])
        assert sum("_matrix/" in tag for tag in logged) == 6 + 3
        assert np.allclose(logged["readout/1"][:, 1], data.readout[:, 1])
    assert np.ptp(read_scalars(tmp_path / "simulation")["readout/1"][:, 1]) > 0.01
    (image,) = EventAccumulator(str(tmp_path / "simulation")).Reload().Images("curves")
    assert image.encoded_image_string == (tmp_path / "curves.png").read_bytes()
    assert (image.height, image.width) == plt.imread(tmp_path / "curves.png").shape[:2]


def test_only_the_first_ten_units_are_charted():
    values = {"readout": np.arange(24.0).reshape(2, 12)}
    curves = charts.theory_curves(values, {"student.readout": [1] * 12})
    assert list(curves) == [f"readout/{unit}" for unit in range(10)]


def test_a_plain_tensorboard_follows_a_resumed_run(tmp_path, without_pictures):
    board = EventMultiplexer().AddRun(str(tmp_path / "simulation"), "run")
    for t_max, steps in ((1, [0, 1000]), (2, [0, 1000, 2000])):
        torch.manual_seed(0)
        fit(single(), to.Hebbian(1.0), t_max, 2, log_dir=tmp_path, resume=True)
        assert [point.step for point in board.Reload().Tensors("run", "eps_g")] == steps
