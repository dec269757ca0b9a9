"""The run's folder: TensorBoard, the result file and the picture."""

import h5py
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from problems import StopAt, ensemble, fit, read_events, read_scalars, single, snapshot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchonline as to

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
        assert set(reader.Tags()["scalars"]) == TAGS
        for tag in TAGS:
            assert [point.step for point in reader.Scalars(tag)] == list(range(0, 5001, 250))
            assert np.allclose(
                [point.value for point in reader.Scalars(tag)], curves[tag], atol=1e-7
            )
    (text,) = logged_text(folder / "simulation")
    for line in ('rule = "PerceptronRule(eta=0.2)"', "teacher.mutual_cosine = 0.49", "seed = 1"):
        assert line in text
    assert plt.imread(folder / "curves.png").std() > 0.01


def test_theory_comes_first_and_the_simulation_follows_live(tmp_path):
    seen = []

    class Looking(to.Callback):
        def on_point(self, event):
            seen.append(
                [len(read_scalars(tmp_path / run)["Q"]) for run in ("theory", "simulation")]
            )

    fit(single(), to.Hebbian(1.0), 2, 3, theory="auto", log_dir=tmp_path, callbacks=[Looking()])
    assert seen == [[3, 1], [3, 2], [3, 3]]


def test_the_first_point_of_each_step_is_logged(tmp_path):
    result = fit(
        single(10_000), to.Hebbian(1.0), 0.002, [0, 0.0004, 0.0006, 0.0014, 0.002], log_dir=tmp_path
    )
    steps, values = read_scalars(tmp_path / "simulation")["R"].T
    assert steps.tolist() == [0, 1, 2]
    assert np.allclose(values, result.simulation.R[0, [0, 2, 4]], rtol=1e-6, atol=0)


def test_later_fits_extend_the_run_even_after_an_early_stop(tmp_path):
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


def test_an_earlier_run_is_never_touched(tmp_path):
    trainers = [
        to.Trainer(*single(), to.Hebbian(1.0), log_dir=tmp_path / "first") for _ in range(3)
    ]
    trainers[0].fit(1, times=2)
    before = snapshot(tmp_path / "first")
    assert [trainer.fit(1, times=2).log_dir.name for trainer in trainers[1:]] == [
        "first-2",
        "first-3",
    ]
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


class TestResultFile:
    @pytest.mark.parametrize("theory", ["auto", None])
    def test_it_holds_everything(self, theory, tmp_path):
        student, teachers = ensemble()
        options = {"theory": theory, "seed": 2**64 - 1, "watch": {"é": teachers}, "test_size": 3}
        result = fit((student, teachers), to.Hebbian(1.0), replicas=4, **options)
        result.save(tmp_path / "new folder" / "r.nc")
        loaded = to.load(str(tmp_path / "new folder" / "r.nc"))
        assert loaded.simulation.identical(result.simulation)
        assert loaded.theory is None if theory is None else loaded.theory.identical(result.theory)
        for name in ("theory_note", "engine", "backend", "seed", "log_dir", "settings"):
            assert getattr(loaded, name) == getattr(result, name)
        with xr.open_dataset(tmp_path / "new folder" / "r.nc", group="simulation") as plain:
            assert plain.eps_g.equals(result.simulation.eps_g)

    def test_what_it_cannot_read_is_named(self, tmp_path):
        path = tmp_path / "r.nc"
        fit(single(), to.Hebbian(1.0)).save(path)
        with h5py.File(path, "a") as file:
            file.attrs["format_version"] = 99
        with pytest.raises(ValueError, match="format version 99, which is newer"):
            to.load(path)
        path.write_bytes(path.read_bytes()[:500])
        with pytest.raises(ValueError, match="damaged"):
            to.load(path)
        with pytest.raises(FileNotFoundError):
            to.load(tmp_path / "missing.nc")


class TestPlot:
    @pytest.fixture
    def result(self):
        yield fit(ensemble(count=3), to.Hebbian(1.0), 2, 11, replicas=4, theory="auto")
        plt.close("all")

    def test_theory_is_a_line_and_simulation_has_error_bars(self, result):
        ax = result.plot()
        points, _, (bars,) = ax.containers[0]
        errors = result.simulation.eps_g
        assert np.allclose(points.get_ydata().astype(float), errors.mean("replica"))
        assert np.allclose(
            [np.ptp(bar[:, 1]) / 2 for bar in bars.get_segments()],
            errors.std("replica", ddof=1) / 2,
        )
        assert np.allclose(ax.lines[-1].get_ydata(), result.theory.eps_g)

    def test_log_axes_on_the_users_axes(self, result):
        ax = plt.subplots()[1]
        assert result.plot("R_BJ", ax=ax, logx=True, logy=True) is ax
        assert (ax.get_xscale(), ax.get_yscale(), len(ax.containers)) == ("log", "log", 3)

    def test_a_misspelt_variable(self, result):
        with pytest.raises(ValueError, match="Did you mean 'eps_g'"):
            result.plot("epsg")
