"""A learner that diverges takes only its pupils with it, and the variables that include it."""

import numpy as np
import pytest
import torch
from problems import Formula, StopAt, assert_mean, every_pair

import torchonline as to

N, ETA, NOISE = 40, 0.5, 0.1
# At finite N a linear unit's error rests at η σ²/(2 (2 − η (1 + 2/N))).
STEADY = ETA * NOISE / (2 * (2 - ETA * (1 + 2 / N)))
OBSERVE = {
    "stable_R": lambda o: o.R[..., -1, -1],
    "bad_is_long": lambda o: (o.Q[..., 0, 0] > 1e3).double(),
}


def trainer(bad, units=1, drift=0.0, **options):
    """The bad learner comes first, where the overlap engine would pass it on to all others."""
    torch.manual_seed(0)
    like = {"activation": "linear", "dtype": torch.float64}
    students = {name: to.Student(N, units, **like) for name in ("bad", "pupil", "stable")}
    teacher = to.Teacher(N, units, noise_var=NOISE, drift=drift, **like)
    rules = {"bad": bad, "pupil": to.GradientRule(ETA), "stable": to.GradientRule(ETA)}
    options = {"replicas": 64, "seed": 1, "theory": None} | options
    return to.Trainer(students, teacher, rules, learns_from={"pupil": "bad"}, **options)


OVERFLOWS = to.GradientRule(3000.0)
TURNS_NAN = Formula(lambda s: torch.where(s.t > 1, torch.nan, 0 * s.field))


@every_pair
@pytest.mark.parametrize(("bad", "units"), [(OVERFLOWS, 1), (TURNS_NAN, 1), (OVERFLOWS, 4)])
def test_an_independent_learner_keeps_its_steady_error(bad, units, engine, backend):
    own = trainer(bad, units, engine=engine, backend=backend, test_size=50)
    with pytest.warns(to.DivergenceWarning, match="64 replicas of 'bad', 'pupil' diverged"):
        own.fit(12, times=[0, 12])
    result = own.fit(14, times=[14]).simulation.isel(t=[1, 2])
    for name in ("eps_g", "eps_test"):
        assert_mean(result[name].sel(learner="stable"), units * STEADY)
    assert result.sel(learner=["bad", "pupil"]).to_dataarray().isnull().all()
    assert result.cosine_between.notnull().sum(["learner", "other_learner"]).max() == 1
    finite = [bool(student.weight.isfinite().all()) for student in own.student.values()]
    assert finite == [False, False, True]


@pytest.mark.parametrize("vote", [["stable"], ["stable", "pupil"]])
def test_votes_and_observables_are_nan_only_if_they_include_it(vote):
    own = trainer(OVERFLOWS, drift=0.01, vote=vote, observe=OBSERVE, replicas=3)
    with pytest.warns(to.DivergenceWarning):
        end = own.fit(12, times=2).simulation.isel(t=-1)
    stable = end.sel(learner="stable")
    np.testing.assert_allclose(end.stable_R, stable.R, equal_nan=False)
    assert end.bad_is_long.isnull().all() and own.teacher.weight.isfinite().all()
    for name in ("eps_vote", "eps_mean"):
        np.testing.assert_allclose(end[name], stable.eps_g * (1 if len(vote) == 1 else np.nan))


def test_a_new_pupil_of_a_diverged_learner_is_nan_also_when_resumed(tmp_path, without_pictures):
    def run(folder, *callbacks):
        own = trainer(TURNS_NAN, replicas=2, log_dir=folder, resume=True, callbacks=callbacks)
        with pytest.warns(to.DivergenceWarning):
            own.fit(3, times=4)
        if not callbacks:
            return own.fit(4, times=2, learns_from={"stable": "pupil"}).simulation
        return None

    run(tmp_path / "broken", StopAt(2))
    resumed = run(tmp_path / "broken")
    assert resumed.identical(run(tmp_path / "whole"))
    assert resumed.eps_g.sel(learner="stable").notnull().values.tolist() == [[1, 1, 1, 1, 0]] * 2
