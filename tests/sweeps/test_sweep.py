"""What a sweep returns: its numbers, labels, padding, failures and picture."""

import copy
import enum
import random
import warnings
from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from sweep_cases import SHORT, AtEachPoint, N, alone, assert_same, bare, build

import torchonline as to
from torchonline.sweeps import job
from torchonline.sweeps.grid import Grid


@pytest.fixture(autouse=True)
def no_figures_left():
    yield
    plt.close("all")


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def never(**point):
    raise SystemExit("build was called")


def test_each_point_is_the_fit_of_a_freshly_seeded_build():
    result = to.sweep(build, {"eta": [0.5, 0.2], "count": [1, 3]}, seed=7, **SHORT)
    assert isinstance(result, to.Result)
    assert result.simulation.eps_g.dims == ("eta", "count", "replica", "t")
    for index, (eta, count) in enumerate([(0.5, 1), (0.5, 3), (0.2, 1), (0.2, 3)]):
        single = alone(build, seed=7, eta=eta, count=count)
        point = {"eta": eta, "count": count, "member": range(count)}
        assert result.simulation.sel(point, drop=True).equals(single.simulation)
        assert result.theory.sel(point, drop=True).equals(single.theory)
        assert result.settings[index] == single.settings[0]
    assert result.simulation.R_BJ.sel(count=1, member=[1, 2]).isnull().all()
    assert (result.failure == "").all()


def test_all_bits_of_the_seed_count():
    low, high = (to.sweep(bare, {"eta": [1]}, seed=s, **SHORT) for s in (1, 1 + 2**32))
    assert not low.simulation.equals(high.simulation)


def test_global_state_is_seeded_for_build_and_put_back():
    drawn = []

    def make(eta):
        drawn.append((np.random.rand(), random.random()))
        torch.manual_seed(5)
        return bare(eta)

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return generators, random.getstate(), torch.get_num_threads(), list(warnings.filters)

    to.sweep(bare, {"eta": [1]}, **SHORT)  # whatever it imports may add filters
    before = state()
    to.sweep(make, {"eta": [1, 2, 3]}, **SHORT)
    assert state() == before
    assert len(drawn) == 3 and len(set(drawn)) == 1


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize(
    ("given", "passed", "labels"),
    [
        (range(2), [0, 1], [0, 1]),
        (np.array([3, 1]), [3, 1], [3, 1]),
        (torch.tensor([0.1, 0.3]), [0.1, 0.3], [0.1, 0.3]),
        (np.float32([0.1]), [0.1], [0.1]),
        ((x for x in (1, 2.5)), [1, 2.5], [1, 2.5]),
        (["", "a/b"], ["", "a/b"], ["", "a/b"]),
        ([True, False], [True, False], [True, False]),
        ([None, 0.5], [None, 0.5], ["None", "0.5"]),
        ([(1, 2), (3, 4)], [(1, 2), (3, 4)], ["(1, 2)", "(3, 4)"]),
        ([2**70, 1], [2**70, 1], [str(2**70), "1"]),
        ([Colour.RED], [Colour.RED], ["RED"]),
        ([to.Hebbian, to.AdaTron], [to.Hebbian, to.AdaTron], ["Hebbian", "AdaTron"]),
        ([to.Hebbian(0.5)], [to.Hebbian(0.5)], ["Hebbian(eta=0.5)"]),
    ],
)
def test_values_reach_build_as_given_and_label_the_result(given, passed, labels, tmp_path):
    seen = []
    result = to.sweep(lambda x: seen.append(x) or bare(), {"x": given}, **SHORT)
    assert sorted(map(repr, seen)) == sorted(map(repr, passed))
    assert result.simulation.x.values.tolist() == labels
    assert result.simulation.sel(x=labels[-1]).eps_g.dims == ("replica", "t")
    if isinstance(labels[0], bool) or labels[0] == "":  # netCDF has to encode these
        result.save(tmp_path / "result.nc")
        assert_same(to.load(tmp_path / "result.nc"), result)


