"""Several learners, drift, batches, followers and starts, as a trainer runs them."""

import copy
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import xarray as xr
from problems import (
    Formula,
    RunningBaseline,
    Signalling,
    assert_mean,
    assert_same_mean,
    every_pair,
    fit,
    linear,
    run_python,
    single,
    trainer_for,
)

import torchonline as to

PERCEPTRON = to.PerceptronRule(1.0)
pytestmark = pytest.mark.usefixtures("without_pictures")


def pair(n=30, drift=0.0, **options):
    students = {name: to.Student(n, **options) for name in "ab"}
    return students, to.Teacher(n, drift=drift, **options)


@every_pair
def test_the_neutral_settings_give_the_plain_process_to_the_bit(engine, backend):
    student, teacher = single(30, flip_prob=0.1)

    def run(wrap=lambda x: x, rule=PERCEPTRON, **options):
        options |= {"engine": engine, "backend": backend, "theory": "auto", "replicas": 3}
        return fit((wrap(copy.deepcopy(student)), teacher), rule, **options)

    plain, alone = run(), run(lambda x: {"only": x})
    teacher.drift = 0
    for same in (run(batch_size=1), run(rule=to.Momentum(PERCEPTRON, 0))):
        xr.testing.assert_equal(same.simulation, plain.simulation)
        xr.testing.assert_equal(same.theory, plain.theory)
    for ours, theirs in ((alone.simulation, plain.simulation), (alone.theory, plain.theory)):
        xr.testing.assert_equal(ours.sel(learner="only", drop=True)[list(theirs)], theirs)


@dataclass(frozen=True)
class Smoothed(to.StatefulRule):
    def initial_state(self, units):
        return torch.zeros(units)

    def step(self, s, state):
        state = 0.5 * state + (s.target - s.output) * s.slope
        return (1.5 - s.R_J) * state, state


def plain_loop(students, teacher, replicas, examples):
    """Two erf units that drift, a tutor that learns them, and a spherical pupil with momentum."""
    erf, n = lambda u: torch.erf(u / 2**0.5), teacher.in_features
    B, tutor, pupil = (
        x.weight.detach().repeat(replicas, 1, 1) for x in (teacher, *students.values())
    )
    L, radii = torch.linalg.cholesky(B @ B.mT), pupil.norm(dim=-1, keepdim=True)
    P, sums, state = torch.zeros_like(pupil), [0, 0], 0
    for example in range(examples):
        x = torch.randn(replicas, n, 1, dtype=torch.float64)
        y, u, w = B @ x, tutor @ x, pupil @ x
        slope_u, slope_w = ((2 / np.pi) ** 0.5 * torch.exp(-z * z / 2) for z in (u, w))
        output = erf(u) + 0.1**0.5 * torch.randn_like(u)
        state = 0.5 * state + (output - erf(w)) * slope_w
        cosine = torch.cosine_similarity(pupil, B, -1)[..., None]
        sums[0] = sums[0] + 2 * (erf(y) - output) * slope_u * x.mT / n
        sums[1] = sums[1] + (1.5 - cosine) * state * x.mT / n
        if example % 3 == 2:
            P = 0.6 * P + sums[1]
            tutor, pupil, sums = tutor + sums[0], pupil + 0.4 * P, [0, 0]
            pupil = pupil * radii / pupil.norm(dim=-1, keepdim=True)
        Q, R = torch.linalg.qr(torch.cat([B, torch.randn_like(B)], 1).mT)
        U, c = (Q * R.diagonal(0, 1, 2).sign()[:, None]).mT[:, 2:], 1 - teacher.drift / n
        B = c * B + (1 - c * c) ** 0.5 * L @ U
    return B, tutor, pupil


@pytest.fixture(scope="module", params=[4, 26])
def modules_and_plain_loop(request):
    torch.manual_seed(0)
    n = request.param
    like = {"activation": "erf", "dtype": torch.float64}
    students = {"tutor": to.Student(n, 2, noise_var=0.1, **like)}
    students["pupil"] = to.Student(n, 2, spherical=True, **like)
    teacher = to.Teacher(n, 2, drift=0.5, **like)
    return (students, teacher), plain_loop(students, teacher, 4000, 2 * n)


