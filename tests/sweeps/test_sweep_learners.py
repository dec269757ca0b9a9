"""Points that differ in their learners and observables, joined into one result."""

import numpy as np
import pytest
from learner_cases import BIAS, TIMES, curve, drawn, made_up, result_of
from matplotlib.figure import Figure
from problems import read_scalars

import torchonline as to
from torchonline.results.folder import SWEEP, Folder
from torchonline.sweeps.assembly import assemble
from torchonline.sweeps.grid import Grid
from torchonline.sweeps.point_result import PointResult
from torchonline.sweeps.store import SweepStore
from torchonline.training.config import FitTimes


def outcome_of(result):
    simulation, theory = (
        {name: values.values for name, values in (dataset or {}).items()}
        for dataset in (result.simulation, result.theory)
    )
    attributes = result.theory.attrs if theory else {}
    times, note = result.simulation.t.values, result.theory_note or ""
    return PointResult(times, simulation, theory, attributes, note, result.settings[-1])


def joined(key, *points):
    """A point of None has raised."""
    grid = Grid({key: range(len(points))})
    outcomes = [
        PointResult.of_error(ValueError("no")) if p is None else outcome_of(result_of(*p))
        for p in points
    ]
    return assemble(grid, dict(zip(grid.points, outcomes, strict=True)), 0, None)


def plotted(result, variable=None):
    return drawn(result.plot(variable, ax=Figure().add_subplot()))


def test_learners_line_up_by_name(tmp_path):
    lone = made_up([], (), vote=False)
    result = joined("k", made_up(["a", "b"]), made_up(["c", "b", "a"], ["n"]), lone, None)
    result.save(tmp_path / "result.nc")
    loaded = to.load(tmp_path)
    assert loaded.simulation.identical(result.simulation) and loaded.theory.identical(result.theory)
    assert result.simulation.learner.values.tolist() == ["a", "b", "c", "student"]
    for data in (result.theory, result.simulation.sel(replica=1) - BIAS):
        assert np.allclose(data.Q.sel(k=[0, 1], learner="a"), curve("Q", "a"))
        assert np.allclose(data.Q.sel(k=2, learner="student"), curve("Q"))
        assert data.Q.notnull().all("t").sum("learner").values.tolist() == [2, 3, 1, 0]
        between = data.cosine_between.sel(k=1, learner="a", other_learner="c")
        assert np.allclose(between, curve("a", "c") / 1.1)
        assert np.allclose(data.n[1], curve("n")) and data.n[0].isnull().all()

    curves = plotted(loaded)
    assert set(curves) == {
        *("k=0, a", "k=0, b", "k=0, vote", "k=0, mean weights", "k=0, a, averaged"),
        *("k=1, a", "k=1, b", "k=1, c", "k=1, vote", "k=1, mean weights", "k=1, c, averaged"),
        *("k=2, student", "k=2, student, averaged", "k=3 (failed)"),
    }
    assert np.allclose(curves["k=1, a"], curve("eps_g", "a") + BIAS)
    rows = loaded.to_dataframe().query("k == 1 and learner == 'c' and replica == 0")
    assert np.array_equal(rows.eps_g_theory, curve("eps_g", "c"))


def test_states_and_fixed_readouts_reach_their_own_learner():
    trained, fixed, lone = made_up(["a", "b"]), made_up(["b", "a"]), made_up([])
    trained[0]["readout"] = np.full((9, 3, 2, 2), 7.0)
    trained[0]["rule_state"] = np.ones((9, 3, 2))
    trained[2].update({"student['a'].readout": [1, 1], "student['b'].readout": [1, 1]})
    fixed[2].update({"student['a'].readout": [1, 2, 3], "student['b'].readout": [4]})
    lone[0]["rule_state"] = np.broadcast_to([5.0, 6.0], (9, 3, 2))
    lone[2]["student.readout"] = [8, 9]
    last = joined("k", trained, fixed, lone).simulation.isel(t=-1, replica=0).fillna(0)
    assert last.readout.values.tolist() == [
        [[7, 7, 0], [7, 7, 0], [0, 0, 0]],
        [[1, 2, 3], [4, 0, 0], [0, 0, 0]],
        [[0, 0, 0], [0, 0, 0], [8, 9, 0]],
    ]
    assert last.rule_state[0].values.tolist() == [[1, 0], [1, 0], [0, 0]]
    assert last.rule_state[2].values.tolist() == [[0, 0], [0, 0], [5, 6]]


@pytest.mark.parametrize("key", ["learner", "other_learner", "eps_vote", "cosine_between", "m"])
def test_a_key_keeps_its_name_against_a_later_variable(key, tmp_path):
    def name(usual):
        return usual + "_" * (usual == key)

    joined(key, made_up(["a", "b"]), made_up(["a", "b"])).save(tmp_path / "result.nc")
    result = to.load(tmp_path)
    assert result.simulation[key].values.tolist() == [0, 1]
    assert np.allclose(plotted(result)[f"{key}=1, vote"], curve("eps_vote") + BIAS)
    assert list(plotted(result, name("cosine_between"))) == [f"{key}={i}, a and b" for i in (0, 1)]
    rows = result.to_dataframe().query(f"{key} == 1 and {name('learner')} == 'b' and replica == 0")
    assert np.array_equal(rows[f"{name('m')}_theory"], curve("m"))


def test_a_plain_sweep_may_have_keys_named_like_the_new_variables():
    def build(learner, eps_vote):
        return to.Trainer(
            to.Student(20), to.Teacher(20), to.PerceptronRule(learner), backend="torch"
        )

    result = to.sweep(build, {"learner": [0.5, 1.0], "eps_vote": [1]}, t_max=0.5, times=3)
    assert result.simulation.eps_g.dims == ("learner", "eps_vote", "replica", "t")
    assert list(plotted(result)) == ["learner=0.5, eps_vote=1", "learner=1, eps_vote=1"]
    assert len(result.to_dataframe()) == 2 * 3


def test_a_points_folder_keeps_its_learners(tmp_path):
    grid = Grid({"k": [0]})
    point, outcome = grid.points[0], outcome_of(result_of(*made_up(["a", "../b"], ["m.x"])))
    with (folder := Folder(SWEEP, tmp_path, resume=True)).held():
        store = SweepStore(folder, grid, FitTimes(0, TIMES[-1], TIMES), 0)
        store.keep(point, outcome, has_curves=False)
        result = assemble(grid, {point: store.finished(point)}, 0, tmp_path)
        store.write_result(result)
    assert result.simulation.identical(assemble(grid, {point: outcome}, 0, None).simulation)
    assert (tmp_path / "curves.png").exists()
    final = {tag: points[0, 1] for tag, points in read_scalars(tmp_path / "k=0").items()}
    expected = {
        "eps_g/a": curve("eps_g", "a"),
        "eps_g/..%2Fb": curve("eps_g", "../b"),
        "eps_average/a": curve("eps_average", "a"),
    } | {name: curve(name) for name in ("eps_vote", "eps_mean", "m.x")}
    assert final == pytest.approx({f"Final/{tag}": v[-1] + BIAS for tag, v in expected.items()})
    for run, bias in (("theory", 0), ("simulation", BIAS)):
        logged = read_scalars(tmp_path / "k=0" / run)
        assert all(np.allclose(logged[tag][:, 1], v + bias) for tag, v in expected.items())
