"""Heads and losses, as a user meets them: the modules, the signals, the files and bad input."""

import copy
import pickle
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import assert_mean, fit, read_scalars, trainer_for
from scipy.stats import norm
from torch import nn

import torchonline as to

N = 40
BOTH = to.GradientRule(0.5, readout_eta=0.3)


def two_layers(units=2, outputs=2, width=3):
    return nn.Sequential(nn.Linear(units, width), nn.Tanh(), nn.Linear(width, outputs))


def pair(head=None, dtype=None, teacher_head=torch.sin):
    teacher = to.Teacher(N, 2, head=teacher_head, dtype=dtype)
    return to.Student(N, 2, head=two_layers() if head is None else head, dtype=dtype), teacher


def flat(head):
    return torch.cat([x.detach().flatten() for x in head.parameters() if x.requires_grad])


def quartic(output, target):
    return (output - target).pow(4).sum(-1)


@settings(max_examples=6)
@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_steps_on_given_inputs_are_those_of_torch_sgd(seed, units, outputs, has_loss):
    torch.manual_seed(seed)
    head, x = two_layers(units, outputs).double(), torch.randn(1, N, dtype=torch.float64) / 3
    head[0].bias.requires_grad_(False)
    teacher = to.Teacher(N, 2, head=two_layers(2, outputs), dtype=torch.float64)
    student = to.Student(N, units, head=head, dtype=torch.float64)
    plain = copy.deepcopy(student)
    groups = [{"params": [plain.weight], "lr": 0.5 / N}, {"params": plain.head.parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.3 / N)
    for _ in range(10):
        optimizer.zero_grad()
        gap = plain(x) - teacher(x).detach()
        (gap.pow(4) if has_loss else gap.square() / 2).sum().backward()
        optimizer.step()
    rule = to.GradientRule(0.5, readout_eta=0.3, loss=quartic if has_loss else None)
    result = fit((student, teacher), rule, 10 / N, 2, inputs=x, backend="torch", replicas=2)
    torch.testing.assert_close(student.state_dict()["weight"], plain.weight, rtol=1e-9, atol=1e-12)
    torch.testing.assert_close(flat(head), flat(plain.head), rtol=1e-9, atol=1e-12)
    assert result.simulation.readout.dims == ("replica", "t", "parameter")
    np.testing.assert_allclose(result.simulation.readout[1, -1], flat(plain.head), 1e-9)


def test_a_loss_is_differentiated_once_for_both_layers():
    modules = [kind(N, 2, activation="erf", readout="sum") for kind in (to.Student, to.Teacher)]
    rule = to.GradientRule(0.1, readout_eta=0.1, loss=quartic)
    with mock.patch("torch.autograd.grad", wraps=torch.autograd.grad) as grad:
        fit(modules, rule, 100 / N, 2, backend="torch")
    assert grad.call_count // 100 == 1  # the checks and the trace add about a dozen


def tied_layers():
    """A layer that is used twice, and one that shares its weight, which is not contiguous."""
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    first.weight = second.weight = nn.Parameter(torch.randn(2, 2).T)
    return nn.Sequential(first, nn.Tanh(), first, second, nn.Sigmoid()).double()


def binary_cross_entropy(output, target):
    return nn.functional.binary_cross_entropy(output, target, reduction="none").sum(-1)


@pytest.mark.parametrize("backend", ["torch", "compiled"])
def test_tied_layers_learn_labels_of_0_and_1_as_by_torch_sgd(backend):
    x, y = torch.randn(4, N).double(), torch.eye(2).repeat(2, 1).double()
    student = to.Student(N, 2, head=tied_layers(), dtype=torch.float64)
    plain = copy.deepcopy(student)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5 / N)
    for row, label in zip(x.split(1), y.split(1), strict=True):
        optimizer.zero_grad()
        binary_cross_entropy(plain(row), label).backward()
        optimizer.step()
    rule = to.GradientRule(0.5, readout_eta=0.5, loss=binary_cross_entropy)
    fit((student, to.Data(x, y, order="cyclic")), rule, 4 / N, 2, backend=backend, theory=None)
    torch.testing.assert_close(student.weight, plain.weight, rtol=1e-9, atol=1e-12)
    torch.testing.assert_close(flat(student.head), flat(plain.head), rtol=1e-9, atol=1e-12)


