"""Inputs other than Gaussian ones, and teachers with code of their own."""

import copy

import numpy as np
import pytest
import torch
from problems import assert_mean, every_backend, fit, linear, single

import torchonline as to


@every_backend
@pytest.mark.filterwarnings("ignore:The result has NaN for eps_g")
def test_binary_inputs_are_independent_signs(backend):
    n = 37
    student, teacher = single(n, dtype=torch.float64)
    teacher.weight.copy_(torch.eye(n)[0] + torch.eye(n)[32] + torch.eye(n)[36])
    student.initialize(teacher, Q=0)
    result = fit(
        (student, teacher), to.Hebbian(n), 1 / n, 2, replicas=4000, inputs="binary", backend=backend
    )
    assert set(student.weight.detach().round(decimals=9).flatten().tolist()) == {-1, 1}
    assert np.allclose(result.simulation.Q[:, 1], n)
    assert_mean(result.simulation.R[:, 1], 1.5)  # the mean size of a sum of three signs


@every_backend
def test_binary_inputs_keep_the_gaussian_theory(backend):
    options = {"replicas": 32, "inputs": "binary", "theory": "auto", "test_size": 500}
    result = fit(single(500), to.PerceptronRule(1.0), 3, [1, 3], backend=backend, **options)
    assert result.engine == "weights"
    assert_mean(result.simulation.eps_g, result.theory.eps_g)
    assert_mean(result.simulation.eps_test - result.simulation.eps_g, 0)


@every_backend
def test_data_is_sampled_uniformly_with_replacement(backend):
    student, teacher = linear(4, 1)
    teacher.weight.copy_(torch.tensor([1.0, 2, 4, 8]))
    student.initialize(teacher, Q=0)
    options = {"replicas": 6000, "inputs": torch.eye(4)[:3], "backend": backend, "theory": "auto"}
    result = fit((student, teacher), to.GradientRule(4.0), 0.5, 2, test_size=3000, **options)
    # Each example sets one weight, so R tells which of the rows a replica has seen.
    seen = result.simulation.R.values[:, 1].round()
    for overlap, ways in {1: 1, 4: 1, 16: 1, 5: 2, 17: 2, 20: 2}.items():
        assert_mean(seen == overlap, ways / 9)
    assert np.allclose(result.simulation.eps_train[:, 0], np.mean([0.5, 2, 8]))
    assert "eps_g" not in result.simulation and result.theory is None
    assert "data set" in result.theory_note


@every_backend
@pytest.mark.parametrize(
    "given",
    [
        torch.Tensor.numpy,
        torch.Tensor.double,
        torch.Tensor.long,
        lambda x: np.asfortranarray(x.numpy().astype(np.int8)),
        lambda x: x.T.contiguous().T.requires_grad_(),
    ],
)
def test_data_as_people_hold_it(given, backend):
    data, problem = torch.randint(-3, 4, (9, 20)).float(), linear(20)
    clean, other = (
        fit(copy.deepcopy(problem), to.GradientRule(0.1), inputs=inputs, backend=backend).simulation
        for inputs in (data, given(data))
    )
    assert clean.identical(other)


@pytest.mark.filterwarnings("ignore:The result has NaN for eps_g")
def test_a_callable_may_refill_its_tensor():
    problem, buffer = single(10, dtype=torch.float64), torch.empty(10**4, 10, dtype=torch.float64)

    def refill(count, generator):
        return buffer[:count].normal_(generator=generator)

    def overlaps(inputs):
        # With a callback, each point's test inputs are drawn before the training goes on.
        options = {"inputs": inputs, "test_size": 100, "callbacks": [to.Callback()]}
        return fit(copy.deepcopy(problem), to.Hebbian(1.0), **options).simulation.R

    assert overlaps(refill).equals(overlaps(lambda *given: refill(*given).clone()))


def test_a_callable_is_given_a_seeded_generator():
    def stretched(count, generator):
        return 2 * torch.randn(count, 50, generator=generator).numpy()

    problem = linear(50, 1)
    options = {"inputs": stretched, "theory": "auto", "replicas": 500}
    first, second = (
        fit(copy.deepcopy(problem), to.GradientRule(0.1), 2, **options) for _ in range(2)
    )
    assert first.simulation.identical(second.simulation)
    assert (first.backend, first.theory) == ("torch", None) and "callable" in first.theory_note
    assert_mean(first.simulation.R[:, -1], 1 - (1 - 0.4 / 50) ** 100)


