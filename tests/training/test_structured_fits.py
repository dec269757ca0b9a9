"""A covariance and clusters in logs, checkpoints, sweeps and on a pretended GPU."""

from contextlib import nullcontext

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from cuda_pretence import pretended_gpu
from problems import StopAt, assert_mean, every_pair, read_scalars, single
from structured_cases import few_levels, rotation, three_clusters, turned, weights_of

import torchonline as to

pytestmark = pytest.mark.usefixtures("without_pictures")
COVARIANCE = turned(np.r_[6.0, few_levels(29)])


def trainer_for(kind, rule=to.GradientRule(0.8), covariance=COVARIANCE, **options):  # noqa: B008
    """`kind` is "covariance", "clusters" or the clusters themselves."""
    torch.manual_seed(0)
    student, teacher = single(30, activation="linear")
    if kind == "covariance":
        options["inputs"] = to.GaussianInputs(covariance)
    else:
        teacher = three_clusters(30) if kind == "clusters" else kind
    device = options.pop("device", "cpu")
    options = {"replicas": 3, "seed": 1, "theory": None} | options
    return to.Trainer(student.to(device), teacher.to(device), rule, **options)


both = pytest.mark.parametrize("kind", ["covariance", "clusters"])


@both
@every_pair
def test_a_resumed_fit_equals_the_unbroken_one(kind, engine, backend, tmp_path):
    options = {"engine": engine, "backend": backend, "test_size": 5, "starts": "random"}
    unbroken = trainer_for(kind, **options)
    expected = unbroken.fit(2, times=5)
    trainer_for(kind, log_dir=tmp_path, callbacks=[StopAt(1)], **options).fit(2, times=5)
    resumed = trainer_for(kind, log_dir=tmp_path, resume=True, **options)
    assert resumed.fit(2, times=5).simulation.identical(expected.simulation)
    assert torch.equal(resumed.student.weight, unbroken.student.weight)
    charts = read_scalars(tmp_path / "simulation")
    assert ("R_matrix/0,2" in charts, "R" in charts) == (kind == "clusters", kind != "clusters")
    logged = charts["eps_g"][:, 1]
    assert logged == pytest.approx(expected.simulation.eps_g.mean("replica").values, 1e-6)
    assert to.load(tmp_path).settings[0]["inputs"] == kind


@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_a_checkpoint_survives_a_build_that_finds_other_eigenvectors(engine, tmp_path, monkeypatch):
    """The rule rests from t = 1 on, so the weights must keep all their overlaps."""
    rule = to.Scheduled(to.GradientRule(0.8), lambda t: 1.0 * (t < 1))
    options = {"engine": engine, "backend": "torch", "log_dir": tmp_path, "resume": True}
    first = trainer_for("covariance", rule, callbacks=[StopAt(1)], **options)
    start = weights_of(first.student)
    first.fit(2, times=3)
    eigh = torch.linalg.eigh

    def other_eigh(matrix):
        values, axes = eigh(matrix)
        for own in (np.isclose(values, level) for level in (0, 0.3, 1.5, 6)):
            axes[:, own] = axes[:, own] @ torch.from_numpy(rotation(own.sum(), 1))
        return values, axes

    monkeypatch.setattr(torch.linalg, "eigh", other_eigh)
    second = trainer_for("covariance", rule, **options)
    simulation = second.fit(2, times=3).simulation
    for name in ("R", "Q"):
        assert simulation[name][:, 2].values == pytest.approx(simulation[name][:, 1].values, 1e-9)
    before, after = (weights_of(x.student) @ COVARIANCE @ start.T for x in (first, second))
    assert after == pytest.approx(before, abs=1e-6)


MEANS = three_clusters(30).means
TAIL = np.geomspace(1, 1e-12, 30)


@pytest.mark.parametrize(
    ("before", "now", "cause"),
    [
        (
            COVARIANCE,
            turned(np.r_[6.0, few_levels(29)], seed=1),
            "entries of the covariance differ",
        ),
        (TAIL, TAIL * np.r_[np.ones(29), 2], "eigenvalues of the covariance differ"),
        (np.ones(30), TAIL, "inputs was 'gaussian' and is now 'covariance'"),
        ({}, {"labels": [1, 1, -1]}, "clusters.labels was"),
        ({}, {"priors": [1, 2, 1]}, "clusters.priors was"),
        ({}, {"variances": 2}, "clusters.variances was"),
        ({}, {"means": MEANS.flip(0)}, "weights differ"),
    ],
)
def test_another_structure_does_not_resume(before, now, cause, tmp_path):
    def fit_on(structure):
        options = {"log_dir": tmp_path, "resume": True, "backend": "torch", "engine": "weights"}
        if isinstance(structure, dict):
            clusters = to.Clusters(**{"means": MEANS, "labels": [1, -1, 1]} | structure)
            return trainer_for(clusters, **options).fit(0.1, times=2)
        return trainer_for("covariance", covariance=structure, **options).fit(0.1, times=2)

    fit_on(before)
    with pytest.raises(ValueError, match=cause):
        fit_on(now)


def test_a_sweep_gives_the_numbers_of_its_points(tmp_path):
    def build(kind):
        return trainer_for(kind, theory="auto")

    result = to.sweep(
        build, {"kind": ["covariance", "clusters"]}, t_max=1, times=3, log_dir=tmp_path
    )
    for kind in ("covariance", "clusters"):
        alone = build(kind).fit(1, times=3)
        assert (result.simulation.eps_g.sel(kind=kind) == alone.simulation.eps_g).all()


@both
def test_a_result_plots_its_theory_beside_its_simulation(kind):
    result = trainer_for(kind, theory="auto").fit(1, times=3)
    lines = [line.get_ydata() for line in result.plot().lines]
    plt.close("all")
    assert any(np.array_equal(line, result.theory.eps_g) for line in lines)


def test_a_callback_cannot_change_the_clusters_unheard():
    clusters = three_clusters(30)

    class Shifting(to.Callback):
        def on_point(self, event):
            clusters.priors[0] = 0

    with pytest.raises(RuntimeError, match="changed the teacher's priors"):
        trainer_for(clusters, callbacks=[Shifting()]).fit(1, times=3)


def test_random_starts_and_a_watched_teacher_see_the_covariance():
    other = to.Teacher(30, activation="linear")
    trainer = trainer_for("covariance", replicas=2000, starts="random", watch={"other": other})
    simulation = trainer.fit(0.5, times=2).simulation
    assert_mean(simulation.Q[:, 0], np.trace(COVARIANCE) / 30)
    gap = (weights_of(trainer.student) - weights_of(other))[0]
    assert simulation.eps_watch[0, -1, 0] == pytest.approx(gap @ COVARIANCE @ gap / 2, 1e-5)


@both
@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_a_fit_keeps_to_a_gpu(kind, engine):
    runs = []
    for device, machine in (("cpu", nullcontext), ("cuda", pretended_gpu)):
        with machine():
            trainer = trainer_for(kind, device=device, engine=engine, backend="torch", test_size=3)
            trainer.fit(0.2, times=2)
            runs.append(trainer.fit(0.4, times=2).simulation.eps_g.values)
    assert runs[1][:, 0] == pytest.approx(runs[0][:, 0]) and np.isfinite(runs[1]).all()
