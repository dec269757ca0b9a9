"""Edits between runs and during them, which a fit must refuse and not overlook."""

import types

import numpy as np
import pytest
import torch
from problems import Formula, StopAt, every_backend, fit, linear, single

import torchonline as to
from torchonline.dynamics.span import Span
from torchonline.training import signature

pytestmark = pytest.mark.usefixtures("without_pictures")


def seeded_single(**options):
    torch.manual_seed(0)
    return single(**options)


def margin(number):
    """As in a script that was edited: the number is in no field of the rule."""
    return Formula(lambda s: 0.5 * s.target * (s.target * s.field <= number))


def rare_branch(number):
    return Formula(lambda s: s.target * torch.where(s.field > 9, number, 1.0))


def late_schedule(number):
    return to.Scheduled(to.Hebbian(1.0), lambda t: 1.0 * (t < 1e9 * number))


def table(number):
    values = torch.tensor([1.0, number])
    return Formula(lambda s: s.target * values[(s.field > 9).long()])


def not_compiled(number):
    return Formula(lambda s: s.target * (s.field.abs().lgamma() < 99 * number))


@pytest.mark.parametrize("rule", [margin, rare_branch, late_schedule, table, not_compiled])
@pytest.mark.parametrize("edited", [0.6, 0.500001])
def test_resuming_refuses_any_edited_number(rule, edited, tmp_path):
    options = {"log_dir": tmp_path, "resume": True, "backend": "torch"}
    fit(seeded_single(), rule(0.5), callbacks=[StopAt(0.5)], **options)
    with pytest.raises(ValueError, match="Cannot resume"):
        fit(seeded_single(), rule(edited), **options)
    assert fit(seeded_single(), rule(0.5), **options).simulation.t[-1] == 1


def test_a_sweep_refuses_it_too(tmp_path):
    def sweep(number):
        def make(flip_prob):
            return to.Trainer(*seeded_single(flip_prob=flip_prob), margin(number), seed=1)

        return to.sweep(make, {"flip_prob": [0.1]}, t_max=0.1, log_dir=tmp_path, resume=True)

    first = sweep(0.5)
    with pytest.raises(ValueError, match=r"was 0\.5 and is now 0\.6"):
        sweep(0.6)
    assert sweep(0.5).simulation.identical(first.simulation)


def own_inputs(number):
    def inputs(count, generator):
        return torch.randn(count, 100, generator=generator).clamp(max=20 * number)

    return seeded_single(), {"inputs": inputs}


def own_teacher(number):
    student, teacher = seeded_single()
    teacher.register_forward_hook(lambda _, x, label: label * (x[0][:, :1] < 20 * number))
    return (student, teacher), {}


@pytest.mark.parametrize("build", [own_inputs, own_teacher])
def test_resuming_refuses_an_edited_number_in_the_inputs_or_the_teacher(build, tmp_path):
    def run(number, *callbacks):
        modules, options = build(number)
        options |= {"log_dir": tmp_path, "resume": True, "callbacks": callbacks}
        return fit(modules, to.Hebbian(1.0), **options)

    run(0.5, StopAt(0.5))
    with pytest.raises(ValueError, match=r"was 10\.0 and is now 12\.0"):
        run(0.6)
    assert run(0.5).simulation.t[-1] == 1


def test_a_built_in_rule_that_a_later_version_writes_otherwise_still_resumes(tmp_path, monkeypatch):
    options = {"log_dir": tmp_path, "resume": True}
    fit(seeded_single(), to.Hebbian(1.0), callbacks=[StopAt(0.5)], **options)
    rewritten = eval(
        "lambda self, s: 2 * self.eta * s.target / 2", {"__name__": to.Hebbian.__module__}
    )
    monkeypatch.setattr(to.Hebbian, "modulation", rewritten)
    monkeypatch.setattr(signature, "__version__", "99")
    assert fit(seeded_single(), to.Hebbian(1.0), **options).simulation.t[-1] == 1


CHANGES = {
    "flip_prob": lambda it: setattr(it.teacher, "flip_prob", 0.3),
    "noise_var": lambda it: setattr(it.student, "noise_var", 0.3),
    "spherical": lambda it: setattr(it.student, "spherical", True),
    "activation": lambda it: setattr(it.teacher, "activation", "erf"),
    "changed the rule,": lambda it: setattr(it, "threshold", 8.1),
    "the rule of the trainer": lambda it: setattr(it.trainer, "rule", to.Hebbian(1.0)),
    "watched teacher": lambda it: it.other.weight.neg_(),
}


@every_backend
@pytest.mark.parametrize("name", CHANGES)
def test_a_callback_that_changes_a_setting_raises(name, backend):
    class Meddling(to.Callback):
        def on_point(self, event):
            if event.t == 0.5:
                CHANGES[name](it)

    it = types.SimpleNamespace(threshold=8.0, other=to.Teacher(100))
    it.student, it.teacher = single()
    rule = Formula(lambda s: s.target * (s.field < it.threshold))
    options = {"backend": backend, "theory": None, "watch": {"other": it.other}}
    it.trainer = to.Trainer(it.student, it.teacher, rule, callbacks=[Meddling()], **options)
    with pytest.raises(RuntimeError, match=name):
        it.trainer.fit(1, times=5)
    assert it.trainer.t == 0.5