@every_pair
def test_everything_at_once_agrees_with_a_plain_loop(modules_and_plain_loop, engine, backend):
    modules, (B, tutor, pupil) = modules_and_plain_loop
    students, teacher = copy.deepcopy(modules)
    rules = {"tutor": to.GradientRule(2.0), "pupil": to.Momentum(Smoothed(), 0.6)}
    options = {"batch_size": 3, "learns_from": {"pupil": "tutor"}, "replicas": 4000}
    options["observe"] = {"between": lambda o: o.Q[..., 0, 3] ** 2, "T": lambda o: o.T[..., 0, 1]}
    if engine == "overlap" and teacher.in_features == 4:
        with pytest.raises(ValueError, match="in_features"):
            fit((students, teacher), rules, engine=engine, backend=backend, **options)
        return
    end = fit((students, teacher), rules, 2, 1, engine=engine, backend=backend, **options)
    end = end.simulation.isel(t=-1)
    assert_same_mean(end.R_matrix, torch.stack([tutor @ B.mT, pupil @ B.mT], 1))
    assert_same_mean(end.Q_matrix, torch.stack([tutor @ tutor.mT, pupil @ pupil.mT], 1))
    assert_same_mean(end.between, (tutor @ pupil.mT)[:, 0, 1] ** 2)
    np.testing.assert_allclose(end["T"], (B @ B.mT)[:, 0, 1], atol=1e-9)


@every_pair
def test_a_teacher_forgets_at_its_rate_and_replica_0s_is_written_back(engine, backend):
    student, teacher = linear(40, 2, dtype=torch.float64)
    teacher.drift = 0.7
    student.load_state_dict({"weight": teacher.weight.clone()}, strict=False)
    result = fit((student, teacher), to.Hebbian(0), 2, replicas=500, engine=engine, backend=backend)
    assert_mean(result.simulation.R, (1 - 0.7 / 40) ** (40 * result.simulation.t))
    np.testing.assert_allclose(teacher.weight @ teacher.weight.T, np.eye(2), atol=1e-12)
    final = result.simulation.R_matrix.isel(replica=0, t=-1)
    np.testing.assert_allclose(student.weight.data @ teacher.weight.T, final, atol=1e-12)


@every_pair
def test_random_starts_are_independent_rotations(engine, backend):
    students = {"a": to.Student(25, 2), "b": to.Student(25, 2)}
    before = (rows := students["a"].weight.detach().double()) @ rows.T
    options = {"engine": engine, "backend": backend, "replicas": 3000, "theory": "auto"}
    result = fit((students, to.Teacher(25, 2)), to.Hebbian(0), 0, 1, starts="random", **options)
    start = result.simulation.isel(t=0)
    np.testing.assert_allclose(
        start.Q_matrix.sel(learner="a"), before.expand(3000, 2, 2), atol=1e-12
    )
    cosines = start.R_matrix[..., 0, 0] / np.sqrt(start.Q_matrix[..., 0, 0])
    cosines = cosines / np.sqrt((cosines**2).mean() * 25)  # the teacher's length
    assert_mean(cosines, 0)
    assert_mean(cosines**4, 3 / (25 * 27))
    assert_mean(cosines.prod("learner"), 0)
    assert_mean(start.cosine_between[:, 0, 1], 0)
    assert (result.theory.R_matrix == 0).all()


@every_pair
def test_given_starts_are_each_replicas_own_and_the_theorys_mean(engine, backend):
    (student, teacher), starts = linear(12, 2), torch.randn(5, 2, 12)
    options = {"engine": engine, "backend": backend, "replicas": 5, "theory": "auto"}
    result = fit((student, teacher), to.GradientRule(0.5), starts=starts, **options)
    for name, expected in (
        ("R_matrix", starts @ teacher.weight.T),
        ("Q_matrix", starts @ starts.mT),
    ):
        np.testing.assert_allclose(result.simulation[name].isel(t=0), expected, atol=1e-5)
        np.testing.assert_allclose(result.theory[name].isel(t=0), expected.mean(0), atol=1e-5)


