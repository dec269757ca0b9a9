"""Slow variables, mixing, episodes and named draws, as a user meets them."""

import pickle

import numpy as np
import pytest
import torch
from problems import (
    StopAt,
    assert_mean,
    every_backend,
    every_pair,
    fit,
    linear,
    read_scalars,
    single,
)
from rule_cases import AllAtOnce, Rewarded, outer

import torchonline as to


def written(kind=to.Rule, **parts):
    """A gradient rule with these attributes. The functions among them are its methods."""
    parts = {"modulation": lambda s: 0.3 * (s.target - s.output)} | parts
    methods = {name: staticmethod(x) if callable(x) else x for name, x in parts.items()}
    return type("Written", (kind,), methods)()


def path_of(rule, **options):
    torch.manual_seed(0)
    found = fit(linear(40, 2, noise_var=0.1), rule, 0.8, 3, replicas=2, **options).simulation
    return np.concatenate([found.R_matrix, found.Q_matrix])


@every_pair
def test_features_that_do_nothing_give_the_plain_path(engine, backend):
    def shrinkage(s):
        return 0.5 * s.Q + s.field.tanh()

    options = {"engine": engine, "backend": backend}
    plain = path_of(written(shrinkage=shrinkage), **options)
    for rule in (
        written(to.EpisodeRule, length=1, shrinkage=shrinkage),
        written(mixing=lambda s: torch.zeros(2, 2), shrinkage=shrinkage),
        written(mixing=lambda s: -torch.diag_embed(shrinkage(s))),
        written(
            initial_state=lambda units: torch.tensor([0.5]),
            state_change=lambda s: 0 * s.state,
            shrinkage=lambda s: s.state * s.Q + s.field.tanh(),
        ),
    ):
        np.testing.assert_allclose(path_of(rule, **options), plain, atol=1e-12)


@every_backend
def test_draws_with_one_name_are_shared_and_others_are_not(backend):
    def mean_square_gap(first, second):
        """The weight gains a/N through its shrinkage, and loses b/N through its mixing."""
        rule = written(
            modulation=lambda s: 0 * s.field,
            shrinkage=lambda s: -s.randn(1, first),
            mixing=lambda s: -s.randn(1, second)[..., None],
        )
        found = fit(single(dtype=torch.float64), rule, 0.01, 2, replicas=500, backend=backend)
        return (100 * (found.simulation.l[:, -1].values - 1)) ** 2

    assert mean_square_gap("a", "a").max() < 1e-20
    assert_mean(mean_square_gap("a", "b"), 2)
    assert_mean(mean_square_gap(None, None), 2)


def test_an_episode_of_32_is_a_batch_of_32_if_its_examples_do_not_interact():
    result = fit(linear(80, 1), written(to.EpisodeRule, length=32), 2, 6, replicas=400)
    assert (result.engine, result.backend) == ("overlap", "compiled")
    # Each batch multiplies the mean error by (1 − ηB/N)² + η²B(N + 1)/N².
    factor = (1 - 0.3 * 32 / 80) ** 2 + 0.3**2 * 32 * 81 / 80**2
    assert_mean(result.simulation.eps_g.values, factor ** np.arange(6))


class Predicting(to.EpisodeRule):
    """Only unit 0 learns, so the others' next overlaps follow from the fields. It stores them."""

    length = 2

    def initial_state(self, units):
        return torch.zeros(6)

    def modulation(self, s):
        return s.target * s.field.new_tensor([1, 0, 0])

    def mixing(self, s):
        return 3 * (outer(s.field.sin(), s.target) - outer(s.target, s.field.sin())).triu(-1)

    def state_change(self, s):
        M = torch.eye(3) + self.mixing(s).sum(-3, keepdim=True) / s.N
        learnt = outer(s.field, self.modulation(s)).sum(-3, keepdim=True) / s.N
        predicted = (M @ s.Q_matrix @ M.mT + M @ learnt)[..., 1:, :].flatten(-2)
        return s.N * (predicted - s.state) / self.length


