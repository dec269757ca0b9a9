"""How often a rule is traced and compiled, and what happens when it cannot be."""

import copy
import gc
import os
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from compiled_cases import checked
from problems import Formula, Margin, assert_mean, fit, linear, run_python, single

import torchonline as to
from torchonline.compiler import cpu, operations, trace, tracer
from torchonline.dynamics.checks import rule_check
from torchonline.dynamics.integrals.kernel import LineKernel
from torchonline.engines.rescaling import rescaling_for
from torchonline.theory.averages.runner import RuleRunner
from torchonline.theory.budget import Budget


def test_a_sweep_over_parameters_compiles_once():
    @dataclass(frozen=True)
    class Copy(to.Rule):
        eta: float

        def modulation(self, s):
            return self.eta * s.target * (s.target * s.field <= 0)

    rules = [to.PerceptronRule(0.2), Copy(1), Copy(0.0), Copy(np.float64(0.3))]
    assert len({trace(checked(rule, *single(n))) for rule in rules for n in (30, 50)}) == 1


def test_the_number_zero_is_not_taken_for_slot_zero():
    formulas = [
        lambda s: s.target.relu(),
        lambda s: torch.where(s.target < s.field, s.field, s.target),  # the field is in slot 0
    ]
    assert len({trace(checked(Formula(x), *linear(units=1))) for x in formulas}) == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_shared_trace_is_the_one_that_the_rule_would_get_alone(monkeypatch):
    @torch.jit.script
    def scale_in_place(x: torch.Tensor, c: float):
        return x.mul_(c)

    def through_numpy(s, c):
        factor = torch.zeros(1)
        factor.numpy()[0] = c
        return factor * s.target

    def into_a_constant(s, c):
        f = torch.full((len(s.field), 2), c, dtype=torch.float64)
        f[:, :1] = s.target
        return f.sum(-1, keepdim=True)

    formulas = [
        lambda s, c: c * s.target * (s.target * s.field <= c) + (1.5 - c - s.field) / (c + 1),
        lambda s, c: s.target * c if c > 1 else s.field * c,
        lambda s, c: s.target.add(c, alpha=c) + torch.ones_like(s.field) * c,
        lambda s, c: s.field.abs() ** c + s.field.clamp(max=c),
        lambda s, c: torch.tensor(c) * s.target + (s.field.float() * c).double(),
        lambda s, c: scale_in_place(s.target.clone(), c),
        through_numpy,
        into_a_constant,
    ]
    anew, traced = tracer._traced_anew, []
    monkeypatch.setattr(tracer, "_traced_anew", lambda *x: (traced.append(x), anew(*x))[1])
    for formula in formulas:
        for c in (0.5, 1.0, 2.0, 0.0, 0.5):
            model = checked(Formula(lambda s, c=c, f=formula: f(s, c)), *single())
            shared = trace(model)
            alone = anew(model, shared.frame)
            assert shared == alone and np.array_equal(shared.constants, alone.constants)
        assert formula is not formulas[0] or len(traced) <= 2


def test_a_program_does_not_grow_with_the_units():
    small, large = (trace(checked(to.DNP(0.1, 0.01), *linear(200, units))) for units in (3, 60))
    assert len(small.instructions) == len(large.instructions)


@pytest.mark.parametrize(
    ("formula", "is_scale_free"),
    [
        (lambda s: s.target * s.Q.sqrt() * s.R_J - s.field * (s.target * s.field <= 0), True),
        (lambda s: s.field * s.field[..., :1].sign(), True),
        # These are free of a scale that all units share, but not of each unit's own.
        (lambda s: s.field.flip(-1), False),
        (lambda s: s.field * (s.field > s.field.mean(-1, keepdim=True)), False),
        (lambda s: s.target * s.Q.sum(-1, keepdim=True).sqrt(), False),
        (lambda s: torch.cat([s.field[..., :-1], s.target[..., -1:]], -1), False),
    ],
)
def test_only_units_that_are_each_free_of_scale_may_be_rescaled(formula, is_scale_free):
    (learner,) = rescaling_for(checked(Formula(formula), *single(30, 3))).learners
    assert learner.is_scaled == is_scale_free