@pytest.mark.usefixtures("without_error_estimate")
def test_a_later_fit_keeps_changes_or_clears_who_learns_from_whom():
    trainer = trainer_for(pair(2000, activation="linear"), to.GradientRule(0.5), replicas=32)
    trainer.fit(1, times=1)
    trainer.fit(2, times=1, learns_from={"a": "b", "b": "a"})
    trainer.fit(12, times=1)
    result = trainer.fit(15, times=1, learns_from={})
    assert [x.get("learns_from") or None for x in result.settings][::3] == [None, None]
    assert_mean(result.simulation.eps_g, result.theory.eps_g, 1e-3)
    R = result.theory.R.mean("learner").values  # mutual learning keeps the mean weights
    assert R[0] == pytest.approx(R[2]) and R[3] > R[2] + 0.3


@every_pair
def test_an_interrupted_run_resumes_to_the_bit(engine, backend, tmp_path, monkeypatch):
    # Torch is slow, so its short run gets short blocks of random numbers.
    monkeypatch.setattr("torchonline.engines.eager.engine._LONGEST_BLOCK", 32)
    times = [*np.linspace(1, 3, 43), 20 if backend == "compiled" else 4]
    theory = "auto" if (engine, backend) == ("overlap", "compiled") else None  # the same for all

    def run(folder, *callbacks):
        torch.manual_seed(3)
        students, teacher = pair(drift=0.2, activation="linear")
        rules = {
            "a": to.Averaged(RunningBaseline(0.02), 1),
            "b": to.Momentum(to.GradientRule(0.4), 0.7),
        }
        trainer = to.Trainer(
            students, teacher, rules, replicas=3, starts="random", batch_size=7, vote=["a", "b"],
            observe={"m": lambda o: o.R[..., 1, 0]}, engine=engine, backend=backend,
            log_dir=tmp_path / folder, resume=True, callbacks=callbacks, theory=theory,
        )  # fmt: skip
        trainer.fit(1, times=5)
        return trainer.fit(times[-1], times=times, learns_from={"b": "a"}), teacher.weight

    whole, weight = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("parts", Signalling(2))
    resumed, resumed_weight = run("parts")
    xr.testing.assert_identical(resumed.simulation, whole.simulation)
    torch.testing.assert_close(resumed_weight, weight)


CHANGES = {
    "batch_size": {"batch_size": 3},
    "learns_from": {"learns_from": {"a": "b"}},
    "vote": {"vote": ["a"]},
    "starts": {"starts": "random"},
    "observables": {"observe": {"m": lambda o: 0.6 * o.Q[..., 0, 1]}},
    "drift": {"drift": 0.3},
    "beta": {"beta": 0.6},
}


def test_resuming_refuses_a_changed_setting(tmp_path):
    def run(drift=0.2, beta=0.5, **options):
        torch.manual_seed(3)
        options = {"observe": {"m": lambda o: 0.5 * o.Q[..., 0, 1]}} | options
        fit(
            pair(drift=drift),
            to.Momentum(PERCEPTRON, beta),
            log_dir=tmp_path,
            resume=True,
            **options,
        )

    run()
    run()
    for name, change in CHANGES.items():
        with pytest.raises(ValueError, match=f"other settings.*{name}"):
            run(**change)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_many_replicas_switch_teachers_without_their_weights():
    peak = run_python("""
import torchonline as to
n = 100_000
trainer = to.Trainer(to.Student(n), to.Teacher(n), to.Hebbian(1), replicas=n, starts="random")
trainer.fit(20 / n, times=3)
end = trainer.fit(40 / n, times=3, teacher=to.Teacher(n)).simulation.isel(t=-1)
assert abs(float(end.R_J.var()) * n - 1) < 4 * (2 / n) ** 0.5
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])  # ru_maxrss is inherited
""")
    assert int(peak) < 2 * 2**20