@pytest.mark.parametrize(
    ("engine", "backend", "inputs"),
    [
        ("overlap", "compiled", "gaussian"),  # in blocks of examples
        ("overlap", "compiled", to.GaussianInputs([1, 1 + 1e-6] * 15)),  # with two triangles P
        ("overlap", "torch", to.GaussianInputs([1, 1 + 1e-6] * 15)),
        ("weights", "compiled", "gaussian"),
    ],
)
def test_each_episode_moves_the_overlaps_as_its_own_fields_say(engine, backend, inputs):
    options = {"engine": engine, "backend": backend, "inputs": inputs, "replicas": 2}
    found = fit(single(30, 3), Predicting(), 2, np.arange(2, 61, 2) / 30, **options).simulation
    overlaps = found.Q_matrix.values[:, :, 1:].reshape(2, 30, 6)
    np.testing.assert_allclose(found.rule_state, overlaps, atol=1e-5 * overlaps.max())


def test_an_episode_keeps_the_labels_of_a_custom_teacher():
    class Opposite(to.Teacher):
        def forward(self, x):
            return -super().forward(x)

    def overlaps(kind):
        torch.manual_seed(0)
        pair = to.Student(20, 2), kind(20, 2)
        rule = written(to.EpisodeRule, length=3, modulation=lambda s: s.target.cumsum(-2))
        R = fit(pair, rule, engine="weights", backend="torch", test_size=5).simulation.R_matrix
        return R.diff("t")

    np.testing.assert_allclose(overlaps(Opposite), -overlaps(to.Teacher), atol=1e-12)


def one_state(units):
    return torch.ones(1)


def counting(**parts):
    """A rule whose state is 1 plus the number of examples in the episodes that have ended."""
    parts |= {"initial_state": one_state, "state_change": lambda s: 0 * s.state + s.N}
    return written(to.EpisodeRule, length=4, **parts)


