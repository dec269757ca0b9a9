import copy

import numpy as np
import pytest
import torch
from problems import assert_mean, fit, linear, single

import torchonline as to

PLAIN = {"engine": "weights", "backend": "torch"}


@pytest.mark.parametrize(
    "options", [{"activation": "linear"}, {"activation": "erf", "readout": "sum"}]
)
def test_sgd_is_the_gradient_rule(options):
    student, teacher = single(40, 2, noise_var=0.1, dtype=torch.float64, **options)
    twin, sgd = copy.deepcopy(student), to.TorchOptimizer(torch.optim.SGD, lr=0.5 / 40)
    ours = fit((student, teacher), to.GradientRule(0.5), 3, replicas=3, **PLAIN)
    theirs = fit((twin, teacher), sgd, 3, replicas=3, theory="auto")
    assert (theirs.engine, theirs.backend, theirs.theory) == ("weights", "torch", None)
    np.testing.assert_allclose(ours.simulation.eps_g, theirs.simulation.eps_g, rtol=1e-10)
    assert torch.allclose(student.weight, twin.weight, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.RMSprop, {"weight_decay": 0.1}),
    ],
)
def test_each_replica_is_a_plain_torch_loop_of_its_own(optimizer, options):
    student, teacher = linear(12, 2, dtype=torch.float64)
    start, x = copy.deepcopy(student), torch.randn(20, 3, 12, dtype=torch.float64)
    shown = []

    class Showing(to.TorchOptimizer):
        def update(self, weight, x, s, state):
            if len(x) == 3:  # not the checks' batch
                shown.append(x.clone())
            return super().update(weight, x, s, state)

    rule = Showing(optimizer, lr=0.01, **options)
    trainer = to.Trainer(student, teacher, rule, replicas=3, inputs=x.flatten(0, 1))
    trainer.fit(1, times=2)
    result = trainer.fit(2, times=2)
    for replica in range(3):
        plain = copy.deepcopy(start)
        stepper = optimizer(plain.parameters(), lr=0.01, **options)
        for inputs in shown:
            stepper.zero_grad()
            (0.5 * (teacher(inputs[replica]) - plain(inputs[replica])).square().sum()).backward()
            stepper.step()
        overlaps = (plain.weight @ teacher.weight.T).detach().numpy()
        np.testing.assert_allclose(result.simulation.R_matrix[replica, -1], overlaps, atol=1e-10)


N, M = 6, 2
FACTORS = {
    "gradient": (to.GradientRule, N + 2),
    "node": (lambda eta: to.SNP(eta, 1e-8), (M + 2) * (N + 2)),
    "weight": (lambda eta: to.WeightPerturbation(eta, 1e-8), (M * N + 2) * (N + 2)),
}


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize("relative_rate", [0.5, 1.5])
def test_the_best_error_factor_of_one_example(name, relative_rate):
    """The factor is 1 + aη + bη², so two rates determine it."""
    make, c = FACTORS[name]
    result = fit(
        linear(N, M), make(relative_rate * N / c), 1 / N, [1 / N], replicas=300_000, **PLAIN
    )
    factors = result.simulation.eps_g.values[:, -1] / M  # the error starts at M
    assert_mean(factors, 1 - relative_rate * (2 - relative_rate) / c)


class Oja(to.WeightRule):
    def update(self, weight, x, s, state):
        y = s.field.unsqueeze(-1)
        return 0.005 * y * (x.unsqueeze(-2) - y * weight), state


def test_a_users_weight_rule_finds_the_principal_component():
    student, teacher = linear(10, 1)
    scales = torch.tensor([2.0] + [0.5] * 9)
    fit(
        (student, teacher),
        Oja(),
        150,
        inputs=lambda count, g: scales * torch.randn(count, 10, generator=g),
    )
    assert student.weight[0, 0].abs() > 0.97


@pytest.mark.parametrize(
    "choice", [{"engine": "overlap"}, {"backend": "compiled"}, {"theory": "numeric"}]
)
def test_what_a_weight_rule_cannot_run_on(choice):
    with pytest.raises(ValueError, match="WeightRule"):
        fit(linear(), Oja(), **choice)


def test_a_weight_rule_may_not_write_into_the_weights():
    class InPlace(to.WeightRule):
        def update(self, weight, x, s, state):
            return weight.mul_(0.1), state

    with pytest.raises(ValueError, match="writes into weight"):
        fit(linear(), InPlace())


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (torch.optim.LBFGS, {}, "elementwise"),
        ("adam", {}, "class such as torch.optim.Adam"),
        (torch.optim.Adam, {"lr": -1}, "learning rate"),
        (torch.optim.Adam, {"learning_rate": 1}, "learning_rate"),
    ],
)
def test_bad_optimisers(optimizer, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to.TorchOptimizer(optimizer, **options)