def test_clusters_give_a_loss_their_own_labels_and_a_classifier_only_signs():
    clusters = to.Clusters(torch.eye(2, N), [0.0, 1.0])
    rule = to.Momentum(to.GradientRule(1.0, loss=binary_cross_entropy), 0.5)
    fit((to.Student(N, activation=torch.sigmoid), clusters), rule, 2 / N, 2, backend="compiled")
    with pytest.raises(ValueError, match="labels must be"):
        to.Trainer(to.Student(N, head=to.Bias(0, "sign")), clusters, to.Hebbian(1.0))


@pytest.mark.parametrize("inputs", ["gaussian", to.TrainingSet(5)])
def test_a_diverged_head_gives_nan_also_where_the_loss_refuses_nan(inputs):
    student = to.Student(N, head=nn.Sequential(nn.Linear(1, 1), nn.Sigmoid()))
    rule = to.GradientRule(1e200, readout_eta=1e200, loss=binary_cross_entropy)
    options = {"errors": {"loss": binary_cross_entropy}, "backend": "torch", "theory": None}
    teacher = to.Teacher(N, head=lambda u: u > 0)
    trainer = trainer_for((student, teacher), rule, inputs=inputs, **options)
    with pytest.warns(to.DivergenceWarning):
        trainer.fit(3 / N, times=2)
        loss = trainer.fit(6 / N, times=2).simulation.loss[0]
    assert loss.isnull().values.tolist() == [False, True, True]


@pytest.mark.parametrize("change", ["layer", "setting", "freeze", "number"])
def test_a_callback_that_changes_a_head_is_refused_and_the_training_so_far_is_kept(change):
    gain, head = [1.0], nn.Sequential(nn.LeakyReLU(), nn.Linear(2, 2))
    changes = {
        "layer": lambda: head.__setitem__(0, nn.Tanh()),
        "setting": lambda: setattr(head[0], "negative_slope", 0.5),
        "freeze": lambda: head[1].bias.requires_grad_(False),
        "number": lambda: gain.append(2.0),
    }

    class Change(to.Callback):
        def on_point(self, event):
            if event.t:
                changes[change]()

    watch = {"other": to.Teacher(N, 2, head=lambda u: gain[-1] * u)}
    options = {"watch": watch, "callbacks": [Change()], "backend": "torch", "theory": None}
    trainer = trainer_for(pair(head), BOTH, **options)
    with pytest.raises(RuntimeError, match=r"A callback changed .*head"):
        trainer.fit(4 / N, times=3)
    trained = trainer.result.simulation.readout[0, -1]
    np.testing.assert_allclose(flat(head.requires_grad_()), trained, 1e-6)


@dataclass(frozen=True)
class FromSlope(to.Rule):
    def modulation(self, s):
        return 0.5 * (s.target - s.output) * s.slope

    def readout_change(self, s):
        return 0.3 * s.backward(s.target - s.output)[1]


def test_a_head_that_restates_a_committee_learns_as_the_committee_does():
    class Erf(nn.Module):
        def forward(self, u):
            return torch.erf(u / 2**0.5)

    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, -0.5]])
    teacher = to.Teacher(N, 2, activation="erf", readout="sum")
    built_in = to.Student(N, 2, activation="erf", readout=[1.0, -0.5])
    own = to.Student(N, 2, head=nn.Sequential(Erf(), layer))
    own.weight.data = built_in.weight.data.clone()
    ours, theirs = (fit((x, teacher), FromSlope()).simulation for x in (own, built_in))
    np.testing.assert_allclose(ours.readout, theirs.readout, 1e-6)
    np.testing.assert_allclose(ours.Q_matrix, theirs.Q_matrix, 1e-6)