@pytest.mark.parametrize(
    "inputs", ["binary", torch.ones(2, 100), lambda count, _: torch.ones(count, 100)]
)
def test_the_overlap_engine_refuses_them_all(inputs):
    with pytest.raises(ValueError, match="exact for Gaussian inputs only"):
        fit(single(), to.Hebbian(1.0), inputs=inputs, engine="overlap")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (torch.ones(5, 99), r"in_features=100.*got \(5, 99\)"),
        (torch.ones(100), r"\[P, N\]"),
        (np.ones((0, 100)), "empty"),
        (torch.full((2, 100), torch.nan), "200 NaN"),
        (lambda count, _: torch.ones(100, count), r"shape \[count, N\]"),
        (lambda count, _: None, "NoneType"),
        ("gausian", "'gaussian', 'binary'.*Did you mean 'gaussian'"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(ValueError, match=message):
        to.Trainer(*single(), to.Hebbian(1.0), inputs=inputs)


def test_a_callable_that_fails_in_mid_run_leaves_the_trainer_as_it_was(tmp_path):
    calls = []

    def sampler(count, generator):
        calls.append(count)
        broken = is_broken and sum(count > 100 for count in calls) == 3
        return torch.randn(count, 99 if broken else 100, generator=generator)

    def run(with_failure, folder):
        nonlocal is_broken
        torch.manual_seed(0)
        trainer = to.Trainer(*single(), to.Hebbian(1.0), inputs=sampler, log_dir=tmp_path / folder)
        trainer.fit(1)
        if with_failure:
            weight, is_broken = trainer.student.weight.clone(), True
            calls.clear()
            with pytest.raises(ValueError, match="must return a tensor of shape"):
                trainer.fit(40)
            assert trainer.t == 1 and torch.equal(weight, trainer.student.weight)
            is_broken = False
        return trainer.fit(2).simulation

    is_broken = False
    assert run(True, "broken").identical(run(False, "whole"))


class Contrary(to.Teacher):
    def forward(self, x):
        return -super().forward(x)


class ContraryField(to.Teacher):
    def field(self, x):
        return -super().field(x)


def hooked(n):
    teacher = to.Teacher(n)
    teacher.register_forward_hook(lambda module, arguments, output: -output)
    return teacher


@pytest.mark.parametrize("make", [Contrary, ContraryField, hooked])
def test_a_teacher_with_its_own_code_is_really_called(make):
    result = fit((to.Student(50), make(50)), to.Hebbian(1.0), 20, theory="auto", test_size=500)
    assert (result.engine, result.backend, result.theory) == ("weights", "torch", None)
    assert "its own methods" in result.theory_note and "eps_g" not in result.simulation
    assert result.simulation.R_J[0, -1] < -0.9 and result.simulation.eps_test[0, -1] < 0.2
    with pytest.raises(ValueError, match="its own methods"):
        fit((to.Student(50), make(50)), to.Hebbian(1.0), backend="compiled")


def test_the_seed_fixes_code_that_draws_from_the_global_generators(tmp_path):
    class Noisy(to.Teacher):
        def forward(self, x):
            return super().forward(x) + torch.randn(len(x), 1)

    def run(**options):
        problem = copy.deepcopy((student, teacher))
        result = fit(
            problem, to.GradientRule(0.8), 5, [1, 5], inputs=inputs, replicas=2000, **options
        )
        return result.simulation

    def inputs(count, generator):
        return np.random.randn(count, 10)

    student, clean = linear(10, 1)
    teacher = Noisy(10, activation="linear")
    teacher.load_state_dict(clean.state_dict())
    before = torch.get_rng_state()
    plain, logged = run(), run(log_dir=tmp_path)
    assert plain.identical(logged) and not plain.identical(run(seed=2))
    exact = to.theory.hara.finite_size_gradient_error([1, 5], in_features=10, eta=0.8, noise_var=1)
    assert_mean(0.5 * (1 - 2 * plain.R + plain.Q), exact)
    assert torch.equal(before, torch.get_rng_state())


def test_a_subclass_that_only_sets_weights_keeps_the_fast_path():
    class Sparse(to.Teacher):
        def __init__(self, n):
            super().__init__(n)
            self.weight[:, 5:] = 0

    assert fit((to.Student(50), Sparse(50)), to.Hebbian(1.0)).backend == "compiled"


def test_students_and_ensembles_with_their_own_code_are_refused():
    class Biased(to.Student):
        def field(self, x):
            return super().field(x) + 1

    with pytest.raises(TypeError, match=r"overrides field.*WeightRule"):
        to.Trainer(Biased(9), to.Teacher(9), to.Hebbian(1.0))
    with pytest.raises(TypeError, match=r"teacher\.truth, a Contrary, overrides forward"):
        to.Trainer(to.Student(9), to.EnsembleTeachers(Contrary(9), 2, 0.5), to.Hebbian(1.0))
