"""Every engine and back end trains a head as torch's own optimiser does."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from problems import assert_same_mean, every_backend, every_pair, fit
from torch import nn

import torchonline as to

N, REPLICAS, T_MAX = 14, 400, 3
RULE = to.GradientRule(
    1.5, readout_eta=0.8, loss=lambda output, y: F.cross_entropy(output, y, reduction="none")
)


def classes(middle=nn.Tanh):
    """A head of two layers, and a teacher that gives the chances of three classes."""
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(2, 4), middle(), nn.Linear(4, 3))
    teacher = to.Teacher(N, 3, head=lambda v: (3 * v).softmax(-1), dtype=torch.float64)
    return to.Student(N, 2, head=head, dtype=torch.float64), teacher


@cache
def by_sgd():
    """R, Q and the head's parameters, for copies of the student that each see their own inputs."""
    student, teacher = classes()
    parameters, _ = torch.func.stack_module_state([student] * REPLICAS)
    weight, head = parameters["weight"], [x for k, x in parameters.items() if k != "weight"]
    groups = [{"params": [weight], "lr": RULE.eta / N}, {"params": head}]
    optimizer = torch.optim.SGD(groups, lr=RULE.readout_eta / N)
    forward = torch.vmap(lambda own, x: torch.func.functional_call(student, own, x))
    for x in torch.randn(T_MAX * N, REPLICAS, N, dtype=torch.float64):
        optimizer.zero_grad()
        F.cross_entropy(forward(parameters, x), teacher(x), reduction="sum").backward()
        optimizer.step()
    found = {"R_matrix": weight @ teacher.weight.T, "Q_matrix": weight @ weight.mT}
    found["readout"] = torch.cat([x.flatten(1) for x in head], 1)
    return {name: values.detach().numpy() for name, values in found.items()}


@every_pair
def test_two_layers_with_cross_entropy_learn_as_by_torch_sgd(engine, backend):
    options = {"engine": engine, "backend": backend, "replicas": REPLICAS}
    final = fit(classes(), RULE, T_MAX, [T_MAX], **options).simulation.isel(t=-1)
    for name, expected in by_sgd().items():
        assert_same_mean(final[name], expected)
    assert_same_mean(*(abs(x - x.mean(0)) for x in (final.R_matrix.values, by_sgd()["R_matrix"])))


def test_a_head_that_does_not_compile_runs_on_torch_with_one_warning():
    class Unusual(nn.Module):
        def forward(self, x):
            return x.asinh()

    with pytest.warns(
        UserWarning, match=r"torch back end, because the operation aten.asinh"
    ) as got:
        trainer = to.Trainer(*classes(middle=Unusual), RULE, theory=None)
        trainer.fit(0.5, times=2)
        result = trainer.fit(1, times=2)
    assert len(got) == 1 and (result.engine, result.backend) == ("overlap", "torch")


@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_equal_units_stay_equal_under_a_head_that_rounds_them_differently(engine):
    """The gradient of a product multiplies the other factors in another order for each unit."""
    torch.manual_seed(0)
    student = to.Student(20, 5, head=lambda u: (2 * u).tanh().prod(-1, keepdim=True))
    student.weight.data[1:] = student.weight.data[0]
    teacher = to.Teacher(20, 2, activation="erf", readout=[1.0, -1.0])
    result = fit((student, teacher), to.GradientRule(0.5), 600, [600], engine=engine, replicas=4)
    assert result.backend == "compiled"
    assert np.ptp(result.simulation.R_matrix.values, axis=-2).max() < 1e-14


class Repelling(to.GradientRule):
    """It also drives apart the 21 weights of the last layer, unless they are equal."""

    def readout_change(self, s):
        last = s.readout[..., -22:-1]
        return super().readout_change(s) + F.pad(2 * (last - last[..., :1]), (504, 1))


@every_backend
def test_equal_hidden_units_stay_equal(backend):
    """A matrix product of this size rounds its equal rows differently."""
    torch.manual_seed(0)
    layers = nn.Linear(1, 21), nn.Tanh(), nn.Linear(21, 21), nn.Tanh(), nn.Linear(21, 1)
    for parameter in (head := nn.Sequential(*layers)).parameters():
        nn.init.constant_(parameter, 0.1)
    problem = to.Student(8, head=head), to.Teacher(8, head=torch.sin)
    result = fit(problem, Repelling(0.5, readout_eta=1.0), 20, [20], backend=backend, replicas=2)
    assert np.ptp(result.simulation.readout.values[..., -22:-1], axis=-1).max() < 1e-12
