"""What a trainer cannot do, it refuses or says."""

import inspect

import pytest
import torch
from problems import Formula, StopAt, fit, single, trainer_for

import torchonline as to

CHANGES = {
    "teacher": lambda trainer: {"teacher": to.Teacher(100)},
    "rule": lambda trainer: {"rule": to.Hebbian(5.0)},
    "teacher in place": lambda trainer: setattr(trainer.teacher, "flip_prob", 0.1) or {},
    "student": lambda trainer: trainer.student.initialize(trainer.teacher) and {},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_with_no_time_to_train_is_refused(change):
    trainer = trainer_for(single(), theory=None)
    first, teacher = trainer.fit(10, times=3), trainer.teacher
    with pytest.raises(ValueError, match="not a duration: pass t_max=20"):
        trainer.fit(10, **CHANGES[change](trainer))
    assert trainer.result is first and trainer.teacher is teacher


def test_a_repeated_call_says_that_it_trains_nothing():
    trainer, other = trainer_for(single(activation=torch.nn.Tanh()), theory=None), to.Teacher(100)
    first = trainer.fit(1, times=2, teacher=other)
    trainer.student.eval()
    with pytest.warns(UserWarning, match="No update takes place.*not a duration"):
        again = trainer.fit(1, times=2, teacher=other, rule=to.Hebbian(1.0))
    assert again.simulation.identical(first.simulation)


@pytest.mark.parametrize(("batch_size", "t_max", "first"), [(1, 0.004, 0.01), (1000, 9.99, 10)])
def test_a_fit_without_an_update_says_when_the_first_would_come(batch_size, t_max, first):
    trainer = trainer_for(single(), theory=None, batch_size=batch_size)
    with pytest.warns(UserWarning, match=f"No update takes place.*t_max={first}"):
        before = trainer.fit(t_max, times=2).simulation.R.values
    assert before[0, 0] == before[0, 1] != trainer.fit(first, times=1).simulation.R[0, -1]


def test_no_option_can_be_set_afterwards():
    trainer = trainer_for(single())
    for name in list(inspect.signature(to.Trainer).parameters)[3:]:
        with pytest.raises(AttributeError, match=f"trainer.{name} is fixed.*to (fit|a new)"):
            setattr(trainer, name, 2)


def test_a_drifted_teacher_that_is_edited_is_refused_unless_there_is_one_replica():
    for replicas in (1, 3):
        trainer = trainer_for(single(500, activation="linear"), replicas=replicas, theory=None)
        trainer.teacher.drift = 0.1
        trainer.fit(2, times=2)
        left = trainer.teacher.weight.clone()
        trainer.teacher.weight.data *= 1.05
        if replicas > 1:
            with pytest.raises(ValueError, match="made from one that has drifted"):
                trainer.fit(2.1)
            trainer.teacher.weight.data = left
        R_J = trainer.fit(2.002, times=1).simulation.R_J
        assert abs(R_J.diff("t")[:, -1]).max() < 0.01


def capped(condition):
    return Formula(lambda s: s.target * condition(s))


def sampler(choose):
    return lambda count, generator: choose(torch.randn(count, 100, generator=generator))


# No edit changes a number, or an answer to ordinary examples.
EDITS = {
    "a call more": [{"rule": capped(x)} for x in (lambda s: s.Q < 400, lambda s: s.Q.sqrt() < 400)],
    "another signal": [{"rule": capped(x)} for x in (lambda s: s.Q < 400, lambda s: s.R < 400)],
    "another call": [
        {"rule": capped(x)} for x in (lambda s: s.Q.exp() < 400, lambda s: s.Q.cosh() < 400)
    ],
    "an observable": [
        {"observe": {"m": x}}
        for x in (lambda o: 1.0 * (o.Q[..., 0, 0] < 400), lambda o: 1.0 * (o.R[..., 0, 0] < 400))
    ],
    "the inputs": [
        {"inputs": sampler(x)} for x in (lambda x: x * (x < 6), lambda x: x * (x.abs() < 6))
    ],
}


@pytest.mark.parametrize("edit", EDITS)
def test_resuming_notices_an_edit_of_the_formula(edit, tmp_path, without_pictures):
    def run(rule=to.Hebbian(1.0), **options):  # noqa: B008
        torch.manual_seed(0)
        return fit(
            single(), rule, 0.1, 2, log_dir=tmp_path, resume=True, backend="torch", **options
        )

    before, after = EDITS[edit]
    assert run(**before).simulation.identical(run(**before).simulation)
    with pytest.raises(ValueError, match=r"where your code called .*, it now calls"):
        run(**after)


def test_auto_resumes_on_the_engine_that_the_checkpoint_has(tmp_path, without_pictures):
    def run(folder, **options):
        torch.manual_seed(0)
        return fit(single(), to.Hebbian(1.0), log_dir=folder, resume=True, **options)

    slow = {"engine": "weights", "backend": "torch"}
    run(tmp_path / "broken", callbacks=[StopAt(0.5)], **slow)
    assert run(tmp_path / "broken").simulation.identical(run(tmp_path / "whole", **slow).simulation)