def test_values_that_read_alike_get_labels_of_their_own():
    assert Grid({"f": [lambda t: 1, lambda t: 2]}).labels["f"] == ["<lambda> #0", "<lambda> #1"]
    assert Grid({"x": [1, "1"]}).labels["x"] == ["1 #0", "1 #1"]
    assert len(set(Grid({"x": torch.eye(20)}).labels["x"])) == 20


def test_run_names_are_safe_and_distinct():
    assert Grid({"eta": [0.1 + 0.2], "count": [10]}).points[0].name == "eta=0.3,count=10"
    texts = ["../../up", "a/b", "a\\b", "a_b", "A_B", "..", ".", "<b>\n\0", "η" * 400, "η" * 401]
    names = [point.name for point in Grid({"x": texts}).points]
    names += [point.name for point in Grid({"y": [0.3, 0.1 + 0.2]}).points]
    assert len({name.casefold() for name in names}) == len(names)
    for name in names:
        assert len(name.encode()) < 200 and name.isprintable()
        assert not any(part in name for part in ("/", "\\", "..", "<"))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"grid": [1, 2]}, TypeError, "dict of lists"),
        ({"grid": {}}, ValueError, "at least one key"),
        ({"grid": {"x": []}}, ValueError, "is empty"),
        ({"grid": {"x": "erf"}}, TypeError, "must be a list of values, got 'erf'"),
        ({"grid": {"x": 0.1}}, TypeError, "must be a list"),
        ({"grid": {"x": torch.tensor(0.1)}}, TypeError, "must be a list"),
        ({"grid": {"x": {"a", "b"}}}, TypeError, "sorted"),
        ({"grid": {"x": [1, 2, 1.0]}}, ValueError, "more than once"),
        ({"grid": {"x": [np.nan, float("nan")]}}, ValueError, "more than once"),
        ({"grid": {"x": [to.Hebbian(1), to.Hebbian(1)]}}, ValueError, "more than once"),
        ({"grid": {"a/b": [1]}}, ValueError, "names of build's arguments"),
        ({"build": lambda eta: None}, TypeError, "grid's keys"),
        ({"build": None}, TypeError, "build must be a function"),
        ({"t_max": -1}, ValueError, "t_max"),
        ({"times": [1, 3]}, ValueError, "times"),
        ({"seed": None}, TypeError, "seed"),
        ({"executor": 4}, TypeError, "executor"),
        ({"resume": True, "log_dir": None}, ValueError, "log_dir"),
    ],
)
def test_bad_arguments_raise_before_any_work(changes, error, words, tmp_path):
    given = {"build": never, "grid": {"x": [1]}, "log_dir": tmp_path / "s", **SHORT} | changes
    with pytest.raises(error, match=words):
        to.sweep(**given)
    assert not list(tmp_path.iterdir())


def test_no_key_can_clash_with_a_variable_or_dimension():
    everything = bare(test_size=5, watch={"other": to.Teacher(N)}).fit(1, times=2).simulation
    for name in everything.variables:
        with pytest.raises(ValueError, match=f"'{name}' clashes"):
            to.sweep(never, {name: [1]}, **SHORT)


@pytest.fixture(scope="module")
def unequal():
    watch = {name: to.Teacher(N) for name in "ab"}

    def make(engine):
        if engine == "broken":
            raise KeyError("no such thing")
        if engine == "overlap":
            return build(replicas=4, watch={"b": watch["b"]})
        student, rule = to.Student(N, 2), to.PerceptronRule(0.5)
        return to.Trainer(
            student, to.Teacher(N, 2), rule, replicas=2, engine=engine, backend="torch",
            theory=None, test_size=10, callbacks=[AtEachPoint(lambda event: event.t >= 1)],
        )  # fmt: skip

    with pytest.warns(RuntimeWarning, match="1 of 3 points failed") as caught:
        result = to.sweep(make, {"engine": ["overlap", "broken", "weights"]}, **SHORT)
    assert len(caught) == 1 and "engine=broken: KeyError: 'no such thing'" in str(caught[0].message)
    assert caught[0].filename == __file__
    return result, make