def test_an_edit_after_random_starts_keeps_what_was_learnt():
    students, teacher = pair()
    trainer = to.Trainer(students, teacher, PERCEPTRON, starts="random", replicas=3)
    learnt = trainer.fit(20, times=2).simulation.eps_g.sel(learner="a", t=20, replica=0)
    students["b"].initialize(teacher)
    later = trainer.fit(21, times=2, rule=to.Hebbian(0)).simulation.eps_g.sel(learner="a", t=21)
    np.testing.assert_allclose(later, float(learnt), atol=1e-6)


def twice(student):
    return {"a": student, "b": student}


def drifting_truth():
    return to.EnsembleTeachers(to.Teacher(30, drift=0.1), 3, 0.7)


class OwnMomentum(to.Rule):
    def modulation(self, s):
        return to.Momentum(PERCEPTRON, 0.5).modulation(s)


REFUSED = {
    "learns_from names 'c'": lambda: {"learns_from": {"c": "a"}},
    r"learns_from\['a'\] names 'teacher'": lambda: {"learns_from": {"a": ["b", "teacher"]}},
    "is empty": lambda: {"learns_from": {"a": []}},
    "vote names 'c'": lambda: {"vote": ["a", "c"]},
    "twice": lambda: {"vote": ["a", "a"]},
    "must be a list": lambda: {"vote": {"a": 5, "b": 1}},
    "at most 10¹⁵": lambda: {"batch_size": 10**20},
    "has no readout": lambda: {
        "student": {"a": to.Student(30), "b": to.Student(30, readout=[3.0])},
        "observe": {"m": lambda o: (o.readout * o.R[..., 0]).sum(-1)},
    },
    "list of learners": lambda: {"vote": "ab"},
    "must be a dict of them": lambda: {"student": to.Student(30), "vote": ["a"]},
    "outputs": lambda: {"student": {"a": to.Student(30), "b": to.Student(30, 2)}},
    "one module": lambda: {"student": twice(to.Student(30))},
    "in a dict": lambda: {"student": [to.Student(30)]},
    "no entry": lambda: {"rule": {"a": PERCEPTRON}},
    "below 1": lambda: {"rule": to.Momentum(PERCEPTRON, 1)},
    "at least 0": lambda: {"rule": to.Momentum(PERCEPTRON, -0.1)},
    "Momentum twice": lambda: {"rule": to.Momentum(to.Momentum(PERCEPTRON, 0.1), 0.1)},
    "Put it outside": lambda: {"rule": OwnMomentum()},
    "past in_features": lambda: {"rule": to.Averaged(PERCEPTRON, 31)},
    "WeightRule": lambda: {"rule": to.WeightPerturbation(0.1, 0.01)},
    "drift": lambda: {"teacher": to.Teacher(30, drift=31)},
    "drift.*ensemble|ensemble.*drift": lambda: {"teacher": drifting_truth()},
    "batch_size": lambda: {"batch_size": 0},
    "starts must be": lambda: {"starts": "independent"},
    "must have the shape": lambda: {"starts": torch.ones(2, 2, 30)},
    "a variable": lambda: {"observe": {"eps_g": lambda o: o.R[..., 0, 0]}},
    "must return a tensor": lambda: {"observe": {"m": lambda o: o.R}},
    "random": lambda: {"observe": {"m": lambda o: torch.rand_like(o.R[..., 0, 0])}},
    "cannot mix": lambda: {
        "student": {"a": to.Student(30), "b": to.Student(30, activation="erf")},
        "vote": ["a", "b"],
    },
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_input_is_refused_with_its_cause_before_anything_is_logged(cause, tmp_path):
    students, teacher = pair()
    with pytest.raises((ValueError, TypeError), match=cause):
        arguments = {"student": students, "teacher": teacher, "rule": PERCEPTRON} | REFUSED[cause]()
        to.Trainer(**arguments, log_dir=tmp_path / "run").fit(1)
    assert not any(tmp_path.iterdir())


def test_a_rule_may_not_read_another_learner_or_a_drifting_teacher():
    students, teacher = pair(drift=0.1)
    for name, module in ((r"student\['b'\].weight", students["b"]), ("teacher.weight", teacher)):
        rule = Formula(lambda s, module=module: s.target * module.weight[0, 0])
        with pytest.raises(ValueError, match=name):
            to.Trainer(students, teacher, {"a": rule, "b": PERCEPTRON})