BAD = {
    "initial_state must return a 1-D": written(initial_state=lambda units: torch.ones(2, 2)),
    "state_change must return .* shape of s.state": written(
        initial_state=one_state, state_change=lambda s: s.field
    ),
    "state_change, but no state": written(state_change=lambda s: s.field),
    "reads s.state, but has no slow variables": written(shrinkage=lambda s: s.state),
    "mixing must return .* shape of s.Q_matrix, here": written(mixing=lambda s: s.field),
    "mixing must return .* got 0.5": written(mixing=lambda s: 0.5),
    "f as a tensor with the shape of s.field.* each example of its episode": written(
        to.EpisodeRule, length=3, modulation=lambda s: s.target.sum(-2)
    ),
    "needs an attribute length.* got None": written(to.EpisodeRule),
    **{f"length.* from 1 to 64; got {n}": Rewarded(1.0, n) for n in (0, -2, 2.5, True, 65)},
    "draws 'mask' first as 2 uniform numbers, and then as 1": written(
        modulation=lambda s: s.rand(2, "mask"), shrinkage=lambda s: s.rand(1, "mask")
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_rule_is_refused_before_anything_is_logged(cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        fit(linear(20, 2), BAD[cause], log_dir=tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_wrappers_around_a_stateful_rule_act_as_if_they_were_written_into_it():
    def with_memory(factor, **parts):
        def step(s, state):
            return factor(s.t) * (s.target - s.output + state), 0.5 * s.target

        return written(to.StatefulRule, initial_state=torch.zeros, step=step, **parts)

    wrapped = to.WeightDecay(to.Scheduled(with_memory(lambda t: 1), lambda t: 1 / (2 + t)), 0.3)
    by_hand = with_memory(lambda t: 1 / (2 + t), shrinkage=lambda s: 0.3)
    ours, theirs = (trainer(rule).fit(2, times=3).simulation for rule in (wrapped, by_hand))
    np.testing.assert_allclose(ours.Q_matrix, theirs.Q_matrix, rtol=1e-9)


def test_the_mixing_of_an_unfinished_batch_is_not_dropped():
    run = trainer(written(mixing=lambda s: -outer(s.field, s.field)), batch_size=8)
    run.fit(0.3, times=2)
    with pytest.raises(ValueError, match="ended inside a batch"):
        run.fit(1, rule=written())
    run.fit(0.4, times=2)
    assert run.fit(1, times=2, rule=written()).simulation.eps_g.notnull().all()


def test_a_later_rule_may_have_a_larger_state_than_the_predicted_spread():
    def relaxing(count):
        return written(initial_state=lambda _: torch.ones(count), state_change=lambda s: -s.state)

    run = to.Trainer(*linear(200, 1), relaxing(1), fluctuations=True, backend="torch")
    run.fit(0.02, times=2)
    with pytest.warns(UserWarning, match="No fluctuations from"):
        theory = run.fit(0.04, times=2, rule=relaxing(3)).theory
    assert theory.rule_state_std.notnull().values.tolist() == [[True, False, False]] * 2 + [
        [False] * 3
    ]


def test_episodes_take_no_batch_size(tmp_path):
    with pytest.raises(ValueError, match=r"learns in episodes.* leave batch_size at 1"):
        fit(single(), Rewarded(1.0), batch_size=2, log_dir=tmp_path / "run")
    assert not any(tmp_path.iterdir())


def trainer(rule=AllAtOnce(0.3), **options):  # noqa: B008
    torch.manual_seed(0)
    options = {"replicas": 3, "seed": 1, "theory": None} | options
    return to.Trainer(*linear(40, 2, dtype=torch.float64), rule, **options)


@every_pair
def test_pauses_and_resuming_inside_an_episode_change_no_bit(
    engine, backend, tmp_path, without_pictures
):
    options, times = {"engine": engine, "backend": backend}, np.array([7, 20, 37]) / 40
    whole = trainer(**options).fit(times[-1], times=38).simulation.isel(t=[7, 20, 37])
    stopped = trainer(log_dir=tmp_path, callbacks=[StopAt(0.4)], **options)
    stopped.fit(times[-1], times=times)
    resumed = trainer(log_dir=tmp_path, resume=True, **options).fit(times[-1], times=times)
    assert stopped.t == 0.5 and resumed.simulation.drop_vars("t").equals(whole.drop_vars("t"))


def test_the_state_is_recorded_observed_logged_plotted_and_pickled(tmp_path, without_pictures):
    observe = {"total": lambda o: o.state.sum(-1)}
    first = trainer(log_dir=tmp_path, observe=observe)
    result = first.fit(0.5, times=3)
    state = result.simulation.rule_state.values
    assert (
        state.shape == (3, 3, 2) and (state[:, 0] == 1).all() and (np.diff(state, 1, 1) > 0).all()
    )
    np.testing.assert_allclose(result.simulation.total, state.sum(-1))
    (folder,) = {path.parent for path in tmp_path.rglob("events.out.*")}
    np.testing.assert_allclose(read_scalars(folder)["total"][:, 1], state.sum(-1).mean(0), 1e-6)
    np.testing.assert_allclose(
        read_scalars(folder)["rule_state/1"][:, 1], state.mean(0)[:, 1], 1e-6
    )
    assert result.plot("rule_state") is not None

    original = trainer()
    original.fit(0.5, times=2)  # after 20 examples, two of an episode are waiting
    copy = pickle.loads(pickle.dumps(original))
    assert copy.fit(1, times=3).simulation.identical(original.fit(1, times=3).simulation)


def test_an_episode_goes_on_through_fits_while_the_teacher_drifts():
    rule = counting(modulation=lambda s: s.target * s.R_J)
    run = to.Trainer(to.Student(20, 3), to.Teacher(20, 3, drift=0.5), rule, seed=1, theory=None)
    states = [run.fit(n / 20, times=2).simulation.rule_state[0, -1].item() for n in range(1, 5)]
    assert states == [1, 1, 1, 5]


def test_a_sweep_over_the_length_gives_each_points_own_fit():
    def build(length):
        return trainer(AllAtOnce(0.3, length=length))

    swept = to.sweep(build, {"length": [1, 3]}, t_max=0.5, times=3).simulation
    for length in (1, 3):
        alone = build(length).fit(0.5, times=3).simulation
        np.testing.assert_array_equal(swept.rule_state.sel(length=length), alone.rule_state)


@pytest.mark.parametrize(("readout", "examples"), [(1.0, 4), (-1.0, 6)])
def test_a_later_fit_ends_the_episode_unless_its_labels_would_change(readout, examples):
    student, teacher = linear(20, 1, readout=[1.0])
    run = to.Trainer(student, teacher, counting(), seed=1, theory=None)
    run.fit(6 / 20, times=2)
    other = to.Teacher(20, activation="linear", readout=[readout])
    found = run.fit(10 / 20, times=np.arange(7, 11) / 20, teacher=other).simulation
    counts = found.rule_state.values.ravel()[-4:]
    assert counts.tolist() == [5 if n < 4 + examples else 9 for n in range(7, 11)]