def test_unequal_points_are_padded_and_recorded(unequal):
    result, make = unequal
    for engine in ("overlap", "weights"):
        single, point = alone(make, engine=engine).simulation, result.simulation.sel(engine=engine)
        assert point.drop_vars("engine")[list(single)].sel(single.coords).equals(single)
        assert point.count().to_dataarray().sum() == single.count().to_dataarray().sum()
    assert not result.simulation.sel(engine="broken").count().to_dataarray().any()
    assert result.theory.eps_g.count("t").values.tolist() == [5, 0, 0]
    assert result.engine.values.tolist() == ["overlap", "", "weights"]
    assert result.backend.values.tolist() == ["compiled", "", "torch"]
    assert result.failure.values.tolist() == ["", "KeyError: 'no such thing'", ""]
    assert "theory=None" in result.theory_note.sel(engine="weights").item()
    assert "1 have a failure" in repr(result)


def test_save_and_load_keep_everything(unequal, tmp_path):
    unequal[0].save(tmp_path / "sweep.nc")
    assert_same(to.load(tmp_path / "sweep.nc"), unequal[0])


def test_plot_has_a_curve_for_each_point_and_ignores_padding(unequal):
    result, make = unequal
    ax = result.plot()
    assert legend(ax) == ["engine=overlap", "engine=broken (failed)", "engine=weights"]
    markers = ax.containers[2][0]
    expected = alone(make, engine="weights").simulation.eps_g.mean("replica")
    np.testing.assert_allclose(markers.get_xydata().T.astype(float), [expected.t, expected])
    theory = [line for line in ax.lines if line.get_linestyle() == "-"]
    assert len(theory) == 1 and theory[0].get_color() == ax.containers[0][0].get_color()
    assert legend(result.plot("R_BJ", logx=True)) == [
        "engine=overlap, member=0",
        "engine=overlap, member=1",
        "engine=broken (failed)",
        "engine=weights (not defined)",
    ]
    assert len(legend(result.plot("Q_matrix"))) == 1 + 1 + 4


def test_many_curves_can_be_told_apart():
    ax = to.sweep(bare, {"eta": np.linspace(0.1, 1.2, 12)}, **SHORT).plot()
    assert len({(c[0].get_color(), c[0].get_marker()) for c in ax.containers}) == 12
    ax.figure.canvas.draw()
    assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1


def test_watched_teachers_line_up_by_name():
    teachers = {name: to.Teacher(N) for name in "ab"}

    def make(names):
        return bare(watch={name: teachers[name] for name in names})

    watched = to.sweep(make, {"names": ["ab", "b"]}, **SHORT).simulation.eps_watch.sel(names="b")
    assert watched.sel(watched="a").isnull().all()
    expected = alone(make, names="b").simulation.eps_watch.sel(watched="b")
    np.testing.assert_array_equal(watched.sel(watched="b"), expected)


def test_divergences_are_recorded_reported_once_and_not_averaged_away():
    with pytest.warns(to.DivergenceWarning, match="2 of 3 points diverged") as caught:
        result = to.sweep(bare, {"eta": [1e9, 0.5, 1e10]}, **SHORT)
    assert len(caught) == 1
    assert ["diverged" in text for text in result.failure.values] == [True, False, True]
    assert result.simulation.eps_g.count(["replica", "t"]).values.tolist() == [4, 20, 4]

    result.simulation.eps_g.loc[{"eta": 0.5, "replica": 3}] = np.nan  # one replica of four
    ax = result.plot()
    assert legend(ax)[0].endswith("(diverged)")
    assert np.isnan(ax.containers[1][0].get_ydata().astype(float)).all()


