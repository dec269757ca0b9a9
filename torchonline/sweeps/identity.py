"""What `build` made for a point, so that a resumed sweep can tell whether it still does."""

from typing import Any

import torch

from .._support.fingerprints import fingerprint, same_fingerprint
from ..dynamics import checks
from ..dynamics.law import Law
from ..dynamics.problem import starting_scalars
from ..training.preparation import Setup
from ..training.settings import changed_number, describe_problem, fingerprints, rule_numbers

# The fingerprint of the teachers' weights covers these, with a tolerance.
_MEASURED = ("teacher.cosine", "teacher.mutual_cosine")


def identify(setup: Setup, law: Law, t: float) -> dict[str, Any]:
    """Plain values that JSON can hold."""
    words = describe_problem(law, starting_scalars(law.problem))
    settings = {k: v for k, v in words.items() if k not in _MEASURED}
    for name in ("replicas", "engine", "backend", "theory", "test_size"):
        settings[name] = getattr(setup.options, name)
    settings |= {"t": t, "examples_seen": int(setup.student.examples_seen)}
    settings["the trainer's seed"] = setup.seed
    marks = fingerprints(law) | {"the student's weights": fingerprint(setup.student.weight)}
    return {
        "settings": settings,
        "fingerprints": {k: v.tolist() for k, v in marks.items()},
        "rule_numbers": rule_numbers(law),
    }


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """In words; empty if the two identities are of one trainer."""
    changed = [
        f"{name} was {value!r} and is now {now['settings'].get(name)!r}"
        for name, value in before["settings"].items()
        if now["settings"].get(name) != value
    ]
    changed = changed or [
        f"{name} differ"
        for name, mark in before["fingerprints"].items()
        if not _same_mark(mark, now["fingerprints"].get(name))
    ]
    number = changed_number(before.get("rule_numbers"), now["rule_numbers"])
    return changed or ([] if number is None else [number])


def changed_since(identity: dict[str, Any], law: Law) -> list[str]:
    """What answers otherwise by now, because it reads a variable that has been written to."""
    before = identity["fingerprints"]
    changed = [
        name
        for name, mark in fingerprints(law).items()
        if not _same_mark(before[name], mark.tolist())
    ]
    return changed or ([] if checks.is_unchanged(law) else ["the rule's numbers"])


def _same_mark(a: list[float], b: list[float] | None) -> bool:
    if b is None:
        return False
    first, second = torch.tensor([a, b], dtype=torch.float64, device="cpu")
    return repr(a) == repr(b) or same_fingerprint(first, second)
