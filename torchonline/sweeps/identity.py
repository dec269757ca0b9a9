"""What `build` made for a point, so that a resumed sweep can tell whether it still does."""

from typing import Any

import torch

from .._support.fingerprints import fingerprint, same_fingerprint
from ..dynamics.building import is_unchanged
from ..dynamics.model import Model
from ..dynamics.starting import starting_readouts, starting_teacher
from ..training.preparation import Setup
from ..training.settings import (
    changed_number,
    changed_settings,
    describe_model,
    fingerprints,
    rule_numbers,
)

# The fingerprint of the teachers' weights covers these, with a tolerance.
_MEASURED = ("teacher.cosine", "teacher.mutual_cosine")


def identify(setup: Setup, model: Model, t: float) -> dict[str, Any]:
    """Plain values that JSON can hold."""
    words = describe_model(model, starting_readouts(model), setup.starts)
    settings = {k: v for k, v in words.items() if k not in _MEASURED}
    for name in ("replicas", "engine", "backend", "theory", "test_size", "fluctuations"):
        settings[name] = getattr(setup.options, name)
    seen = max(int(student.examples_seen) for student in setup.given.students.values())
    settings |= {"t": t, "examples_seen": seen}
    settings["the trainer's seed"] = setup.seed
    marks = fingerprints(model, setup.starts)
    marks["the student's weights"] = fingerprint(setup.given.starting_weight())
    if (teacher := starting_teacher(model)) is not None:
        marks["the drifting teacher's weights"] = fingerprint(teacher)
    return {
        "settings": settings,
        "fingerprints": {k: v.tolist() for k, v in marks.items()},
        "rule_numbers": rule_numbers(model),
    }


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """In words; empty if the two identities are of one trainer."""
    unknown = {"fluctuations"} - before["settings"].keys()  # to earlier releases
    changed = changed_settings(before["settings"], now["settings"], unknown) or [
        f"{name} differ"
        for name, mark in before["fingerprints"].items()
        if not _same_mark(mark, now["fingerprints"].get(name))
    ]
    number = changed_number(before.get("rule_numbers"), now["rule_numbers"])
    return changed or ([] if number is None else [number])


def changed_since(identity: dict[str, Any], model: Model) -> list[str]:
    """What answers otherwise by now, because it reads a variable that has been written to."""
    before = identity["fingerprints"]
    changed = [
        name
        for name, mark in fingerprints(model).items()
        if not _same_mark(before[name], mark.tolist())
    ]
    return changed or ([] if is_unchanged(model) else ["the rule's numbers"])


def _same_mark(a: list[float], b: list[float] | None) -> bool:
    if b is None:
        return False
    first, second = torch.tensor([a, b], dtype=torch.float64, device="cpu")
    return repr(a) == repr(b) or same_fingerprint(first, second)