def test_the_points_warnings_come_once_at_the_end():
    def make(eta):
        rule = to.GradientRule(eta)
        return to.Trainer(to.Student(N), to.Teacher(N), rule, backend="torch", theory=None)

    with pytest.warns(UserWarning, match="reads s.slope") as caught:
        result = to.sweep(make, {"eta": [1, 2, 3]}, **SHORT)
    assert len(caught) == 1 and (result.failure == "").all()


def test_a_sweep_whose_points_all_fail_raises_with_the_cause():
    with pytest.raises(RuntimeError, match=r"(?s)Every point.*x=0: TypeError.*and 2 more") as info:
        to.sweep(lambda x: None, {"x": range(12)}, **SHORT)
    assert "Traceback" in info.value.__notes__[0]


def test_a_sweep_inside_build_fails_and_does_not_hang():
    with pytest.raises(RuntimeError, match="inside another's build"):
        to.sweep(lambda x: to.sweep(bare, {"eta": [x]}, **SHORT), {"x": [1]}, **SHORT)


def test_a_trainers_own_log_dir_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Pass log_dir to sweep"):
        to.sweep(lambda eta: bare(eta, log_dir=tmp_path / "own"), {"eta": [1, 2]}, **SHORT)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shared", ["module", "memory"])
def test_a_student_that_points_share_is_refused(shared):
    student, teacher = to.Student(N), to.Teacher(N)

    def make(eta, copies=False):
        own = student if shared == "module" else to.Student(N)
        own.weight.data = student.weight.data
        own = copy.deepcopy(own) if copies else own
        return to.Trainer(own, teacher, to.PerceptronRule(eta), replicas=4, theory=None)

    copied = to.sweep(make, {"eta": [1, 2], "copies": [True]}, **SHORT).simulation
    assert copied.R.isel(t=0).std() == 0
    with pytest.raises(ValueError, match="Make the Student inside build"):
        to.sweep(make, {"eta": [1, 2]}, **SHORT)


def test_a_shared_teacher_is_taken_as_each_build_left_it(monkeypatch):
    torch.manual_seed(1)  # not the sweep's seed
    teacher, controlled, fits = to.Teacher(N), job.controlled, []

    def make(flip_prob):
        teacher.flip_prob = flip_prob
        return to.Trainer(to.Student(N), teacher, to.PerceptronRule(1), replicas=4, theory=None)

    def after_another_build(trainer, config, control):
        teacher.flip_prob = 0.4
        fits.append(trainer)
        return controlled(trainer, config, control)

    monkeypatch.setattr(job, "controlled", after_another_build)
    assert to.sweep(make, {"flip_prob": [0.1]}, **SHORT).settings[0]["teacher.flip_prob"] == 0.1
    assert len(fits) == 1


def test_a_rule_whose_variable_changes_under_it_is_refused():
    shared = {"eta": 1.0}

    @dataclass(frozen=True)
    class Sloppy(to.Rule):
        def modulation(self, s):
            return shared["eta"] * s.target

    class AnotherBuild(to.Callback):
        def on_end(self, event):  # any earlier, and the fit itself would notice a callback
            shared.update(eta=2.0)

    def make(x):
        options = {"backend": "torch", "theory": None, "callbacks": [AnotherBuild()]}
        return to.Trainer(to.Student(N), to.Teacher(N), Sloppy(), **options)

    with pytest.raises(ValueError, match="the rule's answers changed"):
        to.sweep(make, {"x": [1]}, **SHORT)


def test_a_teacher_that_draws_from_the_global_generator_is_reproducible():
    class SometimesWrong(to.Teacher):
        def forward(self, x):
            label = super().forward(x)
            return torch.where(torch.rand_like(label) < 0.2, -label, label)

    def make(eta):
        return to.Trainer(to.Student(N), SometimesWrong(N), to.PerceptronRule(eta))

    both, alone = (to.sweep(make, {"eta": rates}, **SHORT).simulation for rates in ([1, 2], [2]))
    assert both.sel(eta=[2]).equals(alone)
