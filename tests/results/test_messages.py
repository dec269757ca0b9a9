"""What objects print, and what ordinary mistakes are told."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from problems import fit, linear, single, trainer_for
from torch import nn

import torchonline as to

RULE, X = to.Hebbian(1.0), torch.ones(20, 100)


def test_a_trainer_and_its_result_say_what_was_run(tmp_path, without_pictures):
    trainer = trainer_for(single(50), replicas=4, log_dir=tmp_path)
    result = trainer.fit(2, times=3)
    assert (
        repr(trainer)
        == f"Trainer(N=50, rule=Hebbian(eta=1.0), replicas=4, t=2, log_dir={str(tmp_path)!r})"
    )
    final, theory = result.simulation.eps_g[:, -1], result.theory.eps_g[-1]
    error = f"{final.mean():.4g} ± {final.std(ddof=1) / 2:.2g}, theory {theory:.4g}"
    for shown in (repr(result), result._repr_html_(), repr(to.load(tmp_path))):
        assert all(x in shown for x in ("Hebbian(eta=1.0)", "50", error, "up to 2", str(tmp_path)))
    with pytest.raises(AttributeError, match=r"result\.simulation\.eps_g"):
        _ = result.eps_g
    assert repr(pickle.loads(pickle.dumps(copy.copy(result)))) == repr(result)


def test_names_stay_text_in_a_notebook():
    student, teacher = single(20)
    students = {"<script>": student, "a & b": copy.deepcopy(student)}
    page = fit((students, teacher), RULE)._repr_html_()
    assert "<script>" not in page and "of &lt;script&gt;" in page and "of a &amp; b" in page


class NoReturn(to.Rule):
    def modulation(self, s):
        pass


def by_class(output, target):
    return F.nll_loss(output, target, reduction="none")


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: to.Trainer(*single(), NoReturn()), "Is a `return` missing"),
        (lambda: to.Trainer(*single(), lambda s: s.target), "modulation method"),
        (lambda: to.Trainer(*single()[::-1], RULE), "in the right order"),
        (lambda: to.Trainer(to.Student, to.Teacher(9), RULE), r"Did you mean Student\(...\)"),
        (lambda: to.Trainer(to.Student(9), to.TrainingSet(5), RULE), "Pass that as inputs="),
        (lambda: to.Trainer(*single(), RULE, inputs=to.TrainingSet), r"pass TrainingSet\(...\)"),
        (lambda: to.Trainer(*single(), RULE, inputs=(X, X[:, 0])), r"Data\(x, y\) as teacher"),
        (lambda: to.Data(X, X[:, 0], test=0.2), "Split the data first"),
        (lambda: to.Momentum(0.9, RULE), r"The rule comes first: Momentum\(rule"),
        (lambda: to.WeightDecay(to.Hebbian, 1), r"Did you mean Hebbian\(...\)"),
        (lambda: to.Student(9, 3, activation=nn.Softmax(-1)), "as head="),
        (lambda: to.Student(9, 3, readout=nn.Linear(3, 1)), "as head="),
        (lambda: to.Student(9, 3, head=[nn.Tanh()]), "nn.Sequential"),
        (lambda: to.Teacher(9, 3, head=lambda u: u.argmax(-1), flip_prob=0.1), "F.one_hot"),
        (lambda: to.Trainer(*linear(), to.GradientRule(1, loss=torch.sum)), r"loss\(output, t"),
        (lambda: to.Trainer(*linear(), to.GradientRule(1, loss=by_class)), r"target.argmax\(-1\)"),
    ],
)
def test_an_ordinary_mistake_gets_the_advice_that_mends_it(mistake, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        mistake()