def test_a_head_of_signs_takes_flips_and_noise_on_its_field():
    @dataclass(frozen=True)
    class MeanLabel(to.Rule):
        def modulation(self, s):
            return 0 * s.field

        def readout_change(self, s):
            return s.target

    options = {"noise_var": 3.0, "flip_prob": 0.1, "orthonormal": True}
    teacher = to.Teacher(N, head=to.Bias(1.0, "sign"), **options)
    result = fit((to.Student(N, head=to.Bias(0, "sign")), teacher), MeanLabel(), 10, replicas=64)
    assert_mean(result.simulation.readout[:, -1, 0] / 10, 0.8 * (2 * norm.cdf(1 / 2) - 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_head_may_have_another_dtype_than_its_student(dtype):
    other = torch.float32 if dtype == torch.float64 else torch.float64
    matrix = torch.randn(2, 2, dtype=other)
    student, teacher = pair(two_layers().to(other), dtype, lambda u: u @ matrix)
    x = torch.randn(3, 5, N, dtype=dtype)
    assert student(x).dtype == teacher(x).dtype == dtype and student(x).shape == (3, 5, 2)
    result = fit((student, teacher), BOTH, backend="torch")
    assert flat(student.head).dtype == other
    np.testing.assert_allclose(flat(student.head), result.simulation.readout[0, -1], 1e-6)


def test_a_head_is_logged_stored_and_resumed(tmp_path, without_pictures):
    class Stop(to.Callback):
        def on_point(self, event):
            return event.t >= 1

    def run(folder, head=None, **options):
        torch.manual_seed(0)
        student, teacher = pair(teacher_head=head or torch.sin)
        options |= {"log_dir": tmp_path / folder, "resume": True, "replicas": 2}
        return fit((student, teacher), BOTH, 2.0, **options), student

    whole, student = run("whole")
    assert len(run("parts", callbacks=[Stop()])[0].simulation.t) < 5
    with pytest.raises(ValueError, match="other settings"):
        run("parts", torch.cos)
    resumed, same = run("parts")
    assert resumed.simulation.equals(whole.simulation)
    assert flat(same.head).equal(flat(student.head))
    assert to.load(tmp_path / "whole").simulation.readout.equals(whole.simulation.readout)
    assert "readout/0" in read_scalars(tmp_path / "whole" / "simulation")
    x = torch.randn(3, N)
    assert pickle.loads(pickle.dumps(student))(x).equal(student(x))


def test_replicas_keep_their_own_heads_until_the_user_changes_the_module():
    student, teacher = pair()
    trainer = trainer_for((student, teacher), BOTH, replicas=3, theory=None)
    first = trainer.fit(1, times=2).simulation.readout[:, -1]
    second = trainer.fit(1 + 1 / N, times=2).simulation.readout[:, -1]
    assert abs(second - first).max() < 0.2 * abs(first[0] - first[1]).max() + 3 / N
    assert not second[0].equals(second[1])
    nn.init.constant_(student.head[2].bias, 7.0)
    third = trainer.fit(1 + 2 / N, times=2).simulation.readout[:, -1]
    np.testing.assert_allclose(third[:, -2:], 7, atol=0.2)


def test_a_sweep_joins_heads_and_refuses_one_that_two_points_train():
    shared = two_layers()

    def build(width, readout_eta=0.3):
        problem = pair(two_layers(width=width) if width else shared)
        return trainer_for(problem, to.GradientRule(0.5, readout_eta=readout_eta), theory=None)

    result = to.sweep(build, {"width": [1, 3]}, t_max=0.5, times=2).simulation
    assert result.readout.count("parameter").values.ravel().tolist() == [7, 7, 17, 17]
    with pytest.raises(ValueError, match="Make the head inside build"):
        to.sweep(build, {"width": [0], "readout_eta": [0.3, 0.4]}, t_max=0.5, times=2)


def test_checking_a_rule_leaves_the_head_as_it_was():
    student, teacher = pair(to.Bias([0.1, 0.2], "erf"))
    assert to.check_rule(BOTH, student, teacher, t_max=0.25, replicas=4).pure
    assert flat(student.head).tolist() == [0.1, 0.2]


@dataclass(frozen=True)
class Reading(to.Rule):
    read: object

    def modulation(self, s):
        return self.read(s)


class WithMask(nn.Linear):
    def forward(self, u):
        u = super().forward(u)
        return u + u[u > 100].sum()


def with_weight(layer, weight):
    layer.weight = nn.Parameter(weight)
    return layer


def with_a_result():
    layer = nn.Linear(2, 2)
    layer.last = layer(torch.ones(2))
    return layer


SHARED = torch.eye(2)


@pytest.mark.parametrize(
    ("head", "rule", "message"),
    [
        (
            nn.Sequential(*(with_weight(nn.Linear(2, 2), x) for x in (SHARED, SHARED.T))),
            BOTH,
            "two parameters in the same memory",
        ),
        (with_weight(nn.Linear(2, 2), 1j * SHARED), BOTH, "complex parameters"),
        (with_a_result(), BOTH, "student.head cannot be copied"),
        (lambda u: u.relux(), BOTH, "student.head fails on fields"),
        (nn.Softmax(0), BOTH, "student.head mixes the batch"),
        (lambda u: u - u.mean(), BOTH, "student.head mixes the batch"),
        (nn.Dropout(), BOTH, r"draws random numbers.*head.eval\(\)"),
        (lambda u: u + np.random.rand(), BOTH, "draws random numbers"),
        (nn.BatchNorm1d(2), BOTH, r"changes its buffer running_mean.*head.eval\(\)"),
        (nn.Linear(3, 2), BOTH, "with the width units=2"),
        (to.Bias([0, 0, 0]), BOTH, "3 values got 2 fields"),
        (nn.Linear(2, 3), BOTH, "teacher has 2 outputs.*student has 3"),
        (lambda u: u.sum(-1), BOTH, r"\[batch, outputs\].*keepdim"),
        (torch.log, BOTH, "returns NaN"),
        (two_layers(width=500), BOTH, "2,502 trainable parameters, and at most 2,000"),
        (WithMask(2, 2), BOTH, "other parameters for each replica"),
        (torch.tanh, BOTH, "the student has none.*trainable parameters"),
        (torch.tanh, Reading(lambda s: s.hidden), "s.hidden, which a student with a head"),
        (torch.tanh, Reading(lambda s: s.slope), r"2 outputs.*s.backward\(error\)\[0\]"),
        (torch.tanh, Reading(lambda s: s.backward(s.t)[0]), "shape of s.output"),
        (torch.tanh, to.GradientRule(1, loss=nn.MSELoss()), "one number for each example"),
        (torch.tanh, to.GradientRule(1, loss=lambda y, t: (y - t) ** 2), r"\.sum\(-1\)"),
        (torch.tanh, to.GradientRule(1, loss=lambda y, t: (y > t).sum(-1)), "no gradient"),
        (torch.tanh, to.GradientRule(1, loss=lambda y, t: (y * y.mean()).sum(-1)), "the batch"),
    ],
)
def test_bad_input_is_refused_before_anything_is_logged(head, rule, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit(pair(head), rule, log_dir=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_head_stands_alone_and_belongs_to_one_network():
    for other in ({"activation": "sign"}, {"readout": "sum"}):
        for kind in (to.Student, to.Teacher):
            with pytest.raises(ValueError, match="takes the place of activation and readout"):
                kind(N, 2, head=torch.tanh, **other)
    with pytest.raises(ValueError, match="real-valued"):
        to.Teacher(N, head=to.Bias(0.5, "erf"), flip_prob=0.1)
    head = two_layers()
    with pytest.raises(ValueError, match="share the parameters of a head"):
        fit(pair(head, teacher_head=head), BOTH)
    with pytest.raises(ValueError, match=r"teacher.head reads student.head.0.weight"):
        fit(pair(head, teacher_head=lambda u: head(u)), BOTH)
    with pytest.raises(ValueError, match="seems to answer only ±1"):
        fit(pair(lambda u: u / u.abs(), teacher_head=to.sgn), to.Hebbian(1.0))


def test_a_head_may_hold_a_sparse_matrix():
    def errors(matrix):
        torch.manual_seed(0)
        teacher = to.Teacher(30, head=lambda u: (matrix @ u.T).T.tanh())
        student = to.Student(30, activation="erf")
        return fit((student, teacher), to.GradientRule(0.1), backend="torch").simulation.eps_g

    matrix = torch.full((1, 1), 2.0, dtype=torch.float64)
    assert np.allclose(errors(matrix.to_sparse()), errors(matrix))
