"""What the experiments on groups, drift, batches and random starts claim."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
from problems import assert_mean
from scipy.optimize import minimize_scalar
from test_claims import falls, in_standard_errors

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.beyond import batch_size, escape, moving_teacher, mutual, tracking, vote

RUNS = {"replicas": 32, "seed": 0}


def students_lead(curves):
    return curves.eps_g.sel(learner="moving teacher") - curves.eps_g.sel(learner="student")


class TestMovingTeacher:
    @pytest.mark.parametrize(("eta", "sign"), [(0.3, 1), (1.2, -1)])
    @pytest.mark.usefixtures("without_error_estimate")
    def test_a_slow_linear_student_beats_it_and_a_fast_one_does_not(self, eta, sign):
        result = moving_teacher.linear(eta, **RUNS).fit(40, times=2)
        end, theory = result.simulation.isel(t=-1), result.theory.isel(t=-1)
        assert sign * in_standard_errors(students_lead(end)) > 4
        assert_mean(end.eps_g, theory.eps_g, 2 / moving_teacher.N)

        # The steady second moments of b = B − A and j = J − A, at the moving teacher's η = 1.
        truths, tutors, own = moving_teacher.NOISE_VARS.values()
        bb = truths + tutors
        bj = -eta * tutors
        jj = (2 * bj + eta * (bb - 2 * bj + tutors + own)) / (2 - eta)
        np.testing.assert_allclose(theory.eps_g, [bb / 2, jj / 2], rtol=1e-6)

    def test_under_a_non_monotonic_truth_a_slow_student_beats_it_for_a_while(self):
        late = moving_teacher.non_monotonic(0.05, theory=None, **RUNS).fit(150, times=2)
        assert in_standard_errors(students_lead(late.simulation.isel(t=-1))) > 4

    def test_under_a_non_monotonic_truth_the_runs_follow_the_theory(self):
        result = moving_teacher.non_monotonic(0.05, **RUNS).fit(30, times=2)
        end, theory = result.simulation.isel(t=-1), result.theory.isel(t=-1)
        assert_mean(end.eps_g, theory.eps_g, 2 / moving_teacher.N + result.theory.error_estimate)

        # The chance of disagreeing, counted on plain Gaussian fields.
        y, z = np.random.default_rng(0).standard_normal((2, 10**6))
        cosine = theory.R_J.sel(learner="student").item()
        wrong = (
            y * (y * y - moving_teacher.THRESHOLD**2) * (cosine * y + (1 - cosine**2) ** 0.5 * z)
            < 0
        )
        chance = theory.eps_g.sel(learner="student").item()
        assert chance == pytest.approx(wrong.mean(), abs=4 * wrong.std() / 1000)


@pytest.mark.usefixtures("without_error_estimate")
def test_the_vote_gains_most_with_adatron_and_least_with_hebbian_learning():
    results = [vote.voters(rule, **RUNS).fit(10, times=2) for rule in vote.RULES.values()]
    predicted = [vote.share_left(result.theory)[-1] for result in results]
    measured = [vote.share_left(result.simulation)[:, -1] for result in results]
    assert falls([1, *predicted])
    for better, worse in zip(measured, [1, *measured], strict=False):
        assert in_standard_errors(worse - better) > 4
    for found, expected in zip(measured, predicted, strict=True):
        assert_mean(found, expected, 2 / vote.N)


@pytest.mark.usefixtures("without_error_estimate")
class TestMutualLearning:
    @pytest.mark.parametrize("eta", [0.1, 0.5])
    def test_linear_students_end_at_their_mean_weights(self, eta):
        result = mutual.learn("linear", eta, **RUNS)
        for curves in (result.theory, result.simulation):
            np.testing.assert_allclose(curves.eps_mean.sel(t=20), curves.eps_mean.sel(t=1))
        theory = result.theory.sel(learner="a", other_learner="b")
        # Their distance shrinks as exp(−2(2η − 2η²) t).
        left = (theory.eps_g - theory.eps_mean).sel(t=[1, 20]).values
        assert left[1] == pytest.approx(left[0] * math.exp(-4 * eta * (1 - eta) * 19), abs=1e-9)

    def test_sign_students_gain_and_more_so_at_a_small_rate(self):
        gains = []
        for eta in (0.1, 1.0):
            result = mutual.learn("sign", eta, **RUNS)
            errors = result.simulation.eps_g.mean("learner")
            gains.append(errors.sel(t=1) - errors.sel(t=40))
            assert_mean(errors.sel(t=40), result.theory.eps_g.sel(t=40, learner="a"), 2 / mutual.N)
        assert in_standard_errors(gains[1]) > 4
        assert in_standard_errors(gains[0] - gains[1]) > 4


@pytest.mark.usefixtures("without_error_estimate")
class TestTracking:
    @staticmethod
    def steady_error(eta, decay):
        R = eta / (eta + decay + tracking.DRIFT)
        Q = (2 * eta * R + eta**2 * (1 - 2 * R + tracking.NOISE_VAR)) / (2 * (eta + decay) - eta**2)
        return (1 - 2 * R + Q) / 2

    def test_there_is_a_best_rate_and_decay_lowers_its_error(self):
        best = []
        for decay in tracking.DECAYS:
            eta = minimize_scalar(self.steady_error, bounds=(0.01, 1), args=(decay,)).x
            late = []
            for rate in (eta / 2, eta, 2 * eta):
                result = tracking.track(rate, decay, **RUNS)
                expected = self.steady_error(rate, decay)
                assert result.theory.eps_g[-1] == pytest.approx(expected, rel=1e-6)
                late.append(result.simulation.eps_g.sel(t=tracking.LATE).mean("t"))
                assert_mean(late[-1], expected, expected / tracking.N)
            assert min(in_standard_errors(late[side] - late[1]) for side in (0, 2)) > 4
            best.append(late[1])
        assert in_standard_errors(best[0] - best[1]) > 4


@pytest.mark.usefixtures("without_error_estimate")
class TestBatchSize:
    @staticmethod
    def updates(size, factor=1.0, **options):
        result = batch_size.learn(size, factor * batch_size.best_eta(size), **options)
        parts = result.simulation, result.theory
        return [batch_size.updates_needed(part.eps_g, size) for part in parts]

    @pytest.mark.parametrize("size", [4, 64, 1024])
    def test_the_best_rate_needs_a_number_of_updates_that_falls_as_one_over_a_logarithm(self, size):
        measured, predicted = self.updates(size, **RUNS)
        expected = -math.log(batch_size.TARGET) / math.log1p(size / batch_size.N)
        assert predicted == pytest.approx(expected, rel=1e-4)
        assert_mean(measured, expected, expected / batch_size.N)
        assert all(self.updates(size, factor)[1] > predicted for factor in (0.9, 1.1))


@pytest.mark.usefixtures("without_error_estimate")
def test_the_escape_from_a_random_start_takes_a_time_that_grows_as_ln_n():
    sizes, growth = (300, 10_000), 4 * escape.ETA - 24 * escape.ETA**2
    small, large = (
        escape.escape_time(escape.simulate(size, replicas=64, seed=size)) for size in sizes
    )
    longer = math.log(sizes[1] / sizes[0]) / (2 * growth)
    assert_mean(large - small, longer)
    assert in_standard_errors(large - small) > 4
    first, last = (escape.escape_time(escape.predict(size)) for size in sizes)
    assert last - first == pytest.approx(longer, abs=1)  # the spacing of the points