@pytest.mark.parametrize("as_given", [torch.clone, torch.Tensor.numpy])
def test_a_callback_may_call_eval_but_not_edit_one_row_of_the_data(as_given):
    class Meddling(to.Callback):
        def on_point(self, event):
            student.eval()
            if event.t == 0.5:
                data[777, 3] += 1

    (student, teacher), data = single(activation=torch.nn.Tanh()), as_given(torch.randn(2000, 100))
    trainer = to.Trainer(student, teacher, to.Hebbian(1.0), inputs=data, callbacks=[Meddling()])
    with pytest.raises(RuntimeError, match="the inputs"):
        trainer.fit(1, times=5)
    assert trainer.t == 0.5


def test_a_numpy_view_of_the_students_weights_is_refused():
    student, teacher = single()
    view = student.weight.detach().numpy()
    with pytest.raises(ValueError, match=r"reads student\.weight"):
        to.Trainer(student, teacher, Formula(lambda s: s.target / np.linalg.norm(view)))


@pytest.mark.parametrize(
    "formula",
    [
        lambda s, student: s.target * len(student.weight[0]) / 100,
        lambda s, _: torch.vmap(lambda label: label * 1)(s.target),
        lambda s, _: torch.sparse.mm(torch.eye(1).double().to_sparse(), s.target.T).T,
    ],
)
def test_shapes_vmap_and_sparse_tensors_are_no_stale_reads(formula):
    student, teacher = seeded_single()
    own = fit((student, teacher), Formula(lambda s: formula(s, student)), backend="torch")
    built_in = fit(seeded_single(), to.Hebbian(1.0), backend="torch")
    np.testing.assert_allclose(own.simulation.Q, built_in.simulation.Q, rtol=1e-9)


@pytest.mark.parametrize(
    "length",
    [
        lambda student: student.weight.norm(),
        lambda student: student.weight.detach()[0, 3:].abs().sum(),
        lambda student: student.weight.data.norm().item(),
        lambda student: float(np.linalg.norm(student.weight.detach().numpy())),
        lambda student: student(torch.ones(100)),
    ],
)
def test_a_rule_that_reads_the_students_weights_is_refused(length):
    student, teacher = single()
    rule = Formula(lambda s: s.target / length(student))
    with pytest.raises(ValueError, match=r"reads student\.weight.*s\.Q"):
        to.Trainer(student, teacher, rule)
    report = to.check_rule(rule, student, teacher)
    assert not report.ok and "reads student.weight" in report.purity_note


def test_inputs_that_read_the_student_are_refused():
    student, teacher = single()

    def near_the_boundary(count, generator):
        x, w = torch.randn(count, 100, generator=generator), student.weight.detach()
        return x - (x @ w.T) * w

    with pytest.raises(ValueError, match=r"inputs reads student\.weight"):
        to.Trainer(student, teacher, to.Hebbian(1.0), inputs=near_the_boundary)


def test_tensors_that_the_fit_leaves_alone_may_be_read():
    student, teacher = single(activation="erf", readout=[2.0])
    start = student.weight.detach().clone()

    def formula(s):
        return s.target * teacher.weight.norm() * start.norm() * student.readout / 2

    own = fit((student, teacher), Formula(formula)).simulation.Q
    student.weight.data.copy_(start)
    student.examples_seen.zero_()
    np.testing.assert_allclose(own, fit((student, teacher), to.Hebbian(1.0)).simulation.Q, 1e-5)


def trained_and_copied(replicas, share=1.0):
    student, teacher = linear(1000, 1)
    trainer = to.Trainer(student, teacher, to.GradientRule(1.0), replicas=replicas, seed=1)
    trainer.fit(1, times=2)
    new = to.Teacher(1000, activation="linear")
    new.weight.lerp_(student.weight.detach(), share)
    return trainer.fit(2, times=[1.001, 2], teacher=new)


@pytest.mark.parametrize("share", [1, 0.5, 0])
def test_the_theory_follows_a_teacher_made_from_the_trained_student(share):
    result = trained_and_copied(1, share)
    simulated, theory = result.simulation.eps_g[0, 2:].values, result.theory.eps_g[2:].values
    # One run at N = 1000 scatters by about 2/√N.
    np.testing.assert_allclose(theory, simulated, rtol=4 * 2 / 1000**0.5, atol=1e-10)


def test_with_several_replicas_such_a_teacher_has_no_theory():
    result = trained_and_copied(4)
    assert "made from the trained student" in result.theory_note
    assert result.theory.eps_g[2:].isnull().all()
    assert trained_and_copied(4, share=0).theory_note is None


@every_backend
def test_a_checkpoint_fixes_its_basis_where_rounding_would(backend, tmp_path, monkeypatch):
    """The second watched row adds no direction, so another build of torch takes another one."""

    def run(folder, *callbacks):
        student, teacher = seeded_single(n=30, activation="linear")
        watch = {"same": teacher, "other": to.Teacher(30, activation="linear")}
        options = {"watch": watch, "backend": backend, "replicas": 4, "callbacks": callbacks}
        # Nothing is learnt after the stop, so the errors must stay whatever the basis.
        rule = to.Scheduled(to.GradientRule(0.5), lambda t: 1.0 * (t < 2))
        return fit((student, teacher), rule, 4, log_dir=folder, resume=True, **options)

    run(tmp_path, StopAt(2))
    saved, original = torch.load(tmp_path / "checkpoint.pt")["basis"][0], Span.__init__

    def with_other_rounding(self, rows):
        noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0)).double()
        original(self, rows * (1 + 1e-14 * noise))

    monkeypatch.setattr(Span, "__init__", with_other_rounding)
    errors = run(tmp_path).simulation.eps_watch
    assert (torch.load(tmp_path / "checkpoint.pt")["basis"][0] - saved).abs().max() > 0.01
    np.testing.assert_allclose(errors.sel(t=4), errors.sel(t=2), rtol=1e-7)