def test_rules_of_one_form_share_a_proof_only_where_it_holds_for_both():
    def is_scaled(eta, kappa):
        rule = Formula(lambda s: -eta * s.field * (s.target * s.field <= kappa))
        return rescaling_for(checked(rule, *single())).learners[0].is_scaled

    numbers = [(0.5, 0.0), (0.7, 0.0), (0.7, 0.3), (1.0, 1.0), (0.0, 0.3), (-2.0, 0.0), (2.0, -1.0)]
    assert [is_scaled(*x) for x in numbers] == [eta * kappa == 0 for eta, kappa in numbers]


def test_a_rule_is_checked_and_traced_once_for_simulation_and_theory(monkeypatch):
    calls = []

    def counted(function):
        return lambda *arguments: (calls.append(function.__name__), function(*arguments))[1]

    monkeypatch.setattr(tracer, "_trace", counted(tracer._trace))
    checks = rule_check._RuleCheck
    monkeypatch.setattr(checks, "check_pure", counted(checks.check_pure))
    trainer = to.Trainer(*single(), Margin(0.5, 0.5))
    trainer.fit(0.1)
    assert trainer.fit(0.2).theory is not None
    assert calls == ["check_pure", "_trace"]


def test_an_unknown_operation_falls_back_with_one_warning():
    rule = Formula(lambda s: s.target * torch.lgamma(2 + s.field.abs()))
    with pytest.warns(UserWarning, match="aten.lgamma") as caught:
        trainer = to.Trainer(*single(), rule, theory=None)
        trainer.fit(0.1)
        result = trainer.fit(0.2)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert (result.engine, result.backend) == ("overlap", "torch")
    with pytest.raises(ValueError, match=r"backend='compiled'.*aten\.lgamma"):
        fit(single(), rule, backend="compiled")


def test_an_unknown_operation_that_does_not_matter_still_compiles():
    assert fit(single(), Formula(lambda s: (s.field.lgamma(), s.target)[1])).backend == "compiled"


@pytest.mark.parametrize(
    "formula",
    [
        lambda s: s.target * (s.field * 1000).half().double().sin(),
        lambda s: s.target * 3 ** (s.field.clamp(-2, 2)).long(),
    ],
)
def test_what_float64_cannot_copy_is_not_compiled(formula):
    with pytest.warns(UserWarning, match="cannot be compiled"):
        assert fit(single(), Formula(formula)).backend == "torch"


def test_code_that_disagrees_with_pytorch_is_not_used(monkeypatch):
    monkeypatch.setitem(operations.OPERATIONS, "sin", operations.OPERATIONS["cos"])
    with pytest.warns(UserWarning, match="does not give the answers that PyTorch gives"):
        assert fit(single(), Formula(lambda s: s.field.sin())).backend == "torch"


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_the_theory_and_the_error_integrals_use_only_code_that_agrees(function, monkeypatch):
    monkeypatch.setitem(operations.OPERATIONS, "sin", operations.OPERATIONS["cos"])
    lesson = checked(Formula(lambda s: function(s.field)), *single()).lessons[0]
    samples = [torch.linspace(-1, 2, 7, dtype=torch.float64)[:, None]] * 3
    line = LineKernel(lambda own, shared, t: function(own + t), samples)
    is_right = function is torch.cos
    assert RuleRunner(lesson, Budget(np.inf)).is_compiled == is_right == bool(line._compiled)


@pytest.mark.parametrize("engine", ["overlap", "weights"])
@pytest.mark.parametrize(
    ("broken", "error"),
    [
        ("torchonline.compiler.tracer._trace", KeyError("an operation")),
        ("llvmlite.binding.parse_assembly", RuntimeError("LLVM IR parsing error")),
        ("llvmlite.binding.create_mcjit_compiler", OSError("no executable memory")),
    ],
)
def test_any_failure_of_the_compiler_falls_back_with_one_warning(
    engine, broken, error, monkeypatch
):
    def fail(*_):
        raise error

    monkeypatch.setattr(broken, fail)
    rule = Formula(lambda s: s.target * s.field.cosh().atan().sinh())  # that no other test compiles
    with pytest.warns(UserWarning, match=error.args[0]) as caught:
        trainer = to.Trainer(*single(), rule, engine=engine, seed=1, theory=None)
        trainer.fit(0.1, times=2)
        result = trainer.fit(0.2, times=2)
    assert len(caught) == 1 and (result.engine, result.backend) == (engine, "torch")
    assert result.simulation.R[0, -1] > 0
    with pytest.raises(ValueError, match=error.args[0]):
        fit(single(), rule, engine=engine, backend="compiled")


