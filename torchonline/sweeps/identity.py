"""What `build` made for a point, so that a resumed sweep can tell whether it still does."""

from typing import Any

import torch

from ..dynamics import checks
from ..dynamics.checks import CheckedRule
from ..dynamics.problem import describe, starting_weight
from ..training.settings import describe_problem, fingerprint, fingerprints, same_fingerprint
from ..training.trainer import Trainer

# The fingerprint of the teachers' weights covers these, with a tolerance.
_MEASURED = ("teacher.cosine", "teacher.mutual_cosine")


def checked_rule(trainer: Trainer) -> CheckedRule:
    problem = describe(trainer.student, trainer.teacher, trainer._inputs, trainer._watch)
    return checks.check(problem, trainer.rule, starting_weight(trainer.student), trainer.t)


def identify(trainer: Trainer, rule: CheckedRule) -> dict[str, Any]:
    """Plain values that JSON can hold."""
    settings = {k: v for k, v in describe_problem(rule).items() if k not in _MEASURED}
    for name in ("replicas", "engine", "backend", "theory", "test_size"):
        settings[name] = getattr(trainer._options, name)
    settings |= {"t": trainer.t, "examples_seen": int(trainer.student.examples_seen)}
    settings["the trainer's seed"] = trainer._seed
    marks = fingerprints(rule) | {"the student's weights": fingerprint(trainer.student.weight)}
    return {"settings": settings, "fingerprints": {k: v.tolist() for k, v in marks.items()}}


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """In words; empty if the two identities are of one trainer."""
    changed = [
        f"{name} was {value!r} and is now {now['settings'].get(name)!r}"
        for name, value in before["settings"].items()
        if now["settings"].get(name) != value
    ]
    return changed or [
        f"{name} differ"
        for name, mark in before["fingerprints"].items()
        if not _same_mark(mark, now["fingerprints"].get(name))
    ]


def changed_since(identity: dict[str, Any], rule: CheckedRule) -> list[str]:
    """What answers otherwise by now, because it reads a variable that has been written to."""
    before = identity["fingerprints"]
    return [
        name
        for name, mark in fingerprints(rule).items()
        if not _same_mark(before[name], mark.tolist())
    ]


def _same_mark(a: list[float], b: list[float] | None) -> bool:
    if b is None:
        return False
    first, second = torch.tensor([a, b], dtype=torch.float64, device="cpu")
    return repr(a) == repr(b) or same_fingerprint(first, second)