FIT = """
import torch, torchonline as to
torch.manual_seed(0)
modules = to.Student(50), to.Teacher(50)
result = to.Trainer(*modules, to.Hebbian(1.0), theory=None, backend="compiled").fit(2)
print(result.simulation.eps_g.values[0, -1])
"""


def test_a_processor_without_vector_extensions_and_no_writable_home():
    nowhere = f"{os.devnull}/home"
    variables = {"TORCHONLINE_CPU": "generic", "HOME": nowhere, "XDG_CACHE_HOME": nowhere}
    error = float(run_python(FIT, env=os.environ | variables))
    torch.manual_seed(0)
    here = to.Trainer(to.Student(50), to.Teacher(50), to.Hebbian(1.0)).fit(2)
    assert error == pytest.approx(here.simulation.eps_g.values[0, -1], abs=1e-6)


def test_a_kernel_that_dies_in_a_cycle_frees_its_code_before_its_context(monkeypatch):
    """The other order reads freed memory, which crashes only now and then."""
    import llvmlite.binding as llvm

    freed = []

    def note(kind):
        def dispose(self, real=kind._dispose):
            freed.append(kind)
            if kind is llvm.ExecutionEngine:  # the context is left, so that a failure cannot crash
                real(self)

        monkeypatch.setattr(kind, "_dispose", dispose)

    gc.collect()
    note(llvm.ExecutionEngine), note(llvm.ContextRef)
    kernel = cpu.CpuKernel(lambda code: None, unrolls=False)
    kernel.itself = kernel
    del kernel
    gc.collect(), gc.collect()
    assert freed == [llvm.ExecutionEngine, llvm.ContextRef]


def chain(length):
    """A rule of twice as many operations, which comes to f = target."""

    def formula(s):
        f = s.target
        for _ in range(length):
            f = (f + s.target) / 2
        return f

    return Formula(formula)


@pytest.fixture
def module_lengths(monkeypatch):
    """The number of lines in each module that LLVM is given. Ctrl-C waits for one at most."""
    import llvmlite.binding as llvm

    lengths, parse = [], llvm.parse_assembly
    monkeypatch.setattr(
        llvm, "parse_assembly", lambda ir, *x: (lengths.append(ir.count("\n")), parse(ir, *x))[1]
    )
    return lengths


def test_a_long_rule_is_compiled_in_short_parts(module_lengths):
    torch.manual_seed(0)
    long = fit(single(), chain(760), backend="compiled")
    assert max(module_lengths) < 4000 < sum(module_lengths) / 2
    torch.manual_seed(0)
    np.testing.assert_array_equal(long.simulation.R, fit(single(), chain(0)).simulation.R)


def test_past_a_size_only_an_explicit_choice_compiles(monkeypatch):
    monkeypatch.setattr("torchonline.engines.selection._MOST_OPERATIONS", 20)
    with pytest.warns(UserWarning, match=r"it has \d+ operations.*backend='compiled'"):
        assert fit(single(), chain(20), 0.1).backend == "torch"
    assert fit(single(), chain(20), 0.1, backend="compiled").backend == "compiled"


@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_many_learners_are_compiled_in_short_parts(engine, module_lengths):
    """They start alike and see the same examples, so each must end as the first does."""
    student, teacher = single(130)
    students = {str(k): copy.deepcopy(student) for k in range(30)}
    rule = to.Momentum(to.AdaTron(0.5), 0.5)
    R = fit((students, teacher), rule, 0.5, [0.5], engine=engine, backend="compiled").simulation.R
    assert max(module_lengths) < 6000 < sum(module_lengths)
    assert R.min() > 0 and np.ptp(R.values) < 1e-12


@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_one_of_many_clusters_is_picked_by_its_prior(engine, module_lengths):
    """Hebbian learning adds the mean of each cluster as often as that is picked."""
    priors = np.arange(70.0) % 3 + 3 * (np.arange(70) == 69)
    clusters = to.Clusters(np.eye(70, 80), labels=np.ones(70), priors=priors, variances=1e-12)
    student = to.Student(80)
    student.weight.data.zero_()
    result = fit((student, clusters), to.Hebbian(1.0), 50, [50], engine=engine, replicas=40)
    shares = result.simulation.R_matrix.values[:, 0, 0] / 50
    assert_mean(shares, priors / priors.sum())
    assert max(module_lengths) < 4000
